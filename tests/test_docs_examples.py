"""The commands and programs of the README and the quick starts, read from the pages themselves."""

import json
import runpy
import shutil
import wave
from pathlib import Path

import numpy as np
import pytest
import torch
from docs_reader import Reader
from harness import ROOT, assert_close, fetch, save_model
from markdown_pages import blocks, in_the_source_tree
from safetensors.torch import load_file

pytestmark = in_the_source_tree


@pytest.fixture
def reader(tmp_path, monkeypatch):
    with Reader(tmp_path, monkeypatch) as own:
        yield own


def place(source, target):
    Path(target).parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)


def place_voice_models(data, folder):
    """As `./dev demo voice` leaves them."""
    shutil.copytree(ROOT / "examples/voice/models", folder)
    place(data / "corpus/gtcrn.onnx", f"{folder}/gtcrn.onnx")
    place(data / "corpus/silero_v6.onnx", f"{folder}/silero.onnx")


def test_the_readme_streams_speech_through_silero(reader, data, capsys, tool):
    tool("curl")
    pins = runpy.run_path(ROOT / "examples/voice/public_files.py")
    place(data / "corpus/silero_v6.onnx", reader.mirror / pins["SILERO"].path)
    place(data / "jfk.wav", reader.mirror / pins["SPEECH"].path)
    reader.follow("README.md", "Stream a real model")
    printed = np.array(capsys.readouterr().out.split(), float)
    want = np.load(data / "onnx/silero_vad.jfk.npz")["prob"].ravel()
    np.testing.assert_allclose(printed, want, atol=0.0051)  # It prints two decimals.


def test_the_readme_serves_a_state_dict(reader):
    reader.run_command("mkdir models")
    reader.run_command("dist/bin/rondo-server --models models")
    reader.follow("README.md", "Serve your own model")
    lstm = torch.nn.LSTM(80, 256, 2)
    lstm.load_state_dict(load_file("models/speech.safetensors"))
    y, (hn, cn) = lstm(load_file("in.safetensors")["x"])
    assert_close(load_file("out.safetensors"), {"y": y, "hn": hn, "cn": cn})
    reader.run_command("export PATH=$PWD/dist/bin:$PATH")
    reader.follow("docs/command.md", "The `rondo` command")


def test_the_audio_tour_shows_the_demos_pipelines():
    page = blocks((ROOT / "docs/audio.md").read_text())
    assert [json.loads(block.code) for block in page if block.language == "json"] == [
        json.loads((ROOT / f"examples/voice/models/{name}.json").read_text())
        for name in ("denoise", "voice")
    ]


def test_the_audio_tour_cleans_a_file_and_a_live_stream_alike(reader, data):
    place_voice_models(data, "out/voice/models")
    with wave.open(str(data / "jfk.wav")) as whole, wave.open("out/voice/noisy.wav", "wb") as part:
        part.setparams(whole.getparams())
        part.writeframes(whole.readframes(32000))
    reader.follow("docs/audio.md")
    with wave.open("clean.wav") as file:
        clean = np.frombuffer(file.readframes(-1), "<i2")
    assert len(clean) == 32000
    assert clean.std() > 1000
    np.testing.assert_allclose(reader.variables["clean"], clean.astype(int), atol=1)
    speech = np.loadtxt("speech.csv", delimiter=",", skiprows=1)[:, 1:]
    assert speech.max() > 0.9
    np.testing.assert_allclose(reader.variables["speech"], speech, atol=1e-3)
    assert "<title>Rondo</title>" in fetch(f"{reader.server.http_url}/")


def test_the_python_quick_start_has_autograds_gradient(reader):
    reader.follow("docs/python.md", "Python")
    lstm = torch.nn.LSTM(80, 256, 2)
    lstm.load_state_dict(load_file("models/speech.safetensors"))
    x = reader.variables["x"].requires_grad_()
    y = lstm(x)[0]
    y.backward(y.detach())
    assert_close({name: reader.variables[name] for name in ("y", "dx")}, {"y": y, "dx": x.grad})
    reader.follow("docs/models.md", "Layouts")
    assert reader.variables["client"].model("speech").batch_first


def test_the_python_pages_programs_give_the_shapes_that_they_state(reader, data):
    place_voice_models(data, "models")
    place(data / "corpus/silero_v6.onnx", "models/silero_vad.onnx")
    place(data / "corpus/b2w_policy.onnx", "models/policy.onnx")
    reader.follow("docs/python.md", "Python", "Sequences", "Streams", "Pipelines", "Shared memory")
    assert len(reader.variables["first"]) == len(reader.variables["second"]) == 320
    reader.follow("docs/api.md")
    reader.follow("docs/pipelines.md", "Pipelines")


def test_the_http_quick_start_gives_the_models_output(reader, tool):
    tool("curl")
    lstm = torch.nn.LSTM(3, 5)
    reader.run_command("mkdir models")
    save_model(Path("models"), "speech", lstm)
    reader.follow("docs/http.md", "HTTP")
    y = json.loads(reader.printed)["outputs"][0]
    want = lstm(torch.arange(1.0, 7).reshape(2, 1, 3))[0]
    assert_close({y["name"]: torch.tensor(y["data"]).reshape(y["shape"])}, {"y": want})


def test_the_triton_quick_start_finds_no_speech_in_silence(reader, data):
    place(data / "corpus/silero_v6.onnx", "models/silero_vad.onnx")
    reader.run_command("rondo-server --models models")
    reader.follow("docs/triton.md", "Moving from Triton or KServe")
    assert 0 < reader.variables["speech"].item() < 0.1


def test_a_saved_module_is_served_differentiated_and_streamed(reader):
    pytest.importorskip("onnx")
    reader.follow("docs/pytorch.md", "PyTorch modules")
    reader.follow("docs/causal.md", "Causal models")
    own = reader.variables
    series = own["series"].detach().requires_grad_()
    y = own["forecaster"](series, own["shop"])
    y.sum().backward()
    assert_close({"y": own["y"], "dx": own["series"].grad}, {"y": y, "dx": series.grad})
    assert_close({"y": torch.cat([own["first"], own["rest"]])}, {"y": y[0]})

    reader.follow("docs/pytorch.md", "One step at a time", "Autograd")
    assert own["encoder"].weight.grad.norm() > 0


def test_the_training_quick_start_learns_and_publishes(reader, capsys):
    reader.follow(
        "docs/training.md", "Training on the server", "Validation, and a loss of your own"
    )
    first, *_, last = map(float, capsys.readouterr().out.split())
    assert last < first / 2
    assert reader.variables["version"] == 2
    assert Path("checkpoints/first.safetensors").is_file()
    assert reader.variables["trainer"].steps == 1
