"""What must happen to a loader's batches before a step can take them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

import treadle
from treadle import Tensor
from treadle.core.trees import map_leaves
from treadle.utils.data.collate import WITHHELD, Shared, arrays_in, default_convert, is_numeric
from treadle.utils.data.rows import Rows

Stage: TypeAlias = Callable[[Any], Any]


class Staging:
    def __init__(self, parameter: Tensor, is_compiled: bool) -> None:
        self._parameter, self.is_compiled = parameter, is_compiled

    def plan(self, batch: Any) -> list[Stage]:
        """The stages that batches like this one need: often none, which costs a step nothing."""
        is_deferred, device = isinstance(batch, Rows), self._parameter.device
        arrays = arrays_in(batch.entries if is_deferred else batch)
        is_elsewhere = any(str(array.device) != str(device) for array in arrays)
        stages: list[Stage] = []
        if is_deferred and is_elsewhere:
            stages.append(Rows.gather)
        elif not is_deferred and replaced(self._for_step, batch) is not batch:
            stages.append(lambda batch: replaced(self._for_step, batch))
        if is_elsewhere or (not self.is_compiled and any(map(_is_array, arrays_in(batch)))):
            stages.append(lambda batch: replaced(self._moved, batch))
        return stages

    def _for_step(self, entry: Any) -> Any:
        if isinstance(entry, Shared):
            return default_convert(entry)
        is_objects = isinstance(entry, np.ndarray) and not is_numeric(entry)
        return WITHHELD if self.is_compiled and (_is_text(entry) or is_objects) else entry

    def _moved(self, entry: Any) -> Any:
        if isinstance(entry, Tensor) or _is_array(entry):
            return treadle.as_tensor(entry, device=self._parameter.device)
        return entry


def _is_array(entry: Any) -> bool:
    return isinstance(entry, np.ndarray) and is_numeric(entry)


def _is_text(entry: Any) -> bool:
    return isinstance(entry, list | tuple) and {*map(type, entry)} in ({str}, {bytes})


def replaced(change: Stage, batch: Any) -> Any:
    """`batch` with its entries changed, at any depth; the same object if none is.

    A list of strings is one entry. So is a mapping that is no dict, which could not be rebuilt.
    """
    return map_leaves(change, batch, _is_entry)


def _is_entry(branch: Any) -> bool:
    return not isinstance(branch, dict | list | tuple) or _is_text(branch)
