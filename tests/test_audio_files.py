"""The command's audio files, through pipelines and through plain models."""

import json
import os
import pty
import resource
import signal
import struct
import subprocess
import time
from contextlib import suppress

import numpy as np
import pytest
from harness import PROGRAMS, RefusedError, Server, run, wait_until
from onnx.helper import make_node
from onnx_files import save_graph

FRAME = 64
THROUGH = [{"stft": {"size": 128, "hop": 64, "window": "sqrt_hann"}}, {"istft": {}, "name": "same"}]
PIPELINES = {
    "same": {"pipeline": THROUGH},
    "both": {
        "pipeline": [*THROUGH, {"model": "peak", "name": "peak"}],
        "outputs": ["same", "peak"],
    },
}


def write_wav(path, samples, rate=16000, bits=16):
    """`samples` has a full scale of 1, and perhaps an axis of channels. 32 bits are floats."""
    channels = samples.shape[1] if samples.ndim == 2 else 1
    whole = np.rint(np.nan_to_num(samples) * 2.0 ** (bits - 1)).astype("<i4").reshape(-1, 1)
    data = samples.astype("<f4") if bits == 32 else whole.view(np.uint8)[:, : bits // 8]
    size = channels * bits // 8
    form = struct.pack("<HHIIHH", 3 if bits == 32 else 1, channels, rate, rate * size, size, bits)
    body = b"WAVEfmt \x10\0\0\0" + form + b"data" + struct.pack("<I", data.nbytes) + data.tobytes()
    path.write_bytes(b"RIFF" + struct.pack("<I", len(body)) + body)
    return path


def read_wav(path):
    """The samples, the rate and the bits."""
    file = path.read_bytes()
    kind, channels, rate, _, _, bits = struct.unpack_from("<HHIIHH", file, file.index(b"fmt ") + 8)
    at = file.index(b"data") + 8
    data = np.frombuffer(file, np.uint8, struct.unpack_from("<I", file, at - 4)[0], at)
    if kind == 3:
        samples = data.view("<f4")
    else:
        samples = np.pad(data.reshape(-1, bits // 8), [(0, 0), (4 - bits // 8, 0)]).view("<i4")
        samples = samples.ravel() / 2**31
    return samples.reshape(-1, channels) if channels > 1 else samples, rate, bits


def tones(length, rate=16000, channels=1):
    """They fade in and out, so that a resampler keeps them. Each value fits 16 bits."""
    angles = 2 * np.pi * np.arange(length)[:, None] / rate * (300 + 170 * np.arange(channels))
    samples = np.rint(30000 * np.sin(angles) * np.hanning(length)[:, None]) / 32768
    return samples if channels > 1 else samples[:, 0]


def peaks(samples):
    return samples[: len(samples) // FRAME * FRAME].reshape(-1, FRAME, *samples.shape[1:]).max(1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    state = {"state": [{"input": "s", "output": "t"}]}
    keep = make_node("Identity", ["in"], ["t"])
    inputs = {"in": [1, FRAME], "s": [1, FRAME]}
    for name, node, width, config in (
        ("loud", make_node("Add", ["in", "in"], ["out"]), FRAME, state),
        ("late", make_node("Identity", ["s"], ["out"]), FRAME, state),
        ("peak", make_node("ReduceMax", ["in"], ["out"]), 1, state | {"frame": FRAME}),
    ):
        outputs = {"out": [1, width], "t": [1, FRAME]}
        save_graph(folder, name, [node, keep], inputs, outputs, config=config)
    spectra = {"in": [1, 8, 2], "s": [1, 8, 2]}
    nodes = [make_node("Add", ["in", "s"], ["out"]), keep]
    save_graph(folder, "spectral", nodes, spectra, {"out": [1, 8, 2], "t": [1, 8, 2]}, config=state)
    for name, config in PIPELINES.items():
        (folder / f"{name}.json").write_text(json.dumps({"sampleRate": 16000} | config))
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with Server(folder, "--devices=cpu") as running:
        yield running


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def command(server, *arguments):
    return [PROGRAMS / "rondo", "stream", *arguments, "--server", server.address]


@pytest.mark.parametrize("method", ["stream", "forward"])
@pytest.mark.parametrize(
    ("length", "rate", "bits", "channels"),
    [(20_001, 16000, 16, 1), (16_384, 16000, 24, 2), (9_999, 44100, 32, 3), (3_000, 8000, 16, 1)],
)
def test_audio_comes_back_aligned_and_in_its_own_format(
    server, tmp_path, method, length, rate, bits, channels
):
    samples = tones(length, rate, channels)
    write_wav(tmp_path / "in.wav", samples, rate, bits)
    done = server.rondo(method, "same", "-i", "in.wav", "-o", "out.wav")
    got, *form = read_wav(tmp_path / "out.wav")
    assert (got.shape, form) == (samples.shape, [rate, bits])
    assert np.abs(got - samples).max() <= (1e-6 if rate == 16000 else 2e-4)
    assert done.stderr.count("\n") == 1
    assert "\x1b" not in done.stderr


@pytest.mark.parametrize("length", [0, 1, 63])
def test_a_short_recording_is_all_tail(server, tmp_path, length):
    samples = np.full(length, 0.25)
    write_wav(tmp_path / "in.wav", samples)
    server.rondo("stream", "same", "-i", "in.wav", "-o", "out.wav", "--chunk=7")
    assert np.array_equal(read_wav(tmp_path / "out.wav")[0], samples)


@pytest.mark.parametrize("bits", [16, 24, 32])
def test_integers_clip_and_never_wrap(server, tmp_path, bits):
    samples = tones(1000)
    write_wav(tmp_path / "in.wav", samples, bits=bits)
    done = server.rondo("stream", "loud", "-i", "in.wav", "-o", "out.wav")
    want = 2 * samples if bits == 32 else np.clip(2 * samples, -1, 1 - 2.0 ** (1 - bits))
    assert np.array_equal(read_wav(tmp_path / "out.wav")[0], want)
    assert "does not say what audio it takes" in done.stderr
    assert "16000 Hz" in done.stderr


def test_an_interval_shorter_than_a_frame_still_plays_no_faster_than_real_time(server, tmp_path):
    write_wav(tmp_path / "in.wav", tones(4096), rate=8192)
    began = time.monotonic()
    server.rondo("stream", "peak", "-i", "in.wav", "-o", "out.csv", "--interval-ms=1")
    assert time.monotonic() - began >= 0.5


@pytest.mark.parametrize("chunk", [1, 128, 1000])
def test_a_plain_models_delay_is_taken_out_on_request(server, tmp_path, chunk):
    samples = tones(1000, channels=2)
    write_wav(tmp_path / "in.wav", samples)
    flags = [f"--delay={FRAME}", f"--chunk={chunk}"]
    server.rondo("stream", "late", "-i", "in.wav", "-o", "out.wav", *flags)
    assert np.array_equal(read_wav(tmp_path / "out.wav")[0], samples)


@pytest.mark.parametrize(
    ("ending", "mark", "bound"), [("flac", b"fLaC", 0), ("OGG", b"OggS", 0.1), ("aiff", b"FORM", 0)]
)
def test_other_containers_are_written_and_read(server, tmp_path, ending, mark, bound):
    samples = tones(5000, channels=2)
    write_wav(tmp_path / "in.wav", samples, bits=24)
    server.rondo("stream", "late", "-i", "in.wav", "-o", f"out.{ending}", f"--delay={FRAME}")
    assert (tmp_path / f"out.{ending}").read_bytes().startswith(mark)
    (tmp_path / f"out.{ending}").rename("nameless")
    server.rondo("stream", "late", "-i", "nameless", "-o", "out.wav", f"--delay={FRAME}")
    got, _, bits = read_wav(tmp_path / "out.wav")
    assert (got.shape, bits) == (samples.shape, 16 if bound else 24)
    assert np.abs(got - samples).max() <= bound


@pytest.mark.parametrize("method", ["stream", "forward"])
def test_one_run_gives_the_audio_and_the_other_outputs(server, tmp_path, method):
    samples = tones(100 * FRAME, channels=2)
    write_wav(tmp_path / "in.wav", samples)
    files = ["-o", "out.csv", "-o", "out.npz", "-o", "out.wav", "--save=same=same.npy"]
    server.rondo(method, "both", "-i", "in.wav", *files)
    assert np.array_equal(read_wav(tmp_path / "out.wav")[0], samples)
    np.testing.assert_allclose(np.load("same.npy"), samples, atol=1e-6)
    assert (tmp_path / "out.csv").read_text().startswith("seconds,peak_ch1,peak_ch2\n")
    table = np.loadtxt("out.csv", delimiter=",", skiprows=1)
    assert list(np.load("out.npz")) == ["peak"]
    assert np.array_equal(np.load("out.npz")["peak"][..., 0], np.float32(table[:, 1:]))
    table = table[(table[:, 0] >= 0) & (table[:, 0] < 0.4)]
    np.testing.assert_allclose(table[:, 0], np.arange(100) * FRAME / 16000)
    np.testing.assert_allclose(table[:, 1:], peaks(samples), atol=1e-6)


def test_a_pipeline_takes_tensors_and_tables_too(server, tmp_path):
    samples = tones(500)
    np.savez("in.npz", audio=np.int16(samples * 32768), sample_rate=16000)
    np.save("in.npy", samples)
    np.savetxt("in.csv", samples)
    for name, bits in (("in.npz", 16), ("in.npy", 32), ("in.csv", 32)):
        server.rondo("stream", "same", "-i", name, "-o", "out.wav")
        got, *form = read_wav(tmp_path / "out.wav")
        assert form == [16000, bits]
        np.testing.assert_allclose(got, samples, atol=1e-6)


def test_a_framed_model_gives_a_row_for_each_frame_with_its_time(server, tmp_path):
    samples = tones(1000, 8000)
    write_wav(tmp_path / "in.wav", samples, 8000)
    done = server.rondo("stream", "peak", "-i", "in.wav", "-o", "out.csv")
    want = np.stack([np.arange(15) * FRAME / 8000, peaks(samples)], 1)
    np.testing.assert_allclose(np.loadtxt("out.csv", delimiter=",", skiprows=1), want, rtol=1e-7)
    assert "8000 Hz" in done.stderr
    assert "last 40 samples" in done.stderr


def test_a_file_that_was_cut_short_gets_a_note(server, tmp_path):
    write_wav(tmp_path / "in.wav", tones(4000))
    assert "cut short" not in server.rondo("stream", "same", "-i", "in.wav", "-o", "a.wav").stderr
    os.truncate("in.wav", 3001)
    assert "cut short" in server.rondo("stream", "same", "-i", "in.wav", "-o", "a.wav").stderr


def test_a_failure_leaves_every_file_as_it_was(server, tmp_path):
    samples = tones(40_000)
    write_wav(tmp_path / "in.wav", samples)
    write_wav(tmp_path / "fast.wav", samples, 96000)
    write_wav(tmp_path / "nan.wav", np.where(np.arange(40_000) == 32_000, np.nan, samples), bits=32)
    server.rondo("stream", "same", "-i", "in.wav", "-o", "cut.flac")
    os.truncate("cut.flac", (tmp_path / "cut.flac").stat().st_size * 3 // 4)
    (tmp_path / "out.wav").write_text("earlier")
    (tmp_path / "link.wav").symlink_to("in.wav")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for model, source, target, cause in (
        ("same", "nan.wav", "out.wav", "damaged at 2.000 s"),
        ("same", "cut.flac", "out.wav", "damaged"),
        ("same", "fast.wav", "out.wav", "48,?000"),
        ("same", "out.wav", "new.wav", "as audio"),
        ("same", "absent.wav", "out.wav", "No such file"),
        ("same", "in.wav", "link.wav", "would replace the input"),
        ("peak", "in.wav", "out.wav", "is not audio"),
        ("spectral", "in.wav", "out.wav", "takes no samples"),
    ):
        with pytest.raises(RefusedError, match=cause):
            server.rondo("stream", model, "-i", source, "-o", target)

    def fill_disk():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))

    for target in ("out.wav", "out.ogg", "out.csv"):
        full = run(*command(server, "same", "-i", "in.wav", "-o", target), preexec_fn=fill_disk)
        assert (full.returncode, "too large" in full.stderr) == (1, True), full.stderr
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_terminal_shows_progress_and_an_interruption_keeps_the_earlier_output(server, tmp_path):
    write_wav(tmp_path / "in.wav", tones(16000))
    (tmp_path / "out.wav").write_text("earlier")
    reader, terminal = pty.openpty()
    slowly = command(server, "same", "-i", "in.wav", "-o", "out.wav", "--chunk=9")
    with subprocess.Popen([*slowly, "--interval-ms=1000"], stderr=terminal) as process:
        os.close(terminal)
        shown = b""
        with suppress(OSError):
            while b"%" not in shown:
                shown += os.read(reader, 100)
        process.terminate()
    os.close(reader)
    assert b"0%" in shown
    assert (tmp_path / "out.wav").read_text() == "earlier"
    assert sorted(path.name for path in tmp_path.glob("[!.]*")) == ["in.wav", "out.wav"]


def test_a_recording_goes_on_across_a_killed_server(folder, tmp_path):
    """It comes through a pipe, so only a command that streams gets as far as the kill."""
    samples = tones(40_000)
    file = write_wav(tmp_path / "whole.wav", samples).read_bytes()
    os.mkfifo("in.wav")
    with Server(folder, "--devices=cpu") as first:
        process = subprocess.Popen(
            command(first, "both", "-i", "in.wav", "-o", "out.wav", "--chunk=1000"),
            stderr=subprocess.PIPE,
        )
        with process, (tmp_path / "in.wav").open("wb") as pipe:
            pipe.write(file[:-10])
            pipe.flush()
            wait_until(lambda: first.metric("rondo_chunks_total") >= 20)
            first.kill()
            with Server(folder, "--devices=cpu", f"--listen={first.address}"):
                pipe.write(file[-10:])
                pipe.close()
                assert b"1 resumptions" in process.communicate(timeout=120)[1]
    assert np.array_equal(read_wav(tmp_path / "out.wav")[0], samples)


def test_the_list_of_models_describes_a_pipeline(server):
    text = server.rondo("models").stdout
    assert "both  version 1, a pipeline at 16000 Hz, in f32, with a delay of" in text
    assert 'members: peak version 1\n  output "same": audio' in text
    assert 'output "peak": 1 value each 4 ms' in text
