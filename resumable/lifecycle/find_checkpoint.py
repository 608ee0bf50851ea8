"""Where a start goes on from: the newest sound checkpoint, a chosen one, or the beginning."""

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
from resumable.lifecycle.check_plan import BY_CHECK
from resumable.lifecycle.stop_requests import BY_CLOCK, BY_COMMAND
from resumable.storage.bundle.index import CheckpointId
from resumable.storage.bundle.manifest import Manifest
from resumable.storage.bundle.reader import Bundle
from resumable.storage.files import is_remote, list_names
from resumable.storage.folder_lock import Claim
from resumable.storage.plain_values import Settings
from resumable.storage.retry import is_storage_fault, with_retries

# How long a shared file system may take to show one rank what another has written.
_VISIBLE_WITHIN = 90.0
# What a manifest's info must have for its bundle to be a run's checkpoint.
_REQUIRED_INFO = {"start": int, "seconds": float, "settings": dict, "environment": dict, "layout": dict, "kept": list}


@dataclass
class Origin:
    """What a start finds in the run's folder.

    Args:
        start: This start's number, from 1.
        checkpoint: What it goes on from, verified. None at the beginning.
        latest_start: The latest start's record, which may have saved nothing. Empty for a new run.
        code: Hashes of the source files that made the checkpoint.
        request: The checkpoint that `resume=` names, if it names one.
        goes_back: Whether this start gives up the steps after that checkpoint.
        ending: The last start's stop record, if it finished the run.
        stays_stopped: Why the run had stopped, if a launcher has restarted it although it was meant to stop.
            torchrun takes the exit code 75 for a failure.
        notes: For the user.
    """

    start: int
    checkpoint: Bundle | None = None
    latest_start: dict[str, Any] = field(default_factory=dict)
    code: dict[str, str] = field(default_factory=dict)
    request: str | None = None
    goes_back: bool = False
    ending: dict[str, Any] | None = None
    stays_stopped: str | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def past(self) -> dict[str, Any]:
        """What the run was saved with, or else what it was last started with. Empty for a new run."""
        return self.checkpoint.manifest.info if self.checkpoint else self.latest_start

    @property
    def settings(self) -> Settings:
        """The settings in `past`."""
        return self.past.get("settings", {})


def find_origin(claim: Claim, resume: bool | int | str, world: World, goes_back_again: bool = False) -> Origin:
    """Find and verify the checkpoint to go on from, passing over damaged ones. Every rank calls it.

    Args:
        claim: This start's claim on the run's folder.
        resume: The user's `resume=`.
        world: The ranks.
        goes_back_again: Whether to go back to the checkpoint that `resume` names, even if the run has done so before.
    """
    run = claim.run
    origin, candidates = world.on_first(lambda: survey(run, resume, claim.number, goes_back_again))
    _require_shared_folder(claim, world)
    faults: list[str] = []
    for candidate in candidates:
        origin.checkpoint, fault = _try_to_open(Checkpoints(run).path(candidate), world)
        if origin.checkpoint:
            origin.code = world.on_first(lambda: _code_of(run, origin.past["start"]))
            origin.notes += [f"DAMAGED BUNDLE: {fault}. Falling back to {candidate.name}." for fault in faults]
            return origin
        faults.append(fault)
    if faults:
        raise agreed(
            DamagedBundle(
                f"{run} has no sound checkpoint to resume from: {'; '.join(faults)}. Nothing was changed. "
                "Restore the files from a copy, or start again in another folder."
            )
        )
    return origin


def survey(
    run: Path, resume: bool | int | str, least_start: int = 0, goes_back_again: bool = False
) -> tuple[Origin, list[CheckpointId]]:
    """Look at what the folder holds, without opening a checkpoint.

    Args:
        run: The run's folder.
        resume: The user's `resume=`.
        least_start: The number that this start has claimed, if it has.
        goes_back_again: As in `find_origin`.

    Returns:
        The origin without its checkpoint, and the checkpoints to try, in order.
    """
    require_whole(run)
    ledger = Ledger(run)
    checkpoints = Checkpoints(run)
    folders = checkpoints.folders()
    last_start = max([ledger.last_start, *(checkpoint.start for checkpoint in folders)])
    origin = Origin(start=max(least_start, last_start + 1))

    latest_start = next(filter(None, map(ledger.opening, reversed(ledger.starts))), {})
    if ending := ledger.ending(ledger.last_start):
        is_launchers_restart = restarted_by() not in (None, "slurm") and latest_start.get("launcher") == launcher()
        if is_launchers_restart and ending["cause"] in (BY_COMMAND, BY_CLOCK, BY_CHECK):
            origin.stays_stopped = ending["cause"]
        if ending["status"] in ("completed", "early_stopped"):
            origin.ending = ending

    candidates = checkpoints.current()
    if not (candidates or ledger.starts):
        candidates = folders  # With neither manifests nor a ledger, they must be reported and not trained over.
    has_begun = bool(candidates or ledger.progress().step)
    if resume is False and has_begun:
        raise ResumableError(
            f"{run} holds a run already. Pass resume=True to continue it, or choose another folder.", kind="run_exists"
        )
    if has_begun and "environment" in latest_start:
        origin.latest_start = dict(latest_start)

    if not isinstance(resume, bool):
        origin.request = str(resume)
        if _earlier_request(checkpoints, candidates) == origin.request and not goes_back_again:
            origin.notes.append(
                f"The run has gone back to {resume!r} already, and continues from its newest checkpoint."
            )
        else:
            origin.goes_back = True
            candidates = [_choose(checkpoints, resume, ledger)]
    return origin, candidates


