"""Takes each public call of a thread, and defers it, counts it, or just makes it."""

from __future__ import annotations

import atexit
import math
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from treadle.compiler.capture import cuts, families
from treadle.compiler.capture.gradients import ATTACH, SEAL, StretchBackward, grad_fns
from treadle.compiler.capture.growth import find_step
from treadle.compiler.capture.journal import Journal
from treadle.compiler.capture.keys import Unkeyable, describe
from treadle.compiler.capture.session import Session
from treadle.compiler.capture.shortcuts import MISS, write_shortcut
from treadle.compiler.capture.stretch import MOST_COPIED, MOST_COPIED_TO_MOVE, Stretch
from treadle.compiler.capture.trace import Outcome
from treadle.compiler.capture.trie import Action, Step, Trie
from treadle.core import settings
from treadle.core.backward import Edges
from treadle.core.dispatch import needs_grad
from treadle.core.execution import context
from treadle.core.joint import Outlet
from treadle.core.optimizers import first_parameter
from treadle.core.random import get_default_generator
from treadle.core.recording import Entry
from treadle.core.short import LARGE
from treadle.core.state import UNSEALED, Backward, TensorState
from treadle.core.stretch import LOCK, StretchState, finish_all

if TYPE_CHECKING:
    from treadle.core.tensor import Tensor

SHORTCUT_AFTER = 40  # Writing one takes as long as this many calls would gain from it.

_AGAIN: Any = object()  # The call must be tried again, in a new stretch.
_COLD: Any = object()  # It must be made now, as a call of the stretch.

_trie = Trie(None)  # That of all eager code.


