"""What may change at a resume, what is refused, and going back."""

import functools

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.optim import lr_scheduler

import resumable as rs
from tests.support import toy
from tests.support.errors import in_order, raises, shows


def wider():
    model = toy.Net()
    model.unused = nn.Linear(3, 4)
    return model


def two_groups(model):
    return [{"params": model.first.parameters()}, {"params": model.head.parameters()}]


class Reordered(toy.Sequences):
    def __getitem__(self, index):
        return super().__getitem__(22 - index)


@pytest.mark.parametrize(
    ("change", "shown", "name"),
    [
        ({"run": {"seed": 2}}, ["seed", 1, 2], "seed"),
        ({"run": {"precision": "bf16"}}, ["precision", "fp32", "bf16"], "precision"),
        ({"run": {"config": {"a": {"b": 1}}}}, ["config.a.b", "not set", 1], "a"),
        ({"optimizer": lambda model: toy.adamw(model, 0.5)}, ["lr", "[0.02, 0.02]", "[0.5, 0.5]"], "lr"),
        ({"optimizer": lambda model: torch.optim.SGD(two_groups(model))}, ["AdamW", "SGD"], "optimizer"),
        ({"scheduler": lambda o: rs.optim.WarmupLR(o, 9)}, ["warmup_steps", "[4, 4]", "[9, 9]"], "warmup_steps"),
        ({"scheduler": None}, ["scheduler.class", "WarmupLR"], "scheduler"),
        ({"model": wider}, ["unused.weight", "float32[3, 3]", "float32[4, 3]"], "model"),
        ({"train": toy.loader(batch_size=3)}, ["batch_size", 2, 3], "batch_size"),
        ({"train": toy.loader(toy.Sequences(30))}, ["data.samples", 23, 30], "data"),
        ({"train": toy.loader(Reordered())}, ["step", 9], "data"),
        ({"micro_batches": 3}, ["micro_batches", 2, 3], "micro_batches"),
        ({"clip_norm": None}, ["clip_norm", 0.5, None], "clip_norm"),
        ({"mode": "max"}, ["mode", "min", "max"], "mode"),
    ],
)
def test_a_change_is_refused_until_it_is_named(tmp_path, change, shown, name):
    toy.train_until(tmp_path, 8)
    with raises(rs.SettingsChanged, "may_change", in_order(*shown)):
        toy.train(tmp_path, **change)
    assert (rs.read(tmp_path).status, len(rs.read(tmp_path).starts)) == ("preempted", 1)
    toy.train_until(tmp_path, 9, **change | {"run": {**change.get("run", {}), "may_change": [name]}})
    assert any(shows(note, in_order(*shown)) for note in rs.read(tmp_path).starts[-1]["notes"])
    toy.train(tmp_path, **change)  # It is the run's setting now.
    assert rs.read(tmp_path).status == "completed"


def test_a_new_rate_applies_at_the_present_point_of_the_schedule(tmp_path):
    faster = {"optimizer": lambda model: toy.adamw(model, 0.1)}
    toy.train_until(tmp_path / "changed", 8)
    toy.train(tmp_path / "changed", run={"may_change": ["lr"]}, **faster)
    toy.train(tmp_path / "always", **faster)
    assert rs.read(tmp_path / "changed").history("train/lr")[8:] == rs.read(tmp_path / "always").history("train/lr")[8:]


@pytest.mark.parametrize(
    "schedule",
    [
        lr_scheduler.CosineAnnealingLR,
        lambda o, length: lr_scheduler.LambdaLR(o, lambda step: 1 - step / length),
        lambda o, length: lr_scheduler.SequentialLR(
            o, [lr_scheduler.LinearLR(o), lr_scheduler.LambdaLR(o, lambda step: 1 - step / length)], [2]
        ),
    ],
    ids=["cosine", "hidden in a function", "nested"],
)
def test_extending_a_schedule_that_knows_its_length_is_a_choice(tmp_path, schedule):
    longer = {"max_steps": 12, "scheduler": lambda optimizer: schedule(optimizer, 12)}
    toy.train(tmp_path / "extended", max_steps=6, scheduler=lambda optimizer: schedule(optimizer, 6))
    with raises(rs.SettingsChanged, "scheduler"):
        toy.train(tmp_path / "extended", **longer)
    for name in "extended", "always":
        toy.train(tmp_path / name, run={"may_change": ["scheduler"]}, **longer)
    assert (
        rs.read(tmp_path / "extended").history("train/lr")[6:] == rs.read(tmp_path / "always").history("train/lr")[6:]
    )


