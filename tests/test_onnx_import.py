"""ONNX files from exporters and from ONNX's own tests: which path each takes, and its answers."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from harness import RefusedError, Server, assert_close, save_model
from inference import assert_same, infer, save_graph
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

KERAS = Path(__file__).parent / "keras"
RANDOM = np.random.default_rng(0)


def floats(*shape):
    return RANDOM.uniform(-1, 1, shape).astype(np.float32)


@pytest.fixture(scope="module")
def exports(data, device):
    with Server(data / "onnx/exports", f"--devices={device}") as server:
        yield server


def test_exports_give_their_stored_outputs(data, exports):
    served = {name: info for name, info in exports.models().items() if not info["refusal"]}
    del served["gru_head.dynamo-wrong-gru"]
    assert len(served) == 11
    for name, info in served.items():
        stem, exporter = name.split(".")
        assert info["engine"] == ("graph" if stem in ("packed", "lstmcell") else "native"), info
        for size in ["", ".B5T11"] if exporter == "legacy" else [""]:
            stored = dict(np.load(data / f"onnx/exports/{stem}{size}.npz"))
            got = infer(exports, name, {p["name"]: stored.pop(p["name"]) for p in info["inputs"]})
            assert got.keys() == stored.keys()
            for output, want in stored.items():
                assert_same(got[output], want)


def test_faulty_exports_are_served_as_they_say_or_refused(data, exports):
    models, folder = exports.models(), data / "onnx/exports"
    assert "safetensors" in models["lstm_proj.dynamo"]["refusal"]
    assert models["bilstm2.dynamo"]["outputs"][1]["shape"] == [4, 3, 16]
    name = "gru_head.dynamo-wrong-gru"
    assert models[name]["cell"] == "gru_reset_before"
    assert "linear_before_reset=0" in models[name]["notes"][0]
    assert "linear_before_reset=0" in exports.log
    x = {"x": np.load(folder / "gru_head.npz")["x"]}
    want = onnxruntime.InferenceSession(folder / f"{name}.onnx").run(None, x)[0]
    assert_same(infer(exports, name, x)["out0"], want)


def test_onnxs_node_tests_pass_with_weights_as_inputs_and_as_constants(data, tmp_path):
    cases = {}
    for folder in (data / "onnx/node_tests").iterdir():
        model = onnx.load(folder / "model.onnx")
        inputs, outputs = (
            {
                value.name: numpy_helper.to_array(
                    onnx.load_tensor(folder / f"test_data_set_0/{kind}_{index}.pb")
                )
                for index, value in enumerate(values)
            }
            for kind, values in (("input", model.graph.input), ("output", model.graph.output))
        )
        onnx.save(model, tmp_path / f"{folder.name}.onnx")
        cases[folder.name] = dict(inputs), outputs
        for name in inputs.keys() & {"W", "R", "B", "P"}:
            model.graph.initializer.append(numpy_helper.from_array(inputs.pop(name), name))
        onnx.save(model, tmp_path / f"{folder.name}.fixed.onnx")
        cases[f"{folder.name}.fixed"] = inputs, outputs
    assert len(cases) == 24
    with Server(tmp_path, "--devices=cpu") as server:
        for name, info in server.models().items():
            native = name.endswith(".fixed") and "peepholes" not in name
            assert info["engine"] == ("native" if native else "graph"), info
            inputs, outputs = cases[name]
            got = infer(server, name, inputs)
            for output, want in outputs.items():
                assert_same(got[output], want)


def test_keras_exports_are_native():
    with Server(KERAS, "--devices=cpu") as server:
        for name, info in server.models().items():
            assert info["engine"] == "native", info
            stored = np.load(KERAS / f"{name}.npz")
            (got,) = infer(server, name, {info["inputs"][0]["name"]: stored["x"]}).values()
            assert_same(got, stored["y"])
        assert len(server.models()) == 2


def recurrent(folder, name, kind="LSTM", *, lengths=False, extra=(), **attributes):
    """One node with random weights and its states as inputs. Returns the model and an input."""
    gates = {"LSTM": 4, "GRU": 3, "RNN": 1}[kind] * 5
    directions = 2 if attributes.get("direction") == "bidirectional" else 1
    weights = {"W": floats(directions, gates, 3), "R": floats(directions, gates, 5)}
    weights |= {"B": floats(directions, 2 * gates), **dict(extra)}
    x, state, y = ["T", "B", 3], [directions, "B", 5], ["T", directions, "B", 5]
    if attributes.get("layout"):
        x, state, y = ["B", "T", 3], ["B", directions, 5], ["B", "T", directions, 5]
    states = ["h", "c"][: 1 + (kind == "LSTM")]
    inputs = {"X": x} | dict.fromkeys(states, state)
    given = {n: floats(*({"T": 4, "B": 4}.get(s, s) for s in shape)) for n, shape in inputs.items()}
    if lengths:
        inputs["lengths"], given["lengths"] = (["B"], np.int32), np.int32([3, 1, 4, 2])
    outputs = {"Y": y} | {f"{name}n": state for name in states}
    wired = ["X", "W", "R", "B", "lengths" * lengths, *states, *dict(extra)]
    node = helper.make_node(kind, wired, list(outputs), hidden_size=5, **attributes)
    return save_graph(folder, name, [node], inputs, outputs, weights), given


def test_no_attribute_is_ignored(tmp_path):
    both = {"direction": "bidirectional"}
    native = {
        "lstm": both | {"lengths": True},
        "batch_first": both | {"layout": 1},
        "reset_before": {"kind": "GRU", "lengths": True},
        "reset_after": both | {"kind": "GRU", "linear_before_reset": 1},
        "sigmoid": {"kind": "RNN", "activations": ["Sigmoid"]},
    }
    graphs = {
        "clip": {"clip": 0.5},
        "input_forget": {"input_forget": 1},
        "direction": {"direction": "reverse"},
        "peepholes": {"extra": {"P": floats(1, 15)}},
        "activations": {"activations": ["HardSigmoid", "Tanh", "Tanh"]},
        "RNN": both | {"kind": "RNN", "activations": ["Relu", "Tanh"]},
    }
    cases = {name: recurrent(tmp_path, name, **how) for name, how in (native | graphs).items()}
    recurrent(tmp_path, "unknown", gain=2.0)
    with Server(tmp_path, "--devices=cpu") as server:
        models = server.models()
        assert "gain" in models["unknown"]["refusal"]
        for name, (model, given) in cases.items():
            info = models[name]
            assert info["engine"] == ("native" if name in native else "graph"), info
            assert name in native or name in info["engineReason"]
            if name == "batch_first":  # ONNX Runtime has no such layout, so turn it by hand.
                del model.graph.node[0].attribute[-1]
                for value in [*model.graph.input, *model.graph.output]:
                    value.type.tensor_type.ClearField("shape")
                turned = {n: value.swapaxes(0, 1) for n, value in given.items()}
                y, *states = run_onnxruntime(model, turned)
                wanted = [y.transpose(2, 0, 1, 3), *(state.swapaxes(0, 1) for state in states)]
            else:
                wanted = run_onnxruntime(model, given)
            for got, want in zip(infer(server, name, given).values(), wanted, strict=True):
                assert_same(got, want)


def run_onnxruntime(model, inputs):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)


def test_onnxs_gate_order_is_iofc(tmp_path):
    weights = {"W": np.zeros((1, 4, 1), "f"), "R": np.zeros((1, 4, 1), "f")}
    weights["B"] = np.float32([[1, 2, 3, 4, 0, 0, 0, 0]])
    node = helper.make_node("LSTM", ["X", "W", "R", "B", "", "", "c"], ["", "h"], hidden_size=1)
    save_graph(
        tmp_path, "gates", [node], {"X": [1, 1, 1], "c": [1, 1, 1]}, {"h": [1, 1, 1]}, weights
    )
    i, o, f = torch.tensor([1.0, 2, 3]).sigmoid()
    with Server(tmp_path, "--devices=cpu") as server:
        assert server.models()["gates"]["engine"] == "native"
        got = server.call("forward", "gates", {"x": [[[0.0]]], "c0": [[[0.5]]]})
    assert got["hn"].item() == pytest.approx(o * torch.tanh(f * 0.5 + i * np.tanh(4)))


@pytest.mark.parametrize(
    ("steps", "last", "constants", "reason"),
    [
        ("T", "Slice", [[0], [100], [0]], "part of the steps"),
        (120, "Slice", [[0], [200], [0]], "part of the steps"),
        (120, "Slice", [[119], [120], [0]], "takes step 119"),
        (120, "Gather", [np.int64(119)], "takes step 119"),
        ("T", "Gather", [np.int64(4)], "do not give its output"),
        ("T", "Transpose", [], "do not give its output"),
        ("T", "Mul", [np.float32(1.000001)], '"Mul"'),
    ],
)
def test_a_graph_that_only_looks_native_stays_a_graph(tmp_path, steps, last, constants, reason):
    weights = {"W": floats(1, 5, 3), "R": floats(1, 5, 5)}
    given = {f"constant{index}": value for index, value in enumerate(constants)}
    nodes = [
        helper.make_node("RNN", ["X", "W", "R"], ["Y"], hidden_size=5),
        helper.make_node(last, ["Y", *given], ["Z"]),
    ]
    model = save_graph(tmp_path, "m", nodes, {"X": [steps, "B", 3]}, {"Z": None}, weights | given)
    x = {"X": floats(120, 2, 3)}
    with Server(tmp_path, "--devices=cpu") as server:
        assert reason in server.models()["m"]["engineReason"]
        assert reason in server.log
        assert_same(infer(server, "m", x)["Z"], ReferenceEvaluator(model).run(None, x)[0])


class Classifier(torch.nn.Module):
    """Is sure of its answer on noise, and takes each direction's own last state."""

    def __init__(self):
        super().__init__()
        self.rnn, self.out = torch.nn.GRU(3, 5, bidirectional=True), torch.nn.Linear(10, 2)
        self.out.bias.data[0] = 30

    def forward(self, x):
        return self.out(torch.cat(tuple(self.rnn(x)[1]), -1)).softmax(-1)


