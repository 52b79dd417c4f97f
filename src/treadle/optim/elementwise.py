"""Optimizers that update each element of a parameter from its own gradient and state.

The update of one parameter is a plain function of tensors and numbers, which the compiler fuses
into one pass. What changes from step to step is a tensor or a run-time number and never a Python
branch, so the first step traces to the same graph as the rest.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

import treadle
from treadle.core.dispatch import apply
from treadle.core.dtypes import DType
from treadle.core.grad_mode import enable_grad
from treadle.core.kinds import float_limits
from treadle.core.optimizers import Rule, take_step
from treadle.core.primitives import Gather
from treadle.core.recording import with_routines
from treadle.core.sparse import SparseRows, set_rows
from treadle.core.tensor import Tensor
from treadle.optim.optimizer import Group, Optimizer, State

_NON_NEGATIVE = (
    "alpha",
    "eps",
    "initial_accumulator_value",
    "lr",
    "lr_decay",
    "momentum",
    "weight_decay",
)


class ElementwiseOptimizer(Optimizer):
    """An optimizer whose `_rule` says which state a parameter has, and how both are updated."""

    _rule: ClassVar[Rule]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with enable_grad():
                loss = closure()
        take_step(self, self._rule)
        return loss

    def _check_settings(self, group: Group) -> None:
        name = type(self).__name__
        for setting in _NON_NEGATIVE:
            if not group.get(setting, 0) >= 0:
                raise ValueError(f"{name}: {setting} must be at least 0, got {group[setting]}")
        betas = group.get("betas", (0, 0))
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"{name}: betas must be two numbers in [0, 1), got {betas}")
        clip = group.get("clip")
        if clip is not None and not (len(clip) == 2 and clip[0] <= clip[1]):
            raise ValueError(f"{name}: clip must be (low, high) with low <= high, got {clip}")
        if group.get("differentiable"):
            raise NotImplementedError(f"{name}: differentiable=True is not supported")

    def _restored(self, saved: State, parameter: Tensor, position: int) -> State:
        state = super()._restored(saved, parameter, position)
        for name, value in state.items():
            if name == "step":
                state[name] = treadle.as_tensor(value, treadle.float64, parameter.device)
            elif isinstance(value, Tensor) and value.shape != parameter.shape:
                raise ValueError(
                    f"load_state_dict: {name} of parameter {position} has shape "
                    f"{list(value.shape)}, and the parameter has {list(parameter.shape)}"
                )
        return state


def buffer(state: State, name: str, parameter: Tensor, initial: float = 0) -> Tensor:
    """The state that has one number per element of the parameter, made on first use."""
    if (found := state.get(name)) is None:
        found = state[name] = treadle.full_like(parameter, initial)
    return found


def counter(state: State, parameter: Tensor, initial: int = 0) -> Tensor:
    """The number of steps taken. It is a float64, since a float32 stops counting at 2**24."""
    if "step" not in state:
        state["step"] = parameter.new_full((), initial, dtype=treadle.float64)
    return state["step"]


def store(state: Tensor, value: Tensor) -> Tensor:
    """Copies `value` into `state`, with subnormal numbers replaced by zero.

    Decaying state would otherwise get stuck among the subnormals, where arithmetic is slow.
    """
    return state.copy_(_without_subnormals(value, state.dtype))


@with_routines
def _without_subnormals(value: Tensor, dtype: DType) -> Tensor:
    return value.masked_fill(value.abs() < float(float_limits(dtype.numpy).smallest_normal), 0)


def penalized(grad: Tensor, parameter: Tensor, weight_decay: float, maximize: bool) -> Tensor:
    """The gradient to descend along, with that of an L2 penalty added."""
    if maximize:
        grad = -grad
    return grad + weight_decay * parameter if weight_decay != 0 else grad


def update_rows(
    update: Callable[..., None], parameter: Tensor, grad: SparseRows, *state: Tensor, **options: Any
) -> None:
    """Runs a dense `update` on just the rows that a sparse gradient names."""
    indices, grad_rows, _ = grad.coalesce()
    tables = (parameter, *state)
    rows = [apply(Gather(), table, indices) for table in tables]
    update(rows[0], grad_rows, *rows[1:], **options)
    for table, updated in zip(tables, rows):
        set_rows(table, indices, updated)
