"""A compiled function whose programs depend on the call alone, and never on earlier calls.

Programs round differently. A resumed run has made none of the calls before its checkpoint, so it
equals an unbroken one bit for bit only if each batch runs the same program in both.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from treadle.compiler.capture.recorder import Recorder
from treadle.compiler.capture.session import Session
from treadle.compiler.capture.trie import Trie
from treadle.compiler.compiled import Compiled
from treadle.compiler.guards.miss import FAILED, Miss
from treadle.compiler.guards.replay import Replay
from treadle.core import settings
from treadle.core.sizes import SMALLEST_VARYING
from treadle.core.state import TensorState
from treadle.core.trees import leaves_of

MOST_PLANS_IF_NOT_SAVED = 6


class Reproducible(Compiled[..., Any]):
    """A compiled function that picks its program by the shapes of its first argument, a batch.

    A batch of the `usual` shapes, which are the first batch's, has a program of its own and may
    skip the Python. In any other batch, the sizes that differ are padded to the next capacity. A
    last batch that is only short of its `batch_size` runs in NumPy until there have been enough
    `passes` over the data to repay compiling. The caller keeps these three attributes up to date,
    and saves `usual` in a checkpoint.

    The sizes that a mask or a packed sequence decides are padded too. Any other that users' code
    computes is compiled for each of its values. So a run that saves no checkpoints becomes an
    ordinary compiled function after `MOST_PLANS_IF_NOT_SAVED` plans.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function, dynamic=False)
        self.usual: list[list[int]] | None = None
        self.batch_size: int | None = None
        self.passes = 0
        self._unusual = Trie(None)
        self._last_run: tuple[object, list[Replay]] = None, []  # Its usual shapes, and replays.
        self._is_saved = False

    def begin_run(self, usual: list[list[int]] | None, is_saved: bool) -> None:
        """Starts a training run, which `is_saved` if it writes checkpoints.

        If `usual` is None, the next batch sets the usual shapes.
        """
        self._is_saved = is_saved
        if usual is None or usual != self.usual:
            self._last_run, self.usual = (self.usual, self._replays), usual
            self._forget_replays()

    def _after_miss(self, miss: Miss, recorder: Recorder, args: Any, kwargs: Any) -> Any:
        (usual, replays), self._last_run = self._last_run, (None, [])
        if self.usual is None:
            self.usual = _shapes(args[0])
            if self.usual == usual:  # Proving them again would take as long as many steps.
                self._replays = replays
        return super()._after_miss(miss, recorder, args, kwargs)

    def _new_session(self, recorder: Recorder, miss: Miss, args: Any) -> Session:
        has_too_many = self._trie.plans + self._unusual.plans > MOST_PLANS_IF_NOT_SAVED
        if has_too_many and self._dynamic is False and not self._is_saved:
            self._dynamic, self._trie, self._unusual = None, Trie(None), Trie(None)
            self._causes.clear()
        if self._dynamic is None:
            return super()._new_session(recorder, miss, args)
        shapes, usual = _shapes(args[0]), self.usual or []
        if shapes == usual or [*map(len, shapes)] != [*map(len, usual)]:
            session = super()._new_session(recorder, miss, args)
        else:
            changes = [
                (axis, old, new)
                for pair in zip(usual, shapes)
                for axis, (old, new) in enumerate(zip(*pair))
                if old != new
            ]
            session = Session(recorder, self._trie, self._note_plan)
            session.checks_all = miss is FAILED
            self._declare(session, [new for _, _, new in changes])
            if all(axis == 0 and new < old == self.batch_size for axis, old, new in changes):
                session.earlier_runs = self.passes
        session.on_size = self._declare_another
        return session

    def _declare(self, session: Session, sizes: list[int]) -> None:
        """Makes the rest of the call run padded, with these sizes as the ones that vary."""
        if not self._unusual.serves(settings.version[0]):
            self._unusual = Trie(settings.version[0], has_families=True, is_declared=True)
        self._unusual.declare(tuple({x: None for x in sizes if x >= SMALLEST_VARYING}))
        session.trie, session.note_plan = self._unusual, lambda plan: None
        if session.earlier_runs is None:
            session.earlier_runs = math.inf

    def _declare_another(self, session: Session, size: int) -> None:
        stretch, declared = session.recorder.stretch, session.trie.root.declared or ()
        if size not in declared:
            stretch.end("a size that tensors' values decide")
            self._declare(session, [*declared, size])


def _shapes(batch: object) -> list[list[int]]:
    arrays: list[Any] = [x for x in leaves_of(batch) if isinstance(x, TensorState | np.ndarray)]
    return [list(x.shape) for x in arrays]
