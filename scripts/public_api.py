"""What the public API is. The manual's reference shows it, and a test requires its docstrings."""

import importlib
import inspect
from collections.abc import Iterator

MODULES = (
    "treadle",
    "treadle.nn",
    "treadle.nn.functional",
    "treadle.nn.init",
    "treadle.nn.parallel",
    "treadle.nn.utils",
    "treadle.nn.utils.rnn",
    "treadle.optim",
    "treadle.optim.lr_scheduler",
    "treadle.accelerator",
    "treadle.amp",
    "treadle.autograd",
    "treadle.autograd.function",
    "treadle.autograd.functional",
    "treadle.backends.cuda",
    "treadle.backends.cudnn",
    "treadle.backends.mps",
    "treadle.chess",
    "treadle.chess.schedules",
    "treadle.cuda",
    "treadle.cuda.amp",
    "treadle.deploy",
    "treadle.distributed",
    "treadle.distributions",
    "treadle.func",
    "treadle.graph",
    "treadle.jit",
    "treadle.linalg",
    "treadle.neighbors",
    "treadle.onnx",
    "treadle.random",
    "treadle.serialization",
    "treadle.sklearn",
    "treadle.sparse",
    "treadle.testing",
    "treadle.train",
    "treadle.utils.data",
    "treadle.utils.tensorboard",
)


def callables(module_name: str) -> dict[str, object]:
    """A module's public functions and classes, by name.

    They are those in its `__all__`, or without one, those that it defines itself.
    """
    module = importlib.import_module(module_name)
    own = [
        name
        for name, value in vars(module).items()
        if not name.startswith("_") and getattr(value, "__module__", None) == module_name
    ]
    values = {name: getattr(module, name) for name in getattr(module, "__all__", own)}
    return {name: x for name, x in values.items() if inspect.isroutine(x) or inspect.isclass(x)}


def methods(cls: type) -> Iterator[str]:
    """The names of a class's public methods and properties, apart from other libraries'."""
    for name in dir(cls):
        owner = next((base for base in cls.__mro__ if name in vars(base)), object)
        if name.startswith("_") or not owner.__module__.startswith("treadle"):
            continue
        value = getattr(cls, name)
        if isinstance(value, property) or (
            inspect.isroutine(value) and value.__module__.startswith("treadle")
        ):
            yield name
