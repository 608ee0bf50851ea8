"""`max_bad_samples`: samples that cannot be read are left out, and a later start leaves out the same."""

import subprocess
import sys
import uuid

import pytest
from torch import nn
from torch.utils import data

import resumable as rs
from resumable.history import bad_samples
from resumable.storage.folder_lock import acquire
from resumable.storage.secrets import Redactor
from tests.data import faults
from tests.data.faults import Fault, Numbers, NumbersInBulk, fail, no_fault, notes_of, segfault
from tests.support import protected, servers, sources, toy
from tests.support.cases import exhaustive, slow
from tests.support.errors import assert_error, raises, shows
from tests.support.ranks import attempt, on_ranks

BAD = [3, 4, 5, 20]  # In order and in pairs, one micro-batch has only bad samples.
GOOD = [index for index in sources.EVERY_SAMPLE if index not in BAD]


class Broken:
    def __init__(self, samples=BAD):
        self.samples = samples

    def __call__(self, number):
        if number in self.samples:
            fail()


def in_pairs(fault=no_fault, **options):
    return rs.Loader(Numbers(fault), batch_size=2, shuffle=False, **options)


def train(path, loader, budget=4, valid=None, run=None, **options):
    faults.train(path, loader, valid, run={"max_bad_samples": budget, **(run or {})}, **options)


def listed(path, **options):
    return [(each["data"], each["sample"], each["times"]) for each in rs.read(path, **options).bad_samples]


def test_the_run_is_the_one_whose_data_set_gives_none_for_them(tmp_path):
    class Patchy(Numbers):
        def __getitem__(self, index):
            return None if index in BAD else super().__getitem__(index)

    def collate(samples):
        samples = [sample for sample in samples if sample]
        return data.default_collate(samples) if samples else None

    def fit(path, loader, **options):
        with toy.open_run(path, **options) as run:
            run.fit(
                nn.Linear(1, 1),
                lambda model, batch: batch and sources.loss(model, batch),
                train=loader,
                valid=loader,
                evaluate=lambda ids: {"ids": sum(2 ** int(each) for each in ids), "first": ids[0]},
                epochs=2,
                micro_batches=2,
            )

    fit(tmp_path / "none", rs.Loader(Patchy(), batch_size=2, shuffle=False, collate_fn=collate))
    fit(tmp_path / "bad", in_pairs(Broken()), max_bad_samples=8)
    assert toy.outcome(tmp_path / "bad") == toy.outcome(tmp_path / "none")
    assert rs.read(tmp_path / "bad").progress.weight == 2 * len(GOOD)
    assert listed(tmp_path / "bad") == [(name, index, 2) for name in ("train", "valid") for index in BAD]
    assert all("truncated file" in each["error"] for each in rs.read(tmp_path / "bad").bad_samples)
    assert shows(notes_of(tmp_path / "bad"), "Sample 20", "max_bad_samples=8")


LOADERS = {
    "indexed": lambda files, fault, workers: in_pairs(fault, num_workers=workers),
    "bulk": lambda files, fault, workers: rs.Loader(NumbersInBulk(fault), batch_size=3, num_workers=workers),
    "shards": lambda files, fault, workers: rs.Loader(faults.shards(files, fault), batch_size=3, num_workers=workers),
    "twice": lambda files, fault, workers: data.DataLoader(
        Numbers(fault), 4, sampler=[*range(10), 20, 20, 3, 9, *range(10, 26)], num_workers=workers
    ),
}


def three_ways(folder, files, kind, engine):
    """Unbroken; with workers and a stop at each step; and going back to step 2 when all can be read again."""
    options = {"run": {"engine": engine}, "save_every": 2, "keep_last": 100}
    make = LOADERS[kind]
    train(folder / "unbroken", make(files, Broken(), 0), **options)
    with toy.preempted():
        train(folder / "stopped", make(files, Broken(), 2), stop_at=2, **options)
    train(folder / "stopped", make(files, Broken(), 1), **options)
    rs.fork(folder / "unbroken", folder / "mended", at=2)
    train(folder / "mended", make(files, no_fault, 0), budget=0, **options)


