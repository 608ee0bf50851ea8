"""Putting batches in pinned memory, as `pin_memory=True` asks."""

import queue
import threading
from typing import Any

import torch
from torch.utils.data._utils.pin_memory import pin_memory

from resumable.data.pool.channel import Channel
from resumable.data.pool.parcels import unpack

_END_SECONDS = 1.0


def can_pin() -> bool:
    """Whether there is an accelerator that has pinned memory."""
    accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    return accelerator is not None and accelerator.type != "mps"


class Inbox:
    """A worker's answers, each unpacked when it is asked for.

    Args:
        channel: To the worker.
    """

    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def take(self, seconds: float | None) -> Any:
        """Return the next answer, or None if none has come for so many `seconds`.

        Raises:
            EOFError: If the worker has ended.
        """
        parcel = self._channel.receive(seconds)
        return parcel and unpack(parcel)

    def close(self) -> None:
        """Close the channel."""
        self._channel.close()


class PinningInbox(Inbox):
    """The same, but a thread unpacks and pins each answer as it arrives, while training goes on."""

    def __init__(self, channel: Channel) -> None:
        super().__init__(channel)
        self._pinned: queue.SimpleQueue[Any] = queue.SimpleQueue()
        device = torch.accelerator.current_device_index()
        self._thread = threading.Thread(target=self._pin_all, args=(device,), name="resumable-pin", daemon=True)
        self._thread.start()

    def take(self, seconds: float | None) -> Any:
        """Return the next answer, or None if none has come for so many `seconds`."""
        try:
            answer = self._pinned.get(timeout=seconds)
        except queue.Empty:
            return None
        if isinstance(answer, Exception):
            self._pinned.put(answer)  # The thread has ended, so a later call must not wait for it.
            raise answer
        return answer

    def close(self) -> None:
        """End the thread, and close the channel."""
        self._channel.hang_up()
        if self._thread is not threading.current_thread():  # The garbage collector may call this in any thread.
            self._thread.join(_END_SECONDS)
        super().close()

    def _pin_all(self, device: int) -> None:
        try:
            torch.set_num_threads(1)  # For this thread, whose copies would otherwise take all cores.
            torch.accelerator.set_device_index(device)
            while True:
                self._pinned.put(pin_memory(super().take(None)))
        except Exception as error:
            self._pinned.put(error)
