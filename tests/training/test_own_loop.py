"""Loops that users write themselves."""

import copy
import math
import random

import numpy as np
import pytest
import torch
import torch.distributed.nn.functional as collectives
import torch.nn.functional as F
from torch import nn

import resumable as rs
from tests.support import toy
from tests.support.cases import on_devices, slow
from tests.support.devices import DEVICE
from tests.support.errors import all_fail, in_order, raises
from tests.support.ranks import attempt
from tests.support.resuming import assert_exact

RANKS = pytest.mark.parametrize("ranks", [1, slow(3 if DEVICE == "cpu" else 2)])


def plain_step(step, model):
    for batch in step:
        step.backward(toy.loss(model, batch))
    step.update()


def gan(path, stops=False):
    with toy.open_run(path) as run:
        generator, generator_optimizer = run.prepare(nn.Linear(2, 5), toy.adamw, name="generator")
        critic, critic_optimizer = run.prepare(toy.Net(), toy.adamw, name="critic")
        states = []
        for step in run.steps(toy.loader(), max_steps=6, micro_batches=3):
            for batch in step:
                fake = generator(torch.randn(4, 2, device=DEVICE)).detach()
                step.backward(critic(fake).mean() - critic(batch["frames"]).mean(), critic_optimizer)
            step.update(critic_optimizer)
            for _ in step:
                spoiler = math.nan if step.number == 4 else 1
                step.backward(
                    -critic(generator(torch.randn(4, 2, device=DEVICE))).mean() * spoiler, generator_optimizer
                )
            step.update(generator_optimizer)
            states.append(rs.bundle.digest([critic.state_dict(), critic_optimizer.state_dict(), generator.weight]))
            if stops:
                run.preempt()
    return states


@pytest.mark.device
@RANKS
def test_two_optimizers(tmp_path, ranks):
    view = assert_exact(gan, tmp_path, ranks)
    assert {"train/loss", "train/critic/loss"} <= set(view.tags)
    assert set(view.weights(model="generator")) == {"weight", "bias"}


@pytest.mark.device
def test_a_skip_takes_back_the_other_optimizers_update(tmp_path):
    states = gan(tmp_path)
    assert states[1] != states[2] == states[3] != states[4]


def with_tracked_state(path, stops):
    with toy.open_run(path) as run:
        model, optimizer = run.prepare(toy.Net(), toy.adamw)
        scheduler = run.track("scheduler", torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9))
        average = run.track("average", torch.optim.swa_utils.AveragedModel(model))
        window, queue = run.track("window", []), run.track("queue", torch.zeros(3, device=DEVICE))
        vocabulary = run.track("vocabulary", {"<pad>": 0})
        own = [random.Random(1), np.random.default_rng(2), np.random.RandomState(3), torch.Generator().manual_seed(4)]
        for number, generator in enumerate(own):
            run.track(f"generator{number}", generator)
        valid = toy.loader(toy.Sequences(5))
        for step in run.steps(toy.loader(), epochs=2, micro_batches=3):
            for batch in step:
                output = toy.loss(model, batch)
                step.backward(output.loss + queue @ model.head.bias)
                window.append(output.loss.item())  # Differs between the ranks.
            step.update()
            scheduler.step()
            average.update_parameters(model)
            queue += torch.randn(3, device=DEVICE) * random.random() * np.random.rand()
            vocabulary[f"word {len(vocabulary)}"] = step.number
            step.log("own", own[0].random() + own[1].random() + own[2].rand() + torch.rand((), generator=own[3]))
            if step.every(3):
                step.log("window", rs.Mean(np.mean(window or 0), len(window)))
                window.clear()
                weights = copy.deepcopy(model.state_dict())
                model.load_state_dict(average.module.state_dict())
                run.save()  # Waits for the end of the step, when the weights are swapped back.
                run.validate(model, toy.loss, valid)
                model.load_state_dict(weights)
            if stops and run.rank == run.ranks - 1:
                run.preempt()


@pytest.mark.device
@RANKS
def test_tracked_state_and_randomness_between_steps(tmp_path, ranks):
    state = assert_exact(with_tracked_state, tmp_path, ranks).state()
    assert len(state["tracked.vocabulary"]) == 9
    assert ("tracked.window" in state) == (ranks == 1)


def test_tracked_state_is_restored_at_once(tmp_path):
    for words in (["b", "a"], ["a", "b"]):
        with toy.open_run(tmp_path) as run:
            assert run.track("vocabulary", words) == ["b", "a"]
            model, _ = run.prepare(toy.Net(), toy.adamw)
            for step in run.steps(toy.loader(), max_steps=1):
                plain_step(step, model)


def holding_on_to_members(path, stops):
    with toy.open_run(path) as run:
        model, _ = run.prepare(toy.Net(), toy.adamw)
        average = nn.Linear(7, 3, device=DEVICE)
        run.track("average", average.state_dict())
        notes = run.track("notes", {"snapshot": model.state_dict(), "counts": np.zeros(2)})
        losses, counts = notes.setdefault("losses", []), notes["counts"]
        for step in run.steps(toy.loader(), max_steps=5):
            plain_step(step, model)
            average.weight.detach().lerp_(model.head.weight.detach(), 0.5)
            losses.append(step.number)
            counts += 1
            if step.number == 2:  # No longer the model's own tensors, which a resume must not write this into.
                notes["snapshot"] = copy.deepcopy(model.state_dict())
            if stops:
                run.preempt()


