"""The bfloat16 type at its edges, and `autocast` in every way that code can run."""

import copy
import importlib
import math
import pickle
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

import treadle
import treadle.nn.functional as F
from tests.modes import eager_and_compiled
from treadle import bfloat16, float32, nn
from treadle.core.precision import RULES
from treadle.train import Trainer
from treadle.utils.data import DataLoader, TensorDataset


def assert_near(ours, theirs, steps=2):
    assert str(ours.dtype).split(".")[1] == str(theirs.dtype).split(".")[1]
    ours, theirs = (np.array(x.tolist()) for x in (ours, theirs))
    np.testing.assert_allclose(ours, theirs, 0, steps * 2**-8 * np.abs(theirs).max())


def twins(make):
    torch.manual_seed(0)
    ours, theirs = make(nn), make(torch.nn)
    ours.load_state_dict({k: treadle.tensor(v.numpy()) for k, v in theirs.state_dict().items()})
    return ours, theirs


def test_float32_programs_do_not_wait_for_its_import():
    source = "import sys, treadle; treadle.ones(2).exp(), treadle.bfloat16; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True).stdout
    assert "numpy" in loaded and "ml_dtypes" not in loaded


def test_promotion_limits_and_printing():
    for name in "bool", "uint8", "int64", "bfloat16", "float32", "float64":
        for shape in (), (2,):
            ours, theirs = (
                x.ones(2).bfloat16() * x.ones(shape, dtype=getattr(x, name)) * 0.1
                for x in (treadle, torch)
            )
            assert repr(ours).replace("treadle", "torch") == repr(theirs)
    for limit in "bits", "eps", "max", "min", "tiny", "resolution":
        assert getattr(treadle.finfo(bfloat16), limit) == getattr(
            torch.finfo(torch.bfloat16), limit
        )


def test_making_and_drawing():
    assert treadle.tensor([0.1, 257], dtype=bfloat16).tolist() == [0.10009765625, 256]
    assert treadle.arange(300, dtype=bfloat16).tolist() == torch.arange(300).bfloat16().tolist()
    assert treadle.linspace(0, 1, 3, dtype=bfloat16).tolist() == [0, 0.5, 1]
    uniform, normal = (f(20_000, dtype=bfloat16) for f in (treadle.rand, treadle.randn))
    assert uniform.dtype is normal.dtype is bfloat16 and 0 <= uniform.min() < uniform.max() < 1
    assert abs(uniform.mean() - 0.5) < 0.02 and abs(normal.std() - 1) < 0.03
    assert normal.isfinite().all() and normal.abs().max() > 3.4
    dropped = F.dropout(treadle.ones(200_000, dtype=bfloat16), 0.002)
    assert dropped.dtype is bfloat16 and 330 < (dropped == 0).sum() < 470
    assert isinstance(dropped, treadle.BFloat16Tensor)


def test_numpy_dlpack_and_files_keep_the_type(tmp_path):
    x = treadle.tensor([[1.5, -3], [math.inf, 2**-130]]).bfloat16()
    treadle.save({"x": x.T, "type": bfloat16}, tmp_path / "file")
    loaded = treadle.load(tmp_path / "file")
    assert rb"\"version\":2" in (tmp_path / "file").read_bytes()
    assert loaded["type"] is pickle.loads(pickle.dumps(bfloat16)) is bfloat16
    shared = treadle.from_numpy(x.numpy()), treadle.from_dlpack(theirs := torch.from_dlpack(x))
    batch = next(iter(DataLoader(TensorDataset(x), 2)))[0]
    copies = loaded["x"].T, pickle.loads(pickle.dumps(x)), copy.deepcopy(x), batch
    for other in *shared, *copies, treadle.tensor(list(x.numpy())):
        assert other.dtype is bfloat16 and other.tolist() == x.tolist()
    theirs[0, 0] = 7
    assert [each[0, 0].item() for each in (x, *shared)] == [7, 7, 7]


def test_every_rule_names_a_function():
    for module, rules in RULES.items():
        found = {*vars(importlib.import_module(f"treadle.{module}")), "*", "addmm_", "baddbmm_"}
        assert set(" ".join(rules).split()) <= found


