"""The network that an estimator trains: scikit-learn's layers, or a module of the user's."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import numpy as np
from scipy import sparse, special
from threadpoolctl import ThreadpoolController

import treadle
from treadle import Tensor, nn
from treadle.nn.utils.inspection import evaluating

ELEMENTS_AT_ONCE = 1 << 20  # Of the features that a module gets in one call, when predicting.
# BLAS's threads spin for long after a product, on the cores that the next epoch or fit needs.
LEAST_THREADED_PRODUCTS = 1 << 30

_thread_pools = functools.cache(ThreadpoolController)
_MODULES = {"identity": nn.Identity, "logistic": nn.Sigmoid, "relu": nn.ReLU, "tanh": nn.Tanh}
ACTIVATIONS = {
    "identity": lambda x: x,
    "logistic": special.expit,
    "relu": lambda x: np.maximum(x, 0),
    "tanh": np.tanh,
    "exp": np.exp,
    "softmax": lambda x: special.softmax(x, axis=1),
}


class Layers:
    """Fully connected layers. Their weights are NumPy arrays, as in scikit-learn."""

    module = None

    def __init__(self, sizes: list[int], activation: str, rng: np.random.RandomState) -> None:
        """Glorot's initialisation, drawn as scikit-learn draws it."""
        self.activation = activation
        self.coefs: list[np.ndarray] = []
        self.intercepts: list[np.ndarray] = []
        for inputs, outputs in itertools.pairwise(sizes):
            bound = np.sqrt((2 if activation == "logistic" else 6) / (inputs + outputs))
            self.coefs.append(rng.uniform(-bound, bound, (inputs, outputs)))
            self.intercepts.append(rng.uniform(-bound, bound, outputs))

    def parameters(self, dtype: Any) -> list[Tensor]:
        """Copies of the weights, to train."""
        arrays = itertools.chain(*zip(self.coefs, self.intercepts))
        return [treadle.tensor(np.ascontiguousarray(x, dtype), requires_grad=True) for x in arrays]

    def store(self, parameters: list[Tensor]) -> None:
        """Takes the trained copies' values. Arrays that were given out earlier stay as they are."""
        arrays = [parameter.numpy(force=True).copy() for parameter in parameters]
        self.coefs, self.intercepts = arrays[::2], arrays[1::2]

    def snapshot(self) -> list[np.ndarray]:
        return self.coefs + self.intercepts

    def restore(self, snapshot: list[np.ndarray]) -> None:
        self.coefs, self.intercepts = snapshot[: len(self.coefs)], snapshot[len(self.coefs) :]

    def outputs(self, X: Any) -> np.ndarray:
        """The network's outputs, before the last activation.

        They are computed in NumPy, which takes sparse rows and compiles nothing for a new row
        count.
        """
        is_small = X.shape[0] * sum(coef.size for coef in self.coefs) < LEAST_THREADED_PRODUCTS
        with _thread_pools().limit(limits=1 if is_small else None, user_api="blas"):
            x = X @ self.coefs[0] + self.intercepts[0]
            for coef, intercept in zip(self.coefs[1:], self.intercepts[1:]):
                x = ACTIVATIONS[self.activation](x) @ coef + intercept
        return x

    def as_module(self) -> nn.Module:
        layers: list[nn.Module] = []
        generator_state = treadle.get_rng_state()  # A new layer draws weights.
        for coef, intercept in zip(self.coefs, self.intercepts):
            layer = nn.Linear(coef.shape[0], coef.shape[1], dtype=treadle.float32)
            layer.load_state_dict(
                {"weight": treadle.tensor(coef.T), "bias": treadle.tensor(intercept)}
            )
            layers += [layer, _MODULES[self.activation]()]
        treadle.set_rng_state(generator_state)
        return nn.Sequential(*layers[:-1]).eval()


class UserModule:
    """A user's module, from features to `width` outputs for each row."""

    def __init__(self, module: nn.Module, features: int, width: int) -> None:
        if not isinstance(module, nn.Module):
            raise TypeError(f"module must give an nn.Module, not a {type(module).__name__}")
        self.module, self._width = module, width
        if not (parameters := self.parameters()):
            raise ValueError("module has no parameter that requires a gradient")
        self.dtype = parameters[0].dtype.numpy
        self.outputs(np.zeros((2, features)))  # A wrong shape is named now.

    def parameters(self, dtype: Any = None) -> list[Tensor]:
        return [parameter for parameter in self.module.parameters() if parameter.requires_grad]

    def store(self, parameters: list[Tensor]) -> None:
        """Does nothing, since the trained parameters are the module's own."""

    def snapshot(self) -> Any:
        return {name: tensor.clone() for name, tensor in self.module.state_dict().items()}

    def restore(self, snapshot: Any) -> None:
        self.module.load_state_dict(snapshot)

    def outputs(self, X: Any) -> np.ndarray:
        size = max(ELEMENTS_AT_ONCE // X.shape[1], 1)
        with evaluating(self.module), treadle.no_grad():
            return np.concatenate([self._call(X[i : i + size]) for i in range(0, X.shape[0], size)])

    def as_module(self) -> nn.Module:
        return self.module

    def _call(self, X: Any) -> np.ndarray:
        features = np.array(X.toarray() if sparse.issparse(X) else X, self.dtype)
        outputs, wanted = self.module(treadle.from_numpy(features)), (len(features), self._width)
        shape = tuple(getattr(outputs, "shape", ()))
        if wanted not in (shape, (*shape, 1)):
            raise ValueError(
                f"module must return a tensor of shape {list(wanted)} for {len(features)} rows, "
                f"with one output if there are two classes; got {list(shape)}"
            )
        return outputs.numpy(force=True).reshape(wanted)
