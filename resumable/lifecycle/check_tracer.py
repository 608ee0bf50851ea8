"""The side of `resumable check` that runs inside the user's script: it traces each step, and kills on cue."""

import json
import os
import signal
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from resumable.history.progress import Progress
from resumable.lifecycle.check_plan import VARIABLE
from resumable.storage.bundle.state_tree import digest

if TYPE_CHECKING:
    from resumable.data.indexed_source import Share
    from resumable.training.parts import Parts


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
