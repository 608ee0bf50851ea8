"""Validation: each sample exactly once, on any number of ranks, without a trace in training."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from resumable.errors import ResumableError
from resumable.loader import Loader, Ticket, to_device
from resumable.metrics import Tally, results, total
from resumable.output import scalar, understand
from resumable.parts import Parts
from resumable.plan import cut, slots_of
from resumable.randomness import preserved, seed_all

Loss = Callable[[Any, Any], Any]
Evaluate = Callable[[list[Any]], Mapping[str, Any]]
Sets = Loader | Mapping[str, Loader]


def named_sets(sets: Sets) -> Mapping[str, Loader]:
    named = sets if isinstance(sets, Mapping) else {"valid": sets}
    for name, loader in named.items():
        check_loader("Validation", loader)
        if not isinstance(name, str) or name in ("", "train") or "/" in name:
            raise ResumableError(
                f"A validation set cannot be named {name!r}. Use a word without '/', other than 'train'."
            )
    return named


def check_loader(use: str, loader: Any) -> None:
    if not isinstance(loader, Loader):
        raise ResumableError(
            f"{use} data must be an rs.Loader, not a {type(loader).__name__}: rs.Loader(dataset, batch_size=32)."
        )


def validate(
    parts: Parts, model: nn.Module, loss: Loss, sets: Sets, evaluate: Evaluate | None, equal_shares: bool
) -> dict[str, float]:
    values: dict[str, float] = {}
    with preserved(parts.world.device), parts.engine.evaluating(model):
        for name, loader in named_sets(sets).items():
            values |= _validate_set(parts, model, loss, name, loader, evaluate, equal_shares)
    return values


def _validate_set(
    parts: Parts, model: nn.Module, loss: Loss, name: str, loader: Loader, evaluate: Evaluate | None, equal_shares: bool
) -> dict[str, float]:
    world, tally = parts.world, Tally()
    predictions: dict[int, Any] = {}
    work = list(_work(parts, name, loader, equal_shares))
    for batch, (ticket, counts) in zip(loader.fetch(ticket for ticket, _ in work), work, strict=True):
        batch = to_device(batch, world.device)
        seed_all(world.device, *ticket.position("forward"))
        with parts.engine.precision.autocast():
            mean, weight, output = understand(loss(model, batch), batch, len(ticket.samples))
        if counts:
            tally.add(f"{name}/loss", mean, weight, len(ticket.samples))
            tally.add_metrics(name, output.metrics, weight, len(ticket.samples))
            if evaluate:
                predictions.update(zip(ticket.samples, _per_sample(output.predictions, ticket), strict=True))
    values = results(total(*world.gather(dict(tally.drain()))))
    values[f"{name}/nonfinite"] = values.pop(f"{name}/loss/nonfinite", 0.0)
    if evaluate:
        shares = world.collect(predictions)
        seed_all(world.device, parts.seed, name, "evaluate")
        values |= world.on_first(lambda: _evaluate(evaluate, name, shares))
    return values


def _work(parts: Parts, name: str, loader: Loader, equal_shares: bool) -> Iterator[tuple[Ticket, bool]]:
    """This rank's batches, and whether each counts. The batches are the same for every seed and validation."""
    rank, ranks, sampler = parts.world.rank, parts.world.size, loader.sampler.in_order()
    for step, (samples, size) in enumerate(sampler.steps(0, 0, ranks if equal_shares else 1)):
        if not equal_shares:
            if step % ranks == rank:
                yield Ticket(parts.seed, name, 0, step, 0, samples), True
            continue
        batches = cut(samples, size, ranks)
        for slot in slots_of(rank, ranks, len(batches)):
            yield Ticket(parts.seed, name, 0, step, slot, batches[slot]), True
        # What cannot be shared equally is run by all ranks, since each must join the collectives, and counted once.
        for number, rest in enumerate(cut(samples[len(samples) // ranks * ranks :], size, 1)):
            yield Ticket(parts.seed, name, 0, step, len(batches) + number, rest), rank == 0


def _per_sample(predictions: Any, ticket: Ticket) -> list[Any]:
    if predictions is None or len(predictions) != len(ticket.samples):
        found = "none" if predictions is None else len(predictions)
        raise ResumableError(
            f"`evaluate` needs rs.Output(..., predictions=...) with one entry for each sample. "
            f"A batch of {len(ticket.samples)} samples gave {found}."
        )
    rows = predictions.cpu() if isinstance(predictions, torch.Tensor) else predictions
    # A row that is a view would take its whole batch along when it is sent.
    return [tree_map_only(torch.Tensor, lambda tensor: tensor.to("cpu", copy=True), row) for row in rows]


def _evaluate(evaluate: Evaluate, name: str, shares: list[dict[int, Any]]) -> dict[str, float]:
    everyones = {index: prediction for share in shares for index, prediction in share.items()}
    scores = evaluate([everyones[index] for index in sorted(everyones)])
    if not isinstance(scores, Mapping):
        raise ResumableError(f'`evaluate` returned {scores!r}. It must return a dict, such as {{"wer": 0.1}}.')
    return {f"{name}/{key}": scalar(key, value) for key, value in scores.items()}
