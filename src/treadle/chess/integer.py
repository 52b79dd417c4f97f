"""Evaluates a network in the usual layout as an engine does: in integers, from the file's bytes."""

from __future__ import annotations

import numpy as np

from treadle.chess.architecture import ACTIVATIONS, Architecture
from treadle.chess.boards import Boards
from treadle.chess.export import layout_of, placeholders, read_quantised
from treadle.chess.features import FeatureSet, material_bucket
from treadle.chess.formats.faults import PathLike
from treadle.chess.formats.positions import Array
from treadle.chess.networks import Network
from treadle.chess.threats import Threats
from treadle.chess.weights import Weights, weights_of


class IntegerNetwork:
    """A quantised network, evaluated with the integer arithmetic that an engine uses.

    Called on `Boards`, it gives whole centipawns for the side to move. For a win/draw/loss head
    they are the score whose sigmoid is the expected points.
    """

    def __init__(self, architecture: Architecture, stored: Weights) -> None:
        self.architecture, self.stored = architecture, stored
        self._scales = {entry.name: int(entry.scale) for entry in layout_of(architecture)}
        self._tables: dict[str, FeatureSet] = {"l0w": architecture.features}
        if architecture.threats:
            self._tables["l0t"] = Threats()

    @classmethod
    def load(cls, path: PathLike, architecture: Architecture) -> IntegerNetwork:
        """Reads an exported file of this architecture."""
        like = placeholders(architecture)
        return cls(architecture, read_quantised(path, layout_of(architecture), like))

    @classmethod
    def quantised(cls, network: Network) -> IntegerNetwork:
        """Quantises a `Network` in memory, to what `load` would give after an export."""
        weights, layout = weights_of(network), layout_of(network.architecture)
        return cls(network.architecture, {entry.name: entry.quantised(weights) for entry in layout})

    def __call__(self, boards: Boards) -> Array:
        outputs = self.outputs(boards)
        if not self.architecture.wdl_head:
            return outputs[:, 0]
        scale = self.architecture.scale
        loss, draw, win = outputs.T / scale
        half = draw - np.log(2)
        return (scale * (np.logaddexp(win, half) - np.logaddexp(loss, half))).astype(np.int64)

    def outputs(self, boards: Boards) -> Array:
        """The last layer's outputs times the scale, as integers of `(N, 1)` or `(N, 3)`."""
        architecture, qa = self.architecture, self.architecture.qa
        bucket = material_bucket(boards, architecture.output_buckets).numpy()
        x, one = self._accumulators(boards), qa  # `x / one` is what the float network has.
        for name in architecture.dense_layers:
            weights, bias = self.stored[name + "w"], self.stored[name + "b"]
            x = _floats(x, one) if _is_float(weights) else _divided(x, one // qa)
            x, power = self._activated(x, 1 if _is_float(weights) else qa, name)
            x, bias = self._layer(x, weights, bias, bucket)
            if not _is_float(weights):
                x, one = _divided(x, qa ** (power - 1)), qa * self._scales[name + "w"]
            x = (_floats(x, one) if _is_float(bias) else x) + bias
        scaled = x * architecture.scale
        return scaled.astype(np.int64) if _is_float(x) else _divided(scaled, one)

    def _accumulators(self, boards: Boards) -> Array:
        sums = np.tile(self.stored["l0b"].astype(np.int64), (len(boards), 2, 1))
        for name, features in self._tables.items():
            for slot in np.moveaxis(features(boards).numpy(), 2, 0):
                sums[slot >= 0] += self.stored[name][slot[slot >= 0]]
        return sums

    def _activated(self, x: Array, one: int, layer: str) -> tuple[Array, int]:
        """The inputs of a layer, and the power of `one` that they are scaled by."""
        if layer == "l1" and self.architecture.pairwise:
            x, power = np.multiply(*np.split(x.clip(0, one), 2, axis=-1)), 2
        else:
            is_clipped, power = ACTIVATIONS[self.architecture.activation]
            x = x.clip(0, one if is_clipped else None) ** power
        return x.reshape(len(x), self.architecture.dense_layers[layer][0]), power

    def _layer(self, x: Array, weights: Array, bias: Array, bucket: Array) -> tuple[Array, Array]:
        """The weighted sums and the biases, of each row's bucket."""
        biases = bias.reshape(self.architecture.output_buckets, -1)
        sums = np.empty((len(x), biases.shape[1]), x.dtype)
        for number, matrix in enumerate(np.split(weights, len(biases))):
            sums[bucket == number] = x[bucket == number] @ matrix.T
        return sums, biases[bucket]


def _is_float(values: Array) -> bool:
    return values.dtype.kind == "f"


def _floats(x: Array, one: int) -> Array:
    return x if _is_float(x) else x.astype(np.float32) / one


def _divided(x: Array, divisor: int) -> Array:
    """Integer division that rounds toward zero, as in C and Rust."""
    return np.sign(x) * (abs(x) // divisor)
