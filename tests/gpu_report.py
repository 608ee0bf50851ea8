"""Run the device tests and then the GPU benchmarks, and write one page about both. It needs no network.

make gpu-report
python -m tests.gpu_report --out h100.md
python -m tests.gpu_report --device sim
"""

import argparse
import collections
import contextlib
import dataclasses
import datetime
import importlib.metadata
import json
import os
import platform
import re
import sys
import tempfile
import time
from pathlib import Path

import torch

from experiments.benchmarks.gpu.runner import ROOT, TIME_LIMITS, Options, run_apart, run_python

# With the start, and the seconds that an interrupted process has to end, this stays under ten minutes.
SECONDS = 560
TESTS_SHARE = 0.65
MAX_TEST_WORKERS = 8


@dataclasses.dataclass
class Outcomes:
    """How the tests went. `exit_code` is pytest's, or None if its time ran out."""

    exit_code: int | None
    seconds: float
    passed: int = 0
    failed: list[str] = dataclasses.field(default_factory=list)
    unfinished: list[str] = dataclasses.field(default_factory=list)
    skip_reasons: list[str] = dataclasses.field(default_factory=list)

    @property
    def are_good(self):
        return self.exit_code == 0 and self.passed > 0 and not self.failed


class Recorder:
    """A pytest plugin that writes each test's outcome at once, as a hung pytest may never get to its own report."""

    def __init__(self, file):
        self._file = file

    def pytest_runtest_logstart(self, nodeid):
        self._write(nodeid, "unfinished")

    def pytest_runtest_logreport(self, report):
        if report.failed:
            self._write(report.nodeid, "failed")
        elif hasattr(report, "wasxfail") and report.skipped:
            self._write(report.nodeid, "skipped", f"expected to fail: {report.wasxfail}")
        elif report.skipped:
            _, _, reason = report.longrepr
            self._write(report.nodeid, "skipped", reason.removeprefix("Skipped: "))
        elif report.when == "call":
            self._write(report.nodeid, "passed")

    def pytest_collectreport(self, report):
        if not report.passed:
            self.pytest_runtest_logreport(report)

    def _write(self, test, outcome, reason=""):
        with open(self._file, "a", encoding="utf-8") as file:
            file.write(json.dumps([test, outcome, reason]) + "\n")


_RECORDED_PYTEST = """
import sys, pytest
from tests.gpu_report import Recorder
sys.exit(pytest.main(sys.argv[2:], plugins=[Recorder(sys.argv[1])]))
"""


def run_tests(device, selection, seconds):
    """Run pytest on the `device`, with its output on the terminal, and return the `Outcomes`."""
    workers = min(cores(), MAX_TEST_WORKERS)
    arguments = ["--device", device, "-n", str(workers), "--dist", "loadgroup", "-p", "no:cacheprovider", *selection]
    began = time.monotonic()
    with tempfile.NamedTemporaryFile("r", encoding="utf-8") as log:
        exit_code = run_python(["-c", _RECORDED_PYTEST, log.name, *arguments], seconds, {})
        # A test's last line counts, as one that has passed may still fail in its teardown.
        latest = {test: (outcome, reason) for test, outcome, reason in map(json.loads, log)}
    outcomes = Outcomes(exit_code, time.monotonic() - began)
    for test, (outcome, reason) in latest.items():
        if outcome == "passed":
            outcomes.passed += 1
        elif outcome == "skipped":
            outcomes.skip_reasons.append(reason)
        elif outcome == "failed":
            outcomes.failed.append(test)
        else:
            outcomes.unfinished.append(test)
    return outcomes


def simulate():
    """In a benchmark's process, install the simulated device, and return its counter of waits."""
    from tests.support import simulated_device  # Not earlier, as pytest must be the first to import it.

    @contextlib.contextmanager
    def count_waits():
        places = []
        with simulated_device.waits() as found:
            yield places
        places.extend(place for _, place in found)

    simulated_device.install()
    return count_waits


def cores():
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def describe_machine(device):
    """Return a paragraph on the date, the hardware and the software."""
    hardware = "the test suite's simulated device"
    libraries = [f"Python {platform.python_version()}", f"torch {torch.__version__}"]
    if device == "cuda":
        gpu = torch.cuda.get_device_properties(0)
        count = torch.cuda.device_count()
        hardware = f"one {gpu.name} with {gpu.total_memory / 2**30:.0f} GiB"
        if count > 1:
            hardware += f" (the tests could use all {count} GPUs)"
        libraries.append(f"CUDA {torch.version.cuda}")
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        libraries.append(f"Accelerate {importlib.metadata.version('accelerate')}")
    return (
        f"`make gpu-report` wrote this page on {datetime.date.today()}. It ran on {hardware}, in a "
        f"{platform.system()} machine with {cores()} {platform.machine()} cores. The software was "
        f"{', '.join(libraries[:-1])} and {libraries[-1]}."
    )


