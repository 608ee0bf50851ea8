"""`Run`: a folder, a seed and settings, and the layer on which training loops are written."""

import contextlib
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from os import PathLike
from pathlib import Path
from types import TracebackType
from typing import Any, Self, TypeVar, Unpack

import torch
from torch import nn

from resumable import validation
from resumable.cluster import environment
from resumable.cluster.world import World, is_agreed
from resumable.engines import LossScale, Precision, make_engine
from resumable.errors import ResumableError
from resumable.fit import fit
from resumable.ledger import Ledger, report_failure
from resumable.loader import Loader
from resumable.lock import Lock
from resumable.loop import Loop
from resumable.options import Options, complete
from resumable.origin import find_origin
from resumable.parts import MakeOptimizer, MakeScheduler, Parts
from resumable.progress import Progress
from resumable.randomness import seed_all
from resumable.schedule import Pace
from resumable.settings import Permission, from_config
from resumable.start import Start
from resumable.step import Step
from resumable.storage import make_folder
from samplers.base import whole_number

T = TypeVar("T")


class Run:
    """A context manager. Build the model inside it, so that the seed governs its initial weights.

    `resume` is True to continue the run in `path` (or start it, if there is none), or names a bundle to go back to:
    a step, a bundle's name, or "best". `may_change` names the settings that differ from the saved ones on purpose.
    """

    def __init__(
        self,
        path: str | PathLike[str],
        *,
        seed: int = 0,
        config: Any = None,
        resume: bool | int | str | None = False,
        may_change: Iterable[str] | None = None,
        engine: str = "ddp",
        precision: str = "fp32",
        loss_scale: LossScale | None = None,
        deterministic: bool = True,
        device: str | torch.device | None = None,
        backend: str | None = None,
        verbose: bool = True,
    ) -> None:
        if "://" in str(path):
            raise ResumableError(f"{path} is a URL. A run's folder must be on a file system.")
        self.path, self.seed = Path(path).expanduser().absolute(), whole_number("seed", seed, 0)
        self._resume = False if resume is None else resume
        settings, free = from_config(config, self.path)
        self._settings = {"seed": self.seed, "precision": precision, **settings}
        self._permission = Permission(may_change, free)
        self._deterministic, self._verbose = deterministic, verbose
        self._world = World(device, backend)
        self.device, self.rank, self.ranks = self._world.device, self._world.rank, self._world.size
        numerics = Precision(precision, loss_scale or LossScale(), self.device)
        self._parts = Parts(self._world, make_engine(engine, self._world, numerics), self.seed)
        self._loop: Loop | None = None
        self._cleanup: contextlib.ExitStack | None = None
        self._loaders: weakref.WeakSet[Loader] = weakref.WeakSet()  # Whose persistent workers end with the run.
        self._entered = False

    def __enter__(self) -> Self:
        if self._entered:
            raise ResumableError("A Run is entered once. Make a new one, with resume=True, to go on.")
        self._entered = True
        with contextlib.ExitStack() as cleanup:
            self._world.on_first(lambda: self._lock(cleanup))
            self._origin = origin = find_origin(self.path, self._resume, self._world)
            threads = torch.get_num_threads()
            if origin.past:
                # What can be checked already is, so that nobody waits for their data to load only to be refused.
                saved = origin.past["settings"]
                known = {key: saved[key] for key in saved if key in self._settings or key.startswith("config.")}
                self._world.on_first(lambda: self._permission.check(known, self._settings))
                if origin.past["environment"]["ranks"] == self.ranks:
                    threads = origin.past["environment"]["threads"]
            cleanup.enter_context(environment.pinned(self._deterministic, threads))
            seed_all(self.device, self.seed, "init")
            self._cleanup = cleanup.pop_all()
        return self

    def _lock(self, cleanup: contextlib.ExitStack) -> None:
        try:
            make_folder(self.path)
            cleanup.callback(Lock(self.path).close)
        except OSError as error:
            raise ResumableError(f"{self.path} cannot be a run's folder: {error}.") from error

    fit = fit

    def prepare(
        self,
        model: nn.Module | Callable[[], nn.Module],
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
        return self._parts.prepare(name, model, optimizer, scheduler, schedule_by)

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

    def steps(self, train: Loader, *, uniform: bool = False, **options: Unpack[Options]) -> Iterator[Step]:
        """Restore the saved state, and go through the steps that remain. Saves and stops only between steps.

        `uniform` promises that every step is one backward for each batch and then one update, with nothing logged
        after it. Gradients then travel during the backward pass, and a step needs one collective less.
        """
        self._require_open("steps or fit")
        validation.check_loader("Training", train)
        options = complete(options)
        where = environment.describe(self._world, self._parts.engine.name, self._deterministic)
        start = Start(self._origin, self._parts, train, options, self._settings, self._permission, where)
        assert self._cleanup
        self._cleanup.callback(start.feed.close)
        self._loop = Loop(self.path, self._parts, start, options, uniform, self._verbose)
        return self._loop.steps()

    def validate(
        self,
        model: nn.Module,
        loss: validation.Loss,
        valid: validation.Sets,
        evaluate: validation.Evaluate | None = None,
    ) -> dict[str, float]:
        """Score one Loader, named "valid", or a dict of them. In a step or after the last, the scores are recorded.

        `evaluate` gets the `predictions` of all samples in data-set order, and returns a dict of further scores.
        """
        self._require_open()
        loop, began = self._loop, time.perf_counter()
        if loop:
            loop.settle_break(ending=False)
        self._parts.exchange.add_up("validation", self.progress.step + 1, {})  # Catches `if rank == 0: validate()`.
        equal_shares = loop.options["equal_shares"] if loop else True  # Not known yet, and safe for any loss.
        values = validation.validate(self._parts, model, loss, valid, evaluate, equal_shares)
        self._loaders.update(validation.named_sets(valid).values())
        if loop:
            loop.add_validation(values, time.perf_counter() - began)
        return values

    @property
    def progress(self) -> Progress:
        return self._loop.progress if self._loop else Progress()

    @property
    def scores(self) -> dict[str, float]:
        """What validation has recorded for the present step."""
        return dict(self._loop.scores) if self._loop else {}

    @property
    def feeds_scores_back(self) -> bool:
        """Whether a prepared scheduler follows the monitored score, so that validating changes training."""
        return any(schedule.follows_score for schedule in self._parts.schedules)

    def save(self) -> None:
        """Save when this step ends. Like `stop` and `preempt`, it is enough that one rank calls it."""
        self._request("save")

    def stop(self) -> None:
        """Finish the run when this step ends, as early stopping does."""
        self._request("stop")

    def preempt(self) -> None:
        """Save when this step ends, and raise SystemExit(75). A resume goes on with the next step."""
        self._request("preempt")

    def _request(self, what: str) -> None:
        if not self._loop:
            raise ResumableError(f"run.{what}() acts at the end of a step. Call it once the steps have begun.")
        self._loop.requests.add(what)

    def _require_open(self, before_steps: str | None = None) -> None:
        if not self._cleanup:
            raise ResumableError("Use the run inside `with rs.Run(...) as run:`.")
        if before_steps and self._loop:
            raise ResumableError(
                f"The steps have begun, so it is too late for {before_steps}. "
                "A run has one loop: give a second stage its own Run and folder."
            )

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        assert self._cleanup
        with self._cleanup:
            self._cleanup = None
            for loader in self._loaders:
                loader.close()
            outcome = self._loop.outcome if self._loop else None
            preempted = outcome and outcome[0] == "preempted"
            if error and not (isinstance(error, SystemExit) and (preempted or not error.code)):
                self._fail(error)
            elif self._loop:
                try:
                    self._loop.settle_break(ending=True)
                except BaseException as late:
                    self._fail(late)
                    raise
                assert self._loop.outcome
                self._loop.close(*self._loop.outcome)

    def _fail(self, error: BaseException) -> None:
        """Record the cause, and leave no rank waiting. Raises a clearer error where there is one."""
        clearer = environment.advice(error)
        cause = clearer or f"{type(error).__name__}: {error}"
        interrupted = isinstance(error, KeyboardInterrupt)
        # The disk may be what failed, and that error is the one to see.
        with contextlib.suppress(OSError):
            if self.ranks > 1 and not is_agreed(error) and not interrupted:
                # All that this rank saw of another's failure is a broken connection.
                if report := Ledger(self.path).reported_failure(self._origin.start):
                    clearer = cause = report["cause"]
                elif self._loop:
                    report_failure(self.path, self._origin.start, self.rank, cause)
        if self.ranks > 1 and not is_agreed(error):
            World.leave()
        with contextlib.suppress(OSError):
            if self._loop:
                self._loop.close(*(("interrupted", "Ctrl-C") if interrupted else ("failed", cause)))
        if clearer:
            raise ResumableError(clearer) from error
