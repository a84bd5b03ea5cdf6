"""Pipelines with no model, and sounds for them. They give their input back, `low` below 4 kHz."""

import json

import numpy as np

STFT = {"stft": {"size": 512, "hop": 256, "window": "sqrt_hann"}, "name": "spectrum"}
LEVELS = {"magnitude": {}, "name": "levels", "takes": ["spectrum"]}
ECHOES = {
    "echo": {"pipeline": [STFT, {"istft": {}}]},
    "both": {
        "pipeline": [STFT, {"istft": {}, "name": "sound"}, LEVELS],
        "outputs": ["sound", "levels"],
    },
    "low": {"pipeline": [{"resample": {"rate": 8000}}, STFT, {"istft": {}}]},
    "levels": {"pipeline": [STFT, LEVELS]},
}


def save_echoes(folder):
    for name, config in ECHOES.items():
        (folder / f"{name}.json").write_text(json.dumps({"sampleRate": 16000} | config))
    return folder


def tones(samples, rate, hertz=(311, 1234)):
    seconds = np.arange(samples) / rate
    return sum(6000 * np.sin(2 * np.pi * own * seconds) for own in hertz).astype(np.int16)


def assert_same_sound(got, want):
    """But for rounding."""
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    bound = 1 if want.dtype == np.int16 else 1e-5
    np.testing.assert_allclose(np.float64(got), np.float64(want), rtol=0, atol=bound)
