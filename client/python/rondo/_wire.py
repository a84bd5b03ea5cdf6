"""Calls whose tensors go between arrays and gRPC's bytes with one copy.

Protobuf would copy each four times on its way out and three times on its way in, which takes longer
than the network does. So it gets all of a message but its tensors' data.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np
from google.protobuf.message import Message

from rondo._tensors import Array, stored
from rondo.v1.rondo_pb2 import DataType, SharedBytes, Tensor

_Pieces: TypeAlias = list[bytes | memoryview]

_LEAST_LARGE_BYTES = 64 << 10
_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}  # By wire type.
_KEY, _VALUE = 1, 2  # The fields of a map's entry.


@dataclass(eq=False)
class Part:
    """A request's tensor, and where it goes: in a field, or under a name in that field's map."""

    field: int
    name: str | None
    type: "DataType"
    shape: tuple[int, ...]
    data: memoryview

    @property
    def values(self) -> Array:
        return np.frombuffer(self.data, np.uint8)

    def serialized(self, shared: SharedBytes | None) -> _Pieces:
        head = Tensor(type=self.type, shape=self.shape, shared=shared)
        pieces: _Pieces = [head.SerializeToString()]
        if shared is None:
            pieces += _nest(Tensor.DATA_FIELD_NUMBER, [self.data])
        if self.name is not None:
            pieces = _nest(_KEY, [self.name.encode()]) + _nest(_VALUE, pieces)
        return _nest(self.field, pieces)


def parts_of(request: Message, tensors: Mapping[str, Array]) -> list[Part]:
    """By the request's fields. Each is an array, a dict of them for a map, or None."""
    parts = []
    for field, given in tensors.items():
        if given is None:
            continue
        own = request.DESCRIPTOR.fields_by_name[field]
        if own.message_type is Tensor.DESCRIPTOR:
            parts.append(Part(own.number, None, *stored(field, given, by_name=False)))
            continue
        for name, array in given.items():
            if not isinstance(name, str):
                raise TypeError(f"a tensor's name needs to be a string, not {name!r}")
            parts.append(Part(own.number, name, *stored(f'"{name}"', array, by_name=True)))
    return parts


@dataclass(frozen=True)
class Serialized:
    """A request, and the name of its type."""

    name: str
    payload: bytes

    @staticmethod
    def of(
        request: Message,
        parts: Iterable[Part] = (),
        shared: Mapping[Part, SharedBytes] | None = None,
    ) -> "Serialized":
        """With those tensors too. Those in `shared` go without their data."""
        pieces: _Pieces = [request.SerializeToString()]
        for part in parts:
            pieces += part.serialized(shared.get(part) if shared else None)
        return Serialized(request.DESCRIPTOR.name, b"".join(pieces))


def _varint(value: int) -> bytes:
    if value <= 127:
        return bytes([value])
    septets = [value >> shift & 127 | 128 for shift in range(0, value.bit_length() or 1, 7)]
    septets[-1] &= 127
    return bytes(septets)


def _nest(number: int, pieces: _Pieces) -> _Pieces:
    return [_varint(number << 3 | _DELIMITED) + _varint(sum(map(len, pieces))), *pieces]


def _read_varint(view: memoryview, at: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    value = shift = 0
    while True:
        value, shift, at = value | (view[at] & 127) << shift, shift + 7, at + 1
        if view[at - 1] <= 127:
            return value, at


def _fields(view: memoryview) -> Iterator[tuple[int, memoryview, memoryview]]:
    """Each one's number, its whole bytes, and those of its value."""
    end = 0
    while end < len(view):
        begin, (tag, at) = end, _read_varint(view, end)
        if tag & 7 == _DELIMITED:
            size, at = _read_varint(view, at)
            end = at + size
        else:
            end = _read_varint(view, at)[1] if tag & 7 == _VARINT else at + _FIXED_BYTES[tag & 7]
        yield tag >> 3, view[begin:end], view[at:end]


def _view_tensor(view: memoryview) -> SimpleNamespace:
    head, data = Tensor(), view[:0]
    for number, whole, value in _fields(view):
        if number == Tensor.DATA_FIELD_NUMBER:
            data = value
        else:
            head.MergeFromString(bytes(whole))
    return SimpleNamespace(type=head.type, shape=head.shape, data=data, shared=head.shared)


def _holds_named_tensors(entry: Any) -> bool:  # noqa: ANN401
    """Of a field's message type, which may be None."""
    is_map = entry is not None and entry.GetOptions().map_entry
    return is_map and entry.fields_by_number[_VALUE].message_type is Tensor.DESCRIPTOR


def read_response(kind: type[Message], payload: bytes) -> Any:  # noqa: ANN401
    """A large one with tensors becomes an object with its fields. Their data is not copied."""
    if len(payload) < _LEAST_LARGE_BYTES:
        return kind.FromString(payload)
    rest, known = kind(), kind.DESCRIPTOR.fields_by_number
    viewed: dict[str, Any] = {}
    for number, whole, value in _fields(memoryview(payload)):
        field = known.get(number)
        if field and field.message_type is Tensor.DESCRIPTOR:
            viewed[field.name] = _view_tensor(value)
        elif field and _holds_named_tensors(field.message_type):
            entry: Mapping[int, memoryview] = {own: part for own, _, part in _fields(value)}
            name = str(entry.get(_KEY, b""), "utf-8")
            viewed.setdefault(field.name, {})[name] = _view_tensor(entry[_VALUE])
        else:
            rest.MergeFromString(bytes(whole))
    if not viewed:
        return rest
    return SimpleNamespace(**{own.name: getattr(rest, own.name) for own in known.values()} | viewed)
