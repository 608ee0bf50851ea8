"""Writing a report to a file. It replaces an earlier report, but nothing that a user has written or edited.

Beside each report lies a hidden receipt, which holds the checksum of what was written.
"""

from pathlib import Path

import xxhash

from resumable.errors import ResumableError
from resumable.storage.checked_json import seal, unseal
from resumable.storage.files import read_bytes

_LARGEST_RECEIPT = 1000  # In bytes.


def require_replaceable(path: Path) -> None:
    """Refuse a file that is not an earlier report, or that has been edited since.

    Args:
        path: Where a report is about to be written.
    """
    if not path.is_file() or path.stat().st_size == 0:
        return
    if _recorded_checksum(path) != _checksum(path.read_bytes()):
        raise ResumableError(
            f"{path} exists, and is not as a report left it. Name another file, or pass --force to replace it.",
            kind="file_exists",
        )


def write_report(path: Path, content: bytes) -> None:
    """Write a report, and beside it the receipt by which `require_replaceable` knows it again.

    Args:
        path: The file. It may also be a pipe or a device, such as /dev/stdout, which gets no receipt.
        content: The report.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    if not path.is_file():
        return
    receipt = _receipt_path(path)
    is_foreign = receipt.exists() and not _recorded_checksum(path)
    if not is_foreign:
        receipt.write_bytes(seal({"report": _checksum(content)}))


def _receipt_path(report: Path) -> Path:
    file = report.resolve()
    return file.with_name(f".{file.name}.resumable")


def _recorded_checksum(report: Path) -> str | None:
    receipt = _receipt_path(report)
    if not receipt.is_file():
        return None
    record = unseal(read_bytes(receipt, _LARGEST_RECEIPT)) or {}
    return record.get("report")


def _checksum(content: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(content)
