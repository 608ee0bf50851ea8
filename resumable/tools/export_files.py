"""Writing an export's files without harm to any others."""

import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from resumable.errors import ResumableError
from resumable.storage.files import writing

if TYPE_CHECKING:
    import torch

_OWNED_BY_A_RUN = {"bundles", "claims", "fork.json", "ledger", "lock", "requests", "run.json", "tensorboard"}


def check_targets(paths: Iterable[Path], force: bool) -> None:
    """Raise unless every one of these files may be written.

    Args:
        paths: The files.
        force: Whether files that exist may be replaced. A run's own files and folders never are.
    """
    existing = []
    for path in paths:
        _require_outside_runs(path)
        if path.is_dir():
            raise ResumableError(
                f"{path} is a folder, which not even --force replaces. Name a file.", kind="target_is_folder"
            )
        for parent in path.parents:
            if os.path.lexists(parent) and not parent.is_dir():
                raise ResumableError(
                    f"{parent} is a file, so it cannot hold {path.name}. Name another folder.", kind="parent_is_file"
                )
        if os.path.lexists(path):
            existing.append(path)
    if existing and not force:
        raise _exists(existing)


def write_files(folder: Path, contents: Mapping[str, "bytes | Mapping[str, torch.Tensor]"], force: bool) -> None:
    """Write all the files aside, and only then give each its name, so that a full disk changes nothing.

    Args:
        folder: Where they go.
        contents: By each file's path inside the folder, its bytes, or the tensors of a safetensors file.
        force: Whether files that exist may be replaced.
    """
    from resumable.storage.bundle import tensor_file

    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=folder) as scratch:
        drafts = {name: Path(scratch, str(number)) for number, name in enumerate(contents)}
        for name, content in contents.items():
            if isinstance(content, bytes):
                with writing(drafts[name]) as file:
                    file.write(content)
            else:
                tensor_file.write(drafts[name], content)
        check_targets([folder / name for name in contents], force)  # Again, as writing can take minutes.
        for name, draft in drafts.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            draft.replace(folder / name)


def _exists(paths: list[Path]) -> ResumableError:
    listed = ", ".join(map(str, paths))
    if len(paths) == 1:
        return ResumableError(
            f"{listed} exists. Name another place, or pass --force to replace it.", kind="file_exists"
        )
    return ResumableError(f"{listed} exist. Name another place, or pass --force to replace them.", kind="file_exists")


def _require_outside_runs(path: Path) -> None:
    # A link in the file's own place is replaced and not followed, so only its folder is resolved.
    real = Path(os.path.realpath(path.parent), path.name)
    for place in [real, *real.parents]:
        if place.name in _OWNED_BY_A_RUN and _is_run(place.parent):
            raise ResumableError(
                f"{path} would be among the files of the run in {place.parent}. Name another place.",
                kind="target_inside_run",
            )


def _is_run(folder: Path) -> bool:
    return any(folder.glob("bundles/step-*-start-*")) or any(folder.glob("ledger/start-*"))
