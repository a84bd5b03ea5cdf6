"""One caller's own sequence, whose requests share messages with those of other callers."""

import asyncio
import concurrent.futures
import math
import operator
import weakref
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from grpc import StatusCode

from rondo._audio import ChunkForm, is_of_pipeline, may_be_audio, refuse_stereo
from rondo._batch import Action, Layout, Member, Request
from rondo._batcher import Batcher
from rondo._errors import RondoError
from rondo._operations import running_future
from rondo._tensors import Array, Decoder, Named, fill, raw_chunk, raw_named
from rondo.v1 import rondo_pb2
from rondo.v1.rondo_pb2 import Snapshot

# How long a close waits for a server that is away. It takes effect all the same.
_CLOSE_SECONDS = 1.0
# Of a sequence's requests that have no reply, and whose tasks were cancelled.
_MOST_CANCELLED = 1024
# A longer chunk of audio goes as one row, since a server limits the rows of a message.
_MOST_SAMPLE_ROWS = 1 << 19


def _add_named(request: Request, tensors: Named) -> None:
    layouts: list[Layout] = []
    data = []
    for name in sorted(tensors):
        if not isinstance(name, str):
            raise TypeError(f"a tensor's name is {name!r}; it needs to be a string")
        type_, shape, values = raw_named(name, tensors[name])
        first, *rest = shape or (1,)
        if first % request.steps != 0:
            raise ValueError(
                f'"{name}" has shape {list(shape)}; steps are joined along the first axis, so that '
                f"needs to be a multiple of {request.steps}, the number of steps"
            )
        layouts.append((name, type_, (first // request.steps, *rest)))
        data.append(values)
    request.layouts, request.data = tuple(layouts), tuple(data)


def open_request(
    member: Member, h0: Array, c0: Array, inputs: Named | None, snapshot: Snapshot | None
) -> Request:
    request = Request(member, Action.OPEN, running_future())
    has_states = h0 is not None or c0 is not None
    if has_states + bool(inputs) + (snapshot is not None) > 1:
        raise ValueError(
            "a sequence begins from only one of h0 and c0, inputs, and a snapshot"
            + ("; sample_rate is one of the inputs" if "sample_rate" in (inputs or {}) else "")
        )
    _add_named(request, inputs or {})
    if snapshot is not None:
        request.message, request.most_shared = rondo_pb2.StreamRequest(), 1
        request.message.imports.add(id=member.id).snapshot.CopyFrom(snapshot)
        member.version, member.is_pipeline = snapshot.model_hash, is_of_pipeline(snapshot)
    elif has_states:
        request.message, request.most_shared = rondo_pb2.StreamRequest(), 1
        request.message.opens.ids.append(member.id)
        fill(request.message.opens, h0=h0, c0=c0)
    return request


def _chunk(member: Member, future: Any, x: Array, steps: int | None, reset: bool) -> Request:  # noqa: ANN401
    if type(x) is not np.ndarray and isinstance(x, Mapping):
        steps = 1 if steps is None else operator.index(steps)
        if steps < 1:
            raise ValueError("a chunk by names needs one step at least")
        request = Request(member, Action.FEED, future, steps=steps, group=steps, reset=reset)
        _add_named(request, x)
        return request
    type_, shape, values = raw_chunk(x)
    if not shape or steps not in (None, shape[0]):
        raise ValueError(f"x has shape {list(shape)}; it needs to begin with the number of steps")
    group = not shape[0]
    if member.is_pipeline and len(shape) <= 2:  # As [samples], any chunks of a type go together.
        refuse_stereo(shape)
        samples, group = math.prod(shape), False
        shape = (samples,) if samples <= _MOST_SAMPLE_ROWS else (1, samples)
    layout = None, type_, (1, *shape[1:])
    return Request(member, Action.FEED, future, (layout,), (values,), shape[0], group, reset)


def _empty_chunk(member: Member, future: Any, form: ChunkForm) -> Request:  # noqa: ANN401
    name, type_, _ = form
    if name is None:
        return Request(member, Action.FEED, future, ((None, type_, (1,)),), (b"",), 0, False)
    return Request(member, Action.FEED, future, ((name, type_, (0,)),), (b"",), 1, 1)


def _outputs(decoder: Decoder, result: Any) -> Array:  # noqa: ANN401
    if isinstance(result, dict):
        return {name: decoder.convert(*rows) for name, rows in result.items()}
    return None if result is None else decoder.convert(*result)


def _copy(snapshot: Snapshot) -> Snapshot:
    """A part of a response keeps the whole of it alive."""
    own = Snapshot()
    own.CopyFrom(snapshot)
    return own


async def _wait_for_close(closed: "concurrent.futures.Future[None]") -> None:
    if not closed.done():
        await asyncio.wait([asyncio.wrap_future(closed)], timeout=_CLOSE_SECONDS)


class _Sequence:
    def __init__(self, batcher: Batcher, opening: Request) -> None:
        self._held: Batcher | None = batcher
        self._member = opening.member
        self._opened: Any = opening.future
        self._form: ChunkForm | None = None
        self._finalizer = weakref.finalize(self, batcher.abandon, self._member)
        self._finalizer.atexit = False  # type: ignore[misc]
        batcher.submit(opening)

    @property
    def _batcher(self) -> Batcher:
        if (batcher := self._held) is None:
            raise ValueError("the sequence is closed")
        return batcher

    def _next_chunk(
        self,
        future: Any,  # noqa: ANN401
        x: Array,
        steps: int | None,
        reset: bool,
    ) -> tuple[Request, Decoder]:
        member = self._member
        request, decoder = _chunk(member, future, x, steps, reset), Decoder.like(x)
        if member.version and not member.is_pipeline:
            return request, decoder
        for name, type_, _ in request.layouts:
            if self._form != (name, type_, decoder) and may_be_audio(name, type_):
                self._form = ChunkForm(name, type_, decoder)
        return request, decoder

    def _last_chunk(self, future: Any, x: Array) -> tuple[Request, Decoder] | None:  # noqa: ANN401
        """x, or for a pipeline an empty chunk in its place."""
        if x is not None:
            request, decoder = self._next_chunk(future, x, None, False)
        elif self._has_tail():
            form = self._form or ChunkForm()
            request, decoder = _empty_chunk(self._member, future, form), form.decoder
        else:
            return None
        request.last = True
        return request, decoder

    def _has_tail(self) -> bool:
        member, batcher = self._member, self._held
        return member.is_pipeline and not member.error and batcher is not None and batcher.usable

    def _may_have_tail(self) -> bool:
        """Where it has been fed, and only its open can tell."""
        return self._held is not None and self._form is not None and not self._opened.done()

    def _begin_close(self) -> "concurrent.futures.Future[None]":
        closed = running_future()
        batcher, self._held = self._held, None
        is_open = self._finalizer.detach() and self._member.error is None
        if is_open and batcher is not None and batcher.usable:
            batcher.submit(Request(self._member, Action.CLOSE, closed))
        else:
            closed.set_result(None)
        return closed


class Sequence(_Sequence):
    """Its state is on the server, and it resumes as a `Stream` does. Any thread may call it.

    Its requests take effect in the order of their calls. One that fails has changed nothing.
    """

    def feed(self, x: Array, *, reset: bool = False, steps: int | None = None) -> Array:
        """The outputs for its next steps, as from `Stream.feed`.

        A dict by names has one step, or so many `steps` joined along the first axis.
        """
        future = running_future()
        request, decoder = self._next_chunk(future, x, steps, reset)
        self._batcher.submit(request)
        return _outputs(decoder, future.result())

    def export(self) -> Snapshot:
        future = running_future()
        self._batcher.submit(Request(self._member, Action.EXPORT, future))
        return _copy(future.result())

    def close(self, x: Array = None) -> Array:
        """Ends the sequence after its earlier requests. Returns the outputs of a last chunk.

        For a pipeline they include the tail, with no chunk too: all that was still to come.
        """
        try:
            if self._may_have_tail():
                concurrent.futures.wait([self._opened])
            future = running_future()
            if (last := self._last_chunk(future, x)) is None:
                return None
            request, decoder = last
            self._batcher.submit(request)
            return _outputs(decoder, future.result())
        finally:
            self._close_with_no_tail()

    def _close_with_no_tail(self) -> None:
        concurrent.futures.wait([self._begin_close()], _CLOSE_SECONDS)

    def __enter__(self) -> "Sequence":
        try:
            self._opened.result()
        except BaseException:
            self._begin_close()
            raise
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if failure is None:
            self._close_with_no_tail()
        else:
            self._begin_close()


class AsyncSequence(_Sequence):
    """`Sequence` for asyncio. A request takes effect even where its task is cancelled meanwhile."""

    def __init__(self, batcher: Batcher, opening: Request) -> None:
        self._cancelled: list[Request] = []
        super().__init__(batcher, opening)

    async def feed(self, x: Array, *, reset: bool = False, steps: int | None = None) -> Array:
        future = asyncio.get_running_loop().create_future()
        request, decoder = self._next_chunk(future, x, steps, reset)
        return _outputs(decoder, await self._send(request))

    async def export(self) -> Snapshot:
        future = asyncio.get_running_loop().create_future()
        return _copy(await self._send(Request(self._member, Action.EXPORT, future)))

    async def close(self, x: Array = None) -> Array:
        y = None
        try:
            if x is None and self._may_have_tail():
                with suppress(Exception):  # Its feeds have raised that.
                    await asyncio.wrap_future(self._opened)
            if last := self._last_chunk(asyncio.get_running_loop().create_future(), x):
                request, decoder = last
                y = _outputs(decoder, await self._send(request))
        finally:
            closed = self._begin_close()
        await _wait_for_close(closed)
        return y

    async def _send(self, request: Request) -> Any:  # noqa: ANN401
        if self._cancelled:
            self._check_cancelled()
        future: Any = request.future
        self._batcher.submit_soon(request, future.get_loop())
        try:
            return await future
        except asyncio.CancelledError:
            self._cancelled.append(request)
            raise

    def _check_cancelled(self) -> None:
        """Tasks that give up and go on would otherwise queue their chunks without end."""
        self._cancelled = [request for request in self._cancelled if not request.finished]
        if len(self._cancelled) >= _MOST_CANCELLED:
            raise RondoError(
                StatusCode.RESOURCE_EXHAUSTED,
                f"{_MOST_CANCELLED} cancelled requests of the sequence have no reply; retry later",
            )

    async def __aenter__(self) -> "AsyncSequence":
        try:
            await asyncio.wrap_future(self._opened)
        except BaseException:
            self._begin_close()
            raise
        return self

    async def __aexit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if failure is None:
            await _wait_for_close(self._begin_close())
        else:
            self._begin_close()

    def __enter__(self) -> "AsyncSequence":
        """A plain `with` waits for neither the open nor the close."""
        return self

    def __exit__(self, *_: object) -> None:
        self._begin_close()
