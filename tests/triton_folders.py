"""Small models in the folders of a Triton repository, and sequences of requests to them."""

import numpy as np
import onnxruntime
from inference import infer
from onnx.helper import make_node as node
from onnx_files import save_graph

F32 = 1  # ONNX's number for it.
STATE = """state { input_name: "was" output_name: "now" data_type: TYPE_FP32 dims: [ 2 ] %s }"""
FROM_FILE = """initial_state { data_type: TYPE_FP32 dims: [ 2 ] data_file: "first" }"""
CONTROLS = """control_input [
  { name: "START" control [ { kind: CONTROL_SEQUENCE_START fp32_false_true: [ -1, 3 ] } ] },
  { name: "READY" control [ { kind: CONTROL_SEQUENCE_READY bool_false_true: [ false, true ] } ] },
  { name: "END" control [ { kind: CONTROL_SEQUENCE_END int32_false_true: [ 5, 7 ] } ] },
  { name: "ID" control [ { kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_INT64 } ] }
]"""


def save(folder, name, graph, config="", file="net", version=1, first=None):
    """`graph` has save_graph's nodes, inputs, outputs and weights."""
    (own := folder / name / str(version)).mkdir(parents=True, exist_ok=True)
    save_graph(own, file, *graph)
    (folder / name / "config.pbtxt").write_text(config)
    if first is not None:
        (folder / name / "initial_state").mkdir()
        np.float32(first).tofile(folder / name / "initial_state/first")
    return own / f"{file}.onnx"


def sequences(*settings):
    return f"max_batch_size: 4 sequence_batching {{ {' '.join(settings)} }}\n"


def total(scale=1):
    """y is the scaled sum of a sequence's x. The sizes of its state are open."""
    nodes = [node("Add", ["x", "was"], ["now"]), node("Mul", ["now", "scale"], ["y"])]
    shapes = {"x": ["B", 2], "was": ["B", "N"]}, {"y": ["B", 2], "now": ["B", 2]}
    return nodes, *shapes, {"scale": np.float32([scale, scale])}


def echo_of_controls():
    """y has x and then each control."""
    types = {"START": np.float32, "READY": np.bool_, "END": np.int32, "ID": np.int64}
    nodes = [node("Cast", [name], [f"{name}.f32"], to=F32) for name in types]
    nodes.append(node("Concat", ["x", *(f"{name}.f32" for name in types)], ["y"], axis=1))
    inputs = {"x": ["B", 2]} | {name: (["B", 1], kind) for name, kind in types.items()}
    return nodes, inputs, {"y": ["B", 6]}


def gru(inputs=2, hidden=2):
    """It is a bare stack, whose state is `was` and `now`."""
    random = np.random.default_rng(0)
    weights = {
        "w": np.float32(random.normal(size=(1, 3 * hidden, inputs))),
        "r": np.float32(random.normal(size=(1, 3 * hidden, hidden))),
        "axis": np.int64([1]),
    }
    nodes = [
        node("GRU", ["x", "w", "r", "", "", "was"], ["all", "now"], hidden_size=hidden),
        node("Squeeze", ["all", "axis"], ["y"]),
    ]
    state = [1, "B", hidden]
    shapes = {"x": ["T", "B", inputs], "was": state}, {"y": ["T", "B", hidden], "now": state}
    return nodes, *shapes, weights


def scaled():
    """b is each row of a, times that row's n. Its n has the batch's axis alone, as its m has."""
    nodes = [
        node("Unsqueeze", ["n", "axis"], ["column"]),
        node("Mul", ["a", "column"], ["b"]),
        node("Neg", ["n"], ["m"]),
    ]
    return nodes, {"a": ["B", 2], "n": ["B"]}, {"b": ["B", 2], "m": ["B"]}, {"axis": np.int64([1])}


RESHAPES = """max_batch_size: 4
input [ { name: "a" dims: [ 2, 1 ] reshape { shape: [ 2 ] } },
        { name: "n" dims: [ 1 ] reshape { shape: [ ] } } ]
output [ { name: "b" dims: [ 2 ] }, { name: "m" dims: [ 1 ] reshape { shape: [ ] } } ]
"""


def run_file(path, **inputs):
    session = onnxruntime.InferenceSession(path)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, inputs), strict=True))


def run_sequence(server, model, requests, sequence_id=9):
    return [
        infer(
            server,
            model,
            inputs,
            sequence_id=sequence_id,
            sequence_start=index == 0,
            sequence_end=index == len(requests) - 1,
        )
        for index, inputs in enumerate(requests)
    ]


def names(tensors):
    return [tensor["name"] for tensor in tensors]
