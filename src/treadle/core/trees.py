"""Walks nested tuples, lists and mappings, called trees. Their other items are their leaves."""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from treadle.core.state import is_tensor

if TYPE_CHECKING:
    from treadle.core.tensor import Tensor

Predicate = Callable[[Any], bool]

MAX_CACHED_TYPES = 256
_SEQUENCES = (tuple, list)


class Leaf:
    """The base of a container that is to be taken whole, and not walked."""

    __slots__ = ()


def is_branch(tree: object) -> bool:
    """Whether it is a tuple, a list or a mapping."""
    return _is_branch_type(type(tree))


# Asking `Mapping` is slow, and `vmap` asks on every call.
_is_branch_type: Predicate = functools.lru_cache(MAX_CACHED_TYPES)(
    lambda kind: issubclass(kind, (*_SEQUENCES, Mapping)) and not issubclass(kind, Leaf)
)


def leaves_of(tree: Any) -> list[Any]:
    """The leaves, depth first."""
    leaves: list[Any] = []
    _collect((tree,), leaves)
    return leaves


def _collect(items: Iterable[Any], leaves: list[Any]) -> None:
    for item in items:
        if _is_branch_type(type(item)):
            _collect(item if isinstance(item, _SEQUENCES) else item.values(), leaves)
        else:
            leaves.append(item)


def named_leaves(tree: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """The leaves with their paths, such as `name.0.key`. A named tuple gives its fields' names."""
    if not is_branch(tree):
        yield name, tree
        return
    if isinstance(tree, Mapping):
        entries: Iterable[tuple[object, Any]] = tree.items()
    else:
        entries = zip(getattr(tree, "_fields", range(len(tree))), tree)
    for key, item in entries:
        yield from named_leaves(item, f"{name}.{key}" if name else str(key))


def map_leaves(function: Callable[[Any], Any], tree: Any, is_leaf: Predicate | None = None) -> Any:
    """The tree with what `function` gives for each leaf, and for each branch that `is_leaf`.

    A branch in which nothing changes is not copied. A changed tuple or `OrderedDict` keeps its
    class, and any other branch becomes a plain list or dict.
    """
    if not _is_branch_type(type(tree)) or (is_leaf is not None and is_leaf(tree)):
        return function(tree)
    is_sequence, is_changed, new = isinstance(tree, _SEQUENCES), False, []
    for item in tree if is_sequence else tree.values():
        # Most items are leaves, and not recursing for them is quicker.
        is_nested = _is_branch_type(type(item))
        mapped = map_leaves(function, item, is_leaf) if is_nested else function(item)
        is_changed = is_changed or mapped is not item
        new.append(mapped)
    if not is_changed:
        return tree
    if is_sequence:
        return new if isinstance(tree, list) else tuple.__new__(type(tree), new)
    return (OrderedDict if type(tree) is OrderedDict else dict)(zip(tree, new))


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    """The tree with what `function` gives for each tensor. Its other leaves stay."""
    return map_leaves(lambda leaf: function(leaf) if is_tensor(leaf) else leaf, tree)


def with_leaves(tree: Any, leaves: Iterable[Any], kind: Any = object) -> Any:
    """The tree with `leaves`, in order, in place of those of its own that are of this `kind`."""
    remaining = iter(leaves)
    return map_leaves(lambda old: next(remaining) if isinstance(old, kind) else old, tree)


def broadcast_prefix(prefix: Any, tree: Any) -> list[Any] | None:
    """What `prefix` has for each leaf of `tree`, or None if their structures differ.

    A leaf of `prefix` stands for the whole of the branch in its place.
    """
    if not is_branch(prefix):
        return [prefix] * len(leaves_of(tree))
    is_mapping = isinstance(tree, Mapping)
    if not is_branch(tree) or isinstance(prefix, Mapping) != is_mapping:
        return None
    if prefix.keys() != tree.keys() if is_mapping else len(prefix) != len(tree):
        return None
    found = []
    for key in tree if is_mapping else range(len(tree)):
        if (part := broadcast_prefix(prefix[key], tree[key])) is None:
            return None
        found += part
    return found
