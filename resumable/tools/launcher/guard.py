"""A small process that outlives the launcher, however that ends, and kills what it has left.

It runs as `python guard.py FOLDER`. Each line of its input lists the launcher's process groups, and the input ends when
the launcher does.
"""

import contextlib
import os
import shutil
import signal
import sys


def guard(folder: str) -> None:
    """Wait for the launcher's end. Then kill its process groups, and delete its scratch `folder`."""
    groups: list[str] = []
    for line in sys.stdin:
        groups = line.split()
    for group in groups:
        with contextlib.suppress(OSError):
            os.killpg(int(group), signal.SIGKILL)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    guard(sys.argv[1])
