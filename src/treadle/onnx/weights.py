"""Stores each matrix product's weights in the layout that its MatMul takes.

Quantisers and converters look for a MatMul whose operand is an initializer, and do not see through
the Transpose of a linear layer.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np

from treadle.onnx.draft import Draft, Operator, Value


def fold_weights(draft: Draft, outputs: Sequence[Value]) -> None:
    draft.prune(outputs)
    makers = {operator.outputs[0]: operator for operator in draft.operators}
    folded: dict[object, Value] = {}  # An unrolled loop takes the same view at each step.
    origins: dict[Value, Value] = {}
    for i, operator in enumerate(draft.operators):
        if operator.kind != "MatMul":
            continue
        inputs = list(operator.inputs)
        for side, value in enumerate(inputs):
            if value in makers and (found := _viewed(draft, makers, value)):
                origin, array = found
                key = origin, str(array.__array_interface__)
                if key not in folded:
                    folded[key] = draft.constant(array, array.dtype, f"{origin}.matrix")
                    origins[folded[key]] = origin
                inputs[side] = folded[key]
        draft.operators[i] = operator._replace(inputs=tuple(inputs))
    draft.prune(outputs)
    _take_names(draft, origins)


def _viewed(
    draft: Draft, makers: dict[Value, Operator], value: Value
) -> tuple[Value, np.ndarray] | None:
    """The constant of which `value` is a view, and that view."""
    if value in draft.constants:
        return value, draft.constants[value]
    maker = makers.get(value)
    if maker is None or maker.kind not in ("Transpose", "Reshape", "Slice"):
        return None
    if not _are_constant(draft, maker.inputs[1:]):
        return None
    if not (found := _viewed(draft, makers, maker.inputs[0])):
        return None
    origin, array = found
    settings = [draft.constants[x].tolist() for x in maker.inputs[1:]]
    if maker.kind == "Transpose":
        return origin, array.transpose(maker.attributes["perm"])
    if maker.kind == "Reshape":
        return origin, array.reshape(settings[0])
    cuts = {axis: slice(start, stop, step) for start, stop, axis, step in zip(*settings)}
    return origin, array[tuple(cuts.get(axis, slice(None)) for axis in range(array.ndim))]


def _are_constant(draft: Draft, values: Collection[Value]) -> bool:
    return all(value in draft.constants for value in values)


def _take_names(draft: Draft, origins: dict[Value, Value]) -> None:
    """A matrix that has replaced its weight gets the weight's name."""
    names: dict[Value, Value] = {}
    for matrix, origin in origins.items():
        if origin not in draft.constants:
            draft.constants[origin], names[matrix] = draft.constants.pop(matrix), origin
    draft.operators = [
        operator._replace(inputs=tuple(names.get(x, x) for x in operator.inputs))
        for operator in draft.operators
    ]
