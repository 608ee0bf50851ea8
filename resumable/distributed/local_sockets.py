"""Small messages between the ranks of one machine, over Unix sockets.

The ranks meet in every step. gloo hands each collective to a worker thread, which hands it to another that watches
the connections, and waking those takes far longer than the message. Here the calling thread sends and receives itself.
"""

import contextlib
import socket
import struct
import sys
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist

from resumable.distributed.signals import holding_interruptions

# Every rank sends before it receives, so a message must fit into a socket's buffer.
LARGEST_MESSAGE = 32 << 10

_CREDENTIALS = struct.Struct("iII")  # A process, its user and its group, as SO_PEERCRED gives them.

Gather = Callable[[Any], list[Any]]


class LocalSockets:
    """A connection to each other rank. Get them from `connect`.

    Args:
        sockets: By rank, with None in this rank's own place.
    """

    def __init__(self, sockets: Sequence[socket.socket | None]) -> None:
        self._sockets = sockets
        self._others = [each for each in sockets if each]

    def exchange(self, message: bytes) -> list[bytes]:
        """Give every rank every rank's message. Every rank calls it.

        Args:
            message: From 1 to `LARGEST_MESSAGE` bytes.

        Raises:
            DistNetworkError: A rank has left or died, or has not answered in time.
        """
        try:
            # As in any collective, the watchdog must not raise here: leaving would wait for the gradients under way.
            with holding_interruptions():
                return self._send_and_receive(message)
        except BaseException as error:
            self.close()  # Or a later call would take this one's answers for its own.
            if isinstance(error, OSError):
                raise dist.DistNetworkError(f"The connection to another rank has failed: {error}") from None
            raise

    def close(self) -> None:
        """Close the connections, which wakes the ranks that wait for this one."""
        for connection in self._others:
            connection.close()

    def _send_and_receive(self, message: bytes) -> list[bytes]:
        for connection in self._others:
            connection.send(message, socket.MSG_NOSIGNAL)
        messages = [each.recv(LARGEST_MESSAGE) if each else message for each in self._sockets]
        if not all(messages):
            raise ConnectionError(f"rank {messages.index(b'')} has closed it")
        return messages


def connect(rank: int, pids: Sequence[int], gather: Gather, timeout: float) -> LocalSockets | None:
    """Connect the ranks of one machine. Every rank calls it.

    Args:
        rank: This rank.
        pids: Each rank's process. A connection from any other is dropped.
        gather: Gives every rank every rank's value.
        timeout: How many seconds to wait for a message.

    Returns:
        None on every rank if any two cannot connect, as those in separate containers cannot.
    """
    sockets: list[socket.socket | None] = [None] * len(pids)
    with contextlib.ExitStack() as cleanup:
        listener = _listen(cleanup)
        addresses = gather(listener.getsockname() if listener else None)
        if not (listener and all(addresses)):
            return None
        with contextlib.suppress(OSError):
            for lower in range(rank):
                sockets[lower] = _call(addresses[lower])
        gather(None)  # After this, all calls have been made, so none needs to be waited for.
        with contextlib.suppress(OSError):
            _accept_ranks(listener, pids, sockets)

    others = [each for each in sockets if each]
    for connection in others:
        connection.settimeout(timeout)
    local = LocalSockets(sockets)
    if all(gather(len(others) == len(pids) - 1)):
        return local
    local.close()
    return None


def _new_socket() -> socket.socket:
    """One that keeps each message whole and apart from the next."""
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)


def _listen(cleanup: contextlib.ExitStack) -> socket.socket | None:
    if sys.platform != "linux":
        return None
    try:
        listener = cleanup.enter_context(_new_socket())
        listener.bind(f"\0resumable-{uuid.uuid4().hex}")  # Such an address is no file, so a kill leaves nothing.
        listener.listen(socket.SOMAXCONN)
    except OSError:
        return None
    return listener


def _call(address: bytes) -> socket.socket:
    connection = _new_socket()
    try:
        connection.connect(address)
    except OSError:
        connection.close()
        raise
    return connection


def _accept_ranks(listener: socket.socket, pids: Sequence[int], sockets: list[socket.socket | None]) -> None:
    """Fill the places in `sockets` of the ranks that have called. Raises BlockingIOError if one has not."""
    while sockets.count(None) > 1:
        connection, _ = listener.accept()
        pid, _, _ = _CREDENTIALS.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
        if pid in pids:
            sockets[pids.index(pid)] = connection
        else:
            connection.close()
