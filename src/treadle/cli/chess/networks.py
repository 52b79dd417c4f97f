"""The commands that work on trained networks."""

import dataclasses
from pathlib import Path
from typing import Annotated

from typer import Argument, Context

from treadle import chess
from treadle.chess.checkpoints import architecture_of, noted_architecture
from treadle.chess.data.files import new_file
from treadle.chess.integer import infer_hidden
from treadle.chess.weights import is_weights, read_layers
from treadle.cli.chess.options import (
    Activation,
    Hidden,
    KingBuckets,
    Layers,
    OutputBuckets,
    Scale,
    network_changes,
)


def export(
    weights: Annotated[Path, Argument(metavar="WEIGHTS", help="A checkpoint or a .wgts file.")],
    destination: Annotated[
        Path, Argument(metavar="DEST", help="The file to write. It must be new.")
    ],
) -> None:
    """Quantise a network into the file that an engine loads, and show its layout.

    The layout is the usual one, and the sizes are found from the weights.
    """
    layers = read_layers(weights)
    layout = chess.usual_layout(layers)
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


def evaluate(
    context: Context,
    net: Annotated[
        Path, Argument(metavar="NET", help="An exported network, a checkpoint or a .wgts file.")
    ],
    fen: Annotated[list[str], Argument(metavar="FEN", help="The position.")],
    hidden: Hidden = None,
    activation: Activation = None,
    scale: Scale = None,
    king_buckets: KingBuckets = None,
    output_buckets: OutputBuckets = None,
    layers: Layers = None,
) -> None:
    """Print an engine's integer evaluation of a position, in centipawns for the side to move.

    An exported file does not describe itself. Outside its checkpoint, give the options that it
    was trained with; only the width is found from its size.
    """
    boards, changes = chess.Boards.from_fens(" ".join(fen)), network_changes(context.params)
    if is_weights(net):
        floats = chess.Network(architecture_of(net, **changes))
        chess.load_weights(floats, net)
        network = chess.IntegerNetwork.quantised(floats)
    else:
        noted = noted_architecture(net.parent) if net.name == "quantised.bin" else None
        architecture = dataclasses.replace(noted or chess.Architecture(), **changes)
        if not noted and hidden is None:
            architecture = infer_hidden(net, architecture)
        network = chess.IntegerNetwork.load(net, architecture)
    print(network(boards)[0])
