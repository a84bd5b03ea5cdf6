"""Times Triton beside Rondo on the CPU, with Silero VAD as sequences.

One client sends both the same requests of the Open Inference Protocol, over one gRPC stream. Every
output is checked against ONNX Runtime's. Triton runs at several settings, and its best one counts.
"""

import argparse
import os
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc
import numpy as np
from graphs import CHUNKS, CORES, SEQUENCES, Floats, call_in_process, sound
from serving import add_programs, started
from tritonclient.grpc import service_pb2

BOUND = 1e-5
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
SERVICE = "/inference.GRPCInferenceService"
MESSAGES: Any = service_pb2  # It has no types.
CONFIG = """
backend: "python"
max_batch_size: {slots}
input {{ name: "input", data_type: TYPE_FP32, dims: 512 }}
output {{ name: "output", data_type: TYPE_FP32, dims: 1 }}
instance_group {{ kind: KIND_CPU, count: {instances} }}
sequence_batching {{ max_sequence_idle_microseconds: 60000000, {strategy} }}
"""


@dataclass(frozen=True)
class Side:
    server: str
    model: str
    address: str
    process_id: int


def write_triton_models(folder: Path, silero: Path) -> list[str]:
    """One for each strategy of the sequence batcher, with one instance or one for each core."""
    for instances in {1, CORES}:
        slots = -(-SEQUENCES // instances)
        oldest = f"oldest {{ max_candidate_sequences: {slots} }}"
        for name, strategy in (("oldest", oldest), ("direct", "direct {}")):
            model = folder / f"{name}_x{instances}"
            (model / "1").mkdir(parents=True)
            config = CONFIG.format(slots=slots, instances=instances, strategy=strategy)
            (model / "config.pbtxt").write_text(config)
            shutil.copy(Path(__file__).with_name("triton_model.py"), model / "1/model.py")
            shutil.copy(silero, model / "silero_vad.onnx")
    return sorted(model.name for model in folder.iterdir())


def link_back_end(folder: Path, triton: Path) -> None:
    """The wheel has a stub for each version of Python, and leaves the choice to its user."""
    stubs = triton / "python_backend_stubs" / PYTHON
    folder.mkdir(parents=True)
    for file in (*(triton / "backends/python").iterdir(), *stubs.iterdir()):
        (folder / file.name).symlink_to(file.resolve())


@contextmanager
def started_triton(environment: Path, folder: Path) -> Iterator[tuple[str, int]]:
    """Its address and its process's id."""
    triton = environment / f"lib/python{PYTHON}/site-packages/pytriton/tritonserver"
    link_back_end(folder / "backends/python", triton)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [str(triton / "bin/tritonserver"), f"--model-repository={folder / 'models'}"]
    command += [f"--backend-directory={folder / 'backends'}", "--disable-auto-complete-config"]
    command += ["--allow-http=false", "--allow-metrics=false", "--grpc-address=127.0.0.1"]
    command += [f"--grpc-port={port}", f"--grpc-infer-allocation-pool-size={SEQUENCES}"]
    # The back end takes the packages of the first Python on the path.
    path = f"{environment.resolve()}/bin:{os.environ['PATH']}"
    python = {"PATH": path, "LD_LIBRARY_PATH": f"{sys.base_prefix}/lib"}
    address = f"127.0.0.1:{port}"
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | python) as server,
    ):
        try:
            while not is_ready(address):
                if server.poll() is not None:
                    raise SystemExit(Path(log.name).read_text())
                time.sleep(0.2)
            yield address, server.pid
        finally:
            server.terminate()


def is_ready(address: str) -> bool:
    with suppress(grpc.RpcError), grpc.insecure_channel(address) as channel:
        ask: Any = channel.unary_unary(f"{SERVICE}/ServerReady")
        return bool(MESSAGES.ServerReadyResponse.FromString(ask(b"")).ready)
    return False


def cpu_seconds(process_id: int) -> tuple[float, float]:
    """Of a process with its children, and of that process alone."""
    both = own = 0
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            fields = path.read_text().rpartition(")")[2].split()
            ticks = int(fields[11]) + int(fields[12])
            own += ticks * (int(path.parent.name) == process_id)
            both += ticks * (process_id in (int(path.parent.name), int(fields[1])))
    return both / os.sysconf("SC_CLK_TCK"), own / os.sysconf("SC_CLK_TCK")


