"""Modules that hold other modules, or parameters, by position or by key."""

from __future__ import annotations

import operator
from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from typing import Any, Generic, Self, TypeVar, overload

from treadle import Tensor
from treadle.core.recording import members
from treadle.nn.modules.module import Module
from treadle.nn.parameter import Parameter

Item = TypeVar("Item")


class _Container(Module, Generic[Item]):
    """A module that holds items: as its children, unless a subclass stores them otherwise."""

    def _keys(self) -> tuple[str, ...]:
        return self._child_names

    def _store(self, key: str, item: Any) -> None:
        self.add_module(key, item)

    def __len__(self) -> int:
        return len(self._keys())


class _OfParameters(_Container[Parameter]):
    def _keys(self) -> tuple[str, ...]:
        return self._parameter_names

    def _store(self, key: str, item: Any) -> None:
        is_plain_tensor = isinstance(item, Tensor) and not isinstance(item, Parameter)
        self.register_parameter(key, Parameter(item) if is_plain_tensor else item)

    def extra_repr(self) -> str:
        shapes = {key: p if p is None else list(p.shape) for key, p in self._parameters.items()}
        return "\n".join(f"({key}): {shape}" for key, shape in shapes.items())


class _List(_Container[Item]):
    def _part(self, items: dict[str, Item]) -> Self:
        """A container of this kind for a slice."""
        return type(self)().extend(items.values())

    def _key(self, index: int) -> str:
        keys = self._keys()
        if not -len(keys) <= operator.index(index) < len(keys):
            raise IndexError(f"index {index} is out of range for {len(keys)} items")
        return keys[index]

    def _renumber(self, items: list[Item]) -> None:
        for key in self._keys():
            delattr(self, key)
        self.extend(items)

    @overload
    def __getitem__(self, index: int) -> Item: ...
    @overload
    def __getitem__(self, index: slice) -> Self: ...
    def __getitem__(self, index: int | slice) -> Item | Self:
        if isinstance(index, slice):
            return self._part(dict(self._members(self._keys()[index])))
        return members(self, (self._key(index),))[0]

    def __setitem__(self, index: int, item: Item) -> None:
        self._store(self._key(index), item)

    def __delitem__(self, index: int | slice) -> None:
        items = list(self)
        del items[index]
        self._renumber(items)

    def __iter__(self) -> Iterator[Item]:
        return iter(members(self, self._keys()))

    def __iadd__(self, items: Iterable[Item]) -> Self:
        return self.extend(items)

    def __add__(self, items: Iterable[Item]) -> Self:
        return self._part({}).extend([*self, *items])

    def append(self, item: Item) -> Self:
        """Adds an item at the end, and returns the container."""
        number = len(self)
        while str(number) in vars(self):  # A slice of a `Sequential` keeps its keys.
            number += 1
        self._store(str(number), item)
        return self

    def extend(self, items: Iterable[Item]) -> Self:
        """Adds the items at the end, and returns the container."""
        for item in list(items):
            self.append(item)
        return self

    def insert(self, index: int, item: Item) -> Self:
        """Adds an item before position `index`, and returns the container."""
        *items, item = self.append(item)  # Appending checks it before anything moves.
        items.insert(index, item)
        self._renumber(items)
        return self

    def pop(self, index: int) -> Item:
        """Removes and returns the item at `index`. The others are numbered again from 0."""
        item = self[index]
        del self[index]
        return item


class ModuleList(_List[Module]):
    """A list of modules whose parameters belong to the module that holds the list.

    A plain Python list would hide them from `parameters`, `state_dict` and `to`.
    """

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        self.extend(() if modules is None else modules)


class ParameterList(_OfParameters, _List[Parameter]):
    """A list of parameters that its owner can see. A plain tensor becomes a `Parameter`."""

    def __init__(self, values: Iterable[Any] | None = None) -> None:
        self.extend(() if values is None else values)


class Sequential(_List[Module]):
    """Passes its input through each module in turn. It takes modules, or one mapping of them.

    Examples:
        >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
        >>> model(treadle.zeros(5, 4)).shape
        treadle.Size([5, 2])
        >>> model[-1]
        Linear(in_features=8, out_features=2)
    """

    def __init__(self, *modules: Module | Mapping[str, Module]) -> None:
        named = modules[0] if len(modules) == 1 else None
        for key, module in named.items() if isinstance(named, Mapping) else enumerate(modules):
            self._store(str(key), module)

    def _part(self, items: dict[str, Module]) -> Self:
        return type(self)(items)

    def forward(self, input: Any) -> Any:
        for module in self:
            input = module(input)
        return input


class _Dict(_Container[Item]):
    def __getitem__(self, key: str) -> Item:
        if key not in self:
            raise KeyError(key)
        return members(self, (key,))[0]

    def __setitem__(self, key: str, item: Item) -> None:
        self._store(key, item)

    def __delitem__(self, key: str) -> None:
        self.pop(key)

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys())

    def __contains__(self, key: object) -> bool:
        return key in self._keys()

    def keys(self) -> KeysView[str]:
        """The keys, in order."""
        return self._members(self).keys()

    def values(self) -> ValuesView[Item]:
        """The items, in the order of their keys."""
        return self._members(self).values()

    def items(self) -> ItemsView[str, Item]:
        """Pairs of a key and its item."""
        return self._members(self).items()

    def pop(self, key: str) -> Item:
        """Removes and returns the item under `key`."""
        item = self[key]
        delattr(self, key)
        return item

    def clear(self) -> None:
        """Removes every item."""
        for key in self:
            delattr(self, key)

    def update(self, items: Mapping[str, Item] | Iterable[tuple[str, Item]]) -> None:
        """Adds or replaces items, from a mapping or from pairs of a key and an item."""
        for key, item in dict(items).items():
            self._store(key, item)


class ModuleDict(_Dict[Module]):
    """A dict of modules whose parameters belong to the module that holds the dict."""

    def __init__(self, modules: Mapping[str, Module] | None = None) -> None:
        self.update(modules or {})


class ParameterDict(_OfParameters, _Dict[Parameter]):
    """A dict of parameters that its owner can see. A plain `dict` is taken in sorted order."""

    def __init__(self, parameters: Mapping[str, Any] | None = None) -> None:
        # PyTorch sorts a plain dict, and the order of parameters is that of optimizer state.
        is_plain = type(parameters) is dict
        self.update(sorted((parameters or {}).items()) if is_plain else parameters or {})
