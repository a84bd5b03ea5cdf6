"""Live sequences on a server, which go on when that server does not."""

import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from rondo._errors import RondoError
from rondo._operations import Awaiting, Blocking, Outcome, Plan, operation
from rondo._reconnecting_call import ReconnectingCall
from rondo._tensors import Array, Decoder, fill
from rondo.v1 import rondo_pb2
from rondo.v1.rondo_pb2 import Execution, Snapshot


@dataclass(frozen=True)
class StreamReply:
    # In the order of x, or one row for each chunk after a last-step layer. A chunk with an error
    # has zeros. None where no chunk ran.
    y: Array
    snapshots: dict[int, Snapshot]
    errors: dict[int, RondoError]
    execution: Execution


class SequenceError(RondoError):
    """The first error of a request's sequences. `reply` has them all, and the others' outputs."""

    def __init__(self, reply: StreamReply) -> None:
        first = next(iter(reply.errors.values()))
        more = f" (and {len(reply.errors) - 1} more sequences have errors)"
        super().__init__(first.code, first.message + (more if len(reply.errors) > 1 else ""))
        self.reply = reply

    def __reduce__(self) -> tuple[type, tuple[StreamReply]]:
        return SequenceError, (self.reply,)


def _integers(values: Iterable[int]) -> list[int]:
    listed: list[int] = values.tolist() if hasattr(values, "tolist") else list(values)
    return listed


def _add_chunks(
    request: rondo_pb2.StreamRequest, ids: list[int], x: Array, lengths: Iterable[int] | None
) -> None:
    if x is None:
        if ids:
            raise ValueError("chunks need x")
        return
    chunks = request.chunks
    fill(chunks, x=x)
    steps = [1] * len(ids) if lengths is None else _integers(lengths)
    if len(steps) != len(ids) or min(steps, default=0) < 0:
        raise ValueError(
            f"lengths needs {len(ids)} integers that are not negative, one for each id"
        )
    if chunks.x.shape[:1] != [sum(steps)]:
        raise ValueError(
            f"x has shape {chunks.x.shape[:]}; it needs to begin with {sum(steps)}, "
            f"the {'number of ids' if lengths is None else 'sum of the lengths'}"
        )
    chunks.ids.extend(ids)
    chunks.lengths.extend(steps)


class _Stream:
    def __init__(self, call: ReconnectingCall) -> None:
        self._call = call
        weakref.finalize(self, call.end)

    @property
    def resumptions(self) -> int:
        """How often its sequences have moved to another call."""
        return self._call.resumptions

    def _send(
        self,
        *,
        opens: Iterable[int] = (),
        h0: Array = None,
        c0: Array = None,
        imports: Mapping[int, Snapshot] | None = None,
        forks: Mapping[int, int] | None = None,
        ids: Iterable[int] = (),
        x: Array = None,
        lengths: Iterable[int] | None = None,
        exports: Iterable[int] = (),
        closes: Iterable[int] = (),
    ) -> Plan[StreamReply]:
        """One message, whose parts take effect in this order. `forks` maps new ids to parents.

        `ids`, `x` and `lengths` are as in `feed_many`. A sequence with an error is in the reply's
        `errors`, and no part has changed it.
        """
        request = rondo_pb2.StreamRequest(exports=_integers(exports), closes=_integers(closes))
        request.opens.ids.extend(_integers(opens))
        fill(request.opens, h0=h0, c0=c0)
        for id_, snapshot in (imports or {}).items():
            request.imports.add(id=id_, snapshot=snapshot)
        if forks:
            request.forks.ids.extend(forks.keys())
            request.forks.parents.extend(forks.values())
        _add_chunks(request, _integers(ids), x, lengths)
        wanted = set(request.exports)
        response, errors = yield Outcome(self._call.send(request))
        snapshots = {one.id: one.snapshot for one in response.snapshots if one.id in wanted}
        return StreamReply(
            Decoder.like(x).decode(response.y), snapshots, errors, response.execution
        )

    send = operation(_send)

    def _send_checked(self, **parts: Any) -> Plan[StreamReply]:  # noqa: ANN401
        reply = yield from self._send(**parts)
        if reply.errors:
            raise SequenceError(reply)
        return reply

    @operation
    def open(self, *ids: int, h0: Array = None, c0: Array = None) -> Plan[None]:
        """New sequences, under ids of your choice. States are [layers, len(ids), hidden]."""
        yield from self._send_checked(opens=ids, h0=h0, c0=c0)

    @operation
    def feed(self, id: int, x: Array) -> Plan[Array]:
        """The outputs for a sequence's next steps: x is [steps, inputs], or token ids [steps]."""
        return (yield from self._send_checked(ids=[id], x=x, lengths=[len(x)])).y

    @operation
    def feed_many(
        self, ids: Iterable[int], x: Array, lengths: Iterable[int] | None = None
    ) -> Plan[Array]:
        """Feeds many sequences in one message. Without `lengths`, each takes one step.

        x holds their chunks one after another with no padding, and so does the result.
        """
        return (yield from self._send_checked(ids=ids, x=x, lengths=lengths)).y

    @operation
    def fork(self, id: int, parent: int) -> Plan[None]:
        """A new sequence with its parent's state."""
        yield from self._send_checked(forks={id: parent})

    @operation
    def export(self, id: int) -> Plan[Snapshot]:
        return (yield from self._send_checked(exports=[id])).snapshots[id]

    @operation
    def import_(self, id: int, snapshot: Snapshot) -> Plan[None]:
        """A new sequence that goes on from the snapshot, on the version that it names."""
        yield from self._send_checked(imports={id: snapshot})

    @operation
    def close(self, id: int, *more: int) -> Plan[None]:
        """Ends those sequences. The stream goes on."""
        yield from self._send_checked(closes=[id, *more])

    def _end(self, *, cancel: bool = False) -> Plan[None]:
        """Ends every sequence, once each request has its reply or, with `cancel`, has failed."""
        if cancel:
            self._call.cancel()
        if (working := self._call.end()) is not None:
            yield Outcome(working)

    end = operation(_end)


class Stream(_Stream, Blocking):
    """Sequences of one model, whose states the server holds. Threads may share one.

    Where its server goes, it connects to another, imports each sequence's latest snapshot, replays
    the chunks since, and sends what had no reply. So each request takes effect once and is answered
    once, in order. One that fails as a whole has changed nothing, and the stream stays usable.
    """

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self.end(cancel=failure is not None)


class AsyncStream(_Stream, Awaiting):
    """`Stream` for asyncio. A request takes effect even where its task is cancelled meanwhile."""

    async def __aenter__(self) -> "AsyncStream":
        return self

    async def __aexit__(self, failure: type[BaseException] | None, *_: object) -> None:
        await self.end(cancel=failure is not None)
