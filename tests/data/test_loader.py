"""The loader against PyTorch's, and what it adds: gathering, reading ahead and resuming."""

import collections
import functools
import itertools
import os
import random
import sys
import threading
import time

import numpy as np
import pytest
import scipy.sparse
import torch

import treadle
from treadle.nn import functional as F
from treadle.utils import data
from treadle.utils.data import DataLoader, Shared, TensorDataset, table

Pair = collections.namedtuple("Pair", ["left", "right"])
X, Y = np.arange(46, dtype=np.float32).reshape(23, 2), np.arange(23)


def plain(batch):
    if isinstance(batch, torch.Tensor | treadle.Tensor):
        return str(batch.dtype).partition(".")[2], batch.tolist()
    if isinstance(batch, dict):
        return {key: plain(value) for key, value in batch.items()}
    if isinstance(batch, list | tuple):
        return getattr(batch, "_fields", None), list(map(plain, batch))
    return batch


class Samples:
    def __init__(self, make, length=23):
        self.make, self.length = make, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.make(index)


def arrays(library):
    return library.utils.data.TensorDataset(library.from_numpy(X), library.from_numpy(Y))


# A worker that is spawned, as on Windows and macOS, can only be sent what has a global name.
class Stream(data.IterableDataset):
    get_worker_info = staticmethod(data.get_worker_info)

    def __iter__(self):
        info = self.get_worker_info()
        return iter(range(23) if info is None else range(100 * info.id, 109 + 5 * info.id))


class TorchStream(torch.utils.data.IterableDataset):
    get_worker_info = staticmethod(torch.utils.data.get_worker_info)
    __iter__ = Stream.__iter__


def stream(library):
    return TorchStream() if library is torch else Stream()


def nested_sample(i):
    return {"x": X[i], "p": Pair(i, i / 2), "s": f"r{i}", "t": (Y[i], i > 3)}


def nested(library):
    return Samples(nested_sample)


def subsets(library):
    subset = library.utils.data.Subset
    return subset(subset(arrays(library), range(22, 1, -1)), [*range(15), -1, 3])


def joined(library):
    return arrays(library) + subsets(library)


def bare(library):
    return library.utils.data.ConcatDataset([X, library.utils.data.Subset(X, [4, 2])])


OPTIONS = [
    {},
    {"batch_size": 5},
    {"batch_size": 5, "drop_last": True, "pin_memory": False},
    {"batch_size": None},
    {"batch_size": 4, "collate_fn": len},
    {"batch_size": 4, "num_workers": 2},
]
ORDERS = [{"batch_size": 2, "sampler": [5, 1, 1]}, {"batch_sampler": [[3, 1], [0], [2, 2, 4]]}]


@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        *itertools.product([arrays, nested, subsets, joined, bare], OPTIONS + ORDERS),
        *itertools.product([stream], OPTIONS),
    ],
)
def test_like_pytorch(dataset, options):
    ours, theirs = (x.utils.data.DataLoader(dataset(x), **options) for x in (treadle, torch))
    assert plain(list(ours)) == plain(list(theirs))
    if dataset is not stream:
        assert len(ours) == len(theirs)


@pytest.mark.parametrize("library", [treadle, torch])
@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (arrays, {"batch_size": 0}),
        (arrays, {"num_workers": -1}),
        (arrays, {"shuffle": True, "sampler": [0]}),
        (arrays, {"batch_size": 2, "batch_sampler": [[0]]}),
        (arrays, {"batch_size": None, "drop_last": True}),
        (arrays, {"persistent_workers": True}),
        (stream, {"shuffle": True}),
        (lambda _: [], {"shuffle": True}),
    ],
)
def test_refuses_what_pytorch_does(library, dataset, options):
    with pytest.raises(ValueError):
        library.utils.data.DataLoader(dataset(library), **options)


def test_bad_data_is_named():
    with pytest.raises(ValueError, match="'x': 23, 'y': 22"):
        TensorDataset(x=X, y=Y[1:])
    with pytest.raises(TypeError, match="pad_csr"):
        TensorDataset(scipy.sparse.eye(3))
    with pytest.raises(RuntimeError, match=r"shapes include \(0,\) and \(1,\)"):
        next(iter(DataLoader(Samples(np.zeros), 2)))
    with pytest.raises(IndexError, match="index 23 is out of bounds"):
        list(DataLoader(arrays(treadle), sampler=data.SubsetRandomSampler([0, 23])).counted(True))


def test_each_pass_is_a_new_permutation_that_a_seed_repeats():
    def orders():
        treadle.manual_seed(3)
        batches = DataLoader(arrays(treadle), 4, shuffle=True)
        passes = [list(map(treadle.cat, zip(*batches))) for _ in range(2)]
        assert all(x.tolist() == X[y.numpy()].tolist() for x, y in passes)
        return [y.tolist() for _, y in passes]

    first, second = orders()
    assert sorted(first) == sorted(second) == Y.tolist() and first != second
    assert orders() == [first, second]


