"""A checksum of all that some objects hold, which shows whether running their code changed them."""

from __future__ import annotations

import pickle
import types
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from treadle import Tensor
from treadle.utils.holdings import Scope, is_library, walk

MOST_ELEMENTS = 1 << 24  # Of a larger array, rows are sampled.


def digest(roots: Iterable[object], ignored: tuple[type, ...] = ()) -> int | None:
    """A checksum of the objects, and of the globals and closure variables that their code names.

    It is None if they hold state that cannot be seen, as an open file or an iterator does.
    """
    roots = list(roots)
    scopes = (x for _, x in walk(roots, _is_users) if isinstance(x, Scope))
    variables = [x.read() for x in scopes if x.names or isinstance(x.owner, types.CellType)]
    try:
        _Pickler(sink := _Sink(), ignored).dump([roots, variables])
    except Exception:  # Each type refuses to be pickled in its own way.
        return None
    return sink.crc


def checksum(values: Tensor | np.ndarray) -> int:
    """The CRC-32 of the elements."""
    array = values.numpy(force=True) if isinstance(values, Tensor) else values
    return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def _is_users(value: object) -> bool:
    if isinstance(value, types.ModuleType):
        return not is_library(value.__name__)
    return not (isinstance(value, type) and is_library(value.__module__))


class _Sink:
    crc = 0

    def write(self, data: Any) -> None:
        self.crc = zlib.crc32(data, self.crc)


class _Pickler(pickle.Pickler):
    """Writes names for code and checksums for arrays. Nothing ever loads what it writes."""

    def __init__(self, file: _Sink, ignored: tuple[type, ...]) -> None:
        super().__init__(file)
        self._ignored = ignored

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, (*self._ignored, property, staticmethod, classmethod)):
            return str, ()
        if isinstance(value, Tensor):
            value = value.numpy(force=True)
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            rows = value[:: value.size // MOST_ELEMENTS + 1] if value.ndim else value
            return str, (f"{value.shape} {checksum(rows)}",)
        if value is not str and isinstance(value, type | types.FunctionType | types.ModuleType):
            is_importable = not isinstance(value, types.ModuleType) and is_library(value.__module__)
            if not is_importable or "<" in value.__qualname__:
                return str, (value.__name__,)
        return NotImplemented
