"""Operators that take a tensor's values to Python, or to a shape."""
# ruff: noqa: ANN401

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from rondo.torch._capture.graph import Value, symbols
from rondo.torch._capture.recorder import Recorder
from rondo.torch._capture.sizes import READS_VALUES


def known(value: Value) -> Tensor | None:
    """Its elements, where it is a constant or a part of one."""
    node = value.node
    if node is None or symbols([node.args, value.shape]):
        return value.constant
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        if node.op == "full":
            return torch.full(value.shape, node.args["fill"], dtype=value.dtype)
        if node.op == "arange":
            steps = torch.arange(value.shape[0]) * node.args["step"]
            return (steps + node.args["x"]).to(value.dtype)  # type: ignore[no-any-return]
        args = [known(one) if isinstance(one, Value) else one for one in node.args.values()]
        if any(isinstance(one, Value) and known(one) is None for one in node.args.values()):
            return None
        if node.op in ("reshape", "squeeze", "unsqueeze", "to", "detach"):
            return args[0].reshape(value.shape).to(value.dtype)  # type: ignore[union-attr]
        if node.op in ("add", "sub"):
            return getattr(torch, node.op)(*args[:2], alpha=node.args.get("alpha", 1))  # type: ignore[no-any-return]
        if node.op in ("select", "max", "min", "mul", "gt", "lt", "ge", "le", "eq", "ne"):
            result = getattr(torch, node.op)(*args)
            return result if isinstance(result, Tensor) else None
    return None


def item(r: Recorder, x: Tensor) -> Any:
    value = r.value(x)
    if (elements := known(value)) is not None:
        with _disable_current_modes():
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
    "is_nonzero": lambda r, x: bool(item(r, x) != 0),
    "equal": _compare,
    "allclose": _compare,
    "nonzero": nonzero,
    "masked_select": lambda r, x, mask: x[mask.expand(x.shape)],
}
