"""The peer of the `voice` trial of `bench serve`: GTCRN and Silero VAD in process.

It finds how many live sequences ONNX Runtime and NumPy keep up with on this process's cores: the
seconds of audio that they finish in a second, with no pacing and no network. A worker's sequences
go in step, so NumPy's transforms and Silero take all of them at once. GTCRN's file takes one at a
time. Every timed output is checked against the server's.
"""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from functools import cache, partial
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Samples = NDArray[np.int16]
Session = Any  # Half of an InferenceSession has no types.
RATE, SIZE, HOP, OVERLAP = 16000, 512, 256, 64
WINDOW = np.sin(np.pi * np.arange(SIZE) / SIZE).astype(np.float32)
CORES = len(os.sched_getaffinity(0))
BOUND = 1e-5


class Setting(NamedTuple):
    workers: (
        str  # "processes" or "threads", one for each core; or "one", whose calls use all cores.
    )
    binds: bool  # Whether GTCRN's tensors are bound once, in place of being passed in each call.


@cache
def session(model: Path, threads: int) -> Session:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.add_session_config_entry("session.set_denormal_as_zero", "1")
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(model, options)


def denoiser(gtcrn: Session, noisy: Floats, clean: Floats, binds: bool) -> Callable[[], None]:
    """Each call takes one sequence's next two spectra from `noisy` to `clean`."""
    inputs, outputs = (
        [port.name for port in own] for own in (gtcrn.get_inputs(), gtcrn.get_outputs())
    )
    states = [[np.zeros(p.shape, np.float32) for p in gtcrn.get_inputs()[1:]] for _ in range(2)]

    def run() -> None:
        for turn in range(2):
            feed = dict(zip(inputs, [noisy[turn], *states[0]], strict=True))
            clean[turn], *states[0] = gtcrn.run(None, feed)

    if not binds:
        return run
    bindings = [gtcrn.io_binding(), gtcrn.io_binding()]
    view = onnxruntime.OrtValue.ortvalue_from_numpy
    for turn, binding in enumerate(bindings):
        for name, array in zip(inputs, [noisy[turn], *states[turn]], strict=True):
            binding.bind_ortvalue_input(name, view(array))
        for name, array in zip(outputs, [clean[turn], *states[1 - turn]], strict=True):
            binding.bind_ortvalue_output(name, view(array))

    def run_bound(_kept: object = states) -> None:
        for binding in bindings:
            gtcrn.run_with_iobinding(binding)

    return run_bound


def work(models: Path, setting: Setting, audio: Samples) -> tuple[Samples, Floats, float]:
    """The clean audio and the speech probabilities of each row, and the seconds that they took."""
    threads = CORES if setting.workers == "one" else 1
    gtcrn, silero = (session(models / f"{name}.onnx", threads) for name in ("gtcrn", "silero"))
    rows, steps = len(audio), audio.shape[1] // SIZE
    noisy, clean = np.zeros((2, rows, 2, 1, SIZE // 2 + 1, 1, 2), np.float32)
    denoisers = [denoiser(gtcrn, *own, setting.binds) for own in zip(noisy, clean, strict=True)]
    noisy_bins, clean_bins = (own.view(np.complex64).reshape(rows, 2, -1) for own in (noisy, clean))
    recent = np.zeros((rows, HOP + SIZE), np.float32)
    frames = sliding_window_view(recent, SIZE, 1)[:, ::HOP]
    padded = np.zeros((rows, OVERLAP + (steps + 1) * SIZE), np.float32)
    sound = padded[:, OVERLAP:]  # It lags by a hop.
    pcm, speech = np.empty((rows, steps * SIZE), np.int16), np.empty((rows, steps), np.float32)
    state, rate = np.zeros((2, rows, 128), np.float32), np.array(RATE)
    began = time.perf_counter()
    for step in range(steps):
        at = step * SIZE
        recent[:, :HOP] = recent[:, -HOP:]
        np.multiply(audio[:, at : at + SIZE], np.float32(1 / 32768), out=recent[:, HOP:])
        np.fft.rfft(frames * WINDOW, out=noisy_bins)
        for denoise in denoisers:
            denoise()
        pieces = np.fft.irfft(clean_bins) * WINDOW
        sound[:, at : at + SIZE] += pieces[:, 0]
        sound[:, at + HOP : at + HOP + SIZE] += pieces[:, 1]
        pcm[:, at : at + SIZE] = np.rint(sound[:, at : at + SIZE] * 32768).clip(-32768, 32767)
        heard = np.ascontiguousarray(padded[:, at : at + OVERLAP + SIZE])
        answer, state = silero.run(None, {"input": heard, "state": state, "sr": rate})
        speech[:, step] = answer[:, 0]
    return pcm[:, HOP:], speech, time.perf_counter() - began


def check(served: dict[str, Any], clean: Samples, speech: Floats) -> None:
    if served["clean"].shape != served["audio"].shape:
        raise SystemExit("the server's audio is not as long as its input")
    steps = np.abs(served["clean"][:, : clean.shape[1]].astype(int) - clean).max()
    error = np.linalg.norm(served["speech"][:, : speech.shape[1]] - speech) / np.linalg.norm(speech)
    if not (steps <= 1 and error <= BOUND):
        raise SystemExit(
            f"the server's outputs differ from ONNX Runtime's: the audio by {steps} in int16, "
            f"and the probabilities by {error:.1e}"
        )


def measure(pool: Executor, models: Path, setting: Setting, served: dict[str, Any]) -> float:
    """How many sequences it keeps up with. All workers run together, each on all the rows."""
    audio = served["audio"]
    shares = [audio] * (1 if setting.workers == "one" else CORES)
    results = list(pool.map(partial(work, models, setting), shares))
    for clean, speech, _ in results:
        check(served, clean, speech)
    sequences = float(sum(audio.size / RATE / seconds for *_, seconds in results))
    form = "bound tensors" if setting.binds else "plain calls"
    print(f"  ONNX Runtime, {setting.workers}, {form}: {sequences:.1f}", file=sys.stderr)
    return sequences


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, help="a folder with gtcrn.onnx and silero.onnx")
    parser.add_argument("served", type=Path, help="a .npz file: audio, clean and speech")
    parser.add_argument("--rounds", type=int, default=3, help="of the best setting; the median")
    parser.add_argument("--csv", type=Path, help="write one row for each figure")
    flags = parser.parse_args()
    served = dict(np.load(flags.served))
    os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
    with (
        ProcessPoolExecutor(CORES, get_context("spawn")) as processes,
        ThreadPoolExecutor(CORES) as threads,
    ):

        def run(setting: Setting) -> float:
            pool = processes if setting.workers == "processes" else threads
            return measure(pool, flags.models, setting, served)

        settings = product(("processes", "threads", "one"), (True, False))
        best = max((Setting(*own) for own in settings), key=run)
        sequences = statistics.median(run(best) for _ in range(flags.rounds))
    figure = "onnxruntime_real_time"
    print(f"{'voice':<10}{int(sequences):>8} sequences  {figure:<24}{sequences:>12.4g}")
    if flags.csv:
        row = f"voice,{int(sequences)},{figure},{sequences:.4g}"
        flags.csv.write_text(f"trial,sequences,figure,value\n{row}\n")


if __name__ == "__main__":
    main()
