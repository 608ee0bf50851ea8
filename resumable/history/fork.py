"""Forks: a new run that begins as a copy of another's bundle and history, and needs nothing of it afterwards."""

import contextlib
import dataclasses
import re
import time
import uuid
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from resumable.errors import Busy, DamagedBundle, Fenced, ResumableError
from resumable.history import ledger
from resumable.history.checkpoints import Checkpoints, retry_after_pruning
from resumable.history.ledger import Ledger
from resumable.storage.bundle.index import CheckpointId
from resumable.storage.bundle.manifest import Manifest, remove
from resumable.storage.checked_json import FORMAT, check_format, seal, unseal
from resumable.storage.files import copy_file, delete, list_names, locate, read_bytes, write_atomically
from resumable.storage.folder_lock import acquire, is_held
from resumable.storage.secrets import Redactor

_RECORD = "fork.json"
_CAUSE = "this is where the fork begins"
_CURVES_FILE = re.compile(r"events\.out\.tfevents\.start-(\d+)(\.\d+)?")


def fork(
    parent: str | PathLike[str],
    path: str | PathLike[str],
    at: int | str = "last",
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Make `path` a run that goes on from the parent's "last" or "best" bundle, or one given by step or name.

    A script continues it with resume=True. If `path` is that fork already, nothing happens.
    """
    source, run = (locate(each, storage_options).resolve() for each in (parent, path))
    while not _is_made(run, source, at):
        if _record(run) and is_held(run):  # Every rank of a script may be here.
            time.sleep(0.1)
            continue
        try:
            retry_after_pruning([source], lambda: _make(run, source, at))
        except (Busy, Fenced):
            if not _record(run):
                raise


def _make(run: Path, source: Path, at: int | str) -> None:
    entry = _choose(source, at)
    if entry.start not in Ledger(source).starts:
        raise DamagedBundle(
            f"The ledger of {source} lacks start {entry.start}, so a fork would have no history. Restore the file."
        )
    record = {"format": FORMAT, "path": _shown(str(source)), "at": str(at), "bundle": entry.name}
    identity = Manifest.read(Checkpoints(source).path(entry)).info["identity"]
    record |= {"start": entry.start, "step": entry.step, "identity": identity}
    with contextlib.closing(acquire(run, lambda: 0)) as lease:
        if not _is_made(run, source, at):
            lease.begin_writing()
            write_atomically(run / _RECORD, seal({**record, "whole": False}, indent=1))
            _copy(source, entry, run)
            lease.confirm()
            write_atomically(run / _RECORD, seal({**record, "whole": True}, indent=1))


def parent_of(run: Path) -> dict[str, Any] | None:
    record = _record(run)
    return record and {key: record[key] for key in ("path", "bundle", "start", "step", "identity")}


def require_whole(run: Path) -> None:
    if (record := _record(run)) and not record["whole"]:
        raise ResumableError(
            f"Forking {record['path']} into {run} was interrupted. Fork it again.", kind="fork_interrupted"
        )


def _record(run: Path) -> dict[str, Any] | None:
    if _RECORD not in list_names(run):
        return None
    if not (record := unseal(read_bytes(run / _RECORD, 1 << 20))):
        raise DamagedBundle(
            f"{run / _RECORD} does not match its checksum. It only names the parent: delete it to go on."
        )
    check_format(record["format"], run / _RECORD)
    return record


def _is_made(run: Path, source: Path, at: int | str) -> bool:
    is_occupied = Ledger(run).last_start or Checkpoints(run).folders()  # First, as a fork begins with its record.
    if not (record := _record(run)):
        if is_occupied:
            raise ResumableError(f"{run} holds a run already. Fork into another folder.", kind="run_exists")
        return False
    if record["whole"] and not (_shown(record["path"]) == _shown(str(source)) and str(at) in _names_of(record)):
        raise ResumableError(
            f"{run} is a fork of {record['path']} at step {record['step']:,}. Choose another folder.", kind="other_fork"
        )
    return record["whole"]


def _shown(path: str) -> str:
    """A URL's user part may be a credential."""
    return Redactor(None).text(path) if "://" in path else path


def _names_of(record: Mapping[str, Any]) -> tuple[str, ...]:
    return record["at"], record["bundle"], str(record["step"])


def _choose(source: Path, at: int | str) -> CheckpointId:
    require_whole(source)
    catalogue = Checkpoints(source)
    if not (current := catalogue.current()):
        raise ResumableError(f"There is no run with a bundle in {source}.", kind="no_checkpoint")
    entry = current[0] if at == "last" else catalogue.find(at, Ledger(source).progress().best_step)
    if entry.weights_only:
        raise ResumableError(
            f"{entry.name} holds only the weights that a `break` left. Choose another bundle.", kind="weights_only"
        )
    return entry


def _copy(source: Path, entry: CheckpointId, run: Path) -> None:
    # An interrupted attempt may have been at another bundle.
    for earlier in Checkpoints(run).folders():
        remove(Checkpoints(run).path(earlier))
    for name in filter(ledger.is_own_file, list_names(run / "ledger")):
        delete(run / "ledger" / name)
    for name in filter(_CURVES_FILE.fullmatch, list_names(run / "tensorboard")):
        delete(run / "tensorboard" / name)
    _copy_bundles(source, entry, run)
    Ledger(source).copy(entry.start, entry.step, run, _CAUSE)
    # The fork's first start tells TensorBoard to drop the points after its step.
    for name in list_names(source / "tensorboard"):
        if (match := _CURVES_FILE.fullmatch(name)) and int(match[1]) <= entry.start:
            copy_file(source / "tensorboard" / name, run / "tensorboard" / name, may_link=False)


def _copy_bundles(source: Path, entry: CheckpointId, run: Path) -> None:
    """The chosen one, and those that were the best then, if the parent still has them."""
    theirs, ours, identity = Checkpoints(source), Checkpoints(run), uuid.uuid4().hex
    kept, committed = Manifest.read(theirs.path(entry)).info["kept"], theirs.committed()
    kept = [item for item in kept if (each := CheckpointId(*item[:2])) == entry or (item[2] and each in committed)]
    copied = set[Path]()
    for number, item in enumerate(kept, 1):
        original = Manifest.read(theirs.path(CheckpointId(*item[:2])))
        info = {**original.info, "kept": kept[:number], "pruned": [], "identity": identity, "request": None}
        copy = dataclasses.replace(original, folder=ours.path(CheckpointId(*item[:2])), info=info)
        for name in original.files:
            if copy.path(name) not in copied:  # Bundles share frozen weights.
                copied.add(copy.path(name))
                try:
                    copy_file(original.path(name), copy.path(name), may_link=True)
                except FileNotFoundError:
                    raise DamagedBundle(f"{original.path(name)} is missing") from None
        copy.verify()
        copy.write()
