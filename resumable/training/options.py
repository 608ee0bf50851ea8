"""The options that `run.steps` and `run.fit` share."""

from collections.abc import Mapping
from typing import Any, TypedDict

from resumable.errors import ResumableError
from resumable.lifecycle.best_score import EarlyStop
from resumable.lifecycle.options import Limits, given_in
from resumable.training.spike_guard import SpikeGuard


class Options(TypedDict, total=False):
    """The loop's keyword arguments. `Run.steps` documents each."""

    epochs: int | None
    max_steps: int | None
    micro_batches: int | Mapping[int, int] | None
    equal_shares: bool
    save_every: int | str | None
    keep_last: int
    keep_best: int
    monitor: str | None
    mode: str
    early_stop: EarlyStop | None
    max_skips: int
    spike_guard: SpikeGuard | None
    log_every: int
    settings: Mapping[str, Any] | None


def check_names(options: Options) -> None:
    """Refuse `options` that the loop does not have."""
    known = list(Options.__annotations__)
    if unknown := sorted(options.keys() - set(known)):
        raise ResumableError(
            f"There is no option {unknown[0]!r}. The loop's options are: {', '.join(known)}.", kind="unknown_option"
        )


def limits_in(options: Options) -> Limits:
    """Read the limits from `options`. With none, and no early stopping, a run takes one epoch."""
    limits = Limits(**given_in(options, "epochs", "max_steps", "max_skips"))
    if not (limits.epochs or limits.max_steps or options.get("early_stop")):
        limits.epochs = 1
    return limits


def spike_guard_in(options: Options) -> SpikeGuard | None:
    """Read the spike guard from `options`."""
    guard = options.get("spike_guard")
    if not isinstance(guard, SpikeGuard | None):
        raise ResumableError(f"spike_guard must be an rs.SpikeGuard(), but got {guard!r}.", kind="bad_spike_guard")
    max_skips = limits_in(options).max_skips
    if guard and guard.max_rollbacks and guard.patience >= max_skips:
        raise ResumableError(
            f"SpikeGuard.patience is {guard.patience}, so max_skips={max_skips} would end the run before it could go "
            "back. Lower the one, or raise the other.",
            kind="bad_spike_guard",
        )
    return guard
