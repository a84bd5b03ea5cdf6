"""Carries one stream's requests over as many gRPC calls as it takes."""

import threading
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any, TypeAlias

import grpc
from grpc import StatusCode

from rondo._connections import Connection, Connections, is_forked
from rondo._errors import RondoError, TooLargeError, from_message, from_status
from rondo._operations import Pause, running_future
from rondo._replay_log import ReplayLog
from rondo.v1 import rondo_pb2

# A server that has never answered is most likely a wrong address.
_FIRST_PATIENCE = 1.0
# How many calls may refuse a sequence, as for its version, before it is given up.
_MOST_REFUSALS = 6

# The response, and its sequences' errors.
Answer: TypeAlias = tuple[rondo_pb2.StreamResponse, dict[int, RondoError]]


@dataclass
class _Pending:
    request: rondo_pb2.StreamRequest
    wire: bytes
    answer: Future[Answer] = field(default_factory=running_future)
    refusal: RondoError | None = None  # An empty message then keeps its place.


class _Call:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.outbox: SimpleQueue[bytes | None] = SimpleQueue()  # None ends the requests.
        self.responses: Any = connection.stream(iter(self.outbox.get, None))
        self.restored = False  # Whether it carries the pending requests.
        self.unrestored: dict[int, RondoError] = {}
        self.refusal: RondoError | None = None  # Of a whole message of the restoration.


class ReconnectingCall:
    """Any thread may call it. A call begins when a request needs one, on a thread of its own.

    It first restores the sequences, and only once that has succeeded carries the requests that have
    no reply.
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

    def send(self, request: rondo_pb2.StreamRequest) -> Future[Answer]:
        request.model = self._model
        self._connections.check_open()
        with self._lock:
            if self._ending:
                raise ValueError("the stream has ended")
            self._log.plan(request)
            pending = _Pending(request, request.SerializeToString())
            self._pending.append(pending)
            if self._thread is None:
                self._thread = running_future()
                threading.Thread(target=self._work, name="rondo stream", daemon=True).start()
            elif self._call is not None and self._call.restored:
                self._call.outbox.put(pending.wire)
            return pending.answer

    def end(self) -> Future[None] | None:
        """Takes no more requests. Returns what to wait for, until every one has its reply."""
        if is_forked():
            return None
        with self._lock:
            self._ending = True
            if self._call is not None and self._call.restored:
                self._call.outbox.put(None)
            return self._thread

    def cancel(self) -> None:
        """Ends the stream, and fails the requests that have no reply."""
        if is_forked():
            return
        with self._lock:
            self._ending = self._cancelled = True
            call = self._call
        if call is not None:
            call.responses.cancel()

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
        call = _Call(self._connections.for_stream())
        error = from_status(StatusCode.UNAVAILABLE, "it ended the stream", call.connection.address)
        try:
            answers = self._answers(call)
            if self._restore(call, answers):
                for response in answers:
                    self._settle(response)
        except grpc.RpcError as failure:
            error = call.connection.error_of(failure)
            self._connections.avoid(call.connection)
        finally:
            with self._lock:
                self._call = None
            call.outbox.put(None)
            call.responses.cancel()
        return call, error

    def _answers(self, call: _Call) -> Iterator[rondo_pb2.StreamResponse]:
        for response in call.responses:
            with self._lock:
                self._has_had_reply = True
                if response.handover:
                    self._log.take_handover(response)
                    continue
            yield response

    def _restore(self, call: _Call, answers: Iterator[rondo_pb2.StreamResponse]) -> bool:
        with self._lock:
            if self._cancelled:
                return False
            self._call = call
            messages = self._log.restoration()
        for message in messages:
            message.model = self._model
            call.outbox.put(message.SerializeToString())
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
            for pending in self._pending:
                call.outbox.put(pending.wire)
            if self._ending:
                call.outbox.put(None)
        return True

    def _settle(self, response: rondo_pb2.StreamResponse) -> None:
        with self._lock:
            pending = self._pending[0]
            if response.HasField("refusal") and pending.refusal is None:
                pending.refusal = from_message(response.refusal)
            if pending.refusal is not None:
                return self._fail_first(pending.refusal)
            errors = self._log.settle(pending.request, response)
            self._pop().answer.set_result((response, errors))

    def _pop(self) -> _Pending:
        self._failures = self._refusals = 0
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
        if call.refusal is not None:
            return call.refusal
        if isinstance(error, TooLargeError) and call.restored:
            largest = max(self._pending, key=lambda pending: len(pending.wire))
            if largest.refusal is not None:
                return error
            largest.refusal = error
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
        patience = self._resume_timeout
        if not self._has_had_reply:
            patience = min(patience, _FIRST_PATIENCE)
        if passing and time.monotonic() - self._first_failure < patience:
            return None
        return next(iter(call.unrestored.values()), error)

    def _give_up(self, error: Exception) -> None:
        while self._pending:
            self._fail_first(error)
        thread, self._thread = self._thread, None
        if thread is not None:
            thread.set_result(None)
