"""A device's error is shown as it is, and one rank's error ends all ranks within seconds."""

import os
import subprocess
import sys
import time

import pytest
import torch

import resumable as rs
from resumable.distributed import groups
from resumable.history.ledger import Ledger
from resumable.storage.bundle import tensor_file
from tests.devices import jobs
from tests.support import simulated_device, toy
from tests.support.cases import exhaustive
from tests.support.constants import set_constant
from tests.support.devices import DEVICE
from tests.support.launchers import ENVIRONMENT, ROOT
from tests.support.ranks import die, free_port, on_ranks, rank, wait_until

pytestmark = pytest.mark.accelerator

# The ranks' timeout is far longer, so one that ends within this has not waited for it.
SECONDS_TO_END = 20


def train_until_a_rank_fails(path, ranks, engine, failing_rank, where):
    """The others may then be at a meeting, in a collective, or waiting for a device that is in one."""

    def loss(model, batch):
        fails = rank() == int(failing_rank) and run.progress.step == 2
        if fails:
            print(time.time(), flush=True)
        if fails and where == "killed":
            die()
        # One element of a view that takes no memory. A copy of the view, or its gradient, takes petabytes.
        view = torch.zeros(1, device=run.device, requires_grad=True).expand(1 << 50 if fails else 1)
        nothing = view.contiguous()[0] if where == "forward" else view[0]
        total = jobs.masked_loss(model, batch).loss + nothing
        if where != "backward":
            everyones = total.detach().clone()
            torch.distributed.all_reduce(everyones)
            everyones.item()
        return total

    with jobs.open_run(path, int(ranks), engine=engine, timeout="5min") as run:
        run.fit(jobs.model, loss, train=rs.Loader(jobs.rows([3] * 40), batch_size=2), save_every=1)


def outputs_of_failing_ranks(path, ranks, engine, failing_rank, where):
    """Each rank's standard error. No launcher takes part, as it would end the others itself."""
    arguments = [path, ranks, engine, failing_rank, where]
    script = f"import sys, {__name__} as test; test.train_until_a_rank_fails(*sys.argv[1:])"
    place = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", script, *map(str, arguments)],
            env=os.environ | ENVIRONMENT | place | {"RANK": str(number), "LOCAL_RANK": str(number)},
            cwd=ROOT,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for number in range(ranks)
    ]
    try:
        outputs = [process.communicate(timeout=100) for process in processes]
    finally:
        for process in processes:
            process.kill()
    failed_at, _ = outputs[failing_rank]
    assert time.time() - float(failed_at) < SECONDS_TO_END
    assert all(process.returncode for process in processes)
    return [errors for _, errors in outputs]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "engine", "failing_rank", "where"),
    [(2, "ddp", 1, "backward"), (2, "fsdp", 0, "backward"), exhaustive(3, "ddp", 1, "forward")],
)
def test_one_ranks_error_is_printed_and_ends_every_rank(tmp_path, ranks, engine, failing_rank, where):
    for errors in outputs_of_failing_ranks(tmp_path, ranks, engine, failing_rank, where):
        assert "to allocate" in errors and "Traceback" in errors, errors
    view = rs.read(tmp_path)
    assert view.status == "failed" and view.cause.startswith(f"rank {failing_rank}: ") and "to allocate" in view.cause
    assert view.progress.step == 2


@pytest.mark.slow
def test_a_killed_rank_ends_one_that_waits_for_its_device(tmp_path):
    survivor, _ = outputs_of_failing_ranks(tmp_path, 2, "ddp", 1, "killed")
    assert "Another rank has died" in survivor, survivor


class SlowToClose(rs.Tracker):
    def close(self, status):
        time.sleep(5)


def fail_alike_in_own_group(path, late_rank):
    set_constant(groups, "_PATIENCE_WITH_USERS_GROUP", 4.0)
    torch.distributed.init_process_group(torch.distributed.get_default_backend_for_device(DEVICE))
    with pytest.raises(ZeroDivisionError), jobs.open_run(path / "first", trackers=[SlowToClose()]) as run:
        run.prepare(toy.Net, toy.adamw)
        for _ in run.steps(toy.loader()):
            if rank() == late_rank:
                wait_until(lambda: Ledger(run.path).reported_ending(1))
            raise ZeroDivisionError
    toy.train(path / "second", max_steps=2, run={"timeout": "20s"})


@pytest.mark.slow
@pytest.mark.simulated
@pytest.mark.parametrize("late_rank", [0, 1])
def test_the_users_group_outlives_an_error_that_all_ranks_raise(tmp_path, late_rank):
    on_ranks(2, fail_alike_in_own_group, tmp_path, late_rank, timeout=60)
    assert rs.read(tmp_path / "second").status == "completed"


def train_into_a_failed_kernel(path):
    def loss(model, batch):
        output = jobs.masked_loss(model, batch)
        if run.progress.step == 5 and DEVICE == "sim":
            simulated_device.fail_late("sim error: device-side assert triggered")
        elif run.progress.step == 5:
            batch[0].index_select(0, output.weight[None] + 100)
        return output

    try:
        with jobs.open_run(path) as run:
            run.fit(jobs.model, loss, train=rs.Loader(jobs.rows([3] * 20), batch_size=2), save_every=4)
    except Exception as error:
        return isinstance(error, rs.ResumableError), str(error)


@pytest.mark.slow
def test_a_kernel_that_fails_late_is_not_taken_for_a_mistake_in_the_loss(tmp_path):
    ((is_ours, message),) = on_ranks(1, train_into_a_failed_kernel, tmp_path)
    assert not is_ours and ("device-side assert" in message or "CUBLAS" in message)
    view = rs.read(tmp_path)
    assert view.status == "failed" and view.progress.step == 5
    assert view.bundles == ["step-00000004-start-1"]


@pytest.mark.device
def test_a_full_device_is_not_taken_for_a_damaged_checkpoint(tmp_path, monkeypatch):
    def read(*arguments):
        raise torch.OutOfMemoryError("The device is out of memory.")

    toy.train_until(tmp_path, 2)
    monkeypatch.setattr(tensor_file, "read", read)
    with pytest.raises(torch.OutOfMemoryError):
        toy.train(tmp_path)
