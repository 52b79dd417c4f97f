"""What all optimizers share: groups of parameters with their settings, and state to save."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import treadle
from treadle.core.optimizers import Group as Group
from treadle.core.optimizers import State as State
from treadle.core.optimizers import drop_gradients
from treadle.core.sparse import SparseRows
from treadle.core.tensor import Tensor

Params: TypeAlias = Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[Group]

required: Any = object()  # The default of a setting that every group must give.


class Optimizer:
    """The base class of optimizers. A subclass passes its default settings, and defines `step`.

    `params` holds tensors, pairs of a name and a tensor, or parameter groups. A group is a dict
    with its tensors under `"params"`, and any settings of its own. `param_groups` lists the groups,
    whose settings can be changed between steps, and `state` maps each parameter to a dict.

    In the built-in optimizers, `maximize=True` climbs the gradient, and `foreach` and `fused` are
    accepted but change nothing.

    Examples:
        >>> body, head = nn.Linear(4, 4), nn.Linear(4, 1)
        >>> groups = [{"params": body.parameters(), "lr": 0.01}, {"params": head.parameters()}]
        >>> [group["lr"] for group in optim.SGD(groups, lr=0.1).param_groups]
        [0.01, 0.1]
    """

    def __init__(self, params: Params, defaults: dict[str, Any]) -> None:
        if isinstance(params, Tensor):
            raise TypeError("an optimizer takes an iterable of tensors or dicts, not one tensor")
        self.defaults = defaults
        self.state: defaultdict[Tensor, State] = defaultdict(dict)
        self.param_groups: list[Group] = []
        _refuse_unordered(params)
        groups: list[Any] = list(params)
        if not groups:
            raise ValueError("optimizer got an empty parameter list")
        for group in groups if isinstance(groups[0], dict) else [{"params": groups}]:
            self.add_param_group(group)

    def add_param_group(self, param_group: Group) -> None:
        """Adds `param_group["params"]`, with the defaults for any setting that it lacks."""
        if not isinstance(param_group, dict):
            raise TypeError(f"a parameter group must be a dict, not {type(param_group).__name__}")
        given = param_group["params"]
        _refuse_unordered(given)
        params: list[Any] = [given] if isinstance(given, Tensor) else list(given)
        if params and all(isinstance(entry, tuple) for entry in params):
            param_group["param_names"] = [name for name, _ in params]
            params = [parameter for _, parameter in params]
        taken = set(map(id, self._parameters()))
        for parameter in params:
            if not isinstance(parameter, Tensor):
                raise TypeError(f"can only optimize tensors, not {type(parameter).__name__}")
            if not (parameter.is_leaf or parameter.retains_grad):
                raise ValueError("can't optimize a non-leaf Tensor")
            if id(parameter) in taken:
                raise ValueError("some parameters appear in more than one parameter group")
        param_group["params"] = params
        for name, default in self.defaults.items():
            if param_group.setdefault(name, default) is required:
                raise ValueError(f"a parameter group lacks the required setting {name!r}")
        self._check_settings(param_group)
        self.param_groups.append(param_group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates each parameter that has a gradient.

        `closure`, if given, is called first to compute the gradients, and the loss that it returns
        is returned.
        """
        raise NotImplementedError

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Sets the parameters' gradients to None, or to zeros if `set_to_none` is false."""
        if set_to_none:
            return drop_gradients(self)
        for group in self.param_groups:
            for parameter in group["params"]:
                if isinstance(grad := parameter.grad, SparseRows):
                    parameter.grad = SparseRows(grad.indices[:0], grad.rows[:0], grad.height)
                elif grad is not None:
                    parameter.grad = (grad.detach() if grad.requires_grad else grad).zero_()

    def state_dict(self) -> dict[str, Any]:
        """The settings and the state, with each parameter replaced by its position.

        The tensors are the optimizer's own and not copies, so later steps change them.
        """
        positions = {id(parameter): i for i, parameter in enumerate(self._parameters())}
        return {
            "state": {positions.get(id(key), key): dict(own) for key, own in self.state.items()},
            "param_groups": [
                {**group, "params": [positions[id(parameter)] for parameter in group["params"]]}
                for group in self.param_groups
            ],
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copies in what `state_dict` gave. If it does not fit, this raises and changes nothing."""
        saved_groups = copy.deepcopy(state_dict["param_groups"])
        saved_sizes = [len(group["params"]) for group in saved_groups]
        sizes = [len(group["params"]) for group in self.param_groups]
        if saved_sizes != sizes:
            raise ValueError(
                f"load_state_dict: the saved parameter groups have sizes {saved_sizes}, "
                f"and the optimizer's have {sizes}"
            )
        positions = [position for group in saved_groups for position in group["params"]]
        parameters = dict(zip(positions, self._parameters()))
        state = {}
        for key, saved in state_dict["state"].items():
            if key in parameters:
                state[parameters[key]] = self._restored(saved, parameters[key], key)
            else:
                state[key] = copy.deepcopy(saved)
        groups = [
            {**group, **saved, "params": group["params"]}
            for group, saved in zip(self.param_groups, saved_groups)
        ]
        for group in groups:
            self._check_settings(group)
        self.state.clear()
        self.state.update(state)
        for group, loaded in zip(self.param_groups, groups):
            group.update(loaded)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)  # Subclasses written for PyTorch extend this.

    def __repr__(self) -> str:
        lines = [f"{type(self).__name__} ("]
        for number, group in enumerate(self.param_groups):
            lines.append(f"Parameter Group {number}")
            lines += [f"    {name}: {group[name]}" for name in sorted(group) if name != "params"]
        return "\n".join([*lines, ")"])

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def _check_settings(self, group: Group) -> None:
        """Raises if the optimizer cannot work with the group's settings."""

    def _restored(self, saved: State, parameter: Tensor, position: int) -> State:
        state = copy.deepcopy(saved)
        for name, value in state.items():
            if isinstance(value, Tensor) and value.is_floating_point():
                dtype = treadle.float64 if name == "step" else parameter.dtype
                state[name] = value.to(parameter.device, dtype)
        return state


def _refuse_unordered(params: object) -> None:
    if isinstance(params, set | frozenset):
        raise TypeError("optimizer parameters need an order that is the same in each run: no sets")
