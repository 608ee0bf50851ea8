"""What a protected loop gets from the life cycle: its history, its refusals, its files and its end."""

import copy
import csv
import gc
import itertools
import os
import random
import signal
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader
from tqdm import tqdm

import resumable as rs
from resumable.errors import Preempted
from resumable.integrations import process_end
from tests.integrations.test_loop_shapes import forever, learn, learner, protect, rows, shuffled
from tests.support import protected
from tests.support.cases import exhaustive
from tests.support.command import invoke
from tests.support.errors import in_order, raises
from tests.support.protected import crash_at, launch, same, stop_at


@pytest.fixture(autouse=True)
def _no_run_is_left_open():
    yield
    process_end.close_idle_runs()


def training(path, epochs=2, lr=0.1, batch_size=2, data=rows, width=4, **options):
    run = protect(path, **options)
    model = nn.Sequential(nn.Linear(2, width), nn.Dropout(0.3), nn.Linear(width, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    loader = DataLoader(data(), batch_size=batch_size, shuffle=True)
    count = 0
    for epoch in run.loop(range(epochs)):
        for batch in run.loop(loader):
            run.log(loss=learn(model, optimizer, batch))
            count += 1
        scheduler.step()
        run.log({"valid/loss": abs(epoch - 1)})
    run.log({"test/loss": 7})
    return {"weights": model.state_dict(), "count": count, "epochs": epochs, "lr": scheduler.get_last_lr()}


def test_the_history_has_the_logged_values_and_the_best_weights(tmp_path):
    two_epochs = launch(training, tmp_path / "two")
    launch(lambda path: training(path, epochs=4), tmp_path / "four")
    view = rs.read(tmp_path / "four")
    assert (view.status, view.progress.step, view.progress.epoch, view.progress.samples) == ("completed", 12, 4, 24)
    assert [step for step, _ in view.history("train/loss")] == list(range(1, 13))
    assert view.history("valid/loss") == [(3, 1), (6, 0), (9, 1), (12, 2)]
    assert view.history("test/loss") == [(12, 7)]
    assert same(dict(view.weights("best")), dict(two_epochs["weights"]))


@pytest.mark.parametrize("stop", [4, 6, None])
def test_an_edited_number_of_epochs_extends_the_run(tmp_path, stop):
    launch(training, tmp_path / "extended", act=stop_at(stop))
    longer = lambda path: training(path, epochs=3)  # noqa: E731
    assert same(launch(longer, tmp_path / "extended"), launch(longer, tmp_path / "unbroken"))


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ({"lr": 0.2}, ("optimizer.lr", 0.1, 0.2)),
        ({"batch_size": 3}, ("batch_size", 2, 3)),
        ({"width": 5}, ("model.shapes",)),
        ({"seed": 5}, ("seed", 0, 5)),
        ({"data": lambda: rows(8)}, ("samples", 6, 8)),
        ({"data": lambda: rows() + 1}, ("next item",)),
        ({"config": {"depth": 2}}, ("config.depth",)),
    ],
)
def test_a_resume_under_other_settings_is_refused(tmp_path, change, shown):
    launch(training, tmp_path, act=stop_at(4))
    with raises(rs.SettingsChanged, in_order(*shown)):
        launch(lambda path: training(path, **change), tmp_path)
    assert rs.read(tmp_path).status == "preempted"
    assert launch(training, tmp_path)["count"] == 6


def test_an_intended_learning_rate_takes_effect(tmp_path):
    launch(training, tmp_path, act=stop_at(4))
    assert launch(lambda path: training(path, lr=0.8, may_change=["lr"]), tmp_path)["lr"] == [0.2]
    assert launch(lambda path: training(path, lr=0.8), tmp_path)["lr"] == [0.2]


def test_the_scripts_own_seed_governs_the_run_wherever_it_is_set(tmp_path):
    def script(path, seed, is_before):
        if is_before:
            torch.manual_seed(seed)
        run = protect(path)
        if not is_before:
            torch.manual_seed(seed)
        drawn = [torch.rand(1)]
        for batch in run.loop(shuffled()):
            drawn += [batch, torch.rand(1)]
        return drawn

    first, again, other = (launch(script, tmp_path / f"{n}", *case) for n, case in enumerate([(1, 1), (1, 0), (2, 0)]))
    assert same(first, again)
    assert torch.equal(first[0], torch.rand(1, generator=torch.Generator().manual_seed(1)))
    assert not torch.equal(first[2], other[2])
    assert rs.read(tmp_path / "2").info()["settings"]["seed"] == 2


