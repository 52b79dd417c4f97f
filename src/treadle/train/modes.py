"""A model is in training mode during `fit` and in evaluation mode after it.

A layer that alone is in evaluation mode has been frozen, and stays so in this `fit` and the next.
"""

from __future__ import annotations

import weakref

from treadle import nn

# For each model that `fit` has left in evaluation mode, the names of the layers that were frozen.
_frozen: weakref.WeakKeyDictionary[nn.Module, set[str]] = weakref.WeakKeyDictionary()


def begin_training(model: nn.Module) -> None:
    frozen = _frozen.pop(model, set())
    if not model.training:
        model.train()
        for name, layer in model.named_modules():
            if name in frozen:
                layer.training = False


def end_training(model: nn.Module) -> None:
    if model.training:
        _frozen[model] = {name for name, layer in model.named_modules() if not layer.training}
    model.eval()
