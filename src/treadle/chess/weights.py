"""bullet's weight files: for each tensor a line with its name, a u64 count, and the f32 values."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import TypeAlias

import numpy as np

import treadle
from treadle import Tensor, nn
from treadle.chess.formats.base import size_of
from treadle.chess.formats.faults import DataError, PathLike
from treadle.chess.formats.positions import Array
from treadle.chess.networks import BulletLayer
from treadle.serialization import atomic_write

Weights: TypeAlias = Mapping[str, Array]

_LONGEST_NAME = 1024
_NAME_LINE = re.compile(rb"[ -~]{1,%d}\n" % _LONGEST_NAME)


def named_tensors(network: nn.Module) -> dict[str, Tensor]:
    """The network's `state_dict`, with bullet's names for the parameters of bullet's layers."""
    layers = {name for name, layer in network.named_modules() if isinstance(layer, BulletLayer)}
    named = {}
    for key, tensor in network.state_dict(keep_vars=True).items():
        owner, _, member = key.rpartition(".")
        named[owner + member if owner in layers else key] = tensor
    return named


def weights_of(network: nn.Module) -> dict[str, Array]:
    """A network's tensors as float32 arrays, under the names that weight files use."""
    return {name: as_array(tensor) for name, tensor in named_tensors(network).items()}


def as_array(tensor: Tensor) -> Array:
    return tensor.detach().cpu().float().numpy()


def read_weights(path: PathLike) -> dict[str, Array]:
    """Reads a `.wgts` file's tensors by name. They are vectors, since it records no shapes."""
    weights: dict[str, Array] = {}
    with open(path, "rb") as file:
        size = size_of(file)
        start = file.seek(0)
        while start < size or not weights:
            line = file.readline(_LONGEST_NAME + 1)
            name, count = line[:-1].decode("latin-1"), int.from_bytes(file.read(8), "little")
            end = start + len(line) + 8 + 4 * count
            if not _NAME_LINE.fullmatch(line):
                cause = "expected the name of a tensor"
            elif name in weights:
                cause = f"{name!r} appears twice"
            elif end > size:
                cause = f"the file ends inside {name!r}, which claims {count:,} values"
            elif not np.isfinite(values := np.fromfile(file, "<f4", count)).all():
                cause = f"{name!r} has a value that is not finite"
            else:
                weights[name], start = values, end
                continue
            raise DataError(f"{path}: byte {start}: {cause} (read as bullet's weights)")
    return weights


def write_weights(path: PathLike, weights: Weights) -> None:
    """Writes arrays by name as a `.wgts` file, in float32."""
    with atomic_write(path) as file:
        for name, values in sorted(weights.items()):
            if not _NAME_LINE.fullmatch(line := name.encode() + b"\n"):
                raise ValueError(f"write_weights: the name {name!r} is not one line of ASCII")
            file.write(line + values.size.to_bytes(8, "little") + values.astype("<f4").tobytes())


def fitted(path: PathLike, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A file's tensors, given the shapes and dtypes of those in `tensors` with the same names."""
    loaded = {}
    for name, values in read_weights(path).items():
        if name not in tensors:
            raise DataError(f"{path}: the network has no {name!r}, only {', '.join(tensors)}")
        if values.size != (count := tensors[name].numel()):
            raise DataError(
                f"{path}: {name!r} has {values.size:,} values, and the network's has {count:,}"
            )
        loaded[name] = treadle.tensor(values.reshape(tensors[name].shape)).to(tensors[name])
    return loaded


def load_weights(network: nn.Module, path: PathLike) -> None:
    """Loads a `.wgts` file or a checkpoint's weights. A tensor that it lacks is left alone."""
    tensors = named_tensors(network)
    with treadle.no_grad():
        for name, values in fitted(weights_file(path), tensors).items():
            tensors[name].copy_(values)


def assign_weights(network: nn.Module, weights: Weights) -> None:
    """Copies each array into the network's tensor of the same name and shape."""
    tensors = named_tensors(network)
    for name, values in weights.items():
        tensors[name].detach().copy_(treadle.tensor(values))


def save_weights(network: nn.Module, path: PathLike) -> None:
    """Writes a network's tensors as a `.wgts` file."""
    write_weights(path, weights_of(network))


def weights_file(path: PathLike) -> Path:
    """`path` itself, or the weights in it if it is a checkpoint."""
    return Path(path, "optimiser_state", "weights.bin") if Path(path).is_dir() else Path(path)


def is_weights(path: PathLike) -> bool:
    """Whether it is a checkpoint, or starts with the name of one of bullet's layers."""
    with weights_file(path).open("rb") as file:
        return Path(path).suffix == ".wgts" or bool(re.match(rb"l\d[wbft]\n", file.read(4)))


def read_layers(path: PathLike) -> dict[str, Array]:
    """A file or checkpoint of layers `l0`, `l1` and so on, with shapes found from the biases."""
    weights = read_weights(weights_file(path))
    names = weights.keys() - {"l0f", "l0t"}
    layers = [f"l{number}" for number in range(max(len(names) // 2, 2))]
    if names != {layer + part for layer in layers for part in "wb"}:
        raise DataError(f"{path}: expected l0w, l0b, l1w, l1b and so on, got {', '.join(weights)}")
    for name, values in weights.items():
        outputs = weights[name[:-1] + "b"].size
        if not values.size or not outputs or values.size % outputs:
            raise DataError(f"{path}: {name} has {values.size:,} values, for {outputs} outputs")
    return {
        name: values if name.endswith("b") else values.reshape(-1, weights[name[:-1] + "b"].size)
        for name, values in weights.items()
    }
