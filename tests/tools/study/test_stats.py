"""Against cases worked by hand, scipy.stats, and simulation."""

import math
import random

import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from resumable.tools.study import stats


def test_a_mean_worked_by_hand():
    # Squared deviations sum to 40, so the variance is 10. Tables give t(4) = 2.776, and chi-squared 0.4844 and 11.143.
    found = stats.estimate([2, 4, 6, 8, 10], 0.95)
    assert (found.n, found.mean, found.sd) == (5, 6, math.sqrt(10))
    assert (found.low, found.high) == pytest.approx((6 - 2.776 * math.sqrt(2), 6 + 2.776 * math.sqrt(2)), abs=1e-3)
    assert (found.sd_low, found.sd_high) == pytest.approx((math.sqrt(40 / 11.143), math.sqrt(40 / 0.4844)), abs=1e-3)


def test_paired_differences_worked_by_hand():
    # Differences 1, 2, 3 give t = 2 sqrt(3). With two degrees of freedom, p = 1 - t / sqrt(2 + t^2).
    found = stats.paired([(11, 10), (52, 50), (-87, -90)], 0.95)
    assert (found.mean, found.sd, found.p) == (2, 1, pytest.approx(1 - math.sqrt(12 / 14)))
    assert found.high - 2 == pytest.approx(4.303 / math.sqrt(3), abs=1e-3)
    # With one, t follows Cauchy's distribution: t = 1 leaves half outside, and half lies within 1.
    found = stats.paired([(0, 0), (2, 0)], 0.5)
    assert (found.p, found.low, found.high) == pytest.approx((0.5, 0, 2), abs=1e-9)


def test_holm_worked_by_hand():
    assert stats.holm([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])
    assert stats.holm([0.6, None, 0.125]) == [1.0, None, 0.375]


def test_too_few_values_and_equal_ones_give_no_interval():
    assert stats.estimate([], 0.95) == stats.Estimate(0)
    assert stats.estimate([3.0], 0.95) == stats.Estimate(1, 3.0)
    assert stats.estimate([0.1] * 3, 0.95) == stats.Estimate(3, 0.1, 0.0)
    rounded = stats.paired([(0.3, 0.2), (0.2, 0.1), (0.8, 0.7)], 0.95)
    assert (rounded.sd, rounded.low, rounded.p) == (0, None, None)


@given(st.integers(2, 40), st.integers(0, 1000), st.sampled_from([0.8, 0.95, 0.999]))
def test_scipy_agrees(n, seed, confidence):
    draw = random.Random(seed)
    pairs = [(draw.gauss(0.5, 1), draw.gauss(0, 2)) for _ in range(n)]
    ours, theirs = stats.paired(pairs, confidence), scipy.stats.ttest_rel(*zip(*pairs, strict=True))
    assert (ours.p, ours.low, ours.high) == pytest.approx((theirs.pvalue, *theirs.confidence_interval(confidence)))


@pytest.mark.parametrize(("seeds", "confidence"), [(2, 0.95), (5, 0.95), (5, 0.8)])
def test_with_no_true_difference_intervals_cover_zero_at_their_stated_rate(seeds, confidence):
    draw, studies, covered, spread_covered, false_findings = random.Random(seeds), 3000, 0, 0, 0
    for _ in range(studies):
        luck = [draw.gauss(0, 10) for _ in range(seeds)]  # What a seed does to every variant alike.
        base, *others = ([each + draw.gauss(0, 1) for each in luck] for _ in range(4))
        found = [stats.paired(list(zip(other, base, strict=True)), confidence) for other in others]
        covered += found[0].low <= 0 <= found[0].high
        spread_covered += found[0].sd_low <= math.sqrt(2) <= found[0].sd_high
        false_findings += min(stats.holm([each.p for each in found])) < 1 - confidence
    error = 3 * math.sqrt(confidence * (1 - confidence) / studies)
    assert [covered / studies, spread_covered / studies] == pytest.approx([confidence] * 2, abs=error)
    assert (1 - confidence) / 2 < false_findings / studies < 1 - confidence + error
