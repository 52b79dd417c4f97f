"""What the classifier and the regressor share: their parameters, and the course of a fit."""

from __future__ import annotations

import contextlib
import copy
import math
import warnings
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Self

import numpy as np
from sklearn import neural_network
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import train_test_split
from sklearn.utils import check_random_state
from sklearn.utils.validation import (
    _check_sample_weight,
    check_is_fitted,
    column_or_1d,
    validate_data,
)

import treadle
from treadle import nn
from treadle.sklearn.batches import Batches
from treadle.sklearn.networks import ACTIVATIONS, Layers, UserModule
from treadle.sklearn.solvers import Descent, minimise
from treadle.sklearn.step import Plan
from treadle.train.modes import begin_training, end_training

AUTO_BATCH = 200
ADAPTIVE_DIVISOR, LEAST_ADAPTIVE_RATE = 5, 1e-6

_INPUT = {"accept_sparse": "csr", "dtype": (np.float64, np.float32)}


@dataclass(eq=False, repr=False)
class BaseMLP(BaseEstimator):  # type: ignore[misc]
    hidden_layer_sizes: Any = (100,)
    activation: str = "relu"
    _: KW_ONLY
    solver: str = "adam"
    alpha: float = 0.0001
    batch_size: Any = "auto"
    learning_rate: str = "constant"
    learning_rate_init: float = 0.001
    power_t: float = 0.5
    max_iter: int = 200
    shuffle: bool = True
    random_state: Any = None
    tol: float = 1e-4
    verbose: bool = False
    warm_start: bool = False
    momentum: float = 0.9
    nesterovs_momentum: bool = True
    early_stopping: bool = False
    validation_fraction: float = 0.1
    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-8
    n_iter_no_change: int = 10
    max_fun: int = 15000
    module: Any = None

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **neural_network.MLPClassifier._parameter_constraints,
        "module": [callable, None],
    }

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Trains on the rows `X`, which may be sparse: afresh, unless `warm_start` is set."""
        is_new = not (self.warm_start and self.__sklearn_is_fitted__())
        return self._fit(X, y, sample_weight, is_new, is_partial=False)

    @property
    def module_(self) -> nn.Module:
        """The fitted network in evaluation mode, without the final softmax, sigmoid or `exp`.

        Unless it is the user's own, it is a new `nn.Sequential` in float32.
        """
        return self._network.as_module()

    @property
    def coefs_(self) -> list[np.ndarray]:
        """Each layer's weights, as inputs by outputs."""
        return self._layers.coefs

    @coefs_.setter
    def coefs_(self, arrays: list[np.ndarray]) -> None:
        self._layers.coefs = list(arrays)

    @property
    def intercepts_(self) -> list[np.ndarray]:
        """Each layer's bias."""
        return self._layers.intercepts

    @intercepts_.setter
    def intercepts_(self, arrays: list[np.ndarray]) -> None:
        self._layers.intercepts = list(arrays)

    @property
    def n_layers_(self) -> int:
        """The number of layers, with the input."""
        return len(self.coefs_) + 1

    @property
    def _layers(self) -> Layers:
        if not isinstance(self._network, Layers):
            raise AttributeError("with a module of your own, the weights are in module_")
        return self._network

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_network")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    # What a subclass defines.

    def _encode(self, y: np.ndarray, is_new: bool, is_partial: bool) -> tuple[np.ndarray, str]:
        """The targets as a matrix, and the activation that turns outputs into predictions."""
        raise NotImplementedError

    def _score(self, targets: np.ndarray, outputs: np.ndarray, weights: Any) -> float:
        raise NotImplementedError

    def _strata(self, targets: np.ndarray) -> np.ndarray | None:
        return None

    # Fitting.

    def _has_partial_fit(self) -> bool:
        return self.solver != "lbfgs"

    def _predicted(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        X = validate_data(self, X, reset=False, **_INPUT)
        return ACTIVATIONS[self.out_activation_](self._network.outputs(X))

    def _fit(self, X: Any, y: Any, weights: Any, is_new: bool, is_partial: bool) -> Self:
        self._validate_params()
        if is_partial and self.early_stopping:
            raise ValueError("partial_fit does not support early_stopping=True")
        if is_new:  # If this fit fails, the last one's network must not pass for its result.
            self.__dict__.pop("_network", None)
        X, y = validate_data(self, X, y, multi_output=True, reset=is_new, **_INPUT)
        if y.ndim == 2 and y.shape[1] == 1:
            y = column_or_1d(y, warn=True)
        if weights is not None:
            weights = _check_sample_weight(weights, X, dtype=np.float64)
        targets, self.out_activation_ = self._encode(y, is_new, is_partial)
        if not is_new and targets.shape[1] != self.n_outputs_:
            raise ValueError(f"y has {targets.shape[1]} outputs, and had {self.n_outputs_} before")
        rng = check_random_state(self.random_state)
        with treadle.enable_grad(), self._seeded(rng):
            if is_new:
                self._initialise(X, targets.shape[1], rng)
            with _training(self._network.module):
                if self.solver == "lbfgs":
                    self._fit_lbfgs(X, targets, weights)
                else:
                    self._fit_epochs(X, targets, weights, rng, is_partial)
        if not all(np.isfinite(x.numpy(force=True)).all() for x in self._parameters()):
            raise ValueError("the solver produced non-finite weights; scale the data down")
        return self

    @contextlib.contextmanager
    def _seeded(self, rng: np.random.RandomState) -> Iterator[None]:
        """A module's first weights and dropout follow `random_state`, and move no other draws."""
        if self.module is None:
            yield
            return
        state = treadle.get_rng_state()
        treadle.manual_seed(int(rng.randint(np.iinfo(np.int32).max)))
        try:
            yield
        finally:
            treadle.set_rng_state(state)

    def _initialise(self, X: Any, outputs: int, rng: np.random.RandomState) -> None:
        rows, features = X.shape
        self._network: Layers | UserModule
        if self.module is None:
            hidden = np.atleast_1d(self.hidden_layer_sizes).tolist()
            if not all(isinstance(size, int) and size > 0 for size in hidden):
                raise ValueError(f"hidden_layer_sizes must be integers > 0, got {hidden}")
            self._network = Layers([features, *hidden, outputs], self.activation, rng)
            # Mini-batches are far noisier than float32 is. One batch of all rows is not.
            is_exact = self.solver == "lbfgs" or self._batch_size(rows) == rows
            self._dtype = X.dtype if is_exact else np.dtype(np.float32)
        else:
            is_made = isinstance(self.module, nn.Module)
            module = copy.deepcopy(self.module) if is_made else self.module(features, outputs)
            self._network = UserModule(module, features, outputs)
            self._dtype = self._network.dtype
        self.n_outputs_, self.n_iter_, self.t_ = outputs, 0, 0
        self.loss_curve_: list[float] = []
        self.best_loss_: Any = None
        self.validation_scores_: Any = None
        self.best_validation_score_: Any = None
        self._descent: Descent | None = None
        self._stalled = 0  # Epochs in a row without improvement.

    def _parameters(self) -> list[treadle.Tensor]:
        return self._network.parameters(self._dtype)

    def _batch_size(self, rows: int) -> int:
        return min(AUTO_BATCH if self.batch_size == "auto" else int(self.batch_size), rows)

    def _batches(self, X: Any, targets: np.ndarray, weights: Any, size: int) -> Batches:
        return Batches(X, targets, weights, size, self._dtype, self._network.module is None)

    def _plan(self) -> Plan:
        activation = self._network.activation if isinstance(self._network, Layers) else ""
        return Plan(activation, self.out_activation_, self.solver, bool(self.nesterovs_momentum))

    def _fit_lbfgs(self, X: Any, targets: np.ndarray, weights: Any) -> None:
        batches = self._batches(X, targets, weights, len(targets))
        options = {"maxiter": self.max_iter, "maxfun": self.max_fun, "gtol": self.tol}
        parameters = self._parameters()
        self.loss_, self.n_iter_ = minimise(
            self._plan(), self._network.module, parameters, batches, self.alpha, **options
        )
        self._network.store(parameters)

    def _fit_epochs(
        self, X: Any, targets: np.ndarray, weights: Any, rng: Any, is_partial: bool
    ) -> None:
        held_out = None
        if self.early_stopping:
            (X, targets, weights), held_out = self._split(X, targets, weights, rng)
        batches = self._batches(X, targets, weights, self._batch_size(len(targets)))
        parameters, descent, plan = self._parameters(), self._descent, self._plan()
        if not (is_partial and descent and descent.plan == plan):
            descent = Descent(plan, self._network.module, parameters, self.learning_rate_init)
        self._descent = descent
        first_beta = self.beta_1 if self.solver == "adam" else self.momentum
        settings = [self.alpha, first_beta, self.beta_2, self.epsilon]
        # `partial_fit` is called again and again, which repays compiling.
        epoch = descent.epochs(
            parameters, batches, settings, math.inf if is_partial else self.max_iter
        )
        order, best = np.arange(len(targets)), None
        for number in range(1, 2 if is_partial else self.max_iter + 1):
            self.n_iter_ = number
            order = order[rng.permutation(len(order))] if self.shuffle else order
            self.loss_, self.t_ = epoch(order), self.t_ + len(order)
            self.loss_curve_.append(self.loss_)
            if self.verbose:
                print(f"Iteration {self.n_iter_}, loss = {self.loss_:.8f}")
            if not math.isfinite(self.loss_):
                raise ValueError("the loss is non-finite; scale the data, or lower the rate")
            self._network.store(parameters)
            if held_out is None:
                self._note_loss()
            elif self._note_score(*held_out):
                best = self._network.snapshot()
            if self._is_done(descent):
                break
        else:
            if not is_partial:
                message = (
                    f"Maximum iterations ({self.max_iter}) reached, and the fit has not converged"
                )
                warnings.warn(f"Stochastic Optimizer: {message}", ConvergenceWarning, stacklevel=4)
        if best is not None:
            self._network.restore(best)

    def _split(self, X: Any, targets: np.ndarray, weights: Any, rng: Any) -> list[Any]:
        """The rows to train on, and those to validate on."""
        options = {"test_size": self.validation_fraction, "stratify": self._strata(targets)}
        parts = train_test_split(np.arange(len(targets)), random_state=rng, **options)
        if len(parts[1]) < 2:
            raise ValueError("The validation set is too small; raise validation_fraction")
        X = X.astype(self._dtype, copy=False)
        return [(X[x], targets[x], None if weights is None else weights[x]) for x in parts]

    def _note_loss(self) -> None:
        best = math.inf if self.best_loss_ is None else self.best_loss_
        self._stalled = self._stalled + 1 if self.loss_ > best - self.tol else 0
        self.best_loss_ = min(best, self.loss_)

    def _note_score(self, X: Any, targets: np.ndarray, weights: Any) -> bool:
        """Whether the validation score is the best so far."""
        if self.validation_scores_ is None:
            self.validation_scores_, self.best_validation_score_ = [], -math.inf
        score, best = (
            self._score(targets, self._network.outputs(X), weights),
            self.best_validation_score_,
        )
        self.validation_scores_.append(score)
        if self.verbose:
            print(f"Validation score: {score:f}")
        self._stalled = self._stalled + 1 if score < best + self.tol else 0
        self.best_validation_score_ = max(best, score)
        return bool(score > best)

    def _is_done(self, descent: Descent) -> bool:
        """Also moves the learning rate of SGD."""
        schedule = self.learning_rate if self.solver == "sgd" else "constant"
        if schedule == "invscaling":
            descent.rate = self.learning_rate_init / (self.t_ + 1) ** self.power_t
        if self._stalled <= self.n_iter_no_change:
            return False
        if schedule != "adaptive" or descent.rate <= LEAST_ADAPTIVE_RATE:
            return True
        descent.rate, self._stalled = descent.rate / ADAPTIVE_DIVISOR, 0
        return False


@contextlib.contextmanager
def _training(module: nn.Module | None) -> Iterator[None]:
    if module is not None:
        begin_training(module)
    try:
        yield
    finally:
        if module is not None:
            end_training(module)
