"""What `resumable reproduce` and the script that it runs tell each other, through files in a scratch folder."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from resumable.errors import ResumableError
from resumable.storage.files import is_remote

_VARIABLE = "RESUMABLE_REPRODUCE"


class Plan(NamedTuple):
    """What one launch of the script is to do.

    Args:
        original: The run that is reproduced, which must stay as it is.
        launch: Which launch this is, from 1.
        last_step: The step at which to save and exit.
        stops_before_validation: Whether to do so before that step's validation, as the original had.
        first_start: The original's first start record, for a script that has no checkpoint to go on from.
        data_checksums: By step, the original's.
    """

    original: str
    launch: int
    last_step: int
    stops_before_validation: bool
    first_start: dict[str, Any]
    data_checksums: dict[str, str]


class Scratch:
    """The folder in which a run is reproduced.

    Args:
        folder: Its absolute path, without links.

    Attributes:
        out: What the script gets for `{out}`. Its run is this folder, or one inside it.
        fork: The beginning of that run, until the script has said where its run is.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.out = folder / "run"
        self.fork = folder / "fork"

    @classmethod
    def of_this_process(cls) -> "Scratch | None":
        """Return the folder if `resumable reproduce` has started this script, and otherwise None."""
        return cls(Path(os.environ[_VARIABLE])) if _VARIABLE in os.environ else None

    def require_inside(self, run: Path) -> None:
        """Refuse a script whose `run` is not in `out`."""
        if is_remote(run) or not run.resolve().is_relative_to(self.out):
            raise ResumableError(
                f"A run is reproduced in a scratch folder, but the script's run is in {run}. Pass it {{out}}.",
                kind="check_ignores_out",
            )

    @property
    def run(self) -> Path:
        """Where the reproduction's run is now."""
        reports = self.reports("run")
        return Path(reports[-1]["path"]) if reports else self.fork

    def write_plan(self, plan: Plan) -> dict[str, str]:
        """Store the `plan` of the next launch, and return the variables to add to its environment."""
        (self.folder / "plan.json").write_text(json.dumps(plan))
        return {_VARIABLE: str(self.folder)}

    def read_plan(self) -> Plan:
        """Return what `write_plan` has stored."""
        return Plan(*json.loads((self.folder / "plan.json").read_text()))

    def report(self, rank: int, topic: str, facts: dict[str, Any]) -> None:
        """From a `rank` of the script, tell the command some `facts` on a `topic`."""
        with (self.folder / f"{topic}-{rank}.jsonl").open("a") as file:
            print(json.dumps(facts, default=str), file=file)

    def reports(self, topic: str) -> list[dict[str, Any]]:
        """Return what all ranks of all launches have reported on a `topic`."""
        files = sorted(self.folder.glob(f"{topic}-*.jsonl"))
        return [json.loads(line) for file in files for line in file.read_text().splitlines()]
