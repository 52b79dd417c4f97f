"""Limited-memory BFGS, on all the parameters as one vector.

Its control flow depends on values, so it runs in Python on NumPy arrays. The closure, where the
time goes, can be compiled.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

import treadle
from treadle.core.grad_mode import enable_grad
from treadle.core.sparse import SparseRows
from treadle.core.tensor import Tensor
from treadle.optim.line_search import Probe, strong_wolfe
from treadle.optim.optimizer import Group, Optimizer, Params, State

_LEAST_CURVATURE = 1e-10  # A move that shows less is left out of the history.
_LEAST_BRACKET = 1e-9  # The line search stops when its ends differ by less in every weight.


class LBFGS(Optimizer):
    """Limited-memory BFGS: a quasi-Newton method for smooth losses on a whole dataset.

    It estimates the curvature from the last `history_size` moves. `step` needs a closure, since it
    evaluates the loss many times. It stops after `max_iter` iterations or `max_eval` evaluations,
    when no gradient exceeds `tolerance_grad`, or when the loss or the weights change by less than
    `tolerance_change`. `line_search_fn="strong_wolfe"` searches for the length of each move, which
    is otherwise `lr`. All parameters must be in one group.

    Examples:
        >>> x = nn.Parameter(treadle.zeros(1))
        >>> optimizer = optim.LBFGS([x])
        >>> def closure():
        ...     optimizer.zero_grad()
        ...     loss = (x - 3).square().sum()
        ...     loss.backward()
        ...     return loss
        >>> first_loss = optimizer.step(closure)
        >>> round(x.item(), 3)
        3.0
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        history_size: int = 100,
        line_search_fn: str | None = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "max_iter": max_iter,
            "max_eval": max_iter * 5 // 4 if max_eval is None else max_eval,
            "tolerance_grad": tolerance_grad,
            "tolerance_change": tolerance_change,
            "history_size": history_size,
            "line_search_fn": line_search_fn,
        }
        super().__init__(params, defaults)

    def add_param_group(self, param_group: Group) -> None:
        if self.param_groups:
            raise ValueError("LBFGS does not support more than one parameter group")
        super().add_param_group(param_group)

    def _check_settings(self, group: Group) -> None:
        if not group["lr"] >= 0:
            raise ValueError(f"LBFGS: lr must be at least 0, got {group['lr']}")
        if group["history_size"] < 1:
            raise ValueError(f"LBFGS: history_size must be positive, got {group['history_size']}")
        if group["line_search_fn"] not in (None, "strong_wolfe"):
            raise RuntimeError("LBFGS: line_search_fn must be None or 'strong_wolfe'")

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Takes up to `max_iter` steps, and returns the loss from before the first."""
        if closure is None:
            raise TypeError("LBFGS.step needs a closure that works out the gradients and the loss")
        (group,) = self.param_groups
        state = self.state[group["params"][0]]
        objective = _Objective(group["params"], closure, state)
        first_loss = objective.evaluate()
        for iteration in range(1, group["max_iter"] + 1):
            if _largest(objective.grad) <= group["tolerance_grad"]:
                break
            loss = objective.loss
            move = _iterate(objective, state, group, is_last=iteration == group["max_iter"])
            if (
                objective.evaluations >= group["max_eval"]
                or move <= group["tolerance_change"]
                or abs(objective.loss - loss) < group["tolerance_change"]
            ):
                break
        return first_loss


class _Objective:
    """The closure as a function of one vector, with its latest loss and gradient."""

    def __init__(self, parameters: list[Tensor], closure: Callable[[], Any], state: State) -> None:
        self.parameters = parameters
        self.closure = closure
        self.state = state
        self.evaluations = 0

    def evaluate(self) -> Any:
        with enable_grad():
            loss = self.closure()
        self.evaluations += 1
        self.state["func_evals"] = self.state.get("func_evals", 0) + 1
        self.loss = float(loss)
        self.grad = _joined([_dense_grad(parameter) for parameter in self.parameters])
        return loss

    def move_to(self, position: np.ndarray) -> None:
        start = 0
        for parameter in self.parameters:
            part = position[start : start + parameter.numel()].reshape(parameter.shape)
            parameter.detach().copy_(treadle.from_numpy(part))
            start += part.size


def _iterate(objective: _Objective, state: State, group: Group, is_last: bool) -> float:
    """Takes one step, and returns the most that a weight moved."""
    origin, grad = _joined(objective.parameters), objective.grad
    step = float(group["lr"])
    state["n_iter"] = state.get("n_iter", 0) + 1
    if state["n_iter"] == 1:
        state.update(old_dirs=[], old_stps=[], ro=[], H_diag=1.0)
        step /= max(1, float(np.abs(grad).sum()))
    else:
        _remember(state, grad, group["history_size"])
    direction = _direction(state, grad)
    state.update(d=treadle.from_numpy(direction), t=step, prev_flat_grad=treadle.from_numpy(grad))
    start = Probe(0, objective.loss, float(grad @ direction), grad)
    if start.slope > -group["tolerance_change"]:
        return 0

    def probe(step: float) -> Probe:
        objective.move_to(origin + step * direction)
        objective.evaluate()
        return Probe(step, objective.loss, float(objective.grad @ direction), objective.grad)

    if group["line_search_fn"] is not None:
        retries = group["max_eval"] - objective.evaluations
        found = strong_wolfe(probe, start, step, retries, _LEAST_BRACKET / _largest(direction))
        state["t"], objective.loss, _, objective.grad = found
    objective.move_to(origin + state["t"] * direction)
    if group["line_search_fn"] is None and not is_last:
        objective.evaluate()
    return state["t"] * _largest(direction)


def _remember(state: State, grad: np.ndarray, history_size: int) -> None:
    """Records the last move and how it changed the gradient, if it showed upward curvature."""
    move = state["d"].numpy(force=True) * state["t"]
    change = grad - state["prev_flat_grad"].numpy(force=True)
    curvature = float(change @ move)
    if curvature > _LEAST_CURVATURE:
        state["H_diag"] = curvature / float(change @ change)
        for name, entry in (
            ("old_stps", treadle.from_numpy(move)),
            ("old_dirs", treadle.from_numpy(change)),
            ("ro", 1 / curvature),
        ):
            state[name] = [*state[name], entry][-history_size:]


def _direction(state: State, grad: np.ndarray) -> np.ndarray:
    """The estimated inverse Hessian times the downhill gradient, by the two-loop recursion."""
    history = [
        (move.numpy(force=True), change.numpy(force=True), float(scale))
        for move, change, scale in zip(state["old_stps"], state["old_dirs"], state["ro"])
    ]
    direction = -grad
    shares = []
    for move, change, scale in reversed(history):
        shares.append(scale * move.dot(direction))
        direction -= shares[-1] * change
    direction *= float(state["H_diag"])
    for (move, change, scale), share in zip(history, reversed(shares)):
        direction += (share - scale * change.dot(direction)) * move
    return direction


def _dense_grad(parameter: Tensor) -> Tensor:
    grad = parameter.grad
    if isinstance(grad, SparseRows):
        return grad.to_dense()
    return treadle.zeros_like(parameter) if grad is None else grad


def _joined(tensors: list[Tensor]) -> np.ndarray:
    return np.concatenate([tensor.numpy(force=True).ravel() for tensor in tensors])


def _largest(vector: np.ndarray) -> float:
    return float(np.abs(vector).max(initial=0))
