"""Signals, the clock and the command end a run promptly, and lose no finished step."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

import resumable as rs
from resumable.storage.bundle import tensor_file
from tests.support import toy
from tests.support.cases import cross, exhaustive, on_devices
from tests.support.errors import all_fail, shows
from tests.support.ranks import KILLED, attempt, die, is_alive, on_ranks, rank, wait_until

pytestmark = pytest.mark.slow
FOREVER = 1000


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    for ranks in 1, 2:
        on_ranks(ranks, toy.train, folder / str(ranks))
    return {ranks: toy.outcome(folder / str(ranks)) for ranks in (1, 2)}


def assert_preempted(results, path, cause, step=None):
    assert [getattr(result, "code", result) for result in results] == [75] * len(results)
    view = rs.read(path)
    assert (view.status, view.cause) == ("preempted", cause)
    assert step in (None, view.progress.step)
    assert not view.progress.step or view.state()["run"]["progress"]["step"] == view.progress.step


def assert_finishes(path, ranks, unbroken):
    on_ranks(ranks, toy.train, path)
    assert toy.outcome(path) == unbroken[ranks]


def signal_group(number):
    """From another process, as a launcher does."""
    subprocess.run([sys.executable, "-S", "-c", f"import os; os.killpg({os.getpid()}, {number})"], process_group=0)


def is_last():
    return rank() == int(os.environ["WORLD_SIZE"]) - 1


def signalled_mid_step(path, number, context):
    def before(run):
        if run.progress.step == 7 and is_last():
            signal_group(number)
            time.sleep(0.3)  # A worker that the signal had killed would be noticed now.

    workers = {"num_workers": 1, "multiprocessing_context": context}
    toy.train(path, train=toy.loader(**workers), before=before)


@pytest.mark.parametrize(
    ("ranks", "name", "context"),
    on_devices(
        [
            (1, "SIGTERM", "fork"),
            (2, "SIGTERM", "spawn"),
            *((2, name, "fork") for name in ("SIGUSR1", "SIGUSR2", "SIGINT", "SIGHUP")),
        ],
        (1, "SIGTERM", "fork"),
        (2, "SIGUSR1", "fork"),
    ),
)
def test_a_signal_to_one_rank_and_its_workers(tmp_path, unbroken, ranks, name, context):
    results = attempt(ranks, signalled_mid_step, tmp_path, signal.Signals[name], context)
    assert_preempted(results, tmp_path, "Ctrl-C" if name == "SIGINT" else name, step=8)
    assert_finishes(tmp_path, ranks, unbroken)


def slow_start(path, when):
    def stall():
        if is_last():
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGTERM)).start()
            time.sleep(FOREVER)
        return toy.Net()

    toy.train(path, **{"model": stall} if when == "building" else {"before": lambda run: stall()})


@pytest.mark.parametrize(
    ("ranks", "when"),
    on_devices(
        cross([1, 2], ["building", "first step"], always=[(2, "building"), (1, "first step"), (2, "first step")]),
        (2, "first step"),
    ),
)
def test_a_signal_during_start_up(tmp_path, unbroken, ranks, when):
    assert_preempted(attempt(ranks, slow_start, tmp_path, when, timeout=40), tmp_path, "SIGTERM", step=0)
    attempt(ranks, toy.train, tmp_path, stop_at=4)
    assert_preempted(attempt(ranks, slow_start, tmp_path, when, timeout=40), tmp_path, "SIGTERM", step=4)
    assert_finishes(tmp_path, ranks, unbroken)


def long_validation(path, step, **options):
    now = [step]

    def loss(model, batch):
        if not model.training and now[-1] == step:
            if is_last():
                os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(0.5)  # So the 100 batches of even one of two ranks outlast the test's timeout.
        return toy.loss(model, batch)

    def before(run):
        now.append(run.progress.step + 1)

    toy.train(path, loss=loss, before=before, valid=toy.loader(toy.Sequences(400)), **options)


def quick_validation(path, **options):
    toy.train(path, valid=toy.loader(toy.Sequences(400)), **options)


VALIDATIONS = {"midway": (6, 6), "last step": (9, 3), "closing": (9, 6)}


@pytest.mark.parametrize(
    ("ranks", "which"),
    on_devices(
        cross([1, 2], VALIDATIONS, always=[(2, "midway"), (1, "last step"), (2, "closing")]),
        (2, "midway"),
        (1, "last step"),
    ),
)
def test_a_signal_during_a_long_validation(tmp_path, ranks, which):
    step, every = VALIDATIONS[which]
    options = {"max_steps": 9, "validate_every": every, "early_stop": rs.EarlyStop(9)}
    for _ in range(2):  # The second start has only the validation to do.
        results = attempt(ranks, long_validation, tmp_path / "run", step, timeout=40, **options)
        assert_preempted(results, tmp_path / "run", "SIGTERM", step)
    for name in "run", "unbroken":
        on_ranks(ranks, quick_validation, tmp_path / name, **options)
    assert toy.outcome(tmp_path / "run") == toy.outcome(tmp_path / "unbroken")


def counting_validation(path):
    with toy.open_run(path) as run:
        model, _ = run.prepare(toy.Net(), toy.adamw)
        seen = run.track("seen", [])

        def loss(model, batch):
            seen.extend(batch["ids"].tolist())
            os.kill(os.getpid(), signal.SIGTERM)
            return toy.loss(model, batch)

        for step in run.steps(toy.loader(), validation=rs.Validation(model, loss, toy.loader(), every=1)):
            step.update()


@pytest.mark.device
def test_a_validation_that_writes_to_tracked_state_is_not_left_half_done(tmp_path):
    assert_preempted(attempt(1, counting_validation, tmp_path), tmp_path, "SIGTERM")
    assert rs.read(tmp_path).state()["tracked.seen"] == list(range(23))


def signalled_while_saving(path):
    write = tensor_file.write

    def write_in_a_storm(*args):
        for _ in range(5):
            signal_group(signal.SIGTERM)
        return write(*args)

    tensor_file.write = write_in_a_storm
    toy.train(path, train=toy.loader(num_workers=1), save_every=2)


@pytest.mark.device
@pytest.mark.parametrize("ranks", [1, 2])
def test_repeated_signals_during_saves(tmp_path, unbroken, ranks):
    assert_preempted(attempt(ranks, signalled_while_saving, tmp_path), tmp_path, "SIGTERM")
    assert_finishes(tmp_path, ranks, unbroken)


def ctrl_c_twice(path):
    def before(run):
        if run.progress.step == 3:
            signal.raise_signal(signal.SIGINT)
            signal.raise_signal(signal.SIGINT)
            time.sleep(FOREVER)

    toy.train(path, before=before)


def test_a_second_ctrl_c_quits_at_once(tmp_path):
    process = multiprocessing.get_context("forkserver").Process(target=with_ctrl_c_on, args=(ctrl_c_twice, tmp_path))
    process.start()
    process.join(60)
    process.kill()
    assert (process.exitcode, rs.read(tmp_path).status) == (-signal.SIGINT, "interrupted")


def with_ctrl_c_on(function, *args):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    function(*args)


def in_a_notebook(path):
    sys.ps1 = ">>> "
    with contextlib.suppress(KeyboardInterrupt):
        ctrl_c_twice(path)
    assert rs.read(path).cause == "Ctrl-C"
    toy.train(path)


def test_a_notebook_survives_a_second_ctrl_c(tmp_path, unbroken):
    on_ranks(1, in_a_notebook, tmp_path)
    assert toy.outcome(tmp_path) == unbroken[1]


@pytest.mark.device
def test_handlers_are_put_back_and_threads_need_none(tmp_path, unbroken):
    before = {number: signal.getsignal(number) for number in signal.Signals}
    toy.train_until(tmp_path, 2)
    assert {number: signal.getsignal(number) for number in signal.Signals} == before
    thread = threading.Thread(target=toy.train, args=(tmp_path,), kwargs={"train": toy.loader(num_workers=1)})
    thread.start()
    thread.join()
    assert toy.outcome(tmp_path) == unbroken[1]


def with_a_child_of_its_own(path):
    codes = []

    def before(run):
        if run.progress.step == 1:
            (child := multiprocessing.Process(target=time.sleep, args=(FOREVER,))).start()
            time.sleep(0.2)
            child.terminate()
            child.join()
            codes.append(child.exitcode)

    toy.train(path, before=before, max_steps=2)
    return codes


def test_the_users_own_child_processes_can_be_terminated(tmp_path):
    assert on_ranks(1, with_a_child_of_its_own, tmp_path, timeout=40) == [[-signal.SIGTERM] * 2]


class Stuck(toy.Sequences):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    def __getitem__(self, index):
        if len(self.reads) == 8:
            (self.folder / str(os.getpid())).touch()
            time.sleep(FOREVER)
        return super().__getitem__(index)


def with_stuck_workers(folder, end):
    def before(run):
        if run.progress.step == 1:
            wait_until(lambda: len(list(folder.glob("[0-9]*"))) == 2)
            end(run)

    toy.train(folder / "run", train=toy.loader(Stuck(folder), num_workers=2, prefetch_factor=5), before=before)


def end_by_dying(run):
    die()


@pytest.mark.parametrize("end", [end_by_dying, rs.Run.preempt])
def test_no_worker_outlives_its_rank(tmp_path, end):
    (result,) = attempt(1, with_stuck_workers, tmp_path, end, timeout=60)
    assert result == KILLED or result.code == 75
    wait_until(lambda: not any(is_alive(path.name) for path in tmp_path.glob("[0-9]*")), timeout=5)


def slowly(path, **run):
    toy.train(path, run=run, before=lambda run: time.sleep(0.05), epochs=FOREVER, save_every=None, keep_best=0)


@pytest.mark.parametrize("ranks", [exhaustive(1), 2])
def test_a_time_limit(tmp_path, ranks):
    assert_preempted(attempt(ranks, slowly, tmp_path, time_limit="8s"), tmp_path, "the time limit is near")
    (start,) = rs.read(tmp_path).starts
    assert start["stop"]["time"] - start["time"] < 8
    assert rs.read(tmp_path).progress.step > 1


def endless_validation(path):
    def loss(model, batch):
        time.sleep(0 if model.training else 0.05)
        return toy.loss(model, batch)

    toy.train(path, run={"time_limit": "3s"}, loss=loss, valid=toy.loader(toy.Sequences(2000)), validate_every=1)


def test_a_validation_that_never_fits_in_the_time_limit_is_not_tried_for_ever(tmp_path):
    assert_preempted(attempt(1, endless_validation, tmp_path), tmp_path, "the time limit is near")
    all_fail(1, ["validation_too_long"], endless_validation, tmp_path)


def test_the_save_and_stop_commands(tmp_path):
    def command(*words):
        return subprocess.run([sys.executable, "-m", "resumable", *words, tmp_path], capture_output=True, text=True)

    def control(pids):
        wait_until(lambda: rs.read(tmp_path).progress.step)
        assert not rs.read(tmp_path).bundles
        for name, values in ("save", ["running", "step-"]), ("stop", ["preempted"]):
            result = command(name)
            assert result.returncode == 0 and shows(result.stdout, *values), result

    Path(tmp_path, "requests").mkdir()
    Path(tmp_path, "requests", "stop").touch()  # Left over, and not meant for this start.
    assert_preempted(attempt(2, slowly, tmp_path, meanwhile=control), tmp_path, "`resumable stop`")
    assert len(rs.read(tmp_path).bundles) == 2
    refusal = command("stop")
    assert refusal.returncode == 1 and shows(refusal.stderr, tmp_path, "preempted"), refusal


@pytest.mark.device
def test_a_stop_is_kept_when_the_validation_after_it_fails(tmp_path):
    def script(path, fails):
        def loss(model, batch):
            if fails and not model.training:
                raise OSError("a passing fault")
            return toy.loss(model, batch)

        toy.train(path, loss=loss, validate_every=3, before=lambda run: run.progress.step == 2 and run.stop())

    script(tmp_path / "whole", fails=False)
    with pytest.raises(OSError, match="a passing fault"):
        script(tmp_path / "cut", fails=True)
    assert rs.read(tmp_path / "cut").bundles == ["step-00000003-start-1"]
    script(tmp_path / "cut", fails=False)
    assert rs.read(tmp_path / "cut").progress.step == 3
    assert toy.outcome(tmp_path / "whole") == toy.outcome(tmp_path / "cut")
