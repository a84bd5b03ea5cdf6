"""A Stream call over the rings of a link of its own, which docs/shared-memory.md describes."""

import os
import platform
import struct
import threading
import weakref
from collections import deque
from collections.abc import Iterator
from functools import partial

import grpc

from rondo._block import Block, close_with
from rondo._connections import Connection
from rondo._errors import from_message
from rondo._link import Link, Links
from rondo.v1 import rondo_pb2

_RING_BYTES = 1 << 20
_REQUESTS, _REPLIES = 4096, 4096 + _RING_BYTES  # Where the rings begin.
_SENT, _TAKEN, _REPLIED, _READ, _SLEEP = (offset // 8 for offset in (0, 128, 256, 384, 640))
_ALWAYS_WAKE = 2
_RING_ONCE = struct.pack("Q", 1)
_HEADER = struct.Struct("<III")
_OPEN, _MESSAGE, _END_OF_INPUT, _FINISH, _PING = 1, 2, 3, 5, 6
_MOST_UNANSWERED, _MOST_UNANSWERED_BYTES = 256, 8 << 20

# Python has no memory fences, and only this processor needs none.
_SUPPORTED = platform.machine() == "x86_64"
# Each call takes four files, so a process's further streams go by gRPC.
_MOST_CALLS = 32
_calls: "weakref.WeakSet[RingCall]" = weakref.WeakSet()


class _EndedError(grpc.RpcError):
    def __init__(self, code: grpc.StatusCode, details: str) -> None:
        self._code, self._details = code, details

    def code(self) -> grpc.StatusCode:
        return self._code

    def details(self) -> str:
        return self._details


def may_use_rings(links: Links, connection: Connection) -> bool:
    return _SUPPORTED and len(_calls) < _MOST_CALLS and links.may_reach(connection.address)


def open_rings(links: Links, connection: Connection) -> "RingCall | None":
    """To the server that the connection reaches, if that takes it. It blocks."""
    if (link := links.open(connection)) is None or len(_calls) >= _MOST_CALLS:
        return None
    try:
        return RingCall(link, connection.token)
    except OSError:
        return None


class RingCall:
    """Any thread may send and cancel, and never waits. One thread reads the responses.

    Whoever sends writes what has room, and the reader writes the rest when the server wakes it.
    """

    def __init__(self, link: Link, token: str | None) -> None:
        _calls.add(self)
        self._link = link
        self._block = Block(_REPLIES + _RING_BYTES)
        self._counters = memoryview(self._block)[:_REQUESTS].cast("Q")
        self._counters[_SLEEP] = _ALWAYS_WAKE
        _, doorbell = link.offer(b"R", self._block.file) or (None, None)
        if doorbell is None:
            raise ConnectionRefusedError("the server takes no more rings")
        self._doorbell = doorbell
        close_with(self, partial(os.close, doorbell))
        self._frames = deque([(_OPEN, (token or "").encode())])  # That have not begun.
        self._writing = threading.Lock()  # Guards the two below. Nobody waits for it.
        self._unwritten: deque[memoryview] = deque()
        self._asked_bytes = 0
        self._should_write = False
        self._unanswered: deque[int] = deque()  # Their sizes.
        self._answered_bytes = 0
        self._ping_due = self._pinged = self._closed = False

    def send(self, request: bytes | None) -> None:
        """None ends the requests."""
        self._frames.append((_END_OF_INPUT, b"") if request is None else (_MESSAGE, request))
        self._flush()

    def cancel(self) -> None:
        self._link.end()

    def responses(self) -> Iterator[rondo_pb2.StreamResponse]:
        while True:
            _, kind, size = _HEADER.unpack(self._read(_HEADER.size))
            payload = self._read(size)
            if kind == _FINISH:
                if (error := from_message(rondo_pb2.Error.FromString(payload))).code.value[0]:
                    raise _EndedError(error.code, error.message)
                return
            if kind == _MESSAGE:
                response = rondo_pb2.StreamResponse.FromString(payload)
                if not response.handover:
                    self._answered_bytes += self._unanswered.popleft()
                    self._flush()
                yield response

    def _flush(self) -> None:
        self._should_write = True
        while self._should_write and self._writing.acquire(blocking=False):
            try:
                self._should_write = False
                self._write()
            except (
                BaseException
            ):  # Such as KeyboardInterrupt. The stream goes on with another call.
                self.cancel()
                raise
            finally:
                self._writing.release()

    def _write(self) -> None:
        counters, unwritten = self._counters, self._unwritten
        sent = before = counters[_SENT]
        while unwritten or self._begin_frame():
            at, piece = sent % _RING_BYTES, unwritten[0]
            count = min(len(piece), _RING_BYTES - at, _RING_BYTES - (sent - counters[_TAKEN]))
            if count <= 0 < len(piece):
                break
            self._block[_REQUESTS + at : _REQUESTS + at + count] = piece[:count]
            sent += count
            unwritten[0] = piece[count:]
            if count == len(piece):
                unwritten.popleft()
        if sent != before:
            counters[_SENT] = sent
            os.write(self._doorbell, _RING_ONCE)

    def _begin_frame(self) -> bool:
        if self._ping_due:
            self._ping_due = False
            self._unwritten.append(memoryview(_HEADER.pack(0, _PING, 0)))
            return True
        if not self._frames:
            return False
        kind, payload = self._frames[0]
        if kind == _MESSAGE:
            if (
                len(self._unanswered) >= _MOST_UNANSWERED
                or self._asked_bytes - self._answered_bytes >= _MOST_UNANSWERED_BYTES
            ):
                return False
            self._unanswered.append(len(payload))
            self._asked_bytes += len(payload)
        self._frames.popleft()
        self._unwritten += memoryview(_HEADER.pack(1, kind, len(payload))), memoryview(payload)
        return True

    def _read(self, size: int) -> bytes:
        counters, pieces = self._counters, []
        while size > 0:
            read = counters[_READ]
            at = read % _RING_BYTES
            if (count := min(size, counters[_REPLIED] - read, _RING_BYTES - at)) <= 0:
                self._wait()
                continue
            pieces.append(self._block[_REPLIES + at : _REPLIES + at + count])
            counters[_READ], size = read + count, size - count
            if 4 * at // _RING_BYTES != 4 * (at + count) // _RING_BYTES:
                os.write(self._doorbell, _RING_ONCE)
        return b"".join(pieces)

    def _wait(self) -> None:
        if self._closed:
            raise _EndedError(grpc.StatusCode.UNAVAILABLE, "its link for shared memory has closed")
        self._flush()
        try:
            self._closed, self._pinged = not self._link.socket.recv(1), False
        except TimeoutError:
            if self._pinged:
                raise _EndedError(grpc.StatusCode.UNAVAILABLE, "it answers no ping") from None
            self._pinged = self._ping_due = True
        except OSError:
            self._closed = True
