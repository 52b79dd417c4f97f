"""The steps of PyTorch's usual optimizers, made by treadle's rules on PyTorch's own state."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import treadle
from treadle.core.optimizers import Rule, _update
from treadle.optim.adam import adam
from treadle.optim.rmsprop import rmsprop
from treadle.optim.sgd import sgd
from treadle.pytorch import memory
from treadle.pytorch.gradients import writable
from treadle.pytorch.memory import Declined
from treadle.pytorch.standing import Standing, standings

Group = dict[str, Any]


class Kind(NamedTuple):
    """`state` names a group's buffers in the order of the `rule`, with None for one it lacks."""

    rule: Rule
    state: Callable[[Group], tuple[str | None, ...]]


def _adam(*tensors: Any, **settings: Any) -> None:
    *others, step = tensors  # PyTorch counts in float32, which is too coarse for the corrections.
    count = step.to(treadle.float64, copy=True)
    adam(*others, count, bias_correction=True, clip=None, **settings)  # type: ignore[call-arg]
    step.add_(1)


def _adam_state(group: Group) -> tuple[str | None, ...]:
    return "exp_avg", "exp_avg_sq", "max_exp_avg_sq" if group["amsgrad"] else None, "step"


def _rmsprop_state(group: Group) -> tuple[str | None, ...]:
    mean = "grad_avg" if group["centered"] else None
    return "square_avg", mean, "momentum_buffer" if group["momentum"] > 0 else None, "step"


def _sgd_state(group: Group) -> tuple[str | None, ...]:
    if group["dampening"]:
        raise Declined("dampening")
    return ("momentum_buffer" if group["momentum"] else None,)


def _kind(update: Callable[..., None], settings: str, state: Any) -> Kind:
    return Kind(Rule(lambda parameter, state, group: (), update, tuple(settings.split())), state)


_ADAM = _kind(_adam, "lr betas eps weight_decay decoupled_weight_decay maximize", _adam_state)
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
    reals: list[Any] = []  # Each parameter that has a gradient, and then its state.
    gradients: list[Any] = []
    layouts = [_gather(optimizer, group, kind, reals, gradients) for group in groups]
    if not gradients:
        return
    written = len(reals)
    grads, borrowed = writable(gradients, reals)
    each_value, each_grad, work = iter(borrowed), iter(grads), []
    for settings, names, count in layouts:
        operands = []
        for grad in itertools.islice(each_grad, count):
            parameter = next(each_value)
            if (
                grad._data.shape != parameter._data.shape
                or grad._data.dtype != parameter._data.dtype
            ):
                raise Declined("a gradient of another type than its parameter")
            operands.append((parameter, grad, *[name and next(each_value) for name in names]))
        work.append((settings, operands))
    try:
        _update(kind.rule, work)
    finally:
        memory.give_back(borrowed[:1], reals, "an optimizer's step")
    torch.autograd.graph.increment_version(reals[:written])


def _settings(kind: Kind, group: Group) -> list[Any]:
    if group["differentiable"] or group.get("capturable"):
        raise Declined("its settings")
    settings = [group[name] for name in kind.rule.hyperparameters]
    for setting in settings:
        for number in setting if type(setting) is tuple or type(setting) is list else (setting,):
            if not isinstance(number, (int, float)):
                raise Declined("a setting that is not a number")
    return settings


def _gather(
    optimizer: Any, group: Group, kind: Kind, reals: list[Any], gradients: list[Any]
) -> tuple[list[Any], tuple[str | None, ...], int]:
    """Lists a group's tensors. Returns its settings, the names of its state, and its count."""
    settings, names, before = _settings(kind, group), kind.state(group), len(gradients)
    present, states = [name for name in names if name], optimizer.state
    for real in group["params"]:
        if (gradient := real.grad) is None:
            continue
        if id(real) not in standings:
            standings[id(real)] = Standing(real)
        gradients.append(gradient)
        reals.append(real)
        if present:
            if not (state := states[real]):
                if gradient.is_sparse or not real.is_cpu:
                    raise Declined("a tensor that is sparse or on another device")
                state.update({name: _initial(name, real) for name in _in_pytorchs_order(names)})
            reals += map(state.get, present)
    return settings, names, len(gradients) - before


def _in_pytorchs_order(names: tuple[str | None, ...]) -> list[str]:
    """The count comes first."""
    return sorted(filter(None, names), key="step".__ne__)


def _initial(name: str, parameter: torch.Tensor) -> torch.Tensor:
    """SGD's momentum starts as the first gradient, which is what a step from zero gives."""
    return torch.zeros((), device="cpu") if name == "step" else torch.zeros_like(parameter)
