"""`python -m treadle script.py [arguments]` runs a PyTorch program with `torch` meaning treadle."""

from __future__ import annotations

import runpy
import sys
from pathlib import Path

from treadle import alias

USAGE = "usage: python -m treadle script.py [arguments]"


def main(arguments: list[str]) -> None:
    if arguments[:1] in (["-h"], ["--help"]):
        print(f"{USAGE}\n\nRuns a PyTorch program on treadle, without changing its imports.")
        return
    if not arguments:
        sys.exit(USAGE)
    script = Path(arguments[0])
    if not script.is_file():
        sys.exit(f"treadle: there is no file {str(script)!r}\n{USAGE}")
    sys.argv = arguments
    if not sys.flags.safe_path:
        sys.path[0] = str(script.resolve().parent)  # What `python script.py` would put there.
    alias.install()
    runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    main(sys.argv[1:])
