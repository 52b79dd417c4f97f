"""Splitting a nested object into named arrays and an outline in JSON, and joining them again.

In an outline, None, numbers, strings and lists stand for themselves. Any other value is
`{kind: contents}`, with a kind from the closed list here: a file cannot name a class.
"""

from __future__ import annotations

import base64
import collections
from collections.abc import Mapping
from typing import Any

import numpy as np

from treadle.core.devices import Device
from treadle.core.dtypes import BY_NUMPY, DType
from treadle.core.functions.arguments import Size
from treadle.core.functions.creation import from_numpy
from treadle.core.tensor import Tensor
from treadle.nn import Module, Parameter

MAX_DEPTH = 100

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
_DTYPES = {dtype.name: dtype for dtype in BY_NUMPY.values()}
_RESERVED_NAME = "__metadata__"


def split(obj: object) -> tuple[Any, dict[str, np.ndarray]]:
    """The outline, and the arrays, each named by the keys that lead to it, joined by dots."""
    arrays: dict[str, np.ndarray] = {}

    def store(array: np.ndarray, keys: tuple[object, ...]) -> str:
        name = ".".join(map(str, keys)) if keys else "value"
        while name in arrays or name == _RESERVED_NAME:
            name += f"#{len(arrays)}"
        arrays[name] = np.asarray(array, order="C")  # safetensors does not look at strides.
        return name

    def outline(value: object, keys: tuple[object, ...]) -> Any:
        if len(keys) > MAX_DEPTH:
            raise ValueError(f"save: the object holds itself, or is over {MAX_DEPTH} levels deep")
        match value:
            case None | bool() | int() | float() | str():
                return value
            case np.generic() if value.dtype.kind in "biuf" and value.itemsize <= 8:
                return value.item()
            case Tensor():
                kind = "parameter" if isinstance(value, Parameter) else "tensor"
                return {kind: [store(value.numpy(force=True), keys), value.requires_grad]}
            case np.ndarray() if value.dtype.kind in "biuf" and not np.ma.is_masked(value):
                return {"array": store(value, keys)}
            case bytes():
                return {"bytes": base64.b64encode(value).decode()}
            case DType():
                return {"dtype": value.name}
            case Device():
                return {"device": str(value)}
            case list():
                return [outline(item, (*keys, index)) for index, item in enumerate(value)]
            case tuple() | set() | frozenset():
                return {_kind(value, _COLLECTIONS): outline(list(value), keys)}
            case dict():
                pairs = [
                    [outline(key, (*keys, key)), outline(item, (*keys, key))]
                    for key, item in value.items()
                ]
                return {_kind(value, _MAPPINGS): pairs}
        raise TypeError(_refusal(value, keys))

    return outline(obj, ()), arrays


def join(outline: Any, tensors: Mapping[str, np.ndarray], device: Device, depth: int = 0) -> Any:
    """The object that was split. A faulty outline gives KeyError, TypeError or ValueError."""
    if depth > MAX_DEPTH:
        raise ValueError(f"it is over {MAX_DEPTH} levels deep")
    if isinstance(outline, list):
        return [join(item, tensors, device, depth + 1) for item in outline]
    if not isinstance(outline, dict):
        return outline
    [(kind, contents)] = outline.items()
    match kind, contents:
        case "tensor", [str(name), bool(requires_grad)]:
            return from_numpy(tensors[name]).to(device).requires_grad_(requires_grad)
        case "parameter", [str(name), bool(requires_grad)]:
            return Parameter(from_numpy(tensors[name]).to(device), requires_grad)
        case "array", str(name):
            return tensors[name]
        case "bytes", str(text):
            return base64.b64decode(text, validate=True)
        case "dtype", str(name):
            return _DTYPES[name]
        case "device", str(name):
            return Device(name)
        case _, list() if kind in _COLLECTIONS:
            return _COLLECTIONS[kind](join(contents, tensors, device, depth))
        case _, list() if kind in _MAPPINGS:
            return _MAPPINGS[kind](dict(join(pair, tensors, device, depth) for pair in contents))
    raise ValueError(f"it has a malformed entry of kind {kind[:40]!r}")


def _kind(value: object, kinds: dict[str, type[Any]]) -> str:
    return next(kind for kind, base in kinds.items() if isinstance(value, base))


def _refusal(value: object, keys: tuple[object, ...]) -> str:
    place = "obj" + "".join(f"[{key!r}]" for key in keys)
    what = f"an array of {value.dtype}" if isinstance(value, np.ndarray) else type(value).__name__
    if isinstance(value, Module):
        way_out = "Save model.state_dict(); later, build the model and call its load_state_dict."
    elif hasattr(value, "state_dict"):
        way_out = "Save its state_dict() instead."
    else:
        way_out = "Use tensors, arrays, numbers, strings and None, in dicts, lists and tuples."
    return f"save: cannot save {place} ({what}), because files hold data and no code. {way_out}"
