"""Probability distributions as ordinary tensor code, so they differentiate and compile."""

from treadle.distributions.continuous import Normal, Uniform
from treadle.distributions.discrete import Bernoulli, Categorical
from treadle.distributions.distribution import Distribution, Independent
from treadle.distributions.kl import kl_divergence, register_kl
from treadle.distributions.multivariate import MultivariateNormal

__all__ = [
    "Bernoulli",
    "Categorical",
    "Distribution",
    "Independent",
    "MultivariateNormal",
    "Normal",
    "Uniform",
    "kl_divergence",
    "register_kl",
]
