"""The comparison that comes before a resume: is this still the run that was saved?"""

import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field

from resumable.data.source import BatchSource
from resumable.distributed import environment, launcher_link, source_code
from resumable.distributed.process_group import World
from resumable.history.progress import Progress
from resumable.history.writer import StartFacts
from resumable.lifecycle.checkpoint_info import RunDescription
from resumable.lifecycle.find_checkpoint import Origin
from resumable.lifecycle.launch import Launch
from resumable.lifecycle.options import RunPlan
from resumable.lifecycle.run_state import RunState, require_same_on_all_ranks, saved_progress
from resumable.storage.bundle.index import CheckpointId
from resumable.storage.bundle.retention import Retention
from resumable.storage.plain_values import Settings, plain_value

_FILES_SHOWN = 10
# After a change to one of these, the next batch is bound to be another one.
_REORDERING = ("seed", "seeds", "train", "micro_batches", "ranks")


@dataclass
class ResumeReport:
    """What a start has found.

    Args:
        is_resumed: Whether it goes on from a checkpoint.
        changes: A description of each intended change, by key.
        notes: For the user.
    """

    is_resumed: bool
    changes: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def compare_start(launch: Launch, plan: RunPlan, state: RunState, world: World) -> tuple[Settings, dict[str, str]]:
    """Refuse a start that would change the experiment unasked. Every rank calls it.

    Args:
        launch: The start's own settings, and what the run's folder holds.
        plan: The client's limits and options.
        state: The providers, which know of differences that settings do not show.
        world: The ranks.

    Returns:
        This start's settings, and a description of each intended change, by key.
    """
    launcher_link.require_same_bits_on_any_ranks(plan.is_rank_independent or launch.settings.permission.covers("ranks"))
    saving = plan.saving
    launch.settings.learn_options(
        {**plan.option_values, "save_every": [saving.save_every], "log_every": [saving.log_every]}
    )
    settings = launch.settings.values | launch.settings.from_user(plan.settings) | state.settings()
    settings |= {"monitor": plan.scoring.monitor, "mode": plan.scoring.mode}
    options = plain_value(plan.limits) | plain_value(plan.saving) | plain_value(plan.scoring)
    require_same_on_all_ranks(settings | options, world)
    if not launch.origin.past:
        return settings, {}

    changes = world.on_first(lambda: _intended_changes(launch, settings, state))
    if changes and launch.origin.request and not launch.origin.goes_back:
        # `resume=` names the checkpoint that it did last time, but under other settings, so this is no mere requeue.
        launch.go_back_again()
        changes = world.on_first(lambda: _intended_changes(launch, settings, state))
    return settings, changes


def _intended_changes(launch: Launch, settings: Settings, state: RunState) -> dict[str, str]:
    checkpoint = launch.origin.checkpoint
    saved = dict(launch.origin.settings)
    present = dict(settings)
    progress = saved_progress(checkpoint) if checkpoint else Progress()
    if not (progress.best_step or progress.stale_validations):
        # Nothing depends on them yet, so a misspelt one can be fixed.
        saved["monitor"] = present["monitor"]
        saved["mode"] = present["mode"]
    if ("validate_every" in saved) != ("validate_every" in present):  # Early stopping was added or removed.
        saved.pop("validate_every", None)
        present.pop("validate_every", None)
    return state.compare(saved, present, checkpoint, launch.settings)


def compare_next_batch(launch: Launch, source: BatchSource, changes: dict[str, str], world: World) -> dict[str, str]:
    """Refuse a start whose next batch is not the one that the checkpoint expects. Every rank calls it.

    Args:
        launch: What the run's folder holds, and whether other data is intended.
        source: The training data, restored.
        changes: Those found so far.
        world: The ranks.

    Returns:
        A description of the change, if there is an intended one.
    """
    origin = launch.origin
    if not source.has_same_past():
        change = {
            "data": "the sampler now begins this epoch with other samples, so the rest of it would repeat some and "
            "lose others. Its order may depend on the batch size, which can then change only at an epoch's end"
        }
        world.together(lambda: launch.settings.permission.require(change))
        return change
    saved = origin.past.get("next_batch")
    is_reordered = any(key.partition(".")[0] in _REORDERING or key == "data.samples" for key in changes)
    if not saved or is_reordered:
        return {}
    # A validation that is owed at an epoch's end must still see that epoch.
    may_begin_epoch = source.position.cur_step > 0 or not origin.past.get("owes_validation")
    if world.on_first(lambda: source.is_next(saved, may_begin_epoch)):
        return {}
    change = {
        "data": f"the first batch of step {origin.past['step'] + 1} is not what it was when the run was saved. The "
        "data, its order or its vocabulary has changed, the loop changes the data set, or it keeps state of its own "
        "from one sample to the next"
    }
    world.together(lambda: launch.settings.permission.require(change))
    return change


def describe_start(
    launch: Launch,
    plan: RunPlan,
    settings: Settings,
    changes: dict[str, str],
    retention: Retention,
    state: RunState,
    world: World,
) -> StartFacts:
    """Gather what the history says of a start that has been accepted.

    Args:
        launch: What the run's folder holds.
        plan: The client's options and notes.
        settings: This start's.
        changes: The intended ones.
        retention: Which checkpoints it keeps.
        state: The providers, restored.
        world: The ranks.
    """
    origin = launch.origin
    where = environment.describe(
        world, plan.engine, plan.is_rank_independent, launch.options.deterministic is not False
    )
    code = source_code.code() if world.rank == 0 else {}
    notes = [*origin.notes, *plan.notes, *launch.settings.seed_notes(is_first_start=not origin.past)]
    notes += [f"As intended, {change}." for change in changes.values()]
    if origin.checkpoint:
        notes += environment.differences(origin.past["environment"], where)
    notes += environment.notes(where)
    notes += notes_on_code(origin, code)
    identity = None if origin.goes_back else origin.past.get("identity")
    description = RunDescription(
        settings=settings,
        environment=where,
        incidental=launch.settings.incidental,
        retention={"last": retention.last, "best": retention.best},
        request=origin.request,
        folder=launch.settings.redactor.text(launch.spelled_path),
        identity=identity or uuid.uuid4().hex,
    )
    return StartFacts(
        number=origin.start,
        parent=CheckpointId(origin.past["start"], origin.past["step"]) if origin.checkpoint else None,
        goes_back=origin.goes_back,
        is_unchanged=not changes,
        may_sum_otherwise=environment.may_sum_otherwise(origin.past.get("environment", {}), where),
        notes=[launch.settings.redactor.text(note) for note in notes],
        description={**description, **state.describe()},
        code=code,
    )


def describe_rollback(before: StartFacts, origin: Origin, cause: str) -> StartFacts:
    """The facts of a start with which the process of the one `before` goes back to its `origin`, for a `cause`."""
    return before._replace(
        number=origin.start,
        parent=CheckpointId(origin.past["start"], origin.past["step"]),
        goes_back=True,
        is_unchanged=True,
        notes=[f"{cause.capitalize()}."],
        description={**before.description, "identity": uuid.uuid4().hex},
    )


def notes_on_code(origin: Origin, code: Mapping[str, str]) -> list[str]:
    """Name the source files in `code` that have been edited since the checkpoint in `origin` was saved."""
    files = source_code.edited_files(origin.code, dict(code))
    if not files:
        return []
    more = f", and {len(files) - _FILES_SHOWN} more" if len(files) > _FILES_SHOWN else ""
    return [
        f"The code has been edited since the run was saved: {', '.join(files[:_FILES_SHOWN])}{more}. "
        "The run is exact only if it still does the same."
    ]
