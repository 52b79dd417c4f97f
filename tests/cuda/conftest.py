"""A test that takes `gpu` runs on a real GPU if there is one, and otherwise on the stand-in."""

import functools
import platform
import shutil

import pytest

import treadle
from treadle.compiler import cache
from treadle.core import devices

has_real_gpu = functools.cache(treadle.cuda.is_available)


@pytest.fixture(scope="session")
def installed_stand_in(tmp_path_factory):
    pytest.importorskip("cuda.bindings")
    if has_real_gpu():
        pytest.skip("the real driver is loaded")
    if (platform.system(), platform.machine()) != ("Linux", "x86_64") or not shutil.which("cc"):
        pytest.skip("the stand-in for the driver needs x86-64 Linux and a C compiler")
    from tests.cuda.stand_in import Driver

    return Driver(tmp_path_factory.mktemp("driver"))


@pytest.fixture
def stand_in(installed_stand_in, monkeypatch):
    """Outside the test there is again no GPU."""
    from tests.cuda.stand_in import ATTRIBUTES, GPUS
    from treadle.compiler.cuda import eager

    driver = installed_stand_in
    monkeypatch.setattr(cache, "cached", lambda key, build: build())  # It needs to see the IR.
    driver.is_present, driver.is_sanitizing = True, False
    driver.attributes = [dict(ATTRIBUTES) for _ in range(GPUS)]
    driver.calls.clear()
    yield driver
    try:
        treadle.cuda.synchronize()
    finally:
        driver.is_present, devices.backend = False, None
        vars(devices.CUDA)["index"] = 0
        for cached in eager._program_for, eager._in_place_program:
            cached.cache_clear()
        faults, driver.faults = driver.faults, []
        assert not faults, faults[0]


@pytest.fixture
def real_gpu():
    if not has_real_gpu():
        pytest.skip("there is no GPU")


@pytest.fixture
def gpu(request):
    request.getfixturevalue("real_gpu" if has_real_gpu() else "stand_in")


@pytest.fixture
def sanitized_gpu(gpu, request):
    """The stand-in also checks each access. For a real GPU, compute-sanitizer does that."""
    if not has_real_gpu():
        request.getfixturevalue("stand_in").is_sanitizing = True
