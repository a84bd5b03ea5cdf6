"""The messages that make sequences again on a new call."""

from collections.abc import Iterator
from dataclasses import dataclass

from rondo._steps import Kind, Run, unpack
from rondo.v1 import rondo_pb2

RESTORATION_BYTES = 1 << 20
# What a sequence counts as in a message, at least.
_SEQUENCE_BYTES = 1024


@dataclass
class ReplySize:
    """Foresees the bytes of a replayed chunk's outputs."""

    most_for_step: int = 1
    # A pipeline's outputs come in bursts, so it has their sums.
    audio_sent: int = 0
    audio_received: int = 0

    def of(self, steps: int, sent: int) -> int:
        return steps * self.most_for_step + sent * self.audio_received // max(self.audio_sent, 1)


class _Message:
    def __init__(self) -> None:
        self.request = rondo_pb2.StreamRequest()
        self.runs: list[Run] = []
        self.bytes = 0

    def finish(self) -> rondo_pb2.StreamRequest:
        if self.runs:
            steps = sum(run.steps for run in self.runs)
            data = b"".join(run.data for run in self.runs)
            unpack(self.runs[0].kind, steps, data, self.request.chunks)
        return self.request


class RestorationBuilder:
    """Each message has `message_bytes` at most with its reply, unless it is one snapshot or step.

    Fewer bytes also mean fewer sequences and steps.
    """

    def __init__(self, message_bytes: int, reply_size: ReplySize) -> None:
        self._message_bytes, self._reply_size = message_bytes, reply_size
        # A message has one turn of each sequence at most, one version and one kind of step.
        self._groups: dict[tuple[int, str, Kind], list[_Message]] = {}

    def add(self, id_: int, snapshot: rondo_pb2.Snapshot, journal: list[Run]) -> None:
        size, position = snapshot.ByteSize(), snapshot.position
        pieces = [piece for run in journal for piece in self._cut(run)]
        if not pieces or size + self._bytes_of(pieces[0]) > self._message_bytes:
            pieces.insert(0, Run(()))
        for turn, piece in enumerate(pieces):
            key = turn, snapshot.model_hash, piece.kind
            message = self._message_with_room(key, self._bytes_of(piece) + size * (turn == 0))
            if turn == 0:
                message.request.imports.add(id=id_, snapshot=snapshot)
            if piece.steps > 0:
                message.request.chunks.ids.append(id_)
                message.request.chunks.positions.append(position)
                message.request.chunks.lengths.append(piece.steps)
                message.runs.append(piece)
                position += piece.steps

    def finish(self) -> list[rondo_pb2.StreamRequest]:
        in_order = sorted(self._groups, key=lambda key: key[0])
        return [message.finish() for key in in_order for message in self._groups[key]]

    def _bytes_of(self, run: Run) -> int:
        return len(run.data) + self._reply_size.of(run.steps, len(run.data))

    def _cut(self, run: Run) -> Iterator[Run]:
        """Into runs that each fit a message."""
        size = len(run.data) // run.steps
        most = max(self._message_bytes * run.steps // self._bytes_of(run), 1)
        for first in range(0, run.steps, most):
            steps = min(most, run.steps - first)
            yield Run(run.kind, steps, run.data[first * size : (first + steps) * size])

    def _message_with_room(self, key: tuple[int, str, Kind], size: int) -> _Message:
        group, size = self._groups.setdefault(key, []), max(size, _SEQUENCE_BYTES)
        if not group or group[-1].bytes + size > self._message_bytes:
            group.append(_Message())
        group[-1].bytes += size
        return group[-1]
