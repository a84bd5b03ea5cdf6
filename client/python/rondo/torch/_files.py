"""Writes files into a folder that a server may be watching."""

import json
import os
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from rondo._tensors import fill_named
from rondo.v1 import rondo_pb2


def safetensors(
    weights: Mapping[str, Tensor], metadata: Mapping[str, str] | None = None
) -> list[bytes]:
    """The parts of a safetensors file."""
    header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    parts, end = [], 0
    # The widest first, so that each is aligned.
    for name, weight in sorted(weights.items(), key=lambda item: -item[1].element_size()):
        tensor = rondo_pb2.Tensor()
        fill_named({name: tensor}, {name: weight})
        parts.append(tensor.data)
        first, end = end, end + len(parts[-1])
        dtype = rondo_pb2.DataType.Name(tensor.type).removeprefix("DATA_TYPE_")
        header[name] = {"dtype": dtype, "shape": tensor.shape[:], "data_offsets": [first, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return [len(text).to_bytes(8, "little"), text, *parts]


def replace(path: Path, parts: Iterable[bytes]) -> None:
    """Whole or not at all. The server passes over hidden files."""
    draft = path.with_name(f".{uuid.uuid4().hex}")
    try:
        with draft.open("xb") as file:
            file.writelines(parts)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
