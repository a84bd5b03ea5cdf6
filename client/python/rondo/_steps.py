"""A message's chunks as plain bytes, step after step, which is how a replay log keeps them."""

from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np

from rondo.v1 import rondo_pb2


class Part(NamedTuple):
    """One tensor's share of a step."""

    name: str | None  # None for x.
    type: "rondo_pb2.DataType"
    shape: tuple[int, ...]
    bytes: int


# What the steps of one message have in common.
Kind: TypeAlias = tuple[Part, ...]


@dataclass(slots=True)
class Run:
    """Steps of one kind, each with its parts side by side."""

    kind: Kind
    steps: int = 0
    data: bytearray = field(default_factory=bytearray)


def _tensors(chunks: rondo_pb2.Chunks) -> list[tuple[str | None, rondo_pb2.Tensor]]:
    if not chunks.HasField("named"):
        return [(None, chunks.x)]
    return [(name, chunks.named.inputs[name]) for name in sorted(chunks.named.inputs)]


def step_bytes(chunks: rondo_pb2.Chunks, steps: int) -> int:
    return sum(len(tensor.data) for _, tensor in _tensors(chunks)) // max(steps, 1)


def pack(chunks: rondo_pb2.Chunks, steps: int) -> tuple[Kind, bytes]:
    """There is one step at least. Each step's parts lie side by side."""
    parts, columns = [], []
    for name, tensor in _tensors(chunks):
        columns.append(data := tensor.data)
        first, *rest = tensor.shape
        parts.append(Part(name, tensor.type, (first // steps, *rest), len(data) // steps))
    if steps == 1 or len(columns) < 2:
        return tuple(parts), b"".join(columns)
    tables = [np.frombuffer(data, np.uint8).reshape(steps, len(data) // steps) for data in columns]
    return tuple(parts), np.concatenate(tables, axis=1).tobytes()


def unpack(kind: Kind, steps: int, data: bytes, into: rondo_pb2.Chunks) -> None:
    table = np.frombuffer(data, np.uint8).reshape(steps, len(data) // steps)
    if all(part.name is not None for part in kind):
        into.named.SetInParent()
    first = 0
    for part in kind:
        tensor = into.x if part.name is None else into.named.inputs[part.name]
        tensor.type, tensor.data = part.type, table[:, first : first + part.bytes].tobytes()
        tensor.shape.extend([part.shape[0] * steps, *part.shape[1:]])
        first += part.bytes
