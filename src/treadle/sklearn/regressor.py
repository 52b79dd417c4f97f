"""The multi-layer perceptron for numbers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils.metaestimators import available_if

from treadle.sklearn.base import BaseMLP
from treadle.sklearn.networks import ACTIVATIONS

_OUTPUTS = {"squared_error": "identity", "poisson": "exp"}


@dataclass(eq=False, repr=False)
class _Loss:
    """As the last base, it makes `loss` the first parameter, as in scikit-learn."""

    loss: str = "squared_error"


@dataclass(eq=False, repr=False)
class MLPRegressor(RegressorMixin, BaseMLP, _Loss):  # type: ignore[misc]
    """scikit-learn's `MLPRegressor`, with its parameters and attributes, trained by treadle.

    `module` replaces the layers by a network with an output for each target; for the Poisson
    loss, its logarithm. It is an `nn.Module`, of which a copy is trained, or a function from the
    numbers of features and of outputs to one. The fitted network is `module_`.
    """

    @available_if(BaseMLP._has_partial_fit)  # type: ignore[untyped-decorator]
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Trains for one more epoch on these rows."""
        return self._fit(X, y, sample_weight, not self.__sklearn_is_fitted__(), is_partial=True)

    def predict(self, X: Any) -> np.ndarray:
        """A number for each row, or a row of them if there are several targets."""
        predicted = self._predicted(X)
        return predicted[:, 0] if self.n_outputs_ == 1 else predicted

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _encode(self, y: np.ndarray, is_new: bool, is_partial: bool) -> tuple[np.ndarray, str]:
        if not isinstance(self.loss, str) or self.loss not in _OUTPUTS:
            raise ValueError(f"loss must be one of {', '.join(_OUTPUTS)}; got {self.loss!r}")
        targets = np.asarray(y, np.float64).reshape(len(y), -1)
        if self.loss == "poisson" and (targets < 0).any():
            raise ValueError("the Poisson loss needs targets that are not negative")
        return targets, _OUTPUTS[self.loss]

    def _score(self, targets: np.ndarray, outputs: np.ndarray, weights: Any) -> float:
        predicted = ACTIVATIONS[self.out_activation_](outputs)
        return float(r2_score(targets, predicted, sample_weight=weights))
