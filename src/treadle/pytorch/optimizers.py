"""The steps of PyTorch's usual optimizers, made by treadle's rules on PyTorch's own state."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

import treadle
from treadle.compiler.program import packed
from treadle.core.execution import context
from treadle.core.stretch import finish_changes
from treadle.core.tensor import Tensor
from treadle.optim.adam import adam
from treadle.optim.rmsprop import rmsprop
from treadle.optim.sgd import sgd
from treadle.pytorch import in_place
from treadle.pytorch.memory import Declined
from treadle.pytorch.pending import Pending, own_value, with_real
from treadle.pytorch.standing import Standing, standings

Group = dict[str, Any]
Names = tuple[str | None, ...]

_STEP = "an optimizer's step"


@dataclass(frozen=True, eq=False)
class Kind:
    """`update` takes a parameter, its gradient and its buffers, and these `settings` by name.

    `state` names a group's buffers in that order, with None for one that it lacks.
    """

    update: Callable[..., None]
    settings: list[str]
    state: Callable[[Group], Names]


def _adam(*tensors: Any, beta1: float, beta2: float, **settings: Any) -> None:
    *others, step = tensors  # PyTorch counts in float32, which is too coarse for the corrections.
    count = step.to(treadle.float64, copy=True)
    settings.update(betas=(beta1, beta2), bias_correction=True, clip=None)
    adam(*others, count, **settings)  # type: ignore[call-arg]
    step.add_(1)


def _adam_state(group: Group) -> Names:
    return "exp_avg", "exp_avg_sq", "max_exp_avg_sq" if group["amsgrad"] else None, "step"


def _rmsprop_state(group: Group) -> Names:
    mean = "grad_avg" if group["centered"] else None
    return "square_avg", mean, "momentum_buffer" if group["momentum"] > 0 else None, "step"


def _sgd_state(group: Group) -> Names:
    if group["dampening"]:
        raise Declined("dampening")
    return ("momentum_buffer" if group["momentum"] else None,)


def _kind(update: Callable[..., None], settings: str, state: Callable[[Group], Names]) -> Kind:
    return Kind(update, settings.split(), state)


_ADAM = _kind(_adam, "lr eps weight_decay decoupled_weight_decay maximize beta1 beta2", _adam_state)
KINDS: dict[type, Kind] = {
    torch.optim.Adam: _ADAM,
    torch.optim.AdamW: _ADAM,
    torch.optim.RMSprop: _kind(
        rmsprop, "lr alpha eps weight_decay momentum maximize", _rmsprop_state
    ),
    torch.optim.SGD: _kind(sgd, "lr momentum dampening weight_decay nesterov maximize", _sgd_state),
}


def update(optimizer: torch.optim.Optimizer, groups: list[Group]) -> None:
    """Takes one step for these groups, and finishes it. If it declines, it has moved nothing."""
    kind = KINDS[type(optimizer)]
    if hasattr(optimizer, "grad_scale"):
        raise Declined("a gradient scaler")
    if (recorder := context.recorder) is not None:
        recorder.note_effect(_STEP)
        recorder.stretch.end(_STEP)  # The error of an earlier call must come before the update.
    floats: list[float] = []
    for group in groups:
        floats += _settings(kind, group)
    written: list[Any] = []  # Each parameter that has a gradient, and then its state.
    gradients: list[Any] = []
    layout = kind, *[_gather(optimizer, group, kind, written, gradients) for group in groups]
    if not gradients:
        return
    if Pending not in map(type, gradients):
        in_place.run(_update, layout, written + gradients, [], floats)
    elif len(arrays := _own_arrays(gradients)) == len(gradients):
        in_place.run(_update, layout, written, arrays, floats)
    else:
        in_place.run(_update, layout, written + with_real(gradients, None), [], floats)
    torch.autograd.graph.increment_version(written)


def _own_arrays(gradients: list[Any]) -> list[Any]:
    """The values of those gradients that only treadle can reach."""
    arrays = []
    for value in map(own_value, gradients):
        if value is not None:
            if value._storage.stretch.is_open:
                finish_changes(value, _STEP)
            arrays.append(packed(value._data))
    return arrays


def _update(layout: Any, tensors: list[Tensor], grads: list[Tensor], floats: Sequence[Any]) -> None:
    """Without `grads`, the gradients are the last of the `tensors`."""
    kind, *groups = layout
    grads = grads or tensors[-sum(count for _, count in groups) :]
    each_tensor, each_grad, each_float, work = iter(tensors), iter(grads), iter(floats), []
    for names, count in groups:
        settings = dict(zip(kind.settings, each_float))
        for grad in itertools.islice(each_grad, count):
            parameter = next(each_tensor)
            if grad.shape != parameter.shape or grad.dtype != parameter.dtype:
                raise Declined("a gradient of another type than its parameter")
            buffers = [name and next(each_tensor) for name in names]
            work.append(((parameter, grad, *buffers), settings))
    for operands, settings in work:
        kind.update(*operands, **settings)


def _settings(kind: Kind, group: Group) -> list[float]:
    """A flag is a float too, of which the update asks only whether it is zero."""
    if group["differentiable"] or group.get("capturable"):
        raise Declined("its settings")
    settings = list(map(group.get, kind.settings))
    if kind is _ADAM:
        settings[-2], settings[-1] = group["betas"]
    if not all(map(isinstance, settings, itertools.repeat((int, float)))):
        raise Declined("a setting that is not a number")
    return list(map(float, settings))  # type: ignore[arg-type]


def _gather(
    optimizer: Any, group: Group, kind: Kind, written: list[Any], gradients: list[Any]
) -> tuple[Names, int]:
    """Lists a group's tensors. Returns the names of its state, and its count of gradients."""
    names, before = kind.state(group), len(gradients)
    present, states = list(filter(None, names)), optimizer.state
    for real in group["params"]:
        if (gradient := real.grad) is None:
            continue
        if id(real) not in standings:
            standings[id(real)] = Standing(real)
        gradients.append(gradient)
        written.append(real)
        if present:
            if not (state := states[real]):
                if gradient.is_sparse or not real.is_cpu:
                    raise Declined("a tensor that is sparse or on another device")
                state.update({name: _initial(name, real) for name in _in_pytorchs_order(names)})
            written += map(state.get, present)
    return names, len(gradients) - before


def _in_pytorchs_order(names: Names) -> list[str]:
    """The count comes first."""
    return sorted(filter(None, names), key="step".__ne__)


def _initial(name: str, parameter: torch.Tensor) -> torch.Tensor:
    """SGD's momentum starts as the first gradient, which is what a step from zero gives."""
    return torch.zeros((), device="cpu") if name == "step" else torch.zeros_like(parameter)
