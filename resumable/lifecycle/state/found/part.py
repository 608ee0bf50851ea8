"""What the places in which a run looks for state have in common."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from typing import Any, Protocol

from resumable.objects.changes import Findings


@dataclass
class Found:
    """The undeclared state of one part, on one rank.

    Args:
        stored: What goes into the checkpoint. It is empty if there is nothing.
        findings: The same by path, and what could not be stored.
    """

    stored: dict[str, Any] = field(default_factory=dict)
    findings: Findings = field(default_factory=Findings)


class Part(Protocol):
    """Some objects whose undeclared state is stored together."""

    def find(self, kept: Mapping[str, Any]) -> Found:
        """Look for state, apart from what is `kept` in another way."""

    def restore(self, stored: Mapping[str, Any], changed: Set[str]) -> list[str]:
        """Put back what `find` has `stored`, unless it belongs to `changed` settings. Returns warnings for the user."""


def lost_warnings(paths: list[str]) -> list[str]:
    """Tell the user of the saved state at these `paths`, for which the script no longer has a place."""
    if not paths:
        return []
    return [
        f"The checkpoint holds state for {summary(paths)}, which the script no longer builds as it did. "
        "The run is exact only if training does not depend on it."
    ]


def summary(paths: list[str], shown: int = 6) -> str:
    """List the first few `paths`, as many as are to be `shown`. Those that differ only in a number count as one."""
    alike: dict[str, list[str]] = {}
    for path in paths:
        pattern = ".".join("*" if part.isdigit() else part for part in path.split("."))
        alike.setdefault(pattern, []).append(path)
    names = [pattern if len(set(group)) > 1 else group[0] for pattern, group in alike.items()]
    more = f" and {len(names) - shown:,} more" if len(names) > shown else ""
    return ", ".join(names[:shown]) + more
