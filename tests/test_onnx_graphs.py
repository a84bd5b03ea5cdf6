"""Graphs on ONNX Runtime, whose state the server holds."""

import json
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
import torch
from harness import ROOT, RefusedError, Server, run, wait_until
from inference import assert_same, infer, save_graph
from onnx.helper import make_node
from tritonclient.utils import InferenceServerException

import rondo

STATE = {"state": [{"input": "state", "output": "stateN", "batchAxis": 1}]}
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
        shutil.copy(data / f"onnx/{file}.onnx", folder / f"{name}.onnx")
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
    assert "by onnxruntime)" in graphs.summary


@pytest.mark.parametrize("stop", ["kill", "terminate"])
def test_silero_goes_on_across_a_stopped_server(folder, jfk, stop):
    chunks, want = jfk
    flags = ["--interval-ms=5", "--snapshot-steps=20"]
    with Server(folder, "--devices=cpu") as first, ThreadPoolExecutor() as pool:
        got = pool.submit(first.call, "stream", "vad", {"x": chunks[:, None, 64:]}, *flags)
        wait_until(lambda: first.metric("rondo_chunks_total") > 30)
        getattr(first, stop)()
        with Server(folder, "--devices=cpu", f"--listen={first.address}"):
            assert_probabilities(got.result()["y"], want)
    assert "1 resumptions" in first.summary


def test_a_graph_with_a_fixed_batch_streams_row_by_row(folder, graphs):
    session = onnxruntime.InferenceSession(folder / "dtln.onnx")
    x = torch.rand(9, 5, 257)
    got = graphs.call("stream", "dtln", {"x": x})["y"].numpy()
    for row in range(5):
        state = np.zeros((1, 2, 128, 2), "f")
        for step in range(9):
            given = {"input_2": x[step, row].reshape(1, 1, -1).numpy(), "input_3": state}
            want, state = session.run(None, given)
            assert_same(got[step, row], want[0, 0])
    assert graphs.models()["dtln"]["placements"][0]["forwardKernel"] == "onnxruntime_rows"


def test_forks_and_snapshots_carry_the_overlap_too(graphs, jfk):
    chunks, want = jfk[0][:, 64:], jfk[1]
    with rondo.Client(graphs.address) as client, client.stream("vad") as stream:
        stream.open(1)
        stream.feed(1, chunks[:20])
        stream.fork(2, 1)
        stream.import_(3, stream.export(1))
        for sequence in (1, 2, 3):
            with pytest.raises(rondo.RondoError, match="ONNX Runtime fails"):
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
        ("backward", "dtln", {"x": x}, "forward only"),
        ("stream", "dtln", {"x": x[..., :9]}, r'"input_2" \[1, 1, 257\]'),
        ("forward", "dtln", {"x": x, "h0": torch.zeros(1, 1, 1)}, "leave h0 out"),
        ("forward", "bare", {"input": x[0]}, 'input "state" is missing'),
    ):
        with pytest.raises(RefusedError, match=cause):
            graphs.call(method, model, inputs)


def test_a_bad_config_is_refused_by_name(data, tmp_path):
    configs = {
        '"other"': {"state": [{"input": "other", "output": "stateN"}]},
        "batchAxis": {"state": [{"input": "state", "output": "stateN"}]},
        "no i64": {"constants": {"sr": 0.5}},
        "no input": {"constants": {"rate": 1}},
        "one input left": STATE | {"overlap": 64},
        "native model": {"precision": "f16"},
    }
    for index, config in enumerate(configs.values()):
        (tmp_path / f"{index}.onnx").symlink_to(data / "onnx/silero_vad.onnx")
        (tmp_path / f"{index}.json").write_text(json.dumps(config))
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
        assert "by onnxruntime_rows" in server.summary
        with pytest.raises(InferenceServerException, match="needs values"):
            infer(server, "sum", {"x": np.zeros((0, 50000), "f")})


def test_convolutions_over_a_whole_batch_equal_onnx_runtimes(tmp_path):
    settings = [
        {"pads": [2, 1], "strides": [2]},
        {"dilations": [3], "group": 2},
        {"auto_pad": "SAME_UPPER", "strides": [3]},
    ]
    nodes = [
        make_node("Conv", ["x", f"w{i}", "b"], [f"y{i}"], kernel_shape=[3], **own)
        for i, own in enumerate(settings)
    ]
    weights = {f"w{i}": torch.randn(6, width, 3).numpy() for i, width in enumerate([4, 2, 4])}
    outputs = {f"y{i}": ["n", 6, "m"] for i in range(3)}
    save_graph(
        tmp_path, "c", nodes, {"x": ["n", 4, "t"]}, outputs, weights | {"b": np.ones(6, "f")}
    )
    x = {"x": torch.randn(5, 4, 11).numpy()}
    wanted = onnxruntime.InferenceSession(tmp_path / "c.onnx").run(None, x)
    with Server(tmp_path, "--devices=cpu") as server:
        for got, want in zip(infer(server, "c", x).values(), wanted, strict=True):
            assert_same(got, want)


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
                seen.append("out of data bounds" in error.message() and "failed")
        return seen

    with Server(tmp_path, "--devices=cpu") as server, ThreadPoolExecutor(16) as pool:
        for sequence, seen in enumerate(pool.map(count, range(1, 33)), 1):
            assert seen == [False, False, "failed" if sequence % 2 else False, True]


def test_the_voice_activity_example_finds_the_phrases(data, tmp_path):
    example = ROOT / "examples/voice_activity"
    shutil.copy(data / "onnx/silero_vad.onnx", tmp_path)
    shutil.copy(example / "silero_vad.json", tmp_path)
    with Server(tmp_path, "--devices=cpu") as server:
        script = [example / "segments.py", data / "jfk.wav", "--server", server.address]
        done = run(sys.executable, *script, env={"PYTHONPATH": str(ROOT / "client/python")})
    assert done.returncode == 0, done.stderr
    segments = np.float64(re.findall(r"([\d.]+) s to +([\d.]+) s", done.stdout))
    spoken = np.flatnonzero(np.load(data / "onnx/silero_vad.jfk.npz")["prob"] > 0.5) * 0.032 + 0.016
    assert all(((segments[:, 0] <= t) & (t <= segments[:, 1])).any() for t in spoken)
    assert len(segments) >= 3
    assert np.diff(segments).sum() < 1.15 * len(spoken) * 0.032
