"""Checks that a graph is well formed: the types of operands, the order of nodes, and its stores.

A primitive trusts its operands, and machine code would misread any that broke its rules.
"""

from __future__ import annotations

import numpy as np

from treadle.compiler.graph.nodes import Graph, Input, Node, Strided
from treadle.core import primitives as p
from treadle.core.primitives import Shape, TensorType

_FAMILIES = {p.Elementwise, p.Comparison}  # Base classes, which name no operation.


class VerificationError(RuntimeError):
    """A stage of the compiler, or a rewrite rule, made something that is not well formed."""


def verify_graph(graph: Graph) -> None:
    """Raises a `VerificationError` that names the first fault."""
    for node in graph.nodes:
        if fault := fault_of(node, graph):
            raise VerificationError(f"malformed graph: {describe(node)}: {fault}")
    for check in graph.checks:
        if not isinstance(check.primitive, p.Require):
            raise VerificationError(f"malformed graph: the check {describe(check)} is no Require")
    for position, value in graph.stores.items():
        if _input_type(graph, position) != value.type:
            raise VerificationError(
                f"malformed graph: {describe(value)} gives {value.type}, but is stored to "
                f"input {position}, which is {_input_type(graph, position)}"
            )


def describe(node: Node) -> str:
    """The primitive, the types of its operands and the user's line, for an error message."""
    operands = ", ".join(str(operand.type) for operand in node.operands)
    return f"{node.primitive} of ({operands})" + (f" at {node.source}" if node.source else "")


def fault_of(node: Node, graph: Graph) -> str | None:
    """What is wrong with one node of `graph`, if anything."""
    if any(operand.serial >= node.serial for operand in node.operands):
        return "it was made before its operand"
    primitive, types = node.primitive, [operand.type for operand in node.operands]
    if not type(primitive).__module__.startswith("treadle.") or type(primitive) in _FAMILIES:
        return "it is not one of the primitives"
    if not isinstance(node.dtype, np.dtype) or not _is_hashable(primitive):
        return "its parameters must be tuples, numbers and NumPy dtypes"
    if min(node.shape, default=0) < 0:
        return "its shape is negative"
    match primitive:
        case Input(position) if _input_type(graph, position) != node.type:
            return f"the graph's input is {_input_type(graph, position)}"
        case p.Where() | p.Require() if types[0].dtype.kind != "b":
            return "its condition is not boolean"
        case p.Elementwise():
            return _fault_of_elementwise(primitive, types)
        case p.View():
            return _fault_of_view(primitive, types[0])
        case p.Reduce(combine, axes):
            if combine is p.Combine.SET or not _are_axes(axes, types[0]):
                return "it cannot combine along those axes"
        case p.Scan(_, axis) | p.ArgSort(axis):
            if not _are_axes((axis,), types[0]) or node.shape[axis] > types[0].shape[axis]:
                return "its operand has no such axis"
        case p.Contract():
            return _fault_of_contraction(primitive, *types)
        case p.Gather(shared) | p.Scatter(_, shared):
            table, index, *values = types
            fits = _are_axes((shared,), table) and index.shape[:shared] == table.shape[:shared]
            if index.dtype.kind not in "iu" or not fits:
                return "its index is not of integers, or does not fit its table"
            if values and values[0] != p.Gather(shared).infer(table, index):
                return "its values do not fit its index and table"
        case p.Update(view):
            if view.infer(types[0]) != types[1]:
                return f"its view is {view.infer(types[0])}"
            return _fault_of_view(view, types[0])
        case p.Concatenate(axis):
            others = {(x.shape[:axis], x.shape[axis + 1 :], x.dtype) for x in types}
            if len(others) > 1 or not _are_axes((axis,), types[0]):
                return "its parts do not fit together"
    return None


def _fault_of_elementwise(primitive: p.Elementwise, types: list[TensorType]) -> str | None:
    if len(types) != primitive.operand_count:
        return f"it takes {primitive.operand_count} operands"
    values = types[1:] if isinstance(primitive, p.Where) else types
    if len({x.dtype for x in values}) > 1:
        return "its operands differ in dtype"
    if values[0].dtype.kind in primitive.excluded_kinds:
        return f"it is not defined for {values[0].dtype}"
    return None


def _fault_of_contraction(contract: p.Contract, x: TensorType, y: TensorType) -> str | None:
    left, right, result = groups = contract.left, contract.right, contract.result
    labelled = {*zip(left, x.shape), *zip(right, y.shape)}
    has_ranks = (len(left), len(right)) == (len(x.shape), len(y.shape))
    if x.dtype != y.dtype or not has_ranks or len(labelled) != len({*left, *right}):
        return "its operands differ in dtype, or do not fit its labels"
    if any(len(set(group)) < len(group) for group in groups) or ({*left} ^ {*right}) - {*result}:
        return "each label must stand once in at least two of its three tuples"
    return None


def _fault_of_view(view: p.View, x: TensorType) -> str | None:
    match view:
        case p.Reshape():
            fits = view.infer(x).size == x.size
        case p.Permute(order):
            fits = sorted(order) == list(range(len(x.shape)))
        case p.Expand(shape):
            fits = _broadcasts(x.shape, shape)
        case p.Slice(ranges):
            ends = ((r[i], size) for r, size in zip(ranges, x.shape) if r for i in (0, -1))
            fits = len(ranges) == len(x.shape) and all(0 <= end < size for end, size in ends)
        case p.Window(axis, size, step, dilation):
            fits = _are_axes((axis,), x) and size >= 0 and min(step, dilation) > 0
        case p.Diagonal():
            fits = len(x.shape) >= 2 and x.shape[-2] == x.shape[-1]
        case Strided(shape):
            fits = 0 in shape or view.span <= x.size
        case _:
            fits = True
    return None if fits else "the view does not fit its operand"


def _are_axes(axes: tuple[int, ...], x: TensorType) -> bool:
    return len(set(axes)) == len(axes) and all(0 <= axis < len(x.shape) for axis in axes)


def _is_hashable(primitive: p.Primitive) -> bool:
    """Equal nodes are merged, and programs are cached, by the hash of their primitives."""
    try:
        return isinstance(primitive, p.Constant) or hash(primitive) is not None
    except TypeError:
        return False


def _broadcasts(old: Shape, new: Shape) -> bool:
    return len(old) <= len(new) and all(a in (1, b) for a, b in zip(old[::-1], new[::-1]))


def _input_type(graph: Graph, position: int) -> TensorType | None:
    return graph.inputs[position] if 0 <= position < len(graph.inputs) else None
