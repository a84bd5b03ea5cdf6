"""Carries one stream's requests over as many calls as it takes."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue
from typing import TypeAlias

import grpc
from grpc import StatusCode

from rondo._audio import ChunkForm, add_flush, is_of_pipeline, refuse_stereo, widen_token_ids
from rondo._connections import Connection, Connections, is_forked
from rondo._errors import (
    RondoError,
    TooLargeError,
    from_message,
    from_status,
    is_busy,
    is_past_limit,
    is_shed,
)
from rondo._link import WAIT_SECONDS, Links
from rondo._operations import Background, Pause, running_future
from rondo._replay_log import ReplayLog
from rondo._restoration import RESTORATION_BYTES
from rondo._rings import RingCall, may_use_rings, open_rings
from rondo._snapshot_fetch import SnapshotFetch
from rondo._tracing import traceparent
from rondo.v1 import rondo_pb2

# A server that has never answered is most likely a wrong address.
_FIRST_PATIENCE = 1.0
# How many calls may refuse a sequence, as for its version, before it is given up.
_MOST_REFUSALS = 6
# Of the snapshots that the stream adds to a caller's request, and of those in a message of its own.
_ADDED_BYTES, _FETCHED_BYTES = 256 << 10, 4 << 20

# The response, and its sequences' errors.
Answer: TypeAlias = tuple[rondo_pb2.StreamResponse, dict[int, RondoError]]


@dataclass
class _Pending:
    request: rondo_pb2.StreamRequest
    wanted: int  # How many of its exports are the caller's.
    # Where its chunks suit only a pipeline: what it needs if the model turns out to be none.
    otherwise: Callable[[rondo_pb2.StreamRequest], None] | None = None
    wire: bytes = b""
    # The stream's own exports that follow its reply. Later requests wait for them.
    postponed: list[int] = field(default_factory=list)
    answer: Future[Answer] = field(default_factory=running_future)
    refusal: RondoError | None = None  # An empty message then keeps its place.

    def keep_exports(self, count: int) -> None:
        """Postpones the stream's own exports, but for so many."""
        exports, kept = self.request.exports, self.wanted + count
        if len(exports) > kept:
            self.postponed += exports[kept:]
            del exports[kept:]
        self.wire = self.request.SerializeToString()


def _widen(request: rondo_pb2.StreamRequest) -> None:
    widen_token_ids(request.chunks.x)


def _remove_flush(request: rondo_pb2.StreamRequest) -> None:
    request.ClearField("chunks")


class _GrpcCall:
    """As a RingCall."""

    def __init__(self, connection: Connection) -> None:
        outbox: SimpleQueue[bytes | None] = SimpleQueue()
        self._call = connection.stream(iter(outbox.get, None))
        self.send, self.cancel = outbox.put, self._call.cancel

    def responses(self) -> Iterator[rondo_pb2.StreamResponse]:
        return iter(self._call)


class _Call:
    def __init__(self, links: Links, connection: Connection) -> None:
        self.connection = connection
        rings = None
        if may_use_rings(links, connection):
            rings = Background(partial(open_rings, links, connection), WAIT_SECONDS).block()
        self.transport: RingCall | _GrpcCall = rings or _GrpcCall(connection)
        self.restored = False  # Whether it carries the pending requests.
        self.unrestored: dict[int, RondoError] = {}
        self.refusal: RondoError | None = None  # Of a whole message of the stream's own.
        self.written = 0  # Of the pending requests.
        self.fetch: SnapshotFetch | None = None  # For the first of them.


