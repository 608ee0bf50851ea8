"""An error on one process saves the last finished step, and never half of the next."""

import array
import collections
import itertools
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import resumable as rs
from resumable.integrations.process_end import _open_runs
from tests.recovery import jobs
from tests.support import toy
from tests.support.cases import exhaustive, on_devices, slow
from tests.support.faults import Fault, Once, fail, never


def fail_at_every_point(job, folder, **options):
    """For each call of `fault` in turn, fail there and resume. Yields each run's path and what the job returned."""
    for point in itertools.count(1):
        path = folder / str(point)
        try:
            job(path, Once(point), **options)
        except Fault as error:
            error_notes = getattr(error, "__notes__", [])
        else:
            return
        view = rs.read(path)
        if step := view.progress.step:
            assert view.bundles[-1].startswith(f"step-{step:08d}"), error_notes
        assert view.status == "failed"
        yield path, job(path, **options)
        assert not [note for start in rs.read(path).starts for note in start["notes"] if "NOT EXACT" in note]


CASES = [("indexed", "fp32"), slow("stream", "fp32"), slow("sampler", "fp32"), exhaustive("indexed", "fp16")]


@pytest.mark.parametrize(("data", "precision"), on_devices(CASES, ("indexed", "fp16")))
def test_fit_fails_anywhere(tmp_path, data, precision):
    options = {"data": data, "run": {"precision": precision}}
    jobs.fitting(tmp_path / "unbroken", **options)
    expected = toy.outcome(tmp_path / "unbroken")
    outcomes = [toy.outcome(path) for path, _ in fail_at_every_point(jobs.fitting, tmp_path, **options)]
    assert outcomes == [expected] * 40


@pytest.mark.slow
def test_an_own_loop_fails_anywhere(tmp_path):
    jobs.own_loop(tmp_path / "unbroken")
    expected = toy.outcome(tmp_path / "unbroken"), jobs.written(tmp_path / "unbroken")
    outcomes = [(toy.outcome(path), jobs.written(path)) for path, _ in fail_at_every_point(jobs.own_loop, tmp_path)]
    assert outcomes == [expected] * 40


@pytest.mark.device
def test_a_protected_script_fails_anywhere(tmp_path):
    def launch(path, fault=never):
        try:
            return jobs.protected(path, fault)
        except Fault as error:
            _open_runs.close_all(error)  # As when nothing catches it.
            raise

    expected = launch(tmp_path / "unbroken"), jobs.written(tmp_path / "unbroken")
    results = [(result, jobs.written(path)) for path, result in fail_at_every_point(launch, tmp_path)]
    assert results == [expected] * 26


def test_the_script_keeps_its_objects_as_the_error_left_them(tmp_path):
    calls = []

    def loss(model, batch):
        calls.append("call")
        return toy.loss(model, batch)

    with pytest.raises(Fault) as caught:
        toy.train(tmp_path, loss=loss, before=Once(4), run={"leave_out": "*.before"})
    assert len(calls) == 3
    assert caught.value.__notes__ == ["The last finished step, 1, has been saved. A resume goes on from there."]


def write_counted(model, kept):
    with torch.no_grad():
        model.weight.mul_(0.5)


def write_uncounted(model, kept):
    model.weight.data.mul_(0.5)


def write_large_array(model, kept):
    kept["array"][70_000] += 1


def write_large_tensor(model, kept):
    kept["tensor"][5] += 1


def write_into_long_list(model, kept):
    kept["list"][3] += 1


def add_layer(model, kept):
    model.extra = nn.Linear(1, 1)


@pytest.mark.parametrize(
    "change", [write_counted, write_uncounted, write_large_array, write_large_tensor, write_into_long_list, add_layer]
)
def test_half_a_step_that_cannot_go_back_is_not_saved(tmp_path, change):
    with pytest.raises(Fault) as caught, toy.open_run(tmp_path) as run:
        model, _ = run.prepare(nn.Linear(4, 1), jobs.adam)
        kept = run.track("kept", {"array": np.zeros(10**5), "tensor": torch.zeros(10**5), "list": [0] * 100})
        for step in run.steps(rs.Loader(jobs.rows(), batch_size=3), save_every=2):
            if step.number == 4:
                # The run reads the code of the functions that a loop names.
                write_uncounted(model, kept) if change is write_uncounted else change(model, kept)
                fail()
            for batch in step:
                step.backward(model(batch).square().mean())
            step.update()
    view = rs.read(tmp_path)
    assert view.bundles == ["step-00000002-start-1"]
    (note,) = view.starts[0]["notes"]
    assert note.startswith("The run could not save its last finished step, 3, as the step")
    assert caught.value.__notes__ == [note]


