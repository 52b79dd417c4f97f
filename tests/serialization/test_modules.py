"""Whole modules are saved as data, and rebuilt without running their classes' code."""

import argparse
import collections
import io
import json

import pytest
import safetensors.numpy

import treadle
from treadle import nn
from treadle.nn import functional as F
from treadle.serialization import safe_globals


def saved(obj):
    file = io.BytesIO()
    treadle.save(obj, file)
    return io.BytesIO(file.getvalue())


def copy_of(obj):
    return treadle.load(saved(obj), weights_only=False)


def from_outline(outline, arrays=None):
    metadata = {"treadle": json.dumps({"version": 2, "outline": outline})}
    contents = safetensors.numpy.save(arrays or {}, metadata)
    return treadle.load(io.BytesIO(contents), weights_only=False)


class Tied(nn.Module):
    def __init__(self):
        self.embed, self.decode = nn.Embedding(5, 4), nn.Linear(4, 5)
        self.decode.weight = self.embed.weight
        self.layers = nn.ModuleList([nn.TransformerEncoderLayer(4, 2, 8, activation=F.gelu)] * 2)
        self.rest = nn.ModuleDict({"rnn": nn.LSTM(4, 4), "norm": nn.BatchNorm1d(4)})
        self.register_buffer("scale", treadle.tensor(2.0), persistent=False)
        self.graph = treadle.eye(3).flip(0).to_sparse()
        self.args = argparse.Namespace(activation=treadle.tanh)
        self.rest.owners = [self]

    def forward(self, tokens):
        x = self.graph @ self.embed(tokens)
        for layer in self.layers:
            x = layer(x)
        x = self.rest["norm"](self.rest["rnn"](x)[0])
        return self.decode(self.args.activation(x)) * self.scale


def test_a_model_keeps_its_results_and_its_ties():
    model, tokens = Tied().eval(), treadle.tensor([1, 4, 2])
    model.decode.bias.requires_grad_(False)
    copy = copy_of(model)
    assert copy(tokens).equal(model(tokens))
    assert (repr(copy), list(copy.state_dict())) == (repr(model), list(model.state_dict()))
    assert copy.decode.weight is copy.embed.weight
    assert copy.layers[0] is copy.layers[1]
    assert copy.rest.owners[0] is copy
    assert [p.requires_grad for p in copy.parameters()] == [
        p.requires_grad for p in model.parameters()
    ]


def test_a_compiled_module_is_saved_as_its_original():
    model = treadle.compile(nn.Linear(2, 2))
    copy = copy_of(model)
    assert type(copy) is nn.Linear
    assert copy.weight.equal(model.weight)


def test_a_module_needs_consent():
    model = nn.Sequential(nn.ReLU())
    with safe_globals([nn.Sequential]):
        with pytest.raises(RuntimeError, match=r"treadle\.nn:ReLU.*weights_only=False"):
            treadle.load(saved(model))
        with safe_globals([nn.ReLU]):
            assert repr(treadle.load(saved(model))) == repr(model)
    with pytest.raises(RuntimeError, match=r"treadle\.nn:Sequential"):
        treadle.load(saved(model), weights_only=True)


def test_no_code_of_the_class_runs():
    class Watched(nn.Module):
        pass

    def record(*args, **kwargs):
        calls.append(args)

    calls, file = [], saved({"model": [Watched()]})
    for name in "new", "init", "setattr", "getattribute", "hash", "eq", "iter", "len":
        setattr(Watched, f"__{name}__", record)
    assert type(treadle.load(file, weights_only=False)["model"][0]) is Watched
    assert len(calls) == 0


def holding(value):
    module = nn.Module()
    module.held = value
    return module


class Restored(nn.Module):
    def __setstate__(self, state):
        raise AssertionError


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (holding(lambda x: x), r"obj\['held'\] \(function\)"),
        (holding([treadle.save]), r"obj\['held'\]\[0\] \(function\)"),
        (holding(nn.ReLU), r"\(type\)"),
        (holding(collections.defaultdict(list)), "defaultdict"),
        (holding({nn.ReLU(): 1}), "a module as a key"),
        (nn.utils.weight_norm(nn.Linear(2, 2)), r"has hooks.*state_dict"),
        (Restored(), "Restored defines __setstate__"),
    ],
)
def test_what_would_not_come_back_is_refused_at_the_save(module, message):
    with pytest.raises(TypeError, match=message):
        saved(module)


RELU = {"module": [0, "treadle.nn:ReLU", {}]}


@pytest.mark.parametrize(
    ("outline", "message"),
    [
        ({"module": [0, "pathlib:Path", {}]}, "import or define"),
        ({"module": [0, f"{__name__}:Restored", {}]}, "without running code"),
        ({"function": "treadle:save"}, "lacks the entry"),
        ({"function": "os:getcwd"}, "lacks the entry"),
        ({"set": [{"tuple": [RELU]}]}, "in a set"),
        ({"dict": [RELU]}, "malformed"),
        ({"same_module": 3}, "lacks the entry"),
    ],
)
def test_a_file_can_name_nothing_else(outline, message):
    with pytest.raises(RuntimeError, match=message):
        from_outline(outline)


def test_version_2_as_first_written():
    """A module's attributes are a stored format, so renaming one needs a migration."""
    linear = {
        "training": True,
        "in_features": 2,
        "out_features": 1,
        "_parameter_names": {"tuple": ["weight"]},
        "weight": {"parameter": ["w", True]},
        "bias": None,
    }
    outer = {"training": True, "_child_names": {"tuple": ["0"]}}
    outer["0"] = {"module": [1, "treadle.nn:Linear", linear]}
    arrays = {"w": treadle.tensor([[2.0, 3.0]]).numpy()}
    model = from_outline({"module": [0, "treadle.nn:Sequential", outer]}, arrays)
    assert (model(treadle.ones(2)).item(), list(model.state_dict())) == (5, ["0.weight"])


def test_a_file_has_the_lowest_version_that_holds_it():
    assert b'version\\":1' in saved(nn.Linear(1, 1).state_dict()).read()
    assert b'version\\":2' in saved(nn.Linear(1, 1)).read()
