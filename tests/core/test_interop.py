"""Exchange with other libraries, and running programs that were written for PyTorch."""

import subprocess
import sys

import numpy as np
import pandas
import polars
import pyarrow
import pytest
import torch

import treadle

COLUMNS = {"a": [1.0, 2.0], "b": [3.0, 4.0]}


@pytest.mark.parametrize("convert", [treadle.tensor, treadle.as_tensor])
@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (pandas.DataFrame(COLUMNS), [[1, 3], [2, 4]]),
        (pandas.Series([5, 6], index=[9, 4]), [5, 6]),
        (polars.DataFrame(COLUMNS), [[1, 3], [2, 4]]),
        (polars.Series([5, 6]), [5, 6]),
        (pyarrow.array([5, 6]), [5, 6]),
        (pyarrow.chunked_array([[5], [6]]), [5, 6]),
    ],
)
def test_frames_and_columns_become_writable_tensors(convert, data, expected):
    assert convert(data).mul_(1).tolist() == expected


def test_a_frame_of_mixed_types_needs_a_dtype():
    frame = pandas.DataFrame({"a": [0.5], "b": [True]})
    assert treadle.tensor(frame, dtype=treadle.float32).tolist() == [[0.5, 1]]
    with pytest.raises(TypeError, match="supported types"):
        treadle.tensor(frame)


def test_dlpack_shares_memory_both_ways():
    ours, theirs = treadle.zeros(2, 3), torch.zeros(2, 3)
    torch.from_dlpack(ours.t())[2, 0] = 1
    treadle.from_dlpack(theirs.t())[2, 0] = 1
    assert ours.tolist() == theirs.tolist() == [[0, 0, 1], [0, 0, 0]]


def test_arrays_with_negative_strides_are_shared():
    array = np.arange(4.0)
    treadle.from_numpy(array[::-1])[1:].mul_(2)
    assert array.tolist() == [0, 2, 4, 3]


def python(*arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)


def test_importing_loads_no_compiler():
    result = python("-c", "import sys, treadle; treadle.nn; print('llvmlite' in sys.modules)")
    assert result.stdout == "False\n"


def test_a_pytorch_script_runs_unchanged(tmp_path):
    (tmp_path / "model.py").write_text("from torch import nn\nnet = nn.Linear(2, 1)")
    (tmp_path / "train.py").write_text(
        "import sys, torch, torch.nn.functional as F, torch.backends.cudnn as cudnn\n"
        "from model import net\n"
        "cudnn.benchmark = True\n"
        "device = torch.device('cuda' if torch.cuda.is_available() else 'cpu')\n"
        "y = F.relu(net.to(device)(torch.ones(3, 2)))\n"
        "print(__name__, sys.argv[1:], type(y).__module__, F is torch.nn.functional)\n"
        "import torch.absent\n"
    )
    result = python("-m", "treadle", tmp_path / "train.py", "--help")
    assert result.stdout == "__main__ ['--help'] treadle.core.tensor True\n"
    assert "treadle has no counterpart of torch.absent" in result.stderr
    assert result.returncode == 1


def test_a_missing_script_is_named():
    result = python("-m", "treadle", "absent.py")
    assert result.returncode == 1
    assert "no file 'absent.py'" in result.stderr
