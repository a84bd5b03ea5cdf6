"""Pools and interpolation."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rondo.torch._capture.causes import Refusal
from rondo.torch._capture.layers import per_axis
from rondo.torch._capture.layout import require, same
from rondo.torch._capture.recorder import Recorder


def _pool(
    kind: str,
    count: int,
    r: Recorder,
    x: Tensor,
    kernel_size: Sequence[Any],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    if same(r, [kernel_size, padding], [x.shape[-count:], [0] * len(padding)]):
        return _adaptive(kind, r, x, [1] * count)
    batched = x.dim() == count + 2
    x = x if batched else x.unsqueeze(0)
    kernel, stride, padding, dilation = (
        per_axis([*map(int, one)], count)
        for one in (kernel_size, stride or kernel_size, padding, dilation)
    )
    if divisor_override is not None:
        raise Refusal.here("it has a pool with divisor_override")
    shape = list(x.shape[:2])
    for at, size in enumerate(x.shape[2:]):
        room = size + 2 * padding[at] - dilation[at] * (kernel[at] - 1) - 1
        last = (room + (stride[at] - 1) * ceil_mode) // stride[at]
        if ceil_mode:  # No window begins in the padding.
            last = torch.sym_min(last, (size + padding[at] - 1) // stride[at])
        require(last >= 0, "the input is shorter than the pool's window")
        shape.append(last + 1)
    args = {"x": x, "kind": kind, "kernel_shape": kernel, "strides": stride, "pads": padding * 2}
    args |= {"dilations": dilation} if kind == "max" else {"count_include_pad": count_include_pad}
    y = r.emit("pool", args | {"ceil_mode": ceil_mode}, (shape, x.dtype))[0]
    return y if batched else y.squeeze(0)


def _adaptive(kind: str, r: Recorder, x: Tensor, output_size: Sequence[Any]) -> Tensor:
    for dim, count in enumerate(output_size, x.dim() - len(output_size)):
        size = x.shape[dim]
        if same(r, count, 1):
            x = x.max(dim, keepdim=True)[0] if kind == "max" else x.mean(dim, keepdim=True)
            continue
        at, window = torch.arange(size), torch.arange(count).unsqueeze(1)
        inside = (at >= window * size // count) & (at * count < (window + 1) * size)
        x = x.movedim(dim, -1)
        if kind == "max":
            x = x.unsqueeze(-2).masked_fill(~inside, -math.inf).max(-1)[0]
        else:
            x = x @ (inside / inside.sum(1, keepdim=True)).to(x.dtype).t()
        x = x.movedim(-1, dim)
    return x


def _adaptive_max(r: Recorder, x: Tensor, output_size: Sequence[Any]) -> tuple[Tensor, Tensor]:
    y = _adaptive("max", r, x, output_size)
    return y, r.emit("a pool's indices", {}, (y.shape, torch.int64))[0]


def _resize(
    mode: str,
    r: Recorder,
    x: Tensor,
    output_size: Sequence[Any] | None,
    scale_factors: Sequence[float] | None = None,
    align_corners: bool = False,
    **scales: float | None,
) -> Tensor:
    """By positions and weights, where the ratio is no whole number."""
    factors: Sequence[Any] = scale_factors or [*scales.values()] or [None] * (x.dim() - 2)
    for dim, factor in enumerate(factors, 2):
        size = x.shape[dim]
        whole = factor is not None and factor == int(factor)
        if output_size is not None:
            count = output_size[dim - 2]
        else:
            count = size * int(factor or 0) if whole else torch.sym_int(size * factor)
        if whole and mode != "linear" and same(r, count, size * int(factor or 0)):
            x = x.repeat_interleave(int(factor or 0), dim)
            continue
        at = torch.arange(count, dtype=torch.float32)
        ratio = 1 / factor if factor else torch.scalar_tensor(size) / torch.scalar_tensor(count)
        if mode != "linear":
            at = (at + 0.5 if mode == "exact" else at) * ratio
            x = x.index_select(dim, at.long().clamp(max=size - 1))
            continue
        if align_corners:
            at = at * (torch.scalar_tensor(size - 1) / torch.scalar_tensor(count - 1).clamp(min=1))
        else:
            at = ((at + 0.5) * ratio - 0.5).clamp(min=0)
        low = at.long().clamp(max=size - 1)
        share = (at - low).to(x.dtype).reshape(-1, *[1] * (x.dim() - dim - 1))
        high = x.index_select(dim, (low + 1).clamp(max=size - 1))
        x = x.index_select(dim, low) * (1 - share) + high * share
    return x


OPERATORS: dict[str, Callable[..., Any]] = {
    **{f"{kind}_pool{n}d": partial(_pool, kind, n) for kind in ("max", "avg") for n in (1, 2, 3)},
    **{f"adaptive_avg_pool{n}d": partial(_adaptive, "avg") for n in (1, 2, 3)},
    **{f"adaptive_max_pool{n}d": _adaptive_max for n in (1, 2, 3)},
    **{f"upsample_nearest{n}d": partial(_resize, "nearest") for n in (1, 2, 3)},
    **{f"_upsample_nearest_exact{n}d": partial(_resize, "exact") for n in (1, 2, 3)},
    **{
        f"upsample_{n}": partial(_resize, "linear")
        for n in ("linear1d", "bilinear2d", "trilinear3d")
    },
}
