"""Transforms that make one function from another: mapped over an axis, or differentiated."""

from treadle.func.derivatives import grad, grad_and_value, jvp, vjp
from treadle.func.jacobians import hessian, jacfwd, jacrev
from treadle.func.mapping import vmap
from treadle.func.modules import functional_call, stack_module_state

__all__ = [
    "functional_call",
    "grad",
    "grad_and_value",
    "hessian",
    "jacfwd",
    "jacrev",
    "jvp",
    "stack_module_state",
    "vjp",
    "vmap",
]
