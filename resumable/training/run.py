"""`Run`: a folder, a seed and settings, and the layer on which training loops are written."""

import contextlib
import functools
import time
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from os import PathLike
from types import TracebackType
from typing import Any, Self, TypeVar, Unpack

import torch
from torch import nn

from resumable.data.indexed_source import Feed
from resumable.data.loader import Loader, check_loader
from resumable.data.stream_source import StreamFeed
from resumable.distributed import determinism, environment
from resumable.distributed.process_group import World
from resumable.distributed.seeding import (
    BY_ARGUMENT,
    Seeds,
    choose_seed,
    manual_seed,
    outer_seed,
    owning_generators,
    seed_all,
)
from resumable.engines import EngineOptions, LossScale, Precision, make_engine
from resumable.errors import Fenced, Preempted, ResumableError
from resumable.history.checkpoints import Checkpoints
from resumable.history.progress import Progress
from resumable.history.trackers.base import Tracker, media
from resumable.history.trackers.console import Display
from resumable.lifecycle.arrival import arrive, check_config
from resumable.lifecycle.check_plan import is_checking
from resumable.lifecycle.config import Config, inside_objects
from resumable.lifecycle.ending import depart, requeue
from resumable.lifecycle.find_checkpoint import Origin, find_origin, open_bundle
from resumable.lifecycle.settings import Permission, seconds
from resumable.lifecycle.state.schedule import Pace
from resumable.lifecycle.stop_requests import BY_CALL, PREEMPT, Watch
from resumable.storage.files import locate
from resumable.storage.plain_values import plain_value
from resumable.storage.retry import is_storage_fault
from resumable.storage.secrets import Redactor
from resumable.training.fit import fit
from resumable.training.loop import Loop
from resumable.training.options import Options, complete, earlier_retention
from resumable.training.parts import AnyModel, MakeOptimizer, MakeScheduler, Parts
from resumable.training.start import GoesBackAgain, Start
from resumable.training.step import Step
from resumable.training.validation import Evaluate, Loss, Sets, Validation, validate

T = TypeVar("T")


