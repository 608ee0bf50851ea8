"""Running protected scripts unbroken, with a stop at every step, and with real signals."""

import contextlib
import os
import runpy
import signal
import sys
import time
from unittest import mock

import torch
import torch.distributed as dist

import resumable as rs
from resumable.errors import Preempted
from resumable.integrations import process_end
from resumable.lifecycle.lifecycle import Lifecycle
from resumable.lifecycle.stop_requests import BY_CALL, SAVE, Action, Request
from tests.support import toy
from tests.support.ranks import rank

STOP = Request(Action.PREEMPT, BY_CALL)


@contextlib.contextmanager
def when_steps_end(act):
    """Call `act(lifecycle, number)` as each step ends, as a signal or the clock might. The script does not know."""
    poll = Lifecycle.poll

    def polling(lifecycle):
        if lifecycle.phase.name == "IN_STEP":
            act(lifecycle, lifecycle.progress.step + 1)
        return poll(lifecycle)

    with mock.patch.object(Lifecycle, "poll", polling):
        yield


def launch(script, *arguments, act=lambda lifecycle, step: None):
    """Call `script` as a new process would. Returns its result, or Preempted."""
    torch.seed()
    try:
        with when_steps_end(act):
            return script(*arguments)
    except Preempted:
        return Preempted
    finally:
        process_end.close_idle_runs()


def stop_always(lifecycle, step):
    lifecycle.request(STOP)


def stop_at(number):
    return lambda lifecycle, step: step == number and lifecycle.request(STOP)


def crash_at(number, saving_at=()):
    """Fail as step `number` ends, so that the next launch repeats the steps since the last save."""

    def act(lifecycle, step):
        if step in saving_at:
            lifecycle.request(SAVE)
        if step == number:
            lifecycle.give_up_mark("it stands for a kill")
            raise Preempted("a crash")

    return act


def with_stops(script, path):
    """Launch it until it ends, with a stop after every step. Returns its result and the number of launches."""
    for launches in range(1, 200):
        if (result := launch(script, path, act=stop_always)) is not Preempted:
            return result, launches
    raise AssertionError("it does not get on")


def same(first, second):
    return rs.bundle.digest(first) == rs.bundle.digest(second)


def assert_exact(script, folder):
    """`script(path)` returns the same when it is stopped at every step, and when it is launched again at its end."""
    unbroken = launch(script, folder / "unbroken")
    stopped, launches = with_stops(script, folder / "stopped")
    assert same(stopped, unbroken), f"{stopped} is not {unbroken}"
    assert same(launch(script, folder / "stopped"), unbroken)
    if dist.is_initialized():
        dist.barrier()
    assert launches >= rs.read(folder / "stopped").progress.step > 3
    assert toy.outcome(folder / "stopped") == toy.outcome(folder / "unbroken")
    return unbroken


def run_file(file, out, *arguments):
    """Run a script as `python` would, and return the results that it has saved."""
    command = mock.patch.object(sys, "argv", [str(file), "--out", str(out), *arguments])
    with command, mock.patch.dict(os.environ), _keeping_process_group():  # Lightning deletes WORLD_SIZE at its end.
        runpy.run_path(str(file), run_name="__main__")
    return torch.load(next(path for path in (out / "result.pt", out / f"result{rank()}.pt") if path.exists()))


def run_file_with_signal(file, out, number, at_step, *arguments):
    """In a process of its own. The last rank gets the signal, two steps after a save that it has let finish."""

    def act(lifecycle, step):
        if step == at_step - 2:
            lifecycle.request(SAVE)
        if step == at_step and number == signal.SIGKILL:
            lifecycle.wait_for_save()
            os.kill(os.getpid(), number)
        if step == at_step and rank() == lifecycle.world.size - 1:
            os.kill(os.getpid(), number)
            time.sleep(0.01)

    with when_steps_end(act), mock.patch.object(sys, "argv", [str(file), "--out", str(out), *arguments]):
        runpy.run_path(str(file), run_name="__main__")


@contextlib.contextmanager
def _keeping_process_group():
    """A script makes and ends its group at each launch, which one process cannot do again and again on one port."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        try:
            yield
        finally:
            if dist.is_initialized():
                dist.destroy_process_group()
        return
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    with mock.patch.multiple(dist, init_process_group=mock.DEFAULT, destroy_process_group=mock.DEFAULT):
        yield
