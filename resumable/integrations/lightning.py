"""Protecting a Lightning `Trainer`. Its loops stay, and get our data position, random numbers and checkpoints.

The run saves when a batch has been read. The batch before has then been logged and validated, and nothing is half done.
Lightning is never told that it restarts, as it would then leave out some of that work.
"""

import collections
import contextlib
import functools
import importlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from resumable.data.cursor import Cursor
from resumable.data.lazy_batches import harmless_fingerprint
from resumable.data.passes import StandIn, choose_pass
from resumable.errors import ResumableError
from resumable.integrations import lightning_state
from resumable.integrations.next_item import require_same_item
from resumable.integrations.options import ProtectOptions, patterns_in
from resumable.integrations.session import Session
from resumable.objects.changes import ChangeApplier, ChangePacker
from resumable.objects.ownership import package_of

# What these keep belongs to the process.
_CALLBACKS_WITHOUT_STATE = {"ProgressBar", "ModelSummary", "Timer", "ThroughputMonitor", "_Protection"}
_SETTINGS = ("accumulate_grad_batches", "gradient_clip_val", "precision", "limit_train_batches")


def protect_lightning(trainer: Any, path: str | PathLike[str] | None, options: ProtectOptions) -> None:
    """Make `trainer.fit(...)` resume by itself, from the run at `path` or else in its root folder, with `options`."""
    if path is None:
        root = trainer.default_root_dir
        path = Path(root, "lightning_logs", "protected") if Path(root) == Path.cwd() else root
    base = next(cls for cls in type(trainer).__mro__ if package_of(cls) in ("lightning", "pytorch_lightning"))
    others = [callback for callback in trainer.callbacks if not isinstance(callback, _Protection)]
    trainer.callbacks = [_make_callback(base.__module__.removesuffix(".trainer.trainer"), path, options), *others]


def _make_callback(package: str, path: str | PathLike[str], options: ProtectOptions) -> "_Protection":
    """Lightning comes under two names, each with a `Callback` class of its own."""
    cls = type("Protection", (_Protection, importlib.import_module(package).Callback), {})
    return cls(package, path, options)


