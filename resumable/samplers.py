"""The top-level `samplers` package, under a name that a user's own `samplers.py` or `samplers/` cannot hide.

Where `import samplers` gives ours, these are the very same classes. Where it gives the user's, ours is loaded from its
place beside this package, and theirs is left alone.
"""

import importlib
import importlib.util
import sys
from pathlib import Path
from typing import TYPE_CHECKING

__all__ = [
    "Batch",
    "BatchSampler",
    "DistributedDynamicBatchSampler",
    "Mixture",
    "ShardSampler",
    "StatefulDistributedSampler",
    "derive_key",
    "epoch_receivers",
    "forward_epoch",
    "permuted",
    "quotas",
    "split",
    "whole_number",
]

if TYPE_CHECKING:
    from samplers import BatchSampler, DistributedDynamicBatchSampler, Mixture, ShardSampler, StatefulDistributedSampler
    from samplers.base import Batch, split, whole_number
    from samplers.epoch_forwarding import epoch_receivers, forward_epoch
    from samplers.keys import derive_key
    from samplers.mixture import quotas
    from samplers.permutation import permuted
else:

    def _import_ours():
        ours = Path(__file__).parents[1] / "samplers" / "__init__.py"
        if "samplers" in sys.modules:
            found = getattr(sys.modules["samplers"], "__file__", None)
        else:
            found = getattr(importlib.util.find_spec("samplers"), "origin", None)
        if found and Path(found).resolve() == ours.resolve():
            return importlib.import_module("samplers")
        # Under this module's name, so that a spawned worker which unpickles a sampler comes here first.
        spec = importlib.util.spec_from_file_location(f"{__name__}.package", ours)
        package = importlib.util.module_from_spec(spec)
        sys.modules[spec.name] = package
        spec.loader.exec_module(package)
        return package

    _package = _import_ours()
    BatchSampler = _package.BatchSampler
    DistributedDynamicBatchSampler = _package.DistributedDynamicBatchSampler
    Mixture = _package.Mixture
    ShardSampler = _package.ShardSampler
    StatefulDistributedSampler = _package.StatefulDistributedSampler
    Batch = _package.base.Batch
    split = _package.base.split
    whole_number = _package.base.whole_number
    derive_key = _package.keys.derive_key
    epoch_receivers = _package.epoch_forwarding.epoch_receivers
    forward_epoch = _package.epoch_forwarding.forward_epoch
    permuted = _package.permutation.permuted
    quotas = _package.mixture.quotas
