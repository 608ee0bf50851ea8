"""One step, as the training loop sees it: batches, backward, update."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch.optim import Optimizer

from resumable.data.device_transfer import to_device
from resumable.data.indexed_source import Share
from resumable.data.workers import BatchRequest
from resumable.distributed.metric_reduction import Key, Totals, results
from resumable.distributed.process_group import Carrier, agreed
from resumable.distributed.seeding import seed_all
from resumable.engines.decoy import Decoy
from resumable.errors import ResumableError
from resumable.history.progress import Progress
from resumable.lifecycle.state.schedule import Schedule
from resumable.training.grad_scaler_check import refuse_scaled_loss
from resumable.training.loss_output import Mean, Number, Sum, understand
from resumable.training.loss_rules import FIRST_RULES
from resumable.training.metrics import Tally, snapshot
from resumable.training.parts import Parts

# Hashing tracked state in every step would cost too much. Saves compare the ranks' copies too.
_STEPS_CHECKED = 3


class _NotFinite(Exception):
    """Ends an optimizer's step from inside its closure."""


class Step:
    """Iterating gives this rank's micro-batches, on the device and under autocast. It may be done more than once."""

    def __init__(
        self,
        parts: Parts,
        share: Share,
        progress: Progress,
        uniform: bool,
        poll: Callable[[], set[str]],
        is_users: bool,
        is_first: bool,
    ) -> None:
        self.number = progress.step + 1  # Counted from 1, as in the history.
        self.epoch, self.cur_step = progress.epoch, progress.cur_step
        self.ends_epoch = share.ends_epoch
        self.samples = [index for batch in share.everyones for index in batch]  # Of the whole step, on all ranks.
        self._parts, self._engine, self._share = parts, parts.engine, share
        self._uniform, self._poll = uniform, poll
        self._is_users = is_users  # Unlike in `fit`, the user's code follows the last backward, and the update.
        self._is_first = is_first  # Of this start.
        self._autocast: contextlib.AbstractContextManager[Any] | None = None
        self._ticket: BatchRequest | None = None
        self._passes = self._exchanges = self._place = 0
        self._iterating = self._validated = self._abandoned = False
        self._began, self._busy, self._updates = time.perf_counter(), 0.0, progress.updates
        self._by_rank: list[list[float]] = []
        self._tally = Tally()
        self._stamp: int | None = None
        self._decoy: Decoy | None = None
        self._totals: Totals = {}
        self._values: dict[str, float] = {}
        self._losses: list[tuple[Any, list[int]]] = []
        # For each optimizer with gradients, all those that its backward calls name.
        self._pending: dict[Schedule, list[Schedule]] = {}
        self._done: list[Schedule] = []
        self._updated: list[Schedule] = []
        self._skip: dict[str, Any] | None = None
        self._engine.begin_step(len(share.everyones))

    @property
    def skipped(self) -> bool:
        """Whether a loss or gradient was not finite. A skipped step changes no weight, optimizer or buffer."""
        return self._skip is not None

    @property
    def is_filler(self) -> bool:
        """Whether the present batch is a repeat that counts for nothing, which a sharded engine needs to keep step."""
        return self._ticket is not None and not self._ticket.counts

    def every(self, steps: int) -> bool:
        return self.number % steps == 0

    def __len__(self) -> int:
        return len(self._share.tickets)

    def __iter__(self) -> Iterator[Any]:
        device = self._parts.world.device
        self._passes += 1
        self._iterating = True
        is_checked = self._engine.is_rank_independent and self.number <= _STEPS_CHECKED
        self._tracked_before = self._parts.tracked_digest() if is_checked else None
        try:
            for number, ticket in enumerate(self._share.tickets):
                self._leave_autocast()
                batch = to_device(self._share.batch(number), device)
                self._ticket, self._place = ticket, number
                self._engine.enter_batch(ticket.slot)
                seed_all(device, self._parts.seeds.dropout, *ticket.position("forward"), self._passes)
                self._autocast = self._engine.precision.autocast()
                self._autocast.__enter__()
                yield batch
        finally:
            self._iterating = False
        self._leave_batches()

    def backward(self, result: Any, optimizer: Optimizer | None = None) -> None:
        """Add a loss's gradient, for one optimizer or for all. The step's gradient is the weighted mean of these."""
        schedules = self._choose(optimizer)
        for schedule in schedules:
            if self._pending.setdefault(schedule, schedules) != schedules:
                raise ResumableError(
                    f"Name the optimizer in every step.backward() that is for {schedule.name}, or in none.",
                    kind="optimizer_named_inconsistently",
                )
        if self._ticket:
            samples, batch = self._ticket.samples, self._share.batch(self._place)
        else:
            samples, batch = [i for ticket in self._share.tickets if ticket.counts for i in ticket.samples], None
        loss, weight, output = understand(result, batch, len(samples), self._parts.loss_rules)
        if self.skipped:
            return
        if self._is_first:
            refuse_scaled_loss(loss)
        value = snapshot("The loss", loss)
        if self.is_filler:
            weight = 0.0
        else:
            for schedule in schedules:
                self._tally.add(f"{schedule.tag}/loss", value, weight, len(samples))
            self._tally.add_metrics("train", output.metrics, weight, len(samples))
        if weight:
            self._losses.append((value, samples))
        self._check_gradients()
        last = self._uniform and self._ticket is not None and self._place == len(self) - 1
        self._engine.backward(loss, weight, [schedule.optimizer for schedule in schedules], last)
        # A leftover line is there in every step, so the decoy is spared all but the first.
        if self._is_users and self.number == 1 and not self._engine.shows_gradients:
            self._decoy = self._engine.decoy()
        elif self._is_users or not last:
            self._stamp = self._engine.gradient_stamp()

    def _remove_decoy(self) -> bool:
        decoy, self._decoy = self._decoy, None
        return decoy is not None and decoy.remove()

    def _check_gradients(self) -> None:
        if self._remove_decoy() or (self._stamp is not None and self._stamp != self._engine.gradient_stamp()):
            raise ResumableError(
                "The gradients were changed after step.backward(), when they are still one rank's scaled sums. "
                "Clip with step.update(clip_norm=...), give every loss to step.backward(), and remove zero_grad().",
                kind="gradients_changed",
            )
        self._stamp = None

    def update(
        self,
        optimizer: Optimizer | None = None,
        *,
        clip_norm: float | None = None,
        norm_type: float = 2,
        closure: Callable[[], None] | None = None,
    ) -> bool:
        """Apply the gradient of the whole step, over all ranks. False if the step is skipped, or has no weight.

        `closure` repeats the step's backward calls, for an optimizer such as LBFGS that asks for them.
        """
        if self._iterating:
            raise ResumableError(
                "step.update() belongs after `for batch in step:`, not inside it.", kind="update_inside_batches"
            )
        if self._validated:
            raise ResumableError(
                "Validate after step.update(): a score belongs to the weights that the step ends with.",
                kind="validated_before_update",
            )
        if not norm_type >= 1:
            raise ResumableError(f"norm_type is from 1 up to math.inf, not {norm_type}.", kind="bad_norm_type")
        if clip_norm is not None and not clip_norm > 0:
            raise ResumableError(
                f"clip_norm must be above 0, not {clip_norm}. None turns clipping off.", kind="bad_clip_norm"
            )
        if self._ticket:
            self._leave_batches()
        self._check_gradients()
        schedules = self._choose(optimizer)
        self._done += schedules
        updated = len(self._updated)
        if not self.skipped:
            with contextlib.suppress(_NotFinite):
                self._norm_type = norm_type
                self._apply(schedules, self._engine.clip_norm(clip_norm), closure)
        for schedule in schedules:
            self._pending.pop(schedule, None)
            self._engine.clear(schedule.optimizer)
        if self.skipped:
            self._engine.roll_back()
        else:
            self._engine.settle()
        return len(self._updated) > updated and not self.skipped

    def log(self, name: str, value: Number | Mean | Sum) -> None:
        """Record `train/name`: the mean of the values that the ranks give in this step, unless a `Mean` or `Sum`."""
        is_echo = self._engine.is_rank_independent and not self._ticket and self._parts.world.rank
        if not (self.is_filler or is_echo):
            self._tally.add_metrics("train", {name: value}, 1.0, 1)

    def _apply(self, schedules: list[Schedule], clip_norm: float | None, closure: Callable[[], None] | None) -> None:
        for schedule in schedules:
            self._values |= schedule.rates()
        if self._engine.precision.is_scaled:
            self._values["train/loss_scale"] = self._engine.precision.scale
        # If a later update of this step turns out not to be finite, this one is taken back.
        revocable = len(self._done) < len(self._parts.schedules) or any(s.needs_closure for s in schedules)

        def apply(optimizer: Optimizer) -> None:
            schedule = next(schedule for schedule in schedules if schedule.optimizer is optimizer)
            again = self._closure(schedule, clip_norm, closure) if schedule.needs_closure else None
            self._engine.step(optimizer, revocable, again)
            self._updated += [schedule] * (schedule not in self._updated)

        self._reduce(schedules, clip_norm, apply)

    def _reduce(self, schedules: list[Schedule], clip_norm: float | None, apply: Callable[[Optimizer], None]) -> None:
        self._busy = self._busy or time.perf_counter() - self._began  # From here on a rank may wait for others.
        # The exchange notices ranks that have parted ways, so it goes first unless gradients are on their way already.
        if self._uniform:
            finish_exchange = self._begin_exchange("update", self._engine.carrier(schedules[0].optimizer))
        else:
            self._exchange("update")

        factors: dict[Optimizer, float] = {}
        ready: list[Optimizer] = []

        def decide(sums: dict[Optimizer, float]) -> dict[Optimizer, float]:
            if self._uniform:
                self._add(finish_exchange())
            factors.update(self._decide(schedules, clip_norm if self._norm_type == 2 else None, sums))
            return factors

        def clip_and_apply(optimizer: Optimizer) -> None:
            """A norm other than the 2-norm is taken once all the gradients are in place."""
            assert clip_norm
            ready.append(optimizer)
            if len(ready) < len(factors):
                return
            # A run that began under the first rules clips each optimizer alone, and must keep its bits.
            is_alone = self._parts.loss_rules.version == FIRST_RULES
            for clipped in [[each] for each in ready] if is_alone else [ready]:
                self._engine.clip(clipped, clip_norm, self._norm_type)
            for each in ready:
                apply(each)

        optimizers = [schedule.optimizer for schedule in schedules]
        self._engine.update(optimizers, decide, clip_and_apply if clip_norm and self._norm_type != 2 else apply)

    def _decide(
        self, schedules: list[Schedule], clip_norm: float | None, sums: dict[Optimizer, float]
    ) -> dict[Optimizer, float]:
        """Check, average and clip: the factor for each optimizer whose losses have weight, and none for a skip."""
        if any(self._totals.get((f"{schedule.tag}/loss", "nonfinite")) for schedule in schedules):
            own = [index for loss, samples in self._losses if not math.isfinite(loss) for index in samples]
            culprits = sorted({index for theirs in self._parts.world.gather(own) for index in theirs})
            self._skip = {"cause": "the loss is not finite", "samples": culprits}
            return {}
        if not all(map(math.isfinite, sums.values())):
            self._engine.precision.after_overflow()
            self._skip = {"cause": "the gradient is not finite", "samples": sorted(self.samples)}
            return {}
        weights = {schedule: self._totals.get((f"{schedule.tag}/loss", "weight"), 0.0) for schedule in schedules}
        norms = {schedule: sums[schedule.optimizer] / weight for schedule, weight in weights.items() if weight}
        for schedule, norm in norms.items():
            self._values.setdefault(f"{schedule.tag}/grad_norm", norm)  # A closure's later passes do not count.
        clip = min(1.0, clip_norm / (math.hypot(*norms.values()) + 1e-6)) if clip_norm else 1.0
        return {schedule.optimizer: clip / weights[schedule] for schedule in norms}

    def _closure(
        self, schedule: Schedule, clip_norm: float | None, repeat: Callable[[], None] | None
    ) -> Callable[[], float]:
        if repeat is None or len(self._parts.schedules) > 1:
            raise agreed(
                ResumableError(
                    f"{type(schedule.optimizer).__name__} evaluates the loss again. It must be the run's only "
                    "optimizer, and step.update(closure=...) must get a function that repeats the backward calls.",
                    kind="needs_closure",
                )
            )
        tag, passes = f"{schedule.tag}/loss", self._passes
        known = [results(self._totals)[tag]]

        def evaluate() -> float:
            if known:
                return known.pop()
            first_totals, self._totals, self._passes, self._done = self._totals, {}, passes - 1, []
            try:
                self._engine.clear(schedule.optimizer)
                self._exchanges = 0
                repeat()
                self._check_gradients()
                self._reduce([schedule], clip_norm, lambda optimizer: None)
                if self.skipped:
                    raise _NotFinite
                return results(self._totals)[tag]
            finally:
                requests = {key: count for key, count in self._totals.items() if key[1] == "request"}
                self._totals, self._done = first_totals | requests, [schedule]

        return evaluate

    def _exchange(self, occasion: str) -> None:
        self._add(self._begin_exchange(occasion)())

    def _begin_exchange(self, occasion: str, carrier: Carrier | None = None) -> Callable[[], Totals]:
        own = self._tally.drain() | {(request, "request"): [1.0] for request in self._poll()}
        self._exchanges += 1
        if occasion != "update":
            own |= {(schedule.name, "pending"): [1.0] for schedule in self._pending}
        named = f"{occasion} of {' and '.join(s.name for s in self._done)}" if occasion == "update" else occasion
        return self._parts.exchange.begin(named, self.number, own, self._own_figures(own), carrier)

    def _add(self, totals: Totals) -> None:
        self._by_rank = self._by_rank or self._parts.exchange.figures
        for key, amount in totals.items():
            self._totals[key] = self._totals.get(key, 0.0) + amount

    def _own_figures(self, own: Mapping[Key, list[float]]) -> list[float]:
        if self._parts.world.size == 1:
            return []
        total, weight = (sum(own.get(("train/loss", part), ())) for part in ("sum", "weight"))
        return [total / weight if weight else math.nan, self._share.waited, self._busy, self._parts.world.peak_gb()]

    def _choose(self, optimizer: Optimizer | None) -> list[Schedule]:
        named = [s for s in self._parts.schedules if optimizer is None or s.optimizer is optimizer]
        if not named:
            raise ResumableError(
                "The run does not know this optimizer. Build optimizers through run.prepare.", kind="unknown_optimizer"
            )
        if not (chosen := [schedule for schedule in named if schedule not in self._done]):
            raise ResumableError(
                f"{named[0].name} has had its update in this step. Each has one at most.", kind="second_update"
            )
        return chosen

    def _leave_batches(self) -> None:
        self._leave_autocast()
        self._ticket = None
        self._engine.enter_batch(None)
        if self._tracked_before and self._tracked_before != self._parts.tracked_digest():
            raise ResumableError(
                "The elastic engine cannot make this independent of the ranks: tracked state is changed inside "
                "`for batch in step`, where each rank sees other batches. Make it a buffer, or change it outside.",
                kind="depends_on_ranks",
            )
        self._seed_shared()

    def _leave_autocast(self) -> None:
        if self._autocast:
            self._autocast.__exit__(None, None, None)
            self._autocast = None

    def _seed_shared(self) -> None:
        """Code outside the batches draws the same numbers on every rank, however many batches each has run."""
        seed_all(self._parts.world.device, self._parts.seeds.dropout, "step", self.number, self._passes)

    # The loop's side.

    def _add_validation(self, values: Mapping[str, float]) -> None:
        self._values |= values
        self._validated = True

    @property
    def _is_complete(self) -> bool:
        return len(self._done) == len(self._parts.schedules)

    def _abandon(self) -> None:
        """The loop was left in this step. Take it back, unless it has had all its updates."""
        self._leave_autocast()
        self._remove_decoy()
        if not self._is_complete and not self._abandoned:
            self._engine.roll_back()
        self._abandoned = True

    def _finish(self) -> tuple[dict[str, Any], set[str]]:
        """The step's ledger record, and what any rank has asked the run to do."""
        self._leave_autocast()
        self._remove_decoy()
        for schedule in self._parts.schedules:
            schedule.refuse_extra_step()
        if self._is_users or not self._exchanges:
            self._exchange("end")
            self._engine.settle()
        if not self._done and any(part == "pending" for _, part in self._totals):
            self._skip = {"cause": "step.update() was not called", "samples": sorted(self.samples)}
        for schedule in self._pending:
            self._engine.clear(schedule.optimizer)
        values = results(self._totals) | self._values
        weight = self._totals.get(("train/loss", "weight"), 0.0)
        record = {"kind": "step", "step": self.number, "samples": len(self.samples), "weight": weight, "values": values}
        if self.skipped:
            self._engine.roll_back()
            record["skipped"] = self._skip
            # The mean of the finite rest would hide the event.
            values |= {f"{s.tag}/loss": math.nan for s in self._done if f"{s.tag}/loss/nonfinite" in values}
            values |= {f"{s.tag}/grad_norm": math.nan for s in self._done}
        elif self._updated:
            self._engine.precision.after_update()
            self._engine.update_averages(self._updates)
            for schedule in self._updated:
                schedule.tick("update")
        else:
            record["idle"] = True
        if self.ends_epoch:
            record["ends_epoch"] = True
            for schedule in self._parts.schedules:
                schedule.tick("epoch")
                schedule.tell_epochs(self.epoch + 1)
        return record, {name for name, part in self._totals if part == "request"}
