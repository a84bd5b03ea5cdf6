"""Forward, Backward and Infer, whose large tensors go through shared memory where they can."""

import math
import re
import time
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any

from google.protobuf.message import Message
from grpc import StatusCode

from rondo._block import Block, Bytes
from rondo._block_pool import LARGE_BYTES, BlockPool, Lease
from rondo._connections import Connection, UnaryCall
from rondo._errors import RondoError
from rondo._link import WAIT_SECONDS, Link, Links
from rondo._operations import Background, Plan
from rondo._tensors import Array, size_of
from rondo._wire import Part, Serialized, parts_of
from rondo.v1 import rondo_pb2

_ALIGNMENT = 64
_LEAST_SHARED_BYTES = 4 << 10  # Of one tensor among large ones.
_MOST_REPLY_SIZES = 1024
_MOST_GROWTH = 4
# A server that does not know a block says the first, and one that knows no blocks the second. So
# may any other, of the caller's own tensors and names. The same call by gRPC tells which it was.
_UNKNOWN_BLOCK = re.compile("block of shared memory| has 0 bytes; ")
_REFUSALS = StatusCode.INVALID_ARGUMENT, StatusCode.NOT_FOUND, StatusCode.FAILED_PRECONDITION

_TENSORS: dict[type, Callable[[Any], Iterable[rondo_pb2.Tensor]]] = {
    rondo_pb2.ForwardRequest: lambda response: (response.y, response.hn, response.cn),
    rondo_pb2.BackwardRequest: lambda response: response.gradients.values(),
    rondo_pb2.InferRequest: lambda response: response.outputs.values(),
}


def _aligned(size: int) -> int:
    return math.ceil(size / _ALIGNMENT) * _ALIGNMENT


