"""This rank's batches, pass after pass."""

from __future__ import annotations

import itertools
import math
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

import numpy as np

from treadle import Tensor
from treadle.train.fingerprint import is_same_data, summarise
from treadle.train.replay import Passes
from treadle.train.staging import Stage, Staging
from treadle.train.team import Team
from treadle.utils.data import DataLoader, Dataset, IterableDataset, Subset
from treadle.utils.data.recipe import Batches, Loaded

# How much of a dataset of arrays is summarised in a checkpoint.
SUMMARY_ROWS, SUMMARY_BYTES = 4096, 16 << 20
# A step that gathers its rows is compiled for the dataset's length. With no more batches and
# bytes than these, that would take longer than it saves, above all in a search over folds.
FEW_BATCHES, FEW_BYTES = 64, 16 << 20


class Feed:
    """If it `is_saved`, it keeps what a checkpoint needs to recognise the data and to resume."""

    def __init__(
        self, name: str, source: Iterable[Any], team: Team, staging: Staging, is_saved: bool = False
    ) -> None:
        is_stream = isinstance(source, IterableDataset)
        is_rows = isinstance(source, Dataset | Tensor | np.ndarray | Mapping) and not is_stream
        if is_rows or not isinstance(source, Iterable):
            kind = type(source).__name__
            raise TypeError(f"fit: {name} must give batches, unlike a {kind}; use a DataLoader")
        if type(source).__iter__ is not DataLoader.__iter__:  # A subclass may change its batches.
            source = DataLoader(source, batch_size=None, collate_fn=_as_it_is, background=False)
        assert isinstance(source, DataLoader)
        self._name, self._team, self._staging = name, team, staging
        self._loader = source.sharded(team.rank, team.size)  # A copy, with a position of its own.
        self._passes = 0
        self._pass: Batches | None = None
        self._is_fresh = False
        self.is_comparable = False  # Whether `catch_up` found the checkpoint's fixed batch.
        self.early: list[Loaded] | None = None  # What the next `take` gives, if it is made already.
        self._stages: list[Stage] | None = None  # Until the first batch has been seen.
        if self._loader.is_split:
            self._check_same_rows()
        self._loader.is_resumable = is_saved
        self._log = Passes(self._loader, team) if is_saved else None
        self._fingerprint, self._table_batch = self._look_at_data() if is_saved else ({}, None)

    def batches_in_pass(self) -> int | None:
        return len(self._loader) if isinstance(self._loader.dataset, Sized) else None

    @property
    def batch_size(self) -> int | None:
        """The rows of a full batch on this rank."""
        return self._loader.batch_size and -(-self._loader.batch_size // self._team.size)

    @property
    def _defers(self) -> bool:
        """Whether the step gathers its own rows."""
        if (self.batches_in_pass() or math.inf) > FEW_BATCHES:
            return self._staging.is_compiled
        table = self._loader.table() if self._staging.is_compiled else None
        return table is not None and table.size * table.row_bytes() > FEW_BYTES

    @property
    def has_begun(self) -> bool:
        return self._passes > 0

    def begin_pass(self) -> None:
        self._loader.set_epoch(self._passes)
        if self._team.size > 1:  # So that all ranks shuffle alike.
            self._loader.load_state_dict(self._team.from_leader(self._loader.state_dict()))
        number, defers = self._passes, self._defers
        self._passes, self._is_fresh = number + 1, True
        self._pass = self._log.begin(number, defers) if self._log else self._loader.counted(defers)

    def take(self, count: int, wraps: bool = False) -> list[Loaded]:
        """The next batches. There are fewer where the pass ends, unless it `wraps` to the next."""
        if (taken := self.early) is not None:
            self.early = None
            return taken
        taken = []
        if self._is_fresh and self._log:  # Before the next batch can overwrite it.
            for loaded in itertools.islice(self._pass or (), 1):
                self._log.note_batch(loaded[0])
                taken.append(loaded)
        taken += itertools.islice(self._pass or (), count - len(taken))
        if self._is_fresh and not taken:
            raise ValueError(
                f"fit: {self._name} gave no batches in pass {self._passes}; it is empty, filtered "
                "to nothing, shorter than a batch with drop_last, or an iterator that is used up"
            )
        self._is_fresh = False
        if taken and self._stages is None:
            self._stages = self._staging.plan(taken[0][0])
        for stage in self._stages or ():
            taken = [(stage(batch), rows) for batch, rows in taken]
        if len(taken) < count:
            self._pass = None
            if self._log:
                self._log.end()
        while wraps and len(taken) < count:
            if self._pass is None:
                self.begin_pass()
            taken += self.take(count - len(taken))
        return taken

    def whole_pass(self) -> Iterator[Loaded]:
        self.begin_pass()
        while taken := self.take(1):
            yield from taken

    def take_early(self, count: int, wraps: bool) -> None:
        """Until the next `take`, the position is too far on to be saved."""
        self.early = self.take(count, wraps)

    def close(self) -> None:
        if self._pass is not None:
            self._pass.close()

    def sources(self) -> list[Any]:
        return self._loader.sources()

    # Checkpoints.

    def state_dict(self) -> dict[str, Any]:
        assert self._log is not None
        position = self._loader.state_dict()
        return {"passes": self._passes, "loader": position, "log": self._log.state_dict()}

    def catch_up(self, state: dict[str, Any], fingerprint: dict[str, Any] | None) -> str | None:
        """Replays the earlier passes that matter. Says how the data differs, if it does."""
        assert self._log is not None
        own, difference = self._fingerprint, None
        if fingerprint and fingerprint["rows"] != own["rows"]:
            difference = f"its data had {fingerprint['rows']} entries, and this has {own['rows']}"
        if difference := self._team.from_leader(difference):
            return difference
        self._log.catch_up(state["log"], state["loader"])
        saved, own = fingerprint and fingerprint["summary"], self.fingerprint()
        self.is_comparable = bool(fingerprint and fingerprint["layout"] == own["layout"])
        self.is_comparable &= saved is not None and own["summary"] is not None
        if self.is_comparable and not is_same_data(saved or [], own["summary"]):
            self.is_comparable = self._log.is_repeatable()
            difference = "its data had other values" if self.is_comparable else None
        if fingerprint and self.is_comparable:
            self.is_comparable = fingerprint["batch_size"] == own["batch_size"]
        self.is_comparable = self._team.from_leader(self.is_comparable)
        return self._team.from_leader(difference)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Call `catch_up` first."""
        assert self._log is not None
        self._passes = state["passes"]
        self._loader.set_epoch(max(self._passes - 1, 0))
        self._pass = self._log.resume(state["log"], state["loader"], self._defers)

    def start_afresh(self) -> None:
        """Forgets what `catch_up` has loaded."""
        self._log = Passes(self._loader, self._team)

    def fingerprint(self) -> dict[str, Any]:
        """The data's size, and a summary of some of it, which may depend on the `layout`."""
        if self._table_batch is not None or (batch := self.fixed_batch()) is None:
            return self._fingerprint
        return self._fingerprint | {"summary": summarise(batch)}

    def fixed_batch(self) -> tuple[Any] | None:
        """One that a resumed run can make again, if there is such a batch."""
        return self._table_batch or (self._log.first_batch if self._log else None)

    def _look_at_data(self) -> tuple[dict[str, Any], tuple[Any] | None]:
        """Arrays are sampled now, before a callback can change them. Others give a first batch."""
        loader, dataset = self._loader, self._loader.dataset
        fingerprint: dict[str, Any] = {
            "rows": len(dataset) if isinstance(dataset, Sized) else None,
            "batch_size": loader.batch_size,
            "layout": [loader.batch_size, loader.num_workers, self._team.size],
            "summary": None,
        }
        if (table := loader.table()) is None or not table.size:
            return fingerprint, None
        rows = min(table.size, SUMMARY_ROWS, SUMMARY_BYTES // (table.row_bytes() + 1) + 1)
        fingerprint |= {"layout": None, "summary": summarise(table.spread(rows))}
        return fingerprint, (table.spread(min(loader.batch_size or 1, table.size)),)

    def _check_same_rows(self) -> None:
        dataset = self._loader.dataset
        rows = zlib.crc32(dataset.index_array().tobytes()) if isinstance(dataset, Subset) else None
        if len(set(self._team.from_all((self.batches_in_pass(), rows)))) > 1:
            raise ValueError(
                f"fit: the ranks' copies of {self._name} hold different rows; "
                "call treadle.manual_seed with one seed for all ranks before splitting the data"
            )


def _as_it_is(batch: Any) -> Any:
    return batch
