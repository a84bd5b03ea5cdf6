"""Rules for arithmetic, logic and activations."""
# ruff: noqa: ANN401

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import sympy
import torch

from rondo.torch._capture.graph import Value

if TYPE_CHECKING:
    from rondo.torch._onnx.builder import Builder

_UNARY = (
    *(
        "Abs",
        "Neg",
        "Exp",
        "Log",
        "Sqrt",
        "Reciprocal",
        "Sign",
        "Floor",
        "Ceil",
        "Erf",
        "Sin",
        "Cos",
    ),
    *("Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh", "Tanh", "Sigmoid"),
    *("Relu", "Mish", "HardSwish"),
)
_COMPARISONS = {
    "eq": "Equal",
    "lt": "Less",
    "le": "LessOrEqual",
    "gt": "Greater",
    "ge": "GreaterOrEqual",
}


def _apply(g: Builder, kind: str, *operands: Any, **attributes: Any) -> str:
    """In the output's type. An operand is a name, a value or a number."""
    names = [one if isinstance(one, str | None) else g.typed(one, g.out.dtype) for one in operands]
    return g.op(kind, *names, **attributes)


def _plain(kind: str, logical: str | None = None) -> Callable[..., str]:
    def rule(g: Builder, **operands: Any) -> str:
        is_logic = logical is not None and g.out.dtype == torch.bool
        return _apply(g, logical if is_logic and logical else kind, *operands.values())

    return rule


def _common_type(*operands: Any) -> torch.dtype:
    def own(one: Any) -> torch.dtype:
        if isinstance(one, Value):
            return one.dtype
        return torch.int64 if sympy.sympify(one + 0).is_integer else torch.float32

    return functools.reduce(torch.promote_types, map(own, operands))


def _compare(kind: str, g: Builder, x: Value, other: Any) -> str:
    dtype = _common_type(x, other)
    dtype = torch.int64 if dtype == torch.bool and kind != "Equal" else dtype
    return g.op(kind, g.typed(x, dtype), g.typed(other, dtype))


def _scaled(g: Builder, x: Any, factor: Any) -> Any:
    return x if factor == 1 else _apply(g, "Mul", x, factor)


def add(g: Builder, x: Value, other: Any, alpha: Any = 1) -> str:
    return _plain("Add", "Or")(g, x=x, other=_scaled(g, other, alpha))


def div(g: Builder, x: Value, other: Any, rounding_mode: str | None = None) -> str:
    if rounding_mode == "floor" and not g.out.dtype.is_floating_point:
        return _apply(g, "Div", _apply(g, "Sub", x, _apply(g, "Mod", x, other)), other)
    quotient = _apply(g, "Div", x, other)
    if rounding_mode is None or not g.out.dtype.is_floating_point:
        return quotient
    return g.op("Floor", quotient) if rounding_mode == "floor" else trunc(g, quotient)


def trunc(g: Builder, x: Any) -> str:
    return g.op("Mul", g.op("Sign", x), g.op("Floor", g.op("Abs", x)))


def remainder(g: Builder, x: Value, other: Any) -> str:
    if not g.out.dtype.is_floating_point:
        return _apply(g, "Mod", x, other)
    return _apply(g, "Sub", x, _apply(g, "Mul", div(g, x, other, "floor"), other))


def power(g: Builder, x: Any, exponent: Any) -> str:
    square = isinstance(exponent, int | float) and exponent == 2
    return _apply(g, "Mul", x, x) if square else _apply(g, "Pow", x, exponent)


def where(g: Builder, x: Any, chosen: Any, other: Any) -> str:
    if g.out.dtype != torch.bool:
        return _apply(g, "Where", g.name(x), chosen, other)
    return g.op("Or", _apply(g, "And", x, chosen), _apply(g, "And", g.op("Not", x), other))


def _where(g: Builder, x: Value, **others: Any) -> str:
    return where(g, x, *others.values())


def clamp(g: Builder, x: Value, min: Any = None, max: Any = None) -> str:
    if not any(isinstance(one, Value) for one in (min, max)):
        return _apply(g, "Clip", x, min, max)
    above = x if min is None else _apply(g, "Max", x, min)
    return _apply(g, "Identity", above) if max is None else _apply(g, "Min", above, max)


def log1p(g: Builder, x: Any) -> str:
    """Corrected by what the sum with 1 rounds away."""
    total = _apply(g, "Add", x, 1)
    lost = _apply(g, "Sub", x, _apply(g, "Sub", total, 1))
    return g.op("Add", g.op("Log", total), g.op("Div", lost, total))


def expm1(g: Builder, x: Any) -> str:
    """tanh(x / 2) (exp(x) + 1), which loses nothing near zero."""
    half = g.op("Tanh", _apply(g, "Mul", x, 0.5))
    return g.op("Mul", half, _apply(g, "Add", _apply(g, "Exp", x), 1))


def softplus(g: Builder, x: Value, beta: float, threshold: float) -> str:
    scaled = _scaled(g, x, beta)
    soft = _scaled(g, g.op("Softplus", scaled), 1 / beta)
    if threshold >= 20:  # Past that, the two are one in f32.
        return g.name(soft)
    return g.op("Where", _apply(g, "Greater", scaled, threshold), x, soft)


