"""Recurrent stacks, their cells and packed sequences, each as one opaque node."""
# ruff: noqa: ANN401

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rondo.torch._capture.causes import Refusal
from rondo.torch._capture.layout import require
from rondo.torch._capture.recorder import Recorder

CELLS = ("lstm", "gru", "rnn_tanh", "rnn_relu")


def recurrence(
    r: Recorder,
    cell: str,
    x: Tensor,
    states: Sequence[Tensor],
    weights: Sequence[Sequence[Sequence[Tensor | None]]],
    lengths: Tensor | None = None,
    dropout: float = 0.0,
) -> list[Tensor]:
    """y and the last states, of x [steps, batch, inputs].

    For each layer and direction, the weights are those of ih, hh, the two biases and a projection.
    """
    args = {"x": x, "cell": cell, "states": states, "weights": weights, "lengths": lengths}
    y = [*x.shape[:2], len(weights[0]) * states[0].shape[2]]
    types = [(y, x.dtype), *(([one.shape[0], x.shape[1], one.shape[2]], x.dtype) for one in states)]
    return r.emit("recurrence", args | {"dropout": dropout * (len(weights) > 1)}, *types)


def _stack(
    cell: str,
    r: Recorder,
    x: Tensor,
    hx: Any,
    params: list[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool = False,
    batch_sizes: Tensor | None = None,
) -> tuple[Tensor, ...]:
    ways = 1 + bidirectional
    count = len(params) // (num_layers * ways)
    groups: list[list[Tensor | None]] = [
        list(params[at : at + count]) for at in range(0, len(params), count)
    ]
    groups = [[*one[:2], *[None, None] * (not has_biases), *one[2:], None][:5] for one in groups]
    weights = [groups[at : at + ways] for at in range(0, len(groups), ways)]
    lengths = None
    if batch_sizes is not None:
        x, lengths = _unpacked(r, x, batch_sizes)
    x = x.transpose(0, 1) if batch_first else x
    require(x.shape[0] > 0, "a recurrent stack needs one step at least")
    states = list(hx) if cell == "lstm" else [hx]
    require(x.shape[2] == params[0].shape[1], f"the stack takes {params[0].shape[1]} inputs")
    for state, size in zip(states, (params[1].shape[1], params[0].shape[0] // 4), strict=False):
        require(state.shape == (len(groups), x.shape[1], size), "the state has another shape")
    y, *finals = recurrence(r, cell, x, states, weights, lengths, dropout * train)
    if batch_sizes is not None:
        y = _packed(r, y)
    return y.transpose(0, 1) if batch_first else y, *finals


def _cell(cell: str, r: Recorder, x: Tensor, hx: Any, **weights: Tensor | None) -> Any:
    states = list(hx) if cell == "lstm" else [hx]
    w_ih, w_hh = weights["w_ih"], weights["w_hh"]
    assert w_ih is not None
    assert w_hh is not None
    require(x.shape[1] == w_ih.shape[1], f"the cell takes {w_ih.shape[1]} inputs")
    for state in states:
        require(state.shape == (x.shape[0], w_hh.shape[1]), "the cell's state has another shape")
    args = {"x": x, "cell": cell, "states": states, "weights": [*weights.values(), None]}
    results = r.emit("cell", args, *[([x.shape[0], w_hh.shape[1]], x.dtype)] * len(states))
    return tuple(results) if cell == "lstm" else results[0]


# A packed sequence's data is kept with its padding, as [steps * batch, ...]. padding.py checks
# that the module does nothing with it that the padding would change.


def _packed(r: Recorder, x: Tensor) -> Tensor:
    return r.emit("pack", {"x": x}, ([x.shape[0] * x.shape[1], *x.shape[2:]], x.dtype))[0]


def _unpacked(r: Recorder, data: Tensor, batch_sizes: Tensor) -> tuple[Tensor, Tensor]:
    node = r.value(batch_sizes).node
    if node is None or node.op != "batch_sizes":
        raise Refusal.here("it has a PackedSequence that is not from pack_padded_sequence")
    lengths = r.tensor(node.args["x"])
    shape = [batch_sizes.shape[0], lengths.shape[0], *data.shape[1:]]
    return r.emit("unpack", {"x": data}, (shape, data.dtype))[0], lengths


def _pack(r: Recorder, x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    x = x.transpose(0, 1) if batch_first else x
    require(lengths.dim() == 1 and lengths.shape[0] == x.shape[1], "each sequence needs a length")
    node, steps = r.value(lengths).node, r.plain(x.shape[0])
    if node is None or node.op != "full" or node.args["fill"] != steps:
        longest = r.sizes.symbol(f"longest{len(r.sizes.longest)}", int(r.sizes.hint(steps)))
        r.sizes.longest[longest.node.expr] = steps
        args = {"x": x, "lengths": lengths}
        x = r.emit("trim", args, ([longest, *x.shape[1:]], x.dtype))[0]
    return _packed(r, x), r.emit("batch_sizes", {"x": lengths}, (x.shape[:1], torch.int64))[0]


def pad_packed(
    r: Recorder,
    x: Tensor,
    batch_sizes: Tensor,
    batch_first: bool,
    padding_value: float,
    total_length: Any,
) -> tuple[Tensor, Tensor]:
    x, lengths = _unpacked(r, x, batch_sizes)
    args = {"x": x, "lengths": lengths, "value": padding_value}
    y = r.emit("pad_steps", args, ([total_length, *x.shape[1:]], x.dtype))[0]
    return y.transpose(0, 1) if batch_first else y, lengths


def first_batch_size(r: Recorder, batch_sizes: Tensor) -> Any:
    """How many sequences there are, if this is a PackedSequence's `batch_sizes`."""
    node = r.value(batch_sizes).node
    return r.sizes.number(node.args["x"].shape[0]) if node and node.op == "batch_sizes" else None


OPERATORS: dict[str, Callable[..., Any]] = {
    **{cell: partial(_stack, cell) for cell in CELLS},
    **{f"{cell}_cell": partial(_cell, cell) for cell in CELLS},
    "_pack_padded_sequence": _pack,
}
