"""The machine code that programs have in common, within a process and through the disk cache.

An image holds all of its own code. So on disk, an index only has to say which image has which
kernel, and a build writes two files however many kernels it has.
"""

from __future__ import annotations

import hashlib
import marshal
from collections.abc import Callable, Collection
from typing import TypeAlias, TypeVar
from weakref import WeakValueDictionary

from treadle.compiler import cache
from treadle.compiler.cpu import jit
from treadle.compiler.cpu.image import Function, Image
from treadle.compiler.cpu.target import Target

MOST_IN_MEMORY = 2048  # Kernels, of a few kilobytes each.
MOST_INDEXED = 4096

# Gives the functions that exist, of those with these digests.
Finder: TypeAlias = Callable[[Collection[bytes]], dict[bytes, Function]]
Item = TypeVar("Item")

# Each table is replaced and never changed, so threads need no lock.
_in_memory: dict[Target, dict[bytes, Function]] = {}
_loaded: WeakValueDictionary[tuple[bytes, Target], jit.Library] = WeakValueDictionary()


def image_for(description: bytes, target: Target, build: Callable[[Finder], Image]) -> Image:
    """The cached image of this description, or else one that is built from what kernels exist."""
    key = hashlib.sha256(f"{target} ".encode() + description).digest()
    if entry := cache.load(key):
        image = Image.from_bytes(entry)
    else:
        image = build(lambda digests: _find(digests, target))
        cache.save(key, image.to_bytes())
        own = dict.fromkeys(_by_digest(image), key)
        cache.save(_index_key(target), marshal.dumps(_latest(_index(target), own, MOST_INDEXED)))
    _in_memory[target] = _latest(_in_memory.get(target, {}), _by_digest(image), MOST_IN_MEMORY)
    return image


def loaded(object_code: bytes, target: Target) -> jit.Library:
    """The object in executable memory, where it stays for as long as any program holds it."""
    key = object_code, target
    return _loaded.get(key) or _loaded.setdefault(key, jit.Library([object_code], target))


def _find(digests: Collection[bytes], target: Target) -> dict[bytes, Function]:
    """The kernels with these digests that are in memory, or in an image on disk."""
    known, index = _in_memory.get(target, {}), _index(target)
    keys = dict.fromkeys(index[x] for x in digests if x in index and x not in known)
    for entry in filter(None, map(cache.load, keys)):
        known = _by_digest(Image.from_bytes(entry)) | known
    return {digest: known[digest] for digest in digests if digest in known}


def _by_digest(image: Image) -> dict[bytes, Function]:
    return {function.digest: function for function in image.functions}


def _index_key(target: Target) -> bytes:
    return f"index {target}".encode()


def _index(target: Target) -> dict[bytes, bytes]:
    """For each kernel's digest, the key of the last image that was built with it."""
    entry = cache.load(_index_key(target))
    return marshal.loads(entry) if entry else {}


def _latest(old: dict[bytes, Item], new: dict[bytes, Item], most: int) -> dict[bytes, Item]:
    """The entries of both, with the new ones last, cut to the `most` latest."""
    kept = [item for item in old.items() if item[0] not in new]
    return dict([*kept, *new.items()][-most:])
