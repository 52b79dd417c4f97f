"""Exact nearest neighbours by brute force, written as tensor code and compiled."""

from treadle.neighbors.classifier import KNeighborsClassifier
from treadle.neighbors.search import Neighbors, knn

__all__ = ["KNeighborsClassifier", "Neighbors", "knn"]
