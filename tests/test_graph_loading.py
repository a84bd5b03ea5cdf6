"""A graph's file and config: what is refused, suggested and hashed."""

import json
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
from graph_clients import client_of, kernel_of, lstm_weights, normal
from harness import BOUNDS, Server
from inference import assert_same
from onnx.helper import make_node
from onnx_files import copy_as_unknown, save_graph

STATE = {"state": [{"input": "state", "output": "stateN"}]}


def test_a_bad_config_is_refused_by_name(data, tmp_path):
    configs = {
        '"other"': {"state": [{"input": "other", "output": "stateN"}]},
        "batchAxis": {"state": [STATE["state"][0] | {"batchAxis": 3}]},
        "declares [2, -1, 128]": {"state": [STATE["state"][0] | {"shape": [1, 1, 128]}]},
        "at most 256 values": {"state": [STATE["state"][0] | {"first": [0] * 257}]},
        '"speaker"': {"held": [{"input": "speaker"}]},
        "no i64": {"constants": {"sr": 0.5}},
        "no input": {"constants": {"rate": 1}},
        "one input left": STATE | {"overlap": 64},
        "ONNX Runtime does not take": {"precision": "f16"},
    }
    for index, config in enumerate(configs.values()):
        (tmp_path / f"{index:02}.onnx").symlink_to(data / "onnx/silero_vad.onnx")
        (tmp_path / f"{index:02}.json").write_text(json.dumps(config))
    with Server(tmp_path, "--devices=cpu") as server:
        for cause, info in zip(configs, server.models().values(), strict=True):
            assert cause in info["refusal"]


def suggested_pairs(info):
    (note,) = (note for note in info.notes if "guess" in note)
    return json.loads(note[note.index("{") :])["state"]


@pytest.mark.parametrize("spelled_out", [False, True])
def test_the_suggested_pairs_follow_the_structure_and_not_names_or_order(tmp_path, spelled_out):
    nodes = [
        make_node(
            "LSTM",
            ["x", "w", "r", "", "", "mem", "mem_cell"],
            ["", "mem_b", "mem_a"],
            hidden_size=4,
        )
    ]
    if spelled_out:
        nodes = [
            make_node("Add", ["x", "mem"], ["sum"]),
            make_node("Sigmoid", ["sum"], ["gate"]),
            make_node("Mul", ["gate", "mem_cell"], ["kept"]),
            make_node("Add", ["kept", "gate"], ["mem_a"]),
            make_node("Tanh", ["mem_a"], ["squashed"]),
            make_node("Mul", ["gate", "squashed"], ["mem_b"]),
        ]
    nodes.append(make_node("Erf", ["mem_b"], ["y"]))
    inputs = dict.fromkeys(["x", "mem", "mem_cell"], (1, 1, 4))
    outputs = dict.fromkeys(["mem_a", "mem_b", "y"], (1, 1, 4))
    ports = ({name: list(shape) for name, shape in own.items()} for own in (inputs, outputs))
    save_graph(tmp_path, "m", nodes, *ports, lstm_weights(4, 4))
    with client_of(tmp_path) as client:
        assert suggested_pairs(client.model("m")) == [
            {"input": "mem", "output": "mem_b"},
            {"input": "mem_cell", "output": "mem_a"},
        ]


def test_each_real_model_is_suggested_its_own_pairs(data, tmp_path):
    configs = {path.stem: json.loads(path.read_text()) for path in data.glob("corpus/*.json")}
    for name in configs:
        copy_as_unknown(data / f"corpus/{name}.onnx", tmp_path / f"{name}.onnx")
        (tmp_path / f"{name}.json").write_text('{"graph": true}')
    configs["wind_generator"]["state"][0]["keepOutput"] = True
    with client_of(tmp_path) as client:
        for name, config in configs.items():
            want = [{k: v for k, v in own.items() if k != "batchAxis"} for own in config["state"]]
            assert suggested_pairs(client.model(name)) == want, name


