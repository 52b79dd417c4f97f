"""`python -m treadle script.py [arguments]` runs a PyTorch program with `torch` meaning treadle."""

from __future__ import annotations

import importlib
import importlib.abc
import importlib.util
import runpy
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

USAGE = "usage: python -m treadle script.py [arguments]"


class TorchAlias(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Answers each import of `torch`, or of a module in it, with treadle's module of that name."""

    def find_spec(self, fullname: str, path: object, target: object = None) -> ModuleSpec | None:
        if fullname.partition(".")[0] != "torch":
            return None
        if importlib.util.find_spec(_counterpart(fullname)) is None:
            # Returning None would let another finder mix in a part of the real PyTorch.
            raise ModuleNotFoundError(f"treadle has no counterpart of {fullname}", name=fullname)
        return ModuleSpec(fullname, self)

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(_counterpart(module.__name__))


def _counterpart(name: str) -> str:
    return "treadle" + name.removeprefix("torch")


def main(arguments: list[str]) -> None:
    if arguments[:1] in (["-h"], ["--help"]):
        print(f"{USAGE}\n\nRuns a PyTorch program on treadle, without changing its imports.")
        return
    if not arguments:
        sys.exit(USAGE)
    script = Path(arguments[0])
    if not script.is_file():
        sys.exit(f"treadle: there is no file {str(script)!r}\n{USAGE}")
    sys.meta_path.insert(0, TorchAlias())
    sys.argv = arguments
    if not sys.flags.safe_path:
        sys.path[0] = str(script.resolve().parent)  # What `python script.py` would put there.
    runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    main(sys.argv[1:])