def test_samplers():
    treadle.manual_seed(0)
    counts = np.bincount(list(data.WeightedRandomSampler([1, 0, 3], 8000)))
    np.testing.assert_allclose(counts / 8000, [0.25, 0, 0.75], atol=0.02)
    assert sorted(data.WeightedRandomSampler([1, 0, 3], 2, replacement=False)) == [0, 2]
    assert sorted(data.SubsetRandomSampler([7, 2, 9])) == [2, 7, 9]
    assert sorted(data.RandomSampler("abc", num_samples=6)) == [0, 0, 1, 1, 2, 2]
    assert len(set(data.RandomSampler(range(50), replacement=True))) < 50


@pytest.mark.parametrize(("rows", "drop_last"), [(10, False), (10, True), (2, False), (9, True)])
def test_distributed_sampler(rows, drop_last):
    def parts(library, shuffle, epoch=0):
        sampler = library.utils.data.distributed.DistributedSampler
        ranks = [sampler(range(rows), 3, rank, shuffle, 1, drop_last) for rank in range(3)]
        for rank in ranks:
            rank.set_epoch(epoch)
        return list(map(list, ranks))

    assert parts(treadle, False) == parts(torch, False)
    assert np.unique(parts(treadle, True)).size == np.unique(parts(torch, True)).size
    assert parts(treadle, True) != parts(treadle, True, epoch=1) or rows == 2


@pytest.mark.parametrize("lengths", [[20, 3], [0.5, 0.3, 0.2], [1.0]])
def test_random_split(lengths):
    ours, theirs = (x.utils.data.random_split(range(23), lengths) for x in (treadle, torch))
    assert list(map(len, ours)) == list(map(len, theirs))
    assert sorted(itertools.chain(*ours)) == Y.tolist()
    with pytest.raises(ValueError, match="add up to 23"):
        data.random_split(range(23), [*lengths, 4])


def test_named_shared_and_ignored_entries():
    dataset = TensorDataset(x=X, name=list("abcdefghijklmnopqrstuvw"), grid=Shared(np.ones(7)))
    expected = {"x": treadle.tensor(X[:2]), "name": ["a", "b"], "grid": treadle.ones(7).double()}
    assert plain(next(iter(DataLoader(dataset, 2)))) == plain(expected)
    assert plain(data.default_collate([dataset[0], dataset[1]])) == plain(expected)


def test_a_batch_is_never_refilled_and_never_the_dataset():
    source = Y.copy()
    kept = [y.add_(100) for (y,) in DataLoader(TensorDataset(source), 2)]
    assert treadle.cat(kept).tolist() == (Y + 100).tolist() and (source == Y).all()


def test_a_source_that_refills_its_array_is_not_read_ahead():
    def refilling(buffer):
        for buffer[0] in range(6):
            yield buffer

    for number, batch in enumerate(DataLoader(refilling(np.zeros(1)), None)):
        time.sleep(0.002)  # A thread that did read ahead would have its turn here.
        assert batch.item() == number


@pytest.mark.parametrize("dataset", [arrays, subsets, joined, bare])
def test_arrays_are_not_gathered_row_by_row(dataset, monkeypatch):
    monkeypatch.setattr(treadle.utils.data.recipe, "samples_at", None)
    assert len(list(DataLoader(dataset(treadle), 100, shuffle=True))) == 1


def test_gradients_reach_the_dataset():
    points = treadle.ones(5, 2, requires_grad=True)
    for (x,) in DataLoader(TensorDataset(points), 2):
        (x * x).sum().backward()
    assert points.grad.tolist() == [[2, 2]] * 5


@pytest.mark.skipif(sys.platform == "win32", reason="Windows would write all 256 GB")
def test_a_read_only_file_far_larger_than_memory(tmp_path):
    path, record = tmp_path / "rows", np.dtype([("flag", "u1"), ("x", "f4", 1 << 18)])
    with path.open("wb") as file:
        file.truncate(record.itemsize << 18)  # 256 GB, of holes.
    np.memmap(path, record, "r+")[200_000] = 1, 7
    rows = np.memmap(path, record, "r")
    sampler = data.SubsetRandomSampler([200_000, 5])
    (batch,) = DataLoader(TensorDataset(rows["flag"], rows["x"]), 2, sampler=sampler)
    assert sorted(batch[0].tolist()) == [0, 1] and (batch[1] == 7 * batch[0][:, None]).all()
    path.unlink()


