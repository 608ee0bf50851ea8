"""Weighted, NaN-aware metrics, and the collective that adds them up over the ranks."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence

from resumable.distributed.process_group import Carrier, Rows, World, agreed
from resumable.errors import ResumableError
from resumable.samplers import derive_key

# (a metric's name, which of its sums)
Key = tuple[str, str]
Totals = dict[Key, float]

# What each rank says of itself, so that a straggler shows.
FIGURES = ("loss", "data_seconds", "busy_seconds", "gpu_peak_gb")


def total(*parts: Mapping[Key, list[float]]) -> Totals:
    """Exactly rounded sums, which therefore do not depend on how the terms were shared out."""
    if len(parts) == 1:
        return {key: math.fsum(terms) for key, terms in parts[0].items()}
    keys = dict.fromkeys(key for part in parts for key in part)
    return {key: math.fsum([term for part in parts for term in part.get(key, ())]) for key in keys}


def results(totals: Totals) -> dict[str, float]:
    """Each metric's value, NaN if it has no finite terms, and as `name/nonfinite` the samples left out of it."""
    values = {}
    for (name, part), amount in totals.items():
        if part == "sum":
            weight = totals.get((name, "weight"), 1.0)
            values[name] = amount / weight if weight else math.nan
        elif part == "nonfinite":
            values[f"{name}/nonfinite"] = amount
    return values


class MetricReducer:
    """Adds named numbers over the ranks in one collective, although ranks may bring different names."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._keys: dict[Key, None] = {}
        self.figures: list[list[float]] = []  # Each rank's, from the last exchange.

    def add_up(self, occasion: str, step: int, own: Mapping[Key, list[float]]) -> Totals:
        """Every rank must come for the same occasion, so ranks that have parted ways get an error, not a hang."""
        return self.begin(occasion, step, own)()

    def begin(
        self,
        occasion: str,
        step: int,
        own: Mapping[Key, list[float]],
        figures: Sequence[float] = (),
        carrier: Carrier | None = None,
    ) -> Callable[[], Totals]:
        """Returns what finishes `add_up`. A `carrier` may take the numbers into a collective that is due anyway."""
        if self._world.size == 1:
            return functools.partial(total, own)
        stamp = derive_key(occasion, step) >> 11  # 53 bits, which a float holds
        row: list[float] = [stamp, len(own.keys() - self._keys), *(figures or [math.nan] * len(FIGURES))]
        for key in self._keys:
            row += _expansion(own[key]) if key in own else _ABSENT
        receive = (carrier and carrier(row)) or functools.partial(self._world.gather_numbers, row)
        return lambda: self._finish(occasion, step, own, receive())

    def _finish(self, occasion: str, step: int, own: Mapping[Key, list[float]], rows: Rows) -> Totals:
        stamps, unknowns = rows[:, :2].T.tolist()
        if len(set(stamps)) > 1:
            places = self._world.gather(f"{occasion} of step {step}")
            where = "; ".join(f"rank {places.index(place)} is at the {place}" for place in dict.fromkeys(places))
            raise agreed(
                ResumableError(
                    f"The ranks have parted ways: {where}. Every rank must make the same calls: do not `break`, "
                    "`continue` or validate on what one rank sees. run.stop() and run.save() work from any one rank.",
                    kind="ranks_out_of_sync",
                )
            )
        self.figures = rows[:, 2 : 2 + len(FIGURES)].tolist()
        if any(unknowns):
            totals = total(*self._world.gather(dict(own)))
            self._keys.update(dict.fromkeys(totals))
            return totals
        columns = rows[:, 2 + len(FIGURES) :].T.reshape(len(self._keys), len(_ABSENT) * self._world.size).tolist()
        terms = ([term for term in column if not math.isnan(term)] for column in columns)
        return {key: math.fsum(column) for key, column in zip(self._keys, terms, strict=True) if column}


_ABSENT = [math.nan] * 3


def _expansion(terms: list[float]) -> list[float]:
    """Three floats that hold the sum to 159 bits, so that the total does not depend on which rank had which terms."""
    if len(terms) == 1:
        return [terms[0], 0.0, 0.0]
    high = math.fsum(terms)
    middle = math.fsum([*terms, -high])
    return [high, middle, math.fsum([*terms, -high, -middle])]
