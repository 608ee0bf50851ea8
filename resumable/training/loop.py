"""The steps of a run, and all that happens between two of them: record, validate, judge, save, stop."""

import contextlib
import functools
import time
from collections.abc import Generator, Mapping, Sequence
from pathlib import Path
from typing import Any

from resumable.data.loader import Loader
from resumable.distributed.process_group import agreed, is_agreed
from resumable.distributed.seeding import seed_all
from resumable.errors import Diverged, Preempted, ResumableError, SampleError
from resumable.history.ledger import storable
from resumable.history.trackers.base import Tracker
from resumable.history.trackers.console import Display
from resumable.history.writer import Recorder
from resumable.lifecycle.best_score import BestScore, Standing, forget_scores
from resumable.lifecycle.check_plan import BY_CHECK, is_checking
from resumable.lifecycle.check_tracer import Probe
from resumable.lifecycle.checkpointer import Saver
from resumable.lifecycle.save_policy import Cadence
from resumable.lifecycle.state.validation_data import ValidationData
from resumable.lifecycle.stop_requests import BY_CLOCK, PREEMPT, Watch, cause_in
from resumable.storage.bundle.index import CheckpointId
from resumable.storage.bundle.retention import Retention
from resumable.storage.retry import with_retries
from resumable.training.options import Options
from resumable.training.parts import Parts
from resumable.training.start import Start
from resumable.training.step import Step
from resumable.training.validation import Abandoned, InterruptCheck, Validation, validate

_FEW_SKIPS = 5


