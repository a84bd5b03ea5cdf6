"""Makes small ONNX files."""

import json

import numpy as np
import onnx
from onnx import helper, numpy_helper


def copy_as_unknown(source, target):
    """The same graph, in a file that is not well known."""
    model = onnx.load(source)
    model.doc_string += "A copy."
    onnx.save(model, target)


def save_graph(folder, name, nodes, inputs, outputs, weights=(), config=None):
    """`inputs` has the shape of each by its name, with a dtype after it where that is not f32."""

    def declare(name, shape, dtype=np.float32):
        return helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape
        )

    def declared(values):
        return [declare(n, *(v if isinstance(v, tuple) else (v,))) for n, v in values.items()]

    constants = [numpy_helper.from_array(np.asarray(v), n) for n, v in dict(weights).items()]
    graph = helper.make_graph(nodes, name, declared(inputs), declared(outputs), constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)
    onnx.save(model, folder / f"{name}.onnx")
    if config is not None:
        (folder / f"{name}.json").write_text(json.dumps(config))
    return model
