"""Opens a `Network` from any file that holds one: a checkpoint, weights, or an export."""

from __future__ import annotations

import contextlib
import dataclasses
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from treadle.chess.architecture import Architecture
from treadle.chess.checkpoints import noted_architecture
from treadle.chess.export import (
    layout_of,
    placeholders,
    quantise,
    raw_layout,
    read_quantised,
)
from treadle.chess.features import PIECE_SQUARES
from treadle.chess.formats.faults import DataError, PathLike
from treadle.chess.formats.positions import Array
from treadle.chess.inference import architecture_of_export, architecture_of_layers
from treadle.chess.networks import Network
from treadle.chess.optimizers import CLIP
from treadle.chess.weights import (
    assign_weights,
    is_weights,
    load_weights,
    read_layers,
    read_weights,
    weights_file,
)

_EXPORTS = "quantised.bin", "raw.bin"


class Opened(NamedTuple):
    """A loaded network, and whether its architecture was inferred since the file records none."""

    network: Network
    is_assumed: bool


def load_network(path: PathLike, **given: Any) -> Network:
    """The network in a checkpoint, a `.wgts` file, a `quantised.bin` or a `raw.bin`.

    `given` are fields of `Architecture`, for what the file does not tell. Sizes are found from
    the file, and a size that fits several networks is an error.
    """
    return open_network(path, given).network


def open_network(path: PathLike, given: dict[str, Any]) -> Opened:
    """`load_network`, for a caller that reports what was assumed."""
    path = Path(path)
    source = path if is_weights(path) else _exported_from(path, given)
    if source is None:
        noted = noted_architecture(path.parent, True) if path.name in _EXPORTS else None
        return Opened(_from_export(path, vars(noted) | given if noted else given), not noted)
    architecture, is_assumed = architecture_of(source, given)
    network = Network(architecture)
    load_weights(network, source)
    return Opened(network, is_assumed)


def architecture_of(path: PathLike, given: dict[str, Any]) -> tuple[Architecture, bool]:
    """The architecture of a checkpoint or a weight file, and whether it had to be inferred."""
    path = Path(path)
    folder = path.parents[1] if path.parts[-2:] == ("optimiser_state", "weights.bin") else path
    if noted := noted_architecture(folder, is_described="hidden" in given):
        return dataclasses.replace(noted, **given), False
    return architecture_of_layers(path, read_layers(path), given), True


def _exported_from(path: Path, given: dict[str, Any]) -> Path | None:
    """The checkpoint that holds this export and its float weights, if it is in one."""
    folder = path.parent
    if path.name not in _EXPORTS:
        return None
    noted = noted_architecture(folder, is_described="hidden" in given)
    if not weights_file(folder).is_file():
        return None
    if path.name == "raw.bin":  # It lacks any factoriser, which the checkpoint has.
        return folder
    if noted is None or given.get("factoriser", noted.factoriser) != noted.factoriser:
        return None
    architecture, flat = dataclasses.replace(noted, **given), read_weights(weights_file(folder))
    with contextlib.suppress(KeyError, ValueError):
        weights = {name: flat[name].reshape(shape) for name, shape in architecture.shapes.items()}
        if architecture.factoriser:
            weights["l0f"] = flat["l0f"].reshape(PIECE_SQUARES, -1)
        if path.read_bytes() == quantise(weights, layout_of(architecture)):
            return folder
    if "hidden" not in given:
        raise DataError(
            f"{path}: this is not the usual export of the weights beside it. Use the checkpoint's "
            "folder, or describe the file with --hidden and the other options"
        )
    return None


def _from_export(path: Path, given: dict[str, Any]) -> Network:
    architecture, is_raw = architecture_of_export(path, given)
    layout = raw_layout(layout_of(architecture)) if is_raw else layout_of(architecture)
    stored = read_quantised(path, layout, placeholders(architecture))
    weights = {}
    for entry in layout:
        is_transposed = not is_raw and not entry.name.startswith("l0")
        values = stored[entry.name] / entry.scale
        weights[entry.name] = values.T if is_transposed else values
    if is_raw and any(architecture.king_buckets):
        cause = "holds no factoriser, so a network that had one is not whole; use quantised.bin"
        warnings.warn(f"{path} {cause}", stacklevel=2)
    if architecture.factoriser:
        weights["l0w"], weights["l0f"] = _factorised(weights["l0w"])
    network = Network(architecture)
    assign_weights(network, weights)
    return network


def _factorised(table: Array) -> tuple[Array, Array]:
    """Splits an exported table into buckets and a factoriser that add up to it.

    The factoriser is the middle of the buckets' range, which keeps both far from their clipping
    limits.
    """
    buckets = table.reshape(-1, PIECE_SQUARES, table.shape[1])
    shared = np.clip((buckets.min(axis=0) + buckets.max(axis=0)) / 2, -CLIP / 2, CLIP / 2)
    return (buckets - shared).reshape(table.shape), shared
