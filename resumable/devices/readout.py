"""Reading many values from the accelerator with one wait."""

from typing import Any

import torch

from resumable.devices.numbers import Number
from resumable.devices.traits import has_streams, module_of


class Readout:
    """Copies values to the host in the background. Using any of them waits, once, for all that were asked for."""

    def __init__(self) -> None:
        self._streams: set[Any] = set()  # Those with copies under way.
        self._unfinished: list[Reading] = []

    def start(self, tensor: torch.Tensor) -> "Reading":
        """Begin to read `tensor` as it is now. It may be written to at once, as a CUDA graph does to its outputs."""
        device = tensor.device
        if not has_streams(device):
            return Reading(tensor.detach().to("cpu", copy=True), None)
        reading = Reading(tensor.detach().to("cpu", non_blocking=True), self)
        self._streams.add(module_of(device).current_stream(device))
        self._unfinished.append(reading)
        return reading

    def number(self, number: Number) -> "float | Reading":
        """Like `start`, for one `number`. Call `float` on the result."""
        if not isinstance(number, torch.Tensor):
            return number
        return self.start(number) if has_streams(number.device) else float(number.item())

    def wait(self) -> None:
        """Wait until all the values have arrived."""
        while self._streams:
            self._streams.pop().synchronize()
        for reading in self._unfinished:
            reading.waits_for = None
        self._unfinished = []


class Reading:
    """A value on its way to the host.

    Args:
        destination: The host memory that it will arrive in.
        waits_for: What has asked for it, or None if it has arrived.
    """

    def __init__(self, destination: torch.Tensor, waits_for: Readout | None) -> None:
        self._destination = destination
        self.waits_for = waits_for

    def __float__(self) -> float:
        return float(self.tensor().item())

    def tensor(self) -> torch.Tensor:
        """Return the value, once it has arrived."""
        if self.waits_for:
            self.waits_for.wait()
        return self._destination
