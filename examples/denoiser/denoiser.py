"""Fine-tunes the denoiser GTCRN on the server, from its stock ONNX file, against a siren.

Take gtcrn_simple.onnx (MIT licence) from stream/onnx_models in github.com/Xiaobin-Rong/gtcrn, and
a 16 kHz mono WAV file of speech such as samples/jfk.wav in github.com/ggml-org/whisper.cpp. The
recording's last quarter is kept out of training, and judges it.

    pip install torch
    mkdir -p models
    rondo-server --models models --allow-training --allow-publishing &
    python denoiser.py gtcrn_simple.onnx jfk.wav --models models
"""

import argparse
import shutil
import wave
from pathlib import Path

import torch
from torch import Tensor

import rondo

RATE, SIZE, HOP = 16_000, 512, 256
WINDOW = torch.hann_window(SIZE).sqrt()
BATCH, SAMPLES = 4, 24 * HOP  # Of a training step.


def read_speech(path: Path) -> Tensor:
    with wave.open(str(path)) as file:
        if file.getparams()[:3] != (1, 2, RATE) or file.getnframes() < RATE:
            raise SystemExit(f"{path} needs to be mono, 16 bits and 16 kHz, and a second at least")
        return torch.frombuffer(bytearray(file.readframes(-1)), dtype=torch.int16) / 32768


def with_siren(clean: Tensor) -> Tensor:
    """Each row gets a wail of its own, with overtones, which the stock model takes for a voice."""
    pitch, phase = torch.rand(2, len(clean), 1)
    wail = torch.sin(2 * torch.pi * (2 * torch.arange(clean.shape[1]) / RATE + phase))
    angle = (2 * torch.pi * (400 + 100 * pitch + 60 * wail) / RATE).cumsum(1)
    siren: Tensor = angle.sin() + (2 * angle).sin() / 2 + (3 * angle).sin() / 3
    return clean + 0.1 * siren


def frames_of(sound: Tensor) -> Tensor:
    """[steps, batch], and then the file's own shape for a frame: [1, 257, 1, 2]."""
    spectra = torch.stft(sound, SIZE, HOP, window=WINDOW, return_complex=True)
    return torch.view_as_real(spectra).permute(2, 0, 1, 3)[:, :, None, :, None]


def decibels(clean: Tensor, other: Tensor) -> Tensor:
    """The ratio of the signal to its distortion."""
    return 10 * torch.log10(clean.square().sum() / (other - clean).square().sum())


def denoise(client: rondo.Client, noisy: Tensor) -> Tensor:
    frames = client.forward("gtcrn", {"mix": frames_of(noisy)}).y["enh"]
    spectra = torch.view_as_complex(frames[:, :, 0, :, 0].permute(1, 2, 0, 3).contiguous())
    return torch.istft(spectra, SIZE, HOP, window=WINDOW, length=noisy.shape[1])


def fine_tune(client: rondo.Client, speech: Tensor, steps: int) -> int:
    """Gives the version that it has published."""
    pieces = speech.unfold(0, SAMPLES, 1)
    optimiser = rondo.Optimizer(kind="adam", learning_rate=1e-3, clip_norm=1)
    with client.create_trainer("gtcrn", optimiser) as trainer:
        for _ in range(steps):
            clean = pieces[torch.randint(len(pieces), (BATCH,))]
            trainer.step({"mix": frames_of(with_siren(clean))}, frames_of(clean), loss="mse")
        return trainer.publish()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("onnx", type=Path)
    parser.add_argument("wav", type=Path)
    parser.add_argument("--models", type=Path, required=True, help="the folder that is served")
    parser.add_argument("--server", help="HOST:PORT")
    parser.add_argument("--steps", type=int, default=40)
    flags = parser.parse_args()

    torch.manual_seed(0)
    speech = read_speech(flags.wav)
    seen, unseen = speech.tensor_split([len(speech) * 3 // 4])
    noisy = with_siren(unseen[None])
    (flags.models / "gtcrn/1").mkdir(parents=True, exist_ok=True)
    shutil.copyfile(flags.onnx, flags.models / "gtcrn/1/model.onnx")
    with rondo.Client(flags.server) as client:
        client.reload()
        print(f"noisy: {decibels(unseen, noisy):.1f} dB")
        print(f"as served: {decibels(unseen, denoise(client, noisy)):.1f} dB")
        version = fine_tune(client, seen, flags.steps)
        print(f"version {version}: {decibels(unseen, denoise(client, noisy)):.1f} dB")


if __name__ == "__main__":
    main()
