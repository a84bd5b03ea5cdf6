"""Times linear recurrences on a device, with no server.

The scan h = a * h + b runs beside a copy of as many bytes, as an ONNX Scan and as the steps of a
chunk. Then minGRU, a complex LRU and a Mamba block run a chunk's steps together, and one at a time.
Every timed result is checked against ONNX Runtime's. On the CPU all run on one core.
"""

import argparse
import json
import math
import os
import statistics
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

import onnx
import torch
from linear_models import CELLS, Looped
from model_case import Case, relative_error
from model_worker import Worker
from serving import add_programs

import rondo

BOUND = 1e-5
TURNS, TURN_SECONDS = 7, 0.05
SCANS = {"cpu": (2048, 8192), "cuda": (1024, 65536)}  # Steps and width: past any cache.
STEPS, WIDTH = 512, 256  # Of the models.
# A model with its number of steps.
Trial = tuple[Case, int]


def save_text(path: Path, text: str) -> Case:
    onnx.save(onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 17]> {text}'), path)
    return Case(path, {})


def scan_trials(folder: Path, steps: int, width: int) -> dict[str, Trial]:
    """Each moves three floats for an element of a step."""
    one, every, moved = f"float[{width}]", f"float[{steps},{width}]", steps * width * 3 // 2
    cell = f"cell({one} h, {one} a, {one} b) => ({one} next, {one} y) {{"
    cell += " kept = Mul(a, h) next = Add(kept, b) y = Identity(next) }"
    scan = f"scan({one} first, {every} all_a, {every} all_b) => ({one} last, {every} all_y) {{"
    scan += f" last, all_y = Scan(first, all_a, all_b) <num_scan_inputs = 2, body = {cell}> }}"
    copy = f"copy(float[{moved}] x) => (float[{moved}] y) {{ y = Identity(x) }}"
    (folder / "step.json").write_text(json.dumps({"state": [{"input": "h", "output": "next"}]}))
    return {
        "copy": (save_text(folder / "copy.onnx", copy), 1),
        "Scan": (save_text(folder / "scan.onnx", scan), 1),
        "chunk": (save_text(folder / "step.onnx", cell), steps),
    }


def model_trials(folder: Path, name: str) -> dict[str, Trial]:
    torch.manual_seed(0)
    cell, step, loop = CELLS[name](WIDTH), folder / f"{name}.onnx", folder / f"{name}_loop.onnx"
    example = torch.randn(1, WIDTH), torch.randn(1, *cell.state)
    rondo.save(cell, step, example=example, state={"h": "y1"})
    rondo.save(Looped(cell), loop, example=torch.randn(5, 1, WIDTH))
    return {
        "step": (Case(step, {}), 1),
        "chunk": (Case(step, {}), STEPS),
        "loop": (Case(loop, {"shapes": {"x": [STEPS, 1, WIDTH]}}), 1),
    }


def measure(trials: dict[str, Trial], flags: argparse.Namespace) -> dict[str, float]:
    """The median seconds of one call of each. They take turns."""
    with ExitStack() as stack:
        workers, calls = {}, {}
        for name, (case, steps) in trials.items():
            command = [str(flags.programs / "bench-models"), str(case.path)]
            command += ["--config", str(case.config_path)] if case.config else []
            worker = stack.enter_context(closing(Worker([*command, "--device", flags.device])))
            inputs = case.random_inputs(1, steps)
            error = relative_error(worker.run(inputs)[0], case.expected(inputs, [0], steps))
            if not error <= BOUND:
                raise SystemExit(f"{case.name} is off by {error:.1e}")
            workers[name], calls[name] = (
                worker,
                math.ceil(TURN_SECONDS / worker.seconds_per_call(1)),
            )
        turns = [
            {name: worker.seconds_per_call(calls[name]) for name, worker in workers.items()}
            for _ in range(TURNS)
        ]
    return {name: statistics.median(turn[name] for turn in turns) for name in trials}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=list(SCANS), default="cpu")
    add_programs(parser)
    flags = parser.parse_args()
    flags.programs = flags.programs.resolve()
    if flags.device == "cpu":
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    steps, width = SCANS[flags.device]
    with tempfile.TemporaryDirectory() as folder:
        seconds = measure(scan_trials(Path(folder), steps, width), flags)
        print(f"{steps} steps of {width}:{'GB/s':>8}{'of the copy':>13}")
        for name, own in seconds.items():
            print(f"  {name:16}{12e-9 * steps * width / own:10.1f}{seconds['copy'] / own:13.2f}")
        print(f"us for a step, at width {WIDTH}:{'alone':>8}{'in a chunk':>12}{'in a loop':>12}")
        for name in CELLS:
            alone, chunk, loop = measure(model_trials(Path(folder), name), flags).values()
            together = "".join(f"{1e6 * own / STEPS:12.2f}" for own in (chunk, loop))
            print(f"  {name:24}{1e6 * alone:10.2f}{together}")


if __name__ == "__main__":
    main()
