"""Our training loop, as a client of the life cycle. Read `Loop.steps` first."""

import functools
import sys
import time
from collections.abc import Generator, Mapping
from types import FrameType
from typing import Any

from resumable.data.choose_source import choose_source
from resumable.data.device_transfer import BatchMover
from resumable.data.loader import Loader
from resumable.data.own_data import notice_own_data
from resumable.data.source import BatchSource, Sharing, StepBatches, Training
from resumable.data.step_sizes import MicroBatches
from resumable.data.users_sampler import UsersSampler
from resumable.data.validation_batches import require_repeatable
from resumable.distributed.process_group import agreed
from resumable.distributed.seeding import seed_all
from resumable.engines import Batching
from resumable.errors import ResumableError
from resumable.history.progress import Progress
from resumable.lifecycle.ending import is_failure
from resumable.lifecycle.options import RunPlan, ScoreOptions, saving_in
from resumable.lifecycle.state.validation_data import ValidationData
from resumable.lifecycle.stop_requests import BY_CLOCK, preemption_in
from resumable.objects.control_flow import ForLoop, for_loop_at, instruction_of
from resumable.objects.frames import is_generator
from resumable.training.interrupt_check import InterruptCheck, Preemption
from resumable.training.options import Options, limits_in, spike_guard_in
from resumable.training.rollback import Rollback
from resumable.training.spike_guard import SpikeHistory
from resumable.training.spot_check import SpotCheck
from resumable.training.step import Step
from resumable.training.step_attributes import RankIndependentAttributes, StepAttributes
from resumable.training.step_runner import Guards, StepRunner
from resumable.training.step_start import StepStart
from resumable.training.training_setup import TrainingSetup
from resumable.training.validation import Loss, Validation
from resumable.training.validator import Validator

_MOST_STEPS_WITHOUT_LOSS = 50


