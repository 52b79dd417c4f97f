"""Which in-place edits make a saved tensor unfit for its gradient rule.

Tensors on one storage count their edits together, on the storage. But `x.data` counts its own, as
in PyTorch, and so does a tensor that was given other `.data`. Such a tensor has a `VersionCounter`
in its path, where its views and detached aliases inherit it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from treadle.core.state import Path, Storage
    from treadle.core.tensor import Tensor


class VersionCounter:
    __slots__ = ("edited_at",)

    def __init__(self, edited_at: int = 0) -> None:
        self.edited_at = edited_at


def version_of(tensor: Tensor) -> VersionCounter | Storage:
    """What counts the tensor's edits."""
    for step in tensor._path:
        if type(step) is VersionCounter:
            return step
    return tensor._storage


def has_own_version(tensor: Tensor) -> bool:
    return version_of(tensor) is not tensor._storage


def views_in(path: Path) -> tuple[Any, ...]:
    """A path without its counter."""
    return tuple([step for step in path if type(step) is not VersionCounter])


def share_version(tensor: Tensor, other: Tensor) -> None:
    """Makes `tensor` count its edits with `other`, which is on the same storage."""
    counters = [step for step in other._path if type(step) is VersionCounter]
    tensor._path = (*views_in(tensor._path), *counters)


def with_new_version(path: Path, edited_at: int = 0) -> Path:
    """The same views, for a tensor that counts its edits apart from all others."""
    counter = VersionCounter(edited_at)
    return (*views_in(path), counter) if path else (counter,)
