"""Streams and events. Kernels run at once, but a non-blocking copy happens as late as CUDA's rules allow.

So a missing wait gives wrong numbers every time, where a GPU would give them now and then.
"""

import contextlib
import threading
import time

import torch

from tests.support.simulated_device import host_waits, memory

_lock = threading.RLock()  # Any thread may wait for an event.
_busy_streams = set()
_this_thread = threading.local()


class PendingCopy:
    """A copy between host and device, in two stages: the device runs it, and later the host may see the result."""

    def __init__(self, source, target):
        self._to_host = target.is_cpu
        self._source = memory.host_view(source).detach()
        self._target = memory.host_view(target).detach()
        self._storages = {self._source.untyped_storage(), self._target.untyped_storage()}
        self._has_run = False
        self.is_finished = False

    def touches(self, tensors):
        return any(memory.host_view(tensor).untyped_storage() in self._storages for tensor in tensors)

    def writes_to(self, tensor):
        return not self.is_finished and self._target.untyped_storage() is tensor.untyped_storage()

    def run(self):
        """Read the source. Later work on the device can no longer change what is copied."""
        if self._has_run:
            return
        self._has_run = True
        if self._to_host:
            self._source = self._source.clone()
        else:
            self.finish()

    def finish(self):
        if self.is_finished:
            return
        self._has_run = True
        self.is_finished = True
        with torch.inference_mode():  # The only mode in which every tensor may be written to.
            self._target.data.copy_(self._source)
        self._source = None
        self._target = None
        self._storages = set()


class Stream:
    def __init__(self, device=None, priority=0):
        self.priority = priority
        self._copies = []

    @property
    def device(self):
        return torch.device(memory.NAME, 0)

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        """The event's copies come before this stream's later work. The host has still not waited for them."""
        with _lock:
            for copy in event.copies:
                copy.run()
                if not copy.is_finished and copy not in self._copies:
                    self.enqueue(copy)

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def synchronize(self):
        wait_for(self.pending(), "stream synchronize")

    def query(self):
        is_idle = not self.pending()
        _finish(self.pending())  # Whoever polls must get through in the end.
        return is_idle

    def enqueue(self, copy):
        with _lock:
            self._copies.append(copy)
            _busy_streams.add(self)

    def pending(self):
        with _lock:
            self._copies = [copy for copy in self._copies if not copy.is_finished]
            if not self._copies:
                _busy_streams.discard(self)
            return list(self._copies)

    def run_copies_before(self, tensors):
        """Work on `tensors` is about to run on this stream, so the stream's earlier copies of them come first."""
        if self._copies:
            with _lock:
                for copy in self.pending():
                    if copy.touches(tensors):
                        copy.run()

    def finish_copies_into(self, host_tensor):
        """This stream is about to read `host_tensor`, and sees its own earlier copies."""
        with _lock:
            _finish([copy for copy in self.pending() if copy.writes_to(host_tensor)])


class Event:
    def __init__(self, enable_timing=False, blocking=False, interprocess=False):
        self.copies = []
        self._enable_timing = enable_timing
        self._recorded_at = None

    def record(self, stream=None):
        memory.initialize()
        self.copies = (stream or current_stream()).pending()
        self._recorded_at = time.perf_counter()

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)

    def synchronize(self):
        wait_for(self.copies, "event synchronize")

    def query(self):
        host_waits.raise_late_error()
        has_happened = all(copy.is_finished for copy in self.copies)
        _finish(self.copies)  # Whoever polls must get through in the end.
        return has_happened

    def elapsed_time(self, end):
        """In milliseconds."""
        if not (self._enable_timing and end._enable_timing):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        return 1000 * (end._recorded_at - self._recorded_at)


def default_stream(device=None):
    return _DEFAULT_STREAM


def current_stream(device=None):
    return getattr(_this_thread, "stream", _DEFAULT_STREAM)


def set_stream(chosen):
    _this_thread.stream = chosen


@contextlib.contextmanager
def stream(chosen):
    """Make a stream this thread's current one. None changes nothing."""
    before = current_stream()
    set_stream(chosen or before)
    try:
        yield
    finally:
        set_stream(before)


def record_stream(tensor, used_on):
    """Memory is never reused early here, so only CUDA's refusal of host tensors is left."""
    if not memory.is_on_device(tensor):
        raise NotImplementedError("Could not run 'aten::record_stream' with arguments from the 'CPU' backend.")


def synchronize(device=None):
    with _lock:
        copies = [copy for busy in list(_busy_streams) for copy in busy.pending()]
    wait_for(copies, "device synchronize")


def wait_for_current_stream(kind):
    wait_for(current_stream().pending(), kind)


def wait_for(copies, kind):
    memory.initialize()
    host_waits.note(kind)
    host_waits.raise_late_error()
    _finish(copies)


def _finish(copies):
    with _lock:
        for copy in copies:
            copy.finish()


_DEFAULT_STREAM = Stream()
