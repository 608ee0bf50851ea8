"""Shards, mixtures, and a user's own stream."""

import io
import json
import random
import tarfile
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import resumable as rs
from resumable.data.shards.corpus import Reader
from samplers import DistributedDynamicBatchSampler, Mixture, ShardSampler
from tests.support import toy
from tests.support.cases import slow
from tests.support.errors import in_order, raises
from tests.support.ranks import attempt, on_ranks, rank

SIZES = [5, 0, 9, 2, 7, 1, 8, 3, 6, 4]


@given(st.lists(st.lists(st.integers(0, 9), max_size=12), min_size=1, max_size=9).filter(any), st.booleans(), st.data())
def test_the_shard_sampler(lengths, dynamic, data):
    width, window, epoch = (data.draw(st.integers(1, 4)) for _ in range(3))
    limits = {"max_tokens": 20, "lengths": lengths.__getitem__} if dynamic else {"batch_size": 3}
    sampler, flat = (
        ShardSampler(list(map(len, lengths)), window=window, **limits),
        [n for shard in lengths for n in shard],
    )
    steps = list(sampler.streams(1, epoch, width))
    batches = [batch for step in steps for batch in step]
    assert len(steps) == sampler.step_count(width) and all(len(step) == width for step in steps[:-1])
    assert sorted(index for batch in batches for index in batch) == list(range(len(flat)))
    assert all(len(batch) * max(flat[i] for i in batch) <= 20 if dynamic else len(batch) <= 3 for batch in batches)
    start = data.draw(st.integers(0, len(steps)))
    assert list(sampler.streams(1, epoch, width, start)) == steps[start:]
    for slot in range(width):  # A stream never comes back to a window.
        windows = [
            sampler.window_of[sampler.shard_of(i)[0]] for step in steps for b in step[slot : slot + 1] for i in b
        ]
        assert windows == sorted(windows, key=windows.index)


def test_the_order_of_shards_is_pinned():
    assert next(ShardSampler(SIZES, 3, window=2).streams(1, 2, 2, 1)) == [[4, 1], [44, 41, 20]]


def write_corpus(folder, kind):
    first, folder = 0, folder / "corpus"
    folder.mkdir()
    if kind == "jsonl":
        lines = [
            json.dumps({"id": index, "text": "é"}, ensure_ascii=False) + "\r\n" * (1 + index % 2) for index in range(45)
        ]
        (folder / "all.jsonl").write_bytes(("\ufeff" + "".join(lines)).rstrip().encode())
    for number, size in enumerate(SIZES if kind != "jsonl" else ()):
        with tarfile.open(folder / f"{number}.{kind}", "w:gz" if kind == "tar.gz" else "w") as tar:
            for index in range(first, first + size):
                for name in f"a/{index}.id", f"a/._{index}.id", f"a/{index}.extra.txt":
                    member = tarfile.TarInfo(name)
                    member.size = len(str(index))
                    tar.addfile(member, io.BytesIO(str(index).encode()))
        first += size
    return folder


def decode(record):
    return toy.Sequences(45)[int(record["id"])]


def length(record):
    return toy.Sequences(45).lengths[int(record["id"])]


def on_shards(path, corpus, dynamic=False, workers=0, **options):
    shards = rs.Shards(corpus.glob("[!.]*"), decode, length=length, slice_bytes=150)
    sampler = shards.sampler(**{"max_tokens": 14} if dynamic else {"batch_size": 3}, window=2)
    train, valid = (rs.Loader(shards, sampler, collate_fn=toy.collate, num_workers=count) for count in (workers, 0))
    toy.train(path, train=train, valid=valid, **{"epochs": 2, "micro_batches": 3} | options)


@pytest.mark.parametrize(("kind", "dynamic"), [("tar", False), slow("tar.gz", True), slow("jsonl", True)])
def test_a_stop_after_every_step_on_shards(tmp_path, kind, dynamic):
    corpus = write_corpus(tmp_path, kind)
    on_shards(tmp_path / "unbroken", corpus, dynamic, workers=2)
    toy.with_stops(on_shards, tmp_path / "stopped", corpus, dynamic, stop_at="every step")
    assert toy.outcome(tmp_path / "stopped") == toy.outcome(tmp_path / "unbroken")
    seen = [index for step in toy.samples_by_step(tmp_path / "stopped") for index in step]
    assert sorted(seen[:45]) == sorted(seen[45:]) == list(range(45)) and seen[:45] != seen[45:]
    assert rs.read(tmp_path / "stopped").history("valid/ids")[-1][1] == 2**45 - 1


@pytest.mark.slow
def test_shards_on_any_number_of_ranks(tmp_path):
    corpus, run = write_corpus(tmp_path, "tar"), {"engine": "elastic"}
    for ranks, stop_at in (3, 2), (2, 6), (4, None):
        attempt(ranks, on_shards, tmp_path / "moved", corpus, True, run=run, stop_at=stop_at)
    on_shards(tmp_path / "stayed", corpus, True, run=run)
    assert toy.outcome(tmp_path / "moved") == toy.outcome(tmp_path / "stayed")


