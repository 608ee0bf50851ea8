"""Where a run's wall time has gone, from its first launch until now."""

import os
import time
from pathlib import Path
from typing import NamedTuple

from resumable.history.ledger import Ledger, Record
from resumable.history.progress import Progress


class WallTime(NamedTuple):
    """Seconds, by what they were spent on.

    Args:
        useful_steps: Computing the steps and validations that the run has kept.
        repeated_steps: Computing those that a kill or a rollback has undone.
        waiting_for_data: In steps of both kinds.
        saves: While training stood still for one.
        start_up: From each launch to its first step.
        down: Between the end of one start and the launch of the next.
        other: Such as a step that has failed or hung.
    """

    useful_steps: float
    repeated_steps: float
    waiting_for_data: float
    saves: float
    start_up: float
    down: float
    other: float


def wall_time(ledger: Ledger) -> WallTime:
    """Add up the starts in a `ledger`. Of one that was killed, the last second or so counts as time down."""
    computing = waiting = saves = start_up = down = other = 0.0
    last_end = 0.0
    for start in ledger.starts:
        if not (opening := ledger.opening(start)):
            continue
        began: float = opening["time"]
        launched: float = opening.get("launched", began)
        launched = min(began, max(launched, last_end))  # A process may hold many starts.
        down += launched - (last_end or launched)
        start_up += began - launched

        in_steps = _seconds_of_steps(ledger, start, opening)
        spent: Record = next((each["spent"] for each in ledger.backwards(start, b'"spent"') if "spent" in each), {})
        waiting += spent.get("waiting", 0.0)
        saves += spent.get("saves", 0.0)
        computing += in_steps
        accounted = began + in_steps + spent.get("saves", 0.0)
        ending = ledger.ending(start)
        last_end = max(accounted, spent.get("until", began), ending["time"] if ending else began)
        other += last_end - accounted

    kept = min(ledger.progress().seconds, computing)
    busy_share = 1 - waiting / computing if computing else 1.0
    return WallTime(kept * busy_share, (computing - kept) * busy_share, waiting, saves, start_up, max(down, 0), other)


def _seconds_of_steps(ledger: Ledger, start: int, opening: Record) -> float:
    if opening.get("succeeds"):  # It has only written down the steps of the start before.
        return 0.0
    for record in ledger.backwards(start):
        if "progress" in record or record["kind"] == "step":
            at_end = record["seconds"] if record["kind"] == "step" else Progress(**record["progress"]).seconds
            return max(0.0, at_end - opening["progress"]["seconds"])
    return 0.0


def launch_time() -> float:
    """When this process began, in seconds since 1970. Where there is no /proc to say so, it is now."""
    try:
        _, _, after_name = Path("/proc/self/stat").read_bytes().rpartition(b")")
    except OSError:
        return time.time()
    since_boot = int(after_name.split()[19]) / os.sysconf("SC_CLK_TCK")
    return time.time() - (time.clock_gettime(time.CLOCK_BOOTTIME) - since_boot)
