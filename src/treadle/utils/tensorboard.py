"""tensorboardX's writer, under the name that PyTorch gives its own."""

try:
    from tensorboardX import SummaryWriter
except ModuleNotFoundError as error:
    message = "treadle.utils.tensorboard needs an extra: pip install 'treadle[tensorboard]'"
    raise ModuleNotFoundError(message, name=error.name) from error

__all__ = ["SummaryWriter"]
