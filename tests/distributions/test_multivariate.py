"""The multivariate normal against PyTorch's, given each of its three matrices."""

import numpy as np
import pytest
import torch

import treadle
from tests.modes import eager_and_compiled
from treadle.distributions import MultivariateNormal

MATRICES = ["covariance_matrix", "precision_matrix", "scale_tril"]


def make(library, kind, keyword, loc, root):
    factor = root.tril(-1) + library.diag_embed(root.diagonal(0, -2, -1).exp())
    return kind(loc, **{keyword: factor if keyword == "scale_tril" else factor @ factor.mT})


def parameters(library):
    rng = np.random.default_rng(0)
    return [
        library.tensor(rng.normal(size=x) / 2, requires_grad=True) for x in [(2, 1, 3), (4, 3, 3)]
    ]


@eager_and_compiled
@pytest.mark.parametrize("keyword", MATRICES)
def test_values_and_gradients_match_pytorch(keyword, prepare):
    def measure(library, kind, prepare):
        @prepare
        def results(loc, root):
            p = make(library, kind, keyword, loc, root)
            q = make(library, kind, keyword, loc[0, 0] * 2, -root[0])
            terms = [p.log_prob(root[:, 0]), p.entropy(), library.distributions.kl_divergence(p, q)]
            grads = library.autograd.grad(sum(term.sum() for term in terms), [loc, root])
            matrices = [getattr(p, name) for name in MATRICES]
            return [x.detach() for x in (*terms, *grads, *matrices, p.mean, p.variance)]

        return results(*parameters(library))

    expected = measure(torch, torch.distributions.MultivariateNormal, lambda function: function)
    for ours, theirs in zip(measure(treadle, MultivariateNormal, prepare), expected, strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), atol=1e-10, strict=True)


def test_samples_have_the_covariance():
    treadle.manual_seed(0)
    covariance = treadle.tensor([[2.0, -1.0], [-1.0, 1.0]])
    samples = MultivariateNormal(treadle.tensor([3.0, 0.0]), covariance).sample((20_000,))
    np.testing.assert_allclose(samples.mean(0), [3, 0], atol=0.05)
    np.testing.assert_allclose(np.cov(samples.numpy().T), covariance, atol=0.05)


def test_a_matrix_that_is_not_positive_definite_is_refused():
    with pytest.raises(treadle.linalg.LinAlgError):
        MultivariateNormal(treadle.zeros(2), treadle.tensor([[1.0, 2.0], [2.0, 1.0]]))
