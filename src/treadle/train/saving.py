"""What a checkpoint holds of a run, and putting that back so that a resume is exact."""

from __future__ import annotations

import contextlib
import copy
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from treadle import Tensor
from treadle.train.callbacks import Callback
from treadle.train.checkpoint import Folder, history_in
from treadle.train.engine import Engine
from treadle.train.feed import Feed
from treadle.train.fingerprint import copied, is_same_loss
from treadle.train.history import History
from treadle.train.schedule import Schedule
from treadle.train.variables import Variables
from treadle.utils.data import Dataset
from treadle.utils.data.randomness import generator_states, seeded, set_generator_states

if TYPE_CHECKING:
    from treadle.train.trainer import Trainer

# What loading raises for a state of the wrong form.
_MISFITS = AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError


class Saver:
    """Saves and restores one call of `fit`. Every rank calls it, and rank 0 alone uses the disk."""

    def __init__(
        self,
        trainer: Trainer,
        folder: Folder,
        engine: Engine,
        schedules: list[Schedule],
        feeds: dict[str, Feed],
    ) -> None:
        self._trainer, self._folder, self._engine = trainer, folder, engine
        self._schedules, self._feeds, self._team = schedules, feeds, engine.team
        self._holders = [engine.step.loss_fn, trainer.model, *engine.step.metrics.values()]
        # In a team each rank's own generators may differ, and only one rank's state is saved.
        self._drawers = self._holders if self._team.size == 1 else []
        self._variables = Variables([*self._holders, *trainer.model.modules()], Dataset)
        self._epoch_start: dict[str, Any] | None = None

    def note_epoch_start(self) -> None:
        """Keeps what `on_epoch_start` is about to see, for a resume in the middle of the epoch."""
        states = {name: x.state_dict() for name, x in self._named_callbacks() if _starts_epochs(x)}
        self._epoch_start = None
        if states:
            self._epoch_start = {
                "callbacks": copy.deepcopy(states),
                "generators": generator_states(*self._all_drawers()),
                "groups": [len(x.param_groups) for x in self._trainer.optimizers],
            }

    def save(self, is_stopped: bool = False) -> None:
        trainer, loss, shapes = self._trainer, self._fingerprint_loss(), self._engine.usual_shapes()
        if self._team.rank != 0:
            return
        history, parameters = trainer.history, self._engine.parameters()
        stored = {id(x) for x in (*parameters, *trainer.model.state_dict(keep_vars=True).values())}
        is_midway = len(history.losses) > history.epoch_start
        state = {
            "model": trainer.model.state_dict(),
            "other_parameters": [x.detach() for x in self._other_parameters()],
            "optimizers": [schedule.state_dict(parameters) for schedule in self._schedules],
            "variables": self._variables.changes(stored),
            "feeds": {name: feed.state_dict() for name, feed in self._feeds.items()},
            "callbacks": {name: x.state_dict() for name, x in self._named_callbacks()},
            "generators": generator_states(*self._drawers),
            "epoch_start": self._epoch_start if is_midway else None,
            "is_stopped": is_stopped,
            "usual_shapes": shapes,
            "fingerprint": {"data": self._feeds["loader"].fingerprint(), "loss": loss},
        }
        self._folder.save(state, history)

    def restore(self, resume: bool, strict: bool) -> bool:
        """Whether there was a checkpoint to go on from."""
        # Only rank 0 needs to see the directory.
        state = self._team.from_leader(self._folder.open(resume) if self._team.rank == 0 else None)
        if state is None:
            return False
        trainer = self._trainer
        with self._reading():
            history, fingerprint = history_in(state), state["fingerprint"]
            if len(state["optimizers"]) != len(self._schedules):
                raise ValueError(f"it has {len(state['optimizers'])} optimizers")
            for schedule, saved in zip(self._schedules, state["optimizers"]):
                schedule.check_fits(saved)
            feeds = {name: state["feeds"][name] for name in self._feeds if name in state["feeds"]}
        difference = self._feeds["loader"].catch_up(feeds["loader"], fingerprint["data"])
        if difference and strict:
            raise self._mismatch(difference)
        if difference:  # A position in other data means nothing.
            feeds = {}
            self._feeds["loader"].start_afresh()
        elif "validation" in feeds:
            self._feeds["validation"].catch_up(feeds["validation"], None)
        if strict and self._feeds["loader"].is_comparable and fingerprint["loss"] is not None:
            self._check_loss(state, fingerprint["loss"])

        with self._reading():
            self._load_model(state)
            for schedule, saved in zip(self._schedules, state["optimizers"]):
                schedule.load_state_dict(saved, history, self._engine.parameters())
        if len(history.losses) > history.epoch_start:
            self._start_epoch_again(state, history)
        trainer.history = history
        with self._reading():
            self._load_callbacks(state["callbacks"])
            set_generator_states(state["generators"], *self._drawers)
        for name, saved in feeds.items():
            self._feeds[name].load_state_dict(saved)
        self._engine.begin_run(True, None if difference else state.get("usual_shapes"))
        if state["is_stopped"]:
            trainer.stop()
        return True

    def _start_epoch_again(self, state: dict[str, Any], history: History) -> None:
        """Runs `on_epoch_start` for its effects on what is not saved, and undoes the rest."""
        trainer, self._epoch_start = self._trainer, state["epoch_start"]
        with self._reading():
            self._load_callbacks(state["callbacks"])
            if self._epoch_start is not None:
                self._load_callbacks(copy.deepcopy(self._epoch_start["callbacks"]))
                set_generator_states(self._epoch_start["generators"], *self._all_drawers())
        trainer.history = History(history.losses[: history.epoch_start], history.epochs)
        with contextlib.ExitStack() as stack:
            for i, schedule in enumerate(self._schedules):
                groups = self._epoch_start["groups"][i] if self._epoch_start else None
                stack.enter_context(schedule.preserved(groups))
            for callback in trainer.callbacks:
                callback.on_epoch_start(trainer)
        self._load_model(state)

    def _load_model(self, state: dict[str, Any]) -> None:
        self._trainer.model.load_state_dict(state["model"])
        for own, saved in zip(self._other_parameters(), state["other_parameters"], strict=True):
            own.detach().copy_(saved)
        self._variables.load(state["variables"], self._engine.parameters()[0].device)

    def _load_callbacks(self, states: dict[str, Any]) -> None:
        for name, callback in self._named_callbacks():
            if name in states:
                callback.load_state_dict(states[name])

    # The model's fingerprint.

    def _check_loss(self, state: dict[str, Any], saved: float) -> None:
        """A refusal leaves the model with its own weights."""
        tensors = [*self._trainer.model.state_dict().values(), *self._other_parameters()]
        originals = [tensor.detach().clone() for tensor in tensors]
        try:
            with self._variables.preserved():
                with self._reading():
                    self._load_model(state)
                own, again = self._fingerprint_loss(), self._fingerprint_loss()
        finally:
            for tensor, original in zip(tensors, originals):
                tensor.detach().copy_(original)
        # A loss that draws from a generator that is out of sight cannot be compared.
        is_comparable = own is not None and again is not None and is_same_loss(own, again)
        is_other = is_comparable and not is_same_loss(saved, own or 0)
        if self._team.from_leader(is_other):
            raise self._mismatch(
                f"with its weights, the loss on a fixed batch was {saved:.6g} and is now "
                f"{own or 0:.6g}, so the model, the loss or the data has changed"
            )

    def _fingerprint_loss(self) -> float | None:
        """The loss on a fixed batch with fixed draws, if there is one. It changes nothing."""
        sample = self._feeds["loader"].fixed_batch()
        if not all(self._team.from_all(sample is not None and self._variables.can_undo)):
            return None
        with self._variables.preserved(), seeded(*self._holders):
            try:
                loss = self._engine.measure_eagerly(copied(sample)[0])
            except Exception:  # A loss need not work in evaluation mode, and must not end the run.
                return None
        return loss if math.isfinite(loss) else None

    def _mismatch(self, difference: str) -> RuntimeError:
        return RuntimeError(
            f"fit: {self._folder.checkpoint} is from another run: {difference}. Choose another "
            "directory for a new run, or pass strict=False to go on from this checkpoint anyway"
        )

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except _MISFITS as error:
            raise RuntimeError(f"fit: {self._folder.checkpoint} does not fit: {error}") from error

    def _all_drawers(self) -> list[Any]:
        sources = self._feeds["loader"].sources() if self._team.size == 1 else []
        return [*self._drawers, *sources]

    def _other_parameters(self) -> list[Tensor]:
        """Those that the optimizers train outside the model: a loss's temperature, say."""
        return self._engine.parameters()[len(list(self._trainer.model.parameters())) :]

    def _named_callbacks(self) -> Iterator[tuple[str, Callback]]:
        kinds = [type(callback).__name__ for callback in self._trainer.callbacks]
        for i, callback in enumerate(self._trainer.callbacks):
            yield f"{kinds[i]} {kinds[:i].count(kinds[i])}", callback


def _starts_epochs(callback: Callback) -> bool:
    return type(callback).on_epoch_start is not Callback.on_epoch_start
