"""What `torch` is under `python -m treadle`, in the script and in the processes that it starts."""

import multiprocessing
import subprocess
import sys

import pytest

import treadle
from treadle.alias.version import TORCH_VERSION


def run(tmp_path, source, *arguments):
    script = tmp_path / "script.py"
    script.write_text(source)
    command = [sys.executable, "-m", "treadle", script, *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


CHILDREN = """
import multiprocessing, sys
import torch.nn.functional as F
import torch

class Squares(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return F.relu(torch.tensor(index * index)), torch.__version__, torch.Tensor.__module__

def describe():
    return torch.Tensor.__module__

if __name__ == "__main__":
    multiprocessing.set_start_method(sys.argv[1])
    [(squares, versions, modules)] = torch.utils.data.DataLoader(Squares(), 4, num_workers=1)
    print(squares.tolist(), versions[0], modules[0])
    with multiprocessing.Pool(1) as pool:
        print(pool.apply(describe))
"""


@pytest.mark.parametrize("method", sorted({*multiprocessing.get_all_start_methods()} - {"fork"}))
def test_child_processes_get_the_alias(method, tmp_path):
    assert run(tmp_path, CHILDREN, method) == [
        f"[0, 1, 4, 9] {TORCH_VERSION} treadle.core.tensor",
        "treadle.core.tensor",
    ]


def test_each_name_has_its_own_version(tmp_path):
    source = "import torch, treadle; from torch import *; print(torch.__version__, nn.__name__)\n"
    lines = run(tmp_path, source + "print(treadle.__version__)")
    assert lines == ["2.13.0+treadle treadle.nn", treadle.__version__]


def test_the_version_compares_as_a_version():
    assert "1.9" < TORCH_VERSION < "10.0"
    assert (2, 2) <= TORCH_VERSION <= (2, 13)
    assert TORCH_VERSION > "2.2.0"
    assert TORCH_VERSION == "2.13"
    assert TORCH_VERSION != "parrots"
