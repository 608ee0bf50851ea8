"""An optimizer's rates and other hyperparameters over time."""

import copy
import inspect
import operator
import warnings
from collections.abc import Callable
from typing import Any, Literal

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from resumable.errors import ResumableError
from resumable.storage.plain_values import Settings, plain_value

Pace = Literal["update", "epoch", "user"]

# A scheduler's copies of the rate, which is the optimizer's setting.
_DERIVED = ("base_lrs", "_last_lr")


class Schedule:
    """One optimizer, with its scheduler if it has one. `tag` is where its loss and rates go in the history."""

    def __init__(self, name: str, tag: str, optimizer: Optimizer, make: Callable[..., Any] | None, pace: Pace) -> None:
        if pace not in ("update", "epoch"):
            raise ResumableError(f"schedule_by is 'update' or 'epoch', not {pace!r}.", kind="bad_schedule_by")
        self.name, self.tag, self.optimizer = name, tag, optimizer
        wanted = inspect.signature(make).parameters.get("total_steps") if make else None
        self.unbuilt = make if wanted and wanted.default is inspect.Parameter.empty else None  # Until the steps begin.
        self.scheduler: LRScheduler | None = make(optimizer) if make and not self.unbuilt else None
        self.pace: Pace = pace
        self._scheduler_name = "scheduler".join(name.rsplit("optimizer", 1))
        self._ticks = 0
        self._counters: list[int] | None = None  # The scheduler's, when the run last stepped it.
        for group in optimizer.param_groups if self.follows_score else ():
            group.setdefault("initial_lr", float(group["lr"]))  # Other schedulers note it themselves.
        closure = inspect.signature(type(optimizer).step).parameters.get("closure")
        self.needs_closure = closure is not None and closure.default is inspect.Parameter.empty

    @property
    def follows_score(self) -> bool:
        return isinstance(self.scheduler, ReduceLROnPlateau) and self.pace != "user"

    def check_mode(self, mode: str) -> None:
        if self.follows_score and (own := self._state()["mode"]) != mode:
            raise ResumableError(
                f"The run's mode is {mode!r}, and ReduceLROnPlateau's is {own!r}. Give both the same.",
                kind="plateau_mode",
            )

    def rates(self) -> dict[str, float]:
        rates = [float(group["lr"]) for group in self.optimizer.param_groups if group.get("lr") is not None]
        return {f"{self.tag}/lr/{number}" if number else f"{self.tag}/lr": rate for number, rate in enumerate(rates)}

    def tick(self, occasion: Pace) -> None:
        if self.scheduler and occasion == self.pace and not self.follows_score:
            self.scheduler.step()
            self._ticks += 1
            self._counters = _counters(self.scheduler)

    def refuse_extra_step(self) -> None:
        """Raise if the script has stepped a scheduler that the run steps. The first call only notes where it is."""
        if not self.scheduler or self.pace == "user":
            return
        before = self._counters
        self._counters = _counters(self.scheduler)
        if before is not None and any(map(operator.gt, self._counters, before)):
            raise ResumableError(
                f"The script has called step() on its {type(self.scheduler).__name__}, which the run steps already, so "
                "the schedule would go too fast. Remove that line. To step a scheduler yourself, give it to "
                "run.track and not to run.prepare.",
                kind="extra_scheduler_step",
            )

    def tell_epochs(self, finished: int) -> None:
        if tell := getattr(self.scheduler, "set_finished_epochs", None):
            tell(finished)

    def learn_length(self, steps: int | None, epochs: int | None) -> None:
        if self.unbuilt:
            if not (total := epochs if self.pace == "epoch" else steps):
                raise ResumableError(
                    "The scheduler takes total_steps, but the run's length is unknown. Set max_steps.",
                    kind="unknown_length",
                )
            self.scheduler, self.unbuilt = self.unbuilt(self.optimizer, total_steps=total), None

    def score(self, value: float) -> None:
        if self.follows_score:
            self.refuse_extra_step()
            self.scheduler.step(value)  # type: ignore[union-attr, arg-type]
            self._counters = _counters(self.scheduler)

    def settings(self) -> Settings:
        """To be called before any state is loaded."""
        groups = self._groups()
        self._first_groups = len(groups)  # Any further ones were added by the loop.
        for group in groups:
            if "lr" in group:
                group["lr"] = group.pop("initial_lr", group["lr"])
        settings: Settings = {f"{self.name}.class": type(self.optimizer).__name__}
        for key in dict.fromkeys(key for group in groups for key in group):
            values = [plain_value(group.get(key)) for group in groups]
            settings[f"{self.name}.{key}"] = values[0] if len(values) == 1 else values
        if self.scheduler:
            settings |= {
                f"{self._scheduler_name}.class": type(self.scheduler).__name__,
                f"{self._scheduler_name}.schedule_by": self.pace,
                **{
                    f"{self._scheduler_name}.{key}": item
                    for key, item in _underived(plain_value(self._state())).items()
                },
            }
        return settings

    def comparable(self, saved: Settings, present: Settings) -> None:
        """Drop the options that only one side has: another torch has other ones. Another class still shows."""
        for key in saved.keys() ^ present.keys():
            owner, _, option = key.rpartition(".")
            if owner in (self.name, self._scheduler_name) and option != "class":
                saved.pop(key, None)
                present.pop(key, None)

    def hidden_change(self, saved: dict[str, Any]) -> Settings:
        """The rates that the function behind a LambdaLR now gives for the saved step, if they are other ones.

        Such a function is not state, so a new run length inside it would show only as a jump in the rate.
        """
        before = saved["factors"]
        if not before or (now := _factors(self.scheduler, saved["scheduler"])) in ([], before):
            return {}
        return {f"{self._scheduler_name}.factor": (before, now)}

    def state_dict(self) -> dict[str, Any]:
        ticks = getattr(self.scheduler, "last_epoch", 0) if self.pace == "user" else self._ticks
        state = self._state()
        return {
            "groups": self._groups(),
            "scheduler": state,
            "ticks": ticks,
            "factors": _factors(self.scheduler, state),
        }

    def load_state_dict(self, saved: dict[str, Any], changed: set[str], elapsed: dict[Pace, int]) -> None:
        """A setting named in `changed` keeps its present value; a schedule goes on as if it had always had it."""
        options, scheduler_options = (
            {key.rpartition(".")[2] for key in changed if key.rpartition(".")[0] == owner}
            for owner in (self.name, self._scheduler_name)
        )
        if self.scheduler and not self.follows_score:
            same_pace = saved["scheduler"] and "schedule_by" not in scheduler_options
            self._ticks = saved["ticks"] if same_pace else elapsed[self.pace]
        first = self._first_groups
        if self.scheduler and (options or scheduler_options) and not isinstance(self.scheduler, ReduceLROnPlateau):
            self._replay(saved)
        elif not options & {"class", "groups"} and "class" not in scheduler_options:
            for group, before in zip(self.optimizer.param_groups[:first], saved["groups"][:first], strict=True):
                if "lr" in options and self.follows_score and before.get("initial_lr"):  # The cuts so far stand.
                    group["lr"] *= before["lr"] / before.pop("initial_lr")
                group.update({key: _like(group.get(key), item) for key, item in before.items() if key not in options})
            if self.scheduler:
                kept = {key: item for key, item in saved["scheduler"].items() if key not in scheduler_options}
                self.scheduler.load_state_dict({**self.scheduler.state_dict(), **kept})
        # The loop gave these groups their values, and will not do so again, whatever else has changed.
        for group, before in zip(self.optimizer.param_groups[first:], saved["groups"][first:], strict=False):
            own = {key: item for key, item in before.items() if key in group or "class" not in options}
            for key, item in own.items():
                group[key] = _like(group.pop(key, None), item)  # In the saved order, which a digest sees.

    def _replay(self, saved: dict[str, Any]) -> None:
        """Step the scheduler to where the run is, with only the groups that it was built for."""
        assert self.scheduler
        groups, first = self.optimizer.param_groups, self._first_groups
        added = groups[first:]
        del groups[first:]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            for _ in range(self._ticks):
                self.scheduler.step()
        groups += added
        # The loop may also have given the scheduler an entry for each new group, as in `base_lrs`.
        for key, values in vars(self.scheduler).items() if added else ():
            before = saved["scheduler"].get(key)
            if isinstance(values, list) and isinstance(before, list) and len(values) == first < len(before):
                values += [value for value in before[first:] if isinstance(value, int | float)]

    def _groups(self) -> list[dict[str, Any]]:
        return [_storable(group, "params", "param_names") for group in self.optimizer.param_groups]

    def _state(self) -> dict[str, Any]:
        return _storable(self.scheduler.state_dict()) if self.scheduler else {}


