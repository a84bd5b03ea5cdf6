"""NumPy arrays and PyTorch tensors, to and from Tensor messages. PyTorch is never imported here."""

import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from rondo.v1 import rondo_pb2

# A NumPy array, a PyTorch tensor, or nested lists. A reply is a tensor where its request's x is.
Array: TypeAlias = Any
Named: TypeAlias = Mapping[str, Array]

_LITTLE_ENDIAN = sys.byteorder == "little"
_BF16 = rondo_pb2.DATA_TYPE_BF16
_STORAGE: dict[rondo_pb2.DataType, np.dtype[Any]] = {
    rondo_pb2.DATA_TYPE_F16: np.dtype("<f2"),
    rondo_pb2.DATA_TYPE_F32: np.dtype("<f4"),
    rondo_pb2.DATA_TYPE_F64: np.dtype("<f8"),
    rondo_pb2.DATA_TYPE_I32: np.dtype("<i4"),
    rondo_pb2.DATA_TYPE_I64: np.dtype("<i8"),
    _BF16: np.dtype("<i2"),  # NumPy has none of its own, so these are the bits.
    rondo_pb2.DATA_TYPE_BOOL: np.dtype("?"),
    rondo_pb2.DATA_TYPE_U8: np.dtype("u1"),
    rondo_pb2.DATA_TYPE_I8: np.dtype("i1"),
    rondo_pb2.DATA_TYPE_I16: np.dtype("<i2"),
}
_Types: TypeAlias = dict[tuple[str, int], rondo_pb2.DataType]
# Those of tensors that go by a model's own names, and those of all others.
_ALL_TYPES: _Types = {
    (own.kind, own.itemsize): type_ for type_, own in _STORAGE.items() if type_ != _BF16
}
_TYPES: _Types = {
    key: type_ for key, type_ in _ALL_TYPES.items() if type_ <= rondo_pb2.DATA_TYPE_I64
}

# Those of a stream's x, which for a pipeline may be 16-bit samples.
_CHUNK_TYPES: _Types = _TYPES | {("i", 2): rondo_pb2.DATA_TYPE_I16}

_STORED_AS_IS = {_STORAGE[type_]: type_ for type_ in _TYPES.values()}
_CHUNKS_AS_IS = {_STORAGE[type_]: type_ for type_ in _CHUNK_TYPES.values()}

# A tensor's type, shape and bytes.
Raw: TypeAlias = tuple["rondo_pb2.DataType", tuple[int, ...], bytes]


# Gives the bytes of a reply's tensor in shared memory, for the caller to keep.
SharedReader: TypeAlias = Callable[[rondo_pb2.SharedBytes], Array]


def _is_tensor(array: Array) -> bool:
    return isinstance(array, getattr(sys.modules.get("torch"), "Tensor", ()))


def _read(name: str, array: Array, types: _Types) -> tuple[Array, rondo_pb2.DataType]:
    """A NumPy array that converts to the type's storage, and the type."""
    if _is_tensor(array):
        torch = sys.modules["torch"]
        tensor = array.detach().cpu().resolve_conj().resolve_neg()
        if tensor.dtype == torch.bfloat16:
            return tensor.view(torch.int16).numpy(), _BF16
        eight_bits = tensor.is_floating_point() and tensor.element_size() == 1
        array = (tensor.float() if eight_bits else tensor).numpy()
    array = np.asarray(array)
    if type_ := _STORED_AS_IS.get(array.dtype):
        return array, type_
    kind, name_of_type = array.dtype.kind, array.dtype.name
    if name_of_type == "bfloat16":  # From ml_dtypes, as JAX uses it.
        return array.view(np.int16), _BF16
    if (kind, array.itemsize) in types:
        return array, types[kind, array.itemsize]
    if kind in "iu":
        return array, rondo_pb2.DATA_TYPE_I64
    if name_of_type.startswith("float"):
        return array, rondo_pb2.DATA_TYPE_F32 if array.itemsize == 1 else rondo_pb2.DATA_TYPE_F64
    raise TypeError(f"{name} holds {array.dtype}; it needs floating-point numbers or integers")


def encode(name: str, array: Array, into: rondo_pb2.Tensor, *, by_name: bool = False) -> None:
    into.type, shape, into.data = raw(name, array, by_name=by_name)
    into.shape.extend(shape)


def raw(name: str, array: Array, *, by_name: bool = False) -> Raw:
    if type(array) is np.ndarray and (type_ := _STORED_AS_IS.get(array.dtype)):
        return type_, array.shape, array.tobytes()
    type_, shape, data = stored(name, array, by_name=by_name)
    return type_, shape, data.tobytes()


def raw_chunk(x: Array) -> Raw:
    if type(x) is np.ndarray and (type_ := _CHUNKS_AS_IS.get(x.dtype)):
        return type_, x.shape, x.tobytes()
    values, type_ = _read("x", x, _CHUNK_TYPES)
    return type_, values.shape, np.asarray(values, _STORAGE[type_]).tobytes()


def raw_named(name: str, array: Array) -> Raw:
    return raw(f'"{name}"', array, by_name=True)


def stored_values(tensor: rondo_pb2.Tensor) -> Array:
    """A read-only array in the type's storage."""
    return np.frombuffer(tensor.data, _STORAGE[tensor.type]).reshape(tuple(tensor.shape))


