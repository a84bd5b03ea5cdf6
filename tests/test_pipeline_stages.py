"""A pipeline's built-in stages and its members, against PyTorch and exact signals."""

import numpy as np
import pytest
import torch
from harness import Server, save_model
from onnx.helper import make_node
from onnx_files import save_graph
from pipelines import STFT, assert_near, cut, frames_of, noise, save_pipeline, stream_whole

import rondo

WINDOWS = {
    "none": lambda size: torch.ones(size, dtype=torch.float64),
    "hann": lambda size: torch.hann_window(size, dtype=torch.float64),
    "sqrt_hann": lambda size: torch.hann_window(size, dtype=torch.float64).sqrt(),
    "hamming": lambda size: torch.hamming_window(size, dtype=torch.float64),
}
TRANSFORMS = {
    "plain": (512, 256, "sqrt_hann", 512),
    "padded": (400, 160, "hann", 512),
    "odd": (51, 7, "hamming", 54),
    "prime": (131, 131, "none", 131),
}
MELS = {"htk": {"bands": 40}, "slaney": {"bands": 23, "low": 60, "high": 7600, "scale": "slaney"}}
SMALL = {"stft": {"size": 16, "hop": 4}, "name": "spectrum"}
CELLS = {
    "lstm": lambda: torch.nn.LSTM(6, 7, 2, proj_size=5),
    "gru": lambda: torch.nn.GRU(6, 5, bias=False),
}


