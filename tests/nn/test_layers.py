"""Each module beside its PyTorch namesake: the same state, results, gradients and statistics."""

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

import treadle
from tests.modes import eager_and_compiled
from tests.op_db import assert_agrees, translate
from treadle.compiler import compiled

generator = torch.Generator().manual_seed(0)


def floats(*shape):
    return torch.randn(shape, generator=generator).requires_grad_()


def chances(*shape):
    return torch.rand(shape, generator=generator).requires_grad_()


def integers(high, *shape):
    return torch.randint(high, shape, generator=generator)


def hidden(*shape):
    """A mask for attention that leaves every query its first key."""
    return (integers(3, *shape) == 0) & (torch.arange(shape[-1]) > 0)


class Case:
    """`build` is an expression in the names of `nn`, so that it can be made in either library."""

    def __init__(self, build, *args, **kwargs):
        self.build, self.inputs = build, (args, kwargs)

    def module(self, library):
        return eval(self.build, {**vars(library.nn), "tensor": library.tensor})


ACTIVATIONS = """
    ReLU() ReLU6() LeakyReLU(0.2) ELU(0.7) CELU(0.7) SELU() SiLU() Mish() Hardtanh(-0.5,2)
    Hardsigmoid() Hardswish()
""".split()  # noqa: SIM905
WITHOUT_INPLACE = """
    GELU() GELU('tanh') Softplus(2,1) GLU(1) Softmax(1) LogSoftmax(0) Sigmoid() LogSigmoid()
    Tanh() Tanhshrink() Softsign() PReLU() PReLU(4) Identity(3,x=1) Dropout(0) Dropout(1)
""".split()  # noqa: SIM905
PADS = ["Zero", "Reflection", "Replication", "Circular"]
ENCODER = "TransformerEncoderLayer(8, 2, 12, 0.0"

