"""The closed list of types that a `torch.save` file may name, and how each is built from data."""

from __future__ import annotations

import argparse
import collections
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from treadle import Size, Tensor, from_numpy, sparse_coo_tensor
from treadle.core.devices import Device
from treadle.nn import Parameter
from treadle.serialization.elements import DTYPES, STORAGE_TYPES
from treadle.serialization.pickles import Global, checked_key

_MAX_AXES = 64  # NumPy's limit.
_SHOWN_LENGTH = 200

# Python 2 and NumPy 1 had other names for these.
_RENAMED = {"__builtin__.": "builtins.", "numpy.core.": "numpy._core."}

_ALLOWED = {
    *(f"builtins.{name}" for name in ("set", "frozenset", "bytes", "bytearray", "complex")),
    *(f"builtins.{name}" for name in ("dict", "list", "int", "long", "float")),  # As defaults.
    *(f"collections.{name}" for name in ("OrderedDict", "Counter", "defaultdict")),
    *(f"numpy._core.multiarray.{name}" for name in ("_reconstruct", "scalar")),
    *(f"torch._utils._rebuild_{name}" for name in ("tensor", "tensor_v2", "sparse_tensor")),
    *(f"torch._utils._rebuild_{name}" for name in ("parameter", "parameter_with_state")),
    *("torch._tensor._rebuild_from_type_v2", "torch.serialization._get_layout"),
    *("torch.Size", "torch.device", "torch.Tensor", "numpy.dtype", "numpy.ndarray"),
    *("_codecs.encode", "argparse.Namespace", *STORAGE_TYPES),
}


@dataclass(frozen=True, eq=False)
class Storage:
    """The elements that tensors are views of."""

    elements: np.ndarray


@dataclass(eq=False)
class _NumPyType:
    dtype: np.dtype[Any]

    def decode(self, data: object, shape: tuple[int, ...]) -> bytes:
        raw = data.encode("latin-1") if isinstance(data, str) else data  # Python 2 wrote `str`.
        if not isinstance(raw, bytes) or len(raw) != math.prod(shape) * self.dtype.itemsize:
            raise ValueError(f"an array's data does not fit its shape {list(shape)}")
        return raw


class TorchObjects:
    """The vocabulary of PyTorch's pickles. `find_storage` takes a name, a type and a length."""

    def __init__(self, find_storage: Callable[[str, str, int], Storage], device: Device) -> None:
        self._find_storage, self._device = find_storage, device

    def find(self, name: str) -> object:
        for old, new in _RENAMED.items():
            name = new + name.removeprefix(old) if name.startswith(old) else name
        if name.startswith("torch.") and (dtype := DTYPES.get(name.removeprefix("torch."))):
            return dtype
        if name not in _ALLOWED:
            raise ValueError(
                f"it names {name[:_SHOWN_LENGTH]!r}, which is not a type of data that treadle "
                "reads, and loading never runs code. If you trust the file, open it in PyTorch, "
                "and save only tensors and plain values, such as model.state_dict()"
            )
        return Global(name)

    def persistent(self, key: object) -> Storage:
        match key:
            case ("storage", Global(kind), str(name), str(), int(length), *rest):
                if kind in STORAGE_TYPES and length >= 0 and rest in ([], [None]):
                    return self._find_storage(name, STORAGE_TYPES[kind], length)
        raise ValueError("it has a malformed reference to a storage")

    def call(self, name: str, arguments: tuple[Any, ...]) -> object:
        build = self._torch_value if name.startswith("torch.") else _plain_value
        if (value := build(name.rpartition(".")[2], arguments)) is None:
            raise ValueError(f"it gives {name} arguments that treadle does not read")
        return value

    def _torch_value(self, name: str, arguments: tuple[Any, ...]) -> object:
        match name, arguments:
            case "_rebuild_tensor", (Storage(elements), int(offset), shape, strides):
                return from_numpy(_view(elements, offset, shape, strides)).to(self._device)
            case "_rebuild_tensor_v2", (storage, offset, shape, strides, bool(grad), _, *flags):
                tensor: Any = self.call("torch._rebuild_tensor", (storage, offset, shape, strides))
                # The only flags mark a lazy negation or conjugation.
                return tensor.requires_grad_(grad) if flags in ([], [None], [{}]) else None
            case "_rebuild_parameter", (Tensor() as data, bool(grad), _):
                return Parameter(data, grad)
            case "_rebuild_parameter_with_state", (Tensor() as data, bool(grad), _, state):
                return _with_attributes(Parameter(data, grad), state)
            case "_rebuild_from_type_v2", (Global(inner), Global("torch.Tensor"), tuple(), state):
                if inner == "torch._utils._rebuild_tensor_v2":
                    return _with_attributes(self.call(inner, arguments[2]), state)
            case "_get_layout", ("torch.sparse_coo",):
                return arguments[0]
            case "_rebuild_sparse_tensor", (_, tuple((Tensor(), Tensor(), Size(), *_) as parts)):
                indices, values, shape, *flags = parts
                if indices.is_contiguous() and len(_sizes(shape)):  # Else it could be any size.
                    is_coalesced = bool(flags) and flags[0] is True
                    return sparse_coo_tensor(indices, values, shape, is_coalesced=is_coalesced)
            case "Size", (shape,):
                return Size(_sizes(shape))
            case "device", (str(kind),):
                return Device(kind)
            case "device", (str(kind), int(index)):
                return Device(f"{kind}:{index}")
        return None

    def set_state(self, target: object, state: object) -> None:
        match target, state:
            case collections.OrderedDict(), dict():
                pass  # A `state_dict` notes the versions of PyTorch's layers.
            case argparse.Namespace(), dict(attributes):
                vars(target).update(attributes)
            case _NumPyType(), tuple((3, "<" | ">" | "|" as order, None, None, None, *_)):
                target.dtype = target.dtype.newbyteorder(order)
            case np.ndarray(size=0), tuple((1, shape, _NumPyType() as kind, is_fortran, data)):
                shape = _sizes(shape)
                raw = kind.decode(data, shape)
                checked: Any = (1, shape, kind.dtype, is_fortran is True, raw)
                target.__setstate__(checked)
            case _:
                raise ValueError(f"it sets the state of a {type(target).__name__}")


