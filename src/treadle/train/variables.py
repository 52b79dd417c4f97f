"""State that is in no `state_dict`: a loss's running mean, a dropout rate, a frozen layer.

A checkpoint holds only what the run has changed. So constant data stays out of it, and a setting
that the user edits before resuming applies.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import types
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np

import treadle
from treadle import Tensor, nn
from treadle.optim import Optimizer
from treadle.optim.lr_scheduler import LRScheduler
from treadle.utils.data import Dataset, Sampler
from treadle.utils.data.collate import is_numeric
from treadle.utils.digest import checksum
from treadle.utils.holdings import SCALARS, Scope, is_library, walk

MOST_BYTES = 64 << 20  # A larger array is taken for data, and its elements are not watched.

# The libraries' types that are searched. Others, such as optimizers and loggers, are left alone.
_SEARCHED = (
    *(Scope, dict, list, tuple, deque, types.SimpleNamespace, argparse.Namespace),
    *(types.FunctionType, types.MethodType, functools.partial, property, staticmethod, classmethod),
    *(nn.Module, Dataset, Sampler),
)

# "assigned", "edited" in place, or "trained" for `requires_grad`; a scope's path; a key; a value.
Change = tuple[str, str, Any, Any]


class Variables:
    """The variables that `roots` hold, compared with their values when this was made.

    Those inside an object of the `skipped` type are left to another `Variables`.
    """

    def __init__(self, roots: Iterable[object], skipped: type) -> None:
        found = list(walk(roots, lambda x: _is_searched(x) and not isinstance(x, skipped)))
        # Whether `preserved` can undo all that their code may do.
        self.can_undo = not any(isinstance(x, Iterator | Optimizer | LRScheduler) for _, x in found)
        self._scopes = {path: x for path, x in found if isinstance(x, Scope)}
        self._start = {path: scope.read() for path, scope in self._scopes.items()}
        self._checksums = {id(x): checksum(x) for x in self._arrays(self._start.values())}
        self._trained = {id(x): x.requires_grad for x in self._tensors()}
        self._loaded: set[tuple[str, str, Any]] = set()  # Changed before the last resume.

    def changes(self, saved_elsewhere: Collection[int] = ()) -> list[Change]:
        """What differs from the start, but for the values of the tensors with these ids."""
        return [x for path in self._scopes for x in self._changes_in(path, saved_elsewhere)]

    def _changes_in(self, path: str, saved_elsewhere: Collection[int]) -> Iterator[Change]:
        scope, old = self._scopes[path], self._start[path]
        new, assigned = scope.read(), {}
        for key, value in new.items():
            if isinstance(value, Tensor) and _is_plain(key) and self._is_toggled(path, key, value):
                yield "trained", path, key, value.requires_grad
            if id(value) in saved_elsewhere:
                continue
            is_kept = key in old and _is_same(old[key], value)
            if not is_kept or ("assigned", path, key) in self._loaded:
                assigned[key] = value
            elif _is_plain(key) and self._is_edited(path, key, value):
                yield "edited", path, key, _detached(value)
        # A flag such as `is_open` must not be restored without the object that it speaks of.
        is_whole = all(_is_plain(key) and _is_plain(x) for key, x in assigned.items())
        is_whole &= len(new) == len(old) or isinstance(scope.owner, dict)
        for key, value in assigned.items():
            if _is_plain(key) and (is_whole or (_is_array(value) and _is_array(old.get(key)))):
                yield "assigned", path, key, _detached(value)

    def load(self, changes: Iterable[Change], device: Any = "cpu") -> None:
        """Those for variables that the program no longer has are skipped."""
        for kind, path, key, value in changes:
            if (scope := self._scopes.get(path)) is None:
                continue
            present = scope.read()
            own: Any = present.get(key)
            if kind == "assigned" and (key in present or isinstance(scope.owner, dict)):
                if isinstance(value, Tensor):
                    value = value.to(own.device if isinstance(own, Tensor) else device)
                scope.write(key, _detached(value))
            elif kind == "trained" and isinstance(own, Tensor) and own.is_leaf:
                own.requires_grad_(value)
            elif kind == "edited" and _is_array(own) and np.shape(own) == np.shape(value):
                _overwrite(own, value)
            self._loaded.add((kind, path, key))

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        """Undoes what the block does to the variables, and to the arrays in them."""
        scopes = list(self._scopes.values())
        values = [scope.read() for scope in scopes]
        lengths = [(x.owner, len(x.owner)) for x in scopes if isinstance(x.owner, list)]
        copies = [(array, _detached(array)) for array in self._arrays(values)]
        try:
            yield
        finally:
            for owner, length in lengths:
                del owner[length:]
            for scope, old in zip(scopes, values):
                _rebind(scope, old)
            for array, saved in copies:
                if checksum(array) != checksum(saved):
                    _overwrite(array, saved)

    def _is_toggled(self, path: str, key: Any, tensor: Tensor) -> bool:
        was_trained = self._trained.get(id(tensor), tensor.requires_grad)
        return ("trained", path, key) in self._loaded or tensor.requires_grad != was_trained

    def _is_edited(self, path: str, key: Any, value: Any) -> bool:
        if id(value) not in self._checksums:
            return False
        return ("edited", path, key) in self._loaded or checksum(value) != self._checksums[
            id(value)
        ]

    def _tensors(self) -> Iterator[Tensor]:
        return (x for held in self._start.values() for x in held.values() if isinstance(x, Tensor))

    @staticmethod
    def _arrays(scopes: Iterable[dict[Any, Any]]) -> Iterable[Any]:
        return {id(x): x for held in scopes for x in held.values() if _is_array(x)}.values()


def _is_searched(value: Any) -> bool:
    if isinstance(value, types.ModuleType):
        return not is_library(value.__name__)
    kind = value if isinstance(value, type) else type(value)
    return isinstance(value, _SEARCHED) or not is_library(kind.__module__)


def _is_array(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.numel() * value.element_size() <= MOST_BYTES
    return type(value) is np.ndarray and is_numeric(value) and value.nbytes <= MOST_BYTES


def _is_plain(value: Any) -> bool:
    """Whether a file can hold it."""
    if type(value) is tuple:
        return all(map(_is_plain, value))
    is_number = isinstance(value, np.generic) and is_numeric(value)
    return type(value) in SCALARS or is_number or _is_array(value)


def _is_same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and isinstance(old, SCALARS) and old == new)


def _detached(value: Any) -> Any:
    """A copy that later steps leave alone."""
    if isinstance(value, tuple):
        return tuple(map(_detached, value))
    if isinstance(value, Tensor):
        return value.detach().clone()
    return value.copy() if isinstance(value, np.ndarray) else value


def _overwrite(array: Any, values: Any) -> None:
    if isinstance(array, Tensor):
        array.detach().copy_(treadle.as_tensor(values))
    else:
        array[...] = values


def _rebind(scope: Scope, old: dict[Any, Any]) -> None:
    new = scope.read()
    if isinstance(scope.owner, deque) and old:
        scope.owner.clear()
        scope.owner.extend(old.values())
        return
    for key in new.keys() - old.keys() if isinstance(scope.owner, dict) else ():
        del scope.owner[key]
    for key, value in old.items():
        if new[key] is not value if key in new else isinstance(scope.owner, dict):
            scope.write(key, value)
