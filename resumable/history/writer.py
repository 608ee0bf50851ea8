"""Rank 0 tells the ledger, the trackers and the console what happens."""

import contextlib
import functools
import json
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from resumable.distributed.process_group import World
from resumable.distributed.rendezvous import launcher
from resumable.distributed.seeding import preserved
from resumable.distributed.source_code import package_versions
from resumable.history.backlog import values_since
from resumable.history.ledger import Ledger, Record, add_note, encode, first_line, open_segment, storable
from resumable.history.progress import Progress
from resumable.history.records import SavedRecord, ScoresRecord, Spent, StepRecord, stop_record
from resumable.history.replay_check import recorded_fingerprints, step_fingerprint
from resumable.history.succession import RecentRecords
from resumable.history.throughput import Throughput
from resumable.history.trackers.base import Opening, Tracker
from resumable.history.trackers.console import Console
from resumable.history.trackers.tensorboard import TensorBoard
from resumable.history.wall_time import launch_time
from resumable.storage.append_only_file import AppendOnlyFile
from resumable.storage.bundle.index import CheckpointId
from resumable.storage.bundle.manifest import LARGEST_JSON
from resumable.storage.files import list_names, read_bytes, write_atomically
from resumable.storage.folder_lock import Claim
from resumable.storage.retry import with_retries

# The ledger restates all counters this often, so that a reader finds them near its end.
_RESTATE_EVERY = 500


class StartFacts(NamedTuple):
    """What the history says of a start.

    Args:
        number: The start's number, from 1.
        parent: The checkpoint that it goes on from, or None at the beginning.
        goes_back: Whether the user chose that checkpoint, and so gives up what came after it.
        is_unchanged: Whether settings and data are as they were, so that replayed steps must come out the same.
        may_sum_otherwise: Whether it has other nodes than the checkpoint had, on which NCCL may round otherwise.
        notes: For the user.
        description: The settings, the environment and the models, as in each manifest.
        code: A hash of each of the user's source files.
        total_steps: The step at which the run will end, if that is known.
    """

    number: int
    parent: CheckpointId | None
    goes_back: bool
    is_unchanged: bool
    may_sum_otherwise: bool
    notes: list[str]
    description: Mapping[str, Any]
    code: Mapping[str, str]
    total_steps: int | None = None


class StepTiming(NamedTuple):
    """How long a step took.

    Args:
        seconds: In all, without any validation.
        seconds_waited: For data.
        figures: Each rank's own figures, if there are several ranks.
    """

    seconds: float
    seconds_waited: float
    figures: list[list[float]]