def test_it_nests_and_belongs_to_one_thread():
    x, seen = treadle.ones(2, 2), []
    with treadle.autocast("cpu"):
        with treadle.autocast("cpu", enabled=False):
            assert (x @ x).dtype is float32
        thread = threading.Thread(target=lambda: seen.append((x @ x).dtype))
        thread.start(), thread.join()
        assert treadle.is_autocast_enabled("cpu") and (x @ x).dtype is bfloat16
        assert (x.double() @ x.double()).dtype is treadle.float64
        assert (x / 3).addmm_(x / 3, x)[0, 0].item() == pytest.approx(1, abs=1e-6)
    assert seen == [float32] and (x @ x).dtype is float32
    assert treadle.autocast("cpu")(treadle.mm)(x, x).dtype is bfloat16
    with pytest.raises(RuntimeError, match="bfloat16"):
        x @ x.bfloat16()


@eager_and_compiled
def test_a_hot_function_follows_the_switch(prepare):
    """Enough calls for the interpreter, native code, the recorder's shortcuts and skipping."""
    layer, x = nn.Linear(2, 1, bias=False), treadle.full((1, 2), 1 + 2**-10)
    nn.init.ones_(layer.weight)
    forward = prepare(lambda x: layer(x).float().sum())
    for call in range(400):
        is_on = call % 7 == 0 if call > 200 else call >= 150
        with treadle.autocast("cpu", enabled=is_on):
            assert forward(x).item() == (2 if is_on else 2 + 2**-9)


def convolutional(nn):
    features = nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.GELU(), nn.AvgPool2d(2)
    return nn.Sequential(*features, nn.Flatten(), nn.LayerNorm(16), nn.Linear(16, 3))


@eager_and_compiled
def test_training_follows_pytorch(prepare):
    rng = np.random.default_rng(0)
    data, losses = (rng.standard_normal((8, 2, 4, 4), np.float32), rng.integers(3, size=8)), []
    for library, model in zip((treadle, torch), models := twins(convolutional)):
        optimizer = library.optim.SGD(model.parameters(), 0.005)
        scaler = library.amp.GradScaler("cpu", enabled=library is treadle)

        def step(x, y, library=library, model=model, optimizer=optimizer, scaler=scaler):
            optimizer.zero_grad()
            with library.autocast("cpu"):
                loss = library.nn.functional.cross_entropy(model(x), y)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            return loss

        run, batch = prepare(step) if library is treadle else step, [*map(library.tensor, data)]
        losses.append([run(*batch).item() for _ in range(60)])
        if hasattr(run, "explain"):
            assert "skip the Python" in run.explain(*batch).summary()
    np.testing.assert_allclose(*losses, rtol=0.02)
    assert {x.dtype for x in models[0].parameters()} == {float32}
    assert_near(models[0][1].running_var, models[1][1].running_var)


def test_sparse_products_and_copies_of_mixed_types():
    values, results = np.random.default_rng(0).standard_normal((4, 4), np.float32), []
    for library in treadle, torch:
        x = library.tensor(values)
        with library.autocast("cpu"):
            spread = library.sparse.mm(x.relu().to_sparse(), x @ x)
            results.append([spread, x.index_copy(0, library.tensor([1]), spread[:1])])
    for pair in zip(*results):
        assert_near(*pair)


def test_adam_on_bfloat16_weights_follows_pytorch():
    weights = [x.linspace(-1, 1, 9).bfloat16().requires_grad_() for x in (treadle, torch)]
    for library, weight in zip((treadle, torch), weights):
        optimizer = library.optim.Adam([weight], 0.02)
        for _ in range(50):
            optimizer.zero_grad()
            (weight - 3).square().sum().backward()
            optimizer.step()
    assert_near(*weights, steps=4)


def test_batches_of_many_sizes():
    model, rng = convolutional(nn), np.random.default_rng(0)

    def gradients(x):
        with treadle.autocast("cpu"):
            loss = model(x).float().square().mean()
        return treadle.autograd.grad(loss, [model[0].weight, model[-1].weight])

    compiled = treadle.compile(gradients, dynamic=True)
    for rows in 11, 14, 9, 13:
        x = treadle.tensor(rng.standard_normal((rows, 2, 4, 4), np.float32))
        for pair in zip(compiled(x), gradients(x)):
            assert_near(*pair)


def test_backward_ignores_it():
    x = treadle.full((1, 1), 1 + 2**-10, requires_grad=True)
    solved = treadle.linalg.solve(x, x.detach()) + x @ x.detach()
    (expected,) = treadle.autograd.grad(solved, x, retain_graph=True)
    with treadle.autocast("cpu"):
        solved.backward()
    assert x.grad.item() == expected.item()