def test_generators_that_the_script_has_seeded_are_left_alone(tmp_path):
    def draw(protects):
        random.seed(3)
        np.random.seed(3)
        torch.manual_seed(3)
        if protects:
            protect(tmp_path)
        return random.random(), np.random.rand(), torch.rand(1)

    assert same(draw(protects=True), draw(protects=False))


def test_a_scripts_own_checkpoints_are_continued_and_may_go_on(tmp_path):
    def script(path):
        run = protect(path / "run")
        model, optimizer = learner()
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        old = torch.load(path / "own.pt")
        for each, state in zip([model, optimizer, scheduler], old["states"], strict=True):
            each.load_state_dict(state)
        total = old["total"]
        for epoch in run.loop(range(old["epoch"], 5)):
            for batch in run.loop(shuffled()):
                learn(model, optimizer, batch)
            scheduler.step()
            total += epoch
            states = [each.state_dict() for each in (model, optimizer, scheduler)]
            torch.save({"states": states, "epoch": epoch + 1, "total": total}, path / "own.pt")
        return total, optimizer.state_dict(), model.state_dict()

    model, optimizer = learner()
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    learn(model, optimizer, rows())
    scheduler.step()
    states = [each.state_dict() for each in (model, optimizer, scheduler)]
    for name in "unbroken", "crashed":
        (tmp_path / name).mkdir()
        torch.save({"states": states, "epoch": 1, "total": 100}, tmp_path / name / "own.pt")
    unbroken = launch(script, tmp_path / "unbroken")
    assert (unbroken[0], unbroken[1]["state"][0]["step"], unbroken[1]["param_groups"][0]["lr"]) == (110, 13, 0.05 / 32)
    launch(script, tmp_path / "crashed", act=crash_at(8, saving_at=[2]))  # Its own checkpoint is ahead of the run's.
    assert same(launch(script, tmp_path / "crashed"), unbroken)


def two_stages(path, first_length=3):
    run = protect(path, keep_last=1, save_every=1)
    model, optimizer = learner()
    for _ in run.loop(range(first_length)):
        learn(model, optimizer, rows())
    after_first = copy.deepcopy(model.state_dict())
    for _ in run.loop(range(4)):
        learn(model, optimizer, rows())
    return after_first, model.state_dict()


def test_a_fork_takes_the_end_of_an_earlier_stage_along(tmp_path):
    unbroken = launch(two_stages, tmp_path / "unbroken")
    launch(two_stages, tmp_path / "parent", act=stop_at(6))
    rs.fork(tmp_path / "parent", tmp_path / "fork")
    assert same(launch(two_stages, tmp_path / "fork"), unbroken)


def test_a_finished_stage_cannot_get_another_length_unnoticed(tmp_path):
    launch(two_stages, tmp_path, act=stop_at(6))
    with raises(rs.SettingsChanged, in_order(3, 5)):
        launch(two_stages, tmp_path, 5)


def test_a_damaged_end_of_a_stage_is_reported(tmp_path):
    launch(two_stages, tmp_path, act=stop_at(6))
    next(tmp_path.rglob("step-00000003-*/*.safetensors")).write_bytes(b"")
    with raises(rs.DamagedBundle, "step-00000003-start-1"):
        launch(two_stages, tmp_path)


def test_a_script_whose_loops_have_changed_is_refused(tmp_path):
    def script(path, has_inner):
        run = protect(path)
        for _ in run.loop(range(3)):
            if has_inner:
                for _ in run.loop(range(3)):
                    pass

    launch(script, tmp_path, True, act=stop_at(4))
    with raises("other_loops", "iteration 2"):
        launch(script, tmp_path, False)
    assert launch(script, tmp_path, True) is None


