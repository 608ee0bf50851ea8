"""Runs on shards and on mixtures resume exactly."""

import io
import json
import tarfile

import pytest

import resumable as rs
from samplers import DistributedDynamicBatchSampler, Mixture
from tests.support import toy
from tests.support.cases import slow
from tests.support.ranks import attempt

SIZES = [5, 0, 9, 2, 7, 1, 8, 3, 6, 4]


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