class ReplySizes:
    """Foresees a reply's bytes from the last large one of its kind. Any thread may call it."""

    def __init__(self) -> None:
        self._last: dict[Hashable, tuple[int, int]] = {}

    def foresee(self, request: Any, sent: int) -> int:  # noqa: ANN401
        if (last := self._last.get(self._kind(request))) is None:
            return sent + sent // 8
        last_sent, received = last
        if isinstance(request, rondo_pb2.BackwardRequest):  # The weights' gradients do not grow.
            return received + max(sent - last_sent, 0)
        # Nor do the states, which may have been most of the last reply.
        return min(received * sent // last_sent, _MOST_GROWTH * max(sent, received))

    def note(self, request: Message, sent: int, received: int) -> None:
        if len(self._last) >= _MOST_REPLY_SIZES:
            self._last.clear()
        self._last[self._kind(request)] = max(sent, 1), received

    @staticmethod
    def _kind(request: Any) -> Hashable:  # noqa: ANN401
        if isinstance(request, rondo_pb2.BackwardRequest):
            return request.model, bool(request.tape), *request.gradients
        return request.model, type(request)


class TensorCall:
    """One call. Only its first attempt uses shared memory, and gRPC alone takes over from that.

    It has read the caller's arrays before it first waits, but for those from `empty`.
    """

    def __init__(
        self,
        links: Links,
        pool: BlockPool,
        sizes: ReplySizes,
        request: Any,  # noqa: ANN401
        tensors: dict[str, Array],
    ) -> None:
        self._links, self._pool, self._sizes, self._request = links, pool, sizes, request
        self._parts = parts_of(request, tensors)
        self._sent = sum(len(part.data) for part in self._parts)
        self._attempted = False
        self._whole: Serialized | None = None
        self._room: Lease | None = None
        self._refusal: str | None = (
            None  # Perhaps of its blocks, by another replica than the link's.
        )

    def attempt(self, connection: Connection, timeout: float | None) -> Plan[Any]:
        """Returns the response."""
        deadline = None if timeout is None else time.monotonic() + timeout

        def left() -> float | None:
            return None if deadline is None else deadline - time.monotonic()

        may_share = not self._attempted and self._links.may_reach(connection.address)
        self._attempted = True
        response = (yield from self._attempt_shared(connection, left)) if may_share else None
        if response is None:
            response = yield from self._attempt_whole(connection, left())
            if may_share and not isinstance(response, Message):  # So it is large.
                self._note_size(response)
        return response

    def reply_bytes(self, place: rondo_pb2.SharedBytes) -> Bytes:
        """Those of a tensor in the reply's room, for the caller to keep."""
        room = self._room
        if room is None or place.block != room.block.handle:
            raise RondoError(StatusCode.INTERNAL, "the reply names a block that is not its room")
        data = room.whole[place.offset : place.offset + place.size]
        # A small tensor, such as a state that is carried on, does not hold on to a large block.
        return data if room.block.kept and place.size >= LARGE_BYTES else data.copy()

    def _attempt_whole(self, connection: Connection, timeout: float | None) -> Plan[Any]:
        self._whole = self._whole or Serialized.of(self._request, self._parts)
        refusal, self._refusal = self._refusal, None
        try:
            return (yield UnaryCall(connection, self._whole, timeout))
        except RondoError as error:
            if error.message == refusal:  # So the blocks were not the cause.
                refusal = None
            raise
        finally:
            if refusal is not None:
                self._links.avoid(connection.address)

    def _attempt_shared(
        self, connection: Connection, left: Callable[[], float | None]
    ) -> Plan[Any]:
        """Returns None where the call is still to be made."""
        foreseen = self._sizes.foresee(self._request, self._sent)
        if max(self._sent, foreseen) < LARGE_BYTES:
            return None
        link = self._pool.link_to(connection.address)
        if (places := self._place_inputs()) is None:
            return None
        room = self._pool.take(foreseen) if foreseen >= LARGE_BYTES else None
        blocks = [block for block, _ in places.values()] + ([room.block] if room else [])
        if not all(block.handle for block in blocks):
            seconds = min(WAIT_SECONDS, (left() or math.inf) / 2)
            yield Background(partial(self._pool.share, connection, blocks), seconds)
            link = self._pool.link_to(connection.address)
        places = {part: at for part, at in places.items() if at[0].handle and not at[0].spent}
        room = room if room and room.block.handle and not room.block.spent else None
        if link is None or not (places or room):
            return None
        call = UnaryCall(connection, self._serialize(places, room), left())
        return (yield from self._make(call, link, room))

    def _place_inputs(self) -> dict[Part, tuple[Block, int]] | None:
        """Each large one's block and offset. None where there is no block to copy them to."""
        large = [part for part in self._parts if len(part.data) >= _LEAST_SHARED_BYTES]
        places = {part: at for part in large if (at := self._pool.find(part.values))}
        copied = [part for part in large if part not in places]
        if (size := sum(_aligned(len(part.data)) for part in copied)) >= LARGE_BYTES:
            if (lease := self._pool.take(size)) is None:
                return None
            offset = 0
            for part in copied:
                copy = lease.whole[offset : offset + len(part.data)]
                copy[:] = part.values
                part.data, places[part] = copy.data, (lease.block, offset)
                offset += _aligned(len(copy))
        for part in self._parts:
            if part not in places:
                part.data = memoryview(bytes(part.data))
        return places

    def _serialize(self, places: dict[Part, tuple[Block, int]], room: Lease | None) -> Serialized:
        request = type(self._request)()
        request.CopyFrom(self._request)
        if room is not None:
            request.reply_room.block, request.reply_room.size = room.block.handle, len(room.block)
        shared = {
            part: rondo_pb2.SharedBytes(block=block.handle, offset=offset, size=len(part.data))
            for part, (block, offset) in places.items()
        }
        return Serialized.of(request, self._parts, shared)

    def _make(self, call: UnaryCall, link: Link, room: Lease | None) -> Plan[Any]:
        if room is not None:
            room.block.unanswered = True
        try:
            response = yield call
        except RondoError as error:
            refused = error.code in _REFUSALS
            if room is not None and (refused or "retry later" in error.message):
                room.block.unanswered = False
            if not (refused and _UNKNOWN_BLOCK.search(error.message)):
                raise
            if self._pool.link_to(link.address) is link:
                self._refusal = error.message
            return None
        received = self._note_size(response)
        if room is not None:
            self._room, room.block.unanswered = room, False
            if 4 * received >= len(room.block):
                self._pool.keep(room.block)
        return response

    def _note_size(self, response: object) -> int:
        received = sum(_aligned(size_of(own)) for own in _TENSORS[type(self._request)](response))
        self._sizes.note(self._request, self._sent, received)
        return received
