"""Showing the progress of something that training has to wait for, such as indexing a corpus."""

import contextlib
import os
import sys
import time
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    import rich.progress

T = TypeVar("T")

_SILENT_SECONDS = 2.0  # What ends sooner is not shown at all.
_BAR_SECONDS = 0.1
_LINE_SECONDS = 10.0


def with_progress(items: Iterable[T], total: int, label: str) -> Iterator[T]:
    """Go through some items. If that takes long, rank 0 shows a bar on a terminal, or plain lines in a log.

    Args:
        items: An item counts as done when the next is asked for.
        total: How many there are.
        label: What is being done, such as "Indexing shards".
    """
    is_shown = os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) == "0"
    next_shown = time.monotonic() + _SILENT_SECONDS
    with contextlib.closing(_Display(total, label)) as display:
        for done, item in enumerate(items):
            if is_shown and time.monotonic() > next_shown:
                with contextlib.suppress(OSError):  # A log on a full disk must not end the work.
                    display.show(done)
                next_shown = time.monotonic() + (_BAR_SECONDS if sys.stderr.isatty() else _LINE_SECONDS)
            yield item


class _Display:
    def __init__(self, total: int, label: str) -> None:
        self._total = total
        self._label = label
        self._open = contextlib.ExitStack()
        self._bar: rich.progress.Progress | None = None

    def show(self, done: int) -> None:
        if not sys.stderr.isatty():
            print(f"{self._label}: {done:,} of {self._total:,}", file=sys.stderr, flush=True)
            return
        if self._bar is None:
            import rich.console  # On use, as most waits end before they are shown.
            import rich.progress

            console = rich.console.Console(stderr=True)
            # Without a thread that redraws it, as workers may be forked meanwhile.
            bar = rich.progress.Progress(console=console, transient=True, auto_refresh=False)
            self._bar = self._open.enter_context(bar)
            self._task = self._bar.add_task(self._label, total=self._total)
        self._bar.update(self._task, completed=done, refresh=True)

    def close(self) -> None:
        self._open.close()
