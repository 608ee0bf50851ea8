"""What happens in one step: hand out the batches, take their losses, decide, and update."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from resumable.data.device_transfer import BatchMover
from resumable.data.source import StepBatches
from resumable.data.workers import BatchRequest
from resumable.devices.numbers import Number
from resumable.devices.traits import has_streams
from resumable.distributed.metric_reduction import results
from resumable.distributed.process_group import agreed
from resumable.distributed.seeding import seed_all
from resumable.engines import OtherClip, Update
from resumable.errors import ResumableError, StateGone
from resumable.history.records import Skip
from resumable.lifecycle.state.schedule import Schedule
from resumable.lifecycle.step_result import StepResult
from resumable.training.grad_scaler_check import refuse_scaled_loss
from resumable.training.gradient_guard import GradientGuard
from resumable.training.loss_output import Mean, Sum, normalize_loss, require_loss_is_optional
from resumable.training.loss_rules import FIRST_RULES
from resumable.training.metrics import Noted
from resumable.training.optimizer_update import (
    Clip,
    SkipCause,
    StepNumbers,
    UpdateDecision,
    check_clipping,
    decide_update,
)
from resumable.training.spike_guard import SpikeHistory
from resumable.training.spot_check import SpotCheck
from resumable.training.step_attributes import StepAttributes
from resumable.training.step_metrics import StepMetrics
from resumable.training.step_start import StepStart
from resumable.training.training_setup import TrainingSetup

# Hashing tracked state in every step would cost too much. Saves compare the ranks' copies too.
_STEPS_CHECKED = 3


class Guards(NamedTuple):
    """What watches over the steps.

    Args:
        start: Takes half a step back.
        spikes: Knows which losses and gradient norms are spikes, if the user has asked for that.
        spot_check: Has steps computed twice, if the user has asked for that.
    """

    start: StepStart
    spikes: SpikeHistory | None
    spot_check: SpotCheck | None


class _NotFinite(Exception):
    """Ends an optimizer's step from inside its closure."""


