"""Several launchers, on loopback and in network namespaces that stand for machines."""

import contextlib
import signal
import subprocess
import time
import uuid

import pytest
from torch.distributed.elastic.rendezvous import registry

import resumable as rs
from resumable.tools.launcher.nodes import parameters_of
from resumable.tools.launcher.options import Options
from tests.support import servers
from tests.support.cases import exhaustive
from tests.support.ranks import free_port, wait_until
from tests.tools.launcher.launching import JOB, assert_job_ends_as_unbroken, launched, script

pytestmark = pytest.mark.slow

QUICK = "--rdzv-conf=keep_alive_interval=1,keep_alive_max_attempt=4,last_call_timeout=3"


def static(folder, command, places, *flags):
    port = free_port()
    flags = ["--nnodes=2", "--master_addr=127.0.0.1", f"--master_port={port}", "--local_addr=127.0.0.1", *flags]
    return [launched(folder, *flags, f"--node_rank={place}", "--", *command) for place in places]


def test_nodes_keep_their_places_restart_together_and_exit_alike(tmp_path):
    command = script(
        tmp_path,
        """
        names = "GROUP_RANK", "LOCAL_RANK", "WORLD_SIZE"
        os.write(1, f"rank {RANK} {' '.join(os.environ[name] for name in names)} start {START} ".encode())
        report_step(START + 1)
        sys.exit(6 if RANK == 3 - START else 0)
        """,
    )
    second, first = static(tmp_path, command, [1, 0], "--nproc-per-node=2", "--max-restarts=1")
    with second as node_1, first as node_0:
        assert [node_0.wait(), node_1.wait()] == [6, 6]
        for start in 0, 1:
            assert f"rank 1 0 1 4 start {start}" in node_0.output
            assert f"rank 2 1 0 4 start {start}" in node_1.output


@pytest.mark.exhaustive
def test_two_nodes_with_one_place_are_refused(tmp_path):
    host = ["--rdzv-conf=is_host=1"]
    flags = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}", "--node-rank=1"]
    with launched(tmp_path, *flags, *host, "true") as one, launched(tmp_path, *flags, "true") as other:
        assert [one.wait(), other.wait()] == [1, 1]
        assert "--node-rank" in one.output + other.output


@pytest.mark.exhaustive
@pytest.mark.parametrize(("is_signalled", "code"), [(True, 75), (False, 1)])
def test_a_node_that_waits_alone_obeys_a_signal_or_gives_up(tmp_path, is_signalled, code):
    (alone,) = static(tmp_path, ["true"], [0], f"--rdzv-conf=join_timeout={600 if is_signalled else 2}")
    with alone as launcher:
        if is_signalled:
            with contextlib.suppress(subprocess.TimeoutExpired):
                launcher.process.wait(8)
            launcher.process.terminate()
        assert launcher.wait() == code
        assert "Traceback" not in launcher.output


WAITS_TO_BE_ENDED = """
    signal.signal(signal.SIGTERM, lambda number, frame: time.sleep(3) or sys.exit(75))
    report_step(START + 1)
    (HERE / f"ready-{RANK}").touch()
    time.sleep(3600 * (START == 0))
"""


@pytest.mark.exhaustive
def test_a_node_that_was_only_slow_comes_back(tmp_path):
    first, second = static(tmp_path, script(tmp_path, WAITS_TO_BE_ENDED), [0, 1], QUICK)
    with first as node_0, second as node_1:
        wait_until(lambda: len(list(tmp_path.glob("ready-*"))) == 2)
        node_1.process.send_signal(signal.SIGSTOP)
        time.sleep(5)
        node_1.process.send_signal(signal.SIGCONT)
        assert [node_0.wait(), node_1.wait()] == [0, 0]


@pytest.mark.exhaustive
def test_a_node_that_vanishes_while_the_nodes_meet_is_left_out(tmp_path):
    port = free_port()
    flags = ["--nnodes=1:2", f"--rdzv-endpoint=127.0.0.1:{port}", "--local-addr=127.0.0.1"]
    conf = f"{QUICK},last_call_timeout=8,is_host=1"
    with launched(tmp_path, *flags, conf, "--", "sh", "-c", "echo size $WORLD_SIZE") as launcher:
        options = Options(["true"], nnodes="1:2", rdzv_endpoint=f"127.0.0.1:{port}", rdzv_conf="is_host=0")
        options.local_addr = "127.0.0.2"  # Nodes are ordered by address, and the first must be the launcher.
        handler = registry.get_rendezvous_handler(parameters_of(options))
        assert handler.next_rendezvous().world_size == 2
        handler._stop_heartbeats()
        assert launcher.wait() == 0
        assert "size 1" in launcher.output


