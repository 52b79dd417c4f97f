"""`assert_close`, with the arguments and default tolerances of `torch.testing`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np

import treadle
from treadle import Tensor
from treadle.core.kinds import widened
from treadle.sparse import SparseTensor

# Relative and absolute. Other types must match exactly.
_TOLERANCES = {
    treadle.bfloat16: (1.6e-2, 1e-5),
    treadle.float32: (1.3e-6, 1e-5),
    treadle.float64: (1e-7, 1e-7),
}


def assert_close(
    actual: Any,
    expected: Any,
    *,
    allow_subclasses: bool = True,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = False,
    check_device: bool = True,
    check_dtype: bool = True,
    check_layout: bool = True,
    check_stride: bool = False,
    msg: str | Callable[[str], str] | None = None,
) -> None:
    """Raises `AssertionError` unless `|actual - expected| <= atol + rtol * |expected|` throughout.

    It takes tensors, arrays and numbers, which may be nested in sequences and mappings.
    """
    if (rtol is None) != (atol is None):
        raise ValueError("assert_close: give both rtol and atol, or neither")
    tolerances = None if rtol is None or atol is None else (rtol, atol)
    checks = {
        "shape": True,
        "is_sparse": check_layout,
        "device": check_device,
        "dtype": check_dtype,
    }
    try:
        for place, first, second in _pairs(actual, expected, "", allow_subclasses):
            for name in filter(checks.get, checks):
                _assert_equal(name, getattr(first, name), getattr(second, name), place)
            first, second = first.to_dense(), second.to_dense()
            if check_stride:
                _assert_equal("stride", first.stride(), second.stride(), place)
            _assert_values(first, second, tolerances, equal_nan, place)
    except AssertionError as error:
        if msg is None:
            raise
        raise AssertionError(msg if isinstance(msg, str) else msg(str(error))) from None


def _pairs(
    actual: Any, expected: Any, place: str, allow_subclasses: bool
) -> Iterator[tuple[str, Any, Any]]:
    """The tensors to compare, each with the keys that lead to it."""

    def both(kind: Any) -> bool:
        return isinstance(actual, kind) and isinstance(expected, kind)

    keys: Any = ()
    if both(Mapping):
        _assert_equal("keys", set(actual), set(expected), place)
        keys = actual
    elif both(Sequence) and not isinstance(actual, str):
        _assert_equal("length", len(actual), len(expected), place)
        keys = range(len(actual))
    elif both(Number | np.bool_):
        pair = np.array([actual, expected])
        first, second = treadle.tensor(pair.astype(float if pair.dtype.kind == "f" else int))
        yield place, first, second
    elif both(np.ndarray):
        yield place, treadle.tensor(actual), treadle.tensor(expected)
    elif both(Tensor | SparseTensor) and (allow_subclasses or type(actual) is type(expected)):
        yield place, actual, expected
    elif actual is not None or expected is not None:
        kinds = f"{type(actual).__name__} with {type(expected).__name__}"
        raise TypeError(f"assert_close: cannot compare {kinds}{_at(place)}")
    for key in keys:
        yield from _pairs(actual[key], expected[key], f"{place}[{key!r}]", allow_subclasses)


def _at(place: str) -> str:
    return place and f" at item {place}"


def _assert_equal(name: str, actual: object, expected: object, place: str) -> None:
    if actual != expected:
        raise AssertionError(f"The {name} does not match{_at(place)}: {actual} != {expected}")


def _assert_values(
    actual: Tensor,
    expected: Tensor,
    tolerances: tuple[float, float] | None,
    equal_nan: bool,
    place: str,
) -> None:
    defaults = (_TOLERANCES.get(x.dtype, (0, 0)) for x in (actual, expected))
    rtol, atol = tolerances or map(max, *defaults)
    first, second = (widened(x.numpy(force=True)) for x in (actual, expected))
    is_exact = not (rtol or atol or equal_nan)  # `isclose` would round large integers.
    wrong = first != second if is_exact else ~np.isclose(first, second, rtol, atol, equal_nan)
    if wrong.any():
        with np.errstate(invalid="ignore"):
            errors = np.where(wrong, np.abs(first.astype(float) - second), -1)
        worst = tuple(map(int, np.unravel_index(errors.argmax(), errors.shape)))
        raise AssertionError(
            f"Tensor-likes are not close{_at(place)}!\n"
            f"Mismatched elements: {wrong.sum()} / {wrong.size}\n"
            f"Greatest absolute difference: {errors[worst]} at index {worst}, where "
            f"{first[worst]} should be {second[worst]} (rtol={rtol}, atol={atol})"
        )
