"""A compiled call leaves memory, gradients and Python objects as the eager one does."""

import copy
import gc
import pickle
import threading
import weakref

import numpy as np
import pytest

import treadle
from tests.capture.replay import assert_same, grads, replays, snapshot, training_step
from treadle import nn, optim, tensor
from treadle.nn import functional as F


@replays(traces=1)
def test_results_belong_to_the_caller(compile):
    function = compile(lambda x: (x * 10, treadle.zeros(1), x.clone()))
    results = []
    for i in range(4):
        product, zeros, clone = function(tensor([float(i)]))
        results.append((product.numpy(), zeros.add_(i), clone))
    yield results


@replays(traces=2)
def test_gradients_that_are_held_stay(compile):
    model = nn.Linear(2, 2)
    step = compile(training_step(model, optim.SGD(model.parameters(), lr=0.1)))
    held = []
    for hold in (
        lambda grad: grad,
        lambda grad: grad.detach(),
        lambda grad: grad[0],
        lambda grad: grad.numpy()[1:],
        lambda grad: np.from_dlpack(grad),
        lambda grad: None,
    ) * 2:
        step(treadle.randn(3, 2), treadle.randn(3, 2))
        held.append(hold(model.weight.grad))
    yield held


@replays()
def test_an_argument_whose_elements_overlap(compile):
    @compile
    def bump(x):
        x[0] += 1
        return x * 1

    for _ in range(2):
        base = treadle.arange(5.0)
        yield bump(base.expand(2, 5)), bump(base.unfold(0, 3, 1)), base


def test_a_trace_keeps_no_batch_alive():
    class Doubling(nn.Module):
        def forward(self, x):
            return 2 * x

    model, x = nn.Sequential(Doubling(), Doubling()), treadle.ones(3)
    compiled, batch = treadle.compile(model), weakref.ref(x)
    compiled(x)
    del x
    gc.collect()
    assert batch() is None and compiled.trace_count == 1


def test_a_gradient_that_nothing_holds_is_reused():
    model = nn.Linear(2, 2)
    step = treadle.compile(training_step(model, optim.Adam(model.parameters())), dynamic=False)
    for rows in (3, 5):
        step(treadle.ones(rows, 2), treadle.ones(rows, 2))
    addresses, decoys = set(), []
    for rows in (3, 3, 3, 5, 3, 5):
        step(treadle.ones(rows, 2), treadle.ones(rows, 2))
        addresses.add(model.weight.grad._data.ctypes.data)
        decoys.append(np.empty(16, np.uint8))  # It would take the place of a freed buffer.
    assert len(addresses) == 1


@replays(traces=4)
def test_accumulating_and_stepping_apart(compile):
    model = nn.Linear(2, 1)
    optimizer = optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    accumulate = compile(lambda x: model(x).square().sum().backward())
    update = compile(optimizer.step)
    for i in range(4):
        for _ in range(3):
            accumulate(treadle.randn(3, 2))
            yield grads(model)
        update()
        optimizer.zero_grad(set_to_none=i % 2 == 0)
        yield model.state_dict()


@replays()
def test_feeding_a_result_back(compile):
    shift = compile(lambda b, v: treadle.cat([v, b[:-1]]))
    shift_in_place = compile(lambda b, v: b.copy_(treadle.cat([v, b[:-1]])))
    for size in (4, 300_001):
        b = treadle.arange(size)
        for v in range(7, 11):
            b = shift(b, tensor([v]))
            yield b, shift_in_place(b, tensor([-v])) is b


@replays()
def test_arguments_that_share_memory(compile):
    @compile
    def function(a, b):
        a.mul_(2)
        return a + b

    for size in (2, 400):
        for pick in (
            lambda x: (x, x.clone()),
            lambda x: (x, x),
            lambda x: (x, x.detach()),
            lambda x: (x, x.t()),
            lambda x: (x, treadle.from_numpy(x.numpy())),
            lambda x: (x[0], x[1]),
            lambda x: (x[:, 0], x[:, 1]),
            lambda x: (x[:, 0], x[0]),
        ):
            x = treadle.randn(size, size)
            arguments = pick(x)
            for _ in range(2):
                yield function(*arguments), x


@replays()
def test_an_argument_that_is_also_captured(compile):
    state = treadle.arange(4.0)

    @compile
    def function(x, y):
        state.add_(1)
        y.mul_(2)
        return x + state[:2]

    fresh = treadle.ones(2)
    for x, y in [
        (fresh, fresh + 1),
        (state[1:3], fresh),
        (fresh, state[2:]),
        (fresh, fresh + 1),
    ] * 2:
        yield function(x, y), state


