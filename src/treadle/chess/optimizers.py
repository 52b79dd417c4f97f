"""bullet's optimizers, with each tensor clipped so that it can be exported."""

from __future__ import annotations

from typing import Any

from treadle import nn, optim
from treadle.chess.export import layout_of
from treadle.chess.networks import FeatureLayer, Network
from treadle.chess.weights import named_tensors

CLIP = 1.98


def bullet_adamw(network: nn.Module) -> optim.AdamW:
    """AdamW as bullet has it: no bias correction, and weights clamped within ±1.98.

    A factoriser and its table each get half that range, since they are added. A `Network`'s limits
    are tighter where its quantised type holds less.
    """
    return optim.AdamW(_clipped(network), bias_correction=False)


def bullet_ranger(network: nn.Module) -> optim.Ranger:
    """bullet's Ranger, with the limits of `bullet_adamw`."""
    return optim.Ranger(_clipped(network))


def _clipped(network: nn.Module) -> list[dict[str, Any]]:
    limits = {id(tensor): CLIP for tensor in network.parameters()}
    if isinstance(network, Network):
        tensors = named_tensors(network)
        for entry in layout_of(network.architecture):
            limits[id(tensors[entry.name])] = min(CLIP, entry.largest)
    for layer in network.modules():
        if isinstance(layer, FeatureLayer) and layer.f is not None:
            limits[id(layer.w)] = limits[id(layer.f)] = limits[id(layer.w)] / 2
    return [{"params": [x], "clip": (-limits[id(x)], limits[id(x)])} for x in network.parameters()]
