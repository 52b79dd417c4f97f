"""ONNX Runtime runs each exported model at other batch sizes, and must give the eager results."""

import functools
import io

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnxruntime.quantization import quantize_dynamic
from torch.utils._pytree import tree_map

import treadle
from tests.core.test_samples import TRACEABLE
from tests.op_db import entries, function_named, samples_of, translate
from treadle import nn
from treadle.core.trees import leaves_of
from treadle.nn import functional as F


def tensors_in(nest):
    return list(filter(treadle.is_tensor, leaves_of(nest)))


def exported(model, args, **options):
    file = io.BytesIO()
    treadle.onnx.export(model, args, file, **options)
    proto = onnx.load_from_string(file.getvalue())
    onnx.checker.check_model(proto, full_check=True)
    return proto


def run(proto, args):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    names = [value.name for value in proto.graph.input]
    return session.run(
        None, {name: x.numpy(force=True) for name, x in zip(names, tensors_in(args))}
    )


def assert_reproduces(proto, model, args):
    with treadle.no_grad():
        expected = tensors_in(model(*(x.clone() if treadle.is_tensor(x) else x for x in args)))
    for actual, wanted in zip(run(proto, args), expected, strict=True):
        if wanted.is_floating_point():
            np.testing.assert_allclose(actual, wanted.numpy(force=True), 1e-4, 1e-5, strict=True)
        else:
            np.testing.assert_array_equal(actual, wanted.numpy(), strict=True)


def check(model, make_args, example=4, others=(1, 4, 9)):
    treadle.manual_seed(0)
    proto = exported(model, make_args(example))
    if isinstance(model, nn.Module):
        model.eval()
    for batch in others:
        assert_reproduces(proto, model, make_args(batch))
    return proto


def floats(*shape):
    return lambda batch: (treadle.randn(batch, *shape),)


def indices(low, high, *shape):
    return lambda batch: (treadle.randint(low, high, (batch, *shape)),)


def shapes(values):
    dimensions = (value.type.tensor_type.shape.dim for value in values)
    return [[each.dim_param or each.dim_value for each in shape] for shape in dimensions]


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(30, 16), nn.Embedding(12, 16)
        layer = nn.TransformerEncoderLayer(16, 4, 24, activation="gelu", batch_first=True)
        self.encoder, self.head = nn.TransformerEncoder(layer, 2), nn.Linear(16, 30)

    def forward(self, tokens):
        places = treadle.arange(tokens.shape[1])
        x = self.tokens(tokens) + self.positions(places)
        return self.head(self.encoder(x, places > places[:, None], tokens.cumsum(1) > 120))


class Sparse(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.SparseLinear(50, 8), nn.Linear(8, 3)

    def forward(self, features, values):
        buckets = (features >= 0).sum(1) % 3
        return F.select_bucket(self.head(F.screlu(self.table(features, values))), buckets, 3)


def mlp():
    return nn.Sequential(
        nn.Linear(6, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(), nn.Linear(16, 3)
    )


def convolutional():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1),
        nn.BatchNorm2d(8),
        nn.MaxPool2d(3, 2, padding=1, ceil_mode=True),
        nn.Conv2d(8, 4, (2, 3), stride=(2, 1), padding=(1, 2), dilation=(1, 2), groups=2),
        nn.ReLU(),
        nn.AvgPool2d(2),
        nn.Flatten(),
        nn.Linear(24, 5),
    )


def sparse_batch(batch):
    return treadle.randint(-1, 50, (batch, 7)), treadle.randn(batch, 7)


MODELS = {
    "mlp": (mlp, floats(6)),
    "convolutional": (convolutional, floats(3, 12, 11)),
    "transformer": (Transformer, indices(0, 30, 9)),
    "sparse": (Sparse, sparse_batch),
}
LAYERS = {
    "conv1d": (lambda: nn.Conv1d(3, 2, 4, padding="same", padding_mode="reflect"), floats(3, 9)),
    "conv3d": (lambda: nn.Conv3d(2, 2, 2, bias=False), floats(2, 3, 4, 5)),
    "depthwise": (lambda: nn.Conv2d(3, 3, 3, groups=3), floats(3, 5, 5)),
    "transposed": (lambda: nn.ConvTranspose2d(2, 3, 3, 2, 1), floats(2, 4, 5)),
    "indices": (lambda: nn.MaxPool2d(2, return_indices=True), floats(2, 4, 6)),
    "adaptive": (lambda: nn.AdaptiveAvgPool2d((2, 3)), floats(2, 5, 6)),
    "upsample": (lambda: nn.Upsample(scale_factor=1.5, mode="bilinear"), floats(2, 4, 6)),
    "group norm": (lambda: nn.GroupNorm(2, 6), floats(6, 5)),
    "lstm": (lambda: nn.LSTM(3, 5, batch_first=True, bidirectional=True), floats(3, 3)),
    "bag": (lambda: nn.EmbeddingBag(9, 3, mode="max", padding_idx=0), indices(0, 9, 2)),
    "compiled": (lambda: treadle.compile(mlp()), floats(6)),
}


