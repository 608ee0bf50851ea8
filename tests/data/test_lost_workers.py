"""A loader worker that dies or gets stuck is replaced, a failed read is tried again, and the bits stay the same."""

import contextlib
import errno
import multiprocessing
import os
import signal
import time

import pytest
import torch
from torch.utils import data

import resumable as rs
from resumable.data import pulse, rereading
from resumable.data.pool import patience
from resumable.data.pool.worker import Worker
from resumable.data.streams.lanes import Lanes
from resumable.data.streams.records import StreamLayout
from tests.data import faults
from tests.data.faults import Fault, Numbers, NumbersInBulk, fail, freeze, hang, kill, no_fault, notes_of, segfault
from tests.support import protected, sources, toy
from tests.support.cases import exhaustive, slow
from tests.support.errors import raises, shows
from tests.support.ranks import is_alive, on_ranks, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:Loader worker", "ignore:.*A later attempt has worked")


@pytest.fixture(autouse=True)
def _no_process_is_left():
    before = set(multiprocessing.active_children())
    yield
    assert set(multiprocessing.active_children()) <= before


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(patience, "LEAST_SECONDS", 0.2)


def children(name):
    return [child.pid for child in multiprocessing.active_children() if child.name == name]


def kill_and_wait(process_ids):
    assert process_ids
    for each in process_ids:
        os.kill(each, signal.SIGKILL)
    wait_until(lambda: not any(map(is_alive, process_ids)))


def striking(stream, fault):
    class Striking(stream):
        def __iter__(self):
            for sample in super().__iter__():
                fault(sample["id"])
                yield sample

    return Striking()


LOADERS = {
    "indexed": lambda files, fault: rs.Loader(Numbers(fault), batch_size=2, num_workers=2),
    "persistent": lambda files, fault: data.DataLoader(Numbers(fault), 2, True, num_workers=2, persistent_workers=True),
    "pinned": lambda files, fault: rs.Loader(Numbers(fault), batch_size=2, num_workers=2, pin_memory=True),
    "spawned": lambda files, fault: data.DataLoader(Numbers(fault), 2, num_workers=1, multiprocessing_context="spawn"),
    "shards": lambda files, fault: rs.Loader(faults.shards(files, fault), batch_size=2, num_workers=2),
    "stream": lambda files, fault: data.DataLoader(striking(sources.Sharing, fault), 2, num_workers=2),
    "persistent stream": lambda files, fault: rs.Loader(
        striking(sources.Counting, fault), batch_size=2, num_workers=1, persistent_workers=True
    ),
}


def with_and_without(folder, files, kind, fault):
    faults.train(folder / "unbroken", LOADERS[kind](files, no_fault))
    faults.train(folder / "struck", LOADERS[kind](files, fault))


@pytest.mark.parametrize(
    ("kind", "act", "ranks"),
    [
        ("indexed", kill, 1),
        ("persistent", segfault, 1),
        ("shards", kill, 1),
        ("stream", kill, 1),
        ("stream", fail, 1),
        ("persistent stream", kill, 1),
        pytest.param("pinned", kill, 1, marks=pytest.mark.accelerator),
        slow("indexed", kill, 2),
        exhaustive("stream", segfault, 2),
        exhaustive("shards", kill, 2),
        exhaustive("spawned", kill, 1),
    ],
)
def test_a_dead_worker_is_replaced_and_the_bits_stay(tmp_path, files, kind, act, ranks):
    fault = Fault(tmp_path, act, samples=[4, 13, 22])
    if ranks > 1:
        on_ranks(ranks, with_and_without, tmp_path, files, kind, fault)
    else:
        with_and_without(tmp_path, files, kind, fault)
    assert toy.outcome(tmp_path / "struck") == toy.outcome(tmp_path / "unbroken")
    notes = notes_of(tmp_path / "struck")
    assert fault.strikes == 3 and "replaced" in notes and "replaced" not in notes_of(tmp_path / "unbroken")
    assert shows(notes, {kill: "SIGKILL", segfault: "SIGSEGV", fail: "truncated file"}[act])
    assert ranks == 1 or shows(notes, "rank 1")


