"""Every format gives all of its records or an error, whatever a file holds and however it has been damaged."""

import contextlib
import gzip
import json
import os
import random
import tarfile
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import resumable as rs
from resumable.data.shards import corpus
from resumable.data.shards.formats import json_lines
from resumable.data.shards.formats.base import Shard, ShardFormat
from tests.support.corpora import file_bytes, number_of, row, tar_bytes, write_corpus
from tests.support.errors import raises

EXTENSIONS = ["tar", "TAR", "tar.gz", "tar.zst", "tar.xz", "tar.bz2", "jsonl", "jsonl.gz", "JSONL.ZST", "json"]
EXTENSIONS += ["json.gz", "parquet", "PARQUET", "arrow", "feather"]
fuzzing = settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", "25")))


def records_of(name, content, **options):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, name).write_bytes(content)
        return list(rs.Shards(Path(folder, name), cache=folder, **options))


@pytest.mark.parametrize("extension", EXTENSIONS)
def test_each_format_gives_its_records_in_order(tmp_path, extension):
    shards = rs.Shards(write_corpus(tmp_path, extension, [4, 0, 7]), slice_bytes=50, cache=tmp_path)
    assert list(map(number_of, shards)) == list(range(11))
    assert [number_of(record) for record in shards.__getitems__([9, 0, 5, 10, 1])] == [9, 0, 5, 10, 1]
    text = shards[-1]["text"]
    assert (text.decode() if isinstance(text, bytes) else text) == row(10)["text"]


@pytest.mark.parametrize("extension", ["tar", "tar.gz", "tar.zst", "jsonl.gz", "jsonl.zst", "json", "parquet", "arrow"])
def test_a_file_that_is_cut_is_never_a_shorter_corpus(extension):
    content = file_bytes(extension, range(7))
    sizes = range(512, len(content), 512) if extension == "tar" else range(8, len(content), 8)
    for size in random.Random(0).sample(sizes, min(len(sizes), 25)):
        with contextlib.suppress(rs.ResumableError):
            assert len(records_of(f"a.{extension}", content[:size])) == 7, size


damages = st.lists(st.tuples(st.floats(0, 1), st.binary(max_size=12), st.integers(0, 600)), min_size=1, max_size=3)


@pytest.mark.parametrize("extension", ["tar", "tar.gz", "jsonl", "json", "jsonl.zst", "parquet", "arrow"])
@fuzzing
@given(damages)
def test_any_damage_gives_records_or_one_of_our_errors(extension, damages):
    content = bytearray(file_bytes(extension, range(7)))
    for share, new, removed in damages:
        place = int(share * len(content))
        content[place : place + (len(new) if removed % 2 else removed)] = new
    with contextlib.suppress(rs.ResumableError):
        records = records_of(f"a.{extension}", content)
        if extension == "tar.gz":  # It has a checksum.
            assert list(map(number_of, records)) == list(range(7))


@fuzzing
@given(st.sampled_from([0, 100, 124, 156, 157, 345]), st.binary(min_size=1, max_size=12), st.integers(0, 3))
def test_a_forged_tar_header_gives_records_or_one_of_our_errors(place, new, number):
    content = bytearray(tar_bytes([("a" * 120 + ".x", b"1"), ("b.x", b"2")], tarfile.PAX_FORMAT))
    header = memoryview(content)[number * 1024 :][:512]
    header[place : place + len(new)] = new
    header[148:156] = b" " * 8
    header[148:155] = b"%06o\0" % sum(header)
    with contextlib.suppress(rs.ResumableError):
        records_of("a.tar", content)


@given(st.permutations([(f"d/{key}.{field}", f"{key}{field}".encode()) for key in "abc" for field in ("x", "y.z")]))
@settings(max_examples=15)
def test_a_tars_members_may_be_in_any_order(members):
    records = sorted(records_of("a.tar", tar_bytes([("d/._a.x", b"hidden"), *members])), key=lambda each: each["key"])
    assert records == [{"key": f"d/{key}", "x": f"{key}x".encode(), "y.z": f"{key}y.z".encode()} for key in "abc"]


def link(name, target, kind):
    info = tarfile.TarInfo(name)
    info.type, info.linkname = kind, target
    return info


def test_links_in_a_tar_are_followed():
    members = [link("d/1.x", "../2.x", tarfile.SYMTYPE), ("./2.x", b"a"), link("3.x", "d/1.x", tarfile.LNKTYPE)]
    assert [record["x"] for record in records_of("a.tar", tar_bytes(members))] == [b"a"] * 3


