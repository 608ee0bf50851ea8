"""State in plain attributes, closures and tracked objects, which no state dict declares."""

import collections
import functools
import itertools
import math
import random
import time
import types

import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn

import resumable as rs
from tests.support import toy
from tests.support.cases import on_devices, slow
from tests.support.devices import DEVICE, needs_deepspeed
from tests.support.errors import all_fail, raises, shows
from tests.support.ranks import on_ranks, rank
from tests.support.resuming import assert_exact, fitting, rows, small_model, square


class Restless(nn.Module):
    """Its every call changes attributes of each kind, and they change its output."""

    def __init__(self):
        super().__init__()
        self.calls = 0
        self.mean = None
        self.total = torch.zeros(4)
        self.recent = collections.deque(maxlen=3)
        self.notes = {"array": np.zeros(2)}
        self.generators = (random.Random(0), np.random.default_rng(0), torch.Generator().manual_seed(0))

    def forward(self, batch):
        self.calls += 1
        mean = batch.detach().mean(0)
        self.mean = mean if self.mean is None else self.mean.lerp_(mean, 0.3)
        self.total.data += mean.cpu()
        self.recent.append(mean.sum())
        self.notes["array"] += 0.1
        python, numpy, torchs = self.generators
        noise = python.random() + numpy.random() + torch.rand((), generator=torchs).item() + self.notes["array"][0]
        return batch + self.mean + self.total.to(batch.device) + sum(self.recent) + noise + self.calls / 10


def restless_model():
    return nn.Sequential(Restless(), small_model())


def closure():
    calls = 0
    seen = []

    def loss(model, batch):
        nonlocal calls
        calls += 1
        seen.append(calls)
        return square(model, batch) * (calls + sum(seen))

    return loss


def with_counters():
    turns = itertools.count(1, 2)
    factors = iter(range(1, 100))
    return lambda model, batch: square(model, batch) * (next(turns) + next(factors))


class LossObject:
    shared = 0

    def __init__(self):
        LossObject.shared = 0
        self.criterion = Restless()

    def __call__(self, model, batch):
        LossObject.shared += 1
        return square(model, self.criterion(batch)) * LossObject.shared


def with_a_global():
    globals()["CALLS"] = 0
    return counting_loss


def counting_loss(model, batch):
    global CALLS
    CALLS += 1
    return square(model, batch) * CALLS


def with_function_attribute():
    def loss(model, batch):
        loss.calls += 1
        return square(model, batch) * loss.calls

    loss.calls = 0
    return loss


def with_library_objects():
    points = torch.quasirandom.SobolEngine(1)
    table = collections.UserDict(calls=0)

    def loss(model, batch):
        table["calls"] += 1
        return square(model, batch) * (points.draw().item() + table["calls"])

    return loss


LOSSES = {
    "function attribute": with_function_attribute,
    "library objects": with_library_objects,
    "closure": closure,
    "counters": with_counters,
    "object": LossObject,
    "method": lambda: LossObject().__call__,
    "partial": lambda: functools.partial(lambda inner, model, batch: square(model, inner(batch)), Restless()),
    "global": with_a_global,
}
ENGINES = [("ddp", 1), ("elastic", 1), slow("ddp", 2), slow("elastic", 2), slow("fsdp", 2), slow("zero3", 2)]


@pytest.mark.parametrize(("engine", "ranks"), on_devices(ENGINES, ("ddp", 1), ("elastic", 2)))
def test_plain_attributes_and_closures_resume_exactly(tmp_path, engine, ranks):
    if engine == "zero3":
        needs_deepspeed()
        engine = rs.DeepSpeed(stage=3)
    assert_exact(fitting, tmp_path, ranks, model=restless_model, make_loss=closure, run={"engine": engine})


@pytest.mark.parametrize("name", LOSSES)
def test_each_kind_of_loss_resumes_exactly_and_only_if_it_is_not_left_out(tmp_path, name):
    assert_exact(fitting, tmp_path, make_loss=LOSSES[name])
    with pytest.raises(AssertionError):
        assert_exact(fitting, tmp_path / "left out", make_loss=LOSSES[name], run={"leave_out": "loss.*"})


