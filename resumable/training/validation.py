"""Validation: each sample exactly once, on any number of ranks, without a trace in training."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from resumable.data.device_transfer import to_device
from resumable.data.loader import Loader, check_loader
from resumable.data.step_plan import cut
from resumable.data.workers import BatchRequest
from resumable.distributed.metric_reduction import Key, Totals, results, total
from resumable.distributed.process_group import slots_of
from resumable.distributed.seeding import preserved, seed_all
from resumable.errors import ResumableError
from resumable.lifecycle.state.validation_data import ValidationData
from resumable.lifecycle.stop_requests import cause_in
from resumable.samplers import whole_number
from resumable.training.loss_output import scalar, understand
from resumable.training.metrics import Tally
from resumable.training.parts import Parts

Loss = Callable[[Any, Any], Any]
Evaluate = Callable[[list[Any]], Mapping[str, Any]]
After = Callable[[dict[str, float]], Any]
Sets = Loader | Mapping[str, Loader]


_LOOKOUT_SECONDS = 0.25


@dataclass(frozen=True)
class Validation:
    """What `run.steps` validates between steps: every so many, or else after each epoch; and once more at the end."""

    model: nn.Module
    loss: Loss
    valid: Sets
    evaluate: Evaluate | None = None
    every: int | None = None
    after: After | None = None  # Gets the scores, on every rank, while the model is as it was validated.

    def __post_init__(self) -> None:
        if self.every is not None:
            whole_number("validate_every", self.every, 1)
        if not self.sets:
            raise ResumableError("A validation needs at least one set.", kind="no_validation_set")
        for name, loader in self.sets.items():
            check_loader("Validation", loader)
            if loader.is_stream:
                raise ResumableError(
                    "A validation set cannot be an IterableDataset: its samples must be counted once.",
                    kind="stream_as_validation",
                )
            if not isinstance(name, str) or name in ("", "train") or "/" in name:
                raise ResumableError(
                    f"A validation set cannot be named {name!r}. Use a word without '/', not 'train'.",
                    kind="bad_set_name",
                )

    @property
    def sets(self) -> Mapping[str, Loader]:
        return self.valid if isinstance(self.valid, Mapping) else {"valid": self.valid}

    def monitored(self, monitor: str | None) -> str:
        first = f"{next(iter(self.sets))}/loss"
        if monitor and monitor.partition("/")[0] not in ("train", *self.sets):
            raise ResumableError(
                f"monitor is {monitor!r}. It names a set and one of its scores, such as {first!r}.", kind="bad_monitor"
            )
        return monitor or first


class Abandoned(Exception):
    """The run has been preempted, and leaves this validation to its next start."""


class InterruptCheck:
    """Lets the ranks look up from a validation together, a few times a second.

    With `poll`, they collect `requests`, and give up if preempted. Without, they only notice a rank that has left.
    """

    def __init__(self, parts: Parts, poll: Callable[[], set[str]] | None = None) -> None:
        self._parts, self._poll, self.requests = parts, poll or set, set[str]()
        self._batches, self._next, self._stride, self._looked = 0, 0, 1, time.monotonic()
        self._tracked = poll and parts.tracked_digest()

    def __call__(self) -> None:
        """Before a batch that every rank has."""
        self._batches += 1
        if self._batches <= self._next:
            return
        since, self._looked = time.monotonic() - self._looked, time.monotonic()
        own = {(request, "request"): [1.0] for request in self._poll()}
        totals = self._meet(own | {("soon", "lookout"): [float(since < _LOOKOUT_SECONDS / 2)]})
        heard = {name for name, part in totals if part == "request"}
        self.requests |= heard
        if cause_in(heard) and self.left_no_trace():
            raise Abandoned
        is_quick = self._batches > 1 and totals["soon", "lookout"] == self._parts.world.size
        self._stride = self._stride * 2 if is_quick else max(1, self._stride // 2)
        self._next = self._batches + self._stride - 1

    def finish(self, error: Exception | None = None) -> None:
        """After a set's last batch, or when one has raised, which then raises on all ranks."""
        self._meet({("failed", "lookout"): [1.0]} if error else {}, error)

    def left_no_trace(self) -> bool:
        """If the loss has written to tracked state, validating again would write twice."""
        return all(self._parts.world.gather(self._parts.tracked_digest() == self._tracked))

    def _meet(self, own: dict[Key, list[float]], error: Exception | None = None) -> Totals:
        def report() -> None:
            if error:
                raise error

        totals = self._parts.exchange.add_up("validation's batch", 0, own)
        if ("failed", "lookout") in totals:
            self._parts.world.together(report)
        return totals


