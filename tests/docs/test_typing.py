"""What a user's type checker makes of treadle."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("mypy")

ROOT = Path(__file__).parents[2]

# Users' programs have no annotations, and the manual's fragments use names from their context.
PRELUDE = """\
# mypy: allow-untyped-defs, allow-untyped-calls, allow-any-generics
# mypy: disable-error-code="name-defined,used-before-def,has-type,no-redef,import-untyped"
"""
USUAL_IMPORTS = """\
import treadle
from treadle import chess, nn, optim
from treadle.nn import functional as F
from treadle.train import Trainer, WholeSetMetric
from treadle.utils.data import DataLoader, Shared, TensorDataset, pad_csr
"""

# An `ignore` that is not needed is an error, so each one asserts that the mistake is caught.
MISTAKES_AND_TYPES = """\
from typing import assert_type
from treadle import Tensor

treadle.zeroes(3)  # type: ignore[attr-defined]
treadle.utils.date  # type: ignore[attr-defined]
x = treadle.zeros(3)
x.summ()  # type: ignore[attr-defined]
F.conv2d(x, x, strides=2)  # type: ignore[call-arg]
assert_type(F.conv2d(x, x, stride=2), Tensor)
assert_type(treadle.matmul(x, x).relu() + 1, Tensor)

model = treadle.compile(nn.Linear(2, 2))
assert_type(model.weight, nn.Parameter)
model.parameters()
model.explain(x)


@treadle.compile
def double(x: Tensor) -> Tensor:
    return 2 * x


assert_type(double(x), Tensor)
double("x")  # type: ignore[arg-type]
loader = DataLoader(TensorDataset(x), 2)
"""


def test_a_type_checker_accepts_the_manual_and_catches_mistakes(tmp_path):
    programs = {"mistakes": USUAL_IMPORTS + MISTAKES_AND_TYPES}
    for page in ROOT / "README.md", *(ROOT / "docs").glob("*.md"):
        blocks = re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)
        if not any(re.search(r"^import torch", block, re.M) for block in blocks):
            programs[f"page_{page.stem.replace('-', '_')}"] = "\n".join([USUAL_IMPORTS, *blocks])
    for name, text in programs.items():
        (tmp_path / f"{name}.py").write_text(PRELUDE + text, "utf-8")

    # From the root, it has the project's settings, and reuses the cache of `make lint`.
    command = [sys.executable, "-m", "mypy", "src", str(tmp_path)]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
