"""Noticing a script's own writes to the gradients, where the engine would not."""

import torch

_LARGE = 1024.0  # Any clipping changes it, also through `.data`, which counts no write.


class Decoy:
    """A stand-in for the gradients, for engines on which a write to the real ones would not show.

    Some engines take the gradients off the parameters, so that clipping them by hand would do nothing, and FSDP's do
    not count the writes to them.

    Args:
        parameters: Their gradients are set aside until `remove`.
    """

    def __init__(self, parameters: list[torch.nn.Parameter]) -> None:
        self._real = [(parameter, parameter.grad) for parameter in parameters if parameter.requires_grad]
        for parameter, _ in self._real:
            parameter.grad = None
        smallest = min((parameter for parameter, _ in self._real), key=torch.numel)
        self._decoy = torch.full(smallest.shape, _LARGE, dtype=smallest.dtype, device=smallest.device)
        self._version = self._decoy._version
        smallest.grad = self._decoy

    def remove(self) -> bool:
        """Put the real gradients back. Returns whether anything has written to the stand-in."""
        for parameter, gradient in self._real:
            parameter.grad = gradient
        was_written = self._decoy._version != self._version
        return was_written or bool((self._decoy != _LARGE).any())
