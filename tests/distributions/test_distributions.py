"""Distributions against PyTorch's, and their samples against their own probabilities."""

import math

import numpy as np
import pytest
import torch

import treadle
from tests.modes import eager_and_compiled
from treadle import distributions

# Each makes a distribution from the module and two tensors of shape (2, 3), and names a value.
REALS, BITS = [[0.1, -0.2, 0.3], [0.0, 0.4, -0.5]], [[0.0, 1.0, 1.0], [1.0, 0.0, 0.0]]
CASES = {
    "normal": (lambda d, a, b: d.Normal(a, b[0].exp()), REALS),
    "normal_of_a_number": (lambda d, a, b: d.Normal(a * b, 2), REALS),
    "uniform": (lambda d, a, b: d.Uniform(-1 - a.exp(), 1 + b.exp()), REALS),
    "bernoulli_probs": (lambda d, a, b: d.Bernoulli((a * b).sigmoid()), BITS),
    "bernoulli_logits": (lambda d, a, b: d.Bernoulli(logits=a * b), BITS),
    "categorical_probs": (lambda d, a, b: d.Categorical((a * b).exp()), [[2, 0], [1, 1], [0, 2]]),
    "categorical_logits": (lambda d, a, b: d.Categorical(logits=a * b), [2.0, 0.0]),
    "independent": (lambda d, a, b: d.Independent(d.Normal(a, b.exp()), 1), REALS),
}


def parameters(library):
    arrays = np.random.default_rng(0).normal(size=(2, 2, 3))
    return [library.tensor(array, requires_grad=True) for array in arrays]


@eager_and_compiled
@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_match_pytorch(name, prepare):
    make, value = CASES[name]

    def measure(library, prepare):
        module = library.distributions

        @prepare
        def results(a, b, value):
            p, q = make(module, a, b), make(module, b, a * 2)
            terms = [p.log_prob(value), p.entropy(), module.kl_divergence(p, q)]
            grads = library.autograd.grad(sum(term.sum() for term in terms), [a, b])
            return [x.detach() for x in (*terms, *grads, p.mean, p.mode, p.variance, p.stddev)]

        return results(*parameters(library), library.tensor(np.array(value)))

    for ours, theirs in zip(measure(treadle, prepare), measure(torch, lambda f: f), strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), atol=1e-12, strict=True)


@pytest.mark.parametrize("name", CASES)
def test_samples_have_the_right_shape_and_entropy(name):
    treadle.manual_seed(0)
    ours = CASES[name][0](distributions, *parameters(treadle))
    theirs = CASES[name][0](torch.distributions, *parameters(torch))
    samples = ours.sample((100, 200))
    assert samples.shape == tuple(theirs.sample((100, 200)).shape)
    assert ours.sample().shape == (*ours.batch_shape, *ours.event_shape)
    assert not samples.requires_grad
    assert treadle.allclose(-ours.log_prob(samples).mean((0, 1)), ours.entropy(), atol=0.04)
    assert ours.has_rsample == theirs.has_rsample
    if ours.has_rsample:
        assert ours.rsample().requires_grad


def test_a_compiled_function_draws_what_eager_does():
    def draw(a, b):
        return [make(distributions, a, b).sample((2,)) for make, _ in CASES.values()]

    def draws(function):
        treadle.manual_seed(0)
        return [x.numpy() for _ in range(4) for x in function(*parameters(treadle))]

    for compiled, eager in zip(draws(treadle.compile(draw)), draws(draw), strict=True):
        np.testing.assert_allclose(compiled, eager, atol=1e-12)


def test_mixed_divergences_match_pytorch():
    def both_ways(d):
        pair = d.Uniform(-1.0, 2.0), d.Normal(0.3, 1.5)
        return [d.kl_divergence(*pair).item(), d.kl_divergence(*reversed(pair)).item()]

    assert both_ways(distributions) == pytest.approx(both_ways(torch.distributions))
    with pytest.raises(NotImplementedError, match="Normal and Bernoulli"):
        distributions.kl_divergence(distributions.Normal(0, 1), distributions.Bernoulli(0.5))


def test_a_masked_action_is_never_drawn_and_spoils_no_gradient():
    logits = treadle.tensor([0, -math.inf, 0], requires_grad=True)
    policy = distributions.Categorical(logits=logits)
    uniform = distributions.Categorical(treadle.ones(3))
    assert (policy.sample((1000,)) != 1).all()
    assert policy.entropy().item() == pytest.approx(math.log(2))
    assert distributions.kl_divergence(uniform, policy).item() == math.inf
    (policy.entropy() + distributions.kl_divergence(policy, uniform)).backward()
    assert logits.grad.tolist() == pytest.approx([0, 0, 0], abs=1e-6)


@eager_and_compiled
@pytest.mark.parametrize(
    ("call", "bad", "message"),
    [
        (lambda x: distributions.Normal(0, x).mean, -1.0, "scale must be positive"),
        (lambda x: distributions.Normal(x, 1).mean, math.nan, "loc must not be NaN"),
        (lambda x: distributions.Bernoulli(x).mean, 1.5, "between 0 and 1"),
        (lambda x: distributions.Categorical(x).probs, 0.0, "all zero"),
        (lambda x: distributions.Uniform(0, 2).log_prob(x), 3.0, "between low and high"),
        (lambda x: distributions.Categorical(treadle.ones(2)).log_prob(x), 0.5, "whole number"),
    ],
)
def test_bad_values_raise_on_any_call(call, bad, message, prepare):
    call = prepare(call)
    call(treadle.ones(2))
    with pytest.raises(ValueError, match=message):
        call(treadle.full((2,), bad))


def test_validation_can_be_switched_off():
    outside = distributions.Uniform(0, 1, validate_args=False).log_prob(treadle.tensor(2.0))
    assert outside.item() == -math.inf
