"""`resumable save` and `resumable stop`"""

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


def save(run: Folder, wait: Wait = True) -> None:
    """Make a live run save when its present step ends."""
    view = read(run)
    before = view.bundles
    _ask(view, "save", wait, lambda: "save" not in request_files.waiting(view.path) and view.bundles != before)


def stop(run: Folder, wait: Wait = True) -> None:
    """Make a live run save and exit with 75 when its present step ends. It can be resumed, and is not requeued."""
    _ask(read(run), "stop", wait, lambda: False)


def _ask(view: RunView, request: str, wait: bool, is_done: Callable[[], bool]) -> None:
    if view.status != "running":
        raise ResumableError(f"{view.path} is not running. Its status: {view.status}.", kind="not_running")
    request_files.send(view.path, request)
    if wait:
        while view.status == "running" and not is_done():
            time.sleep(0.2)
        report = f"{view.path} is {view.status}. Its newest bundle: {next(reversed(view.bundles), 'none')}."
        if view.status in ("failed", "interrupted"):
            raise ResumableError(printable(report), kind="run_ended_badly")
        print(printable(report))
