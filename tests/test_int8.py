"""Models with `"precision": "int8"`. With `-s`, it prints what that costs the real ones."""

import json
import re
import runpy
import wave

import numpy as np
import onnx
import pytest
import torch
from harness import ROOT, Server, assert_close, save_model
from pipelines import DTLN, noisy_speech, save_pipeline
from safetensors.torch import load_file

import rondo

INT8 = {"precision": "int8"}


@pytest.fixture(scope="module")
def lstm():
    torch.manual_seed(0)
    return torch.nn.LSTM(30, 70, 2).requires_grad_(False)


@pytest.fixture(scope="module")
def served(tmp_path_factory, lstm, device):
    folder = tmp_path_factory.mktemp("int8")
    save_model(folder, "lstm", lstm, INT8)
    save_model(folder, "exact", lstm)
    with Server(folder, f"--devices={device}", "--allow-training") as server:
        yield server


@pytest.fixture
def client(served):
    with rondo.Client(served.address) as client:
        yield client


def test_it_meets_its_bound_and_streams_as_it_runs_whole(client, lstm):
    x = torch.randn(40, 5, 30)
    y = client.forward("lstm", x).y
    assert_close({"y": y}, {"y": lstm(x)[0]}, "int8")
    assert (y - lstm(x)[0]).abs().max() > 1e-5
    with client.sequence("lstm") as sequence:
        streamed = torch.cat([sequence.feed(chunk) for chunk in x[:, 0].split([1, 2, 37])])
    assert torch.equal(streamed, y[:, 0])


@pytest.mark.parametrize("neighbour", [0, 1e-35, 1e30, np.inf, np.nan])
def test_a_neighbour_of_any_size_changes_no_bit(client, neighbour):
    x = torch.randn(6, 3, 30)
    calm = client.forward("lstm", x).y
    x[2, 1] = neighbour
    y = client.forward("lstm", x).y
    assert torch.equal(y[:, ::2], calm[:, ::2])
    assert torch.equal(y[:2], calm[:2])
    assert y[2:, 1].isfinite().all() if np.isfinite(neighbour) else y[2:, 1].isnan().all()


def test_a_first_state_may_be_large(client, lstm):
    x, h0 = torch.randn(4, 2, 30), 3 * torch.randn(2, 2, 70)
    assert_close({"y": client.forward("lstm", x, h0=h0).y}, {"y": lstm(x, (h0, 0 * h0))[0]}, "int8")


def test_it_runs_on_the_chosen_device(served, device):
    assert served.models()["lstm"]["placements"][0]["device"].startswith(device)


def test_gradients_are_refused(served, client):
    x, models = torch.randn(2, 1, 30), served.models()
    assert models["lstm"]["precision"] == "int8"
    assert models["lstm"]["hash"] != models["exact"]["hash"]
    assert not models["lstm"].get("gradients")
    assert not client.forward("lstm", x, keep_tape=True).tape
    with pytest.raises(rondo.RondoError, match="forward only"):
        client.backward("lstm", x, dy=torch.ones(2, 1, 70))
    with pytest.raises(rondo.RondoError, match="forward only"):
        client.create_trainer("lstm", rondo.Optimizer(kind="sgd", learning_rate=1))


