"""Sums of bfloat16 rows that load two vectors at once.

Widening a vector of bfloat16 takes two instructions, of which one is slow. But a vector of pairs
holds twice as many values, and one quick instruction gives either its even ones or its odd ones.
A sum does not mind their order, so its results are put back in order once, as they are written.
"""

from __future__ import annotations

from treadle.compiler.codegen import instructions as code
from treadle.compiler.codegen.emitter import Point
from treadle.compiler.codegen.pairs import PAIR, halves_of
from treadle.compiler.codegen.values import Value
from treadle.compiler.cpu.emit import Emitter
from treadle.compiler.loops.kernels import Address, Write


class HalvingEmitter(Emitter):
    """Of each two whole vectors in a block, the first has the even elements, the second the odd."""

    def twins(self, point: Point) -> tuple[Point, Point] | None:
        """The two vectors of which `point` is one, if it is."""
        lane = self.lane
        assert lane is not None
        first, (_, copies, tail) = point[lane] // 2 * 2, self.spans[lane]
        if first + 2 > copies - bool(tail):
            return None
        even, odd = ((*point[:lane], copy, *point[lane + 1 :]) for copy in (first, first + 1))
        return even, odd

    def load(self, address: Address, point: Point, lanes: int) -> Value:
        if lanes == 1 or (twins := self.twins(point)) is None:
            return super().load(address, point, lanes)
        pointer, _, present = self.locate(address, twins[0], lanes)
        assert present is None
        return halves_of(code.load(self.builder, pointer, PAIR, lanes))[twins.index(point)]

    def write(self, write: Write, results: dict[Point, Value]) -> None:
        def in_order(point: Point) -> Value:
            if (twins := self.twins(point)) is None:
                return results[point]
            width = self.width
            start = twins.index(point) * width // 2
            order = [start + i // 2 + i % 2 * width for i in range(width)]
            return code.shuffle(results[twins[0]], results[twins[1]], order)

        super().write(write, {point: in_order(point) for point in results})
