"""A small call that keeps coming gives what its function gives, and what PyTorch gives."""

import math

import numpy as np
import pytest
import torch

import treadle
from tests.op_db import assert_agrees, check_samples
from treadle.core import routines
from treadle.core.execution import context
from treadle.core.trees import leaves_of

REPEATS = routines.WRITTEN_AFTER + 2

# `x` and `y` are float matrices, `m` a mask of them, and `i` holds a column for each row.
WITH_ROUTINES = """
    -x; x.exp(); x ** 2; x * m; i % 3; i / 2; ~m; x.clamp(min=0); x.lerp(y, 0.25); x.sign()
    lib.where(m, x, 0.0); x.masked_fill(m, -math.inf); x.isfinite(); x.t().sqrt(); x.clone()
    x.std(); x.sum(1); x.mean(dim=0, keepdim=True); m.any(); x.max(1); x.topk(2); x.sort(0)
    x.cumsum(1); x.softmax(-1); x @ y.T; lib.triu(x, diagonal=1); lib.stack([x, y], 1)
    lib.full((2, 3), 1.5); lib.zeros(3, dtype=lib.long); lib.eye(3); lib.linspace(0, 1, 5)
    x.new_ones(()); x.view(-1); x.t().reshape(-1); x.flatten(1); x.unsqueeze(0).expand(2, -1, -1)
    x.split(2, 1); x.unbind(); x[:, 1]; x[None, ..., 1:]; x[:, i]; x[lib.arange(3), i]
    x.gather(1, i[:, None]); x.index_select(1, i); x.scatter(1, i[:, None], 7.0)
    F.one_hot(i, 4); F.cross_entropy(x, i); F.pad(x, (1, 2)); F.max_pool1d(x, 2)
    x.add_(y, alpha=2); x.t().clamp_(0, 1); x[1].zero_(); x.data.mul_(y)
    x.index_add_(1, i, y[:, :3])
    x.__setitem__(m, 0.0); x.__setitem__((slice(None), 2), i); x.__iadd__(y)
"""
LEFT_TO_THE_FUNCTION = """
    x.add_(x); x[0].sub_(x[1]); x[:, i[0]]; lib.where(m); lib.zeros(2, requires_grad=True)
    x.masked_select(m); F.batch_norm(x, y[0], y[1].abs_(), training=True)
"""


def statements(text):
    return [part.strip() for line in text.strip().splitlines() for part in line.split(";")]


def operands(lib, seed):
    rng = np.random.default_rng(seed)
    x, y = (lib.tensor(rng.normal(size=(3, 4)).astype("f4")) for _ in range(2))
    m, i = lib.tensor(rng.random((3, 4)) < 0.5), lib.tensor(rng.integers(4, size=3))
    return {"x": x, "y": y, "m": m, "i": i}


def run(statement, lib, seed):
    """The results, and then the operands."""
    tensors = operands(lib, seed)
    result = eval(statement, {"lib": lib, "F": lib.nn.functional, "math": math, **tensors})
    return [x for x in leaves_of(result) if x is not None] + list(tensors.values())


def traits(tensors):
    """All that a program can find out about them."""
    return [
        (
            (x.dtype, x.shape, x.stride(), x.requires_grad, x.detach().numpy().tobytes()),
            (x._storage.written_at > 0, x._storage.edited_at > 0) if x in set(tensors[-4:]) else (),
            [(x is y, x._storage is y._storage, x._base is y) for y in tensors],
        )
        for x in tensors
    ]


@pytest.fixture(autouse=True)
def forget_routines(monkeypatch):
    monkeypatch.setattr(routines, "_routines", {})
    monkeypatch.setattr(routines, "_counts", {})


@pytest.mark.parametrize("statement", statements(WITH_ROUTINES) + statements(LEFT_TO_THE_FUNCTION))
def test_a_repeated_call_agrees_with_the_first_and_with_pytorch(statement, monkeypatch):
    first = traits(run(statement, treadle, 0))
    for seed in range(REPEATS, -1, -1):
        results = run(statement, treadle, seed)
        for actual, expected in zip(results, run(statement, torch, seed), strict=True):
            assert_agrees(actual, expected, statement)
        last = traits(results)
        for result in results:  # That must not reach a constant of the routine.
            result.detach().numpy()[...] = 1
    assert last == first
    if statement in statements(WITH_ROUTINES):
        monkeypatch.setattr(context.numpy, "run", None)
        monkeypatch.setattr(context.numpy, "write", None)
        assert traits(run(statement, treadle, 0)) == first


