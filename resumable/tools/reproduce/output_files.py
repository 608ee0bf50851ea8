"""The files that the original's loop has written rows to. The script writes them again, wherever they are."""

import contextlib
import filecmp
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from resumable.errors import ResumableError
from resumable.storage.bundle import encoded_tree
from resumable.storage.bundle.raw_reader import RawBundle


def output_files(checkpoint: Path) -> dict[Path, bool]:
    """Return the files that the `checkpoint` in this folder names, each with whether a start empties it."""
    files = {}
    for node in RawBundle(checkpoint).entries("found.outputs"):
        for name, state in encoded_tree.children(node).items():
            files[Path(name).absolute()] = "contents" in encoded_tree.children(state)
    return files


@contextlib.contextmanager
def putting_back(files: dict[Path, bool], run: Path, is_running: bool, spare_folder: Path) -> Iterator[None]:
    """Give some files their present contents again at the end.

    Args:
        files: From `output_files`.
        run: The original's folder. The script gets another, so the files in it are safe.
        is_running: Whether the original still writes to them.
        spare_folder: Holds their copies meanwhile.

    Raises:
        ResumableError: The script would empty a file that the original is writing.
    """
    with contextlib.ExitStack() as cleanup:
        for number, (file, is_emptied) in enumerate(files.items()):
            if not file.is_file() or file.resolve().is_relative_to(str(run.resolve())):
                continue
            if is_running and is_emptied:
                raise ResumableError(
                    f"The run is still writing {file}, which its script empties at each launch. Wait for the run's "
                    "end, or start the command in a copy of the project.",
                    kind="busy",
                )
            if is_emptied:
                cleanup.callback(_copy_back, shutil.copyfile(file, spare_folder / f"spare-{number}-{file.name}"), file)
            elif not is_running:
                cleanup.callback(_cut_back, file, file.stat().st_size)
        yield


def _copy_back(spare: Path, file: Path) -> None:
    if not (file.exists() and filecmp.cmp(spare, file, shallow=False)):
        shutil.copyfile(spare, file)


def _cut_back(file: Path, size: int) -> None:
    if file.stat().st_size > size:
        os.truncate(file, size)