def elu(g: Builder, x: Value, alpha: float, scale: float, input_scale: float) -> str:
    if input_scale == 1:
        return g.name(_scaled(g, g.op("Elu", x, alpha=float(alpha)), scale))
    below = _scaled(g, expm1(g, _scaled(g, clamp(g, x, max=0), input_scale)), alpha)
    return g.name(_scaled(g, g.op("Where", _apply(g, "Greater", x, 0), x, below), scale))


def prelu(g: Builder, x: Value, weight: Value) -> str:
    return g.op("PRelu", x, g.reshape(weight, [-1, *[1] * (x.rank - 2)]))


def atan2(g: Builder, x: Value, other: Value) -> str:
    origin = g.op("And", _compare("Equal", g, x, 0), _compare("Equal", g, other, 0))
    angle = g.op("Atan", _apply(g, "Div", x, _apply(g, "Where", origin, 1, other)))
    turn = _apply(g, "Where", _compare("Less", g, x, 0), -math.pi, math.pi)
    return g.op("Where", _compare("Less", g, other, 0), g.op("Add", angle, turn), angle)


def to(g: Builder, x: Value) -> str:
    narrower = g.out.dtype in (torch.float16, torch.bfloat16) and x.dtype == torch.float32
    if narrower:
        return g.cast(g.op("Cast", x, to=10 if g.out.dtype == torch.float16 else 16), torch.float32)
    return g.typed(x, g.out.dtype)


def noise(kind: str, g: Builder) -> str:
    return g.op(kind, g.full(g.out.shape, 0, torch.float32))


def dropped(g: Builder, x: Any, shape: Any, p: float) -> str:
    drawn = g.op("RandomUniformLike", g.full(shape, 0, torch.float32))
    kept = g.cast(g.op("GreaterOrEqual", drawn, g.typed(p, torch.float32)), torch.float32)
    return g.op("Mul", x, g.op("Mul", kept, g.typed(1 / (1 - p) if p < 1 else 0, torch.float32)))


RULES: dict[str, Callable[..., Any]] = {
    **{kind.lower(): _plain(kind) for kind in _UNARY},
    **{name: functools.partial(_compare, kind) for name, kind in _COMPARISONS.items()},
    **{f"logical_{kind.lower()}": _plain(kind) for kind in ("And", "Or", "Xor", "Not")},
    **{
        f"bitwise_{kind.lower()}": _plain(f"Bitwise{kind}", kind)
        for kind in ("And", "Or", "Xor", "Not")
    },
    **{one.__name__: one for one in (add, div, trunc, remainder, clamp, log1p, expm1, softplus)},
    **{one.__name__: one for one in (elu, prelu, atan2, to)},
    "mul": _plain("Mul", "And"),
    "maximum": _plain("Max", "Or"),
    "minimum": _plain("Min", "And"),
    "pow": power,
    "where": _where,
    "sub": lambda g, x, other, alpha=1: _apply(g, "Sub", x, _scaled(g, other, alpha)),
    "rsub": lambda g, x, other, alpha=1: _apply(g, "Sub", other, _scaled(g, x, alpha)),
    "floor_divide": lambda g, x, other: div(g, x, other, "floor"),
    "fmod": lambda g, x, other: _apply(g, "Mod", x, other, fmod=1),
    "ne": lambda g, x, other: g.op("Not", _compare("Equal", g, x, other)),
    "rsqrt": lambda g, x: g.op("Reciprocal", _apply(g, "Sqrt", x)),
    "round": lambda g, x, decimals=0: g.name(
        _scaled(g, g.op("Round", _scaled(g, x, 10**decimals)), 10**-decimals)
    ),
    "log2": lambda g, x: _scaled(g, _apply(g, "Log", x), 1 / math.log(2)),
    "log10": lambda g, x: _scaled(g, _apply(g, "Log", x), 1 / math.log(10)),
    "isnan": lambda g, x: g.op("IsNaN", g.typed(x, torch.float32)),
    "isinf": lambda g, x: g.op("IsInf", g.typed(x, torch.float32)),
    "masked_fill": lambda g, x, mask, value: where(g, mask, value, x),
    "clamp_min": clamp,
    "clamp_max": clamp,
    "hardtanh": lambda g, x, min_val, max_val: clamp(g, x, min_val, max_val),
    "hardsigmoid": lambda g, x: g.op("HardSigmoid", x, alpha=1 / 6),
    "leaky_relu": lambda g, x, negative_slope: g.op("LeakyRelu", x, alpha=float(negative_slope)),
    "gelu": lambda g, x, approximate: g.op("Gelu", x, approximate=approximate),
    "silu": lambda g, x: g.op("Mul", x, g.op("Sigmoid", x)),
    "log_sigmoid": lambda g, x: g.op("Neg", g.op("Softplus", g.op("Neg", x))),
    "detach": lambda g, x: g.op("Detach", x) if x.has_gradient else g.name(x),
    "dropout": lambda g, x, p: dropped(g, x, x.shape, p),
    "rand": functools.partial(noise, "RandomUniformLike"),
    "randn": functools.partial(noise, "RandomNormalLike"),
}
