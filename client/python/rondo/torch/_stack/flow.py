"""Follows x through a graph, with the layers that it has passed and the order of its elements."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import sympy

from rondo.torch._capture.causes import Refusal, located
from rondo.torch._capture.graph import Graph, Node, Size, Value, leaves, substituted
from rondo.torch._capture.scalars import known

ACTIVATIONS = ("relu", "tanh", "sigmoid", "softmax", "log_softmax")
_KEEP_ORDER = ("reshape", "squeeze", "unsqueeze", "pack", "unpack", "trim")
_DIFFERS = "its output differs from that of its layers"
Axis = tuple[str, Size]  # "steps", "batch", "features" or "layers", and how many.


@dataclass(frozen=True)
class Flow:
    layers: tuple[Node, ...]  # With dropout and detach among them.
    axes: tuple[Axis, ...]  # In the order of its elements. Those of size 1 are left out.
    last: bool = False  # Whether only the last step is left.
    state: str | None = None  # Where it is not the stack's y: "h", "c" or "both directions".
    order: Value | None = None  # By which the batch is sorted at present.

    @property
    def stack(self) -> Node | None:
        return next((one for one in self.layers if one.op == "recurrence"), None)


class Follower:
    """Raises Refusal where the first output is not that of a bare stack."""

    def __init__(
        self, graph: Graph, x: str, axis: int, sizes: Mapping[sympy.Symbol, Size], others: set[str]
    ) -> None:
        """The steps are along that axis of the input `x`. `sizes` has those that the region fixes."""
        self._sizes, self._others = sizes, others
        self._flows: dict[Value, Flow | Refusal] = {}
        self.steps = self.batch = 0
        self.read: set[str] = set()  # The other inputs that serve as first states or as lengths.
        for node in graph.nodes():
            for value in node.inputs():
                if value.name == x and value not in self._flows:
                    names = ["steps", "batch"][:: 1 - 2 * axis] + ["features"]
                    self.steps, self.batch = self._shape(value)[axis], self._shape(value)[1 - axis]
                    self._flows[value] = Flow(
                        (), _sized(*zip(names, self._shape(value), strict=False))
                    )
            if any(value in self._flows for value in node.inputs()):
                self._visit(node)
        self.flow = self._result(graph)

    def _shape(self, value: Value) -> list[Size]:
        return [substituted(size, self._sizes) for size in value.shape]

    def _visit(self, node: Node) -> None:
        try:
            flows = self._follow(node)
        except Refusal as refusal:
            earlier = [
                one for value in node.inputs() if isinstance(one := self._flows.get(value), Refusal)
            ]
            causes = [cause for one in earlier for cause in one.args]
            own = [located(cause, node.source) for cause in refusal.args]
            flows = [Refusal(*dict.fromkeys(causes + own))] * len(node.outputs)
        self._flows |= zip(node.outputs, flows, strict=True)

    def _follow(self, node: Node) -> list[Any]:
        op, x = node.op, node.args.get("x")
        rule = getattr(self, f"_{op}", None) if op in _RULES else None
        if op == "cat":
            raise Refusal(f"it uses a join of different branches, so {_DIFFERS}")
        if rule is None and op not in (*_KEEP_ORDER, *ACTIVATIONS, "detach", "dropout"):
            raise Refusal("it has a cell of its own" if op == "scan" else f"it uses {op}")
        if any(isinstance(self._flows.get(one), Refusal) for one in node.inputs()):
            raise Refusal
        if [one for one in node.inputs() if one in self._flows] != [x]:
            what = "an initial state" if op == "recurrence" else "an index, lengths or weights"
            raise Refusal(f"it has {what} that it computes from its input, so {_DIFFERS}")
        flow: Any = self._flows[x]  # type: ignore[index]
        if rule is not None:
            result = rule(node, flow)
            return result if isinstance(result, list) else [result]
        if op.endswith("softmax") and self._group(
            flow, node.args["x"], node.args["dim"]
        ) != self._only(flow, "features"):
            raise Refusal(f"its softmax is over another axis than the features, so {_DIFFERS}")
        return [flow if op in _KEEP_ORDER else replace(flow, layers=(*flow.layers, node))]

    def _groups(self, flow: Flow, value: Value) -> list[list[Axis]]:
        """Its axes, for each of the tensor's."""
        groups, rest = [], list(flow.axes)
        for size in self._shape(value):
            group: list[Axis] = []
            while math.prod(one for _, one in group) != size:
                if not rest:
                    raise Refusal(f"it reshapes across steps or features, so {_DIFFERS}")
                group.append(rest.pop(0))
            groups.append(group)
        return groups

    def _group(self, flow: Flow, value: Value, dim: int) -> list[Axis]:
        return self._groups(flow, value)[dim]

    def _only(self, flow: Flow, name: str) -> list[Axis]:
        return [one for one in flow.axes if one[0] == name]

    def _without(self, flow: Flow, name: str) -> tuple[Axis, ...]:
        return tuple(one for one in flow.axes if one[0] != name)

    def _to(self, node: Node, flow: Flow) -> Flow:
        if node.args["x"].dtype.is_floating_point != node.outputs[0].dtype.is_floating_point:
            raise Refusal("it converts between floats and integers")
        return flow

    def _pad_steps(self, node: Node, flow: Flow) -> Flow:
        if node.args["value"] or self._shape(node.outputs[0]) != self._shape(node.args["x"]):
            raise Refusal(f"it pads its own way, so {_DIFFERS}")
        return flow

    def _permute(self, node: Node, flow: Flow) -> Flow:
        groups = self._groups(flow, node.args["x"])
        return replace(flow, axes=tuple(one for dim in node.args["dims"] for one in groups[dim]))

    def _with_layer(self, node: Node, flow: Flow) -> Flow:
        axes = _sized(*self._without(flow, "features"), ("features", node.outputs[0].shape[-1]))
        return replace(flow, layers=(*flow.layers, node), axes=axes)

    def _embedding(self, node: Node, flow: Flow) -> Flow:
        if any(one.op != "detach" for one in flow.layers):
            raise Refusal("it has an embedding that does not come first")
        return self._with_layer(node, flow)

    def _linear(self, node: Node, flow: Flow) -> Flow:
        if (
            self._group(flow, node.args["x"], -1) != self._only(flow, "features")
            or node.args["weight"].rank != 2
        ):
            raise Refusal(f"a linear layer takes more than one step's features, so {_DIFFERS}")
        return self._with_layer(node, flow)

    def _recurrence(self, node: Node, flow: Flow) -> list[Flow]:
        if flow.stack is not None:
            raise Refusal("its input goes through 2 recurrent stacks")
        if self._groups(flow, node.args["x"]) != [
            self._only(flow, one) for one in ("steps", "batch", "features")
        ]:
            raise Refusal(f"its stack does not run along the steps, so {_DIFFERS}")
        for state in node.args["states"]:
            self._check_first_state(state, flow)
        if node.args["lengths"] is not None and not self._are_lengths(node.args["lengths"], flow):
            raise Refusal(f"it has lengths of its own, so {_DIFFERS}")
        y, flows = self._with_layer(node, flow), []
        for name, value in zip("hc", node.outputs[1:], strict=False):
            axes = _sized(*zip(("layers", "batch", "features"), self._shape(value), strict=True))
            kind = name if len(node.args["weights"][0]) == 1 else "both directions"
            flows.append(replace(y, axes=axes, last=True, state=kind))
        return [y, *flows]

    def _check_first_state(self, state: Value, flow: Flow) -> None:
        origin = _origin(state)
        if origin.name in self._others and flow.order is None:
            self.read.add(str(origin.name))
        elif origin.node is None or origin.node.op != "full" or origin.node.args["fill"] != 0:
            elements = known(origin)
            if elements is None or elements.any():
                raise Refusal("it has an initial state that is not zero")

    def _are_full(self, lengths: Value, less: int = 0) -> bool:
        node = _origin(lengths).node
        if node is not None and node.op == "full":
            return bool(substituted(node.args["fill"], self._sizes) == self.steps - less)
        elements = known(lengths)
        return (
            elements is not None
            and isinstance(self.steps, int)
            and bool((elements == self.steps - less).all())
        )

    def _are_lengths(self, lengths: Value, flow: Flow) -> bool:
        """Whether they are full, or the caller's: an argument, or the sums of a mask that is one."""
        origin = _origin(lengths)
        if self._are_full(origin):
            return True
        if flow.order is not None:
            sort, node = flow.order.node, origin.node
            assert sort is not None
            picks = (
                node is not None
                and node.op in ("index", "index_select")
                and flow.order in node.inputs()
            )
            if node is not sort and not (
                picks and node and _origin(node.args["x"]) is _origin(sort.args["x"])
            ):
                return False
            origin = _origin(sort.args["x"])
        if origin.node is not None and origin.node.op == "sum":
            origin = _origin(origin.node.args["x"])
        self.read |= {origin.name} & self._others  # type: ignore[arg-type]
        return origin.name in self._others

    def _keeps_last(self, flow: Flow, name: str, is_last: bool) -> Flow:
        stack = flow.stack
        if not is_last or stack is None or name not in ("steps", "layers"):
            raise Refusal(f"it picks another step or layer than the last, so {_DIFFERS}")
        return replace(flow, axes=self._without(flow, name), last=True)

    def _pick(self, node: Node, flow: Flow, index: Size) -> Flow:
        group = self._group(flow, node.args["x"], node.args["dim"])
        if not group:
            return flow
        is_last = len(group) == 1 and substituted(index, self._sizes) in (-1, group[0][1] - 1)
        lengths = flow.stack and flow.stack.args["lengths"]
        padded = group[0][0] == "steps" and lengths is not None and not self._are_full(lengths)
        return self._keeps_last(flow, group[0][0], is_last and not padded)

    def _select(self, node: Node, flow: Flow) -> Flow:
        return self._pick(node, flow, node.args["index"])

    def _slice(self, node: Node, flow: Flow) -> Flow:
        shape = self._shape(node.outputs[0])
        if shape == self._shape(node.args["x"]):
            return flow
        if shape[node.args["dim"]] != 1:
            raise Refusal(f"it has a slice that would cut a longer input, so {_DIFFERS}")
        return self._pick(node, flow, node.args["start"])

    def _is_last_step(self, index: Value, flow: Flow) -> bool:
        """Whether it is lengths - 1."""
        node, stack = _origin(index).node, flow.stack
        if (
            node is None
            or stack is None
            or node.op != "sub"
            or (node.args["other"], node.args["alpha"]) != (1, 1)
        ):
            return False
        given, own = stack.args["lengths"], node.args["x"]
        if given is None:
            sound = self._are_full(own) or len(stack.args["weights"][0]) == 1
            return sound and self._are_lengths(own, flow)
        return _origin(own) is _origin(given) or (self._are_full(own) and self._are_full(given))

    def _is_whole_batch(self, index: Value) -> bool:
        node, elements = _origin(index).node, known(index)
        if elements is not None:
            return isinstance(self.batch, int) and elements.tolist() == list(range(self.batch))
        counts = node is not None and node.op == "arange" and node.args == {"x": 0, "step": 1}
        return counts and self._shape(index) == [self.batch]

    def _index(self, node: Node, flow: Flow) -> Flow:
        groups = self._groups(flow, node.args["x"])
        return self._indexed(
            flow, [groups[axis] for axis in node.args["axes"]], node.args["indices"]
        )

    def _index_select(self, node: Node, flow: Flow) -> Flow:
        return self._indexed(
            flow, [self._group(flow, node.args["x"], node.args["dim"])], [node.args["index"]]
        )

    def _indexed(self, flow: Flow, groups: list[list[Axis]], indices: list[Value]) -> Flow:
        batch, steps = self._only(flow, "batch"), self._only(flow, "steps")
        if groups == [batch]:
            sort = indices[0].node
            if self._is_whole_batch(indices[0]):
                return flow
            if sort is not None and sort.op == "sort" and indices[0] is sort.outputs[1]:
                if flow.order is None:
                    return replace(flow, order=indices[0])
                if sort.args["x"] is flow.order and not sort.args["descending"]:
                    return replace(flow, order=None)
        for turn in (1, -1):
            if groups[::turn] == [steps, batch] and self._is_whole_batch(indices[::turn][1]):
                return self._keeps_last(flow, "steps", self._is_last_step(indices[::turn][0], flow))
        raise Refusal(f"it picks by an index, so {_DIFFERS}")

    def _gather(self, node: Node, flow: Flow) -> Flow:
        x, dim, index = node.args["x"], node.args["dim"], node.args["index"]
        groups, shape, source = self._groups(flow, x), self._shape(x), index
        shape[dim] = 1
        while source.node is not None and source.node.op in ("expand", "repeat", "to"):
            source = source.node.args["x"]
        along = [self.batch if group and group[0][0] == "batch" else 1 for group in groups]
        spread = [1] * (len(along) - source.rank) + self._shape(source)
        fits = (
            groups[dim] == self._only(flow, "steps")
            and self._shape(index) == shape
            and spread == along
        )
        return self._keeps_last(flow, "steps", fits and self._is_last_step(source, flow))

    def _result(self, graph: Graph) -> Flow:
        first, *others = (self._flows.get(one) for one in graph.outputs)
        if first is None:
            _refuse("its first output is not computed from its first argument")
        if isinstance(first, Refusal):
            raise first
        if first.stack is None:
            _refuse("its first output does not go through a recurrent stack")
        names = [name for name, _ in first.axes]
        if (
            first.state not in (None, "h")
            or "layers" in names
            or first.order is not None
            or "features" in names[:-1]
        ):
            _refuse(f"{_DIFFERS}, at every step and at the last")
        for value, other in zip(graph.outputs[1:], others, strict=True):
            if not self._is_spare(value, other, first.stack):
                _refuse("it has a second output that is not its stack's state")
        return first

    def _is_spare(self, value: Value, flow: Flow | Refusal | None, stack: Node) -> bool:
        """Whether a caller has it without the file's help, or as the stack's last state."""
        if flow is None:
            return _origin(value).name in self._others or self._are_full(value)
        if isinstance(flow, Refusal) or flow.stack is not stack:
            return False
        after = flow.layers[flow.layers.index(stack) + 1 :]
        return flow.state is not None and all(one.op == "detach" for one in after)


_RULES = {
    *(
        "to",
        "pad_steps",
        "permute",
        "embedding",
        "linear",
        "recurrence",
        "select",
        "slice",
        "index",
    ),
    *("index_select", "gather"),
}


def _refuse(cause: str) -> NoReturn:
    raise Refusal(cause)


def _sized(*axes: Axis) -> tuple[Axis, ...]:
    return tuple(one for one in axes if one[1] != 1)


def _origin(value: Value) -> Value:
    """Before any change of its layout or type."""
    while value.node and value.node.op in (
        "reshape",
        "squeeze",
        "unsqueeze",
        "expand",
        "to",
        "detach",
    ):
        value = value.node.args["x"]
    return value


def weights_of(node: Node) -> list[Value | None]:
    return [*leaves([node.args.get(key, []) for key in ("weight", "bias", "weights")])]