@pytest.mark.parametrize(
    ("kind", "ranks", "engine"),
    [
        ("indexed", 1, "ddp"),
        ("bulk", 1, "ddp"),
        ("shards", 1, "ddp"),
        ("twice", 1, "ddp"),
        exhaustive("indexed", 2, "fsdp"),
        slow("indexed", 2, "ddp"),
        exhaustive("indexed", 2, "elastic"),
        exhaustive("shards", 2, "ddp"),
        exhaustive("twice", 2, "fsdp"),
    ],
)
def test_workers_stops_and_mended_data_change_no_bit(tmp_path, files, kind, ranks, engine):
    if ranks > 1:
        on_ranks(ranks, three_ways, tmp_path, files, kind, engine)
    else:
        three_ways(tmp_path, files, kind, engine)
    expected = toy.outcome(tmp_path / "unbroken")
    assert toy.outcome(tmp_path / "stopped") == toy.outcome(tmp_path / "mended") == expected
    assert {index for step in toy.samples_by_step(tmp_path / "unbroken") for index in step} >= set(GOOD[10:])
    assert [sample for _, sample, _ in listed(tmp_path / "mended")] == BAD
    assert kind == "twice" or rs.read(tmp_path / "unbroken").progress.weight == 2 * len(GOOD)


def test_a_sample_stays_in_the_steps_in_which_it_could_be_read(tmp_path):
    class Decaying(Numbers):
        def set_epoch(self, epoch):
            self.fault = Broken([20] if epoch == 1 else [])

    train(tmp_path / "run", rs.Loader(Decaying(), batch_size=2), epochs=3, save_every=1, keep_last=100)
    rs.fork(tmp_path / "run", tmp_path / "fork", at=1)
    train(tmp_path / "fork", rs.Loader(Numbers(), batch_size=2), epochs=3)
    assert toy.outcome(tmp_path / "fork") == toy.outcome(tmp_path / "run")
    assert sum(20 in step for step in sources.steps_of(tmp_path / "fork")) == 2


def test_the_decision_is_on_the_disk_before_the_batch_is_used_and_replay_obeys_it(tmp_path):
    with toy.open_run(tmp_path, max_bad_samples=4) as run:
        for step in run.steps(in_pairs(Broken(), num_workers=2), max_steps=2):
            (batch,) = step
            assert listed(tmp_path) == [[], [("train", 3, 1)]][step.number - 1]
    ((samples, again),) = rs.replay(tmp_path, 2, in_pairs())
    assert samples == [2] and toy.same_bits(again, batch)


@pytest.mark.parametrize("place", ["top", "nested"])
def test_a_resume_may_turn_it_on_and_raise_it(tmp_path, place):
    def launch(path, budget):
        config = {"max_bad_samples": budget} if place == "top" else {"data": {"max_bad_samples": budget}}
        train(path, in_pairs(Broken()), budget, run={"config": config}, micro_batches=1, save_every=1)

    with raises(rs.SampleError, "Sample 3", "truncated file", "max_bad_samples="):
        launch(tmp_path / "run", 0)
    with raises("too_many_bad_samples", "Sample 20", "max_bad_samples=3"):
        launch(tmp_path / "run", 3)
    assert [sample for _, sample, _ in listed(tmp_path / "run")] == [3, 4, 5]
    launch(tmp_path / "run", 4)
    launch(tmp_path / "unbroken", 4)
    assert toy.outcome(tmp_path / "run") == toy.outcome(tmp_path / "unbroken")


def test_a_sample_that_breaks_while_the_run_is_down_is_no_change_of_the_data(tmp_path):
    with toy.preempted():
        train(tmp_path, in_pairs(), stop_at=1)
    train(tmp_path, in_pairs(Broken([4])), epochs=1)
    assert sources.steps_of(tmp_path)[1] == [5, 6, 7]


@pytest.mark.slow
def test_the_ranks_share_the_budget(tmp_path):
    results = attempt(2, train, tmp_path, in_pairs(Broken([0, 14])), budget=1)
    assert_error(results[1], "too_many_bad_samples", "Sample 14")
    assert [sample for _, sample, _ in listed(tmp_path)] == [0]


def test_of_two_ranks_that_take_the_last_place_at_once_the_later_gives_way(tmp_path, monkeypatch):
    lease = acquire(tmp_path, lambda: 1)
    first, second = (bad_samples.BadSamples(lease.claim, [], 1, Redactor(None), print) for _ in range(2))
    write = bad_samples.write_atomically

    def after_the_other(path, record):
        monkeypatch.undo()
        assert first.add("one batch", 0, "train", 1, "error")
        write(path, record)

    monkeypatch.setattr(bad_samples, "write_atomically", after_the_other)
    assert not second.add("another", 0, "train", 2, "error")
    assert listed(tmp_path) == [("train", 1, 1)]
    lease.close()


