"""One live sequence over a WebSocket."""

import base64
import shutil

import numpy as np
import pytest
import torch
from harness import HTTP, Server, wait_until
from inference import assert_same
from safetensors.torch import load_file
from web import BINARY, TEXT, WebSocket, frame_of, infer, joined, tensor

from rondo.v1 import rondo_pb2

X = np.random.default_rng(0).standard_normal((40, 3), np.float32)


@pytest.fixture(scope="module")
def server(small_models):
    with Server(small_models, "--devices=cpu", HTTP) as running:
        yield running


@pytest.fixture(scope="module")
def want(small_models):
    lstm = torch.nn.LSTM(3, 5, 2)
    lstm.load_state_dict(load_file(small_models / "lstm.safetensors"))
    return lambda x, *state: lstm(torch.from_numpy(x), *state)[0].detach().numpy()


def test_chunks_of_any_length_give_the_whole_sequences_outputs(server, want):
    long = np.tile(X, (200, 1))
    with WebSocket(server, "lstm") as socket:
        socket.say("token", token="a server without tokens ignores it")
        assert socket.open()["position"] == 0
        assert_same(socket.play(np.split(long, [1, 1, 8, 7000]))["y"], want(long))
    wait_until(lambda: server.metric("rondo_streams") == server.metric("rondo_slots_used") == 0)


def test_messages_may_come_in_fragments_and_before_any_answer(server, want):
    bytes_ = X.tobytes()
    frames = [frame_of(TEXT, b'{"op": "open"}'), frame_of(BINARY, bytes_[:7], last=False)]
    frames += [frame_of(0, b"", last=False), frame_of(0, bytes_[7:])]
    with WebSocket(server, "lstm") as socket:
        socket.connection.sendall(b"".join(frames))
        assert socket.receive()["op"] == "opened"
        assert_same(socket.receive()["outputs"]["y"], want(X))


def test_pcm_is_scaled_and_token_ids_are_not(server, want):
    pcm = (X * 8000).astype(np.int16)
    with WebSocket(server, "lstm") as socket:
        socket.open(type="i16")
        assert_same(socket.play([pcm])["y"], want(pcm / np.float32(32768)))
    ids = np.int32([3, 1, 4, 1, 5])
    with WebSocket(server, "words") as socket:
        socket.open(type="i32")
        y = socket.play([ids[:2], ids[2:]])["y"]
    assert_same(y, infer(server, "words", {"x": ids[:, None]}).outputs["y"][:, 0])


def test_a_sequence_opens_with_a_state(server, want):
    h0, c0 = torch.randn(2, 2, 5)
    inputs = [tensor("h0", h0.numpy()), tensor("c0", c0.numpy())]
    with WebSocket(server, "lstm") as socket:
        socket.open(inputs=inputs)
        assert_same(socket.play([X])["y"], want(X, (h0, c0)))


def test_an_error_comes_after_the_earlier_answers_and_ends_the_socket(server):
    for act, cause in [
        (lambda s: s.feed(X.ravel()[:4]), "whole steps of 3 values of f32"),
        (lambda s: s.say("open"), 'one {"op": "open"}'),
        (lambda s: s.say("flush"), 'the op is "flush"'),
        (lambda s: s.say("end", soon=True), 'the key "soon"'),
        (lambda s: s.connection.sendall(frame_of(TEXT, b"end")), "needs an object"),
    ]:
        with WebSocket(server, "lstm") as socket:
            socket.open()
            socket.feed(X)
            act(socket)
            assert socket.receive()["position"] == len(X)
            socket.assert_error("INVALID_ARGUMENT", cause)
    with WebSocket(server, "words") as socket:
        socket.open(type="i64")
        for ids in ([1], [10], [1]):
            socket.feed(np.int64(ids))
        assert socket.receive()["position"] == 1
        socket.assert_error("INVALID_ARGUMENT", "10")


def test_a_bad_opening_is_refused_with_its_cause(server):
    for model, act, code, cause in [
        ("other", lambda s: s.say("open"), "NOT_FOUND", 'no model "other"'),
        ("lstm", lambda s: s.feed(X), "INVALID_ARGUMENT", "before its first chunk"),
        ("lstm", lambda s: s.say("open", type="u8"), "INVALID_ARGUMENT", 'the type is "u8"'),
        ("lstm", lambda s: s.say("open", sample_rate=8000), "INVALID_ARGUMENT", "sample_rate"),
        ("lstm", lambda s: s.say("open", snapshot="!"), "INVALID_ARGUMENT", "base64"),
        ("lstm", lambda s: s.say("open", snapshot="////"), "INVALID_ARGUMENT", "Snapshot"),
    ]:
        with WebSocket(server, model) as socket:
            act(socket)
            socket.assert_error(code, cause)


def test_a_sequence_resumes_after_its_server_is_killed(server, small_models, want):
    with Server(small_models, "--devices=cpu", HTTP) as doomed, WebSocket(doomed, "lstm") as socket:
        socket.open()
        socket.feed(X[:10])
        socket.say("snapshot")
        socket.feed(X[10:20])
        first, saved, _ = (socket.receive() for _ in range(3))
        doomed.kill()
        assert socket.read_frame() is None
    assert rondo_pb2.Snapshot.FromString(base64.b64decode(saved["snapshot"])).position == 10
    with WebSocket(server, "lstm") as socket:
        assert socket.open(snapshot=saved["snapshot"])["position"] == saved["position"] == 10
        rest = socket.play([X[10:20], X[20:]])["y"]
    assert_same(np.concatenate([first["outputs"]["y"], rest]), want(X))


def test_a_server_that_stops_hands_the_sequence_over(server, small_models, want):
    with Server(small_models, "--devices=cpu", HTTP) as old, WebSocket(old, "lstm") as socket:
        socket.open()
        socket.feed(X[0])
        results = [socket.receive()]
        old.process.terminate()
        for step in X[1:-1]:
            socket.feed(step)
        while "op" not in (said := socket.receive()):
            results.append(said)
        assert (said["op"], said["position"]) == ("handover", len(results))
        socket.assert_error("UNAVAILABLE", "resume")
    with WebSocket(server, "lstm") as socket:
        socket.open(snapshot=said["snapshot"])
        rest = socket.play([X[len(results) :]])["y"]
    assert_same(np.concatenate([joined(results)["y"], rest]), want(X))


def test_a_model_with_a_frame_takes_any_number_of_samples(data, tmp_path):
    shutil.copy(data / "corpus/silero_v6.onnx", tmp_path / "vad.onnx")
    audio = np.random.default_rng(0).standard_normal(2100, np.float32) / 8
    with Server(tmp_path, "--devices=cpu", HTTP) as server, WebSocket(server, "vad") as socket:
        socket.open()
        y = socket.play(np.split(audio, [100, 1500]))["y"]
        start = {"sequence_id": 1, "sequence_start": True, "sequence_end": True}
        [whole] = infer(server, "vad", {"input": audio[None]}, **start).outputs.values()
    assert y.shape == (4, 1)
    assert_same(y, whole)
