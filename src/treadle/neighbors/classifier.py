"""A classifier in which the nearest training rows vote."""

from __future__ import annotations

from numbers import Integral
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_scalar
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

import treadle
from treadle import Tensor
from treadle.neighbors.metrics import Metric
from treadle.neighbors.search import knn

_NAME = "KNeighborsClassifier"
_DTYPES = np.float64, np.float32, np.int64, np.int32, np.int16, np.int8, np.uint8, np.bool_


class KNeighborsClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """A scikit-learn estimator. With `weights="distance"`, votes count by inverse distance.

    Predictions are NumPy arrays, or tensors if the rows are a tensor.
    """

    def __init__(
        self,
        n_neighbors: int = 5,
        *,
        weights: str = "uniform",
        metric: str = "minkowski",
        p: float = 2,
    ) -> None:
        self.n_neighbors, self.weights, self.metric, self.p = n_neighbors, weights, metric, p

    def fit(self, X: Any, y: Any) -> Self:
        """Keeps the rows `X`, without copying them, and their labels `y`."""
        Metric.named(_NAME, self.metric, self.p)
        check_scalar(self.n_neighbors, "n_neighbors", Integral, min_val=1)
        if self.weights not in ("uniform", "distance"):
            raise ValueError(
                f"{_NAME}: weights must be 'uniform' or 'distance', got {self.weights!r}"
            )
        points, y = validate_data(self, _plain(X), _plain(y), dtype=_DTYPES)
        check_classification_targets(y)
        self.classes_, self._votes = np.unique(y, return_inverse=True)
        self._points = X.detach() if isinstance(X, Tensor) else points
        return self

    def predict_proba(self, X: Any) -> Any:
        """The share of the vote for each of `classes_`."""
        return _like(X, self._shares(X))

    def predict(self, X: Any) -> Any:
        """The class with the most votes, and of several such the first."""
        winners = self._shares(X).argmax(1)
        return _like(X, self.classes_[winners])

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The share of the rows that are predicted rightly."""
        return float(super().score(_plain(X), _plain(y), _plain(sample_weight)))

    def _shares(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        queries = validate_data(self, _plain(X), dtype=_DTYPES, reset=False)
        points = treadle.as_tensor(self._points)
        queries = treadle.as_tensor(queries, device=points.device)
        distances, indices = map(
            _plain, knn(points, queries, self.n_neighbors, self.metric, self.p)
        )
        weights = np.ones_like(distances)
        if self.weights == "distance":  # Rows at a distance of zero outvote all others.
            nearest = distances[:, :1]
            np.divide(nearest, distances, out=weights, where=distances != nearest)
        tally = np.zeros((len(weights), len(self.classes_)), weights.dtype)
        np.add.at(tally, (np.arange(len(tally))[:, None], self._votes[indices]), weights)
        return tally / weights.sum(1, keepdims=True)


def _plain(values: Any) -> Any:
    return values.numpy(force=True) if isinstance(values, Tensor) else values


def _like(rows: Any, result: np.ndarray) -> Any:
    if isinstance(rows, Tensor) and result.dtype.kind in "biuf":
        return treadle.as_tensor(result, device=rows.device)
    return result
