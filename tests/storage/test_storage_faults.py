"""Kills inside commits, damaged files, and storage that fails."""

import errno
import fcntl
import itertools
import os
import re
import resource
import shutil
import sys
import time
from pathlib import Path

import pytest
import torch

import resumable as rs
from resumable.storage import retry
from resumable.storage.checked_json import FORMAT, seal, unseal
from tests.support import toy
from tests.support.cases import cross
from tests.support.constants import set_constant
from tests.support.errors import all_fail, in_order, raises, shows
from tests.support.ranks import KILLED, attempt, die, on_ranks, rank

SHORT = {"max_steps": 6, "save_every": 2, "validate_every": 4, "keep_last": 1}


def die_at_write(path, number):
    """Just before the `number`th change to the run's folder, on any thread."""
    changes = itertools.count()

    def watch(event, args):
        writes = event in ("os.rename", "os.remove", "os.mkdir", "os.rmdir") or (
            event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)
        )
        if writes and str(args[0]).startswith(str(path)) and next(changes) == number:
            die()

    sys.addaudithook(watch)
    toy.train(path, **SHORT)


@pytest.mark.slow
def test_a_kill_at_every_write(tmp_path):
    toy.train(tmp_path / "unbroken", **SHORT)
    expected = toy.outcome(tmp_path / "unbroken")
    for number in itertools.count():
        path = tmp_path / str(number)
        if attempt(1, die_at_write, path, number) != [KILLED]:
            break
        toy.train(path, **SHORT)
        assert toy.outcome(path) == expected, number
        assert len(rs.read(path).bundles) <= 2
    assert number > 30


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A run with bundles at steps 6 and 8, and the outcome that it must reach."""
    folder = tmp_path_factory.mktemp("saved")
    toy.train(folder / "unbroken")
    toy.train_until(folder / "stopped", 8)
    return folder / "stopped", toy.outcome(folder / "unbroken")


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 4
    path.write_bytes(data)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("harm", [flip, lambda path: os.truncate(path, 20), Path.unlink], ids=["flip", "cut", "delete"])
@pytest.mark.parametrize("name", ["manifest.json", "state.*", "model.*", "optimizer.*"])
def test_a_damaged_bundle_falls_back_loudly(tmp_path, saved, capsys, name, harm):
    shutil.copytree(saved[0], tmp_path, dirs_exist_ok=True)
    harm(path := next(tmp_path.glob(f"bundles/step-00000008-*/{name}")))
    toy.train(tmp_path)
    assert shows(capsys.readouterr().err, in_order("DAMAGED", path))
    assert rs.read(tmp_path).starts[-1]["progress"]["step"] == 6
    assert toy.outcome(tmp_path) == saved[1]


@pytest.mark.parametrize("harm", ["weights", "manifests", "folders", "manifests and ledger"])
def test_with_no_sound_bundle_it_never_starts_again(tmp_path, saved, harm):
    shutil.copytree(saved[0], tmp_path, dirs_exist_ok=True)
    for folder in list(tmp_path.glob("bundles/*")):
        if harm == "weights":
            flip(next(folder.glob("model.*")))
        else:
            shutil.rmtree(folder) if harm == "folders" else (folder / "manifest.json").unlink()
    if "ledger" in harm:
        shutil.rmtree(tmp_path / "ledger")
    before = contents(tmp_path)
    with raises(rs.DamagedBundle, tmp_path):
        toy.train(tmp_path)
    assert contents(tmp_path) == before


def test_a_torn_last_line_of_the_ledger_is_harmless(tmp_path, saved):
    shutil.copytree(saved[0], tmp_path, dirs_exist_ok=True)
    (ledger,) = tmp_path.glob("ledger/*")
    os.truncate(ledger, ledger.stat().st_size - 30)
    assert (rs.read(tmp_path).status, rs.read(tmp_path).progress.step) == ("interrupted", 8)
    toy.train(tmp_path)
    assert toy.outcome(tmp_path) == saved[1]


def test_a_damaged_line_of_the_ledger_costs_only_that_line(tmp_path, saved):
    shutil.copytree(saved[0], tmp_path, dirs_exist_ok=True)
    (ledger,) = tmp_path.glob("ledger/*")
    ledger.write_bytes(ledger.read_bytes().replace(b'"step":3,', b'"step":4,'))
    toy.train(tmp_path)
    with pytest.warns(UserWarning, match=r"(?i)line 4\b"):
        assert [step for step, _ in rs.read(tmp_path).history("train/loss")] == [1, 2, *range(4, 19)]


def test_a_bundle_alone_is_enough_to_go_on(tmp_path, saved):
    (source,) = saved[0].glob("bundles/step-00000008-*")
    shutil.copytree(source, tmp_path / "bundles" / source.name)
    toy.train(tmp_path)
    assert toy.outcome(tmp_path)["state of model"] == saved[1]["state of model"]


@pytest.mark.parametrize("pattern", ["bundles/step-00000008-*/manifest.json", "ledger/*"])
def test_a_newer_format_is_refused(tmp_path, saved, pattern):
    shutil.copytree(saved[0], tmp_path, dirs_exist_ok=True)
    (path,) = tmp_path.glob(pattern)
    data = path.read_bytes()
    path.write_bytes(seal((unseal(data) or unseal(data.splitlines(keepends=True)[0])) | {"format": FORMAT + 1}))
    with raises(rs.NewerFormat, FORMAT + 1):
        toy.train(tmp_path)


def test_a_run_is_never_overwritten(tmp_path, monkeypatch):
    toy.train_until(tmp_path, 2, run={"resume": False})
    before = contents(tmp_path)
    with raises("run_exists", "resume=True"):
        toy.train(tmp_path, run={"resume": False})
    assert contents(tmp_path) == before
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    toy.train(tmp_path, run={"resume": False})
    assert rs.read(tmp_path).starts[-1]["progress"]["step"] == 2


def test_a_url_that_went_through_pathlib_does_not_become_a_local_folder():
    with raises("url_through_pathlib"):
        rs.Run(Path("s3://bucket/run"))


def with_failing_storage(path, victim, code, failures, pattern=""):
    """From step 7 on, the victim's next `failures` attempts to open a file for writing fail."""
    set_constant(retry, "RETRY_PAUSES", (0.01, 0.01, 0.01))
    left = []

    def fail(event, args):
        if event == "open" and args[2] & os.O_WRONLY and left and left[0] and re.search(pattern, str(args[0])):
            left[0] -= 1
            raise OSError(code, os.strerror(code))

    sys.addaudithook(fail)
    with toy.open_run(path) as run:
        model, _ = run.prepare(toy.Net(), toy.adamw)
        run.track("own", torch.full((2,), run.rank))  # Makes every rank write.
        for step in run.steps(toy.loader(), epochs=3, micro_batches=2, save_every=2):
            for batch in step:
                step.backward(toy.loss(model, batch))
            step.update()
            if step.number == 7 and rank() == victim:
                left.append(failures)
    return left


