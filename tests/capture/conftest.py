import pytest

from treadle.compiler.capture import recorder


@pytest.fixture(autouse=True)
def early_shortcuts(monkeypatch):
    """So that a few repeats take a call through both the recorder and its generated shortcut."""
    monkeypatch.setattr(recorder, "SHORTCUT_AFTER", 2)
