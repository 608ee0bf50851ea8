"""Making a local file that several processes want, so that one of them does the work and no kill leaves half of it.

The file is not forced to the disk, so its reader must not trust it after a power cut.
"""

import contextlib
import os
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from resumable.storage.file_locks import NO_LOCKS, try_lock, unlock

DRAFT = ".draft"
_POLL_SECONDS = 0.002


def make_once(path: Path, write: Callable[[IO[bytes]], object], waits: bool = True) -> None:
    """Make a file, unless it exists or another process makes it meanwhile.

    Args:
        path: The file, in a folder that exists.
        write: Writes all of its contents.
        waits: Whether to wait for another process that is at it. Otherwise the file may still be missing afterwards.
    """
    while not path.exists():
        with _own_draft(path) as draft:
            if draft:
                _write_and_publish(draft, path, write)
                return
        if not waits:
            return
        time.sleep(_POLL_SECONDS)


def delete_if_abandoned(draft: Path) -> None:
    """Delete a `draft` whose writer has been killed."""
    with contextlib.suppress(OSError), draft.open("r+b") as file:
        if try_lock(file.fileno(), shared=False):
            draft.unlink()
            unlock(file.fileno())


@contextlib.contextmanager
def _own_draft(path: Path) -> Iterator[Path | None]:
    """Lock the file's draft. Gives None if another process has it, or has just finished."""
    draft = path.with_name(path.name + DRAFT)
    with draft.open("ab") as file:
        try:
            is_locked = try_lock(file.fileno(), shared=False)
        except OSError as error:
            if error.errno not in NO_LOCKS:
                raise
            draft.unlink(missing_ok=True)
            yield path.with_name(f"{path.name}.{uuid.uuid4().hex}{DRAFT}")  # Then each process does the work.
            return
        try:
            is_ours = is_locked and _is_still_named(file, draft)
            if is_ours and path.exists():
                draft.unlink()
                is_ours = False
            yield draft if is_ours else None
        finally:
            unlock(file.fileno())  # Closing would not, if a loader's worker has been forked meanwhile.


def _is_still_named(file: IO[bytes], draft: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), draft.stat())
    except FileNotFoundError:
        return False


def _write_and_publish(draft: Path, path: Path, write: Callable[[IO[bytes]], object]) -> None:
    # Some cluster file systems show a lock to one machine only, so two writers may still meet here. As both write the
    # same bytes from the start, that does no harm if neither cuts the file short of its end.
    try:
        with draft.open("r+b" if draft.exists() else "wb") as file:
            write(file)
            file.truncate()
        draft.replace(path)
    except BaseException as error:
        draft.unlink(missing_ok=True)
        if not (isinstance(error, FileNotFoundError) and path.exists()):
            raise
