"""Ranks that die or hang, and torchrun."""

import os
import signal
import subprocess
import time

import pytest

import resumable as rs
from tests.support import toy
from tests.support.cases import exhaustive
from tests.support.launchers import SCRIPT, TORCHRUN, assert_ends_as_unbroken, running
from tests.support.ranks import KILLED, attempt, die, free_port, is_alive, rank, wait_until

pytestmark = pytest.mark.slow


def one_rank_fails(path, victim, how):
    def before(run):
        if run.progress.step == 3 and rank() == victim:
            die() if how == "dies" else time.sleep(12) or die()

    toy.train(path, run={"timeout": "6s" if how == "hangs" else "1h"}, before=before, micro_batches=3)


def test_a_hung_rank_is_named_before_the_collectives_time_out(tmp_path):
    results = attempt(3, one_rank_fails, tmp_path, 2, "hangs", timeout=60)
    view = rs.read(tmp_path)
    assert view.status == "failed"
    for message in view.cause, *map(str, results):
        assert "rank 2 stands still" in message, message


@pytest.mark.parametrize("victim", [0, 2])
def test_a_dead_rank_ends_the_others_with_a_message(tmp_path, victim):
    results = attempt(3, one_rank_fails, tmp_path, victim, "dies", timeout=60)
    assert results.pop(victim) == KILLED
    # The second survivor may notice it by itself, or hear of it from the first.
    assert {error.kind for error in results} in ({"rank_lost"}, {"rank_lost", "other_rank_failed"}), results
    view = rs.read(tmp_path)
    assert view.status == "failed"
    assert any(str(error) in view.cause for error in results)
    for message in view.cause, *map(str, results):
        assert "timeout=" not in message, message


@pytest.mark.parametrize("kills", [[7, 13], exhaustive([7, 13, 24])], ids=str)
def test_torchrun_recovers_from_killed_ranks_by_itself(tmp_path, kills):
    options = ["--standalone", "--nproc-per-node=2", "--max-restarts=3"]
    with running(*TORCHRUN, *options, *SCRIPT, tmp_path / "run", "--kill", *kills) as job:
        assert job.wait(250) == 0
    assert len(rs.read(tmp_path / "run").starts) == len(kills) + 1
    assert_ends_as_unbroken(tmp_path / "run", 2)


@pytest.mark.parametrize("how", ["SIGTERM", "stop"])
def test_a_preempted_torchrun_saves_and_does_not_train_on(tmp_path, how):
    (slow := tmp_path / "slow").touch()
    options, path = ["--standalone", "--nproc-per-node=2", "--max-restarts=1"], tmp_path / "run"
    with running(*TORCHRUN, *options, *SCRIPT, path, "--slow-while", slow, "--epochs=1000") as job:
        wait_until(lambda: rs.read(path).progress.step)
        if how == "stop":
            with running(TORCHRUN[0], "-m", "resumable", "stop", path) as command:
                assert command.wait(60) == 0
        else:
            job.terminate()
        assert job.wait(90) != 0
    view = rs.read(path)
    assert (view.status, len(view.starts)) == ("preempted", 1)
    assert view.state()["run"]["progress"]["step"] == view.progress.step


@pytest.mark.exhaustive
def test_two_nodes_of_which_one_dies(tmp_path):
    (slow := tmp_path / "slow").touch()
    path, endpoint = tmp_path / "run", f"--rdzv-endpoint=127.0.0.1:{free_port()}"

    def node(is_host):
        timing = f"--rdzv-conf=is_host={is_host},keep_alive_interval=1,last_call_timeout=1"
        options = ["--nnodes=2", "--nproc-per-node=1", "--max-restarts=3", "--rdzv-backend=c10d", endpoint, timing]
        # Without this, torchrun never tells a replacement node where the ranks meet.
        env = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
        return running(*TORCHRUN, *options, *SCRIPT, path, "--slow-while", slow, "--pace=0.3", env=env)

    with node(is_host=1) as first:
        with node(is_host=0) as second:
            wait_until(lambda: rs.read(path).progress.step > 6)
            pids = [int(subprocess.check_output(["pgrep", "-P", str(agent.pid)])) for agent in (first, second)]
            second.kill()
            os.killpg(pids[1], signal.SIGKILL)
        wait_until(lambda: not any(map(is_alive, pids)))
        slow.unlink()
        with node(is_host=0) as replacement:  # Its restart count is 0, and the other node's is not.
            assert (first.wait(200), replacement.wait(30)) == (0, 0)
    assert rs.read(path).starts[-1]["progress"]["step"] >= 5
    assert_ends_as_unbroken(path, 2)


@pytest.mark.exhaustive
def test_the_deepspeed_launcher(tmp_path):
    options = ["--num_gpus=2", "--master_addr=127.0.0.1", f"--master_port={free_port()}", "--hostfile=/dev/null/none"]
    launcher = [TORCHRUN[0], "-m", "deepspeed.launcher.runner", *options, "--module", SCRIPT[1]]
    with running(*launcher, tmp_path / "run", cwd=tmp_path) as job:
        assert job.wait(200) == 0
    assert_ends_as_unbroken(tmp_path / "run", 2)
