"""Saved objects come back as they were, cross to PyTorch, and bad files are refused by name."""

import collections
import io
import json
import math
import os
import pickle
import re
import signal
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch

import treadle
from treadle import nn, optim
from treadle.serialization import atomic_write


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.safetensors"


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, treadle.Tensor):
        assert actual.requires_grad == expected.requires_grad
        assert_same(actual.numpy(force=True), expected.numpy(force=True))
    elif isinstance(expected, np.ndarray):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        assert actual.tobytes() == expected.tobytes()
    elif isinstance(expected, dict):
        assert_same(list(actual.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    else:
        assert repr(actual) == repr(expected)


def nested(depth):
    return {"a": nested(depth - 1)} if depth else treadle.ones(1)


GRID = treadle.arange(12.0).view(3, 4)
OBJECTS = {
    "numbers": [None, True, 2**70, 0.1, -0.0, math.inf, math.nan, 'a"\n\0é\ud800', b"\xff"],
    "keys": {1: "int", "1": "str", (2, "b"): "tuple", None: {"dict": [], "tensor": 1}},
    "containers": [(), {3}, frozenset([4]), collections.Counter("aab"), GRID.shape],
    "ordered": collections.OrderedDict(z=GRID, a=GRID),
    "types": [treadle.ones(2, dtype=dtype) for dtype in treadle.core.dtypes.BY_NUMPY.values()],
    "layouts": [GRID.T, GRID[1:, ::2], GRID[0, 1], GRID[:0], GRID[0].expand(5, 4)],
    "leaves": [nn.Parameter(GRID), nn.Parameter(GRID, False), GRID.clone().requires_grad_()],
    "arrays": [np.arange(6, dtype="uint32")[::-2], np.eye(2, dtype="float16", order="F")],
    "settings": [treadle.int16, treadle.device("cuda:1")],
    "clashing names": {"a.b": GRID, "a": {"b": GRID + 1}, "__metadata__": GRID + 2},
    "bare": GRID,
    "empty": {},
    "deep": nested(100),
}


@pytest.mark.parametrize("name", OBJECTS)
def test_round_trip(name, path):
    treadle.save(OBJECTS[name], path)
    assert_same(treadle.load(str(path)), OBJECTS[name])


def test_open_files_and_numpy_scalars():
    file = io.BytesIO()
    treadle.save([GRID, np.float32(0.5), np.float64(0.1), np.int8(3), np.True_], file)
    file.seek(0)
    assert_same(treadle.load(file), [GRID, 0.5, 0.1, 3, True])


def test_loaded_tensors_are_their_own(path):
    treadle.save(GRID, path)
    loaded = treadle.load(path).add_(1)
    assert_same(treadle.load(path), GRID)
    path.write_bytes(b"")
    assert_same(loaded, GRID + 1)


@pytest.mark.parametrize("kind", [optim.AdamW, optim.RMSprop, optim.Ranger])
def test_training_goes_on_as_if_unbroken(kind, path):
    def start():
        model = nn.Linear(4, 2)
        optimizer = kind(model.parameters(), lr=0.1)
        return model, optimizer, optim.lr_scheduler.CosineAnnealingLR(optimizer, 9)

    def train(model, optimizer, scheduler):
        for _ in range(3):
            optimizer.zero_grad()
            model(GRID).square().sum().backward()
            optimizer.step()
            scheduler.step()
        return [part.state_dict() for part in (model, optimizer, scheduler)]

    first, second = start(), start()
    treadle.save(train(*first), path)
    for part, state in zip(second, treadle.load(path)):
        part.load_state_dict(state)
    assert_same(train(*second), train(*first))


def network(nn):
    return nn.Sequential(
        nn.Conv1d(3, 8, 3),
        nn.BatchNorm1d(8),
        nn.TransformerEncoderLayer(4, 2, 8, batch_first=True),
        nn.GRU(4, 5, batch_first=True),
    )


@pytest.mark.parametrize("to_pytorch", [True, False])
def test_weights_cross_to_and_from_pytorch(to_pytorch, path):
    torch.manual_seed(0)
    treadle.manual_seed(0)
    ours, theirs, x = network(nn), network(torch.nn), torch.randn(2, 3, 6)
    ours(treadle.tensor(x.numpy()) + 1), theirs(x)  # Moves the running statistics.
    if to_pytorch:
        treadle.save(ours.state_dict(), path)
        theirs.load_state_dict(safetensors.torch.load_file(path))
    else:
        safetensors.torch.save_file(theirs.state_dict(), path)
        ours.load_state_dict(treadle.load(path, weights_only=True))
    actual, expected = ours.eval()(treadle.tensor(x.numpy()))[0], theirs.eval()(x)[0]
    np.testing.assert_allclose(actual.detach().numpy(), expected.detach().numpy(), atol=1e-6)


def test_map_location(path):
    treadle.save(GRID, path)
    for place in "cpu", treadle.device("cpu"), {"cuda:0": "cpu"}, lambda storage, _: storage:
        assert_same(treadle.load(path, map_location=place), GRID)
    with pytest.raises(RuntimeError, match="'mps' is not available"):
        treadle.load(path, {"cpu": "mps"})


def holding_itself():
    loop = []
    loop.append(loop)
    return loop


@pytest.mark.parametrize(
    ("obj", "error", "message"),
    [
        ({"o": [optim.SGD([GRID])]}, TypeError, r"obj\['o'\]\[0\] \(SGD\).*its state_dict"),
        ({"f": print}, TypeError, "data and no code"),
        (np.array(["text"]), TypeError, "an array of <U4"),
        (holding_itself(), ValueError, "holds itself"),
        (nested(101), ValueError, "over 100 levels"),
    ],
)
def test_what_cannot_be_saved_leaves_the_old_file(obj, error, message, path):
    treadle.save(GRID, path)
    with pytest.raises(error, match=message):
        treadle.save(obj, path)
    assert_same(treadle.load(path), GRID)


def assert_refused(path, contents, message):
    path.write_bytes(contents)
    with pytest.raises(RuntimeError, match=f"{re.escape(str(path))}: .*{message}"):
        treadle.load(path)


def test_every_truncation_is_refused(path):
    treadle.save({"weight": GRID, "epoch": 3}, path)
    whole = path.read_bytes()
    for length in range(len(whole)):
        assert_refused(path, whole[:length], "cut short")


def made_by_hand(header, data=b""):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def one_tensor(dtype, shape, size, data):
    return made_by_hand({"w": {"dtype": dtype, "shape": shape, "data_offsets": [0, size]}}, data)


def with_metadata(text):
    return made_by_hand({"__metadata__": {"treadle": text}})


def with_outline(outline, version=1):
    return with_metadata(json.dumps({"version": version, "outline": outline}))


BAD_FILES = {
    "text": (b"epoch,loss\n1,0.5\n", "not safetensors"),
    "huge header": ((2**62).to_bytes(8, "little") + b"{}", "not safetensors"),
    "huge tensor": (one_tensor("F32", [2**40], 2**42, bytes(4)), "cut short"),
    "huge shape": (one_tensor("F32", [2**40, 2**40], 4, bytes(4)), "not safetensors"),
    "huge and empty": (one_tensor("F32", [0, 2**62, 2**62], 0, b""), ""),
    "float8": (one_tensor("F8_E4M3", [1], 1, bytes(1)), "'w' has the type F8_E4M3"),
    "newer": (with_outline([], version=3), "version 3"),
    "pickle": (pickle.dumps({"w": [1.0] * 9}), "a pickle that torch.save did not write"),
    "lost tensor": (with_outline({"tensor": ["w", False]}), "lacks the entry 'w'"),
    "unknown kind": (with_outline({"os.system": ["true"]}), "malformed"),
    "list as a key": (with_outline({"dict": [[[], 1]]}), "unhashable"),
    "deep": (with_outline(json.loads("[" * 200 + "]" * 200)), "levels deep"),
    "deep sets": (with_outline(json.loads('{"set":[' * 200 + "]}" * 200)), "levels deep"),
    "deeper": (with_metadata("[" * 100_000), "recursion"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_bad_files_are_refused(name, path):
    assert_refused(path, *BAD_FILES[name])


def test_half_precision_loads(path):
    values = torch.tensor([[0.1, -3e4], [math.inf, 1e-7]])
    weights = {"half": values.half(), "brain": values.bfloat16(), "one": values[0, 0].bfloat16()}
    safetensors.torch.save_file(weights, path)
    for name, loaded in treadle.load(path).items():
        assert loaded.dtype is (treadle.float32 if name == "half" else treadle.bfloat16)
        assert_same(loaded.float().numpy(), weights[name].float().numpy())


def test_a_header_whose_length_looks_like_a_pickle(path):
    text = json.dumps({"w": {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]}}).encode()
    path.write_bytes(b"\x80\x02" + bytes(6) + text.ljust(0x280) + b"\7")
    assert treadle.load(path)["w"].tolist() == [7]


def test_a_bool_is_zero_or_one(path):
    path.write_bytes(one_tensor("BOOL", [2], 2, b"\0\7"))
    assert treadle.load(path)["w"].numpy().tobytes() == b"\0\1"


def test_missing_files_and_folders_are_named(tmp_path):
    lost = tmp_path / "no" / "file"
    for call in treadle.load, lambda path: treadle.save(GRID, path):
        with pytest.raises(FileNotFoundError, match=re.escape(str(lost))):
            call(lost)
        with pytest.raises(OSError, match=re.escape(str(tmp_path))):
            call(tmp_path)


def test_an_interrupted_write_leaves_no_trace(path):
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_write(path) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert (path.read_text(), list(path.parent.iterdir())) == ("old", [path])


posix_only = pytest.mark.skipif(os.name != "posix", reason="needs signals, links and modes")


@posix_only
@pytest.mark.parametrize("on_full", ["SIG_IGN", "SIG_DFL"])
def test_a_full_disk_or_a_death_while_saving_keeps_the_old_file(on_full, path):
    """Past the limit on file size, a write fails if the signal is ignored, and else it kills."""
    treadle.save(GRID, path)
    script = f"""if True:
        import resource, signal, sys
        from treadle import ones, save
        signal.signal(signal.SIGXFSZ, signal.{on_full})
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        save(ones(10_000), sys.argv[1])
    """
    process = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True)
    assert_same(treadle.load(path), GRID)
    if on_full == "SIG_IGN":
        assert process.stderr.endswith(f"File too large: '{path}'\n")
        assert list(path.parent.iterdir()) == [path]
    else:
        assert process.returncode == -signal.SIGXFSZ


@posix_only
def test_links_permissions_and_long_names_are_kept(tmp_path):
    target, link = tmp_path / ("n" * 255), tmp_path / "latest"
    target.touch(0o600)
    link.symlink_to(target)
    treadle.save(GRID, link)
    assert link.is_symlink()
    assert target.stat().st_mode & 0o777 == 0o600
    assert_same(treadle.load(target), GRID)
