"""The conditions on a model's free sizes, as operators that test them and in words."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping

from treadle.core.sizes import Guard, Symbol
from treadle.core.sizes.assumptions import Relation
from treadle.exporting.free_sizes import Condition
from treadle.exporting.guards import lone_symbol
from treadle.onnx.draft import Draft, Value


def is_met(draft: Draft, condition: Condition) -> Value:
    """Whether any of the guards holds."""

    def holds(guard: Guard) -> Value:
        operands = draft.size(guard.polynomial), draft.constant([0])
        if guard.relation is Relation.AT_LEAST:
            return draft("GreaterOrEqual", *operands)
        is_zero = draft("Equal", *operands)
        return is_zero if guard.relation is Relation.EQUAL else draft("Not", is_zero)

    return functools.reduce(functools.partial(draft, "Or"), map(holds, condition))


def in_words(condition: Condition, labels: Mapping[Symbol, str]) -> str:
    """Such as "the size of the axis 'length' must be at least 4"."""
    return ", or else ".join(_in_words(guard, labels) for guard in reversed(condition))


def _in_words(guard: Guard, labels: Mapping[Symbol, str]) -> str:
    if (symbol := lone_symbol(guard)) is None:
        names = {str(symbol): label for symbol, label in labels.items()}
        spelled = re.sub(r"\w+", lambda word: names.get(word[0], word[0]), str(guard))
        return f"the sizes must satisfy {spelled}"
    sign, offset = guard.polynomial.terms[0][1], guard.polynomial.evaluate({symbol: 0})
    rules = {
        Relation.EQUAL: "be",
        Relation.UNEQUAL: "not be",
        Relation.AT_LEAST: "be at least" if sign > 0 else "be at most",
    }
    return f"the size of the axis {labels[symbol]!r} must {rules[guard.relation]} {-offset * sign}"