@pytest.mark.device
def test_validating_changes_no_attribute(tmp_path):
    options = {"model": restless_model, "make_loss": closure}
    assert toy.same_bits(
        fitting(tmp_path / "often", validate_every=1, **options), fitting(tmp_path / "never", valid=None, **options)
    )


def test_a_skipped_step_takes_back_its_passes_but_not_what_the_loop_sets(tmp_path):
    with toy.open_run(tmp_path) as run:
        model, _ = run.prepare(restless_model, lambda model: torch.optim.SGD(model.parameters(), 0.01))
        for step in run.steps(rs.Loader(rows(), batch_size=2), max_steps=4):
            model.before = step.number
            total = model[0].total.clone()
            for batch in step:
                step.backward(square(model, batch * (math.nan if step.number % 2 == 0 else 1)))
            step.update()
            model.after = step.number
            assert step.skipped == torch.equal(model[0].total, total) == (step.number % 2 == 0)
    assert (model.before, model.after, model[0].calls, len(model[0].recent)) == (4, 4, 2, 2)
    assert model[0].mean.isfinite().all()


def elastic(path):
    fitting(path, model=restless_model, make_loss=LossObject, run={"engine": "elastic"}, micro_batches=3)


@pytest.mark.slow
def test_on_the_elastic_engine_attributes_do_not_depend_on_the_ranks(tmp_path):
    elastic(tmp_path / "one")
    on_ranks(2, elastic, tmp_path / "two")
    assert toy.outcome(tmp_path / "two") == toy.outcome(tmp_path / "one")


def test_the_elastic_engine_refuses_a_counter(tmp_path):
    with raises("depends_on_ranks", "loss.loss.factors"):
        fitting(tmp_path, make_loss=with_counters, run={"engine": "elastic"})


class Table(nn.Module):
    """Like dynamic RoPE, it replaces a buffer for long inputs, and goes back to the first for short ones."""

    def __init__(self):
        super().__init__()
        self.net = small_model()
        self.register_buffer("scale", torch.ones(4), persistent=False)
        self.first_scale = self.scale
        self.longest = 0

    def forward(self, batch):
        length = random.randint(1, 4) if self.training else 9
        if length > max(1, self.longest):
            self.longest = length
            self.register_buffer("scale", self.first_scale * length, persistent=False)
        elif length == 1:
            self.longest = 0
            self.register_buffer("scale", self.first_scale, persistent=False)
        if not self.training and not hasattr(self, "extra"):
            self.register_buffer("extra", torch.ones(()), persistent=False)
            self.extra_length = length
        return self.net(batch * self.scale + (0 if self.training else self.extra_length))


def test_attributes_and_buffers_stay_together(tmp_path):
    assert_exact(fitting, tmp_path, model=Table, max_steps=12)


def test_what_after_validation_sets_is_kept(tmp_path):
    model = restless_model()

    def after(scores):
        model[0].temperature = getattr(model[0], "temperature", 1.0) / 2

    fitting(tmp_path, model=lambda: model, after_validation=after)
    assert (model[0].calls, model[0].temperature) == (12, 0.125)


def test_a_metric_and_a_list_of_results_keep_what_a_validation_adds(tmp_path):
    results = []

    def loss(model, batch):
        results.append(model.training)
        model.metric.update(1.0)
        return square(model, batch)

    model = small_model()
    vars(model)["metric"] = torchmetrics.SumMetric()
    fitting(tmp_path, model=lambda: model, make_loss=lambda: loss)
    assert model.metric.compute() == len(results) == 18 and results.count(False) == 6


class Recording(nn.Module):
    def __init__(self, is_carried):
        super().__init__()
        self.net = small_model()
        self.is_carried = is_carried
        self.carried = torch.zeros(())
        self.by_layer = {}
        self.seconds = 0.0

    def forward(self, batch):
        self.began = time.time()
        wide = self.net(batch).repeat(1, 50_000)
        self.activations = wide
        self.by_layer["last"] = wide.detach() * 2
        if self.is_carried:
            wide = wide + self.carried.detach()
            self.carried = wide
        self.seconds += time.time() - self.began
        return wide


