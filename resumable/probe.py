"""The side of `resumable check` that runs inside the user's script: it traces each step, and kills on cue."""

import json
import os
import signal
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from resumable.bundle import digest
from resumable.errors import ResumableError
from resumable.progress import Progress
from resumable.storage import is_remote

if TYPE_CHECKING:
    from resumable.feed import Share
    from resumable.parts import Parts

VARIABLE = "RESUMABLE_CHECK"
BY_CHECK = "the check has seen enough"


def instructions(folder: Path, steps: int, saves: list[int]) -> dict[str, str]:
    """The environment for a run of `steps` whose nth start saves step `saves[n]`, and is killed one step later."""
    return {VARIABLE: json.dumps({"folder": str(folder), "steps": steps, "saves": saves})}


def is_checking(run: Path) -> bool:
    if VARIABLE not in os.environ:
        return False
    if is_remote(run) or not run.resolve().is_relative_to(json.loads(os.environ[VARIABLE])["folder"]):
        raise ResumableError(
            f"The check uses scratch folders, but the script's run is in {run}. Pass it {{out}}.",
            kind="check_ignores_out",
        )
    return True


class Probe:
    def __init__(self, parts: "Parts", start: int) -> None:
        plan = json.loads(os.environ[VARIABLE])
        self._parts, self._start, self._folder, self.last_step = parts, start, Path(plan["folder"]), plan["steps"]
        self.save_step = plan["saves"][start - 1] if start <= len(plan["saves"]) else None
        self._seen: dict[str, str] = {}

    def see(self, share: "Share", values: Mapping[str, float]) -> None:
        self._seen = {"batch": digest(share.fingerprints()), **_spelled(values)}

    def note(self, progress: Progress, scores: Mapping[str, float]) -> None:
        """The state between two steps, with what has been seen of the step before. Every rank calls it."""
        hashes, rank = self._seen | _spelled(scores), self._parts.world.rank
        for name, part in self._parts.state(progress).items():
            if name == "ranks":
                hashes |= {key: digest(item) for key, item in part[str(rank)].items()}
            elif isinstance(part, dict) and not name.startswith("tracked."):
                hashes |= {f"{name} {key}": digest(item) for key, item in part.items()}
            else:
                hashes[name] = digest(part)
        place = {"start": self._start, "rank": rank, "step": progress.step, "epoch": progress.epoch}
        with (self._folder / f"trace-{rank}.jsonl").open("a") as file:
            print(json.dumps({**place, "begins": not self._seen, "parts": hashes}), file=file)

    def kill_if_due(self, step: int, finish_saving: Callable[[], None]) -> None:
        if self.save_step is not None and step > self.save_step:
            finish_saving()
            os.kill(os.getpid(), signal.SIGKILL)

    def finish(self) -> None:
        (self._folder / "finished").touch()


def _spelled(values: Mapping[str, float]) -> dict[str, str]:
    return {f"value {tag}": repr(value) for tag, value in values.items()}
