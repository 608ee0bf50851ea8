"""Starting, replacing and ending the workers of one loader."""

import functools
import multiprocessing.util
import os
import time
from typing import Any

from resumable.data import supervision
from resumable.data.pool.launchers import CannotReplace, ForkLauncher, Launcher
from resumable.data.pool.patience import Patience
from resumable.data.pool.serving import Job, Reader
from resumable.data.pool.worker import Worker, WorkerLost
from resumable.data.pulse import Pulse
from resumable.data.worker_options import WorkerOptions
from resumable.errors import SampleError


class Pool:
    """Starts its workers at once. They end with `close`, with the pool itself, or with this process.

    Args:
        reader: What each worker does.
        collate: The user's collate function.
        count: How many workers.
        first_seed: What `get_worker_info()` shows as the seed of worker 0.
        options: The loader's.

    Attributes:
        workers: By their numbers.
    """

    def __init__(self, reader: Reader, collate: Any, count: int, first_seed: int, options: WorkerOptions) -> None:
        context = options.context()
        self.workers: list[Worker] = []
        self._options = options
        self._process_id = os.getpid()
        self._pulses = context.RawArray(Pulse, count)
        job = Job(reader, count, first_seed, options.users_worker_init, self._pulses)
        kind = ForkLauncher if context.get_start_method() == "fork" else Launcher
        self._launcher = kind(context, job, (reader.dataset, collate))
        # Unlike weakref.finalize, this does nothing in a fork, and runs before multiprocessing waits for its children.
        self._finalizer = multiprocessing.util.Finalize(
            self, _end_all, (self.workers, self._launcher, options.patience), exitpriority=0
        )
        try:
            for number in range(count):
                self.workers.append(self._new_worker(self._launcher.start, number))
            self._launcher.prepare_replacements()
        except BaseException:
            self.close()
            raise

    @property
    def is_open(self) -> bool:
        """Whether this process can use the workers."""
        return self._finalizer.still_active() and self._process_id == os.getpid()

    def replace(self, number: int, lost: WorkerLost, doing: str) -> None:
        """Start a worker in place of another, and tell the user. It has no tasks yet.

        Args:
            number: The worker's.
            lost: What has happened to it.
            doing: What it was reading, such as "train samples [3, 4]".

        Raises:
            SampleError: If a new worker might give other batches than the old one.
        """
        event = f"Loader worker {number} {lost.what}, at {doing}."
        self.renew(number, event)
        self.workers[number].losses += 1
        supervision.note(supervision.Mishap.WORKER_REPLACED, f"{event} It was replaced.")

    def renew(self, number: int, event: str = "A loader worker was lost.") -> None:
        """Like `replace`, for the worker with this `number`, but silent. The `event` begins an error's message."""
        old = self.workers[number]
        old.end(0)
        try:
            self.workers[number] = self._new_worker(self._launcher.start_replacement, number)
        except CannotReplace as reason:
            message = f"{event} It cannot be replaced, as {reason}. Start the script again to resume."
            raise SampleError(message, kind="worker_lost") from None
        self.workers[number].losses = old.losses

    def close(self) -> None:
        """End all workers. One that is stuck is killed within two seconds."""
        self._finalizer()

    def _new_worker(self, start: Any, number: int) -> Worker:
        options = self._options
        return Worker(functools.partial(start, number), self._pulses[number], options.patience, options.pins)


def _end_all(workers: list[Worker], launcher: Launcher, patience: Patience) -> None:
    began = time.monotonic()
    try:
        for worker in workers:
            worker.hang_up()
        launcher.hang_up()
        for worker in workers:
            deadline = began + patience.seconds_to_end(is_busy=worker.tasks > 0)
            worker.end(max(0, deadline - time.monotonic()))
    finally:  # Also if the wait is interrupted.
        for worker in workers:
            worker.end(0)
        launcher.close()
