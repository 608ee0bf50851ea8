"""A run has one writer, also where the kernel's lock does not reach."""

import contextlib
import fcntl
import shutil
import threading
import time

import pytest
import torch

import resumable as rs
from resumable.storage import folder_lock, request_files
from resumable.tools.cli.control import stop
from tests.support import toy
from tests.support.command import invoke
from tests.support.errors import all_fail, assert_error, raises
from tests.support.ranks import KILLED, attempt, die, on_ranks, rank

OTHER = {"seed": 2}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def once_at(step, action):
    done = []

    def before(run):
        if run.progress.step == step and not done:
            done.append(True)
            action()

    return before


@pytest.mark.parametrize("ending", ["a save", "an error", "a preemption"])
def test_an_old_job_writes_nothing_into_a_folder_that_was_deleted_and_used_again(tmp_path, ending):
    path, new = tmp_path / "run", {}

    def relaunch():
        shutil.rmtree(path)
        toy.train(path, run=OTHER, max_steps=6)
        request_files.send(path, "save")
        new.update(contents(path))
        time.sleep(0.6)  # The old job looks for requests meanwhile.
        if ending == "an error":
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError if ending == "an error" else rs.Fenced):
        toy.train(path, max_steps=6, before=once_at(3, relaunch), stop_at=6 if ending == "a preemption" else None)
    assert contents(path) == new


def test_an_old_job_that_has_not_begun_its_steps_is_fenced_too(tmp_path):
    path = tmp_path / "run"
    with raises(rs.Fenced, path), toy.open_run(path) as run:
        shutil.rmtree(path)
        toy.train(path, run=OTHER, max_steps=2)
        new = contents(path)
        run.steps(toy.loader())
    assert contents(path) == new


def every_rank_writes(path):
    with toy.open_run(path) as run:
        run.track("own", torch.full((2,), run.rank))
        for step in run.steps(toy.loader(), max_steps=4):
            if step.number == 2 and rank() == 0:
                shutil.rmtree(path)
                path.mkdir()


@pytest.mark.slow
def test_no_rank_writes_its_part_into_a_replaced_folder(tmp_path):
    assert [type(error) for error in attempt(2, every_rank_writes, tmp_path / "run")] == [rs.Fenced] * 2
    assert not list((tmp_path / "run").iterdir())


@pytest.fixture(params=["flock does nothing", "another node", "the lock file is deleted"])
def hide_lock(request, monkeypatch, tmp_path):
    """Returns what makes a live run's lock invisible to whoever looks next."""
    if request.param == "flock does nothing":
        monkeypatch.setattr(fcntl, "flock", lambda *_: None)

    def hide():
        if request.param == "another node":
            monkeypatch.setattr(fcntl, "flock", lambda *_: None)
            monkeypatch.setattr(folder_lock, "running_kernel", lambda: "another")
        elif request.param == "the lock file is deleted":
            (tmp_path / "run" / "lock").unlink()

    return hide


def test_where_the_lock_cannot_be_seen_the_newest_start_wins(tmp_path, hide_lock):
    path = tmp_path / "run"

    def take_over():
        hide_lock()
        assert rs.read(path).status == "running"
        toy.train(path)

    with raises(rs.Fenced):
        toy.train(path, before=once_at(3, take_over), save_every=2)
    toy.train(tmp_path / "unbroken")
    assert toy.outcome(path) == toy.outcome(tmp_path / "unbroken")


def test_where_the_lock_cannot_be_seen_a_refused_launch_harms_nothing_and_stop_works(tmp_path, hide_lock):
    path = tmp_path / "run"

    def meddle():
        hide_lock()
        stop(str(path), wait=False)
        time.sleep(0.6)
        for mistake, kind in [
            ({"run": {"resume": False}}, "run_exists"),
            ({"run": OTHER}, rs.SettingsChanged),
            ({"clip_norm": 9}, rs.SettingsChanged),
        ]:
            with raises(kind):
                toy.train(path, **mistake)

    with toy.preempted(by="`resumable stop`"):
        toy.train(path, before=once_at(3, meddle))
    assert (rs.read(path).status, rs.read(path).bundles) == ("preempted", ["step-00000004-start-1"])


def killed_at_3(path):
    toy.train(path, save_every=1, before=once_at(3, die))


@pytest.mark.slow
def test_a_run_that_was_killed_on_another_node_restarts_at_once(tmp_path, monkeypatch):
    assert attempt(1, killed_at_3, tmp_path) == [KILLED]
    assert rs.read(tmp_path).status == "interrupted"
    monkeypatch.setattr(folder_lock, "running_kernel", lambda: "another")
    assert rs.read(tmp_path).status == "running"  # Until its heartbeat is missed.
    with monkeypatch.context() as later:
        later.setattr(folder_lock, "_SILENT_WHEN_DEAD", 0)
        assert rs.read(tmp_path).status == "interrupted"
    on_ranks(1, toy.train, tmp_path)
    assert rs.read(tmp_path).status == "completed"


def test_the_heartbeat_ends_a_fenced_run_before_its_next_save(tmp_path, monkeypatch):
    monkeypatch.setattr(folder_lock, "_HEARTBEAT_SECONDS", 0.05)

    def delete():
        shutil.rmtree(tmp_path / "run")
        time.sleep(0.5)

    with pytest.raises(rs.Fenced), toy.open_run(tmp_path / "run") as run:
        for step in run.steps(toy.loader(), save_every=None):
            assert step.number == 1
            delete()


def test_a_study_that_another_node_is_running_is_not_taken_over(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    with (
        contextlib.closing(folder_lock.acquire(tmp_path, lambda: 1)),
        raises("busy", tmp_path),
    ):
        invoke("ablate", tmp_path, "--seeds=1", "--", "true", "{out}", "{seed}")


def test_a_run_in_a_second_thread_is_refused_and_leaves_the_first_alone(tmp_path):
    refusals = []

    def second():
        try:
            toy.train(tmp_path / "second")
        except rs.ResumableError as error:
            refusals.append(error)

    def in_a_thread():
        thread = threading.Thread(target=second)
        thread.start()
        thread.join()

    toy.train(tmp_path / "first", before=once_at(2, in_a_thread))
    (refusal,) = refusals
    assert_error(refusal, "run_in_other_thread", "n_jobs=1")
    in_a_thread()  # One after the other is fine.
    assert toy.outcome(tmp_path / "first") == toy.outcome(tmp_path / "second")


@pytest.mark.slow
def test_a_second_process_is_refused(tmp_path):
    def intrude(run):
        assert rs.read(tmp_path).status == "running"
        all_fail(2, ["busy", tmp_path], toy.train, tmp_path)

    toy.train(tmp_path, before=intrude, max_steps=1, micro_batches=1)
    assert len(rs.read(tmp_path).starts) == 1


def die_leaving_workers(path):
    toy.train(path, train=toy.loader(num_workers=2), before=lambda run: run.progress.step == 2 and die())


@pytest.mark.slow
def test_a_killed_process_leaves_no_lock_although_its_workers_linger(tmp_path):
    assert attempt(1, die_leaving_workers, tmp_path) == [KILLED]
    assert rs.read(tmp_path).status == "interrupted"
