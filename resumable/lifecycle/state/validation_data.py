"""Noticing at a resume that a validation set has been replaced, which would make its earlier scores meaningless."""

import contextlib
from collections.abc import Mapping, Set
from typing import Any, NotRequired, TypedDict

import torch

from resumable.data.fingerprint import Fingerprint, fingerprint, same, steady_part
from resumable.data.loader import Loader
from resumable.data.validation_batches import ValidationStreams, sample_count, steps_in_order
from resumable.data.workers import BatchRequest
from resumable.distributed.process_group import World
from resumable.distributed.seeding import preserved
from resumable.errors import SampleError
from resumable.storage.bundle.reader import Bundle
from resumable.storage.plain_values import Settings
from resumable.storage.provider import Change, StateProvider


class _Record(TypedDict):
    """One batch of a set, and all that is needed to load it again."""

    size: int | None  # Of the set.
    seed: int
    samples: list[int]
    epoch: int  # That the training set had been told, which may reach a validation set that was split off from it.
    batch: Fingerprint | None
    is_steady: NotRequired[bool | None]  # Whether all validations had this batch. None after only one.


class ValidationData(StateProvider):
    """Keeps a fingerprint of each validation set's first batch, on rank 0.

    A set that is `fixed` at the start is read then, so that like is compared with like, whatever the loop does to it
    later. A set that the loop passes to `run.validate` is seen as it is validated.

    Args:
        fixed: The sets that are validated between steps, by name.
        train: The training data.
        streams: Reads the sets that are streams, of which no fingerprint is kept.
        world: The ranks.
    """

    def __init__(self, fixed: Mapping[str, Loader], train: Loader, streams: ValidationStreams, world: World) -> None:
        self._fixed = {name: loader for name, loader in fixed.items() if not loader.is_stream}
        self._streams = streams
        self._train = train
        self._world = world
        self._records: dict[str, _Record] = {}

    def settings(self) -> Settings:
        """The sizes of the fixed sets."""
        return {f"data.{name}.samples": sample_count(loader) for name, loader in self._fixed.items()}

    def compare(self, saved: Settings, present: Settings, checkpoint: Bundle | None) -> dict[str, Change]:
        """Read each fixed set, and compare it with what `checkpoint` has. `saved` and `present` stay as they are."""
        self._records = dict(checkpoint.manifest.info.get("validation_data", {})) if checkpoint else {}
        changes = {}
        for name, loader in self._fixed.items():
            if description := self.change(name, loader):
                # A script that makes or splits its data inside the run gets other data from another seed.
                causes = frozenset({"seed", "seeds.init", f"data.{name}.samples"})
                changes[f"data.{name}"] = Change(description, follows_from=causes)
        return changes

    def describe(self) -> dict[str, Any]:
        """The fingerprints. Those of fixed sets that have none yet are taken now, which is before the first step."""
        for name, loader in self._fixed.items():
            if name not in self._records and self._world.rank == 0:
                samples, _ = next(steps_in_order(loader, 1, gather=lambda own: [own]), ([], 0))
                record = _Record(size=sample_count(loader), seed=0, samples=[], epoch=0, batch=None)
                if _are_indices(samples):
                    record["samples"] = samples
                    record["batch"] = self._load(name, loader, record)
                self._records[name] = record  # Also without a batch, or each save would run the sampler again.
        workers = {"validation_workers": dict(self._streams.workers)} if self._streams.workers else {}
        return {"validation_data": dict(self._records), **workers}

    def restore(self, checkpoint: Bundle, changed: Set[str]) -> None:
        """Read each stream with as many workers as `checkpoint` says, whatever has `changed`."""
        self._streams.workers |= checkpoint.manifest.info.get("validation_workers", {})

    def see(self, name: str, loader: Loader, request: BatchRequest, batch: Any) -> None:
        """Note the first `batch` that `run.validate` has loaded from the `loader` of this `name` for a `request`."""
        if name in self._fixed or loader.is_stream or not _are_indices(request.samples):
            return
        present = fingerprint(batch)
        is_steady = None
        if earlier := self._records.get(name):
            is_same = earlier["batch"] is not None and same(earlier["batch"], present)
            is_steady = is_same and earlier.get("is_steady") is not False
        self._records[name] = _Record(
            size=sample_count(loader),
            seed=request.seed,
            samples=request.samples,
            epoch=self._train.epoch or 0,
            batch=present,
            is_steady=is_steady,
        )

    def is_steady(self, name: str) -> bool | None:
        """Whether all of `run.validate`'s validations of this `name` had the same data. None before the second."""
        return self._records[name].get("is_steady") if name in self._records else None

    def change(self, name: str, loader: Loader) -> str | None:
        """Load the noted batch of the set `name` again. If `loader` gives another now, forget it and describe that."""
        record = self._records.get(name)
        if not record or record["batch"] is None:
            return None
        if not loader.is_stream and record["size"] == sample_count(loader):
            # What differs between two loads, such as a clock reading, says nothing. Mostly one load settles it.
            for loads in (1, 2):
                present = self._load(name, loader, record, loads)
                if present is None or same(record["batch"], present):
                    return None
        del self._records[name]
        return f"the validation set {name!r} is not the one behind the scores so far"

    def _load(self, name: str, loader: Loader, record: _Record, loads: int = 1) -> Fingerprint | None:
        request = BatchRequest(record["seed"], name, 0, 0, 0, record["samples"])
        # Reading here would leave a trace: a file that later workers inherit, or the effect of a set_epoch.
        if self._train.is_epoch_aware or any(each.workers for each in (self._train, loader, *self._fixed.values())):
            return loader.fingerprint_elsewhere(lambda: request, before=lambda: self._train.tell_epoch(record["epoch"]))
        try:
            with preserved(torch.device("cpu")), contextlib.closing(loader.load([request] * loads)) as batches:
                fingerprints = [fingerprint(loaded.batch) for loaded in batches]
                return steady_part(fingerprints[0], fingerprints[-1])
        except SampleError:  # The next validation reports it.
            return None


def _are_indices(samples: list[Any]) -> bool:
    """A user's sampler may give keys of any type, which a manifest might not keep as they are."""
    return bool(samples) and all(type(sample) is int for sample in samples)
