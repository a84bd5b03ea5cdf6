"""The `bulk` trial of `bench serve`: a large Forward from Python, as its caller sees it.

The peers are a bare gRPC echo of the same bytes, and PyTorch in process with its copies to the
device and back. Rondo goes by gRPC (`rondo_ms`) and by shared memory, with an x that lies there
(`shared_ms`) and one that does not (`shared_copy_ms`). Each is checked against PyTorch in f32.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import grpc
import torch
from safetensors.torch import save_file
from serving import add_programs, started

import rondo

SHAPES = ((512, 128), (256, 32))  # Hidden units, which are also the inputs, and the batch.
STEPS, TURNS, BOUND = 256, 9, 2e-3
UNLIMITED = [("grpc.max_receive_message_length", -1)]


def serve_echoes(parent: Connection) -> None:
    echo: Any = grpc.unary_unary_rpc_method_handler(lambda request, _: request)
    handlers = [grpc.method_handlers_generic_handler("bench", {"Echo": echo})]
    server = grpc.server(ThreadPoolExecutor(1), handlers, options=UNLIMITED)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    parent.send(port)
    parent.recv()


@contextmanager
def echo_server() -> Iterator[Callable[[bytes], bytes]]:
    own, childs = multiprocessing.Pipe()
    child = multiprocessing.get_context("spawn").Process(target=serve_echoes, args=[childs])
    child.start()
    try:
        with grpc.insecure_channel(f"127.0.0.1:{own.recv()}", UNLIMITED) as channel:
            call: Any = channel.unary_unary("/bench/Echo")
            yield call
    finally:
        own.send(None)
        child.join()


def medians(sides: dict[str, Callable[[], object]]) -> dict[str, float]:
    """In milliseconds. The sides take turns of two calls, of which the second counts."""
    times: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(TURNS):
        for name, call in sides.items():
            call()
            began = time.perf_counter()
            call()
            times[name].append(time.perf_counter() - began)
    return {name: statistics.median(own) * 1e3 for name, own in times.items()}


def measure(
    hidden: int, batch: int, flags: argparse.Namespace, echo: Callable[[bytes], bytes]
) -> dict[str, float]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    module, x = torch.nn.LSTM(hidden, hidden), torch.randn(STEPS, batch, hidden).half()
    with tempfile.TemporaryDirectory() as folder:
        save_file(module.state_dict(), Path(folder) / "lstm.safetensors")
        (Path(folder) / "lstm.json").write_text('{"precision": "f16"}')
        with (
            started(
                flags.programs, Path(folder), "--allow-shared-memory", *flags.server_flags
            ) as server,
            rondo.Client(server.address, shared_memory=False) as client,
            rondo.Client(server.address) as sharing,
        ):
            shared_x = sharing.empty(x.shape, x.dtype).copy_(x)
            calls: dict[str, Callable[[], rondo.ForwardReply]] = {
                "rondo_ms": lambda: client.forward("lstm", x),
                "shared_ms": lambda: sharing.forward("lstm", shared_x),
                "shared_copy_ms": lambda: sharing.forward("lstm", x),
            }
            want = module.to(device)(x.to(device, torch.float))[0].cpu()
            for figure, call in calls.items():
                if not (call().y - want).norm() <= BOUND * want.norm():
                    raise SystemExit(f"at {hidden} hidden units, {figure}'s y is not PyTorch's")
            module.half()
            payload = x.numpy().tobytes()
            figures = medians(
                {
                    **calls,
                    "echo_ms": lambda: echo(payload),
                    "pytorch_ms": lambda: module(x.to(device))[0].cpu(),
                }
            )
            figures["compute_ms"] = client.forward("lstm", x).execution.compute_seconds * 1e3
            figures["shared_compute_ms"] = calls["shared_ms"]().execution.compute_seconds * 1e3
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_programs(parser)
    parser.add_argument("--csv", type=Path, metavar="FILE")
    parser.add_argument("server_flags", nargs="*", help="after --")
    flags = parser.parse_args()
    rows = ["trial,sequences,figure,value\n"]
    with echo_server() as echo, torch.no_grad():
        for hidden, batch in SHAPES:
            for figure, value in measure(hidden, batch, flags, echo).items():
                print(f"bulk      {batch:8} sequences  {figure:24}{value:12.6g}", flush=True)
                rows.append(f"bulk,{batch},{figure},{value:.6g}\n")
    if flags.csv:
        flags.csv.write_text("".join(rows))


if __name__ == "__main__":
    main()
