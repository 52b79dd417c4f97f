"""Groups calls that differ only in their sizes into *families*, which share a trace and a program.

The trie keeps a step for each set of sizes, so a known call is still one lookup. Once a step has
enough siblings that differ from it only in sizes, they become members of a family, as does each
step after them. A family is traced once, with a symbol for each size that it has seen vary. A new
member only checks the family's guards, and puts its sizes into the family's outcome.

A key's *outline* is the key with its sizes blanked out, so all members have the same one. The
siblings that start a family are its *founders*. A step that fails the guards goes to a *variant*:
another family of the same outline, with a trace of its own.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from treadle.compiler.capture.keys import Alias, Neighbour
from treadle.compiler.capture.placeholders import Signature, Traits
from treadle.compiler.costs import TRACED_AT
from treadle.core import settings
from treadle.core.devices import CPU
from treadle.core.sizes import SMALLEST_VARYING, Assumptions, Guard, Symbol, SymbolicInt

if TYPE_CHECKING:
    from treadle.compiler.capture.floats import Condition
    from treadle.compiler.capture.plan import Plan
    from treadle.compiler.capture.trace import Outcome
    from treadle.compiler.capture.trie import Action, Step
    from treadle.core.recording import Entry

Key = tuple[Any, ...]

# Two sets of sizes are usually a batch and a last, short one, of which only the first repeats.
FOUNDING_MEMBERS = 3
MAX_VARIANTS = 8  # Of one family, for sizes or floats that send its call down different branches.

_ANY_SIZE = -(1 << 62)  # It stands for a size in an outline.


class TooSpecial(Exception):
    """Raised when no one trace can cover the sizes of these families."""

    def __init__(self, families: Sequence[Family]) -> None:
        self.families = families

    def dissolve(self) -> None:
        """Gives up the families, so that each of their sizes has a path of its own.

        No open stretch may be on their paths.
        """
        for family in self.families:
            family.eldest.is_dissolved = True
            family.eldest.forget_all_variants()


class Family:
    """The trace, guards and counts that are shared by steps which differ only in their sizes."""

    def __init__(self, sizes: list[int], floats: list[float], eldest: Family | None = None) -> None:
        self.sizes, self.floats = sizes, floats  # Those of one member.
        self.varying_sizes: set[int] = set()  # Positions in `sizes`,
        self.varying_floats: set[int] = set()  # and in `floats`.
        self.eldest = eldest or self  # The first among its variants.
        self.variant: Family | None = None  # For members that fail the guards or conditions.
        self.children: dict[Key, Family] = {}
        self.members: list[Step] = []
        self.is_founded = self.is_dissolved = self.is_repeated = self.is_cut = False
        self.guards: list[Guard] = []
        self.conditions: list[Condition] = []
        self.outcome: Outcome | None = None
        self.plan: Plan | None = None
        self.varying_tokens: list[int] = []  # Positions in a member's key, once it is traced.
        self.shortcuts: dict[Entry, Any] = {}
        self.hits = self.forks = 0
        self.heat = self.debt = 0.0
        self.action: Action | None = None
        self.cause = ""

    def child(self, key: Key, step: Step) -> Family:
        """The family that follows this one under `key`. A new one takes its sizes from `step`."""
        if (child := self.children.get(key)) is None:
            child = self.children[key] = Family(parts_of(step)[1], step.floats)
        return child

    def differing_sizes(self, step: Step) -> set[int]:
        """The positions where a step's sizes differ from the family's, or all if declared."""
        pairs = enumerate(zip(self.sizes, parts_of(step)[1]))
        return {i for i, (old, new) in pairs if old != new or step.declared is not None}

    def has_programs(self) -> bool:
        """Whether this family, or one after it, has a plan that is hot enough to be compiled."""
        return any(x.plan and x.plan.is_hot for x in self.descendants())

    def observe(self, step: Step) -> None:
        """Notes which of a member's sizes and floats are other than those seen before."""
        sizes = self.differing_sizes(step)
        pairs = enumerate(zip(self.floats, step.floats))
        floats = step.varying | {i for i, (old, new) in pairs if old.hex() != new.hex()}
        if not (sizes <= self.varying_sizes and floats <= self.varying_floats):
            self.varying_sizes |= sizes
            self.varying_floats |= floats
            self.forget_traces()

    def symbols_of(self, step: Step) -> dict[Symbol, int]:
        """The value of each symbol up to this member."""
        assert step.parent is not None
        earlier, sizes = step.parent.symbols, parts_of(step)[1]
        own = {Symbol(step.depth, i): sizes[i] for i in self.varying_sizes}
        return earlier | own if own else earlier

    def learn(self, conditions: list[Condition], outcome: Outcome, traced: Step) -> None:
        """Keeps the conditions and outcome that tracing one member gave, for all members."""
        self.conditions, self.outcome = conditions, outcome
        count, declared = itertools.count(), _declared_before(traced)
        marked = _with_sizes(traced.key, declared, lambda _: next(count) in self.varying_sizes)
        plain = _with_sizes(traced.key, declared, lambda _: False)
        self.varying_tokens = [i for i, pair in enumerate(zip(marked, plain)) if pair[0] != pair[1]]

    def equip(self, member: Step) -> None:
        """Gives a member its outcome, and a place where the family's shortcut finds it."""
        assert self.outcome is not None and member.parent is not None
        member.conditions, member.outcome = self.conditions, self.outcome.at(member.symbols)
        if member.parent.declared is not None:
            computed = _sizes_computed(self.outcome, member.outcome)
            member.declared = tuple(dict.fromkeys([*member.parent.declared, *computed]))
        if member.action is None:
            member.parent.members[self, *[member.key[i] for i in self.varying_tokens]] = member

    def forget_traces(self) -> None:
        """Drops the traces and plans of this family, of all after it, and of their members.

        Their heat stays.
        """
        if self.outcome is not None:
            for member in self.members:
                if member.family is self:
                    member.forget_traces()
            for family in self.descendants():
                family.heat = max(family.heat, family.plan.heat if family.plan else 0)
                family.outcome = family.plan = None
                family.guards, family.conditions, family.hits = [], [], 0
                family.shortcuts.clear()

    def forget_all_variants(self) -> None:
        """Calls `forget_traces` on this family and on each later variant of it."""
        self.forget_traces()
        if self.variant is not None:
            self.variant.forget_all_variants()

    def require(self, guards: Sequence[Guard], met_by: Step) -> None:
        """Adds guards, which only the member `met_by` is known to pass.

        If any is new, the other members lose their outcomes, so that they are checked again.
        """
        new = [guard for guard in guards if guard not in self.guards]
        self.guards += new
        for member in self.members if new else ():
            if member is not met_by and member.family is self and member.outcome is not None:
                member.forget_traces()

    def drop_members(self) -> None:
        """Drops the members of this family, of its variants and of all after them.

        Each loses its outcome and plan, so that a stretch which is still on one uses nothing stale.
        """
        for family in self.descendants():
            for member in family.members:
                member.outcome = member.plan = None
            family.members = []
        if self.variant is not None:
            self.variant.drop_members()

    def descendants(self) -> Iterator[Family]:
        """This family and all after it, with the variants of the later ones."""
        pending = [self]
        while pending:
            family = pending.pop()
            yield family
            pending += family.children.values()
            if family.variant is not None and family is not self:
                pending.append(family.variant)


