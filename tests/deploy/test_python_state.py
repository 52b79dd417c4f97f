"""An export is refused if Python state would make a much later call do other work."""

import pytest

import treadle
from treadle import nn, optim
from treadle.deploy import export


def test_a_scheduler_that_has_yet_to_change_the_rate(tmp_path):
    weight = nn.Parameter(treadle.ones(3))
    optimizer = optim.SGD([weight], lr=0.1)
    scheduler = optim.lr_scheduler.StepLR(optimizer, 1000)

    def step(x):
        optimizer.zero_grad()
        (weight * x).sum().backward()
        optimizer.step()
        scheduler.step()

    with pytest.raises(RuntimeError, match="each call changes scheduler"):
        export(step, treadle.eye(3), tmp_path / "net")
    assert not list(tmp_path.iterdir())


def test_a_counter(tmp_path):
    calls = 0

    def function(x):
        nonlocal calls
        calls += 1
        return x * 2 if calls < 1000 else -x

    with pytest.raises(RuntimeError, match="each call changes calls"):
        export(function, treadle.eye(3), tmp_path / "net")


def test_a_module_may_keep_its_last_result(tmp_path):
    class Remembering(nn.Module):
        def forward(self, x):
            self.last = x * 2
            return self.last

    export(Remembering(), treadle.eye(3), tmp_path / "net")
    assert (tmp_path / "net.o").exists()