@replays(traces=2)
def test_parameters_passed_as_arguments(compile):
    w, other = (treadle.randn(3, requires_grad=True) for _ in range(2))

    @compile
    def function(v):
        (v * w).sum().backward()
        with treadle.no_grad():
            v -= 0.1 * v.grad
        v.grad = w.grad = None

    for v in (other, w, other, w):
        w.grad = other.grad = None
        function(v)
        yield w, other


@replays(traces=1)
def test_results_that_are_views(compile):
    table = treadle.zeros(2, 3)

    @compile
    def function(x):
        y = x * 2
        return x.t(), table[1], y, y[0], x

    for _ in range(4):
        x = treadle.randn(2, 3)
        results = function(x)
        for result in results:
            result.add_(1)
        yield results, x, table, results[-1] is x


@replays()
def test_writes_through_views_and_layouts(compile):
    transposed = treadle.from_numpy(np.zeros((3, 2), np.float32).T)

    @compile
    def function(x):
        row = x[0]
        x.t()[1:].mul_(2)
        x.contiguous().add_(1)
        x.reshape(-1)[::2] = 5
        transposed.add_(x)
        return row * 1, x.stride(), x.is_contiguous()

    for _ in range(2):
        for x in (treadle.randn(2, 3), treadle.randn(3, 2).t(), treadle.randn(2, 6)[:, ::2]):
            yield function(x), x, transposed


@replays(traces=1)
def test_random_numbers_are_eagers(compile):
    own = treadle.Generator().manual_seed(3)
    function = compile(lambda: (treadle.rand(8), treadle.rand(8), treadle.rand(2, generator=own)))
    for seed in (1, 1, 2):
        treadle.manual_seed(seed)
        yield treadle.rand(3), [function() for _ in range(4)], treadle.rand(3)


@replays(traces=1)
def test_two_backward_passes(compile):
    w = treadle.randn(5, 7, requires_grad=True)

    @compile
    def step(x):
        w.grad = None
        hidden = F.dropout(x @ w.t().contiguous().t())
        hidden.square().sum().backward(retain_graph=True)
        hidden.tanh().sum().backward()

    for _ in range(4):
        yield step(treadle.randn(3, 5)), w.grad


def test_higher_derivatives():
    w = tensor(2.0, requires_grad=True)

    @treadle.compile
    def step(x):
        w.grad = None
        (first,) = treadle.autograd.grad(w * x.requires_grad_() ** 3, x, create_graph=True)
        (second,) = treadle.autograd.grad(first, x, create_graph=True)
        second.square().backward()
        return first, second

    for _ in range(4):
        x = tensor(3.0)
        assert [result.item() for result in (*step(x), w.grad, x.grad)] == [54, 36, 1296, 864]
    assert step.trace_count == 1


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.LSTMCell(2, 3)
        self.state = None
        self.register_buffer("average", treadle.zeros(3))

    def forward(self, x):
        hidden, cell = self.cell(x, self.state)
        self.state = hidden.detach(), cell.detach()
        self.average = 0.9 * self.average + 0.1 * hidden.detach().mean(0)
        self.batch_size = len(x)
        return hidden


@replays(traces=4)
def test_attributes_that_are_assigned(compile):
    model = Recurrent()
    step = compile(training_step(model, optim.SGD(model.parameters(), lr=0.1)))
    for i in range(10):
        if i == 6:
            model.state, model.batch_size = None, 0
        yield step(treadle.randn(4, 2), treadle.randn(4, 3)), model.state, model.average
        yield model.batch_size


@replays(traces=4)
def test_variables_and_items_that_are_assigned(compile):
    time, total, log = 0.0, treadle.zeros(()), {"size": 0, "stale": None}

    @compile
    def function(x, out):
        nonlocal time, total
        time += 0.1
        total = total + x.sum() * time
        log["size"] = len(x)
        log.pop("stale", None)
        out["double"] = x * 2

    for _ in range(8):
        out = {}
        function(treadle.randn(3), out)
        yield time, total, log, out


@replays()
def test_an_assignment_that_changed_nothing_when_traced(compile):
    model = nn.Linear(1, 1)
    function = compile(lambda x: model.train()(x))
    for _ in range(4):
        yield function(treadle.ones(1)), model.training
        model.eval()


@replays(traces=4)
def test_tensors_that_move(compile):
    model = nn.Linear(2, 1)

    @compile
    def step(x):
        model.zero_grad()
        model(x.unsqueeze_(0)).square().sum().backward()
        for parameter in model.parameters():
            parameter.data = parameter.data - 0.1 * parameter.grad

    history = []
    for _ in range(8):
        history.append(model.state_dict())
        x = treadle.randn(2)
        step(x)
        yield x, history


