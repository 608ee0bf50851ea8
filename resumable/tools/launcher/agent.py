"""The launcher's loop: meet the other nodes, start the ranks, watch them, and decide what follows."""

import contextlib
import dataclasses
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import torch.distributed as dist
from torch.distributed.elastic.agent.server.api import (
    RunResult,
    SimpleElasticAgent,
    Worker,
    WorkerGroup,
    WorkerSpec,
    WorkerState,
)
from torch.distributed.elastic.rendezvous import (
    RendezvousClosedError,
    RendezvousError,
    RendezvousGracefulExitError,
    RendezvousHandler,
)
from torch.distributed.run import determine_local_world_size

from resumable.distributed import launcher_link, slurm
from resumable.errors import EXIT_PREEMPTED, ResumableError
from resumable.tools.launcher import nodes
from resumable.tools.launcher.children import Children
from resumable.tools.launcher.local_ranks import LocalRanks
from resumable.tools.launcher.options import Options
from resumable.tools.launcher.rank_starter import RankStarter
from resumable.tools.launcher.restart_policy import Decision, NodeEnding, RestartPolicy, Tally

T = TypeVar("T")

_POLL_SECONDS = 0.1  # A rank's end and a signal are noticed at once, whatever this is.
_SECONDS_AFTER_RESCUE = 10.0  # For the ranks that are left, which have nothing to save any more.
_FAREWELL_SECONDS = 3.0
_ASKS_FOR_REQUEUE = {signal.SIGUSR1, signal.SIGUSR2}
_MEETING_ERRORS = (RendezvousError, dist.DistError, TimeoutError)


class _Signalled(Exception):
    """A signal has come while no rank was running."""


def launch(options: Options, signals: list[int]) -> int:
    """Run a command on this node's ranks until it has finished, is preempted, or cannot be mended by restarts.

    Args:
        options: The user's.
        signals: Grows as the launcher gets signals.

    Returns:
        The launcher's exit code.

    Raises:
        ResumableError: The nodes cannot meet, or an option cannot be used.
    """
    environment = dict(os.environ)
    with Children() as children:
        try:
            ranks = determine_local_world_size(options.nproc_per_node)
            handler = _in_thread(lambda: nodes.connect(options), children, signals)
            return Agent(options, ranks, handler, environment, children, signals).supervise()
        except _Signalled:
            _requeue(signals)
            return EXIT_PREEMPTED
        except RendezvousGracefulExitError:
            _say("The job has ended without needing this spare node.")
            return 0
        except RendezvousClosedError as error:
            raise ResumableError(
                f"The job with --rdzv-id {options.rdzv_id} has ended already. To launch another, choose a new id.",
                kind="nodes_cannot_meet",
            ) from error
        except _MEETING_ERRORS as error:
            raise ResumableError(
                f"{options.min_nodes} or more nodes did not meet at {options.rdzv_endpoint} ({type(error).__name__}). "
                "Check that all are running, and reach that address. `--rdzv-conf join_timeout=SECONDS` waits longer.",
                kind="nodes_cannot_meet",
            ) from error
        except ValueError as error:  # torch's word for a backend, a setting or a device that it does not have.
            raise ResumableError(f"The ranks cannot be launched: {error}", kind="bad_launcher_option") from error


