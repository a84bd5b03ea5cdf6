"""Live sequences on a server, which go on when that server does not."""

import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from rondo._audio import ChunkForm, with_rate
from rondo._errors import RondoError
from rondo._operations import Awaiting, Blocking, Outcome, Plan, operation
from rondo._reconnecting_call import Answer, ReconnectingCall
from rondo._tensors import Array, Decoder, Named, fill, fill_named, raw_chunk
from rondo._tracing import traceparent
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
    # In place of y, where the chunks went by names or a pipeline has several outputs.
    outputs: dict[str, Array]
    # Where the model has a frame: each chunk's rows of y, one for each frame that it completed.
    # Likewise for a pipeline, where a sample of audio is a row.
    frames: list[int]
    # For a pipeline whose results are in `outputs`: each chunk's rows of each of them.
    rows: dict[str, list[int]] = field(default_factory=dict)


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


def _add_x(chunks: rondo_pb2.Chunks, x: Array, steps: list[int], meaning: str) -> None:
    chunks.x.type, shape, chunks.x.data = raw_chunk(x)
    chunks.x.shape.extend(shape)
    if chunks.x.shape[:1] != [sum(steps)]:
        raise ValueError(
            f"x has shape {chunks.x.shape[:]}; it needs to begin with {sum(steps)}, the {meaning}"
        )


def _add_inputs(chunks: rondo_pb2.Chunks, inputs: Named, steps: list[int], meaning: str) -> None:
    if 0 in steps:
        raise ValueError("a chunk by names needs one step at least; leave its id out")
    if not steps:
        return
    chunks.named.SetInParent()
    fill_named(chunks.named.inputs, inputs)
    for name, tensor in chunks.named.inputs.items():
        if not tensor.shape:
            tensor.shape.append(1)
        if tensor.shape[0] % sum(steps) != 0:
            raise ValueError(
                f'"{name}" has shape {tensor.shape[:]}; steps are joined along the first axis, so '
                f"that needs to be a multiple of {sum(steps)}, the {meaning}"
            )


def _add_chunks(
    request: rondo_pb2.StreamRequest, ids: list[int], x: Array, lengths: Iterable[int] | None
) -> None:
    if x is None:
        if ids:
            raise ValueError("chunks need x")
        return
    steps = [1] * len(ids) if lengths is None else _integers(lengths)
    if len(steps) != len(ids) or min(steps, default=0) < 0:
        raise ValueError(
            f"lengths needs {len(ids)} integers that are not negative, one for each id"
        )
    add = _add_inputs if isinstance(x, Mapping) else _add_x
    add(request.chunks, x, steps, "number of ids" if lengths is None else "sum of the lengths")
    request.chunks.ids.extend(ids)
    request.chunks.lengths.extend(steps)


