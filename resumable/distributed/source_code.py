"""The user's source files and packages, and which of the files were edited between two starts."""

import contextlib
import functools
import site
import sys
import sysconfig
from pathlib import Path
from types import ModuleType

import xxhash


def code() -> dict[str, str]:
    """Return a hash of the script, and of each module that it has imported and that is not installed, by name.

    A commit says nothing of edits that are not committed yet, which is how most experiments run.
    """
    hashes = {}
    for name, file in users_files().items():
        with contextlib.suppress(OSError):
            hashes[name] = xxhash.xxh3_64_hexdigest(Path(file).read_bytes())
    return dict(sorted(hashes.items()))


def edited_files(saved: dict[str, str], present: dict[str, str]) -> list[str]:
    """Return the paths of the files that differ between two results of `code`.

    A module that only one of them has is not listed, as the file that imports it has changed too.

    Args:
        saved: The hashes from the earlier start.
        present: The hashes from this start.
    """
    files = users_files()
    edited = [name for name in present if name in saved and saved[name] != present[name]]
    return [files.get(name, name) for name in edited]


def is_users_file(file: str) -> bool:
    """Tell whether a source file belongs to neither Python nor an installed package.

    Args:
        file: The file's path, as a module's `__file__` gives it.
    """
    return not file.startswith(_installed_prefixes())


@functools.cache
def _installed_prefixes() -> tuple[str, ...]:
    return sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages(), "<frozen"


def users_files() -> dict[str, str]:
    """Return the path of each file that `code` hashes, by the same names."""
    files = {}
    for name, module in list(sys.modules.items()):
        # Looking into a lazy module could import it, and __mp_main__ is the script under a second name.
        if type(module) is not ModuleType or name == "__mp_main__":
            continue
        file = vars(module).get("__file__")
        if isinstance(file, str) and file.endswith(".py") and is_users_file(file):
            files["the script" if name == "__main__" else name] = file
    return files


def package_versions() -> dict[str, str]:
    """Return the version of each imported package that states one, by name."""
    versions = {}
    for name, module in sorted(sys.modules.copy().items()):
        if "." in name or name.startswith("_") or name in sys.stdlib_module_names or not isinstance(module, ModuleType):
            continue
        version = object.__getattribute__(module, "__dict__").get("__version__")  # It wakes no lazy module.
        if isinstance(version, str):
            versions[name] = str(version)
    return versions
