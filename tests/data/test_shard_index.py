"""Finding a corpus's files, and an index that is never stale."""

import functools
import operator
import os
import shutil
import threading
import types
from pathlib import Path

import pytest
import torch

import resumable as rs
from resumable.data.shards import index
from resumable.data.shards.formats.json_lines import JsonLines
from resumable.data.shards.function_key import function_key
from tests.support import sources, toy
from tests.support.corpora import file_bytes, number_of, write_corpus
from tests.support.errors import raises


@pytest.mark.parametrize("pattern", ["c/*.tar", "c/{00..02}.tar", "c/0{2,[01]}.tar", "**/??.tar", "~/c/*"])
def test_patterns_and_relative_paths_survive_a_chdir(tmp_path, monkeypatch, pattern):
    write_corpus(tmp_path / "c", "tar", [1, 2, 1])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    shards = rs.Shards(pattern, number_of, index="index")
    monkeypatch.chdir("/")
    assert list(shards) == [0, 1, 2, 3]


def test_a_files_own_name_is_no_pattern(tmp_path):
    (tmp_path / "a[1]{x,y}.jsonl").write_text("1")
    assert list(rs.Shards([tmp_path / "a[1]{x,y}.jsonl"] * 2)) == [1, 1]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [("{00..01}.tar", ["no_such_shard", "01.tar"]), ("*.tgz", ["no_such_shard"]), ("", ["no_such_shard"])],
)
def test_a_missing_file_is_named(tmp_path, pattern, expected):
    write_corpus(tmp_path, "tar", [1])
    with raises(*expected):
        rs.Shards(f"{tmp_path}/{pattern}")


def test_a_brace_pattern_has_a_limit():
    with raises("too_many_shards", "1,000,000"):
        rs.Shards("a{0..99999999999}.tar")


def test_a_second_start_reads_no_file_but_an_edit_that_hides_is_seen(tmp_path, monkeypatch):
    path = tmp_path / "a.jsonl"
    path.write_text("1\n22\n")
    first, status = rs.Shards(path), path.stat()
    with monkeypatch.context() as patch:
        patch.setattr(JsonLines, "scan", lambda *_: 1 / 0)
        assert rs.Shards(path).contents == first.contents
    path.write_text("11\n2\n")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert list(rs.Shards(path)) == [11, 2]


def test_files_of_one_name_size_and_time_are_told_apart(tmp_path):
    for name, text in ("a", "1\n22"), ("b", "11\n2"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "x.jsonl").write_text(text)
    assert list(rs.Shards(f"{tmp_path}/*/x.jsonl")) == [1, 22, 11, 2]


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-1], lambda data: data.replace(b"[[3", b"[[2")]
)
def test_a_corrupt_entry_is_made_again(tmp_path, damage):
    pattern = write_corpus(tmp_path, "tar", [3])
    rs.Shards(pattern, length=number_of)
    for entry in (tmp_path / ".resumable-index").iterdir():
        entry.write_bytes(damage(entry.read_bytes()))
    shards = rs.Shards(pattern, number_of, length=number_of)
    assert list(shards) == shards.lengths(0).tolist() == [0, 1, 2]


def test_a_corpus_that_may_not_be_written_to_is_indexed_elsewhere(tmp_path, monkeypatch):
    monkeypatch.setattr(index, "_can_write", lambda folder: False)  # As root may write anywhere.
    assert len(rs.Shards(write_corpus(tmp_path, "tar", [3]))) == 3
    assert not (tmp_path / ".resumable-index").exists()
    with raises("index_not_writable", "index="):
        rs.Shards(tmp_path / "00.tar", index=tmp_path / "00.tar" / "index")


def test_several_processes_share_the_indexing_and_an_error_is_still_named(tmp_path, monkeypatch):
    monkeypatch.setattr(index, "_WORTH_HELPERS", 0)
    pattern = write_corpus(tmp_path, "jsonl", [1] * 12)
    shards = rs.Shards(pattern, length=lambda record: threading.Event().wait(0.02) or os.getpid())
    assert len({int(shards.lengths(shard)[0]) for shard in range(12)}) > 1
    (tmp_path / "07.jsonl").write_text("{")
    with raises("bad_json_line", "07.jsonl"):
        rs.Shards(pattern, index=tmp_path / "other")


