"""Carries the sequences of many callers on one stream."""

import asyncio
import copy
import threading
import weakref
from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

from grpc import StatusCode

from rondo._audio import is_of_pipeline
from rondo._batch import Action, Batch, Member, Request, make_batches
from rondo._connections import Connections, is_forked
from rondo._errors import RondoError, is_past_limit
from rondo._operations import running_future
from rondo._reconnecting_call import Answer, ReconnectingCall
from rondo._replay_log import ReplayLog
from rondo._tracing import traceparent

_MESSAGE_BYTES = 1 << 20
# Messages that have been made smaller for a server's limit double after so many rounds.
_ROUNDS_TO_GROW = 1024
# Later sequences get another stream, which chooses its replica anew.
_SEQUENCES_PER_STREAM = 4096

_Delivery: TypeAlias = tuple["asyncio.Future[Any] | Future[Any]", object]


class StreamSettings(NamedTuple):
    model: str
    snapshot_steps: int
    snapshot_bytes: int
    resume_timeout: float


def _past_limit(error: BaseException) -> bool:
    return isinstance(error, RondoError) and is_past_limit(error)


def _may_be_anothers(error: BaseException) -> bool:
    """Whether the other requests in a message can have caused it."""
    if not isinstance(error, RondoError):
        return True
    return is_past_limit(error) or error.code in (StatusCode.INVALID_ARGUMENT, StatusCode.INTERNAL)


def _complete(deliveries: list[_Delivery]) -> None:
    for future, result in deliveries:
        if future.done():  # Its task was cancelled.
            continue
        if isinstance(result, BaseException):
            future.set_exception(copy.copy(result))  # Each caller adds its own traceback.
        else:
            future.set_result(result)


