"""Writes the nodes of one ONNX graph or subgraph."""
# ruff: noqa: ANN401

import functools
from collections import ChainMap, Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy
import sympy
import torch

from rondo.torch._capture.causes import Refusal, located
from rondo.torch._capture.graph import Node, Size, Value

try:
    from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper
except ImportError as error:
    raise ImportError("saving as .onnx needs the package onnx; pip install onnx") from error

_SIZE_OPERATORS = {
    **{"Add": "Add", "Mul": "Mul", "Min": "Min", "Max": "Max", "Mod": "Mod", "PythonMod": "Mod"},
    **{"Pow": "Pow", "PowByNatural": "Pow", "FloatPow": "Pow", "Abs": "Abs", "And": "And"},
    **{"FloatTrueDiv": "Div", "IntTrueDiv": "Div", "OpaqueUnaryFn_sqrt": "Sqrt", "Or": "Or"},
    **{"Equality": "Equal", "StrictLessThan": "Less", "LessThan": "LessOrEqual", "Not": "Not"},
    **{"StrictGreaterThan": "Greater", "GreaterThan": "GreaterOrEqual"},
}
_ROUNDINGS = {"FloorToInt": "Floor", "floor": "Floor", "CeilToInt": "Ceil", "ceiling": "Ceil"}
_ROUNDINGS |= {"RoundToInt": "Round", "TruncToInt": "Identity", "ToFloat": "Identity"}


def stored(dtype: torch.dtype) -> torch.dtype:
    """The file computes in f32, whatever floats the module has."""
    return torch.float32 if dtype.is_floating_point else dtype


def element_type(dtype: torch.dtype) -> int:
    if dtype.is_complex:
        raise Refusal("it computes with complex numbers")
    return helper.np_dtype_to_tensor_dtype(torch.empty(0, dtype=stored(dtype)).numpy().dtype)


def tensor_proto(tensor: torch.Tensor, name: str = "") -> TensorProto:
    return numpy_helper.from_array(tensor.detach().to("cpu", stored(tensor.dtype)).numpy(), name)


def declared(name: str, dtype: torch.dtype, shape: Any = None) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, element_type(dtype), shape)


