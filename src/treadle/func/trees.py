"""Nested tuples, lists and dicts, whose other items are their leaves."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

_LISTS_AND_DICTS = (list, dict, OrderedDict)


def _is_branch(tree: Any) -> bool:
    return type(tree) in _LISTS_AND_DICTS or isinstance(tree, tuple)


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """A tree of the same structure, with what `function` gives for each leaf."""
    if not _is_branch(tree):
        return function(tree)
    if isinstance(tree, dict):
        return type(tree)({key: map_leaves(function, item) for key, item in tree.items()})
    items = [map_leaves(function, item) for item in tree]
    return items if type(tree) is list else tuple.__new__(type(tree), items)


def leaves_of(tree: Any) -> list[Any]:
    """In the order in which `map_leaves` visits them."""
    leaves: list[Any] = []
    _collect((tree,), leaves)
    return leaves


def _collect(items: Iterable[Any], leaves: list[Any]) -> None:
    for item in items:
        if isinstance(item, tuple) or type(item) in _LISTS_AND_DICTS:
            _collect(item.values() if isinstance(item, dict) else item, leaves)
        else:
            leaves.append(item)


def with_leaves(tree: Any, leaves: Iterable[Any]) -> Any:
    """A tree of the same structure that holds `leaves`."""
    remaining = iter(leaves)
    return map_leaves(lambda _: next(remaining), tree)


def matched(given: Any, tree: Any) -> list[Any] | None:
    """What `given` has for each leaf of `tree`, or None if their structures differ.

    A leaf of `given` stands for the whole of the branch in its place.
    """
    if not _is_branch(given):
        return [given] * len(leaves_of(tree))
    if not _is_branch(tree) or isinstance(given, dict) != isinstance(tree, dict):
        return None
    if given.keys() != tree.keys() if isinstance(tree, dict) else len(given) != len(tree):
        return None
    found = []
    for key in tree if isinstance(tree, dict) else range(len(tree)):
        if (part := matched(given[key], tree[key])) is None:
            return None
        found += part
    return found
