"""Shorter ways through `Categorical`, which a policy builds for every step of an episode.

On a few numbers, PyTorch's checks take several times as long as the work. Each function here
proves more cheaply that they would pass, and otherwise calls the `original`, which raises.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.distributions import Categorical

from treadle.pytorch.adapter import in_force
from treadle.pytorch.memory import Declined
from treadle.pytorch.operands import was_deferred

MOST_LISTED = 64  # Elements that are quicker to check in Python.
SIMPLEX_TOLERANCE = 1e-6  # PyTorch's, for the sum of a row.
ROUNDING = 2.0**-24  # The most that one float32 addition moves a sum near one.

_CONSTRAINTS = dict(Categorical.arg_constraints)


def build(
    original: Any, self: Any, probs: Any = None, logits: Any = None, validate_args: Any = None
) -> None:
    if (
        validate_args is None
        and _is_ordinary(self, logits if probs is None else probs)
        and self._validate_args
        and self.arg_constraints == _CONSTRAINTS
        and not vars(self)
        and (probs is None or _is_short(probs))
    ):
        original(self, probs, logits, False)
        del self._validate_args
        given = self._param
        if given.numel() and (given.equal(given) if probs is None else _is_on_simplex(given)):
            return
    original(self, probs, logits, validate_args)


def sample(original: Any, self: Any, sample_shape: Any = ()) -> Any:
    """These are the draws that `multinomial` makes for one sample."""
    if type(sample_shape) is tuple and not sample_shape and _is_ordinary(self, probs := self.probs):
        is_small = probs.numel() <= MOST_LISTED and probs.is_contiguous()
        if is_small and probs.shape == _shape_of(self) and _can_be_drawn_from(probs):
            probs = probs.detach()
            return (probs / torch.empty_like(probs).exponential_()).argmax(-1)
    return original(self, sample_shape)


def log_prob(original: Any, self: Any, value: Any) -> Any:
    """`gather` makes the same test of the range."""
    if (
        _is_ordinary(self, value)
        and value.dtype is torch.int64
        and value.shape == self._batch_shape
        and (logits := self.logits).shape == _shape_of(self)
    ):
        try:
            return logits.gather(-1, value.unsqueeze(-1)).squeeze(-1)
        except (IndexError, RuntimeError) as error:
            if was_deferred(error):
                raise
    return original(self, value)


def _shape_of(distribution: Any) -> tuple[int, ...]:
    """The shape of its parameters, unless the program has replaced them."""
    return *distribution._batch_shape, distribution._num_events


def _is_ordinary(distribution: Any, tensor: Any) -> bool:
    adapter = in_force.adapter
    if adapter is None or type(distribution) is not Categorical or type(tensor) is not torch.Tensor:
        return False
    try:
        adapter.check_settings()
    except Declined:
        return False
    return tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_nested


def _is_short(probs: torch.Tensor) -> bool:
    """Whether it can be listed, and half the tolerance covers the rounding of a row's sum."""
    if not probs.ndim or probs.numel() > MOST_LISTED or probs.dtype is not torch.float32:
        return False
    return probs.shape[-1] * ROUNDING <= SIMPLEX_TOLERANCE / 2


def _rows(probs: torch.Tensor) -> list[list[float]]:
    return (probs if probs.ndim == 2 else probs.reshape(-1, probs.shape[-1])).tolist()


def _is_on_simplex(probs: torch.Tensor) -> bool:
    return all(min(row) >= 0 and abs(sum(row) - 1) < SIMPLEX_TOLERANCE / 2 for row in _rows(probs))


def _can_be_drawn_from(probs: torch.Tensor) -> bool:
    if probs.dtype is not torch.float32 or not probs.numel():
        return False
    return all(min(row) >= 0 and 0 < sum(row) < math.inf for row in _rows(probs))
