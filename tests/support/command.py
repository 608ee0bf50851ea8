"""The `resumable` command, as a process and in this one."""

import subprocess
import sys

from typer.testing import CliRunner

from resumable.tools.cli import app
from tests.support.launchers import running

RESUMABLE = [sys.executable, "-m", "resumable"]


def started(*words, **options):
    return running(*RESUMABLE, *words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)


def finished(*words, **options):
    """The exit code and the output."""
    with started(*words, **options) as process:
        text, _ = process.communicate(timeout=250)
        return process.returncode, text


def invoke(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