FAULTS = {"one rank": (1, 0, errno.ENOSPC), "first of two": (2, 0, errno.EIO), "second of two": (2, 1, errno.ENOSPC)}
FILES = {"tensors": r"\.safetensors", "state": r"state\.g0|receipt", "manifest": "manifest|receipt"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "files"),
    cross(
        FAULTS,
        FILES,
        always=[
            ("one rank", "state"),
            ("first of two", "manifest"),
            ("second of two", "tensors"),
            ("second of two", "manifest"),
        ],
    ),
)
def test_a_passing_fault_is_retried_and_a_lasting_one_ends_all_ranks(tmp_path, fault, files):
    ranks, victim, code = FAULTS[fault]
    pattern = FILES[files]
    on_ranks(ranks, with_failing_storage, tmp_path / "unbroken", victim, code, 0)
    assert on_ranks(ranks, with_failing_storage, tmp_path / "passing", victim, code, 3, pattern)[victim] == [0]
    all_fail(
        ranks,
        ["save_failed", os.strerror(code)],
        with_failing_storage,
        tmp_path / "lasting",
        victim,
        code,
        1000,
        pattern,
    )
    assert rs.read(tmp_path / "lasting").status == "failed"
    on_ranks(ranks, with_failing_storage, tmp_path / "lasting", victim, code, 0)
    assert rs.read(tmp_path / "lasting").starts[-1]["progress"]["step"] >= 4
    assert toy.outcome(tmp_path / "passing") == toy.outcome(tmp_path / "lasting") == toy.outcome(tmp_path / "unbroken")


