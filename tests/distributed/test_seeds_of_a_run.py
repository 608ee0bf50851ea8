"""Where a run's seeds come from, and what each of them governs."""

import contextlib
import random

import pytest
import torch
from torch import nn

import resumable as rs
from tests.support import toy
from tests.support.errors import raises, shows
from tests.support.ranks import on_ranks, rank

SOURCES = ["init", "order", "augment", "dropout"]


class Noise:
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return index, random.random()


def draws(path, width=3, **options):
    """What each source of randomness has given."""
    with toy.open_run(path, **options) as run:
        model, _ = run.prepare(nn.Linear(1, width), lambda model: torch.optim.SGD(model.parameters(), 0.1))
        drawn = {"init": model.weight.tolist(), "order": [], "augment": {}, "dropout": []}
        for step in run.steps(rs.Loader(Noise(), batch_size=4), epochs=2):
            for indices, noise in step:
                drawn["order"] += indices.tolist()
                drawn["augment"] |= {(step.epoch, i): n for i, n in zip(indices.tolist(), noise.tolist(), strict=True)}
                drawn["dropout"].append(torch.rand(width).tolist())
                step.backward(model(noise.float()[:, None]).mean())
            step.update()
        return drawn


@pytest.mark.parametrize("source", SOURCES)
def test_each_seed_changes_its_own_source_alone(tmp_path, source):
    one, two = draws(tmp_path / "1", seed=1), draws(tmp_path / "2", seed=2)
    assert one[source] != two[source]
    assert draws(tmp_path / "mixed", seed=1, seeds={source: 2}) == one | {source: two[source]}


def test_a_larger_model_sees_the_same_batches(tmp_path):
    small, large = draws(tmp_path / "small", 3), draws(tmp_path / "large", 300)
    assert (small["order"], small["augment"]) == (large["order"], large["augment"])


def test_seeds_are_settings(tmp_path):
    toy.train(tmp_path / "unbroken", run={"seeds": {"order": 5, "dropout": 6}})
    toy.train_until(tmp_path / "run", 4, run={"seeds": {"order": 5, "dropout": 6}})
    for seeds, changed in [
        ({"order": 5}, "dropout"),
        ({"order": 5, "dropout": 7}, "dropout"),
        ({"order": 5, "dropout": 6, "init": 2}, "init"),
    ]:
        with raises(rs.SettingsChanged, f"seeds.{changed}"):
            toy.train(tmp_path / "run", run={"seeds": seeds})
    toy.train(tmp_path / "run", run={"seeds": {"order": 5, "dropout": 6, "init": 1, "augment": None}})
    assert toy.outcome(tmp_path / "run") == toy.outcome(tmp_path / "unbroken")
    toy.train(tmp_path / "run", epochs=4, run={"seeds": {"order": 9}, "may_change": ["seeds"]})


@pytest.mark.parametrize("seeds", [{"shuffle": 1}, [1, 2], 3])
def test_unknown_seeds_are_refused(tmp_path, seeds):
    with raises("bad_seeds", *SOURCES):
        toy.open_run(tmp_path, seeds=seeds)


def seedless(path, **options):
    with toy.until_preempted():
        toy.train(path, **{"max_steps": 2, **options, "run": {"seed": None, **options.get("run", {})}})
    return rs.read(path).starts[-1]["settings"]["seed"]


def test_a_run_without_a_seed_takes_the_scripts(tmp_path):
    assert seedless(tmp_path / "none") == 0
    assert seedless(tmp_path / "config", run={"config": {"seed": 4}}) == 4
    torch.manual_seed(5)
    assert [seedless(tmp_path / stage) for stage in ("first", "second")] == [5, 5]
    assert seedless(tmp_path / "given", run={"seed": 5, "config": {"seed": 4}}) == 5
    assert toy.outcome(tmp_path / "first") == toy.outcome(tmp_path / "given") != toy.outcome(tmp_path / "none")
    assert rs.read(tmp_path / "first").starts[0]["notes"] == ["The run's seed is 5, from torch.manual_seed."]
    torch.manual_seed(6)
    assert seedless(tmp_path / "none", max_steps=3) == 0


def test_a_resume_keeps_its_seed_where_the_script_takes_one_from_the_clock(tmp_path):
    torch.manual_seed(5)
    seedless(tmp_path)
    torch.manual_seed(6)
    assert seedless(tmp_path, max_steps=3) == 5
    assert shows(" ".join(rs.read(tmp_path).starts[-1]["notes"]), 5, 6)
    assert seedless(tmp_path, max_steps=4, run={"may_change": ["seed"]}) == 6


def test_runs_differ_if_either_the_configs_seed_or_the_scripts_does(tmp_path):
    seeds = set()
    for in_config, in_script in [(4, 5), (4, 6), (3, 5)]:
        torch.manual_seed(in_script)
        seeds.add(seedless(tmp_path / f"{in_config}-{in_script}", run={"config": {"seed": in_config}}))
    assert len(seeds) == 3


def test_a_seed_set_inside_a_run_without_one_is_pointed_out_and_stays_inside(tmp_path):
    with contextlib.suppress(ZeroDivisionError), rs.Run(tmp_path / "inside", verbose=False) as run:
        torch.manual_seed(8)
        run.steps(toy.loader())
        raise ZeroDivisionError
    assert "pass Run(seed=8)" in rs.read(tmp_path / "inside").starts[0]["notes"][0]
    assert seedless(tmp_path / "next") == 0


def seeded_by_rank(path):
    torch.manual_seed(10 + rank())
    return seedless(path)


@pytest.mark.slow
def test_a_seed_that_has_the_rank_added_is_rank_0s(tmp_path):
    assert on_ranks(2, seeded_by_rank, tmp_path) == [10, 10]
