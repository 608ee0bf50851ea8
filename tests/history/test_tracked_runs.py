"""What TensorBoard and W&B get from a run, whatever happens to it."""

import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import time

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import resumable as rs
from resumable.history.trackers import wandb, wandb_log
from tests.support import toy
from tests.support.constants import set_constant
from tests.support.faults import without_rescue
from tests.support.launchers import running
from tests.support.ranks import KILLED, attempt, die, is_alive, on_ranks, rank, wait_until


def with_media(path, trackers, **options):
    runs = []

    def after(scores):
        runs[-1].show("words", f"loss *{scores['valid/loss']}*")
        runs[-1].show("picture", torch.rand(4, 5))
        runs[-1].show("sound", torch.rand(80), rate=8000)
        runs[-1].show("number", 0.5)

    before = options.pop("before", lambda run: None)
    toy.train(
        path,
        run={"trackers": trackers},
        before=lambda run: (runs.append(run), before(run)),
        after_validation=after,
        **options,
    )


class Unruly(rs.Tracker):
    def scalars(self, step, values):
        random.random()
        if step == 9:
            raise ConnectionError("down")


def test_media_reach_tensorboard_and_no_tracker_changes_the_run(tmp_path, capsys):
    with_media(tmp_path / "tracked", [Unruly()])
    toy.train(tmp_path / "plain")
    assert toy.outcome(tmp_path / "tracked") == toy.outcome(tmp_path / "plain")
    assert capsys.readouterr().err.count("Unruly has failed") == 1
    events = EventAccumulator(str(tmp_path / "tracked" / "tensorboard")).Reload()
    shown = (
        events.Tensors("words/text_summary"),
        events.Images("picture"),
        events.Audio("sound"),
        events.Scalars("number"),
    )
    assert [[event.step for event in each] for each in shown] == [[6, 12, 18]] * 4
    assert (shown[1][0].height, shown[1][0].width, shown[2][0].sample_rate) == (4, 5, 8000)


def thrice_with_wandb(path):
    for options in {"stop_at": 4}, {"save_every": 8, "before": lambda run: 1 / (11 - run.progress.step)}, {}:
        with without_rescue(), contextlib.suppress(ZeroDivisionError), toy.until_preempted():
            with_media(path, [rs.WandB(project="test", mode="offline")], **options)


def wandb_records(file):
    """The log is in LevelDB's format: blocks of 32 KiB, with records that may go on in the next."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, position, pending = file.read_bytes(), 7, b""
    while position + 7 <= len(data):
        if -position % 32768 in range(1, 7):
            position += -position % 32768
        size, kind = int.from_bytes(data[position + 4 : position + 6], "little"), data[position + 6]
        pending, position = pending + data[position + 7 : position + 7 + size], position + 7 + size
        if kind in (1, 4):
            yield Record.FromString(pending)
            pending = b""


def wandb_rows(path):
    records = [record for file in sorted(path.glob("wandb/offline-*/*.wandb")) for record in wandb_records(file)]
    identities = {record.run.run_id for record in records if record.HasField("run")}
    assert identities == {rs.read(path).starts[0]["identity"]}
    items = (record.history.item for record in records if record.HasField("history"))
    return [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in row} for row in items]


def assert_wandb_has_each_step_once(path):
    """One row for each step, in order, is also all that W&B's server accepts."""
    rows = wandb_rows(path)
    view = rs.read(path)
    assert [row["_step"] for row in rows] == list(range(1, view.progress.step + 1))
    for tag in "train/loss", "valid/loss":
        assert [(row["_step"], row[tag]) for row in rows if tag in row] == view.history(tag)
    return rows


@pytest.mark.slow
def test_wandb_gets_one_run_with_each_step_once(tmp_path):
    on_ranks(1, thrice_with_wandb, tmp_path)
    rows = assert_wandb_has_each_step_once(tmp_path)
    assert [row["_step"] for row in rows if row.keys() >= {"words", "picture", "sound", "valid/loss"}] == [6, 12, 18]


def signal_wandbs_service(number):
    listing = subprocess.check_output(["ps", "-o", "pid=,comm=", "--ppid", str(os.getpid())], text=True)
    (service,) = [int(line.split()[0]) for line in listing.splitlines() if "wandb-core" in line]
    os.kill(service, number)
    return service


