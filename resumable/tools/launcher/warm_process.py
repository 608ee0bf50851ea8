"""The warm process: it makes the script's imports once, and is forked for each rank of a restart.

The launcher sends it an `ImportLog` to follow, or a rank's environment variables, and waits for the answer.
"""

import contextlib
import gc
import os
import signal
import sys
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import NamedTuple

from resumable.distributed.signals import ENDING
from resumable.tools.launcher.fork_safety import import_and_check
from resumable.tools.launcher.import_log import Changes, ImportLog, changes_since


class Refusal(NamedTuple):
    """An import that has spoilt the warm process.

    Args:
        module: Its name.
        reason: What it does, as the end of a sentence.
    """

    module: str
    reason: str


def serve_until_forked(descriptor: int) -> None:
    """Answer the launcher. It returns only in a fork, which is then a rank.

    Args:
        descriptor: Of the connection to the launcher.
    """
    signal.pthread_sigmask(signal.SIG_BLOCK, ENDING)  # A scheduler signals every process of a job.
    with Connection(descriptor) as launcher:
        while True:
            try:
                request = launcher.recv()
            except EOFError:
                os._exit(0)
            if isinstance(request, ImportLog):
                launcher.send(_follow(request))
            elif _fork_for(launcher):
                break
    os.environ.update(request)
    _seed_afresh()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, ENDING)


def _follow(log: ImportLog) -> Refusal | None:
    with _without_output():  # The first start has shown any warnings.
        for module, changes in log.imports:
            if module in sys.modules:
                continue
            with _scripts_environment(changes):
                reason = import_and_check(module, log.loaded)
            if reason:
                return Refusal(module, reason)
    # As gc's manual advises before a fork. A rank's collections would otherwise copy every page that it shares.
    gc.freeze()
    return None


def _fork_for(launcher: Connection) -> bool:
    """Make a rank, send the launcher its process id, and return True in it.

    It is forked from a fork that ends at once. That makes it the launcher's own child, like a rank that starts cold.
    """
    reading, writing = os.pipe()
    go_between = os.fork()
    if go_between:
        os.close(writing)
        os.waitpid(go_between, 0)
        launcher.send(int(os.read(reading, 32)))
        os.close(reading)
        return False
    if os.fork():
        os._exit(0)
    os.setsid()
    os.write(writing, str(os.getpid()).encode())
    os.close(reading)
    os.close(writing)
    return True


def _seed_afresh() -> None:
    """A new process has random seeds of its own. Python's `random` sees to that itself."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


@contextlib.contextmanager
def _scripts_environment(changes: Changes) -> Iterator[None]:
    """Make the script's `changes` for a while, as it will make them again. What an import sets meanwhile stays."""
    undo = {name: os.environ.get(name) for name in changes}
    _apply(changes)
    before = dict(os.environ)
    yield
    _apply(undo | changes_since(before))


def _apply(changes: Changes) -> None:
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


@contextlib.contextmanager
def _without_output() -> Iterator[None]:
    copies = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    with open(os.devnull, "w") as nowhere:
        for descriptor in copies:
            os.dup2(nowhere.fileno(), descriptor)
    yield
    sys.stdout.flush()
    sys.stderr.flush()
    for descriptor, copy in copies.items():
        os.dup2(copy, descriptor)
        os.close(copy)
