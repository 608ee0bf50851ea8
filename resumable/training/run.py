"""`rs.Run`: the one object that a training script needs."""

import functools
import sys
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from types import FrameType, TracebackType
from typing import Any, Self, TypeVar, Unpack

import torch
from torch import nn

from resumable.data.loader import Loader
from resumable.data.torch_loaders import AnyLoader, as_loader
from resumable.distributed.process_group import World
from resumable.distributed.seeding import Seeds
from resumable.engines import EngineOptions, LossScale, Precision, make_engine
from resumable.errors import ResumableError
from resumable.history.checkpoints import Checkpoints
from resumable.history.progress import Progress
from resumable.history.trackers.base import Tracker, media
from resumable.lifecycle.find_checkpoint import open_checkpoint
from resumable.lifecycle.lifecycle import Lifecycle
from resumable.lifecycle.options import LaunchOptions, optional_count
from resumable.lifecycle.settings import seconds
from resumable.lifecycle.state.schedule import Pace
from resumable.lifecycle.stop_requests import BY_CALL, SAVE, STOP, Action, Request
from resumable.storage.plain_values import plain_value
from resumable.training.loop import Loop
from resumable.training.options import Options, check_names
from resumable.training.patterns import Patterns, as_list
from resumable.training.step import Step
from resumable.training.training_setup import AnyModel, MakeOptimizer, MakeScheduler, TrainingSetup, default_optimizer
from resumable.training.validation import After, Evaluate, Loss, Sets, Validation
from resumable.training.validator import Validator

T = TypeVar("T")


