"""Starting a pool's workers, and later their replacements.

A worker has a copy of the data set from the moment at which the pool started. The training loop may have changed its
own copy since, so a replacement that simply took that one could give other batches.
"""

import contextlib
import functools
import multiprocessing
import pickle
import socket
import time
from collections.abc import Callable
from typing import Any

import torch
import xxhash

from resumable import garbage_collection
from resumable.data.forked_call import file_positions, reopen_files
from resumable.data.pool.channel import Channel
from resumable.data.pool.parcels import Parcel
from resumable.data.pool.serving import Job, serve
from resumable.distributed import signals

# Waits for a process for up to so many seconds, and then kills it. Returns its exit code, if that is known.
Ending = Callable[[float], int | None]

_SECONDS_TO_DIE = 1.0  # One that waits for a dead disk cannot even be killed, and is left behind.
_SECONDS_TO_ANSWER = 10.0


class CannotReplace(Exception):
    """No worker can be started that is sure to see the data set as the first did. The message says why."""


class Launcher:
    """Starts workers by pickling the data set for each, as the start methods "spawn" and "forkserver" do.

    Args:
        context: multiprocessing's, for the start method.
        job: What the workers do.
        users_objects: The data set and the collate function.
    """

    def __init__(self, context: Any, job: Job, users_objects: Any) -> None:
        self._context = context
        self._job = job
        self._users_objects = users_objects
        self._hash: int | None = None

    def start(self, number: int, end: socket.socket) -> Ending:
        """Start the first worker with this `number`, which gets this `end` of its connection."""
        return _start_process(self._context, serve, self._job, number, end)

    def prepare_replacements(self) -> None:
        """Call it once all first workers have started, before anything can change the data set."""
        self._hash = _hash_of(self._users_objects)

    def start_replacement(self, number: int, end: socket.socket) -> Ending:
        """Like `start`, for a worker with this `number` and `end` that takes another's place.

        Raises:
            CannotReplace: If it might not get the data set that the first has got.
        """
        if self._hash is None or _hash_of(self._users_objects) != self._hash:
            raise CannotReplace(
                "the data set may have changed since the workers started, and a new one could then give other "
                'batches. With multiprocessing_context="fork", it would get the data set as it was'
            )
        return self.start(number, end)

    def hang_up(self) -> None:
        """Say that no more replacements will be needed."""

    def close(self) -> None:
        """Call it once all workers have ended."""


class ForkLauncher(Launcher):
    """Forks one more process than there are workers. This spare only waits, and forks each replacement from itself."""

    def __init__(self, context: Any, job: Job, users_objects: Any) -> None:
        super().__init__(context, job, users_objects)
        self._positions = file_positions()  # Before a worker moves them by reading.
        self._spare: Channel | None = None
        self._has_replaced = False

    def prepare_replacements(self) -> None:
        """Fork the spare."""
        ours, theirs = socket.socketpair()
        self._spare = Channel(ours)
        # Training can do without it, if there is no memory for another process.
        self._end_spare: Ending = lambda seconds: None
        with theirs, contextlib.suppress(OSError):
            self._end_spare = _start_process(self._context, _be_spare, self._job, self._positions, theirs)

    def start_replacement(self, number: int, end: socket.socket) -> Ending:
        """Let the spare fork the worker with this `number`, which gets this `end` of its connection."""
        self._has_replaced = True
        try:
            self._ask_spare(Parcel(pickle.dumps((number, None)), [end.dup().detach()]))
        except EOFError:
            raise CannotReplace(
                "the spare process that kept the data set as the workers got it has ended too"
            ) from None
        return functools.partial(self._end_replacement, number)

    def hang_up(self) -> None:
        """Let the spare end while the workers do, unless it must end some of them first."""
        if self._spare and not self._has_replaced:
            self._spare.hang_up()

    def close(self) -> None:
        """End the spare."""
        if self._spare:
            self._spare.close()
            self._end_spare(0)

    def _end_replacement(self, number: int, seconds: float) -> int | None:
        with contextlib.suppress(EOFError):  # Without the spare, its children end by themselves.
            return self._ask_spare(Parcel(pickle.dumps((number, seconds))))
        return None

    def _ask_spare(self, question: Parcel) -> int | None:
        assert self._spare
        self._spare.send(question)
        answer = None
        try:
            answer = self._spare.receive(_SECONDS_TO_ANSWER)
        finally:
            if answer is None:  # If it came late, it would pass for the answer to the next question.
                self._spare.hang_up()
        if answer is None:
            raise EOFError
        return pickle.loads(answer.data)


def _be_spare(job: Job, positions: dict[int, int], end: socket.socket) -> None:
    """Each question has a worker's number, and either the seconds to end it in, or the socket to start it with."""
    garbage_collection.leave_parents_garbage()
    channel = Channel(end)
    if signals.CAN_SHIELD_WORKERS:
        signals.shield_worker(None, 0)
    multiprocessing.current_process().daemon = False  # Python allows a daemon no children.
    context = multiprocessing.get_context("fork")
    endings: dict[int, Ending] = {}
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while question := channel.receive():
            number, seconds = pickle.loads(question.data)
            exit_code = None
            if question.descriptors:
                with socket.socket(fileno=question.descriptors[0]) as workers_end:
                    endings[number] = _start_process(context, _serve_afresh, job, positions, number, workers_end)
            else:
                exit_code = endings[number](seconds)
            channel.send(Parcel(pickle.dumps(exit_code)))


def _serve_afresh(job: Job, positions: dict[int, int], number: int, end: socket.socket) -> None:
    reopen_files(positions)  # The earlier workers have read on in the files that the data set had open.
    serve(job, number, end)


def _start_process(context: Any, target: Callable[..., None], *arguments: Any) -> Ending:
    process = context.Process(target=target, args=arguments, daemon=True)
    process.name = "resumable-spare" if target is _be_spare else "resumable-worker"
    with signals.starting_workers(context.get_start_method() if signals.CAN_SHIELD_WORKERS else None):
        process.start()
    return functools.partial(_end_process, process)


def _end_process(process: Any, seconds: float) -> int | None:
    try:
        _wait_for(process, seconds)
    finally:
        process.kill()
    _wait_for(process, _SECONDS_TO_DIE)
    return process.exitcode


def _wait_for(process: Any, seconds: float) -> None:
    """Not one long `join`, which would also wait for any process that this one has forked."""
    deadline = time.monotonic() + seconds
    while process.exitcode is None and time.monotonic() < deadline:
        process.join(0.01)


def _hash_of(objects: Any) -> int | None:
    """A hash of what a spawned worker would get of some objects. None if they cannot be pickled."""
    file = _HashingFile()
    try:
        _SharedByIdentity(file).dump(objects)
    except Exception:
        return None
    return file.checksum.intdigest()


class _HashingFile:
    def __init__(self) -> None:
        self.checksum = xxhash.xxh3_64()

    def write(self, data: Any) -> None:
        self.checksum.update(data)


class _SharedByIdentity(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Tensors, and multiprocessing's locks and values, are shared with the workers and not copied."""
        is_shared = isinstance(value, torch.Tensor) or type(value).__module__.startswith("multiprocessing")
        return (int, (id(value),)) if is_shared else NotImplemented
