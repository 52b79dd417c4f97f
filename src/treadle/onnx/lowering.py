"""Turns a graph of primitives into a draft of ONNX operators, node by node."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from treadle.compiler.graph import Input, Node
from treadle.core import primitives as p
from treadle.core.memory import address
from treadle.core.primitives import Combine, Shape
from treadle.onnx import layers
from treadle.onnx.capture import Capture
from treadle.onnx.draft import Draft, Operator, Value, working_dtype
from treadle.onnx.elementwise import is_within, lower_elementwise

_PAIRWISE = {Combine.ADD: "Add", Combine.MULTIPLY: "Mul", Combine.MAX: "Max", Combine.MIN: "Min"}
_REDUCING = {Combine.ADD: "Sum", Combine.MULTIPLY: "Prod", Combine.MAX: "Max", Combine.MIN: "Min"}
_BEFORE_THE_START = -(2**63)  # A stop of -1 would count from the end.


def lower(
    captured: Capture,
    inputs: Sequence[Value],
    outputs: Sequence[Value],
    weight_names: Mapping[int, str],
) -> Draft:
    """`weight_names` are by the address of the first element."""
    graph, draft = captured.graph, Draft([*inputs, *outputs])
    lowered: dict[Node, Value] = {}
    for node in graph.nodes:
        if not isinstance(node.primitive, Input):
            layer = next(filter(None, (rule(draft, node, lowered) for rule in layers.RULES)), None)
            lowered[node] = layer or _primitive(draft, node, [lowered[x] for x in node.operands])
        elif isinstance(source := captured.sources[node.primitive.position], int):
            lowered[node] = inputs[source]
        else:
            lowered[node] = draft.constant(source, node.dtype, weight_names.get(address(source)))
    for node, name in zip(graph.outputs, outputs):
        draft.operators.append(Operator("Identity", (lowered[node],), (name,), {}))
    for check in graph.checks:
        draft.depend(outputs[0], graph.outputs[0].dtype, lowered[check])
    draft.output_shapes = [node.shape for node in graph.outputs]
    draft.prune(outputs)
    return draft


def _primitive(draft: Draft, node: Node, operands: list[Value]) -> Value:
    match node.primitive:
        case p.Constant(array) if not array.size:  # Its shape may depend on the batch.
            return draft("Expand", draft.constant(0, array.dtype), draft.constant(array.shape))
        case p.Constant(array):
            return draft.constant(array, array.dtype)
        case p.Iota(size):
            return draft.range(size)
        case p.Elementwise():
            return lower_elementwise(draft, node, operands)
        case p.View() as view:
            return _view(draft, view, operands[0], node.operands[0].shape, node.shape)
        case p.Concatenate(axis):
            return draft("Concat", *operands, axis=axis)
        case p.Require(_, message):
            return draft.require(operands[0], message.replace("{}", "_"))

    dtypes = [x.dtype for x in node.operands]
    wanted = [working_dtype(dtype) for dtype in dtypes]
    if isinstance(node.primitive, p.Gather | p.Scatter):
        wanted[1] = np.dtype(np.int64)
    widened = [
        x if old == new else draft.cast(x, new) for x, old, new in zip(operands, dtypes, wanted)
    ]
    result = _computation(draft, node, *widened)
    return result if working_dtype(node.dtype) == node.dtype else draft.cast(result, node.dtype)


def _computation(draft: Draft, node: Node, x: Value, *others: Value) -> Value:
    shape, dtype = node.operands[0].shape, working_dtype(node.operands[0].dtype)
    match node.primitive:
        case p.Reduce(combine, axes):
            return draft(f"Reduce{_REDUCING[combine]}", x, draft.constant(axes), keepdims=1)
        case p.Scan(Combine.ADD, axis):
            return draft("CumSum", x, draft.constant(axis))
        case p.Scan(combine, axis):
            return _scan(draft, x, shape[axis], combine, axis)
        case p.ArgSort(axis, descending):
            if dtype.kind == "f":
                x = draft("Where", draft("IsNaN", x), draft.constant(math.inf, dtype), x)
            count = draft.constant([node.shape[axis]])
            return draft.several(2, "TopK", x, count, axis=axis, largest=int(descending))[1]
        case p.Contract() as labels:
            return _contract(draft, labels, x, others[0], shape + node.operands[1].shape)
        case p.Gather(batch_axes):
            table, index = _one_table(draft, node, batch_axes, x, others[0])
            return draft("Gather", table, index)
        case p.Scatter(combine, batch_axes):
            return _scatter(draft, node, combine, batch_axes, x, *others)
        case p.Update(view, combine):
            viewed = view.infer(node.type).shape
            positions = draft.reshape(draft.range(node.type.size), shape)
            positions = _view(draft, view, positions, shape, viewed)
            values = draft("Expand", others[0], draft.constant(viewed))
            flat = (draft.reshape(value, [-1]) for value in (x, positions, values))
            return draft.reshape(_scatter_elements(draft, combine, *flat), shape)
    raise NotImplementedError(f"onnx.export: ONNX has no form for {node.primitive} {node.source}")


def _view(draft: Draft, view: p.View, x: Value, shape: Shape, result: Shape) -> Value:
    match view:
        case p.Reshape():
            return draft.reshape(x, result)
        case p.Permute(order):
            return draft.transpose(x, order)
        case p.Expand():
            return draft("Expand", x, draft.constant(result))
        case p.Slice(ranges):
            cut = {axis: kept for axis, kept in enumerate(ranges) if kept != range(shape[axis])}
            return _slice(draft, x, cut) if cut else x
        case p.Window(axis, size, step, dilation):
            starts = draft.reshape(draft.range(result[axis] * step, step), [result[axis], 1])
            positions = draft("Add", starts, draft.range(size * dilation, dilation))
            places_last = [*range(axis + 1), *range(axis + 2, len(result)), axis + 1]
            return draft.transpose(draft("Gather", x, positions, axis=axis), places_last)
        case p.Diagonal():
            size = shape[-1]
            flat = draft.reshape(x, [*shape[:-2], size * size])
            return _slice(draft, flat, {len(result) - 1: range(0, size * size, size + 1)})
    raise NotImplementedError(f"onnx.export: ONNX has no form for {view}")


def _slice(draft: Draft, x: Value, ranges: Mapping[int, range]) -> Value:
    bounds = [
        (kept.start, kept.stop if kept.stop >= 0 else _BEFORE_THE_START, axis, kept.step)
        for axis, kept in ranges.items()
    ]
    return draft("Slice", x, *map(draft.constant, zip(*bounds)))


def _scan(draft: Draft, x: Value, size: int, combine: Combine, axis: int) -> Value:
    """Each round doubles the run of earlier elements that an element has been combined with."""
    for bit in range((size - 1).bit_length()):
        reach = 1 << bit
        done, later, earlier = (
            _slice(draft, x, {axis: kept})
            for kept in (range(reach), range(reach, size), range(size - reach))
        )
        x = draft("Concat", done, draft(_PAIRWISE[combine], earlier, later), axis=axis)
    return x


def _contract(draft: Draft, labels: p.Contract, x: Value, y: Value, both_shapes: Shape) -> Value:
    """One MatMul, with no reshape for a linear layer or a batch of matrix products."""
    left, right, result = labels.left, labels.right, labels.result
    sizes = dict(zip(left + right, both_shapes))
    batch = [label for label in result if label in left and label in right]
    rows, columns = ([label for label in result if label not in side] for side in (right, left))
    summed = [label for label in left if label not in result]

    def arranged(value: Value, given: Sequence[int], groups: list[list[int]]) -> Value:
        value = draft.transpose(value, [given.index(label) for group in groups for label in group])
        if all(len(group) == 1 for group in groups):
            return value
        return draft.reshape(value, [math.prod(map(sizes.__getitem__, group)) for group in groups])

    batch_groups = [[label] for label in batch]
    row_groups = [rows] if batch or not rows else [[label] for label in rows]
    x = arranged(x, left, [*batch_groups, *row_groups, summed])
    product = draft("MatMul", x, arranged(y, right, [*batch_groups, summed, columns]))
    produced = batch + rows + columns
    if any(len(group) != 1 for group in [*row_groups, columns]):
        product = draft.reshape(product, [sizes[label] for label in produced])
    return draft.transpose(product, [produced.index(label) for label in result])


def _one_table(
    draft: Draft, node: Node, batch_axes: int, table: Value, index: Value
) -> tuple[Value, Value]:
    """A batch of tables as one, and the index into it. Empty slots get a last row, of zeros."""
    shape, index_axes = node.operands[0].shape, len(node.operands[1].shape)
    shared, rows, features = shape[:batch_axes], shape[batch_axes], shape[batch_axes + 1 :]
    height = math.prod(shared) * rows
    is_present = is_within(draft, index, rows)
    if batch_axes:
        table = draft.reshape(table, [height, *features])
        spread = [*shared, *[1] * (index_axes - batch_axes)]
        index = draft("Add", index, draft.reshape(draft.range(height, rows), spread))
    zero = draft.constant(0, working_dtype(node.dtype))
    zeros = draft("Expand", zero, draft.constant([1, *features]))
    index = draft("Where", is_present, index, draft.constant(height))
    return draft("Concat", table, zeros, axis=0), index


def _scatter(
    draft: Draft, node: Node, combine: Combine, batch_axes: int, *operands: Value
) -> Value:
    table, index = _one_table(draft, node, batch_axes, *operands[:2])
    count, features = node.operands[1].type.size, node.shape[batch_axes + 1 :]
    index = draft.reshape(index, [count, *[1] * len(features)])
    index = draft("Expand", index, draft.constant([count, *features]))
    values = draft.reshape(operands[2], [count, *features])
    table = _scatter_elements(draft, combine, table, index, values)
    height = math.prod(node.shape[: batch_axes + 1])
    return draft.reshape(_slice(draft, table, {0: range(height)}), node.shape)


def _scatter_elements(draft: Draft, combine: Combine, *operands: Value) -> Value:
    return draft("ScatterElements", *operands, reduction=_PAIRWISE.get(combine, "none").lower())
