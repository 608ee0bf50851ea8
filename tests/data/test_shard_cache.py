"""The cache of shards, reading ahead into it, and corpora on a real S3 server that is slow and fails."""

import collections
import os
import threading
import time

import pytest
import torch

import resumable as rs
from resumable.data.shards.cache import ShardCache
from resumable.data.shards.formats.byte_ranges import ByteRangeFormat
from tests.support import sources, toy
from tests.support.corpora import number_of, write_corpus
from tests.support.ranks import KILLED, attempt, die, on_ranks, wait_until

KEY = "0" * 32


def copies_in(folder):
    return list(folder.glob("*.shard"))


def test_the_cache_is_bounded_and_deletes_only_its_own(tmp_path):
    pattern, cache = write_corpus(tmp_path, "tar.gz", [3] * 12), tmp_path / "cache"
    cache.mkdir()
    (cache / "notes.shard").write_bytes(bytes(50_000))
    shards = rs.Shards(pattern, number_of, cache=cache, cache_bytes=20_000)
    loader = rs.Loader(shards, shards.sampler(2, window=2))
    assert sorted(number for batch in loader for number in batch.tolist()) == list(range(36))
    loader.close()
    assert 50_000 < sum(path.stat().st_size for path in copies_in(cache)) <= 70_000


def write_half_and_die(folder):
    ShardCache(folder, None).ensure(KEY, lambda file: (file.write(b"long and wrong"), file.flush(), die()))


def write_slowly(folder):
    def write(file):
        (folder / f"writer {os.getpid()}").touch()
        time.sleep(0.3)
        file.write(b"whole")

    return ShardCache(folder, None).ensure(KEY, write).read_bytes()


@pytest.mark.slow
def test_ranks_share_one_copy_that_a_kill_cannot_corrupt(tmp_path):
    assert attempt(1, write_half_and_die, tmp_path) == [KILLED]
    assert on_ranks(3, write_slowly, tmp_path) == [b"whole"] * 3
    assert len(list(tmp_path.glob("writer *"))) == 1 and not list(tmp_path.glob("*.draft"))


@pytest.fixture
def copied(monkeypatch):
    """The thread that has made each copy."""
    threads, real = [], ByteRangeFormat.copy
    monkeypatch.setattr(
        ByteRangeFormat, "copy", lambda *arguments: (real(*arguments), threads.append(threading.current_thread()))
    )
    return threads


def test_the_next_window_is_read_ahead_by_other_threads(tmp_path, copied):
    shards = rs.Shards(write_corpus(tmp_path, "tar.gz", [4] * 10), number_of, cache=tmp_path)
    batches = iter(rs.Loader(shards, shards.sampler(4, window=2)))
    next(batches)
    wait_until(lambda: len(copies_in(tmp_path)) == 4)
    assert sum(thread is not threading.current_thread() for thread in copied) >= 2
    collections.deque(batches)
    assert len(shards._open_shards) == 2


def test_a_resume_reads_only_the_shards_that_are_left(tmp_path, copied):
    pattern = write_corpus(tmp_path, "tar.gz", [2] * 13)

    def train(cache, **options):
        shards = rs.Shards(pattern, sources.decode, cache=tmp_path / cache)
        loader = rs.Loader(shards, shards.sampler(2, window=1))
        sources.train(tmp_path / "run", lambda done: loader, micro_batches=1, epochs=None, max_steps=11, **options)

    with toy.preempted():
        train("first", stop_at=9)
    train("second")
    assert 2 <= len(copies_in(tmp_path / "second")) <= 4  # Two steps, a look at the next, and one read ahead.


def test_a_fork_waits_for_a_thread_to_leave_its_locks(tmp_path, monkeypatch):
    lock, real = threading.Lock(), ByteRangeFormat.copy

    def copy(*arguments):
        with lock:
            time.sleep(0.2)
        real(*arguments)

    shards = rs.Shards(write_corpus(tmp_path, "tar.gz", [2]), number_of, cache=tmp_path)
    monkeypatch.setattr(ByteRangeFormat, "copy", copy)
    loader = rs.Loader(shards, batch_size=2)
    loader._loading._read_ahead.add(shards.preparations([0]))
    wait_until(lock.locked)
    if not (child := os.fork()):
        os._exit(lock.locked())
    assert os.waitpid(child, 0)[1] == 0


def test_a_validation_fetches_each_shard_once(tmp_path, copied):
    shards = rs.Shards(write_corpus(tmp_path, "tar.gz", [1] * 24), sources.decode, cache=tmp_path, cache_bytes=25_000)
    with toy.open_run(tmp_path / "run") as run:
        run.validate(torch.nn.Linear(1, 1), sources.loss, rs.Loader(shards, batch_size=1))
    assert len(copied) == 24
