"""Listing checkpoints from their folders and manifests."""

import pytest

from resumable.storage.bundle.index import CheckpointId, CheckpointIndex
from resumable.storage.bundle.manifest import Manifest


def commit(index, entry, kept):
    files = {"state.g0.json": {"size": 2, "xxh3": "0"}}
    Manifest(index.path(entry), {"kept": kept}, "state.g0.json", files).write()


@pytest.mark.parametrize(
    ("entry", "name"),
    [(CheckpointId(2, 30), "step-00000030-start-2"), (CheckpointId(1, 10**9, True), "step-1000000000-start-1-weights")],
)
def test_names(entry, name):
    assert entry.name == name
    assert CheckpointId.from_name(name) == entry
    assert CheckpointId.from_name(name + ".bak") is None


@pytest.mark.parametrize("malformed", [7, [[1, 6]], [[1, 6, ["high", 0]]]])
def test_the_newest_sound_manifest_says_what_is_kept(tmp_path, malformed):
    index = CheckpointIndex(tmp_path)
    commit(index, CheckpointId(1, 2), [[1, 2, None]])
    commit(index, CheckpointId(1, 4), [[1, 3, [0, 0.5]], [1, 4, None]])
    commit(index, CheckpointId(1, 6), malformed)
    commit(index, CheckpointId(1, 7, weights_only=True), [])
    index.path(CheckpointId(1, 8)).mkdir()
    assert [entry.step for entry in index.folders()] == [8, 7, 6, 4, 2]
    assert [entry.step for entry in index.committed()] == [7, 6, 4, 2]
    assert [entry.step for entry in index.listed()] == [6, 4, 3]
