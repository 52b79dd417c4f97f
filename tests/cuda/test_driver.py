"""Which GPUs count as available, and when host memory may be reused."""

import numpy as np
import pytest

import treadle

pytest.importorskip("cuda.bindings")

from treadle.compiler.cuda import driver


@pytest.fixture
def attribute():
    names = driver.cuda.CUdevice_attribute
    return lambda name: int(getattr(names, f"CU_DEVICE_ATTRIBUTE_{name}"))


@pytest.mark.parametrize(
    "name, value, reason",
    [
        ("COMPUTE_CAPABILITY_MAJOR", 7, "older than compute capability 7.5"),
        ("MEMORY_POOLS_SUPPORTED", 0, "does not support memory pools"),
        ("COMPUTE_MODE", 2, "prohibits its use"),
    ],
)
def test_a_gpu_that_cannot_be_used_is_not_available(stand_in, attribute, name, value, reason):
    stand_in.attributes[0][attribute(name)] = value
    with pytest.warns(UserWarning, match=reason):
        assert not treadle.cuda.is_available() and treadle.cuda.device_count() == 0
    assert treadle.cuda.get_device_name(0) == "stand-in 0"
    with pytest.raises(RuntimeError, match=reason):
        treadle.ones(1).cuda()
    assert "cuDevicePrimaryCtxRetain" not in stand_in.calls
    treadle.cuda.set_device(1)
    assert treadle.cuda.is_available() and treadle.ones(1).cuda().item() == 1


def test_asking_does_not_choose_a_gpu(stand_in, attribute):
    oldest = {attribute("COMPUTE_CAPABILITY_MAJOR"): 7, attribute("COMPUTE_CAPABILITY_MINOR"): 5}
    stand_in.attributes[0].update(oldest)
    assert treadle.cuda.is_available() and treadle.cuda.device_count() == 2
    assert "cuDevicePrimaryCtxRetain" not in stand_in.calls


@pytest.fixture
def small_ring(monkeypatch):
    monkeypatch.setattr(driver, "STAGING_BUFFERS", 3)
    monkeypatch.setattr(driver, "STAGING_BYTES", 1024)


def test_calls_that_are_still_queued_keep_their_own_arguments(gpu, small_ring):
    scale = treadle.compile(lambda x, factor: x * factor)
    x, factor = treadle.ones(2).cuda(), treadle.tensor(0.0)
    results = [scale(x, factor.fill_(i)) for i in range(40)]
    assert [result.tolist() for result in results] == [[i, i] for i in range(40)]


def test_a_source_may_be_overwritten_as_soon_as_its_copy_is_queued(gpu, small_ring):
    random = np.random.default_rng(0)
    treadle.cuda.set_device(0)
    runtime, copies = treadle.core.devices.gpu(), []
    for size in random.choice([1, 8, 255, 257, 1024, 1025, 5000], 200).tolist():
        source = random.integers(1, 256, size, np.uint8)
        if random.random() < 0.5:
            there = runtime.gpu.upload(source.ctypes.data, size)
        else:
            there = runtime.gpu.allocate(size)
            runtime.send(there.address, source)
        copies.append((there, source, source.copy()))
        source[:] = 0
    for there, source, expected in copies:
        np.testing.assert_array_equal(runtime.receive(there.address, source), expected)
