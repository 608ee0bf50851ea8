"""`resumable save` and `resumable stop`: send a request to a live run."""

import time
from collections.abc import Callable
from typing import Annotated

import typer

from resumable.errors import ResumableError
from resumable.history.run_view import RunView, read
from resumable.storage import request_files
from resumable.terminal_text import printable

Folder = Annotated[str, typer.Argument(help="The run's folder or URL.")]
Wait = Annotated[bool, typer.Option(help="Wait until it is done.")]

_POLL_SECONDS = 0.2


def save(run: Folder, wait: Wait = True) -> None:
    """Make a live run save when its present step ends."""
    view = read(run)
    checkpoints_before = view.bundles

    def has_saved() -> bool:
        return "save" not in request_files.waiting(view.path) and view.bundles != checkpoints_before

    _send(view, "save")
    if wait:
        _wait_and_report(view, has_saved)


def stop(run: Folder, wait: Wait = True) -> None:
    """Make a live run save and exit with 75 when its present step ends. It can be resumed, and is not requeued."""
    view = read(run)
    _send(view, "stop")
    if wait:
        _wait_and_report(view)


def _send(view: RunView, request: str) -> None:
    if view.status != "running":
        raise ResumableError(
            f"{view.path} is not running. Its status: {view.status}. Only a live run can be asked to {request}; "
            "`resumable status` shows what it has saved.",
            kind="not_running",
        )
    request_files.send(view.path, request)


def _wait_and_report(view: RunView, is_done: Callable[[], bool] = lambda: False) -> None:
    """Wait until the run ends or `is_done`, and say how it stands."""
    while view.status == "running" and not is_done():
        time.sleep(_POLL_SECONDS)
    status = view.status
    checkpoints = view.bundles
    newest = checkpoints[-1] if checkpoints else "none"
    report = printable(f"{view.path} is {status}. Its newest checkpoint: {newest}.")
    if status in ("failed", "interrupted"):
        raise ResumableError(f"{report} `resumable status` shows how it ended.", kind="run_ended_badly")
    print(report)