def made_by(source):
    namespace = {"__name__": "__main__", "functools": functools, "operator": operator, "torch": torch}
    exec(source, namespace)
    return namespace["f"]


@pytest.mark.parametrize(
    "source",
    [
        "f = lambda r: r * N.5",
        "f = lambda r, k=N: r[k]",
        "f = lambda r, *, k=N: r[k]",
        "K = N\nf = lambda r: [K for _ in r]",
        "f = (lambda k: lambda r: r[k])(N)",
        "f = operator.itemgetter(N)",
        "f = functools.partial(max, N)",
        "def g(r): return N + f(r)\ndef f(r): return g(r)",
        "@functools.cache\ndef g(r): return N\ndef f(r): return g(r)",
        "class C:\n def __call__(self, r): return self.g\n @property\n def g(self): return N\nf = C()",
        "class C:\n def __init__(self): self.k = {'a', N}\n def g(self, r): return self.k\nf = C().g",
        "class C:\n K = N\nf = lambda r: C.K",
        "T = torch.tensor([N.0])\nf = lambda r: T",
    ],
)
def test_a_functions_key_changes_with_all_that_it_depends_on(source):
    first, again, other = (function_key(made_by(source.replace("N", number))) for number in "112")
    assert first and first == again != other


def test_lengths_follow_what_no_key_can_see(tmp_path):
    pattern, factor = write_corpus(tmp_path, "jsonl", [3]), tmp_path / "factor"
    holder = types.SimpleNamespace(lock=threading.Lock(), factor=1)
    for value in 1, 2:
        factor.write_text(str(value))
        holder.factor = value
        from_file = rs.Shards(pattern, length=lambda record: record["id"] * int(factor.read_text()))
        from_holder = rs.Shards(pattern, length=lambda record: record["id"] * holder.factor)
        assert from_file.lengths(0).tolist() == from_holder.lengths(0).tolist() == [0, value, 2 * value]


def test_fractional_lengths_keep_the_budget(tmp_path):
    shards = rs.Shards(write_corpus(tmp_path, "jsonl", [100]), length=lambda record: 1.9)
    assert 50 < max(map(len, shards.sampler(max_tokens=60))) * 1.9 <= 60


@pytest.mark.parametrize("bad", [None, -1, float("nan"), "3"])
def test_a_bad_length_names_its_record(tmp_path, bad):
    with raises("bad_length", "record 5", "00.jsonl"):
        rs.Shards(write_corpus(tmp_path, "jsonl", [6]), length=lambda r: bad if r["id"] == 4 else 1, slice_bytes=40)


@pytest.mark.parametrize("extension", ["tar", "jsonl.gz", "parquet"])
def test_a_shard_that_changes_after_indexing_is_refused(tmp_path, extension):
    shards = rs.Shards(write_corpus(tmp_path, extension, [3]), number_of, cache=tmp_path)
    path = tmp_path / f"00.{extension}"
    path.write_bytes(file_bytes(extension, [0, 7, 2]))
    with raises("shard_changed", path.name):
        list(rs.Loader(shards, batch_size=3))
    path.write_bytes(file_bytes(extension, [0, 1, 2]))
    assert list(rs.Shards(path, number_of, cache=tmp_path)) == [0, 1, 2]


@pytest.mark.parametrize("extension", ["tar", "parquet"])
def test_a_resume_notices_one_changed_record_but_lets_a_corpus_move(tmp_path, extension):
    def train(folder, **options):
        corpus = rs.Shards(f"{folder}/*.{extension}", sources.decode, cache=tmp_path)
        sources.train(tmp_path / "run", lambda done: rs.Loader(corpus, batch_size=1, shuffle=False), **options)

    write_corpus(tmp_path / "old", extension, [8, 2])
    with toy.preempted():
        train(tmp_path / "old", stop_at=1)
    shutil.copytree(tmp_path / "old", tmp_path / "new")
    Path(tmp_path, "old", f"01.{extension}").write_bytes(file_bytes(extension, [8, 2]))
    with raises(rs.SettingsChanged, "data.contents"):
        train(tmp_path / "old")
    train(tmp_path / "new")
