"""Which samples, in which order: batch samplers whose order is a function of (seed, epoch, position)."""

from samplers.base import BatchSampler
from samplers.dynamic import DistributedDynamicBatchSampler
from samplers.fixed import StatefulDistributedSampler
from samplers.mixture import Mixture
from samplers.sharded import ShardSampler

__all__ = ["BatchSampler", "DistributedDynamicBatchSampler", "Mixture", "ShardSampler", "StatefulDistributedSampler"]
