"""The tree of modules: members, containers, state and hooks."""

import copy
import pickle
from collections import OrderedDict

import pytest
import torch

import treadle
from tests.op_db import assert_agrees
from treadle import nn


def tree(library):
    """Shared, absent, replaced and deleted members, in every kind of container."""
    nn = library.nn
    root = nn.Module()
    root.late = None
    root.first = nn.Linear(2, 2)
    root.scale = nn.Parameter(library.ones(2))
    root.register_buffer("count", library.zeros(1))
    root.register_buffer("scratch", library.zeros(1), persistent=False)
    root.register_parameter("absent", None)
    root.total = nn.Buffer(library.zeros(2))
    root.layers = nn.ModuleList([root.first, None, nn.BatchNorm1d(2), nn.PReLU()])
    root.layers.insert(1, nn.LayerNorm(2))
    del root.layers[-1]
    root.heads = nn.ModuleDict({"b": nn.Linear(2, 1), "a": nn.Linear(2, 1, bias=False)})
    root.heads["b"].weight = root.heads["a"].weight
    root.vectors = nn.ParameterList([library.ones(1), root.scale])
    root.named = nn.ParameterDict({"z": library.ones(1), "y": library.ones(2)})
    root.tail = nn.Sequential(OrderedDict(a=nn.PReLU(), b=nn.PReLU(), c=nn.PReLU()))[1:]
    root.late = nn.Parameter(library.ones(3))
    root.count = library.ones(1)
    root.gone = nn.Linear(1, 1)
    del root.gone
    root.changed = nn.Linear(1, 1)
    root.changed = nn.Parameter(library.ones(1))
    return root


@pytest.mark.parametrize(
    "walk",
    [
        lambda root: root.state_dict(prefix="x.").items(),
        lambda root: root.named_parameters(),
        lambda root: root.named_parameters("x", remove_duplicate=False),
        lambda root: root.named_parameters(recurse=False),
        lambda root: root.named_buffers(),
        lambda root: root.named_children(),
        lambda root: root.named_modules(),
        lambda root: root.named_modules(remove_duplicate=False),
        lambda root: root.heads.items(),
        lambda root: root.layers[1:]._modules.items(),
        lambda root: copy.deepcopy(root).named_parameters(),
        lambda root: pickle.loads(pickle.dumps(root)).named_parameters(),
    ],
)
def test_names_and_their_order_are_pytorchs(walk):
    assert [name for name, _ in walk(tree(treadle))] == [name for name, _ in walk(tree(torch))]


@pytest.mark.parametrize(
    ("misuse", "error"),
    [
        (lambda root, x: setattr(root, "scale", x), TypeError),
        (lambda root, x: setattr(root, "first", x), TypeError),
        (lambda root, x: setattr(root, "count", 3), TypeError),
        (lambda root, x: root.register_buffer("scale", x), KeyError),
        (lambda root, x: root.register_buffer("a.b", x), KeyError),
        (lambda root, x: root.layers.append(x), TypeError),
        (lambda root, x: root.layers[4], IndexError),
        (lambda root, x: root.heads["training"], KeyError),
        (lambda root, x: root.get_parameter("first.other"), AttributeError),
        (lambda root, x: root.train("yes"), ValueError),
        (lambda root, x: root.to(x.long().dtype), TypeError),
        (lambda root, x: root(x), NotImplementedError),
    ],
)
@pytest.mark.parametrize("library", [torch, treadle])
def test_misuse_raises_and_changes_nothing(library, misuse, error):
    root = tree(library)
    before = repr(root), list(root.state_dict())
    with pytest.raises(error):
        misuse(root, library.ones(2))
    assert (repr(root), list(root.state_dict())) == before


def test_members_are_plain_attributes():
    layer = nn.Linear(2, 3)
    assert vars(layer)["weight"] is layer.get_parameter("weight")
    with pytest.raises(TypeError):
        layer._parameters["weight"] = None


def test_a_parameter_shares_memory_but_not_history():
    source = treadle.ones(2, requires_grad=True) * 2
    parameter = nn.Parameter(source)
    assert parameter.is_leaf and parameter.data_ptr() == source.data_ptr()
    assert type(parameter * 2) is treadle.Tensor
    assert type(copy.deepcopy(parameter)) is nn.Parameter


