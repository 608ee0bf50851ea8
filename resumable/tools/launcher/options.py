"""The flags of `resumable run`, checked, and filled in from Slurm where the user has left them out."""

import os
import re
import shutil
from dataclasses import dataclass, field

from resumable.distributed import slurm
from resumable.errors import ResumableError

_USUAL_PORT = 29500


@dataclass
class Options:
    """What the user has asked for. Most of the names are torchrun's.

    Args:
        command: What each rank runs.
        nproc_per_node: A number of ranks, or "gpu", "cpu" or "auto".
        nnodes: A number of nodes, or "MIN:MAX". None means one, or under srun one for each task.
        node_rank: This node's place, with the static backend.
        master_addr: The address of node 0, with the static backend.
        master_port: The port on which it listens.
        rdzv_backend: "static", "c10d", or any other that torch knows. None chooses by the other options.
        rdzv_endpoint: Where the nodes meet, as "HOST:PORT".
        rdzv_id: Tells this job from others that meet there.
        rdzv_conf: Further settings of the backend, as "key=value,key=value".
        standalone: Whether this node is the only one, whatever the other options say.
        local_addr: The address at which the other nodes reach this one.
        max_restarts: How many failures may be followed by a restart. None means any number.
        max_restarts_in_vain: How many restarts in a row may follow a start that gained no step.
        shutdown_timeout: The seconds that the other ranks have to save and end, after one has failed.
        warm: Whether restarts come from a warm process.

    Attributes:
        min_nodes: The fewest nodes of a start.
        max_nodes: The most.
        is_slurm_task: Whether each task of srun is a node, so that several may share a machine.

    Raises:
        ResumableError: A value cannot be used.
    """

    command: list[str]
    nproc_per_node: str = "1"
    nnodes: str | None = None
    node_rank: int | None = None
    master_addr: str | None = None
    master_port: int | None = None
    rdzv_backend: str | None = None
    rdzv_endpoint: str | None = None
    rdzv_id: str = "none"
    rdzv_conf: str = ""
    standalone: bool = False
    local_addr: str | None = None
    max_restarts: int | None = None
    max_restarts_in_vain: int = 5
    shutdown_timeout: float = 600.0
    warm: bool = True

    min_nodes: int = field(init=False, default=1)
    max_nodes: int = field(init=False, default=1)
    is_slurm_task: bool = field(init=False, default=False)

    def __post_init__(self) -> None:
        if not shutil.which(self.command[0]):
            is_script = self.command[0].endswith(".py")
            advice = f"Write `-- python {self.command[0]}`." if is_script else "Check its spelling, and the PATH."
            raise ResumableError(f"There is no program {self.command[0]!r} to run. {advice}", kind="missing_program")
        if not re.fullmatch(r"[1-9]\d*|gpu|xpu|cpu|auto", self.nproc_per_node):
            raise _bad_option(f"--nproc-per-node must be 1 or more, gpu, cpu or auto, but got {self.nproc_per_node!r}.")
        if not self.standalone:
            self._count_nodes()
        if self.max_nodes > 1:
            self._choose_meeting_place()

    def _count_nodes(self) -> None:
        tasks = os.environ.get("SLURM_STEP_NUM_TASKS", "1")
        nnodes = self.nnodes or tasks
        match = re.fullmatch(r"([1-9]\d*)(?::(\d+))?", nnodes)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise _bad_option(f"--nnodes must be a number such as 4, or MIN:MAX such as 2:4, but got {nnodes!r}.")
        self.min_nodes = int(match[1])
        self.max_nodes = int(match[2] or match[1])
        self.is_slurm_task = 1 < int(tasks) <= self.max_nodes

    def _choose_meeting_place(self) -> None:
        is_fixed = self.min_nodes == self.max_nodes
        if not self.rdzv_backend:
            has_places = self.node_rank is not None or not self.rdzv_endpoint
            self.rdzv_backend = "static" if is_fixed and has_places else "c10d"
        if self.is_slurm_task:
            self.master_addr = self.master_addr or slurm.first_host(os.environ["SLURM_STEP_NODELIST"])
            self.master_port = self.master_port or slurm.meeting_port()
            if self.node_rank is None:
                self.node_rank = int(os.environ["SLURM_PROCID"])
        if not (self.rdzv_endpoint or self.master_addr):
            raise _bad_option(
                f"{self.max_nodes} nodes need a place to meet. Give all of them --rdzv-endpoint HOST:PORT, "
                "with the address of one of them."
            )
        self.rdzv_endpoint = self.rdzv_endpoint or f"{self.master_addr}:{self.master_port or _USUAL_PORT}"
        if self.rdzv_backend != "static":
            return
        if not is_fixed:
            raise _bad_option(f"--nnodes {self.nnodes} needs --rdzv-backend c10d, as static has a fixed set of nodes.")
        self.node_rank = self.node_rank or 0
        if self.node_rank >= self.max_nodes:
            raise _bad_option(f"--node-rank must be from 0 to {self.max_nodes - 1}, but got {self.node_rank}.")


def _bad_option(message: str) -> ResumableError:
    return ResumableError(message, kind="bad_launcher_option")
