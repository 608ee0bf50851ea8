"""What a script's loop changes in its loaders: a sampler's weights or epoch, or a data set's transform."""

import functools
import math
from typing import Any

from torch.utils.data import DataLoader

from resumable.data.pass_start import attributes_of, parts_of
from resumable.distributed import signals
from resumable.objects.copies import LARGEST_HASHED, Trace, ValuesHash, opaque_traces, shallow_copies
from resumable.objects.kinds import Kind
from resumable.objects.odd_arrays import OddArrayTrace, is_odd_array
from resumable.objects.tables import is_table
from resumable.objects.walk import LONGEST_CONTAINER, Node, Scope
from resumable.storage.plain_values import Settings


def is_large(node: Node) -> bool:
    """Whether a `node` is so large that it is probably data."""
    if node.kind in (Kind.TENSOR, Kind.ARRAY) or is_odd_array(node.value):
        return math.prod(node.value.shape) > LARGEST_HASHED
    return (node.kind is Kind.CONTAINER or is_table(node.value)) and len(node.value) > LONGEST_CONTAINER


def trace_of_variable(node: Node, scope: Scope) -> list[Trace]:
    """What to note of a `node` within a `scope`. A large tensor is probably data, and torch counts the writes to it."""
    if is_odd_array(node.value):
        return [OddArrayTrace(node)]
    if node.kind in (Kind.TENSOR, Kind.ARRAY):
        return [ValuesHash(node, is_sampled=node.kind is Kind.TENSOR and is_large(node))]
    return [*shallow_copies(node, scope), *opaque_traces(node)]


def trace_of_data(node: Node, scope: Scope, is_whole: bool) -> list[Trace]:
    """What to note of a `node` in a data set or a sampler, within a `scope`.

    A cache is left out. So are the samples themselves if all that is noted will be saved, as it `is_whole`.
    """
    if "cache" in node.name.lower() or (is_whole and is_large(node) and node.name != "indices"):
        return []
    if node.kind in (Kind.TENSOR, Kind.ARRAY) and not is_odd_array(node.value):
        return [ValuesHash(node, is_sampled=is_large(node))]
    return trace_of_variable(node, scope)


def parts_of_loader(path: str, loader: Any) -> list[tuple[str, Any]]:
    """The objects with state in a `loader` that has this `path`, each after its own path."""
    parts = parts_of(loader) | {"collate_fn": loader.collate_fn}
    if type(loader) is not loader.__class__:  # Accelerate's wrapper counts the epochs itself.
        parts["wrapper"] = attributes_of(loader)
    return [(f"{path}.{name}", part) for name, part in parts.items()]


def loader_settings(path: str, loader: Any) -> Settings:
    """What decides the batches of the `loader` with this `path`."""
    settings: Settings = {}
    batch_size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
    if isinstance(batch_size, int):
        settings[f"data.{path}.batch_size"] = batch_size
    try:
        settings[f"data.{path}.samples"] = len(loader.dataset)
    except (TypeError, NotImplementedError):
        settings[f"data.{path}.num_workers"] = loader.num_workers  # Each reads another part of a stream.
    return settings


def shield_workers(loader: Any) -> None:
    """Let the workers of a `loader` outlive a signal to the whole job, so that a validation can end and be saved."""
    loader = getattr(loader, "base_dataloader", loader)
    is_shielded = getattr(loader.worker_init_fn, "func", None) is signals.shield_worker
    if type(loader) is DataLoader and loader.num_workers and signals.CAN_SHIELD_WORKERS and not is_shielded:
        loader.worker_init_fn = functools.partial(signals.shield_worker, loader.worker_init_fn)
