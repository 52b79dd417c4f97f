import pytest

import treadle
from treadle import nn


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(40, 40), nn.BatchNorm1d(40), nn.Dropout())
        self.head = nn.Linear(40, 40, bias=False)
        self.head.weight = self.body[0].weight
        self.unused = nn.Embedding(3, 2).requires_grad_(False)

    def forward(self, x, *, rows):
        return {"all": self.body(self.body(x)), "some": self.head(x[:rows])}


TABLE = """\
Layer     Type         Output             Parameters
----------------------------------------------------
model     Twice        [5, 40], [2, 40]
  body    Sequential   [5, 40] (2 calls)
    0     Linear       [5, 40] (2 calls)       1,640
    1     BatchNorm1d  [5, 40] (2 calls)          80
    2     Dropout      [5, 40] (2 calls)
  head    Linear       [2, 40]                 1,600
  unused  Embedding                                6
----------------------------------------------------
1,726 parameters, 1,720 trainable, 6,904 bytes"""


@pytest.mark.parametrize("prepare", [lambda model: model, treadle.compile])
def test_table(prepare):
    assert str(nn.utils.summary(prepare(Twice()), treadle.ones(5, 40), rows=2)) == TABLE


def test_the_model_is_left_as_it_was():
    model, x = Twice(), treadle.ones(5, 40)
    model.head.eval()
    generator = treadle.get_rng_state()
    nn.utils.summary(model, x, rows=2)
    with pytest.raises(RuntimeError, match="linear"):
        nn.utils.summary(model, x[:, :3], rows=2)
    assert model.body[1].num_batches_tracked == 0
    assert treadle.equal(treadle.get_rng_state(), generator)
    assert [part for part in model.modules() if not part.training] == [model.head]
    assert not any(part._hooks for part in model.modules())
