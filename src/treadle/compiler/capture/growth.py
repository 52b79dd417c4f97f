"""Grows the trie: finds or adds the step for a call that one lookup did not settle."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from treadle.compiler.capture import cuts, families
from treadle.compiler.capture.session import MAX_CALLS, Session
from treadle.compiler.capture.stretch import Stretch
from treadle.compiler.capture.trie import Action, Step
from treadle.core.execution import NotDeferrable
from treadle.core.source import user_line

# One stretch may add NEW_STEPS steps to the trie, plus as many as it followed there. So code that
# never repeats soon pays for little but its lookups. Up to SMALL_TRIE steps, the limit is higher.
NEW_STEPS, NEW_STEPS_WHILE_SMALL, SMALL_TRIE = 16, 512, 4096

_BRANCHING = Step(None, (), [], "")
_BRANCHING.action, _BRANCHING.cause = Action.START_ANEW, "calls that keep changing"


def find_step(
    session: Session | None,
    stretch: Stretch,
    step: Step | None,
    key: tuple[Any, ...],
    slots: int,
    floats: int,
) -> Step | None:
    """The step for a call that is new, has floats, or is yet to be traced."""
    own = stretch.floats[floats:]
    if step is None:
        step = _add_step(session, stretch, key, own, slots)
    elif (
        own != step.floats
        or (0.0 in own and _signs(own) != _signs(step.floats))
        or step.variant is not None
    ):
        step = step.for_floats(own)
    if step is not None and step.action is None and step.outcome is None:
        families.join(step)
    if step is None or step.action is not None or step.outcome is not None:
        return step
    if stretch.is_deferred and (session is not None or step.entry.edits_trace):
        resume = session and session.pause()
        trace, stretch.trace = stretch.current_trace(), None
        try:
            trace.advance(step, stretch.floats)
            stretch.trace = trace
        except NotDeferrable as refusal:
            step.run_at_once(str(refusal))
        finally:
            if resume:
                resume()
    return step


def _add_step(
    session: Session | None, stretch: Stretch, key: tuple[Any, ...], floats: list[float], slots: int
) -> Step | None:
    """Adds a step for a new call to the trie. Returns None if the stretch may add no more."""
    parent = stretch.step
    assert parent is not None
    parts = families.split(key, parent.declared) if stretch.trie.has_families else None
    is_familiar = parts is not None and families.is_familiar(parent, parts[0])
    if session is None and not (key[0].edits_trace or is_familiar):
        budget = NEW_STEPS if stretch.trie.steps > SMALL_TRIE else NEW_STEPS_WHILE_SMALL
        if stretch.new_steps >= budget + parent.depth - stretch.new_steps:
            return None
        if cuts.is_cut_after(stretch.trie, parent):
            return _BRANCHING
        stretch.new_steps += 1
    step = parent.children[key] = Step(parent, key, floats, user_line())
    step.parts = parts
    stretch.trie.members += is_familiar
    stretch.trie.steps += not is_familiar
    if parts is not None and parent.family is None:
        families.note_sibling(step)
    admitted = [reference() for reference in stretch.references[slots:]]
    step.note_operands(admitted)
    if session is None and (cause := cuts.why_cut(stretch.trie, parent, step)):
        step.action, step.cause = Action.START_ANEW, cause
    elif step.depth > MAX_CALLS:
        step.action, step.cause = Action.START_ANEW, "the length of the record"
        session.flushes = math.inf  # type: ignore[union-attr]
    return step


def _signs(floats: Sequence[float]) -> list[float]:
    return [math.copysign(1, value) for value in floats]
