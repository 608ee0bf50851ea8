"""The life cycle of a run: open its folder, resume, record steps, save, and end.

It knows nothing of gradients. A client, such as our own training loop, computes the steps:

    with Lifecycle(path, world, launch) as lifecycle:
        lifecycle.register("models", models)
        lifecycle.begin(source, RunPlan(limits=Limits(epochs=3)))
        while not lifecycle.outcome:
            batches = lifecycle.next_step()
            ...
            lifecycle.record_step(StepResult(values))
            lifecycle.mark()  # Optional: an error before the next update then saves this step.
            lifecycle.checkpoint_or_stop()
        lifecycle.finish()

Every rank makes the same calls.
"""

import contextlib
import enum
import functools
import time
from collections.abc import Callable, Mapping, Set
from os import PathLike
from types import TracebackType
from typing import Any, Self

from resumable.data.source import BatchSource, StepBatches
from resumable.distributed import launcher_link
from resumable.distributed.metric_reduction import MetricReducer
from resumable.distributed.process_group import World, agreed
from resumable.errors import Fenced, Preempted, ResumableError
from resumable.history.ledger import readable, storable
from resumable.history.progress import Progress
from resumable.history.records import Skip
from resumable.history.writer import StartFacts, StepTiming
from resumable.lifecycle import ending, resume_check
from resumable.lifecycle.best_score import forget_scores
from resumable.lifecycle.check_plan import BY_CHECK, is_checking
from resumable.lifecycle.check_tracer import CheckTracer
from resumable.lifecycle.checkpoint_info import CheckpointInfo
from resumable.lifecycle.checkpointer import LastStep
from resumable.lifecycle.ending import Outcome
from resumable.lifecycle.find_checkpoint import newest_up_to
from resumable.lifecycle.launch import Launch
from resumable.lifecycle.options import LaunchOptions, RunPlan
from resumable.lifecycle.recovery.recovery import CHANGED_OWN_STATE
from resumable.lifecycle.resume_check import ResumeReport
from resumable.lifecycle.run_state import RunState, saved_progress
from resumable.lifecycle.save_policy import SavePolicy, choose_retention
from resumable.lifecycle.scoreboard import Scoreboard
from resumable.lifecycle.start import Start
from resumable.lifecycle.state.compiled_graphs import CompiledGraphs
from resumable.lifecycle.step_result import StepResult
from resumable.lifecycle.stop_requests import SAVE, STOP, Action, Request, preemption_in
from resumable.storage.bundle.index import CheckpointId
from resumable.storage.bundle.reader import Bundle
from resumable.storage.bundle.retention import Standing
from resumable.storage.bundle.writer import Part
from resumable.storage.plain_values import Settings
from resumable.storage.provider import StateProvider
from resumable.storage.retry import is_storage_fault, with_retries


class Phase(enum.Enum):
    """Where a run is. Its state is whole, and can be saved, only between steps."""

    PREPARING = enum.auto()
    BETWEEN_STEPS = enum.auto()
    IN_STEP = enum.auto()
    CLOSED = enum.auto()


