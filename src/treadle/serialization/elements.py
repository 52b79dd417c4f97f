"""The element types of other programs' files, and the treadle types that they load as."""

from __future__ import annotations

from typing import Any

import numpy as np

import treadle
from treadle.core.dtypes import ALL

DTYPES: dict[str, Any] = {dtype.name: dtype for dtype in ALL}
DTYPES.update(float16=treadle.float16)

STORAGE_TYPES = {
    f"{package}.{kind}Storage": name
    for package in ("torch", "torch.cuda")
    for kind, name in {
        "Bool": "bool",
        "Byte": "uint8",
        "Char": "int8",
        "Short": "int16",
        "Int": "int32",
        "Long": "int64",
        "Half": "float16",
        "BFloat16": "bfloat16",
        "Float": "float32",
        "Double": "float64",
    }.items()
}


def stored_type(name: str) -> np.dtype[Any]:
    """The NumPy type that holds the bits of the named one."""
    return np.dtype({"bfloat16": "uint16", "bool": "uint8"}.get(name, name))


def loaded_type(name: str) -> np.dtype[Any]:
    """float16 is widened to float32, which changes no value."""
    if name == "bfloat16":
        return treadle.bfloat16.numpy
    return np.dtype("float32" if name == "float16" else name)


def decode(raw: Any, name: str, byte_order: Any = "little") -> np.ndarray:
    """A new vector of the elements in a buffer. A bool is 0 or 1, as compiled code requires."""
    stored = np.frombuffer(raw, stored_type(name).newbyteorder(byte_order))
    if name == "bfloat16":
        return stored.astype(np.uint16).view(loaded_type(name))
    return stored.astype(loaded_type(name))
