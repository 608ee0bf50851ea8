"""Optimizers and schedulers that torch's own `state_dict` and `load_state_dict` would not bring back."""

import functools
import math

import pytest
import pytorch_optimizer
import schedulefree
import torch
import torch.distributed as dist
from torch.optim import lr_scheduler

import resumable as rs
from tests.support import toy
from tests.support.cases import slow
from tests.support.errors import raises
from tests.support.ranks import rank
from tests.support.resuming import assert_exact, fitting, rows, small_model, square


class Projector:
    def __init__(self, gradient):
        self.basis = torch.linalg.qr(gradient.reshape(len(gradient), -1).cpu())[0].to(gradient.device)


class Odd(torch.optim.Optimizer):
    """It keeps objects, nested integers, views of one buffer, and entries by a parameter's id."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05})
        first = self.param_groups[0]["params"][0]
        self.flat = first.new_zeros(100)
        self.by_id = {}

    @torch.no_grad()
    def step(self):
        self.flat *= 0.5
        for group in self.param_groups:
            for number, parameter in enumerate(group["params"]):
                state = self.state[parameter]
                if not state:
                    state["view"] = self.flat[number : number + 1]
                    state["nested"] = [{"order": torch.arange(len(parameter), device=parameter.device).flip(0)}]
                    state["projector"] = Projector(parameter.grad)
                self.by_id[id(parameter)] = self.by_id.get(id(parameter), 0) + 1
                state["view"] += 1
                factor = state["view"] / self.by_id[id(parameter)] + state["projector"].basis.sum()
                parameter -= group["lr"] * factor * parameter.grad[state["nested"][0]["order"]]


class Slow:
    """A wrapper that is no torch optimizer, and has no state dict."""

    def __init__(self, inner):
        self.inner = inner
        self.param_groups = inner.param_groups
        self.slow = [parameter.detach().clone() for parameter in inner.param_groups[0]["params"]]
        self.count = 0

    def zero_grad(self):
        self.inner.zero_grad()

    @torch.no_grad()
    def step(self):
        self.inner.step()
        self.count += 1
        if self.count % 2 == 0:
            for parameter, slow_weights in zip(self.param_groups[0]["params"], self.slow, strict=True):
                parameter.copy_(slow_weights.lerp_(parameter, 0.5))


def adam(model):
    return torch.optim.Adam(model.parameters(), 0.05)


def odd(model):
    return Odd(model.parameters())


def slow_adam(model):
    return Slow(adam(model))


def lookahead(model):
    return pytorch_optimizer.Lookahead(adam(model), k=2)


@pytest.mark.device
@pytest.mark.parametrize(
    ("optimizer", "ranks"), [(odd, 1), (slow_adam, 1), (lookahead, 1), slow(odd, 2), slow(lookahead, 2)]
)
def test_all_that_an_optimizer_holds_comes_back(tmp_path, optimizer, ranks):
    assert_exact(fitting, tmp_path, ranks, optimizer=optimizer)


def test_a_wrapper_takes_a_new_learning_rate_and_keeps_its_state(tmp_path):
    def train(path, stops, rate):
        def schedule(run):
            if run.progress.step == 3 and not stops:
                made[0].optimizer.param_groups[0]["lr"] = 0.01

        def optimizer(model):
            made.append(pytorch_optimizer.Lookahead(torch.optim.Adam(model.parameters(), rate), k=2))
            return made[0]

        made = []
        return fitting(
            path, stops, optimizer=optimizer, run={"may_change": ["lr"]}, before=schedule if rate == 0.05 else None
        )

    with toy.preempted():
        train(tmp_path / "changed", 3, 0.05)
    assert toy.same_bits(train(tmp_path / "changed", False, 0.01), train(tmp_path / "by hand", False, 0.05))


def two_updates(path, skipped_step):
    with toy.open_run(path) as run:
        first, first_optimizer = run.prepare(small_model, lookahead)
        second, second_optimizer = run.prepare(small_model, odd)
        for step in run.steps(rs.Loader(rows(2), batch_size=2), max_steps=5 if skipped_step else 4):
            for model, optimizer in (first, first_optimizer), (second, second_optimizer):
                for _ in step:
                    is_bad = model is second and step.number == skipped_step
                    step.backward(square(model, rows() * (math.nan if is_bad else 1)), optimizer)
                step.update(optimizer)
    return first.state_dict()


@pytest.mark.parametrize("skipped_step", [1, 2])
def test_a_wrappers_update_is_taken_back_whole(tmp_path, skipped_step):
    assert toy.same_bits(two_updates(tmp_path / "skipped", skipped_step), two_updates(tmp_path / "plain", None))


class SharedOut(torch.optim.SGD):
    """Each rank steps some of the parameters, and keeps momentum only for those."""

    def step(self):
        parameters = self.param_groups[0]["params"]
        ranks = dist.get_world_size() if dist.is_initialized() else 1
        for number, parameter in enumerate(parameters):
            if number % ranks != rank():
                parameter.grad = None
        super().step()
        for number, parameter in enumerate(parameters if ranks > 1 else []):
            dist.broadcast(parameter.data, number % ranks)


def shared_out(model):
    return SharedOut(model.parameters(), 0.05, momentum=0.9)


class WithHistory(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            history = self.state[parameter].setdefault("history", [])
            history[:] = [*history[-2:], parameter.grad.clone()]
            parameter -= self.param_groups[0]["lr"] * sum(history)


def with_history(model):
    return WithHistory(model.parameters())


@pytest.mark.slow
@pytest.mark.parametrize(("optimizer", "engine"), [(shared_out, "ddp"), (with_history, "fsdp")])
def test_state_that_differs_by_rank_is_exact_and_ties_the_run_to_its_ranks(tmp_path, optimizer, engine):
    assert_exact(fitting, tmp_path, 2, optimizer=optimizer, run={"engine": engine})
    with raises(rs.SettingsChanged, "optimizer.state", 2):
        fitting(tmp_path / "stopped", optimizer=optimizer, max_steps=8)
    fitting(tmp_path / "stopped", optimizer=optimizer, max_steps=8, run={"may_change": ["optimizer.state"]})


def test_what_an_optimizer_cannot_store_is_refused_after_one_step(tmp_path):
    class WithFunctions(torch.optim.SGD):
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                self.state[parameter]["project"] = lambda gradient: gradient

    with raises(rs.UnstorableState, "optimizer.state", "function"):
        fitting(tmp_path, optimizer=lambda model: WithFunctions(model.parameters()), max_steps=300)
    assert rs.read(tmp_path).progress.step == 1


def test_an_optimizers_own_zero_grad_is_called_after_each_update(tmp_path):
    calls = []

    class Clearing(torch.optim.SGD):
        def zero_grad(self):
            calls.append("zero_grad")

        def step(self):
            calls.append("step")

    fitting(tmp_path, optimizer=lambda model: Clearing(model.parameters()), max_steps=2)
    assert calls == ["zero_grad", "step", "zero_grad", "step", "zero_grad"]


def schedule_free(model):
    return schedulefree.AdamWScheduleFree(model.parameters(), 0.05, foreach=False)


@pytest.mark.device
@pytest.mark.parametrize(("engine", "ranks"), [("ddp", 1), slow("fsdp", 2)])
def test_an_optimizer_with_modes_resumes_exactly_and_exports_what_it_has_validated(tmp_path, engine, ranks):
    view = assert_exact(fitting, tmp_path, ranks, optimizer=schedule_free, run={"engine": engine})
    model = small_model()
    scores = []
    for raw in False, True:
        model.load_state_dict(view.weights(raw=raw))
        scores.append(square(model, rows(4)).item())
    assert scores[0] == pytest.approx(view.latest("valid/loss")[1], rel=1e-4) != scores[1]


def test_switching_modes_leaves_no_trace_and_fit_returns_the_validated_weights(tmp_path):
    often = fitting(tmp_path / "often", optimizer=schedule_free, validate_every=1, save_every=1)
    assert toy.same_bits(often, fitting(tmp_path / "never", optimizer=schedule_free, valid=None))
    assert toy.same_bits(often, rs.read(tmp_path / "often").weights())


class Warmup(lr_scheduler.LRScheduler):
    """It holds another scheduler, which its state dict therefore holds as an object."""

    def __init__(self, optimizer, then):
        self.then = then
        super().__init__(optimizer)

    def step(self):
        self.last_epoch += 1
        if self.last_epoch > 1:
            self.then.step()


def nested(optimizer, period=3):
    return Warmup(optimizer, lr_scheduler.StepLR(optimizer, period, 0.5))


def test_a_scheduler_that_holds_another_resumes_and_compares_its_options(tmp_path):
    assert_exact(fitting, tmp_path, scheduler=nested)
    with raises(rs.SettingsChanged, "scheduler.then"):
        fitting(tmp_path / "stopped", scheduler=functools.partial(nested, period=2), max_steps=8)


class Counted:
    """Of timm's kind: it is told the counts, and heeds one of them."""

    def __init__(self, optimizer, by_epoch):
        self.optimizer = optimizer
        self.by_epoch = by_epoch

    def step(self, epoch):
        if self.by_epoch:
            self.optimizer.param_groups[0]["lr"] = 0.05 / (1 + epoch)

    def step_update(self, updates):
        if not self.by_epoch:
            self.optimizer.param_groups[0]["lr"] = 0.05 / (1 + updates)


@pytest.mark.parametrize(("by_epoch", "counts"), [(True, [0, 0, 0, 1, 1, 1]), (False, [0, 1, 2, 3, 4, 5])])
def test_a_scheduler_that_takes_counts_is_told_both(tmp_path, by_epoch, counts):
    view = assert_exact(fitting, tmp_path, scheduler=functools.partial(Counted, by_epoch=by_epoch))
    assert [rate for _, rate in view.history("train/lr")] == [0.05 / (1 + count) for count in counts]
