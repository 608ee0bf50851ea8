"""A resume replays the steps after its bundle. Comparing them with their first run is a proof that costs nothing."""

import array
import functools
import itertools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import xxhash

from resumable.distributed.environment import rounds_alike
from resumable.history.ledger import Ledger


def step_fingerprint(values: Mapping[str, float]) -> str:
    """Losses and gradient norms depend on every weight and sample. Other values may be timings that the user logs."""
    own = [values[tag] for tag in _telling(tuple(values))]
    # NaN has many spellings, which processors choose between.
    return xxhash.xxh32_hexdigest(array.array("d", [math.inf if math.isnan(value) else value for value in own]))


@functools.lru_cache(16)
def _telling(tags: tuple[str, ...]) -> list[str]:
    return sorted(tag for tag in tags if tag.startswith("train/") and tag.endswith(("/loss", "/grad_norm", "/lr")))


def recorded_fingerprints(run: Path, parent: int, step: int, description: Mapping[str, Any]) -> dict[int, str]:
    """Of the steps after `step`, from the starts that had the same state then and ran under the same conditions."""
    ledger, found = Ledger(run), dict[int, str]()
    for start in ledger.starts:
        opening = ledger.opening(start) if start >= parent else None
        if not opening or (start > parent and (opening["parent"], opening["progress"]["step"]) != (parent, step)):
            continue
        if opening["settings"] == description["settings"] and rounds_alike(
            opening.get("environment", {}), description["environment"]
        ):
            records = (record for record in ledger.backwards(start) if record["kind"] == "step")
            later = itertools.takewhile(lambda record: record["step"] > step, records)
            found |= {record["step"]: record["fingerprint"] for record in later if "fingerprint" in record}
    return found