def test_a_key_enters_the_hash_only_where_it_changes_what_is_computed(data, tmp_path):
    pair = {"input": "state", "output": "output_1"}
    same = [pair, pair | {"batchAxis": 0}, pair | {"keepOutput": False}]
    others = [pair | {"keepOutput": True}, pair | {"first": [10]}, pair | {"first": [0, 10]}]
    configs = [{"state": [own]} for own in same + others]
    configs += [configs[0] | {"held": [{"input": "time"}]}, configs[0] | {"precision": "bf16"}]
    for index, config in enumerate(configs):
        (tmp_path / f"{index}.onnx").symlink_to(data / "corpus/wind_generator.onnx")
        (tmp_path / f"{index}.json").write_text(json.dumps(config))
    with client_of(tmp_path) as client:
        hashes = [info.hash for info in client.models().values()]
    assert all(hashes)
    assert len(set(hashes[: len(same)])) == 1
    assert len(set(hashes)) == len(configs) - len(same) + 1


@pytest.mark.parametrize("precision", ["f16", "bf16"])
def test_a_graph_takes_a_precision(data, tmp_path, device, precision):
    shutil.copy(data / "corpus/b2w_policy.onnx", tmp_path / "m.onnx")
    (tmp_path / "m.json").write_text(json.dumps({"graph": True, "precision": precision}))
    inputs = {
        "obs": normal(1, 60) / 2,
        "h_in": normal(1, 1, 256) / 4,
        "c_in": normal(1, 1, 256) / 4,
    }
    wanted = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, inputs)
    with client_of(tmp_path, device) as client:
        assert client.model("m").precision == precision
        got = client.infer("m", inputs)
        for port, want in zip(client.model("m").outputs, wanted, strict=True):
            assert_same(got[port.name], want, BOUNDS[precision][0])


def test_an_lstm_in_f64_is_refused_at_load(tmp_path):
    nodes = [make_node("LSTM", ["x", "w", "r"], ["y"], hidden_size=4)]
    ports = {"x": ([5, 1, 3], "d")}, {"y": ([5, 1, 1, 4], "d")}
    save_graph(tmp_path, "m", nodes, *ports, lstm_weights(3, 4, "d"))
    with client_of(tmp_path) as client:
        assert "no LSTM in f64" in client.models()["m"].refusal


def test_what_import_folds_is_within_the_memory_limit(tmp_path):
    nodes = [
        make_node("Add", ["rows", "columns"], ["table"]),
        make_node("ReduceMax", ["table"], ["most"], keepdims=0),
        make_node("Add", ["x", "most"], ["y"]),
    ]
    weights = {"rows": normal(5000, 1), "columns": normal(1, 5000)}
    save_graph(tmp_path, "m", nodes, {"x": [1]}, {"y": [1]}, weights)
    with Server(tmp_path, "--devices=cpu", "--max-device-bytes=32MiB") as server:
        info = server.models()["m"]
        assert "the engine cannot take it" in info["refusal"] + info["engineReason"]


def test_nodes_out_of_order_and_external_data_with_no_length_are_served(tmp_path):
    nodes = [make_node("Add", ["scaled", "b"], ["y"]), make_node("Mul", ["x", "a"], ["scaled"])]
    weights = {"a": np.float32([2, 3]), "b": np.float32([10, 20])}
    file = save_graph(tmp_path, "m", nodes, {"x": [2]}, {"y": [2]}, weights)
    (tmp_path / "m.data").write_bytes(b"".join(own.raw_data for own in file.graph.initializer))
    for index, tensor in enumerate(file.graph.initializer):
        onnx.external_data_helper.set_external_data(tensor, "m.data", offset=8 * index)
        tensor.ClearField("raw_data")
    (tmp_path / "m.onnx").write_bytes(file.SerializeToString())
    with client_of(tmp_path) as client:
        assert kernel_of(client, "m") == "graph"
        assert_same(client.infer("m", {"x": np.float32([1, 1])})["y"], np.float32([12, 23]))
