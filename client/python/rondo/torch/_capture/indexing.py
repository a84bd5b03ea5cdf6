"""Operators that pick or replace elements by tensors of indices."""
# ruff: noqa: ANN401

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rondo.torch._capture.layout import axis_of, clone, fitted, require, same, shape_with, slice_
from rondo.torch._capture.recorder import Recorder


def _is_every_index(r: Recorder, index: Tensor, size: Any) -> bool:
    node = r.value(index).node
    if node is not None and node.op == "sort":
        bool(index.shape[-1] == size)  # The guard ties the two sizes, where they are equal.
    counts = node is not None and node.op == "arange" and node.args == {"x": 0, "step": 1}
    return counts and same(r, index.shape, [size])


def index_select(r: Recorder, x: Tensor, dim: int, index: Tensor) -> Tensor:
    dim = axis_of(x, dim)
    if _is_every_index(r, index, x.shape[dim]):
        return clone(r, x)
    args = {"x": x, "dim": dim, "index": index.reshape(-1) if index.dim() == 0 else index}
    return r.emit("index_select", args, (shape_with(x, dim, index.numel()), x.dtype))[0]


def gather(r: Recorder, x: Tensor, dim: int, index: Tensor) -> Tensor:
    dim = axis_of(x, dim)
    pairs = zip(shape_with(index, dim), shape_with(x, dim), strict=True)
    require(
        all(own == size or own < size for own, size in pairs), "the index is larger than the input"
    )
    return r.emit("gather", {"x": x, "dim": dim, "index": index}, (index.shape, x.dtype))[0]


def _positions(indices: Sequence[Tensor | None]) -> list[Tensor | None]:
    """With each mask as the positions where it holds."""
    masks = (torch.bool, torch.uint8)
    return [
        part
        for one in indices
        for part in (one.nonzero().unbind(1) if one is not None and one.dtype in masks else [one])
    ]


def _picked_shape(x: Tensor, indices: Sequence[Tensor | None]) -> tuple[list[int], list[Any], int]:
    """The axes that are indexed, the shape that the indices have together, and where that goes."""
    axes = [axis for axis, one in enumerate(indices) if one is not None]
    shape = torch.broadcast_shapes(*(one.shape for one in indices if one is not None))
    return axes, list(shape), axes[0] if axes[-1] - axes[0] < len(axes) else 0


def index(r: Recorder, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    indices = _positions(indices)
    axes, shape, place = _picked_shape(x, indices)
    given = [one for one in indices if one is not None]
    if len(given) == 1 and _is_every_index(r, given[0], x.shape[axes[0]]):
        return clone(r, x)
    rest = [size for axis, size in enumerate(x.shape) if axis not in axes]
    given = [one if same(r, one.shape, shape) else one.expand(shape) for one in given]
    args = {"x": x, "axes": axes, "indices": given, "place": place}
    return r.emit("index", args, ([*rest[:place], *shape, *rest[place:]], x.dtype))[0]


def index_put(
    r: Recorder, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool
) -> Tensor:
    given = [one for one in indices if one is not None]
    if len(given) == 1 and given[0].dtype == torch.bool and same(r, values.numel(), 1):
        after = x.dim() - given[0].dim() - [one is None for one in indices].index(False)
        mask, value = given[0].reshape(*given[0].shape, *[1] * after), values.reshape(())
        return torch.where(mask, x + value if accumulate else value.to(x.dtype), x)
    indices = _positions(indices)
    axes, shape, place = _picked_shape(x, indices)
    others = [axis for axis in range(x.dim()) if axis not in axes]
    rest = [x.shape[axis] for axis in others]
    values = fitted(values, [*rest[:place], *shape, *rest[place:]]).to(x.dtype)
    values = values.movedim([*range(place, place + len(shape))], [*range(len(shape))])
    where = torch.stack([one.expand(shape) for one in indices if one is not None], -1)
    moved = x.permute(axes + others)
    args = {"x": moved, "where": where, "values": values, "accumulate": accumulate}
    result = r.emit("index_put", args, (moved.shape, x.dtype))[0]
    return result.permute([(axes + others).index(axis) for axis in range(x.dim())])


def unfold(r: Recorder, x: Tensor, dimension: int, size: int, step: int) -> Tensor:
    dim = axis_of(x, dimension)
    require(x.shape[dim] >= size, f"a window of {size} exceeds the size {x.shape[dim]}")
    span = (x.shape[dim] - size) // step * step + 1
    if isinstance(size, int) and size <= 32:
        return torch.stack(
            [slice_(r, x.narrow(dim, at, span), dim, 0, None, step) for at in range(size)], -1
        )
    where = torch.arange(0, span, step).unsqueeze(1) + torch.arange(size)
    return index(r, x, [*[None] * dim, where]).movedim(dim + 1, -1)


def roll(r: Recorder, x: Tensor, shifts: Sequence[Any], dims: Sequence[int]) -> Tensor:
    if not dims:
        return roll(r, x.flatten(), shifts, [0]).reshape(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        x = x.index_select(dim, (torch.arange(x.shape[dim]) - shift) % x.shape[dim])
    return x


def _diagonal(r: Recorder, x: Tensor, offset: int, dim1: int, dim2: int) -> Tensor:
    x, row, column = x.movedim((dim1, dim2), (-2, -1)), max(-offset, 0), max(offset, 0)
    places = torch.arange(torch.sym_min(x.shape[-2] - row, x.shape[-1] - column))
    return index(r, x, [*[None] * (x.dim() - 2), places + row, places + column])


OPERATORS: dict[str, Callable[..., Any]] = {
    **{one.__name__: one for one in (index_select, gather, index, index_put, unfold, roll)},
    "_unsafe_index": index,
    "diagonal": _diagonal,
}
