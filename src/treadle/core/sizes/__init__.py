"""Sizes that vary from call to call, so that one trace serves them all.

Users' code always sees real integers. Only the library's recorded functions see a `SymbolicInt`,
in a shape or as an argument, and only while they are traced. Python's own `len`, `range` and
`operator.index` need a real integer, and so tie the trace to one size. That is always right, but
the helpers here keep it general.

A *guard* is a condition on the sizes, noted when traced code compares them. A later call may share
the trace only if its sizes meet every guard.
"""

from treadle.core.sizes.assumptions import SMALLEST_VARYING, Assumptions, Guard
from treadle.core.sizes.integers import DerivedFloat, SymbolicInt, as_integer, polynomial_of
from treadle.core.sizes.polynomials import Polynomial, Quotient, Symbol
from treadle.core.sizes.shapes import (
    Span,
    broadcast,
    broadcasts_to,
    is_surely,
    length,
    sliced,
    span,
    whole,
)
from treadle.core.sizes.substitution import is_symbolic, mapped, resolved, substitute, symbols_in

__all__ = [
    "SMALLEST_VARYING",
    "Assumptions",
    "DerivedFloat",
    "Guard",
    "Polynomial",
    "Quotient",
    "Span",
    "Symbol",
    "SymbolicInt",
    "as_integer",
    "broadcast",
    "broadcasts_to",
    "is_surely",
    "is_symbolic",
    "length",
    "mapped",
    "polynomial_of",
    "resolved",
    "sliced",
    "span",
    "substitute",
    "symbols_in",
    "whole",
]
