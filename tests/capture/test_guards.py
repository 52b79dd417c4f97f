"""Nothing that a compiled function read may go stale."""

import argparse
import collections
import copy
import functools
import math
import sys
import types
import typing

import numpy as np
import pytest

import treadle
from tests.capture.replay import grads, replays, training_step
from treadle import nn, optim, tensor
from treadle.compiler import compiled
from treadle.distributions import Normal, kl_divergence

SCALE = 1


class Plain:
    value = 0


class Slotted:
    __slots__ = ("value",)


class Computed:
    @property
    def value(self):
        return self.hidden

    @value.setter
    def value(self, value):
        self.hidden = value


class Forwarding:
    def __init__(self):
        self.__dict__["table"] = {}

    def __getattr__(self, name):
        if name not in self.table:
            raise AttributeError(name)
        return self.table[name]

    def __setattr__(self, name, value):
        self.table[name] = value


def attribute_of(owner):
    return (lambda: owner.value), functools.partial(setattr, owner, "value")


def item_of(owner, key):
    return (lambda: owner[key]), functools.partial(owner.__setitem__, key)


def global_variable():
    return (lambda: SCALE), functools.partial(setattr, sys.modules[__name__], "SCALE")


def closure_cell():
    value = None

    def assign(new):
        nonlocal value
        value = new

    return (lambda: value), assign


def class_attribute():
    class Base:
        value = None

    owner = type("Derived", (Base,), {})()
    return (lambda: owner.value), functools.partial(setattr, Base, "value")


def computed_name():
    owner, suffix = Plain(), 1
    return (lambda: getattr(owner, f"v{suffix}")), functools.partial(setattr, owner, "v1")


def behind_super():
    read, assign = closure_cell()

    class Base:
        def helper(self):
            return read()

    class Derived(Base):
        def __call__(self):
            return super().helper()

    return Derived(), assign


def behind_decorators():
    read, assign = closure_cell()
    return functools.partial(treadle.no_grad()(read)), assign


def behind_an_instance_made_inside():
    read, assign = closure_cell()

    class Helper:
        def __init__(self):
            self.found = read()

    return (lambda: Helper().found), assign


def default_argument():
    options = {}
    return (lambda options=options: options["a"]), functools.partial(options.__setitem__, "a")


def through_globals():
    return (lambda: globals().get("LATE")), functools.partial(globals().__setitem__, "LATE")


def nested_containers():
    tree = {"a": ([0, {}],)}
    return (lambda: tree["a"][0][1]["b"]), functools.partial(tree["a"][0][1].__setitem__, "b")


PLACES = {
    **{
        place.__name__: place
        for place in (
            global_variable,
            closure_cell,
            class_attribute,
            computed_name,
            behind_super,
            behind_decorators,
            behind_an_instance_made_inside,
            default_argument,
            through_globals,
            nested_containers,
        )
    },
    **{
        kind.__name__: lambda kind=kind: attribute_of(kind())
        for kind in (Plain, Slotted, Computed, Forwarding, nn.Module, types.SimpleNamespace)
    },
    "namespace": lambda: attribute_of(argparse.Namespace()),
    "module": lambda: attribute_of(types.ModuleType("settings")),
    "tensor": lambda: attribute_of(treadle.zeros(1)),
    "function": lambda: attribute_of(lambda: None),
    "list": lambda: item_of([0, 0], 1),
    "deque": lambda: item_of(collections.deque([0]), 0),
    "defaultdict": lambda: item_of(collections.defaultdict(int), "a"),
    "UserDict": lambda: item_of(collections.UserDict(), "a"),
}


def test_a_type_variable_is_reached():
    kind = typing.TypeVar("kind")
    function = treadle.compile(lambda x: typing.cast(kind, x * 2))
    assert [function(treadle.ones(1)).item() for _ in range(3)] == [2] * 3


def test_a_function_that_is_renamed():
    def named():
        pass

    function = treadle.compile(lambda x: x * len(named.__name__))
    for name in "a", "a", "abc", "abc", "ab":
        named.__name__ = name
        assert function(treadle.ones(1)).item() == len(name)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(("kind", "traces"), [(int, 6), (float, 2), (tensor, 3)])
def test_a_changed_value_is_seen(place, kind, traces):
    read, assign = PLACES[place]()
    function = treadle.compile(lambda x: x * read())
    for value in (2.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 2.0):
        assign(kind(value))
        assert function(treadle.ones(1)).item() == value
    assert function.trace_count <= traces


