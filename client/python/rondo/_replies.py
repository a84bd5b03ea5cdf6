"""What the two passes give."""

from dataclasses import dataclass

from rondo._tensors import Array
from rondo.v1.rondo_pb2 import Execution


@dataclass(frozen=True)
class ForwardReply:
    y: Array  # For inputs by name, a dict of the outputs and the next states.
    hn: Array  # None for a graph model.
    cn: Array  # None but for an LSTM.
    execution: Execution
    tape: str | None  # None unless one was asked for, and the server had room.


@dataclass(frozen=True)
class BackwardReply:
    # "dx", "dh0", "dc0", and "grad." before the name of each weight, or of each input by name.
    gradients: dict[str, Array]
    execution: Execution
