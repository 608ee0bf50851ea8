"""The promise, at zero tolerance."""

import random

import pytest
import torch
from torch.optim import lr_scheduler

import resumable as rs
from resumable.data import sample_reader
from resumable.engines.precision import Precision
from resumable.lifecycle.state.schedule import Schedule
from tests.support import toy
from tests.support.cases import cross, exhaustive, on_devices, sample
from tests.support.devices import DEVICE
from tests.support.ranks import KILLED, attempt, die_at_call, on_ranks, rank

PRECISIONS = ["fp32", "bf16", "fp16"]
SAMPLERS = ["fixed", "dynamic"]


def stopped_and_unbroken(folder, make_options=dict):
    """The outcomes of a run that is stopped after every step, and of one that never is."""
    toy.train(folder / "unbroken", **make_options())
    launches = toy.with_stops(lambda path: toy.train(path, stop_at="every step", **make_options()), folder / "stopped")
    assert launches == rs.read(folder / "stopped").progress.step > 5
    return toy.outcome(folder / "stopped"), toy.outcome(folder / "unbroken")


def job(precision, sampler, workers, **more):
    return {"run": {"precision": precision}, "train": toy.loader(sampler=sampler, num_workers=workers), **more}


@pytest.mark.parametrize("sampler", on_devices(sample(SAMPLERS, quick=["dynamic"]), "dynamic"))
@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_stop_after_every_step(tmp_path, precision, sampler):
    stopped, unbroken = stopped_and_unbroken(tmp_path, lambda: job(precision, sampler, 0, validate_every=4))
    assert stopped == unbroken
    steps = toy.samples_by_step(tmp_path / "stopped")
    length = len(steps) // 3
    epochs = [[index for step in steps[start : start + length] for index in step] for start in (0, length, 2 * length)]
    assert all(sorted(epoch) == list(range(23)) for epoch in epochs)
    assert epochs[0] != epochs[1] != epochs[2]
    if precision == "fp16":
        assert 0 < unbroken["progress"].skipped_steps < unbroken["progress"].updates


@pytest.mark.parametrize("step", on_devices(sample(range(1, 18), quick=[1, 6, 7, 17]), 6, 7))
def test_one_stop_at_each_step(tmp_path, unbroken, step):
    toy.train_until(tmp_path, step)
    toy.train(tmp_path)
    assert toy.outcome(tmp_path) == unbroken


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    toy.train(path := tmp_path_factory.mktemp("unbroken"))
    return toy.outcome(path)


def stop_after_every_step(folder, precision, sampler, micro_batches):
    options = job(precision, sampler, 0, micro_batches=micro_batches)
    toy.train(folder / "unbroken", **options)
    return toy.with_stops(toy.train, folder / "stopped", stop_at="every step", **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "precision", "sampler", "micro_batches"),
    on_devices(
        [
            (2, "fp16", "dynamic", 3),
            exhaustive(3, "fp32", "fixed", 3),
            (3, "bf16", "dynamic", 4),
            (3, "fp32", "fixed", 2),
        ],
        (2, "fp16", "dynamic", 3),
    ),
)
def test_a_stop_after_every_step_on_several_ranks(tmp_path, ranks, precision, sampler, micro_batches):
    launches = on_ranks(ranks, stop_after_every_step, tmp_path, precision, sampler, micro_batches)
    assert launches[0] == rs.read(tmp_path / "stopped").progress.step
    assert toy.outcome(tmp_path / "stopped") == toy.outcome(tmp_path / "unbroken")


def killable(path, precision, sampler, workers, victim=None, step=0, calls=0):
    armed = []

    def arm(run):
        if rank() == victim and run.progress.step >= step and not armed:
            armed.append(die_at_call(calls))

    toy.train(path, before=arm, **job(precision, sampler, workers, micro_batches=3, epochs=6, save_every=2))


KILLED_JOBS = [(1, "fp16", "fixed"), (2, "bf16", "dynamic"), (3, "fp32", "fixed")]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "precision", "sampler"),
    on_devices(cross([1, 2, 3], PRECISIONS, SAMPLERS, always=KILLED_JOBS), *KILLED_JOBS[:2]),
)
def test_sigkill_at_arbitrary_instants(tmp_path, ranks, precision, sampler):
    dice = random.Random(f"{ranks}{precision}{sampler}")
    on_ranks(ranks, killable, tmp_path / "unbroken", precision, sampler, 0)
    for step, workers in zip((0, 5, 9, 14), dice.sample([0, 0, 1, 2], 4), strict=True):
        victim = dice.randrange(ranks)
        results = attempt(
            ranks, killable, tmp_path / "killed", precision, sampler, workers, victim, step, dice.randrange(12_000)
        )
        assert results[victim] == KILLED
        assert rs.read(tmp_path / "killed").status in ("interrupted", "failed")
    on_ranks(ranks, killable, tmp_path / "killed", precision, sampler, 1)
    assert toy.outcome(tmp_path / "killed") == toy.outcome(tmp_path / "unbroken")
    assert rs.read(tmp_path / "killed").starts[-1]["progress"]["step"] > 0