CASES = [
    *(Case(build, floats(3, 4, 5)) for build in ACTIVATIONS + WITHOUT_INPLACE),
    *(
        Case(f"Sequential(Linear(5, 6), {build.split('(')[0]}(inplace=True))", floats(3, 5))
        for build in ACTIVATIONS
    ),
    Case("utils.weight_norm(Conv1d(4, 3, 2))", floats(2, 4, 5)),
    Case("utils.weight_norm(Linear(5, 3), dim=None)", floats(2, 5)),
    Case("MarginRankingLoss(0.5)", floats(6), floats(6), integers(2, 6) * 2 - 1),
    Case("TripletMarginLoss(2, swap=True)", floats(4, 3), floats(4, 3), floats(4, 3)),
    Case("Linear(5, 3, bias=False)", floats(2, 4, 5)),
    Case("Sequential(Flatten(), Linear(20, 6), Unflatten(1, (2, 3)))", floats(2, 4, 5)),
    Case("Unfold((2, 3), 2, 1, (1, 2))", floats(2, 3, 6, 7)),
    *(Case(f"{kind}Pad2d((1, 2, 3, -1))", floats(2, 3, 6, 5)) for kind in PADS),
    Case("Upsample(scale_factor=2)", floats(2, 3, 4, 5)),
    Case("Upsample(scale_factor=(1.7, 0.6, 1.4))", floats(1, 2, 4, 5, 3)),
    Case("Upsample(14)", floats(2, 3, 6)),
    Case("Upsample((7, 3), mode='bilinear', align_corners=True)", floats(2, 3, 4, 5)),
    Case("Upsample(scale_factor=1.7, mode='bilinear')", floats(2, 3, 4, 5)),
    Case("Upsample(None, 0.6, 'linear', recompute_scale_factor=True)", floats(2, 3, 9)),
    Case("ConstantPad1d(2, 1.5)", floats(2, 3)),
    Case("CosineSimilarity(0)", floats(4, 3), floats(4, 1)),
    Case("PairwiseDistance(3, keepdim=True)", floats(4, 3), floats(4, 3)),
    # Tables.
    Case("Embedding(7, 3, padding_idx=-2)", integers(7, 4, 5)),
    Case("Embedding(7, 3, max_norm=1.0, scale_grad_by_freq=True)", integers(7, 9)),
    Case("Embedding(7, 3, padding_idx=1, sparse=True)", integers(7, 4, 5)),
    *(
        Case(f"EmbeddingBag(5, 3, mode='{mode}', padding_idx=2)", *bags)
        for mode in ("sum", "mean", "max")
        for bags in ([integers(5, 6, 2)], [integers(5, 9), torch.tensor([0, 0, 4, 5, 9])])
    ),
    Case(
        "EmbeddingBag(5, 3, mode='sum', sparse=True, include_last_offset=True)",
        integers(5, 6),
        torch.tensor([0, 2, 6]),
        floats(6),
    ),
    # Convolution and pooling.
    Case("Conv1d(4, 6, 4, padding='same', dilation=3, groups=2)", floats(2, 4, 9)),
    Case("Conv2d(2, 3, (3, 2), 2, 1, bias=False)", floats(2, 7, 6)),
    Case("Conv3d(2, 3, 2)", floats(2, 2, 3, 4, 3)),
    *(
        Case(f"Conv2d(2, 3, 3, padding=(1, 2), padding_mode='{mode}')", floats(2, 2, 5, 6))
        for mode in ("reflect", "replicate", "circular")
    ),
    Case("ConvTranspose1d(4, 6, 3, 2, 1, 1, groups=2, dilation=2)", floats(2, 4, 5)),
    Case("ConvTranspose2d(2, 3, 3, 3, 1)", floats(2, 2, 3, 4), output_size=[9, 11]),
    Case("Sequential(ReLU(), MaxPool2d(2), ReLU(True))", floats(2, 3, 7, 6)),
    Case("MaxPool1d(3, 2, 1, 2, True, True)", floats(2, 3, 10)),
    Case("AvgPool1d(3, 2, 1, True, False)", floats(2, 3, 10)),
    Case("AvgPool2d(3, 2, 1, True)", floats(2, 3, 6, 7)),
    Case("AdaptiveAvgPool2d((None, 3))", floats(2, 3, 6, 7)),
    Case("Sequential(ReLU(), AdaptiveMaxPool2d((3, 2), True))", floats(2, 3, 6, 7)),
    # Normalisation.
    Case("BatchNorm1d(3)", floats(5, 3)),
    Case("BatchNorm1d(3, momentum=None, affine=False)", floats(5, 3, 2)),
    Case("BatchNorm2d(3, track_running_stats=False, bias=False)", floats(2, 3, 4, 2)),
    Case("InstanceNorm1d(3)", floats(3, 6)),
    Case("InstanceNorm2d(3, affine=True, track_running_stats=True)", floats(2, 3, 4, 2)),
    Case("LayerNorm(5)", floats(2, 3, 5)),
    Case("LayerNorm((3, 5), bias=False)", floats(2, 3, 5)),
    Case("RMSNorm(5)", floats(2, 3, 5)),
    Case("GroupNorm(2, 6)", floats(2, 6, 5)),
    Case("LocalResponseNorm(4, 0.3)", floats(2, 6, 5)),
    # Losses.
    Case("MSELoss(size_average=False)", floats(4, 3), floats(4, 3)),
    Case("L1Loss(reduce=False)", floats(4, 3), floats(4, 3)),
    Case("SmoothL1Loss(beta=0.5)", floats(4, 3), floats(4, 3)),
    Case("HuberLoss('sum', 0.5)", floats(4, 3), floats(4, 3)),
    Case("GaussianNLLLoss(full=True)", floats(4, 3), floats(4, 3), chances(4)),
    Case("KLDivLoss(reduction='batchmean')", floats(4, 3), chances(4, 3)),
    Case("BCELoss(tensor([1.0, 2, 3]))", chances(4, 3), chances(4, 3)),
    Case("BCEWithLogitsLoss(pos_weight=tensor([1.0, 2, 3]))", floats(4, 3), chances(4, 3)),
    Case("NLLLoss(tensor([1.0, 2, 3]), ignore_index=1)", floats(8, 3), integers(3, 8)),
    Case("CrossEntropyLoss()", floats(8, 3), integers(3, 8)),
    *(
        Case(f"CrossEntropyLoss({options}, label_smoothing=0.2)", floats(4, 3, 2), target)
        for options in ("tensor([1.0, 2, 3])", "reduction='none'")
        for target in (integers(3, 4, 2).index_fill(0, torch.tensor(1), -100), chances(4, 3, 2))
    ),
    # Recurrence.
    Case("RNNCell(3, 4, nonlinearity='relu')", floats(2, 3), floats(2, 4)),
    Case("GRUCell(3, 4, bias=False)", floats(3), floats(4)),
    Case("LSTMCell(3, 4)", floats(2, 3), (floats(2, 4), floats(2, 4))),
    Case("RNN(3, 4, 2, 'relu', False, True)", floats(2, 3, 3)),
    Case("RNN(3, 4, batch_first=True)", floats(3, 3), floats(1, 4)),
    Case("GRU(3, 4, 2, bidirectional=True)", floats(3, 2, 3), floats(4, 2, 4)),
    Case("LSTM(3, 4, 2, batch_first=True, dropout=1)", floats(2, 3, 3)),
    Case(
        "LSTM(3, 4, bidirectional=True, proj_size=2)",
        floats(3, 5, 3),
        (floats(2, 5, 2), floats(2, 5, 4)),
    ),
    # Attention.
    Case("MultiheadAttention(8, 2)", floats(3, 2, 8), floats(5, 2, 8), floats(5, 2, 8)),
    Case(
        "MultiheadAttention(8, 2, add_bias_kv=True, add_zero_attn=True, kdim=3, vdim=4, "
        "batch_first=True)",
        *(floats(3, 4, 8), floats(3, 5, 3), floats(3, 5, 4)),
        key_padding_mask=hidden(3, 5),
        attn_mask=hidden(6, 4, 5),
        average_attn_weights=False,
    ),
    Case(
        "MultiheadAttention(8, 2, bias=False)",
        *(floats(4, 8), floats(5, 8), floats(5, 8)),
        key_padding_mask=floats(5),
        attn_mask=floats(2, 4, 5),
    ),
    Case(f"{ENCODER})", floats(5, 2, 8), hidden(5, 5), hidden(2, 5)),
    Case(
        f"TransformerEncoder({ENCODER}, 'gelu', batch_first=True, norm_first=True), 2, "
        "LayerNorm(8))",
        floats(2, 5, 8),
        mask=torch.nn.Transformer.generate_square_subsequent_mask(5),
        is_causal=True,
    ),
    Case(
        "Transformer(8, 2, 1, 1, 12, 0.0)",
        *(floats(5, 2, 8), floats(3, 2, 8)),
        tgt_mask=hidden(3, 3),
        memory_key_padding_mask=hidden(2, 5),
    ),
]


