"""Sparse gradients, and the optimizers that touch only the rows that were looked up."""

import tracemalloc

import numpy as np
import pytest
import torch

import treadle
from tests.modes import assert_never_retraced, eager_and_compiled
from treadle import nn, optim


def training_step(table, optimizer):
    def step(indices):
        optimizer.zero_grad()
        table(indices).sum().backward()
        optimizer.step()

    return step


@eager_and_compiled
@pytest.mark.parametrize(
    ("name", "expected"), [("Adam", [0.8330, 0.9256]), ("SparseAdam", [0.9, 0.9256])]
)
def test_only_sparse_adam_skips_idle_rows(name, expected, prepare):
    table = nn.Embedding(2, 1, sparse=name == "SparseAdam")
    nn.init.ones_(table.weight)
    step = prepare(training_step(table, getattr(optim, name)(table.parameters(), lr=0.1)))
    step(treadle.tensor([0]))
    step(treadle.tensor([1]))
    assert table.weight.flatten().tolist() == pytest.approx(expected, abs=1e-4)


@eager_and_compiled
@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SparseAdam", {"eps": 0.01}),
        ("SGD", {}),
        ("SGD", {"momentum": 0.5}),
        ("Adagrad", {"lr_decay": 0.1}),
    ],
)
def test_trajectories_match_pytorch(name, options, prepare):
    def trajectory(library, prepare):
        random = np.random.default_rng(0)
        weight = library.tensor(random.normal(size=(23, 3)), requires_grad=True)
        optimizer = getattr(library.optim, name)([weight], lr=0.05, **options)
        functional = library.nn.functional

        @prepare
        def step(indices):
            optimizer.zero_grad()
            rows = functional.embedding(indices, weight, padding_idx=2, sparse=True)
            bags = functional.embedding_bag(indices, weight, mode="mean", sparse=True)
            (rows.sin().sum() + bags.square().sum()).backward()
            optimizer.step()

        for indices in random.integers(23, size=(50, 3, 4)):
            step(library.tensor(indices))
            yield weight.tolist()
        assert_never_retraced(step)

    expected = list(trajectory(torch, lambda step: step))
    np.testing.assert_allclose(list(trajectory(treadle, prepare)), expected, atol=1e-10)


@eager_and_compiled
def test_a_step_allocates_nothing_the_size_of_the_table(prepare):
    table = nn.Embedding(100_000, 8, sparse=True)
    step = prepare(training_step(table, optim.SparseAdam(table.parameters())))
    indices = treadle.tensor([5, 99_999, 5])
    step(indices)
    step(indices)
    tracemalloc.start()
    step(indices)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100_000


def test_sparse_gradients_add_up_with_each_other_and_with_dense_ones():
    table = nn.Embedding(3, 1, sparse=True)
    indices = treadle.tensor([2, 0, 2])
    for _ in range(2):
        table(indices).sum().backward()
    indices.zero_()
    assert table.weight.grad.is_sparse
    assert table.weight.grad.coalesce().to_dense().tolist() == [[2], [0], [4]]
    table.weight.sum().backward()
    assert table.weight.grad.tolist() == [[3], [1], [5]]


def test_a_zeroed_sparse_gradient_moves_no_row():
    table = nn.Embedding(3, 1, sparse=True)
    optimizer = optim.SparseAdam(table.parameters())
    training_step(table, optimizer)(treadle.tensor([1]))
    before = table.weight.tolist()
    optimizer.zero_grad(set_to_none=False)
    optimizer.step()
    assert table.weight.tolist() == before


@pytest.mark.parametrize("name", ["Adam", "SparseAdam"])
def test_the_wrong_kind_of_gradient_raises_before_any_update(name):
    tables = [nn.Embedding(3, 1, sparse=sparse) for sparse in (False, True)]
    optimizer = getattr(optim, name)([table.weight for table in tables])
    sum(table(treadle.tensor([1])).sum() for table in tables).backward()
    with pytest.raises(RuntimeError, match=f"{name} does not support"):
        optimizer.step()
    assert not optimizer.state
