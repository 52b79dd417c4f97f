"""Checks that nests are well formed: indices in bounds, buffers written before read, and types.

A kernel checks only computed positions at run time. That every other index is in bounds is
established here, before any machine code is made.
"""

from __future__ import annotations

from treadle.compiler.graph.verify import VerificationError
from treadle.compiler.loops.lower import Lowered
from treadle.compiler.loops.nests import Access, Apply, Buffer, Lookup, Nest, Position
from treadle.core.primitives import Combine, Elementwise, Where


def verify_nests(lowered: Lowered) -> None:
    """Raises a `VerificationError` that shows the first faulty nest."""
    written: set[Buffer] = set()
    for nest in lowered.nests:
        fault = _fault_of_indices(nest) or _fault_of_types(nest)
        if fault := fault or _fault_of_order(nest, written, lowered):
            shown = "; ".join(lowered.printer().statements(nest))
            raise VerificationError(f"malformed nest: {shown}, at {nest.source or '?'}: {fault}")
        written.update(access.buffer for access in nest.writes)


def _fault_of_indices(nest: Nest) -> str | None:
    for access in nest.accesses:
        if len(access.indices) != len(access.buffer.shape):
            return "an access has the wrong number of indices"
        for (terms, offset), size in zip(access.indices, access.buffer.shape):
            lowest = highest = offset
            for axis, coefficient in terms:
                if not (axis in nest.variables or isinstance(axis, Lookup) or nest.on_host):
                    return "an index uses a variable of another nest"
                reach = (axis.extent - 1) * coefficient
                lowest, highest = lowest + min(reach, 0), highest + max(reach, 0)
            if lowest < 0 or highest >= size:
                return f"an index runs from {lowest} to {highest} in a dimension of {size}"
    return None


def _fault_of_types(nest: Nest) -> str | None:
    if any(each.target.dtype != each.value.dtype for each in nest.statements):
        return "a value and its target differ in dtype"
    for expr in () if nest.on_host else nest.expressions:
        if isinstance(expr, Access) and not expr.lookups:
            continue
        match expr:
            case Apply(Elementwise() as primitive, operands, dtype):
                (common, *others) = {x.dtype for x in operands[isinstance(primitive, Where) :]}
                if others or primitive.result_dtype(common) != dtype:
                    return f"the dtypes of {primitive} do not agree"
            case Apply(primitive):
                return f"{primitive} is not elementwise"
            case Access() if any(at.value.dtype.kind not in "iu" for at in expr.lookups):
                return "a computed position is not an integer"
            case Position(index) if any(axis not in nest.variables for axis, _ in index.terms):
                return "a position uses a variable of another nest"
    return None


def _fault_of_order(nest: Nest, written: set[Buffer], lowered: Lowered) -> str | None:
    continued = [s.target for s in nest.statements if s.combine is not Combine.SET and not s.fresh]
    for access in (*nest.reads, *continued):
        if access.buffer.slot is None and access.buffer not in written:
            return "it reads a buffer that nothing has written"
    for buffer in (access.buffer for access in nest.writes):
        if buffer.slot in range(lowered.inputs) and buffer not in lowered.stores:
            return "it writes to an input that is not stored to"
    return None
