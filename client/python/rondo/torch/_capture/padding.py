"""Checks that the padding which packed sequences keep here changes nothing.

PyTorch cuts a padded batch to its longest sequence. That shape would depend on values, so the file
keeps all steps. Where the module could tell the difference, a call fails unless there is none.
"""

import sympy

from rondo.torch._capture.causes import located
from rondo.torch._capture.graph import (
    Body,
    Graph,
    Node,
    Value,
    leaves,
    mapped,
    substituted,
    symbols,
)
from rondo.torch._capture.recorder import Recorder
from rondo.torch._capture.stepwise import POINTWISE, touched_axes

_PACKING = ("trim", "pack", "unpack", "batch_sizes")
_PICKS = ("index", "gather", "index_select")


def settle_padding(r: Recorder, graph: Graph) -> None:
    nodes = graph.nodes()
    _check_packed(r, graph, nodes)
    longest = r.sizes.longest
    if not longest:
        return
    seen = r.sizes.asked_longest.union(*(_sees_length(node, set(longest)) for node in nodes))
    trims = {node.outputs[0].shape[0]: node for node in r.nodes if node.op == "trim"}
    for symbol, node in trims.items():
        node.args["must_fill"] = symbol in seen
    _replace(list(r.nodes), longest)


def _check_packed(r: Recorder, graph: Graph, nodes: list[Node]) -> None:
    packed: set[Value] = set()
    for node in nodes:
        reads = any(value in packed for value in node.inputs())
        axes = touched_axes(node)
        if node.op == "batch_sizes" or (
            reads and node.op != "unpack" and (axes is None or 0 in axes)
        ):
            r.causes[located("it computes across the rows of a PackedSequence", node.source)] = None
        elif node.op == "pack" or (reads and node.op != "unpack"):
            packed.update(node.outputs)
    if packed.intersection(graph.outputs):
        r.note("it returns a PackedSequence's data; pad it first")


def _sees_length(node: Node, longest: set[sympy.Symbol]) -> set[sympy.Symbol]:
    """Those whose further steps would change what the node gives for the others."""
    found = symbols([node.args, [value.shape for value in node.inputs()]]) & longest
    if not found or node.op in (
        *_PACKING,
        "pad_steps",
        "permute",
        "unsqueeze",
        "squeeze",
        "expand",
    ):
        return set()
    if symbols(node.args) & longest:
        return found
    if node.op in POINTWISE or (node.op == "recurrence" and node.args["lengths"] is not None):
        return set()
    x = next(one for one in leaves(node.args) if isinstance(one, Value))
    own = {axis for axis, size in enumerate(x.shape) if symbols(size) & longest}
    if node.op == "reshape":
        kept = [size for size in node.outputs[0].shape if size != 1]
        return set() if kept == [size for size in x.shape if size != 1] else found
    if node.op in _PICKS:
        indices = node.args.get("indices") or [node.args["index"]]
        return set() if node.op != "index" or not any(map(_may_be_negative, indices)) else found
    axes = touched_axes(node)
    if axes is not None and (not own & axes or (node.op == "sum" and _ends_in_zeros(x))):
        return set()
    return found


def _may_be_negative(index: Value) -> bool:
    """An index from the end is one that comes from a negative constant, or from a negation."""
    if index.node is None:
        return index.constant is not None and bool((index.constant < 0).any())
    args = index.node.args
    signed = index.node.op in ("neg", "rsub", "mul", "full") and not (
        index.node.op == "full" and isinstance(args["fill"], int) and args["fill"] >= 0
    )
    counts = index.node.op == "sum"
    whole = [one for one in index.node.inputs() if not one.dtype.is_floating_point]
    return signed or (not counts and any(map(_may_be_negative, whole)))


def _ends_in_zeros(value: Value) -> bool:
    node = value.node
    if node is None or node.op == "pad_steps":
        return node is not None and node.args["value"] == 0
    return node.op in ("permute", "mul", "tanh", "relu") and any(map(_ends_in_zeros, node.inputs()))


def _replace(nodes: list[Node], longest: dict[sympy.Symbol, object]) -> None:
    def settled(size: object) -> object:
        while symbols(size) & longest.keys():
            size = substituted(size, longest)
        return size

    for node in nodes:
        node.args = mapped(settled, node.args)
        values = list(node.outputs)
        if isinstance(body := node.args.get("body"), Body):
            _replace(body.nodes, longest)
            values += body.inputs
        for value in values:
            value.shape = tuple(map(settled, value.shape))
