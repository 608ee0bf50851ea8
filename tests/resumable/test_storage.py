"""Kills inside commits, damaged files, pruning and the lock."""

import errno
import itertools
import os
import shutil
import sys
import threading
import time
from pathlib import Path

import pytest
import torch

import resumable as rs
from resumable.bundle import tensorfile
from resumable.storage import FORMAT, seal, unseal
from tests.support import toy
from tests.support.ranks import KILLED, all_fail, attempt, die, on_ranks, rank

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
    for number in itertools.count():
        path = tmp_path / str(number)
        if attempt(1, die_at_write, path, number) != [KILLED]:
            break
        toy.train(path, **SHORT)
        assert toy.outcome(path) == toy.outcome(tmp_path / "unbroken"), number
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
    assert f"DAMAGED BUNDLE: {path}" in capsys.readouterr().err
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
    with pytest.raises(rs.DamagedBundle, match="no sound bundle"):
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
    ledger.write_bytes(ledger.read_bytes().replace(b'"step": 3,', b'"step": 4,'))
    toy.train(tmp_path)
    with pytest.warns(UserWarning, match="Line 4 of .* is damaged"):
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
    with pytest.raises(rs.NewerFormat, match="Upgrade resumable"):
        toy.train(tmp_path)


def test_a_run_is_never_overwritten(tmp_path, monkeypatch):
    toy.train_until(tmp_path, 2, run={"resume": False})
    before = contents(tmp_path)
    with pytest.raises(rs.ResumableError, match=r"holds a run already\. Pass resume=True"):
        toy.train(tmp_path, run={"resume": False})
    assert contents(tmp_path) == before
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    toy.train(tmp_path, run={"resume": False})
    assert rs.read(tmp_path).starts[-1]["progress"]["step"] == 2


def test_pruning_deletes_only_what_the_run_wrote(tmp_path):
    toy.train_until(tmp_path, 2)
    theirs = [tmp_path / "bundles" / name / "keep.txt" for name in ("step-00000002-start-1", "step-mine", "other")]
    for path in theirs:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    toy.train(tmp_path, save_every=1)
    assert all(list(path.parent.iterdir()) == [path] for path in theirs)
    assert len(list(tmp_path.glob("bundles/*/manifest.json"))) == len(rs.read(tmp_path).bundles) <= 3


def test_saving_goes_on_in_the_background_and_sees_none_of_the_later_steps(tmp_path, monkeypatch):
    expected = toy.train(tmp_path / "short", max_steps=3)
    reached, write = threading.Event(), tensorfile.write

    def late_write(*args):
        assert reached.wait(60)
        return write(*args)

    monkeypatch.setattr(tensorfile, "write", late_write)
    toy.train(tmp_path / "long", max_steps=6, save_every=3, before=lambda run: run.progress.step == 5 and reached.set())
    assert toy.same_bits(rs.read(tmp_path / "long").weights(3), expected)


def with_a_full_disk(path):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def fill(run):
        if run.progress.step == 7 and rank() == 0:
            tensorfile.write = full

    toy.train(path, save_every=2, before=fill)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_failed_save_ends_the_run_clearly_and_loses_no_bundle(tmp_path, ranks):
    all_fail(ranks, "No space left on device", with_a_full_disk, tmp_path / "run")
    assert rs.read(tmp_path / "run").status == "failed"
    for name in ("run", "unbroken"):
        on_ranks(ranks, toy.train, tmp_path / name)
    assert rs.read(tmp_path / "run").starts[-1]["progress"]["step"] >= 4
    assert toy.outcome(tmp_path / "run") == toy.outcome(tmp_path / "unbroken")


@pytest.mark.slow
def test_a_second_process_is_refused(tmp_path):
    def intrude(run):
        assert rs.read(tmp_path).status == "running"
        all_fail(2, "Another process is running", toy.train, tmp_path)

    toy.train(tmp_path, before=intrude, max_steps=1, micro_batches=1)
    assert len(rs.read(tmp_path).starts) == 1


def die_leaving_workers(path):
    toy.train(path, train=toy.loader(num_workers=2), before=lambda run: run.progress.step == 2 and die())


@pytest.mark.slow
def test_a_killed_process_leaves_no_lock_although_its_workers_linger(tmp_path):
    assert attempt(1, die_leaving_workers, tmp_path) == [KILLED]
    assert rs.read(tmp_path).status == "interrupted"


def test_a_live_run_can_be_read_while_it_prunes(tmp_path):
    toy.train_until(tmp_path, 1)
    options = {"save_every": 1, "keep_last": 1, "keep_best": 0, "epochs": 8}
    writer = threading.Thread(target=toy.train, args=(tmp_path,), kwargs=options)
    writer.start()
    while writer.is_alive():
        assert "head.weight" in rs.read(tmp_path).weights()
        steps = [step for step, _ in rs.read(tmp_path).history("train/loss")]
        assert steps == list(range(1, len(steps) + 1))
        time.sleep(0.001)
    assert rs.read(tmp_path).progress.step == 48


def peak_memory_by_step(path, steps):
    def peak():
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024

    peaks, empty = [], peak()
    with toy.open_run(path) as run:
        model, _ = run.prepare(torch.nn.Linear(3000, 3000), lambda model: torch.optim.Adam(model.parameters()))
        for step in run.steps(rs.Loader(torch.ones(100, 3000), batch_size=1), max_steps=steps, save_every=1):
            for batch in step:
                step.backward(model(batch).mean())
            step.update()
            peaks.append(peak() - empty)
    return peaks


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_is_flat_over_saves_and_resumes(tmp_path):
    (fresh,), (resumed,) = (on_ranks(1, peak_memory_by_step, tmp_path, steps) for steps in (10, 13))
    one_tensor = 3000 * 3000 * 4
    assert fresh[-1] - fresh[2] < one_tensor / 2
    assert resumed[-1] - fresh[-1] < one_tensor / 2
