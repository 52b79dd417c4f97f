"""Every function against PyTorch, on PyTorch's own sample inputs."""

# ruff: noqa: SIM905

import pytest
import torch

from tests.op_db import (
    DTYPES,
    check_call,
    check_samples,
    entries,
    function_named,
    samples_of,
    translate,
)
from treadle import Tensor

ELEMENTWISE = """
    abs acos add addcdiv addcmul asin atan atan2 atanh ceil clamp clamp_max clamp_min cos cosh
    deg2rad div erf exp exp2 expm1 floor floor_divide fmod frac lerp log log10 log1p log2 logaddexp
    logit masked_fill maximum minimum mul nan_to_num neg positive pow rad2deg reciprocal remainder
    round rsqrt sigmoid sign sin sinh sqrt square sub tan tanh trunc where xlogy
    eq ge gt le lt ne isclose isfinite isinf isnan logical_and logical_not logical_or logical_xor
    bitwise_and bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift bitwise_xor
""".split()

ALONG_AXES = """
    all amax amin any argmax argmin argsort bucketize cdist count_nonzero cumprod cumsum diff dist
    kthvalue linalg.vector_norm log_softmax logsumexp max mean median min nanmean nansum norm prod
    searchsorted softmax sort std sum sum_to_size topk var
    addmm baddbmm bmm dot einsum matmul mm mv outer tensordot
    cross quantile std_mean var_mean linalg.cholesky linalg.solve_triangular
""".split()

REARRANGING = """
    T mT atleast_1d atleast_2d broadcast_tensors broadcast_to cat chunk clone column_stack
    contiguous diag diag_embed diagonal expand expand_as flatten flip hstack meshgrid movedim
    permute ravel repeat reshape reshape_as roll select split squeeze stack t tile trace transpose
    tril triu unbind unflatten unfold unsqueeze view view_as vstack
    cartesian_prod gather index_add index_copy index_fill index_select scatter scatter_add take
    take_along_dim
""".split()

CREATING = """
    arange eye full full_like linspace logspace new_full new_zeros ones_like tril_indices
    triu_indices
""".split()

# Some of their samples have results whose shape, or whose Python value, depends on the data.
READING_VALUES = """
    __getitem__ allclose bincount equal index_put masked_select narrow nonzero repeat_interleave
    argwhere unique
""".split()

TRACEABLE = ELEMENTWISE + ALONG_AXES + REARRANGING + CREATING

# PyTorch leaves the order of equal values unspecified, and the type of a sum over nothing varies.
FLOATS_ONLY = {"argsort", "kthvalue", "sort", "sum_to_size", "topk"}

# These have hundreds of samples each.
REPETITIVE = {"linspace", "logspace", "searchsorted", "unique", "linalg.solve_triangular"}

REFUSALS = {
    "norm": 2,  # The nuclear norm.
    "arange": 12,  # Integers in fractional steps.
}


@pytest.mark.parametrize("name", TRACEABLE + READING_VALUES)
def test_eager(name):
    dtypes = [torch.float32] if name in FLOATS_ONLY else DTYPES
    limit = 60 if name in REPETITIVE else None
    check_samples(name, dtypes=dtypes, refusals=REFUSALS.get(name, 0), limit=limit)


@pytest.mark.parametrize("name", TRACEABLE)
def test_compiled(name):
    check_samples(name, compiled=True, refusals=REFUSALS.get(name, 0))


def is_foreign(value):
    """Whether `value` is of a type that treadle lacks."""
    if torch.is_tensor(value):
        return value.is_complex() or value.dtype in (torch.float16, torch.bfloat16)
    return isinstance(value, complex)


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_huge_tiny_and_undefined_values(name):
    for entry in entries(name):
        dtype = torch.float32 if entry.supports_dtype(torch.float32, "cpu") else torch.int32
        torch.manual_seed(0)
        for sample in entry.reference_inputs("cpu", dtype):
            values = (sample.input, *sample.args)
            if not any(map(is_foreign, values)):
                check_call(entry.op, function_named(name), sample)


@pytest.mark.parametrize("name", [name for name in TRACEABLE if hasattr(Tensor, f"{name}_")])
def test_in_place(name):
    def on_a_copy(x, *args, **kwargs):
        copy = x.clone()
        assert getattr(copy, f"{name}_")(*args, **kwargs) is copy
        return copy

    for entry in entries(name):
        dtype = torch.float32 if entry.supports_dtype(torch.float32, "cpu") else torch.int64
        for sample in samples_of(entry, dtype):
            if sample.broadcasts_input or "dtype" in sample.kwargs:
                continue

            def reference(x, *args, entry=entry, **kwargs):
                return entry.op(x, *args, **kwargs).to(x.dtype)

            check_call(reference, on_a_copy, sample)


def test_samples_keep_their_strides():
    original = torch.arange(24.0).view(2, 3, 4).permute(2, 0, 1)[::2]
    assert translate(original).stride() == original.stride()
