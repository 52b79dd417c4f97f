"""What the CPU's and the GPU's emitters share: the values of a kernel's operations.

Both unroll a kernel's loops, and emit each operation once for all the unrolled iterations that
share its value. A back end supplies the loops, the addresses and the stores.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, TypeAlias

from llvmlite import ir

from treadle.compiler.codegen import elementwise
from treadle.compiler.codegen.pairs import DotPairs
from treadle.compiler.codegen.values import Value, constant, fma
from treadle.compiler.loops.kernels import Address, AffineIndex, Compute, Kernel
from treadle.compiler.loops.nests import COMBINERS, Literal

# One of the unrolled iterations: for each loop, which of its copies.
Point: TypeAlias = tuple[int, ...]


class KernelEmitter(ABC):
    """Emits a kernel's operations, by their numbers. A vector has `width` lanes; on a GPU, one.

    `known` holds what has been emitted and is still in scope. A subclass works on a copy of it
    inside a loop, and puts the original back afterwards.
    """

    def __init__(self, kernel: Kernel, builder: ir.IRBuilder, width: int = 1) -> None:
        self.kernel, self.builder, self.width = kernel, builder, width
        self.known: dict[Any, Any] = {}

    @abstractmethod
    def load(self, address: Address, point: Point, lanes: int) -> Value:
        """Emits a load, which gives zero where a computed row is out of range."""

    @abstractmethod
    def index(self, index: AffineIndex, point: Point, lanes: int) -> Value:
        """Emits the value of an index."""

    def value(self, number: int, point: Point) -> Value:
        """An operation's value: a vector if it depends on the lane loop, and otherwise a scalar."""
        key = number, *[point[loop] for loop in self.kernel.loops_of[number]]
        if key not in self.known:
            self.known[key] = self._compute(number, point)
        return self.known[key]

    def vector(self, number: int, point: Point) -> Value:
        """An operation's value, with a scalar repeated in every lane."""
        key = "splat", number, *[point[loop] for loop in self.kernel.loops_of[number]]
        if key not in self.known:
            self.known[key] = self.value(number, point).splat(self.width)
        return self.known[key]

    def _compute(self, number: int, point: Point) -> Value:
        lanes = self.width if self.kernel.lane in self.kernel.loops_of[number] else 1
        match operation := self.kernel.operations[number]:
            case Literal():
                return constant(self.builder, operation.value, operation.dtype)
            case Compute(primitive, operands):
                operand = self.value if lanes == 1 else self.vector
                return elementwise.emit(primitive, [operand(x, point) for x in operands])
            case AffineIndex():
                return self.index(operation, point, lanes)
            case Address():
                return self.load(operation, point, lanes)

    # A kernel that reduces has one write.

    def identity(self) -> Value:
        """What the kernel's accumulators start from."""
        (write,) = self.kernel.writes
        dtype = write.address.dtype
        return constant(self.builder, write.combine.identity(dtype), dtype, self.width)

    def combine(self, x: Value, y: Value) -> Value:
        """Combines two partial results."""
        return elementwise.emit(COMBINERS[self.kernel.writes[0].combine], [x, y])

    def add_term(self, total: Value, point: Point) -> Value:
        """Combines one iteration into an accumulator. A contraction's is a fused multiply-add."""
        value = self.kernel.writes[0].value
        if factors := [self.vector(x, point) for x in self.kernel.factors]:
            product = getattr(self.kernel.operations[value], "primitive", None)
            multiply_add = product.emit if isinstance(product, DotPairs) else fma
            return multiply_add(factors[0], factors[1], total)
        return self.combine(total, self.vector(value, point))