def _reply(answer: Answer, exports: set[int], decoder: Decoder) -> StreamReply:
    response, errors = answer
    snapshots = {one.id: one.snapshot for one in response.snapshots if one.id in exports}
    y, outputs = decoder.decode(response.y), decoder.decode_named(response.outputs)
    rows = {name: response.rows[name].counts[:] for name in sorted(response.rows)}
    return StreamReply(y, snapshots, errors, response.execution, outputs, response.frames[:], rows)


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
        first_inputs: Named | None = None,
        sample_rate: int | Array = None,
        imports: Mapping[int, Snapshot] | None = None,
        forks: Mapping[int, int] | None = None,
        resets: Iterable[int] = (),
        ids: Iterable[int] = (),
        x: Array = None,
        lengths: Iterable[int] | None = None,
        exports: Iterable[int] = (),
        closes: Iterable[int] = (),
    ) -> Plan[StreamReply]:
        """One message, whose parts take effect in this order. `forks` maps new ids to parents.

        `h0`, `c0`, `first_inputs` and `sample_rate` are for the opens, and `ids`, `x` and `lengths`
        are as in `feed_many`. A sequence with an error is in the reply's `errors`, and no part has
        changed it. A pipeline's sequence gives its tail where it has a chunk, which may be empty,
        and is closed but not exported.
        """
        request = rondo_pb2.StreamRequest(
            resets=_integers(resets), exports=_integers(exports), closes=_integers(closes)
        )
        request.opens.ids.extend(_integers(opens))
        fill(request.opens, h0=h0, c0=c0)
        fill_named(
            request.opens.inputs, with_rate(first_inputs, sample_rate, len(request.opens.ids))
        )
        for id_, snapshot in (imports or {}).items():
            request.imports.add(id=id_, snapshot=snapshot)
        if forks:
            request.forks.ids.extend(forks.keys())
            request.forks.parents.extend(forks.values())
        _add_chunks(request, _integers(ids), x, lengths)
        if parent := traceparent():
            request.traceparents.append(parent)
        wanted, decoder = set(request.exports), Decoder.like(x)
        answer = yield Outcome(self._call.send(request, ChunkForm.of(request.chunks, decoder)))
        return _reply(answer, wanted, decoder)

    send = operation(_send)

    def _send_checked(self, **parts: Any) -> Plan[StreamReply]:  # noqa: ANN401
        reply = yield from self._send(**parts)
        if reply.errors:
            raise SequenceError(reply)
        return reply

    def _feed(self, x: Array, **parts: Any) -> Plan[Array]:  # noqa: ANN401
        reply = yield from self._send_checked(x=x, **parts)
        return reply.outputs if reply.outputs or isinstance(x, Mapping) else reply.y

    @operation
    def open(
        self,
        *ids: int,
        h0: Array = None,
        c0: Array = None,
        inputs: Named | None = None,
        sample_rate: int | Array = None,
    ) -> Plan[None]:
        """New sequences, under ids of your choice. h0 and c0 are [layers, len(ids), hidden].

        `inputs` has what a sequence takes once, by name: held inputs, and any first states. Each
        has the model's own shape, and those of several sequences are joined along the first axis.

        A pipeline's sequences may state their `sample_rate`: one for all, or one for each.
        """
        yield from self._send_checked(
            opens=ids, h0=h0, c0=c0, first_inputs=inputs, sample_rate=sample_rate
        )

    @operation
    def feed(self, id: int, x: Array, *, reset: bool = False) -> Plan[Array]:
        """The outputs for a sequence's next steps: x is [steps, inputs], or token ids [steps].

        Or x is a dict with one step's inputs by name, in the model's own shapes, and the result is
        a dict too. With `reset`, the sequence first goes back to the model's first state.

        A model with a frame takes any number of values, as [values] or [rows, values], and gives a
        row for each frame that they complete. A pipeline likewise takes mono samples, as int16 or
        floats. With several outputs, it gives a dict.
        """
        steps = 1 if isinstance(x, Mapping) else len(x)
        return (yield from self._feed(x, ids=[id], lengths=[steps], resets=[id] if reset else ()))

    @operation
    def feed_many(
        self,
        ids: Iterable[int],
        x: Array,
        lengths: Iterable[int] | None = None,
        *,
        resets: Iterable[int] = (),
    ) -> Plan[Array]:
        """Feeds many sequences in one message. Without `lengths`, each takes one step.

        x holds their chunks one after another with no padding, and so does the result. Where x is a
        dict by names, the steps of each tensor are joined along its first axis. The sequences in
        `resets` first go back to the model's first state. For a model with a frame and for a
        pipeline, `send` also tells how many rows of the result each chunk has.
        """
        return (yield from self._feed(x, ids=ids, lengths=lengths, resets=resets))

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
    def close(self, id: int, *more: int) -> Plan[Array]:
        """Ends those sequences. The stream goes on.

        For a pipeline it returns their tails: the outputs that were still to come. They are joined
        as by `feed_many`, and are of the kind that the first sequence was last fed.
        """
        answer, form = self._call.close([id, *more])
        reply = _reply((yield Outcome(answer)), set(), form.decoder)
        if reply.errors:
            raise SequenceError(reply)
        return reply.outputs or reply.y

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
