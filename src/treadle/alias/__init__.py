"""Making `import torch` give treadle, in this process and in those that it spawns."""

from __future__ import annotations

import contextlib
import importlib
import importlib.abc
import importlib.util
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

import treadle
from treadle.alias.version import TORCH_VERSION

_BOOTSTRAP_FOLDER = str(Path(__file__).with_name("path"))
_REPLACED = {"safetensors.torch": "treadle.alias.safetensors"}


class TorchAlias(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Answers each import of `torch`, or of a module in it, with treadle's module of that name."""

    def find_spec(self, fullname: str, path: object, target: object = None) -> ModuleSpec | None:
        if fullname.partition(".")[0] != "torch" and fullname not in _REPLACED:
            return None
        if importlib.util.find_spec(_counterpart(fullname)) is None:
            # Returning None would let another finder mix in a part of the real PyTorch.
            raise ModuleNotFoundError(f"treadle has no counterpart of {fullname}", name=fullname)
        return ModuleSpec(fullname, self, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ != "torch":
            sys.modules[module.__name__] = importlib.import_module(_counterpart(module.__name__))
            return
        # The top level is a copy, so that `treadle.__version__` stays treadle's own.
        public = {name: value for name, value in vars(treadle).items() if name[0] != "_"}
        vars(module).update(
            public,
            __all__=treadle.__all__,
            __file__=treadle.__file__,
            __getattr__=_lazy_attribute,
            __version__=TORCH_VERSION,
        )


def _lazy_attribute(name: str) -> Any:
    value = getattr(treadle, name)
    setattr(sys.modules["torch"], name, value)
    return value


def _counterpart(name: str) -> str:
    return _REPLACED.get(name) or "treadle" + name.removeprefix("torch")


def install() -> None:
    """From now on, `torch` means treadle.

    A spawned process inherits `sys.path` but no import hook, and imports the main script before
    any code of ours runs there. So the path gets a `torch.py` that calls this function again.
    """
    sys.meta_path.insert(0, TorchAlias())
    if _BOOTSTRAP_FOLDER not in sys.path:
        sys.path.insert(1, _BOOTSTRAP_FOLDER)  # Programs expect their own folder to be first.


@contextlib.contextmanager
def suggesting_pytorch() -> Iterator[None]:
    """Adds a note to an error that ends the block, if it is for something that treadle lacks."""
    try:
        yield
    except (AttributeError, ImportError) as error:
        if isinstance(error, ImportError):
            module = error.name or ""
        elif isinstance(error.obj, ModuleType):
            module = error.obj.__name__
        else:
            module = (error.obj if isinstance(error.obj, type) else type(error.obj)).__module__
        if module.partition(".")[0] in ("torch", "treadle"):
            error.add_note(
                "If PyTorch has this, run the script on PyTorch itself, sped up by treadle: "
                "python -m treadle --pytorch script.py"
            )
        raise
