"""The side of `resumable check` that runs inside the user's script: it traces each step, and kills on cue."""

import json
import os
import signal
from collections.abc import Callable, Mapping, Set
from pathlib import Path
from typing import Any

from resumable.data.source import StepBatches
from resumable.history.progress import Progress
from resumable.lifecycle.check_plan import BY_CHECK, VARIABLE
from resumable.lifecycle.stop_requests import SAVE, Action, Request
from resumable.storage.bundle.raw_reader import is_compared
from resumable.storage.bundle.state_tree import digest


class CheckTracer:
    """Writes a hash of every part of the state after each step, for the check to compare between runs.

    Args:
        start: This start's number, which says where the check wants it killed.
        rank: This process's rank.
        inexact_kernels: Holds, at any time, the kernels with no deterministic form that this process has run.
    """

    def __init__(self, start: int, rank: int, inexact_kernels: Set[str]) -> None:
        plan = json.loads(os.environ[VARIABLE])
        self._start = start
        self._rank = rank
        self._inexact_kernels = inexact_kernels
        self._folder = Path(plan["folder"])
        self._last_step = plan["steps"]
        self._save_step = plan["saves"][start - 1] if start <= len(plan["saves"]) else None
        self._of_last_step: dict[str, str] = {}

    def see_step(self, batches: StepBatches, values: Mapping[str, float]) -> None:
        """Note the `batches` that a step had, and the `values` that it gave."""
        self._of_last_step = {"batch": digest(batches.fingerprints()), **_spelled(values)}

    def trace(self, state: Mapping[str, Any], progress: Progress, scores: Mapping[str, float]) -> None:
        """Write down the run as it is between two steps.

        Args:
            state: This rank's part of a checkpoint.
            progress: Where the run is.
            scores: Of the present weights.
        """
        hashes = self._of_last_step | _spelled(scores)
        for name, part in state.items():
            if not is_compared(name):
                continue
            if name == "ranks":
                hashes |= {key: digest(item) for key, item in part[str(self._rank)].items() if is_compared(key)}
            elif isinstance(part, dict) and not name.startswith("tracked."):
                hashes |= {f"{name} {key}": digest(item) for key, item in part.items()}
            else:
                hashes[name] = digest(part)
        place = {"start": self._start, "rank": self._rank, "step": progress.step, "epoch": progress.epoch}
        record = {**place, "begins": not self._of_last_step, "parts": hashes, "kernels": sorted(self._inexact_kernels)}
        with (self._folder / f"trace-{self._rank}.jsonl").open("a") as file:
            print(json.dumps(record), file=file)

    def follow_plan(self, step: int, finish_saving: Callable[[], None]) -> set[Request]:
        """Do what the check wants after `step`: die once `finish_saving` has returned, or give the requests for it."""
        if self._save_step is not None and step > self._save_step:
            finish_saving()
            os.kill(os.getpid(), signal.SIGKILL)
        requests = set()
        if step == self._save_step:
            requests.add(SAVE)
        if step >= self._last_step:
            requests.add(Request(Action.PREEMPT, BY_CHECK))
        return requests

    def finish(self) -> None:
        """Tell the check that the script has got to the end of its steps."""
        (self._folder / "finished").touch()


def _spelled(values: Mapping[str, float]) -> dict[str, str]:
    return {f"value {tag}": repr(value) for tag, value in values.items()}
