"""Functions of a model's parameters and their gradients."""

from treadle.nn.utils import rnn
from treadle.nn.utils.clip_grad import clip_grad_norm_, clip_grad_value_, get_total_norm
from treadle.nn.utils.convert_parameters import parameters_to_vector, vector_to_parameters

__all__ = [
    "clip_grad_norm_",
    "clip_grad_value_",
    "get_total_norm",
    "parameters_to_vector",
    "rnn",
    "vector_to_parameters",
]
