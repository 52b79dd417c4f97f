"""An ONNX graph in the making, for inputs of fixed shapes.

Every size that an operator needs is one of its constant inputs, never an attribute. So the drafts
of a model at two batch sizes differ only in their constants.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import helper

from treadle.core.primitives import Shape

# A value is its name.
Value = str


class Operator(NamedTuple):
    kind: str
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    attributes: dict[str, Any]


class Draft:
    def __init__(self, reserved: Sequence[Value]) -> None:
        self.operators: list[Operator] = []
        self.constants: dict[Value, np.ndarray] = {}
        self.notes: dict[Value, str] = {}  # Names for the operators that make these values.
        self.output_shapes: list[Shape] = []
        self._taken = set(reserved)

    def __call__(self, kind: str, *inputs: Value, **attributes: Any) -> Value:
        """Adds an operator with one output."""
        return self.several(1, kind, *inputs, **attributes)[0]

    def several(self, count: int, kind: str, *inputs: Value, **attributes: Any) -> Sequence[Value]:
        outputs = tuple(self._fresh(f"{kind}_{len(self._taken)}") for _ in range(count))
        self.operators.append(Operator(kind, inputs, outputs, attributes))
        return outputs

    def constant(self, values: Any, dtype: Any = np.int64, name: str | None = None) -> Value:
        value = self._fresh(name or f"constant_{len(self._taken)}")
        self.constants[value] = np.asarray(values, dtype)
        return value

    def cast(self, x: Value, dtype: Any) -> Value:
        return self("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        return self("Reshape", x, self.constant(shape), allowzero=1)

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        return x if list(order) == sorted(order) else self("Transpose", x, perm=list(order))

    def range(self, stop: int, step: int = 1) -> Value:
        return self("Range", *map(self.constant, (0, stop, step)))

    def require(self, holds: Value, message: str) -> Value:
        """Zero. ONNX has no assertions, so this reads past a table's end unless all `holds`."""
        failed = self.cast(self("Not", holds), np.int32)
        zero = self("Gather", self.constant([0]), self("ReduceMax", failed, keepdims=0))
        self.notes[zero] = message  # A runtime's error gives the operator's name.
        return zero

    def depend(self, output: Value, dtype: np.dtype[Any], zero: Value) -> None:
        """Subtracts a check's zero from an output, so that a runtime cannot drop the check."""
        (last,) = (operator for operator in self.operators if operator.outputs == (output,))
        self.operators.remove(last)
        (value,), working = last.inputs, working_dtype(dtype)
        value = value if working == dtype else self.cast(value, working)
        value = self("Sub", value, self.cast(zero, working))
        value = value if working == dtype else self.cast(value, dtype)
        self.operators.append(last._replace(inputs=(value,)))

    def copy(self) -> Draft:
        """One that shares only the arrays."""
        other = copy.copy(self)
        vars(other).update({name: copy.copy(part) for name, part in vars(self).items()})
        return other

    def prune(self, outputs: Sequence[Value]) -> None:
        """Drops what `outputs` do not need, such as the windows that a Conv has replaced."""
        needed, kept = set(outputs), []
        for operator in reversed(self.operators):
            if not needed.isdisjoint(operator.outputs):
                needed.update(operator.inputs)
                kept.append(operator)
        self.operators = kept[::-1]
        self.constants = {name: x for name, x in self.constants.items() if name in needed}

    def _fresh(self, name: str) -> Value:
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name


def working_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """What to compute in: most operators, or their kernels, lack booleans and narrow integers."""
    return np.dtype(np.int32) if dtype.itemsize < 4 else dtype
