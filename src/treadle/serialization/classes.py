"""The classes and functions that a saved module may name. Finding one imports nothing."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import treadle
from treadle import nn

_safe_globals: list[object] = []


def add_safe_globals(safe_globals: Iterable[object]) -> None:
    """Lets `load` rebuild modules of these classes without `weights_only=False`."""
    _safe_globals.extend(safe_globals)


@contextlib.contextmanager
def safe_globals(safe_globals: Iterable[object]) -> Iterator[None]:
    """`add_safe_globals`, for the length of a block."""
    added = list(safe_globals)
    add_safe_globals(added)
    try:
        yield
    finally:
        for item in added:
            _safe_globals.remove(item)


def class_name(module: nn.Module) -> str:
    """The name to save. A compiled module has that of the class that it was made from."""
    return _name(type(module))


def _name(kind: type) -> str:
    # The public path, so that moving a layer to another file does not strand users' models.
    is_built_in = kind.__module__.startswith("treadle.nn.") and hasattr(nn, kind.__qualname__)
    return f"{'treadle.nn' if is_built_in else kind.__module__}:{kind.__qualname__}"


def obstacle(kind: type) -> str | None:
    """Why attributes alone cannot rebuild a module of this class, if they cannot."""
    for base in kind.__mro__[:-1]:
        for name in "__setstate__", "__del__", "__slots__":
            if vars(base).get(name):
                return f"{base.__name__} defines {name}"
        if issubclass(base, dict | list | tuple | set):
            return f"{base.__name__} is also a container"
    return None


def find_class(name: str, weights_only: bool | None) -> type[nn.Module]:
    """The imported subclass of `Module` with this name. Of several, the one defined last."""
    kinds = [nn.Module]
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    # `compile` makes a subclass with its base's name.
    found = [kind for kind in kinds if _name(kind) == name and "__wrapped__" not in vars(kind)]
    if not found:
        raise ValueError(f"it holds a module of class {name!r}; import or define that first")
    if weights_only is not False and not any(found[-1] is safe for safe in _safe_globals):
        raise ValueError(
            f"it holds a whole module, of class {name!r}. If you trust the file to set that "
            "module's attributes, pass weights_only=False, or list the class in safe_globals"
        )
    if cause := obstacle(found[-1]):
        raise ValueError(f"its module cannot be rebuilt without running code: {cause}")
    return found[-1]


def functions() -> dict[str, Any]:
    """treadle's functions of tensors by their public names. None of them reaches a file."""
    return {
        f"{package.__name__}:{name}": value
        for package in (treadle, nn.functional)
        for name in package.__all__
        # `save`, `load` and `compile` are made on demand, and so are not among these.
        if callable(value := vars(package).get(name)) and not isinstance(value, type)
    }