@replays()
def test_the_order_of_keys(compile):
    def first(x):
        return x * next(iter(table.values()))

    def rotate(x):
        key = next(iter(table))
        table[key] = table.pop(key)
        return first(x)

    for kind in (dict, collections.OrderedDict):
        for size in (3, 100):
            table = kind({key: key for key in range(size)})
            functions = compile(first), compile(rotate)
            for function in functions * 4:
                yield function(treadle.ones(1)), table


@replays()
def test_reloaded_code(compile):
    def scale(x, factor=2):
        return x * factor

    class Shift:
        def __call__(self, x):
            return x + 1

    shift, x = Shift(), treadle.ones(1)
    function = compile(lambda x: shift(scale(x)))
    yield function(x)
    scale.__defaults__ = (3,)
    yield function(x)
    scale.__code__ = (lambda x, factor: x / factor).__code__
    yield function(x)
    shift.__class__ = type("Other", (), {"__call__": lambda self, x: -x})
    yield function(x)


@replays(traces=4)  # pandas fills a cache of its own on the first call.
def test_pandas_frames_that_are_reached(compile):
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"weight": [1.0, math.nan], "name": ["a", "b"]})
    settings = pandas.Series({"scale": 2.0})
    function = compile(lambda x: x * tensor(frame["weight"]) * settings["scale"])
    yield [function(tensor(1.0)) for _ in range(5)]
    frame["weight"] = [7.0, 8.0]
    yield function(tensor(1.0))
    settings["scale"] = 4.0
    yield function(tensor(1.0))


@replays()
def test_a_long_list_of_numbers(compile):
    numbers = [0.0] * 200_000
    function = compile(lambda x: x * numbers[700])
    for value in (1.0, 1.0, 2.0, 3.0):
        numbers[700] = value
        yield function(treadle.ones(1))


@replays(traces=2)
def test_hyperparameters_are_inputs(compile):
    model = nn.Linear(3, 2)
    optimizer = optim.AdamW(model.parameters())
    step = compile(training_step(model, optimizer))
    for i in range(6):
        settings = {"lr": 0.5 / (i + 1), "betas": (0.9 - i / 10, 0.99), "weight_decay": i / 7}
        optimizer.param_groups[0].update(settings)
        yield step(treadle.randn(4, 3), treadle.randn(4, 2)), model.state_dict(), grads(model)


@pytest.mark.parametrize(
    ("kind", "slope", "rates", "expected"),
    [
        (optim.SGD, 1, [0.5, 0.25, 0, 0.125], [0.5, 0.25, 0.25, 0.125]),
        (optim.Adam, 2, [0.1] * 4, [0.9, 0.8, 0.7, 0.6]),
    ],
)
def test_known_trajectories(kind, slope, rates, expected):
    w = tensor(1.0, requires_grad=True)
    optimizer = kind([w], lr=1.0)
    step = treadle.compile(training_step(lambda x: w * x, optimizer, lambda loss, _: loss))
    for rate, value in zip(rates, expected):
        optimizer.param_groups[0]["lr"] = rate
        step(slope, None)
        assert w.item() == pytest.approx(value)


@replays(traces=2)
def test_train_and_eval(compile):
    model = nn.Sequential(nn.BatchNorm1d(1), nn.Dropout())
    function = compile(lambda x: model(x))
    for mode in (True, False, True, False, False):
        model.train(mode)
        yield function(tensor([[2.0], [6.0]])), model.state_dict()


@replays()
def test_replaced_weights(compile):
    model = nn.Sequential(nn.Linear(1, 1))
    function = compile(model)
    for change in (
        lambda: model.load_state_dict({"0.weight": tensor([[5.0]]), "0.bias": tensor([1.0])}),
        lambda: setattr(model[0], "weight", nn.Parameter(tensor([[7.0]]))),
        lambda: setattr(model[0].weight, "data", tensor([[8.0]])),
        lambda: model[0].weight.detach().numpy().fill(9),
        lambda: setattr(model[0], "bias", None),
        lambda: model.append(nn.Tanh()),
        lambda: model.__setitem__(1, nn.Sigmoid()),
        lambda: model.requires_grad_(False),
        lambda: model[0].register_forward_hook(lambda module, args, output: -output),
        lambda: setattr(model[1], "forward", treadle.sin),
    ):
        yield function(tensor([[0.25]]))
        change()
        yield function(tensor([[0.25]]))


@replays()
def test_frozen_layers_hooks_and_a_reset_optimizer(compile):
    model = nn.Linear(2, 1)
    optimizer = optim.Adam(model.parameters(), lr=0.1)
    step = compile(training_step(model, optimizer))
    for change in (
        lambda: model.bias.requires_grad_(False),
        lambda: model.bias.requires_grad_(True),
        lambda: model.weight.register_hook(lambda grad: -grad),
        optimizer.state.clear,
        optimizer.state.clear,
        lambda: optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict())),
    ):
        change()
        for _ in range(2):
            yield step(treadle.randn(4, 2), treadle.randn(4, 1)), model.state_dict(), grads(model)