class Recorder:
    """Records one thread's calls into its current `stretch`.

    During a compiled function it has a `session`, and `records_all` calls. Otherwise it records
    only those that are likely to gain from compiling.
    """

    __slots__ = ("journal", "records_all", "session", "stretch")

    def __init__(self) -> None:
        self.stretch: Stretch = StretchState()  # type: ignore[assignment]
        self.session: Session | None = None
        self.records_all = False
        self.journal: Journal | None = None

    def call(self, entry: Entry, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> Any:
        """Handles one call of a recorded function, and returns its result, pending or not."""
        stretch = self.stretch
        shortcut = stretch.shortcuts.get(entry)
        if shortcut is not None and (result := shortcut(stretch, args, kwargs)) is not MISS:
            if entry.ends:
                self._after_step(entry, args)
            return result
        belongs = self.records_all or _belongs(args, entry, stretch)
        if not (belongs or entry.is_long or (kwargs and _belongs(kwargs.values(), entry, stretch))):
            return _make(entry, args, kwargs)
        result, is_alone = MISS, False
        if not stretch.is_open:
            if not self._begin():
                return _make(entry, args, kwargs)
            # A long call that is only data preparation is a stretch by itself.
            stretch, is_alone = self.stretch, entry.is_long and not (belongs or entry.may_lead)
            if (shortcut := stretch.shortcuts.get(entry)) is not None:
                result = shortcut(stretch, args, kwargs)
        elif stretch.step is None or (stretch.new_steps and entry.may_lead):
            return self._call_untracked(entry, args, kwargs)

        if result is MISS:
            with LOCK:
                result = self._record(stretch, entry, args, kwargs) if stretch.is_open else _AGAIN
        if result is _AGAIN:
            return self.call(entry, args, kwargs)
        if result is _COLD:
            result = self._call_cold(stretch, entry, args, kwargs)
        if entry.ends or is_alone:
            self._after_step(entry, args)
        return result

    def _begin(self) -> bool:
        """Opens a new stretch. Returns False if recording is turned off."""
        global _trie
        if context.detects_anomalies:
            self.note_effect("anomaly detection")
            return False
        if self.session is not None:
            self.stretch = Stretch(self, self.session.trie)
            return True
        if settings.hot_threshold == math.inf:
            return False
        if not _trie.serves(settings.counts_version[0]):
            _trie = Trie(settings.counts_version[0], has_families=True)
        self.stretch = Stretch(self, _trie)
        return True

    def _record(
        self, stretch: Stretch, entry: Entry, args: tuple[Any, ...], kwargs: dict[str, Any] | None
    ) -> Any:
        """Looks a call up in the trie and defers it. It may instead return `_AGAIN` or `_COLD`."""
        parent = stretch.step
        assert parent is not None
        slots, edges, floats = len(stretch.references), len(stretch.edges), len(stretch.floats)
        try:
            key: list[Any] = [entry, context.grad_enabled, context.autocast]
            describe(args, key, stretch)
            if kwargs:
                describe((kwargs,), key, stretch)
            if entry.draws:
                describe((get_default_generator(),), key, stretch)
            if not stretch.is_open:
                return _AGAIN
            step = parent.children.get(frozen := tuple(key))
            if step is None or step.action is not None or step.outcome is None or step.floats:
                step = find_step(self.session, stretch, step, frozen, slots, floats)
                if step is None or step.action is not None:
                    stretch.rewind(slots, edges, floats)
                    return self._leave(stretch, step, entry, args, kwargs)
            outcome = step.outcome
            if outcome is None or not stretch.is_deferred:
                if stretch.is_deferred:
                    stretch.catch_up()
                stretch.step = step
                return _COLD
            return self._defer(stretch, step, outcome, (slots, edges, floats))
        except Unkeyable as refusal:
            stretch.rewind(slots, edges, floats)
            stretch.end(str(refusal))
            self.note_effect(str(refusal))
            return _make(entry, args, kwargs)
        except families.TooSpecial as refusal:
            stretch.rewind(slots, edges, floats)
            stretch.end("sizes that cannot share a program")
            refusal.dissolve()
            return _AGAIN
        except BaseException:
            if stretch.step is parent:
                stretch.rewind(slots, edges, floats)
            raise

    def _defer(
        self, stretch: Stretch, step: Step, outcome: Outcome, counts: tuple[int, int, int]
    ) -> Any:
        """Defers a traced call, and flushes if it cannot wait. A busy step gets a shortcut.

        `counts` are the stretch's numbers of slots, edges and floats before the call.
        """
        cause = "a collective" if outcome.has_effect and self.session is None else ""
        if outcome.late_checks and step.entry.is_often_caught and not self._may_skip():
            cause = "a check whose error may be caught"
        if stretch.exposed and not (self.session and self.session.trusts_exposed):
            if stretch.is_outdated(outcome.used):
                stretch.rewind(*counts)
                stretch.end("a change that NumPy made to an operand")
                return _AGAIN
            if not stretch.exposed.keys().isdisjoint(outcome.written):
                cause = "a write to memory that NumPy can reach"
            most = 0 if cause else MOST_COPIED_TO_MOVE if step.entry.only_moves else MOST_COPIED
            if not stretch.secure(outcome.used, most):
                cause = cause or "a large operand that NumPy can reach"
        if self.session is not None:
            self._check_in_session(self.session, stretch, step, outcome)
        elif outcome.early_checks is not None:
            stretch.check_now(outcome)
        result = stretch.defer(step, outcome)
        if cause:
            stretch.end(cause)
        elif not any(slot < counts[0] for slot in stretch.exposed.keys() & outcome.used):
            runner, counted = outcome.early_runner, step.family or step
            if self.session and runner and not (runner.is_native or step.family):
                return result  # A shortcut would compile its check while a proof was watching.
            counted.hits += 1
            if counted.hits == SHORTCUT_AFTER and step.parent is not None:
                others = (step.parent.family or step.parent).shortcuts
                if shortcut := write_shortcut(stretch, counts[0], LOCK, others.get(step.entry)):
                    others[step.entry] = shortcut
        return result

    def _check_in_session(
        self, session: Session, stretch: Stretch, step: Step, outcome: Outcome
    ) -> None:
        is_early = outcome.early_checks is not None and session.checks_early
        is_late = bool(outcome.late_checks) and session.checks_all
        if is_early or is_late:
            resume = session.pause()
            try:
                if is_early:
                    stretch.check_now(outcome)
                if is_late:
                    stretch.check_late_ones_now(step)
            finally:
                resume()

    def _may_skip(self) -> bool:
        return self.session is not None and self.session.may_skip

    def _leave(
        self,
        stretch: Stretch,
        step: Step | None,
        entry: Entry,
        args: tuple[Any, ...],
        kwargs: dict[str, Any] | None,
    ) -> Any:
        """Handles a call that does not go on down the trie: it has no step, or has an action."""
        if step is not None and step.action is Action.START_ANEW:
            stretch.end(step.cause)
            return _AGAIN
        if step is not None and step.action is Action.STAY_COLD:
            step.repay()
            step = None
        if step is None and self.session is None:
            if stretch.is_deferred:
                stretch.catch_up()
            stretch.step = None
            return _AGAIN
        cause = "a float that keeps changing" if step is None else step.cause
        stretch.end(cause)
        self.note_effect(cause)
        return _make(entry, args, kwargs)

    def _call_cold(
        self, stretch: Stretch, entry: Entry, args: tuple[Any, ...], kwargs: dict[str, Any] | None
    ) -> Any:
        try:
            result = _make(entry, args, kwargs)
        except BaseException:
            stretch.close()
            raise
        if stretch.is_open:
            stretch.mark_results(result, entry.makes_leaf)
        return result

    def _call_untracked(
        self, entry: Entry, args: tuple[Any, ...], kwargs: dict[str, Any] | None
    ) -> Any:
        """Makes a call at once, in a stretch that is new and may never come again."""
        stretch = self.stretch
        stretch.calls += 1
        if entry.may_lead or stretch.calls > cuts.MAX_LENGTH:
            stretch.close()
            return self.call(entry, args, kwargs)
        result = _make(entry, args, kwargs)
        if isinstance(result, TensorState) and not result._storage.stretch.is_open:
            # Just enough for a read of it to end the stretch.
            result._stretch = result._storage.stretch = stretch
            result._signature = None
        return result

    def _after_step(self, entry: Entry, args: tuple[Any, ...]) -> None:
        if self.session is None:
            self.stretch.end(
                "an optimizer's step" if entry.ends else f"{entry.function.__name__}()"
            )
        elif entry.ends:
            self.session.optimizer_steps[id(first_parameter(args[1]))] += 1
            if self.session.holds_a_loop:
                self.stretch.end("a loop of optimizer steps")
                self.leave_session()

    # Compiled functions.

    def enter_session(self, session: Session) -> None:
        """Flushes, and then records every call for this session."""
        self.stretch.end("a compiled function")
        self.session, self.journal, self.records_all = session, session.journal, True

    def leave_session(self) -> None:
        """Goes back to recording as for undecorated code."""
        self.session = self.journal = None
        self.records_all = False

    def abandon(self, computes: bool = True) -> None:
        """Takes back what a compiled function has done to tensors since it last flushed."""
        self.undo(0)
        if self.stretch.is_open:
            self.stretch.abandon(computes)

    def secure_exposed(self) -> None:
        """Copies the exposed operands of the open stretch, so that NumPy may change them.

        If one has been written or is too large to copy, it flushes instead.
        """
        stretch = self.stretch
        if stretch.is_deferred and stretch.exposed:
            is_written = any(
                stretch.storages[x].written_at > stretch.since for x in stretch.exposed
            )
            if is_written or not stretch.secure(stretch.exposed.keys(), MOST_COPIED):
                stretch.end("an operand that NumPy can reach")

    def note_effect(self, cause: str) -> None:
        """Tells the session, if any, that its function did something that cannot be skipped."""
        if self.session is not None:
            self.session.hinder(cause)

    def note_size(self, size: int) -> None:
        """Tells the session, if any, of a size that tensors' values have decided."""
        if self.session is not None and self.session.on_size is not None:
            self.session.on_size(self.session, size)

    def note_flush(self, cause: str) -> None:
        """Tells the session, if any, of a flush before its function has returned."""
        if self.session is not None:
            self.session.before_flush(cause)
            self.session.trusts_exposed = False  # There is nothing left to secure.
            self.session.hinder(cause)
            self.session.flushes += 1

    def start_journal(self) -> Journal:
        """Starts a journal, so that later calls can be undone if a late check fails."""
        self.journal = Journal(self)
        return self.journal

    def forget_journal(self) -> None:
        """Makes the journal's changes final. It also ends a session that holds a whole loop."""
        if self.session is None:
            self.journal = None
        elif self.session.holds_a_loop:
            self.leave_session()
        else:
            self.session.journal.forget()

    def undo(self, from_call: int) -> None:
        """Takes back the side effects of call number `from_call` and all later ones."""
        if self.journal is not None:
            self.journal.undo(from_call)

    # Autograd.

    def graph_edges(self, outputs: Sequence[Tensor]) -> Edges | None:
        """The stretch's edges, if a backward pass from `outputs` can be one of its calls.

        That needs each output to be a result of the open stretch, with a `grad_fn`. Otherwise it
        returns None.
        """
        stretch = self.stretch
        if not stretch.is_open or stretch.step is None:
            return None
        for output in outputs:
            if not isinstance(output, TensorState) or output._stretch is not stretch:
                return None
            if output._signature is not None or output._grad_fn is None:
                return None
            if output._base is not None and not (needs_grad(output) and stretch.is_open):
                return None
        edges = Edges([edge() for edge in stretch.edges])
        edges.stretch = stretch
        return edges

    def note_backward_through(self, node: Backward) -> None:
        """Notes that an ordinary backward pass has reached `node`.

        In a session, a node from before the call prevents skipping. Outside one, a node that NumPy
        made starts a stretch that the trie does not follow.
        """
        if self.session is not None:
            if node.recorded_at < self.session.began_at:
                self.session.hinder("a backward pass into a graph that was made outside")
        elif (
            not (self.stretch.is_open or isinstance(node, Outlet | StretchBackward))
            and self._begin()
        ):
            # What NumPy made, primitive by primitive, is not worth following.
            self.stretch.catch_up()
            self.stretch.step = None

    def seal(self) -> None:
        """Gives real autograd nodes to the pending results, for code that needs to see them.

        It flushes only if the sealing cannot be recorded. A cold stretch that the trie follows
        ends.
        """
        with LOCK:
            stretch = self.stretch
            if not stretch.is_deferred:
                if stretch.is_open and stretch.step is not None:
                    stretch.end("a gradient rule or hook")
                return
            unsealed = {
                slot: tensor
                for slot, reference in enumerate(stretch.references)
                if (tensor := reference()) is not None and tensor._grad_fn is UNSEALED
            }
            if unsealed and (result := self._edit_trace(SEAL, frozenset(unsealed))) is not None:
                box, saved = result
                sealing = box.sealing.at(stretch.step.symbols)  # type: ignore[union-attr]
                edges = [edge() for edge in stretch.edges]
                nodes = grad_fns(sealing, saved, stretch.floats, edges, stretch.references)
                for slot, tensor in unsealed.items():
                    tensor._grad_fn = nodes[slot]
                    stretch.add_edge(nodes[slot])

    def attach(self, tensor: Tensor, node: Backward) -> None:
        """Records that `node` becomes the tensor's `grad_fn`, or else ends the tensor's stretch."""
        with LOCK:
            stretch = tensor._stretch
            if stretch is not self.stretch or not stretch.is_deferred:
                if stretch is not self.stretch or self.stretch.step is not None:
                    stretch.end("a gradient rule or hook")
            elif self._edit_trace(ATTACH, tensor) is not None:
                self.stretch.add_edge(node)

    def _edit_trace(self, entry: Entry, argument: object) -> tuple[Any, ...] | None:
        """Records a change that has no counterpart on NumPy. None if the stretch ended instead."""
        stretch = self.stretch
        result = self._record(stretch, entry, (argument,), None)
        return None if result is _AGAIN or not stretch.is_open else result or ()


def _belongs(values: Any, entry: Entry, stretch: StretchState) -> bool:
    """Whether a call is worth recording. Otherwise it is data preparation, and runs at once."""
    for value in values:
        if isinstance(value, TensorState):
            if value._requires_grad or type(value) is not TensorState._concrete:
                return True
            storage = value._storage
            if storage.stretch is stretch and stretch.is_open:
                if entry.writes or (value._stretch is stretch and value._signature is None):
                    return True
                is_written = storage.written_at > stretch.since
                if is_written and (value._stretch is stretch or not entry.only_moves):
                    return True
            if not entry.only_moves and value._data.size >= LARGE and not storage.is_exposed:
                return True
        elif (type(value) is list or type(value) is tuple) and _belongs(value, entry, stretch):
            return True
    return False


def _make(entry: Entry, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> Any:
    """Makes the call now, with recording off for the calls inside it."""
    recorder = context.recorder
    try:
        context.recorder = None
        return entry.function(*args, **kwargs) if kwargs else entry.function(*args)
    finally:
        context.recorder = recorder


def _before_fork() -> None:
    LOCK.acquire()
    finish_all("a fork")


atexit.register(finish_all, "the end of the program")
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=LOCK.release,
        after_in_child=LOCK._at_fork_reinit,  # type: ignore[attr-defined]
    )
