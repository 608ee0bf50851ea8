"""`rs.diff`: how two runs differ in what they were given, at which step they part, and in which tensors."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from resumable.errors import ResumableError
from resumable.history.checkpoints import Checkpoints, retry_after_pruning
from resumable.history.ledger import Ledger, readable
from resumable.history.run_view import RunView, read
from resumable.history.step_cursor import steps_side_by_side
from resumable.storage.bundle.index import CheckpointId
from resumable.tools.inputs import Inputs, Pairs


class Gap(NamedTuple):
    """How far apart two tensors of the same shape are.

    Args:
        differing: How many elements differ in any bit.
        elements: How many elements each tensor has.
        largest: The largest absolute difference between two elements.
        relative: The norm of the tensors' difference, divided by the larger of their norms.
    """

    differing: int
    elements: int
    largest: float
    relative: float


@dataclass
class Difference:
    """What `rs.diff` found. See there for an example.

    The dicts hold only what differs. Apart from `tensors`, each maps a name to a pair: the value in the first run and
    the value in the second, with None for what a run lacks.

    Args:
        settings: The settings that a resume compares, such as "optimizer.lr", as of each run's latest start.
        code: The git commit, and the hashes of source files that both runs have imported.
        environment: Versions, hardware, ranks, threads and engine.
        steps: How many steps each run has finished.
        parts_at: The first step that both runs have taken with different results, or None if there is none.
        values: The metrics that differ at the step `parts_at`.
        bundle_steps: The steps of the two checkpoints that were compared, or None if there were none to compare.
        tensors: A `Gap` for each tensor that differs between these checkpoints, furthest apart first.
        state: What else differs between these checkpoints, such as counters and learning rates.
        tensors_compared: How many tensors were compared.
    """

    settings: Pairs
    code: Pairs
    environment: Pairs
    steps: tuple[int, int]
    parts_at: int | None
    values: Pairs
    bundle_steps: tuple[int, int] | None = None
    tensors: dict[str, Gap] = field(default_factory=dict)
    state: Pairs = field(default_factory=dict)
    tensors_compared: int = 0

    @property
    def same_bits(self) -> bool:
        """Whether the runs are known to have the same history and state. That takes a checkpoint of each last step."""
        ends_were_compared = self.steps[0] == self.steps[1] and self.bundle_steps == self.steps
        return ends_were_compared and self.parts_at is None and not self.tensors and not self.state


def diff(
    one: str | PathLike[str],
    other: str | PathLike[str],
    at: int | str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Difference:
    """Compare two runs: their settings, code and environment, their metrics step by step, and a checkpoint of each.

    Either run may still be going. Only one pair of tensors is in memory at a time.

    Args:
        one: The first run's folder or URL.
        other: The second run's folder or URL.
        at: Which checkpoints to compare: a step, a checkpoint's name, or each run's "last" or "best". By default it
            is the first step that both runs keep since they parted, or else the last step that both keep.
        storage_options: For URLs, the options of their fsspec file system, such as an endpoint.

    Returns:
        All that differs. Its `same_bits` says whether the runs came to the same result.

    Raises:
        ResumableError: A folder holds no run, a run has no checkpoint `at`, or a run's files are damaged.

    Example:
        >>> def train(folder, lr):
        ...     with rs.Run(folder, seed=1, verbose=False) as run:
        ...         run.fit(
        ...             nn.Linear(2, 1),
        ...             lambda model, batch: model(batch).square().mean(),
        ...             optimizer=lambda model: torch.optim.SGD(model.parameters(), lr=lr),
        ...             train=rs.Loader(torch.randn(8, 2), batch_size=4),
        ...             epochs=1,
        ...         )
        >>> train("runs/fast", lr=0.1)
        >>> train("runs/slow", lr=0.01)
        >>> found = rs.diff("runs/fast", "runs/slow")
        >>> found.settings
        {'optimizer.lr': (0.1, 0.01)}
        >>> found.same_bits, found.parts_at, sorted(found.tensors)
        (False, 1, ['model bias', 'model weight'])
    """
    first = read(one, storage_options)
    second = read(other, storage_options)
    parts_at, values = _first_differing_step(first, second)
    first_inputs = _latest_inputs(first)
    second_inputs = _latest_inputs(second)
    difference = Difference(
        settings=first_inputs.unequal_settings(second_inputs),
        code=first_inputs.unequal_code(second_inputs),
        environment=first_inputs.unequal_environment(second_inputs),
        steps=(first.progress.step, second.progress.step),
        parts_at=parts_at,
        values=values,
    )
    retry_after_pruning([first.path, second.path], lambda: _compare_checkpoints(first, second, at, difference))
    return difference


def _latest_inputs(run: RunView) -> Inputs:
    starts = run.starts
    return Inputs.of(starts[-1] if starts else {})


def _first_differing_step(first: RunView, second: RunView) -> tuple[int | None, Pairs]:
    """The first step at which the ledgers differ, and the values that do."""
    both_ledgers = steps_side_by_side(Ledger(first.path), Ledger(second.path))
    for (step, first_values), (second_step, second_values) in both_ledgers:
        if step != second_step:
            damaged = first if step > second_step else second
            raise ResumableError(
                f"The ledger of {damaged.path} lacks step {min(step, second_step):,}, so the histories cannot be "
                "compared. `resumable verify` shows the damage.",
                kind="ledger_gap",
            )
        if first_values == second_values:
            continue
        # Only what both have recorded counts, as one may validate more often.
        tags = [tag for tag in first_values if tag in second_values and first_values[tag] != second_values[tag]]
        if tags:
            first_numbers = readable(first_values)
            second_numbers = readable(second_values)
            return step, {tag: (first_numbers[tag], second_numbers[tag]) for tag in tags}
    return None, {}


def _compare_checkpoints(first: RunView, second: RunView, at: int | str | None, difference: Difference) -> None:
    """Fill in the fields of `difference` that come from checkpoints."""
    chosen = _choose_checkpoints(first, second, at, difference.parts_at)
    if chosen is None:
        return
    first_checkpoint, second_checkpoint = chosen
    first_folder = Checkpoints(first.path).path(first_checkpoint)
    second_folder = Checkpoints(second.path).path(second_checkpoint)
    difference.bundle_steps = (first_checkpoint.step, second_checkpoint.step)
    difference.tensors, difference.state, difference.tensors_compared = compare_checkpoints(first_folder, second_folder)


def compare_checkpoints(one: Path, other: Path) -> tuple[dict[str, Gap], Pairs, int]:
    """Return the `tensors`, `state` and `tensors_compared` of a `Difference`, for checkpoints in `one` and `other`."""
    from resumable.storage.bundle.compare import compare  # It imports NumPy.

    figures, state, tensors_compared = compare(one, other)
    return _furthest_first({name: Gap(*gap) for name, gap in figures.items()}), state, tensors_compared


def _furthest_first(gaps: dict[str, Gap]) -> dict[str, Gap]:
    def distance(name: str) -> float:
        relative = gaps[name].relative
        return math.inf if math.isnan(relative) else relative

    return {name: gaps[name] for name in sorted(gaps, key=distance, reverse=True)}


def _choose_checkpoints(
    first: RunView, second: RunView, at: int | str | None, parts_at: int | None
) -> tuple[CheckpointId, CheckpointId] | None:
    if at is not None and at != "last":
        return _find_checkpoint(first, at), _find_checkpoint(second, at)

    first_kept = _checkpoints_by_step(first)
    second_kept = _checkpoints_by_step(second)
    if at == "last":
        if not first_kept or not second_kept:
            return None
        return first_kept[max(first_kept)], second_kept[max(second_kept)]

    common_steps = first_kept.keys() & second_kept.keys()
    if not common_steps:
        return None
    since_parting = [step for step in common_steps if parts_at and step >= parts_at]
    step = min(since_parting) if since_parting else max(common_steps)
    return first_kept[step], second_kept[step]


def _find_checkpoint(run: RunView, at: int | str) -> CheckpointId:
    return Checkpoints(run.path).find(at, run.progress.best_step)


def _checkpoints_by_step(run: RunView) -> dict[int, CheckpointId]:
    """Of two checkpoints of one step, the newer."""
    checkpoints = Checkpoints(run.path)
    oldest_first = reversed(checkpoints.readable())
    committed = set(checkpoints.committed())
    return {checkpoint.step: checkpoint for checkpoint in oldest_first if checkpoint in committed}
