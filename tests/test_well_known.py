"""Public files that are served with no config, and the widths that Silero VAD refuses."""

import base64
import json
import wave

import numpy as np
import pytest
from harness import RefusedError, Server
from released_data import TESTS, read_records
from test_corpus import SEQUENTIAL, WIND, Reference, assert_outputs

import rondo

onnxruntime = pytest.importorskip("onnxruntime")

STATE = {"state": [{"input": "state", "output": "stateN", "batchAxis": 1}]}
SILERO_CONFIGS = {
    "suggested": STATE | {"constants": {"sr": 16000}},
    "released": STATE | {"constants": {"sr": 16000}, "overlap": 64},
    "any_rate": STATE,
    "telephone": {"constants": {"sr": 8000}},
    "whole_telephone": STATE | {"constants": {"sr": 8000}},
}


@pytest.fixture(scope="module")
def served(data, device, tmp_path_factory):
    folder = tmp_path_factory.mktemp("well_known")
    for name in SEQUENTIAL:
        (folder / f"{name}.onnx").symlink_to(data / f"corpus/{name}.onnx")
    for name, config in SILERO_CONFIGS.items():
        (folder / f"{name}.onnx").symlink_to(data / "corpus/silero_v6.onnx")
        (folder / f"{name}.json").write_text(json.dumps(config))
    with Server(folder, f"--devices={device}") as server:
        yield server


@pytest.fixture(scope="module")
def client(served):
    with rondo.Client(served.address) as client:
        yield client


@pytest.fixture(scope="module")
def audio(data):
    with wave.open(str(data / "jfk.wav")) as file:
        return np.frombuffer(file.readframes(file.getnframes()), "<i2").astype("f") / 32768


@pytest.fixture(scope="module")
def jfk(data):
    return np.load(data / "onnx/silero_vad.jfk.npz")


@pytest.fixture(scope="module")
def silero(data):
    return onnxruntime.InferenceSession(data / "corpus/silero_v6.onnx")


def assert_probabilities(got, want):
    np.testing.assert_allclose(np.ravel(got), np.ravel(want), rtol=0, atol=1e-5)


def test_stock_silero_hears_the_speech_in_frames_of_20_ms(served, client, audio, jfk):
    with client.stream("silero_v6") as stream:
        stream.open(1)
        y = np.concatenate([stream.feed(1, chunk) for chunk in audio.reshape(-1, 1, 320)])
    assert_probabilities(y, jfk["prob"])
    assert round(100 * (y > 0.5).mean()) == 68
    played = served.call("stream", "silero_v6", {"x": audio}, "--chunk=320")
    assert_probabilities(played["y"].numpy(), jfk["prob"])


def test_the_command_knows_sileros_rate_and_refuses_another(served, data, jfk, tmp_path):
    files = ["-i", data / "jfk.wav", "-o", tmp_path / "out.npz"]
    assert "does not say" not in served.rondo("stream", "silero_v6", *files).stderr
    assert_probabilities(np.load(tmp_path / "out.npz")["y"], jfk["prob"])
    with pytest.raises(RefusedError, match=r"trained for 8000 Hz, and .* has 16000 Hz"):
        served.rondo("stream", "telephone", *files)


def test_sileros_frame_follows_from_its_rate(client, audio, silero):
    assert (client.model("silero_v6").frame, client.model("telephone").frame) == (512, 256)
    narrow, state, want = audio[:32000:2], np.zeros((2, 1, 128), "f"), []
    for x in np.lib.stride_tricks.sliding_window_view(np.pad(narrow, (32, 0)), 288)[::256]:
        y, state = silero.run(None, {"input": x[None], "state": state, "sr": np.array(8000)})
        want.append(y)
    with client.stream("telephone") as stream:
        stream.open(1)
        assert_probabilities(np.vstack([stream.feed(1, x) for x in narrow.reshape(-1, 160)]), want)


@pytest.mark.parametrize("name", SEQUENTIAL)
def test_each_public_model_streams_as_under_its_config(data, client, name):
    entry = json.loads((data / "corpus.json").read_text())[name]
    reference = Reference(data / f"corpus/{name}.onnx", entry)
    if name == "wind_generator":
        reference.config = WIND
        reference.reset()
    random = np.random.default_rng(0)
    steps = [reference.random_inputs(random) for _ in range(4)]
    with client.stream(name) as stream:
        stream.open(1)
        assert_outputs([stream.feed(1, x) for x in steps], [reference.step(x) for x in steps])


@pytest.mark.parametrize(("rate", "width"), [(16000, 576), (8000, 288), (16000, 512)])
def test_a_call_that_brings_its_own_state_runs_as_the_file_does(client, silero, rate, width):
    random = np.random.default_rng(0)
    inputs = {
        "input": random.uniform(-0.5, 0.5, (3, width)).astype("f"),
        "state": random.uniform(-0.5, 0.5, (2, 3, 128)).astype("f"),
        "sr": np.array(rate),
    }
    want = dict(zip(["output", "stateN"], silero.run(None, inputs), strict=True))
    assert_outputs([client.infer("silero_v6", inputs)], [want])


@pytest.mark.parametrize(
    ("model", "right", "wrong"),
    [
        ("suggested", 576, [320, 512, 288]),
        ("released", 512, [320, 256, 576]),
        ("whole_telephone", 288, [256, 576]),
    ],
)
def test_under_a_stored_config_silero_refuses_a_width_that_gives_nonsense(
    client, audio, model, right, wrong
):
    with client.stream(model) as stream:
        stream.open(1)
        calls = (
            lambda x: stream.feed(1, x),
            lambda x: stream.feed(1, {"input": x})["output"],
            lambda x: client.forward(model, x[None]).y[0],
            lambda x: client.infer(model, {"input": x})["output"],
        )
        for call in calls:
            assert call(audio[None, :right]).shape == (1, 1)
            for width in wrong:
                with pytest.raises(rondo.RondoError, match=f"has {width} values.*trained for 576"):
                    call(audio[None, :width])
    assert client.model(model).frame == 0


def test_where_a_call_gives_the_rate_its_width_has_to_suit_that(client, audio):
    for rate, right, wrong in ((16000, 576, 288), (8000, 288, 576)):
        assert client.infer("any_rate", {"input": audio[None, :right], "sr": np.array(rate)})
        with pytest.raises(rondo.RondoError, match="trained for"):
            client.infer("any_rate", {"input": audio[None, :wrong], "sr": np.array(rate)})


def test_a_released_snapshot_goes_on_once_the_config_is_removed(client, audio):
    record = read_records(TESTS / "released/0.1.0/real_models.jsonl")["corpus.silero_v6.config"]
    snapshot = rondo.Snapshot.FromString(base64.b64decode(record["snapshot"]))
    got = []
    for model in ("released", "silero_v6"):
        with client.stream(model) as stream:
            stream.import_(1, snapshot)
            got.append(stream.feed(1, audio[:2048].reshape(4, 512)))
            assert stream.export(1).model_hash == snapshot.model_hash
    assert_probabilities(*got)
