"""Makes a loop's general pass into nodes for all its passes.

What needs no earlier pass is computed for all at once. A plain cell becomes a recurrence. The rest is
the body of a scan.
"""
# ruff: noqa: ANN401

from collections import Counter
from collections.abc import Container, Mapping, Sequence
from typing import Any

import sympy
import torch

from rondo.torch._capture.graph import (
    RANDOM,
    Body,
    Graph,
    Node,
    Size,
    Value,
    mapped,
    needed,
    substituted,
    symbols,
)
from rondo.torch._capture.induction import MismatchError
from rondo.torch._capture.recorder import Recorder
from rondo.torch._capture.stepwise import POINTWISE, touched_axes


class Rolled:
    """`states` gives each state's first value and its next one. The counter is from `first` to `end`."""

    def __init__(
        self,
        r: Recorder,
        general: Container[Node],
        states: Mapping[Value, tuple[Value, Value]],
        counter: sympy.Symbol,
        first: int,
        end: Size,
        kept: Sequence[Value],
        stacked: Sequence[Value],
    ) -> None:
        self._r, self._states, self._counter = r, dict(states), counter
        self._first, self._count = first, end - first
        self._varying: set[Value] = set(states)
        self._wholes: dict[Value, Value] = {}  # With an axis of the passes in front.
        self._lasts: dict[Value, Value] = {}
        nodes = [node for node in needed(kept, general.__contains__) if self._varies(node)]
        self._uses = Counter([*stacked, *(value for node in nodes for value in node.inputs())])
        self._scatters: list[tuple[Node, Value]] = []
        rest = [node for node in nodes if not self._take_out(node)]
        if rest or self._states:
            self._scan(rest)
        for node, start in self._scatters:
            self._lasts[node.outputs[0]] = self._scattered(node, start)

    def whole(self, value: Value) -> Value:
        if value not in self._varying:
            return self._add("expand", value, x=value)
        if value not in self._wholes:
            raise MismatchError("it lists a tensor that it then writes to")
        return self._wholes[value]

    def lasts(self) -> dict[Value, Value | None]:
        for value, whole in self._wholes.items():
            if value not in self._lasts:
                self._lasts[value] = self._r.like(value, "select", x=whole, dim=0, index=-1)
        return {value: self._lasts.get(value) for value in self._varying}

    def _varies(self, node: Node) -> bool:
        if self._counter in symbols([value.shape for value in node.outputs]):
            raise MismatchError("a tensor's shape changes from pass to pass")
        own = node.op in RANDOM or self._counter in symbols(node.args) or node.args.get("dropout")
        if own or self._varying.intersection(node.inputs()):
            self._varying.update(node.outputs)
        return node.outputs[0] in self._varying

    def _add(self, op: str, row: Value, **args: Any) -> Value:
        return self._r.add(op, args, ([self._count, *row.shape], row.dtype)).outputs[0]

    def _shaped(self, op: str, x: Value, shape: Sequence[Size], **args: Any) -> Value:
        return self._r.add(op, {"x": x, **args}, (shape, x.dtype)).outputs[0]

    def _moved(self, x: Value, axis: int, place: int) -> Value:
        order = [one for one in range(x.rank) if one != axis]
        order.insert(place, axis)
        return (
            x
            if axis == place
            else self._shaped("permute", x, [x.shape[one] for one in order], dims=order)
        )

    def _take_out(self, node: Node) -> bool:
        if node.op == "cell":
            return self._as_recurrence(node)
        if node.op == "select_scatter":
            return self._as_scatter(node)
        if self._counter in symbols(node.args):
            whole = self._picked(node)
        elif all(one in self._wholes for one in node.inputs() if one in self._varying):
            whole = self._lifted(node)
        else:
            whole = None
        if whole is not None:
            self._wholes[node.outputs[0]] = whole
        elif node.op == "dropout":  # Its mask is drawn ahead.
            x = node.args["x"]
            mask = Value(x.shape, x.dtype)
            self._wholes[mask] = self._add(
                "dropout", x, x=self._add("full", x, fill=1), p=node.args["p"]
            )
            self._varying.add(mask)
            node.op, node.args = "mul", {"x": x, "other": mask}
        return whole is not None

    def _span(self, index: Size) -> tuple[Size, Size, int] | None:
        """The lowest of an index's values, one past the highest, and its stride."""
        index = sympy.expand(index)
        stride = index.coeff(self._counter)
        if (
            not stride.is_Integer
            or stride == 0
            or (index - stride * self._counter).has(self._counter)
        ):
            return None
        ends = [
            substituted(index, {self._counter: self._first + at}) for at in (0, self._count - 1)
        ]
        low, high = ends if stride > 0 else ends[::-1]
        return (low, high + 1, int(stride)) if self._r.sizes.at_least(low, 0) else None

    def _picked(self, node: Node) -> Value | None:
        """The rows of a tensor that the counter picks, as by x[t] or x[t : t + 1]."""
        x, out = node.args.get("x"), node.outputs[0]
        if node.op == "select":
            index = node.args["index"]
        elif node.op == "slice" and out.shape[node.args["dim"]] == 1:
            index = node.args["start"]
        else:
            return None
        if x in self._varying or (span := self._span(index)) is None:
            return None
        (low, end, stride), dim, rows = span, node.args["dim"], node.args["x"]
        if rows.shape[dim] != self._count:
            shape = [*rows.shape[:dim], self._count, *rows.shape[dim + 1 :]]
            rows = self._shaped("slice", rows, shape, dim=dim, start=low, end=end, step=abs(stride))
        rows = self._moved(rows, dim, 0)
        rows = rows if stride > 0 else self._r.like(rows, "flip", x=rows, dims=[0])
        return rows if node.op == "select" else self._add("unsqueeze", out, x=rows, dim=dim + 1)

    def _lifted(self, node: Node) -> Value | None:
        out, args, x = node.outputs[0], dict(node.args), node.args.get("x")
        if node.scalars or len(node.outputs) > 1:
            return None
        if node.op in POINTWISE or node.op in RANDOM:
            args = mapped(lambda one: self._aligned(one, out), args)
            if node.op == "dropout" and x not in self._varying:
                args["x"] = self.whole(node.args["x"])
            return self._add(node.op, out, **args)
        if node.op == "cat":
            return self._add("cat", out, x=[*map(self.whole, args["x"])], dim=args["dim"] + 1)
        if [one for one in node.inputs() if one in self._varying] != [x]:
            return None
        if node.op == "permute":
            args["dims"] = [0, *(dim + 1 for dim in args["dims"])]
        elif node.op == "squeeze":
            args["dims"] = [dim + 1 for dim in args["dims"]]
        elif node.op not in ("reshape", "unsqueeze") and touched_axes(node) is None:
            return None
        if "dim" in args:
            args["dim"] = mapped(lambda dim: dim + (dim >= 0), args["dim"])
        return self._add(node.op, out, **args | {"x": self._wholes[node.args["x"]]})

    def _aligned(self, one: Any, out: Value) -> Any:
        if not isinstance(one, Value) or one not in self._varying:
            return one
        shape = [self._count, *[1] * (out.rank - one.rank), *one.shape]
        return (
            self._wholes[one]
            if one.rank == out.rank
            else self._shaped("reshape", self._wholes[one], shape)
        )

    def _alone_feeds(self, state: Value, result: Value) -> bool:
        return state in self._states and self._states[state][1] is result and self._uses[state] == 1

    def _as_recurrence(self, node: Node) -> bool:
        x, states, (h, *memory) = node.args["x"], node.args["states"], node.outputs
        if (
            (x in self._varying and x not in self._wholes)
            or self._varying.intersection(node.args["weights"])
            or not all(self._alone_feeds(*pair) for pair in zip(states, node.outputs, strict=True))
            or any(self._uses[one] for one in memory)
        ):
            return False
        firsts = [self._states.pop(one)[0] for one in states]
        firsts = [self._shaped("unsqueeze", one, [1, *one.shape], dim=0) for one in firsts]
        args = {"x": self.whole(x), "cell": node.args["cell"], "states": firsts}
        args |= {"weights": [[node.args["weights"]]], "lengths": None, "dropout": 0.0}
        types = [([self._count, *h.shape], h.dtype), *((one.shape, one.dtype) for one in firsts)]
        self._wholes[h], *lasts = self._r.add("recurrence", args, *types).outputs
        for value, last in zip(node.outputs, lasts, strict=True):
            self._lasts[value] = self._r.like(value, "squeeze", x=last, dims=[0])
        return True

    def _as_scatter(self, node: Node) -> bool:
        """As y[t] = h, where nothing else reads y."""
        x, out, span = node.args["x"], node.outputs[0], self._span(node.args["index"])
        if span is None or not self._alone_feeds(x, out) or self._uses[out]:
            return False
        self._scatters.append((node, self._states.pop(x)[0]))
        return True

    def _scattered(self, node: Node, start: Value) -> Value:
        span, dim = self._span(node.args["index"]), node.args["dim"]
        assert span is not None
        rows = self.whole(node.args["src"])
        rows = self._moved(
            rows if span[2] > 0 else self._r.like(rows, "flip", x=rows, dims=[0]), 0, dim
        )
        if rows.shape == start.shape:
            return rows
        where = {"dim": dim, "start": span[0], "end": span[1], "step": abs(span[2])}
        return self._r.like(start, "slice_scatter", x=start, src=rows, **where)

    def _scan(self, nodes: list[Node]) -> None:
        states, counter = self._states, Value((), torch.int64)
        scanned = {counter: self._add("arange", counter, x=self._first, step=1), **self._wholes}
        ports = {one: Value(one.shape, one.dtype, has_gradient=True) for one in (*states, *scanned)}
        for node in nodes:
            node.args = mapped(
                lambda one: ports.get(one, one) if isinstance(one, Value) else one, node.args
            )
            node.scalars = {symbol: ports.get(one, one) for symbol, one in node.scalars.items()}
            if self._counter in symbols(node.args):
                node.scalars[self._counter] = ports[counter]
        rows = [*states, *(value for node in nodes for value in node.outputs)]
        nexts = [following for _, following in states.values()]
        body = Body(list(ports.values()), [ports.get(one, one) for one in (*nexts, *rows)], nodes)
        args = {"x": [start for start, _ in states.values()], "scanned": list(scanned.values())}
        types = [(one.shape, one.dtype) for one in nexts]
        types += [([self._count, *one.shape], one.dtype) for one in rows]
        outputs = self._r.add("scan", args | {"outer": _outer(body), "body": body}, *types).outputs
        self._lasts |= zip(nexts, outputs, strict=False)
        self._wholes |= zip(rows, outputs[len(nexts) :], strict=True)


