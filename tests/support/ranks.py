"""Real processes, started quickly: each is forked from a server that has imported torch."""

import contextlib
import itertools
import multiprocessing
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

import resumable as rs

KILLED = "killed"
EXITED_1 = "exited with 1 at once"
EXITED_75 = "exited with 75 at once"
# Each of pytest's workers has a block of ports to itself.
_PORTS_EACH = 1000
_FIRST_PORT = 10_000 + _PORTS_EACH * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 20)
_PORTS = itertools.cycle(range(_FIRST_PORT, _FIRST_PORT + _PORTS_EACH))
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.support.preloaded"])


def rank():
    return int(os.environ.get("RANK", "0"))


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def die_at_call(number):
    """SIGKILL this process at its `number`th call of any function from now on: an arbitrary, repeatable instant."""
    calls, process = iter(range(number)), os.getpid()
    sys.setprofile(lambda *_: next(calls, None) is None and os.getpid() == process and die())


def attempt(ranks, function, *args, timeout=120, meanwhile=lambda pids: None, may_crash=False, **kwargs):
    """What each rank returned or raised, or KILLED. A hang fails the test."""
    with tempfile.TemporaryDirectory() as scratch:
        port, outputs = free_port(), [Path(scratch, str(number)) for number in range(ranks)]
        processes = [
            _CONTEXT.Process(target=_main, args=(number, ranks, port, output, function, args, kwargs))
            for number, output in enumerate(outputs)
        ]
        deadline = time.monotonic() + timeout
        try:
            for process in processes:
                process.start()
            meanwhile([process.pid for process in processes])
            for process in processes:
                process.join(max(0, deadline - time.monotonic()))
            assert not [number for number, process in enumerate(processes) if process.is_alive()], "these ranks hang"
        finally:
            for process in processes:
                process.kill()
        expected = {0, 75, -signal.SIGKILL, -signal.SIGTERM, *([1] if may_crash else [])}
        assert {process.exitcode for process in processes} <= expected, "a rank crashed"
        return [
            {1: EXITED_1, 75: EXITED_75}.get(process.exitcode, KILLED)
            if process.exitcode
            else pickle.loads(output.read_bytes())
            for process, output in zip(processes, outputs, strict=True)
        ]


def on_ranks(ranks, function, *args, **kwargs):
    """What each rank returned."""
    results = attempt(ranks, function, *args, **kwargs)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results


def wait_until(condition, timeout=90):
    deadline = time.monotonic() + timeout
    while True:
        with contextlib.suppress(rs.ResumableError, FileNotFoundError):  # The run may not have begun.
            if result := condition():
                return result
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)


def is_alive(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return bool(state) and not state.startswith("Z")


def free_port():
    """From below the range that the kernel hands out, so that no other connection takes it before it is used."""
    for port in _PORTS:
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
            return probe.getsockname()[1]


def _main(number, ranks, port, output, function, args, kwargs):
    os.environ.update(RANK=str(number), LOCAL_RANK=str(number), WORLD_SIZE=str(ranks))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    os.setpgid(0, 0)  # As under torchrun, each rank leads a process group.
    signal.signal(signal.SIGINT, signal.default_int_handler)  # The tests may run in the background.
    multiprocessing.set_start_method("fork", force=True)
    try:
        result = function(*args, **kwargs)
    except BaseException as error:
        error.add_note(f"On rank {number}:\n{traceback.format_exc()}")
        result = error
    sys.setprofile(None)
    output.write_bytes(pickle.dumps(result))
