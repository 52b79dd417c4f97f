"""Every function of `nn.functional` on PyTorch's own samples."""

import random

import pytest
import torch

import treadle
from tests.op_db import DTYPES, check_call, check_samples, entries, samples_of

LIBRARIES = torch, treadle

NAMES = """
    linear embedding embedding_bag one_hot pad unfold
    conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d
    avg_pool1d avg_pool2d avg_pool3d max_pool1d max_pool2d max_pool3d
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d
    adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d
    batch_norm group_norm instance_norm layer_norm local_response_norm rms_norm
    normalize cosine_similarity pairwise_distance scaled_dot_product_attention
    celu elu gelu glu hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish prelu relu relu6
    selu silu softplus softsign tanhshrink
    binary_cross_entropy binary_cross_entropy_with_logits cross_entropy gaussian_nll_loss
    huber_loss kl_div l1_loss mse_loss nll_loss smooth_l1_loss
    margin_ranking_loss triplet_margin_loss
""".split()  # noqa: SIM905


def table_first(function):
    return lambda weight, indices, **options: function(indices, weight, **options)


def without_dropout(function):
    return lambda *args, **options: function(*args, **options | {"dropout_p": 0})


# The samples put a table before its indices, and the two libraries draw different random numbers.
ADAPTED = {
    "embedding": table_first,
    "embedding_bag": table_first,
    "scaled_dot_product_attention": without_dropout,
}


# Without `num_classes`, as in half of its samples, the shape of a `one_hot` depends on values.
@pytest.mark.parametrize(
    ("name", "compiled"),
    [(name, False) for name in NAMES] + [(name, True) for name in NAMES if name != "one_hot"],
)
def test_samples(name, compiled):
    full_name = f"nn.functional.{name}"
    # In float32, PyTorch's gradient of a layer_norm over one element is 2e-5 rather than zero.
    dtypes = (torch.float64,) if name == "layer_norm" else DTYPES
    if name not in ADAPTED:
        check_samples(full_name, compiled=compiled, dtypes=dtypes)
        return
    (entry,) = entries(full_name)
    samples = samples_of(entry, torch.float32)
    random.Random(name).shuffle(samples)
    for sample in samples[: 2 if compiled else None]:
        reference, function = (ADAPTED[name](getattr(x.nn.functional, name)) for x in LIBRARIES)
        check_call(reference, function, sample, compiled=compiled)
