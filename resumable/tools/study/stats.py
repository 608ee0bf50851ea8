"""Student's t and Holm's correction. scipy.special has the distributions, and imports far faster than scipy.stats."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from scipy import special


@dataclass(frozen=True)
class Estimate:
    """A sample's mean and standard deviation, each with its interval. What the sample cannot give is None."""

    n: int
    mean: float | None = None
    sd: float | None = None
    low: float | None = None
    high: float | None = None
    sd_low: float | None = None
    sd_high: float | None = None

    @property
    def p(self) -> float | None:
        """Two-sided, for a true mean of zero."""
        if self.mean is None or not self.sd:
            return None
        return 2 * float(special.stdtr(self.n - 1, -abs(self.mean) / self.sd * math.sqrt(self.n)))


def estimate(values: Sequence[float], confidence: float, resolution: float = 0.0) -> Estimate:
    """Values that lie within `resolution` of each other count as equal."""
    if len(values) < 2:
        return Estimate(len(values), values[0] if values else None)
    n, mean = len(values), statistics.mean(values)
    if max(values) - min(values) <= resolution:
        # A few equal values, as of an accuracy, do not show that there is no spread. A width of zero would say so.
        return Estimate(n, mean, 0.0)
    sd, tail = statistics.stdev(values), (1 - confidence) / 2
    margin = critical_t(n, confidence) * sd / math.sqrt(n)
    sd_low, sd_high = (sd * math.sqrt((n - 1) / special.chdtri(n - 1, above)) for above in (tail, 1 - tail))
    return Estimate(n, mean, sd, mean - margin, mean + margin, sd_low, sd_high)


def paired(pairs: Sequence[tuple[float, float]], confidence: float) -> Estimate:
    """Of each (value, baseline's value), the difference."""
    # 0.3 - 0.2 and 0.2 - 0.1 differ by rounding alone, which must not pass for a tiny spread and a certain result.
    resolution = 4 * math.ulp(max((abs(value) for pair in pairs for value in pair), default=0.0))
    return estimate([value - base for value, base in pairs], confidence, resolution)


def critical_t(n: int, confidence: float) -> float:
    return float(special.stdtrit(n - 1, (1 + confidence) / 2))


def holm(p_values: Sequence[float | None]) -> list[float | None]:
    """Corrected for being one of so many. A comparison that gave no p still counts as one."""
    corrected, floor = list(p_values), 0.0
    for rank, (p, index) in enumerate(sorted((p, index) for index, p in enumerate(p_values) if p is not None)):
        corrected[index] = floor = max(floor, min(1.0, p * (len(p_values) - rank)))
    return corrected
