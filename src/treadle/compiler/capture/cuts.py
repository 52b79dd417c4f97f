"""Where to end a stretch although no value is needed, so that its parts repeat and stay small."""

from __future__ import annotations

from treadle.compiler.capture.families import Family
from treadle.compiler.capture.trie import Step, Trie

MAX_LENGTH = 2048  # The most calls in a stretch of undecorated code.
MAX_HELD_BYTES = 256 << 20  # Of operands that only the record may be keeping alive.
RECURS_FROM = 256  # With gradients on, a first call that recurs sooner is likely a recurrent cell.
MAX_BRANCHES = 8  # After a step with this many, the next call starts a stretch of its own.
# So it does after a step with this many forks under it, if two branches each have this share.
MAX_FORKS, SHARE_OF_BRANCH = 10, 0.25
MAX_FORKS_IF_COMPILED = 40
# A loop is cut into pieces once it has had this many lengths, and their count times its trips has
# reached the second number. Up to there, a program for each length is quicker.
FEWEST_LENGTHS, MAX_TRIPS_COMPILED = 4, 150
SHORTEST_PIECE = 8  # In calls. Short trips go together, to share the cost of a flush.
PIECES_BEFORE_JOINING = 300_000  # They lose about as much time as compiling every length takes.


def why_cut(trie: Trie, parent: Step, step: Step) -> str:
    """The reason to start a new stretch at `step`, or an empty string if there is none.

    A stretch is cut when it is too long or holds too much memory. A loop that reads no value is
    also cut where it comes round, so that each part is the same.
    """
    if not parent.depth:
        return ""
    if step.depth > MAX_LENGTH:
        return "the length of the record"
    if step.held_bytes > max(MAX_HELD_BYTES, parent.held_bytes) and parent.held_bytes:
        return "the size of the record"
    if step.entry.may_lead and step.key[:4] == parent.key[:4] and any(trie.pieces_left.values()):
        return "a loop of varying length"  # This is the backward pass through its pieces.
    # A key is `(entry, grad_enabled, autocast, *arguments)`.
    entry, grad_enabled, slot = parent.anchor or (parent.first.entry, None, None)
    if step.entry is not entry:
        return ""
    if slot is not None and (step.key[1] != grad_enabled or slot not in step.key[3:]):
        return ""
    repeats_a_lead = entry.may_lead and step.key[:4] == parent.first.key[:4]
    may_be_cell = (slot is None or grad_enabled) and not repeats_a_lead
    return "" if may_be_cell and step.depth < RECURS_FROM else "a loop that came round"


def is_cut_after(trie: Trie, step: Step) -> bool:
    """Whether a new call after this step must start a stretch of its own. If not, it is counted.

    A loop that takes a random branch each time round, as teacher forcing does, has too many paths
    for any to repeat. But the pieces between its forks do, so it is cut at a fork that has many
    more under each of two branches.

    A loop of varying length has a path for each length, and each would be compiled. So it is cut
    after a trip's last call, until it has run for so long that those programs would pay.
    """
    if not step.depth:
        return False
    branches = len(_branches(step))
    if (step.family or step).is_cut or branches >= MAX_BRANCHES:
        return True
    if trie.pieces_left.get(step.site) and (branches or step.depth >= SHORTEST_PIECE):
        trie.pieces_left[step.site] -= 1
        return True
    path = step.path() if branches else []
    for each in path:
        (each.family or each).forks += 1
    for each in path:
        if (each.family or each).forks >= MAX_FORKS and _multiplies(each):
            _drop_branches(each)
            (each.family or each).is_cut = True
            return each is step
    if step.site in trie.pieces_left or not _has_many_lengths(path):
        return False
    trie.pieces_left[step.site] = PIECES_BEFORE_JOINING
    for each in trie.root.descendants():
        if each.depth and each.site == step.site:
            _drop_branches(each)
    return True


def _has_many_lengths(path: list[Step]) -> bool:
    """Whether the path, which forks at its end, ends a trip of a loop that has had many lengths."""
    trips = [step for step in path if step.site == path[-1].site]
    lengths = 2 + sum(len(_branches(step)) > 1 for step in trips[:-1])
    return lengths >= FEWEST_LENGTHS and lengths * len(trips) >= MAX_TRIPS_COMPILED


def _multiplies(step: Step) -> bool:
    """Whether two of its branches fork often enough to give up any programs through it."""
    top = step.family or step
    bushy = [x for x in _branches(step) if x.forks >= SHARE_OF_BRANCH * top.forks]
    if len(bushy) < 2:
        return False
    programs = (x for x in top.descendants() if x.plan and x.plan.is_hot)
    return top.forks >= MAX_FORKS_IF_COMPILED or not any(programs)


def _branches(step: Step) -> set[Step | Family]:
    """The different calls that have followed a step, where those of one family count as one."""
    if step.family is not None:
        return set(step.family.children.values())
    return {child.family.eldest if child.family else child for child in step.children.values()}


def _drop_branches(step: Step) -> None:
    fork = step.family or step
    for earlier in step.path():  # It comes last itself.
        (earlier.family or earlier).forks -= fork.forks
    fork.children.clear()
    fork.shortcuts.clear()
    for member in step.family.members if step.family else [step]:
        member.children, member.members, member.families = {}, {}, {}
