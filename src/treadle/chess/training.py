"""A run in bullet's terms, on treadle's `Trainer`: a superbatch is one of its epochs."""

from __future__ import annotations

import errno
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import treadle
from treadle import Tensor, nn, optim
from treadle.chess.boards import Boards
from treadle.chess.checkpoints import (
    find_checkpoints,
    load_checkpoint,
    reading_notes,
    save_checkpoint,
)
from treadle.chess.data.files import Source
from treadle.chess.data.stream import Batches, first_records
from treadle.chess.encoding import Encoder, encoder
from treadle.chess.export import Entry, Layout, layout_of, unpadded_size
from treadle.chess.formats.faults import PathLike
from treadle.chess.loading import load_network
from treadle.chess.losses import Loss, sigmoid_loss, usual_loss
from treadle.chess.networks import Network
from treadle.chess.optimizers import bullet_adamw
from treadle.chess.progress import Display
from treadle.chess.runs import LOG, read_log, write_log
from treadle.chess.schedules import Moment, Schedule, value_at
from treadle.chess.weights import assign_weights, is_weights, load_weights, weights_of
from treadle.train import Callback, History, Trainer

MOST_VALIDATION = 1 << 20  # Positions.


@dataclass(frozen=True)
class Plan:
    """The length and the schedules of a training run.

    `lr` and `wdl` are numbers or `schedules`. `wdl` is the weight of the game's result in the
    target, and the score has the rest. A checkpoint `<name>-<superbatch>` is saved every
    `save_rate` superbatches, and at the end.
    """

    superbatches: int = 40
    batches_per_superbatch: int = 6104
    lr: Schedule = 0.001
    wdl: Schedule = 0.2
    save_rate: int = 1  # In superbatches. The last is always saved.
    name: str = "net"

    def __post_init__(self) -> None:
        if min(self.superbatches, self.batches_per_superbatch, self.save_rate) < 1:
            raise ValueError("superbatches, batches_per_superbatch and save_rate must be positive")
        if not re.fullmatch(r"\w[\w.+-]*", self.name):
            raise ValueError(f"the name {self.name!r} must be a word that can start a folder's")
        for superbatch in 1, self.superbatches:
            self.at(superbatch, 0)

    def at(self, superbatch: int, batch: int) -> tuple[float, float]:
        """The learning rate and `wdl` for one batch of one superbatch."""
        moment = Moment(superbatch, batch, self.superbatches)
        try:
            lr, wdl = value_at(self.lr, moment), value_at(self.wdl, moment)
        except OverflowError:
            raise ValueError(f"in superbatch {superbatch}, a schedule overflows") from None
        if not (0 <= lr < float("inf") and 0 <= wdl <= 1):
            raise ValueError(
                f"in superbatch {superbatch}, lr is {lr:g} and wdl is {wdl:g}; "
                "lr must be finite and not negative, and wdl from 0 to 1"
            )
        return lr, wdl


def train(
    network: nn.Module,
    batches: Batches,
    out: PathLike,
    plan: Plan = Plan(),
    *,
    optimizer: optim.Optimizer | None = None,
    loss: Loss | None = None,
    layout: Layout | None = None,
    validation: Source | Sequence[Source] | None = None,
    init: PathLike | None = None,
    resume: bool = False,
    notes: dict[str, Any] | None = None,
    callbacks: Iterable[Callback | Callable[[Trainer], object]] = (),
    progress: bool = True,
    precision: str = "float32",
) -> History:
    """Trains a module that takes `Boards`, and saves checkpoints in the folder `out`.

    It starts from `init`, if there is one: a weight file, a checkpoint or, for a `Network`, an
    export. With `resume`, the last checkpoint in `out` comes first, and the run goes on from that
    superbatch. `layout` describes `quantised.bin`: by default the usual one for a `Network`, and
    otherwise every tensor as f32. `notes` are saved in each checkpoint. `callbacks` go to the
    `Trainer`, whose epochs are superbatches, and so does `precision`.

    The history covers this call only, and `log.csv` in `out` the whole run.
    """
    weights, notes = weights_of(network), dict(notes or {})
    if isinstance(network, Network):
        loss = loss or usual_loss(network.architecture)
        layout = layout or layout_of(network.architecture)
    layout = layout or [Entry(name) for name in weights]
    unpadded_size(layout, weights)  # A mistake in the layout should not wait for the first save.
    optimizer = optimizer or bullet_adamw(network)
    loss = loss or sigmoid_loss()
    run = _Run(batches, Path(out), plan, layout, loss, notes)
    run.start(network, optimizer, init, resume)
    encode, held_out = encoder(network, loss), None
    if validation is not None:
        records, size = first_records(validation, MOST_VALIDATION), batches.batch_size
        held_out = [encode(records[start : start + size]) for start in range(0, len(records), size)]

    trainer = Trainer(
        network,
        optimizer,
        run.loss,
        callbacks=[run, *callbacks],
        progress=False,
        precision=precision,
    )
    steps, epochs = plan.batches_per_superbatch, max(plan.superbatches - run.done, 0)
    is_shown = progress and trainer.rank == 0
    with Display(run.done, plan.superbatches, steps, batches.batch_size, is_shown) as display:
        trainer.callbacks.append(display)
        batches.decode_among(trainer.rank, trainer.world_size)
        try:
            return trainer.fit(_Words(batches, encode), epochs, steps, held_out)
        except FloatingPointError as error:
            message = f"the loss or a weight stopped being finite in superbatch {run.done + 1}"
            raise FloatingPointError(f"{message}; try a lower learning rate") from error
        finally:
            batches.decode_among()


