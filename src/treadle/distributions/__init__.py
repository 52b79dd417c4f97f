"""Probability distributions as ordinary tensor code, so they differentiate and compile."""

from treadle.distributions.bernoulli import Bernoulli
from treadle.distributions.categorical import Categorical
from treadle.distributions.distribution import Distribution
from treadle.distributions.independent import Independent
from treadle.distributions.kl import kl_divergence, register_kl
from treadle.distributions.multivariate_normal import MultivariateNormal
from treadle.distributions.normal import Normal
from treadle.distributions.uniform import Uniform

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
