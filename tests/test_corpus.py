"""Whole real models on the engine, against ONNX Runtime.

RONDO_LARGE_MODELS names a folder with the three files that corpus.json takes from PyPI packages,
under any names.
"""

import hashlib
import json
import os
import wave
from pathlib import Path

import numpy as np
import pytest
from harness import Server

import rondo

onnxruntime = pytest.importorskip("onnxruntime")

SEQUENTIAL = [
    "silero_v6",
    "dtln_1",
    "dtln_2",
    "gtcrn",
    "fastenhancer_t",
    "dfn3_erb_dec",
    "b2w_policy",
    "nam_lstm",
    "g2p_decoder",
    "wind_generator",
]
# The stored config of wind_generator holds its only output, which leaves no result.
WIND = {"state": [{"input": "state", "output": "output_1", "keepOutput": True, "first": [10, 180]}]}
BOUND = 1e-5


class Reference:
    """One sequence on ONNX Runtime, with what its config has a server hold."""

    def __init__(self, path, entry):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        self.session = onnxruntime.InferenceSession(path, options)
        config = path.with_suffix(".json")
        self.config = json.loads(config.read_text()) if config.exists() else {}
        self.entry = entry
        self.reset()

    def _zeros(self, name):
        return np.zeros(self.entry["shapes"][name], self.entry.get("dtypes", {}).get(name, "f"))

    def reset(self):
        self.past = np.zeros((1, self.config.get("overlap", 0)), "f")
        self.held = {}
        for name, value in self.config.get("constants", {}).items():
            self.held[name] = np.full_like(self._zeros(name), value)
        for pair in self.config.get("state", []):
            state = self.held[pair["input"]] = self._zeros(pair["input"])
            state.flat[: len(pair.get("first", []))] = pair.get("first", [])

    def random_inputs(self, random):
        inputs = {}
        for name in sorted(self.entry["shapes"].keys() - self.held.keys()):
            zeros = self._zeros(name)[..., self.past.size :]
            inputs[name] = random.uniform(*self.entry["ranges"][name], zeros.shape).astype(
                zeros.dtype
            )
        return inputs

    def step(self, inputs):
        if self.past.size:
            inputs = {name: np.concatenate([self.past, x], -1) for name, x in inputs.items()}
            self.past = next(iter(inputs.values()))[:, -self.past.size :]
        names = [output.name for output in self.session.get_outputs()]
        outputs = dict(zip(names, self.session.run(None, inputs | self.held), strict=True))
        for pair in self.config.get("state", []):
            self.held[pair["input"]] = outputs[pair["output"]]
            if not pair.get("keepOutput"):
                del outputs[pair["output"]]
        return outputs


def assert_within_bound(got, want):
    got, want = np.asarray(got, "d"), np.asarray(want, "d")
    assert got.shape == want.shape
    error = np.linalg.norm(got - want) / np.linalg.norm(want)
    assert error <= BOUND


def assert_outputs(got, want):
    """Each is a list of calls' outputs by name."""
    assert want[0]
    assert got[0].keys() == want[0].keys()
    for name in want[0]:
        assert_within_bound([own[name] for own in got], [own[name] for own in want])


def assert_on_engine(client, name, device):
    (placement,) = client.model(name).placements
    assert placement.device.startswith(device)
    assert not placement.forward_kernel.startswith("onnxruntime")


@pytest.fixture(scope="module")
def entries(data):
    return json.loads((data / "corpus.json").read_text())


