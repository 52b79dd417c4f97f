"""Optimizers and learning-rate schedules. They are plain tensor code, which the compiler fuses."""

from treadle.optim import lr_scheduler
from treadle.optim.adadelta import Adadelta
from treadle.optim.adagrad import Adagrad
from treadle.optim.adam import Adam, AdamW, SparseAdam
from treadle.optim.lbfgs import LBFGS
from treadle.optim.optimizer import Optimizer
from treadle.optim.radam import RAdam, Ranger
from treadle.optim.rmsprop import RMSprop
from treadle.optim.sgd import SGD

__all__ = [
    "LBFGS",
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Optimizer",
    "RAdam",
    "RMSprop",
    "Ranger",
    "SparseAdam",
    "lr_scheduler",
]