@pytest.mark.parametrize("is_stream", [False, True])
def test_the_next_batch_is_prepared_while_this_one_is_used(is_stream):
    made, log = tuple(threading.Event() for _ in range(5)), []

    def sample(index):
        log.append(index)
        made[index].set()
        return treadle.tensor(index), treadle.from_numpy(np.stack([np.zeros(2)])).float()

    class Stream(data.IterableDataset):
        def __iter__(self):
            return map(sample, range(5))

    dataset = Stream() if is_stream else data.Subset(Samples(sample), range(5))
    for index, _ in DataLoader(dataset, background=True):
        assert index == 4 or made[index + 1].wait(30)


def test_a_files_pages_are_read_ahead_and_its_values_are_not(tmp_path, monkeypatch):
    monkeypatch.setattr(table, "MOST_IN_GROUP", 3)
    writer = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", X.dtype, X.shape)
    writer[:], labels = X, np.zeros(23)
    dataset = TensorDataset(np.load(tmp_path / "x.npy", mmap_mode="r"), labels)
    for i, (x, y) in enumerate(DataLoader(dataset, 2)):
        assert x.tolist() == (X[2 * i : 2 * i + 2] + i).tolist() and (y == i).all()
        assert i > 0 or "treadle-loader" in [thread.name for thread in threading.enumerate()]
        labels += 1
        writer += 1
    assert i == 11


def test_arrays_gathered_in_the_background_are_the_same(monkeypatch):
    monkeypatch.setattr(table, "MOST_IN_GROUP", 3)
    ahead, here = (DataLoader(arrays(treadle), 2, background=x) for x in (True, False))
    assert plain(list(ahead)) == plain(list(here))


@pytest.mark.parametrize("is_stream", [False, True])
def test_a_sample_is_made_on_the_callers_thread_when_it_is_asked_for(is_stream):
    made = []

    def sample(index):
        made.append(threading.current_thread())
        return index

    for (index,) in DataLoader(map(sample, range(9)) if is_stream else Samples(sample, 9)):
        time.sleep(0.001)  # A thread that did read ahead would have its turn here.
        assert made == [threading.current_thread()] * (index.item() + 1)


class Rewinding(data.IterableDataset):
    position = 0

    def __iter__(self):
        return self

    def __next__(self):
        self.position = (self.position + 1) % 7
        if not self.position:
            raise StopIteration
        return self.position


@pytest.mark.parametrize("size", [1, 3, 4, 9])
@pytest.mark.parametrize("options", [{}, {"drop_last": True}, {"background": True}])
def test_a_pass_over_a_stream_that_rewinds_itself_ends(size, options):
    batches = DataLoader(Rewinding(), size, **options)
    expected = list(range(1, 1 + (6 - 6 % size if "drop_last" in options else 6)))
    for _ in range(2):
        assert [x for batch in itertools.islice(batches, 20) for x in batch.tolist()] == expected


def test_leaving_a_stream_that_keeps_its_place_loses_nothing():
    for source in Counter(), itertools.count(1):
        batches = DataLoader(source)
        found = [x.item() for _ in range(2) for x in itertools.islice(batches, 4)]
        assert found == list(range(1, 9))


@pytest.mark.parametrize("options", [{}, {"background": True}, {"num_workers": 2}])
def test_errors_reach_the_caller_in_their_place(options):
    seen = []
    with pytest.raises(KeyError, match="6"):
        seen.extend(DataLoader(Samples(dict.fromkeys(range(6), 0).__getitem__), **options))
    assert len(seen) == 6


def test_leaving_a_pass_leaves_no_thread():
    for (index,) in DataLoader(Samples(int), background=True):
        if index == 4:
            break
    assert "treadle-loader" not in [thread.name for thread in threading.enumerate()]


def test_a_worker_that_dies_or_stalls_is_reported():
    with pytest.raises(RuntimeError, match="exited unexpectedly"):
        list(DataLoader(Samples(os._exit), num_workers=1))
    with pytest.raises(RuntimeError, match="timed out"):
        list(DataLoader(Samples(time.sleep), sampler=[600], num_workers=1, timeout=0.2))


def three_draws(_):
    return treadle.rand(()).item(), random.random(), np.random.rand()


@pytest.mark.parametrize("persistent", [False, True])
def test_each_worker_and_pass_has_its_own_repeatable_draws(persistent):
    def draws():
        treadle.manual_seed(0)
        options = {"num_workers": 2, "persistent_workers": persistent}
        batches = DataLoader(Samples(three_draws, 2), None, **options)
        return [*batches, *batches]

    assert np.unique(draws()).size == 12
    assert draws() == draws()


class Counter:
    """An endless stream that knows its place."""

    position = 0

    def __iter__(self):
        while True:
            self.position += 1
            yield self.position

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class OwnSampler:
    def __iter__(self):
        return iter(np.random.permutation(23).tolist())


