"""Links to a server on this host, which docs/shared-memory.md describes."""

import hmac
import os
import select
import socket
import struct
import time
import weakref
from contextlib import suppress
from typing import TYPE_CHECKING

import grpc

from rondo._block import SUPPORTED, close_with
from rondo.v1 import rondo_pb2

if TYPE_CHECKING:
    from rondo._connections import Connection

# A call that has waited so long for a link or a block goes by gRPC.
WAIT_SECONDS = 1.0
SILENCE_SECONDS = 10.0
_RETRY_SECONDS = 60.0
_PACKET_BYTES = 1024
_FILE = struct.Struct("i")

_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_inherited() -> None:
    """Or a forked child would keep its parent's links open after that has died."""
    for own in list(_sockets):
        own.close()


if SUPPORTED:
    os.register_at_fork(after_in_child=_close_inherited)


class Link:
    """Any thread may call it, but `offer` and `ended` take one at a time. Failures are OSErrors."""

    def __init__(self, address: str, invitation: rondo_pb2.ShareMemoryResponse) -> None:
        self.address = address
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        _sockets.add(self.socket)
        close_with(self, self.socket.close)
        self._hang_up = select.poll()
        self._hang_up.register(self.socket, select.POLLHUP)
        if not invitation.socket.startswith("rondo-") or not invitation.proof:
            raise ConnectionError("the invitation is not Rondo's")
        self.socket.settimeout(SILENCE_SECONDS)
        self.socket.connect(b"\0" + invitation.socket.encode())
        self.socket.send(invitation.ticket, socket.MSG_NOSIGNAL)
        if not hmac.compare_digest(self.socket.recv(_PACKET_BYTES), invitation.proof):
            raise ConnectionError("the socket is not the server's")

    def offer(self, letter: bytes, file: int) -> tuple[bytes, int | None] | None:
        """The server's answer and any file of its, or None where it refuses."""
        rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, _FILE.pack(file)
        self.socket.sendmsg([letter], [rights], socket.MSG_NOSIGNAL)
        answer, files, _, _ = self.socket.recvmsg(
            _PACKET_BYTES, socket.CMSG_LEN(_FILE.size), socket.MSG_CMSG_CLOEXEC
        )
        if not answer:
            raise ConnectionError("the server has closed the link")
        received = _FILE.unpack(files[0][2])[0] if files and files[0][2] else None
        return (answer[1:], received) if answer.startswith(b"K") else None

    def drop(self, handle: bytes) -> None:
        with suppress(OSError):
            self.socket.send(b"D" + handle, socket.MSG_NOSIGNAL)

    def ended(self) -> bool:
        return bool(self._hang_up.poll(0))

    def end(self) -> None:
        """Wakes whoever waits on it. The socket closes when nobody can be using it."""
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)


class Links:
    """Opens a client's links, and remembers addresses that give none. Any thread may call it."""

    def __init__(self, wanted: bool) -> None:
        self._wanted = wanted and SUPPORTED
        self._retry_at: dict[str, float] = {}
        self._open: set[weakref.ref[Link]] = set()

    def may_reach(self, address: str) -> bool:
        return self._wanted and self._retry_at.get(address, 0) <= time.monotonic()

    def avoid(self, address: str) -> None:
        self._retry_at[address] = time.monotonic() + _RETRY_SECONDS

    def open(self, connection: "Connection") -> Link | None:
        """To the server that the connection reaches. It blocks."""
        if not self.may_reach(connection.address):
            return None
        try:
            request = rondo_pb2.ShareMemoryRequest()
            link = Link(
                connection.address, connection.unary(request, SILENCE_SECONDS, blocking=True)
            )
        except (grpc.RpcError, OSError, ValueError) as failure:  # The last is a closed channel's.
            absent = (
                isinstance(failure, grpc.Call) and failure.code() == grpc.StatusCode.UNAVAILABLE
            )
            if not absent:
                self.avoid(connection.address)
            return None
        self._open.add(weakref.ref(link, self._open.discard))
        return link if self._wanted else None

    def close(self) -> None:
        self._wanted = False
        for reference in self._open.copy():
            if link := reference():
                link.end()
