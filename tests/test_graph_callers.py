"""Calls of one graph that arrive together, and never affect each other."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from graph_clients import client_of, lstm_weights, normal
from harness import Server
from inference import assert_same, infer
from onnx.helper import make_node
from onnx_files import save_graph
from tritonclient.utils import InferenceServerException


@pytest.mark.parametrize(
    ("nodes", "alone"),
    [
        ([make_node("CumSum", ["t", "axis"], ["y"])], lambda t: t),
        (
            [make_node("ReduceMax", ["t"], ["most"]), make_node("Div", ["t", "most"], ["y"])],
            lambda t: t / t.amax(-1, keepdim=True),
        ),
    ],
)
def test_calls_are_never_joined_where_their_rows_would_mix(tmp_path, nodes, alone):
    rows = ["n", 50000]
    config = {"state": [{"input": "s", "output": "t"}]}
    ports = {"x": rows, "s": rows}, {"y": rows, "t": rows}
    nodes = [make_node("Add", ["x", "s"], ["t"]), *nodes]
    save_graph(tmp_path, "sum", nodes, *ports, {"axis": np.int64(0)}, config)
    x = torch.rand(2, 4, 50000) * torch.arange(1, 5)[:, None]
    with Server(tmp_path, "--devices=cpu") as server:
        assert_same(
            server.call("forward", "sum", {"x": x})["y"].numpy(), alone(x.cumsum(0)).numpy()
        )
        assert "by graph" in server.summary
        with pytest.raises(InferenceServerException, match="needs values"):
            infer(server, "sum", {"x": np.zeros((0, 50000), "f")})


def save_tagger(folder):
    nodes = [
        make_node("LSTM", ["x", "w", "r"], ["h"], hidden_size=16),
        make_node("MatMul", ["h", "head"], ["scores"]),
        make_node("ArgMax", ["scores"], ["y"], axis=-1, keepdims=0),
    ]
    ports = {"x": ["t", "b", 16]}, {"y": (["t", 1, "b"], np.int64)}
    save_graph(folder, "m", nodes, *ports, lstm_weights(16, 16) | {"head": normal(16, 5)})
    return lambda _: normal(20, 1, 16)


def save_normalizer(folder):
    nodes = [
        make_node("Cast", ["x"], ["wide"], to=onnx.TensorProto.FLOAT),
        make_node("Abs", ["wide"], ["size"]),
        make_node("ReduceMax", ["size"], ["most"]),
        make_node("Div", ["wide", "most"], ["y"]),
    ]
    save_graph(folder, "m", nodes, {"x": (["b", 64], np.int16)}, {"y": ["b", 64]})
    return lambda index: (normal(1, 64) * 20 * (index + 1)).astype(np.int16)


def save_quantized_classifier(folder):
    nodes = [
        make_node("DynamicQuantizeLinear", ["x"], ["bytes", "scale", "zero"]),
        make_node("MatMulInteger", ["bytes", "w", "zero"], ["sums"]),
        make_node("Cast", ["sums"], ["wide"], to=onnx.TensorProto.FLOAT),
        make_node("Mul", ["wide", "scale"], ["y"]),
    ]
    weights = {"w": (normal(16, 4) * 10).astype(np.int8)}
    save_graph(folder, "m", nodes, {"x": ["b", 16]}, {"y": ["b", 4]}, weights)
    return lambda index: normal(1, 16) * (index + 1)


@pytest.mark.parametrize("save", [save_tagger, save_normalizer, save_quantized_classifier])
def test_calls_at_once_each_give_what_they_would_alone(tmp_path, device, save):
    calls = [{"x": x} for x in map(save(tmp_path), range(200))]
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    with Server(tmp_path, f"--devices={device}") as server, ThreadPoolExecutor(50) as pool:
        replies = pool.map(lambda inputs: infer(server, "m", inputs), calls)
        for inputs, reply in zip(calls, replies, strict=True):
            assert_same(reply["y"], session.run(None, inputs)[0])


def test_more_shapes_than_the_cache_holds_are_served_at_once(tmp_path):
    nodes = [make_node("Softmax", ["x"], ["y"])]
    save_graph(tmp_path, "m", nodes, {"x": ["n"]}, {"y": ["n"]})
    calls = [normal(1 + index % 150) for index in range(400)]
    with client_of(tmp_path) as client, ThreadPoolExecutor(8) as pool:
        replies = pool.map(lambda x: client.infer("m", {"x": x})["y"], calls)
        for x, y in zip(calls, replies, strict=True):
            assert_same(y, np.exp(x) / np.exp(x).sum())


def test_a_call_that_its_graph_fails_on_fails_alone(tmp_path):
    nodes = [make_node("Gather", ["table", "id"], ["row"]), make_node("Add", ["row", "s"], ["t"])]
    nodes.append(make_node("Greater", ["t", "two"], ["large"]))
    ports = {"id": (["n"], np.int64), "s": ["n"]}, {"large": (["n"], bool), "t": ["n"]}
    weights = {"table": np.float32([0, 1]), "two": np.float32(2)}
    save_graph(
        tmp_path, "count", nodes, *ports, weights, {"state": [{"input": "s", "output": "t"}]}
    )

    def count(sequence):
        seen = []
        for step, token in enumerate([1, 1, 7 * (sequence % 2), 1]):
            place = {"sequence_id": sequence, "sequence_start": step == 0}
            try:
                seen.append(infer(server, "count", {"id": np.int64([token])}, **place)["large"][0])
            except InferenceServerException as error:
                seen.append("Gather" in error.message() and "failed")
        return seen

    with Server(tmp_path, "--devices=cpu") as server, ThreadPoolExecutor(16) as pool:
        for sequence, seen in enumerate(pool.map(count, range(1, 33)), 1):
            assert seen == [False, False, "failed" if sequence % 2 else False, True]