class HistoryWriter:
    """Writes one start's history. Until `open` it does nothing, and another rank than 0 only remembers the records.

    Args:
        claim: The start's claim on the run's folder.
        world: The ranks.
        console: Where messages go.
        trackers: The user's, beside TensorBoard.
        log_every: Steps between the points of the training curves.
        progress: Where the start begins.
    """

    def __init__(
        self,
        claim: Claim,
        world: World,
        console: Console,
        trackers: Sequence[Tracker],
        log_every: int,
        progress: Progress,
    ) -> None:
        self._claim = claim
        self._world = world
        self._console = console
        self._tensorboard = TensorBoard(claim)
        self._other_trackers = list(trackers)
        self._log_every = log_every
        self._throughput = Throughput(world)
        self._ledger: AppendOnlyFile | None = None
        self._start = 0
        self._first_fingerprints: dict[int, str] = {}  # By step, of those that this start replays.
        self._notes: list[str] = []
        self._inexact_kernels: list[str] = []
        self._is_on_other_nodes = False
        self._note_writer: threading.Thread | None = None
        self._recent = RecentRecords(progress) if world.rank > 0 else None
        self._spent = Spent(waiting=0.0, saves=0.0, until=0.0)

    @property
    def is_open(self) -> bool:
        """Whether this rank is writing the ledger."""
        return self._ledger is not None

    def open(self, facts: StartFacts, progress: Progress, take_over: Callable[[], None]) -> None:
        """On rank 0, begin the start's segment of the ledger and open the trackers.

        Args:
            facts: What there is to say of the start.
            progress: Where the run is.
            take_over: Is called before the first write, and raises if the folder is no longer ours.
        """
        folder = self._claim.run
        record = _start_record(facts, progress)
        line = first_line(record)
        with_retries(take_over)
        self._start = facts.number
        self._is_on_other_nodes = facts.may_sum_otherwise
        if facts.is_unchanged:
            self._first_fingerprints = with_retries(
                lambda: recorded_fingerprints(folder, record["parent"], progress.step, facts.description)
            )
        with_retries(lambda: _write_summary(folder / "run.json", facts.description))
        last_logged = with_retries(lambda: Ledger(folder).progress().step)
        opening = Opening(
            folder=folder,
            identity=facts.description["identity"],
            start=facts.number,
            step=progress.step,
            shown_step=0 if facts.goes_back else max(progress.step, last_logged),
            settings=facts.description["settings"],
            recorded_since=functools.partial(values_since, folder, self._log_every),
        )
        with_retries(lambda: self._tensorboard.open(opening))
        self._ledger = with_retries(lambda: open_segment(self._claim, facts.number, line))
        self._console.begin(folder, record, progress)
        self._tell_other_trackers("open", opening)

    def succeed(self, facts: StartFacts, claim: Claim) -> None:
        """On another rank, once rank 0 is gone: begin a further segment, which has the records that its own lacks.

        Args:
            facts: Those of the start that has failed.
            claim: For the start after it.
        """
        assert self._recent
        progress, records = self._recent.continuation(claim.run, facts.number)
        opening = _start_record(facts._replace(notes=[]), progress)
        opening |= {"cause": f"rank {self._world.rank} saves for rank 0", "parent": facts.number, "succeeds": True}
        for record in records:
            if record["kind"] == "step":
                record["fingerprint"] = step_fingerprint(record["values"])
        lines = b"".join([first_line(opening), *map(encode, records)])
        self._claim = claim
        self._start = claim.number
        self._ledger = with_retries(lambda: open_segment(claim, claim.number, lines))

    def count_save(self, seconds: float) -> None:
        """Note that training has stood still for a save, for so many `seconds`."""
        self._spent["saves"] += seconds

    def step(
        self, record: StepRecord, progress: Progress, scores: Mapping[str, float], is_scored: bool, timing: StepTiming
    ) -> None:
        """Record a finished step.

        Args:
            record: The step's line of the ledger.
            progress: Where the run is after it.
            scores: Those of its values that validations inside the step gave.
            is_scored: Whether it has the monitored score, which may have changed the counters.
            timing: How long it took.
        """
        if self._recent:
            self._recent.add(record, progress)
        if not self._ledger:
            return
        self._spent["waiting"] += timing.seconds_waited
        if (now := time.time()) > self._spent["until"] + 1:
            self._spent["until"] = now
            record["spent"] = self._spent
        values = record["values"]
        fingerprint = step_fingerprint(values)
        record["fingerprint"] = fingerprint
        if is_scored or progress.step % _RESTATE_EVERY == 0:
            record["progress"] = vars(progress)
        self._ledger.append(encode(record))
        if "passed_over" in record:  # From here on, the run is meant to differ.
            self._first_fingerprints.clear()
        if self._first_fingerprints.pop(progress.step, fingerprint) != fingerprint:
            self._report_inexact_replay(progress.step)

        self._throughput.add(record["samples"], record["weight"], *timing)
        is_logged = progress.step % self._log_every == 0
        if is_logged and self._throughput.is_due:
            self.show("scalars", progress.step, values | self._throughput.read())
            self.flush()
        elif is_logged or scores:
            self.show("scalars", progress.step, values if is_logged else dict(scores))
        self._console.step(record, progress)
        if scores:
            self._console.scores(scores, progress)

    def scores(self, scores: Mapping[str, float], progress: Progress, is_closing: bool) -> None:
        """Record a validation that took place outside a step.

        Args:
            scores: Its values.
            progress: Where the run is, with these scores counted.
            is_closing: Whether it came after the run's end. A run that is extended then goes on without it.
        """
        record = ScoresRecord(
            kind="closing" if is_closing else "scores",
            step=progress.step,
            values=storable(scores),
            progress=vars(progress),
        )
        if self._recent:
            self._recent.add(record, progress)
        if not self._ledger:
            return
        self._ledger.append(encode(record))
        self.show("scalars", progress.step, dict(scores))
        self.flush()
        self._console.scores(scores, progress)

    def saved(self, checkpoint: CheckpointId) -> None:
        """Record that `checkpoint` has been committed."""
        if not self._ledger:
            return
        record = SavedRecord(kind="saved", start=checkpoint.start, step=checkpoint.step, time=time.time())
        if checkpoint.weights_only:
            record["weights_only"] = True
        self._ledger.append(encode(record))

    def note(self, text: str) -> None:
        """Warn the user of `text`, and keep it for `resumable status`. It is written in the background."""
        if not self._ledger:
            return
        self._console.warning(text)
        self._notes.append(text)
        all_notes = " ".join(self._notes)
        kernels = list(self._inexact_kernels)
        earlier_writer = self._note_writer

        def write() -> None:
            if earlier_writer:
                earlier_writer.join()
            with contextlib.suppress(Exception):  # The next save reports a fault that lasts.
                self._claim.require_intact()
                add_note(self._claim.run, self._start, all_notes, kernels)

        self._note_writer = threading.Thread(target=write, name="resumable-note", daemon=True)
        self._note_writer.start()

    def inexact_kernel(self, name: str) -> None:
        """Record that a kernel of this `name` has run although it has no deterministic form, and say so once."""
        if name in self._inexact_kernels:
            return
        self._inexact_kernels.append(name)
        self._first_fingerprints.clear()  # A replayed step that differs would be no news.
        self.note(
            f"The kernel {name} has no deterministic form, so this run's bits cannot be promised. A resume still "
            "restores all state and the data order. With deterministic=True, the traceback shows what calls it."
        )

    def show(self, method: str, step: int, *arguments: Any) -> None:
        """Call the `method` of that name on every tracker, with `step` and the other `arguments`."""
        if self._has_trackers:
            getattr(self._tensorboard, method)(step, *arguments)
            self._tell_other_trackers(method, step, *arguments)

    def flush(self) -> None:
        """Write the points of the curves that wait in memory."""
        if self._has_trackers:
            self._tensorboard.flush()

    def sync(self) -> None:
        """Make all that has been flushed durable. A save's thread calls it."""
        if self._ledger:
            self._ledger.sync()
        if self._has_trackers:
            self._tensorboard.journal.sync()

    def close(self, status: str, cause: str, progress: Progress, scores: Mapping[str, float]) -> None:
        """Record how the start has ended.

        Args:
            status: Such as "completed" or "preempted".
            cause: Why.
            progress: Where the run is.
            scores: Of the weights as they are now.
        """
        if not self._ledger:
            return
        with contextlib.closing(self._ledger), contextlib.ExitStack() as cleanup:
            cleanup.callback(setattr, self, "_ledger", None)
            if self._has_trackers:
                cleanup.callback(self._tensorboard.journal.close)
            record = stop_record(status, cause)
            record["progress"] = vars(progress)
            record["scores"] = storable(scores)
            record["spent"] = {**self._spent, "until": record["time"]}
            self._ledger.append(encode(record))
            self.flush()
            self._console.end(status, cause, progress)
            if self._note_writer:
                self._note_writer.join()
            # Only a finished run has no later start to make up for what is missing.
            if status in ("completed", "early_stopped"):
                with_retries(self.sync)
            else:
                self.sync()
        if self._world.rank == 0:
            self._tell_other_trackers("close", status)

    @property
    def _has_trackers(self) -> bool:
        return self.is_open and self._world.rank == 0

    def _tell_other_trackers(self, method: str, *arguments: Any) -> None:
        for tracker in list(self._other_trackers):
            try:
                with preserved(self._world.device):
                    getattr(tracker, method)(*arguments)
            except Exception as error:
                self._other_trackers.remove(tracker)
                self._console.warning(f"{type(tracker).__name__} has failed. The run goes on without it: {error!r}")

    def _report_inexact_replay(self, step: int) -> None:
        self._first_fingerprints.clear()
        if self._is_on_other_nodes:
            self.note(
                f"NOT EXACT: step {step:,} differs from when it was first run, on other nodes. NCCL orders its sums by "
                'how the GPUs are connected. With engine="elastic", the bits do not depend on that.'
            )
            return
        self.note(
            f"NOT EXACT: step {step:,} differs from when it was first run. The code or the data has changed, or the "
            "script keeps state that no checkpoint holds. `resumable check` finds out which."
        )


def _start_record(facts: StartFacts, progress: Progress) -> Record:
    if facts.parent:
        cause = f"{'gone back to' if facts.goes_back else 'resumed from'} {facts.parent.name}"
    else:
        cause = "from the beginning"
    return {
        "cause": cause,
        "parent": facts.parent.start if facts.parent else 0,
        "progress": vars(progress),
        "total_steps": facts.total_steps,
        "notes": facts.notes,
        "launcher": launcher(),
        "launched": launch_time(),
        **facts.description,
        "code": facts.code,
        "packages": package_versions(),
    }


def _write_summary(path: Path, description: Mapping[str, Any]) -> None:
    """For people to read. Other programs write a run.json too, and theirs stays."""
    if path.name in list_names(path.parent):
        try:
            is_ours = json.loads(read_bytes(path, LARGEST_JSON)).keys() >= {"settings", "environment", "identity"}
        except (AttributeError, ValueError, RecursionError):
            is_ours = False
        if not is_ours:
            return
    write_atomically(path, json.dumps(description, indent=2).encode() + b"\n")