class ReconnectingCall:
    """Any thread may call it. A call begins when a request needs one, on a thread of its own.

    It first restores the sequences, and only once that has succeeded carries the requests that have
    no reply. A request counts as answered once the snapshots that are due after it have come too.

    Only a snapshot tells whether the model is a pipeline. So a request that depends on that waits
    for the earlier ones, until there has been one.
    """

    def __init__(
        self, connections: Connections, model: str, log: ReplayLog, resume_timeout: float
    ) -> None:
        self.resumptions = 0
        self._connections, self._model, self._resume_timeout = connections, model, resume_timeout
        # Guards all below, and the call's own state. The garbage collector may call `end`.
        self._lock = threading.RLock()
        self._log = log
        self._pending: deque[_Pending] = deque()
        self._call: _Call | None = None
        self._thread: Future[None] | None = None  # Done when the thread is.
        self._ending = self._cancelled = self._has_had_reply = False
        # Since the last reply to a request.
        self._failures = self._refusals = 0
        self._first_failure = 0.0
        self._restoration_bytes = RESTORATION_BYTES

    def send(
        self, request: rondo_pb2.StreamRequest, form: ChunkForm | None = None
    ) -> Future[Answer]:
        self._connections.check_open()
        pending, chunks = _Pending(request, len(request.exports)), request.chunks
        with self._lock:
            if len(chunks.ids) == 1 and self._is_for_pipeline(request):
                refuse_stereo(chunks.x.shape)
            if chunks.x.type == rondo_pb2.DATA_TYPE_I16:
                is_pipeline = self._is_for_pipeline(request)
                if is_pipeline is None:
                    pending.otherwise = _widen
                    self._try_opens(request.opens)
                elif not is_pipeline:
                    _widen(request)
            return self._enqueue(pending, form)

    def close(self, ids: list[int]) -> tuple[Future[Answer], ChunkForm]:
        """Flushes a pipeline's sequences. Their tails have the form of the first one's chunks."""
        self._connections.check_open()
        pending = _Pending(rondo_pb2.StreamRequest(closes=ids), 0)
        if parent := traceparent():
            pending.request.traceparents.append(parent)
        with self._lock:
            is_pipeline, form = self._log.is_pipeline(ids[0]), self._log.form(ids[0])
            if is_pipeline is not False:
                add_flush(pending.request, form)
                pending.otherwise = None if is_pipeline else _remove_flush
            return self._enqueue(pending, form), form

    def end(self) -> Future[None] | None:
        """Takes no more requests. Returns what to wait for, until every one has its reply."""
        if is_forked():
            return None
        with self._lock:
            self._ending = True
            if self._call is not None and self._call.restored and not self._pending:
                self._call.transport.send(None)
            return self._thread

    def cancel(self) -> None:
        """Ends the stream, and fails the requests that have no reply."""
        if is_forked():
            return
        with self._lock:
            self._ending = self._cancelled = True
            call = self._call
        if call is not None:
            call.transport.cancel()

    def _enqueue(self, pending: _Pending, form: ChunkForm | None) -> Future[Answer]:
        if self._ending:
            raise ValueError("the stream has ended")
        pending.request.model = self._model
        self._log.plan(pending.request, form)
        pending.keep_exports(self._log.snapshots_within(_ADDED_BYTES))
        self._pending.append(pending)
        if self._thread is None:
            self._thread = running_future()
            threading.Thread(target=self._work, name="rondo stream", daemon=True).start()
        elif self._call is not None and self._call.restored:
            self._write(self._call)
        return pending.answer

    def _is_for_pipeline(self, request: rondo_pb2.StreamRequest) -> bool | None:
        if request.imports:
            return is_of_pipeline(request.imports[0].snapshot)
        return self._log.is_pipeline(request.chunks.ids[0]) if request.chunks.ids else False

    def _try_opens(self, opens: rondo_pb2.Opens) -> None:
        """Gets a snapshot of sequences that are yet to open, and leaves them closed."""
        if opens.ids:
            trial = rondo_pb2.StreamRequest(opens=opens, exports=opens.ids[:1], closes=opens.ids)
            self._enqueue(_Pending(trial, 1), None)

    def _work(self) -> None:
        while True:
            try:
                call, error = self._make_call()
            except Exception as failure:  # Or its callers would wait for ever.
                with self._lock:
                    return self._give_up(failure)
            with self._lock:
                final = self._obstacle(call, error) if self._pending else error
                if final is not None:
                    return self._give_up(final)
            Pause.after(self._failures).block()

    def _make_call(self) -> tuple[_Call, RondoError]:
        """Returns the call once it has ended, and why it has."""
        call = _Call(self._connections.links, self._connections.for_stream())
        error = from_status(StatusCode.UNAVAILABLE, "it ended the stream", call.connection.address)
        try:
            answers = self._answers(call)
            if self._restore(call, answers):
                for response in answers:
                    if not self._receive(call, response):
                        break
        except grpc.RpcError as failure:
            error = call.connection.error_of(failure)
            self._connections.avoid(call.connection)
        finally:
            with self._lock:
                self._call = None
            call.transport.send(None)
            call.transport.cancel()
        return call, error

    def _answers(self, call: _Call) -> Iterator[rondo_pb2.StreamResponse]:
        for response in call.transport.responses():
            with self._lock:
                self._has_had_reply = True
                if response.handover:
                    if call.fetch is None:  # Or it is ahead, by a request that is to be sent again.
                        self._log.take_handover(response)
                    continue
            yield response

    def _restore(self, call: _Call, answers: Iterator[rondo_pb2.StreamResponse]) -> bool:
        with self._lock:
            if self._cancelled:
                return False
            self._call = call
            messages = self._log.restoration(self._restoration_bytes)
        for message in messages:
            message.model = self._model
            call.transport.send(message.SerializeToString())
        for _ in messages:
            if (response := next(answers, None)) is None:
                return False
            if response.HasField("refusal"):
                call.refusal = from_message(response.refusal)
            for failed in response.errors:
                call.unrestored.setdefault(failed.id, from_message(failed.error))
        if call.refusal or call.unrestored:
            self._connections.avoid(call.connection)
            return False
        with self._lock:
            self.resumptions += bool(messages)
            call.restored = True
            self._write(call)
        return True

    def _write(self, call: _Call) -> None:
        pending = self._pending
        while call.written < len(pending):
            if call.written > 0 and pending[call.written - 1].postponed:
                return
            first = pending[call.written]
            if first.otherwise is not None:
                is_pipeline = self._is_for_pipeline(first.request)
                if is_pipeline is None and call.written > 0:
                    return
                if not is_pipeline:
                    first.otherwise(first.request)
                    first.wire = first.request.SerializeToString()
                first.otherwise = None
            call.transport.send(first.wire)
            call.written += 1
        if self._ending and not pending:
            call.transport.send(None)

    def _receive(self, call: _Call, response: rondo_pb2.StreamResponse) -> bool:
        """Returns False where the call has gone past what the log can make again."""
        with self._lock:
            pending = self._pending[0]
            self._log.measure(response)
            if call.fetch is not None:
                call.refusal = call.fetch.take(response)
                if call.refusal is not None:
                    return False
            elif pending.refusal is not None or response.HasField("refusal"):
                return self._receive_refusal(call, from_message(response.refusal))
            else:
                call.fetch = SnapshotFetch(response, pending.postponed)
            if not call.fetch.done:
                request = call.fetch.ask(self._log.snapshots_within(_FETCHED_BYTES))
                call.transport.send(request.SerializeToString())
                return True
            response, call.fetch = call.fetch.response, None
            errors = self._log.settle(pending.request, response)
            call.written -= 1
            self._pop().answer.set_result((response, errors))
            self._write(call)
            return True

    def _receive_refusal(self, call: _Call, refusal: RondoError) -> bool:
        pending = self._pending[0]
        call.written -= 1
        if is_past_limit(refusal) and len(pending.request.exports) > pending.wanted:
            pending.keep_exports(0)  # It goes again, since they may have been what was too much.
            if call.written > 0:
                return False
        else:
            self._fail_first(refusal)
        self._write(call)
        return True

    def _pop(self) -> _Pending:
        self._failures = self._refusals = 0
        self._restoration_bytes = RESTORATION_BYTES
        return self._pending.popleft()

    def _fail_first(self, error: Exception) -> None:
        pending = self._pop()
        self._log.drop(pending.request)
        pending.answer.set_exception(pending.refusal or error)

    def _obstacle(self, call: _Call, error: RondoError) -> RondoError | None:
        """What rules out another call. Where nothing does, gives up what stands in its way."""
        self._failures += 1
        if self._failures == 1:
            self._first_failure = time.monotonic()
        if self._cancelled or self._connections.closed:
            return RondoError(StatusCode.CANCELLED, "the stream was cancelled")
        if not call.restored and self._shrink_restoration(call, error):
            return None
        if call.refusal is not None or (not call.restored and is_busy(error)):
            refusal = call.refusal or error
            return None if is_busy(refusal) and self._is_patient() else refusal
        if isinstance(error, TooLargeError) and call.restored:
            largest = max(self._pending, key=lambda pending: len(pending.wire))
            if largest.refusal is not None:
                return error
            largest.refusal, largest.postponed, largest.otherwise = error, [], None
            largest.wire = rondo_pb2.StreamRequest(model=self._model).SerializeToString()
            return None
        # Slots may come free, but a replica that lacks a version is unlikely to get it.
        full = StatusCode.RESOURCE_EXHAUSTED
        refused = {id_: cause for id_, cause in call.unrestored.items() if cause.code != full}
        self._refusals += bool(refused)
        if refused and self._refusals >= _MOST_REFUSALS:
            for id_, cause in refused.items():
                self._log.lose(id_, cause)
            return None
        passing = call.unrestored or error.code in (StatusCode.UNAVAILABLE, StatusCode.CANCELLED)
        if (passing or is_shed(error)) and self._is_patient():
            return None
        return next(iter(call.unrestored.values()), error)

    def _shrink_restoration(self, call: _Call, error: RondoError) -> bool:
        """Where a message was past a limit of the server, and can be smaller."""
        causes = [call.refusal or error, *call.unrestored.values()]
        if self._restoration_bytes == 1 or not any(map(is_past_limit, causes)):
            return False
        self._restoration_bytes //= 4
        return True

    def _is_patient(self) -> bool:
        patience = self._resume_timeout
        if not self._has_had_reply:
            patience = min(patience, _FIRST_PATIENCE)
        return time.monotonic() - self._first_failure < patience

    def _give_up(self, error: Exception) -> None:
        failed = [self._pop() for _ in range(len(self._pending))]
        for pending in failed:
            self._log.drop(pending.request)
        # First, so that a request which an answer's callback sends gets a call of its own.
        thread, self._thread = self._thread, None
        for pending in failed:
            pending.answer.set_exception(pending.refusal or error)
        if thread is not None:
            thread.set_result(None)
