"""Names a bare stack's weights and layers as the server reads them."""

import json
import re
from collections import Counter
from typing import Any

from torch import Tensor

from rondo.torch._capture.causes import Refusal
from rondo.torch._capture.graph import Node, Value, needed
from rondo.torch._capture.scalars import known
from rondo.torch._files import safetensors
from rondo.torch._stack.flow import Flow, weights_of
from rondo.torch._stack.proof import Stack, same_layers

_PARTS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr")
_MARKS = ("dropout", "detach")
# What a parametrization, weight norm or spectral norm makes of a weight's name.
_ORIGINAL = re.compile(r"parametrizations\.(\w+)\..*|(\w+?)_(?:orig|raw|[guv])$")


def _child(module: str, name: str) -> str:
    return f"{module}.{name}" if module else name


def _sources(value: Value) -> list[str]:
    """The entries of the state_dict that it is computed from."""
    read = [value, *(one for node in needed([value]) for one in node.inputs())]
    return [one.name for one in read if one.name is not None]


class _Weights:
    def __init__(self, stack: Stack) -> None:
        self._call = stack.captured.call
        self.stored: dict[str, Tensor] = {}
        self.ties: dict[str, str] = {}
        self.computed: list[str] = []
        self._names: dict[Value, str] = {}
        self._unnamed = 0

    def stored_name(self, value: Value) -> str:
        return self._names[_undetached(value)]

    def _own_names(self, value: Value) -> list[str]:
        """Those that its module knows it by."""
        names = [_ORIGINAL.sub(lambda found: found[1] or found[2], one) for one in _sources(value)]
        name = _undetached(value).name
        return (
            names
            if name is None
            else [name, *(one for one, kept in self._call.ties.items() if kept == name)]
        )

    def _store(self, value: Value, name: str) -> None:
        value = _undetached(value)
        if value not in self._names:
            if any(one.endswith("_mask") for one in _sources(value)):
                raise Refusal(f'"{name}" has a pruning mask')
            elements = (
                self._call.weights[value.name]
                if value.name in self._call.weights
                else known(value, self._call.weights)
            )
            if elements is None:
                raise Refusal(f'"{name}" depends on more than its weights')
            self._names[value] = value.name or name
            self.stored[self._names[value]] = elements
            if value.node is not None and _sources(value):
                self.computed.append(name)
        kept = self._names[value]
        others = [name, *(self._own_names(value) if value.name else ())]
        self.ties |= {one: kept for one in others if one != kept}

    def add_layer(self, node: Node) -> str:
        """Gives its module's name."""
        weight, bias = node.args["weight"], node.args.get("bias")
        paths = [
            one.removesuffix("weight").removesuffix(".")
            for one in self._own_names(weight)
            if one.split(".")[-1] == "weight"
        ]
        everything = {*self._call.weights, *self._call.ties}
        if bias is None:
            paths.sort(key=lambda one: _child(one, "bias") in everything)
            paths = [
                one
                for one in paths
                if node.op == "embedding" or _child(one, "bias") not in everything
            ]
        else:
            paths = [one for one in paths if _child(one, "bias") in self._own_names(bias)]
        if _undetached(weight).name is None:
            paths = [
                one for one in paths if _child(one, "weight") not in {*everything, *self.stored}
            ]
        if not paths:
            paths, self._unnamed = [f"unnamed{self._unnamed}"], self._unnamed + 1
        self._store(weight, _child(paths[0], "weight"))
        if bias is not None:
            self._store(bias, _child(paths[0], "bias"))
        return paths[0]

    def add_stack(self, node: Node) -> None:
        names = [
            name for one in weights_of(node) if one is not None for name in self._own_names(one)
        ]
        found = [
            match
            for name in names
            if (match := re.fullmatch(r"(.*?)\.?(?:weight|bias)_[ih]h(_l\d.*)?", name))
        ]
        path, numbered = (found[0][1], bool(found[0][2])) if found else ("rnn", True)
        for layer, ways in enumerate(node.args["weights"]):
            for way, weights in enumerate(ways):
                ending = f"_l{layer}{'_reverse' * way}" * numbered
                for part, value in zip(_PARTS, weights, strict=True):
                    if value is not None:
                        self._store(value, _child(path, part + ending))


def _undetached(value: Value) -> Value:
    while value.node is not None and value.node.op == "detach":
        value = value.node.args["x"]
    return value


