"""`treadle chess train`, and the plot of its runs."""

import dataclasses
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Context, Option

import treadle
from treadle import chess, distributed
from treadle.chess.data.compression import format_suffix
from treadle.chess.data.files import EXTENSIONS
from treadle.chess.data.stream import DEFAULT_POOL
from treadle.chess.loading import architecture_of
from treadle.cli.chess.config import ConfigWriter, read_config
from treadle.cli.chess.network_options import (
    NETWORK_OPTIONS,
    network_changes,
    opened,
    takes,
)
from treadle.cli.chess.options import (
    From,
    LossPower,
    Rules,
    WinRateCurves,
    WinRateModel,
    open_data,
    option,
)
from treadle.cli.chess.settings import (
    LR_SCHEDULES,
    OPTIMISERS,
    WDL_SCHEDULES,
    Settings,
    settings_from,
)


@takes(NETWORK_OPTIONS)
def train(
    context: Context,
    data: Annotated[list[Path], Argument(metavar="DATA...", help="The files to learn from.")],
    out: Annotated[Path, Option(metavar="DIR", help="The folder for the checkpoints.")],
    config: Annotated[
        Path | None,
        option(
            "A TOML file of options. Those given here come first.",
            metavar="FILE",
            callback=read_config,
            is_eager=True,
        ),
    ] = None,
    init: Annotated[
        Path | None,
        Option(
            metavar="FILE", help="Start from an export, weights, or a checkpoint and its moments."
        ),
    ] = None,
    resume: Annotated[
        bool,
        Option(
            "--resume",
            help="Go on from the last checkpoint in DIR, with its settings unless they are given.",
        ),
    ] = False,
    threads: Annotated[
        int | None, option("Threads to train on.", default="all cores", metavar="N", min=1, max=256)
    ] = None,
    device: Annotated[str, option("cpu, or cuda for a GPU.", metavar="NAME")] = "cpu",
    format: From = None,
    validation: Annotated[
        Path | None,
        option("Report the loss on this file after each superbatch.", metavar="FILE"),
    ] = None,
    shuffle: Annotated[
        bool | None, option("Or read the files in order, cyclically.", default="shuffle")
    ] = None,
    pool: Annotated[
        int | None,
        option("Positions shuffled at a time.", default=DEFAULT_POOL, metavar="N", min=1),
    ] = None,
    no_filter: Annotated[
        bool | None, option("Use every position that has a score.", "--no-filter")
    ] = None,
    rules: Rules = None,
    factoriser: Annotated[
        bool | None,
        option("Learn weights that all buckets share.", default="with king buckets"),
    ] = None,
    optimiser: Annotated[
        Literal["adamw", "ranger"] | None,
        option(
            "adamw or ranger, as in bullet.",
            "--optimiser",
            "--optimizer",
            default="adamw",
            metavar="NAME",
        ),
    ] = None,
    precision: Annotated[
        Literal["float32", "bfloat16"] | None,
        option("float32, or bfloat16 for products and sums.", default="float32", metavar="NAME"),
    ] = None,
    loss_power: LossPower = None,
    win_rate_model: WinRateModel = None,
    win_rate_curves: WinRateCurves = None,
    batch_size: Annotated[
        int | None, option("Positions a step.", default=Settings.batch_size, metavar="N", min=1)
    ] = None,
    superbatches: Annotated[
        int | None, option("The run's total.", default=Settings.superbatches, metavar="N", min=1)
    ] = None,
    batches_per_superbatch: Annotated[
        int | None,
        option("Steps a superbatch.", default=Settings.batches_per_superbatch, metavar="N", min=1),
    ] = None,
    lr: Annotated[
        float | None, option("The learning rate, or its start.", default=Settings.lr)
    ] = None,
    lr_schedule: Annotated[
        str | None,
        option(f"One of {', '.join(LR_SCHEDULES)}. Times are superbatches.", default="constant"),
    ] = None,
    warmup: Annotated[
        int | None, option("Batches over which the rate rises.", default=0, metavar="N", min=0)
    ] = None,
    wdl: Annotated[
        float | None,
        option("The weight of the game's result, against the score.", default=Settings.wdl),
    ] = None,
    wdl_schedule: Annotated[
        str | None, option(" or ".join(WDL_SCHEDULES) + ".", default="constant")
    ] = None,
    save_rate: Annotated[
        int | None,
        option("Superbatches between checkpoints.", default=Settings.save_rate, metavar="N", min=1),
    ] = None,
    name: Annotated[
        str | None, option("Checkpoints are DIR/NAME-N.", default=Settings.name)
    ] = None,
    seed: Annotated[
        int | None, option("For the first weights and the shuffle.", default=0, metavar="N", min=0)
    ] = None,
    **network_options: object,
) -> None:
    """Train a network, and save checkpoints that hold the file for the engine.

    The default network is (768 -> 128) x 2 -> 1 with screlu, and the optimiser is bullet's AdamW.
    Under mpiexec, each process takes a part of every batch.
    """
    if distributed.is_launched() and not distributed.is_initialized():
        distributed.init_process_group()  # First, so that an error on one host ends the job.
    earlier = chess.find_checkpoints(out) if resume else []
    last = earlier[-1].folder if earlier else None
    settings, changes = settings_from(context.params, last), network_changes(context.params)
    if last:
        architecture, _ = architecture_of(last, changes)
    elif init:
        architecture = opened(init, changes).architecture
    else:
        is_bucketed = any(changes.get("king_buckets", ()))
        architecture = dataclasses.replace(chess.Architecture(factoriser=is_bucketed), **changes)
    plan, loss = settings.plan(), settings.loss(architecture)
    if threads is not None:
        treadle.set_num_threads(threads)
    treadle.manual_seed(settings.seed)
    network = chess.Network(architecture)
    try:
        network.to(device)
    except RuntimeError as error:
        raise ValueError(f"--device {device}: {str(error).partition(': ')[2]}") from None

    if settings.precision != "float32" and treadle.device(device).type != "cpu":
        raise ValueError(f"--precision {settings.precision} does not go with --device {device}")

    filtering = list(settings.rules), settings.no_filter
    batches = chess.Batches(
        open_data(data, format, *filtering),
        settings.batch_size,
        shuffle=settings.shuffle,
        seed=settings.seed,
        pool=settings.pool,
    )
    held_out = None
    if validation is not None:  # It may well be in another format than the data.
        suffix = format_suffix(validation)
        is_named = suffix != format_suffix(data[0]) and suffix in EXTENSIONS
        held_out = open_data([validation], None if is_named else format, *filtering, skips=False)
    paths = {"data": data, "out": out, "init": init, "validation": validation}
    options = {"format": format, **paths, **vars(architecture), **vars(settings)}
    chess.train(
        network,
        batches,
        out,
        plan,
        optimizer=OPTIMISERS[settings.optimiser](network),
        loss=loss,
        validation=held_out,
        init=init,
        resume=resume,
        notes={"settings": dataclasses.asdict(settings)},
        callbacks=[ConfigWriter(context, options)],
        precision=settings.precision,
    )


def plot(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="Folders that train wrote.")],
    out: Annotated[Path, Option(metavar="FILE", help="A new .png, .svg or .pdf file.")],
) -> None:
    """Plot the training and validation losses of runs side by side."""
    chess.plot_runs(runs, out)
    print(f"wrote {out}")
