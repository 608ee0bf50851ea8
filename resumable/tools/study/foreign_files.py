"""Keeps a study from writing over files that it did not write itself."""

from pathlib import Path

from resumable.errors import ResumableError
from resumable.history.ledger import Ledger
from resumable.storage.checked_json import SEAL_SIZE, seal
from resumable.storage.files import list_names
from resumable.tools.study.folder import STUDY_FILE, Cell, Study

# What every JSON file of ours begins with, up to its checksum.
_SEAL_START = seal({"": 0})[: len('{"xxh3": "')]


def refuse_foreign_files(study: Study, earlier: Study | None) -> None:
    """Refuse a study that would write to a file of somebody else's. Other files in its folder are left alone.

    Args:
        study: The study, with all its cells.
        earlier: What the folder's study.json says, if there is one.
    """
    earlier_cells = earlier.cells if earlier else []
    launched = {cell.run for cell in earlier_cells if cell.log.exists()}
    foreign = _foreign_records(study.path / STUDY_FILE)
    for cell in study.cells:
        if cell.run not in launched:
            foreign += _foreign_files_of(cell)
    if foreign:
        raise ResumableError(
            f"The study would write to {foreign[0]}, which is not its own. Nothing was run. "
            "Move it away, or give the study another folder.",
            kind="foreign_file",
        )


def _foreign_files_of(cell: Cell) -> list[Path]:
    foreign = _foreign_records(cell.record_file)
    if cell.record_file.exists():  # The record is written first, so it decides whose the rest is.
        return foreign
    if cell.log.exists():
        foreign.append(cell.log)
    if _holds_other_than_a_run(cell.run):
        foreign.append(cell.run)
    return foreign


def _holds_other_than_a_run(path: Path) -> bool:
    if path.is_file():
        return True
    return bool(list_names(path)) and not Ledger(path).last_start


def _foreign_records(record: Path) -> list[Path]:
    """Which of a record and its draft somebody else has written."""
    draft = record.with_name(f"{record.name}.draft")
    return [path for path in (record, draft) if path.exists() and not _begins_like_a_record(path)]


def _begins_like_a_record(path: Path) -> bool:
    with path.open("rb") as file:
        beginning = file.read(SEAL_SIZE)[: len(_SEAL_START)]
    return _SEAL_START.startswith(beginning)  # A kill may have left a draft empty or cut short.