@pytest.mark.parametrize("name", ["__getitem__", "cat", "diagonal", "flip", "roll", "scatter_add"])
def test_pytorchs_samples(name, monkeypatch):
    monkeypatch.setattr(routines, "WRITTEN_AFTER", 1)
    check_samples(name, dtypes=[torch.int64], limit=20)


def repeated(function, *arguments):
    return [function(*arguments) for _ in range(REPEATS)][-1]


def test_equal_arguments_of_other_types_and_signs_are_told_apart():
    made = [repeated(treadle.full, (1,), value) for value in (1, True, 1.0, 0.0, -0.0)]
    assert [x.dtype for x in made[:3]] == [treadle.int64, treadle.bool, treadle.float32]
    assert [math.copysign(1, x.item()) for x in made[3:]] == [1, -1]


def test_settings_are_followed():
    x = treadle.ones(2, 2)
    assert repeated(treadle.eye, 2).dtype is repeated(treadle.mm, x, x).dtype is treadle.float32
    with treadle.autocast("cpu"):
        assert repeated(treadle.mm, x, x).dtype is treadle.bfloat16
    treadle.set_default_dtype(treadle.float64)
    try:
        assert repeated(treadle.eye, 2).dtype is treadle.float64
    finally:
        treadle.set_default_dtype(treadle.float32)


def test_a_failed_check_raises_and_changes_nothing():
    x, weight = treadle.zeros(3), treadle.ones(3, requires_grad=True)
    repeated(x.index_add_, 0, treadle.tensor([2]), treadle.zeros(1))
    saved = x._storage.edited_at
    with pytest.raises(IndexError, match="index_add: index 3 is out of bounds"):
        x.index_add_(0, treadle.tensor([3]), treadle.ones(1))
    assert x.tolist() == [0, 0, 0] and x._storage.edited_at == saved
    product = (x * weight).sum()
    product.item()
    x.index_add_(0, treadle.tensor([2]), treadle.ones(1))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


def test_overlap_is_still_refused():
    x = treadle.ones(4)
    repeated(x[:3].add_, treadle.ones(3))
    for _ in range(REPEATS):
        with pytest.raises(RuntimeError, match="single memory location"):
            x[:3].add_(x[1:])
        with pytest.raises(RuntimeError, match="single memory location"):
            x[:1].expand(3).add_(treadle.ones(3))


def test_a_warning_comes_every_time():
    for _ in range(REPEATS):
        with pytest.warns(UserWarning, match="no dim was given"):
            treadle.nn.functional.softmax(treadle.ones(3))


def test_gradients_flow_through_a_write_to_a_view():
    for _ in range(REPEATS):
        x, weight = treadle.zeros(2, 3), treadle.ones(2, requires_grad=True)
        x[:, 1].add_(weight * 2)
        x.sum().backward()
        assert weight.grad.tolist() == [2, 2]


def test_the_memory_for_routines_is_bounded(monkeypatch):
    monkeypatch.setattr(routines, "MOST_KEYS", 8)
    for size in range(40):
        treadle.full((1,), size + 0.5)
        assert repeated(treadle.eye, size).shape == (size, size)
    assert max(len(routines._routines), len(routines._counts)) <= 8


WITH_GRADIENTS = """
    x.softmax(1); x.sigmoid() * y; x ** 3; x.max(1).values; F.layer_norm(x, (4,), y[0], y[1])
    F.cross_entropy(x, i); F.nll_loss(x, i, ignore_index=1); F.embedding(i, x.T)
"""


@pytest.mark.parametrize("statement", statements(WITH_GRADIENTS))
def test_parts_of_a_call_with_gradients_agree_with_pytorch(statement):
    def derivatives(lib, seed, create_graph):
        tensors = operands(lib, seed)
        x = tensors["x"].requires_grad_()
        result = eval(statement, {"F": lib.nn.functional, **tensors})
        (grad,) = lib.autograd.grad(result.sin().sum(), x, create_graph=create_graph)
        return [result, grad, *(lib.autograd.grad(grad.sin().sum(), x) if create_graph else ())]

    for seed in range(REPEATS + 1):
        ours, theirs = (derivatives(lib, seed, seed == REPEATS) for lib in (treadle, torch))
        for actual, expected in zip(ours, theirs, strict=True):
            assert_agrees(actual, expected, statement)


def test_a_generator_draws_the_same_numbers_by_routine():
    generator = treadle.Generator().manual_seed(3)
    parts = [treadle.rand(2, generator=generator).tolist() for _ in range(REPEATS)]
    assert parts == treadle.rand(REPEATS, 2, generator=generator.manual_seed(3)).tolist()
