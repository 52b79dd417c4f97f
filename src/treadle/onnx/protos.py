"""Writes a draft's operators as ONNX's protocol buffers."""

from __future__ import annotations

from collections.abc import Mapping

import onnx
from onnx import helper

from treadle.core.primitives import TensorType
from treadle.core.sizes import Polynomial, Symbol, is_symbolic, polynomial_of
from treadle.onnx.draft import Body, Operator, Value


def as_proto(
    body: Body, name: str, notes: Mapping[Value, str], labels: Mapping[Symbol, str]
) -> onnx.GraphProto:
    """A graph without its initializers. `notes` name operators, and `labels` the free sizes."""
    named = {Polynomial.of(symbol): label for symbol, label in labels.items()}

    def node(operator: Operator) -> onnx.NodeProto:
        kind, inputs, outputs, attributes = operator
        first = outputs[0]
        if "body" in attributes:
            attributes = attributes | {"body": as_proto(attributes["body"], first, notes, labels)}
        title = f"{notes[first]} ({first})" if first in notes else first
        return helper.make_node(kind, inputs, outputs, title, **attributes)

    def declared(value: Value, type_: TensorType) -> onnx.ValueInfoProto:
        shape = [named.get(polynomial_of(x)) if is_symbolic(x) else x for x in type_.shape]
        return helper.make_tensor_value_info(
            value, helper.np_dtype_to_tensor_dtype(type_.dtype), shape
        )

    inputs, outputs = ([declared(*x) for x in each.items()] for each in (body.inputs, body.outputs))
    return helper.make_graph([*map(node, body.operators)], name, inputs, outputs)
