"""The estimators against scikit-learn's own, and against its checks."""

import copy
import io
import pickle

import numpy as np
import onnxruntime
import pytest
from scipy import sparse, special
from sklearn import datasets, neural_network
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import treadle
from treadle import nn
from treadle.sklearn import KNeighborsClassifier, MLPClassifier, MLPRegressor, solvers

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

rng = np.random.default_rng(0)
X = rng.normal(size=(130, 6)) * (rng.random((130, 6)) < 0.6)
WEIGHTS = rng.integers(0, 4, len(X))
TARGETS = {
    "classes": np.array(["ant", "bee", "cat"])[X[:, :3].argmax(1)],
    "binary": X[:, 0] > X[:, 1],
    "labels": (X[:, :3] > 0).astype(int),
    "number": X[:, 0] * X[:, 1],
    "counts": rng.poisson(np.exp(X[:, :2] / 2)).astype(float),
}


def pair(target, **options):
    ours = MLPRegressor if target in ("number", "counts") else MLPClassifier
    options = {"hidden_layer_sizes": (8,), "batch_size": 50, "random_state": 0, **options}
    return ours(**options), getattr(neural_network, ours.__name__)(**options)


def outputs(estimator, rows=X):
    return getattr(estimator, "predict_proba", estimator.predict)(rows)


