"""Checks of gradient rules against central finite differences. Use float64 inputs."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import treadle
from treadle.autograd.functional import jacobian_blocks
from treadle.autograd.gradients import as_tuple, grad
from treadle.core.grad_mode import enable_grad
from treadle.core.tensor import Tensor


class GradcheckError(RuntimeError):
    """A gradient differs from its estimate by finite differences."""


@enable_grad
def gradcheck(
    func: Callable[..., Any],
    inputs: Tensor | Sequence[Any],
    *,
    eps: float = 1e-6,
    atol: float = 1e-5,
    rtol: float = 1e-3,
    raise_exception: bool = True,
    fast_mode: bool = False,
) -> bool:
    """Compares the gradients of `func` with central finite differences of step `eps`.

    It checks the derivative of each output by each input that requires grad, within
    `atol + rtol * abs(estimate)`. A mismatch raises `GradcheckError`, or returns False if
    `raise_exception` is false. Use `float64` inputs. Every element is checked, whatever `fast_mode`
    says.

    Examples:
        >>> x = treadle.randn(3, dtype=treadle.float64, requires_grad=True)
        >>> treadle.autograd.gradcheck(treadle.tanh, x)
        True
    """
    args = as_tuple(inputs)
    variables = _variables(args)
    if any(x.dtype is not treadle.float64 for x in variables):
        warnings.warn("gradcheck: the check will likely fail without float64 inputs", stacklevel=3)
    analytical = [jacobian_blocks(output, variables) for output in _floats(func(*args))]
    for j, variable in enumerate(variables):
        for i, expected in enumerate(_differences(lambda: _floats(func(*args)), variable, eps)):
            found = analytical[i][j].numpy(force=True).reshape(expected.shape)
            if np.allclose(found, expected, rtol, atol):
                continue
            if not raise_exception:
                return False
            raise GradcheckError(
                f"Jacobian mismatch for output {i} with respect to input {j},\n"
                f"numerical:\n{expected}\nanalytical:\n{found}"
            )
    return True


@enable_grad
def gradgradcheck(
    func: Callable[..., Any],
    inputs: Tensor | Sequence[Any],
    grad_outputs: Tensor | Sequence[Tensor] | None = None,
    **options: Any,
) -> bool:
    """Checks the second derivatives of `func`, by running `gradcheck` on its backward pass."""
    args = as_tuple(inputs)
    if grad_outputs is None:
        random = np.random.default_rng(0)
        grad_outputs = [
            y.new_tensor(random.uniform(-1, 1, y.shape), requires_grad=True)
            for y in _floats(func(*args))
        ]
    seeds = as_tuple(grad_outputs)

    def backward(*_: Any) -> tuple[Tensor, ...]:
        live = [(y, seed) for y, seed in zip(_floats(func(*args)), seeds) if y.requires_grad]
        outputs, weights = [y for y, _ in live], [seed for _, seed in live]
        return grad(outputs, _variables(args), weights, create_graph=True, materialize_grads=True)

    return gradcheck(backward, (*args, *seeds), **options)


def _variables(args: Sequence[Any]) -> list[Tensor]:
    variables = [x for x in args if isinstance(x, Tensor) and x.requires_grad]
    if not variables:
        raise ValueError("gradcheck: at least one input must require grad")
    return variables


def _floats(outputs: Any) -> list[Tensor]:
    return [y for y in as_tuple(outputs) if isinstance(y, Tensor) and y.dtype.is_floating_point]


def _differences(run: Callable[[], list[Tensor]], x: Tensor, eps: float) -> list[np.ndarray]:
    """Each output's derivative by `x`, as a matrix. `x` is nudged in place and put back."""
    values = x.detach().numpy()
    matrices = [np.zeros((y.numel(), values.size)) for y in run()]
    for column, place in enumerate(np.ndindex(values.shape)):
        original = values[place]
        try:
            for step in (eps, -eps):
                values[place] = original + step
                for matrix, y in zip(matrices, run()):
                    matrix[:, column] += y.detach().double().numpy().ravel() / (2 * step)
        finally:
            values[place] = original
    return matrices