class Builder:
    """A rule gets this and the node's arguments, and gives the names of the node's outputs."""

    def __init__(
        self,
        rules: Mapping[str, Callable[..., Any]],
        axes: Mapping[sympy.Symbol, tuple[str, int]],
        taken: set[str],
    ) -> None:
        self.nodes: list[NodeProto] = []
        self.node = Node("", {})  # The one whose rule is at work.
        self.causes: dict[str, None] = {}
        self._rules, self._axes, self._taken = rules, axes, taken
        self._counts: Counter[str] = Counter()
        self._known: ChainMap[object, str] = ChainMap()
        self.in_loop = False

    @property
    def out(self) -> Value:
        return self.node.outputs[0]

    def inner(self, loop: bool = False) -> "Builder":
        """For a subgraph, which sees what this one has so far."""
        inner = Builder(self._rules, self._axes, self._taken)
        inner.node, inner.causes, inner._counts = self.node, self.causes, self._counts
        inner._known, inner.in_loop = self._known.new_child(), loop or self.in_loop
        return inner

    def fresh(self, stem: str) -> str:
        self._counts[stem] += 1
        name = f"{stem}_{self._counts[stem]}"
        return self.fresh(stem) if name in self._taken else name

    def ops(self, kind: str, count: int, *inputs: Any, **attributes: Any) -> list[str]:
        if self.in_loop and kind.startswith("Random"):
            raise Refusal("it draws random numbers within a loop within a loop")
        names = ["" if one is None else self.name(one) for one in inputs]
        while names and not names[-1]:
            names.pop()
        outputs = [self.fresh(kind.lower()) for _ in range(count)]
        domain = "rondo" if kind == "Detach" else None
        self.nodes.append(
            helper.make_node(kind, names, outputs, outputs[0], domain=domain, **attributes)
        )
        return outputs

    def op(self, kind: str, *inputs: Any, **attributes: Any) -> str:
        return self.ops(kind, 1, *inputs, **attributes)[0]

    def once(self, key: object, make: Callable[[], str]) -> str:
        if key not in self._known:
            self._known[key] = make()
        return self._known[key]

    def define(self, value: Value, name: str) -> None:
        self._known[value] = name

    def name(self, one: Any) -> str:
        """Of a value, or of a list of sizes. A name stays as it is."""
        if isinstance(one, str):
            return one
        if isinstance(one, Value):
            return self.once(one, lambda: self._leaf(one))
        if not any(isinstance(size, sympy.Basic) for size in one):
            return self.constant(list(one), torch.int64)
        return self.once(("sizes", *one), lambda: self._sizes(one))

    def _leaf(self, value: Value) -> str:
        if value.constant is not None:
            return self.op("Constant", value=tensor_proto(value.constant))
        if value.name is None:
            raise Refusal("it keeps a value from within a loop elsewhere than in a list")
        whole = not value.dtype.is_floating_point and ("f32", value.name) in self._known
        return self.cast(value.name, value.dtype) if whole else value.name

    def stored_as_floats(self, names: Iterable[str]) -> None:
        self._known.update({("f32", name): name for name in names})

    def _sizes(self, sizes: Sequence[Size]) -> str:
        def one(size: Size) -> str:
            if not isinstance(size, sympy.Basic):
                return self.name([size])
            return self.once(("size", size), lambda: self.op("Unsqueeze", self.typed(size), [0]))

        parts = [one(size) for size in sizes]
        return parts[0] if len(parts) == 1 else self.op("Concat", *parts, axis=0)

    def constant(self, numbers: Any, dtype: torch.dtype) -> str:
        def make() -> str:
            return self.op(
                "Constant", value=tensor_proto(torch.tensor(numbers, dtype=stored(dtype)))
            )

        return self.once((repr(numbers), stored(dtype)), make)

    def cast(self, name: str, dtype: torch.dtype) -> str:
        return self.op("Cast", name, to=element_type(dtype))

    def typed(self, one: Any, dtype: torch.dtype = torch.int64) -> str:
        """A value, a number or an expression of sizes, in that type."""
        if isinstance(one, Value):
            name, own = self.name(one), one.dtype
        elif isinstance(one, sympy.Basic) and one.free_symbols:
            name, own = self.once(one, lambda: self._expression(one)), _type_of(one)
        else:
            return self.constant(float(one) if dtype.is_floating_point else int(one), dtype)
        return name if stored(own) == stored(dtype) else self.cast(name, dtype)

    def _expression(self, expression: sympy.Basic) -> str:
        kind, dtype = type(expression).__name__, _type_of(expression)
        if expression in self._axes:
            name, axis = self._axes[expression]
            shape = self.once(("shape", name), lambda: self.op("Shape", name))
            return self.op("Gather", shape, self.typed(axis))
        if expression in self.node.scalars:
            return self.op("Reshape", self.typed(self.node.scalars[expression], dtype), [])
        if kind == "Unequality":
            return self.op("Not", self.typed(sympy.Eq(*expression.args), torch.bool))
        if kind in ("FloorDiv", "CleanDiv"):
            top, bottom = (self.typed(one) for one in expression.args)
            if not expression.args[0].is_nonnegative:  # Div rounds toward zero.
                top = self.op("Sub", top, self.op("Mod", top, bottom))
            return self.op("Div", top, bottom)
        if kind in _ROUNDINGS:
            return self.cast(
                self.op(_ROUNDINGS[kind], self.typed(expression.args[0], torch.float32)), dtype
            )
        if kind not in _SIZE_OPERATORS:
            raise Refusal(f"it computes {kind} of a size, which has no translation")
        if isinstance(expression, sympy.core.relational.Relational):
            dtype = torch.promote_types(*map(_type_of, expression.args))
        parts = [self.typed(one, dtype) for one in expression.args]
        apply = functools.partial(self.op, _SIZE_OPERATORS[kind])
        return apply(*parts) if len(parts) == 1 else functools.reduce(apply, parts)

    def full(self, shape: Sequence[Size], number: Any, dtype: torch.dtype) -> str:
        if isinstance(number, sympy.Basic):
            return self.op("Expand", self.typed(number, dtype), shape)
        value = tensor_proto(torch.tensor([number], dtype=stored(dtype)))
        return self.op("ConstantOfShape", shape, value=value)

    def reshape(self, x: Any, shape: Sequence[Size]) -> str:
        return self.op("Reshape", x, shape, allowzero=1)

    def slice(self, x: Any, axis: int, start: Size, end: Size | None, step: Size = 1) -> str:
        end = numpy.iinfo(numpy.int64).max if end is None else end
        return self.op("Slice", x, [start], [end], [axis], None if step == 1 else [step])

    def checked(self, x: Any, condition: str, why: str) -> str:
        """x, where the condition holds. Otherwise the call fails, by an index out of range."""
        index = self.cast(self.op("Not", condition), torch.int64)
        name = self.fresh("check")
        inputs = [self.op("Unsqueeze", x, [0]), index]
        self.nodes.append(helper.make_node("Gather", inputs, [name], f"{name}: {why}"))
        return name

    def translate(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if node.outputs[0] in self._known:
                continue
            self.node = node
            try:
                if node.op not in self._rules:
                    raise Refusal(f"it uses {node.op}, which has no translation")
                names = self._rules[node.op](self, **node.args)
            except Refusal as refusal:
                self.causes[located(refusal.args[0], node.source)] = None
                names = [""] * len(node.outputs)
            for value, name in zip(
                node.outputs, [names] if isinstance(names, str) else names, strict=True
            ):
                self.define(value, name)

    def subgraph(
        self, inputs: Sequence[tuple[str, torch.dtype]], outputs: Sequence[tuple[Any, torch.dtype]]
    ) -> GraphProto:
        results = [declared(self.op("Identity", one), dtype) for one, dtype in outputs]
        return helper.make_graph(
            self.nodes, self.fresh("graph"), [declared(*one) for one in inputs], results
        )


def _type_of(expression: sympy.Basic) -> torch.dtype:
    if not isinstance(expression, sympy.Expr):
        return torch.bool
    return torch.int64 if expression.is_integer else torch.float32
