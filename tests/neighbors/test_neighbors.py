"""Nearest neighbours against scikit-learn, and against sorting SciPy's distances."""

import tracemalloc

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn import datasets, neighbors
from sklearn.exceptions import NotFittedError

import treadle
from treadle.neighbors import KNeighborsClassifier, knn, search


@pytest.fixture(autouse=True, params=["compiled", "as chosen"])
def route(request, monkeypatch):
    if request.param == "compiled":
        monkeypatch.setattr(search, "SMALLEST_COMPILED", 0)


def normal(*shape, dtype="float32"):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def assert_like_scikit_learn(points, queries, k, algorithm="brute", **metric):
    reference = neighbors.NearestNeighbors(algorithm=algorithm, **metric)
    expected = reference.fit(points.astype(float)).kneighbors(queries.astype(float), k)
    distances, indices = knn(points, queries, k, **metric)
    assert distances.numpy().dtype == points.dtype
    np.testing.assert_allclose(distances.numpy(), expected[0], rtol=1e-6)
    np.testing.assert_array_equal(indices.numpy(), expected[1])


@pytest.mark.filterwarnings("ignore:Mind that for 0 < p < 1")
@pytest.mark.parametrize(
    ("metric", "p", "dtype"),
    [
        ("euclidean", 2, "float32"),
        ("euclidean", 2, "float64"),
        ("manhattan", 2, "float32"),
        ("chebyshev", 2, "float32"),
        ("minkowski", 3, "float64"),
        ("minkowski", 0.5, "float32"),
        ("minkowski", 60, "float32"),  # Its powers are beyond float32.
    ],
)
def test_metrics(metric, p, dtype):
    points, queries = normal(333, 7, dtype=dtype), normal(20, 7, dtype=dtype)
    assert_like_scikit_learn(points, queries, 4, metric=metric, p=p)


@pytest.mark.parametrize(
    ("points", "queries", "k"),
    [(1, 1, 1), (9, 3, 9), (4101, 300, 1), (9001, 5, 30), (2500, 2, 600), (13001, 3, 200)],
)
def test_sizes(points, queries, k):
    assert_like_scikit_learn(normal(points, 2, dtype=float), normal(queries, 2, dtype=float) + 1, k)


def test_more_features_than_one_sum_takes():
    assert_like_scikit_learn(normal(30, 2100), normal(3, 2100), 4)


@pytest.mark.parametrize(("dtype", "offset"), [("float32", 1e4), ("float64", 1e11)])
def test_far_from_the_origin(dtype, offset):
    """Two clusters, so that centring would not help. A tree takes differences; brute force not."""
    points, queries = normal(333, 7, dtype=dtype), normal(20, 7, dtype=dtype)
    for rows in points, queries:
        rows[::2] += offset
        rows[1::2] -= offset
    assert_like_scikit_learn(points, queries, 4, "kd_tree")


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_squares_beyond_float32(scale):
    assert_like_scikit_learn(normal(333, 7) * scale, normal(20, 7) * scale, 4, "kd_tree")


@pytest.mark.parametrize(
    ("metric", "dtype"), [("hamming", "bool"), ("hamming", "int64"), ("cityblock", "uint8")]
)
@pytest.mark.parametrize("k", [7, 500])
def test_ties_go_to_the_earlier_point(metric, dtype, k):
    points, queries = ((normal(rows, 9) * 2).astype(int).astype(dtype) for rows in (1500, 10))
    expected = cdist(queries.astype(float), points.astype(float), metric)
    distances, indices = knn(points, queries, k, metric)
    np.testing.assert_array_equal(indices.numpy(), expected.argsort(kind="stable")[:, :k])
    np.testing.assert_allclose(distances.numpy(), np.sort(expected)[:, :k], rtol=1e-6)


def test_hamming_like_scikit_learn():
    points, queries = normal(1500, 9) > 0, normal(10, 9) > 0
    reference = neighbors.NearestNeighbors(metric="hamming", algorithm="brute").fit(points)
    expected, _ = reference.kneighbors(queries, 7)
    np.testing.assert_allclose(knn(points, queries, 7, "hamming").distances, expected, rtol=1e-6)


def test_tensors_with_gradients_strides_or_no_rows():
    points = treadle.tensor(normal(7, 333), requires_grad=True).T
    distances, indices = knn(points, points[:20], 4)
    assert indices[:, 0].tolist() == list(range(20))
    assert not distances[:, 0].any()
    assert knn(points, points[:0], 4).indices.shape == (0, 4)


def test_memory_does_not_grow_with_points_times_queries():
    points, queries = normal(50_000, 2), normal(5000, 2)
    knn(points, normal(3, 2), 1)  # Loads the compiler.
    tracemalloc.start()
    try:
        knn(points, queries, 1)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 40e6  # All the distances would take 1,000 MB.


@pytest.mark.parametrize(
    ("changed", "error", "message"),
    [
        ({"k": 0}, ValueError, "k must be from 1"),
        ({"k": 10}, ValueError, "number of points, 9"),
        ({"k": 1.5}, TypeError, "integer"),
        ({"metric": "cosine"}, ValueError, "metric must be one of"),
        ({"p": 0}, ValueError, "p must be above 0"),
        ({"queries": [1.0, 2.0]}, ValueError, r"queries must be \(rows, features\)"),
        ({"queries": [[1.0]]}, ValueError, "2 features, and queries 1"),
        ({"queries": [[1.0, np.nan]]}, ValueError, "queries hold NaN"),
        ({"points": [[1.0, -np.inf]]}, ValueError, "points hold NaN or infinity"),
        ({"queries": np.full((3, 2), 1e200)}, OverflowError, "overflows"),
    ],
)
def test_bad_arguments(changed, error, message):
    with pytest.raises(error, match=message):
        knn(**{"points": normal(9, 2), "queries": normal(3, 2), "k": 1} | changed)


@pytest.mark.parametrize("weights", ["uniform", "distance"])
def test_classifier(weights):
    rows, labels = datasets.load_wine(return_X_y=True)
    labels = 10 - 7 * labels
    ours = KNeighborsClassifier(4, weights=weights).fit(rows[::2], labels[::2])
    theirs = neighbors.KNeighborsClassifier(4, weights=weights, algorithm="kd_tree")
    theirs.fit(rows[::2], labels[::2])
    np.testing.assert_allclose(ours.predict_proba(rows), theirs.predict_proba(rows))
    np.testing.assert_array_equal(ours.predict(rows), theirs.predict(rows))
    assert ours.score(rows, labels) == theirs.score(rows, labels)


def test_the_classifier_gives_tensors_for_tensors():
    rows, labels = (
        treadle.tensor([[0.0], [1.0], [5.0]], requires_grad=True),
        treadle.tensor([3, 3, 7]),
    )
    classifier = KNeighborsClassifier(1).fit(rows, labels)
    assert treadle.equal(classifier.predict(rows), labels) and classifier.score(rows, labels) == 1


def test_classifier_refusals():
    with pytest.raises(NotFittedError):
        KNeighborsClassifier().predict([[1.0]])
    with pytest.raises(ValueError, match="inconsistent numbers of samples"):
        KNeighborsClassifier().fit([[1.0], [2.0]], [0])
    with pytest.raises(ValueError, match="weights must be"):
        KNeighborsClassifier(weights="rank").fit([[1.0]], [0])
    frame, labels = datasets.load_iris(return_X_y=True, as_frame=True)
    with pytest.raises(ValueError, match="same order"):
        KNeighborsClassifier().fit(frame, labels).predict(frame[frame.columns[::-1]])
