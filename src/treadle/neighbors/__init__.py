"""Exact nearest neighbours by brute force, written as tensor code and compiled."""

from typing import TYPE_CHECKING, Any

from treadle.extras import needs
from treadle.neighbors.search import Neighbors, knn

if TYPE_CHECKING:
    from treadle.neighbors.classifier import KNeighborsClassifier

__all__ = ["KNeighborsClassifier", "Neighbors", "knn"]


def __getattr__(name: str) -> Any:
    """Only the classifier needs scikit-learn, which is an extra and slow to load."""
    if name != "KNeighborsClassifier":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with needs(name, "scikit-learn"):
        from treadle.neighbors.classifier import KNeighborsClassifier
    return KNeighborsClassifier
