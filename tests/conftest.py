import pytest

import treadle


@pytest.fixture(autouse=True)
def hot_threshold_restored():
    """A threshold left at infinity would turn deferral off in every later test."""
    threshold = treadle.get_hot_threshold()
    yield
    treadle.set_hot_threshold(threshold)