class _Protection:
    """The first of a Trainer's callbacks."""

    def __init__(self, package: str, path: str | PathLike[str], options: ProtectOptions) -> None:
        self._arguments = package, path, options
        self._opened: Session | None = None
        self._patches = contextlib.ExitStack()

    def __reduce__(self) -> Any:
        return _make_callback, self._arguments  # For ranks that Lightning spawns.

    @property
    def _session(self) -> Session:
        assert self._opened
        return self._opened

    @property
    def _batch(self) -> Any:
        """The one that has been read and not trained on, without the numbers that Lightning puts beside it."""
        return self._fetched[0] if self._fetched else None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit":
            return
        _, path, options = self._arguments
        settings = {name: getattr(trainer, name) for name in _SETTINGS} | {"hparams": dict(pl_module.hparams)}
        options = options | {"settings": settings | dict(options.get("settings") or {})}
        options["leave_out"] = [*patterns_in(options), "*._last_time_checked"]
        self._trainer = trainer
        self._opened = session = Session(path, options, trainer.strategy.root_device, client=self)
        self._saved: Any = session.checkpoint and session.state.stored_by_client(session.checkpoint, "position")
        self._cursors: dict[tuple[int, int], Cursor] = {}  # Of this epoch, by the loader's number and the pass's.
        self._epoch: int | None = None
        self._step_epoch = 0
        self._fetched: Any = None
        self._is_over = False
        self._rewound: dict[str, Any] | None = None

        # Lightning's own handler would end the process without a save.
        self._wrap(trainer._signal_connector, "register_signal_handlers", lambda original: None)
        self._wrap(trainer.fit_loop.epoch_loop, "advance", self._advance)
        self._wrap(trainer._logger_connector, "log_metrics", self._log_metrics)
        if session.checkpoint:  # The run has gone beyond any checkpoint that the script names.
            self._wrap(trainer._checkpoint_connector, "_restore_modules_and_callbacks", lambda load, *_: load(None))

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        session = self._session
        loaders = trainer.fit_loop._combined_loader.flattened
        roots = {
            "model": trainer.strategy.model,
            "scaler": getattr(trainer.precision_plugin, "scaler", None),
            "schedules": trainer.lr_scheduler_configs,  # A callback may put another scheduler there.
            "datamodule": trainer.datamodule,
            **_numbered("optimizer", trainer.optimizers),
            **_numbered("scheduler", [config.scheduler for config in trainer.lr_scheduler_configs]),
            **_numbered("train", loaders),
            **_numbered("valid", getattr(trainer.fit_loop.epoch_loop.val_loop._combined_loader, "flattened", [])),
            **session.tracked,
        }
        for callback in trainer.callbacks:
            if _CALLBACKS_WITHOUT_STATE.isdisjoint(cls.__name__ for cls in type(callback).__mro__):
                name = type(callback).__name__
                roots[name if name not in roots else f"{name}{len(roots)}"] = callback
        session.state.add_group(list(roots.items()), older=set(map(id, [trainer, *trainer.loggers])))
        for loader in loaders:
            session.state.note_use(loader)
        if not session.checkpoint:
            return
        session.state.compare_group(session.checkpoint)
        if self._saved["is_over"]:
            session.begin()
        else:  # For the hooks that come before the first batch.
            session.state.restore_groups(session.checkpoint)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        session = self._session
        if not session.has_begun:
            session.begin()
        elif session.is_in_step:
            self._is_over = True
            self._finish_step()
        elif session.checkpoint:  # The run had finished, and the hooks at its start have run again.
            session.state.restore_groups(session.checkpoint)
        session.pause()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._close(exception)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._close(None)

    def capture(self, packer: ChangePacker) -> dict[str, Any]:
        position = {
            "is_over": self._is_over,
            "data_at_start": [[*key, cursor.capture_start()] for key, cursor in self._cursors.items()],
            "next": None if self._fetched is None else harmless_fingerprint(self._batch),
        }
        return {"position": position, "trainer": self._rewound or lightning_state.capture(self._trainer)}

    def restore(self, stored: Mapping[str, Any], applier: ChangeApplier) -> None:
        lightning_state.restore(self._trainer, stored["trainer"])

    def mark(self) -> dict[str, Any]:
        self._marked_trainer = lightning_state.capture(self._trainer)
        self._marked_cursors = dict(self._cursors)
        return {}

    def rewind(self, undo: contextlib.ExitStack) -> None:
        undo.callback(vars(self).update, _cursors=self._cursors, _rewound=None)
        self._cursors = self._marked_cursors
        self._rewound = self._marked_trainer

    def _advance(self, original: Callable[[Any], None], fetcher: Any) -> None:
        """Stands around the work on one batch."""
        session = self._session
        if not session.state.groups:  # The Tuner is trying some steps, with its own callbacks.
            return original(fetcher)
        if session.has_begun:
            with session.reading_ahead(self._finish_step):
                self._fetch(fetcher)
            if self._fetched is not None and session.is_in_step:
                self._finish_step()
        else:
            session.begin(functools.partial(self._fetch_first, fetcher))
        if self._fetched is None:
            raise StopIteration
        session.begin_step()
        fetched = _Fetched(self._fetched, fetcher.done)
        self._step_epoch = self._trainer.current_epoch
        session.see_batches([self._batch])
        self._fetched = None
        session.keys.seed(self._step_epoch, self._trainer.fit_loop.batch_idx + 1)
        original(fetched)

    def _fetch_first(self, fetcher: Any) -> None:
        if not hasattr(fetcher, "prefetch_batches"):
            raise ResumableError(
                "A training_step that takes dataloader_iter reads its own batches, so its position cannot be saved. "
                "Let it take a batch.",
                kind="cannot_protect",
            )
        self._fetch(fetcher)
        if self._saved:
            require_same_item(self._session, self._saved["next"], self._batch, "the next batch")

    def _fetch(self, fetcher: Any) -> None:
        if self._epoch == self._trainer.current_epoch:
            self._fetched = next(fetcher, None)
            return
        self._close_cursors()
        self._epoch = self._trainer.current_epoch
        combined = fetcher.combined_loader
        loaders = [each.original if isinstance(each, StandIn) else each for each in combined.flattened]
        index = self._trainer.fit_loop.epoch_loop.batch_progress.current.ready
        # Several loaders may each begin again in mid-epoch, so they get to their places by reading.
        first = index if len(loaders) == 1 else 0
        combined.flattened = [
            StandIn(loader, functools.partial(self._new_cursor, loader, number, first, self._epoch))
            for number, loader in enumerate(loaders)
        ]
        iter(fetcher)
        fetcher.fetched += first
        collections.deque(map(next, itertools.repeat(fetcher, index - first)), maxlen=0)
        self._fetched = next(fetcher, None)

    def _new_cursor(self, loader: Any, number: int, first: int, epoch: int) -> Iterator[Any]:
        if epoch != self._trainer.current_epoch:  # Lightning begins the next epoch before `_fetch` does.
            return iter(())
        key = number, sum(each == number for each, _ in self._cursors)
        is_resuming = self._saved and not self._session.has_begun
        starts = {(n, turn): start for n, turn, start in self._saved["data_at_start"]} if is_resuming else {}
        keys = self._session.keys.of_pass(epoch, *key)
        self._cursors[key] = Cursor(choose_pass(loader), keys, first, starts.get(key))
        return self._cursors[key]

    def _finish_step(self) -> None:
        session = self._session
        ends_epoch = self._trainer.current_epoch != self._step_epoch
        session.end_step(goes_on=not (ends_epoch or self._is_over), ends_epoch=ends_epoch)
        if session.lifecycle.progress.step == 1:
            session.tell_what_is_protected([path for path in session.check_state() if "._" not in path])
        session.settle(must_save=self._is_over)

    def _log_metrics(self, original: Callable[..., None], metrics: Mapping[str, Any], *rest: Any, **more: Any) -> None:
        if self._session.is_in_step:
            self._session.logged.add({_tag(name): value for name, value in metrics.items() if _is_number(value)})
        original(metrics, *rest, **more)

    def _wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        setattr(owner, name, functools.partial(wrapper, getattr(owner, name)))
        self._patches.callback(delattr, owner, name)

    def _close_cursors(self) -> None:
        for cursor in self._cursors.values():
            cursor.close()
        self._cursors = {}

    def _close(self, error: BaseException | None) -> None:
        if session := self._opened:
            self._opened = None
            self._patches.close()
            self._close_cursors()
            if (combined := self._trainer.fit_loop._combined_loader) is not None:
                combined.flattened = [
                    each.original if isinstance(each, StandIn) else each for each in combined.flattened
                ]
            session.close(error)


class _Fetched:
    """Stands for Lightning's fetcher, with the `batch` that has been taken from it, and whether it is `done` then."""

    def __init__(self, batch: Any, done: bool) -> None:
        self.done = done
        self._batches = [batch]

    def __next__(self) -> Any:
        return self._batches.pop()


def _numbered(name: str, values: list[Any]) -> dict[str, Any]:
    return {f"{name}{number}" if number > 1 else name: value for number, value in enumerate(values, 1)}


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or (hasattr(value, "numel") and value.numel() == 1)


def _tag(name: str) -> str:
    for prefix, section in ("val", "valid"), ("train", "train"):
        if name.startswith((f"{prefix}_", f"{prefix}/")):
            return f"{section}/{name[len(prefix) + 1 :]}"
    return name
