import pytest

from treadle.core import threads


@pytest.fixture
def use_threads(monkeypatch):
    """Sets the number of threads for one test."""
    return lambda count: monkeypatch.setattr(threads, "_chosen", count)
