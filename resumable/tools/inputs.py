"""What a start of a run was given, and how that differs between two starts."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from resumable.storage.plain_values import flatten

# By name: (the value in the first run, the value in the second). None stands for what a run lacks.
Pairs = dict[str, tuple[Any, Any]]


class Inputs(NamedTuple):
    """All that a start's bits depend on, apart from its data.

    Args:
        settings: Those that a resume compares.
        commit: The script's git commit, if it has one.
        source_hashes: Of the user's files, by their modules' names.
        environment: The hardware, the ranks, and the versions of Python, torch and NumPy.
        packages: The version of each imported package.
    """

    settings: dict[str, Any]
    commit: str | None
    source_hashes: dict[str, Any]
    environment: dict[str, Any]
    packages: dict[str, str]

    @classmethod
    def of(cls, start: Mapping[str, Any]) -> "Inputs":
        """Read them from the record of a `start`."""
        incidental = start.get("incidental", ())  # The config's keys that change nothing, such as the run's own path.
        settings: dict[str, Any] = {}
        for key, value in start.get("settings", {}).items():
            if key not in incidental:
                settings |= flatten(key, value)
        environment = dict(start.get("environment", {}))
        commit = environment.pop("commit", None)
        return cls(settings, commit, start.get("code", {}), environment, start.get("packages", {}))

    def unequal_settings(self, other: "Inputs") -> Pairs:
        """Return the settings that differ from those of the `other` start."""
        return _unequal(self.settings, other.settings)

    def unequal_code(self, other: "Inputs") -> Pairs:
        """Return the commit and the files' hashes, as far as they differ from those of the `other` start."""
        commits = _unequal({"commit": self.commit}, {"commit": other.commit})
        return commits | _unequal_in_both(self.source_hashes, other.source_hashes)

    def unequal_environment(self, other: "Inputs") -> Pairs:
        """Return the hardware and the versions that differ from those of the `other` start."""
        return _unequal_in_both(self.packages, other.packages) | _unequal(self.environment, other.environment)


def _unequal(first: Mapping[str, Any], second: Mapping[str, Any]) -> Pairs:
    pairs: Pairs = {}
    for key in {**first, **second}:
        if first.get(key) != second.get(key):
            pairs[key] = (first.get(key), second.get(key))
    return pairs


def _unequal_in_both(first: Mapping[str, Any], second: Mapping[str, Any]) -> Pairs:
    """A module that only one start has imported shows as a change in the module that imports it."""
    return {name: pair for name, pair in _unequal(first, second).items() if None not in pair}