@pytest.mark.parametrize("example", [1, 3, 4, 16])  # Some equal a size in the model.
@pytest.mark.parametrize("name", MODELS)
def test_models(name, example):
    build, make_args = MODELS[name]
    proto = check(build(), make_args, example, others=(1, 2, 37))
    assert {shape[0] for shape in shapes([*proto.graph.input, *proto.graph.output])} == {"batch"}


@pytest.mark.parametrize("name", LAYERS)
def test_layers(name):
    build, make_args = LAYERS[name]
    check(build(), make_args)


def written(x):
    y = x.clone()
    y[:, 1::2] = x[:, :1]
    y[:, :4].view(-1, 2, 2).diagonal(0, 1, 2).mul_(3)
    return y


ON_FLOATS = [
    lambda x: (x.expm1(), x.abs().log1p(), x.atan2(x.flip(1)), x.sinh()),
    lambda x: (x.floor(), x.round(), x.fmod(0.7), x % -0.3, x.abs() ** x, x.erf(), x.tan()),
    lambda x: (x.softmax(1), x.log_softmax(0), x.mean(), x.var(1), x.prod(1), x.amin(1)),
    lambda x: (x.cumsum(0), x.cumprod(1), x.sort(1, descending=True), x.topk(2), x.argmax(0)),
    lambda x: (x[:, ::2], x[:, -1], x.flip(0), x.T, x.unfold(1, 3, 2), x.roll(1, 0), x.ravel()),
    lambda x: (x @ x.T, x.T @ x, x @ x[0], treadle.einsum("bi,bj->jbi", x, x)),
    lambda x: (treadle.cat([x, x]), treadle.stack([x, -x], 1), x.repeat(2, 2), x.diag_embed()),
    lambda x: (x[treadle.arange(len(x)), x.argmax(1)], x.gather(1, x.argsort(1))),
    lambda x: (x.scatter_add(1, (x > 0).long(), x), x.scatter(1, x.argsort(1)[:, :2], 5.0)),
    lambda x: ((x > 0) & (x < 1) | (x < -1), (x > 0).any(1), (x > 0).where(x > 1, x < -1)),
    lambda x: (F.max_pool2d(F.pad(-x.abs().view(-1, 1, 2, 3), (1, 1, 1, 1)), 2), x.relu_()),
    lambda x: (x.double().exp() @ x.double()[0], x.long(), x * len(x), x, x, x[:, :0]),
    lambda x: {"a": treadle.zeros(len(x), 2), "b": [treadle.tensor([1.5]), None]},
    lambda x: (x.view(int(x.size(0)), -1) / float(len(x)), treadle.tensor([len(x), 2])),
    lambda x: (x[: len(x) // 2], x.view(x.shape.numel()), x.view(np.prod(x.shape))),
    written,
]


@pytest.mark.parametrize("function", ON_FLOATS)
def test_functions_of_floats(function):
    check(function, floats(6))


@pytest.mark.parametrize("name", TRACEABLE)
def test_a_sample_of_every_function(name):
    entry = entries(name)[0]
    dtype = torch.float32 if entry.supports_dtype(torch.float32, "cpu") else torch.int64
    sample = max(samples_of(entry, dtype), key=lambda each: len(each.summary()))
    args, kwargs = tree_map(translate, ((sample.input, *sample.args), sample.kwargs))
    function = functools.partial(function_named(name), **kwargs)
    assert_reproduces(exported(function, args, dynamic_axes={}), function, args)


def test_edges_of_the_formulas():
    edges = treadle.tensor([0.0, -0.0, 1e-20, -1e-7, 0.5, -1, 100, np.inf, -np.inf, np.nan])

    def formulas(x):
        return x.expm1(), x.log1p(), x[:, None].atan2(edges)

    for actual, wanted in zip(run(exported(formulas, edges[:3]), edges), formulas(edges)):
        np.testing.assert_allclose(actual, wanted.numpy(), rtol=2e-6)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16", "int32", "int64"])
def test_integers(dtype):
    limits = np.iinfo(dtype)
    x = treadle.tensor(np.array([0, 1, -1, 7, -7, 63, 64, limits.max, limits.min]).astype(dtype))

    def operations(x):
        a, b = x[:, None], x.where(x != 0, 3)
        arithmetic = a + b, a * b, -a, a.abs(), a // b, a % b, a.fmod(b), a.maximum(b)
        return *arithmetic, a & b, a | b, a ^ b, ~a, a << x, a >> x, a <= b, x.amax(), x.sort()

    assert_reproduces(exported(operations, x[:2]), operations, (x,))


def test_layers_become_the_operators_that_runtimes_are_fast_at():
    model = convolutional()
    proto = exported(model, floats(3, 12, 11)(2))
    kinds = [node.op_type for node in proto.graph.node]
    wanted = {"Conv": 2, "MaxPool": 1, "AveragePool": 1, "MatMul": 1, "Relu": 1, "Gather": 0}
    assert {kind: kinds.count(kind) for kind in wanted} == wanted
    assert {name for name, _ in model.named_parameters()} <= {
        x.name for x in proto.graph.initializer
    }


@pytest.mark.parametrize("name", ["mlp", "transformer"])
def test_the_runtimes_quantiser_finds_every_matrix(name, tmp_path):
    build, make_args = MODELS[name]
    model, args = build().eval(), make_args(5)
    quantize_dynamic(
        exported(model, args), tmp_path / "small.onnx", op_types_to_quantize=["MatMul"]
    )
    proto = onnx.load(tmp_path / "small.onnx")
    kinds = [node.op_type for node in proto.graph.node]
    assert kinds.count("MatMul") == {"mlp": 0, "transformer": 4}[name]  # Attention has no weights.
    np.testing.assert_allclose(run(proto, args)[0], model(*args).detach().numpy(), atol=0.1)


@pytest.mark.parametrize("name", [*MODELS, *LAYERS])
def test_fixed_shapes_can_all_be_inferred(name):
    build, make_args = (MODELS | LAYERS)[name]
    proto = exported(build(), make_args(2), dynamic_axes={})
    graph = onnx.shape_inference.infer_shapes(proto).graph
    assert len(graph.value_info) == sum(len(x.output) for x in graph.node) - len(graph.output)
    for value in graph.value_info:
        assert value.type.tensor_type.HasField("shape"), value.name
        assert all(x.HasField("dim_value") for x in value.type.tensor_type.shape.dim), value.name


def test_a_bad_index_is_an_error_in_the_runtime():
    proto = exported(Sparse(), sparse_batch(2))
    features, values = sparse_batch(3)
    features[1, 2] = 50
    with pytest.raises(Exception, match="out of range for a table of 50 rows"):
        run(proto, (features, values))


def test_names_nested_arguments_and_another_free_axis():
    def model(batch, scale, *, shift):
        return (batch["x"] * scale + batch["weights"]).sum(0) + shift, batch["x"].view(-1)

    def make(rows):
        return {"x": treadle.randn(5, rows), "weights": treadle.randn(5, 1)}, 2.5

    shift = treadle.tensor(1.0)
    axes = {"x": {1: "rows"}, "y": {0: "rows"}}
    options = {"input_names": ["x"], "output_names": ["y"], "dynamic_axes": axes}
    proto = exported(model, make(2), kwargs={"shift": shift}, opset_version=21, **options)
    assert [value.name for value in proto.graph.input] == ["x", "input_1", "input_2"]
    assert shapes(proto.graph.input) == [[5, "rows"], [5, 1], []]
    assert shapes(proto.graph.output)[0] == ["rows"]
    assert_reproduces(proto, lambda *args: model(*args[:2], shift=args[2]), (*make(7), shift))


def test_the_model_is_left_as_it_was(tmp_path):
    class Remembering(nn.Module):
        def forward(self, x):
            self.last = x + 1
            return x * 2

    model = nn.Sequential(mlp(), Remembering())
    model[0][3].eval()
    before = [part.training for part in model.modules()]
    treadle.onnx.export(model, np.ones((2, 6), "float32"), tmp_path / "model.onnx")
    assert [part.training for part in model.modules()] == before
    assert not hasattr(model[1], "last")
    assert_reproduces(onnx.load(tmp_path / "model.onnx"), model.eval(), floats(6)(3))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: treadle.stack([row.sum() for row in x]),
        lambda x: x + treadle.from_numpy(np.arange(len(x)))[:, None],
        lambda x: x * (2 if len(x) == 8 else 3),
        lambda x: x.cumprod(0),
        lambda x: x / len(x) ** 0.5,
        lambda x: x.view(8, 3, 2),
    ],
)
def test_a_model_that_is_tied_to_the_batch_size(function):
    args = floats(6)(8)
    with pytest.raises(RuntimeError, match=r"cannot leave axis 0 of 'input' free.*dynamic_axes"):
        exported(function, args)
    assert_reproduces(exported(function, args, dynamic_axes={}), function, args)


@pytest.mark.parametrize(
    ("function", "options", "error", "message"),
    [
        (F.dropout, {}, RuntimeError, "random numbers"),
        (lambda x: x if x.sum() > 0 else -x, {}, RuntimeError, "test_export.py"),
        (lambda x: None, {}, TypeError, "must return tensors"),
        (F.relu, {"opset_version": 11}, ValueError, "opset_version"),
        (F.relu, {"input_names": ["a", "b"]}, ValueError, "at most 1"),
        (F.relu, {"input_names": ["output"]}, ValueError, "distinct"),
        (F.relu, {"dynamic_axes": {"x": [0]}}, ValueError, "'x'"),
        (F.relu, {"dynamic_axes": {"input": [2]}}, IndexError, "no axis 2"),
        (F.relu, {"dynamic_axes": {"input": {0: "n", 1: "n"}}}, ValueError, "name of its own"),
    ],
)
def test_a_refusal_keeps_the_old_file(function, options, error, message, tmp_path):
    path = tmp_path / "model.onnx"
    path.write_text("old")
    with pytest.raises(error, match=message):
        treadle.onnx.export(function, treadle.ones(2, 3), path, **options)
    assert path.read_text() == "old"
