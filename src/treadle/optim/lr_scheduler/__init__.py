"""Learning-rate schedules. They edit the optimizer's settings between steps.

A compiled step reads those settings on each call, so a schedule never makes it recompile.
"""

from treadle.optim.lr_scheduler.base import LRScheduler
from treadle.optim.lr_scheduler.combined import ChainedScheduler, SequentialLR
from treadle.optim.lr_scheduler.curves import (
    ConstantLR,
    CosineAnnealingLR,
    ExponentialLR,
    LambdaLR,
    LinearLR,
    MultiplicativeLR,
    MultiStepLR,
    PolynomialLR,
    StepLR,
)
from treadle.optim.lr_scheduler.cycles import CosineAnnealingWarmRestarts, CyclicLR, OneCycleLR
from treadle.optim.lr_scheduler.plateau import ReduceLROnPlateau

_LRScheduler = LRScheduler  # The name that many scripts subclass.

__all__ = [
    "ChainedScheduler",
    "ConstantLR",
    "CosineAnnealingLR",
    "CosineAnnealingWarmRestarts",
    "CyclicLR",
    "ExponentialLR",
    "LRScheduler",
    "LambdaLR",
    "LinearLR",
    "MultiStepLR",
    "MultiplicativeLR",
    "OneCycleLR",
    "PolynomialLR",
    "ReduceLROnPlateau",
    "SequentialLR",
    "StepLR",
]
