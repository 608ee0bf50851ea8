"""The batches of any step of a run, loaded again as they were."""

import contextlib
from collections.abc import Mapping
from os import PathLike
from typing import Any, NamedTuple

import torch

from resumable.data.loader import Loader, check_loader
from resumable.data.source import data_settings
from resumable.data.step_plan import StepPlan
from resumable.data.workers import BatchRequest
from resumable.distributed.seeding import Seeds, preserved
from resumable.errors import ResumableError
from resumable.history.ledger import Ledger, Record
from resumable.history.run_view import read
from resumable.lifecycle.compatibility import describe_changes


class MicroBatch(NamedTuple):
    samples: list[int]
    batch: Any


def replay(
    path: str | PathLike[str], step: int, train: Loader, storage_options: Mapping[str, Any] | None = None
) -> list[MicroBatch]:
    """Every rank's micro-batches of a step, counted from 1, with their augmentation. `train` is built as in the run.

    The step may also be the one after the last, in which the run has failed.
    """
    check_loader("Training", train)
    if train.is_stream:
        raise ResumableError(
            "An IterableDataset cannot be replayed, as it has no way to seek a step.", kind="stream_not_replayable"
        )
    opening, epoch, cur_step = _place(Ledger(read(path, storage_options).path), step)
    settings, present = opening["settings"], data_settings(train.settings())
    if changes := describe_changes({key: settings[key] for key in present if key in settings}, present):
        raise ResumableError(
            f"This is not the loader of step {step:,}: {'; '.join(changes.values())}.", kind="other_loader"
        )
    shares = 1 if settings["ranks"] == "any" else settings["ranks"]
    plan = StepPlan(train.sampler, Seeds.from_settings(settings), settings["micro_batches"], shares)
    plan.resume(opening["layout"], epoch, cur_step if epoch == opening["progress"]["epoch"] else 0)
    everyones = next(plan.steps(epoch, cur_step))
    tickets = [BatchRequest(plan.seeds.augment, "train", epoch, cur_step, *placed) for placed in enumerate(everyones)]
    with preserved(torch.device("cpu")), contextlib.closing(train), train.at_epoch(epoch):
        return [MicroBatch(*pair) for pair in zip(everyones, train.fetch(tickets), strict=True)]


def _place(ledger: Ledger, step: int) -> tuple[Record, int, int]:
    """The opening of the start that took a step, the epoch, and the steps of that epoch before it."""
    finished = ledger.progress().step
    if not isinstance(step, int) or not 1 <= step <= finished + 1 or not ledger.starts:
        raise ResumableError(f"The run has steps 1 to {finished:,}, and not {step!r}.", kind="no_such_step")
    start = next(start for start, last_step in ledger.chain() if step <= last_step)
    if not (opening := ledger.opening(start)):
        raise ResumableError(
            f"The ledger's record of start {start} is damaged, so its settings are not known.", kind="damaged_start"
        )
    began = opening["progress"]
    ends = [r["step"] for r in ledger.records(start, b'"ends_epoch"') if "ends_epoch" in r and r["step"] < step]
    return opening, began["epoch"] + len(ends), step - 1 - (ends[-1] if ends else began["step"] - began["cur_step"])
