"""Resizing the spatial axes of `(batch, channels, *spatial)`, one axis at a time."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

import treadle
from treadle import Tensor
from treadle.core.functions.arguments import check_floating
from treadle.core.recording import recorded
from treadle.nn.functional.checks import Sizes, mismatch, per_axis

Factors = float | Sequence[float]

_LINEAR_MODES = ("linear", "bilinear", "trilinear")


@recorded()
def interpolate(
    input: Tensor,
    size: Sizes | None = None,
    scale_factor: Factors | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resizes the last axes of `(batch, channels, ...)` to `size`, or by `scale_factor`.

    `mode` is `"nearest"`, or for one, two or three axes `"linear"`, `"bilinear"` or `"trilinear"`.
    With `align_corners` the centres of the corner pixels stay in place, and otherwise their outer
    edges do.

    Examples:
        >>> F.interpolate(treadle.tensor([[[1.0, 2.0]]]), scale_factor=2)
        tensor([[[1., 1., 2., 2.]]])
    """
    name, axes = "interpolate", input.ndim - 2
    if antialias or not 1 <= axes <= 3 or mode not in ("nearest", _LINEAR_MODES[axes - 1]):
        rule = f"mode {mode!r}{' with antialias' if antialias else ''} is not supported here"
        raise NotImplementedError(mismatch(name, rule, input=input))
    if mode != "nearest":
        check_floating(name, input)
    elif align_corners is not None:
        raise ValueError(f"{name}: align_corners applies to the linear modes only")

    lengths = input.shape[2:]
    if 0 in lengths:
        raise RuntimeError(mismatch(name, "expected at least one pixel", input=input))
    factors = None
    if size is None and scale_factor is not None:
        factors = scale_factor if isinstance(scale_factor, Sequence) else [scale_factor] * axes
        if len(factors) != axes:
            raise ValueError(f"{name}: expected {axes} factors, got {scale_factor}")
        size = list(map(_scaled, lengths, factors))
    elif size is None or scale_factor is not None:
        raise ValueError(f"{name}: give either size or scale_factor")
    counts = per_axis(name, "size", size, axes)
    steps = [length / count for length, count in zip(lengths, counts)]
    if factors and not recompute_scale_factor:
        steps = [1 / float(factor) for factor in factors]

    for axis, (count, step) in enumerate(zip(counts, steps), 2):
        if mode == "nearest":
            input = _nearest(input, axis, count, step)
        else:
            input = _linear(input, axis, count, step, bool(align_corners))
    return input


def _scaled(length: int, factor: float) -> int:
    """A symbolic length stays symbolic if the factor is whole."""
    return length * int(factor) if float(factor).is_integer() else int(length * factor)


def _take(x: Tensor, axis: int, places: np.ndarray) -> Tensor:
    return x.index_select(
        axis, treadle.tensor(np.minimum(places, x.shape[axis] - 1).astype(int).tolist())
    )


def _nearest(x: Tensor, axis: int, count: int, step: float) -> Tensor:
    length = x.shape[axis]
    if count in (length, 2 * length):  # PyTorch does not look at the factor here.
        return x.repeat_interleave(count // length, axis)
    # In float32, as PyTorch does it, or a place on the border between two pixels would differ.
    return _take(x, axis, np.arange(count, dtype=np.float32) * np.float32(step))


def _linear(x: Tensor, axis: int, count: int, step: float, align_corners: bool) -> Tensor:
    if align_corners or count == x.shape[axis]:
        places = np.linspace(0, x.shape[axis] - 1, count)
    else:
        places = np.maximum((np.arange(count) + 0.5) * step - 0.5, 0)
    share = treadle.tensor((places % 1).tolist(), dtype=x.dtype, device=x.device)
    share = share.reshape(count, *[1] * (x.ndim - axis - 1))
    return _take(x, axis, places) * (1 - share) + _take(x, axis, places + 1) * share
