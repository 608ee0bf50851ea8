"""`resumable verify`: look for damage in a run's files."""

from pathlib import Path
from typing import Annotated

import typer

from resumable.errors import DamagedBundle, NewerFormat, ResumableError
from resumable.history.checkpoints import Checkpoints
from resumable.history.fork import require_whole
from resumable.history.ledger import Ledger
from resumable.history.run_view import read
from resumable.storage.bundle.manifest import Manifest, is_committed
from resumable.storage.files import locate
from resumable.terminal_text import printable


def verify(path: Annotated[str, typer.Argument(help="A run's folder, or one checkpoint's.")]) -> None:
    """Check every file against its checksum. Exits with 1 if anything that the run keeps is damaged."""
    folder = locate(path)
    is_sound = _verify_checkpoint(folder) if is_committed(folder) else _verify_run(read(path).path)
    raise typer.Exit(0 if is_sound else 1)


def _verify_run(run: Path) -> bool:
    """Print a line for each checkpoint and for the ledger, and return whether all that the run needs is sound."""
    checkpoints = Checkpoints(run)
    needed = checkpoints.readable()
    set_aside = set(checkpoints.committed()).difference(needed)
    damaged = set()
    for checkpoint in sorted({*needed, *set_aside}):
        remark = " (set aside: the run went on from an earlier one)" if checkpoint in set_aside else ""
        if not _verify_checkpoint(checkpoints.path(checkpoint), remark):
            damaged.add(checkpoint)
    # Ask again which are needed, as a live run may have pruned one meanwhile.
    checkpoints_are_sound = not damaged or damaged.isdisjoint(checkpoints.readable())
    if not needed:
        print("no checkpoint yet")
    history_is_sound = _verify_history(run, saved_step=needed[0].step if needed else 0)
    return checkpoints_are_sound and history_is_sound


def _verify_history(run: Path, saved_step: int) -> bool:
    """Check the ledger, and that the run is not a fork whose copying was cut short."""
    ledger = Ledger(run)
    faults = ledger.faults(saved_step=saved_step)
    try:
        require_whole(run)
    except NewerFormat:
        raise
    except ResumableError as error:
        faults.append(str(error))
    for fault in faults:
        print(f"DAMAGED  {printable(fault)}")
    if not faults:
        print(f"sound    ledger, {ledger.progress().step:,} steps")
    return not faults


def _verify_checkpoint(folder: Path, remark: str = "") -> bool:
    try:
        manifest = Manifest.read(folder)
        manifest.verify()
    except DamagedBundle as error:
        print(f"DAMAGED  {printable(str(error))}{remark}")
        return False
    print(f"sound    {printable(folder.name)}, {manifest.size / 1e6:,.1f} MB{remark}")
    return True
