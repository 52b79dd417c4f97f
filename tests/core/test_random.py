"""Random draws follow their distributions, and depend only on the seed and on what came before."""

import copy
import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import stats

import treadle

COUNT = 20_000
WEIGHTS = [0.0, 1.0, 3.0, 0.0, 4.0, 0.0]


@pytest.fixture(autouse=True)
def seeded():
    treadle.manual_seed(0)


@pytest.mark.parametrize("dtype", [treadle.float32, treadle.float64])
@pytest.mark.parametrize(
    ("draw", "law"),
    [
        (treadle.rand_like, stats.uniform()),
        (treadle.randn_like, stats.norm()),
        (lambda x: treadle.normal(x + 2, 3), stats.norm(2, 3)),
        (lambda x: x.normal_(-1, 0.5), stats.norm(-1, 0.5)),
        (lambda x: x.uniform_(-2, 5), stats.uniform(-2, 7)),
        (lambda x: x.exponential_(4), stats.expon(scale=0.25)),
    ],
)
def test_continuous_laws(draw, law, dtype):
    sample = draw(treadle.zeros(COUNT, dtype=dtype))
    assert sample.dtype is dtype
    values = sample.numpy()
    assert stats.kstest(values, law.cdf).pvalue > 1e-3
    assert abs(np.corrcoef(values[1:], values[:-1])[0, 1]) < 4 / COUNT**0.5


@pytest.mark.parametrize(
    ("draw", "weights"),
    [
        (lambda: treadle.randint(3, (COUNT,)), [1, 1, 1]),
        (lambda: treadle.randint(-2, 1, (COUNT,)) + 3, [0, 1, 1, 1]),
        (lambda: treadle.randint(high=2, size=[COUNT], dtype=treadle.bool), [1, 1]),
        (lambda: treadle.randint(3 * 2**61, (COUNT,)) // 2**61, [1, 1, 1]),
        (lambda: treadle.empty(COUNT).random_(2, 4), [0, 0, 1, 1]),
        (lambda: treadle.empty(COUNT, dtype=treadle.int64).random_() >> 61, [1, 1, 1, 1]),
        (lambda: treadle.bernoulli(treadle.full((COUNT,), 0.25)), [3, 1]),
        (lambda: treadle.empty(COUNT, dtype=treadle.bool).bernoulli_(0.75), [1, 3]),
        (lambda: treadle.tensor(WEIGHTS).multinomial(COUNT, replacement=True), WEIGHTS),
        (lambda: treadle.tensor(WEIGHTS).expand(COUNT, -1).multinomial(1), WEIGHTS),
        (lambda: treadle.tensor(WEIGHTS).expand(COUNT, -1).multinomial(2)[:, 0], WEIGHTS),
        (lambda: treadle.randperm(COUNT)[: COUNT // 10] // (COUNT // 4), [1, 1, 1, 1]),
    ],
)
def test_discrete_laws(draw, weights):
    counts = np.bincount(draw().long().flatten().numpy(), minlength=len(weights))
    expected = np.array(weights) / sum(weights) * counts.sum()
    assert not counts[expected == 0].any()
    assert stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 1e-3


def test_draws_without_replacement_are_distinct():
    assert sorted(treadle.randperm(100).tolist()) == list(range(100))
    assert sorted(treadle.tensor(WEIGHTS).multinomial(3).tolist()) == [1, 2, 4]


def test_the_stream_is_splitmix64():
    # The first outputs of Vigna's reference implementation for this seed.
    words = treadle.Generator().manual_seed(1234567).words((2,))
    assert [word % 2**64 for word in words.tolist()] == [6457827717110365317, 3203168211198807973]


def test_a_saved_state_repeats_the_stream():
    generator = treadle.Generator().manual_seed(2**64 - 1)
    treadle.rand(3, generator=generator)
    copies = [copy.deepcopy(generator), pickle.loads(pickle.dumps(generator))]
    copies.append(treadle.Generator().set_state(generator.get_state()))
    expected = treadle.rand(4, generator=generator)
    assert all(treadle.rand(4, generator=other).equal(expected) for other in copies)
    assert generator.initial_seed() == 2**64 - 1


def test_compiled_code_draws_what_eager_code_draws():
    def draw(weights):
        whole = treadle.randint(9, (8,)), treadle.randperm(8), weights.multinomial(8, True)
        return treadle.stack([treadle.rand(8), treadle.rand(8), treadle.randn(8), *whole])

    def four_calls(function):
        treadle.manual_seed(3)
        treadle.rand(5)
        return treadle.cat([function(treadle.tensor(WEIGHTS)) for _ in range(4)])

    compiled, expected = treadle.compile(draw), four_calls(draw)
    assert len(expected.unique(dim=0)) == len(expected)
    for _ in range(2):
        np.testing.assert_allclose(four_calls(compiled), expected, atol=1e-5)


@pytest.mark.parametrize(
    "draw",
    [
        lambda: treadle.randint(3, 3, (1,)),
        lambda: treadle.randint(300, (1,), dtype=treadle.uint8),
        lambda: treadle.rand(2, dtype=treadle.int64),
        lambda: treadle.normal(0, -1, (2,)),
        lambda: treadle.zeros(2).uniform_(1, 0),
        lambda: treadle.bernoulli(treadle.tensor([1.5])),
        lambda: treadle.tensor([0.0, 0.0]).multinomial(1),
        lambda: treadle.tensor([1.0, -1.0, 1.0]).multinomial(1),
        lambda: treadle.tensor([1.0, treadle.nan]).multinomial(1),
        lambda: treadle.ones(2).multinomial(3),
    ],
)
def test_impossible_parameters_raise_and_draw_nothing(draw):
    state = treadle.get_rng_state()
    with pytest.raises(RuntimeError):
        draw()
    assert treadle.get_rng_state().equal(state)


def test_threads_share_out_the_stream():
    def first_of_a_draw(_):
        return treadle.rand(100_000)[0].item()  # NumPy lets other threads run during one so long.

    treadle.set_hot_threshold(math.inf)
    with ThreadPoolExecutor(4) as pool:
        found = sorted(pool.map(first_of_a_draw, range(32)))
    treadle.manual_seed(0)
    assert found == sorted(map(first_of_a_draw, range(32)))
