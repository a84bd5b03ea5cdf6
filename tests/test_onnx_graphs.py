"""Graph models on the engine, whose state the server holds."""

import json
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from harness import BOUNDS, ROOT, RefusedError, Server, run, wait_until
from inference import assert_same, infer
from onnx.helper import make_node
from onnx_files import copy_as_unknown, save_graph
from tritonclient.utils import InferenceServerException

import rondo

STATE = {"state": [{"input": "state", "output": "stateN"}]}
SILERO = STATE | {"constants": {"sr": 16000}}


@pytest.fixture(scope="module")
def folder(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("graphs")
    for name, file, config in (
        ("bare", "silero_vad", None),
        ("whole", "silero_vad", SILERO),
        ("vad", "silero_vad", SILERO | {"overlap": 64}),
        ("dtln_bare", "dtln_1", None),
        ("dtln", "dtln_1", {"state": [{"input": "input_3", "output": "tf_op_layer_stack_2"}]}),
    ):
        copy_as_unknown(data / f"onnx/{file}.onnx", folder / f"{name}.onnx")
        if config:
            (folder / f"{name}.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="module")
def graphs(folder, device):
    with Server(folder, f"--devices={device}") as server:
        yield server


@pytest.fixture(scope="module")
def jfk(data):
    stored = np.load(data / "onnx/silero_vad.jfk.npz")
    return torch.tensor(stored["chunks"]), stored["prob"]


def assert_probabilities(y, want):
    assert np.abs(np.asarray(y).reshape(want.shape) - want).max() < 1e-5


def test_silero_streams_alone_with_and_without_the_overlap(graphs, jfk):
    chunks, want = jfk
    for method, model, x, flags in (
        ("stream", "whole", chunks[:, None], []),
        ("stream", "vad", chunks[:, 64:].reshape(-1, 1), ["--chunk=512"]),
        ("stream", "vad", chunks[:, 64:].reshape(1, -1, 1), ["--chunk=512", "--batch-first"]),
        ("forward", "vad", chunks[:, None, 64:], []),
    ):
        got = graphs.call(method, model, {"x": x}, *flags)
        assert got.keys() == {"y"}
        assert_probabilities(got["y"], want)


def test_bench_takes_the_width_that_a_graph_leaves_open(graphs):
    load = ["--interval-ms=20", "--seconds=0.1"]
    with pytest.raises(RefusedError, match="--width"):
        graphs.bench("whole", *load)
    assert "5 of 5 messages answered" in graphs.bench("whole", "--width=576", *load)


def test_silero_streams_among_a_hundred_others(graphs, jfk):
    chunks, want = jfk
    x = torch.randn(343, 101, 512) / 10
    x[:, 37], x[5, 36] = chunks[:, 64:], torch.nan
    lengths = torch.randint(344, (101,)).index_fill(0, torch.tensor(37), 343)
    got = graphs.call("stream", "vad", {"x": x, "lengths": lengths}, "--streams=5")
    assert_probabilities(got["y"][:, 37], want)
    graphs.call("forward", "vad", {"x": x[:1]})
    assert "by graph)" in graphs.summary


@pytest.mark.parametrize("stop", ["kill", "terminate"])
def test_silero_goes_on_across_a_stopped_server(folder, jfk, play, stop):
    chunks, want = jfk
    with Server(folder, "--devices=cpu") as first:
        got = play(first, "vad", {"x": chunks[:, None, 64:]}, "--snapshot-steps=20", messages=35)
        wait_until(lambda: first.metric("rondo_chunks_total") > 30)
        getattr(first, stop)()
        got.go_on()
        with Server(folder, "--devices=cpu", f"--listen={first.address}"):
            assert_probabilities(got.result()["y"], want)
    assert "1 resumptions" in got.summary


def test_a_graph_with_a_fixed_batch_streams_many_rows(folder, graphs):
    session = onnxruntime.InferenceSession(folder / "dtln.onnx")
    x = torch.rand(9, 5, 257)
    got = graphs.call("stream", "dtln", {"x": x})["y"].numpy()
    for row in range(5):
        state = np.zeros((1, 2, 128, 2), "f")
        for step in range(9):
            given = {"input_2": x[step, row].reshape(1, 1, -1).numpy(), "input_3": state}
            want, state = session.run(None, given)
            assert_same(got[step, row], want[0, 0])
    assert graphs.models()["dtln"]["placements"][0]["forwardKernel"] == "graph"


def test_forks_and_snapshots_carry_the_overlap_too(graphs, jfk):
    chunks, want = jfk[0][:, 64:], jfk[1]
    with rondo.Client(graphs.address) as client, client.stream("vad") as stream:
        stream.open(1)
        stream.feed(1, chunks[:20])
        stream.fork(2, 1)
        stream.import_(3, stream.export(1))
        for sequence in (1, 2, 3):
            with pytest.raises(rondo.RondoError, match=r"cannot take inputs of \[1, 3\]"):
                stream.feed(sequence, chunks[:1, :3])
            assert_probabilities(stream.feed(sequence, chunks[20:30]), want[20:30])


def test_the_listing_suggests_the_pairing_and_gives_each_path(folder, graphs):
    listing = graphs.rondo("models").stdout
    assert re.search(
        r'vad +version 1, a graph.*\n +not native: .*overlap.*\n +"input" f32', listing
    )
    models = graphs.models()
    for name, want in (
        ("bare", STATE),
        ("dtln_bare", json.loads((folder / "dtln.json").read_text())),
    ):
        (note,) = (note for note in models[name]["notes"] if "guess" in note)
        assert json.loads(note[note.index("{") :]) == want
        assert note in listing
    assert '"constants" for "sr"' in listing


def test_what_a_graph_cannot_do_is_refused_by_name(graphs):
    x = torch.zeros(2, 1, 257)
    for method, model, inputs, cause in (
        ("stream", "bare", {"x": x}, "no state in its config"),
        ("backward", "dtln", {"x": x, "dy": x[:1].clone()}, "dy has shape"),
        ("stream", "dtln", {"x": x[..., :9]}, r'"input_2" \[1, 1, 257\]'),
        ("forward", "dtln", {"x": x, "h0": torch.zeros(1, 1, 1)}, "leave h0 out"),
        ("forward", "bare", {"input": x[0]}, 'input "state" is missing'),
    ):
        with pytest.raises(RefusedError, match=cause):
            graphs.call(method, model, inputs)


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


@contextmanager
def client_of(folder, device="cpu"):
    with Server(folder, f"--devices={device}") as server, rondo.Client(server.address) as client:
        yield client


def kernel_of(client, model):
    return client.model(model).placements[0].forward_kernel


def normal(*shape):
    return torch.randn(shape).numpy()


def lstm_weights(inputs, units, dtype="f"):
    shapes = {"w": (1, 4 * units, inputs), "r": (1, 4 * units, units)}
    return {name: (normal(*shape) / 3).astype(dtype) for name, shape in shapes.items()}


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


def test_more_shapes_than_the_cache_holds_are_served_at_once(tmp_path):
    nodes = [make_node("Softmax", ["x"], ["y"])]
    save_graph(tmp_path, "m", nodes, {"x": ["n"]}, {"y": ["n"]})
    calls = [normal(1 + index % 150) for index in range(400)]
    with client_of(tmp_path) as client, ThreadPoolExecutor(8) as pool:
        replies = pool.map(lambda x: client.infer("m", {"x": x})["y"], calls)
        for x, y in zip(calls, replies, strict=True):
            assert_same(y, np.exp(x) / np.exp(x).sum())


def test_a_steady_stream_takes_no_more_memory(graphs, jfk):
    ids, x = range(50), jfk[0][:50, 64:]
    with rondo.Client(graphs.address) as client, client.stream("vad") as stream:
        stream.open(*ids)
        reserved = []
        for _ in range(8):
            stream.feed_many(ids, x)
            reserved.append(graphs.metric("rondo_device_memory_reserved_bytes"))
    assert len(set(reserved[2:])) == 1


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


def test_the_voice_activity_example_finds_the_phrases(data, tmp_path):
    example = ROOT / "examples/voice_activity"
    shutil.copy(data / "onnx/silero_vad.onnx", tmp_path)
    with Server(tmp_path, "--devices=cpu") as server:
        script = [example / "segments.py", data / "jfk.wav", "--server", server.address]
        done = run(sys.executable, *script, env={"PYTHONPATH": str(ROOT / "client/python")})
    assert done.returncode == 0, done.stderr
    segments = np.float64(re.findall(r"([\d.]+) s to +([\d.]+) s", done.stdout))
    spoken = np.flatnonzero(np.load(data / "onnx/silero_vad.jfk.npz")["prob"] > 0.5) * 0.032 + 0.016
    assert all(((segments[:, 0] <= t) & (t <= segments[:, 1])).any() for t in spoken)
    assert len(segments) >= 3
    assert np.diff(segments).sum() < 1.15 * len(spoken) * 0.032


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
