"""Tensors on the GPU, as a program uses them."""

import copy
import gc
import io
import pickle
import threading

import numpy as np
import pytest

import treadle
from tests.capture.replay import training_step
from tests.modes import assert_never_retraced, eager_and_compiled
from treadle import nn, optim
from treadle.nn import functional as F


def on_both(program):
    """Makes a test of a generator that takes a device, and yields tensors on it."""

    def test(gpu):
        runs = []
        for device in "cpu", "cuda":
            treadle.manual_seed(0)
            seen = [(x.device.type, x.numpy(force=True).copy()) for x in program(device)]
            assert {place for place, _ in seen} == {device}
            runs.append([values for _, values in seen])
        for expected, found in zip(*runs, strict=True):
            np.testing.assert_allclose(found, expected, rtol=2e-5, atol=2e-6, strict=True)

    return test


@on_both
def test_views_share_memory(device):
    x = treadle.arange(24.0, device=device).view(4, 6)
    x[1:3, ::2] = -1
    x.T[5].mul_(2)
    x.diagonal().zero_()
    x[:, 1:] = x[:, :-1].clone()
    x[0] = treadle.ones(6)
    x[:, :3] = x[:, 3:]
    yield from (x, x.T, x.flip(1), x[:0], x[2].expand(3, 6), x.unfold(1, 3, 2) + 1)


@on_both
def test_indices_may_be_on_either_device(device):
    x = treadle.randn(5, 3, device=device)
    yield x[[0, 4, 4]]
    yield x[treadle.tensor([1, 0], device=device), [2, 1]]
    yield x[x > 0]
    yield x[treadle.tensor([True, False, True, True, False])]
    x[[3, 3, 1]] = treadle.randn(3, 3, device=device)
    x[x < 0] = 0.5
    yield x.T.index_add_(1, treadle.tensor([2, 2], device=device), x[:2].T.clone())


@on_both
def test_every_device_draws_the_same_numbers(device):
    yield treadle.randn(3).to(device)
    x = treadle.rand(40, device=device)
    yield from (x, treadle.randint(9, (7,), device=device), treadle.randperm(6, device=device))
    noisy = treadle.compile(lambda x: F.dropout(x) + treadle.randn_like(x))
    yield from (noisy(x), noisy(x), F.dropout(x), x.bernoulli(), x.multinomial(3), x.normal_())


@on_both
def test_collisions_in_every_dtype(device):
    index = treadle.tensor([0, 2, 2, 1, 2, 0, 2], device=device)
    for dtype in treadle.bool, treadle.uint8, treadle.int16, treadle.int64, treadle.float64:
        values = treadle.arange(7, device=device).to(dtype)
        yield values.new_zeros(3).index_add(0, index, values)
        yield values.repeat(30).amax()


@on_both
def test_a_compiled_module_is_differentiated_from_outside(device):
    model = treadle.compile(nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)).to(device))
    scale = treadle.tensor(2.0, requires_grad=True)
    x = treadle.randn(3, 5, device=device).T.requires_grad_()
    (model(x)[:, 1:] ** 3 * scale).sum().backward()
    assert scale.grad.is_cpu
    yield from (x.grad, model[0].weight.grad, scale.grad.to(device), *model.buffers())


@on_both
def test_compiled_arguments_of_any_layout_or_device(device):
    @treadle.compile
    def update(target, source, rate):
        target += rate * source.to(target.device)
        return target[0], source * 2

    x = treadle.zeros(3, 3, device=device)
    for target, source in (x, treadle.eye(3)), (x.T, treadle.rand(3, 3)), (x, x), (x, x + 1):
        row, doubled = update(target, source, 0.5)
        assert doubled.device == source.device
        yield from (row, doubled.to(device), x)
    update(on_cpu := treadle.zeros(3, 3), treadle.eye(3), 2.0)
    yield on_cpu.to(device)


@on_both
def test_a_held_gradient_is_not_overwritten(device):
    model = nn.Linear(2, 2).to(device)
    step = treadle.compile(training_step(model, optim.SGD(model.parameters(), 0.1)))
    held = []
    for _ in range(3):
        step(*treadle.randn(2, 4, 2, device=device))
        held.append(model.weight.grad[0])
    yield from held


@on_both
def test_hot_composites(device):
    model = nn.Sequential(nn.Conv1d(2, 2, 3), nn.LayerNorm(3)).to(device)
    step = training_step(model, optim.RMSprop(model.parameters()))
    before = treadle.get_hot_threshold()
    treadle.set_hot_threshold(0)
    try:
        yield from [step(treadle.randn(2, 5).to(device), model[1].bias.expand(2, 3)) for _ in "ab"]
    finally:
        treadle.set_hot_threshold(before)


