"""Choosing tensors by name.

A pattern is the name of a tensor or of a module, in which `*` stands for anything. A module's name chooses all the
tensors inside it, so "encoder" matches "encoder.0.weight".
"""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from resumable.errors import ResumableError

Patterns = str | Iterable[str]

_NAMES_SHOWN = 4


def as_list(patterns: Patterns) -> list[str]:
    """One pattern or several, as a list."""
    return [patterns] if isinstance(patterns, str) else list(patterns)


def matching(names: Iterable[str], patterns: Patterns, option: str) -> set[str]:
    """The names that match at least one of the patterns.

    Args:
        names: The names to choose from.
        patterns: One pattern or several.
        option: The argument in which the user gave the patterns, such as "freeze", for the error.

    Raises:
        ResumableError: A pattern matches nothing, which is usually a typing mistake.
    """
    known = list(names)
    chosen: set[str] = set()
    for pattern in as_list(patterns):
        found = [name for name in known if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")]
        if not found:
            raise ResumableError(
                f"The {option} pattern {pattern!r} matches nothing. The names are like "
                f"{', '.join(known[:_NAMES_SHOWN])}. Write the name of a tensor or a module, with * for any part.",
                kind="pattern_matches_nothing",
            )
        chosen.update(found)
    return chosen
