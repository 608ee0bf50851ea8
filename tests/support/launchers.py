"""The toy script under real launchers."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

from tests.support import toy
from tests.support.ranks import on_ranks

ROOT = Path(__file__).parents[2]
SCRIPT = ["-m", "tests.support.script"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1"]
ENVIRONMENT = {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


@contextlib.contextmanager
def running(*command, env=None, **options):
    with subprocess.Popen(list(map(str, command)), env=os.environ | ENVIRONMENT | (env or {}), **options) as process:
        try:
            yield process
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(35)
            process.kill()


def assert_ends_as_unbroken(path, ranks, epochs=6):
    on_ranks(ranks, toy.train, reference := path.with_name(f"{path.name}.unbroken"), epochs=epochs)
    assert toy.outcome(path) == toy.outcome(reference)