class Loop:
    def __init__(
        self,
        folder: Path,
        parts: Parts,
        start: Start,
        watch: Watch,
        options: Options,
        validation: Validation | None,
        uniform: bool,
        trackers: Sequence[Tracker],
        display: Display,
    ) -> None:
        self._parts, self._world, self._start, self._watch = parts, parts.world, start, watch
        self.options, self._validation, self._uniform = options, validation, uniform
        self.progress, self._feed = start.progress, start.feed
        self.step: Step | None = None
        # In `fit`, no code runs before a step's batches that could draw a number, or reach into an optimizer.
        self.is_users = True
        self.requests: set[str] = set()
        self.scores: dict[str, float] = start.scores  # Of validations of the weights as they are now.
        self._judge = BestScore(start.description["settings"]["monitor"], options["mode"], options["early_stop"])
        self._cadence = Cadence(options["save_every"])
        self._limits = [options["epochs"], options["max_steps"]]
        self._stopped = start.past.get("stopped_within") == self._limits and not start.goes_back
        self._owes_validation = bool(validation and start.past.get("owes_validation"))
        self._saved_step = self.progress.step if start.resumed and not start.goes_back else None
        self._left = self._warned = False
        self._save_is_due = False
        self._last_skip: dict[str, Any] | None = None
        self._checked_sets = set(validation.sets if validation else ())
        self._first_step = self.progress.step
        self._began = self._validating = 0.0
        self._probe = Probe(parts, start.number) if is_checking(folder) else None
        self.outcome = self._ending()  # (status, cause), once the loop is over.

        if not self.outcome:
            start.check_data()
        # Launching a finished run again records nothing.
        self._repeats = self.outcome and start.adopt_ending()
        self._cleanup = contextlib.ExitStack()
        self._cleanup.enter_context(parts.engine.training(start.batching))
        self._saver = Saver(folder, start, parts.engine, watch, Retention(options["keep_last"], options["keep_best"]))
        self.recorder = Recorder(
            watch, self._world, start, start.total_steps(self.progress), options["log_every"], trackers, display
        )

    def open(self) -> None:
        self._world.together(lambda: None if self._repeats else self.recorder.open())
        if self._repeats:
            assert self.outcome
            self.recorder.say(f"The run has finished at step {self.progress.step:,}, as {self.outcome[1]}.")
            for note in self._start.edits:
                self.recorder.say(note, important=True)
        if self._start.goes_back:
            self._save(self._start.standing)
        if self._probe and not self._owes_validation:
            self._probe.note(self.progress, self.scores)

    def steps(self) -> Generator[Step, None, None]:
        for schedule in self._parts.schedules:
            schedule.refuse_extra_step()
        if self._owes_validation:
            self._decide(None, set())
        while not self.outcome:
            self._began, self._validating, self.scores = time.perf_counter(), 0.0, {}
            try:
                share = self._feed.take()
            except SampleError:
                if self._world.size == 1:  # Other ranks would be in their step already.
                    self._rescue()
                raise
            is_first = self.progress.step == self._first_step
            self.step = Step(self._parts, share, self.progress, self._uniform, self._poll, self.is_users, is_first)
            if self.is_users:
                self.step._seed_shared()
            try:
                yield self.step
            except GeneratorExit:
                # A `break` or an exception. Undo half a step now, before the user's next lines see it.
                self._left = True
                self.step._abandon()
                raise
            if self._left:
                raise ResumableError("The run has ended. Take its steps inside `with rs.Run(...)`.", kind="run_ended")
            self._between_steps(self.step)
        self._finish()

    def _poll(self) -> set[str]:
        """What this rank wants done when the step ends."""
        requests, self.requests = self.requests | self._watch.poll(), set()
        if self._world.rank == 0 and self._cadence.is_due(self.progress.step + 1):
            requests.add("save")
        return requests

    def _between_steps(self, step: Step) -> None:
        standing, requests = self._count(step)
        if self.progress.skips_in_a_row >= self.options["max_skips"]:
            raise self._diverged()
        self._stopped = "stop" in requests
        if self._validation:
            self._owes_validation = step.every(self._validation.every) if self._validation.every else step.ends_epoch
        self._decide(standing, requests)

    def _diverged(self) -> BaseException:
        skipped, step = self.progress.skips_in_a_row, self.progress.step
        cause = f", the last because {self._last_skip['cause']}" if self._last_skip else ""
        return agreed(
            Diverged(
                f"The run has diverged: {skipped} steps in a row were skipped, up to step {step:,}{cause}. "
                "The ledger names their samples. Fix the cause, such as too high a learning rate, and resume, from an "
                "earlier bundle if the weights are corrupt; or raise max_skips."
            )
        )

    def _has_ended_diverged(self) -> bool:
        """A run that ends while it is skipping never reaches max_skips. A few skips may be only bad luck."""
        skipped = self.progress.skips_in_a_row
        return skipped >= max(_FEW_SKIPS, self.options["max_skips"] // 10) or (
            skipped > 0 and not self.progress.updates
        )

    def _count(self, step: Step) -> tuple[Standing | None, set[str]]:
        """Move the cursor past a step, and put it in the ledger."""
        record, requests = step._finish()
        self._last_skip = record.get("skipped")
        self.step = None
        seconds = time.perf_counter() - self._began
        record["seconds"] = self.progress.seconds + seconds
        self.progress.advance(record)
        timing = seconds - self._validating, step._share.waited, step._by_rank
        judged = self._judge.monitor in record["values"]
        standing = self._weigh(record["values"])
        self.recorder.step(record, self.progress, self.scores, judged, timing)
        if self._probe:
            self._probe.see(step._share, record["values"])
        return standing, requests

    def _weigh(self, values: Mapping[str, float]) -> Standing | None:
        if self._judge.monitor not in values:
            return None
        standing = self._judge.judge(self.progress, values)
        for schedule in self._parts.schedules:
            schedule.score(self._judge.for_scheduler(self.progress, standing))
        return standing

    def _decide(self, standing: Standing | None, requests: set[str]) -> None:
        if self._owes_validation:
            standing = self._validate(requests) or standing
        if self._probe and not self._owes_validation:
            self._probe.note(self.progress, self.scores)
            self._probe.kill_if_due(self.progress.step, self._saver.wait)
            requests |= {"save"} if self.progress.step == self._probe.save_step else set()
            requests |= {PREEMPT + BY_CHECK} if self.progress.step >= self._probe.last_step else set()
        if cause := cause_in(requests):
            self._watch.hear(cause)
        self.outcome = self._ending() or (("preempted", cause) if cause else None)
        complaint = self._missing_score()
        self._save_is_due |= "save" in requests
        cannot_wait = self.outcome or self._saver.wants(standing) or (complaint and self._validation)
        if cannot_wait or (self._save_is_due and self._saver.wait_unless_stuck()):
            self._save(standing)
        else:
            self._saver.check()
        if complaint and self._validation:
            self._saver.wait()
            raise agreed(ResumableError(complaint, kind="unknown_score"))
        if complaint and not self._warned:  # A later validation of the user's may give the score.
            self._warned = True
            self.recorder.say(complaint, important=True)

    def _validate(self, requests: set[str]) -> Standing | None:
        """The validation that is due. A preemption leaves it to the next start, and adds itself to `requests`."""
        assert self._validation
        began, lookout = time.perf_counter(), InterruptCheck(self._parts, self._watch.poll)
        try:
            with self._as_after_last_step():
                seen = self._start.validation_data
                values = validate(self._parts, self._validation, self.options["equal_shares"], lookout, seen)
        except Abandoned:
            if cause_in(lookout.requests) == BY_CLOCK and self.progress.step == self._first_step:
                raise agreed(
                    ResumableError(
                        "One validation takes longer than the time limit. Raise the limit.", kind="validation_too_long"
                    )
                ) from None
            return None
        except Exception as error:
            if is_agreed(error) and lookout.left_no_trace():
                self._rescue()
            raise
        finally:
            requests |= lookout.requests
        self._owes_validation = False
        # `evaluate` may have asked for something, such as a stop.
        asked, self.requests = {(request, "request"): [1.0] for request in self.requests}, set()
        requests |= {name for name, _ in self._parts.exchange.add_up("validation's end", self.progress.step, asked)}
        self._stopped |= "stop" in requests
        self.progress.seconds += time.perf_counter() - began
        self.scores |= values
        standing = self._weigh(values)
        self.recorder.scores(values, self.progress, closing=False)
        return standing

    def _as_after_last_step(self) -> contextlib.AbstractContextManager[None]:
        """The training set's epoch may reach a validation set. One that a resume makes up must see the same epoch."""
        train = self._start.train
        if self.progress.step != self._first_step or train.is_stream:  # A stream has always read ahead.
            return contextlib.nullcontext()
        return train.at_epoch(self.progress.epoch if self.progress.cur_step else self.progress.epoch - 1)

    def _rescue(self) -> None:
        """An error between two steps need not cost the finished ones."""
        if self.progress.step and self._saved_step != self.progress.step:
            self._save(None)
            self._saver.wait()

    def _finish(self) -> None:
        assert self.outcome
        self._saver.wait()
        self._feed.close()
        if self._probe:
            self._probe.finish()
            self.outcome = "preempted", BY_CHECK  # What follows training, such as an upload, is no part of a check.
        if self.outcome[0] == "preempted":
            raise agreed(Preempted(self.outcome[1]))
        self._watch.signals.act_at_once()  # All is saved.
        if self._has_ended_diverged():
            raise self._diverged()
        if skipped := self.progress.skips_in_a_row:
            which = f"its last {skipped} steps were skipped" if skipped > 1 else "its last step was skipped"
            self.outcome = self.outcome[0], f"{self.outcome[1]}, but {which}"
            self.recorder.say(f"The run has ended, but {which}. `rs.read(path).skips` says why.", important=True)
        if self.progress.step == self._first_step:  # In the start that took the last step, its save has read ahead.
            with contextlib.suppress(Exception):  # As then: the data set need not have an epoch after the last.
                self._start.train.tell_epoch(self.progress.epoch)
        if self._validation and not self.scores:
            self.add_validation(validate(self._parts, self._validation, self.options["equal_shares"]), 0.0)
        seed_all(self._world.device, self._parts.seeds.init, "after", self.progress.step)

    def _ending(self) -> tuple[str, str] | None:
        (epochs, max_steps), early_stop = self._limits, self.options["early_stop"]
        if self._owes_validation:
            return None
        if epochs and self.progress.epoch >= epochs:
            return "completed", f"it reached epochs={epochs}"
        if max_steps and self.progress.step >= max_steps:
            return "completed", f"it reached max_steps={max_steps}"
        if early_stop and early_stop.has_run_out(self.progress):
            return "early_stopped", f"{self._judge.monitor} last improved at step {self.progress.improved_step:,}"
        return ("early_stopped", "run.stop() was called") if self._stopped else None

    def _missing_score(self) -> str | None:
        """A misspelt monitor would otherwise mean no best bundle and no early stop, in silence."""
        wanted = self.options["keep_best"] or self.options["early_stop"] or self._parts.follows_score
        never_scored = self.progress.best_step is None and not self.progress.stale_validations
        if wanted and self.scores and never_scored:
            return f"monitor is {self._judge.monitor!r}, but validation gave only {', '.join(self.scores)}."
        return None

    def _save(self, standing: Standing | None, weights_only: bool = False) -> None:
        entry = CheckpointId(self._start.number, self.progress.step, weights_only)
        info = {**self._start.description, "start": entry.start, "step": entry.step, "seconds": self.progress.seconds}
        if weights_only:
            state = self._parts.engine.weights()
        else:
            state = self._parts.state(self.progress)
            # Reading ahead comes first, as a new epoch can bring a new layout.
            info["next_batch"] = self._feed.fingerprint()
            info["validation_data"] = dict(self._start.validation_data.records)
            info |= {"layout": self._start.plan.layout, "scores": storable(self.scores)}
            info |= {
                "stopped_within": self._limits if self._stopped else None,
                "owes_validation": self._owes_validation,
            }
        prunes = not self.progress.skips_in_a_row
        self._saver.save(entry, state, info, standing, self.recorder, prunes)
        self._saved_step = entry.step
        self._save_is_due = False
        self._cadence.saved()

    def check_validation_sets(self, sets: Mapping[str, Loader]) -> ValidationData | None:
        """Before `run.validate`: compare the sets that this start has not seen yet with those behind earlier scores.

        Returns what should see the sets' batches, if their scores will count. Every rank calls it.
        """
        if self.step is None:
            return None
        seen = self._start.validation_data
        for name in [name for name in sets if name not in self._checked_sets]:
            self._checked_sets.add(name)
            # A loop may choose other data for each validation, and a resume must not be refused for that.
            is_steady = self._world.on_first(functools.partial(seen.is_steady, name))
            if is_steady and (change := self._start.check_validation_set(name, sets[name])):
                self.recorder.note(f"As intended, {change}.")
                if self._judge.monitor.startswith(f"{name}/"):
                    forget_scores(self.progress)
                    self._saver.forget_scores()
            elif is_steady is None and self._world.rank == 0 and (change := seen.change(name, sets[name])):
                self.recorder.note(f"Unless the loop changes it on purpose, {change}.")
        return seen

    def add_validation(self, values: Mapping[str, float], seconds: float) -> None:
        """Of `run.validate`."""
        new = {name: value for name, value in values.items() if name not in self.scores}
        self.scores |= values if self.step is not None else new
        if self.step is not None:
            self.step._add_validation(values)
            self._validating += seconds
        elif self.outcome and new:
            # After the last bundle, so that a run which is extended goes on as if it had never ended here.
            if self._judge.monitor in new:
                self._judge.judge(self.progress, new)
            if self._repeats:  # There is something to record after all, and a new start withdraws the old scores.
                self._repeats, new = False, self.scores
                self._world.together(self.recorder.open)
            self.recorder.scores(new, self.progress, closing=True)
            self._world.together(lambda: with_retries(self.recorder.sync))  # The next line may read the best step.

    def settle_break(self, ending: bool) -> None:
        """If the user's loop was left early, keep its weights for reading.

        They cannot be resumed from, as there is no telling what the rest of the loop's body would have done.
        """
        if self.outcome or not (self._left or ending):
            return
        self._left = True
        self._parts.exchange.add_up("break", self.progress.step + 1, {})
        if self.step is not None and self.step._is_complete:
            self._count(self.step)
        elif self.step is not None:
            self.step._abandon()
            self.step, self.scores = None, {}
        self.outcome = "interrupted", "the loop was left early; run.stop() ends it at a step that can be resumed from"
        if self.progress.step and self._saved_step != self.progress.step:
            self._save(None, weights_only=True)
        self._saver.wait()
        if self._probe:
            self._probe.finish()
            raise agreed(Preempted(BY_CHECK))

    def close(self, status: str, cause: str) -> None:
        self._left = True
        with self._cleanup:
            if self.step is not None:
                self.step._leave_autocast()
            self._saver.close()
            self.recorder.close(status, cause, self.progress, self.scores)
