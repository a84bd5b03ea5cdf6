"""Layers whose shapes are worked out here, or that are written with simpler operators.

Each takes the recorder and its schema's arguments, and may leave the work by NotImplemented.
"""
# ruff: noqa: ANN401

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rondo.torch._capture.causes import Refusal
from rondo.torch._capture.layout import require, same
from rondo.torch._capture.recorder import Recorder


def linear(r: Recorder, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    require(x.shape[-1] == weight.shape[-1], f"shapes {x.shape} and {weight.shape} do not multiply")
    require(x.dtype == weight.dtype, f"types {x.dtype} and {weight.dtype} do not multiply")
    args = {"x": x, "weight": weight, "bias": bias}
    return r.emit("linear", args, ([*x.shape[:-1], *weight.shape[:-1]], x.dtype))[0]


def matmul(r: Recorder, x: Tensor, **second: Tensor) -> Tensor:
    [other] = second.values()
    inner = other.shape[-min(2, other.dim())]
    require(x.shape[-1] == inner, f"shapes {x.shape} and {other.shape} do not multiply")
    batch = torch.broadcast_shapes(x.shape[:-2], other.shape[:-2])
    shape = [*batch, *x.shape[-2:-1], *other.shape[1:][-1:]]
    return r.emit("matmul", {"x": x, "other": other}, (shape, x.dtype))[0]


def einsum(r: Recorder, x: str, tensors: list[Tensor], path: object) -> Tensor:
    given, arrow, result = x.replace(" ", "").partition("->")
    terms = given.split(",")
    spare = [letter for letter in "ZYXWVUTSRQPONMLKJIHGFEDCBA" if letter not in x]
    counts = [
        one.dim() - len(term.replace("...", "")) for term, one in zip(terms, tensors, strict=True)
    ]
    dots = "".join(spare[: max(counts)])
    terms = [
        term.replace("...", dots[len(dots) - n :]) for term, n in zip(terms, counts, strict=True)
    ]
    once = "".join(sorted(one for one in set(given) if one.isalpha() and given.count(one) == 1))
    result = result.replace("...", dots) if arrow else dots + once
    sizes: dict[str, Any] = {}
    for term, tensor in zip(terms, tensors, strict=True):
        for letter, size in zip(term, tensor.shape, strict=True):
            [sizes[letter]] = torch.broadcast_shapes([sizes.get(letter, 1)], [size])
    full = [one.expand([sizes[c] for c in term]) for term, one in zip(terms, tensors, strict=True)]
    args = {"x": full, "equation": f"{','.join(terms)}->{result}"}
    return r.emit("einsum", args, ([sizes[letter] for letter in result], tensors[0].dtype))[0]


def embedding(
    r: Recorder, x: Tensor, indices: Tensor, padding_idx: int, scale_grad_by_freq: bool
) -> Tensor:
    require(not indices.is_floating_point(), "an embedding takes integers")
    if scale_grad_by_freq:
        r.note("it has an embedding with scale_grad_by_freq")
    args = {"x": indices, "weight": x, "padding": padding_idx if padding_idx >= 0 else None}
    return r.emit("embedding", args, ([*indices.shape, x.shape[1]], x.dtype))[0]


def _each(numbers: Sequence[int], count: int) -> list[int]:
    return list(numbers) * (count if len(numbers) == 1 else 1)


def convolution(
    r: Recorder,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int] | str,
    dilation: Sequence[int],
    groups: int,
    output_padding: Sequence[int] = (0,),
    transposed: bool = False,
) -> Tensor:
    count = weight.dim() - 2
    batched = x.dim() == weight.dim()
    x = x if batched else x.unsqueeze(0)
    stride, dilation, extra = (_each(one, count) for one in (stride, dilation, output_padding))
    spans = [gap * (size - 1) for gap, size in zip(dilation, weight.shape[2:], strict=True)]
    if padding == "same":
        pads = [span // 2 for span in spans] + [span - span // 2 for span in spans]
    else:
        pads = _each([0] if isinstance(padding, str) else padding, count) * 2
    inputs = weight.shape[0] if transposed else weight.shape[1] * groups
    require(x.dim() == weight.dim() and x.shape[1] == inputs, f"it takes {inputs} channels")
    shape = [x.shape[0], weight.shape[1] * groups if transposed else weight.shape[0]]
    for at, size in enumerate(x.shape[2:]):
        added = pads[at] + pads[at + count] - spans[at]
        grown = (size - 1) * stride[at] - added + extra[at] + 1
        shape.append(grown if transposed else (size + added - 1) // stride[at] + 1)
        require(shape[-1] > 0, "the input is shorter than the kernel")
    args = {"x": x, "weight": weight, "bias": bias, "group": groups, "pads": pads}
    args |= {"strides": stride, "dilations": dilation, "extra": extra if transposed else None}
    y = r.emit("convolution", args, (shape, x.dtype))[0]
    return y if batched else y.squeeze(0)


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
        _each([*map(int, one)], count)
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


def pad(
    r: Recorder, x: Tensor, pad: Sequence[Any], mode: str = "constant", value: Any = 0
) -> Tensor:
    pairs = [(0, 0)] * (x.dim() - len(pad) // 2) + list(zip(pad[::2], pad[1::2], strict=True))[::-1]
    shape = [size + before + after for size, (before, after) in zip(x.shape, pairs, strict=True)]
    args = {"x": x, "pads": [pair[side] for side in (0, 1) for pair in pairs], "mode": mode}
    return r.emit("pad", args | {"value": value or 0}, (shape, x.dtype))[0]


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
    factors = scale_factors or [*scales.values()] or [None] * (x.dim() - 2)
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


def scaled_dot_product_attention(
    r: Recorder,
    x: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    if enable_gqa:
        key, value = (
            one.repeat_interleave(x.shape[-3] // one.shape[-3], -3) for one in (key, value)
        )
    scores = x @ key.transpose(-1, -2) * (x.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        ahead = torch.arange(x.shape[-2]).unsqueeze(1) < torch.arange(key.shape[-2])
        scores = scores.masked_fill(ahead, -math.inf)
    if attn_mask is None:
        return torch.dropout(scores.softmax(-1), dropout_p, True) @ value
    if attn_mask.dtype == torch.bool:
        attn_mask = x.new_zeros(()).masked_fill(~attn_mask, -math.inf)
    blind = (attn_mask == -math.inf).all(-1, keepdim=True)  # Such a row gives zeros.
    weights = (scores + attn_mask.masked_fill(blind, 0)).softmax(-1).masked_fill(blind, 0)
    return torch.dropout(weights, dropout_p, True) @ value


def _noise(op: str, r: Recorder, x: Any, dtype: torch.dtype | None = None) -> Tensor:
    shape, own = (x.shape, x.dtype) if isinstance(x, Tensor) else (x, torch.get_default_dtype())
    return r.emit(op, {}, (shape, dtype or own))[0]


def dropout(r: Recorder, x: Tensor, p: float, train: bool | None) -> Tensor:
    return r.emit("dropout", {"x": x, "p": p}, (x.shape, x.dtype))[0] if train and p else x


def _kept(r: Recorder, x: Tensor, p: float, by_channel: bool) -> Tensor:
    shape = [*x.shape[:2], *[1] * (x.dim() - 2)] if by_channel else x.shape
    return (_noise("rand", r, shape) >= p).to(x.dtype)


def feature_dropout(r: Recorder, x: Tensor, p: float, train: bool) -> Tensor:
    return x * (_kept(r, x, p, True) * (1 / (1 - p) if p < 1 else 0)) if train and p else x


def _alpha_dropout(by_channel: bool, r: Recorder, x: Tensor, p: float, train: bool) -> Tensor:
    if not train or p in (0, 1):
        return x * 0 if train and p else x
    alpha, kept = 1.7580993408473766, _kept(r, x, p, by_channel)
    return (x * kept + (kept - 1 + p) * alpha) / math.sqrt((alpha * alpha * p + 1) * (1 - p))


def _bernoulli(r: Recorder, x: Tensor, p: Any = None) -> Tensor:
    return (_noise("rand", r, x.shape) < (x if p is None else p)).to(x.dtype)


def _normal(r: Recorder, x: Any, std: Any, size: Any = None, dtype: Any = None) -> Tensor:
    shapes = [one.shape for one in (x, std) if isinstance(one, Tensor)]
    return (_noise("randn", r, size or torch.broadcast_shapes(*shapes), dtype) * std + x).detach()


def rrelu(r: Recorder, x: Tensor, lower: float, upper: float, training: bool) -> Tensor:
    if not training:
        return functional.leaky_relu(x, (lower + upper) / 2)
    return torch.where(x > 0, x, x * (_noise("rand", r, x) * (upper - lower) + lower))


OPERATORS: dict[str, Callable[..., Any]] = {
    **{one.__name__: one for one in (linear, einsum, embedding, convolution, pad, group_norm)},
    **{one.__name__: one for one in (layer_norm, rms_norm, scaled_dot_product_attention, rrelu)},
    **{one.__name__: one for one in (dropout, feature_dropout, _weight_norm)},
    **dict.fromkeys(("matmul", "mm", "bmm", "mv", "dot"), matmul),
    **{f"conv{n}d": convolution for n in (1, 2, 3)},
    **{f"conv_transpose{n}d": partial(convolution, transposed=True) for n in (1, 2, 3)},
    **{f"{kind}_pool{n}d": partial(_pool, kind, n) for kind in ("max", "avg") for n in (1, 2, 3)},
    **{f"adaptive_avg_pool{n}d": partial(_adaptive, "avg") for n in (1, 2, 3)},
    **{f"adaptive_max_pool{n}d": _adaptive_max for n in (1, 2, 3)},
    **{f"upsample_nearest{n}d": partial(_resize, "nearest") for n in (1, 2, 3)},
    **{f"_upsample_nearest_exact{n}d": partial(_resize, "exact") for n in (1, 2, 3)},
    **{
        f"upsample_{n}": partial(_resize, "linear")
        for n in ("linear1d", "bilinear2d", "trilinear3d")
    },
    "constant_pad_nd": pad,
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
    "bilinear": lambda r, x, input2, weight, bias: (
        torch.einsum("...i,oij,...j->...o", x, weight, input2) + (0 if bias is None else bias)
    ),
    "one_hot": lambda r, x, num_classes: (
        x.unsqueeze(-1) == torch.arange(x.max().item() + 1 if num_classes < 0 else num_classes)
    ).long(),
    **{f"{op}{like}": partial(_noise, op) for op in ("rand", "randn") for like in ("", "_like")},
    "alpha_dropout": partial(_alpha_dropout, False),
    "feature_alpha_dropout": partial(_alpha_dropout, True),
    "bernoulli": _bernoulli,
    "bernoulli_": _bernoulli,
    "normal": _normal,
    "normal_": lambda r, x, mean, std: _noise("randn", r, x) * std + mean,
    "uniform_": lambda r, x, to, **low: _noise("rand", r, x) * (to - low["from"]) + low["from"],
    "exponential_": lambda r, x, lambd: -(-_noise("rand", r, x)).log1p() / lambd,
}