def test_a_validation_and_a_protected_script_get_past_a_dead_worker(tmp_path, files):
    results = []
    for name in "unbroken", "struck":
        samples = [5, 17] if name == "struck" else []
        valid = LOADERS["indexed"](files, Fault(tmp_path / "v", kill, samples))
        faults.train(tmp_path / name, rs.Loader(Numbers(), batch_size=7), valid, epochs=1)
        loader = data.DataLoader(Numbers(Fault(tmp_path / "p", kill, samples)), 4, True, num_workers=2)
        results.append(protected.launch(faults.protected_script, tmp_path / f"protected {name}", loader))
    assert toy.outcome(tmp_path / "struck") == toy.outcome(tmp_path / "unbroken")
    assert protected.same(*results)
    assert "replaced" in notes_of(tmp_path / "struck") and "replaced" in notes_of(tmp_path / "protected struck")


def values(batches):
    return torch.cat([batch["x"] for batch in batches]).tolist()


def in_order(dataset, **options):
    return rs.Loader(dataset, **{"batch_size": 2, "shuffle": False, "num_workers": 2} | options)


def test_a_workers_death_raises_nothing_in_the_training_code_and_costs_little_time():
    list(data.DataLoader([0], num_workers=1))  # This installs torch's SIGCHLD handler.
    batches = iter(in_order(Numbers()))
    seen = [next(batches)]
    kill_and_wait(children("resumable-worker"))
    began = time.monotonic()
    with pytest.warns(UserWarning, match="SIGKILL"):
        seen += batches
    assert time.monotonic() - began < 3  # torch would not even have noticed.
    assert values(seen) == values(in_order(Numbers(), num_workers=0))


def test_a_replacement_has_the_data_set_as_the_first_worker_got_it(tmp_path):
    dataset = Numbers(Fault(tmp_path, kill, [14, 21]))
    seen = []
    for batch in in_order(dataset):
        seen.append(batch)
        dataset.scale[0] += 1
    assert dataset.fault.strikes == 2 and values(seen) == values(in_order(Numbers(), num_workers=0))


def test_without_that_copy_it_is_an_error(tmp_path):
    batches = iter(in_order(Numbers(Fault(tmp_path, kill, [21]))))
    next(batches)
    kill_and_wait(children("resumable-spare"))
    with raises("worker_lost", 21, "SIGKILL"):
        list(batches)


@pytest.mark.exhaustive
def test_a_spawned_worker_is_not_replaced_once_the_data_set_has_changed(tmp_path):
    dataset = Numbers(Fault(tmp_path, kill, [21]))
    with raises("worker_lost", "changed", "fork"):
        for _ in in_order(dataset, num_workers=1, multiprocessing_context="spawn"):
            dataset.scale[0] += 1


def test_a_replacement_reads_an_open_file_from_where_the_first_worker_did(tmp_path):
    (tmp_path / "bytes").write_bytes(bytes(range(30)))
    fault = Fault(tmp_path, kill, [17])
    with open(tmp_path / "bytes", "rb", buffering=0) as file:
        file.read(2)

        def numbers():
            while byte := file.read(1):
                fault(byte[0])
                yield byte[0]

        assert torch.cat(list(rs.Loader(numbers, batch_size=4, num_workers=1))).tolist() == list(range(2, 30))
    assert fault.strikes == 1


class Counted(data.IterableDataset):
    """It knows its place, and logs each read. With `forgets`, its state leaves out its running total."""

    def __init__(self, fault, log, forgets):
        self.fault, self.log, self.forgets = fault, log, forgets
        self.done, self.total = 0, 0

    def state_dict(self):
        return {"done": self.done} if self.forgets else {"done": self.done, "total": self.total}

    def load_state_dict(self, state):
        vars(self).update(state)

    def __iter__(self):
        for number in range(self.done, 400):
            with self.log.open("a") as log:
                log.write(".")
            self.fault(number)
            self.done, self.total = number + 1, self.total + number
            yield self.total


@pytest.mark.parametrize("forgets", [False, True])
def test_a_streams_own_state_spares_the_way_back_only_if_it_is_complete(tmp_path, forgets):
    stream = Counted(Fault(tmp_path, kill, [350]), tmp_path / "log", forgets)
    totals = torch.cat(list(rs.Loader(stream, batch_size=16, num_workers=1)))
    assert totals.tolist() == torch.arange(400).cumsum(0).tolist()
    assert (len(stream.log.read_text()) > 700) == forgets


