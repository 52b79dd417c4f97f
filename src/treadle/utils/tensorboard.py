"""tensorboardX's writer, under the name that PyTorch gives its own, and taking our tensors."""

import functools
from collections.abc import Callable
from typing import Any

from treadle import Tensor
from treadle.core.trees import map_leaves
from treadle.extras import needs

with needs("treadle.utils.tensorboard", "tensorboardX"):
    import tensorboardX


def _as_arrays(value: Any) -> Any:
    return map_leaves(lambda x: x.numpy(force=True) if isinstance(x, Tensor) else x, value)


def _taking_tensors(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def add(*args: Any, **kwargs: Any) -> Any:
        return method(*map(_as_arrays, args), **_as_arrays(kwargs))

    return add


class SummaryWriter(tensorboardX.SummaryWriter):  # type: ignore[misc]
    """Writes logs for TensorBoard.

    It is tensorboardX's writer, and also takes treadle's tensors.
    """

    def __init__(self, log_dir: Any = None, *args: Any, **kwargs: Any) -> None:
        super().__init__(log_dir and str(log_dir), *args, **kwargs)

    def add_graph(self, *args: Any, **kwargs: Any) -> None:
        """Raises `NotImplementedError`. Draw `treadle.compile(model).explain(x).dot()` instead."""
        raise NotImplementedError("add_graph: draw treadle.compile(model).explain(x).dot() instead")


for _name, _method in vars(tensorboardX.SummaryWriter).items():
    if _name.startswith("add_") and _name != "add_graph":
        setattr(SummaryWriter, _name, _taking_tensors(_method))