def test_an_error_inside_the_update_saves_nothing(tmp_path):
    def optimizer(model):
        adam = jobs.adam(model)
        adam.register_step_post_hook(Once(3))
        return adam

    with pytest.raises(Fault, match="could not save its last finished step, 2, as the optimizer had begun its update"):
        jobs.fitting(tmp_path, optimizer=optimizer)
    assert rs.read(tmp_path).bundles == []


def accumulating(path, fault):
    run = rs.protect(path, seed=1, verbose=False, leave_out=jobs.LEAVE_OUT)
    model = nn.Linear(4, 1)
    optimizer = jobs.adam(model)
    for number, x in enumerate(run.loop(DataLoader(jobs.rows(), batch_size=3))):
        loss = model(x).square().mean()
        fault()
        loss.backward()
        fault()
        if number % 2:
            optimizer.step()
            fault()
            optimizer.zero_grad()
    return rs.bundle.digest(model.state_dict())


@pytest.mark.parametrize(("point", "reason"), [(8, None), (9, "added to the gradients"), (10, "begun its update")])
def test_a_protected_script_that_accumulates_gradients(tmp_path, point, reason):
    with pytest.raises(Fault) as caught:
        accumulating(tmp_path / "run", Once(point))
    _open_runs.close_all(caught.value)
    assert rs.read(tmp_path / "run").bundles == ([] if reason else ["step-00000003-start-1"])
    assert (reason or "has been saved") in caught.value.__notes__[0]
    assert accumulating(tmp_path / "run", never) == accumulating(tmp_path / "unbroken", never)


class Unreadable(torch.utils.data.Dataset):
    def __len__(self):
        return 24

    def __getitem__(self, index):
        if index == 13 and BROKEN:
            raise ValueError("it is corrupt")
        return jobs.rows()[index]


BROKEN = []


def reading(path):
    run = rs.protect(path, seed=1, verbose=False, leave_out="BROKEN")
    model = nn.Linear(4, 1)
    optimizer = jobs.adam(model)
    batches = iter(run.loop(DataLoader(jobs.rows(9), batch_size=3, shuffle=True)))
    for x in run.loop(DataLoader(Unreadable(), batch_size=3)):
        try:
            other = next(batches)
        except StopIteration:
            batches = iter(run.loop(DataLoader(jobs.rows(9), batch_size=3, shuffle=True)))
            other = next(batches)
        optimizer.zero_grad()
        model(x + other).square().mean().backward()
        optimizer.step()
    return rs.bundle.digest(model.state_dict())