@pytest.mark.parametrize("sampler", ["fixed", "dynamic"])
def test_smaller_micro_batches_keep_each_steps_samples(tmp_path, sampler):
    before = {"train": toy.loader(sampler=sampler, batch_size=4), "micro_batches": 2}
    toy.train(tmp_path / "unbroken", **before)
    toy.train_until(tmp_path / "changed", 2, **before)
    sizes = []

    def loss(model, batch):
        sizes.append(len(batch["ids"]) * (5 if sampler == "fixed" else int(max(1 + batch["ids"] * 5 % 7))))
        return toy.loss(model, batch)

    after = {"train": toy.loader(sampler=sampler, batch_size=2), "micro_batches": 4, "valid": None, "loss": loss}
    named = {"may_change": ["train", "micro_batches", "valid"]}
    toy.with_stops(toy.train, tmp_path / "changed", run=named, stop_at="every step", **after)
    assert toy.samples_by_step(tmp_path / "changed") == toy.samples_by_step(tmp_path / "unbroken")
    assert max(sizes) <= 10


def test_another_step_size_repeats_and_loses_nothing(tmp_path):
    toy.train_until(tmp_path, 2)
    toy.with_stops(toy.train, tmp_path, run={"may_change": ["micro_batches"]}, micro_batches=4, stop_at="every step")
    steps = toy.samples_by_step(tmp_path)
    assert list(map(len, steps)) == [4, 4, 8, 7, 8, 8, 7, 8, 8, 7]
    for epoch in steps[:4], steps[4:7], steps[7:]:
        assert sorted(index for step in epoch for index in step) == list(range(23))


def test_wrappers_leave_no_mark_on_the_names(tmp_path):
    def wrapped():
        model = toy.Net()
        model.second = checkpoint_wrapper(model.second)
        return torch.compile(model, backend="eager")

    toy.train_until(tmp_path / "wrapped", 1, model=wrapped, valid=None)
    assert list(rs.read(tmp_path / "wrapped").weights()) == list(toy.Net().state_dict())
    for name in "wrapped", "plain":
        toy.train(tmp_path / name, valid=None)
    assert toy.outcome(tmp_path / "wrapped") == toy.outcome(tmp_path / "plain")


def test_going_back_replaces_the_later_history_once(tmp_path):
    options = {"save_every": 3, "keep_last": 10}
    toy.train(tmp_path, **options)
    before, view = rs.read(tmp_path).history("train/loss"), rs.read(tmp_path)
    again = {"run": {"resume": 6, "may_change": ["lr"]}, "optimizer": lambda model: toy.adamw(model, 0.001), **options}
    toy.train_until(tmp_path, 10, **again)
    toy.train(tmp_path, **again)  # A requeued job repeats its command.
    assert [start["progress"]["step"] for start in view.starts] == [0, 6, 10]
    after = view.history("train/loss")
    assert [step for step, _ in after] == list(range(1, 19))
    assert after[:7] == before[:7] and after[7] != before[7]


def test_going_back_again_with_other_settings(tmp_path):
    toy.train(tmp_path, keep_last=10)
    for lr in 0.1, 0.001:
        run = {"resume": 6, "may_change": ["lr"]}
        toy.train(tmp_path, run=run, optimizer=functools.partial(toy.adamw, lr=lr), keep_last=10)
    assert [start["progress"]["step"] for start in rs.read(tmp_path).starts] == [0, 6, 6]
    assert rs.read(tmp_path).history("train/lr")[-1][1] < 0.001


def test_going_back_to_a_bundle_that_is_not_there_lists_those_that_are(tmp_path):
    toy.train(tmp_path)
    with raises("no_such_checkpoint", 5, "step-00000018"):
        toy.train(tmp_path, run={"resume": 5})


def test_only_the_top_level_config_file_is_free_to_change(tmp_path):
    toy.train(tmp_path, run={"config": {"config": "a.yaml", "model": {"config": "relu.yaml"}}}, max_steps=1)
    with raises(rs.SettingsChanged, "config.model.config"):
        toy.train(tmp_path, run={"config": {"config": "a.yaml", "model": {"config": "tanh.yaml"}}}, max_steps=2)
    toy.train(tmp_path, run={"config": {"config": "b.yaml", "model": {"config": "relu.yaml"}}}, max_steps=2)


def test_a_script_may_try_again_after_a_refusal(tmp_path):
    def script(path, batch_sizes, epochs):
        with toy.open_run(path) as run:
            model, _ = run.prepare(toy.Net(), toy.adamw)
            for batch_size in batch_sizes[:-1]:
                with raises(rs.SettingsChanged, "batch_size"):
                    run.steps(toy.loader(batch_size=batch_size), epochs=epochs)
            for step in run.steps(toy.loader(batch_size=batch_sizes[-1]), epochs=epochs):
                for batch in step:
                    step.backward(toy.loss(model, batch))
                step.update()

    script(tmp_path / "whole", [4], epochs=2)
    script(tmp_path / "cut", [4], epochs=1)
    script(tmp_path / "cut", [2, 4], epochs=2)
    assert toy.outcome(tmp_path / "whole") == toy.outcome(tmp_path / "cut")