@pytest.mark.device
def test_members_of_tracked_containers_keep_their_identity(tmp_path):
    assert assert_exact(holding_on_to_members, tmp_path).state()["tracked.notes"]["losses"] == [1, 2, 3, 4, 5]


def growing(path, stops, rebuilds=True):
    with toy.open_run(path) as run:
        model, _ = run.prepare(toy.Net(), toy.adamw)
        if rebuilds and run.progress.step >= 2:
            model.extra = nn.Linear(3, 3).to(run.device)
        for step in run.steps(toy.loader(), max_steps=5):
            plain_step(step, model)
            if step.number == 2:
                model.extra = nn.Linear(3, 3).to(run.device)
            if stops:
                run.preempt()


@pytest.mark.device
def test_a_model_that_gets_new_layers_must_be_rebuilt(tmp_path):
    with raises(rs.SettingsChanged, in_order("extra.weight", "tensor", "not set")):
        toy.with_stops(growing, tmp_path / "forgetful", stops=True, rebuilds=False)
    assert_exact(growing, tmp_path)


class Restless(nn.Module):
    """Keeps state in every place that a module can."""

    def __init__(self):
        super().__init__()
        self.net, self.calls = toy.Net(), 0
        self.register_buffer("scratch", torch.zeros(()), persistent=False)
        self.register_buffer("growing", torch.zeros(0))
        self.register_buffer("late", None)

    def forward(self, frames):
        self.calls += 1
        if not hasattr(self, "first"):
            self.register_buffer("first", frames[0].clone())
        self.scratch = self.scratch + frames.mean()
        self.growing = torch.cat([self.growing, frames[0, :1]])
        self.late = frames.mean() if self.late is None else self.late
        return self.net(frames + self.first + self.scratch + self.growing.sum() + self.late + self.calls)

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def changing_as_it_goes(path, stops):
    with toy.open_run(path) as run:
        model = Restless()
        model.net.head.requires_grad_(False)
        model, optimizer = run.prepare(model, lambda model: torch.optim.AdamW(model.net.first.parameters()))
        for step in run.steps(toy.loader(), max_steps=6, micro_batches=run.ranks):
            if step.number == 2:
                model.net.head.requires_grad_(True)
                optimizer.add_param_group({"params": list(model.net.head.parameters()), "lr": 0.1})
            if step.number == 3:
                model.net.norm.eval()
                optimizer.param_groups[0]["lr"] = 0.05
            plain_step(step, model)
            if stops:
                run.preempt()


@pytest.mark.device
def test_a_model_and_optimizer_that_change_on_the_way(tmp_path):
    assert assert_exact(changing_as_it_goes, tmp_path).history("train/lr/1")[0] == (2, 0.1)


class Tiring(toy.Sequences):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return index, torch.full((2, 5), float(self.epoch))


def test_a_data_set_is_told_its_epoch(tmp_path):
    with toy.open_run(tmp_path) as run:
        train = toy.loader(torch.utils.data.Subset(Tiring(4), range(4)), num_workers=1, persistent_workers=True)
        seen = [int(batch["frames"][0, 0]) for step in run.steps(train, epochs=3) for batch in step]
    assert seen == [0, 0, 1, 1, 2, 2]


def leaving(path, how=None, at=4):
    with toy.open_run(path) as run:
        model, _ = run.prepare(toy.Net(), toy.adamw)
        for step in run.steps(toy.loader(), max_steps=6, micro_batches=2, save_every=2):
            here = step.number == at
            for batch in step:
                step.backward(toy.loss(model, batch))
                if here and how == "raise":
                    raise ZeroDivisionError("mine")
            if here and how == "break early":
                break
            if here and how == "continue":
                continue
            step.update()
            if here and how == "break late":
                break
            if here and how == "stop":
                run.stop()
    return model.state_dict()


@pytest.mark.device
@pytest.mark.parametrize(("how", "kept"), [("break early", 3), ("break late", 4)])
def test_a_break_keeps_whole_steps_only(tmp_path, how, kept):
    weights = leaving(tmp_path / "left", how)
    assert toy.same_bits(weights, leaving(tmp_path / "stopped", "stop", kept))
    assert toy.same_bits(weights, rs.read(tmp_path / "left").weights())
    for name in "left", "unbroken":
        leaving(tmp_path / name)
    assert toy.outcome(tmp_path / "left") == toy.outcome(tmp_path / "unbroken")


@pytest.mark.device
def test_an_exception_is_recorded_and_saves_no_half_step(tmp_path):
    with pytest.raises(ZeroDivisionError):
        leaving(tmp_path / "failed", "raise")
    view = rs.read(tmp_path / "failed")
    assert (view.status, view.starts[0]["stop"]["cause"]) == ("failed", "ZeroDivisionError: mine")
    for name in "failed", "unbroken":
        leaving(tmp_path / name)
    assert toy.outcome(tmp_path / "failed") == toy.outcome(tmp_path / "unbroken")


