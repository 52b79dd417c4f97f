"""How a run trains: its schedules, loss and optimiser, as the command line gives them."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

from treadle import chess
from treadle.chess import schedules
from treadle.chess.checkpoints import reading_notes
from treadle.chess.data.stream import DEFAULT_POOL
from treadle.chess.features import SCORE_CURVE
from treadle.chess.losses import OUTPUT_CURVE, Loss

OPTIMISERS = {"adamw": chess.bullet_adamw, "ranger": chess.bullet_ranger}


@dataclasses.dataclass(frozen=True)
class Settings:
    """The options that a checkpoint remembers, so that a resumed run need not repeat them."""

    batch_size: int = 16384
    superbatches: int = chess.Plan.superbatches
    batches_per_superbatch: int = chess.Plan.batches_per_superbatch
    lr: float = 0.001
    lr_schedule: str = "constant"
    warmup: int = 0
    wdl: float = 0.2
    wdl_schedule: str = "constant"
    save_rate: int = chess.Plan.save_rate
    name: str = chess.Plan.name
    shuffle: bool = True
    pool: int = DEFAULT_POOL
    seed: int = 0
    no_filter: bool = False
    rules: tuple[str, ...] = ()
    optimiser: str = "adamw"
    precision: str = "float32"
    loss_power: float = 2.0
    win_rate_model: bool = False
    win_rate_curves: str = ",".join(f"{x:g}" for x in (*OUTPUT_CURVE, *SCORE_CURVE))

    def loss(self, architecture: chess.Architecture) -> Loss:
        """The loss that these settings choose. An option that would have no effect is an error."""
        if architecture.wdl_head:
            for name in "wdl", "wdl_schedule", "loss_power", "win_rate_model":
                if getattr(self, name) != getattr(Settings, name):
                    flag = "--" + name.replace("_", "-")
                    raise ValueError(f"{flag} does not go with --wdl-head, which learns results")
            return chess.result_loss
        if not self.win_rate_model:
            if self.win_rate_curves != Settings.win_rate_curves:
                raise ValueError("--win-rate-curves needs --win-rate-model")
            return chess.sigmoid_loss(architecture.scale, power=self.loss_power)
        try:
            in_offset, in_scaling, out_offset, out_scaling = map(
                float, self.win_rate_curves.split(",")
            )
        except ValueError:
            raise ValueError("--win-rate-curves takes four numbers, with commas") from None
        return chess.win_rate_loss(
            architecture.scale,
            power=self.loss_power,
            output_curve=(in_offset, in_scaling),
            score_curve=(out_offset, out_scaling),
        )

    def plan(self) -> chess.Plan:
        lr = _schedule("--lr-schedule", self.lr_schedule, self.lr, LR_SCHEDULES)
        wdl = _schedule("--wdl-schedule", self.wdl_schedule, self.wdl, WDL_SCHEDULES)
        return chess.Plan(
            self.superbatches,
            self.batches_per_superbatch,
            schedules.warmup(lr, self.warmup),
            wdl,
            self.save_rate,
            self.name,
        )


Schedules = dict[str, Callable[..., schedules.Schedule]]

LR_SCHEDULES: Schedules = {
    "constant": float,
    "drop:GAMMA,AFTER": schedules.drop,
    "step:GAMMA,EVERY": schedules.step,
    "linear:END[,UNTIL]": schedules.linear,
    "cosine:END[,UNTIL]": schedules.cosine,
    "exponential:END[,UNTIL]": schedules.exponential,
}
WDL_SCHEDULES: Schedules = {"constant": float, "linear:END": schedules.ramp}


def _schedule(flag: str, text: str, start: float, forms: Schedules) -> schedules.Schedule:
    name, _, numbers = text.partition(":")
    makers = {form.partition(":")[0]: make for form, make in forms.items()}
    try:
        value, *counts = numbers.split(",")
        return makers[name](start, *([float(value)] if numbers else []), *map(int, counts))
    except (KeyError, TypeError, ValueError):
        raise ValueError(f"{flag} {text!r} does not fit any of {', '.join(forms)}") from None


def settings_from(options: dict[str, Any], checkpoint: Path | None) -> Settings:
    """The settings among a command's options, with the rest from a checkpoint or the defaults."""
    defaults = dataclasses.asdict(Settings())
    given = {name: options[name] for name in defaults if options.get(name) not in (None, (), [])}
    if checkpoint is None:
        return Settings(**given)
    with reading_notes(checkpoint) as notes:
        name = checkpoint.name.rpartition("-")[0] or Settings.name
        remembered = {"name": name, **notes.get("settings", {})}
        return Settings(**remembered | given)