@replays()
def test_modes(compile):
    w = treadle.ones(2, requires_grad=True)
    function = compile(lambda: w * 2 + treadle.ones(2))
    for _ in range(2):
        yield function()
        with treadle.no_grad():
            yield function()
        treadle.set_default_dtype(treadle.float64)
        try:
            yield function()
        finally:
            treadle.set_default_dtype(treadle.float32)


@replays(traces=2)
def test_each_object_has_its_own_trace(compile):
    class Scaler:
        def __init__(self, w):
            self.w = w
            self.step = 0

        @compile
        def apply(self, x):
            return x * self.w

    scalers = Scaler(4), Scaler(7)
    for scaler in scalers * 3:
        scaler.step += 1  # It is not read, so it costs no trace.
        yield scaler.apply(treadle.ones(1))


@replays()
def test_numpy_arrays_that_are_reached(compile):
    array = np.arange(4, dtype=np.float32)
    function = compile(lambda x: x * treadle.from_numpy(array) + float(array.sum()))
    for i in range(4):
        array[i] += i
        yield function(treadle.ones(4))


@replays()
def test_a_module_that_is_copied_inside(compile):
    model = nn.Linear(2, 2)
    function = compile(lambda x: copy.deepcopy(model)(x).detach())
    for _ in range(4):
        model.weight.data = treadle.randn(2, 2)
        yield function(treadle.ones(2))


@replays()
def test_lists_of_other_classes(compile):
    class Doubling(list):
        def __getitem__(self, position):
            return 2 * super().__getitem__(position)

    for scales in (Doubling([1]), collections.UserList([1])):
        function = compile(lambda x, scales=scales: x * scales[0])
        for scales[0] in (1, 3):
            yield function(treadle.ones(1))


@replays()
def test_an_inherited_attribute_that_comes_to_be_hidden(compile):
    class Base:
        scale = 1

    class Derived(Base):
        pass

    settings = Derived()
    function = compile(lambda x: x * settings.scale)
    yield function(treadle.ones(1))
    Derived.scale = 2
    yield function(treadle.ones(1))
    settings.__dict__ = {"scale": 3}
    yield function(treadle.ones(1))


@replays()
def test_a_keyword_default_that_is_changed(compile):
    def scaled(x, *, scale=1.0):
        return x * scale

    function = compile(scaled)
    for scaled.__kwdefaults__["scale"] in (1.0, 2.0, 3.0):
        yield function(treadle.ones(1))


def test_a_class_with_annotations_is_left_as_it_was():
    class Annotated(nn.Identity):
        scale: float

    model, members = Annotated(), set(vars(Annotated))
    treadle.compile(lambda x: model(x))(treadle.ones(1))
    assert set(vars(Annotated)) == members


def test_new_recordings_warn_with_their_cause_and_are_bounded(monkeypatch):
    monkeypatch.setattr(compiled, "COMPILED_AT_ONCE", 0)
    monkeypatch.setattr(compiled, "MAX_RECORDINGS", 10)
    function = treadle.compile(lambda x: x + 1)
    with pytest.warns(compiled.RetraceWarning, match="8 recordings because") as caught:
        for axes in range(20):
            assert function(treadle.ones([1] * axes)).sum() == 2
    assert [warning.filename for warning in caught] == [__file__]
    assert function.trace_count == 10


def test_the_warning_names_the_value_that_changed():
    epoch = 0
    function = treadle.compile(lambda x: x.roll(epoch) + 1)
    with pytest.warns(compiled.RetraceWarning, match="because epoch changed"):
        for epoch in range(10):  # noqa: B007
            function(treadle.ones(10))


def test_an_unchanged_dict_is_read_again_after_another_was_refused():
    function = treadle.compile(lambda batch: batch["x"] + 1)
    first, second = {"x": tensor(1.0), "y": 0}, {"x": tensor(5.0), "z": 0}
    batches = [first, first, second, first, second] * 2
    assert [function(batch).item() for batch in batches] == [2, 2, 6, 2, 6] * 2


@pytest.mark.parametrize(
    "function",
    [
        lambda x: treadle.nn.functional.one_hot(x.long(), 3),
        lambda x: kl_divergence(Normal(x, 1.0), Normal(0.0, x)),
    ],
)
def test_helpers_that_are_not_recorded_themselves_are_skipped(function):
    assert treadle.compile(function).explain(treadle.ones(2)).skips_python