@pytest.mark.parametrize(
    "estimator",
    [
        MLPClassifier((8,), max_iter=20, learning_rate_init=0.05),
        MLPRegressor(hidden_layer_sizes=(8,), max_iter=20, learning_rate_init=0.05),
        KNeighborsClassifier(),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_scikit_learns_checks(estimator, monkeypatch):
    monkeypatch.setattr(solvers, "_repays_compiling", lambda *_: False)  # They have many shapes.
    results = check_estimator(estimator, on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 50


@pytest.mark.parametrize("kind", [MLPClassifier, MLPRegressor])
def test_the_parameters_are_scikit_learns(kind):
    theirs = getattr(neural_network, kind.__name__)().get_params()
    assert kind().get_params() == theirs | {"module": None}


@pytest.mark.parametrize(
    ("target", "options"),
    [
        ("classes", {"alpha": 0.3, "max_iter": 40}),
        ("binary", {"early_stopping": True, "n_iter_no_change": 3, "learning_rate_init": 0.02}),
        ("labels", {"activation": "logistic", "solver": "sgd", "learning_rate": "invscaling"}),
        ("number", {"solver": "sgd", "learning_rate": "adaptive", "tol": 1, "n_iter_no_change": 1}),
        ("number", {"solver": "sgd", "nesterovs_momentum": False, "shuffle": False}),
        ("counts", {"loss": "poisson", "activation": "tanh", "hidden_layer_sizes": (5, 4)}),
        ("counts", {"early_stopping": True, "activation": "identity"}),
        ("classes", {"solver": "lbfgs", "activation": "tanh", "alpha": 1}),
    ],
)
@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["plain", "weighted"])
def test_a_fit_follows_scikit_learns_step_for_step(target, options, weights):
    ours, theirs = (
        x.fit(X, TARGETS[target], weights) for x in pair(target, **{"max_iter": 20, **options})
    )
    assert ours.n_iter_ == theirs.n_iter_ and ours.loss_ == pytest.approx(theirs.loss_, rel=1e-4)
    np.testing.assert_allclose(outputs(ours), outputs(theirs), atol=1e-4)
    np.testing.assert_allclose(ours.coefs_[0], theirs.coefs_[0], atol=1e-4)
    assert ours.score(X, TARGETS[target]) == pytest.approx(theirs.score(X, TARGETS[target]), 1e-3)


@pytest.mark.parametrize("convert", [np.asarray, sparse.csc_matrix])
def test_partial_fit_goes_on_after_pickling(convert):
    (ours, theirs), y = pair("classes"), TARGETS["classes"]
    for rows in slice(80), slice(50, None), slice(80):
        ours = pickle.loads(pickle.dumps(ours))
        for estimator in ours, theirs:
            estimator.partial_fit(convert(X[rows]), y[rows], classes=np.unique(y))
    np.testing.assert_allclose(ours.loss_curve_, theirs.loss_curve_, rtol=1e-5)
    np.testing.assert_allclose(outputs(ours, convert(X)), outputs(theirs), atol=1e-5)
    with pytest.raises(ValueError, match="was started on"):
        ours.partial_fit(X[:1], ["dog"])


def test_a_warm_start_takes_weights_that_were_assigned():
    ours, theirs = pair("number", warm_start=True, max_iter=3)
    for estimator in ours, theirs:
        estimator.fit(X, TARGETS["number"])
        estimator.coefs_ = [coef / 2 for coef in estimator.coefs_]
        estimator.fit(X, TARGETS["number"])
    np.testing.assert_allclose(ours.loss_curve_, theirs.loss_curve_, rtol=1e-5)


def test_the_fits_of_a_search_share_one_trace(monkeypatch):
    made = []
    monkeypatch.setattr(
        treadle, "compile", lambda f, c=treadle.compile: made.append(c(f)) or made[-1]
    )
    grid = {"alpha": [0.1, 1], "learning_rate_init": [0.01, 0.02]}
    search = GridSearchCV(
        MLPClassifier((7,), batch_size=20, max_iter=30, random_state=0), grid, cv=3
    )
    assert search.fit(X, TARGETS["classes"]).best_score_ > 0.7
    assert [step.trace_count for step in made] == [1]


def test_a_pipeline_scores_the_same_in_other_processes():
    rows, labels = datasets.load_wine(return_X_y=True)
    network = MLPClassifier((8,), max_iter=30, learning_rate_init=0.05, random_state=0)
    for estimator in network, KNeighborsClassifier():
        pipeline = make_pipeline(StandardScaler(), estimator)
        here, there = (cross_val_score(pipeline, rows, labels, cv=2, n_jobs=n) for n in (1, 2))
        assert here.tolist() == there.tolist() and here.mean() > 0.9


def network(features, width):
    layers = nn.Linear(features, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.1)
    return nn.Sequential(*layers, nn.Linear(16, width))


def test_a_module_is_copied_and_follows_the_random_state():
    y, given = TARGETS["classes"], network(6, 3)
    weights, state = copy.deepcopy(given.state_dict()), treadle.get_rng_state()
    options = {"batch_size": 50, "learning_rate_init": 0.02, "max_iter": 25, "random_state": 0}
    first = MLPClassifier(module=given, early_stopping=True, **options).fit(X, y)
    assert first.score(X, y) > 0.8 and not first.module_.training
    assert all(map(treadle.equal, weights.values(), given.state_dict().values()))
    dense, thin = (
        MLPClassifier(module=network, **options).fit(x, y) for x in (X, sparse.csr_array(X))
    )
    np.testing.assert_allclose(outputs(dense), outputs(thin), atol=1e-3)
    assert treadle.equal(state, treadle.get_rng_state())
    np.testing.assert_array_equal(outputs(pickle.loads(pickle.dumps(dense))), outputs(dense))


@pytest.mark.parametrize("module", [None, network])
def test_the_fitted_network_exports(module):
    estimator = MLPClassifier(module=module, batch_size=50, max_iter=40).fit(X, TARGETS["classes"])
    treadle.onnx.export(estimator.module_, treadle.zeros(2, 6), file := io.BytesIO())
    session = onnxruntime.InferenceSession(file.getvalue())
    (logits,) = session.run(None, {"input": X.astype("f4")})
    np.testing.assert_allclose(special.softmax(logits, 1), outputs(estimator), atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"module": nn.Linear(6, 2)}, r"shape \[2, 1\] .* got \[2, 2\]"),
        ({"module": nn.ReLU()}, "no parameter"),
        ({"hidden_layer_sizes": (4, 0)}, "hidden_layer_sizes"),
        ({"solver": "newton"}, "'solver' parameter"),
        ({"loss": "poisson"}, "not negative"),
        ({"solver": "sgd", "learning_rate_init": 1e9, "max_iter": 50}, "non-finite"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        MLPRegressor(**options).fit(X, TARGETS["number"])
