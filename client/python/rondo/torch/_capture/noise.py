"""Random operators, as arithmetic on uniform or normal noise."""
# ruff: noqa: ANN401

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rondo.torch._capture.recorder import Recorder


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
    drawn: Tensor = _noise("randn", r, size or torch.broadcast_shapes(*shapes), dtype) * std + x
    return drawn.detach()


def rrelu(r: Recorder, x: Tensor, lower: float, upper: float, training: bool) -> Tensor:
    if not training:
        return functional.leaky_relu(x, (lower + upper) / 2)
    return torch.where(x > 0, x, x * (_noise("rand", r, x) * (upper - lower) + lower))


OPERATORS: dict[str, Callable[..., Any]] = {
    **{one.__name__: one for one in (dropout, feature_dropout, rrelu)},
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