class Loop:
    """Takes a run's steps, and validates between them.

    Args:
        setup: The models, their engine and the life cycle.
        validation: What to validate between steps, if anything.
        uniform: Whether every step is one backward for each batch and then one update.
        begins_with_batches: Whether no code comes before a step's batches, so that nothing needs seeding for it.
        spot_check_every: The steps between two that are computed twice, or None. Only `fit` can repeat a step.
    """

    def __init__(
        self,
        setup: TrainingSetup,
        validation: Validation | None,
        uniform: bool,
        begins_with_batches: bool,
        spot_check_every: int | None,
    ) -> None:
        self._setup = setup
        self._lifecycle = setup.lifecycle
        self._validation = validation
        self._uniform = uniform
        self._begins_with_batches = begins_with_batches
        self._spot_check_every = spot_check_every
        self._runner: StepRunner | None = None  # Of the step in progress.
        self._was_left = False
        self._for_statement: tuple[FrameType, ForLoop] | None = None  # The one that takes the steps.
        self._checked_sets = set(validation.sets if validation else ())

    def begin(
        self,
        train: Loader,
        options: Options,
        option_values: Mapping[str, list[Any]],
        loss: Loss | None,
        own_loop: FrameType | None,
    ) -> None:
        """Resume the run, or start it.

        Args:
            train: The training data.
            options: The user's.
            option_values: By name, the values of those of the run's options that only `Run` knows.
            loss: The loss, if `fit` calls it.
            own_loop: Otherwise, where the script goes through the steps.
        """
        setup = self._setup
        lifecycle = self._lifecycle
        engine = setup.engine
        sets = self._validation.sets if self._validation else {}
        self._equal_shares = bool(options.get("equal_shares")) or engine.needs_equal_shares
        micro_batches = self._micro_batches(options)
        for name, loader in sets.items():
            require_repeatable(name, loader)
            notice_own_data(loader, setup.world)
        for loader in train, *sets.values():
            loader.patterns = setup.found.inventory.patterns
        sharing = Sharing(self._equal_shares, engine.needs_lockstep, engine.is_rank_independent)
        source = choose_source(
            train, Training(setup.world, setup.seeds, micro_batches, sharing, lifecycle.launch.origin.past)
        )
        self._mover = BatchMover(setup.world.device, train.keep_on_host, is_from_workers=train.workers > 0)

        workers = [loader.workers for loader in (train, *sets.values())]
        plan = self._plan(options, {**option_values, "workers": workers, "num_workers": workers})
        plan.has_left_loop = self._has_left_loop
        for schedule in setup.schedules:
            schedule.learn_length(plan.last_step(source, Progress()), plan.limits.epochs)
            schedule.check_mode(plan.scoring.mode)
        self._look_for_state({"train": train, **sets}, loss, own_loop)
        self._validation_data = ValidationData(sets, train, setup.validation_streams, setup.world)
        lifecycle.register("validation data", self._validation_data)

        sampler = [train.sampler.sampler] if isinstance(train.sampler, UsersSampler) else []
        spikes = self._guard_against_spikes(options, source, [train.dataset] if train.is_stream else sampler)
        if spikes:
            plan.earliest_way_back = spikes.earliest_way_back
        spot_check = self._make_spot_check()

        batching = Batching(micro_batches.counts[-1], train.settings().get("batch_size"), self._equal_shares)
        lifecycle.begin(source, plan, before_history=lambda: lifecycle.cleanup.enter_context(engine.training(batching)))
        lifecycle.cleanup.push(lambda kind, error, trace: self._close(error))
        self._first_step = lifecycle.progress.step
        if not lifecycle.progress.step:  # Later, the checkpoint says which mode they are in.
            engine.switch_optimizers("train")
        self._attributes = StepAttributes(setup.found.forward)
        if engine.is_rank_independent:
            self._attributes = RankIndependentAttributes(setup.found.forward, setup.world.rank)
        self._guards = Guards(StepStart(setup, sampler), spikes, spot_check)
        lifecycle.register("step start", self._guards.start)

    def _guard_against_spikes(self, options: Options, source: BatchSource, data: list[Any]) -> SpikeHistory | None:
        self._rollback: Rollback | None = None
        if not (guard := spike_guard_in(options)):
            return None
        spikes = SpikeHistory(guard)
        self._lifecycle.register("spike guard", spikes)
        if guard.max_rollbacks:
            self._rollback = Rollback(self._setup, spikes, source, data)
        return spikes

    def _make_spot_check(self) -> SpotCheck | None:
        if not self._spot_check_every:
            return None
        spot_check = SpotCheck(self._setup, self._spot_check_every)
        self._lifecycle.cleanup.callback(spot_check.close)
        return spot_check

    def _look_for_state(self, loaders: Mapping[str, Loader], loss: Loss | None, own_loop: FrameType | None) -> None:
        setup = self._setup
        inventory = setup.found.inventory
        setup.tracked.note_members()
        for tracked in setup.tracked:
            inventory.tracked |= {f"{tracked.key} {place}": member for place, member in tracked.members().items()}
        for name, loader in loaders.items():
            inventory.add_data(name, loader.dataset)
            if isinstance(loader.sampler, UsersSampler):  # The data's own source keeps what changes in it.
                inventory.add_data(f"{name} sampler", loader.sampler.sampler)
        validation = self._validation
        callbacks = {"evaluate": validation.evaluate, "after_validation": validation.after} if validation else {}
        setup.found.begin_steps(validation.loss if validation and loss is None else loss, callbacks, own_loop)
        if checkpoint := self._lifecycle.checkpoint:  # Before the model's tensors are compared with the saved ones.
            setup.world.together(lambda: setup.structures.restore(checkpoint, set()))

    def steps(self) -> Generator[Step, None, None]:
        """Yield each step that remains, and do all that comes between two of them."""
        lifecycle = self._lifecycle
        caller = sys._getframe(1)
        if not is_generator(caller) and (statement := for_loop_at(caller.f_code, caller.f_lasti)):
            self._for_statement = caller, statement
        self._take_up()
        while not lifecycle.outcome:
            if self._rollback and self._rollback.is_due:
                self._rollback.go_back()
                self._take_up()
                continue
            runner = yield from self._compute(lifecycle.next_step())
            must_save = self._record(runner, owes_validation=self._is_validation_due(runner))
            if lifecycle.should_validate:
                self._validate_between_steps()
            lifecycle.checkpoint_or_stop(must_save)
            if must_save:
                lifecycle.wait_for_save()
            if runner.was_given_none:
                self._require_some_loss()

        lifecycle.finish()
        if self._validation and not lifecycle.scores:
            lifecycle.record_scores(Validator(self._setup, self._validation, self._equal_shares).run())
        self._setup.engine.switch_optimizers("eval")  # The script's next lines use the weights, or export them.
        seed_all(self._setup.world.device, self._setup.seeds.init, "after", lifecycle.progress.step)

    def validate_for_user(self, validation: Validation) -> dict[str, float]:
        """Run a `validation` that the script asks for, in a step or after the last, and record its scores."""
        began = time.perf_counter()
        if self._was_left:
            self._end_early()
        self._lifecycle.reducer.meet("run.validate()", self._lifecycle.progress.step + 1)
        seen = None
        if self._runner:  # Later scores are compared with these.
            seen = self._validation_data
            self._check_new_sets(validation)
        scores = Validator(self._setup, validation, self._equal_shares, seen=seen).run()
        self._lifecycle.record_scores(scores, time.perf_counter() - began)
        return scores

    def _has_left_loop(self, stack: set[FrameType]) -> bool:
        """A `break` goes unheard while the script still has the steps in a variable."""
        if self._was_left or not self._for_statement:
            return self._was_left
        frame, statement = self._for_statement
        return frame not in stack or instruction_of(frame) not in {statement.head, *statement.inside}

    def _take_up(self) -> None:
        """Go on from a state that has just been built or restored."""
        lifecycle = self._lifecycle
        for schedule in self._setup.schedules:
            schedule.refuse_extra_step()  # Notes where each scheduler is.
        lifecycle.mark(is_on_all_ranks=False)
        if lifecycle.owes_validation:
            self._validate_between_steps()
            lifecycle.checkpoint_or_stop()

    def _compute(self, batches: StepBatches) -> Generator[Step, None, StepRunner]:
        """Let the script compute a step: usually once, twice for a spot check, and never if its data is passed over."""
        spikes = self._guards.spikes
        spot_check = self._guards.spot_check
        is_first = self._lifecycle.progress.step == self._first_step
        runner = StepRunner(self._setup, batches, self._mover, self._attributes, self._guards, self._uniform, is_first)
        self._runner = runner
        if spikes and spikes.is_passed_over(runner.number):
            runner.is_passed_over = True
            return runner
        if not self._begins_with_batches:
            runner.seed_all_ranks_alike()
        yield from self._hand_to_user(runner)
        if spot_check and spot_check.wants_repeat:
            runner.take_back()
            return (yield from self._compute(batches))
        return runner

    def _hand_to_user(self, runner: StepRunner) -> Generator[Step, None, None]:
        try:
            yield Step(runner)
        except GeneratorExit:
            # A `break` or an exception. Take back half a step now, before the user's next lines see it.
            self._was_left = True
            runner.abandon()
            raise
        if self._was_left:
            raise ResumableError(
                "The run has ended, so it has no more steps. Take them inside `with rs.Run(...)`.", kind="run_ended"
            )

    def _record(self, runner: StepRunner, owes_validation: bool) -> bool:
        """Returns whether the step must be saved, as a rollback may need it."""
        result = runner.finish()
        result.owes_validation = owes_validation
        self._runner = None
        had_update = self._lifecycle.progress.updates > 0
        self._feed_back(self._lifecycle.record_step(result))
        if self._lifecycle.progress.updates and not had_update:
            self._setup.found.check()
        must_save = False
        if spikes := self._guards.spikes:
            is_bad = runner.skip is not None and not runner.has_overflowed
            must_save = spikes.observe(runner.number, runner.measured, is_bad)
        self._lifecycle.mark()
        return must_save

    def _require_some_loss(self) -> None:
        """A loss function that has forgotten its `return` must not seem to train."""
        progress = self._lifecycle.progress
        outcome = self._lifecycle.outcome
        is_over = outcome is not None and outcome.status != "preempted"
        if not (progress.weight or progress.skipped_steps) and (is_over or progress.step >= _MOST_STEPS_WITHOUT_LOSS):
            raise ResumableError(
                f"The loss was None for every batch of the first {progress.step:,} steps, so nothing has been trained. "
                "Check that the loss function has a `return`, and that the data set can read its samples.",
                kind="bad_loss_result",
            )

    def _feed_back(self, score: float | None) -> None:
        if score is not None:
            for schedule in self._setup.schedules:
                schedule.score(score, self._lifecycle.progress.epoch)

    def _is_validation_due(self, runner: StepRunner) -> bool:
        if not self._validation:
            return False
        if self._validation.every:
            return runner.number % self._validation.every == 0
        return runner.batches.ends_epoch

    def _validate_between_steps(self) -> None:
        """Run the validation that is owed. A preemption leaves it to the next start."""
        assert self._validation
        lifecycle = self._lifecycle
        began = time.perf_counter()
        interrupts = InterruptCheck(self._setup, may_give_up=True)
        try:
            with self._guards.start.changing_weights():
                scores = Validator(self._setup, self._validation, self._equal_shares, interrupts).run()
        except Preemption:
            if preemption_in(interrupts.requests) == BY_CLOCK and lifecycle.progress.step == self._first_step:
                message = "One validation takes longer than the time limit, so the run cannot get on. Raise the limit."
                raise agreed(ResumableError(message, kind="validation_too_long")) from None
        else:
            self._feed_back(lifecycle.record_owed_validation(scores, time.perf_counter() - began))
            lifecycle.mark()
        lifecycle.hear(interrupts.requests)

    def _check_new_sets(self, validation: Validation) -> None:
        """Compare the sets that this start has not seen yet with those behind the earlier scores."""
        world = self._setup.world
        data = self._validation_data
        for name, loader in validation.sets.items():
            if name in self._checked_sets:
                continue
            self._checked_sets.add(name)
            # A loop may choose other data for each validation, and a resume must not be refused for that.
            is_steady = world.on_first(functools.partial(data.is_steady, name))
            if is_steady is False:
                continue
            change = world.on_first(functools.partial(data.change, name, loader))
            if change and is_steady:
                self._lifecycle.accept_change(f"data.{name}", change)
            elif change:
                self._lifecycle.note(f"Unless the loop changes it on purpose, {change}.")

    def _close(self, error: BaseException | None) -> None:
        if not is_failure(error):
            self._end_early()
        self._was_left = True
        if self._runner:
            self._runner.leave_autocast()

    def _end_early(self) -> None:
        """If the user's loop was left before the run's end, count a whole last step, and keep the weights."""
        lifecycle = self._lifecycle
        if lifecycle.outcome:
            return
        self._was_left = True
        lifecycle.reducer.meet("a `break`", lifecycle.progress.step + 1)
        if self._runner and self._runner.is_complete:
            self._record(self._runner, owes_validation=False)
        elif self._runner:
            self._runner.abandon()
            self._runner = None
        lifecycle.end_early(self._setup.engine.models.capture_weights)

    def _micro_batches(self, options: Options) -> MicroBatches:
        given = options.get("micro_batches")
        if given is None:
            given = self._lifecycle.launch.origin.settings.get("micro_batches")
        return MicroBatches(self._setup.engine.default_micro_batches() if given is None else given)

    def _plan(self, options: Options, option_values: Mapping[str, list[Any]]) -> RunPlan:
        validation = self._validation
        engine = self._setup.engine
        monitor = options.get("monitor")
        scoring = ScoreOptions(
            monitor=validation.monitored(monitor) if validation else monitor or "valid/loss",
            mode=options.get("mode", "min"),
            early_stop=options.get("early_stop"),
            is_fed_back=self._setup.schedules.follow_score,
            validates_between_steps=validation is not None,
        )
        settings = dict(options.get("settings") or {})
        if validation and (scoring.is_fed_back or scoring.early_stop):
            settings["validate_every"] = validation.every  # Only then does it change the run.
        return RunPlan(
            limits=limits_in(options),
            saving=saving_in(options),
            scoring=scoring,
            settings=settings,
            option_values=option_values,
            engine=engine.name,
            is_rank_independent=engine.is_rank_independent,
            is_sharded=any(state.shards for state in engine.models.states.values()),
            notes=self._setup.notes + engine.setup_notes,
        )
