"""The user's source files, and which of them were edited between two starts."""

import contextlib
import functools
import site
import sys
import sysconfig
from pathlib import Path
from types import ModuleType

import xxhash


def code() -> dict[str, str]:
    """A hash of the script, and of each module that it has imported and that is not installed.

    A commit says nothing of edits that are not committed yet, which is how most experiments run.
    """
    hashes = {}
    for name, file in _users_files().items():
        with contextlib.suppress(OSError):
            hashes[name] = xxhash.xxh3_64_hexdigest(Path(file).read_bytes())
    return dict(sorted(hashes.items()))


def edited_files(saved: dict[str, str], present: dict[str, str]) -> list[str]:
    """The files that differ between two results of `code`. One that only either has shows in the one importing it."""
    files = _users_files()
    return [files.get(name, name) for name in present if name in saved and saved[name] != present[name]]


def is_users_file(file: str) -> bool:
    """Whether a source file belongs to neither Python nor an installed package."""
    return not file.startswith(_installed())


@functools.cache
def _installed() -> tuple[str, ...]:
    return sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages(), "<frozen"


def _users_files() -> dict[str, str]:
    files = {}
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if type(module) is ModuleType else None
        if isinstance(file, str) and file.endswith(".py") and is_users_file(file) and name != "__mp_main__":
            files["the script" if name == "__main__" else name] = file
    return files