def test_the_folder_of_another_kind_of_run_is_refused(tmp_path):
    with rs.Run(tmp_path, verbose=False) as run:
        run.fit(nn.Linear(2, 1), lambda model, batch: model(batch).sum(), train=shuffled())
    with raises("run_exists", "rs.Run"):
        launch(training, tmp_path)
    assert rs.read(tmp_path).status == "completed"


def reading_ahead(batches):
    batches = iter(batches)
    upcoming = next(batches)
    for batch in batches:
        yield upcoming
        upcoming = batch
    yield upcoming


def in_pairs(batches):
    pair = []
    for batch in batches:
        pair.append(batch)
        if len(pair) == 2:
            yield pair
            pair = []


@pytest.mark.parametrize(
    ("around", "name"),
    [
        (lambda loop: zip(range(9), loop, strict=False), "zip"),
        (lambda loop: itertools.islice(loop, 2), "islice"),
        (lambda loop: enumerate(filter(None, loop)), "filter"),
        (reading_ahead, "reading_ahead"),
        (lambda loop: enumerate(in_pairs(loop)), "in_pairs"),
    ],
)
def test_what_would_lose_its_place_around_a_loop_is_refused_at_once(tmp_path, around, name):
    run = protect(tmp_path)
    iterations = 0
    with raises("wrapped_loop", f"run.loop({name}("):
        for _ in around(run.loop(range(1, 9))):
            iterations += 1
    assert iterations == 0


def test_a_break_that_could_not_be_noticed_is_refused_at_once(tmp_path):
    run = protect(tmp_path)
    bar = tqdm(enumerate(run.loop(range(5))), disable=True)
    with raises("wrapped_loop", "enumerate(bar)"):
        for index, _ in bar:
            if index == 3:
                break


@pytest.mark.parametrize("make", [iter, forever, itertools.cycle])
def test_an_iterator_that_is_not_wrapped_is_refused_at_the_first_step(tmp_path, make):
    run = protect(tmp_path)
    batches = make(shuffled())
    with raises(rs.UnstorableState, "batches", "run.loop(loader)"):
        for _ in run.loop(range(3)):
            next(batches)
    assert rs.read(tmp_path).progress.step == 1


def test_so_is_one_that_each_epoch_makes(tmp_path):
    run = protect(tmp_path)
    with raises(rs.UnstorableState, "targets", "run.loop(loader)"):
        for _ in run.loop(range(2)):
            targets = iter(shuffled())
            for _ in run.loop(shuffled()):
                next(targets)
    assert rs.read(tmp_path).progress.step == 1


def test_data_that_each_epoch_makes_from_the_last_is_refused_if_it_cannot_be_stored(tmp_path):
    import datasets

    run = protect(tmp_path)
    data = datasets.Dataset.from_dict({"x": [1, 2, 3]})
    with raises(rs.UnstorableState, "data", "Dataset"):
        for epoch in run.loop(range(2)):
            data = data.shuffle(epoch)
            for _ in run.loop(range(2)):
                pass
    assert rs.read(tmp_path).progress.step == 1


def test_a_study_that_the_loop_advances_is_refused(tmp_path):
    import optuna

    run = protect(tmp_path)
    study = optuna.create_study()
    with raises(rs.UnstorableState, "study", "Optuna"):
        for _ in run.loop(range(2)):
            study.tell(study.ask(), 1.0)


def with_a_late_hook(run):
    model, optimizer = learner()
    for epoch in run.loop(range(3)):
        if epoch == 1:
            model[0].weight.register_hook(lambda gradient: gradient / 2)
        for batch in run.loop(shuffled()):
            learn(model, optimizer, batch)


def with_a_late_iterator(run):
    for epoch in run.loop(range(3)):
        if epoch == 1:
            batches = forever(shuffled())
        for _ in run.loop(range(2)):
            if epoch:
                next(batches)


def with_an_iterator_in_a_later_stage(run):
    for _ in run.loop(range(2)):
        pass
    batches = forever(shuffled())
    for _ in run.loop(range(3)):
        next(batches)
        run.save()


def with_a_return(run):
    for number in run.loop(range(3)):
        if number == 1:
            return number
    return None


@pytest.mark.parametrize("script", [with_a_late_hook, with_a_late_iterator, with_a_return])
def test_what_shows_too_late_for_a_refusal_is_called_inexact(tmp_path, capsys, script):
    for is_told in script is not with_a_return, True:
        launch(lambda path: script(protect(path)), tmp_path)
        assert ("NOT EXACT" in capsys.readouterr().err) == is_told


