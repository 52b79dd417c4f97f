"""Where PyTorch programs look for `DistributedSampler`."""

from treadle.utils.data.samplers import DistributedSampler

__all__ = ["DistributedSampler"]
