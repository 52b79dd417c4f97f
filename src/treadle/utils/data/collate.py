"""From a list of samples to one batch with the same structure."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

import treadle
from treadle import Tensor
from treadle.core import short
from treadle.core.recording import is_compiling
from treadle.core.trees import leaves_of


@dataclass(frozen=True, eq=False)
class Shared:
    """Marks an entry that is the same for all rows. A batch holds its `value` once, as it is."""

    value: Any


class _Withheld:
    """Replaces an entry of text or objects in the batch that a compiled step gets.

    Each new list of names or paths would otherwise make the step be traced again.
    """

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError(
            "Trainer: the loss looks at an entry of the batch that holds text or objects; "
            "turn it into numbers, or pass compile=False"
        )

    __iter__ = __len__ = __getitem__ = __eq__ = __ne__ = _refuse


WITHHELD = _Withheld()


def is_numeric(array: np.ndarray | np.generic) -> bool:
    return array.dtype.kind in "biuf" or array.dtype.name == "bfloat16"


def arrays_in(batch: Any) -> list[Any]:
    """The tensors and arrays in nested dicts, lists and tuples."""
    return [entry for entry in leaves_of(batch) if isinstance(entry, Tensor | np.ndarray)]


def default_convert(data: Any) -> Any:
    """The same structure, with tensors in place of NumPy's numbers and arrays."""
    match data:
        case Shared(value):
            return default_convert(value)
        case np.ndarray() | np.generic() if is_numeric(data):
            return treadle.as_tensor(np.asarray(data))
        case Mapping():
            return {key: default_convert(value) for key, value in data.items()}
        case list() | tuple():
            return _like(data, map(default_convert, data))
    return data


def default_collate(batch: Sequence[Any]) -> Any:
    """Stacks the samples' numbers, arrays and tensors along a new first axis. Text stays a list."""
    match first := batch[0]:
        case Shared():
            return default_convert(first)
        case Tensor():
            if not is_compiling() and (stacked := short.stack(batch)) is not NotImplemented:
                return stacked
            _check_alike("shapes", {tuple(sample.shape) for sample in batch})
            if any(x.requires_grad or x.is_cuda or x.dtype is not first.dtype for x in batch):
                return treadle.stack(list(batch))
            return treadle.from_numpy(np.array([sample.numpy() for sample in batch]))
        case str() | bytes():
            return list(batch)
        case np.ndarray() | np.generic() if is_numeric(first):
            _check_alike("shapes", set(map(np.shape, batch)))
            return treadle.from_numpy(np.array(batch))
        case float():
            return treadle.tensor(list(batch), dtype=treadle.float64)
        case int():
            return treadle.tensor(list(batch))
        case Mapping():
            return {key: default_collate([sample[key] for sample in batch]) for key in first}
        case Sequence():
            _check_alike("lengths", set(map(len, batch)))
            return _like(first, map(default_collate, zip(*batch)))
    raise TypeError(
        "default_collate: a sample must hold tensors, numeric arrays, numbers, text, dicts or "
        f"lists, not {type(first).__name__}; pass a collate_fn"
    )


def _like(sequence: Any, items: Iterable[Any]) -> Any:
    """Puts `items` in a list, or in the type of `sequence` if that is a named tuple."""
    return type(sequence)(*items) if hasattr(sequence, "_fields") else list(items)


def _check_alike(what: str, sizes: set[Any]) -> None:
    if len(sizes) > 1:
        raise RuntimeError(
            f"default_collate: each sample in a batch should be of equal size, but their {what} "
            f"include {min(sizes)} and {max(sizes)}; use pad_ragged, or pass a collate_fn"
        )
