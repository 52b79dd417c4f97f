"""`python -m treadle script.py [arguments]` runs a PyTorch program without changing it."""

from __future__ import annotations

import argparse
import contextlib
import gc
import importlib.util
import runpy
import sys
from pathlib import Path

from treadle import Flushes, alias

USAGE = "python -m treadle [--pytorch] [--explain] script.py [arguments]"
YOUNG_OBJECTS = 2000  # Python's own threshold since version 3.13.
RARER_FULL_COLLECTIONS = 5


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "treadle",
        USAGE,
        "Runs a PyTorch program on treadle, without changing its imports.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--pytorch",
        action="store_true",
        help="run it on the installed PyTorch, with its repeated work compiled by treadle",
    )
    parser.add_argument(
        "--explain",
        action="store_true",
        help="when it ends, print where it needed values and what ran as native code",
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, help="the script and its arguments")
    return parser


def _collect_less_often() -> None:
    """Spares the cycle collector most of its passes over objects that last.

    Autograd graphs and records are Python objects here, which in PyTorch the collector never sees.
    With its usual thresholds, it takes up to a quarter of a run.
    """
    gc.freeze()  # The libraries last as long as the process.
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young and max(young, YOUNG_OBJECTS), middle, old * RARER_FULL_COLLECTIONS)


def main(arguments: list[str]) -> None:
    options = _parser().parse_args(arguments)
    if not options.command:
        sys.exit(f"usage: {USAGE}")
    script = Path(options.command[0])
    if not script.is_file():
        sys.exit(f"treadle: there is no file {str(script)!r}\nusage: {USAGE}")
    if options.pytorch and importlib.util.find_spec("torch") is None:
        sys.exit("treadle: --pytorch needs PyTorch; install it, or leave the option out")
    sys.argv = options.command
    if not sys.flags.safe_path:
        sys.path[0] = str(script.resolve().parent)  # What `python script.py` would put there.

    def run() -> None:
        _collect_less_often()
        runpy.run_path(options.command[0], run_name="__main__")

    with contextlib.ExitStack() as stack:
        if options.explain:
            stack.callback(print, stack.enter_context(Flushes()), file=sys.stderr)
        if options.pytorch:
            from treadle.pytorch import Adapted

            adapted = Adapted(run)
            if options.explain:
                stack.callback(print, adapted.report, file=sys.stderr)
            adapted((), {})
        else:
            alias.install()
            with alias.suggesting_pytorch():
                run()


if __name__ == "__main__":
    main(sys.argv[1:])
