"""The ways in: `treadle.compile` and `python -m treadle --pytorch`."""

import subprocess
import sys
import types

import numpy as np
import pytest
import torch
import torch.utils.checkpoint
from torch import nn

import treadle
from tests.pytorch.training import check, network, train
from treadle.compiler.cpu.pool import thread_pool


def test_a_compiled_step_runs_natively_and_gives_ordinary_tensors():
    model = network()
    optimizer = torch.optim.Adam(model.parameters())

    @treadle.compile
    def step(array):
        optimizer.zero_grad()
        loss = model(torch.from_numpy(array)).square().mean()
        loss.backward()
        optimizer.step()
        return {"loss": loss}

    array = np.ones((2, 4), np.float32)
    with treadle.Flushes() as flushes:
        results = [step(array)["loss"] for _ in range(60)]
    assert sum(tally.native for tally in flushes.tallies.values()) > 10
    assert results[-1] < results[0]
    assert type(results[-1]) is type(model[0].weight.grad) is torch.Tensor
    assert type(model[0].weight) is nn.Parameter
    assert "took 300 PyTorch calls, and left 0" in str(step.explain(array))
    with pytest.raises(RuntimeError, match="real PyTorch"):
        treadle.compile(step.__wrapped__, fullgraph=True)(array)


def test_arrays_stay_arrays_for_a_function_of_pytorch():
    helpers = types.ModuleType("helpers")
    helpers.model = network()
    for body in "torch.from_numpy(x).sum()", "helpers.model.forward, type(x)":
        function = eval(f"lambda x: ({body})", {"torch": torch, "helpers": helpers})
        array = np.ones(4, np.float32)
        assert treadle.compile(function)(array) == function(array)


def test_a_compiled_module_trains_in_an_ordinary_loop():
    def program(prepare):
        torch.manual_seed(0)
        model = prepare(network())
        return train(model, torch.optim.SGD(model.parameters(), 0.1))

    torch.testing.assert_close(program(treadle.compile), program(lambda model: model))


def test_a_seed_repeats_a_run_exactly():
    @treadle.compile
    def program():
        torch.manual_seed(1)
        model = network(nn.Dropout())
        return train(model, torch.optim.Adam(model.parameters()), steps=30)[0]

    assert program() == program()
    assert program.explain().recorded


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere treadle keeps to its own threads")
@pytest.mark.parametrize(("ours", "theirs"), [(2, 2), (2, 3), (3, 1)])
def test_compiled_code_runs_on_pytorchs_threads(ours, theirs, monkeypatch):
    def program():
        model = nn.Sequential(nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 256))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(12):
            optimizer.zero_grad()
            model(torch.randn(256, 256)).square().mean().backward()
            optimizer.step()
        return model.state_dict()

    woken = []
    monkeypatch.setattr(thread_pool(), "wake", woken.append)
    before = treadle.get_num_threads(), torch.get_num_threads()
    treadle.set_num_threads(ours), torch.set_num_threads(theirs)
    try:
        with treadle.Flushes() as flushes:
            check(program)
        assert any(tally.native for tally in flushes.tallies.values())
        assert not woken
    finally:
        treadle.set_num_threads(before[0]), torch.set_num_threads(before[1])


def test_an_untested_release_runs_without_the_adapter(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "9.1.0")
    report = check(lambda: network()(torch.ones(4)))
    assert report.recorded == 0
    assert "not tested with PyTorch 9.1.0" in str(report)


def run_script(tmp_path, text, *options):
    (tmp_path / "script.py").write_text(text)
    command = [sys.executable, "-m", "treadle", *options, str(tmp_path / "script.py"), "--explain"]
    return subprocess.run(command, capture_output=True, text=True)


SCRIPT = """
import sys, torch
print(torch.nn.Linear(2, 2)(torch.ones(2)).sum().item() < 9, sys.argv[1:])
"""


def test_the_option_runs_a_script_on_pytorch(tmp_path):
    done = run_script(tmp_path, SCRIPT + "import torch._dynamo", "--pytorch", "--explain")
    assert (done.returncode, done.stdout) == (0, "True ['--explain']\n")
    assert "treadle took 2 PyTorch calls" in done.stderr


@pytest.mark.parametrize(
    ("line", "is_suggested"),
    [("import torch.fx", True), ("torch.ones(1).ccol_indices()", True), ("sys.missing", False)],
)
def test_the_option_is_suggested_for_what_treadle_lacks(tmp_path, line, is_suggested):
    done = run_script(tmp_path, SCRIPT + line, "--explain")
    assert done.returncode == 1
    assert "stretches ended" in done.stderr
    assert ("python -m treadle --pytorch" in done.stderr) == is_suggested


def test_treadle_alone_never_imports_pytorch():
    code = (
        "import sys, treadle; treadle.compile(abs)(treadle.ones(1)); print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
