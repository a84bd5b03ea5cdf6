"""Pipelines of named tensors, from Triton's ensembles and from JSON."""

import json

import numpy as np
import pytest
import torch
import tritonclient.grpc as triton
from harness import RefusedError, Server, save_model
from inference import assert_same, infer
from pipelines import save_pipeline
from triton_folders import (
    CONTROLS,
    FROM_FILE,
    RESHAPES,
    STATE,
    echo_of_controls,
    gru,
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
FIRST = np.float32([0.5, -0.25])
ROWS = 'max_batch_size: 4 input { name: "IN" dims: [ 2 ] }'
SCALED = """max_batch_size: 4
input [ { name: "A" dims: [ 2, 1 ] }, { name: "N" dims: [ 1, 1 ] reshape { shape: [ 1 ] } } ]"""


def step(model, inputs, outputs, version=-1):
    maps = [
        f'{key} {{ key: "{own}" value: "{tensor}" }}'
        for key, pairs in {"input_map": inputs, "output_map": outputs}.items()
        for own, tensor in pairs.items()
    ]
    return f'step {{ model_name: "{model}" model_version: {version} {" ".join(maps)} }}'


def save_ensemble(folder, name, inputs, *steps):
    (folder / name / "1").mkdir(parents=True, exist_ok=True)
    (folder / name / "config.pbtxt").write_text(
        f'platform: "ensemble" {inputs} output {{ name: "OUT" }}\n'
        f"ensemble_scheduling {{ {' '.join(steps)} }}"
    )


def chain(*models):
    """Each takes x from the y before it."""
    tensors = ["IN", *(f"t{index}" for index in range(len(models) - 1)), "OUT"]
    return [
        step(model, {"x": tensors[index]}, {"y": tensors[index + 1]})
        for index, model in enumerate(models)
    ]


def save_tensors(folder, name, inputs, stages, outputs=("OUT",)):
    config = {"inputs": [{"name": own} for own in inputs], "pipeline": stages, "outputs": outputs}
    (folder / f"{name}.json").write_text(json.dumps(config))


def stage(model, inputs=None, **more):
    return {"model": model, "inputs": inputs or {"x": "IN"}, "outputs": {"y": "OUT"}, **more}


REFUSED = {
    '"absent" is not served': ([stage("absent")], ["IN"]),
    'stage 1 (model "total"): it has no input "z"': ([stage("total", {"z": "IN"})], ["IN"]),
    'input "was" gets no tensor': ([stage("bare_gru")], ["IN"]),
    'tensor "OUT" is no input, and no earlier stage': ([stage("total", {"x": "OUT"})], ["IN"]),
    'the name "OUT" is taken': ([stage("total"), stage("total")], ["IN"]),
    'no stage takes its input "MORE"': ([stage("total")], ["IN", "MORE"]),
    'is i64, and the tensor "IN" is f32': ([stage("controls", {"x": "IN", "ID": "IN"})], ["IN"]),
    "a pipeline of audio": ([stage("audio")], ["IN"]),
    '"inputs" and "outputs" alone': ([{"log": {}}], ["IN"]),
    'version "5"': ([stage("total", version=5)], ["IN"]),
    'stage 2 (model "total"): its input "x" is [-1, 2], and gets [1, 6]': (
        [stage("controls", outputs={"y": "t"}), stage("total", {"x": "t"})],
        ["IN"],
    ),
}


@pytest.fixture(scope="module")
def module():
    torch.manual_seed(0)
    return torch.nn.GRU(2, 3).requires_grad_(False)


@pytest.fixture(scope="module")
def folder(tmp_path_factory, module):
    folder = tmp_path_factory.mktemp("ensembles")
    save(folder, "total", total(), sequences(STATE % FROM_FILE), "model", first=FIRST)
    save(folder, "controls", echo_of_controls(), sequences(CONTROLS))
    save(folder, "scaled", scaled(), RESHAPES)
    save(folder, "gru", gru(), sequences(STATE % FROM_FILE), "model", first=FIRST)
    save(folder, "bare_gru", gru())
    for version in (1, 2):
        policy = "version_policy { all { } }"
        save(folder, "two", total(version), sequences(STATE % "") + policy, version=version)
    save_model(folder, "weights", module)
    save_pipeline(folder, "audio", [{"log": {}}])

    save_ensemble(folder, "backwards", ROWS, *reversed(chain("total", "total", "controls")))
    save_ensemble(folder, "nested", ROWS, step("backwards", {"IN": "IN"}, {"OUT": "OUT"}))
    save_ensemble(folder, "pinned", ROWS, step("two", {"x": "IN"}, {"y": "OUT"}, version=1))
    save_ensemble(folder, "latest", ROWS, *chain("two"))
    save_ensemble(folder, "recurrent", 'input { name: "IN" dims: [ -1, 1, 2 ] }', *chain("gru"))
    save_ensemble(
        folder,
        "stateless",
        SCALED,
        step("scaled", {"a": "A", "n": "N"}, {"m": "M"}),
        step("scaled", {"a": "A", "n": "M"}, {"b": "OUT"}),
    )
    save_tensors(folder, "explicit", ["IN", "H"], [stage("bare_gru", {"x": "IN", "was": "H"})])
    save_tensors(folder, "native", ["IN"], [stage("weights")])
    for index, (stages, inputs) in enumerate(REFUSED.values()):
        save_tensors(folder, f"refused{index}", inputs, stages)
    save_ensemble(folder, "cycle", ROWS, step("cycle", {"IN": "IN"}, {"OUT": "OUT"}))
    return folder


@pytest.fixture(scope="module")
def served(folder, device):
    with Server(folder, f"--devices={device}") as server:
        yield server


def outputs(server, model, chunks):
    replies = run_sequence(server, model, [{"IN": chunk} for chunk in chunks], sequence_id=6)
    return np.concatenate([reply["OUT"] for reply in replies])


@pytest.mark.parametrize("model", ["backwards", "nested"])
def test_each_step_keeps_its_states_and_gets_its_controls(served, model):
    twice = (X[:, 0].cumsum(0) + FIRST).cumsum(0) + FIRST
    controls = [[3, 1, 5, 6], [-1, 1, 5, 6], [-1, 1, 7, 6]]
    assert_same(outputs(served, model, X), np.concatenate([twice, controls], 1))
    with triton.InferenceServerClient(served.address) as client:
        metadata = client.get_model_metadata(model)
    shapes = {port.name: port.shape for port in (*metadata.inputs, *metadata.outputs)}
    assert shapes == {"IN": [-1, 2], "OUT": [-1, 6]}


@pytest.mark.parametrize("batch", [1, 3])
def test_reshapes_hold_around_and_within_an_ensemble_at_any_batch(served, batch):
    a, n = X[:batch, 0], np.float32([[2], [3], [4]])[:batch]
    got = infer(served, "stateless", {"A": a[..., None], "N": n[..., None]})
    assert_same(got["OUT"], -a * n)


def test_shapes_that_a_member_cannot_take_name_its_stage(served):
    inputs = {"A": np.ones((2, 2, 1), np.float32), "N": np.ones((3, 1, 1), np.float32)}
    with pytest.raises(InferenceServerException, match=r'stage 1 \(model "scaled"\)'):
        infer(served, "stateless", inputs)


def test_a_step_may_pin_its_version(served):
    assert_same(outputs(served, "pinned", X), X[:, 0].cumsum(0))
    assert_same(outputs(served, "latest", X), 2 * X[:, 0].cumsum(0))


def test_it_follows_the_files_of_a_pinned_version_and_goes_with_that(tmp_path):
    for version in (1, 2):
        save(tmp_path, "two", total(version), sequences(STATE % ""), version=version)
    (tmp_path / "two/config.json").write_text('{"versions": {"1": 1, "2": 0}}')
    save_ensemble(tmp_path, "m", ROWS, step("two", {"x": "IN"}, {"y": "OUT"}, version=2))
    with (
        Server(tmp_path, "--devices=cpu", "--poll-seconds=0") as server,
        rondo.Client(server.address) as client,
    ):
        save(tmp_path, "two", total(3), sequences(STATE % ""), version=2)
        client.reload()
        assert_same(outputs(server, "m", X), 3 * X[:, 0].cumsum(0))
        (tmp_path / "two/config.json").write_text('{"versions": {"1": 1}}')
        with pytest.raises(RefusedError):
            server.rondo("reload")
        assert 'version "2"' in server.models()["m"]["refusal"]


def test_a_bare_stack_is_a_member_with_its_state_or_without(folder, served, module):
    was = FIRST.reshape(1, 1, 2)
    want = run_file(folder / "gru/1/model.onnx", x=X, was=was)["y"]
    assert_same(outputs(served, "recurrent", [X[:1], X[1:]]), want)
    assert_same(infer(served, "explicit", {"IN": X, "H": was})["OUT"], want)
    assert_same(outputs(served, "native", [X[:2], X[2:]]), module(torch.tensor(X))[0].numpy())


def test_gradients_pass_through_the_members(served):
    with rondo.Client(served.address) as client:
        inputs, seed = {"IN": X, "H": X[:1] / 4}, np.ones_like(X)
        got = client.backward("explicit", inputs, dy={"OUT": seed}).gradients
        own = {"x": inputs["IN"], "was": inputs["H"]}
        want = client.backward("bare_gru", own, dy={"y": seed}).gradients
    pairs = {"IN": "x", "H": "was", "bare_gru/w": "w", "bare_gru/r": "r"}
    assert set(got) == {f"grad.{name}" for name in pairs}
    for name, theirs in pairs.items():
        assert_same(got[f"grad.{name}"], want[f"grad.{theirs}"], 1e-4)


def test_the_command_lists_and_calls_one(served):
    assert "it is a pipeline of bare_gru version 1" in served.rondo("models").stdout
    got = served.call("forward", "explicit", {"IN": X, "H": X[:1]})["OUT"].numpy()
    assert_same(got, infer(served, "explicit", {"IN": X, "H": X[:1]})["OUT"])


def test_a_pipeline_that_does_not_fit_is_refused_by_name(served):
    listed = served.models()
    for index, cause in enumerate(REFUSED):
        assert cause in listed[f"refused{index}"]["refusal"]
    assert "in a cycle" in listed["cycle"]["refusal"]


def test_it_follows_its_members_and_a_sequence_resumes_on_its_own(tmp_path):
    config = sequences(STATE % FROM_FILE)
    save(tmp_path, "total", total(), config, "model", first=FIRST)
    save_ensemble(tmp_path, "m", ROWS, *chain("total"))
    want, flags = X[:, 0].cumsum(0) + FIRST, ["--devices=cpu", "--poll-seconds=0"]
    with Server(tmp_path, *flags) as server, rondo.Client(server.address) as client:
        with client.sequence("m") as sequence:
            assert_same(sequence.feed(X[:2, 0]), want[:2])
            snapshot = sequence.export()
        save(tmp_path, "total", total(2), config, "model", version=2)
        server.rondo("reload")
        assert_same(outputs(server, "m", X), 2 * want)
    with (
        Server(tmp_path, *flags) as server,
        rondo.Client(server.address) as client,
        client.sequence("m", snapshot=snapshot) as sequence,
    ):
        assert_same(sequence.feed(X[2:, 0]), want[2:])