class Network:
    """Two machines with one cable between them. The nodes meet on the first."""

    def __init__(self, folder):
        self.names = [f"resumable-{uuid.uuid4().hex[:8]}" for _ in range(2)]
        self.addresses = ["10.77.0.1", "10.77.0.2"]
        self.path = folder / "run"
        self.slow = folder / "slow"
        self._folder = folder

    def ip(self, machine, *words):
        subprocess.run(["ip", "-netns", self.names[machine], *words], check=True)

    def launch(self, machine, *job, nnodes="1:2"):
        flags = [f"--nnodes={nnodes}", f"--rdzv-endpoint={self.addresses[0]}:29400", f"{QUICK},is_host={machine == 0}"]
        job = [*JOB, self.path, "--slow-while", self.slow, "--timeout=20s", *job]
        prefix = ["ip", "netns", "exec", self.names[machine]]
        words = [*flags, f"--local-addr={self.addresses[machine]}", "--", *job]
        return launched(self._folder, *words, prefix=prefix, env={"GLOO_SOCKET_IFNAME": "cable"})

    def ranks_of_starts(self):
        return [start["environment"]["ranks"] for start in rs.read(self.path).starts]

    def wait_for_steps(self, ranks):
        """Wait until a start on this many ranks has taken two steps."""

        def has_stepped():
            view = rs.read(self.path)
            starts = view.starts
            is_on_ranks = starts and starts[-1]["environment"]["ranks"] == ranks
            return is_on_ranks and view.progress.step >= starts[-1]["progress"]["step"] + 2

        wait_until(has_stepped)


@pytest.fixture
def network(tmp_path):
    servers.require("A network of namespaces", ["ip"], as_root=True)
    network = Network(tmp_path)
    with contextlib.ExitStack() as cleanup:
        for name in network.names:
            made = subprocess.run(["ip", "netns", "add", name], capture_output=True, text=True)
            if made.returncode:
                pytest.skip(f"This machine allows no network namespaces: {made.stderr}")
            cleanup.callback(subprocess.run, ["ip", "netns", "delete", name], check=True)
        network.ip(0, "link", "add", "cable", "type", "veth", "peer", "name", "cable", "netns", network.names[1])
        for machine, address in enumerate(network.addresses):
            network.ip(machine, "address", "add", f"{address}/24", "dev", "cable")
            network.ip(machine, "link", "set", "cable", "up")
            network.ip(machine, "link", "set", "lo", "up")
        network.slow.touch()
        yield network


@pytest.mark.parametrize("loss", ["killed", exhaustive("cut off"), exhaustive("preempted")])
def test_an_elastic_run_goes_on_without_a_lost_node(network, loss):
    with network.launch(0, "--engine=elastic") as staying, network.launch(1, "--engine=elastic") as lost:
        network.wait_for_steps(ranks=2)
        if loss == "killed":
            lost.signal_all(signal.SIGKILL)
        elif loss == "cut off":
            network.ip(1, "link", "set", "cable", "down")
        else:
            lost.process.terminate()
        assert lost.wait() == {"killed": -9, "cut off": 1, "preempted": 75}[loss]
        network.slow.unlink()
        assert staying.wait() == 0
    assert network.ranks_of_starts()[-1] == 1
    assert_job_ends_as_unbroken(network.path, 2, "elastic")


@pytest.mark.exhaustive
def test_a_node_joins_a_running_job_and_no_step_is_lost(network):
    job = "--engine=elastic", "--slow-by=1"  # On a busy machine too, steps must be left when the second node is ready.
    with network.launch(0, *job) as first:
        wait_until(lambda: network.path.exists())
        with network.launch(1, *job) as second:
            network.wait_for_steps(ranks=2)
            network.slow.unlink()
            assert [first.wait(), second.wait()] == [0, 0]
    starts = rs.read(network.path).starts
    assert network.ranks_of_starts() == [1, 2]
    assert starts[1]["progress"]["step"] == starts[0]["stop"]["progress"]["step"]
    assert_job_ends_as_unbroken(network.path, 2, "elastic")


@pytest.mark.exhaustive
def test_a_run_on_a_fixed_number_of_nodes_waits_for_a_replacement(network):
    with network.launch(0, nnodes="2") as staying:
        with network.launch(1, nnodes="2") as lost:
            network.wait_for_steps(ranks=2)
            lost.signal_all(signal.SIGKILL)
        network.slow.unlink()
        with network.launch(1, nnodes="2") as replacement:
            assert [staying.wait(), replacement.wait()] == [0, 0]
    assert set(network.ranks_of_starts()) == {2}
    assert_job_ends_as_unbroken(network.path, 2)


@pytest.mark.exhaustive
def test_another_engine_is_refused_a_varying_number_of_nodes(network):
    with network.launch(0) as launcher:
        assert launcher.wait() == 1
        assert 'engine="elastic"' in launcher.output
        assert "Starting again" not in launcher.output


@pytest.mark.exhaustive
def test_the_other_nodes_end_when_the_meeting_place_is_lost(network):
    with network.launch(0, "--engine=elastic") as host, network.launch(1, "--engine=elastic") as other:
        network.wait_for_steps(ranks=2)
        host.signal_all(signal.SIGKILL)
        assert other.wait() == 1
        assert f"{network.addresses[0]}:29400, is out of reach" in other.output
