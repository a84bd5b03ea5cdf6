"""A pipeline through REST and the WebSocket."""

import numpy as np
import pytest
from echo import assert_same_sound, save_echoes, tones
from harness import HTTP, Server
from web import WebSocket, call, infer, joined

import rondo

RATE = 44100
PCM = tones(9000, RATE)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_echoes(tmp_path_factory.mktemp("echoes"))


@pytest.fixture(scope="module")
def server(folder):
    with Server(folder, "--devices=cpu", HTTP) as running:
        yield running


def assert_as_over_grpc(got, server, model, audio):
    with rondo.Client(server.address) as client:
        want = client.infer(model, {"audio": audio, "sample_rate": np.array(RATE)})
    assert got.keys() == want.keys()
    for name, values in want.items():
        if values.ndim == 1:
            assert len(values) == len(audio)
            assert_same_sound(got[name], values)
        else:
            np.testing.assert_allclose(got[name], values, rtol=0, atol=1e-5 * values.max())


def test_rest_takes_a_recording_whole_or_as_a_sequence(server):
    rate = {"sample_rate": np.array(RATE)}
    assert_as_over_grpc(infer(server, "both", {"audio": PCM} | rate).outputs, server, "both", PCM)
    replies = [
        infer(server, "both", {"audio": PCM[:100]} | rate, sequence_id=1, sequence_start=True),
        infer(server, "both", {"audio": PCM[100:]}, sequence_id=1, sequence_end=True),
    ]
    got = joined([{"outputs": reply.outputs} for reply in replies])
    assert_as_over_grpc(got, server, "both", PCM)
    floats = tones(1000, 16000) / np.float32(32768)
    raw = {"Inference-Header-Content-Length": 0}
    echoed = call(server, "/v2/models/echo/infer", floats.tobytes(), raw).outputs["y"]
    assert_same_sound(echoed, floats)


@pytest.mark.parametrize("model", ["echo", "both", "levels"])
@pytest.mark.parametrize("kind", ["i16", "f32"])
def test_the_end_of_a_socket_flushes_the_tail(server, model, kind):
    audio = PCM if kind == "i16" else PCM / np.float32(32768)
    with WebSocket(server, model) as socket:
        socket.open(type=kind, sample_rate=RATE)
        got = socket.play(np.split(audio, [1, 1, 882, 5000]))
    assert_as_over_grpc(got, server, model, audio)


@pytest.mark.parametrize("killed", [True, False])
def test_a_snapshot_keeps_the_rate_and_the_tail(server, folder, killed):
    with Server(folder, "--devices=cpu", HTTP) as old, WebSocket(old, "both") as socket:
        socket.open(type="i16", sample_rate=RATE)
        socket.feed(PCM[:4001])
        first = socket.receive()
        socket.say("snapshot") if killed else old.process.terminate()
        saved = socket.receive()
        if killed:
            old.kill()
    with WebSocket(server, "both") as socket:
        assert socket.open(type="i16", snapshot=saved["snapshot"])["position"] == 4001
        got = joined([first, {"outputs": socket.play([PCM[4001:]])}])
    assert_as_over_grpc(got, server, "both", PCM)


def test_a_rate_out_of_range_is_refused(server):
    with WebSocket(server, "echo") as socket:
        socket.say("open", sample_rate=100)
        socket.assert_error("INVALID_ARGUMENT", "sample_rate")
