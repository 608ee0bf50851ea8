"""Forks: a new run that begins as a copy of another's checkpoint and history, and needs nothing of it afterwards."""

import contextlib
import dataclasses
import re
import time
import uuid
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any, TypedDict, cast

from resumable.errors import Busy, DamagedBundle, Fenced, ResumableError
from resumable.history.bad_samples import copy_bad_samples
from resumable.history.checkpoints import Checkpoints, retry_after_pruning
from resumable.history.ledger import Ledger, is_own_file
from resumable.storage.bundle.index import CheckpointId, CheckpointIndex
from resumable.storage.bundle.manifest import Manifest, remove
from resumable.storage.bundle.retention import KeptCheckpoint
from resumable.storage.checked_json import FORMAT, check_format, seal, unseal
from resumable.storage.files import copy_file, delete, list_names, locate, read_bytes, write_atomically
from resumable.storage.folder_lock import acquire, is_held
from resumable.storage.secrets import Redactor

_RECORD_FILE = "fork.json"
_LARGEST_RECORD = 1 << 20
_STOP_CAUSE = "this is where the fork begins"
_TENSORBOARD_FILE = re.compile(r"events\.out\.tfevents\.start-(?P<start>\d+)(\.\d+)?")
_POLL_SECONDS = 0.1


class _ForkRecord(TypedDict):
    """What fork.json holds. It is written before anything is copied, and again when all is."""

    format: int
    path: str  # The parent's.
    at: str  # As the user gave it.
    bundle: str
    start: int
    step: int
    identity: str  # The parent's.
    whole: bool  # Whether the copy is complete.


