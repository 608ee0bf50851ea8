"""A run's settings as flat, plain values, and the refusal to resume under other ones."""

import re
from collections.abc import Iterable
from typing import Any

from resumable.errors import ResumableError, SettingsChanged
from resumable.storage.plain_values import Settings
from resumable.storage.secrets import HIDDEN, Redactor

# Follows the key of an object or a function in the keys of what it holds: config.noise().strength
INSIDE = "()"
_ABSENT = "(not set)"


def seconds(what: str, time: Any) -> float:
    """Of a time such as "90s", "15min" or "2h". `what` begins the message for anything else."""
    match = re.fullmatch(r"(\d*\.?\d+) *(s|sec|m|min|h|d)", str(time).strip())
    if not match or not float(match[1]):
        raise ResumableError(f'{what} a time such as "90s", "15min" or "2h"; not {time!r}.', kind="bad_time")
    return float(match[1]) * {"s": 1, "m": 60, "h": 3600, "d": 86400}[match[2][0]]


def data_settings(sampler: Settings) -> Settings:
    """What the training data is goes under `data`, and how it is batched under `train`."""
    return {f"{'data' if key in ('samples', 'lengths') else 'train'}.{key}": value for key, value in sampler.items()}


class Permission:
    """The changes that the user has named as intended: `"lr"` covers `config.lr` and `optimizer.lr`."""

    def __init__(self, names: Iterable[str] | None, redactor: Redactor, also: list[str]) -> None:
        self._names = ([names] if isinstance(names, str) else list(names or ())) + also
        self._redactor = redactor
        self.free: set[str] = set()  # The keys that may change unasked.

    @property
    def incidental(self) -> list[str]:
        """The keys that do not set two runs apart. An engine or a config file may."""
        return sorted(key for key in self.free if key.rpartition(".")[2] not in ("config", "engine"))

    def covers(self, key: str) -> bool:
        return any(f".{name}.".replace(INSIDE, "") in f".{key}.".replace(INSIDE, "") for name in self._names)

    def check(self, saved: Settings, present: Settings) -> dict[str, str]:
        """Describes each intended change, by key. Any other is refused."""
        # What an object holds may be unknown to an older run, or to another version of the object's library.
        ignored = self.free | {key for key in saved.keys() ^ present.keys() if INSIDE + "." in key}
        # A secret is free to change, also one that an older run stored in the open.
        hides = [key for key in saved if key.startswith("config.") or HIDDEN in str(present.get(key))]
        saved = saved | self._redactor.value({key: saved[key] for key in hides})
        ignored |= {key for key in hides if saved[key] == HIDDEN}
        changes = {key: text for key, text in describe_changes(saved, present).items() if key not in ignored}
        self.require(changes)
        return changes

    def require(self, changes: dict[str, str]) -> None:
        if changes := {key: text for key, text in changes.items() if not self.covers(key)}:
            names = [*self._names, *(key.removeprefix("config.").replace(INSIDE, "") for key in changes)]
            raise SettingsChanged(
                "This is not the run that was saved:\n"
                + "".join(f"  {text}\n" for text in changes.values())
                + f"Nothing was changed. Undo the difference, or name it as intended: Run(..., may_change={names})."
            )


def describe_changes(saved: Settings, present: Settings) -> dict[str, str]:
    return {
        key: _describe(key, saved.get(key, _ABSENT), present.get(key, _ABSENT))
        for key in {**saved, **present}
        if saved.get(key, _ABSENT) != present.get(key, _ABSENT)
    }


def _describe(key: str, saved: Any, present: Any) -> str:
    if isinstance(saved, dict) and isinstance(present, dict):
        names = [name for name in {**saved, **present} if saved.get(name) != present.get(name)]
        shown = [_describe(name, saved.get(name, _ABSENT), present.get(name, _ABSENT)) for name in names[:3]]
        return f"{key}: {'; '.join(shown)}" + (f"; and {len(names) - 3} more" if len(names) > 3 else "")
    return f"{key} was {_short(saved)} and is now {_short(present)}"


def _short(value: Any) -> str:
    text = _ABSENT if value is _ABSENT else repr(value)
    return text if len(text) <= 120 else text[:117] + "..."
