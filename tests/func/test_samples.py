"""A seeded choice of PyTorch's samples, for one function of each kind."""

import pytest

from tests.func.samples import check, mapped, pushed

NAMES = """
    add atan2 clamp div logaddexp pow sigmoid where xlogy amax cumprod logsumexp prod sort std topk
    norm log_softmax baddbmm einsum matmul cat diagonal expand flip repeat unfold __getitem__ gather
    index_add index_put scatter take_along_dim linalg.solve
""".split()  # noqa: SIM905
LAYERS = """
    linear embedding pad conv2d conv_transpose1d max_pool2d group_norm gelu softplus
    scaled_dot_product_attention cross_entropy binary_cross_entropy_with_logits
""".split()  # noqa: SIM905


@pytest.mark.parametrize("transform", [mapped, pushed])
@pytest.mark.parametrize("name", NAMES + [f"nn.functional.{name}" for name in LAYERS])
def test_samples(name, transform):
    assert check(name, transform, limit=4)
