"""Times ONNX models through a server.

Silero VAD streams against ONNX Runtime on the CPU, and takes a long recording as one Forward. An
imported LSTM runs against its twin.
"""

import argparse
import os
import shutil
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import cache, partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray
from serving import add_programs, started

import rondo

Floats = NDArray[np.float32]
SEQUENCES, CHUNKS, CHUNK, OVERLAP = 256, 40, 512, 64
RATE, CHECKED_STEPS = 16000, 300
CORES = len(os.sched_getaffinity(0))


@cache
def sound() -> Floats:
    return np.random.default_rng(0).normal(0, 0.1, (CHUNKS, SEQUENCES, CHUNK)).astype(np.float32)


@cache
def session(model: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model, options)


def call_in_process(model: Path, rows: NDArray[np.int64]) -> Floats:
    """One core's share of the sequences, one call for each chunk."""
    padded = np.pad(
        sound()[:, rows].swapaxes(0, 1).reshape(len(rows), 1, -1), [(0, 0), (0, 0), (OVERLAP, 0)]
    )
    run: Callable[..., Any] = session(model).run
    rate = np.array(RATE)
    states = [np.zeros((2, 1, 128), np.float32)] * len(rows)
    y = np.empty((CHUNKS, len(rows), 1), np.float32)
    for step in range(CHUNKS):
        chunks = padded[:, :, step * CHUNK : (step + 1) * CHUNK + OVERLAP]
        for row, chunk in enumerate(chunks):
            y[step, row], states[row] = run(
                None, {"input": chunk, "state": states[row], "sr": rate}
            )
    return y


def call_stream(client: rondo.Client, rows: NDArray[np.int64]) -> Floats:
    with client.stream("silero_vad") as stream:
        stream.open(*rows.tolist())
        return np.stack([stream.feed_many(rows, chunks[rows]) for chunks in sound()])


def median_seconds(runs: dict[str, Callable[[], Floats]], repeats: int) -> dict[str, float]:
    """Takes turns among the runs, which must agree. The first turn does not count."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(1 + repeats):
        results = []
        for name, run in runs.items():
            began = time.perf_counter()
            results.append(run())
            times[name].append(time.perf_counter() - began)
        np.testing.assert_allclose(*results, atol=1e-5)  # type: ignore[call-overload]
    return {name: statistics.median(own[1:]) for name, own in times.items()}


def time_silero(client: rondo.Client, model: Path, streams: int) -> None:
    rows = np.arange(SEQUENCES)
    with (
        ProcessPoolExecutor(CORES, get_context("spawn")) as cores,
        ThreadPoolExecutor(streams) as threads,
    ):
        runs: dict[str, Callable[[], Floats]] = {
            "ONNX Runtime, a process for each core": lambda: np.hstack(
                list(cores.map(partial(call_in_process, model), np.array_split(rows, CORES)))
            ),
            f"Rondo, {streams} streams": lambda: np.hstack(
                list(threads.map(partial(call_stream, client), np.array_split(rows, streams)))
            ),
        }
        for name, seconds in median_seconds(runs, 9).items():
            print(f"{SEQUENCES * CHUNKS / seconds:8.0f} chunks/s on {CORES} cores: {name}")


def recording(steps: int) -> Floats:
    """A hum that swells and fades in noise, so that the model's answer varies."""
    seconds = np.arange(CHECKED_STEPS * CHUNK) / RATE
    hum = sum(np.sin(2 * np.pi * 140 * k * seconds) / k for k in range(1, 20))
    swell = np.maximum(np.sin(2 * np.pi * 1.5 * seconds), 0)
    x = np.random.default_rng(0).standard_normal((steps, 1, CHUNK), np.float32) * 0.01
    return x + np.resize((0.2 * swell * hum).astype(np.float32), x.shape)


def detect_in_process(model: Path, x: Floats) -> Floats:
    """ONNX Runtime's answers for one sequence."""
    padded = np.pad(x.reshape(1, -1), [(0, 0), (OVERLAP, 0)])
    run: Callable[..., Any] = session(model).run
    state = np.zeros((2, 1, 128), np.float32)
    y = np.empty((len(x), 1, 1), np.float32)
    for step in range(len(x)):
        chunk = padded[:, step * CHUNK : (step + 1) * CHUNK + OVERLAP]
        y[step], state = run(None, {"input": chunk, "state": state, "sr": np.array(RATE)})
    return y


def time_recording(client: rondo.Client, model: Path, steps: int, repeats: int) -> None:
    x = recording(steps)
    want = detect_in_process(model, x[:CHECKED_STEPS])
    times = []
    for _ in range(repeats):
        reply = client.forward("silero_vad", x)
        np.testing.assert_allclose(reply.y[:CHECKED_STEPS], want, atol=1e-5)
        times.append(reply.execution.compute_seconds)
    print(
        f"{statistics.median(times):8.3f} s of compute for {steps * CHUNK / RATE:.0f} s of audio "
        f"as one Forward: {reply.execution.kernel} on {reply.execution.device}"
    )


def save_twins(folder: Path) -> None:
    import torch  # Not at the top, where each process of the peer would load it.

    lstm = torch.nn.LSTM(80, 256, 2)
    rondo.save(lstm, folder / "saved.safetensors")
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(lstm, (torch.zeros(5, 3, 80),), folder / "imported.onnx", dynamo=False)


def time_twins(client: rondo.Client) -> None:
    x = sound()[:, :8, :80]

    def forward(model: str) -> Floats:
        return np.asarray(client.forward(model, x).y)

    runs: dict[str, Callable[[], Floats]] = {
        name: partial(forward, name) for name in ("imported", "saved")
    }
    for name, seconds in median_seconds(runs, 201).items():
        print(f"{seconds * 1e3:8.2f} ms for a 2 x 256 LSTM over x {list(x.shape)}: {name}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("silero", type=Path, help="the stock silero_vad.onnx")
    add_programs(parser)
    parser.add_argument("--streams", type=int, default=2, help="calls that share the sequences")
    parser.add_argument("--device", default="cpu", help="the server's: cpu, cuda or cuda:N")
    parser.add_argument("--seconds", type=float, default=3600, help="the recording's length")
    parser.add_argument("--repeats", type=int, default=3, help="of the recording's Forward")
    parser.add_argument("--only-recording", action="store_true", help="time nothing else")
    flags = parser.parse_args()
    steps = int(flags.seconds * RATE) // CHUNK
    if steps < 1 or flags.repeats < 1:
        parser.error("the recording needs at least one step, and one repeat")
    limits = ["--max-message-bytes=1GiB", "--max-queue-bytes=4GiB"]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shutil.copy(flags.silero, folder / "silero_vad.onnx")
        if not flags.only_recording:
            save_twins(folder)
        with (
            started(flags.programs, folder, f"--devices={flags.device}", *limits) as server,
            rondo.Client(server.address) as client,
        ):
            if not flags.only_recording:
                time_silero(client, flags.silero, flags.streams)
                time_twins(client)
            time_recording(client, flags.silero, steps, flags.repeats)


if __name__ == "__main__":
    main()
