"""Rules for products, convolutions, norms and reductions."""
# ruff: noqa: ANN401

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from rondo.torch._capture.graph import Value

if TYPE_CHECKING:
    from rondo.torch._onnx.builder import Builder

_REDUCTIONS = {"sum": "Sum", "mean": "Mean", "prod": "Prod", "amax": "Max", "amin": "Min"}


def product(g: Builder, x: Any, weight: Value, bias: Value | None = None) -> str:
    transposed = g.once(("transposed", weight), lambda: g.op("Transpose", weight))
    y = g.op("MatMul", x, transposed)
    return y if bias is None else g.op("Add", y, bias)


def convolution(
    g: Builder, x: Value, weight: Value, bias: Value | None, extra: Any, **attributes: Any
) -> str:
    attributes["kernel_shape"] = weight.shape[2:]
    if extra is None:
        return g.op("Conv", x, weight, bias, **attributes)
    return g.op("ConvTranspose", x, weight, bias, output_padding=extra, **attributes)


def pool(g: Builder, x: Value, kind: str, **attributes: Any) -> str:
    return g.op("MaxPool" if kind == "max" else "AveragePool", x, **attributes)


def layer_norm(g: Builder, x: Value, count: int, weight: Any, bias: Any, eps: float) -> str:
    weight = weight or g.full(x.shape[-count:], 1, x.dtype)
    return g.op("LayerNormalization", x, weight, bias, axis=-count, epsilon=float(eps))


def batch_norm(
    g: Builder, x: Value, weight: Any, bias: Any, mean: Value, var: Value, eps: float
) -> str:
    weight, bias = weight or g.full(mean.shape, 1, x.dtype), bias or g.full(mean.shape, 0, x.dtype)
    return g.op("BatchNormalization", x, weight, bias, mean, var, epsilon=float(eps))


def _reduce(
    kind: str, g: Builder, x: Value, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> str:
    axes = [dim] if isinstance(dim, int) else dim or None
    own = g.typed(x, dtype or g.out.dtype)
    return g.op(f"Reduce{kind}", own, axes if x.rank else None, keepdims=int(keepdim))


def _logical(kind: str, g: Builder, x: Value, **where: Any) -> str:
    truths = Value(x.shape, torch.bool)
    g.define(truths, g.typed(x, torch.bool))
    return g.cast(_reduce(kind, g, truths, dtype=torch.int32, **where), g.out.dtype)


def _place(kind: str, g: Builder, x: Value, dim: int | None = None, keepdim: bool = False) -> str:
    own = g.typed(x, torch.int32 if x.dtype == torch.bool else x.dtype)
    if dim is None:
        return g.reshape(g.op(f"Arg{kind}", g.reshape(own, [-1])), g.out.shape)
    return g.op(f"Arg{kind}", own, axis=dim, keepdims=int(keepdim))


def _extreme(
    kind: str, g: Builder, x: Value, other: Any = None, dim: Any = None, keepdim: bool = False
) -> Any:
    if other is not None:
        return g.op(kind, g.typed(x, g.out.dtype), g.typed(other, g.out.dtype))
    if dim is None:
        return _reduce(kind, g, x)
    # By its place, so that the gradient goes to one of several that are equal, as in PyTorch.
    places = _place(kind, g, x, dim, True)
    results = [g.op("GatherElements", x, places, axis=dim), places]
    return results if keepdim else [g.op("Squeeze", one, [dim]) for one in results]


def topk(g: Builder, x: Value, k: Any, dim: int, largest: bool, sorted: bool = True) -> list[str]:
    return g.ops("TopK", 2, x, [k], axis=dim, largest=int(largest))


def _softmax(kind: str, g: Builder, x: Value, dim: int) -> str:
    return g.op(kind, g.typed(x, g.out.dtype), axis=dim)


RULES: dict[str, Callable[..., Any]] = {
    **{one.__name__: one for one in (convolution, pool, layer_norm, batch_norm, topk)},
    **{name: partial(_reduce, kind) for name, kind in _REDUCTIONS.items()},
    **{kind.lower(): partial(_extreme, kind) for kind in ("Max", "Min")},
    **{f"arg{kind.lower()}": partial(_place, kind) for kind in ("Max", "Min")},
    **{f"{start}softmax": partial(_softmax, "Softmax") for start in ("", "_")},
    **{f"{start}log_softmax": partial(_softmax, "LogSoftmax") for start in ("", "_")},
    "linear": product,
    "matmul": lambda g, x, other: g.op("MatMul", x, other),
    "einsum": lambda g, x, equation: g.op("Einsum", *x, equation=equation),
    "logsumexp": partial(_reduce, "LogSumExp"),
    "any": partial(_logical, "Max"),
    "all": partial(_logical, "Min"),
    "cumsum": lambda g, x, dim: g.op("CumSum", g.typed(x, g.out.dtype), g.typed(dim)),
    "sort": lambda g, x, dim, descending, stable=None: topk(g, x, x.shape[dim], dim, descending),
}