def test_a_resume_reads_only_one_window_again(tmp_path, monkeypatch):
    corpus, opened, real = write_corpus(tmp_path, "tar"), [], tarfile.open
    shards, held = rs.Shards(corpus.glob("*.tar")), []

    def script(stop_at):
        with toy.open_run(tmp_path / "run") as run:
            loader = rs.Loader(rs.Shards(corpus.glob("*.tar")), shards.sampler(3, window=2), collate_fn=list)
            for step in run.steps(loader):
                held.extend(record["key"] for batch in step for record in batch)
                if step.number == stop_at:
                    run.preempt()

    monkeypatch.setattr(tarfile, "open", lambda path, mode: opened.append(path) or real(path, mode))
    toy.with_stops(script, 8)
    assert sorted(held) == sorted(f"a/{index}" for index in range(45))
    assert len(opened) <= 9 + 2 + 2  # Each shard that has samples; the window again; and a look at the next epoch.


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [("a.tar", b"text" * 200, ["damaged_shard"]), ("a.jsonl", b'{}\n{"a"\n', ["bad_json_line", 3])],
)
def test_a_broken_shard_is_named(tmp_path, name, content, expected):
    (tmp_path / name).write_bytes(content)
    with raises(*expected, name):
        rs.Shards([tmp_path / name])


def test_a_stream_holds_one_window(tmp_path):
    shards = rs.Shards(write_corpus(tmp_path, "tar").glob("*.tar"))
    reader, most = Reader(shards, sampler := shards.sampler(3, window=2)), 0
    for (batch,) in sampler.streams(1, 0, 1):
        reader.records(0, batch)
        most = max(most, len(reader._held[0]))
    assert most == 2


def test_a_mixture_keeps_its_proportions_and_draws_without_replacement():
    mixture, drawn = Mixture([range(5), range(100, 10_100)], [3, 1], size=20), Counter()
    for epoch in range(7):
        mixture.set_epoch(epoch)
        drawn.update(mixture[index] for index in range(20))
    assert [drawn[index] for index in range(5)] == [21] * 5
    assert [count for index, count in drawn.items() if index >= 100] == [1] * 35


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_mixture_resumes_exactly(tmp_path, dynamic):
    def script(path, **options):
        sets = [toy.Sequences(3), toy.Sequences(40)]
        mixture = Mixture(sets, [1, 2], size=15, lengths=[each.lengths for each in sets] if dynamic else None)
        batching = {"sampler": DistributedDynamicBatchSampler(mixture.lengths, 14)} if dynamic else {"batch_size": 2}
        toy.train(path, train=rs.Loader(mixture, collate_fn=toy.collate, **batching), **options)

    script(tmp_path / "unbroken")
    toy.with_stops(script, tmp_path / "stopped", stop_at="every step")
    assert toy.outcome(tmp_path / "stopped") == toy.outcome(tmp_path / "unbroken")


class Stream(torch.utils.data.IterableDataset):
    """Shares its samples out unevenly: rank 0 has 17, and each other rank 3."""

    def __init__(self):
        self.done, self.epoch = 0, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        own = list(range(14 + 3 * rank(), 17 + 3 * rank()) if rank() else range(17))
        random.Random(self.epoch).shuffle(own)
        for index in (own[worker.id :: worker.num_workers] if worker else own)[self.done :]:
            self.done += 1
            yield toy.Sequences(45)[index]
        self.done = 0


def on_a_stream(path, workers, engine="ddp", **options):
    train = rs.Loader(Stream(), batch_size=2, collate_fn=toy.collate, num_workers=workers)
    toy.train(path, run={"engine": engine}, train=train, epochs=2, **options)


def both_ways(folder, *args):
    on_a_stream(folder / "unbroken", *args)
    toy.with_stops(on_a_stream, folder / "stopped", *args, stop_at="every step")


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "workers", "engine"), [(1, 0, "ddp"), (1, 2, "ddp"), (2, 1, "ddp"), (2, 0, "fsdp")])
def test_a_users_stream_resumes_exactly(tmp_path, ranks, workers, engine):
    on_ranks(ranks, both_ways, tmp_path, workers, engine)
    assert toy.outcome(tmp_path / "stopped") == toy.outcome(tmp_path / "unbroken")
    seen, size = [index for step in toy.samples_by_step(tmp_path / "stopped") for index in step], 14 + 3 * ranks
    assert sorted(seen[:size]) == sorted(seen[size:]) == list(range(size))
    assert rs.read(tmp_path / "stopped").progress.samples == 2 * size


def test_a_streams_workers_are_a_setting(tmp_path):
    with toy.preempted():
        on_a_stream(tmp_path, 0, stop_at=2)
    with raises(rs.SettingsChanged, in_order("workers", 0, 1)):
        on_a_stream(tmp_path, 1)
