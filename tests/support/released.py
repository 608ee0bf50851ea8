"""The code of a released commit, taken from git, to run beside today's."""

import importlib
import io
import os
import subprocess
import sys
import tarfile

import pytest

from tests.support.launchers import ROOT

RELEASES = ["18e2b2b"]


def unpack(commit, folder):
    """Skips the test in a checkout without that commit, unless CI has promised it."""
    archive = subprocess.run(["git", "archive", commit, "resumable", "samplers"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        reason = f"needs a git checkout with the released commit {commit}"
        pytest.fail(reason) if os.environ.get("REQUIRE_SERVERS") else pytest.skip(reason)
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder


def call(release, module, function, *args):
    """In a process of its own: call a test module's function on the code in the folder `release`."""
    ours = ("resumable", "samplers")
    for name in [
        name for name in sys.modules if name.partition(".")[0] in ours or name in (module, "tests.support.toy")
    ]:
        del sys.modules[name]
    vars(sys.modules["tests.support"]).pop("toy", None)
    sys.path.insert(0, str(release))
    job = importlib.import_module(module)
    assert job.rs.__file__.startswith(str(release)) and job.toy.rs is job.rs
    return getattr(job, function)(*args)
