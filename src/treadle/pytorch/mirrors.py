"""treadle's stand-ins for PyTorch's tensors.

The functions here call PyTorch, so they must run under `unseen`.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from treadle.core.identity import before_altering
from treadle.core.state import tick, wrap
from treadle.core.tensor import Tensor
from treadle.pytorch.memory import CHANGE, Copy, Declined, IdleCopy
from treadle.pytorch.standing import MANY_READS, MOST_STRETCHES, Standing, standings

PASSES_FOLLOWED = 8  # A copy that no call has read in so many backward passes is idle.


class Mirror(Tensor):
    """A leaf of treadle's autograd graph, on a copy of a PyTorch tensor.

    `real` gives that tensor, and `target` the one that its gradient goes to. They differ where the
    tensor has a `grad_fn`, which a later write to it would replace.
    """

    _storage: Copy
    real: Callable[[], torch.Tensor | None]
    target: Callable[[], torch.Tensor | None]
    node: Any  # The tensor's `grad_fn`.
    standing: Standing | None
    placement: tuple[Any, ...]

    @property
    def _grad(self) -> Any:
        return arrivals[id(self)][1] if id(self) in arrivals else None

    @_grad.setter
    def _grad(self, grad: Tensor | None) -> None:
        if grad is None:
            arrivals.pop(id(self), None)
        else:
            arrivals[id(self)] = self, grad

    def follow(self, real: torch.Tensor) -> None:
        """Catches up with whatever has been done to the tensor."""
        # An assignment to `.data` changes where its elements lie, but not its version.
        if (
            placement := (real.data_ptr(), real.shape, real.stride(), real.dtype)
        ) == self.placement:
            self._storage.follow()
        else:
            storage, old = Copy(real), self._storage
            before_altering(self, CHANGE)
            storage.edited_at = old.edited_at if storage.version == old.version else tick()
            self._data, self._storage, self.placement = storage.root, storage, placement
        if real.requires_grad is not self._requires_grad:
            before_altering(self, CHANGE)
            self._requires_grad = real.requires_grad


# By the `id` of any other tensor that requires grad. Graphs hold these, and they hold the tensor.
others: weakref.WeakValueDictionary[int, Mirror] = weakref.WeakValueDictionary()
arrivals: dict[int, tuple[Mirror, Tensor]] = {}  # The gradients of the running backward pass.

# The copies that recent calls have read, by their `id`, and the mirrors on them.
_followed: dict[int, tuple[weakref.ref[Copy], weakref.ref[Mirror] | None]] = {}
_passes = 0


def copy_of(real: torch.Tensor) -> Tensor:
    """For a tensor that is to get no gradient."""
    storage = Copy(real)
    _keep_following(storage, None)
    return wrap(storage.root, storage)


def mirror_of_parameter(real: torch.Tensor) -> Mirror:
    standing = standings.get(id(real))
    if standing is None:
        standing = standings[id(real)] = Standing(real)
    if standing.refusal or standing.stretches > MOST_STRETCHES:
        raise Declined(standing.refusal or MANY_READS)
    if not real.is_leaf:
        raise Declined("a parameter with a grad_fn")
    try:
        if (mirror := standing.mirror()) is None:
            mirror = _new_mirror(real, standing.real, standing)
            standing.mirror = weakref.ref(mirror)
        else:
            mirror.follow(real)
    except Declined as refusal:  # Its dtype or its device, which seldom changes.
        standing.refusal = str(refusal)
        raise
    if not mirror._stretch.is_open and mirror._requires_grad:
        standing.stretches += 1
    if mirror._storage.used_in_pass != _passes:
        standing.held = mirror
        _keep_following(mirror._storage, mirror)
    return mirror


def mirror_of(real: torch.Tensor) -> Mirror:
    """For any other tensor that requires grad."""
    mirror = others.get(id(real))
    if mirror is None or mirror.node is not real.grad_fn:
        if mirror is not None:  # It stays for the graphs that hold it.
            others[id(mirror)] = mirror
        mirror = others[id(real)] = _new_mirror(real, lambda: real, None)
        mirror._hooks = {}  # A stretch holds a leaf only if it may have hooks.
        if mirror.node is not None:
            with torch.enable_grad():
                target = real.clone()
            mirror.target = lambda: target
    else:
        mirror.follow(real)
    _keep_following(mirror._storage, mirror)
    return mirror


def _new_mirror(real: torch.Tensor, reference: Any, standing: Standing | None) -> Mirror:
    if not real.numel():
        raise Declined("an empty tensor")
    storage = Copy(real)
    mirror: Any = wrap(storage.root, storage)
    mirror.__class__ = Mirror
    mirror.real = mirror.target = reference
    mirror.node, mirror.standing = real.grad_fn, standing
    mirror.placement = real.data_ptr(), real.shape, real.stride(), real.dtype
    mirror._requires_grad = real.requires_grad
    return mirror


def _keep_following(storage: Copy, mirror: Mirror | None) -> None:
    storage.used_in_pass = _passes
    if (number := id(storage)) not in _followed:
        storage.__class__ = Copy
        reference = weakref.ref(storage, functools.partial(_followed.pop, number))
        _followed[number] = reference, None if mirror is None else weakref.ref(mirror)


def follow_all(counts: bool = True) -> None:
    """Call this before a backward pass, which in PyTorch would read the originals as they are now.

    If it `counts` as a whole pass, copies that have long been unused become idle.
    """
    global _passes
    _passes += counts
    for reference, owner in list(_followed.values()):
        if (storage := reference()) is None:
            continue
        mirror = None if owner is None else owner()
        if mirror is not None and mirror._storage is not storage:
            mirror = None
        try:
            if mirror is not None and mirror.node is None and (real := mirror.real()) is not None:
                mirror.follow(real)
            else:
                storage.follow()
        except Declined:  # It has moved to where treadle cannot read it.
            storage.used_in_pass = -PASSES_FOLLOWED
        if _passes - storage.used_in_pass > PASSES_FOLLOWED and not storage.stretch.is_open:
            storage.__class__ = IdleCopy
            _followed.pop(id(storage), None)
            if mirror is not None and mirror.standing is not None:
                mirror.standing.held = None
