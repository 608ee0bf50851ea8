"""What a client tells the life cycle: how the run is launched, how long it goes, when it saves and how it is scored."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from resumable.data.source import BatchSource, Position
from resumable.errors import ResumableError
from resumable.history.progress import Progress
from resumable.history.trackers.base import Tracker
from resumable.lifecycle.best_score import EarlyStop
from resumable.samplers import whole_number


@dataclass(frozen=True, kw_only=True)
class LaunchOptions:
    """What is known of a run before its folder is opened. `rs.Run` documents each of these."""

    seed: int | None = None
    seeds: Any = None
    config: Any = None
    resume: bool | int | str | None = False
    may_change: Iterable[str] | None = None
    deterministic: bool | None = None
    threads: int | None = None  # By default, as many as the run had before.
    time_limit: str | None = None
    max_bad_samples: int = 0
    storage_options: Mapping[str, Any] | None = None
    trackers: Sequence[Tracker] = ()
    verbose: bool = True
    fills_on_cpu: bool = True  # Whether `torch.empty` gives NaN there. A protected script gets torch's usual memory.
    shows_steps: bool = True  # A protected script has a display of its own.


@dataclass(kw_only=True)
class Limits:
    """When a run ends. Whichever limit comes first ends it.

    Args:
        epochs: The number of epochs, or None for no limit.
        max_steps: The number of steps, or None for no limit.
        max_skips: This many skipped steps in a row end it as diverged.
    """

    epochs: int | None = None
    max_steps: int | None = None
    max_skips: int = 50

    def __post_init__(self) -> None:
        self.epochs = optional_count("epochs", self.epochs)
        self.max_steps = optional_count("max_steps", self.max_steps)
        self.max_skips = whole_number("max_skips", self.max_skips, 1)


@dataclass(kw_only=True)
class SaveOptions:
    """When a run saves and logs, and what it keeps.

    Args:
        save_every: A number of steps, a time such as "90s", or "auto". None saves only the best and the last state.
        keep_last: How many of the newest checkpoints to keep. None means what the run had, or at first 2.
        keep_best: How many of the best checkpoints to keep. None means what the run had, or at first 1.
        log_every: Steps between the points of the training curves. The ledger has every step.
    """

    save_every: int | str | None = "auto"
    keep_last: int | None = None
    keep_best: int | None = None
    log_every: int = 1

    def __post_init__(self) -> None:
        self.keep_last = optional_count("keep_last", self.keep_last)
        self.keep_best = optional_count("keep_best", self.keep_best, least=0)
        self.log_every = whole_number("log_every", self.log_every, 1)


@dataclass(kw_only=True)
class ScoreOptions:
    """Which score says what is best, and what depends on it.

    Args:
        monitor: The score's tag.
        mode: "min" or "max", for whether a lower or a higher score is better.
        early_stop: When to stop because the score no longer improves.
        is_fed_back: Whether training itself follows the score, as under a plateau scheduler.
        validates_between_steps: Whether the client validates between steps when one is owed.
        is_optional: Whether the user has not asked for the score, so that nothing is amiss if it never comes.
    """

    monitor: str = "valid/loss"
    mode: str = "min"
    early_stop: EarlyStop | None = None
    is_fed_back: bool = False
    validates_between_steps: bool = False
    is_optional: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.early_stop, EarlyStop | None):
            raise ResumableError(
                f"early_stop must be an rs.EarlyStop(patience=...), but got {self.early_stop!r}.", kind="bad_early_stop"
            )
        if self.mode not in ("min", "max"):
            raise ResumableError(f"mode must be 'min' or 'max', but got {self.mode!r}.", kind="bad_mode")


@dataclass(kw_only=True)
class RunPlan:
    """All that a client decides once it has its models and its data.

    Args:
        limits: When the run ends.
        saving: When it saves and logs, and what it keeps.
        scoring: Which score says what is best.
        settings: Further values that a resume must not change unasked.
        option_values: By name, the values of the client's own options. A config's nested key with such a name and
            value is free to change.
        engine: Names what computes the steps, so that a resume can say if that has changed.
        is_rank_independent: Whether nothing may depend on the number of ranks.
        is_sharded: Whether each rank holds only a part of the weights or of the optimizers' state.
        has_code_after_steps: Whether a script's own code follows an epoch, which counts as its validation.
        earliest_way_back: From the present step to the earliest one that the client may still go back to, if any.
        has_left_loop: From the training thread's frames to whether the script has left its loop without a word.
        notes: For the user, at the start.
    """

    limits: Limits
    saving: SaveOptions = field(default_factory=SaveOptions)
    scoring: ScoreOptions = field(default_factory=ScoreOptions)
    settings: Mapping[str, Any] = field(default_factory=dict)
    option_values: Mapping[str, list[Any]] = field(default_factory=dict)
    engine: str = "none"
    is_rank_independent: bool = False
    is_sharded: bool = False
    has_code_after_steps: bool = False
    earliest_way_back: Callable[[int], int | None] = lambda step: None
    has_left_loop: Callable[[set[FrameType]], bool] = lambda frames: False
    notes: Sequence[str] = ()

    def last_step(self, source: BatchSource, progress: Progress) -> int | None:
        """The step at which a run at `progress` in `source` will reach its limits, or None if that is not known."""
        candidates = [self.limits.max_steps]
        if self.limits.epochs:
            steps_left = source.steps_until(self.limits.epochs, Position(progress.epoch, progress.cur_step))
            candidates.append(None if steps_left is None else progress.step + steps_left)
        return min(filter(None, candidates), default=None)


def optional_count(name: str, value: Any, least: int = 1) -> int | None:
    """Check that the option `name` has a `value` of None, or a whole number of at least `least`."""
    return None if value is None else whole_number(name, value, least)


def saving_in(options: Mapping[str, Any]) -> SaveOptions:
    """Read from a user's `options` when to save and log, and what to keep."""
    return SaveOptions(**given_in(options, "save_every", "keep_last", "keep_best", "log_every"))


def given_in(options: Mapping[str, Any], *names: str) -> dict[str, Any]:
    """Those of a user's `options` that have one of these `names`, so that the others keep their defaults."""
    return {name: options[name] for name in names if name in options}