class Lifecycle:
    """Saves, restores and stops a run. Entering it takes the folder, finds the checkpoint and seeds the generators.

    Args:
        path: The run's folder or URL.
        world: The ranks.
        options: What is known of the run at its launch.
        settings: Further settings that are known already, such as the precision.
    """

    def __init__(
        self, path: str | PathLike[str], world: World, options: LaunchOptions, settings: Settings | None = None
    ) -> None:
        self.launch = Launch(path, world, options, settings or {})
        self.world = world
        self.reducer = MetricReducer(world)  # Clients meet through it too, so that ranks out of sync are noticed.
        self.phase = Phase.PREPARING
        self.progress = Progress()
        self.outcome: Outcome | None = None  # Once no step is left to take.
        self.owes_validation = False
        self.cleanup = contextlib.ExitStack()  # For the client's own things, which end before the run does.

        self._state = RunState(world)
        self._entered = contextlib.ExitStack()
        self._begun: Start | None = None
        self._own_requests: set[Request] = set()  # This rank's, of which the others have not heard yet.
        self._requests: set[Request] = set()  # Of all ranks, for the end of this step.
        self._was_stopped = False
        self._last_skip: Skip | None = None
        self._has_complained = False
        self._is_all_saved = False  # From the end of the steps, until another begins.
        self._marked_scores: tuple[dict[str, float], Standing | None] = ({}, None)

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            self.launch.open(stack)
            if checkpoint := self.checkpoint:
                self.progress = self.world.together(lambda: saved_progress(checkpoint))
            stack.push(lambda kind, error, trace: self._close(error))
            stack.enter_context(self.cleanup)
            # Other ranks hear of a failure first, as the client's cleanup may be slow, or may itself fail.
            stack.push(lambda kind, error, trace: self._close(error) if ending.is_failure(error) else None)
            self.launch.listener.signals.act_at_once()  # Until the first step has been taken, there is nothing to save.
            self._entered = stack.pop_all()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self.launch.listener.signals.defer()
        self._entered.__exit__(kind, error, trace)

    @property
    def checkpoint(self) -> Bundle | None:
        """The checkpoint that this start goes on from."""
        return self.launch.origin.checkpoint

    @property
    def scores(self) -> dict[str, float]:
        """What validations have given for the weights as they are now."""
        return self._scoreboard.scores if self._begun else {}

    @property
    def _start(self) -> Start:
        assert self._begun, "begin() comes first"
        return self._begun

    # Starting.

    def register(self, name: str, provider: StateProvider) -> None:
        """Make `provider` part of the run's state, in place of any of this `name`. They are restored in this order."""
        self._state.register(name, provider)

    def begin(
        self, source: BatchSource, plan: RunPlan, before_history: Callable[[], object] = lambda: None
    ) -> ResumeReport:
        """Compare this start with the saved run, restore that, and open the history.

        Args:
            source: The training data.
            plan: How far to go, when to save, and what is best.
            before_history: Is called once all is restored. If it refuses the run, nothing has been written yet.
        """
        launch = self.launch
        self._source = source
        self._plan = plan
        self._policy = SavePolicy(plan.saving.save_every)
        if plan.is_rank_independent:  # Which shapes a rank meets first depends on the number of ranks.
            launch.graphs.stop_sharing()
        self.register("graphs", CompiledGraphs(launch.graphs, self.world.rank))
        self.register("data", source)
        self.cleanup.callback(source.close)

        settings, changes = resume_check.compare_start(launch, plan, self._state, self.world)
        retention = choose_retention(plan.saving, launch.origin)
        self._scoreboard = Scoreboard(plan.scoring, keeps_best=retention.best > 0)
        if self.checkpoint:
            self.restore(self.checkpoint, set(changes))
        else:
            state = self._capture()
            self.world.together(lambda: Part(state).check_size())  # What cannot be stored fails now, not hours later.
            source.open()
        if launch.origin.goes_back:
            self._was_stopped = False
        if self._scoreboard.is_upset_by(changes):
            forget_scores(self.progress)
        self.outcome = self._finished()
        if not self.outcome:
            changes |= resume_check.compare_next_batch(launch, source, changes, self.world)
        self._tell_epoch_for_validation()
        before_history()

        facts = resume_check.describe_start(launch, plan, settings, changes, retention, self._state, self.world)
        facts.notes.extend(self._state.notes())
        start = self._make_start(facts)
        if self._scoreboard.is_upset_by(changes):
            start.checkpointer.kept.forget_scores()
        self._tracer = None
        if is_checking(launch.path):
            self._tracer = CheckTracer(launch.origin.start, self.world.rank, launch.inexact_kernels.names)
        if launch.guide:
            launch.guide.report_code()
        self.phase = Phase.BETWEEN_STEPS

        self._is_relaunch = bool(self.outcome and not changes and self._adopt_ending())
        if self.outcome and self._is_relaunch:  # Launching a finished run again records nothing.
            launch.console.info(f"The run has finished at step {self.progress.step:,}, as {self.outcome.cause}.")
            for note in resume_check.notes_on_code(launch.origin, facts.code):
                launch.console.warning(note)
        else:
            start.open_history(self.progress)
        if launch.origin.goes_back:
            self._save(start.checkpointer.kept.newest_standing)
        if self._tracer and not self.owes_validation:
            self._tracer.trace(self._capture(), self.progress, self.scores)
        return ResumeReport(self.checkpoint is not None, changes, facts.notes)

    def restore(self, checkpoint: Bundle, changed: Set[str] = frozenset()) -> None:
        """Put every provider, the data's position and the counters back as they are in a checkpoint.

        It is the one way back, for a resume as for a rollback. The history is not touched.

        Args:
            checkpoint: A verified checkpoint of this run.
            changed: The settings that differ on purpose, whose present values stay.
        """
        info = checkpoint.manifest.info
        self.progress = self._state.restore(checkpoint, changed)
        self._source.open()
        self.progress.epoch, self.progress.cur_step = self._source.position  # Smaller data may have moved it.
        self._scoreboard.clear()
        self._scoreboard.scores = readable(info.get("scores", {}))
        can_validate = self._plan.scoring.validates_between_steps or self._plan.has_code_after_steps
        self.owes_validation = can_validate and bool(info.get("owes_validation"))
        self._was_stopped = info.get("stopped_within") == self._stop_limits()

    def newest_checkpoint(self, up_to: int) -> Bundle | None:
        """Open the newest sound checkpoint whose step is `up_to` at most. Every rank calls it."""
        self._start.wait_for_save()
        return newest_up_to(self.launch.path, up_to, self.world)

    def go_back(self, checkpoint: Bundle, cause: str, before_restore: Callable[[], None]) -> None:
        """Between two steps, give up those after a checkpoint, and go on from it as a new start. Every rank calls it.

        What the providers have decided is saved before it returns, so that a kill cannot undo it.

        Args:
            checkpoint: From `newest_checkpoint`.
            cause: Why, for the ledger.
            before_restore: Makes the client's objects as a new process would have built them.
        """
        self.give_up_mark("the run was going back to an earlier step")
        facts = self._start.facts
        self._source.close()
        self._start.close(Outcome("interrupted", cause), self.progress, self.scores)
        self.launch.start_again(checkpoint)
        before_restore()
        self.restore(checkpoint)
        self._tell_epoch_for_validation()
        self._make_start(resume_check.describe_rollback(facts, self.launch.origin, cause)).open_history(self.progress)
        self._save(standing=None)
        self._start.wait_for_save()

    # Steps.

    def next_step(self) -> StepBatches:
        """Begin a step, and return this rank's batches for it."""
        self._step_began = time.perf_counter()
        self.launch.keep_kernels_deterministic()
        self._watch("first step" if self.progress.step == self._start.first_step else "step", self.progress.step + 1)
        self._batches = self._source.next_step()
        self._seconds_validating = 0.0
        self.outcome = None  # After a pause.
        self._is_all_saved = False
        self._scoreboard.clear()
        self.phase = Phase.IN_STEP
        return self._batches

    def upcoming_batch(self) -> Any:
        """In a step, the next one's first micro-batch, to copy to the device early. None if it must wait its turn."""
        return self._source.upcoming_batch()

    def request(self, request: Request) -> None:
        """Ask all ranks to obey `request` when this step ends. It is enough that one rank does."""
        self._own_requests.add(request)

    def poll(self) -> set[Request]:
        """Take this rank's requests, its own and those from outside, for the caller to pool among the ranks."""
        requests = self._own_requests | self.launch.listener.poll()
        self._own_requests = set()
        for kernel in self.launch.inexact_kernels.take_new():
            requests.add(Request(Action.NAME_KERNEL, kernel))
        if self.world.rank == 0 and self._policy.is_time():
            requests.add(SAVE)
        return requests | self._start.recovery.requests() if self._begun else requests

    def hear(self, requests: Set[Request]) -> None:
        """Note `requests` that the ranks have pooled, for `checkpoint_or_stop` to obey."""
        self._requests |= requests
        if CHANGED_OWN_STATE in requests:
            self._start.recovery.hear_of_change()
        for request in requests:
            if request.action is Action.NAME_KERNEL:
                self._start.history.inexact_kernel(request.cause)

    def record_step(self, result: StepResult) -> float | None:
        """Move the cursor past the step that has this `result`, and put it in the ledger.

        Returns:
            The score for a scheduler that follows it, if the step has the monitored one.
        """
        self.hear(self._pool_requests("the end of the step") if result.requests is None else result.requests)
        self.give_up_mark("the run was recording a step")
        seconds = time.perf_counter() - self._step_began
        result.values |= self.scores
        record = result.as_record(self.progress.step + 1, self._batches, self.progress.seconds + seconds)
        self.progress.advance(record)
        self.phase = Phase.BETWEEN_STEPS
        self.owes_validation = result.owes_validation
        self._was_stopped = STOP in self._requests  # Already now, in case a failing validation leads to a save.
        self._last_skip = result.skip
        self._policy.note_step(self.progress.step)
        launcher_link.report_step(self.progress.step)

        score = self._scoreboard.weigh(result.values, self.progress)
        timing = StepTiming(seconds - self._seconds_validating, self._batches.seconds_waited, result.figures)
        self._start.history.step(record, self.progress, self.scores, score is not None, timing)
        if self._tracer:
            self._tracer.see_step(self._batches, result.values)
        if guide := self.launch.guide:
            guide.see_step(record, self._batches)
            self.hear(guide.requests(self.progress.step, self.owes_validation))
        if self.progress.skips_in_a_row >= self._plan.limits.max_skips:
            raise self._divergence()
        if self.owes_validation:
            self._watch("validation", self.progress.step)
        return score

    def mark(self, is_on_all_ranks: bool = True) -> None:
        """Between two steps, note that the state is whole. If the run fails before the next update, it is saved.

        Args:
            is_on_all_ranks: Whether every rank makes this call, so that they can prepare for the loss of one.
        """
        self._marked_scores = dict(self.scores), self._scoreboard.standing
        self._start.recovery.mark()
        if is_on_all_ranks:
            self._start.recovery.share_own_state(self.progress.step)

    def give_up_mark(self, why: str) -> None:
        """Note that the state is about to change in a way that cannot be taken back. `why` is a clause for the user."""
        if self._begun:
            self._start.recovery.give_up_mark(why)

    def record_owed_validation(self, scores: Mapping[str, float], seconds: float) -> float | None:
        """Record the `scores` of the validation that was owed between two steps, and the `seconds` that it took.

        Returns:
            The score for a scheduler that follows it, if it has the monitored one.
        """
        self.hear(self._pool_requests("the end of the validation"))  # Its code may have asked for a stop.
        self.give_up_mark("the run was recording a validation")
        self.owes_validation = False
        self.progress.seconds += seconds
        self.scores.update(scores)
        score = self._scoreboard.weigh(scores, self.progress)
        if scores:
            self._start.history.scores(scores, self.progress, is_closing=False)
        return score

    def record_scores(self, scores: Mapping[str, float], seconds: float = 0.0, is_alone: bool = False) -> None:
        """Record a validation in a step or after the last.

        Args:
            scores: What it has given.
            seconds: How long it took.
            is_alone: Whether the other ranks may not make this call, so that it must not wait for them.
        """
        if self.phase is Phase.IN_STEP:
            self.scores.update(scores)
            self._seconds_validating += seconds
            return
        new = {name: value for name, value in scores.items() if name not in self.scores}
        self.scores.update(new)
        if not (self.outcome and new):
            return
        # After the last checkpoint, so that a run which is extended goes on as if it had never ended here.
        self._scoreboard.weigh(new, self.progress)
        if self._is_relaunch:  # There is something to record after all, and a new start withdraws the old scores.
            self._is_relaunch = False
            new = self.scores
            self._start.open_history(self.progress)
        self._start.history.scores(new, self.progress, is_closing=True)
        if not is_alone:  # The next line may read the best.
            self.world.together(functools.partial(with_retries, self._start.history.sync))

    @property
    def is_preempted(self) -> bool:
        """Whether the ranks have agreed that this process should end."""
        return preemption_in(self._requests) is not None

    @property
    def should_validate(self) -> bool:
        """Whether a validation is owed, and is not left to the next start as in the run that this one reproduces."""
        return self.owes_validation and preemption_in(self._requests) != BY_CHECK

    @property
    def has_save_that_can_wait(self) -> bool:
        """Whether `checkpoint_or_stop` would save now, and would still do so if it were called only a step later."""
        is_wanted = self._policy.is_due or SAVE in self._requests or self.is_preempted
        return is_wanted and not self._start.checkpointer.kept.admits(self._scoreboard.standing)

    def checkpoint_or_stop(self, must_save: bool = False) -> Outcome | None:
        """Between two steps, save if that is due or if the client `must_save`, and decide whether to go on.

        Returns:
            The outcome if the run is over or preempted, and `finish` is next. Otherwise None.
        """
        self._watch("save", self.progress.step)
        if self._tracer and not self.owes_validation:
            self._tracer.trace(self._capture(), self.progress, self.scores)
            self.hear(self._tracer.follow_plan(self.progress.step, self._start.checkpointer.wait))
        if guide := self.launch.guide:
            self.hear(guide.requests(self.progress.step, self.owes_validation))
        requests = self._requests
        self._requests = set()
        self._was_stopped |= STOP in requests
        if SAVE in requests:
            self._policy.note_request()
        self.outcome = self._finished()
        if cause := preemption_in(requests):
            self.launch.listener.note_preemption(cause)
            self.outcome = self.outcome or Outcome("preempted", cause)

        complaint = self._scoreboard.complaint(self.progress)
        must_fail = complaint and self._plan.scoring.validates_between_steps
        standing = self._scoreboard.standing
        is_ending = bool(self.outcome or must_fail or must_save)
        is_among_best = self._start.checkpointer.kept.admits(standing)
        if self._start.checkpointer.needs_memory and not (is_ending or self.progress.skips_in_a_row):
            self._start.checkpointer.reserve_memory(self._capture())
        if self._policy.should_save(is_ending, is_among_best, self._start.checkpointer.wait_unless_stuck):
            self._save(standing)
        else:
            self._start.checkpointer.check()
            self._policy.note_cost(self._start.checkpointer.seconds_of_last_save)
        if must_fail:
            self._start.checkpointer.wait()
            raise agreed(ResumableError(complaint, kind="unknown_score"))
        if complaint and not self._has_complained:  # A later validation of the user's may still give the score.
            self._has_complained = True
            self.launch.console.warning(complaint)
        return self.outcome

    def wait_for_save(self) -> None:
        """Wait until the last save is committed. Every rank calls it."""
        self._start.wait_for_save()

    def show(self, method: str, *arguments: Any) -> None:
        """Call the trackers' `method` with the present step's number and the other `arguments`."""
        step = self.progress.step + 1 if self.phase is Phase.IN_STEP else self.progress.step
        self._start.history.show(method, step, *arguments)

    def note(self, text: str) -> None:
        """Warn the user of `text`, and keep it for `resumable status`."""
        self._start.history.note(text)

    def accept_change(self, key: str, description: str) -> None:
        """Refuse a change that shows only in mid-run, unless `may_change` covers its `key`. Takes its `description`."""
        self.world.together(lambda: self.launch.settings.permission.require({key: description}))
        self.note(f"As intended, {description}.")
        if self._scoreboard.is_upset_by([key]):
            forget_scores(self.progress)
            self._start.checkpointer.kept.forget_scores()

    # Ending.

    def finish(self) -> None:
        """After the last step, wait until all is saved.

        Raises:
            Preempted: The run is not over, but this process should end.
            Diverged: It has ended on too many skipped steps.
        """
        assert self.outcome
        self._wait_for_last_save()
        self._source.close()
        self._end_check()
        if self.outcome.status == "preempted":
            raise agreed(Preempted(self.outcome.cause))
        self.launch.listener.signals.act_at_once()
        if ending.has_ended_diverged(self.progress, self._plan.limits):
            raise self._divergence()
        if skipped := self.progress.skips_in_a_row:
            which = f"its last {skipped} steps were skipped" if skipped > 1 else "its last step was skipped"
            self.outcome = Outcome(self.outcome.status, f"{self.outcome.cause}, but {which}")
            self.launch.console.warning(f"The run has ended, but {which}. rs.read(path).skips says why.")

    def pause(self, cause: str) -> CheckpointId | None:
        """Wait until all is saved, and count the run as completed for a `cause` unless `next_step` follows.

        Returns:
            The latest checkpoint, if there is any.
        """
        self._wait_for_last_save()
        self.outcome = Outcome("completed", cause)
        if self._tracer:
            self._tracer.finish()
        self.launch.listener.signals.act_at_once()
        return self._start.latest

    def end_early(self, weights: Callable[[], dict[str, Any]]) -> None:
        """End a run whose loop was left, and keep what `weights` gives on each rank for reading.

        No run can go on from them, as there is no telling what the rest of the loop's body would have done.
        """
        self.give_up_mark("the loop had been left")
        if self.phase is Phase.IN_STEP:
            self._scoreboard.clear()
            self.phase = Phase.BETWEEN_STEPS
        cause = "the loop was left early; run.stop() ends it at a step that can be resumed from"
        self.outcome = Outcome("interrupted", cause)
        if not self._start.has_saved(self.progress.step):
            self._start.save_weights(weights(), self.progress)
        self._wait_for_last_save()
        self._end_check()

    def handle_failure(self, error: BaseException, is_beside_stuck_thread: bool = False) -> BaseException:
        """Record what has ended the run, leave no rank waiting, and save the last finished step if that is possible.

        Args:
            error: What this rank has seen.
            is_beside_stuck_thread: Whether the watchdog calls it, as the training thread cannot.

        Returns:
            The error to raise.
        """
        if self._begun:
            self._start.recovery.watchdog.close()
        failure = ending.explain_failure(
            error,
            self.launch.folder.claim,
            self.launch.origin.start,
            self.world,
            self.launch.settings.redactor,
            writes_ledger=bool(self._begun and self._start.history.is_open),
            is_beside_stuck_thread=is_beside_stuck_thread,
        )
        if self.phase is not Phase.PREPARING and not self._is_all_saved:
            self.launch.listener.signals.defer()
            self._was_stopped |= STOP in self._requests and self.phase is Phase.BETWEEN_STEPS
            self._start.rescue(failure, self._last_step(*self._marked_scores))
        try:
            self._close_history(failure.outcome)
        except Exception as later:
            if not (is_storage_fault(later) or isinstance(later, Fenced)):  # Otherwise the first is the one to see.
                raise
        return failure.error

    def _make_start(self, facts: StartFacts) -> Start:
        facts = facts._replace(total_steps=self._plan.last_step(self._source, self.progress))
        end_run = functools.partial(self.handle_failure, is_beside_stuck_thread=True)
        self._begun = Start(self.launch, self.world, self._state, self._plan, facts, self.progress, end_run)
        return self._begun

    def _watch(self, phase: str | None, step: int = 0) -> None:
        self._start.recovery.watchdog.enter(phase, step)

    def _wait_for_last_save(self) -> None:
        self._start.wait_for_save()
        self._watch(None)
        self._is_all_saved = True

    def _close(self, error: BaseException | None) -> None:
        if self.phase is Phase.CLOSED:
            return
        if ending.is_failure(error):
            assert error
            if (to_raise := self.handle_failure(error)) is not error:
                raise to_raise from error
            return
        self._close_history(self.outcome or Outcome("interrupted", "the run was left before its end"))
        if cause := self.launch.listener.signals.cause:
            raise Preempted(cause)  # It is too late to matter to this run, but the script should not go on to another.

    def _close_history(self, outcome: Outcome) -> None:
        self.phase = Phase.CLOSED
        if self._begun:
            self._start.close(outcome, self.progress, self.scores)

    def _adopt_ending(self) -> bool:
        """Whether the run had finished at this very state. If so, take over its closing scores."""
        origin = self.launch.origin
        stop = origin.ending
        if not stop or origin.goes_back or stop.get("progress", {}).get("step") != self.progress.step:
            return False
        self.progress = Progress(**stop["progress"])
        self.scores.update(readable(stop["scores"]))
        return True

    def _tell_epoch_for_validation(self) -> None:
        """The training set's epoch may reach a validation set, which must see the one that an unbroken run shows it."""
        epoch = self.progress.epoch
        if self.owes_validation:
            self._source.tell_epoch(epoch if self.progress.cur_step else epoch - 1)
        elif self.outcome:  # The last save has read ahead, where the data set could.
            with contextlib.suppress(Exception):
                self._source.tell_epoch(epoch)

    def _pool_requests(self, occasion: str) -> set[Request]:
        return self.reducer.meet(occasion, self.progress.step + 1, requests=self.poll()).requests

    def _finished(self) -> Outcome | None:
        if self.owes_validation:
            return None
        return ending.finished(self.progress, self._plan.limits, self._plan.scoring, self._was_stopped)

    def _stop_limits(self) -> list[int | None]:
        return [self._plan.limits.epochs, self._plan.limits.max_steps]

    def _divergence(self) -> BaseException:
        return agreed(ending.divergence(self.progress, self._last_skip["cause"] if self._last_skip else None))

    def _end_check(self) -> None:
        if self._tracer:
            self._tracer.finish()
        if self.launch.guide and self.outcome and self.outcome.status != "preempted":
            self.launch.guide.report_end()
        if self._tracer or self.launch.guide:  # What follows training, such as an upload, is no part of either.
            raise agreed(Preempted(BY_CHECK))

    def _capture(self) -> dict[str, Any]:
        return self._state.capture(self.progress, allows_own_copies=not self._plan.is_rank_independent)

    def _last_step(self, scores: Mapping[str, float], standing: Standing | None) -> LastStep:
        info = CheckpointInfo(
            start=self._start.facts.number,
            step=self.progress.step,
            seconds=self.progress.seconds,
            next_batch=None,
            scores=storable(scores),
            stopped_within=self._stop_limits() if self._was_stopped else None,
            owes_validation=self.owes_validation,
        )
        return LastStep(self.progress, info, standing)

    def _save(self, standing: Standing | None) -> None:
        self._start.save(self._last_step(self.scores, standing), self._capture, self._source.fingerprint_next)
        self._policy.note_save()
