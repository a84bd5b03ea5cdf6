"""Requests of many callers as one stream message, and its response as their results."""

import asyncio
from collections import deque
from collections.abc import Hashable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, TypeAlias

from rondo._tensors import Array, stored_values
from rondo._tracing import for_message
from rondo.v1 import rondo_pb2

# What a request counts as in a message, besides its data.
_REQUEST_BYTES = 256

# A tensor's name, which is None for x, its type, and the shape of one step or one sequence.
Layout: TypeAlias = tuple[str | None, "rondo_pb2.DataType", tuple[int, ...]]
# A caller's part of an output: its type, and a view of the response.
Rows: TypeAlias = tuple["rondo_pb2.DataType", Array]


class Action(IntEnum):
    """In the order of sending, so that closes make room for opens."""

    CLOSE = 0
    FEED = 1
    EXPORT = 2
    OPEN = 3


@dataclass(slots=True)
class Member:
    """A batcher's record of one sequence."""

    id: int
    version: str = ""  # The model's hash, once it is open.
    is_pipeline: bool = False  # Likewise.
    error: BaseException | None = None  # Why it is not open, and never will be.
    busy: bool = False  # Whether one of its requests is ready or sent.
    backlog: deque["Request"] = field(default_factory=deque)  # Those after that one.


@dataclass(slots=True)
class Request:
    member: Member
    action: Action
    future: "asyncio.Future[Any] | Future[Any]"
    layouts: tuple[Layout, ...] = ()
    data: tuple[bytes, ...] = ()  # For each layout.
    steps: int = 1
    # Requests share a message only where this is equal, so that a response splits in one way.
    group: Hashable = None
    reset: bool = False
    last: bool = False  # A feed that also closes a pipeline's sequence, and so gets its tail.
    # An open that has h0, c0 or a snapshot. It is a whole message.
    message: rondo_pb2.StreamRequest | None = None
    most_shared: int = 1 << 30  # How many requests its message may have.
    finished: bool = False
    traceparent: str | None = None  # Its caller's.


@dataclass(slots=True)
class Batch:
    """Requests with one action, one version and equal layouts, each of another sequence."""

    requests: list[Request]
    size: int

    def message(self) -> rondo_pb2.StreamRequest:
        message = self._work()
        if parents := [own.traceparent for own in self.requests if own.traceparent]:
            message.traceparents[:] = for_message(parents)
        return message

    def _work(self) -> rondo_pb2.StreamRequest:
        first, ids = self.requests[0], [request.member.id for request in self.requests]
        if first.message is not None:
            return first.message
        if first.action == Action.CLOSE:
            return rondo_pb2.StreamRequest(closes=ids)
        if first.action == Action.EXPORT:
            return rondo_pb2.StreamRequest(exports=ids)
        message = rondo_pb2.StreamRequest()
        if first.action == Action.OPEN:
            message.opens.ids.extend(ids)
            self._join(message.opens, len(ids))
            return message
        lengths = [request.steps for request in self.requests]
        message.resets.extend([request.member.id for request in self.requests if request.reset])
        message.closes.extend(
            [
                request.member.id
                for request in self.requests
                if request.last and request.member.is_pipeline
            ]
        )
        message.chunks.ids.extend(ids)
        message.chunks.lengths.extend(lengths)
        self._join(message.chunks if self._has_x() else message.chunks.named, sum(lengths))
        return message

    def results(self, response: rondo_pb2.StreamResponse) -> list[Any]:
        """For each request: rows, rows by name, or a snapshot. One with an error has no use."""
        if self.requests[0].action != Action.FEED:
            snapshots = {taken.id: taken.snapshot for taken in response.snapshots}
            return [snapshots.get(request.member.id) for request in self.requests]
        frames = response.frames[:]
        if self._has_x() and not response.outputs:
            return self._split(response.y, frames)
        results: list[dict[str, Rows | None]] = [{} for _ in self.requests]
        for name in sorted(response.outputs):
            counts = response.rows[name].counts[:] if name in response.rows else frames
            parts = self._split(response.outputs[name], counts)
            for result, part in zip(results, parts, strict=True):
                result[name] = part
        return results

    def _has_x(self) -> bool:
        return any(name is None for name, _, _ in self.requests[0].layouts)

    def _join(self, into: Any, count: int) -> None:  # noqa: ANN401
        into.SetInParent()
        for index, (name, type_, shape) in enumerate(self.requests[0].layouts):
            tensor = into.x if name is None else into.inputs[name]
            tensor.type = type_
            tensor.shape.extend([shape[0] * count, *shape[1:]])
            tensor.data = b"".join([request.data[index] for request in self.requests])

    def _split(self, tensor: rondo_pb2.Tensor, frames: list[int]) -> list[Rows | None]:
        if (type_ := tensor.type) == rondo_pb2.DATA_TYPE_UNSPECIFIED:
            return [None] * len(self.requests)
        values = stored_values(tensor)
        if len(self.requests) == 1:
            return [(type_, values)]
        counts = frames or [request.steps for request in self.requests]
        if not frames and sum(counts) != len(values):  # A last step, or several rows for a step.
            counts = [1] * len(counts)
        rows, end = len(values) // max(sum(counts), 1), 0
        return [(type_, values[end : (end := end + count * rows)]) for count in counts]


def make_batches(requests: list[Request], most_bytes: int) -> Iterator[Batch]:
    """A batch has no more bytes than that, unless it is one request."""
    filling: dict[Hashable, Batch] = {}
    for request in requests:
        most = request.most_shared
        key = request.action, request.member.version, request.layouts, request.group, most
        size = _REQUEST_BYTES + sum(map(len, request.data))
        batch = filling.get(key)
        if size > most_bytes or most == 1:
            yield Batch([request], size)
        elif batch is not None and batch.size + size <= most_bytes and len(batch.requests) < most:
            batch.requests.append(request)
            batch.size += size
        else:
            if batch is not None:
                yield batch
            filling[key] = Batch([request], size)
    yield from filling.values()