@pytest.mark.parametrize("target", ["/etc/hostname", "1.x"])
def test_a_link_that_leads_to_no_member_is_named(target):
    with raises("bad_tar_member", "1.x", "--dereference"):
        records_of("a.tar", tar_bytes([link("1.x", target, tarfile.SYMTYPE)]))


def test_dots_that_leave_a_doubt_are_asked_about():
    content = tar_bytes([(f"cat.{number}.{field}", b"") for number in (1, 2) for field in ("jpg", "cls")])
    with raises("bad_tar_member", "cat.1.jpg", "key_ends"):
        records_of("a.tar", content)
    assert [list(each) for each in records_of("a.tar", content, key_ends="last dot")] == [["key", "jpg", "cls"]] * 2
    assert len(records_of("a.tar", content, key_ends="first dot")) == 1
    assert len(records_of("a.tar", tar_bytes([("1.left.jpg", b""), ("1.right.jpg", b"")]))) == 1


def test_joined_tars_are_whole_but_an_unfinished_download_is_not():
    content = file_bytes("tar", range(30))
    assert len(records_of("a.tar", content + content)) == 60
    with raises("damaged_shard", "zeros"):
        records_of("a.tar", content[:20480].ljust(len(content), b"\0"))


@pytest.mark.parametrize("slice_bytes", [1, 9, 10, 11, 1000])
def test_json_lines_as_people_save_them(slice_bytes):
    content = '\ufeff{"id": 0}\r\n{"id": "é"}\n \n\n[NaN]\n{"id": 2}'.encode()
    expected = '[{"id": 0}, {"id": "\\u00e9"}, [NaN], {"id": 2}]'
    assert json.dumps(records_of("a.json", content, slice_bytes=slice_bytes)) == expected
    assert records_of("a.json", b"[1]\n[2]\n", slice_bytes=slice_bytes) == [[1], [2]]
    assert records_of("a.json", b"\xef\xbb\xbf[1, 2]\r\n", slice_bytes=slice_bytes) == [1, 2]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.tar", b"text" * 200, ["damaged_shard"]),
        ("a.parquet", b"text", ["damaged_shard"]),
        ("a.jsonl", b'{}\n{"a"\n', ["bad_json_line", 3]),
        ("a.jsonl", b"[" * 100_000, ["bad_json_line", 0]),
        ("a.csv", b"a,b\n", ["bad_json_line", ".parquet"]),
    ],
    ids=range(5),
)
def test_a_broken_shard_is_named(name, content, expected):
    with raises(*expected, name):
        records_of(name, content)


def test_a_record_past_the_limit_is_refused_before_it_is_read(monkeypatch):
    header = tarfile.TarInfo("a.x")
    header.size = 2**40
    with raises("record_too_large", "a.x", "1,024 MiB"):
        records_of("a.tar", header.tobuf(tarfile.GNU_FORMAT))
    header.type = tarfile.GNUTYPE_LONGNAME
    with raises("damaged_shard", "claims"):
        records_of("a.tar", header.tobuf(tarfile.GNU_FORMAT))
    monkeypatch.setattr(json_lines, "LARGEST_RECORD", 100)
    with raises("record_too_large", "byte 3"):  # Reading on would find that the file is cut.
        records_of("a.jsonl.gz", gzip.compress(b"{}\n" + b"1" * 10**7)[:-100])


def test_columns_can_be_chosen():
    assert records_of("a.parquet", file_bytes("parquet", [3]), columns="id") == [{"id": 3}]
    with raises("no_such_column", "name", "text"):
        records_of("a.arrow", file_bytes("arrow", [3]), columns=["name"])


class Words(ShardFormat):
    matches = staticmethod(lambda name: name.endswith(".words"))

    def scan(self, part):
        text = Path(self.file.location).read_text()
        return [Shard(len(text.split()), text, 0, 0)], {}

    def copy(self, shard, target):
        target.write(Path(self.file.location).read_bytes())

    def open(self, path, shard, table):
        self.words = Path(path).read_text().split()
        return self

    def take(self, places):
        return [self.words[place] for place in places]


def test_a_new_format_needs_only_a_class_in_the_list(monkeypatch):
    monkeypatch.setattr(corpus, "FORMATS", [Words, *corpus.FORMATS])
    assert records_of("a.words", b"one two") == ["one", "two"]
