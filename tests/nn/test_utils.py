"""Initialisers, gradient clipping and batches of unequal sequences, beside PyTorch's."""

import math

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

import treadle
from tests.modes import eager_and_compiled
from tests.op_db import assert_agrees, translate
from treadle import nn


def assert_same(program):
    """`program` takes a library, and returns tensors."""
    for pair in zip(*(tree_leaves(program(library)) for library in (treadle, torch)), strict=True):
        assert_agrees(*pair)


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("constant_", (0.5,)),
        ("uniform_", (-1, 3)),
        ("normal_", (1, 2)),
        ("trunc_normal_", (1, 2, -1, 6)),
        ("trunc_normal_", (0, 0.02)),
        ("trunc_normal_", (0, 1, 2, 5)),
        ("xavier_uniform_", (2,)),
        ("xavier_normal_", ()),
        ("kaiming_uniform_", (0.5,)),
        ("kaiming_normal_", (0, "fan_out", "tanh")),
        ("orthogonal_", (2,)),
    ],
)
def test_initialisers_draw_from_pytorchs_distributions(name, args):
    def quantiles(library):
        library.manual_seed(0)
        weight = library.nn.Parameter(library.empty(200, 50, 3))
        assert getattr(library.nn.init, name)(weight, *args) is weight
        return np.quantile(weight.detach().numpy(), [0.02, 0.25, 0.5, 0.75, 0.98])

    expected = quantiles(torch)
    np.testing.assert_allclose(quantiles(treadle), expected, 0, 0.02 * np.ptp(expected))


def test_truncation_far_in_a_tail():
    draws = nn.init.trunc_normal_(treadle.empty(2000), a=10, b=math.inf)
    assert draws.min() >= 10
    assert draws.mean().item() == pytest.approx(10.098, abs=0.02)


@pytest.mark.parametrize("shape", [(3, 7), (7, 3), (4, 2, 2)])
def test_orthogonal(shape):
    matrix = nn.init.orthogonal_(treadle.empty(shape), gain=2).flatten(1)
    np.testing.assert_allclose(np.linalg.svdvals(matrix.numpy()), 2, rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("clip_grad_norm_", (1.0,)),
        ("clip_grad_norm_", (100.0,)),
        ("clip_grad_norm_", (1.0, 1)),
        ("clip_grad_norm_", (1.0, "inf")),
        ("clip_grad_value_", (2.5,)),
    ],
)
@pytest.mark.parametrize("sparse", [False, True])
@eager_and_compiled
def test_clipping(prepare, name, args, sparse):
    def program(library):
        table, scale, unused = (library.nn.Parameter(library.ones(3, 2)) for _ in range(3))
        is_sparse = sparse and library is treadle  # PyTorch cannot clip those.
        rows = library.nn.functional.embedding(library.tensor([2, 0, 2]), table, sparse=is_sparse)
        (rows * scale * library.arange(-2, 4).reshape(3, 2) ** 2).sum().backward()

        def clip():
            return getattr(library.nn.utils, name)(iter([table, scale, unused]), *args)

        norm = prepare(clip)() if library is treadle else clip()
        return norm, [(table.grad.to_dense() if is_sparse else table.grad), scale.grad]

    assert_same(program)


def test_clipping_can_refuse_a_nonfinite_norm():
    parameter = nn.Parameter(treadle.ones(2))
    parameter.grad = treadle.tensor([1, math.inf])
    with pytest.raises(RuntimeError, match="non-finite"):
        nn.utils.clip_grad_norm_(parameter, 1, error_if_nonfinite=True)
    assert parameter.grad.tolist() == [1, math.inf]


def test_parameters_as_a_vector():
    def program(library):
        model, utils = library.nn.Linear(2, 3), library.nn.utils
        utils.vector_to_parameters(library.arange(9.0), model.parameters())
        return model.bias, utils.parameters_to_vector(model.parameters())

    assert_same(program)


@pytest.mark.parametrize("lengths", [[4, 2, 1], [2, 4, 3]])
def test_packed_sequences(lengths):
    torch.manual_seed(0)
    weights = torch.nn.LSTM(2, 3, 2, bidirectional=True).state_dict()
    given = weights, [torch.randn(n, 2) for n in lengths], tuple(torch.randn(2, 4, 3, 3))

    def program(library):
        weights, sequences, start = tree_map(translate, given) if library is treadle else given
        lstm, rnn = library.nn.LSTM(2, 3, 2, bidirectional=True), library.nn.utils.rnn
        lstm.load_state_dict(weights)
        packed = rnn.pack_sequence(sequences, enforce_sorted=lengths[0] == 4)
        output, end = lstm(packed, start)
        padded = rnn.pad_packed_sequence(output, True, -1, total_length=5)
        padded[0].square().sum().backward()
        left = rnn.pad_sequence(sequences, True, 7, "left")
        return tuple(packed), padded, end, left, [p.grad for p in lstm.parameters()]

    assert_same(program)
