"""Where PyTorch programs look for `DistributedSampler`."""

from treadle.utils.data.sampler import DistributedSampler

__all__ = ["DistributedSampler"]
