"""A private copy of a model's weights, which trains on the server."""

import importlib
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from google.protobuf.message import Message
from grpc import StatusCode

from rondo._connections import Connection, Connections, UnaryCall
from rondo._errors import RondoError
from rondo._operations import Awaiting, Blocking, Pause, Plan, operation
from rondo._replies import ForwardReply
from rondo._tensors import Array, Decoder, fill_pass, layout
from rondo.v1 import training_pb2
from rondo.v1.rondo_pb2 import Execution

_LOSSES = {
    None: training_pb2.LOSS_UNSPECIFIED,
    "mse": training_pb2.LOSS_MEAN_SQUARED_ERROR,
    "cross_entropy": training_pb2.LOSS_CROSS_ENTROPY,
    "l1": training_pb2.LOSS_MEAN_ABSOLUTE_ERROR,
    "huber": training_pb2.LOSS_HUBER,
    "quantile": training_pb2.LOSS_QUANTILE,
    "binary_cross_entropy": training_pb2.LOSS_BINARY_CROSS_ENTROPY,
    "binary_cross_entropy_with_logits": training_pb2.LOSS_BINARY_CROSS_ENTROPY_WITH_LOGITS,
    "output": training_pb2.LOSS_OUTPUT,
}
# After these, nobody knows whether the server acted.
_UNANSWERED = (StatusCode.UNAVAILABLE, StatusCode.DEADLINE_EXCEEDED, StatusCode.CANCELLED)
# These may refuse a retry before the trainer sees it, and so say nothing of an earlier try.
_TURNED_AWAY = (
    StatusCode.RESOURCE_EXHAUSTED,
    StatusCode.UNAUTHENTICATED,
    StatusCode.PERMISSION_DENIED,
)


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
        self._lost = False  # Whether a try of that step may have been applied.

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
        loss: str | None = None,
        output: str | None = None,
        quantiles: Iterable[float] = (),
        delta: float | None = None,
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

        `x` and `dy` may be dicts, by the model's own names. `output` names the one that the loss is
        of. `quantiles` are for the loss "quantile", and `delta` for "huber".

        A step that was sent is applied once. Where this call ends without an answer, the next one
        sends that step again first, and if it has the same arguments, returns that step's reply.
        """
        losses = ", ".join(f'"{name}"' for name in _LOSSES if name)
        if loss not in _LOSSES:
            raise ValueError(f"the loss is {loss!r}; there are {losses}")
        if (loss in (None, "output")) != (targets is None):
            raise ValueError(f'targets and a loss need each other, but for "output" of {losses}')
        request = training_pb2.StepRequest(
            trainer=self.info.id,
            carry_state=carry_state,
            loss=_LOSSES[loss],
            learning_rate=learning_rate,
            output=output,
            quantiles=map(float, quantiles),
            huber_delta=delta,
            **layout(batch_first),
        )
        fill_pass(
            request, x=x, lengths=lengths, h0=h0, c0=c0, targets=targets, dy=dy, dhn=dhn, dcn=dcn
        )
        with self._one_at_a_time():
            request.step = self.steps + 1
            if self._unanswered is not None and self._unanswered != request:
                yield from self._take(self._unanswered)
                request.step = self.steps + 1
            return (yield from self._take(request))

    @operation
    def forward(
        self,
        x: Array,
        *,
        lengths: Array = None,
        h0: Array = None,
        c0: Array = None,
        batch_first: bool | None = None,
        carry_state: bool = False,
        training: bool = False,
    ) -> Plan[ForwardReply]:
        """As the client's, with this trainer's weights and in f32. It changes nothing.

        With `training`, it computes as the next step will, with that step's dropout.
        """
        request = training_pb2.EvaluateRequest(
            trainer=self.info.id, carry_state=carry_state, training=training, **layout(batch_first)
        )
        fill_pass(request, x=x, lengths=lengths, h0=h0, c0=c0)
        if training and self._unanswered is not None:
            with self._one_at_a_time():
                yield from self._take(self._unanswered)
        response: training_pb2.EvaluateResponse = yield from self._insist(request)
        outputs = Decoder.like(x).decode_named(response.outputs)
        if isinstance(x, Mapping):
            return ForwardReply(outputs, None, None, response.execution, None)
        y = outputs.get("y", next(iter(outputs.values())) if len(outputs) == 1 else outputs)
        return ForwardReply(y, outputs.get("hn"), outputs.get("cn"), response.execution, None)

    @operation
    def weights(self) -> Plan[dict[str, Array]]:
        """NumPy arrays in f32, by their names in the model's file."""
        return (yield from self._weights(Decoder()))

    @operation
    def state_dict(self) -> Plan[dict[str, Array]]:
        """The same as PyTorch tensors, for a module's `load_state_dict`."""
        return (yield from self._weights(Decoder(importlib.import_module("torch").device("cpu"))))

    @operation
    def save_checkpoint(self, name: str) -> Plan[int]:
        """Writes a checkpoint on the server, and returns how many steps it holds."""
        request = training_pb2.SaveCheckpointRequest(trainer=self.info.id, name=name)
        response: training_pb2.SaveCheckpointResponse = yield from self._insist(request)
        return response.steps

    @operation
    def publish(self, *, force: bool = False) -> Plan[int]:
        """Makes the weights the model's next version, and returns its number once it is served.

        Where the config's "versions" leaves that number out, it is only written.

        Where someone else has added a version since this trainer began, it needs `force`.
        """
        request = training_pb2.PublishRequest(trainer=self.info.id, force=force)
        response: training_pb2.PublishResponse = yield from self._call(request)
        return response.model_version

    @operation
    def delete(self) -> Plan[None]:
        yield from self._call(training_pb2.DeleteTrainerRequest(trainer=self.info.id))

    @contextmanager
    def _one_at_a_time(self) -> Iterator[None]:
        """Two steps at once would get one number."""
        if not self._stepping.acquire(blocking=False):
            raise RuntimeError("a trainer takes one step at a time; wait for the last one's reply")
        try:
            yield
        finally:
            self._stepping.release()

    def _weights(self, decoder: Decoder) -> Plan[dict[str, Array]]:
        response = yield from self._insist(training_pb2.GetWeightsRequest(trainer=self.info.id))
        return decoder.decode_named(response.weights)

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
            if error.code not in _UNANSWERED and not (self._lost and error.code in _TURNED_AWAY):
                self._unanswered, self._lost = None, False
            raise
        self._unanswered, self._lost, self.info.steps = None, False, response.step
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
                self._lost |= request is self._unanswered and error.code in _UNANSWERED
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
