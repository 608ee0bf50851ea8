"""A step that stands still ends the run, with the last finished step saved. One that is only slow does not."""

import contextlib
import ctypes
import os
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import resumable as rs
from resumable.lifecycle.recovery import watchdog
from tests.recovery import jobs
from tests.support import ranks, toy
from tests.support.cases import exhaustive
from tests.support.constants import set_constant
from tests.support.faults import Once, never
from tests.support.ranks import EXITED_1, EXITED_75, attempt, on_ranks, wait_until

pytestmark = pytest.mark.slow


def sleep_for_ever():
    time.sleep(1000)


def block_in_c():
    """As in a driver's call: a signal does not end it, so Python's handlers never run."""
    libc = ctypes.CDLL(None)
    mutex = ctypes.create_string_buffer(64)
    libc.pthread_mutex_lock(mutex)
    libc.pthread_mutex_lock(mutex)


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def launch(path, act=None, victim=0, point=10, patience=1.0, **options):
    """The tenth call is in step 3 on one rank, and the first of the validation on two."""
    set_constant(watchdog, "_LEAST_PATIENCE", patience)
    set_constant(watchdog, "_MARGIN", 1)
    set_constant(watchdog, "_FACTOR_FOR_VALIDATIONS", 1)
    set_constant(watchdog, "_PATIENCE_AFTER_SIGNAL", 0.5)
    set_constant(watchdog, "_SECONDS_TO_OBEY", 0.5)
    jobs.fitting(path, Once(point, act, victim) if act else never, **options)


def assert_goes_on_exactly(path, count, step):
    assert rs.read(path).bundles[-1].startswith(f"step-{step:08d}")
    on_ranks(count, launch, path, patience=100)
    on_ranks(count, launch, path.with_name("unbroken"), patience=100)
    assert toy.outcome(path) == toy.outcome(path.with_name("unbroken"))


@pytest.mark.parametrize("act", [sleep_for_ever, block_in_c])
def test_a_hang_on_one_rank(tmp_path, act):
    (ending,) = attempt(1, launch, tmp_path / "run", act, may_crash=True)
    assert ending == EXITED_1 if act is block_in_c else ending.kind == "hung"
    view = rs.read(tmp_path / "run")
    assert view.status == "failed"
    assert "has hung in step 3" in view.cause
    assert f"of {__file__}" in view.cause
    assert f"in {act.__name__}" in (tmp_path / "run/recovery/start-0001.rank-0.step-3.txt").read_text()
    assert_goes_on_exactly(tmp_path / "run", 1, step=2)


@pytest.mark.parametrize(
    ("act", "victim"), [(sleep_for_ever, 1), exhaustive(sleep_for_ever, 0), exhaustive(block_in_c, 1)]
)
def test_the_stuck_rank_is_named(tmp_path, act, victim):
    attempt(2, launch, tmp_path / "run", act, victim, point=8, may_crash=True)
    cause = rs.read(tmp_path / "run").cause
    assert f"s: rank {victim} stands still at line" in cause
    assert f"rank {1 - victim} stands" not in cause
    assert len(list((tmp_path / "run/recovery").glob("*.txt"))) == 2
    assert_goes_on_exactly(tmp_path / "run", 2, step=3)


@pytest.mark.parametrize("victim", [1, exhaustive(0)])
def test_a_rank_that_is_frozen_altogether(tmp_path, victim):
    def end_it_after_the_other(pids):
        wait_until(lambda: not ranks.is_alive(pids[1 - victim]))
        os.kill(pids[victim], signal.SIGKILL)

    attempt(2, launch, tmp_path / "run", freeze, victim, point=8, may_crash=True, meanwhile=end_it_after_the_other)
    assert f"rank {victim} does not answer at all" in rs.read(tmp_path / "run").cause
    assert_goes_on_exactly(tmp_path / "run", 2, step=3)


def terminated_in(act):
    def stick():
        threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGTERM]).start()
        act()

    return stick


def launch_and_terminate(path, act):
    launch(path, terminated_in(act), patience=1000)


@pytest.mark.parametrize("act", [sleep_for_ever, block_in_c])
def test_a_signal_in_a_stuck_step_is_obeyed(tmp_path, act):
    (ending,) = attempt(1, launch_and_terminate, tmp_path / "run", act)
    assert ending == EXITED_75 if act is block_in_c else ending.code == 75
    view = rs.read(tmp_path / "run")
    assert (view.status, view.cause) == ("preempted", "SIGTERM")
    assert_goes_on_exactly(tmp_path / "run", 1, step=2)


def keep_moving():
    for _ in range(25):
        (lambda: time.sleep(0.1))()


def compute_in_c():
    ended = time.monotonic() + 2.5
    while time.monotonic() < ended:
        pass


def wait_for_a_program():
    subprocess.run(["sleep", "2.5"], check=True)


def wait_for_a_shell():
    os.system("sleep 2")


def wait_for_a_pool():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(time.sleep, 2).result()


def be_slow_in_every_way():
    for act in keep_moving, compute_in_c, wait_for_a_program, wait_for_a_shell, wait_for_a_pool:
        act()


def test_slow_work_on_one_rank_is_no_hang_for_any(tmp_path):
    on_ranks(2, launch, tmp_path, be_slow_in_every_way, 1, point=8)
    assert rs.read(tmp_path).status == "completed"


def break_from_own_loop(path):
    with toy.open_run(path) as run:
        model, _ = run.prepare(torch.nn.Linear(4, 1), jobs.adam)
        steps = run.steps(rs.Loader(jobs.rows(), batch_size=3))
        for step in steps:
            for batch in step:
                step.backward(model(batch).mean())
            step.update()
            if step.number == 4:
                break
        time.sleep(2)


def catch_error_from_protected_loop(path):
    run = rs.protect(path, verbose=False)
    with contextlib.suppress(ZeroDivisionError):
        for number in run.loop(range(9)):
            run.log(ratio=1 / (number - 4))
    time.sleep(2)
    run.close()


def impatiently(job, path):
    set_constant(watchdog, "_LEAST_PATIENCE", 0.5)
    set_constant(watchdog, "_MARGIN", 1)
    job(path)


@pytest.mark.parametrize("job", [break_from_own_loop, catch_error_from_protected_loop])
def test_a_wait_after_a_loop_that_was_left_is_no_hang(tmp_path, job):
    on_ranks(1, impatiently, job, tmp_path)
    assert "has hung" not in rs.read(tmp_path).cause


def sleep_a_while():
    time.sleep(3)


@pytest.mark.exhaustive
def test_a_step_that_was_only_slow_gets_longer_the_next_time(tmp_path):
    attempt(1, launch, tmp_path, sleep_a_while, point=22, valid=None)
    assert "has hung in step 6" in rs.read(tmp_path).cause
    on_ranks(1, launch, tmp_path, sleep_a_while, point=2, valid=None)
    assert rs.read(tmp_path).status == "completed"
