"""Files that release 0.1.0 wrote still open."""

import shutil

import pytest

import treadle
from tests.train.released import make


def test_a_checkpoint_of_version_2_resumes_in_the_middle_of_its_epoch(tmp_path):
    path = shutil.copy(make.FOLDER / "checkpoint.safetensors", tmp_path)
    assert treadle.load(path)["checkpoint_version"] == 2
    expected = treadle.load(make.FOLDER / "losses.safetensors")
    with pytest.raises(KeyboardInterrupt):
        make.fit(tmp_path, stop=7)
    history = make.fit(tmp_path)
    assert history.losses[:6] == expected[:6]
    assert history.losses == pytest.approx(expected, rel=1e-4)


def test_a_file_that_save_wrote_loads():
    assert repr(treadle.load(make.FOLDER / "saved.safetensors")) == repr(make.values())
