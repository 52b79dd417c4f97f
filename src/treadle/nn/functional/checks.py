"""Argument checks that layers share. Each error names the user's call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from treadle import Tensor
from treadle.core import dtypes
from treadle.core.functions.arguments import describe, integers

# One size for every spatial axis, or one for each.
Sizes: TypeAlias = int | Sequence[int]


def per_axis(name: str, argument: str, sizes: Sizes, axes: int, least: int = 1) -> tuple[int, ...]:
    given = integers(name, sizes)
    if len(given) not in (1, axes):
        raise RuntimeError(f"{name}: {argument} must be one integer or {axes}, got {sizes}")
    if any(size < least for size in given):
        raise RuntimeError(f"{name}: {argument} must be at least {least}, got {sizes}")
    return given if len(given) == axes else given * axes


def mismatch(name: str, rule: str, **tensors: Tensor | None) -> str:
    """The message for tensors that break a `rule`."""
    given = [f"{role} {describe(tensor)}" for role, tensor in tensors.items() if tensor is not None]
    return f"{name}: {rule}, got {' and '.join(given)}"


def check_same_dtype(name: str, **tensors: Tensor | None) -> None:
    seen = None
    for role, tensor in tensors.items():
        if tensor is None:
            continue
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name}: {role} must be a tensor, not {type(tensor).__name__}")
        if seen is not None and tensor.dtype is not seen:
            raise RuntimeError(mismatch(name, "expected one dtype", **tensors))
        seen = tensor.dtype


def check_spatial(name: str, input: Tensor, axes: int) -> None:
    if input.ndim not in (axes + 1, axes + 2):
        rule = f"expected {axes + 1} axes, or {axes + 2} with a batch"
        raise RuntimeError(mismatch(name, rule, input=input))


def check_probability(name: str, p: float) -> None:
    if not 0 <= p <= 1:
        raise ValueError(f"{name}: the dropout probability must be between 0 and 1, got {p}")


def as_index(name: str, role: str, index: Tensor) -> Tensor:
    """Integers that are wide enough to be compared with a table's size, and with -1."""
    if not isinstance(index, Tensor):
        raise TypeError(f"{name}: {role} must be a tensor, not {type(index).__name__}")
    if index.dtype.is_floating_point or index.dtype is dtypes.bool_:
        raise RuntimeError(mismatch(name, "expected integers", **{role: index}))
    return index if index.dtype.itemsize >= 4 else index.int()
