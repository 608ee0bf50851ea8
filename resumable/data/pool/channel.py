"""A connection to one other process of a loader. However that process behaves, no call waits longer than it is told."""

import array
import contextlib
import os
import select
import socket
import struct
import threading
import weakref
from collections import deque

from resumable.data.pool.parcels import Parcel
from resumable.errors import ResumableError

_HEADER = struct.Struct("Q")  # The number of bytes that follow.
_DESCRIPTORS_AT_ONCE = 200  # Linux takes no more than 253.
_ROOM_FOR_DESCRIPTORS = socket.CMSG_SPACE(_DESCRIPTORS_AT_ONCE * array.array("i").itemsize)
_LARGEST_JOINED_BYTES = 64 << 10  # Copying a larger message behind its header costs more than a second call.
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)
_RECEIVE_FLAGS = int(socket.MSG_DONTWAIT) | int(getattr(socket, "MSG_CMSG_CLOEXEC", 0))
_DESCRIPTORS_WERE_LOST = int(socket.MSG_CTRUNC)

_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_inherited() -> None:
    """A process learns that its peer has died when the connection closes, so no fork may keep that open."""
    for each in list(_sockets):
        each.close()


os.register_at_fork(after_in_child=_close_inherited)


class Channel:
    """Sends and receives parcels, in order.

    Args:
        end: One of a pair of sockets.
    """

    def __init__(self, end: socket.socket) -> None:
        end.setblocking(True)  # Whatever default the script has set.
        _sockets.add(end)
        self._socket = end
        self._readable = select.poll()
        self._readable.register(end, select.POLLIN)

        self._lock = threading.Lock()
        self._unsent: deque[Parcel] = deque()
        self._is_sending_in_thread = False

        # What has come of the next parcel: first its header, and then its data.
        self._incoming = bytearray(_HEADER.size)
        self._filled = 0
        self._has_header = False
        self._descriptors = array.array("i")

    def send(self, parcel: Parcel) -> None:
        """Send a `parcel`, and use it up. A thread sends what the other side has no room for yet."""
        with self._lock:
            self._unsent += _pieces_of(parcel)
            if self._is_sending_in_thread:
                return
            with contextlib.suppress(BlockingIOError):
                while self._unsent:
                    self._send_piece(socket.MSG_DONTWAIT)
            if self._unsent:
                self._is_sending_in_thread = True
                threading.Thread(target=self._send_the_rest, name="resumable-send", daemon=True).start()

    def receive(self, seconds: float | None = None) -> Parcel | None:
        """Return the next parcel, or None if nothing has come for so many `seconds`.

        Raises:
            EOFError: If the connection has ended.
        """
        while True:
            while self._filled < len(self._incoming):
                try:
                    self._receive_some()
                except BlockingIOError:
                    if not self._readable.poll(None if seconds is None else seconds * 1000):
                        return None
            if self._has_header:
                break
            (size,) = _HEADER.unpack(self._incoming)
            self._expect(size, has_header=True)
        parcel = Parcel(self._incoming, self._descriptors)
        self._descriptors = array.array("i")
        self._expect(_HEADER.size, has_header=False)
        return parcel

    def hang_up(self) -> None:
        """End the connection, which wakes whoever waits on either side."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """End the connection, and free what it holds."""
        self.hang_up()
        self._socket.close()
        while self._descriptors:
            os.close(self._descriptors.pop())

    def _expect(self, size: int, has_header: bool) -> None:
        self._incoming = bytearray(size)
        self._filled = 0
        self._has_header = has_header

    def _receive_some(self) -> None:
        room = memoryview(self._incoming)[self._filled :]
        try:
            count, extras, flags, _ = self._socket.recvmsg_into([room], _ROOM_FOR_DESCRIPTORS, _RECEIVE_FLAGS)
        except ConnectionError:
            raise EOFError from None
        self._filled += count
        for _, _, descriptors in extras:
            self._descriptors.frombytes(descriptors)
        if flags & _DESCRIPTORS_WERE_LOST:
            raise ResumableError(
                "This process has too many open files to take a batch from a loader worker. Raise the limit with "
                "`ulimit -n`, or call torch.multiprocessing.set_sharing_strategy('file_system').",
                kind="too_many_open_files",
            )
        if not count:
            raise EOFError

    def _send_the_rest(self) -> None:
        while True:
            self._send_piece(flags=0)
            with self._lock:
                if not self._unsent:
                    self._is_sending_in_thread = False
                    return

    def _send_piece(self, flags: int) -> None:
        piece = self._unsent[0]
        files = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", piece.descriptors))]
        try:
            sent = self._socket.sendmsg([piece.data], files if piece.descriptors else [], flags | _NO_SIGPIPE)
        except BlockingIOError:
            raise
        except OSError:  # Usually the other side is gone. Both will notice when they next receive.
            self.hang_up()
            sent = len(piece.data)
        piece.close()
        if sent < len(piece.data):
            self._unsent[0] = Parcel(memoryview(piece.data)[sent:])
        else:
            self._unsent.popleft()


def _pieces_of(parcel: Parcel) -> list[Parcel]:
    """What to give the socket in turn. Each group of descriptors needs a byte of its own to travel with."""
    header = _HEADER.pack(len(parcel.data))
    if len(parcel.data) <= _LARGEST_JOINED_BYTES and len(parcel.descriptors) <= _DESCRIPTORS_AT_ONCE:
        return [Parcel(header + parcel.data, parcel.descriptors)]
    pieces = [Parcel(header)]
    data = memoryview(parcel.data)
    for first in range(0, len(parcel.descriptors), _DESCRIPTORS_AT_ONCE):
        pieces.append(Parcel(data[:1], parcel.descriptors[first : first + _DESCRIPTORS_AT_ONCE]))
        data = data[1:]
    return [*pieces, Parcel(data)]
