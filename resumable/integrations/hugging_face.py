"""Protecting a `Trainer` of transformers. Its loop stays, and gets our data position, random numbers and checkpoints.

The run saves when a step's batches have been read. The step before has then been logged, validated and saved by the
Trainer, and nothing is half done.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from os import PathLike
from typing import Any

import transformers
from transformers.trainer_callback import ExportableState

from resumable.data.cursor import Cursor
from resumable.data.lazy_batches import harmless_fingerprint
from resumable.data.pass_start import attributes_of
from resumable.data.passes import StandIn, choose_pass
from resumable.errors import ResumableError
from resumable.integrations import trainer_checkpoints
from resumable.integrations.next_item import require_same_item
from resumable.integrations.options import ProtectOptions, patterns_in
from resumable.integrations.session import Session
from resumable.objects.changes import ChangeApplier, ChangePacker
from resumable.objects.ownership import package_of

# The Trainer's methods that get a method of `_Protection` around them, which has the same name.
_WRAPPED = (
    *("train", "_init_training_state", "_run_epoch", "get_resumed_dataloader", "get_batch_samples"),
    *("_load_rng_state", "log", "_save_checkpoint", "_finalize_training"),
)
# Those of TrainingArguments that change the result, and that the optimizer and the data do not show.
_SETTINGS = (
    *("per_device_train_batch_size", "gradient_accumulation_steps", "max_grad_norm", "fp16", "bf16", "data_seed"),
    *("lr_scheduler_type", "warmup_steps", "dataloader_drop_last", "label_smoothing_factor", "neftune_noise_alpha"),
)
_PROGRESS = (
    *("epoch", "global_step", "num_input_tokens_seen", "total_flos", "log_history"),
    *("best_metric", "best_global_step", "best_model_checkpoint"),
)
_NO_STATE = ("args", "state", "control", "callback_handler", "processing_class", "_memory_tracker", "eval_dataset")
_TAGS = {"loss": "train/loss", "grad_norm": "train/grad_norm", "learning_rate": "train/lr"}
_TIMINGS = ("_runtime", "_per_second", "_time")


def protect_trainer(trainer: Any, path: str | PathLike[str] | None, options: ProtectOptions) -> None:
    """Make `trainer.train()` resume by itself, from the run at `path` or else in its output folder, with `options`."""
    if missing := [name for name in _WRAPPED if not hasattr(trainer, name)]:
        raise ResumableError(
            f"The Trainer of transformers {transformers.__version__} has no {missing[0]}, so it cannot be protected. "
            "Install transformers 5.27 or a later 5.x.",
            kind="cannot_protect",
        )
    protection = _Protection(trainer, path or trainer.args.output_dir, options)
    for name in _WRAPPED:
        own = getattr(type(trainer), name).__get__(trainer)  # Not an earlier wrapper, if it is protected twice.
        setattr(trainer, name, functools.partial(getattr(protection, name), own))


class _Protection:
    """Each method whose first argument is `original` stands around the Trainer's own of that name."""

    def __init__(self, trainer: Any, path: str | PathLike[str], options: ProtectOptions) -> None:
        self._trainer = trainer
        self._path = path
        self._options = options
        self._opened: Session | None = None

    @property
    def _session(self) -> Session:
        assert self._opened
        return self._opened

    def train(
        self, original: Callable[..., Any], resume_from_checkpoint: Any = None, trial: Any = None, **rest: Any
    ) -> Any:
        trainer = self._trainer
        if trial is not None or trainer.args.auto_find_batch_size:
            raise ResumableError(
                "A protected Trainer trains one run, so it takes neither a trial nor auto_find_batch_size. "
                "Make a Trainer for each trial, with its own output_dir and a fixed batch size.",
                kind="cannot_protect",
            )
        self._opened = session = Session(self._path, self._all_options(), trainer.args.device, client=self)
        self._cursor: Cursor | None = None
        self._epoch = 0
        self._step_epoch = 0  # That of the step in progress.
        self._index = 0  # Of the epoch's next batch that has not been trained on.
        self._next_batch: Any = None
        self._is_over = False
        handler = trainer.callback_handler
        handler.on_train_begin = functools.partial(self._on_train_begin, handler.on_train_begin)
        evaluates_at_start = trainer.args.eval_on_start
        try:
            with session.closing_on_error():
                self._saved = session.checkpoint and session.state.stored_by_client(session.checkpoint, "position")
                trainer.args.eval_on_start = evaluates_at_start and not self._saved
                output = original(self._own_checkpoint(resume_from_checkpoint), **rest)
            session.close()
            return output
        finally:
            del handler.on_train_begin
            trainer.args.eval_on_start = evaluates_at_start
            self._opened = None
            if self._cursor:
                self._cursor.close()

    def _init_training_state(self, original: Callable[..., Any], max_steps: int, *arguments: Any) -> tuple[int, int]:
        """Returns the epoch to begin with, and how many of its batches are over."""
        epoch, index = original(max_steps, *arguments)
        saved = self._saved
        if not saved:
            return epoch, index
        if saved["is_over"] and (saved["has_stopped_early"] or saved["global_step"] >= max_steps):
            return self._trainer.state.num_train_epochs, 0
        return saved["epoch"], saved["index"]

    def _on_train_begin(self, original: Callable[..., Any], *arguments: Any) -> Any:
        trainer = self._trainer
        state = self._session.state
        loader = trainer.callback_handler.train_dataloader
        roots = {
            "model": trainer.model_wrapped,
            "optimizer": trainer.optimizer,
            "scheduler": trainer.lr_scheduler,
            "train": loader,
            "trainer": attributes_of(trainer),
            **_callbacks_with_state(trainer),
            **self._session.tracked,
        }
        state.add_group(list(roots.items()), older={id(getattr(trainer, name, None)) for name in _NO_STATE})
        state.note_use(loader)
        if checkpoint := self._session.checkpoint:  # For the callbacks that come before the first step.
            state.compare_group(checkpoint)
            state.restore_groups(checkpoint)
        control = original(*arguments)
        if self._saved and self._saved["is_over"] and not self._saved["index"]:  # It was saved between two epochs.
            self._session.begin()
        return control

    def _run_epoch(self, original: Callable[..., Any], **arguments: Any) -> None:
        self._epoch = arguments["epoch"]
        is_first = self._epoch == arguments["epochs_trained"]
        self._index = arguments["steps_trained_in_current_epoch"] if is_first else 0
        self._steps_in_epoch = arguments["steps_in_epoch"]
        loader = arguments["train_dataloader"]
        start = self._saved["data_at_start"] if self._saved and is_first else None
        self._cursor = Cursor(choose_pass(loader), self._session.keys.of_pass(self._epoch), self._index, start)
        arguments["train_dataloader"] = StandIn(loader, lambda: iter(()))  # `get_batch_samples` reads the cursor.
        if self._saved:
            arguments["resume_from_checkpoint"] = self._path  # Only then does the Trainer count the batches as over.
        original(**arguments)
        self._cursor.close()

    def get_resumed_dataloader(self, original: Callable[..., Any], dataloader: Any, num_batches: int) -> Any:
        return dataloader if self._opened else original(dataloader, num_batches)

    def get_batch_samples(self, original: Callable[..., Any], _: Iterator[Any], count: int, *rest: Any) -> Any:
        session = self._session
        batches: list[Any] = []

        def take() -> None:
            assert self._cursor
            batches.extend(self._cursor.take(count))
            self._next_batch = batches[0] if batches else None

        if session.has_begun:
            with session.reading_ahead(self._finish_step):
                take()
            if batches and session.is_in_step:
                self._finish_step()
        else:
            session.begin(functools.partial(self._take_first, take))
        if batches:
            session.begin_step()
            self._step_epoch = self._epoch
            self._index += len(batches)
            session.see_batches(batches)
            self._next_batch = None
        session.keys.seed(self._epoch, self._index, len(batches))
        return original(iter(batches), count, *rest)

    def _load_rng_state(self, original: Callable[..., Any], checkpoint: Any) -> None:
        return  # The generators are keyed by the step.

    def log(self, original: Callable[..., Any], logs: dict[str, Any], *arguments: Any, **more: Any) -> None:
        original(logs, *arguments, **more)
        if self._opened and self._session.is_in_step:
            numbers = {name: value for name, value in logs.items() if isinstance(value, int | float)}
            self._session.logged.add(
                {_tag(name): each for name, each in numbers.items() if not name.endswith(_TIMINGS)}
            )

    def _save_checkpoint(self, original: Callable[..., Any], *arguments: Any, **more: Any) -> None:
        if not self._opened:
            return original(*arguments, **more)
        with trainer_checkpoints.staged(self._trainer, self._session.world):
            original(*arguments, **more)
        self._session.request_save()

    def _finalize_training(self, original: Callable[..., Any], *arguments: Any, **more: Any) -> Any:
        session = self._session
        if not session.has_begun:
            session.begin()
        elif session.is_in_step:
            self._is_over = True
            self._finish_step()
        session.pause()
        return original(*arguments, **more)

    def capture(self, packer: ChangePacker) -> dict[str, Any]:
        trainer = self._trainer
        has_ended_epoch = self._is_over and self._index >= self._steps_in_epoch
        position = {
            "epoch": self._epoch + 1 if has_ended_epoch else self._epoch,
            "index": 0 if has_ended_epoch else self._index,
            "global_step": trainer.state.global_step,
            "is_over": self._is_over,
            "has_stopped_early": self._is_over and trainer.state.global_step < trainer.state.max_steps,
            "data_at_start": self._cursor.capture_start() if self._cursor and not has_ended_epoch else {},
            "next": None if self._next_batch is None else harmless_fingerprint(self._next_batch),
        }
        progress = {name: getattr(trainer.state, name) for name in _PROGRESS}
        return {
            "position": position,
            "progress": packer.pack_value("trainer.state", progress),
            "first_step": trainer._initial_global_step,
        }

    def restore(self, stored: Mapping[str, Any], applier: ChangeApplier) -> None:
        vars(self._trainer.state).update(applier.unpack_value("trainer.state", stored["progress"]))
        self._trainer._initial_global_step = stored["first_step"]

    def mark(self) -> dict[str, Any]:
        state = self._trainer.state
        self._marked_position = {"_epoch": self._epoch, "_index": self._index, "_cursor": self._cursor}
        self._marked_progress = {name: getattr(state, name) for name in _PROGRESS}
        self._marked_logs = len(state.log_history)
        return {}

    def rewind(self, undo: contextlib.ExitStack) -> None:
        attributes = vars(self._trainer.state)
        undo.callback(attributes.update, dict(attributes))
        attributes.update(self._marked_progress)
        attributes["log_history"] = attributes["log_history"][: self._marked_logs]
        undo.callback(setattr, self, "_cursor", self._cursor)
        vars(self).update(self._marked_position)

    def _take_first(self, take: Callable[[], None]) -> None:
        take()
        if self._saved:
            require_same_item(self._session, self._saved["next"], self._next_batch, "the next batch")

    def _finish_step(self) -> None:
        session = self._session
        ends_epoch = self._epoch != self._step_epoch or self._index >= self._steps_in_epoch
        session.end_step(goes_on=not (ends_epoch or self._is_over), ends_epoch=ends_epoch)
        if session.lifecycle.progress.step == 1:
            session.tell_what_is_protected([path for path in session.check_state() if "._" not in path])
            if session.decided["continues"]:  # The Trainer will soon delete the checkpoint that this run began with.
                session.request_save()
        session.settle(must_save=self._is_over)

    def _own_checkpoint(self, asked_for: Any) -> str | None:
        """The Trainer's checkpoint from before the run began, if this start is to load one."""
        session = self._session
        if "continues" not in session.decided:
            is_named = isinstance(asked_for, str | PathLike)
            folder = self._trainer.args.output_dir
            found = session.world.on_first(lambda: trainer_checkpoints.newest_whole(folder))
            session.decided["continues"] = os.fspath(asked_for) if is_named else None if asked_for is False else found
        if session.checkpoint or not session.decided["continues"]:
            return None
        session.plan.notes = [f"The run continues the Trainer's checkpoint {session.decided['continues']}."]
        return session.decided["continues"]

    def _all_options(self) -> ProtectOptions:
        args = self._trainer.args
        settings = {name: getattr(args, name) for name in _SETTINGS if hasattr(args, name)}
        options: ProtectOptions = {"seed": args.seed}
        if args.metric_for_best_model:
            options["monitor"] = f"valid/{args.metric_for_best_model.removeprefix('eval_')}"
            options["mode"] = "max" if args.greater_is_better else "min"
        options |= self._options
        options["leave_out"] = [*patterns_in(options), "trainer.gather_function"]  # Each validation sets it anew.
        options["settings"] = settings | dict(self._options.get("settings") or {})
        return options


def _callbacks_with_state(trainer: Any) -> dict[str, Any]:
    """The user's own, and early stopping. What a progress bar or a logger keeps belongs to the process."""
    callbacks: dict[str, Any] = {}
    for callback in trainer.callback_handler.callbacks:
        bases = [cls for cls in type(callback).__mro__ if package_of(cls) == "transformers"]
        if isinstance(callback, ExportableState) or len(bases) <= 1:
            name = type(callback).__name__
            callbacks[name if name not in callbacks else f"{name}{len(callbacks)}"] = callback
    return callbacks


def _tag(name: str) -> str:
    if name.startswith("eval_"):
        return f"valid/{name.removeprefix('eval_')}"
    return _TAGS.get(name, f"train/{name}")
