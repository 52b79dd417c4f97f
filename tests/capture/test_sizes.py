"""Calls that differ only in their sizes share a program, and give what NumPy alone gives."""

import itertools
import math
import random

import numpy as np
import pytest
import torch

import treadle
import treadle.nn.functional as F
from tests.capture.replay import grads, training_step
from tests.capture.resizing import PaddedRuns, assert_same_as_numpy, hot_threshold
from tests.compiler.graphs import fenced
from treadle import nn, optim
from treadle.compiler import compiled
from treadle.compiler.capture import families, recorder, running, trie
from treadle.compiler.capture.episodes import Summation
from treadle.compiler.capture.plan import Plan
from treadle.compiler.cpu.program import Program

SIZES = [5, 9, 7, 11, 2, 13, 3, 1, 16, 8, 0, 12, 4, 17, 6, 31, 10, 5, 2, 29]
INTERPRETED, NATIVE = 30, 4  # Hot thresholds at which these runs are deferred, and also compiled.


@pytest.fixture
def padded(monkeypatch):
    return PaddedRuns(monkeypatch)


@pytest.fixture
def builds(monkeypatch):
    built, build = [], Program.__init__
    monkeypatch.setattr(Program, "__init__", lambda *args: built.append(build(*args)))
    return built


def slices_written(x):
    y = x.clone()
    y[1:] += x[:-1]
    y[-1] = 7
    y[: len(y) // 2, 0] = 3
    y[::2] *= 2
    return y


def picked_at_random(x):
    return x[treadle.arange(len(x)), treadle.rand(len(x), 6).argmax(1)]


# Each takes a tensor of (rows, 6), with at least two rows.
FUNCTIONS = {
    "mean": lambda x: x.mean(0) / len(x),
    "maximum": lambda x: (x - 9).amax(0) + (x + 9).min(),
    "product": lambda x: (1 + x / 8).prod(0),
    "variance": lambda x: x.var(0) + x.std(),
    "softmax": lambda x: x.log_softmax(0),
    "batch_norm": lambda x: F.batch_norm(x, None, None, training=True),
    "gram": lambda x: (x @ x.T).tril().softmax(1) @ x,
    "diagonal": lambda x: (x @ x.T).diagonal(),
    "dropout": lambda x: F.dropout(x.T, 0.4) + treadle.randn(6, len(x)),
    "flatten": lambda x: x.T.reshape(-1).cumsum(0).view(len(x), -1),
    "ends": lambda x: x[-1] * x[len(x) // 2] + x[-2:].sum(0),
    "writes": slices_written,
    "flip": lambda x: x.flip(0).cumsum(0).roll(1, 0).diff(dim=0),
    "cat": lambda x: treadle.cat([x, x.new_ones(1, 6), x * 2, x[:1]]),
    "stack": lambda x: treadle.stack([x, -x], 1).flatten(0, 1),
    "sort": lambda x: x.sort(0).values + x.sort(0, descending=True).values + x.topk(2, 0)[0][1],
    "gather": picked_at_random,
    "scatter": lambda x: x.new_zeros(3, 6).index_add(0, treadle.arange(len(x)) % 3, x),
    "table": lambda x: x[treadle.tensor([0, -1, 1, 1])],
    "convolution": lambda x: F.max_pool1d(F.conv1d(x.T, treadle.ones(2, 6, 3), padding=1), 2),
    "whole_pool": lambda x: F.max_pool1d(x.T, len(x)) + F.avg_pool1d(x.T, len(x)),
    "repeat": lambda x: x[:1].repeat(len(x), 1) * x + x.tile(2, 1)[1:].sum(0),
    "pad": lambda x: F.pad(x.T, (0, 40 - len(x)), value=2) * treadle.arange(40),
    "normal": lambda x: treadle.distributions.Normal(x, 2.0).rsample(),
    "bags": lambda x: F.embedding_bag(x.argmax(1), x[:1].T * treadle.ones(2), treadle.arange(2)),
    "empty": lambda x: x[2:].sum(0),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_padding_reaches_no_result(name, padded, monkeypatch):
    monkeypatch.delattr(families.TooSpecial, "dissolve")  # One trace must serve all the sizes.

    def program():
        weight = nn.Parameter(treadle.randn(6))
        for rows in [size for size in SIZES if size > 1]:
            result = FUNCTIONS[name](treadle.randn(rows, 6) * weight)
            (grad,) = treadle.autograd.grad((result * result.detach().cos()).mean(), weight)
            yield result.detach(), grad / 16
        yield treadle.get_rng_state()

    assert_same_as_numpy(program, INTERPRETED)
    assert len(padded) >= 8


@pytest.mark.parametrize("option", ["stride", "dilation"])
def test_a_pool_whose_step_or_dilation_varies(option):
    def program():
        weight = nn.Parameter(treadle.randn(6))
        for rows in [9, 13, 17, 21, 25, 11, 15, 19, 23] * 2:
            pooled = F.max_pool1d((treadle.randn(rows, 6) * weight).T, 2, **{option: rows // 4})
            yield treadle.autograd.grad(pooled.square().mean(), weight)[0]

    assert_same_as_numpy(program, NATIVE)


@pytest.mark.parametrize("prepare", [lambda step: step, treadle.compile], ids=["eager", "compiled"])
def test_one_program_trains_at_every_height(prepare, padded, monkeypatch):
    monkeypatch.setattr(running, "aligned_empty", fenced)
    monkeypatch.setattr(compiled, "COMPILED_AT_ONCE", 0)

    def program():
        model = nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Dropout(0.2), nn.Linear(9, 3))
        step = prepare(training_step(model, optim.SGD(model.parameters(), 0.1), F.cross_entropy))
        for rows in [31, 29, 30, *SIZES * 2]:
            x = treadle.randn(rows, 2, 3)
            yield step(x.view(rows, 6), treadle.randint(3, (rows,))).nan_to_num(), grads(model)

    assert_same_as_numpy(program, NATIVE * 2)
    assert len(padded) > 30
    assert len({x for x in padded.programs if len(x.runner.executable.graph.stores) > 4}) == 1


def test_two_sizes_vary_and_the_loss_is_read_before_backward(padded):
    def program():
        table, layer = nn.Embedding(7, 4), nn.MultiheadAttention(4, 2, batch_first=True)
        sizes = random.Random(0)
        for _ in range(40):
            tokens = treadle.randint(7, (sizes.randint(2, 6), sizes.randint(2, 9)))
            rows, length = tokens.shape
            x = table(tokens)
            logits = layer(x, x, x)[0] @ table.weight.T
            loss = F.cross_entropy(logits.reshape(rows * length, -1), tokens.view(-1))
            yield np.float32(loss.item())
            table.zero_grad()
            loss.backward()
            yield grads(table)

    assert_same_as_numpy(program, INTERPRETED * 2)
    assert len(padded) > 30


def test_a_growing_text_is_served_by_one_program(padded):
    def program():
        table, positions = nn.Embedding(5, 4), nn.Parameter(treadle.randn(12, 4))
        text = treadle.zeros(2, 1, dtype=treadle.long)
        with treadle.no_grad():
            for _ in range(40):
                context = text[:, -12:]
                x = table(context) + positions[: context.shape[1]]
                logits = (x.cumsum(1)[:, -1] @ table.weight.T).softmax(-1)
                text = treadle.cat([text, treadle.multinomial(logits, 1)], 1)
                yield text.tolist()

    assert_same_as_numpy(program, NATIVE)
    assert len(padded) > 30 and len(padded.programs) <= 4


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
@pytest.mark.parametrize("is_packed", [False, True], ids=["padded", "packed"])
def test_sequences_of_any_length_give_pytorchs_gradients(kind, is_packed, padded):
    theirs = getattr(torch.nn, kind)(3, 4, bidirectional=True)
    ours = getattr(nn, kind)(3, 4, bidirectional=True)
    ours.load_state_dict({k: treadle.tensor(v.numpy()) for k, v in theirs.state_dict().items()})
    numbers = np.random.default_rng(0)
    with hot_threshold(NATIVE * 3):
        for length in [size + 3 for size in SIZES]:
            x, found = numbers.normal(size=(length, 3, 3)).astype("f4"), []
            lengths = [int(numbers.integers(1, length)), length, int(numbers.integers(1, length))]
            for library, layer in ((torch, theirs), (treadle, ours)):
                steps, rnn = library.tensor(x), library.nn.utils.rnn
                if is_packed:
                    steps = rnn.pack_padded_sequence(steps, lengths, enforce_sorted=False)
                output, state = layer(steps)
                output = rnn.pad_packed_sequence(output)[0] if is_packed else output
                layer.zero_grad()
                (output.square().mean() + state[0].sum()).backward()
                found.append([parameter.grad.numpy() for parameter in layer.parameters()])
            for expected, actual in zip(*found):
                np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)
    assert padded.programs


def test_a_bad_index_names_the_true_size_and_changes_nothing(padded):
    weight = nn.Parameter(treadle.ones(3))

    def step(x, index):
        with treadle.no_grad():
            weight.add_((x * weight)[index].sum(0))

    with hot_threshold(NATIVE):
        for rows in range(20, 8, -1):
            step(treadle.zeros(rows, 3), treadle.tensor([0, rows - 1]))
            weight.tolist()
        with pytest.raises(IndexError, match=r"index 7 is out of bounds .* of size 7"):
            step(treadle.ones(7, 3), treadle.tensor([0, 7]))
    assert weight.tolist() == [1, 1, 1] and padded.programs


def test_sizes_that_were_equal_at_first_may_part(padded):
    def program():
        weight = nn.Parameter(treadle.randn(()))
        for rows, columns in [(n, n) for n in range(2, 12)] + [*itertools.pairwise(SIZES)] * 2:
            x = treadle.randn(rows, columns) * weight
            yield (x.sum(0) * x.sum(1).sum()).detach() / 64

    assert_same_as_numpy(program, INTERPRETED)
    assert len(padded) > 20


@pytest.mark.parametrize(
    "function",
    [lambda x: sum(x.unbind()), lambda x: treadle.linalg.inv(x @ x.T + 9 * treadle.eye(len(x)))],
    ids=["pinned", "unpadded"],
)
def test_sizes_that_cannot_share_a_program_are_still_right(function):
    def program():
        weight = nn.Parameter(treadle.randn(4))
        for rows in [*range(2, 14)] * 6:
            yield function(treadle.randn(rows, 4) * weight).detach()

    assert_same_as_numpy(program, INTERPRETED)


def test_a_short_last_batch_is_not_compiled(builds):
    model = nn.Linear(11, 2)
    step = treadle.compile(training_step(model, optim.SGD(model.parameters(), 0.1)))
    for rows in [8, 8, 8, 5] * 10:
        step(treadle.ones(rows, 11), treadle.ones(rows, 2))
    assert len(builds) == 1


def test_a_size_that_dominates_gets_its_own_program_and_skips_the_python(monkeypatch, padded):
    monkeypatch.setattr(running.costs, "OVERHEAD_OF_PADDED_RUN", 10**8)
    function = treadle.compile(lambda x: (x * x).sum(0))
    for rows in [*range(2, 22)] * 20 + [19] * 2000:
        assert function(treadle.ones(rows, 3)).tolist() == [rows] * 3
    assert padded.programs and len(padded) < 500
    assert function._latest((treadle.ones(19, 3),), {}).tolist() == [19] * 3


def test_an_outlier_does_not_slow_the_other_sizes_for_ever(monkeypatch, padded):
    monkeypatch.setattr(running.costs, "WORK_PER_HEAT_AND_NODE", 10_000)
    monkeypatch.setattr(running.costs, "OVERHEAD_OF_PADDED_RUN", -math.inf)
    function = treadle.compile(lambda x: (x * x).sum(0))
    with hot_threshold(NATIVE):
        for rows in [3, 4, 5, 20_000] + [*range(9, 17)] * 4:
            assert function(treadle.ones(rows, 8)).tolist() == [rows] * 8
    assert [*padded[-1].capacities.values()] == [16]


def test_sizes_that_never_repeat_take_bounded_memory(monkeypatch, padded):
    monkeypatch.setattr(trie, "MAX_MEMBERS", 100)
    monkeypatch.setattr(trie, "MAX_DEBT", math.inf)
    weight = nn.Parameter(treadle.ones(()))
    treadle.manual_seed(0)
    with hot_threshold(NATIVE), treadle.no_grad():
        for rows in range(600, 2, -1):
            assert (treadle.ones(rows) * weight).sum().item() == rows
        assert len(list(recorder._trie.root.descendants())) < 120
    assert len(padded) > 590 and len(padded.programs) == 1


@pytest.mark.parametrize("twist", ["none", "retained", "hooked", "edited", "sparse", "twice"])
def test_an_episode_of_any_length_gives_the_gradients_of_its_steps(twist, monkeypatch):
    summed, call = [], Summation.__call__
    monkeypatch.setattr(Summation, "__call__", lambda *args: summed.append(1) or call(*args))

    def program():
        table, policy = nn.Embedding(5, 4, sparse=twist == "sparse"), nn.Linear(4, 3)
        for length in [9, 14, 3, 11, 20, 1, 17]:
            terms, state = [], 0
            for _ in range(length):
                hidden = table(treadle.tensor([state])).tanh()
                choices = treadle.distributions.Categorical(logits=policy(hidden))
                action = choices.sample()
                terms.append(choices.log_prob(action))
                state = (state + action.item()) % 5
            loss = treadle.cat([-term * i for i, term in enumerate(terms)]).mean()
            if twist == "hooked":
                terms[length // 2].register_hook(lambda grad: grad * 3)
            if twist == "edited":
                policy.weight.detach().mul_(0.5)
                with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                    loss.backward()
                yield loss.detach()
                continue
            loss.backward(retain_graph=twist == "retained")
            if twist == "retained":
                loss.backward()
            if twist == "twice":
                with pytest.raises(RuntimeError, match="a second time"):
                    terms[0].sum().backward()
            yield grads(policy), table.weight.grad.to_dense()

    assert_same_as_numpy(program, INTERPRETED)
    assert bool(summed) == (twist not in ("edited", "sparse"))


def test_loops_of_ever_new_lengths_stop_being_traced(monkeypatch):
    plans, make = [], Plan.__init__
    monkeypatch.setattr(Plan, "__init__", lambda *args, **kw: plans.append(make(*args, **kw)))
    weight = nn.Parameter(treadle.ones(()))
    treadle.manual_seed(0)
    for length in [200] * 6 + [*range(199, 100, -1)]:
        assert treadle.stack([weight * 2 for _ in range(length)]).sum().item() == 2 * length
    assert len(plans) < 20


def test_a_hook_in_the_middle_of_a_stretch_sees_the_true_sizes(padded):
    def program():
        weight, seen = nn.Parameter(treadle.randn(3)), []
        for rows in SIZES * 2:
            hidden = (treadle.randn(rows, 3) * weight).tanh().view(-1)
            hidden.register_hook(lambda grad: seen.append(grad.shape))
            hidden.square().sum().backward()
            yield weight.grad / 64, list(seen)

    assert_same_as_numpy(program, INTERPRETED)
    assert padded


def test_a_sum_is_not_padded_far_beyond_its_operand(padded):
    function = treadle.compile(lambda x: x.sum())
    for size in range(300, 310):
        assert function(treadle.ones(size, size + 20)).item() == size * (size + 20)
    assert max(array.size for array in padded[-1].staging.values()) <= 512 * 512


def test_a_moving_slice_is_padded_to_its_own_length(padded):
    data = treadle.arange(50_000.0).view(-1, 1).expand(-1, 64).contiguous()
    function = treadle.compile(lambda start: data[start : start + 32] * 2)
    for start in range(40_000, 100, -4000):
        assert function(start)[:, 0].tolist() == [2.0 * (start + i) for i in range(32)]
    assert len(set(padded)) == 1
    assert max(len(array) for array in padded[-1].staging.values()) <= 256


def test_an_earlier_size_may_begin_to_vary_after_a_later_one():
    def program():
        weight = nn.Parameter(treadle.ones(()))
        for first, second in [(4, n) for n in range(2, 30)] + [(n, n + 1) for n in range(5, 20)]:
            yield ((treadle.ones(first) * weight).sum() + treadle.ones(second)).sum().item()

    assert_same_as_numpy(program, INTERPRETED)


def test_a_few_small_calls_with_ever_new_sizes_go_back_to_numpy(monkeypatch, padded):
    monkeypatch.setattr(trie, "MAX_DEBT", 50)
    table = nn.Parameter(treadle.arange(300.0).view(-1, 1))
    treadle.manual_seed(0)
    assert [(table[i] * 2).item() for i in range(300)] == [2 * i for i in range(300)]
    assert 0 < len(padded) < 150


@pytest.mark.parametrize("prepare", [lambda step: step, treadle.compile], ids=["eager", "compiled"])
def test_a_float_may_change_before_the_first_size_that_varies(prepare, padded):
    weight = nn.Parameter(treadle.ones(3))
    function = prepare(lambda x, scale: (weight * scale * x).sum())
    treadle.manual_seed(0)
    for i in range(36):
        scale, rows = 2.0 + i // 12, 4 + i % 9
        assert function(treadle.ones(rows, 3), scale).item() == 3 * rows * scale
    assert len(padded) > 20