def test_large_batches_survive_their_worker(tmp_path):
    def collate(samples):
        number = samples[0]["id"]
        return [torch.full((40_000,), number) for _ in range(260 if number == 4 else 1)], "text" * 100_000

    batches = list(in_order(Numbers(Fault(tmp_path, kill, [8, 18])), collate_fn=collate))
    assert [tensors[-1].unique().item() for tensors, _ in batches] == list(range(0, 26, 2))
    assert all(tensors[0].is_shared() and len(text) == 400_000 for tensors, text in batches)


@pytest.mark.parametrize(
    ("kind", "act"),
    [("indexed", hang), ("stream", freeze), exhaustive("shards", freeze), exhaustive("persistent", hang)],
)
def test_a_stuck_worker_is_replaced(tmp_path, files, impatient, kind, act):
    unbroken = list(rs.Loader(LOADERS[kind](files, no_fault).dataset, batch_size=2, num_workers=2))
    fault = Fault(tmp_path, act, [unbroken[7]["id"][0].item()])
    with pytest.warns(UserWarning, match="stuck"):
        struck = list(rs.Loader(LOADERS[kind](files, fault).dataset, batch_size=2, num_workers=2))
    assert values(struck) == values(unbroken)


def test_a_first_batch_is_watched_from_its_second_sample_on(tmp_path, impatient):
    """After a resume, the sample that has stopped the run is in the first batch."""
    with pytest.warns(UserWarning, match="stuck"):
        assert values(in_order(Numbers(Fault(tmp_path, hang, [1])))) == values(in_order(Numbers(), num_workers=0))


def test_the_timeout_sets_the_patience_which_grows_until_a_slow_batch_gets_through(tmp_path):
    fault = Fault(tmp_path, lambda: time.sleep(0.5), [12], times=None)
    assert values(in_order(Numbers(fault), timeout=0.2)) == values(in_order(Numbers(), num_workers=0))
    assert fault.strikes in (2, 3)


def download(folder):
    for _ in range(10):
        (folder / "download").write_bytes(bytes(100_000))
        time.sleep(0.05)


def wait_for_a_shard(folder):
    with pulse.taking_long():
        time.sleep(0.5)


@pytest.mark.parametrize(
    ("sample", "act"), [(0, lambda folder: time.sleep(0.5)), (12, download), (12, wait_for_a_shard)]
)
def test_a_first_batch_or_a_download_is_not_taken_for_stuck(tmp_path, impatient, sample, act):
    fault = Fault(tmp_path, lambda: act(tmp_path), [sample], times=None)
    list(in_order(Numbers(fault)))
    assert fault.strikes == 1


@pytest.mark.slow
def test_nor_is_a_stream_that_catches_up(tmp_path, impatient):
    fault = Fault(tmp_path, kill, [39])

    def slowly():
        for number in range(40):
            time.sleep(0.02)
            fault(number)
            yield number

    with pytest.warns(UserWarning) as told:
        assert torch.cat(list(rs.Loader(slowly, batch_size=1, num_workers=1))).tolist() == list(range(40))
    assert len(told) == 1


def test_the_patience_follows_the_longest_batch_but_not_the_first():
    learnt = patience.Patience(timeout=0)
    learnt.learn(300, is_first=True)
    assert learnt.seconds(is_starting=False, losses=0) == patience.LEAST_SECONDS
    learnt.learn(4, is_first=False)
    assert learnt.seconds(is_starting=False, losses=0) == 40
    assert learnt.seconds(is_starting=True, losses=2) > learnt.seconds(is_starting=True, losses=1) > 300


@pytest.mark.parametrize(
    ("dataset", "act", "cause"),
    [(Numbers, segfault, "SIGSEGV"), (NumbersInBulk, kill, "SIGKILL"), slow(Numbers, hang, "timeout=")],
)
def test_a_sample_that_costs_worker_after_worker_is_named(tmp_path, dataset, act, cause):
    fault = Fault(tmp_path, act, [13], times=None)
    with raises(rs.SampleError, "Sample 13", cause):
        list(in_order(dataset(fault), timeout=0.1 if act is hang else 0))
    assert fault.strikes == patience.ATTEMPTS


def test_a_stream_that_costs_worker_after_worker_names_the_batch(tmp_path):
    with raises(rs.SampleError, "batch 3", "SIGKILL"):
        list(rs.Loader(Counted(Fault(tmp_path, kill, [9], None), tmp_path / "log", False), batch_size=4, num_workers=1))


