"""Checks that a resume is exact, at no cost: the steps that it replays must match their first run in the ledger."""

import array
import functools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import xxhash

from resumable.distributed.environment import rounds_alike
from resumable.history.ledger import Ledger, Record


def step_fingerprint(values: Mapping[str, float]) -> str:
    """Hash a step's losses, gradient norms and learning rates.

    The first two depend on every weight and sample. Other values are left out, as they may be timings that the user
    logs.

    Args:
        values: The step's metrics by tag.
    """
    numbers = [values[tag] for tag in _hashed_tags(tuple(values))]
    # NaN has many bit patterns, which processors choose between.
    numbers = [math.inf if math.isnan(number) else number for number in numbers]
    return xxhash.xxh32_hexdigest(array.array("d", numbers))


@functools.lru_cache(16)
def _hashed_tags(tags: tuple[str, ...]) -> list[str]:
    return sorted(tag for tag in tags if tag.startswith("train/") and tag.endswith(("/loss", "/grad_norm", "/lr")))


def recorded_fingerprints(run: Path, parent: int, step: int, description: Mapping[str, Any]) -> dict[int, str]:
    """Return the fingerprints that a resume should reproduce, by step.

    They come from the earlier starts that went on from the same state, under the same conditions.

    Args:
        run: The run's folder.
        parent: The start that saved the checkpoint which is resumed from.
        step: That checkpoint's step. Only later steps are returned.
        description: The new start's "settings" and "environment".
    """
    ledger = Ledger(run)
    fingerprints: dict[int, str] = {}
    for start in ledger.starts:
        if start < parent:
            continue
        opening = ledger.opening(start)
        if opening is None:
            continue
        resumed_from_it = opening["parent"] == parent and opening["progress"]["step"] == step
        had_same_state = start == parent or resumed_from_it
        if had_same_state and _has_same_conditions(opening, description):
            fingerprints |= _fingerprints_after(ledger, start, step)
    return fingerprints


def _has_same_conditions(opening: Record, description: Mapping[str, Any]) -> bool:
    if opening["settings"] != description["settings"]:
        return False
    return rounds_alike(opening.get("environment", {}), description["environment"])


def _fingerprints_after(ledger: Ledger, start: int, step: int) -> dict[int, str]:
    fingerprints = {}
    for record in ledger.backwards(start):
        if record["kind"] != "step":
            continue
        if record["step"] <= step:
            break
        if "fingerprint" in record:
            fingerprints[record["step"]] = record["fingerprint"]
    return fingerprints
