"""Others' files stay, size limits are met before the first step, and unusual storage is usable."""

import errno
import os
import stat

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem

import resumable as rs
from resumable.history import ledger
from resumable.storage import retry
from resumable.storage.bundle import safetensors_file, writer
from tests.support import toy
from tests.support.command import invoke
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
    monkeypatch.setattr(safetensors_file, "_LARGEST_HEADER", 100)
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
