"""Modules as functions of their parameters and buffers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from treadle.core.functions.joining import stack
from treadle.core.recording import members
from treadle.core.state import is_tensor
from treadle.core.tensor import Tensor
from treadle.nn import Module

State = Mapping[str, Tensor]


def functional_call(
    module: Module,
    parameter_and_buffer_dicts: State | Sequence[State],
    args: Any = None,
    kwargs: dict[str, Any] | None = None,
    *,
    tie_weights: bool = True,
    strict: bool = False,
) -> Any:
    """Calls `module` with other tensors in place of the parameters and buffers that they name.

    The tensors come in a dict, or in several. `args` is a tuple, or else the only argument. With
    `tie_weights`, a tensor that has several names is replaced under all. With `strict`, the names
    must be exactly the module's. The module is as it was afterwards, even if the call fails.
    """
    given = _merged(parameter_and_buffer_dicts)
    owners = dict(_walk(module, ""))
    own = {prefix + name: x for prefix, owner in owners.items() for name, x in _state(owner)}
    values = _tied(given, own) if tie_weights else given
    if strict and values.keys() != own.keys():
        raise RuntimeError(
            f"functional_call: missing keys {sorted(own.keys() - values.keys())}, "
            f"unexpected keys {sorted(values.keys() - own.keys())}"
        )
    places = {}
    for path in values:
        prefix, dot, name = path.rpartition(".")
        if prefix + dot not in owners:
            raise AttributeError(f"functional_call: the module has no submodule {prefix!r}")
        attributes = vars(owners[prefix + dot])
        if attributes.get(name) is not None and not is_tensor(attributes[name]):
            raise TypeError(f"functional_call: {path!r} is not a tensor of the module")
        places[path] = attributes, name
    originals = [(x, name, name in x, x.get(name)) for x, name in places.values()]
    try:
        for path, (attributes, name) in places.items():
            attributes[name] = values[path]
        args = () if args is None else args if isinstance(args, tuple) else (args,)
        return module(*args, **kwargs or {})
    finally:
        # A module may assign to a buffer, as in `self.count = self.count + 1`.
        changed = {path: x.get(name) for path, (x, name) in places.items() if path in given}
        for attributes, name, was_there, original in originals:
            if was_there:
                attributes[name] = original
            else:
                attributes.pop(name, None)
        if isinstance(parameter_and_buffer_dicts, dict):
            parameter_and_buffer_dicts.update(changed)


def stack_module_state(models: Sequence[Module]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The parameters, and the buffers, of modules of one kind, stacked for `vmap`.

    They are copies, and the parameters are new leaves that an optimizer can train.
    """
    if not len(models):
        raise RuntimeError("stack_module_state: expected at least one module")
    if len({(type(model), model.training) for model in models}) > 1:
        raise RuntimeError(
            "stack_module_state: the modules must be of one class, and all in training mode or "
            "all in evaluation mode"
        )
    return (
        _stacked([dict(model.named_parameters()) for model in models]),
        _stacked([dict(model.named_buffers()) for model in models]),
    )


def _stacked(states: Sequence[State]) -> dict[str, Tensor]:
    stacked = {}
    if any(state.keys() != states[0].keys() for state in states):
        raise RuntimeError("stack_module_state: the modules' tensors do not have the same names")
    for name in states[0]:
        tensors = [state[name] for state in states]
        if len({x.requires_grad for x in tensors}) > 1:
            raise RuntimeError(f"stack_module_state: {name} requires grad in only some modules")
        stacked[name] = stack([x.detach() for x in tensors]).requires_grad_(
            tensors[0].requires_grad
        )
    return stacked


def _merged(given: State | Sequence[State]) -> dict[str, Tensor]:
    states = given if isinstance(given, Sequence) else [given]
    if not all(isinstance(state, Mapping) for state in states):
        raise ValueError("functional_call: expected a dict of tensors, or a list or tuple of dicts")
    counts = Counter(name for state in states for name in state)
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise ValueError(f"functional_call: {repeated} are in more than one of the dicts")
    merged = {name: x for state in states for name, x in state.items()}
    for name, x in merged.items():
        if x is not None and not is_tensor(x):
            raise TypeError(f"functional_call: {name!r} is a {type(x).__name__}, not a tensor")
    return merged


# These two read attributes through `members`, so that a compiled function guards the whole tree,
# and does so before anything in it is replaced.


def _walk(module: Module, prefix: str) -> Iterator[tuple[str, Module]]:
    yield prefix, module
    (names,) = members(module, ("_child_names",))
    for name, child in zip(names, members(module, names)):
        if child is not None:
            yield from _walk(child, f"{prefix}{name}.")


def _state(module: Module) -> list[tuple[str, Tensor]]:
    parameters, buffers = members(module, ("_parameter_names", "_buffer_names"))
    names = parameters + buffers
    return [(name, x) for name, x in zip(names, members(module, names)) if x is not None]


def _tied(given: dict[str, Tensor], own: State) -> dict[str, Tensor]:
    """`given`, and the other names of the tensors that it replaces."""
    chosen: dict[int, str] = {}
    for name, original in own.items():
        if (
            name in given
            and given[first := chosen.setdefault(id(original), name)] is not given[name]
        ):
            raise ValueError(
                f"functional_call: {first} and {name} are tied, but got different tensors; "
                "pass one, or tie_weights=False"
            )
    return given | {name: given[chosen[id(x)]] for name, x in own.items() if id(x) in chosen}
