"""`resumable run`: launch a script's ranks, and restart them when they fail."""

import os
import sys
from typing import Annotated, Any

import typer

from resumable.distributed.signals import noting_signals


def _flag(name: str, text: str, **limits: Any) -> Any:
    """An option that can also be spelt with underscores, as torchrun's can."""
    spellings = dict.fromkeys([f"--{name}", f"--{name.replace('-', '_')}"])
    return typer.Option(*spellings, help=text, **limits)


def run(
    command: Annotated[list[str], typer.Argument(help="After `--`: what each rank runs, such as python train.py.")],
    nproc_per_node: Annotated[str, _flag("nproc-per-node", "Ranks on this node: a number, gpu, cpu or auto.")] = "1",
    nnodes: Annotated[str | None, _flag("nnodes", "A number, or MIN:MAX. By default 1, or srun's tasks.")] = None,
    node_rank: Annotated[int | None, _flag("node-rank", "This node's place, from 0.", min=0)] = None,
    master_addr: Annotated[str | None, _flag("master-addr", "The address of node 0.")] = None,
    master_port: Annotated[int | None, _flag("master-port", "Its port.", min=0, max=65535)] = None,
    rdzv_backend: Annotated[str | None, _flag("rdzv-backend", "static, c10d, or another of torch's.")] = None,
    rdzv_endpoint: Annotated[str | None, _flag("rdzv-endpoint", "Where the nodes meet, as HOST:PORT.")] = None,
    rdzv_id: Annotated[str, _flag("rdzv-id", "Tells this job from others that meet there.")] = "none",
    rdzv_conf: Annotated[str, _flag("rdzv-conf", "Such as join_timeout=900,last_call_timeout=10.")] = "",
    standalone: Annotated[bool, _flag("standalone", "Run on this node alone.")] = False,
    local_addr: Annotated[str | None, _flag("local-addr", "Where the other nodes reach this one.")] = None,
    max_restarts: Annotated[int | None, _flag("max-restarts", "In all. By default there is no limit.", min=0)] = None,
    max_restarts_in_vain: Annotated[int, typer.Option(min=0, help="In a row, while no step is gained.")] = 5,
    shutdown_timeout: Annotated[
        float, _flag("shutdown-timeout", "Seconds that the other ranks have to save after one has failed.", min=0)
    ] = 600,
    warm: Annotated[bool, typer.Option("--warm/--cold", help="Restart from a process with the imports done.")] = True,
) -> None:
    """Launch a script, and restart it when it fails: resumable run --nproc-per-node 2 -- python train.py"""
    with noting_signals() as signals:  # Before torch's import, which takes long enough for a signal to come.
        from resumable.tools.launcher.options import Options

        options = Options(
            command=command,
            nproc_per_node=nproc_per_node,
            nnodes=nnodes,
            node_rank=node_rank,
            master_addr=master_addr,
            master_port=master_port,
            rdzv_backend=rdzv_backend,
            rdzv_endpoint=rdzv_endpoint,
            rdzv_id=rdzv_id,
            rdzv_conf=rdzv_conf,
            standalone=standalone,
            local_addr=local_addr,
            max_restarts=max_restarts,
            max_restarts_in_vain=max_restarts_in_vain,
            shutdown_timeout=shutdown_timeout,
            warm=warm,
        )
        from resumable.tools.launcher.agent import launch

        exit_code = launch(options, signals)
        # A thread may still wait for a lost node inside torch, and would abort Python's own way out.
        sys.stdout.flush()
        os._exit(exit_code)
