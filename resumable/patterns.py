"""Choosing tensors by name."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from resumable.errors import ResumableError

Patterns = str | Iterable[str]


def matching(names: Iterable[str], patterns: Patterns, use: str) -> set[str]:
    """A pattern is a tensor's or a module's name, with `*` for anything. One that matches nothing is an error."""
    known, chosen = list(names), set[str]()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if not (found := [name for name in known if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")]):
            raise ResumableError(
                f"{use} pattern {pattern!r} matches nothing. The names are like {', '.join(known[:4])}."
            )
        chosen.update(found)
    return chosen
