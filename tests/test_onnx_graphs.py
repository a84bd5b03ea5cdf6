"""Silero VAD and DTLN on the engine, whose state the server holds."""

import json
import re
import shutil
import sys

import numpy as np
import onnxruntime
import pytest
import torch
from harness import ROOT, RefusedError, Server, run, wait_until
from inference import assert_same
from onnx_files import copy_as_unknown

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


def test_a_steady_stream_takes_no_more_memory(graphs, jfk):
    ids, x = range(50), jfk[0][:50, 64:]
    with rondo.Client(graphs.address) as client, client.stream("vad") as stream:
        stream.open(*ids)
        reserved = []
        for _ in range(8):
            stream.feed_many(ids, x)
            reserved.append(graphs.metric("rondo_device_memory_reserved_bytes"))
    assert len(set(reserved[2:])) == 1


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