class Batcher:
    """Any thread may call it. Its stream ends once nobody holds it.

    It works in rounds. A round sends the first request of each sequence that has one, and the next
    begins when all its messages have their responses. A failed request has changed nothing, so it
    goes again among half as many, until it succeeds or fails alone.

    It has no thread. Whoever takes `_turn` owns all but the inbox, and hands the turn to the
    stream's thread while a response is due. Nobody ever waits for the turn.
    """

    def __init__(self, connections: Connections, settings: StreamSettings) -> None:
        self._connections = connections
        self._log = ReplayLog(settings.snapshot_steps, settings.snapshot_bytes)
        self._call = ReconnectingCall(
            connections, settings.model, self._log, settings.resume_timeout
        )
        weakref.finalize(self, self._call.end)
        self.members = 0  # That it has ever had.
        self._inbox: deque[Request] = deque()
        self._scheduled_on: asyncio.AbstractEventLoop | None = None
        self._turn = threading.Lock()
        self._ready: list[Request] = []
        self._unclosed: list[Request] = []  # Closes that failed. They join the next round.
        self._sent: deque[tuple[Batch, Future[Answer]]] = deque()
        self._deliveries: dict[asyncio.AbstractEventLoop | None, list[_Delivery]] = {}
        self._message_bytes, self._rounds = _MESSAGE_BYTES, 0

    @property
    def usable(self) -> bool:
        return not (self._connections.closed or is_forked())

    def submit(self, request: Request) -> None:
        self._connections.check_open()
        request.traceparent = traceparent()
        self._inbox.append(request)
        self._start()

    def submit_soon(self, request: Request, loop: asyncio.AbstractEventLoop) -> None:
        """Lets the loop's other tasks that are ready add their requests first."""
        self._connections.check_open()
        request.traceparent = traceparent()
        self._inbox.append(request)
        if self._scheduled_on is not loop:
            self._scheduled_on = loop
            loop.call_soon(self._start)

    def abandon(self, member: Member) -> None:
        """Closes a sequence. The garbage collector calls it, so any lock may be held."""
        if not self.usable:
            return
        self._inbox.append(Request(member, Action.CLOSE, running_future()))
        if self._turn.acquire(blocking=False):
            threading.Thread(target=self._advance, name="rondo close", daemon=True).start()

    def _start(self) -> None:
        self._scheduled_on = None
        if self._turn.acquire(blocking=False):
            self._advance()

    def _advance(self, _: object = None) -> None:
        """Works until a response is due, or nothing is left."""
        try:
            due = self._work()
        except BaseException:  # A KeyboardInterrupt is one caller's, and the others go on.
            threading.Thread(target=self._advance, name="rondo batcher", daemon=True).start()
            raise
        if due is not None:
            due.add_done_callback(self._advance)
            return
        self._turn.release()
        if self._inbox:
            self._start()

    def _work(self) -> Future[Answer] | None:
        while self._sent or self._inbox or self._ready:
            if not self._sent:
                self._send_round()
            elif self._sent[0][1].done():
                self._settle(*self._sent.popleft())
            else:
                return self._sent[0][1]
            self._deliver()
        return None

    def _send_round(self) -> None:
        for _ in range(len(self._inbox)):
            request = self._inbox.popleft()
            member = request.member
            if member.error is not None:
                self._finish(request, member.error)
            elif member.busy:
                member.backlog.append(request)
            else:
                member.busy = True
                self._ready.append(request)
        self._rounds += 1
        if self._rounds % _ROUNDS_TO_GROW == 0:
            self._message_bytes = min(2 * self._message_bytes, _MESSAGE_BYTES)
        batches = list(make_batches(self._unclosed + self._ready, self._message_bytes))
        # Responses come in order, so the largest messages go last.
        batches.sort(key=lambda batch: (batch.size > _MESSAGE_BYTES, batch.requests[0].action))
        self._ready, self._unclosed = [], []
        for batch in batches:
            try:
                answer = self._call.send(batch.message())
            except Exception as error:
                answer = Future()
                answer.set_exception(error)
            self._sent.append((batch, answer))

    def _settle(self, batch: Batch, answer: Future[Answer]) -> None:
        if (refusal := answer.exception()) is not None:
            for request in batch.requests:
                self._fail(request, refusal, batch)
            return
        response, errors = answer.result()
        try:
            results = batch.results(response)
        except Exception as malformed:  # These requests have run, so they must not go again.
            results = [malformed] * len(batch.requests)
        if response.frames:
            self._log.ignore_steps()
        for request, result in zip(batch.requests, results, strict=True):
            if errors and request.member.id in errors:
                self._fail(request, errors[request.member.id], batch)
                continue
            member = request.member
            if request.action == Action.OPEN and result is not None:
                member.is_pipeline = is_of_pipeline(result)  # First, since callers read both.
                member.version = result.model_hash
                result = None
            elif request.last and member.is_pipeline:
                self._end(member, ValueError("the sequence is closed"))
            self._finish(request, result)

    def _fail(self, request: Request, error: BaseException, batch: Batch) -> None:
        if len(batch.requests) > 1 and _may_be_anothers(error):
            if _past_limit(error):
                self._message_bytes = min(self._message_bytes, batch.size // 2)
            request.most_shared = len(batch.requests) // 2
            self._ready.append(request)
            return
        if _past_limit(error):  # So this request was too much, and not the size of messages.
            self._message_bytes = _MESSAGE_BYTES
        member = request.member
        if request.action == Action.OPEN:
            self._end(member, error)
        if request.action == Action.CLOSE and getattr(error, "code", None) != StatusCode.NOT_FOUND:
            self._unclosed.append(Request(member, Action.CLOSE, running_future()))
        self._finish(request, error)

    def _end(self, member: Member, error: BaseException) -> None:
        member.error = error
        while member.backlog:
            self._finish(member.backlog.pop(), error)

    def _finish(self, request: Request, result: object) -> None:
        member, future, request.finished = request.member, request.future, True
        if member.backlog and member.error is None:
            self._ready.append(member.backlog.popleft())
        else:
            member.busy = False
        loop = None if isinstance(future, Future) else future.get_loop()
        outcome = None if request.action == Action.CLOSE else result
        self._deliveries.setdefault(loop, []).append((future, outcome))

    def _deliver(self) -> None:
        """Wakes each loop once."""
        while self._deliveries:
            loop, deliveries = self._deliveries.popitem()
            if loop is None:
                _complete(deliveries)
                continue
            with suppress(RuntimeError):  # The loop is closed.
                loop.call_soon_threadsafe(_complete, deliveries)


class Batchers:
    """A client's batchers that have sequences. Any thread may call it."""

    def __init__(self, connections: Connections) -> None:
        self._connections = connections
        self._lock = threading.Lock()
        self._newest = weakref.WeakValueDictionary[StreamSettings, Batcher]()

    def join(self, settings: StreamSettings) -> tuple[Batcher, Member]:
        self._connections.check_open()
        with self._lock:
            batcher = self._newest.get(settings)
            if batcher is None or batcher.members == _SEQUENCES_PER_STREAM:
                batcher = self._newest[settings] = Batcher(self._connections, settings)
            batcher.members += 1
            return batcher, Member(batcher.members)
