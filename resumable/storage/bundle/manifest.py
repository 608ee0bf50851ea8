"""A bundle's folder: its file names, its manifest and its checksums."""

import contextlib
import re
from collections.abc import Container, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import xxhash

from resumable.errors import DamagedBundle, ResumableError
from resumable.storage.checked_json import FORMAT, check_format, check_size, is_sealed, seal, unseal
from resumable.storage.files import delete, is_remote, list_names, read_bytes, write_atomically

MANIFEST = "manifest.json"
IO_THREADS = 4
LARGEST_JSON = 1 << 30
# What reading data of the wrong build raises.
MALFORMED = (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)
# Every other file that a bundle writes: state.g{generation}.json, and {group}.g{generation}-r{rank}-{number}.{ending}
_STATE_FILE = r"state\.g\d+\.json"
_RANK_FILE = r"[\w-]+\.g\d+-r\d+-\d+\.(safetensors|json)"
OWN_FILE = re.compile(rf"({_STATE_FILE}|{_RANK_FILE})(\.draft)?", re.ASCII)


class FileRecord(TypedDict):
    size: int
    xxh3: str
    # The file lies in `shared/` beside the bundle's folder, where several bundles can name it.
    # This is the hash of the tensors in it, by which a later save knows that it need not write them again.
    shared: NotRequired[str]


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
            record = unseal(read_bytes(path, LARGEST_JSON))
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            raise DamagedBundle(f"{path} is missing") from None
        if record is None:
            raise DamagedBundle(f"{path} does not match its checksum")
        with well_formed(path):
            check_format(record["format"], path)
            manifest = cls(folder, dict(record["info"]), record["state"], record["files"])
            for name in [manifest.state_file, *manifest.files]:
                manifest.path(name)
                if not isinstance(manifest.files[name]["size"], int) or "xxh3" not in manifest.files[name]:
                    raise ValueError(name)
        return manifest

    def write(self) -> None:
        record = {"format": FORMAT, "info": self.info, "state": self.state_file, "files": self.files}
        data = seal(record, indent=1)
        check_size(f"The manifest of {self.folder}", len(data), LARGEST_JSON, "Keep large data out of config=.")
        write_atomically(self.folder / MANIFEST, data)

    @property
    def size(self) -> int:
        return sum(record["size"] for record in self.files.values())

    def path(self, name: str) -> Path:
        if name not in self.files or not OWN_FILE.fullmatch(name):
            raise DamagedBundle(f"{self.folder} names {name!r}, which is not one of its files")
        return (self.folder.parent / "shared" if self.files[name].get("shared") else self.folder) / name

    def verify(self, share: int = 0, shares: int = 1) -> None:
        """Check the files, or one of several equal shares of them."""
        by_size = sorted(self.files, key=lambda name: self.files[name]["size"])
        with ThreadPoolExecutor(IO_THREADS) as pool:
            list(pool.map(self._verify_file, by_size[share::shares]))

    def _verify_file(self, name: str) -> None:
        path, expected = self.path(name), self.files[name]
        checksum, buffer = xxhash.xxh3_64(), memoryview(bytearray(1 << 19))
        try:
            # Before it is opened: a pipe or a device has no size, and may never end.
            if (size := path.stat().st_size) != expected["size"] or not size:
                raise DamagedBundle(f"{path} has {size:,} bytes, not {expected['size']:,}")
            with path.open("rb") as file:
                while count := file.readinto(buffer):
                    checksum.update(buffer[:count])
        except (FileNotFoundError, IsADirectoryError):
            raise DamagedBundle(f"{path} is missing") from None
        if checksum.hexdigest() != expected["xxh3"]:
            raise DamagedBundle(f"{path} does not match its checksum")


@contextlib.contextmanager
def well_formed(path: Path) -> Iterator[None]:
    """Checksums catch accidents. This catches a file that was written wrongly, with its checksum right."""
    try:
        yield
    except (ResumableError, OSError):
        raise
    except MALFORMED as error:
        raise DamagedBundle(f"{path} is malformed ({error!r:.200})") from error


def is_committed(folder: Path) -> bool:
    return (folder / MANIFEST).exists()


def refuse_foreign_manifest(folder: Path) -> None:
    """Many programs write a manifest.json, and a bundle must not replace theirs."""
    if is_committed(folder) and not is_sealed(read_bytes(folder / MANIFEST, LARGEST_JSON)):
        raise ResumableError(
            f"{folder / MANIFEST} is not a bundle's, and would be replaced. Save to another folder.",
            kind="foreign_file",
        )


def own_files(folder: Path) -> list[Path]:
    return [folder / name for name in list_names(folder) if OWN_FILE.fullmatch(name) or name == MANIFEST + ".draft"]


def remove_unnamed_shared(bundles: Path, in_use: Container[str]) -> None:
    """Delete the shared files that no bundle names any more."""
    unnamed = {name for name in list_names(bundles / "shared") if OWN_FILE.fullmatch(name) and name not in in_use}
    for folder in (bundles / name for name in (list_names(bundles) if unnamed else ())):
        if is_committed(folder):
            try:
                unnamed -= Manifest.read(folder).files.keys()
            except DamagedBundle:
                return  # There is no telling what it names.
    for name in unnamed:
        delete(bundles / "shared" / name)


def remove(folder: Path) -> None:
    """Delete a bundle, manifest first so that no half of it looks whole. Files that others put there stay."""
    for path in [folder / MANIFEST, *own_files(folder)]:
        delete(path)
    if not is_remote(folder):
        with contextlib.suppress(OSError):
            folder.rmdir()