class Run:
    """A training run that can be killed and resumed with identical results.

    Entering it locks the folder, finds the latest checkpoint and seeds the generators. So build the model inside the
    `with` block, where the seed governs its initial weights. Then call `fit`, or write your own loop with `prepare` and
    `steps`. The same script runs under python, torchrun, srun and deepspeed.

    Args:
        path: The run's folder, which all ranks must see, or a URL such as "s3://bucket/runs/a".
        seed: Governs the initial weights, the data's order, augmentation and dropout. Without it, a new run takes the
            config's "seed" or what `torch.manual_seed` was given before, or else 0, and a resume keeps its own.
        seeds: A dict that gives "init", "order", "augment" or "dropout" a seed of its own.
        config: A dict, `argparse.Namespace` or dataclass. It is stored, and a resume under another is refused.
        resume: True continues the run, or starts it if there is none. False refuses a folder that holds a run. A
            step, a checkpoint's name or "best" goes back to that checkpoint.
        may_change: The names of settings that differ from the saved ones on purpose, such as ["lr"].
        leave_out: Patterns of attributes that are no state, such as ["model.*.cache"]. The run finds what changes in
            the models, the loss, the optimizers and the tracked objects, and neither saves nor puts back these.
        engine: "ddp", "elastic", "fsdp" or "deepspeed"; or `rs.DDP`, `rs.Elastic`, `rs.FSDP` or `rs.DeepSpeed`.
        precision: "fp32"; or "bf16" or "fp16", which compute under autocast.
        loss_scale: An `rs.LossScale`, for "fp16".
        deterministic: By default, kernels are deterministic wherever they can be, and the run names any that cannot.
            True makes such a kernel an error. False takes torch's fastest, and gives up the same bits.
        device: By default torch's accelerator, or else the CPU.
        backend: For the process group, by default torch's choice, or gloo if ranks share a GPU. A group that you have
            made is used as it is.
        time_limit: Such as "4h". The run saves and exits with 75 in time before it has passed.
        timeout: The longest wait for another rank, or for a step that stands still.
        max_bad_samples: How many samples that cannot be read may be left out of the whole run. Each is named.
        storage_options: For the object store's client, such as its credentials.
        trackers: `rs.Tracker`s such as `rs.WandB`, beside TensorBoard.
        verbose: Whether to show progress on standard error.

    Attributes:
        path: The run's folder.
        device: Where this rank computes.
        rank: This process's rank, from 0.
        ranks: How many there are.

    Raises:
        SettingsChanged: This is not the run that was saved.
        DamagedBundle: The run has no sound checkpoint left.
        SystemExit: With the code 75, when a signal or the time limit has made the run save and end.

    Example:
        >>> with rs.Run("runs/line", seed=1, resume=True, verbose=False) as run:
        ...     model = run.fit(
        ...         nn.Linear(1, 1),
        ...         lambda model, x: (model(x) - 2 * x).square().mean(),
        ...         train=rs.Loader(torch.randn(16, 1), batch_size=4),
        ...         epochs=2,
        ...     )
        >>> rs.read("runs/line").progress.step
        8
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
        leave_out: Patterns = (),
        engine: str | EngineOptions = "ddp",
        precision: str = "fp32",
        loss_scale: LossScale | None = None,
        deterministic: bool | None = None,
        device: str | torch.device | None = None,
        backend: str | None = None,
        time_limit: str | None = None,
        timeout: str = "30min",
        max_bad_samples: int = 0,
        storage_options: Mapping[str, Any] | None = None,
        trackers: Sequence[Tracker] = (),
        verbose: bool = True,
    ) -> None:
        world = World(device, backend, seconds("timeout", timeout))
        self._engine = make_engine(engine, world, Precision(precision, loss_scale or LossScale(), world.device))
        launch = LaunchOptions(
            seed=seed,
            seeds=seeds,
            config=config,
            resume=resume,
            may_change=may_change,
            deterministic=deterministic,
            threads=self._engine.threads,
            time_limit=time_limit,
            max_bad_samples=max_bad_samples,
            storage_options=storage_options,
            trackers=trackers,
            verbose=verbose,
        )
        self._lifecycle = Lifecycle(path, world, launch, settings={"precision": precision})
        self._setup = TrainingSetup(self._lifecycle, self._engine, as_list(leave_out))
        self._option_values = {"engine": [plain_value(engine), type(engine).__name__.lower()], "timeout": [timeout]}
        self._loop: Loop | None = None
        self._validation_loaders: weakref.WeakSet[Loader] = weakref.WeakSet()
        self._was_entered = False
        self._is_open = False

        self.path: Path = self._lifecycle.launch.path
        self.device = world.device
        self.rank = world.rank
        self.ranks = world.size

    def __enter__(self) -> Self:
        if self._was_entered:
            raise ResumableError(
                "This Run has been entered before. To go on, make a new one with resume=True.", kind="entered_twice"
            )
        self._was_entered = True
        self._lifecycle.cleanup.callback(self._engine.close)
        self._lifecycle.cleanup.callback(self._end_validation_workers)
        self._lifecycle.__enter__()
        self._is_open = True
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self._is_open = False
        self._lifecycle.__exit__(kind, error, trace)

    @property
    def seed(self) -> int:
        """The run's seed."""
        return self._lifecycle.launch.settings.seed

    @property
    def seeds(self) -> Seeds:
        """The seed of each source of randomness: `init`, `order`, `augment` and `dropout`."""
        return self._setup.seeds

    @property
    def progress(self) -> Progress:
        """How far the run has come. Before the steps, it is that of the checkpoint which they will go on from."""
        return self._lifecycle.progress

    @property
    def scores(self) -> dict[str, float]:
        """What validation has recorded for the present step."""
        return dict(self._lifecycle.scores)

    @property
    def follows_score(self) -> bool:
        """Whether a prepared scheduler follows the monitored score, so that validating changes training."""
        return self._setup.schedules.follow_score

    def fit(
        self,
        model: AnyModel,
        loss: Loss,
        *,
        train: AnyLoader,
        optimizer: MakeOptimizer = default_optimizer,
        scheduler: MakeScheduler | None = None,
        schedule_by: Pace = "update",
        valid: Sets | None = None,
        evaluate: Evaluate | None = None,
        validate_every: int | None = None,
        after_validation: After | None = None,
        clip_norm: float | None = None,
        norm_type: float = 2,
        spot_check_every: int | None = None,
        **options: Unpack[Options],
    ) -> nn.Module:
        """Train a model, from wherever the run has got to. It replaces your whole training loop.

        Args:
            model: A module, a function that builds one, or an `rs.Model`.
            loss: A function of the model and a batch, for training and validation alike. It returns the batch's mean
                loss, an `rs.Output`, a Hugging Face output, or None for a batch that does not count.
            train: The training data: a `DataLoader` or an `rs.Loader`.
            optimizer: A function that builds one or more optimizers from the model. By default, AdamW.
            scheduler: A function that builds a scheduler from an optimizer, and from `total_steps` if it asks for them.
            schedule_by: Whether the scheduler steps after each "update" or each "epoch".
            valid: The validation data: a loader, which is named "valid", or a dict of them by name.
            evaluate: A function that gets each set's `predictions`, and returns a dict of more scores.
            validate_every: The steps between two validations. None means each epoch. The last weights are always
                validated.
            after_validation: A function that gets the scores, on every rank.
            clip_norm: The largest norm that a step's gradient may have, or None for no clipping.
            norm_type: Which norm, from 1 up to `math.inf`.
            spot_check_every: Computes one step in so many twice, and also each that would be skipped. Other bits then
                mean faulty hardware, and the run names the rank.
            **options: Those of `steps`, such as `epochs`, `micro_batches`, `save_every` and `early_stop`.

        Returns:
            The model, with its last weights.

        Example:
            >>> def loss(model, x):
            ...     return (model(x) - 2 * x).square().mean()
            >>> with rs.Run("runs/fit", seed=1, resume=True, verbose=False) as run:
            ...     model = run.fit(
            ...         nn.Linear(1, 1),
            ...         loss,
            ...         train=rs.Loader(torch.randn(16, 1), batch_size=4),
            ...         valid=rs.Loader(torch.randn(8, 1), batch_size=4),
            ...         optimizer=lambda model: torch.optim.SGD(model.parameters(), lr=0.1),
            ...         epochs=3,
            ...     )
            >>> [step for step, score in rs.read("runs/fit").history("valid/loss")]
            [4, 8, 12]
        """
        trained, _ = self.prepare(model, optimizer, scheduler, schedule_by=schedule_by)
        validation = None
        if valid not in (None, {}):
            validation = Validation(trained, loss, valid, evaluate, validate_every, after_validation)
        monitor = options.get("monitor") or ""
        needs_score = monitor or options.get("early_stop") or self.follows_score
        if needs_score and not validation and not monitor.startswith("train/"):
            raise ResumableError(
                "monitor, early stopping and ReduceLROnPlateau need a score, but there is no validation data. "
                'Pass valid=, or monitor="train/loss".',
                kind="needs_score",
            )
        options["settings"] = {"clip_norm": clip_norm, "norm_type": norm_type, **(options.get("settings") or {})}

        def backward(step: Step) -> None:
            for batch in step:
                step.backward(loss(trained, batch))

        for step in self._begin_steps(
            train, validation, options, uniform=True, loss=loss, spot_check_every=spot_check_every
        ):
            backward(step)
            closure = functools.partial(backward, step)
            step.update(clip_norm=clip_norm, norm_type=norm_type, closure=closure, ends_step=True)
        return trained

    def prepare(
        self,
        model: AnyModel,
        optimizer: MakeOptimizer | None = None,
        scheduler: MakeScheduler | None = None,
        *,
        schedule_by: Pace = "update",
        name: str | None = None,
    ) -> tuple[nn.Module, Any]:
        """Put a model on the device and in the checkpoints. It replaces `model.to(device)` and wrapping it in DDP.

        Args:
            model: A module, a function that builds one, or an `rs.Model`.
            optimizer: A function that builds one or more optimizers from the model. None leaves it untrained.
            scheduler: A function that builds a scheduler from each optimizer. The run steps it, and gives a
                ReduceLROnPlateau each monitored score.
            schedule_by: Whether the scheduler steps after each "update" or each "epoch".
            name: For a run with several models. By default "model", then "model2" and so on.

        Returns:
            The model, and what `optimizer` has returned.
        """
        self._require_before_steps("prepare")
        return self._setup.prepare(model, optimizer, scheduler, schedule_by, name)

    def track(self, name: str, value: T, *, per_rank: bool | None = None) -> T:
        """Keep an object of your own in every checkpoint, and restore it in place at a resume.

        Args:
            name: One that no other tracked object has.
            value: Any object, with or without a `state_dict`; or a dict, list, set, deque, tensor, array or random
                generator. Change it in place. A file that is open for writing goes back to where it was at the save.
            per_rank: Whether the ranks' copies differ. By default they are compared at each save, and stored apart
                if they do.

        Returns:
            The same object, which has been restored already.
        """
        self._require_before_steps("track")
        self._setup.track(name, value, per_rank)
        return value

    def steps(
        self,
        train: AnyLoader,
        *,
        validation: Validation | None = None,
        uniform: bool = False,
        **options: Unpack[Options],
    ) -> Iterator[Step]:
        """Restore the saved state, and go through the steps that remain. It replaces your loops over epochs and data.

        The run saves and stops only between steps.

        Args:
            train: The training data: a `DataLoader` or an `rs.Loader`.
            validation: What to validate between steps.
            uniform: Promises that every step is one backward for each batch and then one update, so that gradients
                may travel between the ranks during the backward pass.
            **options: Any of the following.

        Keyword Args:
            epochs: Ends the run. With no limit and no early stopping, it takes one epoch.
            max_steps: Ends the run, if it comes first.
            micro_batches: The batches in one step, over all ranks. By default, the ranks at the run's first start.
                A dict such as {0: 2, 1000: 8} gives the number from so many finished steps on.
            equal_shares: Gives every rank as many micro-batches, of the same sizes, for a loss with collectives.
            save_every: A number of steps, or a time; by default, as often as takes 1% of the time, from every 30 s to
                every 10 minutes. The best and the last state are always saved.
            keep_last: How many of the newest checkpoints to keep: at first 2, and at a resume what the run had.
            keep_best: How many of the best to keep: at first 1, and at a resume what the run had.
            monitor: The score that says what is best. By default, the first validation set's loss.
            mode: "min", the default, or "max".
            early_stop: An `rs.EarlyStop`.
            max_skips: This many skipped steps in a row, by default 50, raise `rs.Diverged`.
            spike_guard: An `rs.SpikeGuard`, which skips unusual updates and goes back after a divergence.
            log_every: The steps between the points of the training curves. The ledger has every step.
            settings: A dict of further values that a resume must not change unasked.

        Example:
            >>> with rs.Run("runs/steps", seed=1, resume=True, verbose=False) as run:
            ...     model, optimizer = run.prepare(nn.Linear(1, 1), lambda model: torch.optim.Adam(model.parameters()))
            ...     for step in run.steps(rs.Loader(torch.randn(16, 1), batch_size=4), epochs=2):
            ...         for x in step:
            ...             _ = step.backward((model(x) - 2 * x).square().mean())
            ...         _ = step.update(clip_norm=1.0)
            >>> run.progress.step
            8
        """
        return self._begin_steps(train, validation, options, uniform, own_loop=sys._getframe(1))

    def validate(self, model: nn.Module, loss: Loss, valid: Sets, evaluate: Evaluate | None = None) -> dict[str, float]:
        """Score a model, counting each sample once. Call it on every rank, after a step's update or after the loop.

        Args:
            model: The model to give to `loss`.
            loss: A function of the model and a batch, as for `fit`.
            valid: A loader, which is named "valid", or a dict of them by name.
            evaluate: A function that gets each set's `predictions`, in data-set order, and returns more scores.

        Returns:
            The scores by tag, such as "valid/loss". Once the steps have begun, they are also recorded.
        """
        self._require_open()
        validation = Validation(model, loss, valid, evaluate)
        self._validation_loaders.update(validation.sets.values())
        if self._loop:
            return self._loop.validate_for_user(validation)
        self._lifecycle.reducer.meet("run.validate()", self.progress.step + 1)  # Catches `if rank == 0: validate()`.
        # Before the steps it is not known whether the loss needs equal shares, and they are safe for any.
        return Validator(self._setup, validation, equal_shares=not self._engine.is_rank_independent).run()

    def load_weights(self, which: int | str = "best") -> None:
        """After the steps, put a checkpoint's weights into the prepared models, on any engine. Call it on every rank.

        Args:
            which: "best", a step, or a checkpoint's name.
        """
        self._require_open()
        if not self._lifecycle.outcome:
            raise ResumableError(
                "run.load_weights() belongs after the steps. To train on from a checkpoint, use Run(resume=...).",
                kind="too_early",
            )
        world = self._lifecycle.world
        checkpoints = Checkpoints(self.path)
        chosen = world.on_first(lambda: checkpoints.find(which, self.progress.best_step))
        checkpoint = open_checkpoint(checkpoints.path(chosen), world)
        world.together(lambda: self._engine.models.load_validated_weights(checkpoint))
        self._engine.spread_weights()

    def show(self, tag: str, value: Any, rate: int | None = None) -> None:
        """Send something from rank 0 to TensorBoard and the other trackers. The history does not keep it.

        Args:
            tag: Its name there.
            value: A number, a string, an image (channels first, from 0 to 1), or a sound (from -1 to 1).
            rate: The sampling rate, which makes it a sound.
        """
        self._require_steps("show")
        method, arguments = media(tag, value, rate)
        self._lifecycle.show(method, *arguments)

    def save(self) -> None:
        """Save when this step ends. As with `stop` and `preempt`, it is enough that one rank calls it."""
        self._require_steps("save")
        self._lifecycle.request(SAVE)

    def stop(self) -> None:
        """Finish the run when this step ends, as early stopping does."""
        self._require_steps("stop")
        self._lifecycle.request(STOP)

    def preempt(self) -> None:
        """Save when this step ends, and raise SystemExit(75). A resume goes on with the next step."""
        self._require_steps("preempt")
        self._lifecycle.request(Request(Action.PREEMPT, BY_CALL))

    def _begin_steps(
        self,
        train: AnyLoader,
        validation: Validation | None,
        options: Options,
        uniform: bool,
        loss: Loss | None = None,
        own_loop: FrameType | None = None,
        spot_check_every: int | None = None,
    ) -> Iterator[Step]:
        self._require_before_steps("steps or fit")
        loader = as_loader("Training", train)
        check_names(options)
        if validation:
            self._validation_loaders.update(validation.sets.values())
        loop = Loop(
            self._setup, validation, uniform, own_loop is None, optional_count("spot_check_every", spot_check_every)
        )
        loop.begin(loader, options, self._option_values, loss, own_loop)
        self._loop = loop
        return loop.steps()

    def _require_open(self) -> None:
        if not self._is_open:
            raise ResumableError("The run is not open. Use it inside `with rs.Run(...) as run:`.", kind="outside_run")

    def _require_before_steps(self, method: str) -> None:
        self._require_open()
        if self._loop:
            raise ResumableError(
                f"The steps have begun, so it is too late for {method}. "
                "A run has one loop: give a second stage its own Run and folder.",
                kind="too_late",
            )

    def _require_steps(self, method: str) -> None:
        if not self._loop:
            raise ResumableError(
                f"run.{method}() belongs to a step. Call it once the steps have begun.", kind="too_early"
            )

    def _end_validation_workers(self) -> None:
        for loader in self._validation_loaders:
            loader.close()
