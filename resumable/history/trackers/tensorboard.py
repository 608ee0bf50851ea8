"""TensorBoard event files.

Written here, from TensorBoard's own messages, because torch's SummaryWriter checksums in pure Python on a thread
that competes with training, and cannot say when a point is on the disk.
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
    """Points wait for `flush`, as many at once cost a fraction of each alone. A resume makes lost ones again."""

    def __init__(self, claim: Claim) -> None:
        self._claim = claim
        self._points: list[tuple[float, int, Mapping[str, float]]] = []

    def open(self, opening: Opening) -> None:
        version = Event(wall_time=time.time(), file_version="brain.Event:2")
        # Tells TensorBoard to drop the points of the steps that will now be replayed.
        purge = Event(wall_time=time.time(), step=opening.step + 1, session_log=SessionLog(status=SessionLog.START))
        # TensorBoard reads a folder's files in the order of their names, which clocks of other machines could upset.
        path = opening.folder / "tensorboard" / f"events.out.tfevents.start-{opening.start:06d}"
        self.journal = open_append_only(path, _framed(version) + _framed(purge), self._claim)

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        self._points.append((time.time(), step, values))

    def flush(self) -> None:
        points, self._points = self._points, []
        frames, event, tags, slots = [], Event(), list[str](), list[Any]()
        for event.wall_time, event.step, values in points:
            if list(values) != tags:  # Filling a message again is quicker than building one.
                tags = list(values)
                event.ClearField("summary")
                slots = [event.summary.value.add(tag=tag) for tag in tags]
            for slot, value in zip(slots, values.values(), strict=True):
                slot.simple_value = value
            frames.append(_framed(event))
        self.journal.append(b"".join(frames))

    def text(self, step: int, tag: str, text: str) -> None:
        # TensorBoard reads Markdown, in which indented lines stay as they are.
        self._media(step, "text", tag, "".join(f"    {line}" for line in text.splitlines(keepends=True)))

    def image(self, step: int, tag: str, pixels: Any) -> None:
        self._media(step, "image", tag, pixels[None])

    def audio(self, step: int, tag: str, sound: Any, rate: int) -> None:
        self._media(step, "audio", tag, sound, rate)

    def _media(self, step: int, kind: str, *arguments: Any) -> None:
        from torch.utils.tensorboard import summary

        self.flush()
        self.journal.append(
            _framed(Event(wall_time=time.time(), step=step, summary=getattr(summary, kind)(*arguments)))
        )


def _framed(event: Event) -> bytes:
    data = event.SerializeToString()
    length = struct.pack("<Q", len(data))
    return length + _masked_crc(length) + data + _masked_crc(data)


def _masked_crc(data: bytes) -> bytes:
    """The checksum of the TFRecord format."""
    crc = google_crc32c.value(data)
    return struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF)
