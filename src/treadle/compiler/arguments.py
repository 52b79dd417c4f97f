"""Converts the NumPy arrays among a compiled function's arguments to tensors."""

from __future__ import annotations

import copy
import dataclasses
import operator
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from treadle.core.functions.creation import from_numpy
from treadle.core.state import is_tensor

if TYPE_CHECKING:
    from treadle.core.tensor import Tensor

MAX_NESTING = 32  # Containers that lie deeper than this are passed on as they are.


class Arguments:
    """`args` and `kwargs` as the function gets them. A container with an array in it is a copy."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.tensors: dict[int, Tensor] = {}  # By the `id` of their arrays.
        self._copies: list[tuple[Any, Any, Any]] = []  # An original, its copy, and what that held.
        self._converted: dict[int, Any] = {}
        self.args = self._convert(args, 0)
        self.kwargs = {name: self._convert(value, 1) for name, value in kwargs.items()}

    def pass_changes_back(self) -> None:
        """Does to the caller's containers what the function did to their copies."""
        for original, twin, before in self._copies:
            now = _contents(twin)
            if list(now) == list(before) and all(map(operator.is_, now.values(), before.values())):
                continue
            old = _contents(original)
            kept = {key: old[key] if before.get(key, self) is x else x for key, x in now.items()}
            for key, item in kept.items():  # What was an array stays one.
                if id(old.get(key)) in self.tensors and is_tensor(item) and not item.requires_grad:
                    kept[key] = item.numpy(force=True)
            _fill(original, kept)

    def _convert(self, value: Any, depth: int) -> Any:
        if (
            isinstance(value, np.ndarray)
            and value.dtype.kind in "biuf"
            and not hasattr(value, "mask")
        ):
            if id(value) not in self.tensors:
                self.tensors[id(value)] = from_numpy(value)
            return self.tensors[id(value)]
        if depth > MAX_NESTING or not _is_container(value):
            return value
        if id(value) in self._converted:
            return self._converted[id(value)]
        self._converted[id(value)] = value
        old = _contents(value)
        new = {key: self._convert(item, depth + 1) for key, item in old.items()}
        if all(map(operator.is_, new.values(), old.values())):
            return value
        if isinstance(value, tuple):
            twin = tuple.__new__(type(value), new.values())
        else:
            _fill(twin := copy.copy(value), new)
            self._copies.append((value, twin, new))
        self._converted[id(value)] = twin
        return twin


def _is_container(value: object) -> bool:
    """Whether to look inside `value` for arrays: it is plain data, and not a model or the like."""
    if isinstance(value, tuple | list | dict | SimpleNamespace):
        return True
    if not hasattr(type(value), "__dataclass_fields__") and not _carries_arrays(value):
        return False
    return not callable(value) and not any(map(callable, _contents(value).values()))


def _carries_arrays(value: object) -> bool:
    """Whether `value` is an object whose attributes are all arrays."""
    attributes = getattr(value, "__dict__", None) if type(value).__dictoffset__ else None
    return bool(attributes) and all(isinstance(x, np.ndarray) for x in attributes.values())  # type: ignore[union-attr]


def _contents(container: Any) -> dict[Any, Any]:
    if isinstance(container, tuple | list):
        return dict(enumerate(container))
    if isinstance(container, dict):
        return dict(container)
    if hasattr(container, "__dict__"):
        return dict(vars(container))
    return {field.name: getattr(container, field.name) for field in dataclasses.fields(container)}


def _fill(container: Any, contents: dict[Any, Any]) -> None:
    if isinstance(container, list):
        container[:] = contents.values()
    elif isinstance(container, dict) or hasattr(container, "__dict__"):
        entries = container if isinstance(container, dict) else vars(container)
        entries.clear()
        entries.update(contents)
    else:
        for name, value in contents.items():
            object.__setattr__(container, name, value)
