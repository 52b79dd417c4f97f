"""A trie of the sequences of calls that have been recorded, and how often each has run.

A `Step` is one call, not a training step, and a path from the root is a stretch: the calls between
two flushes. A path earns *heat* by running, which decides when it is traced and compiled (see
`compiler.costs`). It runs up *debt* when following it costs more than it saves, and is then left
to NumPy.

Everything here goes by counts and never by the clock, so a seeded run changes from NumPy to native
code at the same call each time, and repeats bit for bit.
"""

from __future__ import annotations

import enum
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from treadle.compiler.graph.simplify import Rule
from treadle.core.recording import Entry

if TYPE_CHECKING:
    from treadle.compiler.capture.families import Family, Key
    from treadle.compiler.capture.floats import Condition
    from treadle.compiler.capture.plan import Plan
    from treadle.compiler.capture.trace import Outcome, Trace
    from treadle.core.sizes import Symbol
    from treadle.core.tensor import Tensor

# A trie that reaches this many steps, or this many plans, starts afresh.
MAX_STEPS = 50_000
MAX_PLANS = 512
MAX_MEMBERS = 20_000  # Past this many steps in families they are dropped, and the families stay.
MAX_DEBT = 1000  # Tracing this many calls takes about as long as compiling a small step.
REPAID_PER_RUN = 0.5  # The debt that is forgiven each time a stretch stays cold.
MAX_VARIANTS = 8  # Of one call, for floats that send it down different branches.


class Action(enum.Enum):
    """What to do with a call that is not simply recorded."""

    RUN_AT_ONCE = enum.auto()  # It cannot be deferred.
    START_ANEW = enum.auto()  # It begins the next stretch.
    STAY_COLD = enum.auto()  # It begins a stretch that the trie does not follow, while in `debt`.


class Step:
    """One call, after the calls on the path that leads to it."""

    __slots__ = (
        "action",
        "anchor",
        "cause",
        "children",
        "conditions",
        "debt",
        "declared",
        "depth",
        "families",
        "family",
        "first",
        "first_of_kind",
        "floats",
        "forks",
        "heat",
        "held_bytes",
        "hits",
        "is_cut",
        "is_repeated",
        "is_resized",
        "key",
        "kin",
        "members",
        "outcome",
        "parent",
        "parts",
        "plan",
        "shortcuts",
        "source",
        "symbols",
        "trace",
        "variant",
        "varying",
    )

    def __init__(
        self, parent: Step | None, key: tuple[Any, ...], floats: list[float], source: str
    ) -> None:
        self.parent, self.key, self.source = parent, key, source
        self.depth: int = 0 if parent is None else parent.depth + 1
        self.children: dict[tuple[Any, ...], Step] = {}
        self.action: Action | None = None
        self.cause = ""  # Why it has an action.
        self.floats = floats  # The Python floats among the arguments of its last call.
        # The positions of the floats that are inputs of the program. The rest are constants.
        self.varying = set(range(len(floats))) if key and key[0].floats_vary else set()
        self.conditions: list[Condition] = []  # What its trace assumed of the floats.
        self.variant: Step | None = None  # For floats that do not meet the conditions.
        self.outcome: Outcome | None = None  # Known once it has been traced.
        self.heat = 0.0  # Of the stretches that ended here.
        self.is_repeated = False  # Whether a stretch has ended here before.
        self.forks = 0  # How often a path has branched off, at this step or a later one.
        self.is_cut = False  # Whether each call after it starts a new stretch; see `cuts`.
        self.debt = 0.0  # Of a first step: calls that were traced to catch up, less those gained.
        self.hits = 0  # How often it has been deferred without a shortcut.
        self.shortcuts: dict[Entry, Any] = {}  # Generated lookups of its children.
        self.first: Step = self if parent is None or not parent.depth else parent.first
        # The first call of the path that takes a parameter: its entry, its `grad_enabled` and the
        # parameter's slot. When such a call comes again, the recorder takes it for a loop.
        self.anchor: tuple[Entry, bool, int] | None = None if parent is None else parent.anchor
        # The size of the outside tensors, other than parameters, that its path keeps alive.
        self.held_bytes: int = 0 if parent is None else parent.held_bytes
        self.plan: Plan | None = None
        self.trace: Trace | None = None  # Kept from finding the outcomes until making the plan.
        # Sizes that vary; see `families`.
        self.parts: tuple[Key, list[int]] | None = None  # Its key's outline, and its sizes.
        self.families: dict[Key, Family] = {}  # Those that its children found, by outline.
        self.members: dict[Key, Step] = {}  # Its children, by family and the tokens that vary.
        # The values that vary after it, where those are declared and not learnt.
        self.declared: tuple[int, ...] | None = None if parent is None else parent.declared
        self.first_of_kind: dict[Key, Step] = {}  # Of its children that differ only in sizes.
        self.kin: Family | None = None  # The family that it joins, if its parent is in none.
        self.family: Family | None = None
        self.symbols: dict[Symbol, int] = {}  # The value of each symbolic size on its path.
        # Whether its path has been taken before with other sizes.
        self.is_resized: bool = parent is not None and parent.is_resized

    @property
    def entry(self) -> Entry:
        """The recorded function that it calls."""
        return self.key[0]

    @property
    def site(self) -> tuple[Entry, str]:
        """Its function and its line in the user's code, which all trips of a loop have alike."""
        return self.key[0], self.source

    def note_operands(self, tensors: Sequence[Tensor]) -> None:
        """Updates `held_bytes` and `anchor` with the tensors that its call brought in."""
        for tensor in tensors:
            if not tensor._signature.traits.is_parameter:
                self.held_bytes += tensor.nbytes
            elif self.anchor is None:
                self.anchor = self.entry, self.key[1], tensor._slot

    def charge(self, calls: float) -> None:
        """Adds to the path's debt, in units of one traced call. A negative number is a gain.

        A path that keeps costing is not followed for a while. It may be a loop of ever-new lengths,
        such as one over the steps of an episode, or a few small calls with ever-new sizes.
        """
        first = self.first.family or self.first
        first.debt += calls
        if first.debt > MAX_DEBT and first.action is None:
            first.action = Action.STAY_COLD

    def repay(self) -> None:
        """Lowers the debt of a first step that stays cold, so that it is tried again in time."""
        first = self.family or self
        first.debt -= REPAID_PER_RUN
        if first.debt <= 0:
            first.action = None
        if self.family is not None:
            self.action = None  # If its sizes do come again, they are worth following.

    def run_at_once(self, cause: str) -> None:
        """Notes that its call cannot be deferred, at any size."""
        self.action, self.cause = Action.RUN_AT_ONCE, cause
        if self.family is not None:
            self.family.action, self.family.cause = self.action, cause

    def path(self) -> list[Step]:
        """The steps from the first to this one."""
        steps, step = [], self
        while step.parent is not None:
            steps.append(step)
            step = step.parent
        return steps[::-1]

    def for_floats(self, floats: list[float]) -> Step | None:
        """This step or a variant of it, for new floats. None if there are too many variants."""
        step = self
        for _ in range(MAX_VARIANTS):
            if all(condition.holds(floats) for condition in step.conditions):
                pairs = enumerate(zip(step.floats, floats))
                changed = {i for i, (old, new) in pairs if old.hex() != new.hex()}
                if not changed <= step.varying:
                    step.varying |= changed
                    step.forget_traces()
                step.floats = floats
                return step
            if step.variant is None:
                step.variant = Step(step.parent, step.key, floats, step.source)
                step.variant.varying |= step.varying
                step.variant.anchor, step.variant.held_bytes = step.anchor, step.held_bytes
                step.variant.kin, step.variant.is_resized = step.kin, step.is_resized
            step = step.variant
        return None

    def forget_traces(self) -> None:
        """Drops the traces and plans of this step and all after it. Their heat stays."""
        for step in self.descendants():
            step.outcome = step.plan = step.trace = None
            step.conditions, step.hits = [], 0
            step.shortcuts.clear()
            for family in step.families.values():  # Their plans hold this step's call too.
                family.forget_all_variants()

    def descendants(self) -> Iterator[Step]:
        """This step and all after it, with the variants of the later ones."""
        pending = [self]
        while pending:
            step = pending.pop()
            yield step
            pending += step.children.values()
            if step.variant is not None and step is not self:
                pending.append(step.variant)


