"""A classifier in which the nearest training rows vote."""

from __future__ import annotations

from typing import Any, Self

import treadle
from treadle import Tensor
from treadle.neighbors.metrics import Metric
from treadle.neighbors.search import as_matrix, knn

_NAME = "KNeighborsClassifier"


class KNeighborsClassifier:
    """Like scikit-learn's. Votes are equal, or with `weights="distance"` the inverse distances."""

    classes_: Tensor

    def __init__(
        self,
        n_neighbors: int = 5,
        *,
        weights: str = "uniform",
        metric: str = "minkowski",
        p: float = 2,
    ) -> None:
        Metric.named(_NAME, metric, p)
        if weights not in ("uniform", "distance"):
            raise ValueError(f"{_NAME}: weights must be 'uniform' or 'distance', got {weights!r}")
        self.n_neighbors, self.weights, self.metric, self.p = n_neighbors, weights, metric, p

    def fit(self, X: Any, y: Any) -> Self:
        """Keeps the rows `X`, without copying them, and their labels `y`, which are numbers."""
        points = as_matrix(_NAME, "X", X)
        self.classes_, self._votes = _labels(y, len(points)).unique(return_inverse=True)
        self._points = points
        return self

    def predict_proba(self, X: Any) -> Tensor:
        """The share of the vote for each of `classes_`."""
        if not hasattr(self, "classes_"):
            raise RuntimeError(f"{_NAME}: call fit first")
        distances, indices = knn(self._points, X, self.n_neighbors, self.metric, self.p)
        weights = treadle.ones_like(distances)
        if self.weights == "distance":  # Rows at a distance of zero outvote all others.
            nearest = distances[:, :1]
            weights = weights.where(distances == nearest, nearest / distances)
        tally = weights.new_zeros(len(weights), len(self.classes_))
        return tally.scatter_add(1, self._votes[indices], weights) / weights.sum(1, keepdim=True)

    def predict(self, X: Any) -> Tensor:
        """The class with the most votes, and of several such the lowest."""
        winners = self.predict_proba(X).argmax(1)
        return self.classes_[winners]

    def score(self, X: Any, y: Any) -> float:
        """The share of the rows that are predicted rightly."""
        predicted = self.predict(X)
        return float((predicted == _labels(y, len(predicted))).double().mean())


def _labels(y: Any, rows: int) -> Tensor:
    labels = treadle.as_tensor(y).detach()
    if labels.shape != (rows,):
        raise ValueError(
            f"{_NAME}: y must be a label for each of {rows} rows, got {list(labels.shape)}"
        )
    if labels.isnan().any():
        raise ValueError(f"{_NAME}: y holds NaN")
    return labels
