"""Rules for recurrent stacks, cells, packed sequences and loops."""
# ruff: noqa: ANN401

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from rondo.torch._capture.graph import Body, Size, Value
from rondo.torch._onnx.layers import product
from rondo.torch._onnx.layout import count, flip
from rondo.torch._onnx.pointwise import dropped

if TYPE_CHECKING:
    from rondo.torch._onnx.builder import Builder

# For each of ONNX's gates, its place among PyTorch's.
_GATES = {"lstm": (0, 3, 1, 2), "gru": (1, 0, 2), "rnn_tanh": (0,), "rnn_relu": (0,)}


def _joined(g: Builder, parts: Sequence[Any], axis: int = 0) -> str:
    return g.name(parts[0]) if len(parts) == 1 else g.op("Concat", *parts, axis=axis)


def _layer(
    g: Builder, cell: str, x: Any, states: Sequence[Any], ways: Sequence[Any], lengths: Value | None
) -> list[str]:
    """y [steps, batch, ways * hidden] and the last states, by ONNX's own node."""
    hidden = ways[0][1].shape[1]

    def packed(*places: int) -> str:
        def gates(weight: Value | None) -> list[Any]:
            if weight is None:
                return [g.full([hidden * len(_GATES[cell])], 0, torch.float32)]
            return [g.slice(weight, 0, at * hidden, (at + 1) * hidden) for at in _GATES[cell]]

        rows = [_joined(g, [gate for at in places for gate in gates(way[at])]) for way in ways]
        return _joined(g, [g.op("Unsqueeze", one, [0]) for one in rows])

    attributes: dict[str, Any] = {"hidden_size": hidden}
    if len(ways) == 2:
        attributes["direction"] = "bidirectional"
    if cell == "gru":
        attributes["linear_before_reset"] = 1
    if cell == "rnn_relu":
        attributes["activations"] = ["Relu"] * len(ways)
    bias = None if ways[0][2] is None and ways[0][3] is None else packed(2, 3)
    inputs = [x, packed(0), packed(1), bias, lengths and g.typed(lengths, torch.int32), *states]
    y, *finals = g.ops(cell.partition("_")[0].upper(), 1 + len(states), *inputs, **attributes)
    if len(ways) == 1:
        return [g.op("Squeeze", y, [1]), *finals]
    return [g.op("Reshape", g.op("Transpose", y, perm=[0, 2, 1, 3]), [0, 0, 2 * hidden]), *finals]


def _projected_layer(
    g: Builder,
    x: Any,
    steps: Size,
    states: Sequence[str],
    ways: Sequence[Any],
    lengths: Value | None,
) -> list[str]:
    """ONNX's LSTM has no projection, so this is a Scan for each direction."""
    results = []
    for way, (w_ih, w_hh, b_ih, b_hh, w_hr) in enumerate(ways):
        scanned = [(product(g, x, w_ih, b_ih), torch.float32)]
        scanned += [(_within(g, steps, lengths, 3), torch.bool)] if lengths else []
        body = g.inner(loop=True)
        h, c, sums, live = (body.fresh(stem) for stem in ("h", "c", "sums", "live"))
        new = _step(body, "lstm", sums, [h, c], w_hh, b_hh)
        new[0] = product(body, new[0], w_hr)
        new.append(new[0])
        if lengths:
            idle = (h, c, body.typed(0, torch.float32))
            new = [body.op("Where", live, one, other) for one, other in zip(new, idle, strict=True)]
        inputs = [(h, torch.float32), (c, torch.float32), (sums, torch.float32), (live, torch.bool)]
        graph = body.subgraph(inputs[: 2 + len(scanned)], [(one, torch.float32) for one in new])
        firsts = [g.op("Gather", state, g.typed(way)) for state in states]
        given = [flip(g, name, [0]) if way else name for name, _ in scanned]  # type: ignore[arg-type]
        *lasts, y = g.ops("Scan", 3, *firsts, *given, body=graph, num_scan_inputs=len(given))
        y = flip(g, y, [0]) if way else y  # type: ignore[arg-type]
        results.append([y, *(g.op("Unsqueeze", one, [0]) for one in lasts)])
    return [
        _joined(g, parts, 0 if at else 2) for at, parts in enumerate(zip(*results, strict=True))
    ]


def recurrence(
    g: Builder,
    x: Value,
    cell: str,
    states: list[Value],
    weights: list[Any],
    lengths: Value | None,
    dropout: float,
) -> list[str]:
    y, finals = g.name(x), []
    lengths = None if _is_full(lengths, x.shape[0]) else lengths
    for layer, ways in enumerate(weights):
        if layer and dropout:
            y = dropped(g, y, g.out.shape, dropout)
        projected, first = ways[0][4] is not None, layer * len(ways)
        own: list[Any] = [
            None if _is_full(one, 0) and not projected
            else one if len(weights) == 1
            else g.slice(one, 0, first, first + len(ways))
            for one in states
        ]  # fmt: skip
        if projected:
            y, *last = _projected_layer(g, y, x.shape[0], own, ways, lengths)
        else:
            y, *last = _layer(g, cell, y, own, ways, lengths)
        finals.append(last)
    return [y, *(_joined(g, parts) for parts in zip(*finals, strict=True))]


