"""Turning paths, URLs, globs and brace patterns into a list of files."""

import glob
import itertools
import os
import re
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from braceexpand import braceexpand

from resumable.data.shards.source_file import SourceFile, ask_store, no_such_shard
from resumable.errors import ResumableError
from resumable.storage.files import is_remote, locate

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

MOST_FILES = 1_000_000  # That one brace pattern may name.
_RANGE = re.compile(r"\{(-?\d+)\.\.(-?\d+)")
_REQUESTS_AT_ONCE = 32


def find_files(paths: Paths, storage_options: Mapping[str, Any] | None) -> list[SourceFile]:
    """Return the files of a corpus, sorted by their paths. One that is named twice comes twice.

    Args:
        paths: One or more paths, URLs or patterns.
        storage_options: For URLs, the options of their fsspec file system.

    Raises:
        ResumableError: If a file is missing, or a pattern matches none.
    """
    if not isinstance(paths, Iterable | os.PathLike) and not hasattr(paths, "protocol"):
        raise ResumableError(f"Shards needs a path, a pattern or a list of them, but got {paths!r}.", kind="no_shards")
    given = [paths] if isinstance(paths, str | os.PathLike) or hasattr(paths, "protocol") else list(paths)
    local: list[tuple[str, SourceFile]] = []
    remote: list[tuple[str, Mapping[str, Any]]] = []
    for path in given:
        located = locate(path, storage_options)  # type: ignore[arg-type]
        if is_remote(located):
            options = dict(getattr(located, "storage_options", {}))
            remote += [(url, options) for url in _expand_braces(str(path))]
        else:
            local += [(name, SourceFile.local(os.path.abspath(name))) for name in _local_names(str(located))]

    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        listings = list(pool.map(lambda pair: _remote_files(*pair), remote))
    found = local + [(file.location, file) for listing in listings for file in listing]
    if not found:
        raise ResumableError(
            "Shards got no paths. If they come from a glob, check its pattern and the working directory.",
            kind="no_shards",
        )
    return [file for _, file in sorted(found, key=lambda pair: Path(pair[0]))]


def _local_names(pattern: str) -> list[str]:
    if os.path.isfile(pattern):  # Its name may have braces or brackets.
        return [pattern]
    names = []
    for name in _expand_braces(pattern):
        matches = [name] if os.path.isfile(name) else list(filter(os.path.isfile, glob.glob(name, recursive=True)))
        if not matches:
            raise no_such_shard(name)
        names += matches
    return names


def _remote_files(url: str, options: Mapping[str, Any]) -> list[SourceFile]:
    def look_up(store: Any, key: str) -> dict[str, Mapping[str, Any]]:
        if not glob.has_magic(key):
            return {url: store.info(key)}
        listing = store.glob(key, detail=True)
        # As in a local glob, hidden files are left out.
        visible = [name for name in listing if not name.rpartition("/")[2].startswith(".")]
        return {store.unstrip_protocol(name): listing[name] for name in visible}

    infos = ask_store(url, options, look_up)
    files = [SourceFile.remote(name, info, options) for name, info in infos.items() if info["type"] == "file"]
    if not files:
        raise no_such_shard(url)
    return files


def _expand_braces(pattern: str) -> list[str]:
    # braceexpand lists a whole range before it gives a name.
    count = max((abs(int(last) - int(first)) for first, last in _RANGE.findall(pattern)), default=0)
    if count < MOST_FILES:
        try:
            names = list(itertools.islice(braceexpand(pattern, escape=False), MOST_FILES + 1))
        except ValueError:  # Its braces are not in pairs.
            return [pattern]
        if len(names) <= MOST_FILES:
            return names
    raise ResumableError(
        f"{pattern} names more than {MOST_FILES:,} files, which is the limit. Check its numbers.",
        kind="too_many_shards",
    )
