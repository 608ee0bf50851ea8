import pytest

import resumable as rs
from resumable.data.shards import formats


class Words(formats.ShardFormat):
    def matches(self, path):
        return path.suffix == ".words"

    def read(self, path, span):
        return ({"word": word} for word in path.read_text().split())


def test_a_new_format_needs_only_a_class_in_the_list(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "FORMATS", [Words(), *formats.FORMATS])
    (tmp_path / "a.words").write_text("one two")
    (tmp_path / "b.jsonl").write_text('{"word": "three"}')
    shards = rs.Shards(list(tmp_path.iterdir()), lambda record: record["word"])
    assert list(rs.Loader(shards, shards.sampler(3, shuffle=False))) == [["one", "two", "three"]]


@pytest.mark.parametrize("slice_bytes", [1, 9, 10, 11, 1000])
def test_each_line_of_a_manifest_is_in_one_shard(tmp_path, slice_bytes):
    path = tmp_path / "a.jsonl"
    path.write_text('{"id": 0}\n{"id": 1}\n\n{"id": 2}')
    records = [record for shard in formats.shards_of(path, slice_bytes) for record in shard.records()]
    assert records == [{"id": 0}, {"id": 1}, {"id": 2}]


def test_a_shard_that_changes_after_indexing_is_refused(tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_text("{}\n{}\n")
    shards = rs.Shards([path])
    path.write_text("{}\n")
    with pytest.raises(rs.ResumableError) as error:
        shards.read(0)
    assert error.value.kind == "shard_changed"
