"""Turns a graph of primitives into a draft of ONNX operators, node by node."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from treadle.compiler.graph import Graph, Input, Node
from treadle.compiler.recurrence.exported import Recurrence
from treadle.core import primitives as p
from treadle.core.primitives import Combine, Shape
from treadle.core.sizes import length, span
from treadle.onnx import layers
from treadle.onnx.draft import Body, Draft, Operator, Value, working_dtype
from treadle.onnx.elementwise import is_within, lower_elementwise

_PAIRWISE = {Combine.ADD: "Add", Combine.MULTIPLY: "Mul", Combine.MAX: "Max", Combine.MIN: "Min"}
_REDUCING = {Combine.ADD: "Sum", Combine.MULTIPLY: "Prod", Combine.MAX: "Max", Combine.MIN: "Min"}
_BEFORE_THE_START = -(2**63)


def lower(draft: Draft, graph: Graph, inputs: Sequence[Value], outputs: Sequence[Value]) -> None:
    """Adds the graph's operators, given a value for each input and a name for each output."""
    lowered: dict[Node, Value] = {}
    loops: dict[object, Sequence[Value]] = {}  # One loop gives the history of every state.
    for node in graph.nodes:
        operands = [lowered[x] for x in node.operands]
        if isinstance(node.primitive, Input):
            lowered[node] = inputs[node.primitive.position]
        elif isinstance(node.primitive, Recurrence):
            if (key := (replace(node.primitive, state=0), node.operands)) not in loops:
                loops[key] = _loop(draft, node.primitive, node, operands)
            lowered[node] = loops[key][node.primitive.state]
        else:
            layer = next(filter(None, (rule(draft, node, lowered) for rule in layers.RULES)), None)
            lowered[node] = layer or _primitive(draft, node, operands)
    for node, name in zip(graph.outputs, outputs):
        draft.operators.append(Operator("Identity", (lowered[node],), (name,), {}))
    for check in graph.checks:
        draft.depend(outputs[0], graph.outputs[0].dtype, lowered[check])


def _loop(draft: Draft, loop: Recurrence, node: Node, operands: list[Value]) -> Sequence[Value]:
    """A Scan. Its body gives each state twice: to carry on, and to keep."""
    carried, step = len(loop.results), loop.step()
    varying = carried + loop.stepped
    states = [x.type for x in node.operands[:carried]]
    rows = [p.TensorType(x.shape[1:], x.dtype) for x in node.operands[carried:varying]]
    inputs = {draft.fresh("before"): type_ for type_ in (*states, *rows)}
    outputs = {draft.fresh("after"): type_ for type_ in states * 2}
    step = replace(step, outputs=step.outputs * 2)
    with draft.inside_loop() as operators:
        lower(draft, step, [*inputs, *operands[varying:]], list(outputs))
    direction = int(loop.reverse)
    return draft.several(
        2 * carried,
        "Scan",
        *operands[:varying],
        body=Body(inputs, operators, outputs),
        num_scan_inputs=loop.stepped,
        scan_input_directions=[direction] * loop.stepped,
        scan_output_directions=[direction] * carried,
    )[carried:]


def _primitive(draft: Draft, node: Node, operands: list[Value]) -> Value:
    match node.primitive:
        case p.SizeOf(size):
            return draft.constant(size)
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
        case p.Reduce(Combine.MAX, axes) if node.dtype.kind == "b":
            # Along an empty axis, a runtime's maximum is the least integer, which counts as true.
            return draft("ReduceSum", x, draft.constant(axes), keepdims=1)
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
            cut = {axis: kept for axis, kept in enumerate(ranges) if kept != span(0, shape[axis])}
            return _slice(draft, x, cut) if cut else x
        case p.Window(axis, size, step, dilation):
            starts = draft.reshape(draft.range(result[axis] * step, step), [result[axis], 1])
            positions = draft("Add", starts, draft.range(size * dilation, dilation))
            places_last = [*range(axis + 1), *range(axis + 2, len(result)), axis + 1]
            return draft.transpose(draft("Gather", x, positions, axis=axis), places_last)
        case p.Diagonal():
            size = shape[-1]
            flat = draft.reshape(x, [*shape[:-2], size * size])
            if type(size) is int:
                return _slice(draft, flat, {len(result) - 1: span(0, size, size + 1)})
            return draft("Gather", flat, draft.range(size * size, size + 1), axis=-1)
    raise NotImplementedError(f"onnx.export: ONNX has no form for {view}")


def _slice(draft: Draft, x: Value, ranges: Mapping[int, range]) -> Value:
    """A negative stop counts from the end, so a backward range is taken forwards and reversed."""
    bounds, backward = [], [axis for axis, kept in ranges.items() if kept.step < 0]
    for axis, kept in ranges.items():
        count, step = length(kept), abs(kept.step)
        start = kept.start - (count - 1) * step if kept.step < 0 else kept.start
        bounds.append((start, start + count * step, axis, step))
    x = draft("Slice", x, *map(draft.constant, zip(*bounds)))
    reversals = [(-1, _BEFORE_THE_START, axis, -1) for axis in backward]
    return draft("Slice", x, *map(draft.constant, zip(*reversals))) if backward else x


def _scan(draft: Draft, x: Value, size: int, combine: Combine, axis: int) -> Value:
    """Each round doubles the run of earlier elements that an element has been combined with."""
    for bit in range(int(size - 1).bit_length()):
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
    return draft.reshape(_slice(draft, table, {0: span(0, height)}), node.shape)


def _scatter_elements(draft: Draft, combine: Combine, *operands: Value) -> Value:
    return draft("ScatterElements", *operands, reduction=_PAIRWISE.get(combine, "none").lower())
