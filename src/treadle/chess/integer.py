"""Evaluates a network in the usual layout as an engine does: in integers, from the file's bytes."""

from __future__ import annotations

import dataclasses
from pathlib import Path

import numpy as np

from treadle.chess.boards import Boards
from treadle.chess.export import QA, QB, read_quantised, unpadded_size, usual_layout
from treadle.chess.features import material_bucket
from treadle.chess.formats.faults import DataError, PathLike
from treadle.chess.formats.positions import Array
from treadle.chess.networks import WIDEST_LAYER, Architecture, Network
from treadle.chess.weights import Weights, weights_of

# For each activation: whether it stops at one, and the power that it then raises to.
_ACTIVATIONS = {"screlu": (True, 2), "crelu": (True, 1), "sqrrelu": (False, 2), "relu": (False, 1)}


class IntegerNetwork:
    """Called on `Boards`, it gives whole centipawns for the mover."""

    def __init__(self, architecture: Architecture, stored: Weights) -> None:
        self.architecture, self.stored = architecture, stored

    @classmethod
    def load(cls, path: PathLike, architecture: Architecture) -> IntegerNetwork:
        like = _placeholders(architecture)
        return cls(architecture, read_quantised(path, usual_layout(like), like))

    @classmethod
    def quantised(cls, network: Network) -> IntegerNetwork:
        """What `load` would give after an export."""
        weights = weights_of(network)
        stored = {entry.name: entry.quantised(weights) for entry in usual_layout(weights)}
        return cls(network.architecture, stored)

    def __call__(self, boards: Boards) -> Array:
        architecture = self.architecture
        features = architecture.features(boards).numpy()
        bucket = material_bucket(boards, architecture.output_buckets).numpy()
        accumulators = np.tile(self.stored["l0b"].astype(np.int64), (len(boards), 2, 1))
        for slot in np.moveaxis(features, 2, 0):
            accumulators[slot >= 0] += self.stored["l0w"][slot[slot >= 0]]
        active = self._activated(accumulators.reshape(len(boards), 2 * architecture.hidden), QA)
        total, bias = self._layer("l1", active, bucket)
        if _ACTIVATIONS[architecture.activation][1] == 2:
            total = _divided(total, QA)
        if not architecture.layers:
            return _divided((total + bias)[:, 0] * architecture.scale, QA * QB)
        x = total.astype(np.float32) / (QA * QB) + bias
        for name in list(architecture.dense_layers)[1:]:
            x = np.add(*self._layer(name, self._activated(x, 1), bucket))
        return (x[:, 0] * architecture.scale).astype(np.int64)

    def _activated(self, x: Array, one: int) -> Array:
        is_clipped, power = _ACTIVATIONS[self.architecture.activation]
        return x.clip(0, one if is_clipped else None) ** power

    def _layer(self, name: str, x: Array, bucket: Array) -> tuple[Array, Array]:
        """The weighted sums and the biases, of each row's bucket."""
        buckets = self.architecture.output_buckets
        biases = self.stored[name + "b"].reshape(buckets, -1)
        sums = (x @ self.stored[name + "w"].T).reshape(len(x), *biases.shape)
        return sums[np.arange(len(x)), bucket], biases[bucket]


def _divided(x: Array, divisor: int) -> Array:
    """Toward zero, as in C and Rust."""
    return np.sign(x) * (abs(x) // divisor)


def _placeholders(architecture: Architecture) -> Weights:
    buckets = architecture.output_buckets
    sizes = {name: (n, buckets * m) for name, (n, m) in architecture.dense_layers.items()}
    sizes["l0"] = architecture.features.inputs, architecture.hidden
    return {
        name + part: np.broadcast_to(np.float32(0), shape)
        for name, matrix in sizes.items()
        for part, shape in (("w", matrix), ("b", matrix[1:]))
    }


def infer_hidden(path: PathLike, architecture: Architecture) -> Architecture:
    """`architecture`, with the width at which its usual layout is as long as the file."""
    first, second = (
        unpadded_size(usual_layout(like), like)
        for like in (_placeholders(dataclasses.replace(architecture, hidden=n)) for n in (1, 2))
    )
    size = Path(path).stat().st_size
    more, padding = divmod(size - first, second - first)
    if not 0 <= more < WIDEST_LAYER or padding >= 64:
        raise DataError(
            f"{path}: the file ends at byte {size}, which fits no width of this kind of network"
        )
    return dataclasses.replace(architecture, hidden=1 + more)
