"""Traces a function whose own code sees symbolic sizes, so that all it asks of them is known."""

from __future__ import annotations

import contextlib
import copy
import sys
from collections.abc import Callable, Collection, Mapping
from types import FrameType
from typing import Any, SupportsIndex, TypeVar

import numpy as np

from treadle.core import sizes
from treadle.core.sizes import Assumptions, Guard, Polynomial, Symbol, SymbolicInt
from treadle.core.sizes.assumptions import Relation
from treadle.core.source import user_line
from treadle.exporting.stand_ins import CONVERSIONS, replacing, replacing_type

Result = TypeVar("Result")


class NotFree(Exception):
    """Says how the function depends on a size in a way that an export cannot follow."""


class _Pinned(BaseException):
    """The code in a frame needs a size as a real number. No `except Exception` may catch this."""

    def __init__(self, frame: FrameType) -> None:
        self.namespace, self.names, self.line = frame.f_globals, frame.f_code.co_names, user_line()


class ExportAssumptions(Assumptions):
    """They refuse to fix a size. Once the trace `is_over` they take no more guards, and so
    confirm only the equalities that are known. `branches` has the answers that users' code got.
    """

    def __init__(self) -> None:
        super().__init__()
        self.is_over = False
        self.branches: list[Guard] = []

    def is_zero(self, polynomial: Polynomial) -> bool:
        if not self.is_over:
            answer = super().is_zero(polynomial)
            self._note_branch(polynomial, Relation.EQUAL if answer else Relation.UNEQUAL)
            return answer
        trial = self._trial()
        return trial.is_zero(polynomial) and len(trial.guards) == len(self.guards)

    def is_negative(self, polynomial: Polynomial) -> bool:
        if self.is_over:
            return self._trial().is_negative(polynomial)
        answer = super().is_negative(polynomial)
        known = Polynomial.of(-1) - polynomial if answer else polynomial
        self._note_branch(known, Relation.AT_LEAST)
        return answer

    def _note_branch(self, polynomial: Polynomial, relation: Relation) -> None:
        if not _is_ours(_asking_frame().f_globals):
            self.branches.append(Guard(polynomial, relation))

    def hash_of(self, polynomial: Polynomial) -> int:
        """A miss in the user's dict or set would say, with no guard, that the size is no key."""
        if self.is_over or _is_ours(_asking_frame().f_globals):
            return super().hash_of(polynomial)
        return hash(self.pin(polynomial))

    def passes_for_int(self) -> bool:
        return not (self.is_over or _is_ours(_asking_frame().f_globals))

    def spell(self, polynomial: Polynomial) -> str:
        return str(polynomial)

    def as_array(self, size: SupportsIndex, dtype: Any) -> np.ndarray:
        """Of one object, so that `numpy.prod(x.shape)` is symbolic."""
        held = np.empty(1, object)
        held[0] = size
        return held.reshape(()) if dtype is None else super().as_array(size, dtype)

    def pin(self, polynomial: Polynomial) -> int:
        if (constant := self.resolve(polynomial).constant) is not None:
            return constant
        if self.is_over:
            raise NotFree("one of its operations needs a size that is fixed")
        raise _Pinned(_asking_frame())

    def _trial(self) -> Assumptions:
        trial = Assumptions()
        vars(trial).update({name: copy.copy(part) for name, part in vars(self).items()})
        return trial


def _asking_frame() -> FrameType:
    """That of the code which used a size, past those that only pass its question on."""
    frame = sys._getframe(1)
    while frame.f_back and (
        frame.f_globals.get("__package__") == sizes.__name__
        or frame.f_globals.get("__name__") in (__name__, replacing.__module__, "abc")
    ):
        frame = frame.f_back
    return frame


def _is_ours(namespace: dict[str, Any]) -> bool:
    return str(namespace.get("__name__")).startswith("treadle.")


def with_symbols(
    trace: Callable[[Mapping[Symbol, Any]], Result],
    values: Mapping[Symbol, int],
    symbols: Collection[Symbol],
) -> tuple[Result, ExportAssumptions]:
    """What `trace` gives for sizes with these values, and what it assumed of the symbolic ones."""
    with contextlib.ExitStack() as replaced:
        replaced.enter_context(replacing_type())
        while True:
            assumptions, given = ExportAssumptions(), dict[Symbol, Any](values)
            for symbol, value in values.items():
                if symbol in symbols and value >= sizes.SMALLEST_VARYING:
                    assumptions.values[symbol] = value  # `declare` would merge equal ones.
                    given[symbol] = SymbolicInt(Polynomial.of(symbol), assumptions)
            try:
                return trace(given), assumptions
            except _Pinned as pinned:
                if (name := _name_to_replace(pinned)) is None:
                    cause = f"it needs the size as a Python number at {pinned.line}"
                    raise NotFree(cause) from pinned
                replaced.enter_context(replacing(pinned.namespace, name))
            finally:
                assumptions.is_over = True


def _name_to_replace(pinned: _Pinned) -> str | None:
    """treadle's own code also tells values apart by `type(x) is int`, so it keeps the classes."""
    names = ["len"] if _is_ours(pinned.namespace) else CONVERSIONS
    return next((x for x in names if x in pinned.names and x not in pinned.namespace), None)