@on_both
def test_the_library_makes_its_own_tensors_in_the_right_place(device):
    x = treadle.rand(6, 2, device=device)
    yield treadle.distributions.Normal(0.0, x).rsample()
    yield treadle.neighbors.knn(x, x[:2], 2).indices
    yield F.scaled_dot_product_attention(x, x, x, is_causal=True, dropout_p=0.2)


@on_both
def test_sparse_gradients(device):
    table = nn.Embedding(9, 2, sparse=True).to(device)
    optimizer = optim.SparseAdam(table.parameters())
    step = training_step(table, optimizer)
    for run in step, treadle.compile(step):
        run(treadle.tensor([4, 1, 4], device=device), treadle.ones(3, 2, device=device))
        yield table.weight


@eager_and_compiled
def test_training_moves_between_devices(gpu, prepare):
    def train(*devices):
        treadle.manual_seed(0)
        saved = None
        for device in devices:
            model = nn.Linear(3, 2).to(device)
            optimizer = optim.AdamW(model.parameters(), 0.1)
            if saved:
                state = treadle.load(io.BytesIO(saved.getvalue()), map_location=device)
                assert state["model"]["bias"].device.type == device
                model.load_state_dict(state["model"])
                optimizer.load_state_dict(state["optimizer"])
            step = prepare(training_step(model, optimizer))
            for _ in range(3):
                step(treadle.randn(4, 3).to(device), treadle.randn(4, 2).to(device))
            assert_never_retraced(step)
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            treadle.save(state, saved := io.BytesIO())
        return model.weight.numpy(force=True)

    np.testing.assert_allclose(train("cpu", "cuda", "cpu"), train("cpu", "cpu", "cpu"), atol=1e-5)


def test_a_tensor_says_where_it_is(gpu):
    x = treadle.tensor([1.0, 2.0]).cuda()
    assert (x.device, x.is_cuda, x.is_cpu) == (treadle.device("cuda:0"), True, False)
    assert repr(x) == "tensor([1., 2.], device='cuda:0')"
    assert x.to("cuda") is x and x[1].item() == 2 and x[1:].data_ptr() == x.data_ptr() + 4
    for same in copy.deepcopy(x), pickle.loads(pickle.dumps(x)), treadle.arange(1, 3).to(x):
        assert same.is_cuda and same.tolist() == [1, 2]
    assert treadle.cuda.is_available() and treadle.cuda.get_device_name()
    with pytest.raises(TypeError, match=r"tensor\.cpu\(\)"):
        np.asarray(x)
    with pytest.raises(RuntimeError, match="keeps to its first GPU, here cuda:0"):
        x.to("cuda:1")


@pytest.mark.parametrize("rank, named", [("0", "cuda:1"), ("1", "cuda"), ("1", 1), ("3", "cuda")])
def test_a_process_takes_the_gpu_that_it_names_or_its_ranks(stand_in, rank, named, monkeypatch):
    monkeypatch.setenv("MPI_LOCALRANKID", rank)
    names = [treadle.cuda.get_device_name(i) for i in range(treadle.cuda.device_count())]
    assert names == ["stand-in 0", "stand-in 1"]
    with pytest.raises(RuntimeError, match="no GPU 2, since the driver finds 2"):
        treadle.cuda.set_device(2)
    x = treadle.ones(2).to(named)
    assert (stand_in.used, treadle.cuda.current_device(), str(x.device)) == (1, 1, "cuda:1")
    assert x.__dlpack_device__() == (2, 1) and x.cuda() is x
    stand_in.thread.context = False  # As after another library has worked on GPU 0.
    assert (treadle.from_dlpack(x) + x).tolist() == [2, 2]


def test_large_copies_arrive_whole_and_from_any_thread(gpu):
    source = treadle.arange(10_000_000, dtype=treadle.int32)
    moved = []
    (thread := threading.Thread(target=lambda: moved.append(source.cuda()))).start()
    thread.join()
    source.zero_()
    np.testing.assert_array_equal(moved[0].cpu(), np.arange(10_000_000))


@eager_and_compiled
def test_mixed_devices_are_refused(gpu, prepare):
    with pytest.raises(RuntimeError, match=r"same device.* cuda:0 and a float32\[2, 3\] on cpu"):
        prepare(nn.Linear(3, 1, bias=False).cuda())(treadle.ones(2, 3))


