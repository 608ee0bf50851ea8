"""What plain loops, the Trainer and Lightning all do with the life cycle."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Sequence, Set
from os import PathLike
from typing import Any

import torch

from resumable.data.checksum import take_checksum
from resumable.data.fingerprint import Fingerprint
from resumable.data.passes import count_samples
from resumable.data.source import BatchSource, Position, StepBatches
from resumable.distributed.metric_reduction import results, total
from resumable.distributed.process_group import World, agreed
from resumable.distributed.seeding import preserved
from resumable.errors import Hung, Preempted, ResumableError, UnstorableState
from resumable.integrations import randomness
from resumable.integrations.logged_values import LoggedValues
from resumable.integrations.options import ProtectOptions, launch_in, patterns_in, plan_in
from resumable.lifecycle.lifecycle import Lifecycle, Phase
from resumable.lifecycle.settings import seconds
from resumable.lifecycle.state.found.part import summary
from resumable.lifecycle.state.output_files import OutputFiles
from resumable.lifecycle.state.script.provider import Client, ScriptState
from resumable.lifecycle.step_result import StepResult
from resumable.lifecycle.stop_requests import SAVE
from resumable.storage.bundle.index import CheckpointId
from resumable.storage.bundle.reader import Bundle

# They travel with the logged values, under names that no tag has.
_SAMPLES = ("", "samples")
_RANKS_GOING_ON = ("", "going on")


class Session:
    """One start of a protected run. Making it takes the folder and finds the checkpoint.

    A client adds the script's objects to `state`, and calls `begin` once the script is where the checkpoint was saved.
    Then each step is `begin_step`, `end_step` and `settle`. After an epoch's last step, `settle` waits until the code
    that follows the epoch has run, so that a checkpoint holds what its validation has decided.

    Args:
        path: The run's folder or URL.
        options: The user's.
        device: Where the script computes.
        client: Runs the loops.

    Attributes:
        logged: What the script has logged since the ranks last met.
        should_wait: The client may set it to a function that says whether a save that is due must wait for a step.
        has_begun: Whether the script has got to where it was. Until then nothing is recorded.
    """

    def __init__(
        self, path: str | PathLike[str], options: ProtectOptions, device: torch.device, client: Client
    ) -> None:
        self.world = World(options.get("device") or device, timeout=seconds("timeout", options.get("timeout", "30min")))
        is_per_rank = randomness.differs_by_rank(self.world)
        self.lifecycle = Lifecycle(path, self.world, launch_in(options))
        with preserved(self.world.device):  # The script's own seeds govern what it builds.
            self.lifecycle.__enter__()
        self.logged = LoggedValues()
        self.has_begun = False
        self.should_wait: Callable[[], bool] = lambda: False
        self.is_closed = False
        self.plan = plan_in(options)
        self.tracked = {name: each for name, each in options.get("track", {}).items() if not isinstance(each, PathLike)}
        self._tracked_paths = [each for each in options.get("track", {}).values() if isinstance(each, PathLike)]
        self._batches = _no_batches()
        self._step_ended = 0.0
        self._complained_of: set[str] = set()
        self._process = os.getpid()

        launch = self.lifecycle.launch
        with self.closing_on_error():
            self.decided: dict[str, Any] = dict(self._earlier_decisions())
            is_per_rank = self.decided.setdefault("is_random_per_rank", is_per_rank)
            self.keys = randomness.Keys(launch.settings.seeds, self.world, is_per_rank)
            self.state = ScriptState(self.world, launch.settings, patterns_in(options), client)
            self.state.description["protected"] = self.decided
            self.outputs = OutputFiles(launch.path, self.world, launch.guide)
            for output in self._tracked_paths:
                self.outputs.add(output, place=0, is_in_checkpoint=self.checkpoint is not None)
        self.lifecycle.cleanup.enter_context(self.state.watching_optimizers())
        self.lifecycle.register("script", self.state)
        self.lifecycle.register("outputs", self.outputs)

    @property
    def checkpoint(self) -> Bundle | None:
        """The checkpoint that this start goes on from."""
        return self.lifecycle.checkpoint

    @property
    def is_in_step(self) -> bool:
        """Whether a step has begun, and not ended."""
        return self.lifecycle.phase is Phase.IN_STEP

    def begin(self, take_next: Callable[[], None] = lambda: None) -> None:
        """Restore the checkpoint, if there is one, and open the history. `take_next` moves the data, in between."""
        self.logged = LoggedValues() if self.checkpoint else self.logged  # The code on the way has run before.
        self.lifecycle.begin(_Steps(self, take_next), self.plan)
        self.has_begun = True
        self._step_ended = time.perf_counter()

    def begin_step(self) -> None:
        """Begin a step, unless one has begun."""
        if not self.is_in_step:
            self.lifecycle.next_step()

    def see_batches(self, batches: Sequence[Any], indices: Sequence[Any] | None = None) -> None:
        """Note the step's `batches` before the script gets them. Of a single one, the `indices` may be known."""
        self._batches.forget_notes()  # They were of an outer loop's item.
        for number, batch in enumerate(batches):
            self._batches.note(batch, number * self.world.size + self.world.rank, count_samples(batch), indices)

    def end_step(self, goes_on: bool, ends_epoch: bool = True, seconds_waited: float = 0.0) -> bool:
        """Record a step. Every rank calls it.

        Args:
            goes_on: Whether this rank's loop has a further step.
            ends_epoch: Whether it ends an epoch if no rank's loop goes on.
            seconds_waited: For data.

        Returns:
            Whether any rank's loop goes on. If not, the code after the loop comes before `settle`.
        """
        lifecycle = self.lifecycle
        batches = self._batches
        terms = {**self.logged.take_terms(), **batches.checksum.terms()}
        terms[_SAMPLES] = [sum(batches.sizes.values())]
        terms[_RANKS_GOING_ON] = [int(goes_on)]
        meeting = lifecycle.reducer.meet("the end of a step", lifecycle.progress.step + 1, terms, lifecycle.poll())
        any_goes_on = meeting.totals.pop(_RANKS_GOING_ON) > 0
        batches.all_samples = [range(int(meeting.totals.pop(_SAMPLES)))]  # type: ignore[list-item]
        batches.ends_epoch = ends_epoch and not any_goes_on
        batches.seconds_waited = seconds_waited
        result = StepResult(results(meeting.totals), owes_validation=not any_goes_on, requests=meeting.requests)
        result.data_checksum = take_checksum(meeting.totals)
        lifecycle.record_step(result)
        self._step_ended = time.perf_counter()
        return any_goes_on

    def settle(self, must_save: bool = False) -> None:
        """Save if that is due, or if the client `must_save`. The state must be whole. Every rank calls it.

        Raises:
            Preempted: This process should end.
        """
        lifecycle = self.lifecycle
        if lifecycle.owes_validation:
            meeting = lifecycle.reducer.meet("the code after a loop", lifecycle.progress.step, self.logged.take_terms())
            lifecycle.record_owed_validation(results(meeting.totals), time.perf_counter() - self._step_ended)
        lifecycle.mark()
        self._save_or_stop(must_save)

    def can_finish_step_after(self, error: BaseException) -> bool:
        """Whether to record the step in progress before raising an `error` that has come from reading the next item."""
        is_hang = isinstance(error, Hung | Preempted)  # Other ranks may then be stuck too.
        return self.is_in_step and (isinstance(error, Exception) or (is_hang and self.world.size == 1))

    @contextlib.contextmanager
    def reading_ahead(self, finish_step: Callable[[], None]) -> Iterator[None]:
        """Surround the reading of the next step's batches. If that fails, `finish_step` first counts the one before."""
        try:
            yield
        except BaseException as error:
            if self.can_finish_step_after(error):
                finish_step()
            raise

    def request_save(self) -> None:
        """Save at the next `settle`. Every rank calls it."""
        self.lifecycle.hear({SAVE})

    def require_permission(self, key: str, change: str) -> None:
        """Refuse a resume for a `change`, unless `may_change` covers its `key`. Every rank calls it."""
        self.world.together(lambda: self.lifecycle.launch.settings.permission.require({key: change}))
        self.plan.notes = [*self.plan.notes, f"As intended, {change}."]

    def stop_if_preempted(self) -> None:
        """Before the code that follows a loop, which may take long, save and end if that has been asked for."""
        self.lifecycle.mark(is_on_all_ranks=False)
        if self.lifecycle.is_preempted:
            self._save_or_stop(must_save=False)

    def pause(self) -> CheckpointId | None:
        """Count the run as completed unless further steps follow, and return its latest checkpoint."""
        self.lifecycle.give_up_mark("no step had finished since the last loop")
        self.state.drop_mark()
        return self.lifecycle.pause("the script's loops have ended")

    def check_state(self) -> list[str]:
        """After the first step, refuse state that no checkpoint could hold. Every rank calls it.

        Returns:
            The paths of what a checkpoint would hold now, beside models and optimizers.
        """
        self.state.before_capture()
        self.world.together(self.state.capture)
        everyones = self.world.gather(self.state.findings.unstorable)
        if unstorable := {path: why for theirs in everyones for path, why in theirs.items()}:
            raise agreed(UnstorableState(_cannot_store(unstorable)))
        return self.state.findings.saved

    def tell_what_is_protected(self, others: list[str]) -> None:
        """List the models, optimizers and schedulers, and the `others` by their paths."""
        found = [group.found for group in self.state.groups]
        names = [name for each in found for name in (*each.models, *each.optimizers, *each.scalers)]
        names += [f"the {type(scheduler).__name__}" for each in found for scheduler in each.schedulers.values()]
        listed = summary(list(dict.fromkeys([*names, *others])), shown=30) or "the position in the loops"
        self.lifecycle.launch.console.info(f"Protecting {listed}. track= adds to these, and leave_out= leaves any out.")

    @contextlib.contextmanager
    def closing_on_error(self) -> Iterator[None]:
        """End the run if the `with` block raises."""
        try:
            yield
        except BaseException as error:
            self.close(error)
            raise

    def close(self, error: BaseException | None = None) -> None:
        """Record how the start has ended, perhaps by an `error`, and free the folder. It waits for no other rank."""
        if self.is_closed or os.getpid() != self._process:
            return
        self.is_closed = True
        lifecycle = self.lifecycle
        signals = lifecycle.launch.listener.signals
        signals.defer()
        if error is None and signals.cause:
            error = Preempted(signals.cause)  # It was raised in the script's own code.
        try:
            if lifecycle.outcome and self.logged:
                lifecycle.record_scores(results(total(self.logged.take_terms())), is_alone=True)
        finally:
            lifecycle.__exit__(type(error) if error else None, error, error.__traceback__ if error else None)

    def new_batches(self) -> StepBatches:
        """The life cycle's account of a step's data, which `end_step` fills in."""
        self._batches = _no_batches()
        return self._batches

    def _save_or_stop(self, must_save: bool) -> None:
        if self.lifecycle.has_save_that_can_wait and not must_save and any(self.world.gather(self.should_wait())):
            return
        self.state.findings.unstorable.clear()
        outcome = self.lifecycle.checkpoint_or_stop(must_save)
        unstorable = self.state.findings.unstorable
        if new := {path: why for path, why in unstorable.items() if path not in self._complained_of}:
            self._complained_of.update(new)
            self.lifecycle.note(f"NOT EXACT: checkpoints go on without some state. {_cannot_store(new)}")
        if outcome:
            self.lifecycle.finish()

    def _earlier_decisions(self) -> dict[str, Any]:
        past = self.lifecycle.launch.origin.past
        if past and "protected" not in past:
            raise agreed(
                ResumableError(
                    f"{self.lifecycle.launch.path} holds a run of rs.Run, which rs.protect cannot continue. "
                    "Choose another folder.",
                    kind="run_exists",
                )
            )
        return past.get("protected", {})


