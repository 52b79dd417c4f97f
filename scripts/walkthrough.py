"""Rewrites the listings of `docs/walkthrough.md` from the compiler's output for its program.

The target and the thread count are fixed, so every computer writes the same page.
"""

import re
from pathlib import Path
from unittest import mock

from treadle.compiler.cpu.target import Target
from treadle.compiler.explaining import Rehearsal
from treadle.compiler.pipeline import CpuPipeline

PAGE = Path(__file__).parents[1] / "docs" / "walkthrough.md"
TARGET = Target("x86_64-linux-gnu", "x86-64-v3", "+avx2,+fma", lanes=8, registers=16)
THREADS = 2

_PROGRAM = re.compile(r"```python\n(.*?)```", re.DOTALL)
_LISTING = re.compile(r'(```\w+ title="(\w+)"\n).*?```', re.DOTALL)
_VALUE = re.compile(r'%[\w."]+')


def regenerated(page: str) -> str:
    """The page, with each titled block of code replaced by the listing of that name."""
    listings = _listings(_PROGRAM.findall(page)[0])
    return _LISTING.sub(lambda block: f"{block[1]}{listings[block[2]]}\n```", page)


def _listings(program: str) -> dict[str, str]:
    names = {"__name__": "__main__"}
    exec(compile(program, "step.py", "exec"), names)
    steps, add_program = [], Rehearsal.add_program

    def note_record(rehearsal, stretch, *rest):
        steps.extend(stretch.step.path())
        add_program(rehearsal, stretch, *rest)

    with mock.patch.object(Rehearsal, "add_program", note_record):
        explanation = names["step"].explain(names["x"], names["y"])
    pipeline = CpuPipeline(explanation.traced, TARGET, THREADS)
    nests = str(pipeline.nests)
    _, regions = str(pipeline.schedule).split("\n", 1)  # The first line estimates the cycles.
    linker = pipeline.link()
    return {
        "record": "\n".join(step.entry.function.__name__ for step in steps),
        "graph": str(pipeline.graph),
        "nests": nests,
        "regions": regions,
        "kernel": _first_multiply_add(linker.source(linker.kernels)),
    }


def _first_multiply_add(ir: str) -> str:
    """The first fused multiply-add, after the loads and shuffles before it, numbered from 0."""
    before, call, after = ir.partition('@"llvm.fmuladd')
    block = (before + call + after.partition("\n")[0]).rpartition(":\n")[2].splitlines()
    kept = [x.strip() for x in block if re.search(r"= (load|insertelement|shufflevector|call) ", x)]
    numbers: dict[str, int] = {}
    return _VALUE.sub(lambda x: f"%{numbers.setdefault(x[0], len(numbers))}", "\n".join(kept))


if __name__ == "__main__":
    PAGE.write_text(regenerated(PAGE.read_text("utf-8")), "utf-8")
