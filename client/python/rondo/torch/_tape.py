"""The two passes of one call of a served model."""

from dataclasses import dataclass
from typing import Any

from grpc import StatusCode

from rondo._client import Client
from rondo._errors import RondoError
from rondo._replies import ForwardReply


@dataclass
class Tape:
    client: Client
    model: str
    _kept: str | None = None
    _model_hash: str = ""
    _version: int = 0

    def forward(self, **request: Any) -> ForwardReply:  # noqa: ANN401
        reply = self.client.forward(self.model, **request)
        self._kept, self._model_hash = reply.tape, reply.execution.model_hash
        self._version = reply.execution.model_version
        return reply

    def backward(self, inputs: dict[str, Any], request: dict[str, Any]) -> dict[str, Any]:
        """The gradients. It sends the inputs again where the server has no tape."""
        kept, self._kept = self._kept, None  # It serves once.
        if kept is not None:
            try:
                return self.client.backward(self.model, tape=kept, **request).gradients
            except RondoError as error:
                if error.code not in (StatusCode.NOT_FOUND, StatusCode.UNAVAILABLE):
                    raise
        name = self.model.partition("/")[0]
        try:
            reply = self.client.backward(f"{name}/{self._version}", **inputs, **request)
        except RondoError as error:
            if error.code != StatusCode.NOT_FOUND:
                raise
            # Another number may have the same weights.
            reply = self.client.backward(name, **inputs, **request)
        if reply.execution.model_hash != self._model_hash:
            message = f'model "{self.model}" changed between the passes; run the forward pass again'
            raise RondoError(StatusCode.ABORTED, message)
        return reply.gradients
