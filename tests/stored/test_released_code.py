"""Today's code gives the bits of the released code, also when a run changes from one to the other on its way.

The two run side by side, as stored hashes would depend on the processor.
"""

import pytest

import resumable as rs
from tests.stored import side_by_side
from tests.support import released, toy
from tests.support.cases import exhaustive
from tests.support.corpora import write_corpus
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=released.RELEASES)
def release(request, tmp_path_factory):
    return released.unpack(request.param, tmp_path_factory.mktemp("release"))


def on_released_code(ranks, release, function, *args):
    return on_ranks(ranks, released.call, release, side_by_side.__name__, function.__name__, *args)[0]


@pytest.mark.parametrize(("ranks", "precision"), [(1, "bf16"), (2, "fp16"), exhaustive(3, "fp32")])
def test_every_engine_and_loop_gives_the_released_bits(tmp_path, release, ranks, precision):
    jobs = on_released_code(ranks, release, side_by_side.whole_and_begun, tmp_path, precision)
    assert {rs.read(tmp_path / "upgraded" / job).progress.step for job in jobs} == {side_by_side.STOP}
    on_ranks(ranks, side_by_side.whole_and_continued, tmp_path, precision)
    for job in jobs:
        expected = toy.outcome(tmp_path / "released" / job)
        assert expected["status"] == "completed"
        assert toy.outcome(tmp_path / "today" / job) == expected, job
        assert toy.outcome(tmp_path / "upgraded" / job) == expected, job


def test_what_a_release_never_recorded_neither_stops_nor_changes_its_run(tmp_path, release):
    job = side_by_side.with_unrecorded_settings
    on_released_code(1, release, job, tmp_path / "released", None)
    on_released_code(1, release, job, tmp_path / "upgraded", 5)
    for stop_at in 6, None:  # The second start reads what the first has recorded.
        job(tmp_path / "upgraded", stop_at)
    assert toy.outcome(tmp_path / "upgraded") == toy.outcome(tmp_path / "released")
    assert "dummy-" not in str(rs.read(tmp_path / "upgraded").starts[1:])

    on_released_code(1, release, job, tmp_path / "kept", 5)
    kept = len(rs.read(tmp_path / "kept").bundles)
    job(tmp_path / "kept", None)
    assert len(rs.read(tmp_path / "kept").bundles) >= kept > 3


def test_a_released_run_on_a_stream_or_on_shards_keeps_its_order(tmp_path, release):
    corpus = tmp_path / "corpus"
    write_corpus(corpus, "tar", [5, 0, 9, 2, 7])
    write_corpus(corpus, "jsonl", [11, 12])
    jobs = on_released_code(2, release, side_by_side.other_data, tmp_path / "released", corpus, [None])
    on_released_code(2, release, side_by_side.other_data, tmp_path / "upgraded", corpus, [3])
    on_ranks(2, side_by_side.other_data, tmp_path / "upgraded", corpus, [4, None])
    for job in jobs:
        outcomes = [toy.outcome(tmp_path / kind / job) for kind in ("released", "upgraded")]
        for outcome in outcomes:
            outcome.pop("state of ranks", None)  # The place in a stream, which is stored in another form.
        assert outcomes[0]["status"] == "completed" and outcomes[0] == outcomes[1], job
