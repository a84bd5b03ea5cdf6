"""Operators that make or move values. Their shapes are worked out here, with the fewest guards.

Each takes the recorder and its schema's arguments, and may leave the work by NotImplemented.
"""
# ruff: noqa: ANN401

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rondo.torch._capture.causes import Refusal
from rondo.torch._capture.recorder import Recorder


def axis_of(x: Tensor, dim: int, extra: int = 0) -> int:
    rank = max(x.dim() + extra, 1)
    if not -rank <= dim < rank:
        raise IndexError(f"dimension {dim} is out of range for {rank} dimensions")
    return dim % rank


def same(r: Recorder, one: Any, other: Any) -> bool:
    """Whether those sizes or shapes are equal at every size."""
    return bool(r.plain(one) == r.plain(other))


def require(condition: Any, message: str) -> None:
    if not condition:
        raise RuntimeError(message)


def _with(x: Tensor, dim: int, *sizes: Any) -> list[Any]:
    return [*x.shape[:dim], *sizes, *x.shape[dim + 1 :]]


def view(r: Recorder, x: Tensor, size: Sequence[Any] | None = None, dtype: object = None) -> Tensor:
    if size is None:
        raise Refusal.here(f"it views a tensor's bits as {dtype}")
    shape, total = list(size), math.prod(x.shape)
    for place, one in enumerate(shape):
        if isinstance(one, int) and one == -1:
            shape[place] = total // math.prod(shape[:place] + shape[place + 1 :])
    require(math.prod(shape) == total, f"shape {size} is invalid for an input of shape {x.shape}")
    return r.view("reshape", x, shape)


def reshape(r: Recorder, x: Tensor, shape: Sequence[Any]) -> Tensor:
    result = view(r, x, shape)
    r.slot(result).may_be_copy = not r.slot(x).dense
    return result


def contiguous(r: Recorder, x: Tensor) -> Tensor:
    slot = r.slot(x)
    if slot.dense:
        return x
    if slot.view is not None and slot.view.op == "permute" and slot.base and slot.base.dense:
        result = clone(r, x)
    else:
        result = reshape(r, x, x.shape)
    r.slot(result).dense = True
    return result


def clone(r: Recorder, x: Tensor) -> Tensor:
    value = r.value(x)
    result = r.tensor(value if torch.is_grad_enabled() else r.detached(value))
    r.slot(result).dense = r.slot(x).dense
    return result


def flatten(r: Recorder, x: Tensor, start_dim: int, end_dim: int) -> Tensor:
    first, end = axis_of(x, start_dim), axis_of(x, end_dim) + 1
    return reshape(r, x, [*x.shape[:first], math.prod(x.shape[first:end]), *x.shape[end:]])


def permute(r: Recorder, x: Tensor, dims: Sequence[int]) -> Tensor:
    order = [axis_of(x, dim) for dim in dims]
    require(sorted(order) == list(range(x.dim())), f"{dims} is no order of {x.dim()} dimensions")
    if order == sorted(order):
        return view(r, x, x.shape)
    return r.view("permute", x, [x.shape[axis] for axis in order], dims=order)


def transpose(r: Recorder, x: Tensor, dim0: int, dim1: int) -> Tensor:
    swap = {axis_of(x, dim0): axis_of(x, dim1), axis_of(x, dim1): axis_of(x, dim0)}
    return permute(r, x, [swap.get(axis, axis) for axis in range(x.dim())])


def squeeze(r: Recorder, x: Tensor, dim: int | Sequence[int] | None = None) -> Tensor:
    asked = range(x.dim()) if dim is None else [dim] if isinstance(dim, int) else dim
    dims = sorted(axis_of(x, one) for one in asked if x.dim() and x.shape[one] == 1)
    shape = [size for axis, size in enumerate(x.shape) if axis not in dims]
    return r.view("squeeze", x, shape, dims=dims) if dims else view(r, x, shape)


def unsqueeze(r: Recorder, x: Tensor, dim: int) -> Tensor:
    dim = axis_of(x, dim, 1)
    return r.view("unsqueeze", x, [*x.shape[:dim], 1, *x.shape[dim:]], dim=dim)


def expand(r: Recorder, x: Tensor, size: Sequence[Any]) -> Tensor:
    require(len(size) >= x.dim(), f"a tensor of shape {x.shape} does not expand to {size}")
    own = [1] * (len(size) - x.dim()) + list(x.shape)
    shape = [old if same(r, new, -1) else new for old, new in zip(own, size, strict=True)]
    for old, new in zip(own, shape, strict=True):
        require(same(r, old, 1) or old == new or old == 1, f"{x.shape} does not expand to {size}")
    return view(r, x, shape) if same(r, own, shape) else r.view("expand", x, shape)


def select(r: Recorder, x: Tensor, dim: int, index: Any) -> Tensor:
    """An index that is out of range fails when the file runs."""
    dim = axis_of(x, dim)
    if isinstance(index, int) and isinstance(size := x.shape[dim], int):
        if not -size <= index < size:
            raise IndexError(f"index {index} is out of range for a size of {size}")
        index %= size
    return r.view("select", x, _with(x, dim), dim=dim, index=index)


