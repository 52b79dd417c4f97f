"""What `torch.save` writes loads as data; anything else is refused, and nothing in it runs."""

import argparse
import collections
import io
import os
import pickle
import random
import zipfile

import numpy as np
import pytest
import torch

import treadle

formats = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])


def saved(obj, zipped=True, **options):
    file = io.BytesIO()
    torch.save(obj, file, _use_new_zipfile_serialization=zipped, **options)
    return file.getvalue()


def load(contents):
    return treadle.load(io.BytesIO(contents))


def rezipped(contents, edit, compression=zipfile.ZIP_STORED):
    """The archive with each entry passed through `edit(name, data)`, and checksums to match."""
    file = io.BytesIO()
    with (
        zipfile.ZipFile(io.BytesIO(contents)) as old,
        zipfile.ZipFile(file, "w", compression) as new,
    ):
        for name in old.namelist():
            new.writestr(name, edit(name.partition("/")[2], old.read(name)))
    return file.getvalue()


def with_pickle(program):
    return rezipped(
        saved(torch.ones(4)), lambda name, data: program if name == "data.pkl" else data
    )


def assert_same(ours, theirs):
    if isinstance(theirs, torch.Tensor):
        assert (ours.requires_grad, ours.is_sparse) == (theirs.requires_grad, theirs.is_sparse)
        assert isinstance(ours, treadle.nn.Parameter) == isinstance(theirs, torch.nn.Parameter)
        if theirs.dtype is torch.bfloat16:
            assert ours.dtype is treadle.bfloat16
            ours = ours.float()
        wide = theirs.float() if theirs.dtype in (torch.half, torch.bfloat16) else theirs
        assert_same(ours.to_dense().numpy(force=True), wide.to_dense().numpy(force=True))
    elif isinstance(theirs, np.ndarray):
        np.testing.assert_array_equal(ours, theirs, strict=True)
    elif isinstance(theirs, dict):
        assert_same(list(ours.items()), list(theirs.items()))
    elif isinstance(theirs, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    else:
        assert repr(ours).replace("treadle", "torch") == repr(theirs)


def checkpoint():
    grid = torch.arange(12.0).view(3, 4) / 7
    floats = torch.half, torch.bfloat16, torch.double
    integers = torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64
    return {
        "types": [(grid * 9).to(dtype) for dtype in floats + integers],
        "views": [grid, grid.T, grid[1:, ::2], grid[2, 1], grid[:0], grid[0].expand(5, 4)],
        "empty": [torch.zeros(0), torch.zeros(2, 0, dtype=torch.int64)],
        "leaves": [torch.nn.Parameter(grid), grid.clone().requires_grad_(), torch.nn.Buffer(grid)],
        "sparse": grid.to_sparse(),
        "state": torch.nn.BatchNorm1d(2).state_dict(),
        "plain": [None, True, -(2**70), 0.1, "é\0", b"", b"\xff", 1j, {3}, frozenset([(1, 2)])],
        "torch": [grid.shape, torch.int16, torch.device("cuda:1"), torch.device("cpu")],
        "numpy": [np.float64(0.1), np.int8(3), np.eye(2, 3, order="F"), np.zeros((0, 2), bool)],
        (1, "a"): [collections.Counter("aab"), collections.defaultdict(list, a=[1])],
        "args": argparse.Namespace(lr=0.1),
    }


@formats
@pytest.mark.parametrize("protocol", [2, 4])
def test_a_checkpoint_loads(zipped, protocol):
    assert_same(load(saved(checkpoint(), zipped, pickle_protocol=protocol)), checkpoint())


@formats
def test_views_share_memory_and_can_be_written(zipped):
    grid = torch.zeros(2, 2)
    whole, row = load(saved([grid, grid[1]], zipped))
    row += 1
    assert whole.tolist() == [[0, 0], [1, 1]]


def test_training_goes_on_from_pytorchs_checkpoint():
    def start(library):
        model = library.nn.Linear(3, 2)
        return model, library.optim.AdamW(model.parameters(), lr=0.1)

    def train(library, model, optimizer):
        for _ in range(3):
            optimizer.zero_grad()
            model(library.arange(3.0)).square().sum().backward()
            optimizer.step()
        return model.weight.detach().numpy()

    theirs, ours = start(torch), start(treadle)
    train(torch, *theirs)
    for part, state in zip(ours, load(saved([part.state_dict() for part in theirs]))):
        part.load_state_dict(state)
    np.testing.assert_allclose(train(treadle, *ours), train(torch, *theirs), atol=1e-5)


def test_a_big_endian_archive():
    def swapped(name, data):
        return {"byteorder": b"big", "data/0": np.array([1, 2], ">f4").tobytes()}.get(name, data)

    assert load(rezipped(saved(torch.zeros(2)), swapped)).tolist() == [1, 2]


@formats
def test_a_function_is_refused_by_name_and_not_called(zipped, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(RuntimeError, match=r"names '\w+\.mkdir'"):
        treadle.load(io.BytesIO(saved([MakesAFolder()], zipped)), weights_only=False)
    assert not (tmp_path / "made").exists()


def repeated_copies():
    items = list(range(1000))
    return [type("Copy", (), {"__reduce__": lambda _: (set, (items,))})() for _ in items]


def resized(old, new):
    def edit(name, data):
        return data.replace(old, new, 1) if name == "data.pkl" else data

    return rezipped(saved(torch.ones(9)[:7]), edit)


BAD_FILES = {
    "module": (lambda: saved(torch.nn.ReLU()), "activation.ReLU'.*state_dict"),
    "complex": (lambda: saved(torch.ones(1) * 1j), "ComplexFloatStorage"),
    "negated": (lambda: saved(torch.ones(1)._neg_view()), "arguments that treadle does not"),
    "objects": (lambda: saved(np.array([None])), "type 'O8'"),
    "compressed": (lambda: rezipped(saved(1), lambda _, x: x, zipfile.ZIP_DEFLATED), "compressed"),
    "long tensor": (lambda: resized(b"K\x07", b"K\x0a"), "outside its storage"),
    "long storage": (lambda: resized(b"K\x09", b"K\x0a"), "does not have 10 elements"),
    "huge storage": (lambda: resized(b"K\x09", b"J\xff\xff\xff\x7f"), "larger than it is"),
    "huge bytes": (lambda: with_pickle(b"\x80\x04\x8e" + bytes(7) + b"\x10."), "expected"),
    "deep key": (lambda: with_pickle(b"\x80\x02})" + b"\x85" * 5000 + b"Ns."), "key of more"),
    "copies": (lambda: with_pickle(pickle.dumps(repeated_copies(), 2)), "far more than it holds"),
    "state": (lambda: with_pickle(b"\x80\x02ctorch\nSize\n}b."), "sets the state"),
    "instance": (lambda: with_pickle(b"(ios\ngetcwd\n."), "instruction INST"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_bad_files_are_refused(name):
    make, message = BAD_FILES[name]
    with pytest.raises(RuntimeError, match=f"cannot read BytesIO: .*{message}"):
        load(make())


@formats
def test_every_truncation_is_refused(zipped):
    whole = saved({"w": torch.ones(3), "none": torch.ones(0)}, zipped)
    for length in range(0, len(whole), 1 + 6 * zipped):
        with pytest.raises(RuntimeError, match="cannot read"):
            load(whole[:length])


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        start, source = rng.randrange(len(data)), rng.randrange(len(data))
        patch = rng.choice(
            [rng.randbytes(1), b"\xff" * 4, data[source : source + rng.randrange(9)]]
        )
        data[start : start + rng.choice([len(patch), len(patch), 0, 1])] = patch
    return bytes(data)


@pytest.mark.parametrize("part", ["archive", "pickle", "legacy"])
def test_a_mutated_file_loads_or_is_refused(part):
    rng, whole, refused = random.Random(part), saved(checkpoint(), part != "legacy"), 0
    for _ in range(200):
        if part == "pickle":
            contents = rezipped(whole, lambda name, x: mutated(x, rng) if ".pkl" in name else x)
        else:
            contents = mutated(whole, rng)
        try:
            load(contents)
        except RuntimeError as error:
            assert str(error).startswith("load: cannot read")
            refused += 1
    assert refused > 100
