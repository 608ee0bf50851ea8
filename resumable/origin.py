"""Where a start goes on from: the newest sound bundle, a chosen one, or the beginning."""

import functools
import os
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from resumable.bundle.manifest import Manifest
from resumable.bundle.read import Bundle
from resumable.catalogue import Catalogue, Entry
from resumable.cluster.world import World, agreed
from resumable.errors import DamagedBundle, ResumableError
from resumable.ledger import Ledger

# How long a shared file system may take to show one rank what another has written.
_VISIBLE_WITHIN = 90.0


@dataclass
class Origin:
    start: int  # This start's number, from 1.
    bundle: Bundle | None = None
    # What the run was started or saved with. Empty for a new run.
    past: dict[str, Any] = field(default_factory=dict)
    request: str | None = None  # The bundle that `resume=` names.
    goes_back: bool = False
    ending: dict[str, Any] | None = None  # The last start's stop record, if it finished the run.
    notes: list[str] = field(default_factory=list)


def find_origin(run: Path, resume: bool | int | str, world: World) -> Origin:
    origin, candidates = world.on_first(lambda: _survey(run, resume))
    if world.size > 1:
        world.together(lambda: _await(run / "lock", "The run's folder must be on storage that all ranks share."))
    faults: list[str] = []
    for entry in candidates:
        origin.bundle, fault = world.together(functools.partial(_try_open, Catalogue(run).path(entry)))
        if not (fault := next(filter(None, world.gather(fault)), "")):
            assert origin.bundle
            origin.past = origin.bundle.manifest.info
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


def _survey(run: Path, resume: bool | int | str) -> tuple[Origin, list[Entry]]:
    ledger, catalogue = Ledger(run), Catalogue(run)
    starts = ledger.starts()
    origin = Origin(start=1 + max([0, *starts, *(entry.start for entry in catalogue.folders())]))
    opening = next(filter(None, map(ledger.opening, reversed(starts))), {})
    ending = ledger.ending(starts[-1]) if starts else None
    origin.ending = ending if ending and ending["status"] in ("completed", "early_stopped") else None
    candidates = catalogue.current()
    # A bundle without its manifest looks like one that was never committed. The ledger knows better.
    if (last := _last_saved(ledger, starts)) and last not in candidates and last > max(candidates, default=Entry(0, 0)):
        candidates.insert(0, last)
    has_begun = bool(candidates or ledger.progress().step or (catalogue.folders() and not starts))
    if resume is False and has_begun and not _was_restarted():
        raise ResumableError(f"{run} holds a run already. Pass resume=True to continue it, or choose another folder.")
    if not isinstance(resume, bool):
        origin.request = str(resume)
        if _request_behind(catalogue, candidates) == origin.request:
            origin.notes.append(f"The run has gone back to {resume!r} already, and continues from its newest bundle.")
        else:
            chosen = catalogue.find(resume, ledger.progress().best_step)
            if chosen.weights_only:
                raise ResumableError(
                    f"{chosen.name} holds only the weights that a `break` left. Choose another bundle."
                )
            origin.goes_back, candidates = True, [chosen]
    if not candidates and has_begun:
        origin.past, candidates = opening, [] if starts else catalogue.folders()
    return origin, candidates


def _last_saved(ledger: Ledger, starts: list[int]) -> Entry | None:
    records = (record for start in reversed(starts) for record in ledger.backwards(start))
    return next((Entry(record["start"], record["step"]) for record in records if record["kind"] == "saved"), None)


def _request_behind(catalogue: Catalogue, candidates: list[Entry]) -> str | None:
    """A requeued job repeats its command, and must not give up its new work by going back a second time."""
    for entry in candidates:
        try:
            return Manifest.read(catalogue.path(entry)).info["request"]
        except DamagedBundle:
            continue
    return None


def _was_restarted() -> bool:
    return any(os.environ.get(name, "0") != "0" for name in ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT"))


def _try_open(folder: Path) -> tuple[Bundle | None, str]:
    try:
        return Bundle(folder), ""
    except DamagedBundle as error:
        return None, str(error)


def _await(path: Path, cure: str) -> None:
    deadline = time.monotonic() + _VISIBLE_WITHIN
    while not path.exists():
        if time.monotonic() > deadline:
            raise ResumableError(f"This rank cannot see {path.parent}. {cure}")
        time.sleep(0.1)
