"""Others' files stay, kept bundles stay, and what is missing is never passed off as whole."""

import errno
import os
import random
import shutil
import stat

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem

import resumable as rs
from resumable.history import ledger
from resumable.storage import retry
from resumable.storage.bundle import tensor_file, writer
from tests.study.support import invoke
from tests.support import toy
from tests.support.errors import raises

FOREIGN = [
    "run.json",
    "notes.txt",
    "tensorboard/events.out.tfevents.1700000000.node.1",
    "tensorboard/lightning.start-1.log",
    "ledger/notes.txt",
    "ledger/start-0001.txt",
    "bundles/results.g1.json",
    "bundles/shared/base.g0.safetensors",
    "claims/insurance.pdf",
]


def plant(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f'"{name}"')
    return lambda: all((folder / name).read_text() == f'"{name}"' for name in names)


def test_forking_and_training_leave_a_folders_other_files_alone(tmp_path):
    are_intact = plant(tmp_path / "child", FOREIGN)
    toy.train_until(tmp_path / "parent", 3)
    rs.fork(tmp_path / "parent", tmp_path / "child")
    for name in "parent", "child":
        toy.train(tmp_path / name, save_every=2)
    assert are_intact()
    assert toy.outcome(tmp_path / "child") == toy.outcome(tmp_path / "parent")


def test_a_lone_bundle_replaces_only_a_bundle(tmp_path):
    are_intact = plant(tmp_path, ["a/results.g1.json", "a/model.g0.safetensors", "b/manifest.json"])
    for value in 1, 2:
        rs.bundle.save(tmp_path / "a", {"value": torch.tensor(value)})
    assert rs.bundle.load(tmp_path / "a")["value"] == 2
    with raises("foreign_file", "manifest.json"):
        rs.bundle.save(tmp_path / "b", {})
    assert are_intact()


def steps_kept(path):
    return [int(name.split("-")[1]) for name in rs.read(path).bundles]


def test_a_resume_keeps_the_runs_own_retention_until_it_names_another(tmp_path):
    options = {"save_every": 1, "valid": None}
    toy.train(tmp_path, max_steps=6, keep_last=5, **options)
    toy.train(tmp_path, max_steps=7, **options)
    assert steps_kept(tmp_path) == [3, 4, 5, 6, 7]
    with pytest.raises(ZeroDivisionError):  # A start that saves nothing still says what is wanted.
        toy.train(tmp_path, max_steps=9, keep_last=6, before=lambda run: 1 / 0, **options)
    toy.train(tmp_path, max_steps=9, **options)
    assert steps_kept(tmp_path) == [4, 5, 6, 7, 8, 9]
    toy.train(tmp_path, max_steps=10, keep_last=1, **options)
    assert steps_kept(tmp_path) == [10]


def worsening(model, batch):
    """The first validation is the best."""
    output = toy.loss(model, batch)
    return output if model.training else model.norm.num_batches_tracked.float()


def test_the_last_bundles_do_not_include_an_old_best_one(tmp_path):
    toy.train(tmp_path / "gap", loss=worsening, save_every=6, epochs=4)
    assert steps_kept(tmp_path / "gap") == [6, 18, 24]
    assert rs.read(tmp_path / "gap").choose(2, "last") == [18, 24]
    with raises("too_few_checkpoints", "keep_last", 2, 3):
        rs.read(tmp_path / "gap").choose(3, "last")
    toy.train(tmp_path / "gap", loss=worsening, save_every=6, epochs=5, keep_last=4)
    with raises("too_few_checkpoints", 3, 4):
        rs.read(tmp_path / "gap").choose(4, "last")
    toy.train(tmp_path / "no gap", loss=worsening, save_every=6, epochs=3)
    assert rs.read(tmp_path / "no gap").choose(3, "last") == [6, 12, 18]


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    """A fork with two more starts, of which one has left a note."""
    folder = tmp_path_factory.mktemp("sound")
    toy.train_until(folder / "parent", 3)
    rs.fork(folder / "parent", folder / "run")
    toy.train_until(folder / "run", 8)
    toy.train(folder / "run", save_every=5)
    ledger.add_note(folder / "run", 2, "a note")
    return folder / "run"


def needed_files(run):
    found = [*run.glob("bundles/**/*"), *run.glob("ledger/*"), run / "fork.json"]
    return sorted(path for path in found if path.is_file())


def test_verify_finds_damage_to_every_file_that_a_run_depends_on(tmp_path, sound):
    shutil.copytree(sound, run := tmp_path / "run")
    assert invoke("verify", run).exit_code == 0
    for path in needed_files(run):
        data = path.read_bytes()
        path.write_bytes(data[:40] + bytes([data[40] ^ 1]) + data[41:])
        assert invoke("verify", run).exit_code == 1, path
        if path.name not in ("fork.json", "start-0002.note.json"):  # A run is whole without these.
            path.unlink()
            assert invoke("verify", run).exit_code == 1, path
        path.write_bytes(data)
    shutil.rmtree(run / "bundles")
    assert invoke("verify", run).exit_code == 1