def serialized(model: str, step: int, sequence: int) -> bytes:
    request = MESSAGES.ModelInferRequest(model_name=model, id=f"{step},{sequence}")
    request.inputs.add(name="input", datatype="FP32", shape=[1, 512])
    request.raw_input_contents.append(sound()[step, sequence].tobytes())
    request.parameters["sequence_id"].int64_param = sequence + 1
    request.parameters["sequence_start"].bool_param = step == 0
    request.parameters["sequence_end"].bool_param = step == CHUNKS - 1
    return bytes(request.SerializeToString())


def feed(side: Side, requests: list[bytes], in_flight: int, want: Floats) -> list[float]:
    """The times of the start and of each reply. Messages are made and read outside of them."""
    room = threading.Semaphore(in_flight)
    replies: list[bytes] = []
    with grpc.insecure_channel(side.address) as channel:
        grpc.channel_ready_future(channel).result()
        infer: Any = channel.stream_stream(f"{SERVICE}/ModelStreamInfer")
        times = [time.perf_counter()]
        for reply in infer(request for request in requests if room.acquire()):
            times.append(time.perf_counter())
            replies.append(reply)
            room.release()
    got = np.full_like(want, np.nan)
    for reply in replies:
        response = MESSAGES.ModelStreamInferResponse.FromString(reply)
        if response.error_message:
            raise SystemExit(f"{side.server} says: {response.error_message}")
        step, sequence = map(int, response.infer_response.id.split(","))
        got[step, sequence] = np.frombuffer(response.infer_response.raw_output_contents[0], "f4")
    if not (error := np.linalg.norm(got - want) / np.linalg.norm(want)) <= BOUND:
        raise SystemExit(f"{side.server}'s outputs differ from ONNX Runtime's by {error:.1e}")
    return times


def measure(side: Side, want: Floats) -> dict[str, float]:
    """Many sequences with as many chunks in flight, and then a few, one chunk after another."""
    many = [serialized(side.model, step, row) for step in range(CHUNKS) for row in range(SEQUENCES)]
    before = cpu_seconds(side.process_id)
    times = feed(side, many, SEQUENCES, want)
    both, own = np.subtract(cpu_seconds(side.process_id), before) * 1e6 / len(many)
    few = [serialized(side.model, step, row) for row in range(8) for step in range(CHUNKS)]
    return {
        "chunks_per_s": len(many) / (times[-1] - times[0]),
        "server_cpu_us": both,
        "main_process_cpu_us": own,
        "lone_step_us": float(np.median(np.diff(feed(side, few, 1, want[:, :8])))) * 1e6,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("silero", type=Path, help="the stock silero_vad.onnx")
    parser.add_argument(
        "--triton", type=Path, required=True, help="a virtual environment with Triton"
    )
    add_programs(parser)
    parser.add_argument("--rounds", type=int, default=3, help="a figure is their median")
    parser.add_argument("--csv", type=Path, help="write one row for each figure")
    flags = parser.parse_args()
    if flags.rounds < 1:
        parser.error("--rounds needs to be 1 at least")
    want = call_in_process(flags.silero, np.arange(SEQUENCES))
    figures: dict[Side, list[dict[str, float]]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as theirs:
        shutil.copy(flags.silero, Path(ours, "silero_vad.onnx"))
        models = write_triton_models(Path(theirs, "models"), flags.silero)
        with (
            started(flags.programs, Path(ours), "--devices=cpu") as rondo,
            started_triton(flags.triton, Path(theirs)) as triton,
        ):
            sides = [Side("rondo", "silero_vad", rondo.address, rondo.process_id)]
            sides += [Side("triton", model, *triton) for model in models]
            for side in sides * flags.rounds:
                figures[side].append(measure(side, want))
    csv = "server,model,figure,value\n"
    for side, rounds in figures.items():
        for figure in rounds[0]:
            value = statistics.median(own[figure] for own in rounds)
            print(f"{side.server:<8}{side.model:<12}{figure:<22}{value:>10.0f}")
            csv += f"{side.server},{side.model},{figure},{value:.6g}\n"
    if flags.csv:
        flags.csv.write_text(csv)


if __name__ == "__main__":
    main()
