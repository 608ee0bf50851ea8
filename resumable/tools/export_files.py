"""Writing an export's files without harm to any others."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from resumable.errors import ResumableError
from resumable.storage.files import writing, writing_together

_OWNED_BY_A_RUN = {
    "bundles",
    "claims",
    "fork.json",
    "ledger",
    "lock",
    "recovery",
    "requests",
    "run.json",
    "tensorboard",
}


def check_targets(paths: Iterable[Path], force: bool) -> None:
    """Raise unless every one of these files may be written.

    Args:
        paths: The files.
        force: Whether files that exist may be replaced. A run's own files and folders never are.
    """
    existing = []
    for path in paths:
        _require_outside_runs(path)
        _require_place_for_file(path)
        if os.path.lexists(path):
            existing.append(path)
    if existing and not force:
        raise _files_exist(existing)


def write_files(folder: Path, contents: Mapping[str, bytes | Mapping[str, Any]], force: bool) -> None:
    """Write all the files as drafts, and only then give each its name, so that a full disk changes nothing.

    Args:
        folder: Where they go.
        contents: By each file's path inside the folder, its bytes, or the tensors of a safetensors file. These are
            torch's, or else all `RawTensor`.
        force: Whether files that exist may be replaced.
    """
    with writing_together(folder, contents) as drafts:
        for name, content in contents.items():
            _write_draft(drafts[name], content)
        check_targets([folder / name for name in contents], force)  # Again, as writing can take minutes.


def _write_draft(draft: Path, content: bytes | Mapping[str, Any]) -> None:
    from resumable.storage.bundle import safetensors_file
    from resumable.storage.bundle.raw_tensor import RawTensor

    if isinstance(content, bytes):
        with writing(draft) as file:
            file.write(content)
    elif all(isinstance(tensor, RawTensor) for tensor in content.values()):
        safetensors_file.write(draft, content)
    else:
        from resumable.storage.bundle import tensor_file  # It imports torch.

        tensor_file.write(draft, content)


def _require_place_for_file(path: Path) -> None:
    if path.is_dir():
        raise ResumableError(
            f"{path} is a folder, which not even --force replaces. Name a file.", kind="target_is_folder"
        )
    for parent in path.parents:
        if os.path.lexists(parent) and not parent.is_dir():
            raise ResumableError(
                f"{parent} is a file, so it cannot hold {path.name}. Name another folder.", kind="parent_is_file"
            )


def _files_exist(paths: list[Path]) -> ResumableError:
    listed = ", ".join(map(str, paths))
    if len(paths) == 1:
        message = f"{listed} exists. Name another place, or pass --force to replace it."
    else:
        message = f"{listed} exist. Name another place, or pass --force to replace them."
    return ResumableError(message, kind="file_exists")


def _require_outside_runs(path: Path) -> None:
    # A link in the file's own place is replaced and not followed, so only its folder is resolved.
    real_path = Path(os.path.realpath(path.parent), path.name)
    for place in [real_path, *real_path.parents]:
        if place.name in _OWNED_BY_A_RUN and _is_run(place.parent):
            raise ResumableError(
                f"{path} would be among the files of the run in {place.parent}. Name another place.",
                kind="target_inside_run",
            )


def _is_run(folder: Path) -> bool:
    return any(folder.glob("bundles/step-*-start-*")) or any(folder.glob("ledger/start-*"))
