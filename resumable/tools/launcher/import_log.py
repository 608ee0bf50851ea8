"""What a rank has imported, in which order, and under which environment variables.

A script may set a variable such as HF_HOME or MKL_CBWR before the import that reads it. The warm process must too.
"""

import json
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

from resumable.distributed.source_code import is_users_file

# The variables that differ from those that the process began with. None stands for one that was deleted.
Changes = dict[str, str | None]

# Where this library's packages are. They count as installed, also when it runs from a clone.
_LIBRARY = tuple(str(Path(__file__).parents[3] / package) + os.sep for package in ("resumable", "samplers"))


class Import(NamedTuple):
    """The import of an installed module.

    Args:
        module: Its name.
        changes: What the script had done to the environment by then.
    """

    module: str
    changes: Changes


@dataclass
class ImportLog:
    """A rank's imports so far.

    Args:
        imports: Those of installed modules, in the order in which they began.
        loaded: The names in `sys.modules` of all but the user's own modules. Some got there with no import.
        users_files: When each of the user's own source files was last edited.
    """

    imports: list[Import] = field(default_factory=list)
    loaded: set[str] = field(default_factory=set)
    users_files: dict[str, float] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> Self:
        """Return what an `ImportRecorder` has written to `path`."""
        log = cls()
        *lines, _unfinished = path.read_text().split("\n")
        for part in map(json.loads, lines):
            for changes, modules in part["imports"]:
                log.imports += [Import(module, changes) for module in modules]
            log.loaded.update(part["loaded"])
            log.users_files.update(part["users_files"])
        return log

    def extend(self, later: Self) -> None:
        """Add what is new in a `later` log."""
        known = {each.module for each in self.imports}
        self.imports += [each for each in later.imports if each.module not in known]
        self.loaded |= later.loaded
        self.users_files = later.users_files | self.users_files

    def keep_what_ranks_share(self, others: Sequence[Self]) -> None:
        """Drop all from the first import that one of the `others` has made under other variables."""
        theirs = [dict(other.imports) for other in others]
        for place, (module, changes) in enumerate(self.imports):
            if any(other.get(module, changes) != changes for other in theirs):
                del self.imports[place:]
                return

    def is_outdated(self) -> bool:
        """Whether the user's code has been edited since, so that it may now import otherwise."""
        return any(_edited_at(file) != moment for file, moment in self.users_files.items())


class ImportRecorder:
    """Notes this process's imports from now on. It is a finder in `sys.meta_path` that finds nothing.

    Args:
        path: The file to which `write` appends.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._pid = os.getpid()
        self._first_environment = dict(os.environ)
        self._last_environment: object = None
        self._changes: Changes = {}
        self._pending: list[tuple[Changes, list[str]]] = []
        self._written = set(sys.modules) - {"__main__"}
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        """Note that the import of the module `name` begins."""
        encoded = getattr(os.environ, "_data", os.environ)  # Decoding all variables for each module would be slow.
        if encoded != self._last_environment:
            self._last_environment = dict(encoded)
            self._changes = changes_since(self._first_environment)
        if not self._pending or self._pending[-1][0] is not self._changes:
            self._pending.append((self._changes, []))
        self._pending[-1][1].append(name)

    def write(self) -> None:
        """Append what has been imported since the last call, if anything has."""
        is_new = self._pending or "__main__" not in self._written
        if not is_new or os.getpid() != self._pid:
            return
        pending = self._pending
        self._pending = []
        files = {name: _file_of(module) for name, module in sys.modules.copy().items() if name not in self._written}
        self._written.update(files)
        users = {name: file for name, file in files.items() if file and _is_users(file)}
        installed = {name for name, file in files.items() if file and name not in users}
        part = {
            "imports": [(changes, [name for name in names if name in installed]) for changes, names in pending],
            "loaded": [name for name in files if name not in users],
            "users_files": {file: _edited_at(file) for file in users.values()},
        }
        with self._path.open("a") as log:
            log.write(json.dumps(part) + "\n")


def changes_since(earlier: dict[str, str]) -> Changes:
    """Return how this process's environment differs from an `earlier` copy of it."""
    names = sorted(earlier.keys() | os.environ.keys())
    return {name: os.environ.get(name) for name in names if os.environ.get(name) != earlier.get(name)}


def _file_of(module: object) -> str | None:
    try:
        file = object.__getattribute__(module, "__dict__").get("__file__")  # `getattr` could wake a lazy module.
    except AttributeError:
        return None
    return file if isinstance(file, str) and os.path.isabs(file) else None


def _is_users(file: str) -> bool:
    return is_users_file(file) and not file.startswith(_LIBRARY)


def _edited_at(file: str) -> float:
    try:
        return os.stat(file).st_mtime
    except OSError:
        return 0.0
