"""Where two runs part: in what they were given, at which step, and in which tensors."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from os import PathLike
from typing import Any, NamedTuple

from resumable.errors import ResumableError
from resumable.history.checkpoints import Checkpoints, retry_after_pruning
from resumable.history.ledger import Ledger, readable
from resumable.history.run_view import RunView, read
from resumable.storage.bundle.index import CheckpointId
from resumable.storage.plain_values import flatten

# (in the first run, in the second). None stands for what a run lacks.
Pairs = dict[str, tuple[Any, Any]]


class Gap(NamedTuple):
    """Between two tensors. `relative` is the norm of their difference over the larger of their norms."""

    differing: int
    elements: int
    largest: float
    relative: float


@dataclass
class Difference:
    settings: Pairs
    code: Pairs
    environment: Pairs
    steps: tuple[int, int]  # That each has finished.
    parts_at: int | None  # The first step that both have taken with other results.
    values: Pairs  # Those that differ at that step.
    bundle_steps: tuple[int, int] | None = None  # Of the bundles that were compared.
    tensors: dict[str, Gap] = field(default_factory=dict)  # Those that differ, furthest apart first.
    state: Pairs = field(default_factory=dict)  # What else differs in the bundles.
    tensors_compared: int = 0

    @property
    def same_bits(self) -> bool:
        """Known to be so, which takes a bundle of each run's last step."""
        is_covered = self.steps[0] == self.steps[1] and self.bundle_steps == self.steps
        return is_covered and self.parts_at is None and not (self.tensors or self.state)


def diff(
    one: str | PathLike[str],
    other: str | PathLike[str],
    at: int | str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Difference:
    """Compares the bundles `at` a step, "last" or "best"; by default, the first that both have since they parted."""
    views = read(one, storage_options), read(other, storage_options)
    parts_at, values = _parting(*views)
    first, second = (_given(view) for view in views)
    # A module that only one has imported shows in the one that imports it.
    code = {name: pair for name, pair in _unequal(first["code"], second["code"]).items() if None not in pair}
    commits = [{"commit": given["environment"].pop("commit", None)} for given in (first, second)]
    found = Difference(
        _unequal(first["settings"], second["settings"]),
        _unequal(*commits) | code,
        _unequal(first["environment"], second["environment"]),
        (views[0].progress.step, views[1].progress.step),
        parts_at,
        values,
    )
    retry_after_pruning([view.path for view in views], lambda: _compare_bundles(views, at, found))
    return found


def _compare_bundles(views: tuple[RunView, RunView], at: int | str | None, found: Difference) -> None:
    if entries := _bundles(views, at, found.parts_at):
        from resumable.storage.bundle.compare import compare

        found.bundle_steps = entries[0].step, entries[1].step
        folders = [Checkpoints(view.path).path(entry) for view, entry in zip(views, entries, strict=True)]
        gaps, found.state, found.tensors_compared = compare(*folders)
        ranked = sorted(gaps.items(), key=lambda item: -math.inf if math.isnan(item[1][3]) else -item[1][3])
        found.tensors = {name: Gap(*gap) for name, gap in ranked}


def _given(view: RunView) -> dict[str, dict[str, Any]]:
    """As of the latest start, without the config's keys that change nothing, such as the run's own path."""
    latest: dict[str, Any] = next(reversed(view.starts), {})
    kept = ((key, item) for key, item in latest.get("settings", {}).items() if key not in latest.get("incidental", ()))
    settings = {name: value for key, item in kept for name, value in flatten(key, item).items()}
    return {"settings": settings, "code": latest.get("code", {}), "environment": dict(latest.get("environment", {}))}


def _unequal(one: Mapping[str, Any], other: Mapping[str, Any]) -> Pairs:
    return {key: (one.get(key), other.get(key)) for key in {**one, **other} if one.get(key) != other.get(key)}


def _parting(one: RunView, other: RunView) -> tuple[int | None, Pairs]:
    """Only what both have recorded counts, as one may validate more often."""
    for (step, ours), (their_step, theirs) in zip(_by_step(one), _by_step(other), strict=False):
        if step != their_step:
            raise ResumableError(
                f"A ledger lacks step {min(step, their_step):,}. `resumable verify` shows the damage.",
                kind="ledger_gap",
            )
        if ours != theirs and (tags := [tag for tag in ours if tag in theirs and ours[tag] != theirs[tag]]):
            ours, theirs = readable(ours), readable(theirs)
            return step, {tag: (ours[tag], theirs[tag]) for tag in tags}
    return None, {}


def _by_step(view: RunView) -> Iterator[tuple[int, dict[str, Any]]]:
    for step, records in itertools.groupby(Ledger(view.path).steps(), lambda record: record["step"]):
        values: dict[str, Any] = {}
        for record in records:
            values |= {name: record[name] for name in ("samples", "weight") if name in record} | record["values"]
        yield step, values


def _bundles(
    views: tuple[RunView, RunView], at: int | str | None, parts_at: int | None
) -> tuple[CheckpointId, CheckpointId] | None:
    catalogues = [Checkpoints(view.path) for view in views]
    if at is not None and at != "last":
        one, other = (c.find(at, view.progress.best_step) for c, view in zip(catalogues, views, strict=True))
        return one, other
    ours, theirs = (
        {entry.step: entry for entry in reversed(c.readable()) if entry in c.committed()} for c in catalogues
    )
    if at == "last":
        return (ours[max(ours)], theirs[max(theirs)]) if ours and theirs else None
    common = ours.keys() & theirs.keys()
    step = min((step for step in common if parts_at and step >= parts_at), default=max(common, default=None))
    return None if step is None else (ours[step], theirs[step])
