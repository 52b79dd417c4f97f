"""The transforms on modules: ensembles, gradients for each sample, and skipping the Python."""

import copy

import pytest

import treadle
from tests.modes import eager_and_compiled
from treadle import nn, optim
from treadle.func import functional_call, grad, jacfwd, jacrev, stack_module_state, vmap
from treadle.nn import functional as F
from treadle.testing import assert_close


@pytest.fixture(autouse=True)
def seeded():
    treadle.manual_seed(0)


def network():
    return nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.GELU(), nn.Linear(8, 2))


@pytest.mark.parametrize("is_compiled", [False, True])
def test_an_ensemble_trains_as_its_members_would(is_compiled):
    members = [network() for _ in range(3)]
    base, (parameters, buffers) = copy.deepcopy(members[0]), stack_module_state(members)
    together = optim.SGD(parameters.values(), lr=0.1)
    apart = optim.SGD(nn.ModuleList(members).parameters(), lr=0.1)

    def loss(parameters, buffers, x, y):
        return F.cross_entropy(functional_call(base, (parameters, buffers), x), y)

    def step(x, y):
        together.zero_grad()
        vmap(loss, (0, 0, None, 0))(parameters, buffers, x, y).sum().backward()
        together.step()

    step = treadle.compile(step, fullgraph=True) if is_compiled else step
    for _ in range(4):
        x, y = treadle.randn(6, 3), treadle.randint(2, (3, 6))
        step(x, y)
        apart.zero_grad()
        sum(F.cross_entropy(member(x), own) for member, own in zip(members, y)).backward()
        apart.step()
    assert_close((parameters, buffers), stack_module_state(members))
    assert base[1].num_batches_tracked == 0


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.cell = nn.Embedding(7, 3, sparse=True), nn.GRU(3, 4)

    def forward(self, words):
        return self.cell(self.table(words))[0]


@eager_and_compiled
def test_gradients_for_each_sample(prepare):
    model, words = Reader(), treadle.randint(7, (3, 4))
    parameters = {name: x.detach() for name, x in model.named_parameters()}
    each = vmap(grad(lambda p, x: functional_call(model, p, x).square().sum()), (None, 0))
    found = prepare(each)(parameters, words)
    for i, sample in enumerate(words):
        model.zero_grad()
        model(sample).square().sum().backward()
        for name, parameter in model.named_parameters():
            assert_close(found[name][i], parameter.grad.to_dense())
            assert not found[name].requires_grad


@pytest.mark.parametrize("jacobian", [jacrev, jacfwd])
def test_jacobian_of_a_recurrent_layer(jacobian):
    layer, x = nn.LSTM(2, 3), treadle.randn(4, 2)
    expected = treadle.autograd.functional.jacobian(lambda x: layer(x)[0], x)
    assert_close(jacobian(lambda x: layer(x)[0])(x), expected)


def test_a_skipped_call_sees_changes():
    model, scale = nn.Sequential(nn.Linear(2, 2), nn.LeakyReLU(0.5)), [1.0]
    given = {"0.weight": treadle.randn(3, 2, 2)}
    mapped = vmap(grad(lambda p, x: functional_call(model, p, x).sum() * scale[0]), (0, None))
    compiled, x = treadle.compile(lambda x: mapped(given, x)), treadle.randn(5, 2)
    assert "skip the Python" in compiled.explain(x).summary()
    changes = [
        lambda: scale.insert(0, 2.0),
        lambda: setattr(model[1], "negative_slope", 0.1),
        lambda: setattr(model[0], "bias", nn.Parameter(treadle.full((2,), -3.0))),
        lambda: given.update({"0.weight": treadle.randn(3, 2, 2)}),
        lambda: given.update({"0.bias": treadle.randn(3, 2)}),
        lambda: model.append(nn.Tanh()),
    ]
    for change in changes:
        compiled(x), compiled(x)
        change()
        assert_close(compiled(x), mapped(given, x))


@eager_and_compiled
def test_a_function_with_effects_runs_on_every_call(prepare):
    calls = []
    mapped = prepare(vmap(grad(lambda x: calls.append(x.shape) or x.sum() * len(calls))))
    assert [mapped(treadle.ones(2, 1))[0].item() for _ in range(4)] == [1, 2, 3, 4]


def test_tied_weights():
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False))
    model[1].weight = model[0].weight = nn.Parameter(treadle.ones(1, 1))
    x, three = treadle.ones(1), treadle.full((1, 1), 3.0)
    assert functional_call(model, {"1.weight": three}, x, strict=True) == 9
    assert functional_call(model, {"1.weight": three}, x, tie_weights=False) == 3
    with pytest.raises(ValueError, match="tied"):
        functional_call(model, {"0.weight": three, "1.weight": three + 1}, x)


def test_the_module_is_restored_after_an_error():
    model = nn.Linear(2, 2)
    before = dict(vars(model))
    with pytest.raises(RuntimeError):
        functional_call(model, {"weight": treadle.ones(5, 5), "new": treadle.ones(1)}, model.bias)
    assert vars(model).keys() == before.keys()
    assert model.weight is before["weight"]


def test_an_assigned_buffer_goes_to_the_dict():
    class Counter(nn.Module):
        def forward(self):
            self.count = self.count + 1

    model, state = Counter(), {"count": treadle.tensor(5)}
    model.register_buffer("count", treadle.tensor(0))
    functional_call(model, state)
    assert (model.count, state["count"]) == (0, 6)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda m: functional_call(m, {}, strict=True), RuntimeError, "missing keys .'bias'"),
        (lambda m: functional_call(m, {"a.b": m.bias}), AttributeError, "no submodule 'a'"),
        (lambda m: functional_call(m, {"bias": 1.0}), TypeError, "not a tensor"),
        (lambda m: functional_call(m, [{"bias": m.bias}] * 2), ValueError, "more than one"),
        (lambda m: stack_module_state([]), RuntimeError, "at least one"),
        (lambda m: stack_module_state([m, nn.Linear(2, 2).eval()]), RuntimeError, "mode"),
    ],
)
def test_bad_input(call, error, words):
    with pytest.raises(error, match=words):
        call(nn.Linear(2, 2))
