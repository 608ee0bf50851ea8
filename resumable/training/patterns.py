"""Choosing tensors by name."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from resumable.errors import ResumableError

Patterns = str | Iterable[str]


def listed(patterns: Patterns) -> list[str]:
    """One pattern or several, as a list."""
    return [patterns] if isinstance(patterns, str) else list(patterns)


def matching(names: Iterable[str], patterns: Patterns, use: str) -> set[str]:
    """A pattern is a tensor's or a module's name, with `*` for anything. One that matches nothing is an error."""
    known, chosen = list(names), set[str]()
    for pattern in listed(patterns):
        if not (found := [name for name in known if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")]):
            raise ResumableError(
                f"{use} pattern {pattern!r} matches nothing. The names are like {', '.join(known[:4])}.",
                kind="pattern_matches_nothing",
            )
        chosen.update(found)
    return chosen
