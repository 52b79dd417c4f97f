"""DLPack capsules for what NumPy cannot describe: memory on a GPU, and bfloat16.

NumPy already makes and takes capsules, and touches no element as it does. So the one field that it
would get wrong is rewritten, before it takes a capsule or after it has made one.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from treadle.core.kinds import is_bfloat16, numpy_bfloat16

_UNSIGNED, _BFLOAT = 1, 4  # DLPack's codes for kinds of number.
# Where the tensor lies in the structure behind a capsule, by the capsule's name.
_TENSOR_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}

_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Tensor(ctypes.Structure):
    """The start of DLPack's `DLTensor`."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
    )


def _tensor_in(capsule: Any) -> _Tensor:
    name = _name_of(capsule)
    return _Tensor.from_address(_pointer_of(capsule, name) + _TENSOR_OFFSETS[name])


def on_device(capsule: Any, device: tuple[int, int]) -> Any:
    """The capsule, changed to name another device."""
    _tensor_in(capsule).device[:] = device
    return capsule


def capsule_of(array: np.ndarray, export: Callable[[np.ndarray], Any]) -> Any:
    """What `export` makes of an array, which may be of bfloat16."""
    if not is_bfloat16(array.dtype):
        return export(array)
    capsule = export(array.view(np.uint16))
    _tensor_in(capsule).code = _BFLOAT
    return capsule


def array_from(export: Callable[..., Any]) -> np.ndarray:
    """`np.from_dlpack`, bfloat16 included, given a producer's `__dlpack__`."""
    disguised = []

    def capsule(**options: Any) -> Any:
        tensor = _tensor_in(made := export(**options))
        if (tensor.code, tensor.bits) == (_BFLOAT, 16):
            tensor.code = _UNSIGNED
            disguised.append(made)
        return made

    array = np.from_dlpack(SimpleNamespace(__dlpack__=capsule))
    return array.view(numpy_bfloat16()) if disguised else array
