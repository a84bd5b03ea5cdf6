"""A small collector of spans. It reads OTLP by its field numbers, without Rondo's own .proto."""

import secrets
import struct
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import grpc
from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet
from harness import wait_until

SERVICE = "opentelemetry.proto.collector.trace.v1.TraceService"
INTERNAL, SERVER = 1, 2


@dataclass(frozen=True)
class Parent:
    """A caller's span. As text it is a traceparent."""

    sampled: bool = True
    trace: str = field(default_factory=lambda: secrets.token_hex(16))
    span: str = field(default_factory=lambda: secrets.token_hex(8))

    def __str__(self):
        return f"00-{self.trace}-{self.span}-0{self.sampled:d}"


def fields_of(message):
    fields = defaultdict(list)
    for one in UnknownFieldSet(Empty.FromString(message)):
        fields[one.field_number].append(one.data)
    return fields


def attributes_of(pairs):
    kinds = {1: bytes.decode, 3: int, 4: lambda bits: struct.unpack("d", struct.pack("Q", bits))[0]}
    return {
        pair[1][0].decode(): kinds[kind](values[0])
        for pair in map(fields_of, pairs)
        for kind, values in fields_of(pair[2][0]).items()
    }


class Span:
    def __init__(self, message, resource):
        own = fields_of(message)
        self.trace, self.id, self.parent = (b"".join(own[number]).hex() for number in (1, 2, 4))
        self.name, self.kind = own[5][0].decode(), own[6][0]
        self.start, self.end = own[7][0], own[8][0]
        self.attributes, self.resource = attributes_of(own[9]), resource
        status = fields_of(b"".join(own[15]))
        self.error = b"".join(status[2]).decode() if status[3] == [2] else None


class Collector:
    """Clearing `answers` makes it hang."""

    def __init__(self, address="127.0.0.1:0", credentials=None):
        self.spans, self.metadata, self.answers = [], [], threading.Event()
        self.answers.set()
        export = {"Export": grpc.unary_unary_rpc_method_handler(self._export)}
        handler = grpc.method_handlers_generic_handler(SERVICE, export)
        self._server = grpc.server(ThreadPoolExecutor(2), [handler])
        if credentials:
            port = self._server.add_secure_port(address, credentials)
        else:
            port = self._server.add_insecure_port(address)
        self.url = f"http{'s' * bool(credentials)}://{address.rpartition(':')[0]}:{port}"
        self._server.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.answers.set()
        self._server.stop(None).wait()

    def _export(self, request, context):
        self.metadata.append(dict(context.invocation_metadata()))
        self.answers.wait()
        spans = []
        for group in map(fields_of, fields_of(request)[1]):
            resource = attributes_of(fields_of(group[1][0])[1])
            spans += [Span(own, resource) for scope in group[2] for own in fields_of(scope)[2]]
        self.spans += spans
        return b""

    def children(self, span_id):
        return [span for span in self.spans if span.parent == span_id]

    def requests(self, parent, count=1):
        """The server's spans under that one, once there are so many."""
        wait_until(lambda: len(self.children(parent.span)) >= count)
        found = self.children(parent.span)
        assert {(span.trace, span.kind) for span in found} == {(parent.trace, SERVER)}
        return found

    def parts(self, request):
        """Its wait, its batch and its reply, which have to fill it."""
        wait, batch, reply = parts = self.children(request.id)
        assert [part.name for part in parts] == ["wait", "batch", "reply"]
        assert {(part.trace, part.kind) for part in parts} == {(request.trace, INTERNAL)}
        assert [part.start for part in parts] == [request.start, wait.end, batch.end]
        assert request.start <= wait.end <= batch.end <= reply.end == request.end
        return parts