class Trie:
    """The paths of one compiled function, or of all undecorated code.

    `version` is that of the settings when it began. If `is_static`, all sizes are fixed ones. If it
    `has_families`, calls that differ in their sizes share programs. If it `is_declared`, the caller
    says which sizes vary, with `declare`. `rewrites` are the user's rules, which are applied to the
    graph of each plan.
    """

    def __init__(
        self,
        version: object,
        is_static: bool = False,
        rewrites: Sequence[Rule] = (),
        has_families: bool = False,
        is_declared: bool = False,
    ) -> None:
        self.version, self._is_static, self.rewrites = version, is_static, rewrites
        self.has_families, self.is_declared = has_families, is_declared
        self._roots: dict[tuple[int, ...], Step] = {}
        self._first_sizes: set[int] = set()
        self.root = Step(None, (), [], "")
        self.steps = 0
        self.members = 0  # Steps in families, which `steps` does not count.
        self.plans = 0
        # For each loop of varying length, by the `site` of its last call; see `cuts`.
        self.pieces_left: dict[tuple[Entry, str], int] = {}

    def declare(self, sizes: tuple[int, ...]) -> None:
        """Says which sizes vary in the next call, for a trie that `is_declared`.

        Its families then learn nothing from earlier calls: an integer varies if it is one of these,
        or a size that was computed from them. Each set of sizes has a root of its own.
        """
        if sizes not in self._roots:
            root = self._roots[sizes] = Step(None, (), [], "")
            root.families, root.declared = self.root.families, sizes
        self.root = self._roots[sizes]

    def keeps_to(self, size: int) -> bool:
        """Whether to treat this size as fixed: it was met before the first plan was made.

        In a static trie every size is fixed, and in a declared one none is.
        """
        if self.is_declared:
            return False
        if not self.plans:
            self._first_sizes.add(size)
        return self._is_static or size in self._first_sizes

    def serves(self, version: object) -> bool:
        """Whether the trie is still usable: it is of this `version`, and is not full.

        This is asked between stretches, so it also drops families' members if there are too many.
        """
        if self.members > MAX_MEMBERS:
            self._drop_members()
        return self.version is version and self.steps < MAX_STEPS and self.plans < MAX_PLANS

    def _drop_members(self) -> None:
        """Drops the steps that are in families, or sizes that never repeat would fill the trie.

        A member that is needed again is cheap to make.
        """
        self.members, self._roots = 0, {}
        for step in self.root.descendants():
            for family in step.families.values():
                if family.is_founded:
                    family.drop_members()
            kept = {key: child for key, child in [*step.children.items()] if child.family is None}
            if len(kept) < len(step.children):
                step.children, step.members = kept, {}
