"""Every function on the GPU, with PyTorch's own samples. The stand-in takes a part of them."""

import pytest
import torch

from tests.core.test_samples import FLOATS_ONLY, READING_VALUES, REFUSALS, TRACEABLE
from tests.cuda.conftest import has_real_gpu
from tests.nn.test_op_db import ADAPTED, NAMES
from tests.op_db import DTYPES, check_samples

LAYERS = [f"nn.functional.{name}" for name in NAMES if name not in ADAPTED]
EVERY = 1 if has_real_gpu() else 9


@pytest.mark.parametrize("name", (TRACEABLE + READING_VALUES + LAYERS)[::EVERY])
def test_eager(gpu, name):
    dtypes = [torch.float32] if name in FLOATS_ONLY else DTYPES
    limit = 10 if has_real_gpu() else 1
    check_samples(name, dtypes=dtypes, refusals=REFUSALS.get(name, 0), limit=limit, device="cuda")


@pytest.mark.parametrize("name", [x for x in TRACEABLE + LAYERS if "one_hot" not in x][::EVERY])
def test_compiled(gpu, name):
    check_samples(name, compiled=True, refusals=REFUSALS.get(name, 0), device="cuda")