WITHHELD = {
    "scaler": (Precision, "load_state_dict"),
    "scheduler": (Schedule, "load_state_dict"),
    "sample keys": (sample_reader, "seed_all"),
}


@pytest.mark.parametrize("part", on_devices(sample(WITHHELD, quick=["scaler"]), "scaler"))
def test_the_proof_fails_when_state_is_withheld(tmp_path, monkeypatch, part):
    monkeypatch.setattr(*WITHHELD[part], lambda *_: None)
    # The check of the data would notice missing sample keys first.
    options = {"run": {"precision": "fp16", "may_change": ["data"]}, "max_skips": 1000}
    stopped, unbroken = stopped_and_unbroken(tmp_path, lambda: options)
    assert stopped["state of model"] != unbroken["state of model"]
    assert stopped["train/loss"] != unbroken["train/loss"]


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"save_every": 1, "keep_last": 5}, marks=pytest.mark.device),
        {"save_every": "0.001s", "log_every": 5},
        {"train": toy.loader(num_workers=1)},
        {"train": toy.loader(num_workers=3, prefetch_factor=8)},
        pytest.param({"train": toy.loader(num_workers=2, persistent_workers=True)}, marks=pytest.mark.device),
        pytest.param({"train": toy.loader(num_workers=1, pin_memory=True)}, marks=pytest.mark.accelerator),
        pytest.param(
            {"train": toy.loader(num_workers=1, persistent_workers=True, multiprocessing_context="spawn")},
            marks=pytest.mark.slow,
        ),
    ],
    ids=["saves", "clock", "one worker", "deep prefetch", "persistent", "pinned", "spawned"],
)
def test_workers_and_cadences_change_nothing(tmp_path, unbroken, options):
    toy.train_until(tmp_path, 8, **options)
    toy.train(tmp_path, **options)
    assert toy.outcome(tmp_path) == unbroken


@pytest.mark.device
def test_how_often_it_validates_does_not_change_training(tmp_path):
    often = toy.train(tmp_path / "often", valid=toy.loader(), validate_every=1)
    assert toy.same_bits(often, toy.train(tmp_path / "never", valid=None))


def test_the_folder_may_move(tmp_path, unbroken):
    toy.train_until(tmp_path / "here", 8, run={"config": {"out": tmp_path / "here", "resume": False}})
    (tmp_path / "here").rename(there := tmp_path / "thère [2] *")
    toy.train(there, run={"config": {"out": str(there), "resume": True, "local_rank": 0}})
    assert toy.outcome(there) == unbroken


@pytest.mark.accelerator
def test_a_run_moves_between_the_cpu_and_an_accelerator(tmp_path):
    toy.train_until(tmp_path, 4, run={"device": "cpu"})
    toy.train_until(tmp_path, 8)
    toy.train(tmp_path, run={"device": "cpu"})
    starts = rs.read(tmp_path).starts
    name = torch.get_device_module(DEVICE).get_device_properties(0).name
    assert [start["environment"]["device"] for start in starts] == ["cpu", name, "cpu"]
    assert all("device changed" in " ".join(start["notes"]) for start in starts[1:])


@pytest.mark.device
def test_resumes_with_no_step_between_them(tmp_path, unbroken):
    def crash(run):
        raise OSError("no step")

    toy.train_until(tmp_path, 8)
    for _ in range(3):
        with pytest.raises(OSError, match="no step"):
            toy.train(tmp_path, before=crash)
    toy.train(tmp_path)
    assert toy.outcome(tmp_path) == unbroken


def test_no_consumed_sample_is_read_again(tmp_path):
    toy.train_until(tmp_path, 4, epochs=1)
    toy.train(tmp_path, train=toy.loader(data := toy.Sequences()), epochs=1)
    # The last bundle looks at the next epoch's first batch.
    assert sorted(data.reads[:-2]) == sorted(index for step in toy.samples_by_step(tmp_path)[4:] for index in step)


