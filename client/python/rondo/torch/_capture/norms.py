"""Norms and moments, mostly written with simpler operators."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rondo.torch._capture.layout import require
from rondo.torch._capture.recorder import Recorder


def _by_channel(x: Tensor, one: Tensor) -> Tensor:
    return one.reshape(-1, *[1] * (x.dim() - 2))


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * _by_channel(x, weight)
    return x if bias is None else x + _by_channel(x, bias)


def _normalized(x: Tensor, dims: list[int], eps: float) -> tuple[Tensor, Tensor, Tensor]:
    mean = x.mean(dims, keepdim=True)
    centered = x - mean
    variance = (centered * centered).mean(dims, keepdim=True)
    return centered / (variance + eps).sqrt(), mean, variance


def _batch_norm(
    per_sequence: bool,
    r: Recorder,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    training: bool = False,
    use_input_stats: bool = False,
) -> Tensor:
    for one in (weight, running_mean):
        require(one is None or x.shape[1] == one.shape[0], "the norm has other channels")
    if not (training or use_input_stats):
        args = {"x": x, "weight": weight, "bias": bias, "mean": running_mean, "var": running_var}
        return r.emit("batch_norm", args | {"eps": eps}, (x.shape, x.dtype))[0]
    dims = [0] * (not per_sequence) + list(range(2, x.dim()))
    y, mean, variance = _normalized(x, dims, eps)
    if running_mean is not None and running_var is not None:
        with torch.no_grad():
            count = torch.scalar_tensor(math.prod(x.shape[dim] for dim in dims))
            for kept, new in (
                (running_mean, mean),
                (running_var, variance * (count / (count - 1))),
            ):
                kept.copy_(kept * (1 - momentum) + new.mean(0).flatten() * momentum)
    return _affine(y, weight, bias)


def group_norm(
    r: Recorder, x: Tensor, num_groups: int, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    require(weight is None or x.shape[1] == weight.shape[0], "the norm has other channels")
    grouped = x.unflatten(1, (num_groups, -1))
    y = _normalized(grouped, list(range(2, grouped.dim())), eps)[0]
    return _affine(y.reshape(x.shape), weight, bias)


def layer_norm(
    r: Recorder, x: Tensor, normalized_shape: Sequence[Any], **others: Tensor | float | None
) -> Tensor:
    count = len(normalized_shape)
    require(list(x.shape[-count:]) == list(normalized_shape), "the norm has another shape")
    return r.emit("layer_norm", {"x": x, "count": count, **others}, (x.shape, x.dtype))[0]


def rms_norm(
    r: Recorder,
    x: Tensor,
    normalized_shape: Sequence[Any],
    weight: Tensor | None,
    eps: float | None,
) -> Tensor:
    dims = list(range(-len(normalized_shape), 0))
    require(list(x.shape[dims[0] :]) == list(normalized_shape), "the norm has another shape")
    eps = torch.finfo(x.dtype).eps if eps is None else eps
    y = x / ((x * x).mean(dims, keepdim=True) + eps).sqrt()
    return y if weight is None else y * weight


def _weight_norm(r: Recorder, x: Tensor, g: Tensor, dim: int) -> Tensor:
    dims = [axis for axis in range(x.dim()) if axis != dim]
    return x * (g / ((x * x).sum(dims, keepdim=True).sqrt() if dims else x.abs()))


def _var(
    r: Recorder,
    x: Tensor,
    dim: Sequence[int] | None = None,
    correction: float | None = None,
    keepdim: bool = False,
    unbiased: bool = True,
) -> Tensor:
    dims = list(dim or range(x.dim()))
    centered = x - x.mean(dims, keepdim=True)
    count = math.prod(x.shape[one] for one in dims) - (
        int(unbiased) if correction is None else correction
    )
    return (centered * centered).sum(dims, keepdim=keepdim) / count


def _root(x: Tensor, power: float = 2) -> Tensor:
    """With a gradient of zero at zero, as PyTorch's norms and deviations have."""
    safe = x.masked_fill(x == 0, 1)
    return (safe.sqrt() if power == 2 else safe ** (1 / power)).masked_fill(x == 0, 0)


def _norm(
    r: Recorder,
    x: Tensor,
    ord: float | None = None,
    dim: Sequence[int] | None = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
    p: float | None = None,
) -> Tensor:
    power, dims = next((one for one in (ord, p) if one is not None), 2), list(dim or range(x.dim()))
    if math.isinf(power):
        return (x.abs().amax if power > 0 else x.abs().amin)(dims, keepdim)
    terms = (x != 0).to(x.dtype) if power == 0 else x * x if power == 2 else x.abs() ** power
    total = terms.sum(dims, keepdim)
    return total if power in (0, 1) else _root(total, power)


OPERATORS: dict[str, Callable[..., Any]] = {
    **{one.__name__: one for one in (group_norm, layer_norm, rms_norm, _weight_norm)},
    "batch_norm": partial(_batch_norm, False),
    "instance_norm": partial(_batch_norm, True),
    "var": _var,
    "std": lambda r, x, **args: _root(_var(r, x, **args)),
    "var_mean": lambda r, x, **args: (
        _var(r, x, **args),
        x.mean(args.get("dim"), args.get("keepdim", False)),
    ),
    "norm": _norm,
    "linalg_vector_norm": _norm,
}