def fork(
    parent: str | PathLike[str],
    path: str | PathLike[str],
    at: int | str = "last",
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Make a new run that goes on from another's checkpoint, with the history up to there.

    A script continues the new run with `resume=True`. The parent is not changed, and may be deleted afterwards. If
    `path` is that fork already, nothing happens, so a script may call this on every rank and at every start.

    Args:
        parent: The folder or URL of the run to fork. It may still be training.
        path: The folder or URL of the new run.
        at: The parent's checkpoint: "last", "best", a step, or a checkpoint's name.
        storage_options: For URLs, the options of their fsspec file system, such as credentials.

    Raises:
        ResumableError: If the parent has no such checkpoint, or `path` holds another run.
        DamagedBundle: If the checkpoint is corrupt.

    Example:
        >>> def train(path, steps):
        ...     with rs.Run(path, seed=1, resume=True, verbose=False) as run:
        ...         data = rs.Loader(torch.randn(8, 2), batch_size=2)
        ...         run.fit(nn.Linear(2, 1), lambda model, x: model(x).square().mean(), train=data, max_steps=steps)
        >>> train("runs/warm", steps=2)
        >>> rs.fork("runs/warm", "runs/longer")
        >>> train("runs/longer", steps=4)
        >>> view = rs.read("runs/longer")
        >>> view.parent["step"], view.progress.step
        (2, 4)
    """
    source = locate(parent, storage_options).resolve()
    run = locate(path, storage_options).resolve()
    while not _is_made(run, source, at):
        # Every rank of a script may be here. One makes the fork, and the others wait for it.
        if _read_record(run) and is_held(run):
            time.sleep(_POLL_SECONDS)
            continue
        try:
            retry_after_pruning([source], lambda: _make(run, source, at))
        except (Busy, Fenced):
            if not _read_record(run):  # The folder is held by something other than a fork.
                raise


def parent_of(run: Path) -> dict[str, Any] | None:
    """Return where a fork came from, as `RunView.parent` describes it, or None if the run is not a fork.

    Args:
        run: The run's folder.
    """
    record = _read_record(run)
    if record is None:
        return None
    return {
        "path": record["path"],
        "bundle": record["bundle"],
        "start": record["start"],
        "step": record["step"],
        "identity": record["identity"],
    }


def require_whole(run: Path) -> None:
    """Refuse a fork whose copying was interrupted. Any other folder passes.

    Args:
        run: The run's folder.
    """
    record = _read_record(run)
    if record and not record["whole"]:
        raise ResumableError(
            f"Forking {record['path']} into {run} was interrupted. Fork it again, with rs.fork or `resumable fork`.",
            kind="fork_interrupted",
        )


def _read_record(run: Path) -> _ForkRecord | None:
    if _RECORD_FILE not in list_names(run):
        return None
    path = run / _RECORD_FILE
    record = unseal(read_bytes(path, _LARGEST_RECORD))
    if not record:
        raise DamagedBundle(f"{path} does not match its checksum. It only names the parent: delete it to go on.")
    check_format(record["format"], path)
    return cast(_ForkRecord, record)


def _write_record(run: Path, record: _ForkRecord) -> None:
    write_atomically(run / _RECORD_FILE, seal(dict(record), indent=1))


def _is_made(run: Path, source: Path, at: int | str) -> bool:
    """Whether `run` is the wanted fork already. Raises if it holds anything else."""
    # A fork writes its record first. So read that last, or one that another rank has just begun would look foreign.
    is_occupied = Ledger(run).last_start or CheckpointIndex(run).folders()
    record = _read_record(run)
    if record is None:
        if is_occupied:
            raise ResumableError(f"{run} holds a run already. Fork into another folder.", kind="run_exists")
        return False
    if not record["whole"]:
        return False
    has_same_parent = _without_credentials(record["path"]) == _without_credentials(str(source))
    has_same_checkpoint = str(at) in (record["at"], record["bundle"], str(record["step"]))
    if not (has_same_parent and has_same_checkpoint):
        raise ResumableError(
            f"{run} is a fork of {record['path']} at step {record['step']:,}, and not of "
            f"{_without_credentials(str(source))} at {at!r}. Fork into another folder.",
            kind="other_fork",
        )
    return True


def _without_credentials(path: str) -> str:
    """A URL's user part may be a credential."""
    return Redactor(None).text(path) if "://" in path else path


def _make(run: Path, source: Path, at: int | str) -> None:
    entry = _choose_checkpoint(source, at)
    if entry.start not in Ledger(source).starts:
        raise DamagedBundle(
            f"The ledger of {source} lacks start {entry.start}, so a fork would have no history. Restore that "
            "start's file in its ledger folder from a copy."
        )
    record: _ForkRecord = {
        "format": FORMAT,
        "path": _without_credentials(str(source)),
        "at": str(at),
        "bundle": entry.name,
        "start": entry.start,
        "step": entry.step,
        "identity": Manifest.read(CheckpointIndex(source).path(entry)).info["identity"],
        "whole": False,
    }
    with contextlib.closing(acquire(run, lambda: 0)) as lease:
        if _is_made(run, source, at):  # Another rank was quicker.
            return
        lease.begin_writing()
        _write_record(run, record)
        _clear_earlier_attempt(run)
        _copy_checkpoints(source, entry, run)
        Ledger(source).copy(entry.start, entry.step, run, _STOP_CAUSE)
        _copy_tensorboard(source, entry, run)
        copy_bad_samples(source, run)
        lease.confirm()
        record["whole"] = True
        _write_record(run, record)


def _choose_checkpoint(source: Path, at: int | str) -> CheckpointId:
    require_whole(source)
    checkpoints = Checkpoints(source)
    current = checkpoints.current()
    if not current:
        raise ResumableError(
            f"There is no run with a checkpoint in {source}. Check the path, or wait for the run's first save.",
            kind="no_checkpoint",
        )
    entry = current[0] if at == "last" else checkpoints.find(at, Ledger(source).progress().best_step)
    if entry.weights_only:
        raise ResumableError(
            f"{entry.name} holds only the weights that a `break` left, so no run can go on from it. Choose another "
            'checkpoint, such as "last".',
            kind="weights_only",
        )
    return entry


def _clear_earlier_attempt(run: Path) -> None:
    """An interrupted attempt may have been at another checkpoint."""
    index = CheckpointIndex(run)
    for entry in index.folders():
        remove(index.path(entry))
    for name in list_names(run / "ledger"):
        if is_own_file(name):
            delete(run / "ledger" / name)
    for name in list_names(run / "tensorboard"):
        if _TENSORBOARD_FILE.fullmatch(name):
            delete(run / "tensorboard" / name)


def _copy_checkpoints(source: Path, chosen: CheckpointId, run: Path) -> None:
    """Copy the chosen one, and those that it needs, and those that were the best then if the parent still has them."""
    source_index = CheckpointIndex(source)
    chosen_info = Manifest.read(source_index.path(chosen)).info
    needed = [CheckpointId(*item) for item in chosen_info.get("needs", [])]
    committed = set(source_index.committed())
    identity = uuid.uuid4().hex
    kept_by_fork = []
    copied_files: set[Path] = set()
    for stored in chosen_info["kept"]:
        kept = KeptCheckpoint(*stored)
        entry = CheckpointId(kept.start, kept.step)
        is_wanted = entry == chosen or entry in needed or (kept.standing and entry in committed)
        if not is_wanted:
            continue
        kept_by_fork.append(stored)
        original = Manifest.read(source_index.path(entry))
        info = {**original.info, "kept": list(kept_by_fork), "pruned": [], "identity": identity, "request": None}
        copy = dataclasses.replace(original, folder=CheckpointIndex(run).path(entry), info=info)
        _copy_files(original, copy, copied_files)
        copy.verify()
        copy.write()


def _copy_files(original: Manifest, copy: Manifest, copied_files: set[Path]) -> None:
    for name in original.files:
        target = copy.path(name)
        if target in copied_files:  # Checkpoints share frozen weights.
            continue
        copied_files.add(target)
        try:
            copy_file(original.path(name), target, may_link=True)
        except FileNotFoundError:
            raise DamagedBundle(
                f"{original.path(name)} is missing. Restore it from a copy, or fork at another checkpoint."
            ) from None


def _copy_tensorboard(source: Path, entry: CheckpointId, run: Path) -> None:
    """Whole files will do, as the fork's first start tells TensorBoard to drop the points after its step."""
    for name in list_names(source / "tensorboard"):
        match = _TENSORBOARD_FILE.fullmatch(name)
        if match and int(match["start"]) <= entry.start:
            copy_file(source / "tensorboard" / name, run / "tensorboard" / name, may_link=False)
