"""The values that a protected script logs, until the ranks pool them."""

import math
from collections.abc import Mapping
from typing import Any

from resumable.distributed.metric_reduction import Key
from resumable.errors import ResumableError


class LoggedValues:
    """Values by tag. Each tag gets the mean of its finite values, over all calls and ranks."""

    def __init__(self) -> None:
        self._values: list[tuple[str, Any]] = []

    def __bool__(self) -> bool:
        return bool(self._values)

    def add(self, values: Mapping[str, Any], prefix: str = "") -> None:
        """Note some `values`. A name without a slash gets a `prefix`. A tensor is not read yet."""
        for name, value in values.items():
            is_number = isinstance(value, int | float) or math.prod(getattr(value, "shape", [0])) == 1
            if not (isinstance(name, str) and is_number):
                raise ResumableError(
                    f"run.log takes one number for each name, but got {value!r:.80} for {name!r}. "
                    "Log its mean, or each of its parts under a name of its own.",
                    kind="bad_metric",
                )
            copy = value.detach().clone() if hasattr(value, "detach") else value  # The script may add to it in place.
            self._values.append((name if "/" in name else prefix + name, copy))

    def take_terms(self) -> dict[Key, list[float]]:
        """Forget the values, and return them as the terms of the sums that make their means."""
        terms: dict[Key, list[float]] = {}
        for tag, value in self._values:
            number = float(value.item() if hasattr(value, "item") else value)
            is_finite = math.isfinite(number)
            terms.setdefault((tag, "sum"), []).append(number if is_finite else 0.0)
            terms.setdefault((tag, "weight"), []).append(float(is_finite))
            if not is_finite:
                terms.setdefault((tag, "nonfinite"), []).append(1.0)
        self._values = []
        return terms
