"""Loading a `state_dict`. Everything is checked before anything is changed."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from treadle import Tensor, no_grad
from treadle.core.recording import members
from treadle.nn.parameter import Parameter

if TYPE_CHECKING:
    from treadle.nn.modules.module import Module


class IncompatibleKeys(NamedTuple):
    """The keys that only the module has, and those that only the `state_dict` has."""

    missing_keys: list[str]
    unexpected_keys: list[str]

    def __repr__(self) -> str:
        if not any(self):
            return "<All keys matched successfully>"
        return f"IncompatibleKeys(missing_keys={self[0]}, unexpected_keys={self[1]})"


def own_state(module: Module) -> Iterator[tuple[str, Tensor]]:
    """What a module itself, without its children, puts in a `state_dict`."""
    names = module._parameter_names + module._buffer_names
    for name, tensor in zip(names, members(module, names)) if names else ():
        if tensor is not None and name not in module._transient_names:
            yield name, tensor


def load_state_dict(
    module: Module, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
) -> IncompatibleKeys:
    """Copies the tensors of `state_dict` into the module. If it raises, nothing has changed.

    With `assign`, the module keeps the given tensors and not copies. Unless `strict`, missing and
    unexpected keys are returned and are no error.
    """
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"load_state_dict: expected a mapping, got {type(state_dict).__name__}")
    places = {
        f"{path}.{name}" if path else name: (owner, name, tensor)
        for path, owner in module.named_modules(remove_duplicate=False)
        for name, tensor in own_state(owner)
    }
    keys = IncompatibleKeys(
        [key for key in places if key not in state_dict],
        [key for key in state_dict if key not in places],
    )
    shared = [key for key in places if key in state_dict]
    faults = [fault for key in shared if (fault := _fault(key, state_dict[key], places[key][2]))]
    for kind, listed in zip(("Missing", "Unexpected"), keys):
        if strict and listed:
            quoted = ", ".join(f'"{key}"' for key in listed)
            faults.append(f"{kind} key(s) in state_dict: {quoted}.")
    if faults:
        heading = f"Error(s) in loading state_dict for {type(module).__name__}:"
        raise RuntimeError("\n\t".join([heading, *faults]))

    moves = [(*places[key], state_dict[key]) for key in shared]
    if assign:
        adopted = [(owner, name, _like(tensor, value)) for owner, name, tensor, value in moves]
        for owner, name, value in adopted:
            setattr(owner, name, value)
    else:
        with no_grad():
            for _, _, tensor, value in moves:
                tensor.copy_(value)
    return keys


def _like(member: Tensor, value: Tensor) -> Tensor:
    return Parameter(value, member.requires_grad) if isinstance(member, Parameter) else value


def _fault(key: str, value: object, tensor: Tensor) -> str | None:
    if not isinstance(value, Tensor):
        return f'"{key}" must be a tensor, got {type(value).__name__}.'
    if value._data.shape != tensor._data.shape:
        return (
            f"size mismatch for {key}: the state_dict has shape {list(value.shape)}, "
            f"and the model {list(tensor.shape)}."
        )
    return None