def size_of(tensor: rondo_pb2.Tensor) -> int:
    """In bytes, wherever those are."""
    return math.prod(tensor.shape) * _STORAGE[tensor.type].itemsize if tensor.type else 0


def allocate(shape: tuple[int, ...], dtype: Any, take: Callable[[int], Array]) -> Array:  # noqa: ANN401
    """An array or a tensor, by `dtype`, in bytes from `take`, unless that gives None."""
    torch: Any = sys.modules.get("torch")
    count = math.prod(shape) if min(shape, default=0) > 0 else 0
    if isinstance(dtype, getattr(torch, "dtype", ())):
        if (data := take(count * torch.empty(0, dtype=dtype, device="cpu").element_size())) is None:
            return torch.empty(shape, dtype=dtype, device="cpu")
        return torch.from_numpy(data).view(dtype).view(shape)
    dtype = np.dtype(dtype)
    if dtype.hasobject or (data := take(count * dtype.itemsize)) is None:
        return np.empty(shape, dtype)
    return data.view(dtype).reshape(shape)


def fill(message: object, **arrays: Array) -> None:
    """Sets the message's tensors of those names. None leaves one absent."""
    for name, array in arrays.items():
        if array is not None:
            encode(name, array, getattr(message, name))


def stored(
    name: str, array: Array, *, by_name: bool
) -> tuple["rondo_pb2.DataType", tuple[int, ...], memoryview]:
    """A tensor's type, shape and bytes. Those may be the array's own."""
    values, type_ = _read(name, array, _ALL_TYPES if by_name else _TYPES)
    dense = np.ascontiguousarray(values, _STORAGE[type_])
    return type_, values.shape, dense.reshape(-1).view(np.uint8).data


def layout(batch_first: bool | None) -> dict[str, Any]:
    """A request's fields for it. None states no layout."""
    if batch_first is None:
        return {}
    return {"batch_first": True} if batch_first else {"time_first": True}


def fill_named(into: Mapping[str, rondo_pb2.Tensor], arrays: Named | None) -> None:
    """Adds them to a message's map of tensors."""
    for name, array in (arrays or {}).items():
        encode(f'"{name}"', array, into[name], by_name=True)


def by_field(**arrays: Array) -> dict[str, Array]:
    """`x` and `dy` have other fields where they are dicts by the model's own names."""
    for name, field in (("x", "inputs"), ("dy", "output_gradients")):
        if isinstance(arrays.get(name), Mapping):
            arrays[field] = arrays.pop(name)
    return arrays


def fill_pass(message: object, **arrays: Array) -> None:
    """As `fill`, for the fields of `by_field`."""
    for field, given in by_field(**arrays).items():
        if isinstance(given, Mapping):
            fill_named(getattr(message, field), given)
        else:
            fill(message, **{field: given})


@dataclass(frozen=True)
class Decoder:
    """Gives replies the kind of an array: NumPy's, or PyTorch's on that array's device."""

    device: Any = None
    bfloat16: Any = None  # NumPy's type for it, where the caller has one.

    @staticmethod
    def like(array: Array) -> "Decoder":
        if type(array) is np.ndarray and array.dtype in _CHUNKS_AS_IS:
            return _NUMPY
        if isinstance(array, Mapping):
            return Decoder.like_any(array)
        if _is_tensor(array):
            return Decoder(device=array.device)
        dtype = getattr(array, "dtype", None)
        return Decoder(bfloat16=dtype if getattr(dtype, "name", "") == "bfloat16" else None)

    @staticmethod
    def like_any(arrays: Named) -> "Decoder":
        """PyTorch's kind where any of them has it."""
        decoders = map(Decoder.like, arrays.values())
        return next((own for own in decoders if own.device or own.bfloat16 is not None), Decoder())

    def decode_named(
        self, tensors: Mapping[str, rondo_pb2.Tensor], read: SharedReader | None = None
    ) -> dict[str, Array]:
        return {name: self.decode(tensors[name], read) for name in sorted(tensors)}

    def decode(self, tensor: rondo_pb2.Tensor, read: SharedReader | None = None) -> Array:
        """An array that is the caller's to write to, or None for an absent tensor."""
        if tensor.type == rondo_pb2.DATA_TYPE_UNSPECIFIED:
            return None
        if read is not None and tensor.shared.size:
            values = read(tensor.shared).view(_STORAGE[tensor.type])
            return self._adopt(tensor.type, values.reshape(tuple(tensor.shape)))
        return self.convert(tensor.type, stored_values(tensor))

    def convert(self, type_: "rondo_pb2.DataType", stored: Array) -> Array:
        """A copy of `stored_values`, or of some of them."""
        if self is _NUMPY and type_ != _BF16 and _LITTLE_ENDIAN:
            return stored.copy()
        return self._adopt(type_, stored.astype(stored.dtype.newbyteorder("=")))

    def _adopt(self, type_: "rondo_pb2.DataType", values: Array) -> Array:
        if self.device is not None:
            torch = sys.modules["torch"]
            own = torch.from_numpy(values)
            return (own.view(torch.bfloat16) if type_ == _BF16 else own).to(self.device)
        if type_ != _BF16:
            return values
        if self.bfloat16 is not None:
            return values.view(self.bfloat16)
        return (values.astype(np.int32) << 16).view(np.float32)


_NUMPY = Decoder()
