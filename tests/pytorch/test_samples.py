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


def order_in_memory(tensor):
    if not isinstance(tensor, torch.Tensor) or not tensor.numel():
        return []
    axes = [axis for axis, size in enumerate(tensor.shape) if size > 1 and tensor.stride(axis)]
    return sorted(axes, key=tensor.stride)


def evaluate(function, sample, seed):
    """Operands are first made results of a recorded call, whatever their dtype.

    With a seed, some are permuted in memory, and some stay PyTorch's own.
    """
    leaves, chance = [], random.Random(seed)
    gate = torch.nn.Linear(1, 1)(torch.ones(1)).sum()

    def computed(tensor):
        if tensor.layout is not torch.strided:
            return tensor
        order = list(range(tensor.ndim))
        if seed and chance.random() < 0.7:
            channels_last = [*order[:1], *order[2:], *order[1:2]]
            order = chance.choice([channels_last, chance.sample(order, len(order))])
        stored = tensor.detach().permute(order).clone(memory_format=torch.contiguous_format)
        leaves.append(stored.requires_grad_(tensor.requires_grad))
        if not seed or chance.random() < 0.7:
            stored = torch.where(gate < 9, stored, stored)
        return stored.permute([*map(order.index, range(len(order)))])

    torch.default_generator.manual_seed(0)  # `torch.manual_seed` takes as long as the sample.
    first, args, kwargs = tree_map_only(
        torch.Tensor, computed, (sample.input, sample.args, sample.kwargs)
    )
    results = tree_leaves(function(first, *args, **kwargs))
    tracked = [x for x in results if isinstance(x, torch.Tensor) and x.requires_grad]
    if tracked:
        sum((x * torch.linspace(1, 2, x.numel()).view(x.shape)).sum() for x in tracked).backward()
    return results, len(tracked), [leaf.grad for leaf in leaves], [*map(order_in_memory, results)]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: entry.full_name)
def test_samples(entry):
    torch.manual_seed(0)
    random.seed(0)
    for dtype in torch.float32, torch.int64, torch.bool:
        if not entry.supports_dtype(dtype, "cpu"):
            continue
        is_tracked = dtype.is_floating_point and entry.supports_autograd
        samples = list(entry.sample_inputs("cpu", dtype, requires_grad=is_tracked, set_seed=False))
        random.Random(entry.name).shuffle(samples)
        for seed, sample in enumerate(samples[:LIMIT]):
            try:
                expected = evaluate(entry.op, sample, seed)
            except RuntimeError as error:  # A few of PyTorch's own kernels refuse some orders.
                assert seed and "contiguous" in str(error)
                continue
            adapted = Adapted(evaluate)
            torch.testing.assert_close(
                adapted((entry.op, sample, seed), {}),
                expected,
                rtol=1e-4,
                atol=1e-3,
                equal_nan=True,
                msg=lambda text, sample=sample: f"{text}\n{sample.summary()}",
            )
            assert adapted.report.recorded >= 2
