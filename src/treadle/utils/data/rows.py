"""A batch as row numbers and whole arrays, for a compiled step to gather."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

import treadle
from treadle import Tensor
from treadle.core.dispatch import apply
from treadle.core.primitives import Gather
from treadle.core.state import wrap
from treadle.utils.data.collate import WITHHELD, Shared, default_convert, is_numeric

Names = tuple[str, ...] | None  # None if a batch is one tensor, and empty if it is a list.


class Rows(NamedTuple):
    """A batch that is yet to be gathered.

    A compiled step does that as it goes: each thread fetches the rows that it works on, and none
    fetches an entry that the model ignores.
    """

    names: Names
    entries: list[Any]
    positions: Any

    def gather(self) -> Any:
        index = treadle.as_tensor(self.positions)
        return as_batch(self.names, [_gather(entry, index) for entry in self.entries])


class _Spaced(NamedTuple):
    """Rows that begin every `step` elements, as in `table[:, :-1]` or in sliding windows.

    Given such a view as it is, a compiled step would copy all of it on each call.
    """

    elements: Tensor
    step: int
    row_shape: tuple[int, ...]


def for_step(entry: Any) -> Any:
    """Prepares a dataset's entry for `Rows`. None means that a compiled step cannot gather it."""
    if isinstance(entry, Shared):
        return entry
    if not isinstance(entry, Tensor):
        return WITHHELD if isinstance(entry, np.ndarray) and not is_numeric(entry) else None
    if entry.requires_grad:
        return None
    if entry.is_contiguous():
        return entry
    step, row = entry.stride(0), entry[0]
    if not (entry.is_cpu and step > 0 and row.is_contiguous()):
        return None
    length = (len(entry) - 1) * step + row.numel()
    elements = as_strided(entry.numpy(), (length,), (entry.element_size(),), writeable=False)
    return _Spaced(wrap(elements), step, tuple(row.shape))


def _gather(entry: Any, index: Tensor) -> Any:
    if isinstance(entry, _Spaced):
        rows = entry.elements.unfold(0, math.prod(entry.row_shape), entry.step)
        return apply(Gather(), rows, index).view(len(index), *entry.row_shape)
    return apply(Gather(), entry, index) if isinstance(entry, Tensor) else default_convert(entry)


def as_batch(names: Names, entries: list[Any]) -> Any:
    if names is None:
        return entries[0]
    return dict(zip(names, entries)) if names else entries
