"""A bare client of docs/shared-memory.md, which a test can make break any rule."""

import ctypes
import mmap
import os
import socket
import struct
from contextlib import suppress
from pathlib import Path

import grpc
import numpy as np

from rondo.v1 import rondo_pb2

RING = 64 << 10
SENT, TAKEN, REPLIED, READ, SERVER_SLEEP, CLIENT_SLEEP = range(0, 96, 16)  # Among the counters.
OPEN, MESSAGE, END_INPUT, CANCEL, FINISH, PING = range(1, 7)
HEADER = struct.Struct("<III")
ALLOW_SEALING = 2
LIBC = ctypes.CDLL(None)


class ClosedError(Exception):
    """The server has closed the link."""


def invite(address, token=None):
    with grpc.insecure_channel(address) as channel:
        method = channel.unary_unary("/rondo.v1.RondoService/ShareMemory")
        metadata = [("authorization", f"Bearer {token}")] if token else []
        return rondo_pb2.ShareMemoryResponse.FromString(method(b"", 120, metadata))


def new_file(size, flags=ALLOW_SEALING):
    file = os.fdopen(LIBC.memfd_create(b"test", flags), "r+b", 0)
    file.truncate(size)
    return file


def populate(file):
    return mmap.mmap(file.fileno(), 0, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE)


def mapped_blocks(server):
    return Path(f"/proc/{server.process.pid}/maps").read_text().count("/memfd:")


def frame(stream, kind, payload=b""):
    return HEADER.pack(stream, kind, len(payload)) + payload


def chunk(model, position, x):
    """A request for sequence 1, which it opens at first."""
    tensor = rondo_pb2.Tensor(type=rondo_pb2.DATA_TYPE_F32, shape=x.shape, data=x.tobytes())
    chunks = rondo_pb2.Chunks(ids=[1], positions=[position], lengths=[len(x)], x=tensor)
    opens = rondo_pb2.Opens(ids=[] if position else [1])
    return rondo_pb2.StreamRequest(model=model, opens=opens, chunks=chunks).SerializeToString()


def y_of(payload):
    response = rondo_pb2.StreamResponse.FromString(payload)
    assert not response.errors, response
    assert not response.HasField("refusal"), response
    return np.frombuffer(response.y.data, "f").reshape(response.y.shape).copy()


class Link:
    def __init__(self, invitation):
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.socket.settimeout(120)
        self.socket.connect(f"\0{invitation.socket}")
        self.socket.send(invitation.ticket)
        if self.socket.recv(1024) != invitation.proof:
            self.socket.close()
            raise ClosedError

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def offer(self, letter, *files):
        """The answer, and the files that come with it."""
        socket.send_fds(self.socket, [letter], [file.fileno() for file in files])
        return socket.recv_fds(self.socket, 1024, 1)[:2]

    def add_block(self, size):
        with new_file(size) as file, populate(file):
            return self.offer(b"B", file)[0]

    def await_close(self):
        with suppress(ConnectionError):
            while self.socket.recv(1):
                pass


class Rings(Link):
    def __init__(self, invitation):
        super().__init__(invitation)
        self.file = new_file(4096 + 2 * RING)
        self.memory = populate(self.file)
        self.counters = np.frombuffer(self.memory, "<u8", 512)
        self.counters[CLIENT_SLEEP] = 2
        answer, (self._doorbell,) = self.offer(b"R", self.file)
        assert answer == b"K"
        self._sent = self._read = 0

    def __exit__(self, *_):
        super().__exit__()
        self.file.close()
        os.close(self._doorbell)

    def ring(self):
        os.write(self._doorbell, struct.pack("<Q", 1))

    def _wait(self):
        if not self.socket.recv(1):
            raise ClosedError

    def write(self, data):
        data = memoryview(data)
        while data:
            at = self._sent % RING
            count = min(len(data), RING - at, RING - self._sent + int(self.counters[TAKEN]))
            if count == 0:
                self._wait()
                continue
            self.memory[4096 + at : 4096 + at + count], data = data[:count], data[count:]
            self.counters[SENT] = self._sent = self._sent + count
            self.ring()

    def _take(self, size):
        data = b""
        while len(data) < size:
            at = self._read % RING
            count = min(size - len(data), RING - at, int(self.counters[REPLIED]) - self._read)
            if count == 0:
                self._wait()
                continue
            data += self.memory[4096 + RING + at : 4096 + RING + at + count]
            self.counters[READ] = self._read = self._read + count
            self.ring()
        return data

    def read(self):
        """The next frame's stream, kind and bytes."""
        stream, kind, size = HEADER.unpack(self._take(HEADER.size))
        return stream, kind, self._take(size)

    def read_finish(self):
        stream, kind, payload = self.read()
        assert kind == FINISH
        return stream, rondo_pb2.Error.FromString(payload)

    def feed(self, stream, model, position, x):
        self.write(frame(stream, MESSAGE, chunk(model, position, x)))
        answered, kind, payload = self.read()
        assert (answered, kind) == (stream, MESSAGE), payload
        return y_of(payload)
