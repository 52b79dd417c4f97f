"""`export`: traces a model with symbols for its free sizes, lowers it, and writes the file."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx
from onnx import helper, numpy_helper

import treadle
from treadle.compiler.graph.simplify import SHRINKING, simplify
from treadle.core.kinds import is_bfloat16
from treadle.core.sizes import Polynomial, Symbol
from treadle.core.source import warn_user
from treadle.exporting.free_sizes import FreeSizes, Place
from treadle.exporting.function import Capture, Function
from treadle.exporting.symbolic import NotFree
from treadle.onnx.axes import DynamicAxes, free_axes, merged_by_size
from treadle.onnx.conditions import in_words, is_met
from treadle.onnx.draft import Body, Draft, Value
from treadle.onnx.lowering import lower
from treadle.onnx.protos import as_proto
from treadle.onnx.weights import fold_weights
from treadle.serialization.files import File, write

NAME = "onnx.export"
OPSETS = range(18, 24)  # The operators that we use mean the same in all of these.
MAX_WEIGHT_BYTES = 2_000_000_000  # A protocol buffer holds 2 GiB.


def export(
    model: Callable[..., Any],
    args: Any,
    f: File,
    *,
    kwargs: Mapping[str, Any] | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    dynamic_axes: DynamicAxes | None = None,
    opset_version: int | None = None,
    export_params: bool = True,
    do_constant_folding: bool = True,
    verbose: bool | None = None,
    dynamo: bool = True,
) -> None:
    """Writes a module in evaluation mode, or a function, to a path or a file.

    `args` is an example: a tuple of arguments, or the only one. Each tensor in it becomes an
    input. The first axis is free in the first input and in all that have as many rows, unless
    `dynamic_axes` names others; `{}` fixes every shape. The last three options change no result.

    If the export is right only for some sizes of a free axis, as with `x[:, :128]`, it warns,
    and the exported model raises at the others.
    """
    opset = OPSETS[0] if opset_version is None else opset_version
    if opset not in OPSETS:
        raise ValueError(f"onnx.export: opset_version must be from {OPSETS[0]} to {OPSETS[-1]}")
    if not export_params:
        raise NotImplementedError("onnx.export: the weights are always written")
    args = args if isinstance(args, tuple) else (args,)
    function = Function(NAME, model, args, kwargs or {}, may_train=False)
    opsets = [helper.make_opsetid("", opset)]
    proto = helper.make_model(
        _Export(function, input_names, output_names).graph(dynamic_axes),
        opset_imports=opsets,
        ir_version=helper.find_min_ir_version_for(opsets),
        producer_name="treadle",
        producer_version=treadle.__version__,
    )
    write(proto.SerializeToString(), f)


class _Export:
    def __init__(
        self,
        function: Function,
        input_names: Sequence[str] | None,
        output_names: Sequence[str] | None,
    ) -> None:
        self.function, self.example = function, function.capture(function.types)
        if not self.example.graph.outputs:
            raise TypeError(f"{NAME}: the model must return tensors, or tuples or dicts of them")
        if any(is_bfloat16(node.dtype) for node in self.example.graph.nodes):
            raise NotImplementedError(
                f"{NAME}: bfloat16 cannot be exported; call model.float(), and leave autocast out"
            )
        self.inputs = _names("input", input_names, len(function.types))
        self.outputs = _names("output", output_names, len(self.example.graph.outputs))
        names = self.inputs + self.outputs
        if len(set(names)) < len(names) or not all(names):
            raise ValueError(f"{NAME}: inputs and outputs need distinct names, got {names}")

    def graph(self, dynamic_axes: DynamicAxes | None) -> onnx.GraphProto:
        axes = free_axes(dynamic_axes, self.inputs, self.outputs, self.function.types)
        if not axes:
            return self._written(self._lowered(self.example, {}), self.example, {})
        try:
            return self._with_free(axes)
        except NotFree as error:
            failure = error
        if len(merged := merged_by_size(axes, self.function.types)) < len(axes):
            with contextlib.suppress(NotFree):  # The model may need two of them to be equal.
                return self._with_free(merged)
        listed = [f"axis {axis} of {self.inputs[number]!r}" for (number, axis), *_ in axes.values()]
        raise RuntimeError(
            f"{NAME}: cannot leave {' and '.join(listed)} free, because {failure}; "
            "pass dynamic_axes={} to fix the example's shapes"
        ) from failure

    def _with_free(self, axes: Mapping[str, Sequence[Place]]) -> onnx.GraphProto:
        free = FreeSizes(self.function, list(axes.values()))
        labels = dict(zip(free.places, axes))
        draft = self._lowered(free.capture, free.places)

        def require(holds: Value, message: str) -> None:
            dtype = free.capture.graph.outputs[0].dtype
            draft.depend(self.outputs[0], dtype, draft.require(holds, message))

        for symbol, (_, *others) in free.places.items():
            for number, axis in others:
                sizes = draft.size(Polynomial.of(symbol)), draft.length(self.inputs[number], axis)
                require(draft("Equal", *sizes), f"the axes {labels[symbol]!r} must have one size")
        for condition in free.conditions:
            require(is_met(draft, condition), in_words(condition, labels))
        if limits := [in_words(x, labels) for x in free.conditions if free.excludes_needlessly(x)]:
            cause = "the export is not known to be right at other sizes, as when a slice is clipped"
            warn_user(f"{NAME}: {'; '.join(limits)}; {cause}")
        return self._written(draft, free.capture, labels)

    def _lowered(self, captured: Capture, places: Mapping[Symbol, Sequence[Place]]) -> Draft:
        axes = {x: (self.inputs[number], axis) for x, ((number, axis), *_) in places.items()}
        draft = Draft([*self.inputs, *self.outputs], axes)
        named = zip(captured.arrays, captured.array_names)
        weights = [draft.constant(array, array.dtype, name) for array, name in named]
        lower(draft, simplify(captured.graph, SHRINKING), [*self.inputs, *weights], self.outputs)
        return draft

    def _written(
        self, draft: Draft, captured: Capture, labels: Mapping[Symbol, str]
    ) -> onnx.GraphProto:
        fold_weights(draft, self.outputs)
        if sum(array.nbytes for array in draft.constants.values()) > MAX_WEIGHT_BYTES:
            raise ValueError(f"{NAME}: the weights are over {MAX_WEIGHT_BYTES:,} bytes")
        graph, model = captured.graph, self.function.function
        outputs = dict(zip(self.outputs, (node.type for node in graph.outputs)))
        whole = Body(dict(zip(self.inputs, graph.inputs)), draft.operators, outputs)
        proto = as_proto(
            whole, getattr(model, "__name__", type(model).__name__), draft.notes, labels
        )
        proto.initializer.extend(
            numpy_helper.from_array(x, name) for name, x in draft.constants.items()
        )
        return proto


def _names(role: str, given: Sequence[str] | None, count: int) -> list[str]:
    names = list(given or ())
    if isinstance(given, str) or len(names) > count:
        raise ValueError(f"onnx.export: {role}_names must list at most {count}, got {given!r}")
    return names + [role if count == 1 else f"{role}_{i}" for i in range(len(names), count)]