def _counters(scheduler: Any) -> list[int]:
    """Numbers of which at least one grows with each of a scheduler's steps. Classes differ in which they keep."""
    inner = [count for each in getattr(scheduler, "_schedulers", ()) for count in _counters(each)]
    return [getattr(scheduler, "last_epoch", 0), getattr(scheduler, "_step_count", 0), *inner]


def _factors(scheduler: Any, state: dict[str, Any]) -> list[float]:
    """What the function of each LambdaLR in `scheduler` gives at the step that `state` has reached."""
    if isinstance(scheduler, LambdaLR) and "last_epoch" in state:
        # Asking must not move a callable that counts its calls. Ten digits pass over another machine's libm.
        functions = copy.deepcopy(scheduler.lr_lambdas)
        return [float(f"{float(function(max(0, state['last_epoch']))):.10g}") for function in functions]
    inner = zip(getattr(scheduler, "_schedulers", ()), state.get("_schedulers", ()), strict=False)
    return [factor for pair in inner for factor in _factors(*pair)]


def _storable(entries: dict[str, Any], *left_out: str) -> dict[str, Any]:
    """Functions are code, which the script builds again."""
    return {key: item for key, item in entries.items() if key not in left_out and not callable(item)}


def _underived(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _underived(item) for key, item in value.items() if key not in _DERIVED}
    return [_underived(item) for item in value] if isinstance(value, list) else value


def _like(present: Any, saved: Any) -> Any:
    """A rate kept as a tensor stays on its device."""
    return saved.to(present.device) if hasattr(present, "device") and hasattr(saved, "to") else saved
