"""Fetches the snapshots that a request needs, where its own reply has no room for them."""

from rondo._errors import RondoError, from_message, is_past_limit
from rondo.v1 import rondo_pb2


class SnapshotFetch:
    """It asks for a few at a time, and adds them to the request's response. Not thread-safe."""

    def __init__(self, response: rondo_pb2.StreamResponse, ids: list[int]) -> None:
        self.response = response
        failed = {error.id for error in response.errors}
        self._ids = [id_ for id_ in ids if id_ not in failed]
        self._asked, self._most = 0, len(self._ids)

    @property
    def done(self) -> bool:
        return not self._ids

    def ask(self, most: int) -> rondo_pb2.StreamRequest:
        """For one at least."""
        self._asked = max(min(most, self._most, len(self._ids)), 1)
        return rondo_pb2.StreamRequest(exports=self._ids[-self._asked :])

    def take(self, response: rondo_pb2.StreamResponse) -> RondoError | None:
        """The answer to `ask`. Returns why the server gives no snapshot."""
        if response.HasField("refusal"):
            refusal = from_message(response.refusal)
            self._most = self._asked // 2
            return None if self._most > 0 and is_past_limit(refusal) else refusal
        if response.errors:
            return from_message(response.errors[0].error)
        self.response.snapshots.extend(response.snapshots)
        del self._ids[-self._asked :]
        return None
