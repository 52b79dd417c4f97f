"""Preparing the parameters of a distribution."""

from __future__ import annotations

from typing import Any

import treadle
from treadle.core import dtypes
from treadle.core.functions.promotion import convert
from treadle.core.tensor import Tensor


def broadcast_all(*values: Any) -> tuple[Tensor, ...]:
    """Tensors and numbers as tensors of one shape. Numbers take the first float tensor's type."""
    tensors = [x for x in values if isinstance(x, Tensor)]
    floats = [x.dtype for x in tensors if x.is_floating_point()]
    dtype = floats[0] if floats else dtypes.get_default_dtype()
    device = tensors[0].device if tensors else None
    return tuple(
        treadle.broadcast_tensors(
            *(x if isinstance(x, Tensor) else convert(x, dtype).to(device) for x in values)
        )
    )


def the_one_given(name: str, probs: Tensor | float | None, logits: Tensor | float | None) -> Tensor:
    if (probs is None) == (logits is None):
        raise ValueError(f"{name}: give either probs or logits, but not both")
    given = logits if probs is None else probs
    return given if isinstance(given, Tensor) else broadcast_all(given)[0]


def off_the_ends(probs: Tensor) -> Tensor:
    """Clamps probabilities away from 0 and 1, so that `log(p)` and `log(1 - p)` are finite."""
    margin = treadle.finfo(probs.dtype).eps
    return probs.clamp(margin, 1 - margin)
