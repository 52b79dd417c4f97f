"""The loop around a compiled step: epochs, validation, checkpoints and reports."""

from treadle.train.callbacks import Callback, EarlyStopping
from treadle.train.history import History
from treadle.train.metrics import WholeSetMetric
from treadle.train.trainer import Trainer

__all__ = ["Callback", "EarlyStopping", "History", "Trainer", "WholeSetMetric"]
