"""Words and units that a run's settings are written in."""

import re
from typing import Any

from resumable.errors import ResumableError

# Follows the key of an object or a function in the keys of what it holds: config.noise().strength
INSIDE = "()"

_SECONDS_IN = {"s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}


def seconds(option: str, time: Any) -> float:
    """Read a time such as "90s", "15min" or "2h".

    Args:
        option: The name of the option that it was given for.
        time: What the user has written.
    """
    match = re.fullmatch(r"(\d*\.?\d+) *([a-z]+)", str(time).strip())
    if not match or match[2] not in _SECONDS_IN or not float(match[1]):
        raise ResumableError(
            f'{option} must be a time such as "90s", "15min" or "2h", but got {time!r}.', kind="bad_time"
        )
    return float(match[1]) * _SECONDS_IN[match[2]]