@pytest.fixture(scope="module")
def folder(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    for path in (data / "corpus").iterdir():
        if path.name != "wind_generator.json":
            (folder / path.name).symlink_to(path)
    (folder / "wind_generator.json").write_text(json.dumps(WIND))
    return folder


@pytest.fixture(scope="module")
def client(folder, device):
    with Server(folder, f"--devices={device}") as server, rondo.Client(server.address) as client:
        yield client


@pytest.mark.parametrize("name", [*SEQUENTIAL, "pyannote_seg3"])
def test_a_call_by_name_gives_onnx_runtimes_values(client, folder, entries, device, name):
    assert_on_engine(client, name, device)
    reference = Reference(folder / f"{name}.onnx", entries[name])
    inputs = reference.random_inputs(np.random.default_rng(0))
    assert_outputs([client.infer(name, inputs)], [reference.step(inputs)])


@pytest.mark.parametrize("name", SEQUENTIAL)
def test_sequences_side_by_side_give_onnx_runtimes_values(client, folder, entries, name):
    ids, random = [1, 2, 3], np.random.default_rng(1)
    references = [Reference(folder / f"{name}.onnx", entries[name]) for _ in ids]
    got, want = [], []
    with client.stream(name) as stream:
        stream.open(*ids)
        for _ in range(12):
            each = [reference.random_inputs(random) for reference in references]
            wanted = [own.step(inputs) for own, inputs in zip(references, each, strict=True)]
            got.append(stream.feed_many(ids, joined(each)))
            want.append(joined(wanted))
    assert_outputs(got, want)


def joined(calls):
    return {name: np.concatenate([own[name] for own in calls]) for name in calls[0]}


def speech(data, name):
    """jfk.wav as that model's inputs, call by call."""
    with wave.open(str(data / "jfk.wav")) as file:
        audio = np.frombuffer(file.readframes(file.getnframes()), "<i2") / 32768
    frames = np.lib.stride_tricks.sliding_window_view(audio, 512)
    if name == "silero_v6":
        return "input", frames[::512, None].astype("f")
    spectra = np.fft.rfft(frames[::256] * np.sqrt(np.hanning(513)[:-1]))
    return "mix", np.stack([spectra.real, spectra.imag], -1)[:, None, :, None].astype("f")


@pytest.mark.parametrize("name", ["silero_v6", "gtcrn"])
def test_speech_streams_among_others_and_across_a_killed_server(
    data, entries, device, tmp_path, name
):
    for ending in ("onnx", "json"):
        (tmp_path / f"{name}.{ending}").symlink_to(data / f"corpus/{name}.{ending}")
    port, calls = speech(data, name)
    reference = Reference(tmp_path / f"{name}.onnx", entries[name])
    want = [next(iter(reference.step({port: x}).values())).ravel() for x in calls]

    # Each of the others hears the same speech from another place on.
    ids = np.arange(4001 if device == "cuda" else 6)
    rows, own, got = calls.reshape(len(calls), -1), len(ids) // 2, []

    def feed(stream, steps):
        for step in steps:
            y = stream.feed_many(ids, rows[(step + ids - own) % len(rows)])
            got.append(np.array(y[own]))

    flags = [f"--devices={device}", "--max-message-bytes=1GiB"]
    with (
        Server(tmp_path, *flags) as first,
        rondo.Client(first.address) as client,
        client.stream(name, snapshot_steps=64) as stream,
    ):
        assert_on_engine(client, name, device)
        stream.open(*ids)
        feed(stream, range(150))
        first.kill()
        with Server(tmp_path, *flags, f"--listen={first.address}"):
            feed(stream, range(150, len(rows)))
            assert stream.resumptions == 1
            stream.close(*ids)
    assert_within_bound(got, want)


@pytest.mark.parametrize("name", ["nakdimon", "ddddocr_int8", "slanet_table"])
def test_a_large_model_gives_onnx_runtimes_values(entries, device, tmp_path, name):
    if not (large := os.environ.get("RONDO_LARGE_MODELS")):
        pytest.skip("RONDO_LARGE_MODELS is not set")
    files = {hashlib.sha256(p.read_bytes()).hexdigest(): p for p in Path(large).glob("*.onnx")}
    path = tmp_path / f"{name}.onnx"
    path.symlink_to(files[entries[name]["sha256"]].resolve())
    reference = Reference(path, entries[name])
    inputs = reference.random_inputs(np.random.default_rng(0))
    with Server(tmp_path, f"--devices={device}") as server, rondo.Client(server.address) as client:
        if name == "nakdimon":
            assert_on_engine(client, name, device)
        assert_outputs([client.infer(name, inputs)], [reference.step(inputs)])
