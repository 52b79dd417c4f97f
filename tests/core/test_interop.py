"""Exchange with other libraries, and running programs that were written for PyTorch."""

import importlib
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


@pytest.mark.parametrize(
    "path",
    [
        "cuda.amp.autocast",
        "distributions.bernoulli.Bernoulli",
        "distributions.categorical.Categorical",
        "distributions.independent.Independent",
        "distributions.multivariate_normal.MultivariateNormal",
        "distributions.normal.Normal",
        "distributions.uniform.Uniform",
        "nn.modules.Module",
        "nn.modules.batchnorm._BatchNorm",
        "nn.modules.loss._Loss",
        "nn.modules.utils._pair",
        "optim.lr_scheduler._LRScheduler",
        "optim.optimizer.required",
        "utils.data.dataloader.DataLoader",
        "utils.data.dataloader.default_collate",
        "utils.data.dataset.Dataset",
        "utils.data.sampler.SubsetRandomSampler",
    ],
)
def test_long_paths_that_programs_import_by(path):
    module, _, name = path.rpartition(".")
    for library in ("torch", "treadle"):
        assert hasattr(importlib.import_module(f"{library}.{module}"), name)


def test_the_options_of_compile():
    assert treadle.compile(mode="reduce-overhead", fullgraph=True)(abs)(treadle.tensor(-2)) == 2
    assert treadle.compile(abs, disable=True) is abs
    with pytest.raises(TypeError, match="'speed'"):
        treadle.compile(abs, speed=11)


def test_float16_can_be_named_but_not_used():
    weight = treadle.ones(1, requires_grad=True)
    scaler = treadle.cuda.amp.GradScaler(enabled=False)
    with treadle.autocast("cpu", treadle.bfloat16, enabled=False):
        scaler.scale(weight * 2).backward()
    scaler.step(treadle.optim.SGD([weight], lr=0.25))
    assert weight.item() == 0.5
    for use in (
        lambda: treadle.autocast("cpu", treadle.float16),
        lambda: weight.to(treadle.float16),
    ):
        with pytest.raises(NotImplementedError, match="treadle has no"):
            use()