def test_conversion_keeps_the_parameters_that_an_optimizer_holds():
    model = nn.BatchNorm1d(2)
    weight = model.weight
    model(treadle.randn(3, 2)).sum().backward()
    assert model.double().weight is weight
    assert {weight.dtype, weight.grad.dtype, model.running_var.dtype} == {treadle.float64}
    assert model.num_batches_tracked.dtype is treadle.int64


def test_zero_grad():
    model = nn.Linear(2, 1)
    model(treadle.ones(2)).backward()
    model.zero_grad(set_to_none=False)
    assert model.weight.grad.tolist() == [[0, 0]]
    model.zero_grad()
    assert model.weight.grad is None


def test_printing():
    model = nn.Sequential(nn.Conv2d(1, 2, 3, bias=False), nn.Sequential(nn.LeakyReLU(0.2)))
    assert str(model).splitlines() == [
        "Sequential(",
        "  (0): Conv2d(in_channels=1, out_channels=2, kernel_size=(3, 3), bias=False)",
        "  (1): Sequential(",
        "    (0): LeakyReLU(negative_slope=0.2)",
        "  )",
        ")",
    ]


def values(module):
    return {key: tensor.tolist() for key, tensor in module.state_dict().items()}


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda state: state.pop("1.bias"), 'Missing key.*"1.bias"'),
        (lambda state: state.update(extra=treadle.ones(1)), 'Unexpected key.*"extra"'),
        (lambda state: state.update({"1.bias": treadle.ones(1)}), r"1.bias.*\[1\].*\[4\]"),
        (lambda state: state.update({"1.bias": [0.0] * 4}), '"1.bias" must be a tensor'),
    ],
)
def test_a_bad_state_is_named_and_loads_nothing(spoil, message):
    model, other = (nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 4)) for _ in range(2))
    before, state = values(model), other.state_dict()
    spoil(state)
    with pytest.raises(RuntimeError, match=message):
        model.load_state_dict(state)
    assert values(model) == before


@pytest.mark.parametrize("assign", [False, True])
def test_a_partial_state_loads_on_request(assign):
    model, bias = nn.Linear(2, 1), treadle.tensor([5.0])
    keys = model.load_state_dict({"bias": bias, "other": bias}, strict=False, assign=assign)
    assert keys == (["weight"], ["other"])
    assert model.bias.tolist() == [5] and model.bias.requires_grad
    assert (model.bias.data_ptr() == bias.data_ptr()) == assign


def hooked_run(library, input_requires_grad):
    layer, seen = library.nn.PReLU(), []
    layer.register_forward_pre_hook(lambda _, args: args[0] - 2)
    layer.register_forward_pre_hook(lambda _, args: (args[0] * 3,), prepend=True)
    layer.register_forward_pre_hook(
        lambda _, args, kwargs: ((args[0] + 0.5,), kwargs), with_kwargs=True
    )
    layer.register_forward_hook(lambda _, args, output: seen.extend([*args, output]))
    layer.register_forward_hook(lambda _, args, kwargs, output: output**2, with_kwargs=True)
    layer.register_forward_hook(lambda _, args, output: output * 0).remove()
    layer.register_full_backward_pre_hook(lambda _, grads: (grads[0] * 5,))
    layer.register_full_backward_hook(lambda _, inputs, outputs: seen.extend([*inputs, *outputs]))
    if input_requires_grad:
        layer.register_full_backward_hook(lambda _, inputs, outputs: (inputs[0] + 1,))
    x = library.tensor([-1.0, 2.0], requires_grad=input_requires_grad)
    output = layer(x)
    output.sum().backward()
    return [output, x.grad, layer.weight.grad, *seen]


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("input_requires_grad", [False, True])
def test_hooks_see_and_change_what_pytorchs_do(input_requires_grad):
    runs = (hooked_run(library, input_requires_grad) for library in (treadle, torch))
    for actual, expected in zip(*runs, strict=True):
        assert_agrees(actual, expected)


def test_only_hooks_that_ask_for_it_run_after_an_error():
    layer, seen = nn.Linear(2, 2), []
    layer.register_forward_hook(lambda *_: seen.append("plain"))
    layer.register_forward_hook(lambda *_: seen.append("always"), always_call=True)
    with pytest.raises(RuntimeError):
        layer(treadle.ones(3))
    assert seen == ["always"]