def open_checkpoint(folder: Path, world: World) -> Bundle:
    """Verify and open the checkpoint in `folder`. Every rank of the `world` calls it."""
    checkpoint, fault = _try_to_open(folder, world)
    if not checkpoint:
        raise agreed(DamagedBundle(fault))
    return checkpoint


def newest_up_to(run: Path, step: int, world: World) -> Bundle | None:
    """Open the newest sound checkpoint of a `run` that is not beyond a `step`. Every rank of the `world` calls it."""
    checkpoints = Checkpoints(run)
    for candidate in world.on_first(checkpoints.current):
        if candidate.step <= step and (checkpoint := _try_to_open(checkpoints.path(candidate), world)[0]):
            return checkpoint
    return None


def _choose(checkpoints: Checkpoints, resume: int | str, ledger: Ledger) -> CheckpointId:
    chosen = checkpoints.find(resume, ledger.progress().best_step)
    if chosen.weights_only:
        raise ResumableError(
            f"{chosen.name} holds only the weights that a `break` left, so no run can go on from it. "
            "Give resume= another checkpoint.",
            kind="weights_only",
        )
    return chosen


def _code_of(run: Path, start: int) -> dict[str, str]:
    ledger = Ledger(run)
    record = ledger.opening(start) if start in ledger.starts else None
    return record.get("code", {}) if record else {}


def _earlier_request(checkpoints: Checkpoints, candidates: list[CheckpointId]) -> str | None:
    """A requeued job repeats its command, and must not give up its new work by going back a second time."""
    for candidate in candidates:
        try:
            return Manifest.read(checkpoints.path(candidate)).info.get("request")
        except DamagedBundle:
            continue
    return None


def _require_shared_folder(claim: Claim, world: World) -> None:
    if world.size == 1:
        return
    first_path = world.on_first(lambda: str(claim.run))
    advice = f"All ranks must name one folder on shared storage, and rank 0 names {first_path}."
    # Another name may be another mount of the same folder, but is more often a timestamp.
    patience = _VISIBLE_WITHIN if str(claim.run) == first_path else _VISIBLE_WITHIN / 20
    world.together(lambda: _wait_to_see(claim.path.parent, [claim.path.name], advice, patience))


def _try_to_open(folder: Path, world: World) -> tuple[Bundle | None, str]:
    """The checkpoint, or what is wrong with it. Each rank verifies a share of its files."""
    if world.size > 1 and not is_remote(folder):
        present = world.on_first(lambda: list_names(folder))
        advice = "Rank 0 can: check the shared file system."
        world.together(lambda: _wait_to_see(folder, present, advice, _VISIBLE_WITHIN))
    checkpoint, own_fault = world.together(lambda: _verify_share(folder, world))
    if fault := next(filter(None, world.gather(own_fault)), ""):
        return None, fault
    return checkpoint, ""


def _verify_share(folder: Path, world: World) -> tuple[Bundle | None, str]:
    try:
        checkpoint = with_retries(lambda: Bundle(folder, world.rank, world.size))
    except DamagedBundle as error:
        return None, str(error)
    except Exception as error:
        if isinstance(error, PermissionError) or not is_storage_fault(error):
            raise
        return None, f"{folder} cannot be read: {error}"
    for name, kind in _REQUIRED_INFO.items():
        if not isinstance(checkpoint.manifest.info.get(name), kind):
            return None, f"{folder} is not a run's checkpoint: it has no {name}"
    return checkpoint, ""


def _wait_to_see(folder: Path, files: list[str], advice: str, patience: float) -> None:
    deadline = time.monotonic() + patience
    # Listing a folder also makes an NFS client forget that a file was missing.
    while missing := set(files).difference(list_names(folder)):
        if time.monotonic() > deadline:
            raise ResumableError(f"This rank cannot see {folder / min(missing)}. {advice}", kind="folder_not_shared")
        time.sleep(0.1)
