"""What a pipeline's sequences need that others do not: 16-bit samples, a rate and a flush."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rondo._tensors import Array, Decoder, Named, stored_values
from rondo.v1 import rondo_pb2

_SAMPLE_TYPES = {
    rondo_pb2.DATA_TYPE_I16,
    rondo_pb2.DATA_TYPE_F16,
    rondo_pb2.DATA_TYPE_BF16,
    rondo_pb2.DATA_TYPE_F32,
    rondo_pb2.DATA_TYPE_F64,
}


def may_be_audio(name: str | None, type_: "rondo_pb2.DataType") -> bool:
    """Of a chunk's tensor, whose name is None for x."""
    return type_ in _SAMPLE_TYPES and (name is None or name == "audio")


def refuse_stereo(shape: Sequence[int]) -> None:
    """Of one chunk of a pipeline. As rows of mono samples, it would give nonsense."""
    if len(shape) == 2 and min(shape) == 2 < max(shape):
        raise ValueError(
            f"x has shape {list(shape)}, as two channels do; a pipeline takes mono as [samples], "
            "so mix them, or give each a sequence"
        )


class ChunkForm(NamedTuple):
    """How a sequence was last fed, which is how its tail is given."""

    name: str | None = None
    type: "rondo_pb2.DataType" = rondo_pb2.DATA_TYPE_F32
    decoder: Decoder = Decoder()

    @staticmethod
    def of(chunks: rondo_pb2.Chunks, decoder: Decoder) -> "ChunkForm | None":
        """None where they cannot be audio."""
        name = "audio" if "audio" in chunks.named.inputs else None
        type_ = (chunks.x if name is None else chunks.named.inputs[name]).type
        return ChunkForm(name, type_, decoder) if may_be_audio(name, type_) else None


def is_of_pipeline(snapshot: rondo_pb2.Snapshot) -> bool:
    return snapshot.format == 3


def with_rate(inputs: Named | None, sample_rate: Array, sequences: int) -> Named | None:
    """First inputs with the rate: one for all the sequences, or one for each."""
    if sample_rate is None:
        return inputs
    rates = np.asarray(sample_rate)
    if rates.dtype.kind not in "iu":
        raise TypeError(f"sample_rate is {sample_rate!r}; it needs to be an integer, in hertz")
    if rates.shape not in ((), (sequences,)):
        raise ValueError(f"sample_rate needs one integer, or {sequences}: one for each sequence")
    if "sample_rate" in (inputs or {}):
        raise ValueError("sample_rate is among the inputs too; give it once")
    return {**(inputs or {}), "sample_rate": np.full(sequences, rates, np.int64)}


def add_flush(request: rondo_pb2.StreamRequest, form: ChunkForm) -> None:
    """Gives each sequence that it closes a chunk with no samples, whose outputs are its tail."""
    chunks, ids = request.chunks, list(dict.fromkeys(request.closes))
    chunks.ids.extend(ids)
    chunks.lengths.extend([0 if form.name is None else 1] * len(ids))
    samples = chunks.x if form.name is None else chunks.named.inputs[form.name]
    samples.type = form.type
    samples.shape.append(0)


def widen_token_ids(x: rondo_pb2.Tensor) -> None:
    """Only a pipeline takes an x in 16 bits."""
    x.data, x.type = stored_values(x).astype("<i8").tobytes(), rondo_pb2.DATA_TYPE_I64