@pytest.mark.filterwarnings("ignore")
def test_a_saturated_head_hides_nothing_and_a_batch_of_one_keeps_its_state(tmp_path):
    state = torch.zeros(2, 1, 5)
    names = {"input_names": ["x", "h"], "output_names": ["y", "hn"], "dynamo": False}
    gru = torch.nn.GRU(3, 5, 2, batch_first=True)
    torch.onnx.export(gru, (torch.zeros(1, 4, 3), state), tmp_path / "live.onnx", **names)
    (tmp_path / "live.json").write_text(json.dumps({"state": [{"input": "h", "output": "hn"}]}))
    torch.onnx.export(Classifier(), (torch.zeros(4, 2, 3),), tmp_path / "sure.onnx", dynamo=False)
    with Server(tmp_path, "--devices=cpu") as server:
        models = server.models()
    assert models["live"]["engine"] == "native", models["live"]
    assert "its head takes neither" in models["sure"]["engineReason"]


def test_an_import_is_its_safetensors_twin(data, tmp_path):
    shutil.copy(data / "onnx/exports/lstm_big.legacy.onnx", tmp_path / "imported.onnx")
    graph = onnx.load(tmp_path / "imported.onnx").graph
    values = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    w, r, b = (values[n][0] for n in next(n for n in graph.node if n.op_type == "LSTM").input[1:4])
    twin = torch.nn.LSTM(64, 128)
    for weight, value in zip(twin.parameters(), (w, r, *np.split(b, 2)), strict=True):
        weight.data = torch.tensor(value).unflatten(0, (4, -1))[[0, 2, 3, 1]].flatten(0, 1)
    save_model(tmp_path, "twin", twin)
    inputs = {"x": torch.randn(6, 2, 64), "dy": torch.randn(6, 2, 128)}
    with Server(tmp_path, "--devices=cpu") as server:
        imported, saved = server.models().values()
        assert (imported["hash"], imported["placements"]) == (saved["hash"], saved["placements"])
        for method, flags in (("stream", []), ("backward", ["--gradients=dx"])):
            got, want = (server.call(method, n, inputs, *flags) for n in ("imported", "twin"))
            assert_close(got, want)


