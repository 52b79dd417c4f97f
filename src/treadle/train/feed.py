"""This rank's batches, pass after pass, in the form that a compiled step takes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Generator, Iterable, Sized
from typing import Any, NoReturn

import numpy as np

from treadle import Tensor
from treadle.train.team import Team
from treadle.utils.data import DataLoader, Dataset, IterableDataset, Subset
from treadle.utils.data.collate import is_numeric
from treadle.utils.data.recipe import Loaded
from treadle.utils.data.table import Rows, Table

Gather = Callable[[Rows], Any]

# A smaller batch is gathered inside the step, which saves a call. A larger one is gathered just
# before, so that the step's own plan is the one that suits a batch in memory.
LARGE_BATCH_BYTES = 128 << 10


class Feed:
    def __init__(self, name: str, source: Iterable[Any], team: Team, gather: Gather | None) -> None:
        """`gather` is the compiled `Rows.gather`, if the step is compiled."""
        is_rows = isinstance(source, Dataset | Tensor) and not isinstance(source, IterableDataset)
        if is_rows or not isinstance(source, Iterable):
            kind = type(source).__name__
            raise TypeError(f"fit: {name} must give batches, unlike a {kind}; use a DataLoader")
        if not isinstance(source, DataLoader):
            source = DataLoader(source, batch_size=None, collate_fn=_as_it_is, background=False)
        self._name, self._team, self._defers = name, team, gather is not None
        self._loader = source.sharded(team.rank, team.size) if team.size > 1 else source
        self._passes = 0
        self._pass: Generator[Loaded, None, None] | None = None
        self._is_fresh = self._is_large = False
        self._gather = gather or Rows.gather
        self._has_text = None if gather else False  # None until the first batch.
        if team.size > 1 and self._loader.is_split:
            self._check_same_rows()

    def batches_in_pass(self) -> int | None:
        return len(self._loader) if isinstance(self._loader.dataset, Sized) else None

    def begin_pass(self) -> None:
        self._loader.set_epoch(self._passes)
        if self._team.size > 1:  # So that all ranks shuffle alike.
            self._loader.load_state_dict(self._team.from_leader(self._loader.state_dict()))
        self._passes += 1
        self._pass, self._is_fresh = self._loader.counted(self._defers), True

    def take(self, count: int, wraps: bool = False) -> list[Loaded]:
        """The next batches. There are fewer where the pass ends, unless it `wraps` to the next."""
        taken = list(itertools.islice(self._pass or (), count))
        if self._is_fresh and not taken:
            raise ValueError(
                f"fit: {self._name} gave no batches in pass {self._passes}; it is empty, filtered "
                "to nothing, shorter than a batch with drop_last, or an iterator that is used up"
            )
        self._is_fresh = False
        if self._has_text is None and taken:
            self._has_text = _without_text(taken[0][0]) is not taken[0][0]
            self._is_large = _is_large(taken[0][0])
        if self._has_text:
            taken = [(_without_text(batch), rows) for batch, rows in taken]
        if self._is_large:
            taken = [(self._gather(batch), rows) for batch, rows in taken]
        if len(taken) < count:
            self._pass = None
        while wraps and len(taken) < count:
            if self._pass is None:
                self.begin_pass()
            taken += self.take(count - len(taken))
        return taken

    def close(self) -> None:
        if self._pass is not None:
            self._pass.close()

    def state_dict(self) -> dict[str, Any]:
        return {"passes": self._passes, "loader": self._loader.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._passes = state["passes"]
        self._loader.set_epoch(max(self._passes - 1, 0))
        self._loader.load_state_dict(state["loader"])
        self._pass = (
            self._loader.counted(self._defers) if state["loader"]["start"] is not None else None
        )

    def _check_same_rows(self) -> None:
        dataset = self._loader.dataset
        rows = hash(tuple(map(int, dataset.indices))) if isinstance(dataset, Subset) else None
        if len(set(self._team.from_all((self.batches_in_pass(), rows)))) > 1:
            raise ValueError(
                f"fit: the ranks' copies of {self._name} hold different rows; "
                "call treadle.manual_seed with one seed for all ranks before splitting the data"
            )


def _is_large(batch: Any) -> bool:
    if not isinstance(batch, Rows):
        return False
    return len(batch.positions) * Table(batch.dataset).row_bytes > LARGE_BATCH_BYTES


def _as_it_is(batch: Any) -> Any:
    return batch


class _Withheld:
    """Stands for a batch's names or paths, for each new set of which the step would be traced."""

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError(
            "Trainer: the loss looks at an entry of the batch that holds text or objects; "
            "turn it into numbers, or pass compile=False"
        )

    __iter__ = __len__ = __getitem__ = __eq__ = __ne__ = _refuse


_WITHHELD = _Withheld()


def _without_text(batch: Any) -> Any:
    if isinstance(batch, np.ndarray):
        return batch if is_numeric(batch) else _WITHHELD
    if isinstance(batch, Rows) or not (isinstance(batch, dict | list | tuple) and batch):
        return batch
    entries = list(batch.values() if isinstance(batch, dict) else batch)
    if not isinstance(batch, dict) and all(isinstance(x, str | bytes) for x in entries):
        return _WITHHELD
    kept = list(map(_without_text, entries))
    if all(new is old for new, old in zip(kept, entries)):
        return batch
    if isinstance(batch, dict):
        return dict(zip(batch, kept))
    return type(batch)(*kept) if hasattr(batch, "_fields") else kept