class Masker(torch.nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.inlet, self.rnn, self.head = (
            torch.nn.Linear(9, 6),
            CELLS[cell](),
            torch.nn.Linear(5, 9),
        )

    def forward(self, x):
        """The whole pipeline of its name."""
        window = WINDOWS["hann"](16)
        padded = torch.nn.functional.pad(x, (12, 15))
        spectra = torch.stft(padded, 16, 4, window=window, center=False, return_complex=True).T
        masks = self.head(self.rnn(self.inlet(spectra.abs()).tanh())[0]).sigmoid()
        frames = torch.fft.irfft(spectra * masks) * window / 1.5
        size = (1, len(frames) * 4 + 12)
        return torch.nn.functional.fold(frames.T, size, (1, 16), stride=4)[0, 0, 12:][: len(x)]


def masker(cell):
    torch.manual_seed(1)
    return Masker(cell)


@pytest.fixture(scope="module")
def served(tmp_path_factory, device):
    folder = tmp_path_factory.mktemp("stages")
    for name, (size, hop, window, length) in TRANSFORMS.items():
        stft = {"stft": {"size": size, "hop": hop, "window": window, "fftSize": length}}
        stages = [stft | {"name": "spectrum"}, {"istft": {}, "name": "again"}]
        save_pipeline(folder, name, stages, outputs=["spectrum", "again"])
    for name, mel in MELS.items():
        save_pipeline(folder, name, [STFT, {"mel": mel}, {"log": {"floor": 1e-3}}])
    for cell in CELLS:
        layers = {"before": [{"linear": "inlet"}, {"activation": "tanh"}]}
        layers["after"] = [{"linear": "head"}, {"activation": "sigmoid"}]
        save_model(folder, cell, masker(cell), layers)
        stages = [SMALL, {"magnitude": {}}, {"model": cell, "name": "mask"}]
        stages += [{"multiply": {}, "takes": ["mask", "spectrum"]}, {"istft": {}}]
        save_pipeline(folder, f"masked_{cell}", stages)
    save_pipeline(folder, "same", [{"resample": {"rate": 16000}}])
    for rate, inner in [(48000, 16000), (16000, 44100), (44100, 8000)]:
        stages = [
            {"resample": {"rate": inner}, "name": "inner"},
            {"frame": {"size": 1}, "name": "y"},
        ]
        save_pipeline(folder, f"{rate}_{inner}", stages, rate, outputs=["inner", "y"])
    nodes = [make_node("Sub", ["a", "b"], ["less"]), make_node("ReduceMax", ["a"], ["top"])]
    ports = {"a": [1, 8], "b": [1, 8]}, {"less": [1, 8], "top": [1, 1]}
    save_graph(folder, "minus", nodes, *ports)
    stages = [{"model": "masked_gru", "name": "kept"}]
    stages.append({"model": "minus", "takes": ["audio", "kept"], "name": "rest"})
    save_pipeline(folder, "nested", stages, outputs=["rest", "rest.top"])
    square = [SMALL, {"multiply": {}, "takes": ["spectrum", "spectrum"]}]
    save_pipeline(folder, "square", square)
    with Server(folder, f"--devices={device}") as server:
        yield server


@pytest.fixture
def infer(served):
    with rondo.Client(served.address) as client:
        yield lambda model, x, **more: client.infer(model, {"audio": x, **more})


def spectra_of(x, size, hop, window, length):
    """torch.stft's frames, up to the last that has a sample."""
    before = size - hop + (length - size) // 2
    padded = torch.from_numpy(np.pad(np.float64(x), (before, 2 * length)))
    options = {"center": False, "return_complex": True}
    spectra = torch.stft(padded, length, hop, size, WINDOWS[window](size), **options)
    return spectra.T[: -(-len(x) // hop)].contiguous().numpy()


@pytest.mark.parametrize("name", TRANSFORMS)
def test_the_stft_is_pytorchs_and_its_inverse_gives_the_input(served, name):
    x = noise(3001)
    got = stream_whole(served, name, cut(x, 0, 400))
    assert_near(got["spectrum"], spectra_of(x, *TRANSFORMS[name]).view(np.float64), 1e-6)
    assert_near(got["again"], x, 1e-6)


def mel_filters(bands, low=0, high=8000, scale="htk"):
    """The scales are inverted on a fine grid."""
    hertz = np.linspace(low, high, 1_000_001)
    mels = 2595 * np.log10(1 + hertz / 700)
    if scale == "slaney":
        mels = np.minimum(hertz, 1000) * 0.015 + 27 * np.log(hertz.clip(1000) / 1000) / np.log(6.4)
    edges = np.interp(np.linspace(mels[0], mels[-1], bands + 2), mels, hertz)
    corners = np.lib.stride_tricks.sliding_window_view(edges, 3)
    heights = 2 / np.ptp(corners, axis=1) if scale == "slaney" else np.ones(bands)
    bins = np.fft.rfftfreq(512, 1 / 16000)
    return np.stack([np.interp(bins, own, [0, 1, 0]) for own in corners], 1) * heights


@pytest.mark.parametrize("scale", MELS)
def test_mel_filters_are_triangles_on_their_scale(infer, scale):
    x = np.concatenate([noise(2000), np.zeros(1000, np.float32)])
    powers = abs(spectra_of(x, *TRANSFORMS["plain"])) ** 2
    assert_near(infer(scale, x)["y"], np.log((powers @ mel_filters(**MELS[scale])).clip(1e-3)))


def test_two_spectra_multiply_as_complex_numbers(infer):
    x = noise(100)
    assert_near(infer("square", x)["y"], (spectra_of(x, 16, 4, "hann", 16) ** 2).view(np.float64))


def tones(rate, count, hertz, start=0.0):
    times = start + np.arange(count) / rate
    return sum(np.sin(2 * np.pi * own * times + own) for own in hertz) / len(hertz)


def assert_90_db(got, want):
    """Away from the ends, where the tones begin and stop."""
    middle = slice(len(want) // 4, -len(want) // 4)
    assert len(got) == len(want)
    assert abs(got - want)[middle].max() < 10 ** (-90 / 20)


@pytest.mark.parametrize("rate", [8000, 11025, 22050, 44100, 44101, 48000])
def test_a_sequences_own_rate_keeps_the_pass_band_and_stops_the_rest(infer, rate):
    edge = min(rate, 16000) / 2
    for hertz in np.linspace(50, 0.9 * edge, 5):
        x = tones(rate, rate // 10, [hertz])
        assert_90_db(infer("same", np.float32(x), sample_rate=np.array(rate))["y"], x)
    for hertz in np.linspace(edge, rate / 2, 9) if rate > 16000 else []:
        x = tones(rate, rate // 10, [hertz])
        assert_90_db(infer("same", np.float32(x), sample_rate=np.array(rate))["y"], 0 * x)


@pytest.mark.parametrize(("rate", "inner"), [(48000, 16000), (16000, 44100), (44100, 8000)])
def test_a_resample_stage_keeps_the_pass_band_and_stops_the_rest(served, infer, rate, inner):
    name, edge = f"{rate}_{inner}", min(rate, inner) / 2
    start = served.models()[name]["pipeline"]["outputs"][1]["startSeconds"]
    for hertz in [50, 0.9 * edge, *(np.linspace(edge, rate / 2, 5) if inner < rate else [])]:
        x, gain = tones(rate, rate // 8, [hertz]), hertz < edge
        got = infer(name, np.float32(x))
        assert_90_db(got["inner"], gain * x)
        assert_90_db(got["y"][:, 0], gain * tones(inner, len(got["y"]), [hertz], start))


@pytest.mark.parametrize("rate", [8000, 16000, 44100, 47999])
def test_chunking_changes_no_bit_of_resampled_audio(served, infer, rate):
    x = noise(4000)
    whole = infer("same", x, sample_rate=np.array(rate))["y"]
    for longest, wait in [(40, False), (900, True)]:
        got = stream_whole(served, "same", cut(x, rate, longest), rate, wait)
        np.testing.assert_array_equal(got["y"], whole)


@pytest.mark.parametrize("count", [0, 1, 5, 255, 256, 257])
@pytest.mark.parametrize("rate", [8000, 16000, 44100])
def test_a_short_recording_comes_back_as_long(infer, count, rate):
    got = infer("plain", noise(count), sample_rate=np.array(rate))
    assert got["again"].shape == (count,)
    assert got["spectrum"].shape == (int(np.ceil(np.ceil(count * 16000 / rate) / 256)), 514)


@pytest.mark.parametrize("cell", CELLS)
def test_a_bare_stack_is_a_stage_with_gradients(served, cell):
    module = masker(cell).double()
    samples = np.concatenate([noise(130), np.zeros(40, np.float32)])
    x, dy = torch.tensor(samples).double().requires_grad_(), torch.randn(len(samples))
    y = module(x)
    y.backward(dy.double())
    assert_near(stream_whole(served, f"masked_{cell}", cut(samples, 0, 50))["y"], y.detach())
    got = served.call("backward", f"masked_{cell}", {"audio": samples, "grad.y": dy})
    want = {f"grad.{cell}/{name}": weight.grad for name, weight in module.named_parameters()}
    assert got.keys() == {"grad.audio", *want}
    for name, gradient in (want | {"grad.audio": x.grad}).items():
        assert_near(got[name], gradient, 1e-4)


def test_a_pipeline_is_a_member_and_values_are_aligned_for_a_stage(infer):
    x = noise(500)
    kept = masker("gru").double()(torch.tensor(x).double()).detach().numpy()
    got = infer("nested", x)
    assert_near(got["rest"], x - kept)
    assert_near(got["rest.top"][:, 0], frames_of(np.pad(x, (12, 7)), 8, 8).max(1))
