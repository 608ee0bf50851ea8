"""Which files a study or a report may write over: only those that it wrote itself."""

from pathlib import Path

import xxhash

from resumable.errors import ResumableError
from resumable.history.ledger import Ledger
from resumable.storage.checked_json import SEAL_SIZE, seal, unseal
from resumable.storage.files import list_names, read_bytes
from resumable.tools.study.folder import FILE, Cell, Study

_SEAL_START = seal({"": 0})[: len('{"xxh3": "')]
_LARGEST_RECEIPT = 1000


def require_room(study: Study, earlier: Study | None) -> None:
    """Refuse a study that would write to a file of somebody else's. Other files in its folder are left alone.

    Args:
        study: With all its cells.
        earlier: What the folder's study.json says, if there is one.
    """
    launched = {cell.run for cell in earlier.cells if cell.log.exists()} if earlier else set()
    foreign = _foreign_records(study.path / FILE)
    for cell in study.cells:
        if cell.run not in launched:
            foreign += _foreign_files(cell)
    if foreign:
        raise ResumableError(
            f"The study would write to {foreign[0]}, which is not its own. Nothing was run. "
            "Move it away, or give the study another folder.",
            kind="foreign_file",
        )


def _foreign_files(cell: Cell) -> list[Path]:
    foreign = _foreign_records(cell.record_file)
    if not cell.record_file.exists():  # The record is written first.
        if cell.log.exists():
            foreign.append(cell.log)
        if cell.run.is_file() or (list_names(cell.run) and not Ledger(cell.run).last_start):
            foreign.append(cell.run)
    return foreign


def _foreign_records(record: Path) -> list[Path]:
    """Of a record and its draft. A kill may have left the draft empty or cut short."""
    foreign = []
    for path in record, record.with_name(f"{record.name}.draft"):
        if path.exists():
            with path.open("rb") as file:
                beginning = file.read(SEAL_SIZE)
            if not _SEAL_START.startswith(beginning[: len(_SEAL_START)]):
                foreign.append(path)
    return foreign


def require_replaceable(path: Path) -> None:
    """Refuse a file that is not an earlier report, or that has been edited since.

    Args:
        path: Where a report is about to be written.
    """
    if not path.is_file() or not path.stat().st_size:
        return
    if _read_receipt(path) != _checksum(path.read_bytes()):
        raise ResumableError(
            f"{path} exists, and is not as a report left it. Name another file, or pass --force to replace it.",
            kind="file_exists",
        )


def write_report(path: Path, content: bytes) -> None:
    """Write a report, and beside it a hidden receipt by which `require_replaceable` knows it again.

    Args:
        path: The file. It may also be a pipe or a device, such as /dev/stdout.
        content: The report.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    if path.is_file() and (_read_receipt(path) or not _receipt(path).exists()):
        _receipt(path).write_bytes(seal({"report": _checksum(content)}))


def _receipt(report: Path) -> Path:
    file = report.resolve()
    return file.with_name(f".{file.name}.resumable")


def _read_receipt(report: Path) -> str | None:
    if not _receipt(report).is_file():
        return None
    return (unseal(read_bytes(_receipt(report), _LARGEST_RECEIPT)) or {}).get("report")


def _checksum(content: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(content)
