"""The `callers` trial of `bench serve`: asyncio tasks with a sequence of Silero VAD each.

It measures this process's CPU time for a chunk, with all its threads: as Rondo's client, and with
ONNX Runtime in process. Every output is checked against ONNX Runtime's.
"""

import argparse
import asyncio
import json
import shutil
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from graphs import CHUNK, OVERLAP, RATE, Floats, session
from serving import add_programs, started

import rondo

CONFIG = {
    "state": [{"input": "state", "output": "stateN", "batchAxis": 1}],
    "constants": {"sr": RATE},
    "overlap": OVERLAP,
    "frame": CHUNK,
}
BOUND = 1e-5


def run_in_process(model: Path, sound: Floats) -> tuple[Floats, float]:
    """The outputs, and the CPU seconds of the calls alone."""
    run: Callable[..., Any] = session(model).run
    rate = np.array(RATE)
    y, seconds = np.empty(sound.shape[:2], np.float32), 0.0
    for caller, chunks in enumerate(sound):
        padded = np.pad(chunks.reshape(1, -1), [(0, 0), (OVERLAP, 0)])
        inputs = [padded[:, at : at + CHUNK + OVERLAP] for at in range(0, chunks.size, CHUNK)]
        state, outputs = np.zeros((2, 1, 128), np.float32), []
        began = time.process_time()
        for chunk in inputs:
            output, state = run(None, {"input": chunk, "state": state, "sr": rate})
            outputs.append(output)
        seconds += time.process_time() - began
        y[caller] = np.ravel(outputs)
    return y, seconds


async def run_callers(address: str, sound: Floats, interval: float) -> tuple[Floats, float]:
    """The outputs, and the CPU seconds from the first open to the last close."""

    async def call(caller: int) -> list[Floats]:
        outputs = []
        async with client.sequence("silero_vad") as sequence:
            due = time.monotonic() + interval * caller / len(sound)
            for step, chunk in enumerate(sound[caller]):
                if interval:
                    await asyncio.sleep(due + step * interval - time.monotonic())
                outputs.append(await sequence.feed(chunk))
        return outputs

    async with rondo.AsyncClient(address) as client:
        began = time.process_time()
        outputs = await asyncio.gather(*map(call, range(len(sound))))
        seconds = time.process_time() - began
    return np.reshape(outputs, sound.shape[:2]), seconds


def measure(address: str, flags: argparse.Namespace) -> dict[str, float]:
    """Microseconds for a chunk. The sides take turns, and ONNX Runtime's is some of the callers."""
    shape = flags.sequences, flags.chunks, 1, CHUNK
    sound = np.random.default_rng(0).standard_normal(shape, np.float32) * np.float32(0.1)
    times: dict[str, list[float]] = defaultdict(list)

    def note(figure: str, y: Floats, seconds: float) -> Floats:
        own = times[figure]
        own.append(1e6 * seconds / y.size)
        print(f"round {len(own)} of {flags.rounds}: {figure} {own[-1]:.4g}", file=sys.stderr)
        return y

    wanted, outputs = [], []
    for share in np.array_split(sound, flags.rounds):
        wanted.append(note("onnxruntime_us", *run_in_process(flags.silero, share)))
        for figure, interval in (("client_us", 0.0), ("paced_client_us", CHUNK / RATE)):
            outputs.append(note(figure, *asyncio.run(run_callers(address, sound, interval))))
    want = np.concatenate(wanted)
    for got in outputs:
        if not (error := np.linalg.norm(got - want) / np.linalg.norm(want)) <= BOUND:
            raise SystemExit(f"the outputs differ from ONNX Runtime's by {error:.1e}")
    return {figure: statistics.median(own) for figure, own in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("silero", type=Path, help="the stock silero_vad.onnx")
    parser.add_argument("server_flags", nargs="*", help="after --, more flags for the server")
    add_programs(parser)
    parser.add_argument("--sequences", type=int, default=1000, help="each has a task")
    parser.add_argument("--chunks", type=int, default=48, help="of each sequence")
    parser.add_argument("--rounds", type=int, default=3, help="a figure is their median")
    parser.add_argument("--csv", type=Path, help="write one row for each figure")
    flags = parser.parse_intermixed_args()
    if min(flags.sequences, flags.chunks, flags.rounds) < 1:
        parser.error("--sequences, --chunks and --rounds need to be 1 at least")
    flags.rounds = min(flags.rounds, flags.sequences)
    with tempfile.TemporaryDirectory() as name:
        shutil.copy(flags.silero, Path(name, "silero_vad.onnx"))
        Path(name, "silero_vad.json").write_text(json.dumps(CONFIG))
        with started(flags.programs, Path(name), *flags.server_flags) as server:
            figures = measure(server.address, flags)
    csv = "trial,sequences,figure,value\n"
    for figure, value in figures.items():
        print(f"{'callers':<10}{flags.sequences:>8} sequences  {figure:<24}{value:>12.6g}")
        csv += f"callers,{flags.sequences},{figure},{value:.6g}\n"
    if flags.csv:
        flags.csv.write_text(csv)


if __name__ == "__main__":
    main()
