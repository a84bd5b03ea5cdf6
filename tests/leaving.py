"""What a client meets when it connects just as a server stops."""

import socket
import struct
import threading
from contextlib import contextmanager, suppress

_SETTINGS, _GOAWAY, _INTERNAL_ERROR = 4, 7, 2


def _frame(kind, payload=b""):
    return len(payload).to_bytes(3, "big") + struct.pack(">BBI", kind, 0, 0) + payload


def _turn_away(listener):
    with suppress(OSError), listener.accept()[0] as client:
        listener.shutdown(socket.SHUT_RDWR)
        client.sendall(_frame(_SETTINGS))
        heard = b""
        while b"rondo.v1" not in heard and (data := client.recv(1 << 16)):
            heard += data
        client.sendall(_frame(_GOAWAY, struct.pack(">II", 0, _INTERNAL_ERROR)))


@contextmanager
def leaving_server():
    """Its address. It tells its first call that it never saw it, and refuses later connections."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=_turn_away, args=[listener], daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}"
        with suppress(OSError):
            listener.shutdown(socket.SHUT_RDWR)
