"""Where curves and media go. The ledger is the record; a tracker only shows it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from resumable.errors import ResumableError
from resumable.storage import is_remote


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
        "a sound needs rate=."
    )


class WandB(Tracker):
    """Weights & Biases. Takes the arguments of `wandb.init`, such as `project` and `mode`."""

    def __init__(self, **options: Any) -> None:
        try:
            import wandb
        except ImportError as error:
            raise ResumableError('wandb is not installed. Install resumable with its "wandb" extra.') from error
        self._wandb: Any = wandb
        self._options = options

    def open(self, opening: Opening) -> None:
        own = {"name": opening.folder.name, "dir": None if is_remote(opening.folder) else opening.folder}
        self._run = self._wandb.init(**own | self._options, id=opening.identity, resume="allow", reinit="create_new")
        self._run.config.update(dict(opening.settings), allow_val_change=True)
        # W&B cannot take steps back. The replayed ones are the same, so they are left out.
        self._first = self._run.step if self._run.resumed else opening.shown_step + (opening.shown_step > opening.step)

    def scalars(self, step: int, values: Mapping[str, Any]) -> None:
        if step >= self._first:
            self._run.log(dict(values), step=step)

    def text(self, step: int, tag: str, text: str) -> None:
        self.scalars(step, {tag: self._wandb.Table(columns=["text"], data=[[text]])})

    def image(self, step: int, tag: str, pixels: Any) -> None:
        self.scalars(step, {tag: self._wandb.Image((pixels * 255).round().byte().permute(1, 2, 0).numpy())})

    def audio(self, step: int, tag: str, sound: Any, rate: int) -> None:
        self.scalars(step, {tag: self._wandb.Audio(sound.numpy(), sample_rate=rate)})

    def close(self, status: str) -> None:
        if status == "preempted":
            self._run.mark_preempting()
        self._run.finish(exit_code=int(status not in ("completed", "early_stopped")))