def test_a_sample_that_kills_its_workers_is_left_out_too(tmp_path):
    train(tmp_path / "raises", in_pairs(Broken([9])), epochs=1, max_steps=4)
    train(tmp_path / "kills", in_pairs(Fault(tmp_path, segfault, [9], None), num_workers=2), epochs=1, max_steps=4)
    assert toy.outcome(tmp_path / "kills") == toy.outcome(tmp_path / "raises")
    assert "SIGSEGV" in rs.read(tmp_path / "kills").bad_samples[0]["error"]


@pytest.mark.parametrize("make", [lambda fault, **options: data.DataLoader(Numbers(fault), 2, **options), in_pairs])
def test_a_protected_script_gets_a_stand_in_for_a_batch_with_no_sample(tmp_path, make):
    def script(path, fault, **options):
        return faults.protected_script(path, make(fault, **options), max_bad_samples=4)

    unbroken = protected.launch(script, tmp_path / "unbroken", Broken())
    assert len(unbroken["seen"]) == 26 and unbroken["seen"][1] == [2] and unbroken["seen"][2]
    assert {index for batch in unbroken["seen"] for index in batch} == set(GOOD)

    crash = protected.crash_at(25, saving_at=[2])
    protected.launch(lambda: script(tmp_path / "crashed", Broken(), num_workers=1), act=crash)
    assert protected.same(protected.launch(script, tmp_path / "crashed", no_fault), unbroken)
    assert [entry[:2] for entry in listed(tmp_path / "crashed")] == [("Numbers of 26", index) for index in BAD]


def test_a_missing_shard_a_stream_and_a_collate_function_spend_nothing(tmp_path):
    (tmp_path / "corpus.jsonl").write_text('{"id": 1}\n' * 4)
    corpus = rs.Shards(tmp_path / "corpus.jsonl", sources.decode, cache=tmp_path / "cache")
    (tmp_path / "corpus.jsonl").unlink()

    def stream():
        yield from map(Numbers(Broken()).__getitem__, range(26))

    cases = {
        "no_such_shard": rs.Loader(corpus, batch_size=2),
        "The stream": rs.Loader(stream, batch_size=2),
        "Collating": in_pairs(collate_fn=lambda samples: 1 / 0),
    }
    for name, loader in cases.items():
        with pytest.raises(rs.SampleError) as caught:
            train(tmp_path / name, loader)
        assert name in f"{caught.value.kind} {caught.value}" and not listed(tmp_path / name)


def test_the_record_has_no_credential_and_is_read_without_torch(tmp_path):
    def leak(number):
        if number == 3:
            raise ValueError("cannot fetch https://me:hunter2secret@example.org/3.jpg")

    train(tmp_path, in_pairs(leak), max_steps=2)
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"hunter2secret" in path.read_bytes()]
    code = "import sys, resumable as rs; print(rs.read(sys.argv[1]).bad_samples, 'torch' in sys.modules)"
    output = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, text=True, check=True).stdout
    assert shows(output, "example.org/3.jpg", "False")


def test_a_damaged_record_is_still_obeyed(tmp_path):
    train(tmp_path, in_pairs(Broken([3])), max_steps=2)
    (record,) = (tmp_path / "bad-samples").iterdir()
    record.write_bytes(b"damaged")
    assert listed(tmp_path) == [(None, None, 1)]
    assert [batch.samples for batch in rs.replay(tmp_path, 1, in_pairs())] == [[0, 1], [2]]


@pytest.mark.parametrize("budget", [-1, 0.5, "3", None])
def test_the_budget_is_a_whole_number(tmp_path, budget):
    with pytest.raises((ValueError, TypeError, rs.ResumableError), match="max_bad_samples"):
        train(tmp_path, in_pairs(), budget)


@pytest.mark.exhaustive
@pytest.mark.xdist_group("s3")
def test_in_s3(tmp_path):
    with servers.s3() as options:
        url = f"s3://runs/{uuid.uuid4()}"
        run = {"storage_options": options}
        train(url, in_pairs(Broken(), num_workers=2), run=run, save_every=1, keep_last=100)
        rs.fork(url, f"{url}-fork", at=1, storage_options=options)
        train(f"{url}-fork", in_pairs(), budget=0, run=run)
        assert rs.read(f"{url}-fork", options).digest() == rs.read(url, options).digest()
        assert listed(url, storage_options=options) == [("train", index, 2) for index in BAD]
        assert "truncated file" in rs.read(url, options).starts[0]["notes"][-1]