def test_so_is_an_iterator_in_a_later_stage(tmp_path, capsys):
    launch(lambda path: with_an_iterator_in_a_later_stage(protect(path)), tmp_path)
    assert "NOT EXACT" in capsys.readouterr().err


def test_items_taken_outside_any_for_statement_are_refused(tmp_path):
    run = protect(tmp_path)
    with raises("no_loop"):
        [number for number in run.loop(range(100))]


@pytest.mark.parametrize(
    ("call", "kind", "shown"),
    [
        (lambda path: rs.protect(path, epochs=3), "unknown_option", "epochs"),
        (lambda path: rs.protect(path, track=[1]), "unknown_option", "track"),
        (lambda path: rs.protect(nn.Linear(1, 1)), "cannot_protect", "Linear"),
        (lambda path: rs.protect(path).loop(10), "not_iterable", 10),
        (lambda path: rs.protect(path).log(loss=torch.ones(2)), "bad_metric", "loss"),
        (lambda path: rs.protect(path).save(), "too_early", "run.loop"),
    ],
)
def test_a_wrong_call_says_what_to_write(tmp_path, call, kind, shown):
    with raises(kind, shown):
        call(tmp_path)


def test_the_first_start_says_what_it_protects_and_keywords_change_that(tmp_path, capsys):
    def script(path, hidden):
        run = rs.protect(path, track={"hidden": hidden()}, leave_out=["scratch"])
        model, optimizer = learner()
        best = scratch = 0
        for _ in run.loop(range(3)):
            best = max(best, learn(model, optimizer, rows()))
            scratch += 1
            hidden().append(1)
        return scratch, len(hidden())

    def hiding(name):
        setattr(os, name, [])  # Where no search for state goes.
        return lambda: getattr(sys.modules["os"], name)

    launch(script, tmp_path, hiding("_counts"), act=stop_at(2))
    listed = next(line for line in capsys.readouterr().err.splitlines() if line.startswith("Protecting"))
    assert all(name in listed for name in ("model", "optimizer", "best", "hidden")) and "scratch" not in listed
    assert launch(script, tmp_path, hiding("_counts")) == (1, 3)
    del os._counts


def test_a_large_value_that_is_never_read_again_is_not_saved(tmp_path):
    run = protect(tmp_path)
    for _ in run.loop(range(2)):
        logits = torch.rand(1 << 20)
        total = logits.sum()
    run.close()
    assert total > 0
    assert sum(file.stat().st_size for file in tmp_path.rglob("*") if file.is_file()) < 1 << 18


def test_a_credential_in_a_variable_is_not_saved(tmp_path):
    run = protect(tmp_path, save_every=1)
    for epoch in run.loop(range(2)):
        password = f"swordfish{epoch}"
        for _ in run.loop(range(2)):
            greeting = f"hello {len(password)}"
    run.close()
    stored = b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    assert greeting.encode() in stored and b"swordfish" not in stored


def test_a_model_that_the_loop_drops_is_freed(tmp_path):
    run = protect(tmp_path, save_every=1)
    for _ in run.loop(range(3)):
        model, optimizer = learner()
        for batch in run.loop(shuffled()):
            learn(model, optimizer, batch)
        watched = weakref.ref(model[0].weight)
    del model, optimizer
    gc.collect()
    assert watched() is None


def predicting(path, how):
    path.mkdir(exist_ok=True)
    output = path / "rows.csv"
    run = protect(path / "run", track={"rows": output} if how == "by path" else {})
    with open(output, "w" if how == "w" else "a", newline="") as file, open(path / "shared.txt", "a") as shared:
        writer = csv.writer(file)
        for batch in run.loop(DataLoader(range(12), batch_size=2)):
            if how == "by path":
                with output.open("a") as again:
                    print(*batch.tolist(), sep="\n", file=again)
            else:
                writer.writerows([number] for number in batch.tolist())
        print("done", file=shared)
    return output.read_text().split()


