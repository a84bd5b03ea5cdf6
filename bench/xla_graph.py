"""Traces an ONNX graph in JAX, for one stream at fixed shapes.

Whatever depends on constants and shapes alone is folded here, If included.
"""

from collections.abc import Iterator

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator
from xla_rules import RULES, Node, Value, is_constant

Values = dict[str, Value]


def trace_model(model: onnx.ModelProto, inputs: Values) -> Values:
    opset = max(own.version for own in model.opset_import if own.domain in ("", "ai.onnx"))
    names = [output.name for output in model.graph.output]
    return dict(zip(names, trace_graph(model.graph, inputs, opset), strict=True))


def trace_graph(graph: onnx.GraphProto, outer: Values, opset: int) -> list[Value]:
    values = outer | {own.name: onnx.numpy_helper.to_array(own) for own in graph.initializer}
    for node in ready_nodes(graph, values):
        values.update(zip(node.output, trace_node(node, values, opset), strict=False))
    return [values[output.name] for output in graph.output]


def ready_nodes(graph: onnx.GraphProto, values: Values) -> Iterator[onnx.NodeProto]:
    """Gives each node once its inputs are in `values`. Edited files list nodes out of order."""
    waiting = list(graph.node)
    while waiting:
        for index, node in enumerate(waiting):
            if all(name in values for name in node.input if name):
                yield waiting.pop(index)
                break
        else:
            raise ValueError(f"nothing computes the inputs of {waiting[0].name}")


def trace_node(proto: onnx.NodeProto, values: Values, opset: int) -> list[Value]:
    inputs: list[Value] = [values[name] if name else None for name in proto.input]
    attributes = {own.name: onnx.helper.get_attribute_value(own) for own in proto.attribute}
    operator = proto.op_type
    if operator == "If":
        branch = attributes["then_branch" if inputs[0].item() else "else_branch"]
        return trace_graph(branch, values, opset)
    # ONNX's evaluator refuses some forms of Unsqueeze that exporters write.
    if all(map(is_constant, inputs)) and operator != "Unsqueeze":
        feeds = {name: values[name] for name in proto.input if name}
        folded = ReferenceEvaluator(proto, opsets={"": opset}).run(None, feeds)
        return [np.asarray(value) for value in folded]
    if operator not in RULES:
        raise NotImplementedError(f"the peer has no rule for {operator}")
    result = RULES[operator](Node(inputs, attributes, len(proto.output), opset))
    return result if isinstance(result, list) else [result]
