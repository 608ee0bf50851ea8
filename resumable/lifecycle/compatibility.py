"""Whether a resume is still the same run. Nothing here reads a file or talks to another rank."""

from collections.abc import Callable, Iterable, Mapping, Set
from typing import Any

from resumable.errors import SettingsChanged
from resumable.lifecycle.settings import INSIDE
from resumable.storage.plain_values import Settings
from resumable.storage.secrets import HIDDEN, Redactor

_ABSENT = "(not set)"
_ITEMS_SHOWN = 3
_WIDEST = 120


class Permission:
    """The changes that the user has named as intended.

    Args:
        may_change: Names, each of which covers every setting that has it as a part: "lr" covers `config.lr` and
            `optimizer.lr`.
        report: If it is given, nothing is refused, and it gets all changes. A reproduction finds where they lead.
    """

    def __init__(self, may_change: Iterable[str], report: Callable[[Mapping[str, str]], None] | None = None) -> None:
        self._names = list(may_change)
        self._report = report

    def covers(self, key: str) -> bool:
        """Whether the setting `key` may change."""
        dotted = f".{key}.".replace(INSIDE, "")
        return any(f".{name}.".replace(INSIDE, "") in dotted for name in self._names)

    def require(self, changes: Mapping[str, str]) -> None:
        """Refuse the resume unless all `changes`, which are descriptions by key, are intended."""
        if self._report:
            self._report(changes)
            return
        unasked = {key: text for key, text in changes.items() if not self.covers(key)}
        if not unasked:
            return
        names = [*self._names, *(key.removeprefix("config.").replace(INSIDE, "") for key in unasked)]
        listed = "".join(f"  {text}\n" for text in unasked.values())
        raise SettingsChanged(
            f"This is not the run that was saved:\n{listed}"
            f"Nothing was changed. Undo the difference, or name it as intended with may_change={names}."
        )


def changed_settings(saved: Settings, present: Settings, free: Set[str], redactor: Redactor) -> dict[str, str]:
    """Describe each difference that changes the experiment.

    Args:
        saved: The settings that the run was saved with.
        present: This start's.
        free: The keys that may change unasked.
        redactor: Hides secrets, which are free to change, also where an older run has stored them in the open.
    """
    may_hold_secret = [key for key in saved if key.startswith("config.") or HIDDEN in str(present.get(key))]
    saved = saved | redactor.value({key: saved[key] for key in may_hold_secret})
    secrets = {key for key in may_hold_secret if saved[key] == HIDDEN}
    # What an object holds may be unknown to an older run, or to another version of the object's library.
    unknown = {key for key in saved.keys() ^ present.keys() if f"{INSIDE}." in key}
    ignored = {*free, *secrets, *unknown}
    return {key: text for key, text in describe_changes(saved, present).items() if key not in ignored}


def describe_changes(saved: Settings, present: Settings) -> dict[str, str]:
    """Describe each key whose value differs between `saved` and `present`, with both values."""
    changes = {}
    for key in saved | present:
        before = saved.get(key, _ABSENT)
        now = present.get(key, _ABSENT)
        if before != now:
            changes[key] = _describe(key, before, now)
    return changes


def _describe(key: str, before: Any, now: Any) -> str:
    if not (isinstance(before, dict) and isinstance(now, dict)):
        return f"{key} was {_shortened(before)} and is now {_shortened(now)}"
    names = [name for name in before | now if before.get(name) != now.get(name)]
    shown = [_describe(name, before.get(name, _ABSENT), now.get(name, _ABSENT)) for name in names[:_ITEMS_SHOWN]]
    if len(names) > _ITEMS_SHOWN:
        shown.append(f"and {len(names) - _ITEMS_SHOWN} more")
    return f"{key}: {'; '.join(shown)}"


def _shortened(value: Any) -> str:
    text = _ABSENT if value is _ABSENT else repr(value)
    return text if len(text) <= _WIDEST else text[: _WIDEST - 3] + "..."
