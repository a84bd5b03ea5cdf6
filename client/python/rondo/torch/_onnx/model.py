"""Puts a captured module together as an ONNX model."""
# ruff: noqa: ANN401

import json
from collections.abc import Iterator, Sequence
from typing import Any

import sympy
import torch

from rondo.torch._capture.call import unused_name
from rondo.torch._capture.captured import Captured
from rondo.torch._capture.causes import Refusal, located
from rondo.torch._capture.graph import Graph, Value
from rondo.torch._capture.regions import Branch, Tree, Unknown, alike, graphs
from rondo.torch._onnx.builder import Builder, declared, stored, tensor_proto
from rondo.torch._onnx.rules import RULES

import onnx  # isort: skip (The builder says what to do where it is missing.)
from onnx import helper  # isort: skip

_OPSET, _IR_VERSION = 20, 10
_LARGEST_FILE = (1 << 31) - 1


class Model:
    def __init__(self, captured: Captured) -> None:
        self._captured, call = captured, captured.call
        self._axes: dict[sympy.Symbol, tuple[str, int]] = {}
        for name, shape in zip(call.inputs, captured.axes.shapes(), strict=True):
            for axis, size in enumerate(shape):
                if isinstance(size, str):
                    self._axes.setdefault(captured.symbols[size], (name, axis))
        self._taken = {*call.inputs, *call.weights, *call.ties}
        self.outputs: dict[str, Value] = {}
        self._results = self._name_outputs(captured.first.structure)
        self._weights = {name: _as_stored(weight) for name, weight in call.weights.items()}

    def _name_outputs(self, structure: Any) -> Any:
        """The structure, with names in place of the tensors' places."""
        if isinstance(structure, list):
            return [self._name_outputs(part) for part in structure]
        if not isinstance(structure, dict):
            return structure
        if not isinstance(structure.get("tensor"), list):
            return {key: self._name_outputs(part) for key, part in structure.items()}
        place, *path = structure["tensor"]
        while path and not isinstance(path[0], str):
            path.pop(0)
        name = "_".join(map(str, path)) or f"y{place or ''}"
        name = unused_name(name, self._taken, "_output")
        self._taken.add(name)
        self.outputs[name] = self._captured.first.outputs[place]
        return {"tensor": name}

    def serialized(self) -> bytes:
        captured, call = self._captured, self._captured.call
        root = Builder(RULES, self._axes, self._taken)
        root.stored_as_floats(
            name for name, one in self._weights.items() if one.is_floating_point()
        )
        inputs = [
            declared(name, example.dtype, shape)
            for (name, example), shape in zip(
                call.inputs.items(), captured.axes.shapes(), strict=True
            )
        ]
        graph = self._graph(root.inner(), captured.tree, list(self.outputs), [])
        graph.input.extend(inputs)
        graph.initializer.extend(tensor_proto(one, name) for name, one in self._weights.items())
        opsets = [helper.make_opsetid("", _OPSET), helper.make_opsetid("rondo", 1)]
        model = helper.make_model(
            graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="rondo"
        )
        metadata = {
            "rondo.ties": json.dumps(call.ties),
            "rondo.module": json.dumps(self._description()),
        }
        updated: Sequence[str] = ()
        try:
            updated = self._add_training(model, root)
        except Refusal as refusal:
            metadata["rondo.untrainable"] = f"in training mode, {'; '.join(refusal.args)}"
        frozen = [
            name
            for name, one in call.weights.items()
            if not one.requires_grad and name not in updated
        ]
        helper.set_model_props(model, metadata | {"rondo.frozen": json.dumps(frozen)})
        used = [model.graph, *(one.algorithm for one in model.training_info)]
        if any(node.op_type == "Detach" for one in used for node in _all_nodes(one)):
            body = [helper.make_node("Identity", ["x"], ["y"])]
            model.functions.append(
                helper.make_function("rondo", "Detach", ["x"], ["y"], body, opsets[:1])
            )
        else:
            del model.opset_import[1:]
        if model.ByteSize() > _LARGEST_FILE:
            raise Refusal("its weights are over 2 GiB, which is more than an ONNX file holds")
        return model.SerializeToString(deterministic=True)  # type: ignore[no-any-return]

    def _description(self) -> dict[str, Any]:
        call = self._captured.call
        parameters = [
            {"name": one.name, "kind": one.kind.name}
            | (
                {"default": one.default}
                if isinstance(one.default, bool | int | float | str | None)
                else {}
            )
            for one in call.signature.parameters.values()
        ]
        return {"parameters": parameters, "arguments": call.arguments, "results": self._results}

    def _add_training(self, model: onnx.ModelProto, root: Builder) -> list[str]:
        """Gives the weights that a step in training mode replaces."""
        tree = self._captured.in_training()
        if alike(tree, self._captured.tree):
            return []
        updated = list(dict.fromkeys(name for one in graphs(tree) for name in one.updates))
        if trained := [name for name in updated if self._captured.call.weights[name].requires_grad]:
            raise Refusal(f"its forward changes the parameters {', '.join(trained)}")
        names = [root.fresh(f"training_{name}") for name in (*self.outputs, *updated)]
        algorithm = self._graph(root.inner(), tree, names, updated)
        info = model.training_info.add(algorithm=algorithm)
        for key, name in zip(updated, names[len(self.outputs) :], strict=True):
            info.update_binding.add(key=key, value=name)
        return updated

    def _graph(
        self, g: Builder, tree: Tree, names: list[str], updated: list[str]
    ) -> onnx.GraphProto:
        first = self._captured.first
        for one in graphs(tree):
            kinds = [[stored(value.dtype) for value in graph.outputs] for graph in (one, first)]
            if one.structure != first.structure or kinds[0] != kinds[1]:
                where = tree.guard.source if isinstance(tree, Branch) else ""
                raise Refusal(
                    located("its results differ in number or type from call to call", where)
                )
        types = [value.dtype for value in first.outputs] + [
            self._weights[name].dtype for name in updated
        ]
        results = self._results_of(g, tree, updated, types)
        if g.causes:
            raise Refusal(*g.causes)
        for name, result in zip(names, results, strict=True):
            g.nodes.append(helper.make_node("Identity", [result], [name], name))
        shapes = [self._shape(tree, place) for place in range(len(first.outputs))]
        shapes += [list(self._weights[name].shape) for name in updated]
        outputs = [declared(*one) for one in zip(names, types, shapes, strict=True)]
        graph = helper.make_graph(g.nodes, type(self._captured.call.module).__name__, [], outputs)
        _prune(graph)
        return graph

    def _results_of(
        self, g: Builder, tree: Tree, updated: list[str], types: list[torch.dtype]
    ) -> list[str]:
        if isinstance(tree, Graph):
            g.translate(tree.nodes())
            news = [
                g.typed(tree.updates[name], self._weights[name].dtype)
                if name in tree.updates
                else name
                for name in updated
            ]
            return [*map(g.name, tree.outputs), *news]
        assert isinstance(tree, Branch)
        condition = g.typed(tree.guard.condition, torch.bool)
        sides = {"then_branch": tree.then, "else_branch": tree.otherwise}
        known = [side for side in sides.values() if not isinstance(side, Unknown)]
        if len(known) == 1:
            met = condition if known[0] is tree.then else g.op("Not", condition)
            why = "the module was not captured at these sizes"
            return [
                g.checked(one, met, why) for one in self._results_of(g, known[0], updated, types)
            ]
        branches = {}
        for key, side in sides.items():
            inner = g.inner()
            results = self._results_of(inner, side, updated, types)
            branches[key] = inner.subgraph([], list(zip(results, types, strict=True)))
        return g.ops("If", len(types), condition, **branches)

    def _shape(self, tree: Tree, place: int) -> list[int | str | None]:
        """With no name for a size that differs between regions."""
        names = {symbol: sympy.Symbol(name) for name, symbol in self._captured.symbols.items()}
        own = self._captured.first.outputs[place].shape
        others = [one.outputs[place].shape for one in graphs(tree)]

        def size(axis: int) -> int | str | None:
            if any(len(shape) != len(own) or shape[axis] != own[axis] for shape in others):
                return None
            if not isinstance(own[axis], sympy.Basic):
                return int(own[axis])
            return str(names[own[axis]]) if own[axis] in names else None

        return [size(axis) for axis in range(len(own))]


def _as_stored(weight: torch.Tensor) -> torch.Tensor:
    floats = weight.detach().float()
    return floats if weight.is_floating_point() or floats.to(weight.dtype).equal(weight) else weight


def _subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [one.g for one in node.attribute if one.HasField("g")]


def _all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for inner in _subgraphs(node):
            yield from _all_nodes(inner)


def _prune(graph: onnx.GraphProto) -> set[str]:
    """Drops the nodes that no output needs. Gives the names that the others read."""
    read = {one.name for one in graph.output}
    for place in reversed(range(len(graph.node))):
        node = graph.node[place]
        if read.isdisjoint(node.output):
            del graph.node[place]
        else:
            read = read.union(node.input, *map(_prune, _subgraphs(node)))
    return read
