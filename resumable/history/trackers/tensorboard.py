"""The tracker that writes TensorBoard's event files.

They are written here, from TensorBoard's own messages, because torch's SummaryWriter checksums in pure Python on a
thread that competes with training, and cannot say when a point is on the disk.
"""

import struct
import time
from collections.abc import Mapping
from typing import Any

import google_crc32c
from tensorboard.compat.proto.event_pb2 import Event, SessionLog

from resumable.history.trackers.base import Opening, Tracker
from resumable.storage.append_only_file import open_append_only
from resumable.storage.folder_lock import Claim


class TensorBoard(Tracker):
    """Writes one event file for each start, in the run's `tensorboard` folder.

    Numbers wait for `flush`, as many at once cost a fraction of each alone. A resume makes lost ones again.

    Args:
        claim: This process's claim on the run's folder.

    Attributes:
        journal: The event file, once `open` has made it. The caller syncs and closes it.
    """

    def __init__(self, claim: Claim) -> None:
        self._claim = claim
        self._points: list[tuple[float, int, Mapping[str, float]]] = []

    def open(self, opening: Opening) -> None:
        """Create this start's event file. See `Tracker.open`."""
        version = Event(wall_time=time.time(), file_version="brain.Event:2")
        # Tells TensorBoard to drop the points of the steps that will now be replayed.
        purge = Event(wall_time=time.time(), step=opening.step + 1, session_log=SessionLog(status=SessionLog.START))
        # TensorBoard reads a folder's files in the order of their names, which clocks of other machines could upset.
        path = opening.folder / "tensorboard" / f"events.out.tfevents.start-{opening.start:06d}"
        self.journal = open_append_only(path, _framed(version) + _framed(purge), self._claim)

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        """Queue numbers for the next `flush`. See `Tracker.scalars`."""
        self._points.append((time.time(), step, values))

    def flush(self) -> None:
        """Append the queued numbers to the event file."""
        points = self._points
        self._points = []
        frames = []
        # Filling one message again is quicker than building one for each step.
        event = Event()
        tags: list[str] = []
        slots: list[Any] = []
        for wall_time, step, values in points:
            event.wall_time = wall_time
            event.step = step
            if list(values) != tags:
                tags = list(values)
                event.ClearField("summary")
                slots = [event.summary.value.add(tag=tag) for tag in tags]
            for slot, value in zip(slots, values.values(), strict=True):
                slot.simple_value = value
            frames.append(_framed(event))
        self.journal.append(b"".join(frames))

    def text(self, step: int, tag: str, text: str) -> None:
        """Write a text. See `Tracker.text`."""
        # TensorBoard reads Markdown, in which indented lines stay as they are.
        indented = "".join(f"    {line}" for line in text.splitlines(keepends=True))
        self._write_summary(step, _summaries().text(tag, indented))

    def image(self, step: int, tag: str, pixels: Any) -> None:
        """Write an image. See `Tracker.image`."""
        batch_of_one = pixels[None]
        self._write_summary(step, _summaries().image(tag, batch_of_one))

    def audio(self, step: int, tag: str, sound: Any, rate: int) -> None:
        """Write a sound. See `Tracker.audio`."""
        self._write_summary(step, _summaries().audio(tag, sound, rate))

    def _write_summary(self, step: int, summary: Any) -> None:
        self.flush()  # Keeps the file in the order of the steps.
        event = Event(wall_time=time.time(), step=step, summary=summary)
        self.journal.append(_framed(event))


def _summaries() -> Any:
    """torch's encoders of media. Most runs show none, and need not wait for the import."""
    from torch.utils.tensorboard import summary

    return summary


def _framed(event: Event) -> bytes:
    """An event as a record of the TFRecord format."""
    data = event.SerializeToString()
    length = struct.pack("<Q", len(data))
    return length + _masked_crc(length) + data + _masked_crc(data)


def _masked_crc(data: bytes) -> bytes:
    """The checksum of the TFRecord format."""
    crc = google_crc32c.value(data)
    rotated = (crc >> 15) | (crc << 17)
    return struct.pack("<I", (rotated + 0xA282EAD8) & 0xFFFFFFFF)