@pytest.mark.device
def test_continue_skips_the_step(tmp_path):
    assert toy.same_bits(leaving(tmp_path / "a", "continue", 6), leaving(tmp_path / "b", "stop", 5))
    assert [skip["step"] for skip in rs.read(tmp_path / "a").skips] == [6]


def test_a_stopped_run_stays_stopped(tmp_path):
    leaving(tmp_path, "stop")
    leaving(tmp_path)
    assert (rs.read(tmp_path).status, rs.read(tmp_path).progress.step) == ("early_stopped", 4)


def contrastive(path, stops):
    with toy.open_run(path) as run:
        model, _ = run.prepare(nn.Linear(5, 3), toy.adamw)
        data = rs.Loader(torch.randn(22, 5), batch_size=2)

        def loss(model, batch):
            own = model(batch)
            return F.cross_entropy(
                own @ torch.cat(collectives.all_gather(own)).T, torch.arange(len(own), device=DEVICE)
            )

        for step in run.steps(data, epochs=2, micro_batches=6, equal_shares=True):
            for batch in step:
                step.backward(loss(model, batch))
            step.update()
            run.validate(model, loss, data)
            if stops:
                run.preempt()


@pytest.mark.slow
def test_collectives_inside_the_loss(tmp_path):
    view = assert_exact(contrastive, tmp_path, ranks=3)
    assert view.starts[0]["notes"] == ["Equal shares leave 1 samples out of each epoch."]
    all_fail(2, [rs.SettingsChanged, in_order("ranks", 3, 2)], contrastive, tmp_path / "stopped", False)


def parting(path, how):
    with toy.open_run(path) as run:
        model, _ = run.prepare(toy.Net(), toy.adamw)
        for step in run.steps(toy.loader(), max_steps=5):
            odd_one = run.rank == 1 and step.number == 2
            if odd_one and how == "continue":
                continue
            plain_step(step, model)
            if odd_one and how == "break":
                break
            if odd_one and how == "validate":
                run.validate(model, toy.loss, toy.loader())
            if odd_one and how == "stop":
                run.stop()
    return run.progress.step


@pytest.mark.slow
@pytest.mark.parametrize("how", on_devices(["continue", "break", "validate"], "continue"))
def test_ranks_that_part_ways_get_an_error_and_no_hang(tmp_path, how):
    all_fail(2, ["ranks_out_of_sync"], parting, tmp_path, how, timeout=60)


@pytest.mark.slow
def test_one_rank_can_stop_all(tmp_path):
    assert attempt(3, parting, tmp_path, "stop") == [2, 2, 2]


def clip_by_hand(step, model):
    step.backward(model.head.bias.sum())
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    step.update()


@pytest.mark.device
@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (lambda step, model, optimizer: optimizer.step(), ["direct_optimizer_step", "step.update"]),
        (
            lambda step, model, _: (model.head.bias.sum().backward(), step.update()),
            ["direct_backward", "step.backward"],
        ),
        (lambda step, *_: [step.update() for _ in step], ["update_inside_batches"]),
        (lambda step, model, _: (plain_step(step, model), step.update()), ["second_update"]),
        (lambda step, model, _: step.backward(model.head.bias), ["loss_not_scalar", "(3,)"]),
        (lambda step, *_: step.backward(torch.ones(())), ["loss_without_gradient"]),
        (lambda step, *_: step.backward(1.0), ["bad_loss_result", "float"]),
        (lambda step, model, _: step.backward(rs.Output(model.head.bias.sum(), -1)), ["bad_weight", "-1"]),
        (lambda step, model, _: clip_by_hand(step, model), ["gradients_changed", "step.update"]),
        (lambda step, *_: step.log("loss", 1), ["reserved_metric", "loss"]),
        (lambda step, *_: step.log("many", torch.ones(2)), ["not_one_number", "train/many"]),
    ],
)
def test_mistakes_in_a_step_are_named(tmp_path, body, expected):
    with raises(*expected), toy.open_run(tmp_path) as run:
        model, optimizer = run.prepare(toy.Net(), toy.adamw)
        for step in run.steps(toy.loader()):
            body(step, model, optimizer)


def test_what_cannot_be_changed_in_place_cannot_be_tracked(tmp_path):
    with raises(rs.UnstorableState, "'best'", "float"), toy.open_run(tmp_path) as run:
        run.track("best", 0.5)


def test_state_that_is_made_empty_holds_no_stray_bytes(tmp_path):
    with toy.open_run(tmp_path) as run:
        state = run.track("state", {"early": torch.empty(1000)})
        for step in run.steps(toy.loader(), max_steps=3):
            state[f"in step {step.number}"] = torch.empty(1000)
    stored = rs.read(tmp_path).state()["tracked.state"]
    assert [tensor.isnan().all() for tensor in stored.values()] == [True] * 4
    assert torch.utils.deterministic.fill_uninitialized_memory