@replays(traces=2)
def test_compiled_functions_nest(compile):
    model = compile(nn.Linear(2, 1))
    square = compile(lambda x: x * x)
    outer = nn.Sequential(model, nn.Tanh())
    optimizer = optim.SGD(outer.parameters(), lr=0.1)
    step = compile(training_step(outer, optimizer, lambda x, y: square(x - y).mean()))
    for _ in range(4):
        yield step(treadle.randn(3, 2), treadle.randn(3, 1)), outer.state_dict()


@replays(traces=2)
def test_sparse_gradients(compile):
    table = nn.Embedding(10, 2, sparse=True)
    step = compile(training_step(table, optim.SparseAdam(table.parameters(), lr=0.1)))
    for _ in range(4):
        yield step(treadle.randint(10, (3,)), treadle.randn(3, 2))
        yield table.weight, table.weight.grad.to_dense()


class OwnOptimizer(optim.Optimizer):
    @treadle.no_grad()
    def step(self):
        (group,) = self.param_groups
        for parameter in group["params"]:
            state = self.state[parameter]
            if not state:
                state["mean"], state["square"] = (treadle.zeros_like(parameter) for _ in range(2))
            state["mean"].lerp_(parameter.grad, 0.1)
            state["square"] = 0.9 * state["square"] + parameter.grad**2
            parameter.data.addcdiv_(state["mean"], state["square"].sqrt() + 1, value=-group["lr"])


@replays()
def test_an_optimizer_of_ones_own(compile):
    model = nn.Linear(2, 2)
    optimizer = OwnOptimizer(model.parameters(), {"lr": 0.1})
    step = compile(training_step(model, optimizer))
    for _ in range(8):
        optimizer.param_groups[0]["lr"] *= 0.9
        yield step(treadle.randn(3, 2), treadle.randn(3, 2)), optimizer.state_dict()


@replays(traces=2)
def test_objects_that_are_made_inside(compile):
    model = nn.Module()

    @compile
    def policy(x):
        if not hasattr(model, "layer"):
            model.layer = nn.Linear(x.shape[-1], 3)
        return treadle.distributions.Categorical(logits=model.layer(x))

    for _ in range(4):
        choices = policy(treadle.randn(4, 2))
        choices.log_prob(choices.sample()).sum().backward()
        yield choices.logits, grads(model)


@treadle.compile
def doubled(x):
    return x * 2


def test_copying_and_pickling():
    model = treadle.compile(nn.Linear(2, 1))
    x = treadle.ones(2)
    expected = model(x).item()
    assert model.eval() is model and pickle.loads(pickle.dumps(doubled)) is doubled
    for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        clone.bias.data += 1
        assert clone(x).item() == pytest.approx(expected + 1) and clone.trace_count == 1
    assert model(x).item() == expected


def test_a_shallow_copy_of_a_compiled_module_has_attributes_of_its_own():
    model, x = treadle.compile(nn.Linear(2, 1)), treadle.ones(2)
    expected, clone = model(x).item(), copy.copy(model)
    clone.bias = nn.Parameter(model.bias + 1)
    assert clone.weight is model.weight and model(x).item() == expected
    assert clone(x).item() == pytest.approx(expected + 1)


def test_a_hook_gets_the_module_that_it_was_registered_on():
    original, x = nn.Identity(), treadle.ones(1)
    model = treadle.compile(original)
    factors = {original: 2, model: 3}
    for owner in original, model:
        owner.register_forward_hook(lambda module, _, output: output * factors[module])
    assert [model(x).item() for _ in range(3)] == [6] * 3 and model.explain(x).skips_python
    factors[model] = 5
    assert model(x).item() == 10


def test_calls_from_several_threads():
    total = treadle.zeros(1000)
    function = treadle.compile(lambda x: (total.add_(1), x * 2)[1])
    seen = []

    def work(number):
        x = treadle.full((1000,), float(number))
        seen.append(all(function(x).sum().item() == 2000 * number for _ in range(200)))

    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert seen == [True] * 4 and (total == 800).all()


@pytest.mark.parametrize("report", ["explain", "profile"])
def test_reports_change_nothing(report):
    model = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Dropout())
    optimizer = optim.Adam(model.parameters())
    step = treadle.compile(training_step(lambda x: model(x), optimizer))
    batch = treadle.randn(8, 2), treadle.randn(8, 4)

    def state():
        parts = model.state_dict(), grads(model), optimizer.state_dict(), treadle.get_rng_state()
        return snapshot(parts)

    for _ in range(2):
        before, pending = state(), model[0].weight.square().sum()
        assert "test_effects.py" in str(getattr(step, report)(*batch))
        assert_same(state(), before)
        pending.backward()
        step(*batch)