def with_wandb(path, mishap=None, **options):
    """`mishap` strikes in step 6, which ends an epoch, or in its validation. Each step shows a picture."""
    runs = []

    def loss(model, batch):
        if model.training:
            runs[-1].show("picture", torch.ones(2, 2))
        if mishap and runs[-1].progress.step == (5 if model.training else 6):
            mishap(model.training)
        return toy.loss(model, batch)

    toy.train(path, run={"trackers": [rs.WandB(mode="offline")]}, loss=loss, before=runs.append, epochs=2, **options)


def sigterm_to_the_job(is_training):
    if is_training and not hasattr(sigterm_to_the_job, "sent"):
        sigterm_to_the_job.sent = signal_wandbs_service(signal.SIGTERM)
        os.kill(os.getpid(), signal.SIGTERM)


def sigterm_in_validation(is_training):
    if not is_training:
        os.kill(os.getpid(), signal.SIGTERM)


def sigkill_to_the_job_in_validation(is_training):
    if not is_training:
        signal_wandbs_service(signal.SIGKILL)
        die()


def error_in_validation(is_training):
    if not is_training:
        raise ZeroDivisionError


@pytest.mark.slow
def test_wandb_survives_a_sigterm_to_every_process_of_the_job(tmp_path):
    script = f"from {__name__} import *; with_wandb(sys.argv[1], sigterm_to_the_job)"
    with running(sys.executable, "-c", script, tmp_path, "--token", "dummy-0001", stderr=subprocess.PIPE) as job:
        _, errors = job.communicate(timeout=100)
    assert job.returncode == 75 and b"Traceback" not in errors and b"has failed" not in errors
    assert [row["_step"] for row in wandb_rows(tmp_path)] == [1, 2, 3, 4, 5]
    on_ranks(1, with_wandb, tmp_path)
    assert all("picture" in row for row in assert_wandb_has_each_step_once(tmp_path))
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and b"dummy-0001" in file.read_bytes()]


@pytest.mark.slow
@pytest.mark.parametrize("mishap", [sigterm_in_validation, sigkill_to_the_job_in_validation, error_in_validation])
def test_wandb_keeps_a_validation_that_is_owed(tmp_path, mishap):
    (ending,) = attempt(1, with_wandb, tmp_path, mishap, save_every=2)
    assert ending == KILLED or isinstance(ending, SystemExit | ZeroDivisionError)
    assert rs.read(tmp_path).progress.step == 6
    on_ranks(1, with_wandb, tmp_path)
    assert "picture" in assert_wandb_has_each_step_once(tmp_path)[5]


def with_a_service_that_dies(path, pause):
    set_constant(wandb, "_RECONNECT_SECONDS", pause)
    killed = []

    def kill_once(is_training):
        if not killed:
            killed.append(signal_wandbs_service(signal.SIGKILL))
            wait_until(lambda: not is_alive(killed[0]))

    with_wandb(path, kill_once)


@pytest.mark.slow
@pytest.mark.parametrize("pause", [0, 1000], ids=["meanwhile", "at the end"])
def test_wandbs_service_is_started_again_if_it_alone_dies(tmp_path, pause):
    on_ranks(1, with_a_service_that_dies, tmp_path, pause)
    assert_wandb_has_each_step_once(tmp_path)


def log_long_rows(path):
    import wandb

    with wandb.init(dir=path, mode="offline") as run:
        for step in range(1, 9):
            run.log({"words": "x" * 9000 * step}, step=step)
        run.config["ballast"] = "x" * 200_000


@pytest.mark.slow
def test_the_last_step_is_found_in_a_log_that_is_cut_anywhere(tmp_path):
    on_ranks(1, log_long_rows, tmp_path)
    (log,) = tmp_path.glob("wandb/offline-*/*.wandb")
    content = log.read_bytes()
    found = []
    for size in [*range(0, len(content), 7919), len(content)]:
        log.write_bytes(content[:size])
        found.append(wandb_log.last_step(log) or 0)
    assert found == sorted(found) and set(found) == set(range(9))


def with_a_straggler(path):
    toy.train(path, before=lambda run: time.sleep(0.5 * rank()), max_steps=2)


@pytest.mark.slow
def test_a_straggler_shows(tmp_path):
    on_ranks(2, with_a_straggler, tmp_path)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert events.Scalars("straggler/busy_seconds_rank")[-1].value == 1
    own = [events.Scalars(f"rank_loss/{number}")[-1].value for number in range(2)]
    assert min(own) < rs.read(tmp_path).history("train/loss")[-1][1] < max(own)
