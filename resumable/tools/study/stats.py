"""Student's t and Holm's correction. scipy.special has the distributions, and imports far faster than scipy.stats."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from scipy import special


@dataclass(frozen=True)
class Estimate:
    """A sample's mean and standard deviation, each with its interval. What the sample cannot give is None.

    The fields' names are the keys of a JSON report, and the columns of a CSV report.

    Args:
        n: The sample's size.
        mean: Its mean.
        sd: Its standard deviation, with n - 1 degrees of freedom.
        low: The lower end of the mean's confidence interval.
        high: The upper end.
        sd_low: The lower end of the standard deviation's confidence interval.
        sd_high: The upper end.
    """

    n: int
    mean: float | None = None
    sd: float | None = None
    low: float | None = None
    high: float | None = None
    sd_low: float | None = None
    sd_high: float | None = None

    @property
    def p(self) -> float | None:
        """The two-sided p-value for a true mean of zero. A sample without spread has none."""
        if self.mean is None or not self.sd:
            return None
        t_statistic = abs(self.mean) / self.sd * math.sqrt(self.n)
        return 2 * float(special.stdtr(self.n - 1, -t_statistic))


def estimate(values: Sequence[float], confidence: float, resolution: float = 0.0) -> Estimate:
    """Estimate the mean and standard deviation of what a sample was drawn from, taking that to be normal.

    Args:
        values: The sample.
        confidence: The level of the intervals, such as 0.95.
        resolution: Values that lie within this of each other count as equal.
    """
    n = len(values)
    if n == 0:
        return Estimate(n)
    if n == 1:
        return Estimate(n, mean=values[0])
    mean = statistics.mean(values)
    if max(values) - min(values) <= resolution:
        # A few equal values, as of an accuracy, do not show that there is no spread. A width of zero would say so.
        return Estimate(n, mean, sd=0.0)

    sd = statistics.stdev(values)
    margin = critical_t(n, confidence) * sd / math.sqrt(n)
    tail = (1 - confidence) / 2
    # chdtri gives the value that a chi-squared variable exceeds with that probability.
    sd_low = sd * math.sqrt((n - 1) / special.chdtri(n - 1, tail))
    sd_high = sd * math.sqrt((n - 1) / special.chdtri(n - 1, 1 - tail))
    return Estimate(n, mean, sd, low=mean - margin, high=mean + margin, sd_low=sd_low, sd_high=sd_high)


def paired(pairs: Sequence[tuple[float, float]], confidence: float) -> Estimate:
    """Estimate the difference within pairs, as a paired t-test does.

    Args:
        pairs: For each seed, a variant's value and the baseline's.
        confidence: The level of the intervals, such as 0.95.
    """
    # 0.3 - 0.2 and 0.2 - 0.1 differ by rounding alone, which must not pass for a tiny spread and a certain result.
    largest = max((abs(value) for pair in pairs for value in pair), default=0.0)
    differences = [value - baseline for value, baseline in pairs]
    return estimate(differences, confidence, resolution=4 * math.ulp(largest))


def critical_t(n: int, confidence: float) -> float:
    """How many standard errors a mean's interval reaches to each side.

    Args:
        n: The sample's size.
        confidence: The level of the interval, such as 0.95.
    """
    return float(special.stdtrit(n - 1, (1 + confidence) / 2))


def holm(p_values: Sequence[float | None]) -> list[float | None]:
    """Correct each p-value for being one of so many, by Holm's method. The order stays.

    Args:
        p_values: One for each comparison. A comparison that gave None keeps it, and still counts as one.
    """
    smallest_first = sorted((p, index) for index, p in enumerate(p_values) if p is not None)
    corrected = list(p_values)
    largest_so_far = 0.0
    for rank, (p, index) in enumerate(smallest_first):
        remaining = len(p_values) - rank
        largest_so_far = max(largest_so_far, min(1.0, p * remaining))
        corrected[index] = largest_so_far
    return corrected
