"""A bundle's folder: its file names, its manifest and its checksums."""

import contextlib
import os
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import xxhash

from resumable.errors import DamagedBundle
from resumable.storage import FORMAT, check_format, publish, seal, unseal

MANIFEST = "manifest.json"
IO_THREADS = 4
# Every other file that a bundle writes: {group}.g{generation}[-r{rank}-{number}].{json or safetensors}
OWN_FILE = re.compile(r"[\w-]+\.g(\d+)(-r\d+-\d+)?\.(safetensors|json|json\.draft)", re.ASCII)


class FileRecord(TypedDict):
    size: int
    xxh3: str
    # The file lies in `shared/` beside the bundle's folder, where several bundles can name it.
    shared: NotRequired[bool]


@dataclass(frozen=True)
class Manifest:
    folder: Path
    info: dict[str, Any]
    state_file: str
    files: dict[str, FileRecord]

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        path = folder / MANIFEST
        try:
            record = unseal(path.read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            raise DamagedBundle(f"{path} is missing") from None
        if record is None:
            raise DamagedBundle(f"{path} does not match its checksum")
        check_format(record["format"], path)
        return cls(folder, record["info"], record["state"], record["files"])

    def write(self) -> None:
        record = {"format": FORMAT, "info": self.info, "state": self.state_file, "files": self.files}
        publish(self.folder / MANIFEST, seal(record, indent=1))

    @property
    def size(self) -> int:
        return sum(record["size"] for record in self.files.values())

    def path(self, name: str) -> Path:
        if name not in self.files or not OWN_FILE.fullmatch(name):
            raise DamagedBundle(f"{self.folder} names {name!r}, which is not one of its files")
        return (self.folder.parent / "shared" if self.files[name].get("shared") else self.folder) / name

    def verify(self) -> None:
        with ThreadPoolExecutor(IO_THREADS) as pool:
            list(pool.map(self._verify_file, self.files))

    def _verify_file(self, name: str) -> None:
        path, expected = self.path(name), self.files[name]
        checksum, buffer = xxhash.xxh3_64(), memoryview(bytearray(1 << 19))
        try:
            with path.open("rb", buffering=0) as file:
                if (size := os.fstat(file.fileno()).st_size) != expected["size"]:
                    raise DamagedBundle(f"{path} has {size:,} bytes, not {expected['size']:,}")
                while count := file.readinto(buffer):
                    checksum.update(buffer[:count])
        except FileNotFoundError:
            raise DamagedBundle(f"{path} is missing") from None
        if checksum.hexdigest() != expected["xxh3"]:
            raise DamagedBundle(f"{path} does not match its checksum")


def is_committed(folder: Path) -> bool:
    return (folder / MANIFEST).exists()


def own_files(folder: Path) -> list[Path]:
    return [path for path in folder.glob("*") if OWN_FILE.fullmatch(path.name) or path.name == MANIFEST + ".draft"]


def remove(folder: Path) -> None:
    """Delete a bundle, manifest first so that no half of it looks whole. Files that others put there stay."""
    for path in [folder / MANIFEST, *own_files(folder)]:
        path.unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        folder.rmdir()
