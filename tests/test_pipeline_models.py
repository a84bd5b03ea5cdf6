"""Pipelines of real models, against NumPy and ONNX Runtime."""

import numpy as np
import pytest
from harness import Server
from pipelines import (
    DENOISE,
    DTLN,
    VOICE,
    assert_near,
    cut,
    expected,
    joined,
    noisy_speech,
    save_pipeline,
    stream_whole,
)

import rondo

NAMES = ["denoise", "dtln", "voice", "enhance"]


@pytest.fixture(scope="module")
def folder(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pipelines")
    for name in ["gtcrn", "dtln_1", "dtln_2", "silero_v6", "fastenhancer_t"]:
        (folder / f"{name}.onnx").symlink_to(data / f"corpus/{name}.onnx")
    save_pipeline(folder, "denoise", DENOISE)
    save_pipeline(folder, "dtln", DTLN)
    save_pipeline(folder, "voice", VOICE, outputs=["clean", "speech"])
    save_pipeline(folder, "enhance", [{"model": "fastenhancer_t"}])
    save_pipeline(folder, "wrong_rate", [{"model": "silero_v6"}], 48000)
    return folder


@pytest.fixture(scope="module")
def served(folder, device):
    with Server(folder, f"--devices={device}") as server:
        yield server


@pytest.fixture(scope="module")
def pcm(data):
    return noisy_speech(data)


@pytest.fixture(scope="module", params=NAMES)
def case(request, data, pcm):
    return request.param, expected(data / "corpus", request.param, pcm / 32768)


def assert_outputs(got, want):
    """With one output, a stream calls it y."""
    for name, values in want.items():
        assert_near(got[name if len(want) > 1 else next(iter(got))], values)


def test_a_whole_recording_agrees_with_the_peers(served, case, pcm):
    name, want = case
    with rondo.Client(served.address) as client:
        got = client.infer(name, {"audio": np.float32(pcm / 32768)})
    assert got.keys() == want.keys()
    assert_outputs(got, want)


@pytest.mark.parametrize(("longest", "wait"), [(700, False), (30000, True)])
def test_any_chunking_agrees_with_the_peers(served, case, pcm, longest, wait):
    name, want = case
    chunks = cut(np.float32(pcm / 32768), longest, longest)
    assert_outputs(stream_whole(served, name, chunks, wait=wait), want)


@pytest.mark.parametrize("case", NAMES[:3], indirect=True)
def test_a_sequence_outlives_a_killed_server(folder, device, case, pcm, tmp_path):
    name, want = case
    own = {"dtln": ["dtln_1", "dtln_2"], "denoise": ["gtcrn"], "voice": ["gtcrn", "silero_v6"]}
    for file in [f"{name}.json", *(f"{member}.onnx" for member in own[name])]:
        (tmp_path / file).symlink_to(folder / file)
    chunks = np.array_split(np.float32(pcm / 32768), 77)
    with (
        Server(tmp_path, f"--devices={device}") as first,
        Server(tmp_path, f"--devices={device}") as second,
        rondo.Client([first.address, second.address]) as client,
        client.sequence(name) as sequence,
    ):
        parts = [sequence.feed(chunk) for chunk in chunks[:50]]
        (first if first.metric("rondo_sequences") else second).kill()
        parts += [sequence.feed(chunk) for chunk in chunks[50:]]
        parts.append(sequence.close())
    assert_outputs(joined([part if len(want) > 1 else {"y": part} for part in parts]), want)


def test_int16_comes_back_as_int16(served, data, pcm):
    want = expected(data / "corpus", "voice", pcm[:20000] / 32768)
    got = stream_whole(served, "voice", cut(pcm[:20000], 0, 640))
    assert got["clean"].dtype == np.int16
    assert abs(got["clean"] - want["clean"] * 32768).max() < 0.6
    assert_near(got["speech"], want["speech"])


def test_the_listing_has_the_delay_and_each_outputs_times(served):
    listed = served.models()["voice"]
    assert listed["format"] == "pipeline"
    assert listed["frame"] == 512
    assert listed["pipeline"]["delaySeconds"] == pytest.approx((512 + 256) / 16000)
    clean, speech = listed["pipeline"]["outputs"]
    assert clean["audio"]
    assert (speech["startSeconds"], speech["rowSeconds"]) == (-0.016, 0.032)
    assert [member["model"] for member in listed["pipeline"]["members"]] == ["gtcrn", "silero_v6"]


def test_a_well_known_file_is_refused_audio_at_another_rate(served):
    assert (
        "was trained for 16000 Hz, and gets audio at 48000"
        in (served.models()["wrong_rate"]["refusal"])
    )


@pytest.mark.parametrize("name", ["dtln", "voice"])
def test_the_gradient_at_the_audio_is_the_slope_of_the_peers(served, data, pcm, name):
    x = np.float32(pcm[16000:18000] / 32768)
    seeds = {key: np.float32(own) for key, own in expected(data / "corpus", name, x).items()}
    gradients = served.call(
        "backward", name, {"audio": x} | {f"grad.{key}": seed for key, seed in seeds.items()}
    )
    assert all(gradient.isfinite().all() for gradient in gradients.values())
    slope = gradients["grad.audio"].double().numpy()
    step = 1e-4 * slope / np.linalg.norm(slope)

    def loss(at):
        outputs = expected(data / "corpus", name, at)
        return sum((outputs[key] * seed).sum() for key, seed in seeds.items())

    assert (loss(x + step) - loss(x - step)) / 2 == pytest.approx(slope @ step, rel=0.02)
