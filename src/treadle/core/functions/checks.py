"""Checks of tensors' values, which compiled code repeats on every call."""

from __future__ import annotations

from typing import TYPE_CHECKING

from treadle.core import dtypes
from treadle.core.dispatch import apply
from treadle.core.functions.promotion import convert
from treadle.core.primitives import Require
from treadle.core.recording import recorded, with_routines

if TYPE_CHECKING:
    from treadle.core.tensor import Tensor


@recorded()
def require(
    holds: Tensor,
    error: type[Exception],
    message: str,
    witness: Tensor | None = None,
    size: int = 0,
) -> None:
    """Raises unless all of `holds` is true.

    In the message, a failing entry of `witness` replaces `{}`, and `size` replaces `{size}`.
    """
    shown = convert(holds if witness is None else witness, dtypes.int64)
    apply(Require(error, message, size), holds, shown)


@with_routines
def require_range(
    index: Tensor, lowest: int, size: int, error: type[Exception], message: str
) -> None:
    """`require`s each index to be at least `lowest`, and below `size`."""
    require((index >= lowest) & (index < size), error, message, index, size)


def checked_index(
    name: str, index: Tensor, size: int, error: type[Exception], *, wraps: bool = False
) -> Tensor:
    """`index` as int64 positions below `size`. If it `wraps`, negatives count from the end."""
    if index._data.dtype.kind != "i":
        raise error(f"{name}: expected an integer index, got {index.dtype}")
    index = convert(index, dtypes.int64)
    message = f"{name}: index {{}} is out of bounds for a dimension of size {{size}}"
    require_range(index, -size if wraps else 0, size, error, message)
    return (index + size).where(index < 0, index) if wraps else index
