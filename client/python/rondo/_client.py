"""Calls a Rondo server. Tensors are named and shaped as proto/rondo/v1/rondo.proto says."""

import operator
import re
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, Literal, TypeAlias, TypeVar

from google.protobuf.message import Message
from grpc import StatusCode

from rondo import _environment, _sequence
from rondo._audio import with_rate
from rondo._batcher import Batchers, StreamSettings
from rondo._block_pool import LARGE_BYTES, BlockPool
from rondo._connections import Connection, Connections, Tls, UnaryCall, is_forked
from rondo._errors import RondoError
from rondo._operations import Awaiting, Blocking, Plan, operation
from rondo._reconnecting_call import ReconnectingCall
from rondo._replay_log import ReplayLog
from rondo._replies import BackwardReply, ForwardReply
from rondo._stream import AsyncStream, Stream
from rondo._tensor_call import ReplySizes, TensorCall
from rondo._tensors import Array, Decoder, Named, SharedReader, allocate, by_field, layout
from rondo._trainer import AsyncTrainer, Trainer
from rondo.v1 import rondo_pb2, training_pb2
from rondo.v1.rondo_pb2 import ModelInfo

StreamT = TypeVar("StreamT", Stream, AsyncStream)
TrainerT = TypeVar("TrainerT", Trainer, AsyncTrainer)
SequenceT = TypeVar("SequenceT", _sequence.Sequence, _sequence.AsyncSequence)
# Makes a call on that connection, with that timeout.
_Attempt: TypeAlias = Callable[[Connection, float | None], Plan[Any]]


def _plain(request: Message) -> _Attempt:
    def attempt(connection: Connection, timeout: float | None) -> Plan[Any]:
        return (yield UnaryCall(connection, request, timeout))

    return attempt


def _check_snapshots(steps: int, size: int) -> None:
    if min(steps, size) < 1:
        raise ValueError("snapshot_steps and snapshot_bytes need to be 1 at least")


