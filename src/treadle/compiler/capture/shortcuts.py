"""Generates a *shortcut* for each busy step: a flat function that records its call without a key.

A shortcut tests a call's arguments against its step's key, token by token, and then does what the
recorder would. That takes a third of the time, which is most of a small model's step. It changes
nothing until all its tests have passed, and makes no call after that, so Ctrl-C cannot split it.

The members of a family share one shortcut, which looks the member up by the tokens that vary.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from treadle.compiler.capture.keys import Alias, Neighbour
from treadle.compiler.capture.placeholders import Placeholder, Signature, signature_of
from treadle.compiler.capture.spans import span_of, token_among
from treadle.compiler.capture.trace import Made, Outcome
from treadle.compiler.capture.trie import Step
from treadle.compiler.program import packed
from treadle.compiler.source import Source, indented
from treadle.core.backward import Edges
from treadle.core.execution import context
from treadle.core.exposure import reclaim
from treadle.core.random import Generator, get_default_generator
from treadle.core.state import UNSEALED, Storage, TensorState, tick
from treadle.core.versions import version_of

if TYPE_CHECKING:
    from treadle.compiler.capture.stretch import Stretch

MISS: Any = object()  # What a shortcut returns for a call that is not its own.
MAX_TOKENS = 4096  # Longer calls would take too long to write out.

Shortcut = Callable[["Stretch", tuple[Any, ...], "dict[str, Any] | None"], Any]


class _Unsuitable(Exception):
    """Raised while writing a shortcut, for a step that cannot have one."""


class _Varying(NamedTuple):
    """A token that differs among the members of a family."""

    token: Any


def write_shortcut(
    stretch: Stretch, slots: int, lock: Any, otherwise: Shortcut | None
) -> Shortcut | None:
    """Generates the shortcut for the call that was just deferred, or None if it cannot have one.

    `slots` is how many slots the stretch had before that call. A call that does not match goes on
    to the shortcut `otherwise`.
    """
    step = stretch.step
    assert step is not None and step.outcome is not None
    outcome = step.outcome
    if outcome.has_effect or outcome.warnings or step.entry.edits_trace:
        return None
    if outcome.late_checks and step.entry.is_often_caught:
        return None  # Whether its check may wait is decided anew for each call.
    if len(step.key) + len(outcome.made) > MAX_TOKENS:
        return None
    try:
        return _Writer(step, outcome, slots, otherwise, stretch.storages).function(lock)
    except _Unsuitable:
        return None


class _Writer:
    """Writes a shortcut's source in three parts: tests, making the results, and committing them."""

    def __init__(
        self,
        step: Step,
        outcome: Outcome,
        slots: int,
        otherwise: Shortcut | None,
        example: list[Storage],
    ) -> None:
        """`example` has the storages of one stretch that has taken this step, by slot."""
        self._example = example
        self._step, self._outcome, self._first_slot = step, outcome, slots
        self._source = Source()
        self._name = self._source.name
        passed_on = f"{self._name(otherwise)}(stretch, args, kwargs)"
        self._miss = f"return {self._name(MISS) if otherwise is None else passed_on}"
        self._tests: list[str] = []
        self._making: list[str] = []
        self._committing: list[str] = []
        self._tensors: dict[int, str] = {}  # The variable of each slot that the call has at hand.
        self._storages: dict[int, str] = {}
        self._admitted: list[int] = []
        self._apart: list[int] = []  # Those of them that are the first on their storage.
        self._spans: dict[int, str] = {}  # The variable for the spans on a first slot's storage.
        self._edges: list[int] = []
        self._floats: list[str] = []
        self._varying: list[str] = []  # Expressions for the tokens that tell members apart.
        self._has_exposed = False
        self._count = 0

    def function(self, lock: Any) -> Shortcut:
        """Writes and compiles the shortcut, which holds `lock` while it runs."""
        step, outcome, name = self._step, self._outcome, self._name
        family, key = step.family, list(step.key)
        if family is None:
            self._require(f"stretch.step is {name(step.parent)} and stretch.is_deferred")
            self._require(f"{name(step)}.outcome is {name(outcome)}")
        else:
            self._require("stretch.is_deferred")
            self._require(f"{name(family)}.outcome is {name(family.outcome)}")
            for position in family.varying_tokens:
                key[position] = _Varying(key[position])
        _, grad_enabled, autocast, *tokens = key
        self._require(f"{name(context)}.grad_enabled is {grad_enabled}")
        self._require(f"{name(context)}.autocast is {autocast}")
        self._match_call(tokens)
        self._match_floats()
        if family is not None:
            found = f"stretch.step.members.get(({name(family)}, {', '.join(self._varying)}))"
            self._require(f"(step := {found}) is not None and step.family is {name(family)}")
            self._require("(outcome := step.outcome) is not None")
        if step.depth == 1:
            self._require(f"{'step' if family else name(step)}.action is None")
        if len(self._apart) > 1:
            storages = ", ".join(self._storages[slot] for slot in self._apart)
            self._require(f"len({{{storages}}}) == {len(self._apart)}")
        if used := frozenset(slot for slot in outcome.used if slot < self._first_slot):
            self._require(f"not stretch.exposed or {name(used)}.isdisjoint(stretch.exposed)")
        if outcome.late_checks:
            self._require("not ((session := stretch.recorder.session) and session.checks_all)")
        self._alter()
        self._check_early()
        for position, made in enumerate(outcome.made):
            self._hand_out(made, position)
        if (shared := self._shared_outcome()) and shared.structure is not outcome.structure:
            raise _Unsuitable  # It returns a size.
        result = self._result(outcome.structure)
        self._commit()
        body = [*self._tests, *self._making, f"result = {result}", *self._committing]
        lines = [f"with {name(lock)}:", *indented(body), "return result"]
        return self._source.function("stretch, args, kwargs", lines, "<recorded call>")

    def _require(self, condition: str) -> None:
        self._tests.append(f"if not ({condition}): {self._miss}")

    def _variables(self, count: int, of: str) -> list[str]:
        names = [f"v{self._count + i}" for i in range(count)]
        self._count += count
        if names:
            self._tests.append(f"{', '.join(names)}, = {of}")
        return names

    # Arguments.

    def _match_call(self, tokens: list[Any]) -> None:
        """Writes the tests of all the arguments.

        Their number is known only after reading the tokens, so its test is inserted afterwards.
        """
        if self._step.entry.draws:
            *tokens, _, state = tokens
        remaining, at = iter(tokens), len(self._tests)
        arguments: list[str] = []
        has_keywords = False
        for token in remaining:
            has_keywords = token is dict
            arguments.append("kwargs" if has_keywords else f"a{len(arguments)}")
            self._match(token, remaining, arguments[-1])
        positional = arguments[: len(arguments) - has_keywords]
        opening = f"len(args) == {len(positional)}" + " and not kwargs" * (not has_keywords)
        unpacking = [f"{', '.join(positional)}, = args"] if positional else []
        self._tests[at:at] = [f"if not ({opening}): {self._miss}", *unpacking]
        if self._step.entry.draws:
            self._tests.append(f"state = {self._name(get_default_generator())}._state")
            self._match(state, remaining, "state")

    def _match(self, token: Any, tokens: Iterator[Any], value: str) -> None:
        name = self._name
        if token is None:
            self._require(f"{value} is None")
        elif type(token) is _Varying:
            self._match_varying(token.token, value)
        elif type(token) is tuple:
            kind, constant = map(name, token)
            self._require(
                f"{value} is {constant} or (type({value}) is {kind} and {value} == {constant})"
            )
        elif type(token) is int:
            self._match_slot(token, value)
        elif not isinstance(token, type):
            self._admit(token, value)
        else:
            self._require(f"type({value}) is {name(token)}")
            for part in self._parts(token, tokens, value):
                self._match(next(tokens), tokens, part)

    def _match_varying(self, token: Any, value: str) -> None:
        if type(token) is tuple:
            self._require(f"type({value}) is int")
            self._varying.append(f"(int, {value})")
        else:
            self._admit(token, value, is_varying=True)

    def _parts(self, kind: type, tokens: Iterator[Any], value: str) -> list[str]:
        if kind is float:
            self._floats.append(value)
            return []
        if kind is Edges:
            self._require(f"{value}.stretch is stretch and len({value}) == len(stretch.edges)")
            if self._edges:
                raise _Unsuitable
            return []
        if kind is slice:
            return self._variables(3, f"{value}.start, {value}.stop, {value}.step")
        if kind is Generator:
            return self._variables(1, f"{value}._state,")
        if kind is dict:
            names = next(tokens)
            self._require(f"tuple({value}) == {self._name(names)}")
            return self._variables(len(names), f"{value}.values()")
        self._require(f"len({value}) == {(length := next(tokens))}")
        return self._variables(length, value)

    def _match_slot(self, slot: int, value: str) -> None:
        if slot in self._tensors:
            return self._require(f"{value} is {self._tensors[slot]}")
        self._tensors[slot] = value
        is_tensor = f"isinstance({value}, {self._name(TensorState)})"
        self._require(f"{is_tensor} and {value}._stretch is stretch and {value}._slot == {slot}")

    def _admit(
        self, token: Signature | Alias | Neighbour, value: str, is_varying: bool = False
    ) -> None:
        """Writes what `Stretch.admit` does for a tensor from outside."""
        name, slot = self._name, self._first_slot + len(self._admitted)
        storage = f"s{slot}"
        traits = (token if isinstance(token, Signature) else token.signature).traits
        self._require(f"isinstance({value}, {name(TensorState)})")
        self._tests.append(f"{storage} = {value}._storage")
        actual = f"({value}._signature or {name(signature_of)}({value}))"
        if traits.is_view:
            is_current = f"{storage}.written_at <= {value}._viewed_at"
            self._require(f"{value}._base is not None and {is_current}")
        if isinstance(token, Signature):
            self._require(f"not {storage}.stretch.is_open")
            if self._example[slot].is_exposed:
                self._copy_exposed(slot, value)
            else:
                self._require(f"not {storage}.is_exposed or {name(reclaim)}({value})")
            self._apart.append(slot)
            self._committing.append(
                f"{storage}.stretch = stretch; {storage}.first_slot = {slot}; "
                f"{storage}.first_array = {value}._data"
            )
        else:
            spans, span = self._shared_spans(slot, value), f"{name(span_of)}({slot}, {value}._data)"
            actual = f"{name(token_among)}({spans}, {actual}, {span})"
        if is_varying:
            self._tests.append(f"k{slot} = {actual}")
            self._varying.append(f"k{slot}")
        else:
            self._require(f"{actual} {'is' if type(token) is Signature else '=='} {name(token)}")
        if traits.requires_grad and not traits.has_grad_fn:
            self._require(f"{value}._hooks is None")
        self._tensors[slot], self._storages[slot] = value, storage
        self._admitted.append(slot)
        self._making.append(f"r{slot} = {name(weakref.ref)}({value})")
        if traits.has_grad_fn:
            self._making.append(f"e{slot} = {name(weakref.ref)}({value}._grad_fn)")
            self._committing.append(f"stretch.kept += {value}._grad_fn,")
        elif traits.requires_grad:
            self._making.append(f"e{slot} = r{slot}")
        if traits.has_own_version:
            self._committing.append(f"stretch.kept += {value},")
        self._edges += [slot] * traits.requires_grad
        self._committing.append(
            f"{value}._stretch = stretch; {value}._slot = {slot}; arrays[{slot}] = {value}._data"
        )

    def _copy_exposed(self, slot: int, value: str) -> None:
        """Writes the copying of an operand that NumPy may reach. A call can have only one."""
        if self._has_exposed or slot in self._outcome.written or slot not in self._outcome.used:
            raise _Unsuitable
        self._has_exposed = True
        copies = (
            f"stretch.recorder.session is None and (copy := stretch.copy_if_apart({value}._data))"
        )
        self._tests.append("copy = None")
        self._require(f"not s{slot}.is_exposed or ({copies})")
        self._committing.append(
            f"if copy: stretch.exposed[{slot}], stretch.snapshots[{slot}] = copy"
        )

    def _shared_spans(self, slot: int, value: str) -> str:
        """Tests that a new tensor is on an earlier operand's storage, and names the spans there."""
        first, storage = self._example[slot].first_slot, f"s{slot}"
        if self._example[slot].is_exposed:
            raise _Unsuitable
        is_new = [f"{value} is not {self._tensors[earlier]}" for earlier in self._admitted]
        tests = [f"{storage} is {self._storage(first)}", f"{value}._stretch is not stretch"]
        self._require(" and ".join([*tests, *is_new, f"not {storage}.is_exposed"]))
        self._require(f"{value}._base is None or {storage}.written_at <= stretch.since")
        if first not in self._spans:
            spans = self._spans[first] = f"n{first}"
            if first in self._admitted:
                known = f"{self._name(span_of)}({first}, {self._tensors[first]}._data)"
            else:
                known = f"*stretch.spans_on({storage})"
            self._tests.append(f"{spans} = [{known}]")
            self._committing.append(f"stretch.neighbours[{first}] = {spans}")
        return self._spans[first]

    def _match_floats(self) -> None:
        step = self._step
        asked = [condition for condition in step.conditions if not condition.asks_only_if_zero]
        is_fixed = frozenset().union(*(condition.positions for condition in asked))
        if_zero = frozenset().union(*(condition.positions for condition in step.conditions))
        for i, (value, last) in enumerate(zip(self._floats, step.floats)):
            if i not in step.varying or i in is_fixed:
                sign = f" and {self._name(math.copysign)}(1, {value}) == {math.copysign(1, last)}"
                self._require(f"{value} == {self._name(last)}{'' if last else sign}")
            elif i in if_zero:
                self._require(f"{value} {'!=' if last else '=='} 0")
        if self._floats:
            self._committing.append(f"stretch.floats += {', '.join(self._floats)},")

    def _check_early(self) -> None:
        if self._outcome.early_checks is None:
            return
        arrays = [
            f"{self._tensors[slot]}._data" if slot in self._admitted else f"stretch.arrays[{slot}]"
            for slot in self._outcome.early_checks.slots
        ]
        listed = ", ".join(f"{self._name(packed)}({array})" for array in arrays)
        checked = self._name(frozenset(self._outcome.early_checks.slots))
        self._require(f"not stretch.snapshots or {checked}.isdisjoint(stretch.snapshots)")
        runner = self._name(self._outcome.early_runner)
        self._tests.append(f"{'outcome.early_runner' if self._step.family else runner}([{listed}])")

    # Results.

    def _shared_outcome(self) -> Outcome | None:
        return None if self._step.family is None else self._step.family.outcome

    def _alter(self) -> None:
        """Writes the changes to the operands' `requires_grad` and `grad_fn`.

        While a journal is kept it takes only pending operands, since others must be noted there.
        """
        for slot, requires_grad, grad_fn in self._outcome.altered:
            if (tensor := self._tensors.get(slot)) is None:
                raise _Unsuitable
            is_pending = f"type({tensor}._data) is {self._name(Placeholder)}"
            has_no_journal = not self._outcome.late_checks and "stretch.recorder.journal is None"
            self._require(f"{is_pending} or {has_no_journal}")
            # The hook of `retain_grad` would have to move to the new node.
            node = f"{tensor}._grad_fn"
            self._require(f"{node} is None or {node} is {self._name(UNSEALED)} or not {node}.hooks")
            if requires_grad and grad_fn is None:
                self._committing.append(f"{tensor}._base = None")
            self._committing += [
                f"{tensor}._requires_grad = {requires_grad}; {tensor}._signature = None",
                f"{tensor}._grad_fn = {self._name(grad_fn)}",
            ]

    def _storage(self, slot: int) -> str:
        return self._storages.get(slot) or f"stretch.storages[{slot}]"

    def _hand_out(self, made: Made, position: int) -> None:
        name, slot = self._name, self._first_slot + len(self._storages)
        tensor, storage, base = f"t{slot}", f"s{slot}", "None"
        placeholder, root, path = map(name, (made.placeholder, made.root, made.path))
        lines = [f"{tensor} = {name(object.__new__)}({name(TensorState._concrete)})"]
        if (shared := self._shared_outcome()) and made is not shared.made[position]:
            lines.append(f"made = outcome.made[{position}]")
            placeholder, root, path = "made.placeholder", "made.root", "made.path"
        if made.root is not None:
            lines += [
                f"{storage} = {name(Storage)}()",
                f"{storage}.root = {root}; {storage}.stretch = stretch",
                f"{storage}.written_at = {storage}.edited_at = 0; {storage}.is_exposed = False",
                f"{storage}.first_array = None; {storage}.first_slot = -1",
            ]
        else:
            lines.append(f"{storage} = {self._storage(made.storage_slot)}")
        if made.root is None and made.viewed_slot is not None:
            operand = self._tensors[made.viewed_slot]
            path = f"{operand}._path + {path}"
            if made.has_base:
                base = f"{operand} if {operand}._base is None else {operand}._base"
                lines.append(f"{tensor}._viewed_at = stretch.since")
        self._tensors[slot], self._storages[slot] = tensor, storage
        self._making += [
            *lines,
            f"{tensor}._data = {placeholder}; {tensor}._storage = {storage}",
            f"{tensor}._path = {path}; {tensor}._base = {base}",
            f"{tensor}._requires_grad = {made.requires_grad}",
            f"{tensor}._grad_fn = {name(made.grad_fn)}",
            f"{tensor}._grad = {tensor}._signature = None",
            f"{tensor}._stretch = stretch; {tensor}._slot = {slot}",
            f"r{slot} = {name(weakref.ref)}({tensor})",
        ]

    def _result(self, structure: Any) -> str:
        kind, content = structure
        if kind is TensorState:
            return self._tensors[content]
        if kind is None:
            return self._name(content)
        items = "".join(f"{self._result(item)}, " for item in content)
        if kind in (list, tuple):
            return f"[{items}]" if kind is list else f"({items})"
        return f"tuple.__new__({self._name(kind)}, ({items}))"

    def _commit(self) -> None:
        outcome, name, lines = self._outcome, self._name, self._committing
        if self._admitted:
            lines.insert(0, "arrays = stretch.arrays")
        if self._storages:
            lines.append(
                f"stretch.references += {''.join(f'r{slot}, ' for slot in self._storages)}"
            )
            lines.append(
                f"stretch.storages += {''.join(f'{x}, ' for x in self._storages.values())}"
            )
        edges = [f"e{slot}" for slot in self._edges]
        if edges := edges + [f"stretch.references[{slot}]" for slot in outcome.new_leaves]:
            lines.append(f"stretch.edges += {', '.join(edges)},")
        step = self._step
        lines.append(f"stretch.step = {'step' if step.family else name(step)}")
        lines.append(f"stretch.shortcuts = {name((step.family or step).shortcuts)}")
        if outcome.late_checks:
            self._making.append(
                "if stretch.recorder.journal is None: stretch.recorder.start_journal()"
            )
        if outcome.written:
            written = [self._storage(slot) for slot in outcome.written]
            edited = [self._storage(slot) for slot in outcome.edited]
            for slot in outcome.edited_apart:
                self._making.append(f"version{slot} = {name(version_of)}({self._tensors[slot]})")
                edited.append(f"version{slot}")
            lists = f"[{', '.join(written)}], [{', '.join(edited)}]"
            self._making += [
                f"now = {name(tick)}()",
                "if (journal := stretch.recorder.journal) is not None:",
                f"    journal.note_writes({lists}, {self._step.depth})",
            ]
            lines.append("".join(f"{storage}.written_at = " for storage in written) + "now")
            lines += [f"{version}.edited_at = now" for version in edited]
