"""Which replica a call goes to, and how it gets there."""

import asyncio
import json
import os
import random
import re
import threading
import time
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import grpc
from google.protobuf.message import Message

from rondo._errors import RondoError, from_status
from rondo._link import Links
from rondo._operations import Outcome, running_future
from rondo._tracing import traceparent
from rondo._wire import Serialized, read_response
from rondo.v1 import rondo_pb2, training_pb2

Pem: TypeAlias = bytes | str | os.PathLike[str]

# By its request's name, a method's path and the type of its response.
_METHODS = {
    method.input_type.name: (
        f"/{service.full_name}/{method.name}",
        getattr(module, method.output_type.name),
    )
    for module in (rondo_pb2, training_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
}

# A server that has gone silent is given up after twice this.
_KEEPALIVE_MS = 10_000
_OPTIONS = (
    ("grpc.max_receive_message_length", -1),  # The server has the limit.
    ("grpc.use_local_subchannel_pool", 1),  # Or channels share their sockets.
    ("grpc.keepalive_time_ms", _KEEPALIVE_MS),
    ("grpc.keepalive_timeout_ms", _KEEPALIVE_MS),
    ("grpc.http2.ping_timeout_ms", _KEEPALIVE_MS),
    ("grpc.http2.max_pings_without_data", 0),
)
_Option: TypeAlias = tuple[str, int | str]
# gRPC repeats a call that its server never saw. Where it then cannot connect, a stream's read never
# returns. The stream repeats such a call anyway.
_NO_RETRIES = ("grpc.enable_retries", 0)
# Streams share a connection only up to these, so that a new replica gets its share.
_STREAMS_PER_CONNECTION = 16
_FRESH_SECONDS = 1

_connected_processes: set[int] = set()


@dataclass(frozen=True, kw_only=True)
class Tls:
    """Each of the first three is PEM as bytes, or a file's path. Files are read at each connection.

    Without `root_certificates`, gRPC's own roots are trusted. `certificate` and `key` are the
    client's, for mutual TLS. `server_name` is the name to expect in place of the address's host.
    """

    root_certificates: Pem | None = None
    certificate: Pem | None = None
    key: Pem | None = field(default=None, repr=False)
    server_name: str | None = None

    def __post_init__(self) -> None:
        if (self.certificate is None) != (self.key is None):
            raise ValueError("mutual TLS needs both a certificate and a key")
        self._credentials()

    def _credentials(self) -> grpc.ChannelCredentials:
        return grpc.ssl_channel_credentials(*map(self._read, _PEM_FIELDS))

    def _read(self, name: str) -> bytes | None:
        given: Pem | None = getattr(self, name)
        if given is None:
            return None
        if isinstance(given, str) and "-----BEGIN " in given:  # No error should show a key.
            return given.encode()
        pem = given if isinstance(given, bytes) else Path(given).read_bytes()
        if b"-----BEGIN " not in pem:
            raise ValueError(f'{name} is not PEM: it has no line that starts with "-----BEGIN"')
        return pem


_PEM_FIELDS = ("root_certificates", "key", "certificate")  # In gRPC's order.


def is_forked() -> bool:
    """Such a child lacks gRPC's threads, and its sockets are its parent's."""
    return bool(_connected_processes - {os.getpid()})


def _check_not_forked() -> None:
    if is_forked():
        raise RuntimeError(
            "this process was forked from one that had connected, so gRPC does not work in it; "
            'start it with multiprocessing\'s "spawn", or before the first call'
        )


class Connection:
    """One channel. It closes when its last user lets go of it."""

    def __init__(
        self,
        address: str,
        options: Iterable[_Option],
        tls: Tls | None,
        token: str | None,
    ) -> None:
        _connected_processes.add(os.getpid())
        self.address, self.token = address, token
        self.has_answered = False
        self._metadata = () if token is None else (("authorization", f"Bearer {token}"),)
        options = [*_OPTIONS, *options]
        if address.startswith("unix:"):  # The name that a certificate needs there.
            options.append(("grpc.default_authority", (tls and tls.server_name) or "localhost"))
        if tls is None:
            self.channel = grpc.insecure_channel(address, options)
            return
        if tls.server_name is not None:
            options.append(("grpc.ssl_target_name_override", tls.server_name))
        self.channel = grpc.secure_channel(address, tls._credentials(), options)

    def unary(self, request: Message | Serialized, timeout: float | None, *, blocking: bool) -> Any:  # noqa: ANN401
        _check_not_forked()
        if not isinstance(request, Serialized):
            request = Serialized.of(request)
        path, kind = _METHODS[request.name]
        read = partial(read_response, kind)
        method: Any = self.channel.unary_unary(path, response_deserializer=read)
        start = method if blocking else method.future
        parent = traceparent()
        metadata = (*self._metadata, ("traceparent", parent)) if parent else self._metadata
        return start(request.payload, timeout=timeout, metadata=metadata)

    def stream(self, requests: Iterable[bytes]) -> Any:  # noqa: ANN401
        """An iterator of responses that is also the call."""
        path, kind = _METHODS["StreamRequest"]
        method: Any = self.channel.stream_stream(path, response_deserializer=kind.FromString)
        return method(iter(requests), metadata=self._metadata)

    def error_of(self, failure: grpc.RpcError) -> RondoError:
        return from_status(failure.code(), failure.details() or "", self.address)


@dataclass
class UnaryCall:
    """A unary call, of the method that takes that request."""

    connection: Connection
    request: Message | Serialized
    timeout: float | None

    def block(self) -> object:
        try:
            return self.connection.unary(self.request, self.timeout, blocking=True)
        except grpc.RpcError as failure:
            raise self.connection.error_of(failure) from None

    async def wait(self) -> object:
        call = self.connection.unary(self.request, self.timeout, blocking=False)
        done = running_future()
        call.add_done_callback(lambda _: done.set_result(None))
        try:
            await Outcome(done).wait()
            return call.result()
        except grpc.RpcError as failure:
            raise self.connection.error_of(failure) from None
        except asyncio.CancelledError:
            call.cancel()
            raise


class Connections:
    """Any thread may call it."""

    def __init__(
        self, address: str | Sequence[str], token: str | None, tls: Tls | None, shared_memory: bool
    ) -> None:
        given = address.split(",") if isinstance(address, str) else address
        self.addresses = [one.strip() for one in given]
        if not self.addresses or not all(self.addresses):
            raise ValueError(f"the address is {address!r}; it needs to be HOST:PORT, or several")
        if any(re.match("(https?|grpcs?)://", one) for one in self.addresses):
            raise ValueError(f"the address is {address!r}; it needs to be HOST:PORT, not a URL")
        if token is not None and not re.fullmatch("[!-~]+", token.strip()):
            raise ValueError("the token needs to be printable ASCII without spaces, and not empty")
        self.closed = False
        self.links = Links(shared_memory)
        self._token = token and token.strip()
        self._tls = tls
        self._lock = threading.RLock()  # Guards all below.
        self._turn = random.SystemRandom().randrange(len(self.addresses))
        self._open: weakref.WeakSet[Connection] = weakref.WeakSet()
        self._for_calls: Connection | None = None
        self._for_streams: Connection | None = None
        self._streams = 0
        self._connected = 0.0

    def for_call(self) -> Connection:
        """Its calls take turns among the hosts of one address."""
        with self._lock:
            self._for_calls = self._for_calls or self._connect(self._next(), {"round_robin": {}})
            return self._for_calls

    def for_stream(self) -> Connection:
        """To one host, chosen anew every few streams or moments."""
        with self._lock:
            now = time.monotonic()
            stale = now - self._connected > _FRESH_SECONDS
            if self._for_streams is None or stale or self._streams >= _STREAMS_PER_CONNECTION:
                policy = {"pick_first": {"shuffleAddressList": True}}
                self._for_streams = self._connect(self._next(), policy, _NO_RETRIES)
                self._streams, self._connected = 0, now
            self._streams += 1
            return self._for_streams

    def for_trainer(self, address: str | None = None) -> Connection:
        """To the first host of that address, or of the next."""
        with self._lock:
            return self._connect(address or self._next(), {"pick_first": {}})

    def avoid(self, failed: Connection) -> None:
        """The next call or stream goes to the next address."""
        with self._lock:
            if self._for_calls is failed:
                self._for_calls = None
            if self._for_streams is failed:
                self._for_streams = None
            if self.addresses[self._turn % len(self.addresses)] == failed.address:
                self._turn += 1

    def close(self) -> None:
        if is_forked():
            return
        with self._lock:
            self.closed = True
            self._for_calls = self._for_streams = None
            connections = list(self._open)
        self.links.close()
        for connection in connections:
            connection.channel.close()

    def check_open(self) -> None:
        _check_not_forked()
        if self.closed:
            raise ValueError("the client is closed")

    def _next(self) -> str:
        self._turn += 1
        return self.addresses[(self._turn - 1) % len(self.addresses)]

    def _connect(self, address: str, policy: object, *options: _Option) -> Connection:
        self.check_open()
        config = ("grpc.service_config", json.dumps({"loadBalancingConfig": [policy]}))
        connection = Connection(address, [config, *options], self._tls, self._token)
        self._open.add(connection)
        return connection