def test_bad_files_are_refused_with_their_cause(data, tmp_path):
    source, models = data / "onnx/exports/lstm_big.dynamo.onnx", tmp_path / "models"
    (models / "..data").mkdir(parents=True)
    weights = Path(f"{source}.data").read_bytes()
    (tmp_path / "outside").write_bytes(weights)
    (models / "..data/weights").write_bytes(weights)
    (models / "short.bin").write_bytes(weights[:1000])
    (models / "in.bin").symlink_to("..data/weights")
    (models / "out.bin").symlink_to("../outside")
    causes = {"cut": "cut short", "operator": "Frobnicate", "layers": "its own layers"}
    for name, location, cause in (
        ("linked", "in.bin", None),
        ("above", "../outside", "outside the model's folder"),
        ("absolute", str(tmp_path / "outside"), "outside the model's folder"),
        ("linked_out", "out.bin", "outside the model's folder"),
        ("missing", "none.bin", "are missing"),
        ("short", "short.bin", "cut short"),
    ):
        model = onnx.load(source, load_external_data=False)
        for entry in (e for t in model.graph.initializer for e in t.external_data):
            entry.value = location if entry.key == "location" else entry.value
        (models / f"{name}.onnx").write_bytes(model.SerializeToString())
        causes[name] = cause
    (models / "cut.onnx").write_bytes(source.read_bytes()[:900])
    save_graph(
        models, "operator", [helper.make_node("Frobnicate", "x", "y")], {"x": [1]}, {"y": [1]}
    )
    shutil.copy(models / "linked.onnx", models / "layers.onnx")
    (models / "layers.json").write_text(json.dumps({"after": [{"linear": "fc"}]}))
    with Server(models, "--devices=cpu") as server:
        for name, info in server.models().items():
            assert causes[name] in info["refusal"] if causes[name] else info["engine"] == "native"
        with pytest.raises(RefusedError, match="cut short"):
            server.call("forward", "cut", {"x": [[[0.0]]]})