def with_no_room_for_a_while(path):
    """The kernel cuts the ledger's and the curves' writes short, in the middle of a line."""

    def before(run):
        limits = {2: next(path.glob("ledger/*")).stat().st_size + 50, 5: resource.RLIM_INFINITY}
        if run.progress.step in limits:
            resource.setrlimit(resource.RLIMIT_FSIZE, (limits[run.progress.step], resource.RLIM_INFINITY))

    toy.train(path, before=before)


@pytest.mark.slow
def test_the_ledger_catches_up_when_there_is_room_again(tmp_path, saved):
    on_ranks(1, with_no_room_for_a_while, tmp_path)
    assert toy.outcome(tmp_path) == saved[1]


def test_a_passing_read_error_costs_no_bundle(tmp_path, saved, monkeypatch):
    shutil.copytree(saved[0], tmp_path, dirs_exist_ok=True)
    monkeypatch.setattr(retry, "RETRY_PAUSES", (0, 0))
    opens, real = itertools.count(), Path.open

    def flaky(path, mode="r", *args, **kwargs):
        if mode == "rb" and path.name.startswith("model.") and next(opens) in (0, 2):
            raise OSError(errno.EIO, "Input/output error")
        return real(path, mode, *args, **kwargs)

    monkeypatch.setattr(Path, "open", flaky)
    toy.train(tmp_path)
    assert rs.read(tmp_path).starts[-1]["progress"]["step"] == 8 and next(opens) > 3
    assert toy.outcome(tmp_path) == saved[1]


def with_late_visibility(path, stop_at=None):
    """Like a network file system, this rank shows a file that another wrote only 0.3 s after first being asked."""
    asked, listdir, stat = {}, os.listdir, os.stat

    def is_hidden(file):
        theirs = (
            "-r1-" in str(file)
            if rank() == 0
            else "/bundles/step" in str(Path(file).parent) and "-r1-" not in str(file)
        )
        return theirs and time.monotonic() < asked.setdefault(str(file), time.monotonic()) + 0.3

    def late_stat(file, **options):
        return stat("/nowhere" if not isinstance(file, int) and is_hidden(file) else file, **options)

    os.listdir = lambda folder: [name for name in listdir(folder) if not is_hidden(Path(folder, name))]
    os.stat = late_stat
    with toy.open_run(path) as run:
        own = run.track("own", torch.full((2,), run.rank))
        for step in run.steps(toy.loader(), max_steps=4):
            own += 1
            if step.number == stop_at:
                run.preempt()
    return own.tolist()


@pytest.mark.slow
def test_late_visibility_is_waited_for(tmp_path):
    assert [error.code for error in attempt(2, with_late_visibility, tmp_path, 2)] == [75, 75]
    assert on_ranks(2, with_late_visibility, tmp_path) == [[4, 4], [5, 5]]
    assert [(start["progress"]["step"], start["notes"]) for start in rs.read(tmp_path).starts] == [(0, []), (2, [])]


def test_a_file_system_without_locks_fences_instead(tmp_path, saved, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    def take_over(run):
        if run.progress.step == 3 and len(rs.read(tmp_path).starts) == 1:
            assert rs.read(tmp_path).status == "running"
            toy.train(tmp_path)

    monkeypatch.setattr(fcntl, "flock", no_locks)
    with pytest.raises(rs.Fenced):
        toy.train(tmp_path, before=take_over)
    assert toy.outcome(tmp_path) == saved[1]