def run(library, module, args, kwargs):
    """The results, and the gradients of an uneven sum of them."""
    results = [x for x in tree_leaves(module(*args, **kwargs)) if x is not None]
    inputs = [x for x in tree_leaves((args, kwargs)) if library.is_tensor(x) and x.requires_grad]
    total = sum(
        (x * (library.arange(x.numel()) * 0.75).cos().reshape(x.shape)).sum() for x in results
    )
    return [*results, *library.autograd.grad(total, [*inputs, *module.parameters()])]


@eager_and_compiled
@pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore::FutureWarning:torch")
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.build)
def test_agrees_with_pytorch(prepare, case):
    torch.manual_seed(0)
    theirs, ours = case.module(torch), case.module(treadle)
    for parameter in theirs.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)  # Away from ones and zeros.
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours.load_state_dict(tree_map(translate, theirs.state_dict()))
    step = prepare(lambda args, kwargs: run(treadle, ours, args, kwargs))
    for training in (True, True, False):
        theirs.train(training), ours.train(training)
        actual = [*step(*tree_map(translate, case.inputs)), *ours.state_dict().values()]
        expected = [*run(torch, theirs, *case.inputs), *theirs.state_dict().values()]
        for position, pair in enumerate(zip(actual, expected, strict=True)):
            assert_agrees(*pair, f"result, gradient or state {position}")


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.build)
def test_no_layer_makes_a_compiled_function_run_its_python(case, monkeypatch):
    monkeypatch.setattr(compiled, "COMPILED_AT_ONCE", 0)
    treadle.set_hot_threshold(1000)  # The proof needs no machine code.
    layer, (args, kwargs) = case.module(treadle), tree_map(translate, case.inputs)
    report = treadle.compile(layer).explain(*args, **kwargs)
    assert report.skips_python == ("weight_norm" not in case.build)  # That assigns an attribute.


@pytest.mark.parametrize(
    "build",
    [
        "Linear(50, 2000)",
        "Conv2d(8, 2000, 3, groups=2)",
        "ConvTranspose1d(8, 2000, 3)",
        "Embedding(2000, 8, padding_idx=3)",
        "LSTM(4, 500, proj_size=8)",
        "GRUCell(4, 500)",
        "MultiheadAttention(1024, 2, add_bias_kv=True, kdim=8)",
        "BatchNorm1d(4)",
        "LayerNorm(4)",
        "PReLU(4)",
    ],
)
def test_parameters_start_from_the_same_distributions(build):
    torch.manual_seed(0), treadle.manual_seed(0)
    theirs, ours = (Case(build).module(library).state_dict() for library in (torch, treadle))
    levels = [0.05, 0.25, 0.5, 0.75, 0.95]
    for key, expected in theirs.items():
        wanted = np.quantile(expected.numpy(), levels)
        tolerance = 0.08 * np.ptp(wanted)
        np.testing.assert_allclose(
            np.quantile(ours[key].numpy(), levels), wanted, 0, tolerance, err_msg=key
        )
