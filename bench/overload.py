"""Offers a server shares of its capacity, up to three times it, as calls that arrive at random.

The capacity is what it answers in a second while it always has work waiting. The loop is open, and
a call's latency runs from when it was due. The server has its default limits.

Then a live stream of another model sends a chunk every 20 ms: alone, beside three times the
capacity, and beside one long call of a bare stack and of a whole model.
"""

import argparse
import functools
import multiprocessing
import tempfile
import threading
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import grpc
import numpy as np
import torch
from serving import add_programs, started

import rondo
from rondo._tensors import fill
from rondo.v1 import rondo_pb2

CALLERS = 32
SETTLING_SECONDS = 3  # The start of a load counts as a burst, which is admitted whole.
CHUNK_SECONDS = 0.02
WORST_CHUNK_MS = 50


class Whole(torch.nn.Module):
    """One step of a model that is no bare stack."""

    def __init__(self) -> None:
        super().__init__()
        self.norm, self.cell = torch.nn.LayerNorm(80), torch.nn.GRUCell(80, 512)

    def forward(self, x: torch.Tensor, h: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        h = self.cell(self.norm(x), h)
        return torch.nn.functional.silu(h[:, :256]), h

    def save(self, path: Path) -> None:
        example = torch.zeros(1, 80), torch.zeros(1, 512)
        with warnings.catch_warnings(action="ignore"):  # Of the exporter's age.
            torch.onnx.export(
                self,
                example,
                path,
                dynamo=False,
                input_names=["x", "h"],
                output_names=["y", "next"],
            )
        path.with_suffix(".json").write_text('{"state": [{"input": "h", "output": "next"}]}')


def guess_capacity(forward: Any, seconds: float) -> float:  # noqa: ANN401
    """Too low, since the server waits whenever these callers have all had their replies."""
    began = time.perf_counter()

    def call_on(_: int) -> int:
        count = 0
        while time.perf_counter() < began + seconds:
            forward().result()
            count += 1
        return count

    with ThreadPoolExecutor(CALLERS) as pool:
        return sum(pool.map(call_on, range(CALLERS))) / (time.perf_counter() - began)


def offer(forward: Any, rate: float, seconds: float) -> tuple[list[float], list[float]]:  # noqa: ANN401
    """The latencies of the calls that were answered, and of those that were refused."""
    whole = SETTLING_SECONDS + seconds
    dues = np.sort(np.random.default_rng(0).uniform(0, whole, round(rate * whole)))
    latencies: dict[grpc.StatusCode, list[float]] = {code: [] for code in grpc.StatusCode}
    ended, began = threading.Semaphore(0), time.perf_counter()

    def note(due: float, call: Any) -> None:  # noqa: ANN401
        if due >= SETTLING_SECONDS:
            latencies[call.code()].append(time.perf_counter() - began - due)
        ended.release()

    for due in dues:
        time.sleep(max(began + due - time.perf_counter(), 0))
        forward().add_done_callback(functools.partial(note, due))
    for _ in dues:
        ended.acquire()
    answered = latencies.pop(grpc.StatusCode.OK)
    refused = latencies.pop(grpc.StatusCode.RESOURCE_EXHAUSTED)
    if failures := [code.name for code, own in latencies.items() if own]:
        raise SystemExit(f"calls failed with {', '.join(failures)}")
    return answered, refused


def stream_until_told(address: str, pipe: Connection) -> None:
    """Says when it has begun, and at the end sends each chunk's latency from when it was due."""
    x, latencies = np.zeros((1, 80), "f"), []
    with rondo.Client(address) as client, client.stream("live") as stream:
        stream.open(1)
        stream.feed(1, x)
        pipe.send(None)
        due = time.perf_counter()
        while not pipe.poll():
            due += CHUNK_SECONDS
            time.sleep(max(due - time.perf_counter(), 0))
            stream.feed(1, x)
            latencies.append(time.perf_counter() - due)
    pipe.send(latencies)


def stream_beside(address: str, name: str, work: Callable[[], object]) -> float:
    """Prints a row, and returns the worst chunk's milliseconds."""
    context = multiprocessing.get_context("spawn")  # So that it shares no lock with the load.
    pipe, other_end = context.Pipe()
    streamer = context.Process(target=stream_until_told, args=(address, other_end), daemon=True)
    streamer.start()
    other_end.close()
    pipe.recv()
    work()
    pipe.send(None)
    latencies = pipe.recv()
    streamer.join()
    p50, p99, worst = 1000 * np.percentile(latencies, [50, 99, 100])
    print(f"{name:28} {len(latencies):6} {p50:7.1f} {p99:7.1f} {worst:9.1f}", flush=True)
    return float(worst)


def measure_stream(address: str, seconds: float, burst: Callable[[], object]) -> float:
    print("a live stream beside         chunks  p50 ms  p99 ms  worst ms")
    with rondo.Client(address) as client:
        x = np.zeros((50_000, 1, 80), "f")
        stream_beside(address, "nothing", lambda: time.sleep(seconds))
        return max(
            stream_beside(address, "three times the capacity", burst),
            stream_beside(
                address, f"{len(x):,} steps of the LSTM", lambda: client.forward("lstm", x)
            ),
            stream_beside(
                address, f"{len(x):,} steps of a graph", lambda: client.forward("whole", x)
            ),
        )


def measure(flags: argparse.Namespace, models: Path) -> None:
    torch.manual_seed(0)
    rondo.save(torch.nn.LSTM(80, 256, 2), models / "lstm.safetensors")
    rondo.save(torch.nn.GRU(80, 128), models / "live.safetensors")
    Whole().save(models / "whole.onnx")
    request = rondo_pb2.ForwardRequest(model="lstm")
    fill(request, x=torch.randn(flags.steps, 1, 80))
    with (
        started(flags.programs, models, *flags.server_flags) as server,
        grpc.insecure_channel(server.address) as channel,
    ):
        method: Any = channel.unary_unary("/rondo.v1.RondoService/Forward")
        forward = functools.partial(method.future, request.SerializeToString())
        capacity = (
            len(offer(forward, 2 * guess_capacity(forward, 2), flags.seconds)[0]) / flags.seconds
        )
        print(f"capacity: {capacity:.0f} calls/s")
        print("load  answered/s  refused  p50 ms  p99 ms  refusals' p99 ms  pool MiB  other MiB")
        p99s: dict[float, list[float]] = {}
        for share in (0.5, 0.9, 1, *[3] * 5):  # Long enough to show where memory levels off.
            answered, refused = offer(forward, share * capacity, flags.seconds)
            p50, p99 = 1000 * np.percentile(answered, [50, 99])
            p99s.setdefault(share, []).append(p99)
            pool = server.pool_mebibytes()
            shed = len(refused) / (len(answered) + len(refused))
            refusal = 1000 * np.percentile(refused or [0], 99)
            print(
                f"{share:4} {len(answered) / flags.seconds:11.0f} {shed:8.1%} {p50:7.1f}",
                f"{p99:7.1f} {refusal:17.1f} {pool:9.0f}",
                f"{server.mebibytes('VmRSS') - pool:10.0f}",
                flush=True,
            )
        burst = functools.partial(offer, forward, 3 * capacity, flags.seconds)
        worst = measure_stream(server.address, flags.seconds, burst)
    ratio = max(p99s[3]) / p99s[1][0]
    print(f"at three times the capacity, the worst p99 is {ratio:.2f} times that at capacity")
    if ratio > 2 or worst > WORST_CHUNK_MS:
        raise SystemExit(1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add_programs(parser)
    parser.add_argument("--steps", type=int, default=200, help="in a call of a 2 x 256 LSTM")
    parser.add_argument("--seconds", type=float, default=20, help="of each load")
    parser.add_argument("server_flags", nargs="*", default=["--cpu-threads=1"], help="after --")
    with tempfile.TemporaryDirectory() as folder:
        measure(parser.parse_args(), Path(folder))
