"""All of a model's parameters as one vector, and back."""

from __future__ import annotations

from collections.abc import Iterable

import treadle
from treadle import Tensor, no_grad


def parameters_to_vector(parameters: Iterable[Tensor]) -> Tensor:
    """The elements of all the parameters, end to end, as one new vector."""
    return treadle.cat([parameter.reshape(-1) for parameter in parameters])


@no_grad()
def vector_to_parameters(vec: Tensor, parameters: Iterable[Tensor]) -> None:
    """Copies consecutive runs of `vec` into the parameters."""
    targets = list(parameters)
    sizes = [target.numel() for target in targets]
    if vec.shape != (sum(sizes),):
        raise RuntimeError(
            f"vector_to_parameters: expected shape {[sum(sizes)]}, got {list(vec.shape)}"
        )
    for target, values in zip(targets, vec.split(sizes)):
        target.copy_(values.reshape(target.shape))