def _sizes_computed(symbolic: Outcome, actual: Outcome) -> Iterator[int]:
    """The varying sizes of a call's results, and such products as in `view(b * t, -1)`."""
    for general, own in zip(symbolic.made, actual.made):
        shape = own.placeholder.shape
        for axis, size in enumerate(general.placeholder.shape):
            if type(size) is not int:
                yield from (shape[axis], math.prod(shape[: axis + 1]), math.prod(shape[: axis + 2]))


def is_familiar(parent: Step, outline: Key) -> bool:
    """Whether a call with this outline would be a member of a family that has been used before."""
    family = (parent.family.children if parent.family else parent.families).get(outline)
    if family is None or family.is_dissolved:
        return False
    return family.is_founded or parent.family is not None


def note_sibling(step: Step) -> None:
    """Counts a new step, whose parent is in no family, toward founding one with its siblings."""
    assert step.parent is not None
    outline, sizes = parts_of(step)
    kind = _with_sizes(step.key, None, lambda _: _ANY_SIZE, least=0)  # With sizes of 0 and 1 too.
    step.is_resized |= step.parent.first_of_kind.setdefault(kind, step) is not step
    if not sizes and step.declared is None:
        return
    family = step.parent.families.setdefault(outline, Family(sizes, step.floats))
    family.is_founded |= step.declared is not None
    if family.is_founded:
        step.kin = family
        return
    family.members.append(step)
    if len(family.members) >= FOUNDING_MEMBERS:
        founders, family.members, family.is_founded = family.members, [], True
        for founder in founders:
            joins = founder is step or not _is_established(founder)
            _learn_from(founder, family, joins)
            if joins:
                founder.kin = family
                founder.forget_traces()


def _is_established(founder: Step) -> bool:
    """Whether it has repeated so often that its own programs are likely to pay."""
    for step in founder.descendants():
        heat = (step.family or step).heat if step.plan is None else step.plan.heat
        if heat >= settings.hot_threshold * TRACED_AT or (step.plan and step.plan.runner.is_native):
            return True
    return False


def _learn_from(founder: Step, top: Family, takes_heat: bool) -> None:
    """Notes which later sizes vary, from the paths after a founder and before any tracing."""
    pending = [(founder, top)]
    while pending:
        step, family = pending.pop()
        family.observe(step)
        family.heat += step.heat * takes_heat
        family.is_repeated |= step.is_repeated
        pending += [(x, family.child(parts_of(x)[0], x)) for x in step.children.values()]


