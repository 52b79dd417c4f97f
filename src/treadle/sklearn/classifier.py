"""The multi-layer perceptron for classes."""

from __future__ import annotations

from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.base import ClassifierMixin
from sklearn.preprocessing import LabelBinarizer
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import type_of_target, unique_labels

from treadle.sklearn.base import BaseMLP


class MLPClassifier(ClassifierMixin, BaseMLP):  # type: ignore[misc]
    """scikit-learn's `MLPClassifier`, with its parameters and attributes, trained by treadle.

    `module` replaces the layers by a network that gives logits: one for each class or label, or
    one in all for two classes. It is an `nn.Module`, of which a copy is trained, or a function
    from the numbers of features and of outputs to one. The fitted network is `module_`.
    """

    @available_if(BaseMLP._has_partial_fit)  # type: ignore[untyped-decorator]
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None, classes: Any = None) -> Self:
        """Trains for one more epoch on these rows. The first call must list all the `classes`."""
        if is_new := not self.__sklearn_is_fitted__():
            if classes is None:
                raise ValueError("classes must be passed on the first call to partial_fit")
            self._learn_classes(y if type_of_target(y).startswith("multilabel") else classes)
        elif classes is not None and not np.array_equal(unique_labels(classes), self.classes_):
            raise ValueError(f"classes is {classes}, and was {self.classes_} in the first call")
        return self._fit(X, y, sample_weight, is_new, is_partial=True)

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest class of each row; for several labels, whether each applies."""
        probabilities = self._predicted(X)
        return self._binarizer.inverse_transform(probabilities, threshold=0.5)

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability of each of `classes_`."""
        probabilities = self._predicted(X)
        if self.n_outputs_ == 1:
            return np.hstack([1 - probabilities, probabilities])
        return probabilities

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """The logarithm of `predict_proba`."""
        return np.log(self.predict_proba(X))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def _learn_classes(self, labels: Any) -> None:
        self._binarizer = LabelBinarizer().fit(labels)
        self.classes_ = self._binarizer.classes_

    def _encode(self, y: np.ndarray, is_new: bool, is_partial: bool) -> tuple[np.ndarray, str]:
        if is_new and not is_partial:
            self._learn_classes(y)
        elif not set(found := unique_labels(y)) <= set(self.classes_):
            raise ValueError(f"y has the classes {found}, and this was started on {self.classes_}")
        elif not is_partial and len(found) != len(self.classes_):
            raise ValueError(f"warm_start needs the same classes, {self.classes_}; y has {found}")
        targets = self._binarizer.transform(y)
        targets = targets.toarray() if sparse.issparse(targets) else targets
        return targets, "softmax" if self._binarizer.y_type_ == "multiclass" else "logistic"

    def _score(self, targets: np.ndarray, outputs: np.ndarray, weights: Any) -> float:
        if self.out_activation_ == "softmax":
            is_right = outputs.argmax(1) == targets.argmax(1)
        else:
            is_right = ((outputs > 0) == targets).all(1)
        return float(np.average(is_right, weights=weights))

    def _strata(self, targets: np.ndarray) -> np.ndarray | None:
        return targets[:, 0] if self.n_outputs_ == 1 else None