def describe_tests(outcomes, is_selection):
    which = "a selection of the device tests" if is_selection else "the device tests"
    paragraphs = [
        "## Tests",
        f"Of {which}, {outcomes.passed:,} passed, {len(outcomes.failed):,} failed and {len(outcomes.skip_reasons):,} "
        f"were skipped, in {outcomes.seconds:.0f} seconds.",
    ]
    if outcomes.exit_code is None:
        paragraphs.append("Their time ran out, so these counts are incomplete.")
    elif outcomes.exit_code and not outcomes.failed:
        paragraphs.append(f"They did not run properly, as pytest ended with the exit code {outcomes.exit_code}.")
    for heading, names in ("These failed:", outcomes.failed), ("These did not finish:", outcomes.unfinished):
        if names:
            paragraphs += [heading, "\n".join(f"- `{anonymous(name)}`" for name in sorted(names))]
    if outcomes.skip_reasons:
        reasons = collections.Counter(map(anonymous, outcomes.skip_reasons)).most_common()
        rows = [f"| {count} | {' '.join(reason.replace('|', '/').split())} |" for reason, count in reasons]
        paragraphs.append("\n".join(["| Skipped | Reason |", "|--:|---|", *rows]))
    return "\n\n".join(paragraphs)


def anonymous(message):
    """Take absolute paths and this machine's name out of a `message`, as the page is meant to be published."""
    message = message.replace(f"{ROOT}/", "")
    message = re.sub(r"(?<![\w./])/(?:[^\s/'\"`]+/)*(?=[\w.])", "", message)
    for name in filter(None, [platform.node(), platform.node().partition(".")[0]]):
        message = re.sub(rf"(?<![\w-]){re.escape(name)}(?![\w-])", "HOST", message)
    return message


def make_page(options, machine, tests, results):
    """Put the page together from the paragraph on the `machine`, the section on the `tests`, and the `results`."""
    sections = ["# GPU report"]
    if options.device == "sim":
        sections.append("**This ran on a simulated device, and not on a GPU. Its times mean nothing.**")
    elif options.small:
        sections.append("**The benchmarks were shrunk, only to see that they run. Their times mean nothing.**")
    sections += [machine, tests]
    for result in results:
        published = dataclasses.replace(result, failures=[anonymous(failure) for failure in result.failures])
        sections.append(published.markdown(options.times_count))
    return "\n\n".join(sections) + "\n"


def default_page(options):
    """Only real figures belong in the documentation."""
    if options.times_count:
        return ROOT / "docs/reference/gpu-report.md"
    return ROOT / f"build/gpu-report-{options.device}.md"


def parse_arguments(words):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cuda", "sim"], default="cuda")
    parser.add_argument("--out", type=Path, metavar="PAGE", help="default: in docs/reference, or if small in build")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the benchmarks' every round here")
    parser.add_argument("--small", action="store_true", help="shrink the benchmarks, as is always done on sim")
    parser.add_argument("--tests", nargs="+", metavar="TEST", help="run only these files or tests")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="the time for everything (default: %(default)s)")
    return parser.parse_args(words)


def main(words=None):
    args = parse_arguments(words)
    if args.device == "cuda" and not torch.cuda.is_available():
        sys.exit(
            f"The report needs a CUDA GPU, but torch {torch.__version__} finds none. To try it on the simulated "
            'device, run: make gpu-report ARGS="--device sim"'
        )
    deadline = time.monotonic() + args.seconds
    options = Options("cuda", args.small)
    if args.device == "sim":
        options = Options("sim", small=True, prepare="tests.gpu_report:simulate")
    page = args.out or default_page(options)
    for file in filter(None, [page, args.json]):
        file.parent.mkdir(parents=True, exist_ok=True)
    machine = describe_machine(args.device)

    outcomes = run_tests(args.device, args.tests or [str(ROOT / "tests")], TESTS_SHARE * args.seconds)
    tests = describe_tests(outcomes, is_selection=bool(args.tests))
    results = []
    for name in TIME_LIMITS:
        results.append(run_apart(name, options, deadline - time.monotonic()))
        # After each, so that a report that is killed leaves what it has found.
        page.write_text(make_page(options, machine, tests, results), encoding="utf-8")
        if args.json:
            args.json.write_text(json.dumps([dataclasses.asdict(result) for result in results], indent=1))

    print(f"{tests}\n\nThe page is {page}.")
    failed = [] if outcomes.are_good else ["the tests"]
    failed += [f"the benchmark {result.name}" for result in results if result.failures]
    if failed:
        sys.exit(f"These failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
