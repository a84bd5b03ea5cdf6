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
from inference import assert_same, infer
from onnx import helper, numpy_helper
from onnx_files import save_graph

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


def nodes_of(text):
    """Of "OUTPUT = Operator INPUT ... attribute=1; ...", where "_" leaves an input out."""
    nodes = []
    for line in text.split(";"):
        output, _, kind, *words = line.split()
        inputs = [word.strip("_") for word in words if "=" not in word]
        attributes = {k: int(v) for k, v in (word.split("=") for word in words if "=" in word)}
        hidden = {"hidden_size": 5} if kind == "RNN" else {}
        nodes.append(helper.make_node(kind, inputs, [output], **attributes, **hidden))
    return nodes


RNN = "Y = RNN X W R"
SIZES = "S = Shape X; T = Gather S 0; B = Slice S [1] [2]"
LAST = f"{RNN}; {SIZES}; I = Sub T 1; J = Unsqueeze I [0]"
# The steps that the file declares, its nodes, and part of the reason. A number names itself.
LOOKALIKES = {
    "slice_to_100": ("T", f"{RNN}; Z = Slice Y [0] [100] [0]", "part of the steps"),
    "slice_to_64": ("T", f"{RNN}; Z = Slice Y [0] [64] [0]", "part of the steps"),
    "input_to_64": ("T", "V = Slice X [0] [64] [0]; Z = RNN V W R", "part of the steps"),
    "last_64": ("T", f"{RNN}; Z = Slice Y [-64] [2147483647] [0]", "part of the steps"),
    "slice_past_fixed": (100, f"{RNN}; Z = Slice Y [0] [200] [0]", "part of the steps"),
    "slice_fixed_last": (100, f"{RNN}; Z = Slice Y [99] [100] [0]", "other than step -1"),
    "gather_fixed_last": (100, f"{RNN}; Z = Gather Y 99", "other than step -1"),
    "gather_step_4": ("T", f"{RNN}; Z = Gather Y 4", "depends on the number of steps"),
    "capped_last_step": (
        "T",
        f"{RNN}; {SIZES}; M = Min T 64; I = Sub M 1; Z = Gather Y I",
        '"Min"',
    ),
    "step_from_shape": (
        "T",
        f"{RNN}; {SIZES}; Q = Div T 50; I = Sub Q 1; Z = Gather Y I",
        "may leave a remainder",
    ),
    "steps_less_2": ("T", f"{RNN}; {SIZES}; I = Sub T 2; Z = Gather Y I", "Sub depends on"),
    "steps_less_1_twice": ("T", f"{LAST}; K = Sub I 1; Z = Gather Y K", "Sub depends on"),
    "one_less_steps": ("T", f"{RNN}; {SIZES}; I = Sub 1 T; Z = Gather Y I", "Sub depends on"),
    "batch_less_1": ("T", f"{RNN}; {SIZES}; I = Sub B 1; Z = Gather Y I", "Sub depends on"),
    "last_index_of_batch": ("T", f"{LAST}; Z = Slice Y J [2147483647] [2]", "another axis"),
    "last_index_of_features": ("T", f"{LAST}; Z = Slice Y J [2147483647] [3]", "another axis"),
    "last_index_of_rows": ("T", f"{LAST}; V = Reshape Y [-1,5]; Z = Gather V I", "another axis"),
    "last_index_to_100": ("T", f"{LAST}; Z = Slice Y J [100] [0]", "part of the steps"),
    "last_index_as_end": ("T", f"{LAST}; Z = Slice Y [0] J [0]", "Slice depends on"),
    "last_index_backwards": ("T", f"{LAST}; Z = Slice Y J [0] [0] [-1]", "has a stride"),
    "last_index_in_i8": (
        "T",
        f"{LAST}; C = Cast I to=3; K = Cast C to=7; Z = Gather Y K",
        "Cast may change a value",
    ),
    "capped_lengths": (
        "T",
        f"{SIZES}; M = Min T 64; E = Expand M B; L = Cast E to=6; Z = RNN X W R _ L",
        '"Min"',
    ),
    "constant_lengths": (
        "T",
        f"{SIZES}; E = Expand 64 B; L = Cast E to=6; Z = RNN X W R _ L",
        "neither an input nor the number of steps",
    ),
    "bias_from_shape": (
        "T",
        f"{RNN}; {SIZES}; F = Cast T to=1; P = MatMul Y H; Z = Add P F",
        "Cast may change a value",
    ),
    "state_from_shape": (
        "T",
        f"{SIZES}; D = Concat [1] B [5] axis=0; E = Expand T D; F = Cast E to=1; "
        "Z = RNN X W R _ _ F",
        "Cast may change a value",
    ),
    "cast_and_back": ("T", "I = Cast X to=7; F = Cast I to=1; Z = RNN F W R", "may change a value"),
    "clip": ("T", "C = Clip X -2.0 2.0; Z = RNN C W R", '"Clip"'),
    "nearly_one": ("T", f"{RNN}; Z = Mul Y 1.000001", "Mul computes what"),
    "transposed": ("T", f"{RNN}; Z = Transpose Y", "a layout that a native model does not give"),
    "softmax_over_steps": ("T", f"{RNN}; Z = Softmax Y axis=0", "another axis"),
    "skipped_layer": ("T", f"{RNN}; P = MatMul Y H; Z = Relu Y", "takes neither the outputs"),
    "mixed_rows": (
        "T",
        f"{SIZES}; D = Concat B [-1] [3] axis=0; V = Reshape X D; Z = RNN V W R",
        "the steps and the batch of the input",
    ),
}
BARE = {
    "whole_slice": f"{RNN}; Z = Slice Y [0] [2147483647] [0]",
    "last_step": f"{RNN}; G = Gather Y -1; P = MatMul G H; Z = Add P [0.5]",
    "steps_less_1": f"{LAST}; Z = Gather Y I",
    "steps_plus_minus_1": f"{RNN}; {SIZES}; I = Add T -1; Z = Gather Y I",
    "minus_1_plus_steps": f"{RNN}; {SIZES}; I = Add -1 T; Z = Gather Y I",
    "last_index_moved": f"{LAST}; C = Cast J to=6; D = Reshape C [1,1]; E = Squeeze D [0]; "
    "K = Identity E; Z = Gather Y K",
    "last_index_to_steps": f"{LAST}; E = Unsqueeze T [0]; Z = Slice Y J E",
    "last_index_onwards": f"{LAST}; Z = Slice Y J [2147483647] [0] [1]",
    "full_lengths": f"{SIZES}; E = Expand T B; L = Cast E to=6; Z = RNN X W R _ L",
    "rows": f"{RNN}; {SIZES}; N = Mul T B; D = Concat N [5] axis=0; V = Reshape Y D; Z = Relu V",
}


