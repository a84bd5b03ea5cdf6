"""Operators that take a tensor's values to Python, or to a shape."""
# ruff: noqa: ANN401

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from rondo.torch._capture.graph import RANDOM, Value, leaves, mapped, needed, symbols
from rondo.torch._capture.recorder import Recorder, concretely
from rondo.torch._capture.sizes import READS_VALUES


def known(value: Value, weights: Mapping[str, Tensor] | None = None) -> Tensor | None:
    """Its elements, where they follow from constants and those weights."""
    found: dict[Value, Tensor] = {}

    def elements(one: Any) -> Any:
        if not isinstance(one, Value):
            return one
        given = one.constant if one.name is None else (weights or {})[one.name]
        return found[one] if given is None else given.detach().cpu()

    try:
        with concretely():
            for node in needed([value]):
                if symbols([node.args, node.outputs[0].shape]) or node.op in RANDOM:
                    return None
                results = _compute(node.op, node.outputs[0], **mapped(elements, node.args))
                found |= zip(node.outputs, leaves(results), strict=True)
            return elements(value)  # type: ignore[no-any-return]
    except (KeyError, AttributeError, RuntimeError):  # An input, or an operator that is not ATen's.
        return None


def _compute(op: str, out: Value, x: Any = None, **args: Any) -> Any:
    if op == "full":
        return torch.full(out.shape, args["fill"], dtype=out.dtype)
    if op == "arange":
        return (torch.arange(out.shape[0]) * args["step"] + x).to(out.dtype)
    if op in ("reshape", "squeeze", "expand", "to"):
        return (x.expand if op == "expand" else x.reshape)(out.shape).to(out.dtype)
    return getattr(torch.ops.aten, op)(x, **args)


def item(r: Recorder, x: Tensor) -> Any:
    value = r.value(x)
    if (elements := known(value)) is not None:
        with concretely():
            return elements.item()
    if value.node is not None and value.node.op == "full":
        return r.sizes.number(value.node.args["fill"])
    return r.sizes.scalar(r.detached(value))


def _compare(r: Recorder, **_: object) -> bool:
    r.note(READS_VALUES)
    return False


def nonzero(r: Recorder, x: Tensor) -> Tensor:
    count = r.sizes.scalar(r.value((x != 0).sum()), least=0)
    return r.emit("nonzero", {"x": x}, ([count, x.dim()], torch.int64))[0]


OPERATORS: dict[str, Callable[..., Any]] = {
    "item": item,
    "_local_scalar_dense": item,
    "is_nonzero": lambda r, x: bool(item(r, x.bool())),
    "equal": _compare,
    "allclose": _compare,
    "nonzero": nonzero,
    "masked_select": lambda r, x, mask: x[mask.expand(x.shape)],
}