def own_generator():
    return treadle.Generator().manual_seed(random.getrandbits(32))


class Noisy(Samples):
    def __init__(self):
        self.length, seed = 23, random.getrandbits(32)
        self.generators = [np.random.default_rng(seed), np.random.RandomState(seed)]
        self.generators.append(random.Random(seed))

    def __getitem__(self, index):
        return [generator.random() for generator in self.generators]


RESUMABLE = {
    "own generators": lambda: DataLoader(Noisy(), 4, shuffle=True),
    "arrays": lambda: DataLoader(arrays(treadle), 4, shuffle=True),
    "generator": lambda: DataLoader(nested(treadle), 4, shuffle=True, generator=own_generator()),
    "sampler": lambda: DataLoader(arrays(treadle), 4, sampler=OwnSampler()),
    "draws": lambda: DataLoader(Samples(three_draws), 4, shuffle=True),
    "workers": lambda: DataLoader(Samples(three_draws), 4, shuffle=True, num_workers=2),
    "stream": lambda: DataLoader(stream(treadle), 4),
    "stateful": lambda: DataLoader(Counter(), 4),
    "read ahead": lambda: DataLoader(Counter(), 4, background=True),
}


@pytest.mark.parametrize("name", RESUMABLE)
@pytest.mark.parametrize("done", [0, 3, 6, 8])
def test_resuming(name, done, tmp_path):
    def steps(batches):
        for batch in itertools.chain.from_iterable(itertools.repeat(batches)):
            yield plain(batch), treadle.rand(()).item()

    original = RESUMABLE[name]()
    unbroken = steps(original)
    list(itertools.islice(unbroken, done))
    treadle.save(original.state_dict(), tmp_path / "position")
    expected = list(itertools.islice(unbroken, 8))
    resumed = RESUMABLE[name]()
    resumed.load_state_dict(treadle.load(tmp_path / "position"))
    assert list(itertools.islice(steps(resumed), 8)) == expected


@pytest.mark.parametrize("dataset", [lambda: TensorDataset(Y), lambda: Samples(lambda i: [i])])
def test_shards_make_up_each_batch(dataset):
    ranks = [DataLoader(dataset(), 7).sharded(rank, 3).counted() for rank in range(3)]
    batches = [[i for (y,), rows in parts for i in y.tolist()[:rows]] for parts in zip(*ranks)]
    assert batches == [Y[i : i + 7].tolist() for i in range(0, 23, 7)]


def test_padded_rows_multiply_like_the_matrix():
    matrix = scipy.sparse.random(9, 30, 0.1, "csr", random_state=0)
    table, lists = treadle.randn(30, 4), matrix.tolil()
    for indices, values in data.pad_csr(matrix), data.pad_ragged(lists.rows, lists.data, width=12):
        found = F.sparse_linear(indices, table, values=values)
        np.testing.assert_allclose(found.numpy(), matrix @ table.numpy(), atol=1e-5)
    assert data.pad_ragged([[], [2**40, 0]]).tolist() == [[-1, -1], [2**40, 0]]
    for arguments in ([[1.5]],), ([[-2]],), ([[1, 2]], [[1.0]]):
        with pytest.raises(ValueError, match="pad_ragged"):
            data.pad_ragged(*arguments)
    with pytest.raises(ValueError, match="2 entries"):
        data.pad_ragged([[1, 2]], width=1)


def test_tensorboard(tmp_path):
    with treadle.utils.tensorboard.SummaryWriter(tmp_path) as writer:
        writer.add_scalar("the/loss", treadle.tensor(0.5), 1)
        writer.add_histogram("the/weights", treadle.randn(9), 1)
    (events,) = tmp_path.iterdir()
    assert b"the/loss" in events.read_bytes() and b"the/weights" in events.read_bytes()


@pytest.mark.parametrize("replacement", [False, True])
def test_an_endless_pass_is_drawn_as_it_goes(replacement):
    def start(count):
        rows = TensorDataset(treadle.arange(5))
        generator = treadle.Generator().manual_seed(0)
        sampler = data.RandomSampler(rows, replacement, count, generator)
        return plain(list(itertools.islice(DataLoader(rows, 4, sampler=sampler), 10)))

    assert start(10**15) == start(100_000)


def test_leaving_a_pass_early_leaves_no_thread_to_hang_the_exit():
    before = set(threading.enumerate())
    batches = DataLoader(Samples(functools.partial(np.full, 200_000), 100), 4, num_workers=2)
    for _ in range(5):
        next(iter(batches))
    for thread in set(threading.enumerate()) - before:
        thread.join(10)
        assert not thread.is_alive()