def save_around_rnn(folder, name, steps, text):
    nodes = nodes_of(text)
    weights = {"W": floats(1, 5, 3) / 4, "R": floats(1, 5, 5) / 4, "H": floats(5, 1)}
    for word in {word for node in nodes for word in node.input if word and not word.isalpha()}:
        weights[word] = np.array(json.loads(word), np.float32 if "." in word else np.int64)
    return save_graph(folder, name, nodes, {"X": [steps, "B", 3]}, {"Z": None}, weights)


@pytest.fixture(scope="module")
def around_rnn(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    files = {name: save_around_rnn(folder, name, *how[:2]) for name, how in LOOKALIKES.items()}
    files |= {name: save_around_rnn(folder, name, "T", text) for name, text in BARE.items()}
    with Server(folder, "--devices=cpu") as server:
        yield server, server.models(), files


@pytest.mark.parametrize("name", [*LOOKALIKES, *BARE])
def test_only_what_is_a_bare_stack_at_every_size_is_native(around_rnn, name):
    server, models, files = around_rnn
    assert models[name]["engine"] == ("native" if name in BARE else "graph"), models[name]
    assert name in BARE or LOOKALIKES[name][2] in models[name]["engineReason"]
    x = {"X": 3 * floats(100, 2, 3)}
    assert_same(infer(server, name, x)["Z"], run_onnxruntime(files[name], x)[0])


@pytest.mark.parametrize(
    ("head", "reason"),
    [
        ("P = MatMul Y H; Z = Tanh P", None),
        ("P = MatMul Y H; Z = Add P Bias", "changes the padding"),
        ("Z = Sigmoid Y", "changes the padding"),
        ("Z = Gather Y Last", "padding in a shorter row"),
    ],
)
def test_with_lengths_a_head_is_native_only_if_it_keeps_the_padding(tmp_path, head, reason):
    weights = {"W": floats(1, 5, 3), "R": floats(1, 5, 5) / 4, "H": floats(5, 2)}
    weights |= {"Bias": floats(2), "Last": np.int64(-1)}
    inputs = {"X": ["T", "B", 3], "L": (["B"], np.int32)}
    nodes = nodes_of(f"Y = RNN X W R _ L; {head}")
    model = save_graph(tmp_path, "m", nodes, inputs, {"Z": None}, weights)
    given = {"X": floats(6, 2, 3), "L": np.int32([4, 6])}
    with Server(tmp_path, "--devices=cpu") as server:
        info = server.models()["m"]
        assert reason in info["engineReason"] if reason else info["engine"] == "native"
        assert_same(infer(server, "m", given)["Z"], run_onnxruntime(model, given)[0])


class Wrapped(torch.nn.Module):
    def __init__(self, compute):
        super().__init__()
        self.rnn, self.out = torch.nn.GRU(3, 5, 2, batch_first=True), torch.nn.Linear(5, 4)
        self.register_buffer("zeros", torch.zeros(2, 1, 5))
        self.compute = compute

    def forward(self, x):
        return self.compute(self, x)


# Each module, and whether it ends at the last step.
MODULES = {
    "last_output": (lambda m, x: m.out(m.rnn(x)[0][:, -1]).softmax(1), True),
    "last_state": (lambda m, x: m.out(m.rnn(x)[1][-1]), True),
    "last_of_head": (lambda m, x: m.out(m.rnn(x)[0])[:, -1:], True),
    "squeezed": (lambda m, x: m.out(m.rnn(x)[0][:, -1:]).squeeze().sigmoid(), True),
    "rows": (lambda m, x: m.out(m.rnn(x)[0].reshape(x.size(0) * x.size(1), -1)), False),
    "channels": (lambda m, x: m.rnn(x)[0].transpose(1, 2).softmax(1).transpose(1, 2), False),
    "expanded_zeros": (lambda m, x: m.rnn(x, m.zeros.expand(-1, x.size(0), -1))[0], False),
    "repeated_zeros": (lambda m, x: m.rnn(x, m.zeros.repeat(1, x.size(0), 1))[0], False),
}


@pytest.mark.filterwarnings("ignore")
def test_usual_modules_are_one_stack_at_open_and_at_fixed_sizes(tmp_path):
    modules = {name: Wrapped(compute) for name, (compute, _) in MODULES.items()}
    x = torch.randn(2, 100, 3)
    for name, module in modules.items():
        for sizes, axes in (("open", {0: "B", 1: "T"}), ("fixed", {})):
            how = {"input_names": ["x"], "dynamic_axes": {"x": axes}, "dynamo": False}
            torch.onnx.export(module, (x[:, :7],), tmp_path / f"{name}.{sizes}.onnx", **how)
    with Server(tmp_path, "--devices=cpu") as server:
        models = server.models()
        for name, module in modules.items():
            info = models[f"{name}.open"]
            assert (info["engine"], info["lastStep"]) == ("native", MODULES[name][1]), info
            assert info["hash"] == models[f"{name}.fixed"]["hash"]
            (got,) = infer(server, f"{name}.open", {"x": x.numpy()}).values()
            assert_same(got, module(x).detach().numpy())


@pytest.mark.filterwarnings("ignore")
def test_the_step_at_the_size_less_one_is_step_minus_one(tmp_path):
    twins = {
        "index": lambda m, x: m.out(m.rnn(x)[0][:, -1]),
        "index_by_size": lambda m, x: m.out(m.rnn(x)[0][:, x.size(1) - 1]),
        "slice": lambda m, x: m.out(m.rnn(x)[0][:, -1:]),
        "slice_by_size": lambda m, x: m.out(m.rnn(x)[0][:, x.size(1) - 1 : x.size(1)]),
    }
    module, x = Wrapped(None), {"x": floats(2, 100, 3)}
    module.rnn = torch.nn.LSTM(3, 5, batch_first=True)
    how = {"input_names": ["x"], "dynamic_axes": {"x": {0: "B", 1: "T"}}, "dynamo": False}
    for name, compute in twins.items():
        module.compute = compute
        torch.onnx.export(module, (torch.zeros(2, 7, 3),), tmp_path / f"{name}.onnx", **how)
    with Server(tmp_path, "--devices=cpu") as server:
        models = server.models()
        for name in twins:
            info = models[name]
            assert (info["engine"], info["lastStep"]) == ("native", True), info
            assert info["hash"] == models[name.removesuffix("_by_size")]["hash"]
            (got,) = infer(server, name, x).values()
            assert_same(got, run_onnxruntime(onnx.load(tmp_path / f"{name}.onnx"), x)[0])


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
    assert "its Gemm takes neither" in models["sure"]["engineReason"]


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
