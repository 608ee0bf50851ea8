"""`resumable verify`"""

import warnings
from pathlib import Path
from typing import Annotated

import typer

from resumable.bundle.manifest import Manifest, is_committed
from resumable.catalogue import Catalogue
from resumable.errors import DamagedBundle
from resumable.ledger import Ledger
from resumable.storage import locate
from resumable.view import read


def verify(path: Annotated[str, typer.Argument(help="A run's folder, or one bundle's.")]) -> None:
    """Check every file against its checksum. Exits with 1 if anything that the run keeps is damaged."""
    sound = _report(locate(path)) if is_committed(locate(path)) else _verify_run(read(path).path)
    raise typer.Exit(0 if sound else 1)


def _verify_run(run: Path) -> bool:
    catalogue, ledger, sound = Catalogue(run), Ledger(run), True
    current = catalogue.current()
    for entry in sorted({*current, *catalogue.committed()}):
        kept = entry in current or entry.weights_only
        if not _report(catalogue.path(entry), "" if kept else " (set aside: the run went on from an earlier one)"):
            sound &= not kept or entry not in {*catalogue.current(), *catalogue.committed()}  # Or pruned meanwhile.
    if not current:
        print("no bundle yet")
    with warnings.catch_warnings(record=True) as damage:
        warnings.simplefilter("always")
        steps = sum(record["kind"] == "step" for record in ledger.steps())
    faults = [str(warning.message) for warning in damage]
    if not faults and steps < (saved := max(current).step if current else 0):
        faults.append(f"the ledger has {steps:,} of the {saved:,} steps that are saved")
    print("\n".join(f"DAMAGED  {fault}" for fault in faults) or f"sound    ledger, {steps:,} steps")
    return sound and not faults


def _report(folder: Path, remark: str = "") -> bool:
    try:
        manifest = Manifest.read(folder)
        manifest.verify()
    except DamagedBundle as error:
        print(f"DAMAGED  {error}{remark}")
        return False
    print(f"sound    {folder.name}, {manifest.size / 1e6:,.1f} MB{remark}")
    return True
