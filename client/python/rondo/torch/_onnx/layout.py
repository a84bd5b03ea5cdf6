"""Rules for operators that make, move and pick values."""
# ruff: noqa: ANN401

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from rondo.torch._capture.causes import Refusal
from rondo.torch._capture.graph import Size, Value

if TYPE_CHECKING:
    from rondo.torch._onnx.builder import Builder

_PAD_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def count(g: Builder, size: Size) -> str:
    return g.op("Range", g.typed(0), g.typed(size), g.typed(1))


def arange(g: Builder, x: Any, step: Any) -> str:
    dtype, steps = g.out.dtype, count(g, g.out.shape[0])
    steps = steps if dtype == torch.int64 else g.cast(steps, dtype)
    steps = steps if step == 1 else g.op("Mul", steps, g.typed(step, dtype))
    return steps if x == 0 else g.op("Add", steps, g.typed(x, dtype))


def slice_scatter(
    g: Builder, x: Value, src: Any, dim: int, start: Any, end: Any, step: Any = 1
) -> str:
    dim, start = dim % x.rank, start or 0
    if step == 1:
        after = [] if end is None else [g.slice(x, dim, end, None)]
        return g.op("Concat", g.slice(x, dim, 0, start), src, *after, axis=dim)
    places = g.slice(count(g, x.shape[dim]), 0, start, end, step)
    places = g.op("Expand", g.reshape(places, [-1, *[1] * (x.rank - dim - 1)]), src.shape)
    return g.op("ScatterElements", x, places, src, axis=dim)


def select_scatter(g: Builder, x: Value, src: Value, dim: int, index: Any) -> str:
    dim %= x.rank
    places = g.op("Expand", g.typed(index), [*x.shape[:dim], 1, *x.shape[dim + 1 :]])
    return g.op("ScatterElements", x, places, g.op("Unsqueeze", src, [dim]), axis=dim)


def index(g: Builder, x: Value, axes: list[int], indices: list[Value], place: int) -> str:
    if len(axes) == 1:
        return g.op("Gather", x, g.typed(indices[0]), axis=axes[0])
    moved = g.op("Transpose", x, perm=axes + [axis for axis in range(x.rank) if axis not in axes])
    where = g.op("Concat", *(g.op("Unsqueeze", g.typed(one), [-1]) for one in indices), axis=-1)
    picked, own = g.op("GatherND", moved, where), indices[0].rank
    order = [*range(own, own + place), *range(own), *range(own + place, g.out.rank)]
    return g.op("Transpose", picked, perm=order) if place else picked


def scatter(
    g: Builder,
    x: Value,
    dim: int,
    index: Value,
    src: Any = None,
    value: Any = None,
    reduce: Any = None,
) -> str:
    if src is None:
        src = g.full(index.shape, value, x.dtype)
    elif src.shape != index.shape:
        src = g.op("Slice", src, [0] * src.rank, index.shape)
    reduction = {None: "none", "add": "add", "multiply": "mul"}[reduce]
    return g.op("ScatterElements", x, g.typed(index), src, axis=dim, reduction=reduction)


def pad(g: Builder, x: Value, pads: list[Size], mode: str, value: Any) -> str:
    fill = g.typed(value, x.dtype) if mode == "constant" and value else None
    return g.op("Pad", x, pads, fill, mode=_PAD_MODES[mode])


def flip(g: Builder, x: Value, dims: list[int]) -> str:
    return g.op("Slice", x, [-1] * len(dims), [-(1 << 62)] * len(dims), dims, [-1] * len(dims))


def embedding(g: Builder, x: Value, weight: Value, padding: int | None) -> str:
    rows = g.op("Gather", weight, g.typed(x))
    if padding is None:
        return rows
    is_padding = g.op("Unsqueeze", g.op("Equal", g.typed(x), g.typed(padding)), [-1])
    return g.op("Where", is_padding, g.op("Detach", rows), rows)


def repeat(g: Builder, x: Value, repeats: list[Size]) -> str:
    return g.op("Tile", g.reshape(x, [*[1] * (len(repeats) - x.rank), *x.shape]), repeats)


def nonzero(g: Builder, x: Value) -> str:
    if not x.rank:
        raise Refusal("it indexes with a mask of no dimensions")
    return g.op("Transpose", g.op("NonZero", x), perm=[1, 0])


RULES: dict[str, Callable[..., Any]] = {
    **{one.__name__: one for one in (arange, slice_scatter, select_scatter, index, scatter, pad)},
    **{one.__name__: one for one in (flip, embedding, repeat, nonzero)},
    "full": lambda g, fill: g.full(g.out.shape, fill, g.out.dtype),
    "reshape": lambda g, x: g.name(x) if x.shape == g.out.shape else g.reshape(x, g.out.shape),
    "permute": lambda g, x, dims: g.op("Transpose", x, perm=dims),
    "squeeze": lambda g, x, dims: g.op("Squeeze", x, dims),
    "unsqueeze": lambda g, x, dim: g.op("Unsqueeze", x, [dim]),
    "expand": lambda g, x: g.op("Expand", x, g.out.shape),
    "select": lambda g, x, dim, index: g.op("Gather", x, g.typed(index), axis=dim),
    "slice": lambda g, x, dim, start, end, step: g.slice(x, dim, start, end, step),
    "cat": lambda g, x, dim: g.op("Concat", *(g.typed(one, g.out.dtype) for one in x), axis=dim),
    "index_select": lambda g, x, dim, index: g.op("Gather", x, g.typed(index), axis=dim),
    "gather": lambda g, x, dim, index: g.op("GatherElements", x, g.typed(index), axis=dim),
    "scatter_add": lambda g, **args: scatter(g, **args, reduce="add"),
    "index_put": lambda g, x, where, values, accumulate: g.op(
        "ScatterND", x, g.typed(where), values, reduction="add" if accumulate else "none"
    ),
    "tril": lambda g, x, diagonal: g.op("Trilu", x, g.typed(diagonal), upper=0),
    "triu": lambda g, x, diagonal: g.op("Trilu", x, g.typed(diagonal), upper=1),
}
