"""The generated programs give PyTorch's results through the adapter, random draws included."""

import inspect
import os
import types

import numpy as np
import pytest
import torch

import treadle
from tests.capture import programs
from treadle.pytorch import Adapted

# Calls that treadle does not run, and calls that reach beneath a tensor's methods.
FOREIGN = """
{a} = treadle.special.expit({b}) * {c}
{a} = treadle.fft.fft({b}).real * 0.1
{a} = treadle.utils.checkpoint.checkpoint(layer, {b}, use_reentrant=False)
{a} = layer({b}); view = {a}.t(); {a}.erfc_(); {a} = view.t() * {c}
{a} = layer({b}); inner = {a}.view(-1).exp(); {a} = autograd.grad(inner.erfc().sum(), {a})[0]
{a} = pickle.loads(pickle.dumps(layer({b}).detach()))
{a} = copy.deepcopy(layer)({b})
{a} = nn.Parameter(layer({b}).detach())
{a} = layer({b}).half().double()
{a} = treadle.func.vmap(treadle.sin)(layer({b}))
{a} = treadle.from_dlpack(layer({b}).detach()) + {c}
optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
optimizer.zero_grad(set_to_none=False)
layer.load_state_dict({{name: x * 0.5 for name, x in layer.state_dict().items()}})
{a} = layer({b}); layer.weight.detach().numpy()[0] *= 0.5
{a} = {b}.detach() * weight; treadle._foreach_mul_([weight.data], 0.5)
"""


def snapshot(value):
    if isinstance(value, torch.Tensor):
        return value.detach().clone().numpy(), value.requires_grad
    if isinstance(value, dict):
        return snapshot(list(value.items()))
    if isinstance(value, list | tuple):
        return [snapshot(item) for item in value]
    return value.copy() if isinstance(value, np.ndarray) else value


def on_pytorch():
    """The module of programs, with PyTorch wherever it says treadle."""
    module = types.ModuleType("programs")
    source = inspect.getsource(programs).replace("from treadle", "from torch")
    imports = "import copy, pickle, torch.utils.checkpoint, torch as treadle\n"
    # Which gradients a failed backward pass has already stored depends on its order.
    source = source.replace(
        "log.append(type(error))", "log.append(type(error)); optimizer.zero_grad()"
    )
    exec(source.replace("import treadle\n", imports), vars(module))
    module.snapshot, module.F = snapshot, torch.nn.functional
    module.KINDS[0] += FOREIGN.strip().splitlines()
    return module


PROGRAMS = on_pytorch()


def assert_same(ours, theirs):
    if isinstance(theirs, list | tuple):
        assert len(ours) == len(theirs)
        for pair in zip(ours, theirs):
            assert_same(*pair)
    elif isinstance(theirs, np.ndarray | float):
        np.testing.assert_allclose(ours, theirs, rtol=1e-6, atol=1e-7, strict=True)
    else:
        assert ours == theirs


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", range(int(os.environ.get("TREADLE_TEST_PROGRAMS", 24))))
def test_a_program_gives_pytorchs_results(seed):
    expected = PROGRAMS.run(seed, lambda step: step)
    treadle.set_hot_threshold(2 if seed % 8 == 0 else 30)  # The others stay in the interpreter.
    assert_same(PROGRAMS.run(seed, treadle.compile), expected)
    assert_same(Adapted(PROGRAMS.run)((seed, lambda step: step), {}), expected)