@pytest.mark.parametrize("how", ["a", "w", "by path"])
@pytest.mark.parametrize("saving_at", [[], [2]])
def test_each_row_of_an_output_file_is_written_once(tmp_path, how, saving_at):
    launch(predicting, tmp_path, how, act=crash_at(5, saving_at))
    with open(tmp_path / "shared.txt", "a") as shared:
        print("another job", file=shared)
    assert launch(predicting, tmp_path, how) == list(map(str, range(12)))
    assert (tmp_path / "shared.txt").read_text() == "another job\ndone\n"


def test_an_output_file_that_has_lost_rows_is_refused(tmp_path):
    launch(predicting, tmp_path, "a", act=stop_at(3))
    (tmp_path / "rows.csv").write_text("0\n")
    with raises("output_changed", "rows.csv"):
        launch(predicting, tmp_path, "a")


@pytest.mark.parametrize("saving_at", [[], [2]])
def test_a_run_takes_a_tracked_file_back_too(tmp_path, saving_at):
    def script(path):
        with rs.Run(path / "run", resume=True, verbose=False) as run, open(path / "rows", "a") as file:
            run.track("rows", file)
            for step in run.steps(rs.Loader(range(6), batch_size=1, shuffle=False)):
                for batch in step:
                    print(batch.item(), file=file)

    launch(script, tmp_path, act=crash_at(5, saving_at))
    launch(script, tmp_path)
    assert (tmp_path / "rows").read_text().split() == list("012345")


ENDINGS = {
    "raise ValueError('no more')": (1, "failed", "ValueError: no more"),
    "os.kill(os.getpid(), signal.SIGINT)": (75, "preempted", "Ctrl-C"),
    "sys.exit(3)": (3, "failed", "sys.exit()"),
    "pass": (0, "completed", "loops have ended"),
}


@pytest.mark.slow
@pytest.mark.parametrize("statement", [exhaustive(each) if "exit" in each else each for each in ENDINGS])
def test_the_end_of_the_process_is_recorded(tmp_path, statement):
    script = f"""
import os, signal, sys, resumable as rs
run = rs.protect(sys.argv[1])
for step in run.loop(range(5)):
    if step == 2:
        {statement}
"""
    result = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True, timeout=100)
    code, status, cause = ENDINGS[statement]
    view = rs.read(tmp_path)
    assert (result.returncode, view.status) == (code, status), result.stderr
    assert cause in view.cause
    assert result.stderr.count("Traceback") == (code == 1)


def test_a_signal_between_stages_ends_the_script_at_once(tmp_path):
    def script(path):
        run = protect(path)
        for _ in run.loop(range(2)):
            pass
        os.kill(os.getpid(), signal.SIGTERM)
        raise AssertionError("it has gone on")

    with pytest.raises(Preempted):
        script(tmp_path)
    process_end.close_idle_runs()
    assert (rs.read(tmp_path).status, rs.read(tmp_path).cause) == ("preempted", "SIGTERM")


CELLS = [
    "run = protect(path)\nmodel, optimizer = learner()\nlosses = []",
    "def step(batch):\n    losses.append(learn(model, optimizer, batch))",
    "for epoch in run.loop(range(2)):\n  for x in run.loop(shuffled()):\n    step(x)\n    big = torch.rand(5000)",
    "result = losses, big",
]


def test_a_run_spans_a_notebooks_cells(tmp_path):
    def notebook(path):
        names = {"protect": protect, "learner": learner, "learn": learn, "shuffled": shuffled, "torch": torch}
        namespace = {"__name__": "__main__", "path": path, **names}
        for cell in CELLS:
            exec(cell, namespace)
        return namespace["result"]

    protected.assert_exact(notebook, tmp_path)


def test_export_takes_the_trained_model(tmp_path):
    def script(path):
        run = protect(path)
        a_teacher = nn.Linear(2, 2)
        for _ in run.loop(range(2)):
            student, optimizer = learner()
            for batch in run.loop(shuffled()):
                learn(student, optimizer, a_teacher(batch))
        return student.state_dict()

    weights = launch(script, tmp_path / "run")
    invoke("export", tmp_path / "run", tmp_path / "model.safetensors")
    exported = load_file(Path(tmp_path, "model.safetensors"))
    assert same({key: exported[key] for key in weights}, dict(weights))