def _outer(body: Body) -> list[Value]:
    own = {*body.inputs, *(value for node in body.nodes for value in node.outputs)}
    read = [*body.outputs, *(value for node in body.nodes for value in node.inputs())]
    return [one for one in dict.fromkeys(read) if one not in own]


def drop_unused_stacks(graph: Graph) -> None:
    """A scan begins with a stack of each of its values, and with every row that it might read."""
    used = {*graph.outputs, *graph.updates.values()}
    for node in reversed(graph.nodes()):
        if used.isdisjoint(node.outputs):
            continue
        if node.op == "scan":
            body, count = node.args["body"], len(node.args["x"])
            places = [at for at, one in enumerate(node.outputs) if at < count or one in used]
            node.outputs, body.outputs = (
                tuple(node.outputs[at] for at in places),
                [body.outputs[at] for at in places],
            )
            body.nodes = needed(body.outputs, set(body.nodes).__contains__)
            read = {*body.outputs, *(value for one in body.nodes for value in one.inputs())}
            pairs = list(zip(body.inputs[count:], node.args["scanned"], strict=True))
            pairs = [pair for pair in pairs if pair[0] in read] or pairs[:1]
            body.inputs[count:], node.args["scanned"] = map(list, zip(*pairs, strict=True))
            node.args["outer"] = _outer(body)
        used.update(node.inputs())
