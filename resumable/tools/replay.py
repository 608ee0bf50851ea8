"""`rs.replay`: the batches of any step of a run, loaded again as they were."""

import contextlib
from collections.abc import Mapping
from os import PathLike
from typing import Any, NamedTuple

import torch

from resumable.data.loader import Loader
from resumable.data.omissions import Omissions
from resumable.data.own_attributes import left_as_it_is
from resumable.data.sampler_source import SamplerPlan
from resumable.data.source import data_settings
from resumable.data.step_plan import Plan, StepPlan
from resumable.data.step_sizes import MicroBatches
from resumable.data.torch_loaders import AnyLoader, as_loader
from resumable.data.users_sampler import UsersSampler
from resumable.data.workers import BatchRequest, Keying
from resumable.distributed.seeding import Seeds, preserved
from resumable.errors import ResumableError
from resumable.history.bad_samples import LeftOut, stored_names
from resumable.history.ledger import Ledger, Record
from resumable.history.run_view import read
from resumable.lifecycle.compatibility import describe_changes


class MicroBatch(NamedTuple):
    """One micro-batch of a replayed step.

    Args:
        samples: The indices of its samples in the data set.
        batch: The collated batch, on the CPU.
    """

    samples: list[int]
    batch: Any


class _Position(NamedTuple):
    """Where a step lies in its run."""

    opening: Record  # The ledger's first record of the start that took the step.
    epoch: int
    step_in_epoch: int  # How many steps of that epoch came before it.


def replay(
    path: str | PathLike[str], step: int, train: AnyLoader, storage_options: Mapping[str, Any] | None = None
) -> list[MicroBatch]:
    """Load the micro-batches of one step again, with the augmentation that they had, to see what a loss spike saw.

    It reads no other sample, needs no checkpoint, and leaves the random generators as they were.

    Args:
        path: The run's folder or URL.
        step: The step, counted from 1 as in `history`. The step after the last is the one in which a run has failed.
        train: The training loader, built as it was in the run at that step. Another size or batch plan is refused,
            but other contents cannot be noticed.
        storage_options: For a URL, the options of its fsspec file system, such as an endpoint.

    Returns:
        The micro-batches of all ranks, each a named pair of `samples` (their indices) and the `batch`.

    Raises:
        ResumableError: The run has no such step, or `train` is not its loader, or reads a stream.

    Example:
        >>> data = torch.arange(8.0).view(8, 1)
        >>> with rs.Run("runs/spiky", seed=1, verbose=False) as run:
        ...     _ = run.fit(
        ...         nn.Linear(1, 1),
        ...         lambda model, batch: model(batch).square().mean(),
        ...         optimizer=lambda model: torch.optim.SGD(model.parameters(), lr=0.01),
        ...         train=rs.Loader(data, batch_size=4),
        ...         epochs=1,
        ...     )
        >>> for samples, batch in rs.replay("runs/spiky", 2, rs.Loader(data, batch_size=4)):
        ...     print(len(samples), torch.equal(batch, data[samples]))
        4 True
    """
    train = as_loader("Training", train)
    if train.is_stream:
        raise ResumableError(
            "A stream cannot be replayed, as it has no way to seek a step. Replaying needs a data set "
            "with __len__ and __getitem__.",
            kind="stream_not_replayable",
        )
    folder = read(path, storage_options).path
    position = _find_step(Ledger(folder), step)
    if "protected" in position.opening:
        raise ResumableError(
            "A protected script makes its batches in its own loops, so they cannot be found again without it.",
            kind="sampler_not_replayable",
        )
    _require_same_loader(train, position.opening["settings"], step)
    requests = _batch_requests(train, position, step)
    with preserved(torch.device("cpu")), contextlib.closing(train), train.at_epoch(position.epoch):
        omissions = Omissions(LeftOut(stored_names(folder)), "train", occasion=0, stand_ins=None)
        batches = zip(requests, train.load(requests, omissions=omissions), strict=True)
        return [MicroBatch(loaded.narrow(request).samples, loaded.batch) for request, loaded in batches]


def _find_step(ledger: Ledger, step: int) -> _Position:
    finished = ledger.progress().step
    if not isinstance(step, int) or not 1 <= step <= finished + 1 or not ledger.starts:
        raise ResumableError(
            f"The run has steps 1 to {finished:,}, and not {step!r}. Pass one of them as an int, or the next one to "
            "see the step in which the run has failed.",
            kind="no_such_step",
        )
    start = next(start for start, last_step in ledger.chain() if step <= last_step)
    opening = ledger.opening(start)
    if not opening:
        raise ResumableError(
            f"Step {step:,} cannot be replayed: the ledger's record of start {start} is damaged, so its settings are "
            "not known. `resumable verify` shows the damage.",
            kind="damaged_start",
        )

    began_at = opening["progress"]
    epoch = began_at["epoch"]
    steps_before_epoch = began_at["step"] - began_at["cur_step"]
    for record in ledger.records(start, b'"ends_epoch"'):
        if "ends_epoch" in record and record["step"] < step:
            epoch += 1
            steps_before_epoch = record["step"]
    return _Position(opening, epoch, step - 1 - steps_before_epoch)


def _require_same_loader(train: Loader, settings: Mapping[str, Any], step: int) -> None:
    present = data_settings(train.settings())
    recorded = {key: settings[key] for key in present if key in settings}
    if changes := describe_changes(recorded, present):
        raise ResumableError(
            f"This is not the loader of step {step:,}: {'; '.join(changes.values())}. Build it as the run did then.",
            kind="other_loader",
        )


def _batch_requests(train: Loader, position: _Position, step: int) -> list[BatchRequest]:
    """What all ranks together asked their loaders for in that step."""
    opening, epoch, step_in_epoch = position
    seeds = Seeds.from_settings(opening["settings"])
    plan = _plan_of(train, opening, seeds)
    if epoch == opening["progress"]["epoch"]:
        plan.resume(opening["layout"], epoch, step - 1, step_in_epoch, is_changed=False)
    else:  # What the start had changed in mid-epoch is over.
        plan.resume(opening["layout"], epoch, step - 1 - step_in_epoch, 0, is_changed=False)
    micro_batches = next(plan.steps(step_in_epoch)).micro_batches
    return [
        BatchRequest(seeds.augment, "train", epoch, step_in_epoch, slot, samples, keying=Keying.saved_in(opening))
        for slot, samples in enumerate(micro_batches)
    ]


def _plan_of(train: Loader, opening: Record, seeds: Seeds) -> Plan:
    settings = opening["settings"]
    micro_batches = MicroBatches(settings["micro_batches"])
    ranks = 1 if settings["ranks"] == "any" else settings["ranks"]
    if not isinstance(train.sampler, UsersSampler):
        return StepPlan(train.sampler, seeds, micro_batches, equal_shares=ranks)
    if opening.get("sampler_is_per_rank") or opening.get("has_hidden_state") or _changes_itself(train.sampler):
        raise ResumableError(
            "This run's sampler gives each rank its own order, or changes itself from one epoch to the next, so the "
            "samples of a step cannot be found again without the run.",
            kind="sampler_not_replayable",
        )
    return SamplerPlan(train.sampler, seeds, micro_batches, equal_shares=ranks)


def _changes_itself(sampler: UsersSampler) -> bool:
    with left_as_it_is(sampler.sampler, apart_from=[sampler.dataset]):
        return sampler.beginning(0) != sampler.beginning(0)
