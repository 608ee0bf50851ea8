"""What `resumable check` tells the script that it runs, through an environment variable."""

import json
import os
from pathlib import Path

from resumable.errors import ResumableError
from resumable.storage.files import is_remote

VARIABLE = "RESUMABLE_CHECK"

# The cause that is recorded when the check stops a run.
BY_CHECK = "the check has seen enough"


def instructions(folder: Path, steps: int, saves: list[int]) -> dict[str, str]:
    """The environment for a run of `steps` whose nth start saves step `saves[n]`, and is killed one step later."""
    return {VARIABLE: json.dumps({"folder": str(folder), "steps": steps, "saves": saves})}


def is_checking(run: Path) -> bool:
    """Return whether `resumable check` has started this script.

    Raises:
        ResumableError: If it has, but the directory `run` is outside the check's scratch folder.
    """
    if VARIABLE not in os.environ:
        return False
    scratch_folder = json.loads(os.environ[VARIABLE])["folder"]
    if is_remote(run) or not run.resolve().is_relative_to(scratch_folder):
        raise ResumableError(
            f"The check uses scratch folders, but the script's run is in {run}. Pass it {{out}}.",
            kind="check_ignores_out",
        )
    return True
