"""`resumable run` as a process, and the scripts that its tests give it."""

import contextlib
import os
import sys
import textwrap
import uuid
from pathlib import Path

from tests.support import toy
from tests.support.command import RESUMABLE
from tests.support.launchers import running
from tests.support.ranks import on_ranks, wait_until

JOB = [sys.executable, "-m", "tests.tools.launcher.job"]
_MARK = "LAUNCHED_BY_TEST"
# What a script without torch needs to act as a run does.
_PREAMBLE = """\
import json, os, signal, sys, time
from pathlib import Path
from resumable.distributed.launcher_link import report_opening, report_step

RANK, START = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
HERE = Path(__file__).parent
"""


class Launcher:
    """A running launcher, whose output goes to a file."""

    def __init__(self, process, log, mark):
        self.process = process
        self._log = log
        self._mark = mark

    @property
    def output(self):
        return self._log.read_text()

    def wait(self):
        """The exit code. No process may be left."""
        code = self.process.wait(200)
        wait_until(lambda: not self.processes(), timeout=5)
        return code

    def processes(self):
        """The launcher and all that descend from it, whoever their parent is by now."""
        found = []
        for file in Path("/proc").glob("[0-9]*/environ"):
            with contextlib.suppress(OSError):
                if f"{_MARK}={self._mark}".encode() in file.read_bytes():
                    found.append(int(file.parent.name))
        return found

    def signal_all(self, number):
        """As a scheduler does, or a machine that fails."""
        for pid in self.processes():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)


@contextlib.contextmanager
def launched(folder, *words, prefix=(), env=None):
    mark = uuid.uuid4().hex
    log = folder / f"launcher-{mark}.log"
    command = [*prefix, *RESUMABLE, "run", *words]
    environment = {_MARK: mark, **(env or {})}
    with log.open("w") as output, running(*command, env=environment, stdout=output, stderr=output) as process:
        try:
            yield Launcher(process, log, mark)
        finally:
            process.kill()
            print(log.read_text())


def launch(folder, *words, **options):
    """The exit code and the output."""
    with launched(folder, *words, **options) as launcher:
        return launcher.wait(), launcher.output


def script(folder, text):
    """The command for a script that imports no torch, and so starts at once."""
    (folder / "script.py").write_text(_PREAMBLE + textwrap.dedent(text))
    return [sys.executable, folder / "script.py"]


def assert_job_ends_as_unbroken(path, ranks, engine="ddp"):
    reference = path.with_name("unbroken")
    on_ranks(ranks, toy.train, reference, epochs=6, run={"engine": engine})
    assert toy.outcome(path) == toy.outcome(reference)
