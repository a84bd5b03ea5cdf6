"""What a client must remember of its sequences to make them again on another server."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain

import grpc

from rondo._audio import ChunkForm, is_of_pipeline
from rondo._errors import RondoError, from_message
from rondo._restoration import RESTORATION_BYTES, ReplySize, RestorationBuilder
from rondo._steps import Kind, Run, pack, step_bytes
from rondo.v1 import rondo_pb2

# A larger snapshot takes so many times more bytes of input to fall due.
_USUAL_SNAPSHOT_BYTES = 256 << 10
_PHASES = 1024  # Of the limit on bytes.
_MOST_KINDS = 1024


@dataclass(slots=True)
class _Track:
    # As settled. The journal has the steps since the snapshot.
    snapshot: rondo_pb2.Snapshot | None = None  # Absent unless the sequence is open.
    journal: list[Run] = field(default_factory=list)
    position: int = 0
    lost: RondoError | None = None

    # As planned.
    last_request: int = 0
    next_position: int = 0
    steps_unsaved: int = 0
    bytes_unsaved: int = 0
    form: ChunkForm | None = None

    def rebase(self, latest: rondo_pb2.Snapshot) -> None:
        # A part of a message keeps the whole of it alive.
        self.snapshot = rondo_pb2.Snapshot()
        self.snapshot.CopyFrom(latest)
        self.journal, self.position, self.lost = [], latest.position, None


class ReplayLog:
    """Each request is planned, and later settled or dropped, in the same order. Not thread-safe."""

    def __init__(self, snapshot_steps: int, snapshot_bytes: int) -> None:
        self._snapshot_steps, self._snapshot_bytes = snapshot_steps, snapshot_bytes
        self._tracks: dict[int, _Track] = {}
        self._kinds: dict[Kind, Kind] = {}
        self._planned = self._settled = 0  # Requests.
        self._state_bytes = 0  # The most that the server has sent for a snapshot.
        self._reply_size = ReplySize()
        self._is_pipeline: bool | None = None  # By the latest snapshot.

    def measure(self, response: rondo_pb2.StreamResponse) -> None:
        """Learns the size of snapshots from any response."""
        if response.snapshots:
            self._state_bytes = max(self._state_bytes, response.snapshots[0].ByteSize())
            self._learn_kind(response.snapshots[0].snapshot)

    def is_pipeline(self, id_: int) -> bool | None:
        """Whether that sequence is a pipeline's. None until any sequence has had a snapshot."""
        track = self._tracks.get(id_)
        if track is None or track.snapshot is None:
            return self._is_pipeline
        return is_of_pipeline(track.snapshot)

    def form(self, id_: int) -> ChunkForm:
        track = self._tracks.get(id_)
        return (track and track.form) or ChunkForm()

    def ignore_steps(self) -> None:
        """Only bytes then make a snapshot due. With a frame, a step may be a single value."""
        self._snapshot_steps = 1 << 62

    def snapshots_within(self, size: int) -> int:
        """How many take no more bytes than that. One, until one has been measured."""
        return size // self._state_bytes if self._state_bytes else 1

    def plan(self, request: rondo_pb2.StreamRequest, form: ChunkForm | None = None) -> None:
        """Gives the chunks their positions, and appends the exports that are due."""
        self._planned += 1
        for id_ in request.opens.ids:
            self._begin(id_, 0)
        for given in request.imports:
            self._begin(given.id, min(given.snapshot.position, 1 << 62))
        for id_, parent in zip(request.forks.ids, request.forks.parents, strict=True):
            self._begin(id_, self._touch(parent).next_position, self._tracks[parent].form)
        # A first snapshot ties a sequence to its version of the model. One that follows a reset
        # leaves no reset to replay.
        due = [*request.opens.ids, *request.forks.ids, *request.resets]
        chunks, positions, lengths = request.chunks, [], request.chunks.lengths[:]
        size = step_bytes(chunks, sum(lengths))
        most_bytes = self._snapshot_bytes * max(self._state_bytes / _USUAL_SNAPSHOT_BYTES, 1)
        for id_, length in zip(chunks.ids[:], lengths, strict=True):
            track = self._touch(id_)
            positions.append(track.next_position)
            track.form = form or track.form
            track.next_position += length
            track.steps_unsaved += length
            track.bytes_unsaved += length * size
            if track.steps_unsaved >= self._snapshot_steps or track.bytes_unsaved >= most_bytes:
                due.append(id_)
                track.steps_unsaved = track.bytes_unsaved = 0
        if positions:
            chunks.positions.extend(positions)
        request.exports.extend(set(due).difference(request.exports, request.closes))

    def settle(
        self, request: rondo_pb2.StreamRequest, response: rondo_pb2.StreamResponse
    ) -> dict[int, RondoError]:
        """For a request that was not refused as a whole. Returns its sequences' errors."""
        self._settled += 1
        errors = {failed.id: from_message(failed.error) for failed in response.errors}
        for id_, error in errors.items():
            if error.code == grpc.StatusCode.NOT_FOUND and id_ in self._tracks:
                track = self._tracks[id_]
                track.snapshot, errors[id_] = None, track.lost or error
        for given in request.imports:
            if given.id not in errors:
                self._tracks[given.id].rebase(given.snapshot)
                self._learn_kind(given.snapshot)
        self._record(request.chunks, response, errors)
        for taken in response.snapshots:
            self._tracks[taken.id].rebase(taken.snapshot)
        for id_ in request.closes:
            if id_ not in errors:
                self._tracks[id_].snapshot = None
        self._forget(chain(errors, request.closes, request.forks.parents))
        return errors

    def drop(self, request: rondo_pb2.StreamRequest) -> None:
        """For a request that has changed nothing."""
        self._settled += 1
        self._forget(given.id for given in request.imports)
        forks = request.forks
        self._forget(chain(request.opens.ids, forks.ids, forks.parents, request.chunks.ids))

    def take_handover(self, response: rondo_pb2.StreamResponse) -> None:
        for taken in response.snapshots:
            track = self._tracks.get(taken.id)
            # A server that leaves in the middle of a restoration is behind.
            if track is not None and track.position == taken.snapshot.position:
                track.rebase(taken.snapshot)

    def restoration(self, message_bytes: int = RESTORATION_BYTES) -> list[rondo_pb2.StreamRequest]:
        """The messages that bring a new call to where the settled requests left off."""
        builder = RestorationBuilder(message_bytes, self._reply_size)
        for id_, track in self._tracks.items():
            if track.snapshot is not None:
                builder.add(id_, track.snapshot, track.journal)
        return builder.finish()

    def lose(self, id_: int, cause: RondoError) -> None:
        """Gives up a sequence that no server takes. Its next requests fail with that error."""
        track = self._tracks[id_]
        track.snapshot, track.journal = None, []
        track.lost = RondoError(cause.code, f"sequence {id_} could not resume: {cause}")

    def _learn_kind(self, snapshot: rondo_pb2.Snapshot) -> None:
        self._is_pipeline = is_of_pipeline(snapshot)
        if self._is_pipeline:
            self.ignore_steps()

    def _touch(self, id_: int) -> _Track:
        track = self._tracks.get(id_) or self._tracks.setdefault(id_, _Track())
        # Only now is it known which of the earlier chunks ran.
        if track.last_request <= self._settled:
            track.next_position = track.position
        track.last_request = self._planned
        return track

    def _begin(self, id_: int, position: int, form: ChunkForm | None = None) -> None:
        track = self._touch(id_)
        track.next_position, track.form = position, form
        # Sequences that begin together should not all want their snapshots together.
        track.steps_unsaved = id_ % self._snapshot_steps
        track.bytes_unsaved = self._snapshot_bytes // _PHASES * (id_ % _PHASES)

    def _record(
        self,
        chunks: rondo_pb2.Chunks,
        response: rondo_pb2.StreamResponse,
        errors: dict[int, RondoError],
    ) -> None:
        lengths = chunks.lengths[:]
        if (steps := sum(lengths)) == 0:
            return
        size = sum(len(tensor.data) for tensor in (response.y, *response.outputs.values()))
        kind, data = pack(chunks, steps)
        if self._is_pipeline:
            self._reply_size.audio_sent += len(data)
            self._reply_size.audio_received += size
        else:
            self._reply_size.most_for_step = max(self._reply_size.most_for_step, size // steps)
        if len(self._kinds) >= _MOST_KINDS:
            self._kinds.clear()
        # This loop takes most of a large message's time, so equal kinds are one object.
        kind, tracks = self._kinds.setdefault(kind, kind), self._tracks
        size, end = len(data) // steps, 0
        for id_, length in zip(chunks.ids[:], lengths, strict=True):
            first, end = end, end + length * size
            if length == 0 or id_ in errors:
                continue
            track = tracks[id_]
            track.position += length
            journal = track.journal
            if not journal or (run := journal[-1]).kind is not kind:
                journal.append(run := Run(kind))
            run.steps += length
            run.data += data[first:end]

    def _forget(self, ids: Iterable[int]) -> None:
        """Unless it is open, or a planned request has it."""
        for id_ in ids:
            track = self._tracks.get(id_)
            if track is not None and track.snapshot is None and track.last_request <= self._settled:
                del self._tracks[id_]
