"""Memory that NumPy or DLPack can reach. It may change, or be read, without treadle knowing.

`Storage.is_exposed` is false for private memory. Otherwise it says how to tell when that ends.
"""

from __future__ import annotations

import sys
import weakref
from typing import TYPE_CHECKING, Any

import numpy as np

from treadle.core.execution import context
from treadle.core.kinds import is_bfloat16
from treadle.core.recording import note_effect
from treadle.core.state import wrap
from treadle.core.stretch import finish_uses

if TYPE_CHECKING:
    from treadle.core.tensor import Tensor

BY_REFERENCE_COUNT = "until only its tensor refers to the array that owns it"
FOR_GOOD = "someone has the bare address"
# A list means: until all the views in it, which are held weakly, have died.
MOST_VIEWS = 64


def wrap_exposed(array: Any) -> Tensor:
    """A tensor on memory that came from another library."""
    tensor = wrap(array)
    tensor._storage.is_exposed = BY_REFERENCE_COUNT
    return tensor


def expose_for_good(tensor: Tensor, cause: str) -> None:
    """Marks a tensor's memory as exposed for ever, before its address is handed out."""
    note_effect(cause)
    finish_uses(tensor, cause)
    tensor._storage.is_exposed = FOR_GOOD


def outside_view(tensor: Tensor, cause: str) -> np.ndarray:
    """A NumPy array on a tensor's own memory."""
    storage = tensor._storage
    note_effect(cause)
    finish_uses(tensor, cause)
    array = context.executor.read(tensor, cause)
    if type(storage.is_exposed) is str or array is not tensor._data:
        return array.view()
    # Views of an array that is on a buffer hold that array, so one weak reference covers them.
    if is_bfloat16(array.dtype):  # The buffer protocol has no name for it.
        view = np.asarray(array.view(np.uint16).data)
    else:
        view = np.asarray(array.data)
    alive = [earlier for earlier in storage.is_exposed or () if earlier() is not None]
    storage.is_exposed = [*alive, weakref.ref(view)] if len(alive) < MOST_VIEWS else FOR_GOOD
    return view.view(array.dtype) if is_bfloat16(array.dtype) else view


def is_at_hand(tensor: Tensor) -> bool:
    """Whether Python can look at a tensor's array without telling anyone."""
    recorder = context.recorder
    return not (tensor._storage.stretch.is_open or (recorder is not None and recorder.records_all))


def reclaim(tensor: Tensor) -> bool:
    """Makes exposed memory private again if no outside view of it is alive, and says if it is."""
    storage = tensor._storage
    if type(storage.is_exposed) is list:
        if all(view() is None for view in storage.is_exposed):
            storage.is_exposed = False
    elif storage.is_exposed is BY_REFERENCE_COUNT and _is_sole_user(tensor):
        storage.is_exposed = False
    return not storage.is_exposed


def _is_sole_user(tensor: Tensor) -> bool:
    """Every NumPy view holds the array that owns the memory, so its references can be counted."""
    storage = tensor._storage
    # Views of an array with gaps may hold that array, and not its owner.
    if type(storage.root) is not np.ndarray or not storage.root.flags.c_contiguous:
        return False
    storage.first_array = None
    owner = storage.root if storage.root.base is None else storage.root.base
    if type(owner) is not np.ndarray or not owner.flags.owndata:
        return False
    is_view = tensor._data is not storage.root and tensor._data.base is owner
    ours = 1 + (tensor._data is owner or is_view)
    return sys.getrefcount(owner) - _LOCAL_REFERENCES <= ours


def _count_local_references() -> int:
    owner = np.empty(0)
    return sys.getrefcount(owner)


_LOCAL_REFERENCES = _count_local_references()  # It depends on the version of Python.
