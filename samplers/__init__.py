"""Batch samplers whose order depends only on the seed, the epoch and the position, so that they resume exactly.

- `StatefulDistributedSampler`: batches of a fixed size.
- `DistributedDynamicBatchSampler`: batches of similar lengths, under a budget of tokens.
- `ShardSampler`: batches from a corpus that is read a few shards at a time.
- `Mixture`: a data set that draws from several others in chosen proportions.
- `BatchSampler`: the base class of the three samplers.
"""

# The modules import each other by relative names, as `resumable.samplers` loads this package under another name where
# a user's own `samplers` has taken this one.

import pkgutil

from .base import BatchSampler
from .dynamic import DistributedDynamicBatchSampler
from .fixed import StatefulDistributedSampler
from .mixture import Mixture
from .sharded import ShardSampler

__all__ = ["BatchSampler", "DistributedDynamicBatchSampler", "Mixture", "ShardSampler", "StatefulDistributedSampler"]

# Python prefers an installed package to a user's `samplers/` that has no __init__.py. Their modules stay importable.
__path__ = pkgutil.extend_path(__path__, __name__)