@pytest.mark.parametrize("name", ["RNN", "GRU", "LSTM", "RNNCell", "GRUCell", "LSTMCell"])
def test_recurrent_layers_follow_pytorch(name):
    x = np.random.default_rng(0).standard_normal((5, 2, 4)[name.endswith("Cell") :], np.float32)
    results = []
    for library, layer in zip((treadle, torch), twins(lambda nn: getattr(nn, name)(4, 6))):
        with library.autocast("cpu"):
            outputs = tree_leaves(layer(library.tensor(x)))
            layer(library.tensor(x), layer(library.tensor(x))[1] if "Cell" not in name else None)
        outputs[0].sum().backward()
        results.append([*outputs, *(each.grad for each in layer.parameters())])
    for pair in zip(*results, strict=True):
        assert_near(*pair, steps=6)


@pytest.mark.parametrize("is_mixed", [False, True])
def test_a_transformer_layer_follows_pytorch(is_mixed):
    x = np.random.default_rng(0).standard_normal((5, 2, 8), np.float32)
    layers, results = twins(lambda nn: nn.TransformerEncoderLayer(8, 2, 16, 0)), []
    for library, layer in zip((treadle, torch), layers):
        dtype = library.float32 if is_mixed else library.bfloat16
        mask = library.nn.Transformer.generate_square_subsequent_mask(5).to(dtype)
        with library.autocast("cpu", enabled=is_mixed):
            given = library.tensor(x).to(dtype)
            attention = layer.to(dtype).self_attn(given, given, given, attn_mask=mask)
            results.append([layer(given, mask), *attention])
    for pair in zip(*results):
        assert_near(*pair, steps=4)


def test_a_model_in_bfloat16_keeps_its_statistics_and_learns():
    model, x = convolutional(nn).bfloat16(), treadle.randn(8, 2, 4, 4).bfloat16()
    optimizer, losses = treadle.optim.AdamW(model.parameters(), 0.02), []
    for _ in range(15):
        optimizer.zero_grad()
        losses.append(model(x).square().mean())
        losses[-1].backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
    assert losses[-1] < losses[0] / 2 and (model[1].running_var != 1).all()
    assert {x.dtype for x in (losses[-1], model[1].running_var, *model.parameters())} == {bfloat16}


@eager_and_compiled
def test_function_transforms_follow_pytorch(prepare):
    weight, rows = np.random.default_rng(0).standard_normal((2, 4, 4), np.float32)

    def transformed(library):
        def loss(weight, row):
            with library.autocast("cpu"):
                return library.nn.functional.linear(row, weight).tanh().sum()

        w, x, func = library.tensor(weight), library.tensor(rows), library.func
        each = func.vmap(func.grad(loss), (None, 0))(w, x)
        return [each, *func.jvp(loss, (w, x), (x, w)), func.vmap(loss)(x[:, None], w)]

    for pair in zip(prepare(lambda: transformed(treadle))(), transformed(torch), strict=True):
        assert_near(*pair, steps=6)


def test_the_trainer(tmp_path):
    x, seen = treadle.randn(32, 4), set()
    loader, model = DataLoader(TensorDataset(x, x.sum(1, keepdim=True)), 8), nn.Linear(4, 1)

    def loss(model, batch):
        output = model(batch[0])
        seen.add(output.dtype)
        return F.mse_loss(output, batch[1])

    def trainer(precision, **options):
        optimizer = treadle.optim.SGD(model.parameters(), 0.1)
        return Trainer(model, optimizer, loss, precision=precision, progress=False, **options)

    losses = trainer("bfloat16").fit(loader, 5, validation=loader).losses
    assert seen == {bfloat16} and losses[-1] < losses[0] / 20
    trainer("bfloat16", directory=tmp_path).fit(loader, 1)
    assert len(trainer("float32", directory=tmp_path).fit(loader, 2, resume=True).epochs) == 2
    with pytest.raises(ValueError, match="'float32' or 'bfloat16'"):
        trainer("16-mixed")


def test_exporters_refuse_what_they_cannot_write(tmp_path):
    model, x = nn.Linear(2, 2).eval(), treadle.ones(1, 2)
    with treadle.autocast("cpu"):
        with pytest.raises(NotImplementedError, match="bfloat16"):
            treadle.onnx.export(model, (x,), tmp_path / "model.onnx")
        with pytest.raises(NotImplementedError, match="bfloat16"):
            treadle.deploy.export(model, (x,), tmp_path / "model")
    assert not any(tmp_path.iterdir())
