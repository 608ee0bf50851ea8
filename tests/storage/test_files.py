"""Write-then-rename and file locks, which everything else that is stored builds on."""

import errno
import fcntl
import gc
import os
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from resumable.storage.bundle.tensor_file import tensor_bytes
from resumable.storage.file_locks import hold_shared_lock, is_locked, try_lock
from resumable.storage.files import write_atomically, writing_together


def test_many_writers_may_write_the_same_file_at_once(tmp_path, monkeypatch):
    all_have_written = threading.Barrier(3, timeout=30)
    monkeypatch.setattr(os, "fsync", lambda descriptor: all_have_written.wait())
    versions = [bytes([number]) * 1000 * number for number in (1, 2, 3)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda data: write_atomically(tmp_path / "index", data, many_writers=True), versions))
    assert os.listdir(tmp_path) == ["index"]
    assert (tmp_path / "index").read_bytes() in versions


def test_one_of_many_writers_leaves_nothing_behind_when_it_fails(tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, "full")

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError):
        write_atomically(tmp_path / "index", b"data", many_writers=True)
    assert os.listdir(tmp_path) == []


def test_files_that_are_written_together_change_only_if_all_were_written(tmp_path):
    (tmp_path / "a").write_bytes(b"old")
    with pytest.raises(OSError), writing_together(tmp_path, ["a", "inner/b"]) as drafts:
        drafts["a"].write_bytes(b"new")
        raise OSError(errno.ENOSPC, "full")
    assert os.listdir(tmp_path) == ["a"]
    assert (tmp_path / "a").read_bytes() == b"old"

    with writing_together(tmp_path, ["a", "inner/b"]) as drafts:
        for draft in drafts.values():
            draft.write_bytes(b"new")
    assert sorted(os.listdir(tmp_path)) == ["a", "inner"]
    assert (tmp_path / "a").read_bytes() == (tmp_path / "inner/b").read_bytes() == b"new"


def test_a_lock_shows_until_its_file_is_closed(tmp_path):
    path = tmp_path / "log"
    assert is_locked(path) is None
    with path.open("a+b") as file:
        hold_shared_lock(file)
        assert is_locked(path, count_shared=True) is True
        assert is_locked(path) is False
        assert try_lock(file.fileno(), shared=False)
        assert is_locked(path) is True
    assert is_locked(path, count_shared=True) is False


def test_a_file_system_without_locks_gives_no_answer(tmp_path, monkeypatch):
    def refuse(file, mode):
        raise OSError(errno.ENOSYS, "no locks")

    monkeypatch.setattr(fcntl, "flock", refuse)
    with (tmp_path / "log").open("a+b") as file:
        hold_shared_lock(file)
        assert is_locked(tmp_path / "log", count_shared=True) is None


def test_a_tensors_bytes_keep_it_alive_for_just_as_long_as_they_are_held():
    tensor = torch.arange(6, dtype=torch.uint8).view(2, 3)
    assert bytes(tensor_bytes(tensor.T)) == bytes([0, 3, 1, 4, 2, 5])
    reference = weakref.ref(tensor)
    gc.disable()  # Saves run without the collector, and must not pile up copies.
    try:
        view = tensor_bytes(tensor)
        del tensor
        assert reference() is not None
        del view
        assert reference() is None
    finally:
        gc.enable()
