"""The learning rates and other hyperparameters of all a run's optimizers, as state."""

from collections.abc import Iterator, Set

from resumable.lifecycle.state.optimizer_state import device_of
from resumable.lifecycle.state.schedule import Pace, Schedule
from resumable.storage.bundle.reader import Bundle
from resumable.storage.plain_values import Settings
from resumable.storage.provider import Change, State, StateProvider


class Schedules(StateProvider):
    """One `Schedule` for each optimizer, in the order in which they were prepared."""

    def __init__(self) -> None:
        self._schedules: list[Schedule] = []

    def __iter__(self) -> Iterator[Schedule]:
        return iter(self._schedules)

    def __len__(self) -> int:
        return len(self._schedules)

    def add(self, schedule: Schedule) -> None:
        """Take in another optimizer's `schedule`."""
        self._schedules.append(schedule)

    @property
    def follow_score(self) -> bool:
        """Whether a scheduler follows the monitored score, so that validating changes training."""
        return any(schedule.follows_score for schedule in self)

    def settings(self) -> Settings:
        """Each optimizer's and scheduler's arguments."""
        return {key: value for schedule in self for key, value in schedule.settings().items()}

    def compare(self, saved: Settings, present: Settings, checkpoint: Bundle | None) -> dict[str, Change]:
        """Make `saved` and `present` fit to compare, and add the changes in a function that `checkpoint` shows."""
        stored = checkpoint.load("run").get("schedules", {}) if checkpoint else {}
        for schedule in self:
            schedule.comparable(saved, present)
            if schedule.name in stored:
                for key, (before, now) in schedule.hidden_change(stored[schedule.name]).items():
                    saved[key] = before
                    present[key] = now
        return {}

    def capture(self) -> State:
        """The parameter groups' values, and each scheduler's state."""
        return State(counters={"schedules": {schedule.name: schedule.state_dict() for schedule in self}})

    def restore(self, checkpoint: Bundle, changed: Set[str]) -> None:
        """Go back to `checkpoint`. A schedule with a `changed` setting goes on as if that had always been so."""
        # Some optimizers keep tensors of their own among a group's values.
        device = next((device_of(schedule.optimizer) for schedule in self), None)
        counters = checkpoint.load("run", accelerator=device)
        epoch = counters["progress"]["epoch"]
        elapsed: dict[Pace, int] = {"update": counters["progress"]["updates"], "epoch": epoch, "user": 0}
        for schedule in self:
            if saved := counters.get("schedules", {}).get(schedule.name):
                schedule.load_state_dict(saved, set(changed), elapsed)
            schedule.tell_epochs(epoch)