class Step(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.cell, self.norm = torch.nn.GRUCell(30, width), torch.nn.LayerNorm(width)

    def forward(self, x, h):
        h = self.cell(x, h)
        return self.norm(h), h


@pytest.mark.parametrize(("width", "precision"), [(70, "int8"), (9, "f32")])
def test_a_graphs_wide_layer_is_in_int8_in_any_chunks(device, tmp_path, width, precision):
    step, x = Step(width).requires_grad_(False), torch.randn(20, 1, 30)
    h, want = torch.zeros(1, width), []
    config = rondo.save(step, tmp_path / "step.onnx", example=(x[0], h), state={"h": "y1"})
    (tmp_path / "step.json").write_text(json.dumps(config | INT8))
    for row in x:
        y, h = step(row, h)
        want.append(y)
    with Server(tmp_path, f"--devices={device}") as server, rondo.Client(server.address) as client:
        whole = client.forward("step", x).y[:, 0]
        with client.sequence("step") as sequence:
            streamed = torch.cat([sequence.feed(row) for row in x])
        with pytest.raises(rondo.RondoError, match="forward only"):
            client.backward("step", x, dy=whole[:, None])
    for got in (whole, streamed):
        assert_close({"y": got}, {"y": torch.cat(want)}, precision)
        assert ((got - torch.cat(want)).abs().max() > 1e-4) == (precision == "int8")


def test_a_denoiser_cleans_as_well(data, device, tmp_path):
    for name in ("dtln_1.onnx", "dtln_2.onnx"):
        (tmp_path / name).symlink_to(data / "corpus" / name)
    save_pipeline(tmp_path, "exact", DTLN)
    save_pipeline(tmp_path, "rounded", DTLN, **INT8)
    with wave.open(str(data / "jfk.wav")) as file:
        speech = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 32768
    noisy = {"audio": np.float32(noisy_speech(data) / 32768)}
    with Server(tmp_path, f"--devices={device}") as server, rondo.Client(server.address) as client:
        exact, rounded = (client.infer(name, noisy)["clean"] for name in ("exact", "rounded"))

    def si_sdr(got):
        target = speech * (got @ speech) / (speech @ speech)
        return 20 * np.log10(np.linalg.norm(target) / np.linalg.norm(got - target))

    error = np.linalg.norm(rounded - exact) / np.linalg.norm(exact)
    print(f"DTLN {error:.1e}; SI-SDR {si_sdr(rounded):.3f} dB against {si_sdr(exact):.3f}")
    assert 1e-4 < error < 2e-2
    assert si_sdr(rounded) > si_sdr(exact) - 0.1


@pytest.fixture(scope="module")
def real(data, device, tmp_path_factory):
    """Clients of the real native models, in f32 and in int8."""
    folder = tmp_path_factory.mktemp("real")
    for weights in (data / "models").glob("*.safetensors"):
        given = weights.with_suffix(".json")
        config = json.loads(given.read_text()) if given.exists() else {}
        (folder / weights.name).symlink_to(weights)
        (folder / given.name).write_text(json.dumps(config | INT8))
    with (
        Server(data / "models", "--devices=cpu") as first,
        Server(folder, f"--devices={device}") as second,
        rondo.Client(first.address) as exact,
        rondo.Client(second.address) as rounded,
    ):
        yield exact, rounded


def test_the_real_models_meet_the_bound(data, real):
    for case in sorted((data / "cases").iterdir()):
        inputs = load_file(case / "input.safetensors")
        given = {name: value for name, value in inputs.items() if not name.startswith("d")}
        got, want = real[1].forward(case.name, **given).y, load_file(case / "expected.safetensors")
        print(case.name, f"{(got - want['y']).norm() / want['y'].norm():.1e}")
        assert_close({"y": got}, {"y": want["y"]}, "int8")


def test_silero_decides_alike(data, real):
    """Its LSTM is served, on the encoder's features for jfk.wav, and its head follows here."""
    nodes = onnx.load(data / "onnx/silero_vad.onnx").graph.node
    (choice,) = (node for node in nodes if node.op_type == "If")
    weight, bias = (
        torch.tensor(onnx.numpy_helper.to_array(node.attribute[0].t)).flatten()
        for node in onnx.helper.get_node_attr_value(choice, "then_branch").node
        if re.search(r"decoder\.2\.(weight|bias)$", node.output[0])
    )
    x = load_file(data / "cases/silero-lstm/input.safetensors")["x"][:, :1]
    want, got = (
        (client.forward("silero-lstm", x).y.relu() @ weight + bias).sigmoid().flatten()
        for client in real
    )
    file = np.load(data / "onnx/silero_vad.jfk.npz")
    assert any(
        np.allclose(own.ravel(), want, atol=1e-3) for own in file.values() if own.size == 343
    )
    changed = ((got > 0.5) != (want > 0.5)).sum().item()
    print(
        f"{changed} of {len(want)} decisions; the largest change is {(got - want).abs().max():.3f}"
    )
    assert (got - want).abs().max() < 0.05


def test_nearly_all_words_keep_their_phonemes(data, real):
    pronounce = runpy.run_path(str(ROOT / "examples/phonemes/phonemes.py"))["pronounce"]
    words = sorted(set(re.findall("[a-z]+", (data / "tinyshakespeare.txt").read_text().lower())))[
        ::5
    ]
    want, got = (pronounce(client, words) for client in real)
    changed = sum(one != other for one, other in zip(got, want, strict=True))
    print(f"{changed} of {len(words)} words")
    assert changed < 0.03 * len(words)
