"""bfloat16 tensors, and `autocast`, against PyTorch on its own sample inputs.

The suite takes a seeded choice. `python -m tests.precision.test_samples COUNT` takes more of each.
"""

import contextlib
import random
import sys
import warnings

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

import treadle
from tests.core.test_samples import ALONG_AXES, ELEMENTWISE, READING_VALUES, REARRANGING
from tests.nn.test_op_db import ADAPTED
from tests.nn.test_op_db import NAMES as LAYERS
from tests.op_db import entries, function_named, samples_of, translate

LINEAR_ALGEBRA = [f"linalg.{name}" for name in ("inv", "solve", "det", "svdvals", "eigvalsh")]
NAMES = [*ELEMENTWISE, *ALONG_AXES, *REARRANGING, *READING_VALUES, *LINEAR_ALGEBRA]
NAMES += [f"nn.functional.{name}" for name in LAYERS]
SLOW_TO_SAMPLE = "gaussian_nll_loss", "max_pool1d", "max_pool2d", "max_pool3d", "unique"
CHOSEN = [x for x in NAMES[::2] if not x.endswith((*SLOW_TO_SAMPLE, "solve_triangular"))]

# What they are given has ties, and PyTorch leaves the order of equal values unspecified.
UNORDERED = {"argsort", "kthvalue", "sort", "topk", "median"}
NOISE = 3e-5  # What PyTorch's float32 makes of a gradient that is zero, in `layer_norm`.
STEP = 2**-7  # From one bfloat16 to the next, at most, as a share of its size.


def ours_of(value):
    if torch.is_tensor(value) and value.dtype is torch.bfloat16:
        wide = translate(value.detach().float())
        return wide.bfloat16().requires_grad_(value.requires_grad)
    return translate(value)


def results_and_gradients(library, function, args, kwargs, autocast):
    with library.autocast("cpu", enabled=autocast):
        results = tree_leaves(function(*args, **kwargs))
    outputs = [x for x in results if library.is_tensor(x) and x.requires_grad]
    inputs = [x for x in tree_leaves((args, kwargs)) if library.is_tensor(x) and x.requires_grad]
    if not outputs:
        return results
    weights = [x.new_tensor(np.arange(x.numel()) % 7 / 4 - 0.5).reshape(x.shape) for x in outputs]
    gradients = library.autograd.grad(outputs, inputs, weights, allow_unused=True)
    return results + [library.zeros_like(x) if g is None else g for g, x in zip(gradients, inputs)]


def leaves(sample, convert=lambda x: x):
    def leaf(x):
        return convert(x.detach()).clone().requires_grad_(x.requires_grad)

    arguments = (sample.input, *sample.args), sample.kwargs
    return tree_map(lambda x: leaf(x) if torch.is_tensor(x) else x, arguments)


def rounded(x):
    return x.bfloat16().float() if x.dtype in (torch.float32, torch.bfloat16) else x


def as_array(x):
    return np.asarray(x.detach().to_dense().double().numpy() if hasattr(x, "detach") else x, float)


def check(name, dtype, autocast, count):
    """Types are PyTorch's. Values are within two steps of its own, or nearer to the exact ones."""
    adapt = ADAPTED.get(name.removeprefix("nn.functional."))
    function = function_named(name) if adapt is None else adapt(function_named(name))
    for entry in entries(name):
        reference = adapt(getattr(torch.nn.functional, name.split(".")[-1])) if adapt else entry.op
        if not entry.supports_dtype(dtype, "cpu"):
            continue
        samples = samples_of(entry, dtype)
        for sample in random.Random(name).sample(samples, min(count, len(samples))):
            if name == "tensordot" and reference(*leaves(sample)[0], **sample.kwargs).numel() == 1:
                continue  # PyTorch makes it a `dot`, which autocast leaves alone.
            ours = tree_map(ours_of, leaves(sample))
            try:
                expected = results_and_gradients(torch, reference, *leaves(sample), autocast)
            except RuntimeError:
                assert autocast  # Its own casts left it operands that it has no kernel for.
                continue
            is_lowered = (
                getattr(expected[0], "dtype", None) is torch.bfloat16 if expected else False
            )
            wide = leaves(sample, rounded if is_lowered or dtype is torch.bfloat16 else lambda x: x)
            exact = results_and_gradients(torch, reference, *wide, False)
            with contextlib.suppress(NotImplementedError):
                actual = results_and_gradients(treadle, function, *ours, autocast)
                for i, triple in enumerate(zip(actual, expected, exact, strict=True)):
                    label = f"result or gradient {i} on {sample.summary()}"
                    assert_agrees(*triple, label, is_ordered=name not in UNORDERED or i == 0)


def assert_agrees(actual, expected, exact, label, is_ordered):
    if torch.is_tensor(expected):
        assert (str(actual.dtype).split(".")[1], actual.shape) == (
            str(expected.dtype).split(".")[1],
            expected.shape,
        ), label
    ours, theirs, exact = map(as_array, (actual, expected, exact))
    if not is_ordered or (torch.is_tensor(expected) and not expected.is_floating_point()):
        assert not is_ordered or np.array_equal(np.sort(ours, None), np.sort(theirs, None)), label
        return
    scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
    agrees = np.isclose(ours, theirs, 2 * STEP, STEP / 2 * scale + NOISE, equal_nan=True)
    with np.errstate(invalid="ignore"):
        is_nearer = exact.shape == ours.shape and abs(ours - exact) <= abs(theirs - exact)
    assert (agrees | is_nearer).all(), f"{label}: {ours[~agrees]} for {theirs[~agrees]}"


@pytest.mark.parametrize("name", CHOSEN)
def test_types_and_values(name, count=1):
    with warnings.catch_warnings(action="ignore"):
        check(name, torch.bfloat16, False, count)
        check(name, torch.bfloat16, True, count)
        check(name, torch.float32, True, count)


if __name__ == "__main__":
    for name in NAMES:
        try:
            test_types_and_values(name, int(sys.argv[1]))
        except Exception as error:
            print(name, repr(error))
    print(f"{len(NAMES)} functions checked")