def test_compiled_code_can_copy_to_the_cpu(gpu):
    function = treadle.compile(lambda x: (x * 2).cpu() + 1)
    for i in range(3):
        result = function(treadle.full((2,), i).cuda())
        assert result.is_cpu and result.tolist() == [2 * i + 1] * 2


@eager_and_compiled
def test_a_bad_index_raises_at_the_next_read_and_changes_nothing(gpu, prepare):
    table = nn.Embedding(4, 2).cuda()
    optimizer = optim.Adam(table.parameters())
    step = prepare(training_step(table, optimizer))
    good, bad, y = treadle.tensor([0, 3]).cuda(), treadle.tensor([0, 7]).cuda(), treadle.ones(2, 2)
    y = y.cuda()
    step(good, y)
    before = table.weight.tolist()
    step(bad, y)
    loss = step(good, y)
    with pytest.raises(IndexError, match="7"):
        loss.item()
    assert table.weight.tolist() == before and optimizer.state[table.weight]["step"].item() == 1
    assert step(good, y).item() == loss.item()
    assert table.weight.tolist() != before


def test_running_out_of_memory_loses_nothing(gpu):
    x = treadle.ones(3, device="cuda")
    with pytest.raises(treadle.cuda.OutOfMemoryError, match="no room for 4,398,046,511,104 bytes"):
        treadle.zeros(2**40, device="cuda")
    treadle.cuda.empty_cache()
    assert (x + 1).tolist() == [2, 2, 2]


def test_atomic_sums_are_refused_when_runs_must_repeat(gpu):
    x, index = treadle.ones(3, device="cuda"), treadle.tensor([0, 0, 1], device="cuda")
    treadle.use_deterministic_algorithms(True)
    try:
        assert (x * 2).sum().item() == 6
        with pytest.raises(RuntimeError, match="use_deterministic_algorithms"):
            x.index_add(0, index, x)
    finally:
        treadle.use_deterministic_algorithms(False)


def test_dlpack_shares_device_memory_and_keeps_it_alive(gpu):
    x = treadle.arange(6.0, device="cuda").view(2, 3)
    assert x.__dlpack_device__() == (2, 0)
    shared = treadle.from_dlpack(x.T)
    shared[0] = -1
    assert x.tolist() == [[-1, 1, 2], [-1, 4, 5]]
    with pytest.raises((BufferError, RuntimeError)):
        np.from_dlpack(x)
    del x
    gc.collect()
    assert shared.is_cuda and shared.tolist() == [[-1, -1], [1, 4], [2, 5]]


@pytest.mark.parametrize("name", ["torch", "cupy"])
def test_dlpack_with_other_libraries(real_gpu, name):
    library = pytest.importorskip(name)
    if not library.cuda.is_available():
        pytest.skip(f"this build of {name} has no CUDA")
    x = treadle.zeros(3, device="cuda")
    theirs = library.from_dlpack(x)
    theirs += 2
    treadle.from_dlpack(theirs).add_(1)
    assert x.tolist() == theirs.tolist() == [3, 3, 3]


def test_export_asks_for_the_cpu(gpu, tmp_path):
    pytest.importorskip("onnx")
    with pytest.raises(RuntimeError, match="to the CPU first"):
        treadle.onnx.export(nn.Embedding(3, 2).cuda(), (treadle.tensor([1]),), tmp_path / "m.onnx")


def test_a_step_is_one_copy_and_one_graph_launch_and_a_read_waits_once(stand_in):
    model = nn.Sequential(nn.Linear(40, 64), nn.ReLU(), nn.Linear(64, 3)).cuda()
    step = treadle.compile(training_step(model, optim.AdamW(model.parameters()), F.cross_entropy))
    batch = treadle.randn(200, 40).cuda(), treadle.randint(3, (200,)).cuda()
    for _ in range(2):
        step(*batch)
    gc.collect()
    stand_in.calls.clear()
    loss = step(*batch)
    calls = [name for name in stand_in.calls if name != "cuCtxSetCurrent"]
    assert calls == ["cuMemAllocAsync", "cuMemcpyHtoDAsync", "cuGraphLaunch"]
    loss.item()
    assert stand_in.calls.count("cuStreamSynchronize") == 1


def test_without_a_gpu_the_error_says_why():
    if treadle.cuda.is_available():
        pytest.skip("there is a GPU")
    with pytest.raises(RuntimeError, match=r"to: device 'cuda' is not available: .*(driver|pip)"):
        treadle.ones(1).cuda()