def _names(given: str | Iterable[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(given)


def _version_of(main: ModelInfo, version: str) -> ModelInfo:
    served = {str(info.version): info for info in (main, *main.other_versions)}
    if version in served:
        return served[version]
    raise RondoError(
        StatusCode.NOT_FOUND,
        f'version "{version}" of model "{main.name}" is not served here; the server has '
        + ", ".join(served),
    )


class _Client(Generic[StreamT, TrainerT, SequenceT]):
    _stream: type[StreamT]
    _trainer: type[TrainerT]
    _own_sequence: type[SequenceT]

    def __init__(
        self,
        address: str | Sequence[str] | None = None,
        *,
        timeout: float | None = None,
        token: str | None = None,
        tls: Tls | None = None,
        shared_memory: bool = True,
    ) -> None:
        """`address` is HOST:PORT or unix:PATH, or several. A host may stand for many replicas.

        `timeout` is in seconds, for each call but a stream. `token` is sent as a bearer token,
        which only `tls` keeps private. Where `address`, `token` or `tls` is left out, it comes from
        the environment, as for the `rondo` command.

        Streams and large tensors go through shared memory where the server is on this host and
        allows that, unless `shared_memory` is false.
        """
        self._connections = Connections(
            _environment.address() if address is None else address,
            _environment.token() if token is None else token,
            tls or _environment.tls(),
            shared_memory,
        )
        self._blocks, self._reply_sizes = BlockPool(self._connections.links), ReplySizes()
        self._timeout = timeout
        self._batchers = Batchers(self._connections)

    def __deepcopy__(self, _: object) -> "_Client[StreamT, TrainerT, SequenceT]":
        """Copies of a module that holds a client share it."""
        return self

    def empty(self, shape: int | Iterable[int], dtype: Any = "float32") -> Array:  # noqa: ANN401
        """An input to fill: a tensor for one of PyTorch's types, and otherwise a NumPy array.

        It lies in shared memory where it can, and then it or a contiguous view is sent with no
        copy. So do not change it during a call that takes it.
        """

        def take(size: int) -> Array:
            connections = self._connections
            if size < LARGE_BYTES or is_forked():
                return None
            shares = any(map(connections.links.may_reach, connections.addresses))
            return self._blocks.take_input(size) if shares else None

        sizes = shape if isinstance(shape, Iterable) else [shape]
        return allocate(tuple(map(operator.index, sizes)), dtype, take)

    @operation
    def forward(
        self,
        model: str,
        x: Array,
        *,
        lengths: Array = None,
        h0: Array = None,
        c0: Array = None,
        batch_first: bool | None = None,
        keep_tape: bool = False,
    ) -> Plan[ForwardReply]:
        """x is [steps, batch, inputs], or token ids [steps, batch], unless `batch_first`.

        A model that is known to be batch-first needs `batch_first` to be given, as True or False.
        Where x is a dict, this is `infer` with the next states too, and perhaps a tape.
        """
        if isinstance(x, Mapping):
            if any(one is not None for one in (lengths, h0, c0, batch_first)):
                raise ValueError("inputs by name take no lengths, h0, c0 or batch_first")
            named = rondo_pb2.InferRequest(model=model, keep_tape=keep_tape, next_states=True)
            inferred, read = yield from self._call_with(named, inputs=x)
            outputs = Decoder.like_any(x).decode_named(inferred.outputs, read)
            return ForwardReply(outputs, None, None, inferred.execution, inferred.tape or None)
        request = rondo_pb2.ForwardRequest(model=model, keep_tape=keep_tape, **layout(batch_first))
        response, read = yield from self._call_with(request, x=x, lengths=lengths, h0=h0, c0=c0)
        decoder = Decoder.like(x)
        y, hn, cn = (decoder.decode(own, read) for own in (response.y, response.hn, response.cn))
        return ForwardReply(y, hn, cn, response.execution, response.tape or None)

    @operation
    def backward(
        self,
        model: str,
        x: Array = None,
        *,
        lengths: Array = None,
        h0: Array = None,
        c0: Array = None,
        batch_first: bool | None = None,
        tape: str | None = None,
        dy: Array = None,
        dhn: Array = None,
        dcn: Array = None,
        gradients: str | Iterable[str] | None = None,
    ) -> Plan[BackwardReply]:
        """Takes the inputs of `forward`, or its tape. Returns the `gradients` named, or all.

        `x` and `dy` may be dicts, by the model's own names.
        """
        wanted = None if gradients is None else _names(gradients)
        if wanted == []:
            raise ValueError("gradients is empty; name some, or leave it out for all")
        stated = {} if tape and not batch_first else layout(batch_first)  # A tape has its own.
        request = rondo_pb2.BackwardRequest(model=model, tape=tape, gradients=wanted, **stated)
        tensors = by_field(x=x, lengths=lengths, h0=h0, c0=c0, dy=dy, dhn=dhn, dcn=dcn)
        response, read = yield from self._call_with(request, **tensors)
        decoder = Decoder.like(next((one for one in (x, dy, dhn, dcn) if one is not None), None))
        return BackwardReply(decoder.decode_named(response.gradients, read), response.execution)

    @operation
    def infer(self, model: str, inputs: Named) -> Plan[dict[str, Array]]:
        """One call of any model, with tensors under its own names and in its own shapes.

        A pipeline takes a whole recording as "audio", and perhaps its "sample_rate".
        """
        if not isinstance(inputs, Mapping):
            raise TypeError("inputs needs to be a dict from the model's input names to tensors")
        request = rondo_pb2.InferRequest(model=model)
        response, read = yield from self._call_with(request, inputs=inputs)
        return Decoder.like_any(inputs).decode_named(response.outputs, read)

    def stream(
        self,
        model: str,
        *,
        snapshot_steps: int = 1024,
        snapshot_bytes: int = 256 << 10,
        resume_timeout: float = 60,
    ) -> StreamT:
        """It connects at its first request.

        A sequence's snapshot is fetched after that many steps or bytes of input, which is what the
        stream keeps to replay. A snapshot that is N times 256 KiB waits for N times the bytes.
        Requests wait `resume_timeout` seconds for any replica, after theirs has gone.
        """
        _check_snapshots(snapshot_steps, snapshot_bytes)
        log = ReplayLog(snapshot_steps, snapshot_bytes)
        return self._stream(ReconnectingCall(self._connections, model, log, resume_timeout))

    def sequence(
        self,
        model: str,
        *,
        h0: Array = None,
        c0: Array = None,
        inputs: Named | None = None,
        sample_rate: int | None = None,
        snapshot: rondo_pb2.Snapshot | None = None,
        snapshot_steps: int = 1024,
        snapshot_bytes: int = 256 << 10,
        resume_timeout: float = 60,
    ) -> SequenceT:
        """One caller's own sequence. Feeds of many that are pending together share a message.

        It begins from `h0` and `c0` [layers, 1, hidden], from held inputs and first states by name
        in `inputs`, or from a `snapshot`. A pipeline's may state its `sample_rate`. Where it cannot
        open, its `with` or its first request raises the reason.
        The other arguments are those of `stream`.
        """
        _check_snapshots(snapshot_steps, snapshot_bytes)
        inputs = with_rate(inputs, sample_rate, 1)
        settings = StreamSettings(model, snapshot_steps, snapshot_bytes, resume_timeout)
        batcher, member = self._batchers.join(settings)
        return self._own_sequence(batcher, _sequence.open_request(member, h0, c0, inputs, snapshot))

    @operation
    def models(self) -> Plan[dict[str, ModelInfo]]:
        """Every model that the server found, by name. A refused one has its `refusal`."""
        response = yield from self._call(rondo_pb2.ListModelsRequest())
        return {info.name: info for info in response.models}

    @operation
    def model(self, name: str) -> Plan[ModelInfo]:
        """Of the main or the named version. Fails with the reason where that is not served."""
        response: rondo_pb2.ListModelsResponse = yield from self._call(
            rondo_pb2.ListModelsRequest()
        )
        numbered = re.fullmatch("([^/]*)/([0-9]+)", name)
        name, version = numbered.groups() if numbered else (name, "")
        listed = {info.name: info for info in response.models}
        if name not in listed:
            message = f'there is no model "{name}"; the server has {", ".join(listed) or "none"}'
            raise RondoError(StatusCode.NOT_FOUND, message)
        if refusal := listed[name].refusal:
            raise RondoError(
                StatusCode.FAILED_PRECONDITION, f'model "{name}" is refused: {refusal}'
            )
        return _version_of(listed[name], version) if version else listed[name]

    @operation
    def explain(
        self, model: str, *, streams: int = 1, shapes: Mapping[str, Iterable[int]] | None = None
    ) -> Plan[str]:
        """The model's graph and kernels, timed for so many streams. `shapes` fixes open sizes."""
        request = rondo_pb2.ExplainRequest(model=model, streams=streams)
        for name, shape in (shapes or {}).items():
            request.inputs.add(name=name, shape=shape)
        response: rondo_pb2.ExplainResponse = yield from self._call(request)
        return response.text

    @operation
    def reload(self) -> Plan[list[str]]:
        """Has one server read its folder of models now. Returns why any files are not served."""
        response = yield from self._call(rondo_pb2.ReloadRequest())
        return list(response.problems)

    @operation
    def create_trainer(
        self,
        model: str,
        optimizer: training_pb2.Optimizer,
        *,
        frozen: str | Iterable[str] = (),
        precision: Literal["f32", "f16", "bf16"] | None = None,
        seed: int = 0,
    ) -> Plan[TrainerT]:
        """It begins with the weights of the main version, or of the named one.

        `frozen` names tensors or modules. Its dropout follows from `seed`.
        """
        request = training_pb2.CreateTrainerRequest(
            model=model, optimizer=optimizer, frozen=_names(frozen), precision=precision, seed=seed
        )
        return (yield from self._create_trainer(request))

    @operation
    def resume_trainer(self, model: str, checkpoint: str) -> Plan[TrainerT]:
        """A new trainer that goes on from the checkpoint, with its settings."""
        request = training_pb2.CreateTrainerRequest(model=model, checkpoint=checkpoint)
        return (yield from self._create_trainer(request))

    @operation
    def trainers(self) -> Plan[list[TrainerT]]:
        """Those that live on one host of each address."""
        found: list[TrainerT] = []
        for address in self._connections.addresses:
            connection = self._connections.for_trainer(address)
            response = yield UnaryCall(
                connection, training_pb2.ListTrainersRequest(), self._timeout
            )
            found += [self._adopt(connection, info) for info in response.trainers]
        return found

    def _create_trainer(self, request: training_pb2.CreateTrainerRequest) -> Plan[TrainerT]:
        response, connection = yield from self._call_any(
            _plain(request), self._connections.for_trainer
        )
        return self._adopt(connection, response.trainer)

    def _adopt(self, connection: Connection, info: training_pb2.TrainerInfo) -> TrainerT:
        return self._trainer(self._connections, connection, info, self._timeout)

    def _call(self, request: Message) -> Plan[Any]:
        return (yield from self._call_any(_plain(request), self._connections.for_call))[0]

    def _call_with(self, request: Message, **tensors: Array) -> Plan[tuple[Any, SharedReader]]:
        """The response, and what reads its tensors in shared memory."""
        call = TensorCall(
            self._connections.links, self._blocks, self._reply_sizes, request, tensors
        )
        response, _ = yield from self._call_any(call.attempt, self._connections.for_call)
        return response, call.reply_bytes

    def _close(self) -> None:
        self._connections.close()
        self._blocks.close()

    def _call_any(
        self, attempt: _Attempt, connect: Callable[[], Connection]
    ) -> Plan[tuple[Any, Connection]]:
        """A call that finds no server tries each other address.

        gRPC cancels a call that reaches a server just as it leaves, and that address may have
        other hosts. A connection that has lost its server waits before it looks again, so a new one
        may find that the server is back.
        """
        began, untried = time.monotonic(), len(self._connections.addresses)
        while True:
            connection, untried = connect(), untried - 1
            left = None if self._timeout is None else self._timeout - (time.monotonic() - began)
            try:
                response = yield from attempt(connection, left)
            except RondoError as error:
                dropped = error.code == StatusCode.CANCELLED and not self._connections.closed
                if not dropped and error.code != StatusCode.UNAVAILABLE:
                    raise
                self._connections.avoid(connection)
                stale = connection.has_answered and "last error" in error.message
                if untried + (dropped or stale) <= 0:
                    raise
            else:
                connection.has_answered = True
                return response, connection


class Client(_Client[Stream, Trainer, _sequence.Sequence], Blocking):
    """Any number of threads may share one. It connects on first use, and again after a failure.

    It takes NumPy arrays and PyTorch tensors, and replies in the kind and float type of `x`. A
    failed call raises `RondoError`. A model is named as "speech", or as "speech/2" for one version.
    """

    _stream, _trainer, _own_sequence = Stream, Trainer, _sequence.Sequence

    def close(self) -> None:
        """Cancels its calls and streams. Its trainers stay on the server."""
        self._close()

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(_Client[AsyncStream, AsyncTrainer, _sequence.AsyncSequence], Awaiting):
    """`Client` for asyncio: every method but `stream`, `sequence` and `empty` is a coroutine."""

    _stream, _trainer, _own_sequence = AsyncStream, AsyncTrainer, _sequence.AsyncSequence

    async def close(self) -> None:
        self._close()

    async def __aenter__(self) -> "AsyncClient":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
