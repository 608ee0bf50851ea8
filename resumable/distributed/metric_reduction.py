"""Adding named numbers over the ranks, with sums that do not depend on which rank had which term."""

import math
from collections.abc import Hashable, Mapping, Sequence, Set
from typing import Any, NamedTuple

from resumable.distributed.process_group import World, agreed
from resumable.errors import ResumableError
from resumable.samplers import derive_key

# A metric's name, and which of its sums: "sum", "weight" or "nonfinite".
Key = tuple[str, str]
Terms = Mapping[Key, list[float]]
Totals = dict[Key, float]

# What each rank says of itself, so that a straggler shows.
FIGURES = ("loss", "data_seconds", "busy_seconds", "gpu_peak_gb")

# A row is: where the rank is, whether it has anything that the row has no place for, its figures, and its sums.
_PLACE = 0
_HAS_MORE = 1
_FIRST_FIGURE = 2
_FIRST_SUM = _FIRST_FIGURE + len(FIGURES)
_NO_SUM = [math.nan] * 3


class Meeting(NamedTuple):
    """What the ranks have told each other.

    Args:
        totals: The sums over all ranks.
        requests: What any rank has asked for.
        figures: Each rank's `FIGURES`. Empty on one rank.
    """

    totals: Totals
    requests: set[Any]
    figures: list[list[float]]


class MetricReducer:
    """Lets the ranks meet in one collective, although they may bring different metrics.

    Args:
        world: The ranks.
    """

    def __init__(self, world: World) -> None:
        self._world = world
        self._known_keys: dict[Key, None] = {}  # In the same order on every rank.

    def meet(
        self,
        occasion: str,
        step: int,
        terms: Terms | None = None,
        requests: Set[Hashable] = frozenset(),
        figures: Sequence[float] = (),
    ) -> Meeting:
        """Add up the ranks' terms, and pool their requests. Every rank calls it.

        Args:
            occasion: Where the caller is, such as "the end of the step". Ranks that are at different places get an
                error, and not a hang.
            step: The step's number.
            terms: This rank's terms of each sum.
            requests: Any values that every rank should hear of.
            figures: This rank's `FIGURES`.
        """
        terms = terms or {}
        if self._world.size == 1:
            return Meeting(total(terms), set(requests), [])

        place = derive_key(occasion, step) >> 11  # 53 bits, which a float holds.
        has_more = bool(requests or terms.keys() - self._known_keys)
        row: list[float] = [place, has_more, *(figures or [math.nan] * len(FIGURES))]
        for key in self._known_keys:
            row += _expansion(terms[key]) if key in terms else _NO_SUM
        rows = self._world.gather_numbers(row)

        if any(theirs[_PLACE] != place for theirs in rows):
            raise self._out_of_sync(occasion, step)
        everyones_figures = [theirs[_FIRST_FIGURE:_FIRST_SUM] for theirs in rows]
        if any(theirs[_HAS_MORE] for theirs in rows):
            everyones = self._world.gather_small((dict(terms), set(requests)))
            totals = total(*(theirs for theirs, _ in everyones))
            self._known_keys.update(dict.fromkeys(totals))
            return Meeting(totals, {request for _, theirs in everyones for request in theirs}, everyones_figures)

        totals = {}
        for number, key in enumerate(self._known_keys):
            first = _FIRST_SUM + number * len(_NO_SUM)
            columns = slice(first, first + len(_NO_SUM))
            if present := [term for theirs in rows for term in theirs[columns] if not math.isnan(term)]:
                totals[key] = math.fsum(present)
        return Meeting(totals, set(), everyones_figures)

    def _out_of_sync(self, occasion: str, step: int) -> BaseException:
        places = self._world.gather(f"{occasion} in step {step:,}" if step else occasion)
        where = ", but ".join(f"rank {places.index(place)} is at {place}" for place in dict.fromkeys(places))
        return agreed(
            ResumableError(
                f"Ranks are out of sync: {where}. Usually a `break`, a `continue` or a validation depends on a value "
                "that differs between ranks. Every rank must make the same calls; only run.stop(), run.save() and "
                "run.preempt() work from one rank alone.",
                kind="ranks_out_of_sync",
            )
        )


def total(*parts: Terms) -> Totals:
    """Add the terms in `parts` with exact rounding, so that it makes no difference how they were shared out."""
    if len(parts) == 1:
        return {key: math.fsum(terms) for key, terms in parts[0].items()}
    keys = dict.fromkeys(key for part in parts for key in part)
    return {key: math.fsum([term for part in parts for term in part.get(key, ())]) for key in keys}


def results(totals: Totals) -> dict[str, float]:
    """Turn `totals` into each metric's value.

    A metric with no finite terms is NaN, and `name/nonfinite` counts the samples that were left out of it.
    """
    values = {}
    for (name, part), amount in totals.items():
        if part == "sum":
            weight = totals.get((name, "weight"), 1.0)
            values[name] = amount / weight if weight else math.nan
        elif part == "nonfinite":
            values[f"{name}/nonfinite"] = amount
    return values


def _expansion(terms: list[float]) -> list[float]:
    """Three floats that hold the sum to 159 bits, so that the total does not depend on which rank had which terms."""
    if len(terms) == 1:
        return [terms[0], 0.0, 0.0]
    high = math.fsum(terms)
    middle = math.fsum([*terms, -high])
    return [high, middle, math.fsum([*terms, -high, -middle])]