class _Steps(BatchSource):
    """Stands for the data, which the script reads itself."""

    def __init__(self, session: Session, take_next: Callable[[], None]) -> None:
        self.position = Position()
        self._session = session
        self._take_next = take_next

    def restore(self, checkpoint: Bundle, changed: Set[str]) -> None:
        progress = checkpoint.load("run", "progress")
        self.position = Position(progress["epoch"], progress["cur_step"])

    def open(self) -> None:
        self._take_next()

    def next_step(self) -> StepBatches:
        return self._session.new_batches()

    def steps_until(self, epochs: int, position: Position) -> int | None:
        return None

    def fingerprint_next(self) -> Fingerprint | None:
        return None

    def is_next(self, saved: Fingerprint, may_begin_epoch: bool) -> bool:
        return True

    def close(self) -> None:
        return


def _no_batches() -> StepBatches:
    return StepBatches([], [], iter(()), ends_epoch=False)


def _cannot_store(unstorable: dict[str, str]) -> str:
    path, obstacle = next(iter(unstorable.items()))
    others = f" The same goes for {summary(list(unstorable)[1:])}." if len(unstorable) > 1 else ""
    advice = obstacle if obstacle.endswith(".") else f"{obstacle}, which cannot be stored without pickling."
    return (
        f"{path} is or holds a {advice}{others} If training does not depend on it, pass "
        f'rs.protect(..., leave_out=["{path}"]).'
    )
