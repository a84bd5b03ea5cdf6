"""Draws which sounds make Silero VAD hear speech, by Captum's integrated gradients.

Silero's LSTM runs on the server, and the layers before and after it run here. Take silero_vad.onnx
(v6, MIT licence) from src/silero_vad/data in github.com/snakers4/silero-vad, and a 16 kHz mono WAV
file such as samples/jfk.wav in github.com/ggml-org/whisper.cpp.

    pip install torch captum matplotlib onnx
    mkdir -p models
    rondo-server --models models &
    python saliency.py silero_vad.onnx jfk.wav --models models
"""

import argparse
import wave
from pathlib import Path

import onnx
import torch
from captum.attr import IntegratedGradients
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn.functional import conv1d, linear, pad

import rondo

RATE, CHUNK, OVERLAP = 16_000, 512, 64


def read_weights(path: Path) -> dict[str, Tensor]:
    """They are the constants of the graph's branch for 16 kHz."""
    parts = (part for node in onnx.load(path).graph.node for part in node.attribute)
    branch = next(part.g for part in parts if part.name == "then_branch")
    return {
        node.output[0].rpartition("__")[2]: torch.tensor(onnx.numpy_helper.to_array(part.t))
        for node in branch.node
        for part in node.attribute
        if node.op_type == "Constant"
    }


def read_spectra(path: Path, basis: Tensor) -> Tensor:
    """[chunks, frequencies, 4 frames]."""
    with wave.open(str(path)) as file:
        if file.getparams()[:3] != (1, 2, RATE) or file.getnframes() < CHUNK:
            raise SystemExit(f"{path} needs to be mono, 16 bits and 16 kHz, and 32 ms at least")
        samples = torch.frombuffer(bytearray(file.readframes(-1)), dtype=torch.int16) / 32768
    chunks = pad(samples, (OVERLAP, 0)).unfold(0, OVERLAP + CHUNK, CHUNK)
    waves = conv1d(pad(chunks[:, None], (0, OVERLAP), "reflect"), basis, stride=128)
    return torch.hypot(*waves.chunk(2, dim=1))


def hear(spectra: Tensor, weights: dict[str, Tensor], lstm: nn.Module) -> Tensor:
    """From [recordings, chunks, frequencies, frames], each chunk's probability of speech."""
    x = spectra.flatten(0, 1)
    for index, stride in enumerate((1, 2, 2, 1)):
        name = f"encoder.{index}.reparam_conv"
        x = conv1d(x, weights[f"{name}.weight"], weights[f"{name}.bias"], stride, padding=1).relu()
    y, _ = lstm(x.view(*spectra.shape[:2], -1))
    head = weights["decoder.decoder.2.weight"][..., 0], weights["decoder.decoder.2.bias"]
    return linear(y.relu(), *head).sigmoid()[..., 0]


def draw(spectra: Tensor, speech: Tensor, saliency: Tensor, path: Path) -> None:
    figure = Figure((11, 7), layout="constrained")
    top, middle, bottom = figure.subplots(3, sharex=True, height_ratios=(1, 3, 3))
    seconds, most = len(speech) * CHUNK / RATE, float(saliency.abs().quantile(0.995))
    top.plot(torch.linspace(0, seconds, len(speech)), speech)
    top.set(title="Probability of speech")
    for axes, title, values, colours in (
        (middle, "Spectrum", (spectra + 1e-3).log(), {"cmap": "magma"}),
        (
            bottom,
            "Integrated gradients: red speaks for speech, and blue against",
            saliency,
            {"cmap": "RdBu_r", "vmin": -most, "vmax": most},
        ),
    ):
        image = values.transpose(0, 1).flatten(1)
        axes.imshow(image, origin="lower", aspect="auto", extent=(0, seconds, 0, 8), **colours)
        axes.set(title=title, ylabel="kHz")
    bottom.set(xlabel="seconds")
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("onnx", type=Path)
    parser.add_argument("wav", type=Path)
    parser.add_argument("--models", type=Path, required=True, help="the folder that is served")
    parser.add_argument("--server", help="HOST:PORT")
    parser.add_argument("--picture", type=Path, default="saliency.png")
    flags = parser.parse_args()

    weights, cell = read_weights(flags.onnx), nn.LSTMCell(128, 128)
    cell.load_state_dict({name: weights[f"decoder.rnn.{name}"] for name in cell.state_dict()})
    rondo.save(cell, flags.models / "silero-lstm.safetensors")
    client = rondo.Client(flags.server)
    client.reload()
    lstm = rondo.torch.Remote(client, "silero-lstm", batch_first=True)

    def seconds_of_speech(spectra: Tensor) -> Tensor:
        return hear(spectra, weights, lstm).sum(1) * CHUNK / RATE

    spectra = read_spectra(flags.wav, weights["stft.forward_basis_buffer"])[None]
    # A steady noise of the same colour. On a path from silence, nearly all the change lies in a
    # first sliver, and the integral's fifty points do not converge.
    noise = spectra.mean((1, 3), keepdim=True).expand_as(spectra)
    explainer = IntegratedGradients(seconds_of_speech)
    saliency = explainer.attribute(spectra, noise, internal_batch_size=10)
    heard, baseline = seconds_of_speech(torch.cat([spectra, noise]))
    print(f"Silero hears {heard:.4f} s of speech, and {baseline:.4f} s in steady noise.")
    print(f"The attributions account for {saliency.sum():.4f} s of the difference.")
    draw(
        spectra[0], hear(spectra, weights, lstm)[0], saliency[0].sum(2, keepdim=True), flags.picture
    )


if __name__ == "__main__":
    main()
