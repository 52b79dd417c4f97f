"""Brings a new process's source of batches to the state that a run had left it in.

A pass may change its source: a stream shuffles its list in place, or a persistent worker's copy of
the dataset draws from its own generator. Such passes are noted, and a resumed run makes their
batches again. So is the run's first batch, by which the run's data is recognised.
"""

from __future__ import annotations

import itertools
from collections import deque
from contextlib import closing
from typing import Any

import numpy as np

from treadle import nn
from treadle.train.fingerprint import copied, is_same_data, summarise
from treadle.train.team import Team
from treadle.train.variables import Variables
from treadle.utils.data import DataLoader
from treadle.utils.data.dataloader import Position
from treadle.utils.data.recipe import Batches
from treadle.utils.digest import digest
from treadle.utils.holdings import walk

Record = dict[str, Any]  # A pass's number and `Position`, and the source's variables as it began.


class Passes:
    """The log of a loader's passes. Call `begin`, `note_batch` and `end` as each goes by."""

    def __init__(self, loader: DataLoader[Any], team: Team) -> None:
        self._loader, self._team = loader, team
        self._is_table = loader.table() is not None
        # Only rank 0's variables would be saved, and each rank's may be meant to differ.
        is_watched = team.size == 1 and not self._is_table
        self._variables = Variables(loader.sources() if is_watched else [], nn.Module)
        self._untouched = None if self._is_table else digest(loader.sources())
        self._initial_digest = self._digest = loader.digest()
        self._first: Record | None = None
        self._changing: list[Record] = []  # The finished passes that changed the source.
        self._current: tuple[Record, Position] | None = None
        self.first_batch: Any = None  # In a tuple, if it is known and a resumed run can remake it.
        self._wants_first_batch = self._can_peek = False
        self._resumed: tuple[Position, Batches] | None = None  # The first pass, replayed in part.

    def begin(self, number: int, defers: bool) -> Batches:
        """Starts the loader's pass `number`."""
        loader, self._digest = self._loader, self._loader.digest()
        record = {"number": number, "variables": self._variables.changes()}
        if is_first := number == 0 and not self._is_table:
            # A resumed run would make another first batch if a callback has changed the data, or
            # if the batches depend on weights.
            held = (value for _, value in walk(loader.sources()))
            has_weights = any(isinstance(x, nn.Parameter) and x.requires_grad for x in held)
            is_untouched = digest(loader.sources()) == self._untouched
            self._wants_first_batch = is_untouched and not has_weights
            record["is_comparable"] = self._wants_first_batch
            record["dataset"] = loader.state_dict()["dataset"]
        position, batches = loader.begin_pass(defers)
        self._current = record, position
        if is_first:
            self._first = record | {"start": position.start, "draws": b""}
        return batches

    def note_batch(self, batch: Any) -> None:
        if self._wants_first_batch:
            self.first_batch, self._wants_first_batch = (copied(batch),), False

    def end(self) -> None:
        if self._current is None:
            return
        if (after := self._loader.digest()) is None or after != self._digest:
            record, position = self._current
            draws = np.array(position.draws, np.uint8)
            ended = {"start": position.start, "batches": position.batches, "draws": draws}
            self._changing.append(record | ended)
        self._current = None

    def state_dict(self) -> dict[str, Any]:
        now = self._loader.digest()
        return {
            "first": self._first,
            "changing": self._changing,
            "current": self._current and self._current[0],
            "variables": self._variables.changes(),
            "used_digest": None if now == self._initial_digest else now,
        }

    def catch_up(self, state: dict[str, Any], position: dict[str, Any]) -> None:
        """Replays the finished passes that matter, and finds the first batch."""
        self._first, self._changing = state["first"], state["changing"]
        is_used = state["used_digest"] is not None and state["used_digest"] == self._initial_digest
        if self._team.from_leader(is_used):  # It is the very object that the run has been reading.
            return
        current = state["current"]
        is_first_open = current and current["number"] == 0 and self._loader.remakes_batches
        is_comparable = self._first and self._first["is_comparable"]
        if is_first_open and self._first:
            record = self._first | {"draws": position["draws"]}
            self._resumed = self._replay(record, position["batches"])
        elif is_comparable and not (self._changing and self._changing[0]["number"] == 0):
            self._can_peek = True
            self._peek()
        for record in self._changing:
            # One batch more, so that the source runs to its end.
            self._replay(record, record["batches"] + 1)[1].close()

    def _peek(self) -> None:
        """Makes the first batch again, for a run whose first pass left the source as it was."""
        assert self._first is not None
        before = self._loader.digest()
        with self._variables.preserved(), closing(self._replay(self._first, 1)[1]) as batches:
            if self._loader.digest() != before:  # Only the whole pass leaves it as it was.
                deque(batches, maxlen=0)

    def is_repeatable(self) -> bool:
        """False if the source draws from a generator that is out of sight, or reads live data."""
        if not self._can_peek:
            return True
        earlier = summarise(self.first_batch)
        self._peek()
        return is_same_data(earlier, summarise(self.first_batch))

    def resume(
        self, state: dict[str, Any], position: dict[str, Any], defers: bool
    ) -> Batches | None:
        """The rest of the pass that was under way, if one was. Call `catch_up` first."""
        loader, record, resumed = self._loader, state["current"], self._resumed
        if resumed:
            loader.set_states(position["now"])
        else:
            loader.load_state_dict(position)
        if not resumed and position["start"] is not None:
            self._variables.load(record["variables"])
            self._digest = loader.digest()
            resumed = loader.begin_pass(defers)
        self._variables.load(state["variables"])
        self._current = (record, resumed[0]) if resumed else None
        return resumed[1] if resumed else None

    def _replay(self, record: Record, count: int) -> tuple[Position, Batches]:
        """Starts the pass again, and drops `count` of its batches."""
        loader, start = self._loader, record["start"]
        self._variables.load(record["variables"])
        loader.set_epoch(record["number"])
        state = {"now": start, "start": start, "batches": 0, "draws": record["draws"]}
        loader.load_state_dict(state | {"dataset": record.get("dataset")})
        position, batches = loader.begin_pass()
        self._wants_first_batch = record.get("is_comparable", False)
        for batch, _ in itertools.islice(batches, count):
            self.note_batch(batch)
        return position, batches
