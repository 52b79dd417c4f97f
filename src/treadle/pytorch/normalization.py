"""Batch normalization, the one layer that writes to PyTorch's memory."""

from __future__ import annotations

from typing import Any

import treadle.nn.functional
from treadle.pytorch import memory
from treadle.pytorch.memory import Declined
from treadle.pytorch.operands import any_live, convert, was_deferred
from treadle.pytorch.pending import Pending, pending
from treadle.pytorch.strides import any_permuted


def batch_norm(input: Any, running_mean: Any, running_var: Any, **options: Any) -> Pending:
    if not any_live((input,)):
        raise Declined
    if input.ndim > 3 and any_permuted([input._value]):
        raise Declined("a channels_last input")
    converted = {name: convert(value) for name, value in options.items()}
    statistics = [running_mean, running_var]
    is_written = options["training"] and running_mean is not None
    values = memory.borrow(statistics) if is_written else convert(statistics)
    if is_written and (running_mean.requires_grad or running_var.requires_grad):
        raise Declined("its arguments")
    try:
        result = treadle.nn.functional.batch_norm(input._value, *values, **converted)
    except (RuntimeError, TypeError, ValueError) as error:
        if was_deferred(error):
            raise
        raise Declined("its arguments") from error
    finally:
        if is_written:  # PyTorch does not count this as a new version.
            memory.give_back(values, statistics, "a write to running statistics")
    return pending(result)
