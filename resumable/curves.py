"""TensorBoard event files.

Written here, from TensorBoard's own messages, because torch's SummaryWriter checksums in pure Python on a thread
that competes with training, and cannot say when a point is on the disk.
"""

import struct
import time
from collections.abc import Mapping
from pathlib import Path

import google_crc32c
from tensorboard.compat.proto.event_pb2 import Event, SessionLog

from resumable.journal import open_journal


class Curves:
    def __init__(self, run: Path, start: int, resumed_step: int) -> None:
        version = Event(wall_time=time.time(), file_version="brain.Event:2")
        # Tells TensorBoard to drop the points of the steps that will now be replayed.
        purge = Event(wall_time=time.time(), step=resumed_step + 1, session_log=SessionLog(status=SessionLog.START))
        # TensorBoard reads a folder's files in the order of their names, which clocks of other machines could upset.
        path = run / "tensorboard" / f"events.out.tfevents.start-{start:06d}"
        self.journal = open_journal(path, _framed(version) + _framed(purge))

    def add(self, step: int, values: Mapping[str, float]) -> None:
        event = Event(wall_time=time.time(), step=step)
        add = event.summary.value.add
        for tag, value in values.items():
            add(tag=tag, simple_value=value)
        self.journal.append(_framed(event))


def _framed(event: Event) -> bytes:
    data = event.SerializeToString()
    length = struct.pack("<Q", len(data))
    return length + _masked_crc(length) + data + _masked_crc(data)


def _masked_crc(data: bytes) -> bytes:
    """The checksum of the TFRecord format."""
    crc = google_crc32c.value(data)
    return struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF)
