"""Each kind of data resumes exactly after any step, gives each sample once in an epoch, and can be validated on."""

import pytest
import torch

import resumable as rs
from tests.support import sources, toy
from tests.support.cases import exhaustive, slow
from tests.support.ranks import attempt, on_ranks
from tests.support.sources import EVERY_SAMPLE, SOURCES

# These give the same order in every epoch.
UNSHUFFLED = {"subclass", "generator"}
QUICK = {"weighted", "in place", "parquet", "plain", "forgetful"}


def both_ways(folder, files, name, workers, engine="ddp"):
    """The stopped run asks for another number of workers at each start, if it begins with any."""
    make = SOURCES[name]
    run = {"engine": engine}
    sources.train(folder / "unbroken", lambda done: make(files, workers), run)

    def changing(done):
        return make(files, (workers + done) % 3 if workers else 0)

    return toy.with_stops(sources.train, folder / "stopped", changing, run, stop_at="every step")


def prove(folder, files, name, ranks, *options):
    launches = (
        on_ranks(ranks, both_ways, folder, files, name, *options)[0]
        if ranks > 1
        else both_ways(folder, files, name, *options)
    )
    assert launches == rs.read(folder / "stopped").progress.step > 3
    assert toy.outcome(folder / "stopped") == toy.outcome(folder / "unbroken")
    sources.assert_each_sample_once(folder / "stopped")


@pytest.mark.parametrize("name", [name if name in QUICK else slow(name) for name in SOURCES])
def test_a_stop_after_every_step(tmp_path, files, name):
    prove(tmp_path, files, name, 1, 0)
    first, second = sources.epochs_of(tmp_path / "stopped")
    assert (first == second) == (name in UNSHUFFLED)


ALWAYS = {
    ("buckets", 1),
    ("uneven", 2),
    ("forgetful", 1),
    ("buffered", 2),
}


@pytest.mark.parametrize(
    ("name", "ranks"),
    [(slow if (name, ranks) in ALWAYS else exhaustive)(name, ranks) for name in SOURCES for ranks in (1, 2, 3)],
)
def test_the_same_on_several_ranks_and_with_changing_workers(tmp_path, files, name, ranks):
    prove(tmp_path, files, name, ranks, 2)


@pytest.mark.parametrize("name", [slow("stateful"), exhaustive("own part"), exhaustive("uneven"), exhaustive("plain")])
def test_a_rank_that_has_run_out_keeps_step_with_the_others(tmp_path, files, name):
    prove(tmp_path, files, name, 2, 0, "fsdp")


def elastic(path, files, name, stop_at=None):
    make = SOURCES[name]
    sources.train(path, lambda done: make(files, 0), {"engine": "elastic"}, stop_at, micro_batches={0: 2, 3: 3})


MOVABLE = [
    name for name in SOURCES if name not in ("uneven", "sharing", "stateful", "forgetful", "own part", "buffered")
]


@pytest.mark.parametrize(
    "name", [(slow if name in ("distributed", "packed shards", "webdataset") else exhaustive)(name) for name in MOVABLE]
)
def test_the_same_bits_on_any_number_of_ranks(tmp_path, files, name):
    for ranks, stop_at in (3, 2), (2, 6):
        attempt(ranks, elastic, tmp_path / "moved", files, name, stop_at)
        assert rs.read(tmp_path / "moved").progress.step == stop_at
    elastic(tmp_path / "moved", files, name)
    elastic(tmp_path / "stayed", files, name)
    assert toy.outcome(tmp_path / "moved") == toy.outcome(tmp_path / "stayed")
    sources.assert_each_sample_once(tmp_path / "moved")


VALIDATED = [name for name in SOURCES if name != "remembering stream"]  # Its batches differ from pass to pass.


def validate_each(folder, files, names, workers, engine):
    seen = {}

    def evaluate(numbers):
        return {"has_each_once": float(sorted(map(int, numbers)) == EVERY_SAMPLE)}

    with toy.open_run(folder, engine=engine) as run:
        model, _ = run.prepare(torch.nn.Linear(1, 1))
        for name in names:
            loader = SOURCES[name](files, workers)
            seen[name] = [run.validate(model, sources.loss, loader, evaluate) for _ in range(2)]
    return seen


@pytest.mark.parametrize(
    ("ranks", "workers", "engine"),
    [exhaustive(1, 0, "ddp"), slow(2, 0, "fsdp"), exhaustive(2, 2, "ddp"), exhaustive(3, 1, "ddp")],
)
def test_as_a_validation_set_each_counts_every_sample_once(tmp_path, files, ranks, workers, engine):
    for seen in on_ranks(ranks, validate_each, tmp_path, files, VALIDATED, workers, engine):
        for name, (first, second) in seen.items():
            assert first == second, name
            assert (first["valid/count"], first["valid/has_each_once"]) == (len(EVERY_SAMPLE), 1), name


@pytest.mark.slow
def test_a_validation_stream_keeps_its_scores_when_the_workers_change(tmp_path, files):
    def script(path, stop_at, workers):
        valid = SOURCES["sharing"]
        sources.train(
            path,
            lambda done: SOURCES["shuffled"](files, 0),
            stop_at=stop_at,
            make_valid=lambda done: valid(files, workers if done else 2),
        )

    script(tmp_path / "unbroken", None, 2)
    toy.with_stops(script, tmp_path / "stopped", 9, 0)
    assert toy.outcome(tmp_path / "stopped") == toy.outcome(tmp_path / "unbroken")
