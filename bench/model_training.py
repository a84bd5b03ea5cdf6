"""Times a training step of whole modules on a device, with no server, against PyTorch.

A step is the forward pass, the loss, the backward pass and AdamW, in f32. Rondo's also copies its
inputs from the host and waits for its loss. PyTorch's inputs stay on the device; it never waits.
Each side's first gradients are checked against PyTorch's in double precision. A setting of
PyTorch's counts if it meets the bound, or has at most twice the error of its most accurate one.
"""

import itertools
import math
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import torch
from model_worker import Worker
from torch import Tensor
from trained_modules import NAMES, Task, make_task

import rondo

BOUND = 1e-4
TURNS, TURN_SECONDS = 7, 0.1
# Each is a way to run the step, and whether it allows TF32.
SETTINGS = {
    "cpu": ["eager"],
    "cuda": ["eager", "graph", "graph_tf32", "compiled", "compiled_graph"],
}
Gradients = dict[str, Tensor]


@dataclass
class Side:
    name: str
    seconds_per_step: Callable[[int], float]
    error: float
    peak_bytes: int
    turns: list[float] = field(default_factory=list)

    @property
    def microseconds(self) -> float:
        return statistics.median(self.turns) * 1e6

    def describe(self) -> str:
        missed = "" if self.error <= BOUND else ", above the bound"
        return (
            f"  {self.name:24}{self.microseconds:10.0f} us{self.peak_bytes / 2**20:8.0f} MiB, "
            f"error {self.error:.1e}{missed}"
        )


def gradients_of(task: Task) -> Gradients:
    return {
        name: own.grad.double().cpu()
        for name, own in task.module.named_parameters()
        if own.grad is not None
    }


def error_of(got: Gradients, exact: Gradients) -> float:
    """Of the worst tensor. One that is zero, as a bias before a norm is, is held to the whole."""
    whole = torch.cat([own.flatten() for own in exact.values()]).norm()
    sizes = {
        name: own.norm() if own.norm() > 1e-12 * whole else whole for name, own in exact.items()
    }
    return float(
        torch.stack([(got[name] - exact[name]).norm() / sizes[name] for name in exact]).max()
    )


def rondo_side(worker: Worker, task: Task, exact: Gradients) -> Side:
    tensors = task.inputs | {"targets": task.targets}
    if task.quantiles is not None:
        tensors["quantiles"] = task.quantiles
    outputs = worker.run({name: tensor.numpy() for name, tensor in tensors.items()})[0]
    got = {name: torch.from_numpy(outputs[name]).double() / 0.1 for name in exact}  # 1 - beta1.
    return Side(
        "rondo", worker.seconds_per_call, error_of(got, exact), int(outputs["peak_bytes"][0])
    )


def peak_bytes_of(step: Callable[[], object], task: Task, device: str) -> int:
    """That tensors take during a step, with the weights and their two moments."""
    held = 3 * sum(own.nbytes for own in task.module.parameters())
    task.module.zero_grad()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return held + torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    return held + int(
        max(itertools.accumulate(own.nbytes() for own in events if own.name() == "[memory]"))
    )


def pytorch_side(setting: str, task: Task, device: str, exact: Gradients) -> Side:
    on_gpu = device == "cuda"
    optimiser = torch.optim.AdamW(task.module.parameters(), fused=True, capturable=on_gpu)
    loss = torch.compile(task.loss) if "compiled" in setting else task.loss

    def step() -> None:
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = "tf32" in setting
        optimiser.zero_grad()
        loss().backward()
        optimiser.step()

    step()
    error, peak_bytes = error_of(gradients_of(task), exact), peak_bytes_of(step, task, device)
    take = step
    if "graph" in setting:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()
        take = graph.replay

    def seconds_per_step(count: int) -> float:
        began = time.perf_counter()
        for _ in range(count):
            take()
        if on_gpu:
            torch.cuda.synchronize()
        _ = step  # A graph needs its tensors to stay.
        return (time.perf_counter() - began) / count

    return Side(f"pytorch_{setting}", seconds_per_step, error, peak_bytes)


def take_turns(sides: list[Side]) -> None:
    counts = [
        math.ceil(TURN_SECONDS / min(side.seconds_per_step(1) for _ in range(2))) for side in sides
    ]
    for _ in range(TURNS):
        for side, count in zip(sides, counts, strict=True):
            side.turns.append(side.seconds_per_step(count))


def measure(name: str, batch: int, steps: int, device: str, programs: Path) -> tuple[Side, Side]:
    """Gives Rondo, and PyTorch's best setting that counts."""
    exact_task = make_task(name, batch, steps).to(device, torch.float64)
    exact_task.loss().backward()
    exact, task = gradients_of(exact_task), make_task(name, batch, steps)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / f"{name}.onnx"
        rondo.save(task.module, path, example=tuple(task.inputs.values()))
        command = [
            str(programs / "bench-models"),
            str(path),
            "--side",
            "trainer",
            "--device",
            device,
        ]
        with closing(Worker(command)) as worker:
            sides = [rondo_side(worker, task, exact)]
            for setting in SETTINGS[device]:
                own = make_task(name, batch, steps).to(device, torch.float32)
                sides.append(pytorch_side(setting, own, device, exact))
            take_turns(sides)
    bound = max(BOUND, 2 * min(side.error for side in sides[1:]))
    peer = min(
        (side for side in sides[1:] if side.error <= bound), key=lambda side: side.microseconds
    )
    ratio = peer.microseconds / sides[0].microseconds
    print(f"{name}, batch {batch}, {steps} steps: {ratio:.2f} times {peer.name}")
    print(*(side.describe() for side in sides), sep="\n", flush=True)
    return sides[0], peer


def time_training(batch: int, steps: int, device: str, programs: Path) -> list[dict[str, object]]:
    """Gives a row of the CSV file for each module."""
    torch.set_num_threads(1)
    torch.backends.cudnn.benchmark = True
    if device == "cuda":
        torch.cuda.set_stream(torch.cuda.Stream())
    results = {name: measure(name, batch, steps, device, programs) for name in NAMES}
    ratios = [peer.microseconds / own.microseconds for own, peer in results.values()]
    print(
        f"training: geometric mean {statistics.geometric_mean(ratios):.2f}, worst {min(ratios):.2f}"
    )
    return [
        {"model": name, "streams": batch, "steps": steps, "pass": "train", "peer": sides[1].name}
        | {
            f"{who}_{column}": value
            for who, side in zip(("rondo", "peer"), sides, strict=True)
            for column, value in (
                ("us", f"{side.microseconds:.2f}"),
                ("error", f"{side.error:.2e}"),
                ("check", "ok" if side.error <= BOUND else "missed"),
                ("peak_bytes", side.peak_bytes),
            )
        }
        for name, sides in results.items()
    ]
