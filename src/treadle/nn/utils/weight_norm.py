"""Weight normalisation: a weight's length and direction are trained apart."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeVar

from treadle import Tensor
from treadle.nn.modules.module import Module
from treadle.nn.parameter import Parameter

Kind = TypeVar("Kind", bound=Module)


@dataclass(frozen=True)
class _WeightNorm:
    """The hook that makes the weight before each call."""

    name: str
    dim: int | None

    def length(self, weight: Tensor) -> Tensor:
        if self.dim is None or self.dim == -1:  # PyTorch takes -1 for the whole tensor too.
            return weight.norm()
        shape = [1] * weight.ndim
        shape[self.dim] = -1
        rows = weight.movedim(self.dim, 0).reshape(weight.shape[self.dim], -1)
        return rows.norm(dim=1).view(shape)

    def __call__(self, module: Module, inputs: object = None) -> None:
        length, direction = getattr(module, f"{self.name}_g"), getattr(module, f"{self.name}_v")
        setattr(module, self.name, direction * (length / self.length(direction)))


def weight_norm(module: Kind, name: str = "weight", dim: int | None = 0) -> Kind:
    """Makes a module train a weight's length and its direction as separate parameters.

    `weight` is replaced by `weight_g`, the norm of each slice along `dim`, and `weight_v`. Before
    each call it is computed as `weight_g * weight_v / norm(weight_v)`. Returns the module.
    """
    hook, weight = _WeightNorm(name, dim), module.get_parameter(name).detach()
    delattr(module, name)
    module.register_parameter(f"{name}_g", Parameter(hook.length(weight)))
    module.register_parameter(f"{name}_v", Parameter(weight))
    hook(module)
    module.register_forward_pre_hook(hook)
    return module