def join(step: Step, most_variants: float = MAX_VARIANTS) -> None:
    """Finds the family of a step that has no outcome, and gives it that family's, if it has one."""
    assert step.parent is not None
    family, above = step.kin, step.parent.family
    if above is not None:
        family = above.child(parts_of(step)[0], step)
        family = above.child(step.key, step) if family.is_dissolved else family
    if family is None or (above is None and family.is_dissolved):
        step.family, step.symbols = None, {}
        return
    count = 1
    while (failed := _failed_guard(family, step)) is not None:
        if family.variant is None:
            if count >= most_variants and step.declared is None:
                raise TooSpecial(_origins(step, family, failed))
            family.variant = Family(parts_of(step)[1], step.floats, family.eldest)
            family.variant.varying_sizes |= family.varying_sizes
            family.variant.varying_floats |= family.varying_floats
        family, count = family.variant, count + 1
    family.observe(step)
    if step.family is not family:
        family.members.append(step)
    step.family, step.symbols, step.is_resized = family, family.symbols_of(step), True
    step.varying = set(family.varying_floats)
    if family.action is not None and step.action is None:
        step.action, step.cause = family.action, family.cause
    if family.outcome is not None:
        family.equip(step)


def _failed_guard(family: Family, step: Step) -> set[Symbol] | None:
    """The symbols of the first guard that a step fails, or None if it fits the family.

    The set is empty if it does not fit for another reason, such as its floats.
    """
    if not all(condition.holds(step.floats) for condition in family.conditions):
        return set()
    if family.outcome is not None and not family.differing_sizes(step) <= family.varying_sizes:
        # Another size now varies. That is no reason to give up the programs for its usual value.
        return set() if family.has_programs() else None
    symbols = family.symbols_of(step) if family.guards else {}
    return next((x.polynomial.symbols for x in family.guards if not x.holds(symbols)), None)


def _origins(step: Step, own: Family, symbols: set[Symbol]) -> list[Family]:
    """The families that brought in these symbols, or the first one on the path if there is none."""
    families = {x.depth: x.family for x in step.path() if x.family} | {step.depth: own}
    return [families[depth] for depth in {x.call for x in symbols} or [min(families)]]


def whole_path(step: Step) -> TooSpecial:
    """The error that dissolves each family which brought a symbol into this step's path.

    It is for a call that cannot be traced with symbolic sizes at all.
    """
    assert step.family is not None
    return TooSpecial(_origins(step, step.family, set(step.symbols)))


def symbolic_key(step: Step, assumptions: Assumptions) -> Key:
    """A member's key, with a symbolic integer for each size that varies in its family."""
    positions = iter(range(len(parts_of(step)[1])))

    def symbolic(size: int) -> Any:
        if (symbol := Symbol(step.depth, next(positions))) not in step.symbols:
            return size
        return SymbolicInt(assumptions.declare(symbol, size), assumptions)

    return _with_sizes(step.key, _declared_before(step), symbolic, Signature)


def _declared_before(step: Step) -> tuple[int, ...] | None:
    return None if step.parent is None else step.parent.declared


def parts_of(step: Step) -> tuple[Key, list[int]]:
    """The outline and the sizes of a step's key, which the step then keeps."""
    if step.parts is None:
        step.parts = split(step.key, _declared_before(step))
    return step.parts


def split(key: Key, declared: tuple[int, ...] | None) -> tuple[Key, list[int]]:
    """Splits a key into its outline and its sizes."""
    sizes: list[int] = []

    def take(size: int) -> int:
        sizes.append(size)
        return _ANY_SIZE if declared is None else _ANY_SIZE - declared.index(size)

    return _with_sizes(key, declared, take), sizes


def _with_sizes(
    key: Key,
    declared: Collection[int] | None,
    replace: Callable[[int], Any],
    wrap: Callable[[Traits], Any] = lambda traits: traits,
    least: int = SMALLEST_VARYING,
) -> Key:
    """The key with each size replaced, and each operand's new `Traits` wrapped.

    A parameter's shape is no size in this sense, since it belongs to the model.
    """

    def sizes(values: tuple[int, ...]) -> tuple[Any, ...]:
        if declared is not None:
            return tuple([replace(x) if x >= least and x in declared else x for x in values])
        return tuple([replace(x) if x >= least else x for x in values])

    def operand(signature: Signature) -> Any:
        traits = signature.traits
        if traits.is_parameter or traits.device is not CPU:
            return signature
        shape, strides = sizes(traits.shape), traits.strides and sizes(traits.strides)
        return wrap(traits._replace(shape=shape, strides=strides))

    tokens, takes_sizes = list(key), key[0].takes_sizes
    for position, token in enumerate(key):
        if (kind := type(token)) is Signature:
            tokens[position] = operand(token)
        elif kind is Alias or kind is Neighbour:
            tokens[position] = token._replace(signature=operand(token.signature))
        elif kind is tuple and takes_sizes and token and token[0] is int:
            tokens[position] = (int, *sizes(token[1:]))
    return tuple(tokens)