def _config(flow: Flow, weights: _Weights) -> dict[str, Any]:
    config: dict[str, Any] = {
        "before": [],
        "recurrent": {},
        "after": [{"lastStep": True}] * flow.last,
    }
    side = "before"
    for node in flow.layers:
        if node.op == "recurrence":
            weights.add_stack(node)
            side, activation = "after", node.args["cell"].partition("_")[2]
            config["recurrent"] = {"activation": activation} if activation else {}
        elif node.op in ("embedding", "linear"):
            padding = (
                {} if node.args.get("padding") is None else {"paddingId": node.args["padding"]}
            )
            config[side].append({node.op: weights.add_layer(node)} | padding)
        elif node.op not in _MARKS:
            config[side].append({"activation": node.op})
    return {key: part for key, part in config.items() if part}


def _dropout(flow: Flow) -> dict[str, Any]:
    """Of each layer's input, and of the last one's output."""
    rates: dict[str, Any] = {"before": [0.0], "stack": 0.0, "after": [0.0] * (1 + flow.last)}
    side = "before"
    for node in flow.layers:
        if node.op == "dropout":
            earlier = rates[side][-1]
            rates[side][-1] = earlier + node.args["p"] - earlier * node.args["p"]
        elif node.op == "recurrence":
            side, rates["stack"] = "after", node.args["dropout"]
        elif node.op not in ("embedding", "detach"):
            rates[side].append(0.0)
    return rates


def _frozen(flow: Flow, stack: Stack, names: list[list[str]]) -> list[str]:
    """`names` has those of each layer's weights."""
    layers = [one for one in flow.layers if one.op not in _MARKS]
    cut = max((at for at, one in enumerate(flow.layers) if one.op == "detach"), default=0)
    trains: dict[str, set[bool]] = {}
    for node, own in zip(layers, names, strict=True):
        for name, value in zip(own, filter(None, weights_of(node)), strict=True):
            wanted = any(stack.captured.call.weights[one].requires_grad for one in _sources(value))
            trains.setdefault(name, set()).add(
                wanted and value.has_gradient and flow.layers.index(node) >= cut
            )
    if mixed := [name for name, uses in trains.items() if len(uses) > 1]:
        raise Refusal(f'only some of the uses of "{mixed[0]}" give it a gradient')
    return [name for name, uses in trains.items() if uses == {False}]


def stack_file(stack: Stack) -> tuple[list[bytes], dict[str, Any]]:
    """The file's parts, and its config."""
    flow, weights = stack.flow, _Weights(stack)
    if any(one.op == "dropout" for one in flow.layers):
        raise Refusal("it has dropout in evaluation mode")
    config = _config(flow, weights)
    layers = [one for one in flow.layers if one.op not in _MARKS]
    names = [[weights.stored_name(one) for one in weights_of(node) if one] for node in layers]
    uses = Counter(name for own in names for name in own)
    if shared := [name for name in names[layers.index(flow.stack)] if uses[name] > 1]:  # type: ignore[arg-type]
        raise Refusal(f'its stack has the weight "{shared[0]}" in two places')
    metadata = {"rondo.layout": "batch_first" if stack.axis else "time_first"} | weights.ties
    try:
        metadata |= _training(stack, weights, names)
    except Refusal as refusal:
        metadata["rondo.untrainable"] = (
            f"{'; '.join(refusal.args)}. Save the module as .onnx to train it"
        )
    return safetensors(weights.stored, metadata), config


def _training(stack: Stack, weights: _Weights, names: list[list[str]]) -> dict[str, str]:
    if weights.computed:
        raise Refusal(f'"{weights.computed[0]}" is computed from other weights')
    try:
        flow = stack.in_training()
    except Refusal as refusal:
        raise Refusal(*(f"in training mode, {cause}" for cause in refusal.args)) from None
    if not same_layers(flow, stack.flow, _MARKS) or flow.last != stack.flow.last:
        raise Refusal("it has other layers in training mode")
    metadata, rates = {}, _dropout(flow)
    if frozen := _frozen(flow, stack, names):
        metadata["rondo.frozen"] = json.dumps(frozen)
    if any([*rates["before"], rates["stack"], *rates["after"]]):
        metadata["rondo.dropout"] = json.dumps(rates)
    return metadata
