"""scikit-learn's estimators, trained by treadle."""

from treadle.extras import needs

with needs("treadle.sklearn", "scikit-learn"):
    from treadle.neighbors import KNeighborsClassifier
    from treadle.sklearn.classifier import MLPClassifier
    from treadle.sklearn.regressor import MLPRegressor

__all__ = ["KNeighborsClassifier", "MLPClassifier", "MLPRegressor"]