def clamped(r: Recorder, bound: Any, size: Any) -> Any:
    """A slice's bound as a position from 0 to the size."""
    at_least = r.sizes.at_least
    read = isinstance(bound, torch.SymInt) and bound.node.expr.free_symbols & r.sizes.scalars.keys()
    if read:  # Its sign is not known, so this picks by arithmetic.
        bound = torch.sym_max(bound - size * torch.sym_max(torch.sym_min(bound, 0), -1), 0)
    elif bound < 0:
        return bound + size if at_least(bound + size, 0) else torch.sym_max(bound + size, 0)
    if at_least(bound, size) or at_least(bound, 1 << 62):
        return size
    return bound if at_least(size, bound) else torch.sym_min(bound, size)


def slice_(r: Recorder, x: Tensor, dim: int, start: Any, end: Any, step: Any = 1) -> Tensor:
    dim = axis_of(x, dim)
    require(step > 0, "a slice's step must be greater than zero")
    size = x.shape[dim]
    first = 0 if start is None else clamped(r, start, size)
    stop = size if end is None else clamped(r, end, size)
    span = stop - first if r.sizes.at_least(stop, first) else torch.sym_max(stop - first, 0)
    if same(r, [span, step], [size, 1]):
        return view(r, x, x.shape)
    shape = _with(x, dim, (span + step - 1) // step)
    start, end = (
        start or 0 if isinstance(start, int | None) else start,
        None if stop is size else end,
    )
    return r.view("slice", x, shape, dim=dim, start=start, end=end, step=step)


def narrow(r: Recorder, x: Tensor, dim: int, start: Any, length: Any) -> Tensor:
    start = start.item() if isinstance(start, Tensor) else start
    dim, first = axis_of(x, dim), start + x.shape[dim] if start < 0 else start
    require(first + length <= x.shape[dim], "narrow's start and length exceed the size")
    return r.view(
        "slice", x, _with(x, dim, length), dim=dim, start=first, end=first + length, step=1
    )


def split_with_sizes(r: Recorder, x: Tensor, split_sizes: Sequence[Any], dim: int) -> list[Tensor]:
    require(sum(split_sizes) == x.shape[dim], f"{split_sizes} do not add up to {x.shape[dim]}")
    return [narrow(r, x, dim, sum(split_sizes[:at]), size) for at, size in enumerate(split_sizes)]


def split(r: Recorder, x: Tensor, split_size: Any, dim: int) -> list[Tensor]:
    if isinstance(split_size, Sequence):
        return split_with_sizes(r, x, split_size, dim)
    whole = max(int((x.shape[dim] + split_size - 1) // split_size) - 1, 0)
    return split_with_sizes(r, x, [split_size] * whole + [x.shape[dim] - whole * split_size], dim)


def cat(r: Recorder, x: Sequence[Tensor], dim: int) -> Tensor:
    dtype = x[0].dtype
    for part in x:
        dtype = torch.promote_types(dtype, part.dtype)
    parts = [part for part in x if not same(r, part.shape, [0])] or [x[0]]
    dim = axis_of(parts[0], dim)
    for part in parts:
        require(_with(part, dim) == _with(parts[0], dim), "the sizes of joined tensors must match")
    if len(parts) == 1:
        return clone(r, parts[0].to(dtype))
    shape = _with(parts[0], dim, sum(part.shape[dim] for part in parts))
    return r.emit("cat", {"x": parts, "dim": dim}, (shape, dtype))[0]


def _is_every_index(r: Recorder, index: Tensor, size: Any) -> bool:
    node = r.value(index).node
    counts = node is not None and node.op == "arange" and node.args == {"x": 0, "step": 1}
    return counts and same(r, index.shape, [size])


def index_select(r: Recorder, x: Tensor, dim: int, index: Tensor) -> Tensor:
    dim = axis_of(x, dim)
    if _is_every_index(r, index, x.shape[dim]):
        return clone(r, x)
    args = {"x": x, "dim": dim, "index": index.reshape(-1) if index.dim() == 0 else index}
    return r.emit("index_select", args, (_with(x, dim, index.numel()), x.dtype))[0]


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
    given = [one.expand(shape) for one in given]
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
    values = _fitted(values, [*rest[:place], *shape, *rest[place:]]).to(x.dtype)
    values = values.movedim([*range(place, place + len(shape))], [*range(len(shape))])
    where = torch.stack([one.expand(shape) for one in indices if one is not None], -1)
    moved = x.permute(axes + others)
    args = {"x": moved, "where": where, "values": values, "accumulate": accumulate}
    result = r.emit("index_put", args, (moved.shape, x.dtype))[0]
    return result.permute([(axes + others).index(axis) for axis in range(x.dim())])


def _fitted(values: Tensor, shape: Sequence[Any]) -> Tensor:
    while values.dim() > len(shape) and values.shape[0] == 1:
        values = values.squeeze(0)
    return values.expand(shape)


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


def repeat_interleave(
    r: Recorder, x: Tensor, repeats: Any = None, dim: int | None = None, output_size: Any = None
) -> Tensor:
    if repeats is None or isinstance(repeats, Tensor):
        raise Refusal.here("it uses repeat_interleave with a tensor of counts")
    x, dim = (x.flatten(), 0) if dim is None else (x, axis_of(x, dim))
    wide = x.unsqueeze(dim + 1).expand(_with(x, dim, x.shape[dim], repeats))
    return clone(r, wide.reshape(_with(x, dim, x.shape[dim] * repeats)))


def full(r: Recorder, shape: Sequence[Any], fill: Any, dtype: torch.dtype | None) -> Tensor:
    kinds = ((bool | torch.SymBool, torch.bool), (int | torch.SymInt, torch.int64))
    own = next((own for kind, own in kinds if isinstance(fill, kind)), torch.get_default_dtype())
    return r.emit("full", {"fill": fill}, (shape, dtype or own))[0]


def arange(
    r: Recorder, x: Any, end: Any = None, step: Any = 1, dtype: torch.dtype | None = None
) -> Tensor:
    start, end = (0, x) if end is None else (x, end)
    whole = all(isinstance(one, int | torch.SymInt) for one in (start, end, step))
    count = -((start - end) // step) if whole else math.ceil((end - start) / step)
    if whole and step > 0:
        count = (end - start + step - 1) // step
    count = count if r.sizes.at_least(count, 0) else torch.sym_max(count, 0)
    dtype = dtype or (torch.int64 if whole else torch.get_default_dtype())
    return r.emit("arange", {"x": start, "step": step}, ([count], dtype))[0]


def to(r: Recorder, x: Tensor, dtype: Any = None, other: Any = None, copy: bool = False) -> Tensor:
    dtype = other.dtype if other is not None else dtype or x.dtype
    if dtype == x.dtype:
        return clone(r, x) if copy else x
    return r.emit("to", {"x": x}, (x.shape, dtype))[0]


def _filled(number: float | None) -> dict[str, Callable[..., Tensor]]:
    """The three forms of a factory, by the pattern of their names."""

    def fill(r: Recorder, shape: Any, dtype: Any, fill_value: Any = number) -> Tensor:
        return full(r, shape, fill_value, dtype)

    return {
        "{}": lambda r, x, dtype, **given: fill(r, x, dtype, **given),
        "{}_like": lambda r, x, dtype, **given: fill(r, x.shape, dtype or x.dtype, **given),
        "new_{}": lambda r, x, size, dtype, **given: fill(r, size, dtype or x.dtype, **given),
    }


def _fill(r: Recorder, x: Tensor, value: Any) -> Tensor:
    return value.expand(x.shape) if isinstance(value, Tensor) else full(r, x.shape, value, x.dtype)


OPERATORS: dict[str, Callable[..., Any]] = {
    **{one.__name__: one for one in (view, reshape, contiguous, clone, flatten, permute, squeeze)},
    **{one.__name__: one for one in (transpose, unsqueeze, expand, select, narrow, split, cat)},
    **{one.__name__: one for one in (split_with_sizes, index_select, index, index_put, unfold)},
    **{one.__name__: one for one in (roll, repeat_interleave, arange, to)},
    **{
        pattern.format(name): operator
        for name, number in {"zeros": 0.0, "empty": 0.0, "ones": 1.0, "full": None}.items()
        for pattern, operator in _filled(number).items()
    },
    "slice": slice_,
    "_unsafe_view": view,
    "_unsafe_index": index,
    "_to_copy": lambda r, x, dtype: to(r, x, dtype, copy=True),
    "type_as": to,
    "alias": lambda r, x: view(r, x, x.shape),
    "detach": lambda r, x: r.view("detach", x, x.shape),
    "lift_fresh": lambda r, x: x,
    "lift_fresh_copy": clone,
    "t": lambda r, x: transpose(r, x, 0, -1),
    "unbind": lambda r, x, dim: [select(r, x, dim, at) for at in range(x.shape[dim])],
    "chunk": lambda r, x, chunks, dim: split(r, x, (x.shape[dim] + chunks - 1) // chunks, dim),
    "unsafe_split": split,
    "stack": lambda r, x, dim: cat(r, [unsqueeze(r, part, dim) for part in x], dim),
    "scalar_tensor": lambda r, x, dtype: full(r, [], x, dtype or torch.get_default_dtype()),
    "eye": lambda r, x, dtype, m=None: to(
        r,
        torch.arange(x).unsqueeze(1) == torch.arange(x if m is None else m),
        dtype or torch.float32,
    ),
    "copy": lambda r, x, src: clone(r, _fitted(src, x.shape).to(x.dtype)),
    "fill": _fill,
    "zero": lambda r, x: _fill(r, x, 0),
}
