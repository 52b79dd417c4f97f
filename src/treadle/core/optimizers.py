"""The two calls that every training step makes of its optimizer, and what they need of it.

They are in core so that a whole update is one entry of the record, and so that a compiled function
knows which floats are hyperparameters: those may change without running its Python.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAlias

from treadle.core.execution import at_once, context
from treadle.core.grad_mode import recording
from treadle.core.recording import Opaque, recorded
from treadle.core.sparse import SparseRows

if TYPE_CHECKING:
    from treadle.core.tensor import Tensor

Group: TypeAlias = dict[str, Any]
State: TypeAlias = dict[str, Any]
Buffers: TypeAlias = "tuple[Tensor | None, ...]"


class Rule(Opaque):
    """How an optimizer updates one parameter.

    `buffers(parameter, state, group)` gives the parameter's state as tensors, and makes those that
    are missing. Of a float in the group it may only ask whether that is zero.
    `update(parameter, grad, *buffers, **hyperparameters)` is tensor code, and takes the entries of
    the group that `hyperparameters` names. It `takes` one kind of gradient, or both.
    """

    def __init__(
        self,
        buffers: Callable[[Tensor, State, Group], Buffers],
        update: Callable[..., None],
        hyperparameters: tuple[str, ...],
        takes: Literal["dense", "sparse", "both"] = "dense",
    ) -> None:
        self.buffers, self.update, self.hyperparameters = buffers, update, hyperparameters
        self.takes = takes


class Optimizing(Protocol):
    param_groups: list[Group]

    @property
    def state(self) -> dict[Tensor, State]: ...


def parameters_of(optimizer: Optimizing) -> list[Tensor]:
    """The parameters of all its groups. Unlike reading groups, it leaves their floats free."""
    recorder = context.recorder
    if recorder is not None and recorder.journal is not None:
        recorder.journal.note_parameters(optimizer, are_shown=True)
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def drop_gradients(optimizer: Optimizing) -> None:
    """Sets the `.grad` of each parameter to None."""
    recorder = context.recorder
    journal = None if recorder is None else recorder.journal
    if journal is not None:
        journal.note_parameters(optimizer)
    for group in optimizer.param_groups:
        if journal is not None:
            journal.note_assignments(group["params"])
        for parameter in group["params"]:
            parameter._grad = None


def take_step(optimizer: Optimizing, rule: Rule) -> None:
    """Updates each parameter that has a gradient."""
    recorder = context.recorder
    if recorder is not None and recorder.journal is not None:
        work = recorder.journal.note_step(optimizer, rule)
    else:
        work = at_once(list_work, optimizer, rule)
    _update(rule, work)


def list_work(optimizer: Optimizing, rule: Rule) -> list[Any]:
    """For each group: its hyperparameters, then for each parameter the tensors of its update."""
    state, buffers, work = optimizer.state, rule.buffers, []
    wants_sparse = rule.takes == "sparse"
    for group in () if rule.takes == "both" else optimizer.param_groups:
        for parameter in group["params"]:
            if (
                type(parameter._grad) is SparseRows
            ) != wants_sparse and parameter._grad is not None:
                kind, remedy = ("dense", "Adam") if wants_sparse else ("sparse", "SparseAdam")
                name = type(optimizer).__name__
                raise RuntimeError(f"{name} does not support {kind} gradients; use {remedy}")
    for group in optimizer.param_groups:
        tensors: list[Any] = []
        for parameter in group["params"]:
            if (grad := parameter._grad) is not None:
                tensors.append((parameter, grad, *buffers(parameter, state[parameter], group)))
        work.append(([group[name] for name in rule.hyperparameters], tensors))
    return work


def first_parameter(work: Sequence[Any]) -> Tensor | None:
    """The first one in what `list_work` gave. It tells one optimizer's steps from another's."""
    return next((tensors[0][0] for _, tensors in work if tensors), None)


@recorded(may_lead=True, ends=True, floats_vary=True)
def _update(rule: Rule, work: Sequence[Any]) -> None:
    with recording(False):
        for values, tensors in work:
            hyperparameters = dict(zip(rule.hyperparameters, values))
            for operands in tensors:
                rule.update(*operands, **hyperparameters)