def validate(
    parts: Parts,
    validation: Validation,
    equal_shares: bool,
    lookout: InterruptCheck | None = None,
    seen: ValidationData | None = None,
) -> dict[str, float]:
    """Score each set. `seen` gets their first batches, if these scores are to be compared with later ones."""
    values: dict[str, float] = {}
    lookout = lookout or InterruptCheck(parts)
    with preserved(parts.world.device), parts.engine.evaluating(validation.model):
        for name in validation.sets:
            values |= _validate_set(parts, validation, name, equal_shares, lookout, seen)
        if after := validation.after:
            seed_all(parts.world.device, parts.seeds.dropout, "after validation")
            parts.world.together(lambda: after(dict(values)))
    return values


def _validate_set(
    parts: Parts,
    validation: Validation,
    name: str,
    equal_shares: bool,
    lookout: InterruptCheck,
    seen: ValidationData | None,
) -> dict[str, float]:
    world, tally, loader, evaluate = parts.world, Tally(), validation.sets[name], validation.evaluate
    predictions: dict[int, Any] = {}
    work = list(_work(parts, name, loader, equal_shares))
    in_common = min(world.gather(len(work)))

    def score(ticket: BatchRequest, batch: Any) -> None:
        seed_all(world.device, parts.seeds.dropout, *ticket.position("forward"))
        with parts.engine.precision.autocast():
            result = validation.loss(validation.model, batch)
            mean, weight, output = understand(result, batch, len(ticket.samples), parts.loss_rules, validation.model)
        if ticket.counts:
            tally.add(f"{name}/loss", mean, weight, len(ticket.samples))
            tally.add_metrics(name, output.metrics, weight, len(ticket.samples))
            if evaluate:
                predictions.update(zip(ticket.samples, _per_sample(output.predictions, ticket), strict=True))

    with contextlib.closing(loader.fetch(work)) as batches:
        for number, ticket in enumerate(work):
            if number < in_common:
                lookout()
            try:
                batch = next(batches)
                if seen and number == world.rank == 0:
                    seen.see(name, loader, ticket, batch)
                score(ticket, to_device(batch, world.device))
            except Exception as error:
                if world.size > 1 and (equal_shares or parts.engine.needs_lockstep):
                    raise  # The other ranks may be inside a collective of the forward pass.
                lookout.finish(error)
    lookout.finish()
    values = results(total(*world.gather(dict(tally.drain()))))
    values[f"{name}/nonfinite"] = values.pop(f"{name}/loss/nonfinite", 0.0)
    if evaluate:
        shares = world.collect(predictions)
        seed_all(world.device, parts.seeds.dropout, name, "evaluate")
        values |= world.on_first(lambda: _evaluate(evaluate, name, shares))
    return values


def _work(parts: Parts, name: str, loader: Loader, equal_shares: bool) -> Iterator[BatchRequest]:
    """This rank's batches, which are the same for every seed and validation."""
    rank, ranks, sampler = parts.world.rank, parts.world.size, loader.sampler.in_order()
    seed = parts.seeds.augment
    for step, (samples, size) in enumerate(sampler.steps(0, 0, ranks if equal_shares else 1)):
        if not equal_shares:
            if step % ranks == rank:
                yield BatchRequest(seed, name, 0, step, 0, samples)
            elif parts.engine.needs_lockstep and step % ranks < rank and step + 1 == sampler.step_count(1):
                yield BatchRequest(seed, name, 0, step, 0, samples, counts=False)
            continue
        batches = cut(samples, size, ranks)
        for slot in slots_of(rank, ranks, len(batches)):
            yield BatchRequest(seed, name, 0, step, slot, batches[slot])
        # What cannot be shared equally is run by all ranks, since each must join the collectives, and counted once.
        for number, rest in enumerate(cut(samples[len(samples) // ranks * ranks :], size, 1)):
            yield BatchRequest(seed, name, 0, step, len(batches) + number, rest, counts=rank == 0)


def _per_sample(predictions: Any, ticket: BatchRequest) -> list[Any]:
    if predictions is None or len(predictions) != len(ticket.samples):
        found = "none" if predictions is None else len(predictions)
        raise ResumableError(
            f"`evaluate` needs rs.Output(..., predictions=...) with one entry for each sample. "
            f"A batch of {len(ticket.samples)} samples gave {found}.",
            kind="bad_predictions",
        )
    rows = predictions.cpu() if isinstance(predictions, torch.Tensor) else predictions
    # A row that is a view would take its whole batch along when it is sent.
    return [tree_map_only((torch.Tensor, np.ndarray), _copy_to_host, row) for row in rows]


def _copy_to_host(values: Any) -> Any:
    return values.to("cpu", copy=True) if isinstance(values, torch.Tensor) else values.copy()


def _evaluate(evaluate: Evaluate, name: str, shares: list[dict[int, Any]]) -> dict[str, float]:
    everyones = {index: prediction for share in shares for index, prediction in share.items()}
    scores = evaluate([everyones[index] for index in sorted(everyones)])
    if not isinstance(scores, Mapping):
        raise ResumableError(
            f'`evaluate` returned {scores!r}. It must return a dict, such as {{"wer": 0.1}}.', kind="bad_scores"
        )
    return {f"{name}/{key}": scalar(key, value) for key, value in scores.items()}
