"""Lazy layers, pruning and parametrizations, wherever a script applies them."""

import math

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import resumable as rs
from tests.support import toy
from tests.support.cases import slow
from tests.support.errors import raises
from tests.support.resuming import assert_exact, fitting, rows, small_model, square


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0
        self.register_buffer("noise", torch.rand(()))

    def forward(self, weight):
        return weight * (1 + self.noise)


def pruning(layer, step):
    if step in (2, 4):
        prune.l1_unstructured(layer, "weight", 0.3)
    if step == 5:
        prune.remove(layer, "weight")


def parametrizing(layer, step):
    if step == 2:
        parametrize.register_parametrization(layer, "weight", Scaled().to(layer.bias.device))
    if step == 3:
        parametrizations.spectral_norm(layer)
    if step == 5:
        parametrize.remove_parametrizations(layer, "weight")


def unpruning(layer, step):
    if step == 0:
        prune.random_unstructured(layer, "weight", 0.3)
    if step == 3:
        prune.remove(layer, "weight")


def restructuring(path, stops, change, again=None, average=None):
    with toy.open_run(path) as run:
        model = small_model()
        change(model[0], 0)
        is_pruned = 2 <= run.progress.step < 5
        if again == "before prepare" and is_pruned:
            prune.identity(model[0], "weight")
        model, _ = run.prepare(
            rs.Model(model, average=average), lambda model: torch.optim.Adam(model.parameters(), 0.05)
        )
        if again == "after prepare" and is_pruned:
            prune.identity(model[0], "weight")
        for step in run.steps(rs.Loader(rows(), batch_size=2), micro_batches=2, max_steps=7):
            change(model[0], step.number)
            for batch in step:
                step.backward(square(model, batch))
            step.update()
            if stops:
                run.preempt()


@pytest.mark.device
@pytest.mark.parametrize("average", [None, 0.9])
@pytest.mark.parametrize("change", [pruning, parametrizing, unpruning])
def test_a_resume_repeats_what_the_loop_has_done_to_a_layer(tmp_path, change, average):
    view = assert_exact(restructuring, tmp_path, change=change, average=average)
    small_model().load_state_dict(view.weights())


@pytest.mark.parametrize(("again", "ranks"), [("before prepare", 1), ("after prepare", 1), slow(None, 2)])
def test_the_script_may_prune_again_itself(tmp_path, again, ranks):
    assert_exact(restructuring, tmp_path, ranks, change=pruning, again=again)


def lazy_model():
    return nn.Sequential(nn.LazyLinear(6), nn.LazyBatchNorm1d(), nn.LazyLinear(1))


def averaged_lazy_model():
    return rs.Model(lazy_model, average=0.9)


@pytest.mark.device
@pytest.mark.parametrize(("engine", "ranks"), [("ddp", 1), slow("ddp", 2), slow("elastic", 2)])
def test_lazy_layers_need_no_call_first(tmp_path, engine, ranks, recwarn):
    view = assert_exact(fitting, tmp_path, ranks, model=averaged_lazy_model, run={"engine": engine})
    assert view.info()["models"]["model"]["parameters"] == 49
    assert not toy.same_bits(view.weights(), view.weights(raw=True))
    if engine == "elastic":
        fitting(tmp_path / "alone", model=averaged_lazy_model, run={"engine": engine})
        assert toy.outcome(tmp_path / "alone") == toy.outcome(tmp_path / "unbroken")


def test_a_skipped_first_step_leaves_a_lazy_layers_statistics_sound(tmp_path):
    def loss(model, batch):
        return square(model, batch * (1 if steps[-1] else math.nan))

    steps = []
    weights = fitting(
        tmp_path,
        model=lazy_model,
        make_loss=lambda: loss,
        before=lambda run: steps.append(run.progress.step),
        run={"leave_out": "*.steps"},
    )
    assert rs.read(tmp_path).progress.skipped_steps == 1 and weights["1.running_mean"].isfinite().all()


def test_a_lazy_layer_that_gets_no_input_is_refused_in_the_first_step(tmp_path):
    def model():
        return nn.ModuleDict({"used": nn.LazyLinear(1), "spare": nn.LazyLinear(1)})

    with raises("lazy_model", "model.spare.weight"):
        fitting(tmp_path, model=model, make_loss=lambda: lambda model, batch: square(model.used, batch))


def test_an_average_follows_a_hook_that_renames_keys(tmp_path):
    def rename(module, state, prefix, old, new):
        state[prefix + new] = state.pop(prefix + old)

    def model():
        layer = nn.Linear(4, 1)
        layer.register_state_dict_post_hook(lambda module, state, prefix, _: rename(module, state, prefix, "bias", "b"))
        layer.register_load_state_dict_pre_hook(
            lambda module, state, prefix, *_: rename(module, state, prefix, "b", "bias")
        )
        return rs.Model(layer, average=0.9)

    view = assert_exact(fitting, tmp_path, model=model)
    assert not torch.equal(view.weights()["b"], view.weights(raw=True)["b"])
