"""What a capture leaves: values, and the nodes that compute them."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import sympy
import torch

Size: TypeAlias = Any  # An int, or a SymPy expression of the open sizes.
RANDOM = ("rand", "randn", "dropout")


@dataclass(eq=False)
class Value:
    """A node's output, an input or a weight with its `name`, or a `constant`."""

    shape: tuple[Size, ...]
    dtype: torch.dtype
    node: "Node | None" = None
    name: str | None = None
    constant: torch.Tensor | None = None
    has_gradient: bool = False

    @property
    def rank(self) -> int:
        return len(self.shape)


@dataclass(eq=False)
class Node:
    """`args` are named as in the operator's schema, but the first is always "x"."""

    op: str
    args: dict[str, Any]
    source: str = ""
    outputs: tuple[Value, ...] = ()
    # What the expressions among its arguments read of tensors, as by item().
    scalars: dict[sympy.Symbol, Value] = field(default_factory=dict)

    def inputs(self) -> list[Value]:
        own = [one for one in leaves(self.args) if isinstance(one, Value)]
        return [*own, *self.scalars.values()]


@dataclass(eq=False)
class Body:
    """One pass of a "scan" node. It also reads values from outside, which that lists as "outer"."""

    inputs: list[Value]  # The states, and then a row of each scanned value.
    outputs: list[Value]  # The next states, and then a row of each stacked value.
    nodes: list[Node]


@dataclass
class Graph:
    outputs: list[Value]
    structure: Any  # Of the results, as JSON, with each tensor's place among the outputs.
    updates: dict[str, Value]  # New values of the state_dict's entries.

    def nodes(self) -> list[Node]:
        return needed([*self.outputs, *self.updates.values()])


def leaves(tree: object) -> Iterator[Any]:
    if isinstance(tree, Mapping):
        tree = list(tree.values())
    if isinstance(tree, list | tuple):
        for part in tree:
            yield from leaves(part)
    else:
        yield tree


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:  # noqa: ANN401
    if isinstance(tree, Mapping):
        return {key: mapped(function, part) for key, part in tree.items()}
    if isinstance(tree, list | tuple):
        return [mapped(function, part) for part in tree]
    return function(tree)


def symbols(tree: object) -> set[sympy.Symbol]:
    found = (one.free_symbols for one in leaves(tree) if isinstance(one, sympy.Basic))
    return set().union(*found)


def substituted(size: Size, values: Mapping[sympy.Symbol, Size]) -> Size:
    if not isinstance(size, sympy.Basic):
        return size
    result = size.xreplace({symbol: sympy.sympify(value) for symbol, value in values.items()})
    return int(result) if result.is_Integer else result


def needed(roots: Iterable[Value], within: Callable[[Node], bool] = lambda _: True) -> list[Node]:
    """The nodes that compute them, each after those that it reads."""
    done: dict[Node, None] = {}
    pending = [(value.node, False) for value in roots][::-1]
    while pending:
        node, ready = pending.pop()
        if node is None or node in done or not within(node):
            continue
        if ready:
            done[node] = None
        else:
            pending += [(node, True), *((value.node, False) for value in node.inputs()[::-1])]
    return list(done)


class Numbering:
    """Gives equal numbers to values that are computed alike, where the symbols have `sizes`."""

    def __init__(self, sizes: Mapping[sympy.Symbol, Size] | None = None) -> None:
        self._sizes = dict(sizes or {})
        self._numbers: dict[object, int] = {}
        self._known: dict[Value, int] = {}
        self._depth = 0  # Of bodies.

    def of(self, graph: Graph) -> object:
        self._number(graph.nodes())
        return repr([self._key(graph.outputs), graph.structure, self._key(graph.updates)])

    def _number(self, nodes: list[Node]) -> None:
        draws = itertools.count()
        for node in nodes:
            args = node.args
            if node.op == "select" and isinstance(args["index"], int) and args["index"] < 0:
                args = args | {"index": args["index"] + args["x"].shape[args["dim"]]}
            for symbol, value in node.scalars.items():
                self._sizes[symbol] = sympy.Symbol(str(self._leaf(value)), **symbol.assumptions0)
            draw = next(draws) if node.op in RANDOM else None
            key = repr([node.op, self._key(args), draw])
            for index, value in enumerate(node.outputs):
                self._known[value] = self._intern((key, index, *self._type(value)))

    def _intern(self, key: object) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def _type(self, value: Value) -> tuple[object, ...]:
        return value.dtype, *(substituted(size, self._sizes) for size in value.shape)

    def _key(self, tree: object) -> object:
        return mapped(self._leaf, tree)

    def _leaf(self, leaf: object) -> object:
        if isinstance(leaf, Body):
            for place, value in enumerate(leaf.inputs):
                self._known[value] = self._intern((self._depth, place, *self._type(value)))
            self._depth += 1
            self._number(leaf.nodes)
            self._depth -= 1
            return self._key(leaf.outputs)
        if not isinstance(leaf, Value):
            return substituted(leaf, self._sizes)
        if leaf not in self._known:
            data = b"" if leaf.constant is None else _bytes(leaf.constant)
            self._known[leaf] = self._intern((leaf.name, data, *self._type(leaf)))
        return f"%{self._known[leaf]}"


def _bytes(tensor: torch.Tensor) -> bytes:
    return tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes()
