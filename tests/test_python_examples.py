"""The Python examples, run as their headers say, on real models and data."""

import os
import re
import sys

import numpy as np
import pytest
from harness import ROOT, Server, run
from safetensors.numpy import load_file


@pytest.fixture
def example(tmp_path):
    models = tmp_path / "models"
    models.mkdir()
    env = os.environ | {"PYTHONPATH": str(ROOT / "client/python"), "OMP_NUM_THREADS": "1"}

    def start(name, *arguments, flags=()):
        script = ROOT / f"examples/{name}/{name}.py"
        with Server(models, *flags) as server:
            where = ["--models", models, "--server", server.address]
            done = run(sys.executable, script, *arguments, *where, env=env, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        return done

    return start


def test_the_saliency_of_silero_accounts_for_the_speech_that_it_hears(example, data, tmp_path):
    for package in ("captum", "onnx"):
        pytest.importorskip(package)
    image = pytest.importorskip("matplotlib.image")
    output = example("saliency", data / "onnx/silero_vad.onnx", data / "jfk.wav").stdout
    heard, baseline, explained = map(float, re.findall(r"(-?[\d.]+) s", output))
    probabilities = np.load(data / "onnx/silero_vad.jfk.npz")["prob"]
    assert heard == pytest.approx(probabilities.sum() * 512 / 16_000, abs=2e-4)
    # Fifty points approximate the integral.
    assert explained == pytest.approx(heard - baseline, rel=0.02)
    red, _, blue, _ = image.imread(tmp_path / "saliency.png")[-250:-50].T
    assert (red > blue + 0.2).mean() > 0.01


def test_words_are_spelt_out_as_phonemes(example, data, tmp_path):
    weights = {}  # Under the names of the makers' checkpoint.
    for half in ("encoder", "decoder"):
        for name, values in load_file(data / f"models/g2p-{half}.safetensors").items():
            name = re.sub(r"gru\.(.)\w+_(.h)_l0", rf"{half[:3]}_\1_\2", name)
            weights[
                re.sub(r"fc\.(.).*", r"fc_\1", name.replace("emb.weight", f"{half[:3]}_emb"))
            ] = values
    np.savez(tmp_path / "checkpoint20.npz", **weights)
    assert example("phonemes", "checkpoint20.npz", "recurrent", "Network", "rondo").stdout == (
        "recurrent: R IH0 K ER1 AH0 N T\nNetwork: N EH1 T W ER2 K\nrondo: R AA1 N D OW0\n"
    )


def test_a_character_model_learns_and_is_sampled_as_it_is_published(example, data):
    pytest.importorskip("tqdm")
    # For its first hundred steps or so, it knows only how common each letter is.
    arguments = [data / "tinyshakespeare.txt", "--hidden=48", "--steps=300", "--publish-every=150"]
    done = example("characters", *arguments, flags=["--allow-training", "--allow-publishing"])
    (early, second), (late, third) = re.findall(r"loss ([\d.]+), version (\d+)", done.stdout)
    assert (second, third) == ("2", "3")
    shares = np.unique(np.fromfile(arguments[0], np.uint8), return_counts=True)[1]
    shares = shares / shares.sum()
    assert float(late) < min(float(early), -(shares * np.log(shares)).sum())
    assert done.stdout.count(" writes:\n") == 2
    assert "version 3 writes:" in done.stdout
    assert "300/300" in done.stderr


def figures_of(done):
    lines = re.findall(r"(.*?):? (-?[\d.e-]+)(?: dB)?\n", done.stdout)
    return {name: float(figure) for name, figure in lines}


def test_a_forecaster_is_saved_streamed_explained_fine_tuned_and_published(example):
    pytest.importorskip("captum")
    found = figures_of(example("forecaster", flags=["--allow-training", "--allow-publishing"]))
    assert found["the stream differs by"] < 1e-5
    assert found["share of price"] > 3 * found["share of weather"]
    assert found["loss of version 2"] < found["loss as served"] / 2
    local = found["loss in PyTorch, with those weights"]
    assert found["loss of version 2"] == pytest.approx(local, abs=1.5e-4)


def test_stock_gtcrn_is_fine_tuned_and_improves_on_speech_that_it_has_not_seen(example, data):
    arguments = [data / "corpus/gtcrn.onnx", data / "jfk.wav"]
    done = example("denoiser", *arguments, flags=["--allow-training", "--allow-publishing"])
    found = figures_of(done)
    assert found["version 2"] > max(found["as served"], found["noisy"]) + 2
