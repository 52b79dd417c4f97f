"""Recurrent layers as loops: PyTorch's results and derivatives, from code that does not grow."""

import gc
import math
import weakref

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

import treadle
from tests.capture.resizing import hot_threshold
from treadle import nn
from treadle.compiler.looping.loop import Loop
from treadle.compiler.recurrence import bodies
from treadle.nn.utils.rnn import PackedSequence

LAYERS = {
    "lstm": lambda nn: nn.LSTM(2, 3, batch_first=True),
    "projected": lambda nn: nn.LSTM(2, 3, bidirectional=True, proj_size=2),
    "gru": lambda nn: nn.GRU(2, 3, 2, bidirectional=True),
    "relu": lambda nn: nn.RNN(2, 3, nonlinearity="relu", bias=False),
    "tanh": lambda nn: nn.RNN(2, 3),
}
LENGTHS = [3, 7, 1, 3]


def build(library, name):
    layer, random = LAYERS[name](library.nn).double(), np.random.default_rng(0)
    with library.no_grad():
        for _, weight in sorted(layer.named_parameters()):
            weight.copy_(library.tensor(random.uniform(-1, 1, weight.shape)))
    return layer


def loss_of(results):
    return sum((x.sin() * (i + 1)).sum() for i, x in enumerate(tree_leaves(results)))


def derivatives(library, name, is_packed, order):
    """The results and gradients for several lengths, with a start that depends on a weight."""
    layer, random, found = build(library, name), np.random.default_rng(1), []
    weights = [weight for _, weight in sorted(layer.named_parameters())]
    for extra in (0, 2):
        shape = (4, 7 + extra, 2) if layer.batch_first else (7 + extra, 4, 2)
        x = library.tensor(random.normal(size=shape), requires_grad=True)
        given = x
        if is_packed:
            lengths = [length + extra for length in LENGTHS]
            given = library.nn.utils.rnn.pack_padded_sequence(x, lengths, layer.batch_first, False)
        output, end = layer(given, layer(given)[1])
        if is_packed:
            output = library.nn.utils.rnn.pad_packed_sequence(output)[0]
        results = [output, end]
        grads = library.autograd.grad(loss_of(results), [x, *weights], create_graph=order > 1)
        found += [results, grads]
        if order > 1:
            found.append(library.autograd.grad(loss_of(grads), [x, *weights]))
    return found


def assert_close(ours, theirs):
    for pair in zip(tree_leaves(ours), tree_leaves(theirs), strict=True):
        found, expected = (x.detach().numpy() for x in pair)
        np.testing.assert_allclose(found, expected, rtol=1e-8, atol=1e-9, strict=True)


@pytest.fixture(params=["products in the loop", "products outside"])
def placement(request, monkeypatch):
    monkeypatch.setattr(bodies, "FEWEST_ROWS_IN_LOOP", 1 if "in the" in request.param else 100)
    bodies.traced.cache_clear()
    yield
    bodies.traced.cache_clear()


@pytest.mark.usefixtures("placement")
@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_gradients_at_several_lengths(name, is_packed):
    with hot_threshold(math.inf):
        ours = derivatives(treadle, name, is_packed, 1)
    assert_close(ours, derivatives(torch, name, is_packed, 1))


@pytest.mark.parametrize(
    ("name", "is_packed"), [("projected", True), ("gru", False), ("lstm", False)]
)
def test_second_derivatives(name, is_packed):
    assert_close(*(derivatives(library, name, is_packed, 2) for library in (treadle, torch)))


@pytest.mark.usefixtures("placement")
def test_native_trips_in_cold_code():
    with hot_threshold(2):
        ours = derivatives(treadle, "projected", True, 1)
    assert_close(ours, derivatives(torch, "projected", True, 1))


def training(library, wrap, reads_early=False):
    layer, random, found = build(library, "lstm"), np.random.default_rng(2), []
    optimizer = library.optim.SGD(layer.parameters(), lr=0.01)

    @wrap
    def step(x):
        optimizer.zero_grad()
        output, (hidden, cell) = layer(x)
        loss = output.relu_().sum() + (hidden * cell).sum()
        if reads_early:
            loss.item()
        loss.backward()
        optimizer.step()
        return loss.detach()

    for length in (5, 5, 9, 5, 5, 5):
        found.append(step(library.tensor(random.normal(size=(4, length, 2)))))
    return found, [weight for _, weight in sorted(layer.named_parameters())]


@pytest.mark.usefixtures("placement")
def test_a_compiled_step():
    compiled = training(treadle, lambda step: treadle.compile(step, fullgraph=True))
    assert_close(compiled, training(torch, lambda step: step))


def test_a_backward_pass_through_a_stretch_that_has_run():
    with hot_threshold(20):
        ours = training(treadle, lambda step: step, reads_early=True)
    assert_close(ours, training(torch, lambda step: step))


