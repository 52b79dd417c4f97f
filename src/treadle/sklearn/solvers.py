"""Runs the compiled step: epochs of Adam or SGD, or SciPy's L-BFGS."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import optimize
from sklearn.exceptions import ConvergenceWarning

import treadle
from treadle import Tensor
from treadle.sklearn.batches import Batches
from treadle.sklearn.step import Plan, State, gradients, step

# Up to this many steps, each of so many products, eager code is done before compiling would be.
MOST_EAGER_STEPS, MOST_EAGER_PRODUCTS = 100, 1 << 20
KEPT_PROGRAMS = 32


class Descent:
    """The state of Adam or SGD, which lasts from one `partial_fit` to the next."""

    def __init__(self, plan: Plan, module: Any, parameters: list[Tensor], rate: float) -> None:
        self.plan, self.rate, self._module = plan, rate, module
        self._averages = [treadle.zeros_like(x) for x in parameters]
        self._squares = [treadle.zeros_like(x) for x in parameters if plan.solver == "adam"]
        self._steps = treadle.zeros((), dtype=treadle.float64)
        self._own_program: Callable[..., Any] | None = None  # Only this module can use it.

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_own_program": None}

    def epochs(
        self, parameters: list[Tensor], batches: Batches, settings: list[float], count: float
    ) -> Callable[[np.ndarray], float]:
        """A function from an order of the rows to that epoch's loss, for about `count` calls."""
        values = treadle.tensor([self.rate, *settings], dtype=treadle.float64)
        total = values.new_zeros(())
        moments = self._averages, self._squares, self._steps
        state = State(parameters, *moments, total, values)
        run: Callable[..., Any] = step
        if _repays_compiling(parameters, batches, count):
            if self._module is None:
                run = _shared(step, _signature(self.plan, parameters, batches))
            else:
                run = self._own_program = self._own_program or treadle.compile(step)
        run = functools.partial(run, self.plan, self._module, batches.data, state)

        def epoch(order: np.ndarray) -> float:
            values[0] = self.rate
            total.zero_()
            for batch in batches.epoch(order):
                run(batch)
            return total.item() / batches.rows

        return epoch


def minimise(
    plan: Plan,
    module: Any,
    parameters: list[Tensor],
    batches: Batches,
    alpha: float,
    **options: Any,
) -> tuple[float, int]:
    """L-BFGS on one batch of all the rows, with SciPy's `options`. Gives loss and iterations."""
    batch = batches.whole()
    run: Callable[..., Any] = gradients
    if _repays_compiling(parameters, batches, options["maxiter"]):
        signature = _signature(plan, parameters, batches)
        run = _shared(gradients, signature) if module is None else treadle.compile(gradients)
    penalty = treadle.tensor(alpha, dtype=treadle.float64)
    ends = np.cumsum([parameter.numel() for parameter in parameters])[:-1]

    def flat(tensors: list[Tensor]) -> np.ndarray:
        return np.concatenate([x.numpy(force=True).ravel() for x in tensors], dtype=np.float64)

    def assign(point: np.ndarray) -> None:
        for parameter, part in zip(parameters, np.split(point, ends)):
            parameter.detach().copy_(treadle.from_numpy(part.reshape(parameter.shape)))

    def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        assign(point)
        loss, grads = run(plan, module, batches.data, parameters, penalty, batch)
        return loss.item(), flat(grads)

    result = optimize.minimize(
        objective, flat(parameters), method="L-BFGS-B", jac=True, options=options
    )
    assign(result.x)
    if not result.success:
        message = f"lbfgs failed to converge: {result.message}; raise max_iter, or scale the data"
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    return float(result.fun), min(result.nit, options["maxiter"])


def _repays_compiling(parameters: list[Tensor], batches: Batches, epochs: float) -> bool:
    products = sum(parameter.numel() for parameter in parameters) * batches.rows // len(batches)
    return epochs * len(batches) > MOST_EAGER_STEPS or products > MOST_EAGER_PRODUCTS


def _signature(plan: Plan, parameters: list[Tensor], batches: Batches) -> object:
    return plan, tuple((x.shape, x.dtype) for x in parameters), batches.shapes


@functools.lru_cache(maxsize=KEPT_PROGRAMS)
def _shared(function: Callable[..., Any], signature: object) -> Callable[..., Any]:
    """A compiled function for each signature, so that the code of old ones is let go."""
    return treadle.compile(function)
