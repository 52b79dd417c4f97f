"""`treadle chess train --device cuda`."""

import numpy as np
import pytest

pytest.importorskip("numba")

from tests.chess.conftest import command  # noqa: F401
from tests.chess.games import write
from tests.chess.test_training import BUCKETED, SMALL


def test_a_run_moves_to_the_gpu_and_back(gpu, command, tmp_path):  # noqa: F811
    data = write(tmp_path, "bulletformat")
    weights = []
    for out, devices in ("mixed", ["cpu", "cuda", "cpu"]), ("plain", ["cpu"] * 3):
        for total, device in enumerate(devices, 1):
            options = "--out", out, "--superbatches", total, "--device", device, "--resume"
            command("train", data, *SMALL, *BUCKETED, *options)
        (raw,) = tmp_path.glob(f"{out}/*-3/raw.bin")
        weights.append(np.fromfile(raw, np.float32))
    np.testing.assert_allclose(*weights, atol=1e-4)


def test_an_unknown_device_is_one_line(command, tmp_path):  # noqa: F811
    data = write(tmp_path, "bulletformat")
    outcome = command("train", data, "--out", "run", "--device", "mps", fails=True)
    assert outcome.err.startswith("error: --device mps: device 'mps' is not available")
