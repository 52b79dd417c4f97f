"""Splitting a nested object into named arrays and an outline in JSON, and joining them again.

In an outline, None, numbers, strings and lists stand for themselves. Any other value is
`{kind: contents}`, with a kind from the closed list here.
"""

from __future__ import annotations

import argparse
import base64
import collections
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from treadle.core.devices import Device
from treadle.core.dtypes import DType, HalfType, bfloat16
from treadle.core.functions.arguments import Size
from treadle.core.functions.coo import SparseTensor, sparse_coo_tensor
from treadle.core.functions.creation import from_numpy
from treadle.core.kinds import is_bfloat16
from treadle.core.tensor import Tensor
from treadle.nn import Module, Parameter
from treadle.serialization import classes
from treadle.serialization.elements import DTYPES

MAX_DEPTH = 100

# A file has the lowest version that can hold it, so that older releases read what they can.
FIRST_VERSION, LATEST_VERSION = 1, 2

# Subclasses come before their bases, since a value takes the first kind that it is.
_COLLECTIONS: dict[str, type[Any]] = {
    "size": Size,
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
}
_MAPPINGS: dict[str, type[Any]] = {
    "counter": collections.Counter,
    "ordered_dict": collections.OrderedDict,
    "dict": dict,
}
_PLAIN = (bool, int, float, str, bytes, list, tuple, set, frozenset, dict)
_KEPT = {*_PLAIN, *_COLLECTIONS.values(), *_MAPPINGS.values(), np.float64}
_RESERVED_NAME = "__metadata__"

Keys: TypeAlias = tuple[object, ...]


class Splitter:
    """Gives outlines, and collects the arrays, each named by its keys, joined by dots."""

    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self.version = FIRST_VERSION
        # What modules hold keeps its identity: weights may be tied, or a child name its parent.
        self._shared: dict[int, Any] = {}
        self._open_modules = 0

    def outline(self, value: object, keys: Keys = ()) -> Any:
        if len(keys) > MAX_DEPTH:
            raise ValueError(f"save: the object holds itself, or is over {MAX_DEPTH} levels deep")
        if id(value) in self._shared:
            return self._shared[id(value)]
        is_subclass = isinstance(value, _PLAIN) and type(value) not in _KEPT
        if is_subclass and self._open_modules:  # The module's code would not work on its base.
            raise _refusal(value, keys)
        match value:
            case None | bool() | int() | float() | str():
                return value
            case np.generic() if value.dtype.kind in "biuf" and value.itemsize <= 8:
                return value.item()
            case Tensor():
                kind = "parameter" if isinstance(value, Parameter) else "tensor"
                entry = {kind: [self._store(value.numpy(force=True), keys), value.requires_grad]}
                if self._open_modules:
                    self._shared[id(value)] = entry
                return entry
            case np.ndarray() if value.dtype.kind in "biuf" and not np.ma.is_masked(value):
                return {"array": self._store(value, keys)}
            case bytes():
                return {"bytes": base64.b64encode(value).decode()}
            case DType() if value is not bfloat16:
                return {"dtype": value.name}
            case Device():
                return {"device": str(value)}
            case list():
                return [self.outline(item, (*keys, index)) for index, item in enumerate(value)]
            case tuple() | set() | frozenset():
                if not isinstance(value, tuple):
                    _check_hashed(value, keys)
                return {_kind(value, _COLLECTIONS): self.outline(list(value), keys)}
            case dict():
                _check_hashed(tuple(value), keys)
                pairs = [
                    [self.outline(key, (*keys, key)), self.outline(item, (*keys, key))]
                    for key, item in value.items()
                ]
                return {_kind(value, _MAPPINGS): pairs}
        self.version = LATEST_VERSION
        return self._outline_added_kind(value, keys)

    def _outline_added_kind(self, value: object, keys: Keys) -> Any:
        """The kinds that version 1 lacks."""
        match value:
            case HalfType() | DType():
                return {"dtype": value.name}
            case SparseTensor():
                parts = {"indices": value._indices(), "values": value._values()}
                names = [self._store(x.numpy(force=True), (*keys, key)) for key, x in parts.items()]
                return {"sparse": [*names, list(value.shape), value.is_coalesced()]}
            case argparse.Namespace() if type(value) is argparse.Namespace:
                return {"namespace": self._attributes(value, keys)}
            case Module() if not classes.obstacle(type(value)) and not value._hooks:
                number = len(self._shared)
                self._shared[id(value)] = {"same_module": number}
                self._open_modules += 1
                attributes = self._attributes(value, keys)
                self._open_modules -= 1
                return {"module": [number, classes.class_name(value), attributes]}
        for name, function in classes.functions().items():
            if function is value:
                return {"function": name}
        raise _refusal(value, keys)

    def _attributes(self, owner: object, keys: Keys) -> dict[str, Any]:
        return {name: self.outline(item, (*keys, name)) for name, item in vars(owner).items()}

    def _store(self, array: np.ndarray, keys: Keys) -> str:
        name = ".".join(map(str, keys)) if keys else "value"
        while name in self.arrays or name == _RESERVED_NAME:
            name += f"#{len(self.arrays)}"
        if is_bfloat16(array.dtype):
            self.version = LATEST_VERSION
        self.arrays[name] = np.asarray(array, order="C")  # safetensors does not look at strides.
        return name


