"""Padding the last axes of a tensor, or cropping them where an amount is negative."""

from __future__ import annotations

from collections.abc import Sequence

import treadle
from treadle import Tensor
from treadle.core.dispatch import apply
from treadle.core.functions.promotion import convert
from treadle.core.primitives import Combine, Slice, Update
from treadle.core.recording import recorded
from treadle.core.sizes import as_integer, span
from treadle.nn.functional.checks import mismatch

# How much to add before and after each of the last axes, in the order of the axes.
Margins = Sequence[tuple[int, int]]


@recorded(takes_sizes=True)
def pad(
    input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Tensor:
    """Pads the last axes of a tensor. A negative amount crops instead.

    `pad` lists the amounts before and after each axis, starting from the last:
    `(left, right, top, bottom)` for an image. `mode` is `"constant"`, which fills with `value` or
    zero, `"reflect"`, `"replicate"` or `"circular"`.

    Examples:
        >>> F.pad(treadle.tensor([[1, 2, 3]]), (2, 1), mode="reflect")
        tensor([[3, 2, 1, 2, 3, 2]])
    """
    amounts = list(map(as_integer, pad))
    if len(amounts) % 2 or len(amounts) > 2 * input.ndim:
        rule = f"{amounts} must be a pair of amounts for each of the last axes"
        raise RuntimeError(mismatch("pad", rule, input=input))
    if mode not in ("constant", "reflect", "replicate", "circular"):
        raise NotImplementedError(f"pad: unknown mode {mode!r}")
    if mode != "constant" and value:
        raise RuntimeError(f"pad: mode {mode!r} does not take a value")
    margins = list(zip(amounts[::2], amounts[1::2]))[::-1]
    padded = with_margins(input, margins, mode, 0 if value is None else value)
    return padded.clone() if padded._storage is input._storage else padded.contiguous()


def with_margins(x: Tensor, margins: Margins, mode: str = "constant", value: float = 0) -> Tensor:
    """Like `pad`, but the result may be `x` or a view of it."""
    first = x.ndim - len(margins)
    for axis, (before, after) in enumerate(margins, first):
        if x.shape[axis] + before + after < 0:
            rule = f"cannot crop axis {axis} by {(-before, -after)}"
            raise RuntimeError(mismatch("pad", rule, input=x))
    if mode == "constant":
        return _surround(_crop(x, margins), margins, value)
    if mode == "circular":  # It wraps around what cropping leaves; the others extend the whole.
        x = _crop(x, margins)
    for axis, (before, after) in enumerate(margins, first):
        if before > 0 or after > 0:
            x = _extend(x, axis, max(before, 0), max(after, 0), mode)
    return x if mode == "circular" else _crop(x, margins)


def _crop(x: Tensor, margins: Margins) -> Tensor:
    for axis, (before, after) in enumerate(margins, x.ndim - len(margins)):
        if before < 0 or after < 0:
            x = x.narrow(axis, max(-before, 0), x.shape[axis] + min(before, 0) + min(after, 0))
    return x


def _surround(x: Tensor, margins: Margins, value: float) -> Tensor:
    if all(before <= 0 and after <= 0 for before, after in margins):
        return x
    shape, inside = [], []
    for size, (before, after) in zip(x.shape, [*[(0, 0)] * (x.ndim - len(margins)), *margins]):
        inside.append(span(max(before, 0), size))
        shape.append(inside[-1].stop + max(after, 0))
    background = convert(value, x.dtype).expand(shape)
    return apply(Update(Slice(tuple(inside)), Combine.SET), background, x)


def _extend(x: Tensor, axis: int, before: int, after: int, mode: str) -> Tensor:
    size = x.shape[axis]
    if size < {"reflect": max(before, after) + 1, "circular": max(before, after)}.get(mode, 1):
        rule = f"axis {axis} is too short for {mode} padding of {(before, after)}"
        raise RuntimeError(mismatch("pad", rule, input=x))
    if mode == "reflect":
        head = x.narrow(axis, 1, before).flip(axis)
        tail = x.narrow(axis, size - 1 - after, after).flip(axis)
    elif mode == "circular":
        head, tail = x.narrow(axis, size - before, before), x.narrow(axis, 0, after)
    else:
        head, tail = (
            x.narrow(axis, edge, 1).expand(*x.shape[:axis], count, *x.shape[axis + 1 :])
            for edge, count in ((0, before), (size - 1, after))
        )
    return treadle.cat([head, x, tail], axis)
