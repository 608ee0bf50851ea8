"""The script's own files and paths in a reproduction, which must be in the scratch folder and not in the original's."""

import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path, PurePath

# What a run and a Trainer write for themselves. The fork has all of it that a resume needs.
_NOT_THE_SCRIPTS = re.compile(
    r"bundles|ledger|claims|lock|run\.json|fork\.json|outputs|recovery|bad-samples|requests|wandb|tensorboard|checkpoint-\d+"
)


def out_of(run: PurePath, added: tuple[str, ...]) -> PurePath:
    """What a script had for `{out}`, given its `run` and the parts that it has `added` to `{out}` for that."""
    has_added = bool(added) and run.parts[-len(added) :] == added and len(run.parts) > len(added)
    return run.parents[len(added) - 1] if has_added else run


def move_files(source: Path, target: Path) -> None:
    """Move all that is in the folder `source` to `target`, which may have folders of the same names already."""
    for path in [path for path in source.rglob("*") if path.is_file()]:
        destination = target / path.relative_to(source)
        destination.parent.mkdir(parents=True, exist_ok=True)
        path.rename(destination)


def copy_scripts_files(source: Path, target: Path) -> None:
    """Copy what a script has written itself in `source`, such as a best.pt, unless `target` has it."""
    for folder, folders, files in os.walk(source):
        is_run = "ledger" in folders
        folders[:] = [name for name in folders if not (is_run and _NOT_THE_SCRIPTS.fullmatch(name))]
        for path in (Path(folder, name) for name in files if not (is_run and _NOT_THE_SCRIPTS.fullmatch(name))):
            copy = target / path.relative_to(source)
            if path.is_file() and not copy.exists():
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, copy)  # A link would pass the script's writes on.


def redirected(text: str, moves: Iterable[tuple[PurePath, Path]]) -> str:
    """If a `text` is a path in a folder that is among the `moves`, return the same in its new place."""
    if os.sep not in text or "\0" in text:
        return text
    spellings = [PurePath(text), PurePath(os.path.abspath(text))]
    for old, new in moves:
        for path in spellings:
            if old.parts and path.is_relative_to(old):
                return str(new / path.relative_to(old))
    return text