class _Run(Callback):
    """Follows the schedules and saves the checkpoints."""

    changes_data = False

    def __init__(
        self,
        batches: Batches,
        out: Path,
        plan: Plan,
        layout: Layout,
        loss: Loss,
        notes: dict[str, Any],
    ) -> None:
        self.batches, self.out, self.plan, self.layout = batches, out, plan, layout
        self.done = 0  # Superbatches.
        self._loss, self._notes, self._wdl = loss, notes, treadle.zeros(())
        self._rows: list[dict[str, Any]] = []  # Of the log.

    def start(
        self, network: nn.Module, optimizer: optim.Optimizer, init: PathLike | None, resume: bool
    ) -> None:
        if earlier := find_checkpoints(self.out):
            self.done, folder = earlier[-1]
            if not resume:
                cause = "it is from an earlier run; resume that, or choose another folder"
                raise FileExistsError(errno.EEXIST, cause, str(folder))
            load_checkpoint(folder, network, optimizer)
            with reading_notes(folder) as notes:
                if "batches" in notes:
                    self.batches.load_state_dict(notes["batches"])
                    treadle.set_rng_state(treadle.tensor(notes["generator"]))
            if (self.out / LOG).exists():  # It may go on beyond the checkpoint.
                self._rows = [row for row in read_log(self.out) if row["superbatch"] <= self.done]
        elif init is not None and Path(init).is_dir():
            load_checkpoint(init, network, optimizer)
        elif init is not None and isinstance(network, Network) and not is_weights(init):
            assign_weights(network, weights_of(load_network(init, **vars(network.architecture))))
        elif init is not None:
            load_weights(network, init)
        if (earlier or init is not None) and isinstance(optimizer, optim.Ranger):
            for tensor in network.parameters():  # From zero, its lookahead would halve the weights.
                state = optimizer.state.setdefault(tensor, {})
                state.setdefault("slow_buffer", tensor.detach().clone())

    def loss(self, network: nn.Module, words: Tensor) -> Tensor:
        boards = Boards(words)
        outputs = network(boards)
        if isinstance(outputs, Tensor) and outputs.dtype is treadle.bfloat16:
            outputs = outputs.float()  # Near 1, a win probability needs more digits.
        return self._loss(outputs, boards, self._wdl)

    def on_epoch_start(self, trainer: Trainer) -> None:
        self._prepare(trainer, 0)

    def on_step_end(self, trainer: Trainer) -> None:
        if len(trainer.history.losses) == 1 and trainer.rank == 0:
            # A mistake in the data leaves no folder, and one in `out` costs no superbatch.
            self.out.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.out).close()
        if batch := len(trainer.history.losses) % self.plan.batches_per_superbatch:
            self._prepare(trainer, batch)

    def _prepare(self, trainer: Trainer, batch: int) -> None:
        lr, wdl = self.plan.at(self.done + 1, batch)
        self._wdl.fill_(wdl)
        for group in trainer.optimizer.param_groups:
            group["lr"] = lr

    def on_epoch_end(self, trainer: Trainer) -> None:
        self.done += 1
        if trainer.rank != 0:
            return
        plan, record = self.plan, trainer.history.epochs[-1]
        self._rows.append(record | {"superbatch": self.done, "wdl": self._wdl.item()})
        write_log(self.out, self._rows)
        if self.done % plan.save_rate == 0 or self.done == plan.superbatches:
            losses = trainer.history.losses[-plan.batches_per_superbatch :]
            log = [f"{self.done},{batch},{loss:.8g}" for batch, loss in enumerate(losses)]
            notes = self._notes | {
                "batches": self.batches.state_dict(),
                "generator": treadle.get_rng_state().tolist(),
            }
            folder = self.out / f"{plan.name}-{self.done}"
            save_checkpoint(folder, trainer.model, trainer.optimizer, self.layout, log, notes)


@dataclass
class _Words:
    """One rank's rows of each batch. All ranks have the same stream, so any number can resume."""

    batches: Batches
    encode: Encoder
    rank: int = 0
    ranks: int = 1

    def __iter__(self) -> Iterator[Tensor]:
        start, stop = (
            self.batches.batch_size * i // self.ranks for i in (self.rank, self.rank + 1)
        )
        return (self.encode(records[start:stop]) for records in self.batches)

    def sharded(self, rank: int, ranks: int) -> _Words:
        if self.batches.batch_size < ranks:
            raise ValueError(f"a batch of {self.batches.batch_size} cannot go round {ranks} ranks")
        return _Words(self.batches, self.encode, rank, ranks)
