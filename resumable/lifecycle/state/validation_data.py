"""Noticing at a resume that a validation set has been replaced, which would make its earlier scores meaningless."""

import contextlib
from typing import Any

import torch

from resumable.data import fingerprint
from resumable.data.loader import Loader
from resumable.data.workers import BatchRequest
from resumable.distributed.seeding import preserved
from resumable.errors import SampleError


class ValidationData:
    """The first batch of each set's latest validation, as rank 0 saw it.

    Args:
        saved: What `records` was in the bundle that the run goes on from.
        train: The training data, whose `set_epoch` may reach a validation set that was split off from it.
    """

    def __init__(self, saved: dict[str, Any], train: Loader) -> None:
        self.records = dict(saved)
        self._train = train

    def see(self, name: str, loader: Loader, ticket: BatchRequest, batch: Any) -> None:
        """Note the first batch of the set `name`, which `loader` has just loaded for `ticket`."""
        present = fingerprint.fingerprint(batch)
        is_steady = None
        if earlier := self.records.get(name):
            is_steady = earlier["is_steady"] is not False and fingerprint.same(earlier["batch"], present)
        self.records[name] = {
            "size": loader.sampler.num_samples,
            "seed": ticket.seed,
            "samples": ticket.samples,
            "epoch": self._train.epoch or 0,
            "batch": present,
            "is_steady": is_steady,
        }

    def is_steady(self, name: str) -> bool | None:
        """Whether all validations of this name had the same data. None after only one."""
        return self.records.get(name, {}).get("is_steady")

    def change(self, name: str, loader: Loader) -> str | None:
        """Load the noted batch again. If it is another one now, forget it and describe the change."""
        if not (record := self.records.get(name)):
            return None
        if record["size"] == loader.sampler.num_samples:
            present = self._load(name, loader)
            if present is None or fingerprint.same(record["batch"], present):
                return None
            if present != self._load(name, loader):  # It is never the same twice, so this says nothing.
                return None
        del self.records[name]
        return f"the validation set {name!r} is not the one behind the scores so far"

    def _load(self, name: str, loader: Loader) -> fingerprint.Fingerprint | None:
        record = self.records[name]
        ticket = BatchRequest(record["seed"], name, 0, 0, 0, record["samples"])
        with preserved(torch.device("cpu")), self._train.at_epoch(record["epoch"]):
            try:
                with contextlib.closing(loader.fetch([ticket])) as batches:
                    return fingerprint.fingerprint(next(batches))
            except SampleError:  # The next validation reports it.
                return None
