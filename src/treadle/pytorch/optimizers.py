"""The steps of PyTorch's usual optimizers, made by treadle's rules on PyTorch's own state."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import treadle
from treadle.core.optimizers import Rule, _update
from treadle.core.stretch import finish_uses
from treadle.optim.adam import adam
from treadle.optim.rmsprop import rmsprop
from treadle.optim.sgd import sgd
from treadle.pytorch import memory, mirrors
from treadle.pytorch.gradients import writable
from treadle.pytorch.memory import Borrowed, Declined

Group = dict[str, Any]

_FLOATS = (torch.float32, torch.float64)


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
    written: list[Borrowed] = []
    read: list[Borrowed] = []
    work = [
        (_settings(kind, group), _operands(optimizer, group, kind.state(group), written, read))
        for group in groups
    ]
    if not written:
        return
    memory.check_apart(written + read)
    try:
        _update(kind.rule, work)
    finally:
        finish_uses(written[0].value, "an optimizer's step")
    torch.autograd.graph.increment_version([each.real() for each in written])  # type: ignore[misc]


def _settings(kind: Kind, group: Group) -> list[Any]:
    if group["differentiable"] or group.get("capturable"):
        raise Declined("its settings")
    settings = [group[name] for name in kind.rule.hyperparameters]
    for setting in settings:
        for number in setting if type(setting) is tuple or type(setting) is list else (setting,):
            if not isinstance(number, (int, float)):
                raise Declined("a setting that is not a number")
    return settings


def _operands(
    optimizer: torch.optim.Optimizer,
    group: Group,
    names: tuple[str | None, ...],
    written: list[Borrowed],
    read: list[Borrowed],
) -> list[tuple[Any, ...]]:
    """For each parameter with a gradient: itself, that gradient, and its state."""
    operands, borrow, states = [], memory.borrow, optimizer.state
    for real in group["params"]:
        if (gradient := real.grad) is None:
            continue
        parameter, grad = borrow(real), writable(gradient, read)
        data = parameter.value._data
        if (grad._data.shape, grad._data.dtype) != (data.shape, data.dtype) or (
            real.dtype not in _FLOATS
        ):
            raise Declined("a gradient of another type than its parameter")
        if id(real) not in mirrors.standings:
            mirrors.standings[id(real)] = mirrors.Standing(real)
        written.append(parameter)
        tensors: list[Any] = [parameter.value, grad]
        state = states[real] if names != (None,) else {}
        if not state:
            state.update({name: _initial(name, real) for name in _in_pytorchs_order(names)})
        for name in names:
            if name is None:
                tensors.append(None)
            else:
                written.append(buffer := borrow(state.get(name)))
                tensors.append(buffer.value)
        operands.append(tuple(tensors))
    return operands


def _in_pytorchs_order(names: tuple[str | None, ...]) -> list[str]:
    """The count comes first."""
    return sorted(filter(None, names), key="step".__ne__)


def _initial(name: str, parameter: torch.Tensor) -> torch.Tensor:
    """SGD's momentum starts as the first gradient, which is what a step from zero gives."""
    return torch.zeros((), device="cpu") if name == "step" else torch.zeros_like(parameter)
