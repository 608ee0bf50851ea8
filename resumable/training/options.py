"""The options that `run.steps` and `run.fit` share."""

from collections.abc import Mapping
from typing import Any, TypedDict

from resumable.errors import ResumableError
from resumable.lifecycle.best_score import EarlyStop
from resumable.lifecycle.find_checkpoint import Origin
from resumable.samplers import whole_number
from resumable.storage.bundle.retention import Retention


class Options(TypedDict, total=False):
    epochs: int | None  # With no limit and no early_stop, one epoch.
    max_steps: int | None
    micro_batches: int | None  # In a step, over all ranks. By default, the ranks at the run's first start.
    equal_shares: bool  # For losses with collectives: every rank gets as many micro-batches, of the same sizes.
    save_every: int | str | None  # Steps, or a time.
    keep_last: int  # By default 2, and at a resume what the run had.
    keep_best: int  # By default 1, likewise.
    monitor: str | None  # By default, the loss of the (first) validation set.
    mode: str
    early_stop: EarlyStop | None
    max_skips: int  # This many skipped steps in a row end the run as diverged.
    log_every: int  # Steps between points of the training curves. The ledger has every step.
    settings: Mapping[str, Any]  # More values that a resume must not change unasked.


_DEFAULTS: Options = {
    "epochs": None,
    "max_steps": None,
    "micro_batches": None,
    "equal_shares": False,
    "save_every": "10min",
    "keep_last": 2,
    "keep_best": 1,
    "monitor": None,
    "mode": "min",
    "early_stop": None,
    "max_skips": 50,
    "log_every": 1,
    "settings": {},
}
_LEAST = {
    "epochs": 1,
    "max_steps": 1,
    "micro_batches": 1,
    "keep_last": 1,
    "keep_best": 0,
    "max_skips": 1,
    "log_every": 1,
}


def earlier_retention(origin: Origin) -> Options:
    """What the run has kept so far. Falling back to the defaults would delete bundles that the user has asked for."""
    if recorded := origin.latest.get("retention") or origin.past.get("retention"):
        return {"keep_last": recorded["last"], "keep_best": recorded["best"]}
    usual = Retention(_DEFAULTS["keep_last"], _DEFAULTS["keep_best"])
    guess = Retention.sparing(origin.past.get("kept", []), usual)
    return {"keep_last": guess.last, "keep_best": guess.best}


def complete(given: Options, earlier: Options) -> Options:
    """Check the `given` options, and fill in the rest from the run's `earlier` ones or else the defaults."""
    if unknown := sorted(given.keys() - _DEFAULTS.keys()):
        raise ResumableError(
            f"There is no option {unknown[0]!r}. The loop's options: {', '.join(_DEFAULTS)}.", kind="unknown_option"
        )
    options: Any = _DEFAULTS | earlier | given
    options["settings"] = options["settings"] or {}
    for name, least in _LEAST.items():
        if options[name] is not None or _DEFAULTS.get(name) is not None:
            options[name] = whole_number(name, options[name], least)
    if not isinstance(options["early_stop"], EarlyStop | None):
        raise ResumableError(
            f"early_stop is an rs.EarlyStop(patience=...), not {options['early_stop']!r}.", kind="bad_early_stop"
        )
    if options["mode"] not in ("min", "max"):
        raise ResumableError(f"mode is 'min' or 'max', not {options['mode']!r}.", kind="bad_mode")
    if not (options["epochs"] or options["max_steps"] or options["early_stop"]):
        options["epochs"] = 1
    return options
