"""What a failed call raises."""

import grpc

from rondo.v1 import rondo_pb2

_CODES = {code.value[0]: code for code in grpc.StatusCode}


class RondoError(Exception):
    """The server refused a call, or gave no answer. `code` is gRPC's, and `message` the cause."""

    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return self.message


class TooLargeError(RondoError):
    """gRPC ended the call, because a message was past the server's limit."""


def is_busy(error: RondoError) -> bool:
    """Whether the same message may succeed later."""
    told = "retry later" in error.message
    return is_shed(error) or (error.code == grpc.StatusCode.RESOURCE_EXHAUSTED and told)


def is_shed(error: RondoError) -> bool:
    """Whether the server's gRPC ended the call, as it does once its buffers are full."""
    return "RST_STREAM with error code 11" in error.message


def is_past_limit(error: RondoError) -> bool:
    """Whether a smaller message may succeed."""
    return error.code == grpc.StatusCode.RESOURCE_EXHAUSTED and not is_busy(error)


def from_message(error: rondo_pb2.Error) -> RondoError:
    return RondoError(_CODES.get(error.code, grpc.StatusCode.UNKNOWN), error.message)


def from_status(code: grpc.StatusCode, message: str, address: str) -> RondoError:
    """gRPC itself words some errors, and leaves out what a user needs."""
    if code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
        # Which is all that a client hears of a handshake that the server refuses.
        if "last error" in message and "Socket closed" in message:
            message += "; it may need TLS, or a client's certificate"
        return RondoError(code, f'no answer from the server at "{address}": {message}')
    if code == grpc.StatusCode.RESOURCE_EXHAUSTED and "larger than max" in message:
        return TooLargeError(
            code, f"the request is past the server's --max-message-bytes: {message}"
        )
    return RondoError(code, message)
