"""Running a validation: each sample exactly once, on any number of ranks, and with no trace in training."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch.utils.data import default_collate

from resumable.data.device_transfer import BatchMover
from resumable.data.loader import Loader
from resumable.data.source import Sharing
from resumable.data.validation_batches import Batches, indexed_batches
from resumable.data.workers import BatchRequest, Loaded
from resumable.distributed.metric_reduction import results, total
from resumable.distributed.seeding import preserved, seed_all
from resumable.errors import ResumableError
from resumable.lifecycle.state.buffers import BufferCopy
from resumable.lifecycle.state.validation_data import ValidationData
from resumable.objects.snapshot import Snapshot
from resumable.training.interrupt_check import InterruptCheck
from resumable.training.loss_output import normalize_loss, require_loss_is_optional, scalar
from resumable.training.metrics import Tally
from resumable.training.predictions import Predictions
from resumable.training.training_setup import TrainingSetup
from resumable.training.validation import Evaluate, Validation

# How often the host waits for the accelerator. Until then, metrics and predictions take up pinned memory.
_SECONDS_BETWEEN_READS = 0.25


class Validator:
    """One validation. Every rank makes one, and calls `run`.

    Args:
        setup: The models and their engine.
        validation: What to validate.
        equal_shares: Whether the loss may hold collectives, so that every rank must run batches of the same sizes.
        interrupts: Lets the ranks meet between batches. By default they only notice a rank that has left.
        seen: Gets each set's first batch, if these scores will be compared with later ones.
    """

    def __init__(
        self,
        setup: TrainingSetup,
        validation: Validation,
        equal_shares: bool,
        interrupts: InterruptCheck | None = None,
        seen: ValidationData | None = None,
    ) -> None:
        self._setup = setup
        self._world = setup.world
        self._validation = validation
        self._sharing = Sharing(equal_shares, setup.engine.needs_lockstep, setup.engine.is_rank_independent)
        self._interrupts = interrupts or InterruptCheck(setup, may_give_up=False)
        self._seen = seen

    def run(self) -> dict[str, float]:
        """Score each set, and return the scores by tag."""
        scores: dict[str, float] = {}
        attributes = self._setup.found.forward.snapshot()
        attributes.take()
        self._interrupts.may_leave_trace = attributes.has_collectors
        with contextlib.ExitStack() as no_trace:
            no_trace.callback(attributes.put_back)  # Last, as a layer may need its attributes to leave evaluation mode.
            no_trace.enter_context(preserved(self._world.device))
            no_trace.enter_context(self._setup.engine.evaluating(self._validation.model))
            for name, loader in self._validation.sets.items():
                scores |= self._score_set(name, loader, attributes)
            if after := self._validation.after:
                self._seed("after validation")
                with attributes.sparing():  # What this function sets, it means to keep.
                    self._world.together(lambda: after(dict(scores)))
        return scores

    def _make_fresh_start(self) -> Callable[[int], None]:
        """Which batches follow each other depends on the ranks. So each, by its number, starts from the same state."""
        attributes = self._setup.found.forward.snapshot()
        buffers = BufferCopy(self._setup.engine.models.modules)
        attributes.take()
        buffers.take()

        def start_afresh(number: int) -> None:
            if attributes.changed_copies():
                attributes.put_back()
                buffers.put_back()
            if number:
                attributes.branch_generators(number)

        return start_afresh

    def _score_set(self, name: str, loader: Loader, attributes: Snapshot) -> dict[str, float]:
        world = self._world
        loader.patterns = self._setup.found.inventory.patterns
        mover = BatchMover(world.device, loader.keep_on_host, is_from_workers=loader.workers > 0)
        tally = Tally(world.readout)
        predictions = Predictions(world.readout)
        start_afresh = self._make_fresh_start() if self._setup.engine.is_rank_independent else lambda number: None
        last_read = time.monotonic()
        with contextlib.closing(self._batches(name, loader)) as batches:
            for number, (asked_for, load) in enumerate(batches):
                with self._failing_together():
                    loaded = load()
                    request = loaded.narrow(asked_for)
                    if not request.samples:  # All were left out.
                        continue
                    if self._seen and number == 0 and world.rank == 0 and request is asked_for:
                        self._seen.see(name, loader, request, loaded.batch)
                    start_afresh(request.step)
                    on_device = loaded._replace(batch=mover.move(loaded.batch))
                    self._score_batch(loader, request, on_device, tally, predictions)
                    if time.monotonic() - last_read > _SECONDS_BETWEEN_READS:
                        tally.read()
                        predictions.read()
                        last_read = time.monotonic()
        with self._failing_together():
            tally.read()
            predictions.read()
        start_afresh(0)
        self._interrupts.after_set()

        scores = results(total(*world.gather(dict(tally.drain()))))
        scores[f"{name}/nonfinite"] = scores.pop(f"{name}/loss/nonfinite", 0.0)
        if evaluate := self._validation.evaluate:
            shares = world.collect(predictions.by_sample)
            self._seed(name, "evaluate")
            with attributes.sparing():
                scores |= world.on_first(lambda: _evaluate(evaluate, name, shares))
        return scores

    @contextlib.contextmanager
    def _failing_together(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self._world.size > 1 and self._sharing.keeps_step:
                raise  # The other ranks may be inside a collective of the forward pass.
            self._interrupts.fail(error)

    def _batches(self, name: str, loader: Loader) -> Batches:
        """This rank's. The ranks meet between them."""
        seed = self._setup.seeds.augment
        interrupts = self._interrupts
        if loader.is_stream:
            return self._setup.validation_streams.rounds(loader, name, seed, self._sharing, interrupts.before_round)
        step = self._setup.lifecycle.progress.step
        return indexed_batches(loader, name, seed, step, self._world, self._sharing, interrupts.before_batch)

    def _score_batch(
        self, loader: Loader, request: BatchRequest, loaded: Loaded, tally: Tally, predictions: Predictions
    ) -> None:
        """Add a batch's loss and metrics to the tally, and keep its predictions if they are wanted."""
        name = request.purpose
        rules = self._setup.loss_rules
        samples = rules.sample_count(len(request.samples), loaded.size)
        model = self._validation.model
        self._seed(*request.position("forward"))
        with self._setup.engine.precision.autocast():
            result = self._validation.loss(model, loaded.batch)
            if result is None:
                require_loss_is_optional(self._setup.engine.needs_lockstep, self._world.size)
                return
            loss, weight, output = normalize_loss(result, loaded.batch, samples, rules, model)
        if not request.counts:
            return
        noted_weight = tally.note_weight(weight)
        tally.add(f"{name}/loss", loss, noted_weight, samples)
        tally.add_metrics(name, output.metrics, noted_weight, samples)
        if self._validation.evaluate:
            predictions.add(request, output.predictions, may_be_regrouped=loader.collate is not default_collate)

    def _seed(self, *position: int | str) -> None:
        seed_all(self._world.device, self._setup.seeds.dropout, *position)


def _evaluate(evaluate: Evaluate, name: str, shares: list[dict[tuple[int, ...], Any]]) -> dict[str, float]:
    by_sample = {index: prediction for share in shares for index, prediction in share.items()}
    scores = evaluate([by_sample[index] for index in sorted(by_sample)])
    if not isinstance(scores, Mapping):
        raise ResumableError(
            f'`evaluate` must return a dict, such as {{"wer": 0.1}}, but returned {scores!r}.', kind="bad_scores"
        )
    return {f"{name}/{key}": scalar(key, value) for key, value in scores.items()}
