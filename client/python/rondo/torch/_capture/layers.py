"""Products, convolutions and attention. Their shapes are worked out here.

Each takes the recorder and its schema's arguments.
"""
# ruff: noqa: ANN401

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rondo.torch._capture.layout import require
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


def per_axis(numbers: Sequence[int], count: int) -> list[int]:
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
    stride, dilation, extra = (per_axis(one, count) for one in (stride, dilation, output_padding))
    spans = [gap * (size - 1) for gap, size in zip(dilation, weight.shape[2:], strict=True)]
    if padding == "same":
        pads = [span // 2 for span in spans] + [span - span // 2 for span in spans]
    else:
        pads = per_axis([0] if isinstance(padding, str) else padding, count) * 2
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


def pad(
    r: Recorder, x: Tensor, pad: Sequence[Any], mode: str = "constant", value: Any = 0
) -> Tensor:
    pairs = [(0, 0)] * (x.dim() - len(pad) // 2) + list(zip(pad[::2], pad[1::2], strict=True))[::-1]
    shape = [size + before + after for size, (before, after) in zip(x.shape, pairs, strict=True)]
    args = {"x": x, "pads": [pair[side] for side in (0, 1) for pair in pairs], "mode": mode}
    return r.emit("pad", args | {"value": value or 0}, (shape, x.dtype))[0]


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


OPERATORS: dict[str, Callable[..., Any]] = {
    **{one.__name__: one for one in (linear, einsum, embedding, convolution, pad)},
    "scaled_dot_product_attention": scaled_dot_product_attention,
    **dict.fromkeys(("matmul", "mm", "bmm", "mv", "dot"), matmul),
    **{f"conv{n}d": convolution for n in (1, 2, 3)},
    **{f"conv_transpose{n}d": partial(convolution, transposed=True) for n in (1, 2, 3)},
    "constant_pad_nd": pad,
    "bilinear": lambda r, x, input2, weight, bias: (
        torch.einsum("...i,oij,...j->...o", x, weight, input2) + (0 if bias is None else bias)
    ),
    "one_hot": lambda r, x, num_classes: (
        x.unsqueeze(-1) == torch.arange(x.max().item() + 1 if num_classes < 0 else num_classes)
    ).long(),
}