@pytest.mark.parametrize("harm", ["manifest.json", "model.*", "."])
@pytest.mark.parametrize("which", ["last", "best"])
def test_a_reader_never_gets_other_weights_than_it_asked_for(tmp_path, sound, which, harm):
    shutil.copytree(sound, run := tmp_path / "run")
    view = rs.read(run)
    (folder,) = run.glob(f"bundles/step-{view.info(which)['step']:08d}-*")
    shutil.rmtree(folder) if harm == "." else next(folder.glob(harm)).unlink()
    for read in view.weights, view.digest, lambda which: invoke("export", run, tmp_path / "out", "--which", which):
        with raises(rs.DamagedBundle, which):
            read(which)
    with pytest.raises(rs.DamagedBundle):
        rs.fork(run, tmp_path / "fork", which)
    assert not (tmp_path / "out").exists() and view.weights(15)


def test_the_weights_that_a_break_left_are_missed_too(tmp_path):
    with toy.open_run(tmp_path) as run:
        model, _ = run.prepare(toy.Net(), toy.adamw)
        for step in run.steps(toy.loader(), save_every=2):
            for batch in step:
                step.backward(toy.loss(model, batch))
            step.update()
            if step.number == 3:
                break
    shutil.rmtree(next(tmp_path.glob("bundles/*-weights")))
    with pytest.raises(rs.DamagedBundle):
        rs.read(tmp_path).weights()
    assert invoke("verify", tmp_path).exit_code == 1


@pytest.mark.slow
def test_commands_that_read_tensors_give_a_result_or_an_error_on_any_damage(tmp_path, sound):
    for seed in range(25):
        draw = random.Random(seed)
        shutil.copytree(sound, run := tmp_path / f"run-{seed}")
        records = [path for path in needed_files(run) if path.suffix != ".safetensors"]
        for path in draw.sample(records, draw.randint(1, 3)):
            data = path.read_bytes()
            path.unlink()  # It may be a link.
            if cut := draw.choice([None, b"x" + data, data[: len(data) // 2], b"\n"]):
                path.write_bytes(cut)
        if seed % 5 == 0:
            shutil.rmtree(run / draw.choice(["ledger", "bundles"]))
        out = tmp_path / f"out-{seed}"
        for words in [
            ["verify", run],
            ["export", run, out, "--force"],
            ["export", run, out, "--force", "--average=2"],
            ["export", run, out, "--force", "--average=2", "--which=last"],
            ["export", run, tmp_path / "folder", "--hugging-face"],
            ["fork", run, tmp_path / f"fork-{seed}"],
            ["fork", run, tmp_path / f"best-{seed}", "--at=best"],
        ]:
            try:
                assert invoke(*words).output
            except rs.ResumableError as error:
                assert str(error)


@pytest.mark.parametrize(
    ("module", "limit", "culprit"),
    [(ledger, "_LONGEST_LINE", "settings"), (writer, "LARGEST_JSON", "Python")],
)
def test_what_readers_would_refuse_for_its_size_is_refused_before_the_first_step(
    tmp_path, monkeypatch, module, limit, culprit
):
    monkeypatch.setattr(module, limit, 100_000)
    with raises("too_large", culprit), toy.open_run(tmp_path, config={"a": "x" * 100_000}) as run:
        run.track("vocabulary", ["y" * 100_000])
        run.steps(toy.loader())
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["lock"]


def test_a_long_error_or_header_never_makes_a_run_unreadable(tmp_path, monkeypatch):
    monkeypatch.setattr(ledger, "_LONGEST_LINE", 100_000)

    def fail(run):
        raise ValueError("x" * 200_000)

    with pytest.raises(ValueError):
        toy.train(tmp_path, before=fail)
    assert rs.read(tmp_path).status == "failed"
    monkeypatch.setattr(tensor_file, "_LARGEST_HEADER", 100)
    with raises("too_large", "tensors"):
        rs.bundle.save(tmp_path / "bundle", {"x" * 100: torch.ones(1)})


@pytest.mark.parametrize("code", [errno.EINVAL, errno.ENOTSUP])
def test_a_file_system_that_cannot_sync_a_folder_is_usable(tmp_path, monkeypatch, code):
    fsync = os.fsync

    def files_only(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(code, os.strerror(code))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", files_only)
    toy.train(tmp_path / "run", max_steps=2)
    assert invoke("verify", tmp_path / "run").exit_code == 0


class ServiceUnavailable(Exception):
    """Like gcsfs's HttpError and Azure's errors, it is no OSError."""


@pytest.mark.parametrize(("error", "is_retried"), [(ServiceUnavailable, True), (TypeError, False)])
def test_any_stores_own_errors_are_retried(tmp_path, monkeypatch, error, is_retried):
    failures, real = [], MemoryFileSystem._open

    def flaky(self, path, mode="rb", *args, **options):
        if "w" in mode and "/bundles/" in path and failures:
            raise failures.pop()
        return real(self, path, mode, *args, **options)

    monkeypatch.setattr(MemoryFileSystem, "_open", flaky)
    monkeypatch.setattr(retry, "RETRY_PAUSES", (0, 0, 0))
    url, options = f"memory://{tmp_path.name}/run", {"max_steps": 3}
    failures += [error(), error()]
    try:
        if is_retried:
            toy.train(url, **options)
            toy.train(tmp_path, **options)
            assert not failures and toy.outcome(url) == toy.outcome(tmp_path)
        else:
            with pytest.raises(error):
                toy.train(url, **options)
    finally:
        fsspec.filesystem("memory").rm(url, recursive=True)
