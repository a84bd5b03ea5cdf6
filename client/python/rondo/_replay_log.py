"""What a client must remember of its sequences to make them again on another server."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain

import grpc

from rondo._errors import RondoError, from_message
from rondo._steps import Kind, pack, step_bytes, unpack
from rondo.v1 import rondo_pb2

# A message of a restoration ends once it has this much.
_RESTORATION_BYTES = 1 << 20
_RESTORATION_SEQUENCES = 1024
_PHASES = 1024  # Of the limit on bytes.


@dataclass(slots=True)
class _Run:
    kind: Kind
    steps: int = 0
    data: bytearray = field(default_factory=bytearray)


@dataclass(slots=True)
class _Track:
    # As settled. The journal has the steps since the snapshot.
    snapshot: rondo_pb2.Snapshot | None = None  # Absent unless the sequence is open.
    journal: list[_Run] = field(default_factory=list)
    position: int = 0
    lost: RondoError | None = None

    # As planned.
    last_request: int = 0
    next_position: int = 0
    steps_unsaved: int = 0
    bytes_unsaved: int = 0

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

    def plan(self, request: rondo_pb2.StreamRequest) -> None:
        """Gives the chunks their positions, and appends the exports that are due."""
        self._planned += 1
        for id_ in request.opens.ids:
            self._begin(id_, 0)
        for given in request.imports:
            self._begin(given.id, min(given.snapshot.position, 1 << 62))
        for id_, parent in zip(request.forks.ids, request.forks.parents, strict=True):
            self._begin(id_, self._touch(parent).next_position)
        # A first snapshot ties a sequence to its version of the model. One that follows a reset
        # leaves no reset to replay.
        due = [*request.opens.ids, *request.forks.ids, *request.resets]
        chunks, positions, lengths = request.chunks, [], request.chunks.lengths[:]
        size = step_bytes(chunks, sum(lengths))
        for id_, length in zip(chunks.ids[:], lengths, strict=True):
            track = self._touch(id_)
            positions.append(track.next_position)
            track.next_position += length
            track.steps_unsaved += length
            track.bytes_unsaved += length * size
            if (
                track.steps_unsaved >= self._snapshot_steps
                or track.bytes_unsaved >= self._snapshot_bytes
            ):
                due.append(id_)
                track.steps_unsaved = track.bytes_unsaved = 0
        if positions:
            chunks.positions.extend(positions)
        request.exports.extend(set(due).difference(request.exports))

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
        self._record(request.chunks, errors)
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

    def restoration(self) -> list[rondo_pb2.StreamRequest]:
        """The messages that bring a new call to where the settled requests left off."""
        # A message has one version of the model, one kind of step, and one run of each sequence.
        groups: dict[tuple[int, str, Kind | None], list[_Restoring]] = {}
        for id_, track in self._tracks.items():
            if (snapshot := track.snapshot) is None:
                continue
            position = snapshot.position
            runs: list[_Run | None] = [*track.journal] or [None]
            for index, run in enumerate(runs):
                key = index, snapshot.model_hash, run.kind if run else None
                group = groups.setdefault(key, [])
                if not group or group[-1].is_full():
                    group.append(_Restoring())
                group[-1].add(id_, snapshot if index == 0 else None, run, position)
                position += run.steps if run else 0
        in_order = sorted(groups, key=lambda key: key[0])
        return [part.message() for key in in_order for part in groups[key]]

    def lose(self, id_: int, cause: RondoError) -> None:
        """Gives up a sequence that no server takes. Its next requests fail with that error."""
        track = self._tracks[id_]
        track.snapshot, track.journal = None, []
        track.lost = RondoError(cause.code, f"sequence {id_} could not resume: {cause}")

    def _touch(self, id_: int) -> _Track:
        track = self._tracks.get(id_) or self._tracks.setdefault(id_, _Track())
        # Only now is it known which of the earlier chunks ran.
        if track.last_request <= self._settled:
            track.next_position = track.position
        track.last_request = self._planned
        return track

    def _begin(self, id_: int, position: int) -> None:
        track = self._touch(id_)
        track.next_position = position
        # Sequences that begin together should not all want their snapshots together.
        track.steps_unsaved = id_ % self._snapshot_steps
        track.bytes_unsaved = self._snapshot_bytes // _PHASES * (id_ % _PHASES)

    def _record(self, chunks: rondo_pb2.Chunks, errors: dict[int, RondoError]) -> None:
        lengths = chunks.lengths[:]
        if (steps := sum(lengths)) == 0:
            return
        kind, data = pack(chunks, steps)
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
                journal.append(run := _Run(kind))
            run.steps += length
            run.data += data[first:end]

    def _forget(self, ids: Iterable[int]) -> None:
        """Unless it is open, or a planned request has it."""
        for id_ in ids:
            track = self._tracks.get(id_)
            if track is not None and track.snapshot is None and track.last_request <= self._settled:
                del self._tracks[id_]


class _Restoring:
    """A message of a restoration, while it grows."""

    def __init__(self) -> None:
        self._request = rondo_pb2.StreamRequest()
        self._runs: list[_Run] = []
        self._bytes = 0

    def is_full(self) -> bool:
        return self._bytes >= _RESTORATION_BYTES

    def add(
        self, id_: int, snapshot: rondo_pb2.Snapshot | None, run: _Run | None, position: int
    ) -> None:
        size = 0
        if snapshot is not None:
            self._request.imports.add(id=id_, snapshot=snapshot)
            size += snapshot.ByteSize()
        if run is not None:
            self._request.chunks.ids.append(id_)
            self._request.chunks.positions.append(position)
            self._request.chunks.lengths.append(run.steps)
            self._runs.append(run)
            size += len(run.data)
        self._bytes += max(size, _RESTORATION_BYTES // _RESTORATION_SEQUENCES)

    def message(self) -> rondo_pb2.StreamRequest:
        if self._runs:
            steps = sum(run.steps for run in self._runs)
            data = b"".join(run.data for run in self._runs)
            unpack(self._runs[0].kind, steps, data, self._request.chunks)
        return self._request
