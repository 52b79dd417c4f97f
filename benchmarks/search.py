"""`GridSearchCV` over `MLPClassifier`, against scikit-learn's own.

Each search has a new process and an empty disk cache, so compiling counts. Imports do not.
`--threads 1` compares processor time on one thread, which holds on a busy machine too.
"""

import importlib
import json
import sys
import tempfile
import warnings
from time import perf_counter, process_time
from typing import Any

from benchmarks.measure import Settings, run_python
from benchmarks.tables import Row, duration

TITLE = "GridSearchCV over MLPClassifier, with an empty cache"
ESTIMATORS = {"treadle": "treadle.sklearn", "scikit-learn": "sklearn.neural_network"}
FOLDS = 3
# The rows and features of made-up data, or none for scikit-learn's digits; settings; and the grid.
SEARCHES: dict[str, tuple[Any, dict[str, Any], dict[str, Any]]] = {
    "digits": (None, {}, {"hidden_layer_sizes": [(64,), (128,), (64, 32)], "alpha": [1e-4, 1e-2]}),
    "table": (
        (6_000, 30),
        {"max_iter": 60},
        {"hidden_layer_sizes": [(100,), (64, 64)], "learning_rate_init": [1e-3, 3e-3]},
    ),
    "early stopping": (
        (8_000, 50),
        {"early_stopping": True},
        {"hidden_layer_sizes": [(128,), (128, 64)], "alpha": [1e-4, 1e-1]},
    ),
}


def measure(settings: Settings) -> list[Row]:
    rows = []
    for name in SEARCHES:
        (ours, our_score), (theirs, their_score) = (
            in_new_process(name, library, settings) for library in ESTIMATORS
        )
        rows.append(
            {
                "Search": name,
                "treadle": duration(ours),
                "scikit-learn": duration(theirs),
                "Ratio": f"{theirs / ours:.1f}x",
                "Best accuracies": f"{our_score:.1%}, {their_score:.1%}",
            }
        )
    return rows


def in_new_process(name: str, library: str, settings: Settings) -> list[float]:
    """The time and the best accuracy. On one thread it is processor time, which is steadier."""
    with tempfile.TemporaryDirectory(prefix="treadle-benchmark-") as cache:
        variables = {"TREADLE_CACHE_DIR": cache, "OMP_NUM_THREADS": str(settings.threads)}
        output = run_python(["-m", __name__, name, library], settings, **variables)
    seconds, processor_seconds, score = json.loads(output)
    return [processor_seconds if settings.threads == 1 else seconds, score]


def search(name: str, library: str) -> list[float]:
    """Its seconds, its processor seconds, and the best mean accuracy."""
    from sklearn import datasets, exceptions, model_selection, preprocessing

    warnings.simplefilter("ignore", exceptions.ConvergenceWarning)
    shape, settings, grid = SEARCHES[name]
    if shape is None:
        X, y = datasets.load_digits(return_X_y=True)
    else:
        X, y = datasets.make_classification(*shape, n_informative=15, n_classes=4, random_state=0)
    X = preprocessing.scale(X)
    estimator = importlib.import_module(ESTIMATORS[library]).MLPClassifier
    started, used = perf_counter(), process_time()
    found = model_selection.GridSearchCV(estimator(random_state=0, **settings), grid, cv=FOLDS)
    found.fit(X, y)
    return [perf_counter() - started, process_time() - used, found.best_score_]


if __name__ == "__main__":
    print(json.dumps(search(*sys.argv[1:])))
