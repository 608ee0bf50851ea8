"""A bundle's folder: its file names, its manifest and its checksums.

The messages of `DamagedBundle` here are clauses without a full stop, as callers put them into sentences of their own
that say what to do.
"""

import contextlib
import re
import sys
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
_READ_BYTES = 1 << 19
# What reading JSON of the wrong structure raises.
MALFORMED = (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)
# Every other file that a bundle writes: state.g{generation}.json, and {group}.g{generation}-r{rank}-{number}.{ending}
_STATE_FILE = r"state\.g\d+\.json"
_RANK_FILE = r"[\w-]+\.g\d+-r\d+-\d+\.(safetensors|json)"
OWN_FILE = re.compile(rf"({_STATE_FILE}|{_RANK_FILE})(\.draft)?", re.ASCII)


class FileRecord(TypedDict):
    """What a manifest says about one file.

    Attributes:
        size: In bytes.
        xxh3: The checksum of all its bytes.
        shared: Only for a file that lies in `shared/` beside the bundle's folder, where several bundles can name it.
            It is the hash of the tensors in it, by which a later save knows that it need not write them again.
    """

    size: int
    xxh3: str
    shared: NotRequired[str]


@dataclass(frozen=True)
class Manifest:
    """The list of a bundle's files. It is written last, so a bundle exists from the moment that it does.

    Args:
        folder: The bundle's folder.
        info: What the saver wants to know without loading the state, such as the step.
        state_file: The name of the JSON file that holds the state's tree.
        files: Every file by its name, the state file too.
    """

    folder: Path
    info: dict[str, Any]
    state_file: str
    files: dict[str, FileRecord]

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        """Read a bundle's manifest. The other files are not checked; `verify` does that.

        Args:
            folder: The bundle's folder.

        Raises:
            DamagedBundle: The manifest is missing or corrupt.
            NewerFormat: A later release has written it.
        """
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
                manifest.path(name)  # Refuses a name that leads out of the folder.
                if not isinstance(manifest.files[name]["size"], int) or "xxh3" not in manifest.files[name]:
                    raise ValueError(name)
        return manifest

    def write(self) -> None:
        """Write the manifest, which commits the bundle. All its other files must be on the disk."""
        record = {"format": FORMAT, "info": self.info, "state": self.state_file, "files": self.files}
        data = seal(record, indent=1)
        check_size(f"The manifest of {self.folder}", len(data), LARGEST_JSON, "Keep large data out of config=.")
        write_atomically(self.folder / MANIFEST, data)

    @property
    def size(self) -> int:
        """The bytes of all the files together."""
        return sum(record["size"] for record in self.files.values())

    def path(self, name: str) -> Path:
        """Where one of the bundle's files lies.

        Args:
            name: A key of `files`.

        Raises:
            DamagedBundle: The bundle has no such file.
        """
        if name not in self.files or not OWN_FILE.fullmatch(name):
            raise DamagedBundle(f"{self.folder} names {name!r}, which is not one of its files")
        if self.files[name].get("shared"):
            return self.folder.parent / "shared" / name
        return self.folder / name

    def verify(self, share: int = 0, shares: int = 1) -> None:
        """Check the files' sizes and checksums. Several ranks can each check a share.

        Args:
            share: Which share to check, from 0.
            shares: Into how many shares of about equal size the files are divided.

        Raises:
            DamagedBundle: A file is missing or corrupt.
        """
        by_size = sorted(self.files, key=lambda name: self.files[name]["size"])
        with ThreadPoolExecutor(IO_THREADS) as pool:
            list(pool.map(self._verify_file, by_size[share::shares]))

    def _verify_file(self, name: str) -> None:
        path = self.path(name)
        expected = self.files[name]
        checksum = xxhash.xxh3_64()
        buffer = memoryview(bytearray(_READ_BYTES))
        try:
            # Before it is opened: a pipe or a device has no size, and may never end.
            size = path.stat().st_size
            if size != expected["size"] or size == 0:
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
    """Turn the errors from reading stored JSON of the wrong structure into `DamagedBundle`.

    Checksums catch accidents. This catches a file that was written wrongly, with its checksum right.

    Args:
        path: What the block reads, for the message.
    """
    try:
        yield
    except (ResumableError, OSError):
        raise
    except MALFORMED as error:
        if _is_from_device(error):
            raise
        raise DamagedBundle(f"{path} is malformed ({error!r:.200})") from error


def _is_from_device(error: Exception) -> bool:
    """Loading onto a full or broken device is no fault of the bundle. Readers that have no torch cannot meet that."""
    if "torch" not in sys.modules:
        return False
    from resumable.devices.traits import is_device_error

    return is_device_error(error)


def is_committed(folder: Path) -> bool:
    """Whether a folder has a manifest, so that its save was completed.

    Args:
        folder: A bundle's folder.
    """
    return (folder / MANIFEST).exists()


def refuse_foreign_manifest(folder: Path) -> None:
    """Raise if saving would replace a manifest.json of another program, as many write one.

    Args:
        folder: Where a bundle is about to be saved.
    """
    if is_committed(folder) and not is_sealed(read_bytes(folder / MANIFEST, LARGEST_JSON)):
        raise ResumableError(
            f"{folder / MANIFEST} is not a bundle's, and would be replaced. Save to another folder.",
            kind="foreign_file",
        )


def own_files(folder: Path) -> list[Path]:
    """The files in a folder that saves have written, except for the manifest.

    Args:
        folder: A bundle's folder, where users may have put files too.
    """
    return [folder / name for name in list_names(folder) if OWN_FILE.fullmatch(name) or name == MANIFEST + ".draft"]


def remove_unnamed_shared(bundles: Path, in_use: Container[str]) -> None:
    """Delete the shared files that no bundle names any more.

    Args:
        bundles: The folder that holds the bundles and `shared/`.
        in_use: Names that stay in any case.
    """
    unnamed = {name for name in list_names(bundles / "shared") if OWN_FILE.fullmatch(name) and name not in in_use}
    if not unnamed:
        return
    for name in list_names(bundles):
        folder = bundles / name
        if is_committed(folder):
            try:
                unnamed -= Manifest.read(folder).files.keys()
            except DamagedBundle:
                return  # There is no telling what it names.
    for name in unnamed:
        delete(bundles / "shared" / name)


def remove(folder: Path) -> None:
    """Delete a bundle, manifest first so that no half of it looks whole. Files that others put there stay.

    Args:
        folder: The bundle's folder.
    """
    for path in [folder / MANIFEST, *own_files(folder)]:
        delete(path)
    if not is_remote(folder):
        with contextlib.suppress(OSError):
            folder.rmdir()
