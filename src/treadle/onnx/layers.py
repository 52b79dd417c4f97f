"""Finds convolution, pooling and padding among the primitives, since runtimes have fast kernels.

Each rule gives None for a node that is not its kind, which is then lowered on its own.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from treadle.compiler.graph import Node
from treadle.core import primitives as p
from treadle.core.primitives import Combine
from treadle.core.sizes import is_symbolic, length
from treadle.onnx.draft import Draft, Value

Lowered = Mapping[Node, Value]


def _sliding(windows: Node) -> tuple[Node, dict[str, Any]] | None:
    """The images `(batch, channels, *spatial)` under windows on every spatial axis, and how."""
    views: list[p.Window] = []
    while isinstance(windows.primitive, p.Window):
        views.insert(0, windows.primitive)
        windows = windows.operands[0]
    spatial = list(range(2, len(windows.shape)))
    if not 1 <= len(views) <= 3 or is_symbolic(views) or [view.axis for view in views] != spatial:
        return None
    if windows.dtype != np.float32:  # Runtimes have these kernels for no other type of ours.
        return None
    return windows, {
        "kernel_shape": [view.size for view in views],
        "strides": [view.step for view in views],
        "dilations": [view.dilation for view in views],
    }


def _margins(node: Node) -> tuple[Node, np.ndarray, list[int], list[int]] | None:
    """What a padded node surrounds, with which value, and by how much before and after."""
    match node:
        case Node(
            p.Update(p.Slice(ranges), Combine.SET),
            [Node(p.Expand(), [Node(p.Constant(fill))]), inside],
        ) if not fill.shape and all(kept.step == 1 for kept in ranges):
            if inside.shape == tuple(map(length, ranges)):
                before = [kept.start for kept in ranges]
                after = [size - kept.start - length(kept) for size, kept in zip(node.shape, ranges)]
                return inside, fill, before, after
    return None


def _unpadded(images: Node, fill: float, limits: list[float]) -> tuple[Node, list[int]]:
    """The images without their spatial margins of `fill`, and those as the `pads` attribute."""
    if (margins := _margins(images)) and not is_symbolic(margins[2:]):
        inside, value, before, after = margins
        pads = before[2:] + after[2:]
        fits = all(pad < limit for pad, limit in zip(pads, limits * 2))
        if value == fill and fits and not any(before[:2] + after[:2]):
            return inside, pads
    return images, [0, 0] * len(limits)


def convolution(draft: Draft, node: Node, lowered: Lowered) -> Value | None:
    match node:
        case Node(p.Contract() as labels, [Node(p.Reshape(), [windows]) as split, weight]):
            groups = split.shape[1:2]
            if split.shape[:1] + split.shape[3:] != windows.shape[:1] + windows.shape[2:]:
                return None
        case Node(p.Contract() as labels, [windows, weight]):
            groups = ()
        case _:
            return None
    if not (sliding := _sliding(windows)) or is_symbolic(groups):
        return None
    images, attributes = sliding
    axes = len(images.shape) - 2
    batch, *group, channel = labels.left[: -2 * axes]
    positions, places = labels.left[-2 * axes : -axes], labels.left[-axes:]
    filters = tuple(label for label in labels.right if label not in labels.left)
    expected = (*group, *filters, channel, *places), (batch, *group, *filters, *positions)
    if len(filters) != 1 or len(group) != len(groups) or (labels.right, labels.result) != expected:
        return None
    images, pads = _unpadded(images, 0, [math.inf] * axes)
    if not groups:
        return draft("Conv", lowered[images], lowered[weight], pads=pads, **attributes)
    merged = draft.reshape(lowered[weight], (math.prod(weight.shape[:2]), *weight.shape[2:]))
    result = draft("Conv", lowered[images], merged, pads=pads, group=groups[0], **attributes)
    return draft.reshape(result, node.shape)


def pooling(draft: Draft, node: Node, lowered: Lowered) -> Value | None:
    if not isinstance(node.primitive, p.Reduce) or not (sliding := _sliding(node.operands[0])):
        return None
    images, attributes = sliding
    combine, sizes = node.primitive.combine, attributes["kernel_shape"]
    if sorted(node.primitive.axes) != list(range(len(images.shape), len(node.shape))):
        return None
    if combine is Combine.MAX:
        images, pads = _unpadded(images, -math.inf, sizes)
        return draft.reshape(draft("MaxPool", lowered[images], pads=pads, **attributes), node.shape)
    if combine is Combine.ADD and set(attributes.pop("dilations")) == {1}:
        means = draft("AveragePool", lowered[images], count_include_pad=1, **attributes)
        sums = draft("Mul", means, draft.constant(math.prod(sizes), node.dtype))
        return draft.reshape(sums, node.shape)
    return None


def padding(draft: Draft, node: Node, lowered: Lowered) -> Value | None:
    if node.dtype.kind != "f" or not node.shape or not (margins := _margins(node)):
        return None
    inside, fill, before, after = margins
    amounts = draft.constant(before + after)
    return draft("Pad", lowered[inside], amounts, draft.constant(fill, node.dtype))


RULES = (convolution, pooling, padding)