class Joiner:
    """Rebuilds what was split. A faulty outline gives KeyError, TypeError or ValueError."""

    def __init__(
        self, arrays: Mapping[str, np.ndarray], device: Device, weights_only: bool | None
    ) -> None:
        self._arrays, self._device, self._weights_only = arrays, device, weights_only
        self._tensors: dict[str, Tensor] = {}
        self._modules: dict[int, Module] = {}
        self._classes: dict[str, type[Module]] = {}

    def join(self, outline: Any, depth: int = 0) -> Any:
        if depth > MAX_DEPTH:
            raise ValueError(f"it is over {MAX_DEPTH} levels deep")
        if isinstance(outline, list):
            return [self.join(item, depth + 1) for item in outline]
        if not isinstance(outline, dict):
            return outline
        [(kind, contents)] = outline.items()
        match kind, contents:
            case "tensor" | "parameter", [str(name), bool(requires_grad)]:
                if name not in self._tensors:
                    data = self._tensor(name).requires_grad_(requires_grad)
                    self._tensors[name] = (
                        data if kind == "tensor" else Parameter(data, requires_grad)
                    )
                return self._tensors[name]
            case "array", str(name):
                return self._arrays[name]
            case "sparse", [str(indices), str(values), list(shape), bool(is_coalesced)]:
                parts = self._tensor(indices), self._tensor(values)
                return sparse_coo_tensor(*parts, shape, is_coalesced=is_coalesced)
            case "bytes", str(text):
                return base64.b64decode(text, validate=True)
            case "dtype", str(name):
                return DTYPES[name]
            case "device", str(name):
                return Device(name)
            case "function", str(name):
                return classes.functions()[name]
            case "namespace", dict(attributes):
                return self._filled(argparse.Namespace(), attributes, depth)
            case "module", [int(number), str(name), dict(attributes)]:
                if name not in self._classes:
                    self._classes[name] = classes.find_class(name, self._weights_only)
                self._modules[number] = object.__new__(self._classes[name])
                return self._filled(self._modules[number], attributes, depth)
            case "same_module", int(number):
                return self._modules[number]
            case _, list() if kind in _COLLECTIONS:
                items = self.join(contents, depth)
                if not issubclass(_COLLECTIONS[kind], tuple):
                    _check_hashed(tuple(items), None)
                return _COLLECTIONS[kind](items)
            case _, list() if kind in _MAPPINGS and all(type(pair) is list for pair in contents):
                pairs = [self.join(pair, depth) for pair in contents]
                _check_hashed(tuple(key for key, _ in pairs), None)
                return _MAPPINGS[kind](dict(pairs))
        raise ValueError(f"it has a malformed entry of kind {kind[:40]!r}")

    def _tensor(self, name: str) -> Tensor:
        return from_numpy(self._arrays[name]).to(self._device)

    def _filled(self, owner: object, attributes: dict[str, Any], depth: int) -> object:
        values = {name: self.join(item, depth + 1) for name, item in attributes.items()}
        object.__getattribute__(owner, "__dict__").update(values)  # Past any hook of its class.
        return owner


def _check_hashed(items: Any, keys: Keys | None) -> None:
    """Refuses a module as a dict's key or in a set, since hashing it could run its class's code."""
    for item in items:
        if issubclass(type(item), tuple):
            _check_hashed(item, keys)
        elif issubclass(type(item), Module):
            where = "it has" if keys is None else f"save: {_place(keys)} has"
            raise TypeError(f"{where} a module as a key or in a set")


def _kind(value: object, kinds: dict[str, type[Any]]) -> str:
    return next(kind for kind, base in kinds.items() if isinstance(value, base))


def _place(keys: Keys) -> str:
    return "obj" + "".join(f"[{key!r}]" for key in keys)


def _refusal(value: object, keys: Keys) -> TypeError:
    what = f"an array of {value.dtype}" if isinstance(value, np.ndarray) else type(value).__name__
    if isinstance(value, Module):
        cause = classes.obstacle(type(value)) or "It has hooks"
        way_out = f"{cause}. Save model.state_dict(), and later call the model's load_state_dict."
    elif hasattr(value, "state_dict"):
        way_out = "Save its state_dict() instead."
    elif callable(value):
        way_out = "Use a module or one of treadle's functions, or save only a state_dict()."
    else:
        way_out = "Use tensors, arrays, numbers, strings and None, in dicts, lists and tuples."
    return TypeError(
        f"save: cannot save {_place(keys)} ({what}), because files hold data and no code. {way_out}"
    )
