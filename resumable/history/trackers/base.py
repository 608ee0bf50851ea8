"""The interface of a tracker, which shows a run's curves and media. The ledger is the record; a tracker shows it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from resumable.errors import ResumableError


@dataclass(frozen=True)
class Opening:
    """What a tracker is told when a run starts or resumes.

    Args:
        folder: The run's folder.
        identity: An id for the run. It is the same at every resume, and new after going back or forking.
        start: The number of this start, counted from 1.
        step: The step that this start goes on from, or 0.
        shown_step: The last step that an earlier start has logged. The steps up to it are replayed.
        settings: The run's settings.
        recorded_since: Given a step, returns the ledger's values from there on, by step and tag. With them a tracker
            makes up for what it has lost.
    """

    folder: Path
    identity: str
    start: int
    step: int
    shown_step: int
    settings: Mapping[str, Any]
    recorded_since: Callable[[int], Mapping[int, Mapping[str, float]]] = lambda step: {}


class Tracker:
    """The base class for sending a run's curves and media to a service of your choice.

    Override the methods that you need, and pass an instance in `rs.Run(..., trackers=[...])`. Only rank 0 calls it. A
    tracker that raises an error is dropped with a message, and the run goes on.

    After a kill, the steps since the last checkpoint are replayed, so a tracker may be given a step a second time.

    Example:
        >>> class PrintSteps(rs.Tracker):
        ...     def scalars(self, step, values):
        ...         print(step, "train/loss" in values)
        ...
        ...     def close(self, status):
        ...         print(status)
        >>> with rs.Run("runs/tracked", trackers=[PrintSteps()], verbose=False) as run:
        ...     data = rs.Loader(torch.randn(4, 2), batch_size=2)
        ...     model = run.fit(nn.Linear(2, 1), lambda net, x: net(x).square().mean(), train=data)
        1 True
        2 True
        completed
    """

    def open(self, opening: Opening) -> None:
        """Get ready. It is called at each start of the run, before the other methods.

        Args:
            opening: The run's `folder`, `identity` and `settings`, the number of this `start`, the `step` that it
                goes on from, the `shown_step` that earlier starts reached, and `recorded_since(step)`, which reads
                earlier values back from the ledger.
        """

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        """Show numbers. It may be called several times for one step.

        Args:
            step: The step that they belong to.
            values: The numbers by tag, such as "train/loss".
        """

    def text(self, step: int, tag: str, text: str) -> None:
        """Show a text from `run.show`.

        Args:
            step: The step that it belongs to.
            tag: Its name.
            text: Plain text.
        """

    def image(self, step: int, tag: str, pixels: Any) -> None:
        """Show an image from `run.show`.

        Args:
            step: The step that it belongs to.
            tag: Its name.
            pixels: A CPU tensor of 3 channels x height x width, from 0 to 1.
        """

    def audio(self, step: int, tag: str, sound: Any, rate: int) -> None:
        """Show a sound from `run.show`.

        Args:
            step: The step that it belongs to.
            tag: Its name.
            sound: A flat CPU tensor, from -1 to 1.
            rate: Its samples per second.
        """

    def close(self, status: str) -> None:
        """Finish. It is called when a start ends, unless the process is killed.

        Args:
            status: "completed", "early_stopped", "pruned", "preempted", "failed" or "interrupted".
        """


def media(tag: str, value: Any, rate: int | None) -> tuple[str, tuple[Any, ...]]:
    """Work out how trackers show a value that was given to `run.show`.

    Args:
        tag: The value's name.
        value: A string, a number, an image or a sound.
        rate: A sound's samples per second, or None for anything else.

    Returns:
        The name of the `Tracker` method that takes it, and that method's arguments after the step.
    """
    if isinstance(value, str):
        return "text", (tag, value)
    tensor = torch.as_tensor(value).detach().cpu()
    if rate:
        sound = tensor.float().flatten().clamp(-1, 1)
        return "audio", (tag, sound, rate)
    if tensor.numel() == 1:
        return "scalars", ({tag: tensor.item()},)
    is_image = tensor.ndim == 2 or (tensor.ndim == 3 and len(tensor) in (1, 3))
    if not is_image:
        raise ResumableError(
            f"{tag} has the shape {tuple(tensor.shape)}, which cannot be shown. Give an image as height x width, or "
            "with 1 or 3 channels first. For a sound, pass rate=.",
            kind="bad_media",
        )
    pixels = tensor / 255 if tensor.dtype == torch.uint8 else tensor.float().clamp(0, 1)
    height, width = pixels.shape[-2:]
    return "image", (tag, pixels.expand(3, height, width))
