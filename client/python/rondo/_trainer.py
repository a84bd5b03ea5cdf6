"""A private copy of a model's weights, which trains on the server."""

import threading
import time
from dataclasses import dataclass
from typing import Any, Literal

from google.protobuf.message import Message
from grpc import StatusCode

from rondo._connections import Connection, Connections, UnaryCall
from rondo._errors import RondoError
from rondo._operations import Awaiting, Blocking, Pause, Plan, operation
from rondo._tensors import Array, Decoder, fill, layout
from rondo.v1 import training_pb2
from rondo.v1.rondo_pb2 import Execution

_LOSSES = {
    None: training_pb2.LOSS_UNSPECIFIED,
    "mse": training_pb2.LOSS_MEAN_SQUARED_ERROR,
    "cross_entropy": training_pb2.LOSS_CROSS_ENTROPY,
}
# After these, nobody knows whether the server acted.
_UNANSWERED = (StatusCode.UNAVAILABLE, StatusCode.DEADLINE_EXCEEDED, StatusCode.CANCELLED)


@dataclass(frozen=True)
class StepReply:
    step: int
    loss: float | None  # Before the update.
    gradient_norm: float  # Before clipping.
    skipped: bool  # The loss or a gradient was not finite, so the weights stay as they were.
    execution: Execution


class _Trainer:
    def __init__(
        self,
        connections: Connections,
        connection: Connection,
        info: training_pb2.TrainerInfo,
        timeout: float | None,
    ) -> None:
        self.info = info
        self.retry_timeout = 10.0  # For how many seconds a call without an answer is sent again.
        self._connections, self._connection, self._timeout = connections, connection, timeout
        self._stepping = threading.Lock()
        self._unanswered: training_pb2.StepRequest | None = None

    @property
    def steps(self) -> int:
        """How many it has taken, the skipped ones too."""
        return self.info.steps

    @operation
    def step(
        self,
        x: Array,
        targets: Array = None,
        *,
        loss: Literal["mse", "cross_entropy"] | None = None,
        lengths: Array = None,
        h0: Array = None,
        c0: Array = None,
        batch_first: bool | None = None,
        carry_state: bool = False,
        dy: Array = None,
        dhn: Array = None,
        dcn: Array = None,
        learning_rate: float | None = None,
    ) -> Plan[StepReply]:
        """One update, from `targets` and a `loss`, or from the gradients at the outputs.

        A step that was sent is applied once. Where this call ends without an answer, the next one
        sends that step again first, and if it has the same arguments, returns that step's reply.
        """
        if loss not in _LOSSES:
            raise ValueError(f'the loss is {loss!r}; there are "mse" and "cross_entropy"')
        if (loss is None) != (targets is None):
            raise ValueError('targets and a loss, "mse" or "cross_entropy", need each other')
        request = training_pb2.StepRequest(
            trainer=self.info.id,
            carry_state=carry_state,
            loss=_LOSSES[loss],
            learning_rate=learning_rate,
            **layout(batch_first),
        )
        fill(request, x=x, lengths=lengths, h0=h0, c0=c0, targets=targets, dy=dy, dhn=dhn, dcn=dcn)
        # Two at once would get one number.
        if not self._stepping.acquire(blocking=False):
            raise RuntimeError("a trainer takes one step at a time; wait for the last one's reply")
        try:
            request.step = self.steps + 1
            if self._unanswered is not None and self._unanswered != request:
                yield from self._take(self._unanswered)
                request.step = self.steps + 1
            return (yield from self._take(request))
        finally:
            self._stepping.release()

    @operation
    def weights(self) -> Plan[dict[str, Array]]:
        """NumPy arrays in f32, by their names in the model's file."""
        response = yield from self._insist(training_pb2.GetWeightsRequest(trainer=self.info.id))
        return {name: Decoder().decode(response.weights[name]) for name in sorted(response.weights)}

    @operation
    def save_checkpoint(self, name: str) -> Plan[int]:
        """Writes a checkpoint on the server, and returns how many steps it holds."""
        request = training_pb2.SaveCheckpointRequest(trainer=self.info.id, name=name)
        response: training_pb2.SaveCheckpointResponse = yield from self._insist(request)
        return response.steps

    @operation
    def publish(self, *, force: bool = False) -> Plan[int]:
        """Makes the weights the model's next version, and returns its number once it is served.

        Where someone else has added a version since this trainer began, it needs `force`.
        """
        request = training_pb2.PublishRequest(trainer=self.info.id, force=force)
        response: training_pb2.PublishResponse = yield from self._call(request)
        return response.model_version

    @operation
    def delete(self) -> Plan[None]:
        yield from self._call(training_pb2.DeleteTrainerRequest(trainer=self.info.id))

    def _leave(self, *, failing: bool) -> Plan[None]:
        try:
            yield from self._call(training_pb2.DeleteTrainerRequest(trainer=self.info.id))
        except RondoError as error:
            if not failing and error.code != StatusCode.NOT_FOUND:
                raise

    def _take(self, request: training_pb2.StepRequest) -> Plan[StepReply]:
        self._unanswered = request
        try:
            response: training_pb2.StepResponse = yield from self._insist(request)
        except RondoError as error:
            if error.code not in _UNANSWERED:
                self._unanswered = None
            raise
        self._unanswered, self.info.steps = None, response.step
        loss = response.loss if response.HasField("loss") else None
        return StepReply(
            response.step, loss, response.gradient_norm, response.skipped, response.execution
        )

    def _call(self, request: Message) -> Plan[Any]:
        self._connections.check_open()
        try:
            return (yield UnaryCall(self._connection, request, self._timeout))
        except RondoError as error:
            if error.code == StatusCode.UNAVAILABLE:  # The old channel would back off for seconds.
                self._connection = self._connections.for_trainer(self._connection.address)
            raise

    def _insist(self, request: Message) -> Plan[Any]:
        """For a request that does no harm when it arrives twice."""
        failures, first_failure = 0, 0.0
        while True:
            try:
                return (yield from self._call(request))
            except RondoError as error:
                failures, first_failure = failures + 1, first_failure or time.monotonic()
                late = time.monotonic() - first_failure >= self.retry_timeout
                if late or error.code not in _UNANSWERED:
                    raise
            yield Pause.after(failures)


class Trainer(_Trainer, Blocking):
    """It lives in one server until it is deleted, as at the end of its `with` block."""

    def __enter__(self) -> "Trainer":
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self._run(self._leave(failing=failure is not None))


class AsyncTrainer(_Trainer, Awaiting):
    """`Trainer` for asyncio."""

    async def __aenter__(self) -> "AsyncTrainer":
        return self

    async def __aexit__(self, failure: type[BaseException] | None, *_: object) -> None:
        await self._run(self._leave(failing=failure is not None))