def test_code_does_not_grow_with_length():
    layer = nn.LSTM(2, 3)

    def graph_for(length):
        step = treadle.compile(lambda x: layer(x)[0].square().sum().backward())
        return step.explain(treadle.ones(length, 4, 2)).graph

    short, long = graph_for(40), graph_for(1000)
    assert len(short.nodes) == len(long.nodes)
    loops = [[x.primitive for x in g.nodes if type(x.primitive) is Loop] for g in (short, long)]
    assert len(loops[0]) == 2 and loops[0] == loops[1]


def test_loops_with_other_bodies_differ():
    def loop_of(layer):
        nodes = treadle.compile(layer).explain(treadle.ones(40, 4, 2)).graph.nodes
        return next(x.primitive for x in nodes if type(x.primitive) is Loop)

    with treadle.no_grad():
        first, second = (loop_of(nn.RNN(2, 3, nonlinearity=x)) for x in ("tanh", "relu"))
    assert first != second and repr(first) != repr(second)


def test_a_seeded_run_repeats_exactly():
    def run():
        treadle.manual_seed(0)
        layer = nn.GRU(2, 3)
        with treadle.no_grad():
            return [layer(treadle.randn(n, 4, 2))[0].tolist() for n in range(100, 500, 100)]

    assert run() == run()


def test_a_kept_graph_gives_gradients_for_each_seed():
    def program(library):
        x = library.ones(4, 5, 2, dtype=library.float64, requires_grad=True)
        layer = build(library, "lstm")
        output, seed = layer(x)[0], library.ones(4, 5, 3, dtype=library.float64)
        first = library.autograd.grad(output, x, seed, retain_graph=True)
        return first, library.autograd.grad(output, layer.weight_hh_l0, seed.mul_(2))

    assert_close(program(treadle), program(torch))


def test_a_weight_that_was_edited_is_noticed():
    layer = nn.GRU(2, 3)
    output, _ = layer(treadle.ones(5, 4, 2))
    with treadle.no_grad():
        layer.weight_hh_l0.mul_(2)
    with pytest.raises(RuntimeError, match="inplace"):
        output.sum().backward()


def test_a_backward_pass_frees_the_history():
    with hot_threshold(math.inf):
        output, _ = nn.LSTM(2, 3)(treadle.ones(5, 4, 2))
    node = output.grad_fn
    while type(node.operation) is not Loop:
        node = node.edges[0]
    history = weakref.ref(node.pullbacks[0].saved[0]._data)
    gc.disable()
    try:
        output.sum().backward()
        assert history() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("shape", [(5, 0, 2), (5, 2), (5, 1, 2), (1, 4, 2)])
def test_small_shapes(shape):
    def program(library):
        x = library.ones(shape, dtype=library.float64, requires_grad=True)
        layer = build(library, "gru")
        results = layer(x)
        return results, library.autograd.grad(loss_of(results), [x, layer.weight_hh_l0])

    assert_close(program(treadle), program(torch))


@pytest.mark.parametrize("sizes", [[2, 3], [3, 1], [6, -1], []])
def test_batch_sizes_that_do_not_fit(sizes):
    packed = PackedSequence(treadle.ones(5, 2), treadle.tensor(sizes, dtype=treadle.int64))
    with pytest.raises(RuntimeError, match="batch_sizes"):
        nn.GRU(2, 3)(packed)


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("dtype", ["int64", "float64"])
def test_padding(dtype, side, batch_first):
    def program(library):
        parts = [library.arange(2 * n, dtype=getattr(library, dtype)).view(n, 2) for n in (2, 0, 3)]
        return library.nn.utils.rnn.pad_sequence(parts, batch_first, -1.0, side)

    assert_close(program(treadle), program(torch))


def test_the_backward_loop_reads_the_history_in_place():
    layer = nn.LSTM(2, 3)
    step = treadle.compile(lambda x: layer(x)[0].square().sum().backward())
    nests = step.explain(treadle.ones(40, 8, 2)).pipeline.nests.nests
    forward, backward = (nest for nest in nests if nest.on_host)
    assert forward.writes[0].buffer in [access.buffer for access in backward.reads]


@pytest.mark.parametrize("calls", [math.inf, 0], ids=["numpy", "native"])
def test_threads_share_out_the_batch(calls):
    theirs = torch.nn.LSTM(3, 5, bidirectional=True, proj_size=2)
    ours = nn.LSTM(3, 5, bidirectional=True, proj_size=2)
    ours.load_state_dict({k: treadle.tensor(v.numpy()) for k, v in theirs.state_dict().items()})
    values, lengths = np.random.default_rng(0).normal(size=(6, 24, 3)).astype("f4"), [6, 2, 4] * 8
    found, threads = [], treadle.get_num_threads()
    treadle.set_num_threads(3)
    try:
        for library, layer in ((torch, theirs), (treadle, ours)):
            x = library.tensor(values, requires_grad=True)
            packed = library.nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
            with hot_threshold(calls):
                output, (_, cell) = layer(packed)
                (output.data.square().sum() + cell.sin().sum()).backward()
            found.append([cell.detach(), x.grad, *(p.grad for p in layer.parameters())])
    finally:
        treadle.set_num_threads(threads)
    for expected, actual in zip(*found):
        np.testing.assert_allclose(actual.numpy(), expected.numpy(), rtol=1e-4, atol=1e-5)
