"""`export`: traces a model, lowers it at a few batch sizes, and writes one model for them all."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

import treadle
from treadle.core.memory import address
from treadle.core.primitives import TensorType
from treadle.core.stretch import finish_all
from treadle.nn import Module
from treadle.nn.utils.inspection import evaluating
from treadle.onnx.batching import NotFree, ambiguous_sizes, generalise, sizes_to_try
from treadle.onnx.bounds import Bounds, Search
from treadle.onnx.capture import Capture, capture, tensors_in
from treadle.onnx.draft import Draft, Value
from treadle.onnx.lowering import lower
from treadle.onnx.weights import fold_weights
from treadle.serialization.files import File, write

OPSETS = range(18, 24)  # The operators that we use mean the same in all of these.
MAX_WEIGHT_BYTES = 2_000_000_000  # A protocol buffer holds 2 GiB.
MOST_INPUT_ELEMENTS = 1 << 31  # A free axis is tested up to the size that gives an input so many.

DynamicAxes = Mapping[str, Mapping[int, str] | Sequence[int]]
Dimensions = Sequence[int | str | None]

# What a model raises for inputs of a shape that it does not take.
_REFUSALS = (AssertionError, IndexError, MemoryError, RuntimeError, ValueError, ZeroDivisionError)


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

    If the export is right only for some sizes of the free axis, as with `x[:, :128]`, it warns,
    and the exported model raises at the others.
    """
    opset = OPSETS[0] if opset_version is None else opset_version
    if opset not in OPSETS:
        raise ValueError(f"onnx.export: opset_version must be from {OPSETS[0]} to {OPSETS[-1]}")
    if not export_params:
        raise NotImplementedError("onnx.export: the weights are always written")
    with evaluating(model):
        args = args if isinstance(args, tuple) else (args,)
        job = _Export(model, args, kwargs or {}, input_names, output_names, dynamic_axes)
        graph = job.graph()
    opsets = [helper.make_opsetid("", opset)]
    proto = helper.make_model(
        graph,
        opset_imports=opsets,
        ir_version=helper.find_min_ir_version_for(opsets),
        producer_name="treadle",
        producer_version=treadle.__version__,
    )
    write(proto.SerializeToString(), f)


