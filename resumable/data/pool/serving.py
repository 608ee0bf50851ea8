"""What runs inside a loader's worker: it starts as one of torch's does, and then answers one task after another."""

import contextlib
import pickle
import socket
import time
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch._utils import ExceptionWrapper
from torch.utils.data._utils import signal_handling

from resumable import garbage_collection
from resumable.data import pulse
from resumable.data.pool.channel import Channel
from resumable.data.pool.parcels import Parcel, pack
from resumable.data.worker_start import start_worker
from resumable.distributed import signals


class Reader(Protocol):
    """What a worker does for its loader."""

    dataset: Any  # The user's.

    def answer(self, task: Any) -> Any:
        """Do one `task`, and return what the training process is to get."""
        ...

    def finish(self) -> None:
        """Let go of what is still open, before the worker ends."""
        return


class Job(NamedTuple):
    """What all workers of a pool are given.

    Args:
        reader: Does the tasks.
        workers: How many there are.
        first_seed: What `get_worker_info()` shows as the seed of worker 0.
        users_init: The user's `worker_init_fn`.
        pulses: One for each worker, in shared memory.
    """

    reader: Reader
    workers: int
    first_seed: int
    users_init: Callable[[int], None] | None
    pulses: Any


def serve(job: Job, number: int, end: socket.socket) -> None:
    """Be the worker with this `number` in a `job`, until the connection at this `end` closes."""
    garbage_collection.leave_parents_garbage()
    channel = Channel(end)
    own = job.pulses[number]
    pulse.show_in(own)
    pulse.beat()
    failed_start = _start(job, number)
    seconds_to_start = time.monotonic() - own.last_beat
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while (task := channel.receive()) and not own.must_end:
            pulse.beat()
            channel.send(pack((0.0, failed_start)) if failed_start else _answer(job, number, task, seconds_to_start))
            seconds_to_start = 0.0
    job.reader.finish()


def _start(job: Job, number: int) -> ExceptionWrapper | None:
    """Returns the error of the user's `worker_init_fn`, if it raises one."""
    signal_handling._set_worker_signal_handlers()  # They explain a segfault, or a lack of shared memory.
    torch.multiprocessing._set_thread_name("pt_data_worker")
    torch.set_num_threads(1)
    if signals.CAN_SHIELD_WORKERS:
        signals.shield_worker(None, number)
    try:
        start_worker(job.reader.dataset, number, job.workers, job.first_seed, job.users_init)
    except Exception:
        return ExceptionWrapper(where=f"in loader worker {number}")
    return None


def _answer(job: Job, number: int, task: Parcel, seconds_before: float) -> Parcel:
    """The seconds since the last sign of life, and the reader's answer or its error."""
    try:
        answer = job.reader.answer(pickle.loads(task.data))
        seconds = seconds_before + time.monotonic() - job.pulses[number].last_beat
        return pack((seconds, answer))
    except Exception:
        return pack((0.0, ExceptionWrapper(where=f"in loader worker {number}")))