@pytest.mark.parametrize("is_carried", [False, True])
def test_the_time_and_the_last_activations_neither_change_the_digest_nor_fill_checkpoints(tmp_path, is_carried):
    view = assert_exact(fitting, tmp_path, model=functools.partial(Recording, is_carried))
    size = sum(file.stat().st_size for file in (view.path / "bundles" / view.bundles[-1]).iterdir())
    assert size // 400_000 == is_carried


class SetsItselfUp(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = small_model()
        self.has_hooks = False
        self.has_helper = False

    def forward(self, batch):
        if not self.has_hooks:
            self.net.register_forward_hook(lambda layer, inputs, output: output + 1)
            self.has_hooks = True
        if not self.has_helper:
            self.helper = lambda values: values * 2
            self.has_helper = True
        return self.helper(self.net(batch))


def test_hooks_and_functions_that_a_first_call_makes_are_made_again(tmp_path):
    assert_exact(fitting, tmp_path, model=SetsItselfUp)


def test_a_tool_that_only_a_counter_guards_is_refused_at_once(tmp_path):
    def make_loss():
        calls = 0
        tool = None

        def loss(model, batch):
            nonlocal calls, tool
            if calls == 0:
                tool = functools.partial(square, model)
            calls += 1
            return tool(batch)

        return loss

    with raises(rs.UnstorableState, "loss.loss.tool", "is None"):
        fitting(tmp_path, make_loss=make_loss)
    assert rs.read(tmp_path).progress.step == 1


class CountingHook:
    def __init__(self):
        self.calls = 0

    def __call__(self, layer, inputs, output):
        self.calls += 1
        return output * self.calls


class Remembering(nn.Linear):
    """It only fills its store, which is too large to be saved just in case. The loss reads it under another name."""

    def __init__(self, store):
        super().__init__(4, 1)
        self.store = store

    def forward(self, batch):
        self.store.append(batch.detach().repeat(1000, 1))
        self.weight.anchor = getattr(self.weight, "anchor", 0) + self.weight.detach().sum()
        return super().forward(batch) + self.weight.anchor


def out_of_the_way(path, stops):
    bank = collections.deque(maxlen=3)

    def model():
        layer = Remembering(bank)
        layer.register_forward_hook(CountingHook())
        return layer

    fitting(path, stops, model=model, make_loss=lambda: lambda model, batch: square(model, batch) * sum(bank).mean())


def test_state_in_a_hook_on_a_parameter_and_under_two_names(tmp_path):
    assert_exact(out_of_the_way, tmp_path)


def attaching_later(path, stops):
    with toy.open_run(path) as run:
        model, _ = run.prepare(small_model, lambda model: torch.optim.SGD(model.parameters(), 0.01))
        model.register_forward_hook(CountingHook())
        model.meter = meter = Meter()
        if run.progress.step == 0:
            model.first_only = Meter()
        for step in run.steps(rs.Loader(rows(), batch_size=2)):
            for batch in step:
                step.backward(square(model, batch))
            step.update()
            meter.add(step.number)
            model.first_only.add(1)
            step.log("sum", sum(model.meter.values + model.first_only.values))
            if stops:
                run.preempt()


def test_objects_that_are_attached_after_prepare_keep_their_state_and_identity(tmp_path):
    assert assert_exact(attaching_later, tmp_path).latest("train/sum") == (6, 27)


def going_back_to_the_defaults(path, stops):
    model = small_model()
    model.is_warming_up = False
    model.options = {"is_noisy": False}
    model.pending = []
    with toy.open_run(path) as run:
        run.prepare(model, lambda model: torch.optim.SGD(model.parameters(), 0.0))
        model.is_warming_up = model.options["is_noisy"] = True
        model.pending.append(1)
        for step in run.steps(rs.Loader(rows(), batch_size=2)):
            step.log("sum", model.is_warming_up + model.options["is_noisy"] + len(model.pending))
            if step.number == 2:
                model.is_warming_up = model.options["is_noisy"] = False
                model.pending.clear()
            if stops:
                run.preempt()


def test_a_value_that_training_sets_back_to_its_default_stays_there(tmp_path):
    toy.with_stops(going_back_to_the_defaults, tmp_path, stops=True)
    assert [value for _, value in rs.read(tmp_path).history("train/sum")] == [3, 3, 0, 0, 0, 0]


def test_a_resume_with_the_same_objects_passes_their_state_on(tmp_path):
    def new_state():
        return types.SimpleNamespace(is_late=False, options={"is_late": False}, steps=[])

    def train(state, stops):
        def before(run):
            if run.progress.step == 1 and not state.is_late:
                state.is_late = state.options["is_late"] = True
                state.steps.append(1)

        def loss(model, batch):
            return square(model, batch) * (1 + state.is_late + state.options["is_late"] + len(state.steps))

        with toy.until_preempted():
            fitting(tmp_path, stops, make_loss=lambda: loss, before=before)
        return state

    reused = train(train(new_state(), 2), 4)
    assert train(new_state(), False) == reused != new_state()


def test_an_option_beside_a_counter_comes_from_the_script(tmp_path):
    def train(stops, **options):
        state = {"calls": 0, **options}

        def loss(model, batch):
            state["calls"] += model.training
            return square(model, batch) * state["factor"]

        with toy.until_preempted():
            fitting(tmp_path, stops, make_loss=lambda: loss)
        return state

    train(3, factor=1.0)
    assert train(False, factor=5.0, added=True) == {"calls": 12, "factor": 5.0, "added": True}


def drawing(path, draws, engine="ddp", is_bad=lambda draw: False):
    generator = random.Random(0)

    def loss(model, batch):
        draw = generator.random()
        draws.append(draw)
        return square(model, batch) * (math.nan if is_bad(draw) else 1)

    fitting(path, make_loss=lambda: loss, run={"engine": engine})


def test_a_skipped_step_does_not_draw_the_same_again(tmp_path):
    first = random.Random(0).random()
    drawing(tmp_path, [], is_bad=lambda draw: draw == first)
    assert rs.read(tmp_path).progress.skipped_steps == 1


def test_on_the_elastic_engine_each_micro_batch_draws_other_numbers(tmp_path):
    draws = []
    drawing(tmp_path, draws, "elastic")
    assert len(set(draws[:4])) == 4 and draws[4] != draws[5]


def test_what_evaluate_sets_and_what_the_loss_only_files_away_is_kept(tmp_path):
    class Trainer:
        validations = 0

        def loss(self, model, batch):
            return rs.Output(square(model, batch) * (1 + self.validations), predictions=batch)

        def evaluate(self, predictions):
            self.validations += 1
            return {}

    def loss(model, batch):
        history["train" if model.training else "valid"].append(0)
        return trainer.loss(model, batch)

    trainer = Trainer()
    history = {"train": [], "valid": []}
    fitting(tmp_path, make_loss=lambda: loss, evaluate=trainer.evaluate)
    assert (trainer.validations, len(history["valid"])) == (3, 6)


def test_an_iterator_that_nothing_draws_from_is_no_state(tmp_path):
    def model():
        layers = small_model()
        layers.unused = layers.parameters()
        return layers

    assert_exact(fitting, tmp_path, model=model)


def per_sample(path, stops):
    """The data is passed over. The tables that the loss writes to are as large, and are not."""
    records = [[[number] for number in range(200)] for _ in range(200)]
    counts = dict.fromkeys(range(30_000), 0)
    sums = np.zeros(5_000_000, dtype=np.int8)

    def loss(model, batch):
        if model.training:
            counts[7] += 1
            sums[12] += 1
        return square(model, batch) * (counts[7] + int(sums[12]) + records[1][1][0])

    fitting(path, stops, make_loss=lambda: loss, max_steps=4)


def test_large_tables_that_the_loss_writes_to_are_saved(tmp_path):
    assert_exact(per_sample, tmp_path)


def calibrating(path, stops, rate=0.5):
    with toy.open_run(path) as run:
        model, _ = run.prepare(small_model, lambda model: torch.optim.SGD(model.parameters(), 0.1))
        model.rate = rate
        if run.progress.step == 0:
            model.offset = model(rows()).mean().item()
        for step in run.steps(rs.Loader(rows(), batch_size=2)):
            for batch in step:
                step.backward(square(model, batch + model.offset))
            step.update()
            step.log("rate", model.rate)
            if stops:
                run.preempt()


def test_what_only_the_first_start_sets_is_kept_and_what_every_start_sets_may_change(tmp_path):
    assert_exact(calibrating, tmp_path)
    with toy.preempted():
        calibrating(tmp_path / "edited", stops=True)
    calibrating(tmp_path / "edited", stops=False, rate=0.25)
    assert [rate for _, rate in rs.read(tmp_path / "edited").history("train/rate")] == [0.5] + [0.25] * 5


class RandomFeatures(nn.Linear):
    def __init__(self, size, seed):
        super().__init__(4, 1)
        self.features = torch.randn(size, generator=torch.Generator().manual_seed(seed))

    def forward(self, batch):
        return super().forward(batch * self.features[:4])


@pytest.mark.parametrize(("size", "is_restored"), [(4, True), (300_000, False)])
def test_a_constant_that_is_built_otherwise_is_restored_or_named(tmp_path, size, is_restored):
    fitting(tmp_path / "unbroken", model=lambda: RandomFeatures(size, 1))
    with toy.preempted():
        fitting(tmp_path / "stopped", 2, model=lambda: RandomFeatures(size, 1))
    fitting(tmp_path / "stopped", model=lambda: RandomFeatures(size, 2))
    (note,) = rs.read(tmp_path / "stopped").starts[1]["notes"]
    assert shows(note, "model.features") and note.startswith("NOT EXACT") != is_restored
    assert (toy.outcome(tmp_path / "stopped") == toy.outcome(tmp_path / "unbroken")) == is_restored


class Unstorable(nn.Linear):
    def __init__(self, from_call):
        super().__init__(4, 1)
        self.from_call = from_call
        self.calls = 0
        self.noise = None

    def forward(self, batch):
        self.calls += 1
        if self.calls == self.from_call and rank() == 0:
            self.noise = (random.random() for _ in itertools.count())
        return super().forward(batch + (next(self.noise) if self.noise else 0))


@pytest.mark.parametrize("ranks", [1, slow(2)])
def test_what_cannot_be_stored_is_refused_by_name_at_the_first_update(tmp_path, ranks):
    all_fail(
        ranks,
        [rs.UnstorableState, "model.noise", "generator"],
        fitting,
        tmp_path,
        model=functools.partial(Unstorable, 1),
    )
    assert rs.read(tmp_path).progress.step == 1


def test_an_iterator_in_the_loss_is_refused_unless_it_is_left_out(tmp_path):
    def make_loss():
        factors = itertools.cycle([1.0])
        return lambda model, batch: square(model, batch) * next(factors)

    with raises(rs.UnstorableState, "loss.loss.factors"):
        fitting(tmp_path / "refused", make_loss=make_loss)
    assert_exact(fitting, tmp_path, make_loss=make_loss, run={"leave_out": ["*.factors"]})


def test_what_becomes_unstorable_later_is_named_once_and_costs_no_checkpoint(tmp_path, capsys):
    fitting(tmp_path, model=functools.partial(Unstorable, 5), save_every=1)
    assert capsys.readouterr().err.count("model.noise is") == 1
    assert rs.read(tmp_path).status == "completed"


def test_a_run_says_once_what_it_has_found(tmp_path, capsys):
    toy.with_stops(fitting, tmp_path / "some", True, model=restless_model, run={"verbose": True})
    (line,) = [line for line in capsys.readouterr().err.splitlines() if "leave_out" in line]
    assert shows(line, "model.0.calls", "model.0.mean") and len(line) < 300
    fitting(tmp_path / "none", run={"verbose": True}, scheduler=lambda optimizer: rs.optim.WarmupLR(optimizer, 4))
    assert "leave_out" not in capsys.readouterr().err


class Cached:
    def __init__(self):
        self.rows = rows()
        self.cache = {}

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.cache.setdefault(index, self.rows[index])


def test_a_data_set_that_the_loss_refers_to_is_not_saved(tmp_path):
    data = Cached()
    fitting(
        tmp_path,
        train=rs.Loader(data, batch_size=2),
        make_loss=lambda: lambda model, batch: square(model, batch) / len(data),
    )
    view = rs.read(tmp_path)
    assert data.cache and "found.state" not in rs.bundle.load(view.path / "bundles" / view.bundles[-1])


class Meter:
    def __init__(self):
        self.values = []
        self.updated = None

    def add(self, value):
        self.values.append(value)
        self.updated = time.time()


class Forgetful(Meter):
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


class Boxed(Meter):
    """Its state dict holds an object, and is the only way to its state."""

    def __init__(self):
        self.values = np.zeros(1, dtype=object)

    def add(self, value):
        self.values[0] += value

    def state_dict(self):
        meter = Meter()
        meter.values = self.values.tolist()
        return {"meter": meter}

    def load_state_dict(self, state):
        self.values[:] = state["meter"].values


def tracking(path, stops):
    with toy.open_run(path) as run:
        model, _ = run.prepare(small_model, lambda model: torch.optim.SGD(model.parameters(), 0.1))
        meters = [run.track(cls.__name__, cls()) for cls in (Meter, Forgetful, Boxed)]
        by_name = run.track("by name", {"first": Meter()})
        lists = run.track("lists", {})
        metric = run.track("metric", torchmetrics.MeanMetric().to(run.device))
        meters.append(by_name["first"])
        for step in run.steps(rs.Loader(rows(), batch_size=2), micro_batches=2, max_steps=5):
            for batch in step:
                step.backward(square(model, batch))
            step.update()
            lists.setdefault("steps", []).append(step.number)
            metric.update(step.number + rank())
            for meter in [*meters, by_name.setdefault("later", Meter())]:
                meter.add(step.number + rank())
            step.log("sum", sum(sum(meter.values) for meter in [*meters, by_name["later"]]) + metric.mean_value)
            if stops:
                run.preempt()


@pytest.mark.device
@pytest.mark.parametrize("ranks", [1, slow(2)])
def test_tracked_objects_need_no_state_dict_or_no_complete_one(tmp_path, ranks):
    view = assert_exact(tracking, tmp_path, ranks)
    assert view.latest("train/sum") == (5, 6 * (15 + 2.5 * (ranks - 1)))
    assert view.digest() == rs.read(tmp_path / "unbroken").digest()
    if ranks > 1 and DEVICE == "cpu":
        with raises(rs.SettingsChanged, "ranks"):
            tracking(tmp_path / "stopped", stops=False)


def with_a_new_layer_and_odd_arrays(path, stops):
    with rs.Run(path, resume=True, verbose=False) as run:
        network = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.1), nn.Linear(4, 1))
        network.objects = np.zeros(6, dtype=object)
        network.records = np.zeros(6, dtype=[("reward", "f4")])
        model, _ = run.prepare(network, lambda model: torch.optim.SGD(model.parameters(), 0.01))
        for step in run.steps(rs.Loader(rows(), batch_size=2)):
            if step.number == 2:
                model[1] = nn.Tanh()
            model.objects[step.number - 1] = model.records["reward"][step.number - 1] = step.number
            for batch in step:
                step.backward(model(batch).square().mean() * float(model.objects.sum() + model.records["reward"].sum()))
            step.update(clip_norm=100)
            if stops:
                run.preempt()


def test_a_layer_that_the_loop_puts_in_and_arrays_of_objects_or_records(tmp_path):
    assert_exact(with_a_new_layer_and_odd_arrays, tmp_path)
