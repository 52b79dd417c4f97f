import math

import pytest

import treadle
from treadle.pytorch import trial


@pytest.fixture(autouse=True)
def soon_deferred(monkeypatch):
    """The tests' models are too small to be worth taking, and their runs too short to compile."""
    monkeypatch.setattr(trial, "LEAST_GAIN", -math.inf)
    treadle.set_hot_threshold(20)
