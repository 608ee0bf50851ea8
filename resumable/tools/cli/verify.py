"""`resumable verify`"""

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


def verify(path: Annotated[str, typer.Argument(help="A run's folder, or one bundle's.")]) -> None:
    """Check every file against its checksum. Exits with 1 if anything that the run keeps is damaged."""
    sound = _report(locate(path)) if is_committed(locate(path)) else _verify_run(read(path).path)
    raise typer.Exit(0 if sound else 1)


def _verify_run(run: Path) -> bool:
    catalogue = Checkpoints(run)
    needed = catalogue.readable()
    sound = True
    for entry in sorted({*needed, *catalogue.committed()}):
        remark = "" if entry in needed else " (set aside: the run went on from an earlier one)"
        is_damaged = not _report(catalogue.path(entry), remark)
        # Asked again, as a live run may have pruned it meanwhile.
        if is_damaged and entry in catalogue.readable():
            sound = False
    if not needed:
        print("no bundle yet")
    ledger = Ledger(run)
    faults = ledger.faults(saved_step=needed[0].step if needed else 0)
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
    return sound and not faults


def _report(folder: Path, remark: str = "") -> bool:
    try:
        manifest = Manifest.read(folder)
        manifest.verify()
    except DamagedBundle as error:
        print(f"DAMAGED  {printable(str(error))}{remark}")
        return False
    print(f"sound    {printable(folder.name)}, {manifest.size / 1e6:,.1f} MB{remark}")
    return True