class Interrupt(BaseException):
    pass


@pytest.mark.parametrize("is_persistent", [False, exhaustive(True)])
def test_the_wait_for_a_stuck_worker_can_be_interrupted_and_leaves_no_process(tmp_path, is_persistent):
    def interrupt(number, frame):
        raise Interrupt

    def freeze_and_tell():
        (tmp_path / "worker").write_text(str(os.getpid()))
        time.sleep(0.2)  # Until this batch is the one that is waited for.
        os.kill(this_process, signal.SIGVTALRM)
        freeze()

    this_process = os.getpid()
    first, second = Fault(tmp_path / "1", kill, [0]), Fault(tmp_path / "2", freeze_and_tell, [20])
    dataset = Numbers(lambda number: (first(number), second(number)))  # So it is a replacement that freezes.
    earlier = signal.signal(signal.SIGVTALRM, interrupt)
    began = time.monotonic()
    try:
        with pytest.raises(Interrupt):
            list(in_order(dataset, persistent_workers=is_persistent))
    finally:
        signal.signal(signal.SIGVTALRM, earlier)
    assert time.monotonic() - began < 4 and not is_alive((tmp_path / "worker").read_text())


def test_a_stream_whose_wait_was_interrupted_does_not_wait_again(tmp_path, monkeypatch):
    def interrupt(worker):
        raise Interrupt

    stream = in_order(Counted(Fault(tmp_path, hang, [2]), tmp_path / "log", False), num_workers=1).stream()
    lanes = Lanes(stream, StreamLayout(1, "stream", common_reads=0), (0,), rank=0, ranks=1)
    lanes.take(1)
    with monkeypatch.context() as patch, pytest.raises(Interrupt):
        patch.setattr(Worker, "answer", interrupt)
        lanes.take(1)
    assert lanes.peek().failure and lanes.places[0].reads == ((2, 1),)


def test_persistent_workers_serve_the_pass_after_one_that_was_left():
    class Where(Numbers):
        def __getitem__(self, index):
            return index, os.getpid()

    with contextlib.closing(in_order(Where(), persistent_workers=True, sampler=range(26), shuffle=None)) as loader:
        _, first_worker = next(iter(loader))
        indices, workers = map(torch.cat, zip(*loader, strict=True))
    assert indices.tolist() == list(range(26)) and workers[0] == first_worker[0]


def test_an_error_of_worker_init_fn_is_raised_as_it_is():
    with pytest.raises(ZeroDivisionError):
        list(in_order(Numbers(), worker_init_fn=lambda worker: 1 / 0))


@pytest.mark.parametrize("dataset", [Numbers, NumbersInBulk])
def test_a_failed_read_is_tried_again_under_the_same_keys(tmp_path, dataset):
    fault = Fault(tmp_path, fail, range(0, 26, 2), times=2)
    faults.train(tmp_path / "unbroken", rs.Loader(dataset(), batch_size=3))
    faults.train(tmp_path / "struck", rs.Loader(dataset(fault), batch_size=3))
    assert fault.strikes == 26 and toy.outcome(tmp_path / "struck") == toy.outcome(tmp_path / "unbroken")
    notes = notes_of(tmp_path / "struck")
    assert notes.count("truncated file") == 5 and "In all" in notes


def test_also_where_a_batch_has_one_key_for_all_its_samples(tmp_path):
    results = [
        protected.launch(faults.protected_script, tmp_path / name, data.DataLoader(Numbers(fault), 8, True))
        for name, fault in [("unbroken", no_fault), ("struck", Fault(tmp_path, fail, range(0, 26, 2), times=3))]
    ]
    assert protected.same(*results)


@pytest.mark.parametrize(
    ("error", "pauses"), [(OSError(errno.ESTALE, "stale"), True), (ConnectionResetError(), True), (KeyError(), False)]
)
def test_only_an_error_that_may_pass_is_waited_for(monkeypatch, error, pauses):
    def always(number):
        raise error

    waits = []
    monkeypatch.setattr(rereading, "wait", waits.append)
    with raises(rs.SampleError, "Sample 0", type(error).__name__):
        list(in_order(Numbers(always), num_workers=0))
    assert len(waits) == 3 and all(waits) == pauses
