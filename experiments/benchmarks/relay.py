"""A relay that makes a server on this machine answer like a distant one."""

import contextlib
import socket
import threading
import time
from urllib.parse import urlsplit

_REQUESTS = (b"GET ", b"HEAD ", b"PUT ", b"POST ")


class Relay:
    """Delays each request to a server on loopback, and can cut connections.

    Args:
        url: The server's, such as "http://127.0.0.1:8333".
        seconds: The delay.

    Attributes:
        url: What to give to the client in the server's place.
        cuts_left: So many of the next answers are cut off.
    """

    def __init__(self, url: str, seconds: float) -> None:
        self.seconds = seconds
        self.cuts_left = 0
        self._server = ("127.0.0.1", urlsplit(url).port or 80)
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=128)
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                server = socket.create_connection(self._server)
                for source, target in (client, server), (server, client):
                    source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pass_on, args=(source, target, source is client), daemon=True).start()

    def _pass_on(self, source: socket.socket, target: socket.socket, is_from_client: bool) -> None:
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 20):
                if is_from_client and data.startswith(_REQUESTS):
                    time.sleep(self.seconds)
                if self.cuts_left and not is_from_client:
                    self.cuts_left -= 1
                    target.sendall(data[: len(data) // 2])
                    break
                target.sendall(data)
        for end in source, target:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
        source.close()
