"""Where a start goes on from: the newest sound bundle, a chosen one, or the beginning."""

import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from resumable.distributed.process_group import World, agreed
from resumable.distributed.rendezvous import launcher, restarted_by
from resumable.errors import DamagedBundle, ResumableError
from resumable.history.checkpoints import Checkpoints
from resumable.history.fork import require_whole
from resumable.history.ledger import Ledger
from resumable.lifecycle.stop_requests import BY_CLOCK, BY_COMMAND
from resumable.storage.bundle.index import CheckpointId
from resumable.storage.bundle.manifest import Manifest
from resumable.storage.bundle.reader import Bundle
from resumable.storage.files import is_remote, list_names
from resumable.storage.folder_lock import Claim
from resumable.storage.retry import is_storage_fault, with_retries

# How long a shared file system may take to show one rank what another has written.
_VISIBLE_WITHIN = 90.0
_INFO = {"start": int, "seconds": float, "settings": dict, "environment": dict, "layout": dict, "kept": list}


@dataclass
class Origin:
    start: int  # This start's number, from 1.
    bundle: Bundle | None = None
    # What the run was started or saved with. Empty for a new run.
    past: dict[str, Any] = field(default_factory=dict)
    latest: dict[str, Any] = field(default_factory=dict)  # The latest start's record, which may have saved nothing.
    code: dict[str, str] = field(default_factory=dict)  # Hashes of the source files that made the bundle.
    request: str | None = None  # The bundle that `resume=` names.
    goes_back: bool = False
    ending: dict[str, Any] | None = None  # The last start's stop record, if it finished the run.
    # torchrun takes exit code 75 for a failure, and restarts a run that was meant to stop. This is why it had.
    stays_stopped: str | None = None
    notes: list[str] = field(default_factory=list)


def find_origin(run: Path, resume: bool | int | str, world: World, claim: Claim, again: bool = False) -> Origin:
    """Every rank calls it."""
    origin, candidates = world.on_first(lambda: survey(run, resume, claim.number, again))
    if world.size > 1:
        first = world.on_first(lambda: str(run))
        cure = f"All ranks must name one folder on shared storage, and rank 0 names {first}."
        # Another name may be another mount of the same folder, but is more often a timestamp.
        patience = _VISIBLE_WITHIN if str(run) == first else _VISIBLE_WITHIN / 20
        world.together(lambda: _await(claim.path.parent, [claim.path.name], cure, patience))
    faults: list[str] = []
    for entry in candidates:
        origin.bundle, fault = _open(Checkpoints(run).path(entry), world)
        if origin.bundle:
            origin.past = origin.bundle.manifest.info
            origin.code = world.on_first(lambda: _code_of(run, origin.past["start"]))
            origin.notes += [f"DAMAGED BUNDLE: {fault}. Falling back to {entry.name}." for fault in faults]
            return origin
        faults.append(fault)
    if faults:
        raise agreed(
            DamagedBundle(
                f"{run} has no sound bundle to resume from: {'; '.join(faults)}. Nothing was changed. "
                "Restore the files from a copy, or start again in another folder."
            )
        )
    return origin


def survey(
    run: Path, resume: bool | int | str, claim: int = 0, again: bool = False
) -> tuple[Origin, list[CheckpointId]]:
    """What the folder holds, and the bundles to try. `past` is the last start's until a bundle is chosen."""
    require_whole(run)
    ledger, catalogue = Ledger(run), Checkpoints(run)
    starts = ledger.starts
    origin = Origin(start=max([claim, 1 + ledger.last_start, *(1 + entry.start for entry in catalogue.folders())]))
    opening = next(filter(None, map(ledger.opening, reversed(starts))), {})
    ending = ledger.ending(ledger.last_start)
    if ending and ending["cause"] in (BY_COMMAND, BY_CLOCK) and opening.get("launcher") == launcher():
        origin.stays_stopped = ending["cause"] if restarted_by() == "torchrun" else None
    origin.ending = ending if ending and ending["status"] in ("completed", "early_stopped") else None
    candidates = catalogue.current()
    has_begun = bool(candidates or ledger.progress().step or (catalogue.folders() and not starts))
    if resume is False and has_begun:
        raise ResumableError(
            f"{run} holds a run already. Pass resume=True to continue it, or choose another folder.", kind="run_exists"
        )
    if not isinstance(resume, bool):
        origin.request = str(resume)
        if _request_behind(catalogue, candidates) == origin.request and not again:
            origin.notes.append(f"The run has gone back to {resume!r} already, and continues from its newest bundle.")
        else:
            chosen = catalogue.find(resume, ledger.progress().best_step)
            if chosen.weights_only:
                raise ResumableError(
                    f"{chosen.name} holds only the weights that a `break` left. Choose another bundle.",
                    kind="weights_only",
                )
            origin.goes_back, candidates = True, [chosen]
    origin.past = opening if has_begun and "environment" in opening else {}
    origin.latest = origin.past
    return origin, candidates or ([] if starts else catalogue.folders())


def _code_of(run: Path, start: int) -> dict[str, str]:
    ledger = Ledger(run)
    opening = ledger.opening(start) if start in ledger.starts else None
    return (opening or {}).get("code", {})


def _request_behind(catalogue: Checkpoints, candidates: list[CheckpointId]) -> str | None:
    """A requeued job repeats its command, and must not give up its new work by going back a second time."""
    for entry in candidates:
        try:
            return Manifest.read(catalogue.path(entry)).info.get("request")
        except DamagedBundle:
            continue
    return None


def open_bundle(folder: Path, world: World) -> Bundle:
    bundle, fault = _open(folder, world)
    if not bundle:
        raise agreed(DamagedBundle(fault))
    return bundle


def _open(folder: Path, world: World) -> tuple[Bundle | None, str]:
    """The bundle, or what is wrong with it. Each rank checks a share of its files."""
    if world.size > 1 and not is_remote(folder):
        present = world.on_first(lambda: list_names(folder))
        world.together(lambda: _await(folder, present, "Rank 0 can: check the shared file system."))

    def attempt() -> tuple[Bundle | None, str]:
        try:
            bundle = with_retries(lambda: Bundle(folder, world.rank, world.size))
        except DamagedBundle as error:
            return None, str(error)
        except Exception as error:
            if isinstance(error, PermissionError) or not is_storage_fault(error):
                raise
            return None, f"{folder} cannot be read: {error}"
        lacking = [name for name, kind in _INFO.items() if not isinstance(bundle.manifest.info.get(name), kind)]
        return (None, f"{folder} is not a run's bundle: it has no {lacking[0]}") if lacking else (bundle, "")

    bundle, own_fault = world.together(attempt)
    fault = next(filter(None, world.gather(own_fault)), "")
    return None if fault else bundle, fault


def _await(folder: Path, files: list[str], cure: str, patience: float = _VISIBLE_WITHIN) -> None:
    deadline = time.monotonic() + patience
    # Listing a folder also makes an NFS client forget that a file was missing.
    while missing := set(files).difference(list_names(folder)):
        if time.monotonic() > deadline:
            raise ResumableError(f"This rank cannot see {folder / min(missing)}. {cure}", kind="folder_not_shared")
        time.sleep(0.1)