class Run:
    """A context manager. Build the model inside it, so that the seed governs its initial weights.

    Without a `seed`, the run takes the config's, or else what the script has given to `torch.manual_seed`, or else 0.
    `seeds` may give "init", "order", "augment" or "dropout" a seed of its own.

    `resume` is True to continue the run in `path` (or start it, if there is none), or names a bundle to go back to:
    a step, a bundle's name, or "best". `may_change` names the settings that differ from the saved ones on purpose.
    """

    def __init__(
        self,
        path: str | PathLike[str],
        *,
        seed: int | None = None,
        seeds: Any = None,
        config: Any = None,
        resume: bool | int | str | None = False,
        may_change: Iterable[str] | None = None,
        engine: str | EngineOptions = "ddp",
        precision: str = "fp32",
        loss_scale: LossScale | None = None,
        deterministic: bool = True,
        device: str | torch.device | None = None,
        backend: str | None = None,
        time_limit: str | None = None,
        timeout: str = "30min",
        storage_options: Mapping[str, Any] | None = None,
        trackers: Sequence[Tracker] = (),
        verbose: bool = True,
    ) -> None:
        self.path = locate(path, storage_options).absolute()
        self._resume = False if resume is None else resume
        self._redactor = Redactor(storage_options)
        self._config = Config(config, self.path, self._redactor)
        self._precision = precision
        self._own_seeds = plain_value({} if seeds is None else seeds)
        # A check should find where changed data leads, and not be refused at the door.
        self._permission = Permission(may_change, self._redactor, also=["data"] if is_checking(self.path) else [])
        self._permission.free = self._config.free_keys()
        # The values under which a config's nested key is taken to be one of these options.
        self._launch_options: dict[str, list[Any]] = {
            "resume": [resume] if resume else [False, None],
            "engine": [plain_value(engine), type(engine).__name__.lower()],
            "time_limit": [time_limit],
            "timeout": [timeout],
        }
        self._deterministic, self._trackers = deterministic, trackers
        self._display = Display(verbose, self._redactor)
        self._watch = Watch(self.path, None if time_limit is None else seconds("time_limit is", time_limit))
        self._world = World(device, backend, seconds("timeout is", timeout))
        self.device, self.rank, self.ranks = self._world.device, self._world.rank, self._world.size
        found = choose_seed(seed, self._config.settings.get("config.seed"), outer_seed())
        # Many scripts add the rank to their seed, which a run does not need.
        self._use_seed(*(found if seed is not None else self._world.on_first(lambda: found)))
        numerics = Precision(precision, loss_scale or LossScale(), self.device)
        self._parts = Parts(self._world, make_engine(engine, self._world, numerics), self.seeds)
        self._loop: Loop | None = None
        self._cleanup: contextlib.ExitStack | None = None
        self._loaders: weakref.WeakSet[Loader] = weakref.WeakSet()  # Whose persistent workers end with the run.
        self._feed: Feed | StreamFeed | None = None
        self._entered = False

    def __enter__(self) -> Self:
        if self._entered:
            raise ResumableError(
                "A Run is entered once. Make a new one, with resume=True, to go on.", kind="entered_twice"
            )
        self._entered = True
        with contextlib.ExitStack() as cleanup:
            cleanup.enter_context(owning_generators())
            cleanup.callback(self._watch.close)
            self._watch.open(lambda cause: requeue(Preempted(cause), self._world))
            # Once the folder is free, and while the signal that this brings is still harmless.
            cleanup.push(lambda kind, error, trace: requeue(error, self._world))
            origin = arrive(self.path, self._resume, self._world, self._watch, self._check, self._redactor, cleanup)
            self._origin = origin
            self._keep_default_seed(origin)
            self._parts.seeds = self.seeds
            before = origin.past.get("environment", {})
            threads = before["threads"] if before.get("ranks") == self.ranks else torch.get_num_threads()
            cleanup.enter_context(determinism.pinned(self._deterministic, self._parts.engine.threads or threads))
            cleanup.callback(self._parts.engine.close)
            seed_all(self.device, self.seeds.init, "init")
            cleanup.push(self._leave)
            self._watch.signals.act_at_once()  # Until the first step has been taken, there is nothing to save.
            self._cleanup = cleanup.pop_all()
        return self

    def _use_seed(self, seed: int, source: str | None) -> None:
        self.seed, self._seed_source = seed, source
        self.seeds = Seeds.choose(seed, self._own_seeds)
        self._settings = {**self.seeds.settings(seed), "precision": self._precision, **self._config.settings}

    def _keep_default_seed(self, origin: Origin) -> None:
        """A run that began with the default seed keeps it, whatever seed the script mentions elsewhere."""
        began_with_default = origin.past.get("settings", {}).get("seed") == 0 and not origin.past.get("seed_source")
        if began_with_default and self._seed_source != BY_ARGUMENT and not self._permission.covers("seed"):
            self._use_seed(0, None)

    def _check(self, origin: Origin) -> None:
        self._keep_default_seed(origin)
        check_config(self._settings, self._permission, origin)

    def _seed_notes(self) -> list[str]:
        if self._origin.past or self._seed_source == BY_ARGUMENT:
            return []
        if (inner := manual_seed()) not in (None, self.seed):
            return [
                f"torch.manual_seed({inner}) inside the run does not reach the data's order, augmentation or dropout, "
                f"which have the seed {self.seed}. To give it to them too, pass Run(seed={inner})."
            ]
        return [f"The run's seed is {self.seed}, from {self._seed_source}."] if self._seed_source else []

    fit = fit

    def prepare(
        self,
        model: AnyModel,
        optimizer: MakeOptimizer | None = None,
        scheduler: MakeScheduler | None = None,
        *,
        schedule_by: Pace = "update",
        name: str | None = None,
    ) -> tuple[nn.Module, Any]:
        """Put a model on the device and under the run's care. Returns it, and what `optimizer` returned.

        `optimizer` builds one or several from the model, and `scheduler` builds one from each of those. The run steps
        a scheduler after each update or epoch, and a ReduceLROnPlateau with each monitored score.
        """
        self._require_open("prepare")
        return self._parts.prepare(name, model, optimizer, scheduler, schedule_by, not self._origin.bundle)

    def track(self, name: str, value: T, *, per_rank: bool | None = None) -> T:
        """Keep `value` in every bundle, and restore it in place at a resume. Returns it.

        It has state_dict and load_state_dict, or is a dict, list, set, tensor or random generator. Copies that differ
        between ranks are found and stored apart; `per_rank` says beforehand whether they do, which spares that check.
        """
        self._require_open("track")
        tracked = self._parts.track(name, value, per_rank)
        if tracked and self._origin.bundle and not isinstance(value, nn.Module):
            # At once, so that data can be encoded with a saved vocabulary; and again when the steps begin.
            tracked.restore(self._origin.bundle, self._world)
        return value

    def steps(
        self, train: Loader, *, validation: Validation | None = None, uniform: bool = False, **options: Unpack[Options]
    ) -> Iterator[Step]:
        """Restore the saved state, and go through the steps that remain. Saves and stops only between steps.

        `uniform` promises that every step is one backward for each batch and then one update. Gradients then travel
        during the backward pass.
        """
        self._require_open("steps or fit")
        check_loader("Training", train)
        options, engine = complete(options, earlier_retention(self._origin)), self._parts.engine
        options["equal_shares"] |= engine.needs_equal_shares
        settings = self._settings | self._redactor.value(plain_value(options["settings"]))
        settings |= self._redactor.value(inside_objects("", options["settings"]))
        sets = validation.sets if validation else {}
        workers = [loader.workers for loader in (train, *sets.values())]
        loop_options: dict[str, list[Any]] = {
            "save_every": [options["save_every"]],
            "log_every": [options["log_every"]],
        }
        given = {**self._launch_options, **loop_options, "workers": workers, "num_workers": workers}
        self._permission.free = self._config.free_keys(given)
        self._parts.notes += self._seed_notes()
        if validation:
            options["monitor"] = validation.monitored(options["monitor"])
            settings |= {f"data.{name}.samples": each.sampler.num_samples for name, each in validation.sets.items()}
            if self.follows_score or options["early_stop"]:
                settings["validate_every"] = validation.every
            self._loaders.update(validation.sets.values())
        where = environment.describe(self._world, engine.name, engine.is_rank_independent, self._deterministic)
        begin = functools.partial(
            Start, self._parts, train, options, settings, self._permission, where, sets, self._seed_source
        )
        try:
            start = begin(self._origin)
        except GoesBackAgain:
            self._origin = find_origin(self.path, self._resume, self._world, self._watch.claim, again=True)
            start = begin(self._origin)
        start.notes = [self._redactor.text(note) for note in start.notes]
        self._feed = start.feed
        self._loop = Loop(
            self.path, self._parts, start, self._watch, options, validation, uniform, self._trackers, self._display
        )
        self._loop.open()
        return self._loop.steps()

    def validate(self, model: nn.Module, loss: Loss, valid: Sets, evaluate: Evaluate | None = None) -> dict[str, float]:
        """Score one Loader, named "valid", or a dict of them. In a step or after the last, the scores are recorded.

        `evaluate` gets the `predictions` of all samples in data-set order, and returns a dict of further scores.
        """
        self._require_open()
        loop, began, validation = self._loop, time.perf_counter(), Validation(model, loss, valid, evaluate)
        if loop:
            loop.settle_break(ending=False)
        self._parts.exchange.add_up("validation", self.progress.step + 1, {})  # Catches `if rank == 0: validate()`.
        self._loaders.update(validation.sets.values())
        # Before the steps it is not known whether the loss needs equal shares, and they are safe for any.
        equal_shares = loop.options["equal_shares"] if loop else not self._parts.engine.is_rank_independent
        seen = loop.check_validation_sets(validation.sets) if loop else None
        values = validate(self._parts, validation, equal_shares, seen=seen)
        if loop:
            loop.add_validation(values, time.perf_counter() - began)
        return values

    def load_weights(self, which: int | str = "best") -> None:
        """After the steps, put a bundle's weights into the prepared models, on any engine. Every rank calls it."""
        self._require_open()
        if not (self._loop and self._loop.outcome):
            raise ResumableError(
                "run.load_weights() belongs after the steps. To train on from a bundle, use resume=.", kind="too_early"
            )
        entry = self._world.on_first(lambda: Checkpoints(self.path).find(which, self.progress.best_step))
        bundle = open_bundle(Checkpoints(self.path).path(entry), self._world)
        self._world.together(lambda: self._parts.engine.load_weights(bundle))
        self._parts.engine.spread_weights()

    @property
    def progress(self) -> Progress:
        """Before the steps, that of the bundle which they will go on from."""
        if self._loop:
            return self._loop.progress
        bundle = self._origin.bundle if self._entered else None
        return Progress(**bundle.load("run", "progress")) if bundle else Progress()

    @property
    def scores(self) -> dict[str, float]:
        """What validation has recorded for the present step."""
        return dict(self._loop.scores) if self._loop else {}

    @property
    def follows_score(self) -> bool:
        """Whether a prepared scheduler follows the monitored score, so that validating changes training."""
        return self._parts.follows_score

    def show(self, tag: str, value: Any, rate: int | None = None) -> None:
        """Send rank 0's number, text, image, or with a `rate` sound, to the trackers. The history does not keep it."""
        if not self._loop:
            raise ResumableError("run.show() belongs to a step. Call it once the steps have begun.", kind="too_early")
        step = self.progress.step + (self._loop.step is not None)
        kind, arguments = media(tag, value, rate)
        self._loop.recorder.show(kind, step, *arguments)

    def save(self) -> None:
        """Save when this step ends. Like `stop` and `preempt`, it is enough that one rank calls it."""
        self._request("save")

    def stop(self) -> None:
        """Finish the run when this step ends, as early stopping does."""
        self._request("stop")

    def preempt(self) -> None:
        """Save when this step ends, and raise SystemExit(75). A resume goes on with the next step."""
        self._request("preempt", PREEMPT + BY_CALL)

    def _request(self, what: str, request: str | None = None) -> None:
        if not self._loop:
            raise ResumableError(
                f"run.{what}() acts at the end of a step. Call it once the steps have begun.", kind="too_early"
            )
        self._loop.requests.add(request or what)

    def _require_open(self, before_steps: str | None = None) -> None:
        if not self._cleanup:
            raise ResumableError("Use the run inside `with rs.Run(...) as run:`.", kind="outside_run")
        if before_steps and self._loop:
            raise ResumableError(
                f"The steps have begun, so it is too late for {before_steps}. "
                "A run has one loop: give a second stage its own Run and folder.",
                kind="too_late",
            )

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self._watch.signals.defer()
        cleanup, self._cleanup = self._cleanup, None
        assert cleanup
        cleanup.__exit__(kind, error, trace)

    def _leave(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        with contextlib.ExitStack() as cleanup:
            for loader in self._loaders:
                cleanup.callback(loader.close)
            if self._feed:
                cleanup.callback(self._feed.close)
            if error and not (isinstance(error, SystemExit) and not error.code):
                return self._depart(error)
            try:
                if self._loop:
                    self._loop.settle_break(ending=True)
            except BaseException as late:
                self._depart(late)
                raise
            if self._loop:
                assert self._loop.outcome
                self._loop.close(*self._loop.outcome)
        if self._watch.signals.cause:  # Too late to matter to this run, but the script should not go on to another.
            raise Preempted(self._watch.signals.cause)

    def _depart(self, error: BaseException) -> None:
        is_recorded = bool(self._loop and self._loop.recorder.is_open)
        claim = self._watch.claim
        status, cause, raised = depart(error, claim, self._origin.start, self._world, self._redactor, is_recorded)
        if self._loop:
            try:
                self._loop.close(status, cause)
            except Exception as late:
                if not (is_storage_fault(late) or isinstance(late, Fenced)):  # The first error is the one to see.
                    raise
        if raised is not error:
            raise raised from error
