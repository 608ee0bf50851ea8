"""Confounds: differences between runs that nobody asked for, and that a comparison would put down to the variant."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from resumable.storage.plain_values import Settings
from resumable.tools.study.results import Result

# Keys of a batch plan, as the notes name them.
_STEP_COUNT = "the number of steps"
_ORDER_SEED = "seeds.order"
_FORK_STEP = "the step of the fork"

_DATA_PREFIXES = ("train.", "data.", "micro_batches")  # Of the settings that decide which samples make a step.
_LENGTH_OPTION = re.compile(r"epochs|^(max_|total_)?steps$")
_ENVIRONMENT_KEYS = ("torch", "device", "threads")
_FILES_SHOWN = 4


def find_confounds(results: list[Result]) -> list[str]:
    """A note for each confound.

    Args:
        results: Every run, with the baseline's first.
    """
    begun = [result for result in results if result.starts]
    return [*_run_notes(begun), *_environment_notes(begun), *_code_notes(begun)]


def _run_notes(results: list[Result]) -> list[str]:
    """Compare each run with the first of its variant and with the baseline's. Seeds with one finding share a note."""
    first_by_variant: dict[str, Result] = {}
    baseline_by_seed: dict[str, Result] = {}
    for result in results:
        first_by_variant.setdefault(result.variant, result)
        if result.variant == results[0].variant:
            baseline_by_seed.setdefault(result.seed, result)

    seeds_by_finding: dict[tuple[str, str], list[str]] = defaultdict(list)
    for result in results:
        baseline = baseline_by_seed.get(result.seed, results[0])
        for finding in _findings(result, first_by_variant[result.variant], baseline):
            seeds_by_finding[result.variant, finding].append(result.seed)
    return [f"{variant} (seed {', '.join(seeds)}) {finding}." for (variant, finding), seeds in seeds_by_finding.items()]


def _findings(result: Result, first_of_variant: Result, baseline: Result) -> Iterator[str]:
    for contrast in _recipe_contrasts(result, first_of_variant):
        yield f"is not like its seed {first_of_variant.seed}: {contrast}"
    if result.variant != baseline.variant:
        for contrast in _unasked_plan_contrasts(result, baseline):
            yield f"has another batch plan than {baseline.variant}, unasked: {contrast}"

    same_parent_path = result.parent.get("path") == baseline.parent.get("path")
    if same_parent_path and result.parent.get("identity") != baseline.parent.get("identity"):
        yield f"has another past than {baseline.variant}: {result.parent['path']} was remade between their forks"
    if result.is_finished and result.progress.step == result.parent.get("step"):
        yield "took no step after its fork, so its result is its parent's"
    if result.starts_with_note("NOT EXACT"):
        yield "did not resume exactly; `resumable status` says where"


def _environment_notes(results: list[Result]) -> Iterator[str]:
    environments = [result.last_start.get("environment", {}) for result in results]
    for key in _ENVIRONMENT_KEYS:
        distinct_values = dict.fromkeys(str(environment.get(key)) for environment in environments)
        if len(distinct_values) > 1:
            yield f"The runs differ in their {key}: {', '.join(distinct_values)}."


def _code_notes(results: list[Result]) -> Iterator[str]:
    hashes_by_file: dict[str, set[str]] = defaultdict(set)
    for result in results:
        for name, digest in result.last_start.get("code", {}).items():
            hashes_by_file[name].add(digest)
    edited = sorted(name for name, hashes in hashes_by_file.items() if len(hashes) > 1)
    if not edited:
        return
    listed = ", ".join(edited[:_FILES_SHOWN])
    if len(edited) > _FILES_SHOWN:
        listed += f", and {len(edited) - _FILES_SHOWN} more"
    yield f"The runs differ in their code: {listed}."


def _recipe_contrasts(result: Result, first_of_variant: Result) -> list[str]:
    """How two runs of one variant differ, as when a script's default was edited before more seeds were added."""
    ours = result.recipe | {_STEP_COUNT: result.last_start.get("total_steps")}
    theirs = first_of_variant.recipe | {_STEP_COUNT: first_of_variant.last_start.get("total_steps")}
    return [_contrast(key, ours, theirs) for key in _differing_keys(ours, theirs)]


def _unasked_plan_contrasts(result: Result, baseline: Result) -> Iterator[str]:
    """How a run's batches differ from the baseline's, apart from what the user seems to have varied on purpose."""
    varied = _differing_keys(result.user_settings, baseline.user_settings)
    varied_values = {(result.user_settings.get(name), baseline.user_settings.get(name)) for name in varied}
    varied_names = {_short_name(name) for name in varied}
    if "seed" in varied_names:
        varied_names.add("order")

    ours = _batch_plan(result)
    theirs = _batch_plan(baseline)
    differing = _differing_keys(ours, theirs)
    if result.seed != baseline.seed and _ORDER_SEED in differing:  # Another seed is meant to give another order.
        differing.remove(_ORDER_SEED)
    # Other batches or other data bring another length with them, and are flagged themselves if need be.
    data_differs = any(key.startswith(_DATA_PREFIXES) for key in differing)
    length_was_varied = any(_LENGTH_OPTION.search(name) for name in varied_names)

    for key in differing:
        # A setting counts as asked for if a varied option has its name, or its two values.
        values = (json.dumps(ours.get(key)), json.dumps(theirs.get(key)))
        if _short_name(key) in varied_names or values in varied_values:
            continue
        if key == _STEP_COUNT and (data_differs or length_was_varied):
            continue
        yield _contrast(key, ours, theirs)


def _batch_plan(result: Result) -> Settings:
    """All that decides which samples a run sees at which step."""
    settings = result.settings
    plan = {key: value for key, value in settings.items() if key.startswith(_DATA_PREFIXES)}
    order_seed = plan.pop("train.seed", None)  # A sampler's own seed takes the place of the run's.
    if order_seed is None:
        order_seed = settings.get(_ORDER_SEED, settings.get("seed"))
    plan[_ORDER_SEED] = order_seed
    plan[_STEP_COUNT] = result.last_start.get("total_steps")
    plan[_FORK_STEP] = result.parent.get("step")
    return plan


def _differing_keys(ours: dict[str, Any], theirs: dict[str, Any]) -> list[str]:
    return [key for key in ours | theirs if ours.get(key) != theirs.get(key)]


def _short_name(name: str) -> str:
    """The same for a setting and its option: "batch_size" for both "train.batch_size" and "batch-size"."""
    return name.rpartition(".")[2].replace("-", "_")


def _contrast(key: str, ours: Settings, theirs: Settings) -> str:
    if isinstance(ours.get(key), dict | list) or isinstance(theirs.get(key), dict | list):
        return f"{key} differs"
    return f"{key} is {ours.get(key)!r}, not {theirs.get(key)!r}"
