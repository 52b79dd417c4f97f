"""An ONNX graph in the making. Wherever it takes integers, they may be symbolic sizes."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import helper

from treadle.core.primitives import TensorType
from treadle.core.sizes import Polynomial, Symbol, is_symbolic, polynomial_of
from treadle.core.sizes.polynomials import Atom

# A value is its name.
Value = str


class Operator(NamedTuple):
    kind: str
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    attributes: dict[str, Any]

    @property
    def reads(self) -> list[Value]:
        """Its inputs, and those of the operators in its body, if it has one."""
        body = self.attributes.get("body")
        inside = [x for operator in body.operators for x in operator.reads] if body else []
        return [*self.inputs, *inside]


class Body(NamedTuple):
    """The graph inside a loop. It may also read the values around it."""

    inputs: dict[Value, TensorType]
    operators: list[Operator]
    outputs: dict[Value, TensorType]


class Draft:
    """`axes` has an input and its axis for each symbol."""

    def __init__(self, reserved: Sequence[Value], axes: Mapping[Symbol, tuple[Value, int]]) -> None:
        self.operators: list[Operator] = []
        self.constants: dict[Value, np.ndarray] = {}
        self.notes: dict[Value, str] = {}  # Names for the operators that make these values.
        self._axes = axes
        self._sizes: dict[Polynomial | Atom, Value] = {}
        self._taken = set(reserved)

    def __call__(self, kind: str, *inputs: Value, **attributes: Any) -> Value:
        """Adds an operator with one output."""
        return self.several(1, kind, *inputs, **attributes)[0]

    def several(self, count: int, kind: str, *inputs: Value, **attributes: Any) -> Sequence[Value]:
        outputs = tuple(self.fresh(f"{kind}_{len(self._taken)}") for _ in range(count))
        self.operators.append(Operator(kind, inputs, outputs, attributes))
        return outputs

    def constant(self, values: Any, dtype: Any = np.int64, name: str | None = None) -> Value:
        """An array, a number, or a list of integers. Symbolic ones are computed from the inputs."""
        if is_symbolic(values):
            if not isinstance(values, list | tuple):
                return self("Squeeze", self.size(polynomial_of(values)), self.constant([0]))
            return self("Concat", *(self.size(polynomial_of(x)) for x in values), axis=0)
        value = self.fresh(name or f"constant_{len(self._taken)}")
        self.constants[value] = np.asarray(values, dtype)
        return value

    def length(self, x: Value, axis: int) -> Value:
        """That of an axis, in a list of one."""
        return self("Shape", x, start=axis, end=axis + 1)

    def size(self, polynomial: Polynomial) -> Value:
        """Its value, in a list of one."""

        def term(atoms: Sequence[Atom], factor: int) -> Value:
            factors = [self.constant([factor])] if factor != 1 or not atoms else []
            return functools.reduce(
                functools.partial(self, "Mul"), [*factors, *map(self._atom, atoms)]
            )

        if polynomial not in self._sizes:
            terms = [term(*each) for each in polynomial.terms] or [self.constant([0])]
            self._sizes[polynomial] = functools.reduce(functools.partial(self, "Add"), terms)
        return self._sizes[polynomial]

    def _atom(self, atom: Atom) -> Value:
        if atom not in self._sizes:
            if isinstance(atom, Symbol):
                self._sizes[atom] = self.length(*self._axes[atom])
            else:  # Div rounds toward zero, and a divisor of zero ends some runtimes.
                dividend, divisor = map(self.size, atom)
                divisor = self("Max", divisor, self.constant([1]))
                whole = self("Sub", dividend, self("Mod", dividend, divisor))
                self._sizes[atom] = self("Div", whole, divisor)
        return self._sizes[atom]

    @contextlib.contextmanager
    def inside_loop(self) -> Iterator[list[Operator]]:
        """Operators go to the list that this gives, and nothing outside uses their results."""
        outside = self.operators, self._sizes
        self.operators, self._sizes = [], dict(self._sizes)
        yield self.operators
        self.operators, self._sizes = outside

    def cast(self, x: Value, dtype: Any) -> Value:
        return self("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        fixed = [size for size in shape if not is_symbolic(size)]
        if len(fixed) == len(shape) - 1 and min(fixed, default=1) > 0:
            shape = [-1 if is_symbolic(size) else size for size in shape]  # Runtimes optimise this.
        return self("Reshape", x, self.constant(shape), allowzero=1)

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        return x if list(order) == sorted(order) else self("Transpose", x, perm=list(order))

    def range(self, stop: int, step: int = 1) -> Value:
        return self("Range", *map(self.constant, (0, stop, step)))

    def require(self, holds: Value, message: str) -> Value:
        """Zero. ONNX has no assertions, so this reads past a table's end unless all `holds`."""
        failed = self.cast(self("Not", holds), np.int64)
        zero = self("Gather", self.constant([0]), self("ReduceSum", failed, keepdims=0))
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

    def prune(self, outputs: Sequence[Value]) -> None:
        """Drops what `outputs` do not need, such as the windows that a Conv has replaced."""
        needed, kept = set(outputs), []
        for operator in reversed(self.operators):
            if not needed.isdisjoint(operator.outputs):
                needed.update(operator.reads)
                kept.append(operator)
        self.operators = kept[::-1]
        self.constants = {name: x for name, x in self.constants.items() if name in needed}

    def fresh(self, name: str) -> Value:
        """A name like this one that no value has yet."""
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name


def working_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """What to compute in: most operators, or their kernels, lack booleans and narrow integers."""
    return np.dtype(np.int32) if dtype.itemsize < 4 else dtype
