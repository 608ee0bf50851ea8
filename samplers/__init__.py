"""Which samples, in which order: batch samplers whose order is a function of (seed, epoch, position).

Its modules import each other by relative names, as `resumable.samplers` loads it under another name where a user's own
`samplers` has taken this one.
"""

import pkgutil

from .base import BatchSampler
from .dynamic import DistributedDynamicBatchSampler
from .fixed import StatefulDistributedSampler
from .mixture import Mixture
from .sharded import ShardSampler

__all__ = ["BatchSampler", "DistributedDynamicBatchSampler", "Mixture", "ShardSampler", "StatefulDistributedSampler"]

# Python prefers an installed package to a user's `samplers/` that has no __init__.py. Their modules stay importable.
__path__ = pkgutil.extend_path(__path__, __name__)
