"""The options of `rs.protect`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypedDict

from resumable.errors import ResumableError
from resumable.history.trackers.base import Tracker
from resumable.lifecycle.options import LaunchOptions, Limits, RunPlan, ScoreOptions, given_in, saving_in

# Options of `Run` and its loop, for which a protected script has code of its own.
_SCRIPTS_OWN = {
    *("engine", "precision", "loss_scale", "backend"),
    *("epochs", "max_steps", "micro_batches", "equal_shares", "early_stop", "max_skips", "spike_guard"),
}
_OF_LAUNCH = (
    *("seed", "seeds", "config", "resume", "may_change", "deterministic"),
    *("time_limit", "max_bad_samples", "storage_options", "trackers", "verbose"),
)


class ProtectOptions(TypedDict, total=False):
    """The keyword arguments of `protect`, which documents each."""

    track: Mapping[str, Any]
    leave_out: str | Sequence[str]
    seed: int | None
    seeds: Any
    config: Any
    resume: bool | int | str | None
    may_change: Iterable[str] | None
    deterministic: bool | None
    device: Any
    time_limit: str | None
    timeout: str
    max_bad_samples: int
    storage_options: Mapping[str, Any] | None
    trackers: Sequence[Tracker]
    verbose: bool
    save_every: int | str | None
    keep_last: int
    keep_best: int
    monitor: str | None
    mode: str
    log_every: int
    settings: Mapping[str, Any] | None


def check_options(options: ProtectOptions) -> None:
    """Refuse `options` that `protect` does not have, before the script spends time on anything else."""
    known = list(ProtectOptions.__annotations__)
    for name in sorted(options.keys() - set(known)):
        reason = " A protected script decides that in its own code." if name in _SCRIPTS_OWN else ""
        raise ResumableError(
            f"rs.protect has no option {name!r}.{reason} Its options are: {', '.join(known)}.", kind="unknown_option"
        )
    if not isinstance(options.get("track", {}), Mapping):
        raise ResumableError(
            f'track= must be a dict such as {{"rows": Path("rows.csv")}}, but got {options["track"]!r:.80}.',
            kind="unknown_option",
        )
    plan_in(options)


def launch_in(options: ProtectOptions) -> LaunchOptions:
    """Read from `options` how to open the run. Unlike `Run`, a protected one resumes by default."""
    return LaunchOptions(**{"resume": True, **given_in(options, *_OF_LAUNCH)}, fills_on_cpu=False, shows_steps=False)


def plan_in(options: ProtectOptions) -> RunPlan:
    """Read from `options` when to save, and what is best."""
    monitor = options.get("monitor")
    scoring = ScoreOptions(monitor=monitor or "valid/loss", mode=options.get("mode", "min"), is_optional=not monitor)
    return RunPlan(
        limits=Limits(),
        saving=saving_in(options),
        scoring=scoring,
        settings=dict(options.get("settings") or {}),
        engine="the script's own",
        has_code_after_steps=True,
    )


def patterns_in(options: ProtectOptions) -> list[str]:
    """Read from `options` the paths that are no state."""
    patterns = options.get("leave_out", ())
    return [patterns] if isinstance(patterns, str) else list(patterns)