def test_the_seed_governs_weights_and_order(tmp_path):
    weights = [toy.train(tmp_path / str(seed), run={"seed": seed}, max_steps=3) for seed in (1, 2)]
    assert not torch.equal(weights[0]["unused.weight"], weights[1]["unused.weight"])
    assert toy.samples_by_step(tmp_path / "1") != toy.samples_by_step(tmp_path / "2")


def test_the_number_of_threads_is_restored(tmp_path):
    toy.train_until(tmp_path, 3)
    seen = set()
    torch.set_num_threads(2)
    try:
        toy.train(tmp_path, before=lambda run: seen.add(torch.get_num_threads()))
        assert (seen, torch.get_num_threads()) == ({1}, 2)
    finally:
        torch.set_num_threads(1)


SCHEDULERS = {
    "step": lambda o: lr_scheduler.StepLR(o, 3, 0.5),
    "multistep": lambda o: lr_scheduler.MultiStepLR(o, [2, 5]),
    "lambda": lambda o: lr_scheduler.LambdaLR(o, lambda step: 1 / (1 + step)),
    "multiplicative": lambda o: lr_scheduler.MultiplicativeLR(o, lambda step: 0.9),
    "cosine": lambda o: lr_scheduler.CosineAnnealingLR(o, 12),
    "restarts": lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 2, 2),
    "one cycle": lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=12),
    "cyclic": lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.1, 2, mode="triangular2"),
    "plateau": lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=0, threshold=0.5),
    "sequential": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o, total_iters=3), lr_scheduler.ExponentialLR(o, 0.9)], [3]
    ),
    "chained": lambda o: lr_scheduler.ChainedScheduler(
        [lr_scheduler.ConstantLR(o), lr_scheduler.ExponentialLR(o, 0.9)]
    ),
    "swa": lambda o: torch.optim.swa_utils.SWALR(o, 0.001, anneal_epochs=5),
}


@pytest.mark.parametrize("name", on_devices(sample(SCHEDULERS, quick=["lambda", "plateau", "sequential"]), "plateau"))
def test_any_scheduler(tmp_path, name):
    options = {"scheduler": SCHEDULERS[name], "max_steps": 8, "validate_every": 2}
    stopped, unbroken = stopped_and_unbroken(tmp_path, lambda: options)
    assert stopped == unbroken
    assert len({rate for _, rate in unbroken["train/lr"]}) > 1


OPTIMIZERS = {
    name: {}
    for name, kind in vars(torch.optim).items()
    if isinstance(kind, type) and name not in ("Optimizer", "SparseAdam")
} | {"SGD": {"momentum": 0.9}, "Adam": {"amsgrad": True, "fused": True}, "LBFGS": {"max_iter": 3, "history_size": 4}}


@pytest.mark.parametrize(
    "name",
    on_devices(sample(OPTIMIZERS, quick=["SGD", "Adam", "LBFGS"]), "SGD", "Adam", "NAdam", "Adagrad", "ASGD", "LBFGS"),
)
def test_any_optimizer(tmp_path, name):
    def optimizer(model):
        parameters = [p for p in model.parameters() if p.requires_grad and (p.ndim == 2 or name != "Muon")]
        return getattr(torch.optim, name)(parameters, lr=0.01, **OPTIMIZERS[name])

    stopped, unbroken = stopped_and_unbroken(tmp_path, lambda: {"optimizer": optimizer, "max_steps": 7})
    assert stopped == unbroken
    assert len({score for _, score in unbroken["valid/loss"]}) == 2


@pytest.mark.device
def test_weights_in_half_precision(tmp_path):
    def loss(model, batch):
        return toy.loss(model, {**batch, "frames": batch["frames"].bfloat16()})

    options = {"model": lambda: toy.Net().bfloat16(), "loss": loss, "max_steps": 7}
    stopped, unbroken = stopped_and_unbroken(tmp_path, lambda: options)
    assert stopped == unbroken


def compiled(path, stop_at=None):
    toy.train(
        path,
        model=lambda: torch.compile(toy.Net()),
        train=toy.loader(same_lengths()),
        max_steps=9,
        stop_at=stop_at,
        valid=None,
    )


def same_lengths():
    data = toy.Sequences(23)
    data.lengths = [3] * 23
    return data


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_compiled_model(tmp_path):
    on_ranks(1, compiled, tmp_path / "unbroken", timeout=280)
    # The resumed process meets the two batch shapes in another order.
    assert attempt(1, compiled, tmp_path / "stopped", 5)[0].code == 75
    on_ranks(1, compiled, tmp_path / "stopped")
    assert toy.outcome(tmp_path / "stopped") == toy.outcome(tmp_path / "unbroken")
    toy.Net().load_state_dict(rs.read(tmp_path / "stopped").weights())