def _is_full(value: Value | None, number: Size) -> bool:
    node = value and value.node
    if node is not None and node.op in ("unsqueeze", "reshape", "detach"):
        return _is_full(node.args["x"], number)
    return node is not None and node.op == "full" and bool(node.args["fill"] == number)


def _step(
    g: Builder, cell: str, given: str, states: list[Any], w_hh: Value, b_hh: Any
) -> list[str]:
    """The next states, from the input's product."""
    own, gates = product(g, states[0], w_hh, b_hh), len(_GATES[cell])
    if cell == "gru":
        mine, theirs = (g.ops("Split", 3, one, axis=1, num_outputs=3) for one in (own, given))
        reset, update = (g.op("Sigmoid", g.op("Add", mine[at], theirs[at])) for at in (0, 1))
        new = g.op("Tanh", g.op("Add", theirs[2], g.op("Mul", reset, mine[2])))
        return [g.op("Add", new, g.op("Mul", update, g.op("Sub", states[0], new)))]
    sums = g.op("Add", given, own)
    if gates == 1:
        return [g.op("Tanh" if cell == "rnn_tanh" else "Relu", sums)]
    parts = zip(
        ("Sigmoid", "Sigmoid", "Tanh", "Sigmoid"),
        g.ops("Split", 4, sums, axis=1, num_outputs=4),
        strict=True,
    )
    into, forget, new, out = (g.op(kind, part) for kind, part in parts)
    c = g.op("Add", g.op("Mul", forget, states[1]), g.op("Mul", into, new))
    return [g.op("Mul", out, g.op("Tanh", c)), c]


def cell(g: Builder, x: Value, cell: str, states: list[Value], weights: list[Any]) -> list[str]:
    if g.in_loop:
        given = product(g, x, weights[0], weights[2])
        return _step(g, cell, given, states, weights[1], weights[3])
    step, *firsts = (g.op("Unsqueeze", one, [0]) for one in (x, *states))
    return [g.op("Squeeze", one, [0]) for one in _layer(g, cell, step, firsts, [weights], None)[1:]]


def _within(g: Builder, steps: Size, lengths: Value, rank: int) -> str:
    """[steps, batch, 1, ...]: whether a step is within its sequence."""
    inside = g.op("Less", g.op("Unsqueeze", count(g, steps), [1]), g.typed(lengths))
    return g.op("Unsqueeze", inside, list(range(2, rank))) if rank > 2 else inside


def trim(g: Builder, x: Value, lengths: Value, must_fill: bool) -> str:
    if not must_fill:
        return g.name(x)
    fills = g.op("Equal", g.op("ReduceMax", g.typed(lengths), keepdims=0), g.typed(x.shape[0]))
    return g.checked(x, fills, "the longest sequence must fill the steps")


def unpack(g: Builder, x: Value) -> str:
    packed = x.node is not None and x.node.op == "pack"
    return g.name(x.node.args["x"]) if x.node and packed else g.reshape(x, g.out.shape)


def pad_steps(g: Builder, x: Value, lengths: Value, value: float) -> str:
    source: Any = x
    while source.node is not None and source.node.op in ("unpack", "pack"):
        source = source.node.args["x"]
    y = g.name(x)
    if value or source.node is None or source.node.op != "recurrence":
        y = g.op("Where", _within(g, x.shape[0], lengths, x.rank), y, g.typed(value, x.dtype))
    if (more := g.out.shape[0] - x.shape[0]) == 0:
        return y
    return g.op("Pad", y, [0, more], g.typed(value, x.dtype), [0])


def scan(
    g: Builder, x: list[Value], scanned: list[Value], outer: list[Value], body: Body
) -> list[str]:
    inputs = [g.name(one) for one in (*x, *scanned)]
    for one in outer:
        g.name(one)
    inner = g.inner(loop=True)
    for value in body.inputs:
        inner.define(value, inner.fresh("step"))
    inner.translate(body.nodes)
    ports = [(inner.name(value), value.dtype) for value in body.inputs]
    graph = inner.subgraph(ports, [(value, value.dtype) for value in body.outputs])
    return g.ops("Scan", len(body.outputs), *inputs, body=graph, num_scan_inputs=len(scanned))


RULES: dict[str, Callable[..., Any]] = {
    **{one.__name__: one for one in (recurrence, cell, trim, unpack, pad_steps, scan)},
    "pack": lambda g, x: g.reshape(x, g.out.shape),
}