class StepRunner:
    """Runs one step. The user sees it only through a `Step`, which documents the calls that they share.

    Args:
        setup: The models, their optimizers and the engine.
        batches: This rank's share of the step.
        mover: Puts the batches on the device.
        attributes: Takes back what the step does to plain attributes.
        guards: What an error in the step goes back to, and what may hold its update back.
        uniform: Whether the step is one backward for each batch and then one update.
        is_first: Whether it is this start's first step.
    """

    def __init__(
        self,
        setup: TrainingSetup,
        batches: StepBatches,
        mover: BatchMover,
        attributes: StepAttributes,
        guards: Guards,
        uniform: bool,
        is_first: bool,
    ) -> None:
        self.progress = setup.lifecycle.progress
        self.number = self.progress.step + 1
        self.batches = batches
        self.samples = [index for batch in batches.all_samples for index in batch]
        self.skip: Skip | None = None
        self.was_given_none = False  # In place of a loss.
        self.measured: dict[str, float] = {}  # By tag, each loss and gradient norm that an update was decided on.
        self.is_passed_over = False  # After a rollback. The script never sees such a step.
        self.has_overflowed = False  # At a loss scale that was still being lowered.
        self._setup = setup
        self._engine = setup.engine
        self._mover = mover
        self._attributes = attributes
        self._start = guards.start
        self._spot_check = guards.spot_check
        self._spike_limits = guards.spikes.limits() if guards.spikes else {}
        self._runs_ahead = has_streams(setup.world.device)  # Whether the host queues work, and waits for it later.
        self._uniform = uniform
        self._is_first = is_first
        self._guard = GradientGuard(setup.engine, self.number)
        self._metrics = StepMetrics(setup.lifecycle, batches)
        self._values: dict[str, Noted] = {}  # Those that are the same on every rank, such as the learning rate.

        # Where the script is in its passes over the batches.
        self._passes = 0
        self._is_iterating = False
        self._request: BatchRequest | None = None
        self._batch_number = 0
        self._batch: Any = None  # As the script has it, which may have added or masked its labels.
        self._autocast: contextlib.AbstractContextManager[Any] | None = None
        self._tracked_before: str | None = None

        # For each optimizer with gradients, all those that its backward calls name.
        self._pending: dict[Schedule, list[Schedule]] = {}
        self._done: list[Schedule] = []  # Those whose update has been called.
        self._stepped: list[Schedule] = []  # Those whose optimizer has then taken a step.
        self._is_abandoned = False
        self._ends_with_update = False  # By the script's promise, so that the ranks need not meet again.
        self._is_closed = False

        self._engine.begin_step(len(batches.all_samples))
        self._start.begin_step()
        if self._spot_check:
            self._spot_check.begin_pass(self.number)
        attributes.begin_step()

    @property
    def is_filler(self) -> bool:
        """Whether the present batch is a repeat that counts for nothing."""
        return self._request is not None and not self._request.counts

    @property
    def is_complete(self) -> bool:
        """Whether every optimizer has had its update."""
        return len(self._done) == len(self._setup.schedules)

    def each_batch(self) -> Iterator[Any]:
        """Go through this rank's batches, each on the device, under autocast and with its own random numbers."""
        device = self._setup.world.device
        self._passes += 1
        self._is_iterating = True
        is_checked = self._engine.is_rank_independent and self.number <= _STEPS_CHECKED
        self._tracked_before = self._setup.hash_of_tracked(is_thorough=False) if is_checked else None
        self._attributes.begin_pass()
        try:
            for number in range(len(self.batches.requests)):
                self.leave_autocast()
                batch = self.batches.batch(number)
                self._batch = self._mover.move(self._spot_check.batch(number, batch) if self._spot_check else batch)
                request = self.batches.request(number)
                self._request = request
                self._batch_number = number
                self._engine.enter_batch(request.slot)
                self._attributes.enter_batch(request.slot)
                if not request.samples:  # All were left out.
                    continue
                if self._runs_ahead and self._guard.is_watching:
                    self._secure_gradients()
                seed_all(device, self._setup.seeds.dropout, *request.position("forward"), self._passes)
                self._autocast = self._engine.precision.autocast()
                self._autocast.__enter__()
                yield self._batch
        finally:
            self._is_iterating = False
        self._leave_batches()

    def backward(self, result: Any, optimizer: Optimizer | None) -> None:
        """Add the gradient of the loss in `result`, for one `optimizer` or with None for all."""
        schedules = self._choose(optimizer)
        for schedule in schedules:
            if self._pending.setdefault(schedule, schedules) != schedules:
                raise ResumableError(
                    f"Some calls of step.backward() in this step name {schedule.name}, and others name no optimizer. "
                    "Name it in all that are for it, or in none.",
                    kind="optimizer_named_inconsistently",
                )
        if result is None:
            self.was_given_none = True
            require_loss_is_optional(self._engine.needs_lockstep, self._setup.world.size)
            return
        samples, count = self._samples_behind_loss()
        loss, weight, output = normalize_loss(result, self._batch, count, self._setup.loss_rules)
        if self.skip:
            return
        if self._is_first:
            refuse_scaled_loss(loss)

        if self.is_filler:
            weight = 0.0
        else:
            self._metrics.add_loss([schedule.tag for schedule in schedules], loss, weight, output.metrics, samples)

        self._guard.check()
        self._engine.require_shapes([schedule.optimizer for schedule in schedules])
        is_last = self._uniform and self._request is not None and self._batch_number == len(self.batches.requests) - 1
        # autograd has a thread for each accelerator. With only one, handing the pass over to it just costs time.
        with torch.autograd.set_multithreading_enabled(False) if self._runs_ahead else contextlib.nullcontext():
            self._engine.backward(loss, weight, [schedule.optimizer for schedule in schedules], is_last)
        self._guard.watch()

    def update(
        self,
        optimizer: Optimizer | None,
        clip_norm: float | None,
        norm_type: float,
        closure: Callable[[], None] | None,
        ends_step: bool,
    ) -> bool:
        """Apply the step's gradient, and return whether an optimizer has taken a step."""
        self._check_update_is_in_place()
        check_clipping(clip_norm, norm_type)
        if self._request:
            self._leave_batches()
        self._guard.check()
        schedules = self._choose(optimizer)
        self._engine.require_shapes([schedule.optimizer for schedule in schedules])
        self._done += schedules
        # An update that follows a skipped one has no meeting of its own.
        self._ends_with_update = ends_step and self.is_complete and not self.skip

        stepped: list[Schedule] = []
        if not self.skip:
            limit = self._engine.clip_norm(clip_norm)
            with contextlib.suppress(_NotFinite):
                stepped = self._apply(schedules, Clip(limit, norm_type) if limit else None, closure)
        self._stepped += stepped
        self._is_closed = ends_step
        for schedule in schedules:
            self._pending.pop(schedule, None)
            self._engine.clear(schedule.optimizer)
            if schedule.clears_more:
                schedule.optimizer.zero_grad()
        if self.skip:
            self._roll_back()
            return False
        if any(schedule.needs_closure for schedule in schedules):
            self._engine.settle()
        return bool(stepped)

    def log(self, name: str, value: Number | Mean | Sum) -> None:
        """Add `value` to the metric `train/name`."""
        if self._is_closed:
            raise ResumableError(
                f"step.log({name!r}) was called after step.update(ends_step=True). Log first, or leave out ends_step.",
                kind="step_has_ended",
            )
        # Outside the batches every rank logs the same, which would count once for each of them.
        is_echo = self._engine.is_rank_independent and not self._request and self._setup.world.rank > 0
        if not (self.is_filler or is_echo):
            self._metrics.log(name, value)

    def finish(self) -> StepResult:
        """End the step: meet the other ranks, step the schedulers, and say what the step has done."""
        self.leave_autocast()
        self._guard.release()
        schedules = self._setup.schedules
        for schedule in schedules:
            schedule.refuse_extra_step()
        if not self._ends_with_update:
            self._metrics.meet("the end of the step", {(schedule.name, "pending"): [1.0] for schedule in self._pending})
        if not (self._uniform and self._done):  # A forward pass may have followed the update.
            self._engine.settle()
        self._setup.lifecycle.give_up_mark("the step was being finished")
        if not self._done and any(part == "pending" for _, part in self._metrics.totals):
            self.skip = Skip(cause=SkipCause.NO_UPDATE.value, samples=sorted(self.samples))
        for schedule in self._pending:
            self._engine.clear(schedule.optimizer)

        values = results(self._metrics.totals) | {tag: float(value) for tag, value in self._values.items()}
        if self.skip:
            self._roll_back()
            for schedule in self._done:
                if f"{schedule.tag}/loss/nonfinite" in values:
                    values[f"{schedule.tag}/loss"] = math.nan  # The mean of the finite rest would hide the event.
                norm_tag = f"{schedule.tag}/grad_norm"
                is_spike = self.skip["cause"] == SkipCause.SPIKE.value
                values[norm_tag] = self.measured.get(norm_tag, math.nan) if is_spike else math.nan
        elif self._stepped:
            self._engine.after_update(self.progress.updates)
            for schedule in self._stepped:
                schedule.tick("update", self.progress.updates + 1)
        self._engine.require_shapes()
        if self.batches.ends_epoch:
            for schedule in schedules:
                schedule.tick("epoch", self.progress.epoch + 1)
                schedule.tell_epochs(self.progress.epoch + 1)
        return StepResult(
            values,
            weight=self._metrics.totals.get(("train/loss", "weight"), 0.0),
            skip=self.skip,
            is_idle=not self._stepped,
            is_passed_over=self.is_passed_over,
            requests=self._metrics.requests,
            figures=self._metrics.figures,
            data_checksum=self._metrics.data_checksum,
        )

    def take_back(self) -> None:
        """Undo a step whose update has been held back, so that it can be computed again."""
        self._guard.release()
        self._setup.lifecycle.hear(self._metrics.requests)
        try:
            self._start.rewind(contextlib.ExitStack())  # It is never closed, so all stays rewound.
        except StateGone as obstacle:
            raise ResumableError(
                f"Step {self.number:,} cannot be computed a second time, as {obstacle}. Leave out spot_check_every.",
                kind="cannot_repeat_step",
            ) from None

    def abandon(self) -> None:
        """Take the step back because the loop was left in it, unless it has had all its updates."""
        self.leave_autocast()
        self._guard.release()
        if not (self.is_complete or self._is_abandoned):
            self._roll_back()
        self._is_abandoned = True

    def leave_autocast(self) -> None:
        """Turn off the autocast that the present batch was given under."""
        if self._autocast:
            self._autocast.__exit__(None, None, None)
            self._autocast = None

    def _samples_behind_loss(self) -> tuple[list[int], int]:
        """Their indices, and how many of them count."""
        if self._request:
            samples = self._request.samples
            return samples, self._setup.loss_rules.sample_count(len(samples), self.batches.size(self._batch_number))
        requests = map(self.batches.request, range(len(self.batches.requests)))
        samples = [index for request in requests if request.counts for index in request.samples]
        return samples, len(samples)

    def _roll_back(self) -> None:
        with self._start.changing_weights():
            self._engine.roll_back()
        self._attributes.roll_back()

    def _apply(self, schedules: list[Schedule], clip: Clip | None, repeat: Callable[[], None] | None) -> list[Schedule]:
        for schedule in schedules:
            for tag, rate in schedule.rates().items():
                self._values[tag] = self._setup.world.readout.number(rate)  # A compiled optimizer's is on the device.
        if self._engine.precision.is_scaled:
            self._values["train/loss_scale"] = self._engine.precision.scale
        self._meet_for_update()
        self._engine.settle()  # Now, so that nothing after the update needs another rank.
        needs_closure = any(schedule.needs_closure for schedule in schedules)
        update = Update(
            optimizers=[schedule.optimizer for schedule in schedules],
            other_clip=self._other_clip(clip),
            # If a later update of this step turns out not to be finite, this one is taken back.
            is_revocable=needs_closure or not self.is_complete,
            closure=self._closure(schedules, clip, repeat) if needs_closure else None,
        )

        def decide(summed_norms: dict[Optimizer, float]) -> dict[Optimizer, float]:
            factors = self._decide(schedules, clip, summed_norms, is_repeat=False)
            if factors and not update.is_revocable:
                self._setup.lifecycle.give_up_mark("the optimizer had begun its update")
            return factors

        with self._start.updating(update.is_revocable):
            stepped = self._engine.update(update, decide)
        return [schedule for schedule in schedules if schedule.optimizer in stepped]

    def _other_clip(self, clip: Clip | None) -> OtherClip | None:
        if clip is None or clip.order == 2:
            return None
        # A run that began under the first rules clips each optimizer alone, and must keep its bits.
        return OtherClip(*clip, is_for_each_alone=self._setup.loss_rules.version == FIRST_RULES)

    def _decide(
        self, schedules: list[Schedule], clip: Clip | None, summed_norms: dict[Optimizer, float], is_repeat: bool
    ) -> dict[Optimizer, float]:
        """The engine's one call back. Returns the factor for each optimizer that is to take a step.

        It `is_repeat` in a closure's later passes, which only have to be finite.
        """
        if self._runs_ahead:
            self._metrics.meet(self._update_occasion())
        totals = self._metrics.totals
        numbers = StepNumbers(
            weights={each.name: totals.get((f"{each.tag}/loss", "weight"), 0.0) for each in schedules},
            summed_norms={each.name: summed_norms[each.optimizer] for each in schedules},
            has_nonfinite_loss=any(totals.get((f"{each.tag}/loss", "nonfinite")) for each in schedules),
        )
        decision = decide_update(numbers, clip)
        if not is_repeat:
            decision = self._guarded(decision, schedules, numbers)
        if decision.skip is SkipCause.LOSS:
            self.skip = Skip(cause=decision.skip.value, samples=self._metrics.samples_of_nonfinite_losses())
        elif decision.skip:
            self.skip = Skip(cause=decision.skip.value, samples=sorted(self.samples))
        if decision.skip is SkipCause.GRADIENT:
            self.has_overflowed = self._engine.precision.scale > 1
            self._engine.precision.after_overflow()
        factors = {}
        for schedule in schedules:
            if schedule.name in decision.factors:
                factors[schedule.optimizer] = decision.factors[schedule.name]
                # A closure's later passes do not count.
                self._values.setdefault(f"{schedule.tag}/grad_norm", decision.norms[schedule.name])
        return factors

    def _guarded(self, decision: UpdateDecision, schedules: list[Schedule], numbers: StepNumbers) -> UpdateDecision:
        """Let the spike guard and the spot check overrule a decision."""
        totals = self._metrics.totals
        for schedule in (each for each in schedules if each.name in decision.norms):
            loss = totals[f"{schedule.tag}/loss", "sum"] / numbers.weights[schedule.name]
            self.measured |= {f"{schedule.tag}/loss": loss, f"{schedule.tag}/grad_norm": decision.norms[schedule.name]}
        if any(self.measured.get(tag, limit) > limit for tag, limit in self._spike_limits.items()):
            decision = UpdateDecision({}, {}, SkipCause.SPIKE)
        check = self._spot_check
        if check and check.holds_back(self._metrics.own_losses(), numbers.summed_norms.values(), bool(decision.skip)):
            return UpdateDecision({}, {})
        return decision

    def _closure(
        self, schedules: list[Schedule], clip: Clip | None, repeat: Callable[[], None] | None
    ) -> Callable[[], float]:
        """Make the function with which an optimizer such as LBFGS evaluates the step's loss and gradient again."""
        schedule = next(each for each in schedules if each.needs_closure)
        if repeat is None or len(self._setup.schedules) > 1:
            raise agreed(
                ResumableError(
                    f"{type(schedule.optimizer).__name__} evaluates the loss again. It must be the run's only "
                    "optimizer, and step.update(closure=...) must get a function that repeats the backward calls.",
                    kind="needs_closure",
                )
            )
        tag = f"{schedule.tag}/loss"
        first_totals = self._metrics.totals
        passes = self._passes
        is_first_call = True

        def evaluate() -> float:
            nonlocal is_first_call
            if is_first_call:  # The gradient is in place already.
                is_first_call = False
                return results(first_totals)[tag]
            # As if the first pass had not been, so that this one draws the same random numbers.
            self._metrics.totals = {}
            self._passes = passes - 1
            self._done = []
            try:
                self._engine.clear(schedule.optimizer)
                repeat()
                self._guard.check()
                self._meet_for_update()
                update = Update([schedule.optimizer], self._other_clip(clip), takes_step=False)
                self._engine.update(update, decide=lambda norms: self._decide(schedules, clip, norms, is_repeat=True))
                if self.skip:
                    raise _NotFinite
                return results(self._metrics.totals)[tag]
            finally:
                self._metrics.totals = first_totals
                self._done = [schedule]

        return evaluate

    def _meet_for_update(self) -> None:
        self._metrics.end_own_work()
        if self._uniform:
            self._engine.start_update()
        if not self._runs_ahead:
            self._metrics.meet(self._update_occasion())
            return
        # The metrics are read later, in the same wait as the norm. But a rank that is lost or out of sync must show
        # now, as the device would wait for it for ever. All of this is done while the backward pass still runs.
        self._metrics.call_roll(self._update_occasion())
        if (upcoming := self._setup.lifecycle.upcoming_batch()) is not None:
            self._mover.start(upcoming)

    def _update_occasion(self) -> str:
        call = "step.update(ends_step=True)" if self._ends_with_update else "step.update()"
        return f"{call} of {' and '.join(schedule.name for schedule in self._done)}"

    def _choose(self, optimizer: Optimizer | None) -> list[Schedule]:
        """The named optimizer's schedule, or with None those of all that still await their update."""
        named = [each for each in self._setup.schedules if optimizer is None or each.optimizer is optimizer]
        if not named:
            raise ResumableError(
                "The run does not know this optimizer. Build it through run.prepare(model, optimizer=...).",
                kind="unknown_optimizer",
            )
        chosen = [schedule for schedule in named if schedule not in self._done]
        if not chosen:
            raise ResumableError(
                f"{named[0].name} has had its update in step {self.number:,}, and each optimizer has one at most. "
                "Call step.backward() for all its losses first, and then step.update() once.",
                kind="second_update",
            )
        return chosen

    def _check_update_is_in_place(self) -> None:
        if self._is_iterating:
            raise ResumableError(
                "step.update() was called inside `for batch in step:`. Move it after that loop.",
                kind="update_inside_batches",
            )
        if self._setup.lifecycle.scores:
            raise ResumableError(
                "step.update() was called after run.validate() in the same step. Validate after the update, as a "
                "score belongs to the weights that the step ends with.",
                kind="validated_before_update",
            )

    def _secure_gradients(self) -> None:
        self._guard.check()
        self._engine.secure_gradients()
        self._guard.watch()

    def _leave_batches(self) -> None:
        self.leave_autocast()
        self._request = None
        self._batch = None
        self._engine.enter_batch(None)
        self._attributes.enter_batch(None)
        if self._tracked_before and self._tracked_before != self._setup.hash_of_tracked(is_thorough=False):
            raise ResumableError(
                "The elastic engine cannot make this independent of the ranks: tracked state is changed inside "
                "`for batch in step`, where each rank sees other batches. Make it a buffer, or change it outside.",
                kind="depends_on_ranks",
            )
        self.seed_all_ranks_alike()

    def seed_all_ranks_alike(self) -> None:
        """Code outside the batches draws the same numbers on every rank, however many batches each has run."""
        seed_all(self._setup.world.device, self._setup.seeds.dropout, "step", self.number, self._passes)
