"""What a config.pbtxt makes of a model: states, controls and shapes, or a refusal by name."""

import json

import numpy as np
import pytest
import tritonclient.grpc as triton
from harness import Server
from inference import assert_same, infer
from onnx.helper import make_node as node
from triton_folders import (
    CONTROLS,
    FROM_FILE,
    RESHAPES,
    STATE,
    echo_of_controls,
    gru,
    names,
    run_file,
    run_sequence,
    save,
    scaled,
    sequences,
    total,
)
from tritonclient.utils import InferenceServerException

import rondo

X = np.float32([[[1, 2]], [[3, 4]], [[5, 6]]])
REQUESTS = [{"x": x} for x in X]
FIRST = np.float32([0.5, -0.25])
FILES = ["net", "model"]  # 0.1.0 served the second, whatever its config.pbtxt said.
LACKS = {
    "batch_input": 'batch_input [ { kind: BATCH_ELEMENT_COUNT target_name: "x" } ]',
    "batch_output": 'batch_output [ { target_name: "y" } ]',
    "cc_model_filenames": 'cc_model_filenames { key: "7.5" value: "other.onnx" }',
    "model_operations": 'model_operations { op_library_filename: "ops.so" }',
    "model_repository_agents": 'model_repository_agents { agents [ { name: "decrypt" } ] }',
    "decoupled": "model_transaction_policy { decoupled: true }",
    "iterative_sequence": sequences("iterative_sequence: true"),
    "allow_ragged_batch": 'input { name: "x" allow_ragged_batch: true }',
    "TYPE_STRING": 'output { name: "y" data_type: TYPE_STRING }',
    'backend "python"': 'backend: "python"',
    "sequence_batchin": "sequence_batchin { }",
    "initial_stat": sequences(STATE % "initial_stat { }"),
    "does not parse at line 2": "\ninput [ {",
    '"absent"': sequences(STATE.replace('"was"', '"absent"') % ""),
    '"first" is no file': sequences(STATE % FROM_FILE),
    '"../config.pbtxt" is no file': sequences(
        STATE % FROM_FILE.replace("first", "../config.pbtxt")
    ),
    "begins as [1, 0]": sequences(STATE % "initial_state { dims: [ 0 ] zero_data: true }"),
    "sizes disagree": 'input { name: "x" dims: [ 2 ] reshape { shape: [ 3 ] } }',
    "the model's is [1, 2]": 'input { name: "x" dims: [ 2, 1 ] reshape { shape: [ 2 ] } }',
    'control_input "END"': sequences(
        'control_input { name: "END" control { kind: CONTROL_SEQUENCE_END } }'
    ),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("triton")
    tuning = "instance_group [ { count: 2 } ] model_transaction_policy { decoupled: false }"
    growing = [node("Concat", ["was", "x"], ["now"], axis=1), node("Neg", ["now"], ["y"])]
    for file in FILES:

        def add(name, graph, config, file=file, **options):
            save(folder, f"{name}_{file}", graph, config, file, **options)

        add("zero", total(), sequences(STATE % "", "oldest { }") + tuning)
        add("file", total(), sequences(STATE % FROM_FILE), first=FIRST)
        add("shown", total(), sequences(STATE % "") + 'output { name: "now" }')
        add("controls", echo_of_controls(), sequences(CONTROLS))
        add("gru_zero", gru(), sequences(STATE % ""))
        add("gru_file", gru(), sequences(STATE % FROM_FILE), first=FIRST)
        add("reshaped", scaled(), RESHAPES)
        add("forgetful", scaled(), sequences())
    save(folder, "short_file", total(), sequences(STATE % FROM_FILE), first=[1])
    open_state = sequences(STATE.replace("[ 2 ]", "[ -1 ]") % "")
    open_outputs = {"y": ["B", "M"], "now": ["B", "M"]}
    save(folder, "growing", (growing, total()[1], open_outputs), open_state)
    for name, graph in {"total": total(), "gru": gru()}.items():
        save(folder, f"plain_{name}", graph, file="model")
        (folder / f"plain_{name}/config.pbtxt").unlink()
    return folder


@pytest.fixture(scope="module")
def served(folder, device):
    with Server(folder, f"--devices={device}") as server:
        yield server


@pytest.fixture(scope="module")
def listed(served):
    return served.models()


def serve(folder, *flags):
    return Server(folder, "--devices=cpu", "--poll-seconds=0", *flags)


def ys(replies):
    return np.stack([reply["y"] for reply in replies])


@pytest.mark.parametrize("file", FILES)
def test_a_state_is_carried_from_zero_or_from_its_file(served, file):
    replies = run_sequence(served, f"zero_{file}", REQUESTS)
    assert_same(ys(replies), X.cumsum(0))
    assert list(replies[0]) == ["y"]
    assert_same(ys(run_sequence(served, f"file_{file}", REQUESTS)), X.cumsum(0) + FIRST)
    assert_same(run_sequence(served, f"shown_{file}", REQUESTS)[-1]["now"], X.sum(0))


@pytest.mark.parametrize("file", FILES)
@pytest.mark.parametrize("first", ["zero", "file"])
def test_a_bare_stack_begins_as_tritons_sequence_does(folder, served, listed, first, file):
    name = f"gru_{first}_{file}"
    was = FIRST.reshape(1, 1, 2) * (first == "file")
    want = run_file(folder / f"{name}/1/{file}.onnx", x=X, was=was)["y"]
    replies = run_sequence(served, name, [{"x": X[:2]}, {"x": X[2:]}])
    assert_same(np.concatenate([reply["y"] for reply in replies]), want)
    assert listed[name]["engine"] == ("graph" if name == "gru_file_net" else "native")


@pytest.mark.parametrize("file", FILES)
def test_controls_tell_the_start_the_end_and_the_id(served, file):
    name = f"controls_{file}"
    got = ys(run_sequence(served, name, REQUESTS, sequence_id=41))[:, 0, 2:]
    assert got.tolist() == [[3, 1, 5, 41], [-1, 1, 5, 41], [-1, 1, 7, 41]]
    assert infer(served, name, REQUESTS[0])["y"].tolist() == [[1, 2, 3, 1, 7, 0]]
    with pytest.raises(InferenceServerException, match="needs to be an integer"):
        run_sequence(served, name, REQUESTS, sequence_id="a")


@pytest.mark.parametrize("file", FILES)
def test_a_reshape_gives_tritons_shapes_to_the_callers_that_send_them(served, file):
    name, a, n = f"reshaped_{file}", X[:, 0], np.float32([2, 3, 4])
    got = infer(served, name, {"a": a[..., None], "n": n[:, None]})
    assert_same(got["b"], a * n[:, None])
    assert_same(got["m"], -n[:, None])
    assert_same(infer(served, name, {"a": a, "n": n})["m"], -n)
    with triton.InferenceServerClient(served.address) as client:
        metadata = client.get_model_metadata(name)
    shapes = {port.name: port.shape for port in (*metadata.inputs, *metadata.outputs)}
    assert shapes == {"a": [-1, 2, 1], "n": [-1, 1], "b": [-1, 2], "m": [-1, 1]}


@pytest.mark.parametrize("file", FILES)
def test_sequences_with_no_state_carry_nothing(served, file):
    requests = [{"a": x, "n": np.float32([2])} for x in X]
    replies = run_sequence(served, f"forgetful_{file}", requests)
    assert_same(np.stack([reply["b"] for reply in replies]), 2 * X)


def test_what_the_server_fills_is_not_listed(served, listed):
    assert names(listed["file_net"]["inputs"]) == ["x"]
    with triton.InferenceServerClient(served.address) as client:
        assert [port.name for port in client.get_model_metadata("controls_net").inputs] == ["x"]
        assert len(client.get_model_metadata("controls_model").inputs) == 5
        assert client.get_model_config("file_net").config.HasField("sequence_batching")


@pytest.mark.parametrize(("name", "plain"), [("file", "total"), ("gru_file", "gru")])
def test_a_folder_that_was_always_served_keeps_its_hash_names_and_calls(
    folder, served, listed, name, plain
):
    own, before = listed[f"{name}_model"], listed[f"plain_{plain}"]
    for key in ("hash", "inputs", "outputs", "engine", "gradients"):
        assert own[key] == before[key]
    x, was = (X, X[:1]) if plain == "gru" else (X[0], X[1])
    got = infer(served, f"{name}_model", {"x": x, "was": was})
    for output, want in run_file(folder / f"plain_{plain}/1/model.onnx", x=x, was=was).items():
        assert_same(got[output], want)


def test_what_tunes_triton_is_noted(listed):
    assert any(note.endswith("instance_group, oldest") for note in listed["zero_net"]["notes"])


def test_a_state_that_grows_or_lacks_its_values_is_refused(listed):
    assert 'state "was" has -1 in its dims' in listed["growing"]["refusal"]
    assert "has 4 bytes, and needs 8" in listed["short_file"]["refusal"]


def test_what_rondo_lacks_is_named_and_refuses_only_what_was_never_served(tmp_path):
    fixed = total()[0], {"x": [1, 2], "was": [1, 2]}, {"y": [1, 2], "now": [1, 2]}, total()[3]
    for index, config in enumerate(LACKS.values()):
        for file in FILES:
            save(tmp_path, f"{file}{index}", fixed, config, file)
    save(tmp_path, "plain", fixed, file="model")
    save(tmp_path, "json", fixed, LACKS["batch_input"])
    (tmp_path / "json/config.json").write_text("{}")
    with serve(tmp_path) as server:
        listed = server.models()
    assert listed["json"]["refusal"] == ""
    for index, cause in enumerate(LACKS):
        assert cause in listed[f"net{index}"]["refusal"]
        assert listed[f"model{index}"]["hash"] == listed["plain"]["hash"]
        assert cause in "".join(listed[f"model{index}"]["notes"])


def test_a_config_json_wins_where_it_has_a_state_and_adds_to_tritons_otherwise(tmp_path):
    configs = {
        "own": {"state": [{"input": "was", "output": "now", "first": [7, 8], "shape": [1, 2]}]},
        "adds": {"precision": "f32"},
    }
    for name, config in configs.items():
        save(tmp_path, name, total(), sequences(STATE % FROM_FILE), first=FIRST)
        (tmp_path / name / "config.json").write_text(json.dumps(config))
    save(tmp_path, "fixed", echo_of_controls(), sequences(CONTROLS))
    (tmp_path / "fixed/config.json").write_text('{"constants": {"START": 9, "END": 8}}')
    with serve(tmp_path) as server:
        assert_same(ys(run_sequence(server, "own", REQUESTS)), X.cumsum(0) + np.float32([7, 8]))
        assert_same(ys(run_sequence(server, "adds", REQUESTS)), X.cumsum(0) + FIRST)
        assert ys(run_sequence(server, "fixed", REQUESTS))[0, 0, 2:].tolist() == [9, 1, 8, 9]


def test_a_config_of_only_versions_overrides_the_policy_and_no_refusal(tmp_path):
    save(tmp_path, "lacks", total(), LACKS["batch_input"])
    save(tmp_path, "pins", total(), "version_policy { specific { versions: [ 7 ] } }")
    for name in ("lacks", "pins"):
        (tmp_path / name / "config.json").write_text('{"versions": {"1": 1}}')
    with serve(tmp_path) as server:
        listed = server.models()
    assert "batch_input" in listed["lacks"]["refusal"]
    assert listed["pins"]["refusal"] == ""


def test_a_named_file_gives_way_to_a_model_onnx_beside_it(tmp_path):
    save(tmp_path, "m", total(), file="model")
    save(tmp_path, "m", total(2), 'default_model_filename: "best.onnx"', "best")
    inputs = {"x": X[0], "was": X[1]}
    with serve(tmp_path) as server:
        assert_same(infer(server, "m", inputs)["y"], X[:2].sum(0))
        assert 'default_model_filename is "best.onnx"' in "".join(server.models()["m"]["notes"])
        (tmp_path / "m/1/model.onnx").unlink()
        server.rondo("reload")
        assert_same(infer(server, "m", inputs)["y"], 2 * X[:2].sum(0))


@pytest.mark.parametrize("file", FILES)
def test_rondos_own_sequence_has_the_states_and_outlives_their_files(tmp_path, file):
    nodes, inputs, outputs, weights = total()
    nodes = [nodes[0], node("Mul", ["now", "START"], ["y"])]
    start = """control_input { name: "START" control { fp32_false_true: [ 1, 10 ] } }"""
    graph = nodes, inputs | {"START": ["B", 1]}, outputs, weights
    save(tmp_path, "m", graph, sequences(STATE % FROM_FILE, start), file, first=FIRST)
    want = X[:, 0].cumsum(0) + FIRST
    with serve(tmp_path) as server, rondo.Client(server.address) as client:
        with client.sequence("m") as sequence:
            assert_same(sequence.feed(X[:2, 0]), want[:2] * [[10], [1]])
            snapshot = sequence.export()
        (2 * FIRST).tofile(tmp_path / "m/initial_state/first")
        server.rondo("reload")
        assert_same(run_sequence(server, "m", REQUESTS)[1]["y"][0], want[1] + FIRST)
    (tmp_path / "m/config.pbtxt").unlink()
    with (
        serve(tmp_path) as server,
        rondo.Client(server.address) as client,
        client.stream("m") as stream,
    ):
        stream.import_(1, snapshot)
        assert_same(stream.feed(1, X[2:, 0]), want[2:])


def test_a_trained_version_is_published_under_tritons_states(tmp_path):
    save(tmp_path, "m", total(), sequences(STATE % FROM_FILE), first=FIRST)
    flags = ["--allow-training", "--allow-publishing"]
    with serve(tmp_path, *flags) as server, rondo.Client(server.address) as client:
        with client.create_trainer(
            "m", rondo.Optimizer(kind="sgd", learning_rate=0.001)
        ) as trainer:
            trainer.step(X, np.zeros_like(X), loss="mse")
            scale = trainer.weights()["scale"]
            trainer.publish()
        server.rondo("reload")
        assert (scale != 1).all()
        assert (tmp_path / "m/2/net.onnx").exists()
        assert_same(ys(run_sequence(server, "m", REQUESTS)), (X.cumsum(0) + FIRST) * scale)
