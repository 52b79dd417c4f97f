"""The commands that work on trained networks."""

import os
from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Argument, Context, Option

from treadle import chess
from treadle.chess.checkpoints import NOTES, noted_architecture
from treadle.chess.data.files import BULLETFORMAT, new_file
from treadle.chess.formats.positions import Array
from treadle.chess.scoring import BATCH, MOST_SCORED
from treadle.chess.weights import read_layers
from treadle.cli.chess.network_options import (
    NETWORK_OPTIONS,
    QUANTISATION_OPTIONS,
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
from treadle.cli.chess.settings import settings_from

Net = Annotated[
    Path, Argument(metavar="NET", help="A checkpoint, a quantised.bin, a raw.bin or a .wgts file.")
]


@takes(QUANTISATION_OPTIONS)
def export(
    weights: Annotated[Path, Argument(metavar="WEIGHTS", help="A checkpoint or a .wgts file.")],
    destination: Annotated[
        Path, Argument(metavar="DEST", help="The file to write. It must be new.")
    ],
    **network_options: object,
) -> None:
    """Quantise a network into the file that an engine loads, and show its layout.

    The layout is the usual one, and the sizes are found from the weights. The quantisation is a
    checkpoint's own, unless it is given.
    """
    layers = read_layers(weights)
    noted = noted_architecture(weights, is_described=True) or chess.Architecture()
    fields = vars(noted) | network_changes(network_options)
    layout = chess.usual_layout(layers, fields["qa"], fields["qb"], fields["quantisation"])
    data = chess.quantise(layers, layout)
    with new_file(destination) as file:
        file.write(data)
    print(f"wrote {len(data):,} bytes to {destination}")
    offset = 0
    for entry in layout:
        values = entry.transformed(layers)
        shape = "".join(f"[{size}]" for size in values.shape)
        print(f"  byte {offset:<10} {entry.name}  {entry.type + shape:<18} scale {entry.scale}")
        offset += values.size * entry.dtype.itemsize


@takes(NETWORK_OPTIONS)
def evaluate(
    net: Net,
    fen: Annotated[
        list[str], Argument(metavar="FEN", help="The position, or a file of FENs or EPD.")
    ],
    **network_options: object,
) -> None:
    """Print an engine's integer evaluation of each position, in centipawns for the side to move.

    An exported file does not describe itself. Outside its checkpoint, give the options that it
    was trained with; only the width and the output buckets are found from its size.
    """
    text = " ".join(fen)
    is_file = os.path.exists(text) or (len(fen) == 1 and " " not in text and text.count("/") != 7)
    blocks = list(chess.read_fens(text)) if is_file else [chess.from_fens(text)]
    if not blocks:
        raise ValueError(f"{text}: the file has no position")
    network = chess.IntegerNetwork.quantised(opened(net, network_changes(network_options)))
    for block in blocks:
        for start in range(0, len(block), BATCH):
            _print_evaluations(network, block[start : start + BATCH])


def _print_evaluations(network: chess.IntegerNetwork, positions: Array) -> None:
    boards = chess.Boards(BULLETFORMAT.pack(positions))
    if not network.architecture.wdl_head:
        print(*network(boards), sep="\n")
        return
    logits = network.outputs(boards) / network.architecture.scale
    chances = np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))
    for centipawns, (loss, draw, win) in zip(network(boards), chances):
        print(f"{centipawns}  win {win:.3f}  draw {draw:.3f}  loss {loss:.3f}")


@takes(NETWORK_OPTIONS)
def score(
    context: Context,
    net: Net,
    data: Annotated[list[Path], Argument(metavar="DATA...", help="The files to test on.")],
    limit: Annotated[int, Option(min=1, metavar="N", help="The most positions.")] = MOST_SCORED,
    format: From = None,
    no_filter: Annotated[
        bool | None, option("Use every position that has a score.", "--no-filter")
    ] = None,
    rules: Rules = None,
    wdl: Annotated[float | None, option("The weight of the game's result.", default=0.2)] = None,
    loss_power: LossPower = None,
    win_rate_model: WinRateModel = None,
    win_rate_curves: WinRateCurves = None,
    **network_options: object,
) -> None:
    """Print a network's loss on data files, as floats and as the integers that an engine uses.

    The loss and the filter are those of a checkpoint's run, unless they are given.
    """
    network = opened(net, network_changes(network_options))
    folder = (net if net.is_dir() else net.parent).resolve()
    is_ours = (folder / NOTES).is_file()
    settings = settings_from(context.params, folder if is_ours else None)
    if wdl is None:
        superbatch = folder.name.rpartition("-")[2]
        moment = int(superbatch) if is_ours and superbatch.isdecimal() else settings.superbatches
        _, wdl = settings.plan().at(moment, 0)
    files = open_data(data, format, list(settings.rules), settings.no_filter, skips=False)
    loss = settings.loss(network.architecture)
    found = chess.score(network, files, loss=loss, wdl=wdl, limit=limit)
    print(f"positions     {found.positions:,}")
    print(f"float loss    {found.float_loss:.6f}")
    print(f"integer loss  {found.integer_loss:.6f}")
    print(
        f"difference    {found.mean_difference:.1f} centipawns on average, "
        f"{found.largest_difference:.0f} at most"
    )