class _Export:
    def __init__(
        self,
        model: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        input_names: Sequence[str] | None,
        output_names: Sequence[str] | None,
        dynamic_axes: DynamicAxes | None,
    ) -> None:
        self.name = getattr(model, "__name__", type(model).__name__)
        self.arguments = tensors_in((args, kwargs))
        self.types = [TensorType(x.shape, x.dtype.numpy) for x in self.arguments]
        self.capture = functools.partial(capture, model, args, kwargs)
        self.example = self.capture(self.types)
        self._captures: dict[int, Capture] = {}
        self.inputs = _names("input", input_names, len(self.types))
        self.outputs = _names("output", output_names, len(self.example.graph.outputs))
        names = self.inputs + self.outputs
        if len(set(names)) < len(names) or not all(names):
            raise ValueError(f"onnx.export: inputs and outputs need distinct names, got {names}")
        self.label, self.free = self._free_axes(dynamic_axes)
        state = model.state_dict() if isinstance(model, Module) else {}
        finish_all("onnx.export()")
        self.weight_names = {address(tensor._data): name for name, tensor in state.items()}

    def graph(self) -> onnx.GraphProto:
        draft, output_shapes = self._free_draft() if self.free else self._fixed_draft()
        fold_weights(draft, self.outputs)
        if sum(array.nbytes for array in draft.constants.values()) > MAX_WEIGHT_BYTES:
            raise ValueError(f"onnx.export: the weights are over {MAX_WEIGHT_BYTES:,} bytes")
        nodes = [
            helper.make_node(kind, inputs, outputs, _node_name(draft, outputs[0]), **attributes)
            for kind, inputs, outputs, attributes in draft.operators
        ]
        output_dtypes = [node.dtype for node in self.example.graph.outputs]
        return helper.make_graph(
            nodes,
            self.name,
            [_declare(name, *type_) for name, type_ in zip(self.inputs, self._types(self.label))],
            list(map(_declare, self.outputs, output_shapes, output_dtypes)),
            [numpy_helper.from_array(array, name) for name, array in draft.constants.items()],
        )

    def _free_axes(self, dynamic_axes: DynamicAxes | None) -> tuple[str, list[tuple[int, int]]]:
        """The name of the free size, and the input and the axis wherever it stands."""
        if dynamic_axes is None:
            rows = {i: type_.shape[0] for i, type_ in enumerate(self.types) if type_.shape}
            return "batch", [(i, 0) for i, size in rows.items() if size == rows[min(rows)]]
        labels, free = set(), []
        for name, axes in dynamic_axes.items():
            if name in self.outputs:
                continue  # Their shapes follow from the inputs'.
            if name not in self.inputs:
                raise ValueError(f"onnx.export: dynamic_axes has {name!r}, not in {self.inputs}")
            number = self.inputs.index(name)
            shape = self.types[number].shape
            for axis in axes:
                if not -len(shape) <= axis < len(shape):
                    raise IndexError(f"onnx.export: {name!r} has no axis {axis} in {list(shape)}")
                labels.add((axes[axis] if isinstance(axes, Mapping) else "batch", shape[axis]))
                free.append((number, axis % len(shape)))
        if len(labels) > 1:
            raise NotImplementedError(f"onnx.export: one size can be free, not {sorted(labels)}")
        return labels.pop()[0] if labels else "", free

    def _types(self, batch: Any) -> list[TensorType]:
        shapes = [list(type_.shape) for type_ in self.types]
        for number, axis in self.free:
            shapes[number][axis] = batch
        return [TensorType(tuple(shape), type_.dtype) for shape, type_ in zip(shapes, self.types)]

    def _lower(self, captured: Capture) -> Draft:
        return lower(captured, self.inputs, self.outputs, self.weight_names)

    def _fixed_draft(self) -> tuple[Draft, Sequence[Dimensions]]:
        draft = self._lower(self.example)
        return draft, draft.output_shapes

    def _free_draft(self) -> tuple[Draft, Sequence[Dimensions]]:
        number, axis = self.free[0]
        try:
            drafts, bounds = self._drafts_and_bounds(self.types[number].shape[axis])
            draft, size = generalise(drafts.items(), self.inputs[number], axis)
        except NotFree as error:
            raise RuntimeError(
                f"onnx.export: cannot leave axis {axis} of {self.inputs[number]!r} free, because "
                f"{error}; pass dynamic_axes={{}} to fix the example's shapes"
            ) from error
        if bounds != (0, None):
            self._refuse_outside(bounds, draft, size)
        by_output = zip(*(each.output_shapes for each in drafts.values()))
        return draft, [
            [self._dimension(seen, tuple(drafts)) for seen in zip(*shapes)] for shapes in by_output
        ]

    def _drafts_and_bounds(self, example: int) -> tuple[dict[int, Draft], Bounds]:
        self._captures[example] = self.example
        ambiguous = ambiguous_sizes([self.example.graph, self._capture_at(example + 1).graph])
        *near, far = sizes_to_try(example, ambiguous)
        drafts = {size: self._lower(self._capture_at(size)) for size in near}
        generalise(drafts.items(), "", 0)  # A loop over the rows must raise before the far size.
        if self._takes(far):  # It may have a limit, such as a table of positions.
            drafts[far] = self._lower(self._capture_at(far))
            generalise(drafts.items(), "", 0)
        row = max(math.prod(self._types(1)[number].shape) for number, _ in self.free)
        search = Search(self._capture_at, self._arguments_at, self._input_bytes, near, ambiguous)
        bounds = search.bounds(example, max(MOST_INPUT_ELEMENTS // max(row, 1), far))
        if bounds.least > example:
            raise NotFree(f"it does other operations for {example} rows than for {near[0]}")
        if far not in drafts and (last := max(search.usual)) not in drafts:
            drafts[last] = self._lower(self._capture_at(last))
        return drafts, bounds

    def _refuse_outside(self, bounds: Bounds, draft: Draft, size: Value) -> None:
        least, most = bounds
        holds = draft("GreaterOrEqual", size, draft.constant(least))
        if most is not None:
            holds = draft("And", holds, draft("LessOrEqual", size, draft.constant(most)))
        allowed = f"at least {least}" if most is None else f"from {least} to {most}"
        message = f"the size of the axis {self.label!r} must be {allowed}"
        dtype = self.example.graph.outputs[0].dtype
        draft.depend(self.outputs[0], dtype, draft.require(holds, message))
        if (least > 1 and self._takes(least - 1)) or (most and self._takes(most + 1)):
            cause = "the export is not known to be right at other sizes, as when a slice is clipped"
            warnings.warn(f"onnx.export: {message}; {cause}", stacklevel=5)

    def _capture_at(self, size: int) -> Capture:
        if size not in self._captures:
            try:
                with warnings.catch_warnings(action="ignore"):  # Nobody asked for this size.
                    self._captures[size] = self.capture(self._types(size))
            except _REFUSALS as error:
                raise NotFree(f"it fails on {size} rows ({error})") from error
        return self._captures[size]

    def _takes(self, size: int) -> bool:
        try:
            return bool(self._capture_at(size))
        except NotFree:
            return False

    def _input_bytes(self, size: int) -> int:
        return sum(type_.size * type_.dtype.itemsize for type_ in self._types(size))

    def _arguments_at(self, size: int) -> list[np.ndarray]:
        """Made-up ones, since an example is often all zeros. Integers are its own, 0 or 1."""
        rng, made = np.random.default_rng(0), []
        for (shape, dtype), example in zip(self._types(size), self.arguments):
            if dtype.kind == "f":
                made.append(np.asarray(rng.uniform(0.1, 1, shape), dtype))
            else:
                choices = np.union1d(example.numpy(), np.array([0, 1], dtype))
                made.append(np.asarray(rng.choice(choices, shape), dtype))
        return made

    def _dimension(self, seen: tuple[int, ...], batches: tuple[int, ...]) -> int | str | None:
        if len(set(seen)) == 1:
            return seen[0]
        return self.label if seen == batches else None


def _names(role: str, given: Sequence[str] | None, count: int) -> list[str]:
    names = list(given or ())
    if isinstance(given, str) or len(names) > count:
        raise ValueError(f"onnx.export: {role}_names must list at most {count}, got {given!r}")
    return names + [role if count == 1 else f"{role}_{i}" for i in range(len(names), count)]


def _node_name(draft: Draft, output: str) -> str:
    return f"{draft.notes[output]} ({output})" if output in draft.notes else output


def _declare(name: str, shape: Dimensions, dtype: Any) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)
