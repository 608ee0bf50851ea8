import multiprocessing
import os
import random
import signal
import time

import numpy as np
import pytest
import torch

import resumable as rs
from resumable.data import forked_call
from resumable.data.fingerprint import fingerprint
from resumable.data.workers import BatchRequest
from resumable.distributed.signals import ENDING

REQUEST = BatchRequest(3, "valid", 0, 0, 0, [1, 2])


class Computed:
    """Each sample is `read(self, index)`."""

    def __init__(self, read):
        self.read = read
        self.epoch = 0
        self.file = None

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.read(self, index)

    def set_epoch(self, epoch):
        self.epoch = epoch


def nothing():
    pass


def loader_of(read, **options):
    return rs.Loader(Computed(read), batch_size=2, **options)


def fingerprint_here(loader):
    (loaded,) = loader.load([REQUEST])
    return fingerprint(loaded.batch)


@pytest.mark.parametrize("workers", [0, 1])
def test_it_is_the_fingerprint_of_the_batch_at_that_epoch(workers):
    loader = loader_of(lambda data, index: torch.rand(2) + random.random() + data.epoch, num_workers=workers)
    found = loader.fingerprint_elsewhere(lambda: REQUEST, lambda: loader.tell_epoch(5))
    assert (loader.epoch, loader.dataset.epoch) == (None, 0)
    assert found != fingerprint_here(loader)
    loader.tell_epoch(5)
    assert found == fingerprint_here(loader)


def test_shards_are_read_too(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"id": 0}\n{"id": 1}\n{"id": 2}\n')
    loader = rs.Loader(rs.Shards([tmp_path / "a.jsonl"]), batch_size=2)
    assert loader.fingerprint_elsewhere(lambda: REQUEST, nothing) == fingerprint({"id": torch.tensor([1, 2])})


def test_the_workers_init_function_is_called():
    loader = loader_of(lambda data, index: data.epoch, num_workers=1, worker_init_fn=lambda _: loader.tell_epoch(9))
    assert loader.fingerprint_elsewhere(lambda: REQUEST, nothing) == fingerprint(torch.tensor([9, 9]))


def test_a_lazy_file_stays_closed_and_the_generators_stay_as_they_are(tmp_path):
    (tmp_path / "data").write_bytes(bytes(range(4)))

    def read(data, index):
        data.file = data.file or (tmp_path / "data").open("rb")
        data.file.seek(index)
        return data.file.read(1)[0]

    def generators():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    loader = loader_of(read)
    before = generators()
    assert loader.fingerprint_elsewhere(lambda: REQUEST, nothing) == fingerprint(torch.tensor([1, 2]))
    assert loader.dataset.file is None
    assert generators() == before


def test_an_open_file_keeps_its_position(tmp_path):
    (tmp_path / "data").write_bytes(bytes(range(4)))
    with (tmp_path / "data").open("rb", buffering=0) as file:

        def read(data, index):
            file.seek(index)
            return file.read(1)[0]

        assert loader_of(read).fingerprint_elsewhere(lambda: REQUEST, nothing) == fingerprint(torch.tensor([1, 2]))
        assert file.tell() == 0


def test_signals_to_the_job_do_not_end_the_child():
    def signal_self():
        for number in ENDING:
            os.kill(os.getpid(), number)

    mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    found = loader_of(lambda data, index: index).fingerprint_elsewhere(lambda: REQUEST, signal_self)
    assert found == fingerprint(torch.tensor([1, 2]))
    assert signal.pthread_sigmask(signal.SIG_BLOCK, ()) == mask


@pytest.mark.parametrize(
    "read",
    [
        lambda data, index: 1 / 0,
        lambda data, index: os.kill(os.getpid(), signal.SIGKILL),
        lambda data, index: random.SystemRandom().random(),
    ],
    ids=["raises", "crashes", "never the same twice"],
)
def test_a_batch_that_says_nothing_gives_none_at_once(read, capfd):
    began = time.monotonic()
    assert loader_of(read).fingerprint_elsewhere(lambda: REQUEST, nothing) is None
    assert time.monotonic() - began < 30
    assert capfd.readouterr().err == ""


def test_a_child_that_hangs_is_ended(monkeypatch):
    monkeypatch.setattr(forked_call, "_ANSWER_SECONDS", 0.2)
    children = set(multiprocessing.active_children())
    assert loader_of(lambda data, index: time.sleep(600)).fingerprint_elsewhere(lambda: REQUEST, nothing) is None
    assert set(multiprocessing.active_children()) <= children
