"""What a spawned process finds as `torch`. It installs the alias, and gives way to it."""

import importlib
import sys

from treadle import alias

if __name__ == "torch":
    alias.install()
    del sys.modules["torch"]
    importlib.import_module("torch")
