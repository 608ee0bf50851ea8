"""Differences between runs that nobody asked for, and that a comparison would put down to the variant."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from resumable.storage.plain_values import Settings
from resumable.tools.study.results import FINISHED, Result

_STEPS, _ORDER, _FORK = "the number of steps", "seeds.order", "the step of the fork"
_ENVIRONMENT = ("torch", "device", "threads")
_NAMES_SHOWN = 4


def unasked_differences(results: list[Result]) -> list[str]:
    begun = [result for result in results if result.starts]
    baseline = {result.seed: result for result in reversed(begun) if result.variant == begun[0].variant}
    first_of = {result.variant: result for result in reversed(begun)}
    seeds: dict[tuple[str, str], list[str]] = defaultdict(list)
    for result in begun:
        first = first_of[result.variant]
        for text in _within_variant(result, first):
            seeds[result.variant, f"is not like its seed {first.seed}: {text}"].append(result.seed)
        base = baseline.get(result.seed, begun[0])
        if result.variant != base.variant:
            for text in _between_variants(result, base):
                seeds[result.variant, f"has another batch plan than {base.variant}, unasked: {text}"].append(
                    result.seed
                )
        if result.parent.get("path") == base.parent.get("path") and result.parent.get("identity") != base.parent.get(
            "identity"
        ):
            text = f"has another past than {base.variant}: {result.parent['path']} was remade between their forks"
            seeds[result.variant, text].append(result.seed)
        if result.state in FINISHED and result.progress.step == result.parent.get("step"):
            seeds[result.variant, "took no step after its fork, so its result is its parent's"].append(result.seed)
        if any(note.startswith("NOT EXACT") for start in result.starts for note in start["notes"]):
            seeds[result.variant, "did not resume exactly; `resumable status` says where"].append(result.seed)
    notes = [f"{variant} (seed {', '.join(found)}) {text}." for (variant, text), found in seeds.items()]
    for key in _ENVIRONMENT:
        values = dict.fromkeys(str(result.start.get("environment", {}).get(key)) for result in begun)
        if len(values) > 1:
            notes.append(f"The runs differ in their {key}: {', '.join(values)}.")
    hashes = {item for result in begun for item in result.start.get("code", {}).items()}
    if edited := sorted(name for name, count in Counter(name for name, _ in hashes).items() if count > 1):
        more = f", and {len(edited) - _NAMES_SHOWN} more" * (len(edited) > _NAMES_SHOWN)
        notes.append(f"The runs differ in their code: {', '.join(edited[:_NAMES_SHOWN])}{more}.")
    return notes


def _plan(result: Result) -> Settings:
    settings = result.settings
    plan = {key: value for key, value in settings.items() if key.startswith(("train.", "data.", "micro_batches"))}
    # A sampler's own seed takes the place of the run's.
    own, runs = plan.pop("train.seed", None), settings.get(_ORDER, settings.get("seed"))
    plan[_ORDER] = runs if own is None else own
    return plan | {_STEPS: result.start.get("total_steps"), _FORK: result.parent.get("step")}


def _within_variant(result: Result, first: Result) -> list[str]:
    """As when a script's default was edited before more seeds were added."""
    ours, theirs = (each.recipe | {_STEPS: each.start.get("total_steps")} for each in (result, first))
    return [_contrast(key, ours, theirs) for key in _differing(ours, theirs)]


def _between_variants(result: Result, base: Result) -> Iterator[str]:
    ours, theirs = _plan(result), _plan(base)
    varied = _differing(result.asked, base.asked)
    names = {_last_part(name) for name in varied}
    names |= {"order"} if "seed" in names else set()
    values = {(result.asked.get(name), base.asked.get(name)) for name in varied}
    differing = [key for key in _differing(ours, theirs) if key != _ORDER or result.seed == base.seed]
    for key in differing:
        if _last_part(key) in names or (json.dumps(ours.get(key)), json.dumps(theirs.get(key))) in values:
            continue
        # Other batches or other data bring another length with them, and are flagged themselves if need be.
        follows = any(other.startswith(("train.", "data.", "micro_batches")) for other in differing)
        if key != _STEPS or not (follows or any(re.search(r"epochs|^(max_|total_)?steps$", name) for name in names)):
            yield _contrast(key, ours, theirs)


def _differing(ours: dict[str, Any], theirs: dict[str, Any]) -> list[str]:
    return [key for key in ours | theirs if ours.get(key) != theirs.get(key)]


def _last_part(name: str) -> str:
    return name.rpartition(".")[2].replace("-", "_")


def _contrast(key: str, ours: Settings, theirs: Settings) -> str:
    if isinstance(ours.get(key), dict | list) or isinstance(theirs.get(key), dict | list):
        return f"{key} differs"
    return f"{key} is {ours.get(key)!r}, not {theirs.get(key)!r}"
