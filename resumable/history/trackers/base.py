"""Where curves and media go. The ledger is the record; a tracker only shows it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from resumable.errors import ResumableError


@dataclass(frozen=True)
class Opening:
    folder: Path
    identity: str  # The same at every resume, and new after going back.
    start: int
    step: int  # That this start goes on from.
    shown_step: int  # The last that an earlier start has logged. Those up to it are replayed.
    settings: Mapping[str, Any]
    # Given a step, the ledger's values from there on, by step. With them a tracker makes up for what it has lost.
    recorded_since: Callable[[int], Mapping[int, Mapping[str, float]]] = lambda step: {}


class Tracker:
    """Override what you need. Only rank 0 calls it, and one that raises is dropped while the run goes on."""

    def open(self, opening: Opening) -> None: ...

    def scalars(self, step: int, values: Mapping[str, float]) -> None: ...

    def text(self, step: int, tag: str, text: str) -> None: ...

    def image(self, step: int, tag: str, pixels: Any) -> None:
        """A tensor of channels x height x width, from 0 to 1."""

    def audio(self, step: int, tag: str, sound: Any, rate: int) -> None:
        """A flat tensor, from -1 to 1."""

    def close(self, status: str) -> None: ...


def media(tag: str, value: Any, rate: int | None) -> tuple[str, tuple[Any, ...]]:
    """Which of a tracker's methods takes `value`, and its arguments after the step."""
    if isinstance(value, str):
        return "text", (tag, value)
    tensor = torch.as_tensor(value).detach().cpu()
    if rate:
        return "audio", (tag, tensor.float().flatten().clamp(-1, 1), rate)
    if tensor.numel() == 1:
        return "scalars", ({tag: tensor.item()},)
    if tensor.ndim == 2 or (tensor.ndim == 3 and len(tensor) in (1, 3)):
        pixels = tensor / 255 if tensor.dtype == torch.uint8 else tensor.float().clamp(0, 1)
        return "image", (tag, pixels.expand(3, *pixels.shape[-2:]))
    raise ResumableError(
        f"{tag} has the shape {tuple(tensor.shape)}. An image is height x width, or has 1 or 3 channels first; "
        "a sound needs rate=.",
        kind="bad_media",
    )
