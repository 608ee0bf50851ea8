"""What a Lightning `Trainer` keeps beside the model: its loops' counters, and what `self.log` has added up."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

from resumable.storage.bundle.state_tree import is_storable

_METRICS = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics")
_LOG_ARGUMENTS = (
    *("fx", "name", "prog_bar", "logger", "on_step", "on_epoch", "enable_graph"),
    *("add_dataloader_idx", "dataloader_idx", "metric_attribute"),
)
_SUMS = ("value", "cumulated_batch_size", "has_reset", "_forward_cache", "_update_count")


def capture(trainer: Any) -> dict[str, Any]:
    """A copy of the state of a `trainer`, between two batches."""
    epoch_loop = trainer.fit_loop.epoch_loop
    connector = trainer._logger_connector
    return {
        "counters": {path: counters.state_dict() for path, counters in _counters_in(trainer.fit_loop)},
        "batches_that_stepped": epoch_loop._batches_that_stepped,
        "validated_batches": dict(epoch_loop.val_loop._seen_batches_per_dataloader),
        "last_reload": trainer.fit_loop._last_train_dl_reload_epoch,
        # By these, `self.log` knows an epoch's first batch, at which it clears its sums.
        "last_log": [connector._current_fx, connector._first_loop_iter],
        "should_stop": trainer.should_stop,
        "metrics": {name: _storable(getattr(connector, name)) for name in _METRICS},
        "results": {key: _capture_result(result) for key, result in epoch_loop._results.items()},
    }


def restore(trainer: Any, stored: Mapping[str, Any]) -> None:
    """Give a `trainer` the state that `capture` has `stored`."""
    epoch_loop = trainer.fit_loop.epoch_loop
    for path, counters in _counters_in(trainer.fit_loop):
        counters.load_state_dict(stored["counters"][path])
    epoch_loop._batches_that_stepped = stored["batches_that_stepped"]
    epoch_loop.val_loop._seen_batches_per_dataloader.update(stored["validated_batches"])
    if (
        epoch_loop.batch_progress.current.ready
        and trainer.current_epoch == trainer.fit_loop._last_train_dl_reload_epoch
    ):
        trainer.fit_loop._last_train_dl_reload_epoch = stored["last_reload"]
    trainer.should_stop = stored["should_stop"]
    connector = trainer._logger_connector
    connector._current_fx, connector._first_loop_iter = stored["last_log"]
    for name in _METRICS:
        setattr(connector, name, dict(stored["metrics"][name]))
    epoch_loop._results.clear()
    for key, result in stored["results"].items():
        epoch_loop._results[key] = _make_result(trainer, result)


def _counters_in(loop: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in vars(loop).items():
        bases = {cls.__name__ for cls in type(value).__mro__}
        if "_BaseProgress" in bases:
            yield path + name, value
        elif "_Loop" in bases:
            yield from _counters_in(value, f"{path}{name}.")


def _capture_result(result: Any) -> dict[str, Any]:
    meta = result.meta
    return {
        "arguments": {name: getattr(meta, name) for name in _LOG_ARGUMENTS} | {"reduce_fx": meta.reduce_fx.__name__},
        "sync": {"_should": meta.sync.should, "rank_zero_only": meta.sync.rank_zero_only},
        "is_tensor": result.is_tensor,
        "sums": _storable({name: getattr(result, name) for name in _SUMS if hasattr(result, name)}),
    }


def _make_result(trainer: Any, stored: Mapping[str, Any]) -> Any:
    """As `self.log` would have made it. Lightning refuses a later call unless all its arguments are the same."""
    classes: Any = sys.modules[type(trainer.fit_loop.epoch_loop._results).__module__]
    meta = classes._Metadata(**stored["arguments"])
    meta.sync = classes._Sync(fn=trainer.strategy.reduce, **stored["sync"])
    result = classes._ResultMetric(meta, stored["is_tensor"]).to(trainer.strategy.root_device)
    for name, value in stored["sums"].items():
        setattr(result, name, value)
    if not stored["is_tensor"]:  # It stands for a metric of the model, which has its own state.
        result.value = dict(trainer.lightning_module.named_modules())[meta.metric_attribute]
    return result


def _storable(values: Mapping[str, Any]) -> dict[str, Any]:
    detached = {name: value.detach().clone() if hasattr(value, "detach") else value for name, value in values.items()}
    return {name: value for name, value in detached.items() if is_storable(value)}
