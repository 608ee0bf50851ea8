"""A sample of the conformance suite. `make conformance` runs all of it."""

import subprocess
import sys

import pytest

from tests.support.launchers import ROOT

pytestmark = pytest.mark.slow


def verdicts(*arguments):
    command = [sys.executable, "-m", "tests.conformance", *arguments]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    lines = [line for line in result.stdout.splitlines() if ": " in line and not line.startswith("|")]
    assert lines, result.stderr
    return result.returncode, lines


@pytest.mark.timeout(600)
@pytest.mark.exhaustive
def test_the_sample_is_exact():
    code, lines = verdicts("--sample")
    assert [line for line in lines if not line.strip().endswith(": exact")] == []
    assert code == 0 and len(lines) > 20


def test_the_suite_fails_if_found_state_is_withheld():
    code, lines = verdicts("optimizer: soap", "MeanMetric, tracked", "--leave-out", "*.*")
    assert code == 1 and len(lines) == 2 and all(": inexact" in line for line in lines)
