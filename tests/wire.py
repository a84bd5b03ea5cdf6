"""A TCP relay on loopback, between clients and one server, which a test can cut or slow."""

import select
import socket
import threading
import time
from contextlib import ExitStack, suppress


class Wire:
    """Once cut, it drops all that either side sends, and tells neither that the other has left.

    It is cut by `cut`, or after `limit` bytes from clients. `dropped` is set once the server has
    closed a connection. The server's bytes pass at `rate` a second, and wait in its own socket.
    """

    def __init__(self, behind, limit=float("inf"), rate=float("inf")):
        host, port = behind.split(":")
        self._behind, self._room, self._cut = (host, int(port)), limit, False
        self._rate, self.server_bytes = rate, 0
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.dropped, self._stop = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._relay)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._thread.join()

    def cut(self):
        self._cut = True

    @property
    def is_cut(self):
        return self._cut or self._room <= 0

    def _pass_on(self, _server, data):
        return data

    def _relay(self):
        others, fronts = {}, set()
        with ExitStack() as stack, self._listener:
            while not self._stop.is_set():
                for ready in select.select([self._listener, *others], [], [], 0.05)[0]:
                    if ready is not self._listener:
                        self._forward(ready, others, ready in fronts)
                        continue
                    front = stack.enter_context(ready.accept()[0])
                    if not self.is_cut:
                        back = stack.enter_context(socket.create_connection(self._behind))
                        back.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
                        others |= {front: back, back: front}
                        fronts.add(front)
                    else:
                        front.close()

    def _forward(self, source, others, from_client):
        data = b""
        with suppress(ConnectionError):
            data = source.recv(1 << 16)
            if not self.is_cut:
                others[source].sendall(data if from_client else self._pass_on(source, data))
        if from_client:
            self._room -= len(data)
        else:
            self.server_bytes += len(data)
            time.sleep(len(data) / self._rate)
        if not data:
            if not self.is_cut:
                with suppress(OSError):
                    others[source].shutdown(socket.SHUT_WR)
            del others[source]
            if not from_client:
                self.dropped.set()


class StallingWire(Wire):
    """After `server_bytes` it sets `stalled`, and passes nothing more until `resumed` is set."""

    def __init__(self, behind, server_bytes):
        super().__init__(behind)
        self._stall_at = server_bytes
        self.stalled, self.resumed = threading.Event(), threading.Event()

    def __exit__(self, *_):
        self.resumed.set()
        super().__exit__()

    def _pass_on(self, _server, data):
        if self.server_bytes >= self._stall_at:
            self.stalled.set()
            self.resumed.wait()
        return data


class SheddingWire(Wire):
    """After `shed`, each connection's next reply becomes what gRPC sends past its memory quota."""

    def __init__(self, behind):
        super().__init__(behind)
        self._rests, self._doomed = {}, set()

    def shed(self):
        self._doomed = set(self._rests)

    def _pass_on(self, server, data):
        rest, whole = self._rests.get(server, b"") + data, b""
        while len(rest) >= (size := 9 + int.from_bytes(rest[:3], "big")):
            frame, rest = rest[:size], rest[size:]
            if frame[3] == 0 and server in self._doomed:  # DATA, for RST_STREAM with code 11.
                self._doomed.remove(server)
                frame = bytes([0, 0, 4, 3, 0, *frame[5:9], 0, 0, 0, 11])
            whole += frame
        self._rests[server] = rest
        return whole
