"""Which NumPy types are floats, given that one of ours, bfloat16, is not NumPy's own.

It comes from `ml_dtypes`, which takes several times as long to import as NumPy. So it is loaded
on first use, and recognised by its kind, which no other type of a tensor has.
"""

from __future__ import annotations

from typing import Any

import numpy as np

BFLOAT16_KIND = "V"
FLOAT_KINDS = f"f{BFLOAT16_KIND}"  # For the paths that have no time to call `is_float`.

LOADED: list[np.dtype[Any]] = []  # While it is empty, no tensor is a bfloat16.


def is_float(dtype: np.dtype[Any]) -> bool:
    """Whether a tensor's NumPy type is a floating-point one."""
    return dtype.kind in FLOAT_KINDS


def is_bfloat16(dtype: np.dtype[Any]) -> bool:
    """Whether a tensor's NumPy type is bfloat16."""
    return dtype.kind == BFLOAT16_KIND


def numpy_bfloat16() -> np.dtype[Any]:
    """NumPy's side of bfloat16. From then on NumPy knows it by name, too."""
    if not LOADED:
        import ml_dtypes

        LOADED.append(np.dtype(ml_dtypes.bfloat16))
    return LOADED[0]


def float_limits(dtype: np.dtype[Any]) -> Any:
    """`np.finfo`, for bfloat16 as well."""
    if not is_bfloat16(dtype):
        return np.finfo(dtype)
    import ml_dtypes

    return ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]


def widened(array: np.ndarray) -> np.ndarray:
    """An array in a type that NumPy computes well in: float32 for bfloat16, which is exact."""
    return array.astype(np.float32) if is_bfloat16(array.dtype) else array
