"""How the launcher ends its ranks and itself. The scripts only act as runs do, so that they start at once."""

import signal
import sys
import time

import pytest

from tests.support.cases import exhaustive
from tests.support.ranks import wait_until
from tests.tools.launcher.launching import launch, launched, script

pytestmark = pytest.mark.slow

SAVES_AT_A_SIGNAL = """
    heard = []
    for number in signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2:
        signal.signal(number, lambda number, frame: heard.append(number))
    report_step(1)
    (HERE / f"ready-{RANK}").touch()
    while not heard:
        time.sleep(0.02)
    time.sleep(float(sys.argv[1]))
    (HERE / f"saved-{RANK}").write_text(str(heard))
    sys.exit(75)
"""


def wait_for_ranks(folder):
    wait_until(lambda: len(list(folder.glob("ready-*"))) == 2)


@pytest.mark.parametrize(
    ("number", "seconds"),
    [
        (signal.SIGUSR1, 0.2),
        *(exhaustive(number, 0.2) for number in (signal.SIGINT, signal.SIGHUP, signal.SIGUSR2)),
        exhaustive(signal.SIGTERM, 35),
    ],
)
def test_a_signal_is_passed_on_once_and_starts_no_timer(tmp_path, number, seconds):
    command = script(tmp_path, SAVES_AT_A_SIGNAL)
    flags = ["--nproc-per-node=2", "--shutdown-timeout=0.1"]
    with launched(tmp_path, *flags, "--", *command, seconds, prefix=["env", "--default-signal"]) as launcher:
        wait_for_ranks(tmp_path)
        launcher.process.send_signal(number)
        assert launcher.wait() == 75
    assert [file.read_text() for file in tmp_path.glob("saved-*")] == [f"[{int(number)}]"] * 2


@pytest.mark.exhaustive
def test_a_run_inside_a_shell_script_may_save_after_the_shell_has_died(tmp_path):
    command = script(tmp_path, SAVES_AT_A_SIGNAL)
    with launched(tmp_path, "--nproc-per-node=2", "--", "sh", "-c", '"$@"; true', "sh", *command, 1) as launcher:
        wait_for_ranks(tmp_path)
        launcher.process.terminate()
        assert launcher.wait() == 75
    assert len(list(tmp_path.glob("saved-*"))) == 2


def test_survivors_may_save_but_frozen_and_idle_ranks_are_ended(tmp_path):
    command = script(
        tmp_path,
        """
        if RANK != 3:
            report_step(1)
        (HERE / f"ready-{RANK}").touch()
        while len(list(HERE.glob("ready-*"))) < 4:
            time.sleep(0.02)
        if RANK == 0:
            time.sleep(4.5)  # Longer than any of the launcher's short timers. SIGTERM would end it.
            (HERE / "saved").touch()
            sys.exit(1)
        if RANK == 1:
            sys.exit(9)
        if RANK == 2:
            os.kill(os.getpid(), signal.SIGSTOP)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        time.sleep(3600)
        """,
    )
    assert launch(tmp_path, "--nproc-per-node=4", "--max-restarts=0", "--", *command)[0] == 9
    assert (tmp_path / "saved").exists()


@pytest.mark.exhaustive
def test_a_stuck_survivor_is_killed_in_the_end(tmp_path):
    command = script(tmp_path, "report_step(1); time.sleep(1 if RANK else 3600 * (START == 0)); sys.exit(START == 0)")
    code, output = launch(tmp_path, "--nproc-per-node=2", "--shutdown-timeout=3", "--", *command)
    assert code == 0
    assert "Rank 0 has not ended" in output


def test_a_killed_launcher_leaves_no_process_and_no_file(tmp_path):
    command = script(
        tmp_path,
        """
        import subprocess
        subprocess.Popen(["sleep", "3600"])
        report_step(1)
        time.sleep(3600)
        """,
    )
    (tmp_path / "scratch").mkdir()
    with launched(
        tmp_path, "--nproc-per-node=2", "--", *command, env={"TMPDIR": str(tmp_path / "scratch")}
    ) as launcher:
        # The launcher, its guard, the warm process, and two ranks with a child each.
        wait_until(lambda: len(launcher.processes()) == 7)
        launcher.process.kill()
        launcher.wait()
    assert not list((tmp_path / "scratch").iterdir())


@pytest.mark.exhaustive
def test_any_command_is_restarted_and_its_daemons_end_with_the_launcher(tmp_path):
    line = 'setsid sleep 3600 & echo "start $TORCHELASTIC_RESTART_COUNT"; [ $TORCHELASTIC_RESTART_COUNT = 1 ]'
    code, output = launch(tmp_path, "--nproc_per_node=1", "sh", "-c", line)
    assert (code, output.count("start 1")) == (0, 1)


@pytest.mark.parametrize(
    ("text", "code", "shown"),
    [("prnt(1)", 1, "NameError"), exhaustive("def f(:", 1, "SyntaxError"), exhaustive("sys.exit(2)", 2, "with 2")],
)
def test_a_typo_ends_the_launch_with_the_scripts_own_error(tmp_path, text, code, shown):
    exit_code, output = launch(tmp_path, "--", *script(tmp_path, text))
    assert (exit_code, output.count(shown)) == (code, 1)


@pytest.mark.exhaustive
def test_it_backs_off_and_gives_up(tmp_path):
    command = script(tmp_path, "report_step(5); (HERE / f'start-{START}').touch(); sys.exit(4)")
    assert launch(tmp_path, "--max-restarts-in-vain=2", "--", *command)[0] == 4
    times = [file.stat().st_mtime for file in sorted(tmp_path.glob("start-*"))]
    assert len(times) == 4
    assert times[3] - times[2] >= 2


@pytest.mark.exhaustive
def test_a_signal_between_starts_is_a_preemption(tmp_path):
    command = script(tmp_path, "report_step(5); sys.exit(4)")
    with launched(tmp_path, "--", *command) as launcher:
        wait_until(lambda: "in 4 s" in launcher.output)
        began = time.monotonic()
        launcher.process.terminate()
        assert launcher.wait() == 75
        assert time.monotonic() - began < 3


@pytest.mark.exhaustive
def test_a_gpu_for_each_rank_needs_gpus(tmp_path):
    code, output = launch(tmp_path, "--nproc-per-node=gpu", "--", sys.executable, env={"CUDA_VISIBLE_DEVICES": ""})
    assert code == 1
    assert output.startswith("error: ")
