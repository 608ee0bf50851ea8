"""An optimizer's learning rates and other hyperparameters over time: when its scheduler is built and stepped.

What is stored of them, and how that is restored, is in `schedule_state`.
"""

import functools
import inspect
import operator
from collections.abc import Callable, Set
from typing import Any, Literal

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from resumable.devices.numbers import Number
from resumable.errors import ResumableError
from resumable.lifecycle.state import schedule_state
from resumable.storage.plain_values import Settings

# When a scheduler is stepped: by the run after each update or each epoch, or by the user's own loop.
Pace = Literal["update", "epoch", "user"]


class Schedule:
    """One optimizer, with its scheduler if it has one.

    Args:
        name: The optimizer's name in settings and checkpoints, such as "optimizer" or "critic.optimizer".
        tag: Where its loss and learning rates go in the history, such as "train".
        optimizer: The optimizer.
        make: A function that builds the scheduler from the optimizer, or None. If it requires `total_steps`, it is
            not called before `learn_length`.
        pace: When the run steps the scheduler: "update" or "epoch".

    Attributes:
        scheduler: The scheduler, once it is built.
        scheduler_name: Its name in settings, such as "scheduler" or "critic.scheduler".
        unbuilt: `make`, while it waits for the run's length.
        needs_closure: Whether the optimizer's `step` requires a closure, as that of LBFGS does.
        clears_more: Whether it has a `zero_grad` of its own, which may reset more than the gradients.
    """

    def __init__(self, name: str, tag: str, optimizer: Optimizer, make: Callable[..., Any] | None, pace: Pace) -> None:
        if pace not in ("update", "epoch"):
            raise ResumableError(f"schedule_by must be 'update' or 'epoch', but got {pace!r}.", kind="bad_schedule_by")
        self.name = name
        self.tag = tag
        self.optimizer = optimizer
        self.pace: Pace = pace
        self.needs_closure = _requires_argument(type(optimizer).step, "closure")
        self.clears_more = type(optimizer).zero_grad is not Optimizer.zero_grad

        self.scheduler: LRScheduler | None = None
        self.unbuilt: Callable[..., Any] | None = None
        if make and _requires_argument(make, "total_steps"):
            self.unbuilt = make
        elif make:
            self.scheduler = make(optimizer)
        if self.follows_score:
            for group in optimizer.param_groups:
                group.setdefault("initial_lr", float(group["lr"]))  # Other schedulers note it themselves.

        self.scheduler_name = "scheduler".join(name.rsplit("optimizer", 1))  # Only the last is replaced.
        self._built_groups = len(optimizer.param_groups)  # Any further ones were added by the loop.
        self._ticks = 0  # How often `tick` has stepped the scheduler.
        self._counters: list[int] | None = None  # The scheduler's, when the run last stepped it.

    @property
    def follows_score(self) -> bool:
        """Whether the run steps the scheduler with each validation's score, as ReduceLROnPlateau needs."""
        return self._plateau is not None and self.pace != "user"

    @property
    def _plateau(self) -> Any:
        """The scheduler if it needs a score, as ReduceLROnPlateau does; or such a one inside timm's; or None."""
        scheduler: Any = self.scheduler
        if schedule_state.takes_counts(scheduler):
            scheduler = getattr(scheduler, "lr_scheduler", None)
        cls: type = type(scheduler)
        return scheduler if _needs_score(cls) else None

    def declared_state(self) -> dict[str, Any]:
        """The scheduler's own state dict."""
        return schedule_state.declared_state(self.scheduler)

    def starts_again(self, changed: Set[str]) -> bool:
        """Whether `changed` settings make the scheduler take its steps anew, so that its saved state is not used."""
        has_changes = _options_of(self.name, changed) or _options_of(self.scheduler_name, changed)
        is_other_class = f"{self.scheduler_name}.class" in changed
        return is_other_class or (bool(has_changes) and self._plateau is None)  # A plateau's steps depend on scores.

    def learn_length(self, steps: int | None, epochs: int | None) -> None:
        """Build the scheduler, if it has waited for the run's length.

        Args:
            steps: The run's length in steps, if it is known.
            epochs: Its length in epochs, if it is known.

        Raises:
            ResumableError: The scheduler needs a length that is not known.
        """
        if not self.unbuilt:
            return
        total_steps = epochs if self.pace == "epoch" else steps
        if not total_steps:
            option = "epochs" if self.pace == "epoch" else "max_steps"
            raise ResumableError(
                f"The scheduler takes total_steps, but the run's length is unknown. Set {option}=, or pass "
                "total_steps to the scheduler yourself.",
                kind="unknown_length",
            )
        self.scheduler = self.unbuilt(self.optimizer, total_steps=total_steps)
        self.unbuilt = None

    def check_mode(self, mode: str) -> None:
        """Raise if ReduceLROnPlateau and the run disagree on whether a lower score is better.

        Args:
            mode: The run's mode, "min" or "max".
        """
        if not self.follows_score:
            return
        scheduler_mode = getattr(self._plateau, "mode", mode)
        if scheduler_mode != mode:
            raise ResumableError(
                f"The run's mode is {mode!r}, and {type(self._plateau).__name__}'s is {scheduler_mode!r}. "
                "Give both the same mode=.",
                kind="plateau_mode",
            )

    def rates(self) -> dict[str, Number]:
        """Each group's learning rate by its tag in the history: "train/lr", "train/lr/1" and so on."""
        rates: dict[str, Number] = {}
        for group in self.optimizer.param_groups:
            if group.get("lr") is not None:  # Some optimizers find their own.
                tag = f"{self.tag}/lr/{len(rates)}" if rates else f"{self.tag}/lr"
                rates[tag] = group["lr"]
        return rates

    def tick(self, occasion: Pace, count: int) -> None:
        """Step the scheduler, if this is its occasion.

        Args:
            occasion: What has just ended: an "update" or an "epoch".
            count: How many of them the run has had, with this one.
        """
        if not self.scheduler or self.pace == "user":
            return
        if schedule_state.takes_counts(self.scheduler):
            self._tell_count(occasion, count)
        elif occasion == self.pace and not self.follows_score:
            self.scheduler.step()
            self._ticks += 1
            self._counters = _step_counters(self.scheduler)

    def _tell_count(self, occasion: Pace, count: int) -> None:
        """timm's schedulers hear of both occasions, and heed the one that their own `t_in_epochs` names."""
        scheduler: Any = self.scheduler
        if occasion == "update":
            scheduler.step_update(count)
        elif not self.follows_score or count <= scheduler.warmup_t:  # After its warm-up, a plateau waits for the score.
            scheduler.step(count)

    def score(self, value: float, epochs: int) -> None:
        """Step a scheduler that follows the score.

        Args:
            value: The monitored score of the validation that has just ended.
            epochs: The number of epochs that are over.
        """
        if not self.follows_score:
            return
        self.refuse_extra_step()
        scheduler: Any = self.scheduler
        if schedule_state.takes_counts(scheduler):
            scheduler.step(epochs, value)
        else:
            scheduler.step(value)
        self._counters = _step_counters(scheduler)

    def tell_epochs(self, finished: int) -> None:
        """Pass the epoch on to a scheduler that wants it, as `Eden` does.

        Args:
            finished: The number of epochs that are over.
        """
        set_finished_epochs = getattr(self.scheduler, "set_finished_epochs", None)
        if set_finished_epochs:
            set_finished_epochs(finished)

    def refuse_extra_step(self) -> None:
        """Raise if the script has stepped a scheduler that the run steps. The first call only notes where it is."""
        if not self.scheduler or self.pace == "user":
            return
        before = self._counters
        self._counters = _step_counters(self.scheduler)
        if before is not None and any(map(operator.gt, self._counters, before)):
            raise ResumableError(
                f"The script has called step() on its {type(self.scheduler).__name__}, which the run steps already, so "
                "the schedule would go too fast. Remove that line. To step a scheduler yourself, give it to "
                "run.track and not to run.prepare.",
                kind="extra_scheduler_step",
            )

    def settings(self) -> Settings:
        """The optimizer's and scheduler's classes and options, which a resume compares. Call it before restoring."""
        self._built_groups = len(self.optimizer.param_groups)
        settings: Settings = {}
        for option, value in schedule_state.optimizer_settings(self.optimizer).items():
            settings[f"{self.name}.{option}"] = value
        if self.scheduler:
            for option, value in schedule_state.scheduler_settings(self.scheduler, self.pace).items():
                settings[f"{self.scheduler_name}.{option}"] = value
        return settings

    def comparable(self, saved: Settings, present: Settings) -> None:
        """Drop the options that only one side has, as another version of torch has other ones. A class is kept.

        Args:
            saved: The checkpoint's settings, which are changed in place.
            present: This start's settings, which are changed in place.
        """
        for key in saved.keys() ^ present.keys():
            owner, _, option = key.rpartition(".")
            if owner in (self.name, self.scheduler_name) and option != "class":
                saved.pop(key, None)
                present.pop(key, None)

    def hidden_change(self, saved: dict[str, Any]) -> Settings:
        """Find out whether the function behind a LambdaLR now gives other factors for the saved step.

        Such a function is not state, so a new run length inside it would show only as a jump in the learning rate.

        Args:
            saved: What `state_dict` returned.

        Returns:
            Nothing, or one setting whose value is the saved factors and the present ones.
        """
        saved_factors = saved["factors"]
        if not saved_factors:
            return {}
        present_factors = schedule_state.lambda_factors(self.scheduler, saved["scheduler"])
        if not present_factors or present_factors == saved_factors:
            return {}
        return {f"{self.scheduler_name}.factor": (saved_factors, present_factors)}

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint holds of the hyperparameters and the scheduler."""
        ticks = getattr(self.scheduler, "last_epoch", 0) if self.pace == "user" else self._ticks
        scheduler_state = schedule_state.scheduler_state(self.scheduler)
        return {
            "groups": schedule_state.group_states(self.optimizer),
            "scheduler": scheduler_state,
            "ticks": ticks,
            "factors": schedule_state.lambda_factors(self.scheduler, scheduler_state),
        }

    def load_state_dict(self, saved: dict[str, Any], changed: set[str], elapsed: dict[Pace, int]) -> None:
        """Restore the hyperparameters and the scheduler.

        Args:
            saved: What `state_dict` returned.
            changed: The settings that keep their present values. The schedule goes on as if it had always had them.
            elapsed: The run's updates and epochs so far, for a scheduler that is new or has a new pace.
        """
        optimizer_changes = _options_of(self.name, changed)
        scheduler_changes = _options_of(self.scheduler_name, changed)
        if self.scheduler and not self.follows_score and not schedule_state.takes_counts(self.scheduler):
            has_same_pace = saved["scheduler"] and "schedule_by" not in scheduler_changes
            self._ticks = saved["ticks"] if has_same_pace else elapsed[self.pace]

        groups = self.optimizer.param_groups
        built = self._built_groups
        saved_state_fits = optimizer_changes.isdisjoint({"class", "groups"}) and "class" not in scheduler_changes
        if self.scheduler and self.starts_again(changed) and self._plateau is None:
            schedule_state.replay(self.scheduler, lambda: self._catch_up(elapsed), groups, built, saved["scheduler"])
        elif saved_state_fits:
            schedule_state.restore_groups(
                groups[:built], saved["groups"][:built], optimizer_changes, keep_cuts=self.follows_score
            )
            if self.scheduler:
                schedule_state.restore_scheduler(self.scheduler, saved["scheduler"], scheduler_changes)
        schedule_state.restore_added_groups(
            groups[built:], saved["groups"][built:], is_new_class="class" in optimizer_changes
        )

    def _catch_up(self, elapsed: dict[Pace, int]) -> None:
        assert self.scheduler
        if schedule_state.takes_counts(self.scheduler):
            self._tell_count("update", elapsed["update"])
            self._tell_count("epoch", elapsed["epoch"])
            return
        for _ in range(self._ticks):
            self.scheduler.step()


def _requires_argument(function: Callable[..., Any], name: str) -> bool:
    parameter = inspect.signature(function).parameters.get(name)
    return parameter is not None and parameter.default is inspect.Parameter.empty


@functools.lru_cache(64)
def _needs_score(cls: Any) -> bool:
    step = getattr(cls, "step", None)
    asks_for_it = step is not None and any(_requires_argument(step, name) for name in ("metrics", "metric"))
    return asks_for_it or issubclass(cls, ReduceLROnPlateau)


def _options_of(owner: str, setting_names: Set[str]) -> set[str]:
    """The options that belong to one owner: "lr" for the owner "optimizer" and the setting "optimizer.lr"."""
    options = set()
    for setting_name in setting_names:
        its_owner, _, option = setting_name.rpartition(".")
        if its_owner == owner:
            options.add(option)
    return options


def _step_counters(scheduler: Any) -> list[int]:
    """Numbers of which at least one grows with each of a scheduler's steps. Classes differ in which they keep."""
    counters = [getattr(scheduler, "last_epoch", 0), getattr(scheduler, "_step_count", 0)]
    for inner in getattr(scheduler, "_schedulers", ()):
        counters += _step_counters(inner)
    return counters
