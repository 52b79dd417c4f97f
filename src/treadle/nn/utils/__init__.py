"""Functions of a whole model: its parameters, their gradients, and a summary."""

from treadle.nn.utils import rnn
from treadle.nn.utils.clip_grad import clip_grad_norm_, clip_grad_value_, get_total_norm
from treadle.nn.utils.convert_parameters import parameters_to_vector, vector_to_parameters
from treadle.nn.utils.inspection import summary
from treadle.nn.utils.weight_norm import weight_norm

__all__ = [
    "clip_grad_norm_",
    "clip_grad_value_",
    "get_total_norm",
    "parameters_to_vector",
    "rnn",
    "summary",
    "vector_to_parameters",
    "weight_norm",
]