def _plain_value(name: str, arguments: tuple[Any, ...]) -> object:
    match name, arguments:
        case ("OrderedDict", ()):
            return collections.OrderedDict()
        case "OrderedDict", (list(pairs),) if all(type(pair) is list for pair in pairs):
            return collections.OrderedDict((checked_key(key), value) for key, value in pairs)
        case "Counter", (dict(counts),):
            return collections.Counter(counts)
        case "defaultdict", () | (Global(),):
            return {}
        case "set" | "frozenset", (list(items),):
            return (set if name == "set" else frozenset)(map(checked_key, items))
        case "encode", (str(text), "latin1"):
            return text.encode("latin-1")
        case "bytes" | "bytearray", () | (bytes(),):
            return (bytes if name == "bytes" else bytearray)(*arguments)
        case "complex", (float(real), float(imaginary)):
            return complex(real, imaginary)
        case "Namespace", ():
            return argparse.Namespace()
        case "dtype", (str(code), _, _):
            if not re.fullmatch("[biuf][1248]", code):
                raise ValueError(f"it has NumPy values of type {code[:_SHOWN_LENGTH]!r}")
            return _NumPyType(np.dtype(code))
        case "_reconstruct", (Global("numpy.ndarray"), _, _):
            return np.empty(0)
        case "scalar", (_NumPyType() as kind, data):
            return np.frombuffer(kind.decode(data, ()), kind.dtype)[0]
    return None


def _sizes(values: object) -> tuple[int, ...]:
    limit = np.iinfo(np.int64).max
    if not isinstance(values, tuple) or len(values) > _MAX_AXES:
        raise ValueError("it has a malformed shape")
    if not all(type(value) is int and 0 <= value <= limit for value in values):
        raise ValueError("it has a size or a stride that is not a natural number")
    return values


def _view(elements: np.ndarray, offset: int, shape: Any, strides: Any) -> np.ndarray:
    axes = list(zip(_sizes(shape), _sizes(strides), strict=True))
    if 0 in shape:
        return np.empty(shape, elements.dtype)
    last = offset + sum((size - 1) * step for size, step in axes)
    if offset < 0 or last >= len(elements):
        raise ValueError(f"a tensor of shape {list(shape)} reaches outside its storage")
    steps = [step * elements.itemsize if size > 1 else 0 for size, step in axes]
    return np.ndarray(shape, elements.dtype, elements, offset * elements.itemsize, steps)


def _with_attributes(tensor: object, state: object) -> object:
    if not isinstance(state, dict):
        return None
    vars(tensor).update({key: value for key, value in state.items() if not hasattr(Tensor, key)})
    return tensor
