"""Reads `dynamic_axes`: which axes of the inputs are free, and which of those are one size."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypeAlias

from treadle.core.primitives import TensorType
from treadle.exporting.free_sizes import Place, first_axes

DynamicAxes: TypeAlias = Mapping[str, Mapping[int, str] | Sequence[int]]
FreeAxes: TypeAlias = dict[str, list[Place]]  # By the name of their size.

FIRST_LABEL = "batch"


def free_axes(
    dynamic_axes: DynamicAxes | None,
    inputs: Sequence[str],
    outputs: Sequence[str],
    types: Sequence[TensorType],
) -> FreeAxes:
    """An axis without a name joins the first unnamed one of another input that has its size."""
    if dynamic_axes is None:
        places = first_axes(types)
        return {FIRST_LABEL: places} if places else {}
    free: FreeAxes = {}
    unnamed: list[str] = []
    for name, axes in dynamic_axes.items():
        if name in outputs:
            continue  # Their shapes follow from the inputs'.
        if name not in inputs:
            raise ValueError(f"onnx.export: dynamic_axes has {name!r}, not in {inputs}")
        number = inputs.index(name)
        shape = types[number].shape
        for axis in axes:
            if not -len(shape) <= axis < len(shape):
                raise IndexError(f"onnx.export: {name!r} has no axis {axis} in {list(shape)}")
            place = number, axis % len(shape)
            if any(place in places for places in free.values()):
                continue
            if isinstance(axes, Mapping):
                label = axes[axis]
            else:
                alike = (x for x in unnamed if _size(free[x], types) == shape[axis])
                new = f"{name}_axis_{place[1]}" if unnamed else FIRST_LABEL
                label = next((x for x in alike if number not in dict(free[x])), new)
                unnamed.append(label)
            free.setdefault(label, []).append(place)
            if (size := _size(free[label], types)) != shape[axis]:
                raise ValueError(
                    f"onnx.export: the axes named {label!r} have sizes {size} and {shape[axis]} in "
                    "the example; give each size a name of its own"
                )
    return free


def merged_by_size(axes: FreeAxes, types: Sequence[TensorType]) -> FreeAxes:
    """The same axes, where all that are equal in the example are one size."""
    labels: dict[int, str] = {}
    merged: FreeAxes = {}
    for label, places in axes.items():
        merged.setdefault(labels.setdefault(_size(places, types), label), []).extend(places)
    return merged


def _size(places: Sequence[Place], types: Sequence[TensorType]) -> int:
    number, axis = places[0]
    return types[number].shape[axis]