def test_a_sample_that_a_protected_script_cannot_read(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(rs.SampleError):
        patch.setitem(globals(), "BROKEN", [True])
        reading(tmp_path / "run")
    assert rs.read(tmp_path / "run").bundles == ["step-00000004-start-1"]
    assert reading(tmp_path / "run") == reading(tmp_path / "unbroken")


class Changing:
    """State that a step changes before its update, in a way that is easy to miss."""

    def __init__(self):
        self.mean, self.variance = torch.zeros(4), torch.ones(4)
        self.large = torch.zeros(10**5)
        self.integers = torch.zeros(10**5, dtype=torch.long)
        self.order = collections.OrderedDict.fromkeys(range(5))
        self.counts = dict.fromkeys(range(30_000), 0)
        self.array = np.zeros(5_000_000, np.int8)
        self.table = pd.DataFrame({"n": [0.0] * 4})
        with torch.inference_mode():
            self.inferred = torch.zeros(10**5)
        self.bytes, self.numbers = bytearray(4), array.array("d")

    def by_a_kernel_that_does_not_count(self, x):
        nn.functional.batch_norm(x, self.mean, self.variance, training=True)
        return self.mean.sum()

    def through_numpy(self, x):
        np.add.at(self.large.numpy(), 7, 1)
        return self.large[7].item()

    def through_data(self, x):
        self.integers.data[7] += 1
        return self.integers[7].item()

    def in_inference_mode(self, x):
        with torch.inference_mode():
            return self.inferred.add_(1)[7].item()

    def in_order(self, x):
        self.order.move_to_end(first := next(iter(self.order)))
        return first

    def in_a_long_dict(self, x):
        self.counts[25_001] += 1
        return self.counts[25_001]

    def in_a_large_array(self, x):
        self.array[1] += 1
        return int(self.array[1])

    def in_a_table(self, x):
        self.table.loc[0, "n"] += 1
        return self.table.n.sum()

    def in_pythons_arrays(self, x):
        self.bytes[0] += 1
        self.numbers.append(0.5)
        return self.bytes[0] * sum(self.numbers)


WAYS = [name for name in vars(Changing) if not name.startswith("_")]


def closing_after_error(job, *arguments):
    with pytest.raises(Fault) as caught:
        job(*arguments)
    _open_runs.close_all(caught.value)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("is_protected", [False, exhaustive(True)])
def test_a_change_that_is_easy_to_miss_is_taken_back_or_not_saved(tmp_path, way, is_protected):
    def job(path, fault=never):
        run = rs.protect(path, seed=1, verbose=False, leave_out=jobs.LEAVE_OUT, save_every=2) if is_protected else None
        change = getattr(Changing(), way)

        def loss(model, x):
            value = (model(x) - change(x)).square().mean()
            fault()
            return value

        if not is_protected:
            jobs.fitting(path, model=lambda: nn.Linear(4, 1), loss=loss, valid=None, micro_batches=1, save_every=2)
            return toy.outcome(path)
        model = nn.Linear(4, 1)
        optimizer = jobs.adam(model)
        for x in run.loop(DataLoader(jobs.rows(), batch_size=3)):
            optimizer.zero_grad()
            loss(model, x).backward()
            optimizer.step()
        run.close()
        return rs.bundle.digest(model.state_dict())

    closing_after_error(job, tmp_path / "run", Once(6))
    is_copied = way in ("by_a_kernel_that_does_not_count", "in_order")
    assert rs.read(tmp_path / "run").bundles[-1].startswith("step-00000005" if is_copied else "step-00000004")
    assert job(tmp_path / "run") == job(tmp_path / "unbroken")


@pytest.mark.parametrize(("habit", "step"), [("rate", 5), ("momentum", 4), ("old gradient", 5), ("loose gradient", 4)])
def test_what_a_protected_step_does_to_its_optimizer_and_gradients(tmp_path, habit, step):
    def job(path, fault=never):
        run = rs.protect(path, seed=1, verbose=False, leave_out=jobs.LEAVE_OUT, save_every=2)
        model = nn.Linear(4, 1)
        optimizer = torch.optim.Adam(model.parameters(), torch.tensor(0.1))
        shift = torch.zeros(4, requires_grad=True)
        norms = []
        for x in run.loop(DataLoader(jobs.rows(), batch_size=3)):
            if habit == "rate":
                optimizer.param_groups[0]["lr"].mul_(0.9)
            for state in optimizer.state.values() if habit == "momentum" else ():
                state["exp_avg"].mul_(0.5)
            if model.weight.grad is not None:
                norms.append(model.weight.grad.norm().item())
            optimizer.zero_grad()
            model(x + shift if habit == "loose gradient" else x).square().mean().backward()
            fault()
            optimizer.step()
        run.close()
        return rs.bundle.digest([model.state_dict(), norms, shift.grad])

    closing_after_error(job, tmp_path / "run", Once(6))
    assert rs.read(tmp_path / "run").bundles[-1].startswith(f"step-{step:08d}")
    assert job(tmp_path / "run") == job(tmp_path / "unbroken")


@pytest.mark.parametrize(("handler", "step"), [("frees gradients", 5), ("rounds the weights", 4)])
def test_a_handler_of_the_scripts_own_runs_before_the_rescue(tmp_path, handler, step):
    def job(path, fault=never):
        run = rs.protect(path, seed=1, verbose=False, leave_out=jobs.LEAVE_OUT, save_every=2)
        model = nn.Linear(4, 1)
        optimizer = jobs.adam(model)
        for number, x in enumerate(run.loop(DataLoader(jobs.rows(), batch_size=3))):
            try:
                fault()
            except Fault:
                optimizer.zero_grad() if handler == "frees gradients" else model.half()
                raise
            model(x).square().mean().backward()
            if number % 2:
                optimizer.step()
                optimizer.zero_grad()
        run.close()
        return rs.bundle.digest(model.state_dict())

    closing_after_error(job, tmp_path / "run", Once(6))
    assert rs.read(tmp_path / "run").bundles[-1].startswith(f"step-{step:08d}")
    assert job(tmp_path / "run") == job(tmp_path / "unbroken")


@pytest.mark.slow
def test_a_script_that_exits_in_a_step_is_saved(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "import sys, torch, resumable as rs\n"
        "run = rs.protect(sys.argv[1])\n"
        "model = torch.nn.Linear(4, 1)\n"
        "for number in run.loop(range(9)):\n"
        "    if number == 5:\n"
        "        sys.exit(3)\n"
    )
    assert subprocess.run([sys.executable, script, tmp_path / "run"], check=False).returncode == 3
    assert rs.read(tmp_path / "run").bundles == ["step-00000005-start-1"]
