"""Each function that the adapter takes agrees with PyTorch, on PyTorch's own sample inputs."""

import os
import random

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

from treadle.pytorch import Adapted
from treadle.pytorch.calls import COUNTERPARTS

LIMIT = int(os.environ.get("TREADLE_TEST_SAMPLES", 2))
NAMES = {getattr(function, "__name__", "") for function in COUNTERPARTS}
NAMES |= {"batch_norm", "broadcast_tensors", "logsigmoid", "max_pool1d", "max_pool2d"}
NAMES |= {"adaptive_max_pool1d", "adaptive_max_pool2d", "topk"}
ENTRIES = [entry for entry in op_db if entry.name.removeprefix("nn.functional.") in NAMES]


def evaluate(function, sample):
    """Every operand is first made the result of a recorded call, whatever its dtype."""
    leaves = []
    gate = torch.nn.Linear(1, 1)(torch.ones(1)).sum()

    def computed(tensor):
        if tensor.layout is not torch.strided:
            return tensor
        leaves.append(tensor.detach().clone().requires_grad_(tensor.requires_grad))
        return torch.where(gate < 9, leaves[-1], leaves[-1])

    torch.manual_seed(0)
    first, args, kwargs = tree_map_only(
        torch.Tensor, computed, (sample.input, sample.args, sample.kwargs)
    )
    results = tree_leaves(function(first, *args, **kwargs))
    tracked = [x for x in results if isinstance(x, torch.Tensor) and x.requires_grad]
    if tracked:
        sum((x * torch.linspace(1, 2, x.numel()).view(x.shape)).sum() for x in tracked).backward()
    return results, len(tracked), [leaf.grad for leaf in leaves]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: entry.full_name)
def test_samples(entry):
    for dtype in torch.float32, torch.int64, torch.bool:
        if not entry.supports_dtype(dtype, "cpu"):
            continue
        is_tracked = dtype.is_floating_point and entry.supports_autograd
        samples = list(entry.sample_inputs("cpu", dtype, requires_grad=is_tracked))
        random.Random(entry.name).shuffle(samples)
        for sample in samples[:LIMIT]:
            adapted = Adapted(evaluate)
            torch.testing.assert_close(
                adapted((entry.op, sample), {}),
                evaluate(entry.op, sample),
                rtol=1e-4,
                atol=1e-3,
                equal_nan=True,
                msg=lambda text, sample=sample: f"{text}\n{sample.summary()}",
            )
            assert adapted.report.recorded >= 2
