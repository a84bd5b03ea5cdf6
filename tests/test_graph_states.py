"""The kinds of state that a server holds for a graph."""

import json
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from graph_clients import client_of, kernel_of, lstm_weights, normal
from harness import Server
from inference import assert_same, infer
from onnx.helper import make_node
from onnx_files import save_graph
from tritonclient.utils import InferenceServerException

import rondo


def save_counter(folder, config):
    """It sums the rows of a table, and counts its steps in an integer."""
    nodes = [
        make_node("Gather", ["table", "id"], ["row"]),
        make_node("Add", ["sum", "row"], ["next_sum"]),
        make_node("Add", ["count", "one"], ["next_count"]),
        make_node("Cast", ["next_count"], ["wide"], to=onnx.TensorProto.FLOAT),
        make_node("Div", ["next_sum", "wide"], ["mean"]),
    ]
    inputs = {"id": (["n"], np.int64), "sum": ["n"], "count": ([], np.int64)}
    outputs = {"mean": ["n"], "next_count": ([], np.int64), "next_sum": ["n"]}
    weights = {"table": np.float32([0, 10, 20]), "one": np.int64(1)}
    save_graph(folder, "mean", nodes, inputs, outputs, weights, config)


COUNTER = {"state": [{"input": name, "output": f"next_{name}"} for name in ("sum", "count")]}


def test_one_bad_token_id_among_a_hundred_sequences_fails_alone(tmp_path, device):
    save_counter(tmp_path, COUNTER)
    ids, tokens = range(100), np.ones(100, np.int64)
    with client_of(tmp_path, device) as client, client.stream("mean") as stream:
        stream.open(*ids)
        stream.feed_many(ids, tokens)
        with pytest.raises(rondo.SequenceError, match="Gather") as error:
            stream.feed_many(ids, np.where(np.arange(100) == 37, 3, 2))
        assert error.value.reply.errors.keys() == {37}
        assert_same(error.value.reply.y[:, 0], np.where(np.arange(100) == 37, 0, 15))
        assert_same(stream.feed_many([36, 37], np.int64([0, 0]))[:, 0], np.float32([10, 5]))


def test_a_state_of_integers_is_exact_and_goes_through_a_snapshot(tmp_path, device):
    first = (1 << 40) + 1
    save_counter(
        tmp_path, {"state": [COUNTER["state"][0], COUNTER["state"][1] | {"first": [first]}]}
    )
    with client_of(tmp_path, device) as client, client.stream("mean") as stream:
        stream.open(1)
        stream.feed(1, np.int64([1, 2]))
        stream.import_(2, stream.export(1))
        stream.feed(2, np.int64([1]))
        total, count = (tensor.data for tensor in stream.export(2).state)
    assert (np.frombuffer(total, "f"), np.frombuffer(count, np.int64)) == (40, first + 3)


def test_an_open_state_follows_the_batch_of_a_call_whatever_its_axis(tmp_path, device):
    nodes = [make_node("LSTM", ["x", "w", "r", "", "", "h", "c"], ["y", "hn", "cn"], hidden_size=4)]
    state = [1, "batch", 4]
    inputs = {"x": ["steps", "batch", 3], "h": state, "c": state}
    outputs = {"y": ["steps", 1, "batch", 4], "hn": state, "cn": state}
    pairs = [{"input": "h", "output": "hn", "first": [1]}, {"input": "c", "output": "cn"}]
    save_graph(tmp_path, "m", nodes, inputs, outputs, lstm_weights(3, 4), {"state": pairs})
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    with client_of(tmp_path, device) as client:
        for steps, batch in ((5, 2), (2, 5), (1, 1), (5, 2)):
            x, c = normal(steps, batch, 3), np.zeros((1, batch, 4), "f")
            want = session.run(None, {"x": x, "h": c + np.float32([1, 0, 0, 0]), "c": c})[0]
            assert_same(client.infer("m", {"x": x})["y"], want)


def test_states_with_no_batch_axis_or_a_mislabelled_one_are_streamed(data, tmp_path, device):
    shutil.copy(data / "corpus/nam_lstm.onnx", tmp_path / "none.onnx")
    file = onnx.load(tmp_path / "none.onnx")
    for state in file.graph.input[1:]:
        state.type.tensor_type.shape.dim[0].dim_param = "batch"  # They are the layers.
    onnx.save(file, tmp_path / "mislabelled.onnx")
    pairs = [{"input": f"{name}in", "output": f"{name}out"} for name in "hc"]
    (tmp_path / "none.json").write_text(json.dumps({"state": pairs}))
    shaped = [pair | {"shape": [3, 24]} for pair in pairs]
    (tmp_path / "mislabelled.json").write_text(json.dumps({"state": shaped}))
    x, zeros = normal(3, 128) / 4, np.zeros((3, 24), "f")
    session = onnxruntime.InferenceSession(tmp_path / "none.onnx")
    want = session.run(None, {"x": x.ravel(), "hin": zeros, "cin": zeros})[0].reshape(x.shape)
    with client_of(tmp_path, device) as client:
        for model in ("none", "mislabelled"):
            assert kernel_of(client, model) == "graph"
            with client.stream(model) as stream:
                stream.open(1)
                assert_same(np.concatenate([stream.feed(1, row[None]) for row in x]), want)


def test_a_held_input_is_set_once_for_a_sequence(tmp_path):
    nodes = [make_node("Mul", ["x", "gain"], ["y"])]
    config = {"held": [{"input": "gain"}]}
    save_graph(tmp_path, "m", nodes, {"x": [2], "gain": [1]}, {"y": [2]}, (), config)
    x, gain = {"x": np.float32([1, 2])}, {"gain": np.float32([3])}
    with Server(tmp_path, "--devices=cpu") as server:
        with pytest.raises(InferenceServerException, match="needs it once"):
            infer(server, "m", x, sequence_id=1, sequence_start=True)
        for inputs, place in (
            (x | gain, {}),
            (x | gain, {"sequence_id": 1, "sequence_start": True}),
            (x, {"sequence_id": 1}),
        ):
            assert_same(infer(server, "m", inputs, **place)["y"], np.float32([3, 6]))
        with pytest.raises(InferenceServerException, match="only with sequence_start"):
            infer(server, "m", x | gain, sequence_id=1)


def test_a_step_keeps_off_the_configs_batch_axis_where_the_state_has_none(tmp_path):
    nodes = [
        make_node("ReduceSum", ["x", "zero"], ["sum"]),
        make_node("Add", ["sum", "s"], ["t"]),
        make_node("Identity", ["t"], ["y"]),
    ]
    ports = {"x": ["steps", "batch"], "s": [1, 1]}, {"y": [1, "batch"], "t": [1, "batch"]}
    config = {"state": [{"input": "s", "output": "t"}], "batchAxis": 1}
    save_graph(tmp_path, "sum", nodes, *ports, {"zero": np.int64([0])}, config)
    with Server(tmp_path, "--devices=cpu") as server:
        y = server.call("forward", "sum", {"x": torch.ones(2, 1, 3)})["y"]
    assert y.flatten().tolist() == [3, 6]