class Agent(SimpleElasticAgent):
    """torch's elastic agent, which forms the group of nodes and numbers their ranks, with a loop of our own.

    torch's loop kills the other ranks when one fails, and each node decides alone whether to start again.

    Args:
        options: The user's.
        ranks: How many this node has.
        handler: Through which the nodes meet.
        environment: The variables that the launcher began with.
        children: Owns the processes.
        signals: Grows as the launcher gets signals.
    """

    def __init__(
        self,
        options: Options,
        ranks: int,
        handler: RendezvousHandler,
        environment: dict[str, str],
        children: Children,
        signals: list[int],
    ) -> None:
        super().__init__(WorkerSpec("default", ranks, handler, entrypoint=options.command[0]))
        self._options = options
        self._handler = handler
        self._patience = nodes.patience_of(options)
        self._children = children
        self._signals = signals
        self._signals_passed_on = 0
        self._policy = RestartPolicy(options.max_restarts, options.max_restarts_in_vain, options.min_nodes)
        self._ranks = LocalRanks(children, _say)
        self._ranks_store: dist.TCPStore | None = None
        self._local_ranks = range(ranks)  # What they are called on their machine.
        self._ranks_on_machine = ranks
        self._node = 0
        self._is_alone = False  # Whether it has had to decide without the other nodes.
        shared = _shared_variables(options, ranks, environment)
        self._starter = RankStarter(options.command, shared, children, options.warm, _say)

    def supervise(self) -> int:
        """Make starts until one is the last, and return the exit code."""
        while True:
            self._starter.prepare(lambda: bool(self._signals))
            _in_thread(self._meet, self._children, self._signals)
            self._start_workers(self._worker_group)
            decision = self._watch()
            self._stop_workers(self._worker_group)
            if self._signals and decision.exit_code is None:  # Any other nodes go on without this one.
                decision = Decision(EXIT_PREEMPTED)
            if decision.message:
                _say(decision.message)
            if decision.exit_code is not None:
                self._leave(decision.exit_code)
                return decision.exit_code
            self._back_off(decision.delay)

    # Meeting.

    def _meet(self) -> None:
        """Form the group of nodes for a start, and do so again if one of them vanishes on the way."""
        while True:
            try:
                self._rendezvous(self._worker_group)
                return
            except dist.DistStoreError:  # A wait for its greeting has timed out.
                _say("A node has fallen silent while the nodes were meeting. Meeting again.")

    @contextlib.contextmanager
    def record_duration(self, state: str) -> Any:
        """Record nothing. For each of its events, torch asks DNS for this machine's name."""
        yield

    def _rendezvous(self, worker_group: Any) -> None:
        super()._rendezvous(worker_group)
        worker_group.group_rank = self._node
        assert worker_group.store and worker_group.group_world_size
        own = {
            "host": socket.gethostname(),
            "ranks": len(worker_group.workers),
            "tally": dataclasses.asdict(self._policy.tally),
            "store": self._open_ranks_store() if self._node == 0 else None,
        }
        with nodes.waiting_at_most(worker_group.store, self._patience.silence):
            everyones = nodes.gather(worker_group.store, "hello", self._node, worker_group.group_world_size, own)
        worker_group.master_addr, worker_group.master_port = everyones[0]["store"]
        tally = max((Tally(**each["tally"]) for each in everyones), key=lambda tally: tally.starts)
        tally.ranks = tally.ranks or worker_group.workers[0].world_size
        self._policy.tally = tally
        if self._options.is_slurm_task:  # The tasks on one machine share its devices out among them.
            counts = [each["ranks"] if each["host"] == own["host"] else 0 for each in everyones]
            self._local_ranks = range(sum(counts[: self._node]), sum(counts[: self._node + 1]))
            self._ranks_on_machine = sum(counts)

    def _assign_worker_ranks(
        self, store: Any, group_rank: int, group_world_size: int, spec: WorkerSpec
    ) -> list[Worker]:
        with nodes.waiting_at_most(store, self._patience.silence):
            self._node = group_rank
            if group_world_size > 1 and self._options.rdzv_backend == "static":
                places = nodes.gather(store, "place", group_rank, group_world_size, self._options.node_rank)
                _require_distinct(places)
                self._node = places[group_rank]
            return super()._assign_worker_ranks(store, self._node, group_world_size, spec)

    def _open_ranks_store(self) -> tuple[str, int]:
        """Make the store at which the ranks meet, and return its address.

        It is new for each start, as a script's own `init_process_group` would find dead ranks' addresses in an old one.
        """
        options = self._options
        self._ranks_store = None
        if options.max_nodes == 1:
            address = options.local_addr or nodes.LOOPBACK
            port = options.master_port or 0
        else:
            is_master = options.rdzv_backend == "static"
            address = options.local_addr or (options.master_addr if is_master else None) or socket.getfqdn()
            port = 0
        try:
            self._ranks_store = dist.TCPStore(address, port, is_master=True, wait_for_workers=False)
        except dist.DistError as error:
            raise ResumableError(
                f"The ranks cannot meet at {address}:{port}. Leave out --master-port to get a free port, and check "
                f"that --local-addr is an address of this machine. torch says: {str(error).splitlines()[0]}",
                kind="ranks_cannot_meet",
            ) from error
        return address, self._ranks_store.port

    # One start.

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        self._ranks = LocalRanks(self._children, _say)
        folder = self._children.folder
        folder.mkdir(mode=0o700, exist_ok=True)  # Some machines delete what has lain in /tmp for days.
        pids = {}
        for worker in worker_group.workers:
            report_file = folder / f"report-{worker.local_rank}"
            report_file.unlink(missing_ok=True)
            variables = self._variables_of(worker) | {launcher_link.REPORT_FILE: str(report_file)}
            pids[worker.local_rank] = self._starter.start(variables, folder / f"imports-{worker.local_rank}")
            self._ranks.add(worker.global_rank, pids[worker.local_rank], report_file)
        return pids

    def _variables_of(self, worker: Worker) -> dict[str, str]:
        group = self._worker_group
        tally = self._policy.tally
        may_vary = self._options.min_nodes < self._options.max_nodes or worker.world_size != tally.ranks
        variables = {
            "RANK": worker.global_rank,
            "LOCAL_RANK": self._local_ranks[worker.local_rank],
            "GROUP_RANK": group.group_rank,
            "ROLE_RANK": worker.role_rank,
            "WORLD_SIZE": worker.world_size,
            "LOCAL_WORLD_SIZE": self._ranks_on_machine,
            "GROUP_WORLD_SIZE": group.group_world_size,
            "ROLE_WORLD_SIZE": worker.role_world_size,
            "MASTER_ADDR": group.master_addr,
            "MASTER_PORT": group.master_port,
            "TORCHELASTIC_RESTART_COUNT": tally.starts,
            launcher_link.MUST_RESUME: int(tally.has_opened),
            launcher_link.RANKS_MAY_VARY: int(may_vary),
        }
        return {name: str(value) for name, value in variables.items()}

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        """Wait a moment, pass on any signals, and say how this node's ranks stand."""
        self._children.wait(_POLL_SECONDS)
        for number in self._signals[self._signals_passed_on :]:
            self._signals_passed_on += 1
            self._ranks.pass_on(number)
        self._ranks.update()
        if self._ranks.has_failure:
            self._ranks.note_start_is_over(self._options.shutdown_timeout)
            if self._ranks.has_rescue:
                self._ranks.note_start_is_over(_SECONDS_AFTER_RESCUE)
        elif not (self._ranks.endings or self._signals):
            self._starter.learn()
        if not self._ranks.have_ended:
            return RunResult(WorkerState.UNHEALTHY if self._ranks.has_failure else WorkerState.HEALTHY)
        return RunResult(WorkerState.FAILED if self._ranks.has_failure else WorkerState.SUCCEEDED)

    def _watch(self) -> Decision:
        """Wait until the start has ended on all nodes."""
        if self._options.max_nodes > 1:
            return self._watch_with_peers()
        while WorkerState.is_running(self._monitor_workers(self._worker_group).state):
            pass
        return self._policy.decide([NodeEnding(self._ranks.endings, is_leaving=bool(self._signals))])

    def _watch_with_peers(self) -> Decision:
        group = self._worker_group
        assert group.store and group.group_world_size
        peers = nodes.Peers(group.store, self._handler, self._node, group.group_world_size, self._patience.silence)
        while WorkerState.is_running(self._monitor_workers(group).state):
            self._tell(peers)
            self._heed(peers)
        self._tell(peers)
        own = NodeEnding(self._ranks.endings, is_leaving=bool(self._signals), wants_new_group=self._ranks.were_asked)
        peers.ending = own

        while not (peers.endings or peers.is_store_gone or peers.is_cut_off):
            if len(self._signals) > self._signals_passed_on:  # The others may take long, and need nothing from here.
                break
            self._children.wait(_POLL_SECONDS / 5)
        if peers.endings:
            return self._policy.decide(peers.endings)
        self._is_alone = True
        if not any(rank.code for rank in own.ranks):
            return Decision(0)
        if self._signals:
            return Decision(EXIT_PREEMPTED)
        endpoint = self._options.rdzv_endpoint
        return Decision(1, f"The nodes' meeting place, {endpoint}, is out of reach. Launch again to resume.")

    def _tell(self, peers: nodes.Peers) -> None:
        peers.has_failure = self._ranks.has_failure
        if self._ranks.has_rescue:
            peers.has_rescue = True

    def _heed(self, peers: nodes.Peers) -> None:
        """End this node's ranks if what has happened elsewhere calls for it."""
        if peers.has_failure_elsewhere:
            self._ranks.note_start_is_over(self._options.shutdown_timeout)
            if peers.has_rescue:
                self._ranks.note_start_is_over(_SECONDS_AFTER_RESCUE)
        is_judged_lost = peers.endings is not None
        if is_judged_lost:  # The others are going on, and a late save from here would take the run from them.
            self._ranks.note_start_is_over(0.0)
        elif peers.wants_new_group or peers.is_store_gone:
            self._ranks.ask_to_end()
            self._ranks.note_start_is_over(self._options.shutdown_timeout)
        elif peers.is_cut_off:  # Any save must be over before the others can have started again.
            self._ranks.ask_to_end()
            self._ranks.note_start_is_over(self._patience.last_call)

    def _stop_workers(self, worker_group: WorkerGroup) -> None:
        self._shutdown()

    def _shutdown(self, death_sig: signal.Signals = signal.SIGKILL, timeout: int = 0) -> None:
        self._ranks.close()

    # Between starts, and after the last.

    def _back_off(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and not self._signals:
            self._children.wait(_POLL_SECONDS)

    def _leave(self, exit_code: int) -> None:
        if self._signals and exit_code and not any(rank.code == EXIT_PREEMPTED for rank in self._ranks.endings):
            _requeue(self._signals)
        # Closing the rendezvous sends spare nodes home. After a preemption it stays open, for the job's next turn.
        if not (exit_code == EXIT_PREEMPTED or self._signals or self._is_alone):
            farewell = threading.Thread(target=self._handler.shutdown, daemon=True)
            farewell.start()
            farewell.join(_FAREWELL_SECONDS)


def _shared_variables(options: Options, ranks: int, environment: dict[str, str]) -> dict[str, str]:
    """The environment that is the same for all ranks and starts, with what torchrun adds to it."""
    defaults = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
    if ranks > 1:
        defaults["OMP_NUM_THREADS"] = "1"  # Or each rank would take all cores.
    fixed = {
        "ROLE_NAME": "default",
        "TORCHELASTIC_RUN_ID": options.rdzv_id,
        "TORCHELASTIC_MAX_RESTARTS": str(sys.maxsize if options.max_restarts is None else options.max_restarts),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }
    return defaults | environment | fixed


def _require_distinct(places: list[int]) -> None:
    if len(set(places)) < len(places):
        raise ResumableError(
            f"Each node needs a --node-rank of its own, but they have {sorted(places)}.", kind="bad_launcher_option"
        )


def _in_thread(work: Callable[[], T], children: Children, signals: list[int]) -> T:
    """Return what `work` does. It may wait for other nodes in C++, where Python would not see a signal."""
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(work())
        except Exception as error:
            result.set_exception(error)

    thread = threading.Thread(target=run, name="resumable-meeting", daemon=True)
    thread.start()
    while not signals:
        thread.join(_POLL_SECONDS)
        children.wait(0)
        if result.done() and not signals:
            return result.result()
    raise _Signalled


def _requeue(signals: list[int]) -> None:
    """Ask Slurm for another turn, as no run was there to do so."""
    if signal.SIGINT not in signals and (message := slurm.requeue(asked=bool(_ASKS_FOR_REQUEUE & set(signals)))):
        _say(message)


def _say(text: str) -> None:
    with contextlib.suppress(OSError):  # The ranks still need their launcher when the terminal has gone.
        print(f"resumable run: {text}", file=sys.stderr, flush=True)
