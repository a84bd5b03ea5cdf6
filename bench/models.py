"""Times whole models on a device, with no server, against ONNX Runtime, XLA or PyTorch.

With --pass train, it times a training step of the modules in trained_modules.py, and needs no
folder. Otherwise it times one call of every stream, with inputs and state on the device, and checks
each side's results against ONNX Runtime's, stream by stream. On the CPU all run on one core.

A side that is further from ONNX Runtime than the precision's bound is checked against Rondo's
double-precision interpreter instead, where three times ONNX Runtime's own error is allowed too. One
that misses that is marked with !, and a peer's setting with ! does not count.
"""

import argparse
import csv
import math
import os
import statistics
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from model_case import Case, Tensors, join_streams, read_json, relative_error, select_streams
from model_worker import Worker
from serving import add_programs

BOUNDS = {"f32": 1e-5, "f16": 2e-3, "bf16": 1e-2}
STREAMS = {"cpu": [1, 256], "cuda": [1, 256, 4096]}
PEERS = {"cpu": "onnxruntime", "cuda": "xla"}
BATCHES = (32, 64)  # ONNX Runtime tries these, and all streams at once.
MARKS = {"ok": " ", "none": " ", "missed": "!"}
TURNS, TURN_SECONDS = 7, 0.02
LINE = "{:<20}{:>8}{:>12}{:>12}{:>8}{:>10}{:>11}{:>8}  {}"
HEADINGS = ("model", "streams", "rondo us", "peer us", "ratio", "error", "peer's", "load s", "peer")
COLUMNS = [
    *("model", "device", "precision", "streams", "steps", "pass", "rondo_us", "peer_us", "peer"),
    *("rondo_error", "peer_error", "rondo_check", "peer_check", "load_seconds"),
    *("rondo_peak_bytes", "peer_peak_bytes"),
]


def reason(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]


@dataclass
class Side:
    """Rondo, or one setting of the peer, on one model and one number of streams."""

    name: str
    command: list[str]
    batch: int = 1  # How many streams are joined along the file's own axes.
    failure: str = ""
    error: float = math.nan
    check: str = "none"  # A key of MARKS.
    load_seconds: float = math.nan
    turns: list[float] = field(default_factory=list)

    @property
    def microseconds(self) -> float:
        return statistics.median(self.turns) * 1e6 if self.turns and not self.failure else math.nan

    @contextmanager
    def noting_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # ONNX Runtime's errors have no narrower base.
            self.failure = reason(error)


@dataclass
class Row:
    case: Case
    streams: int
    bound: float
    rondo: Side
    peers: list[Side]
    interpreter: list[str]  # Its command.

    @property
    def sides(self) -> list[Side]:
        return [self.rondo, *self.peers]

    @property
    def peer(self) -> Side:
        """The fastest setting that counts. Without one, a side with no figures."""
        counted = [side for side in self.peers if not side.failure and side.check != "missed"]
        return min(counted, key=lambda side: side.microseconds, default=Side("", []))

    @property
    def ratio(self) -> float:
        return self.peer.microseconds / self.rondo.microseconds


def plan_row(case: Case, streams: int, flags: argparse.Namespace) -> Row:
    def native(side: str, device: str, precision: str) -> list[str]:
        command = [str(flags.programs / "bench-models"), str(case.path)]
        if case.config_path.exists():
            command += ["--config", str(case.config_path)]
        return [*command, "--side", side, "--device", device, "--precision", precision]

    if flags.peer == "xla":
        script = Path(__file__).resolve().with_name("xla_worker.py")
        peers = [Side("xla", [sys.executable, str(script), str(case.path), flags.device])]
    else:
        command = native("onnxruntime", "cpu", "f32")
        peers = [Side("onnxruntime", command)]
        if case.batch_axes():
            sizes = sorted({size for size in (*BATCHES, streams) if streams % size == 0} - {1})
            peers += [Side(f"onnxruntime_batch_{size}", command, size) for size in sizes]
    rondo = Side("rondo", native("rondo", flags.device, flags.precision))
    interpreter = native("interpreter", "cpu", "f32")
    return Row(case, streams, BOUNDS[flags.precision], rondo, peers, interpreter)


class Contest:
    """The workers of one row's sides, which end with it."""

    def __init__(self, row: Row, steps: int) -> None:
        self._row, self._steps = row, steps
        self._checked = sorted({0, row.streams // 2, row.streams - 1})
        self._workers: dict[str, Worker] = {}

    def close(self) -> None:
        for worker in self._workers.values():
            worker.close()

    def prepare(self) -> None:
        """Has each side load the model and run once, and checks what it gave."""
        case = self._row.case
        try:
            inputs = case.random_inputs(self._row.streams, self._steps)
            expected = case.expected(inputs, self._checked, self._steps)
        except Exception as error:  # ONNX Runtime's errors have no narrower base.
            for side in self._row.sides:
                side.failure = f"there is nothing to check it against: {reason(error)}"
            return
        for side in self._row.sides:
            with side.noting_failure():
                self._check(side, inputs, expected)

    def _check(self, side: Side, inputs: Tensors, expected: Tensors) -> None:
        worker = self._workers[side.name] = Worker(side.command)
        given = inputs
        if side.batch > 1 and (axes := self._row.case.batch_axes()):
            given = join_streams(self._row.case, inputs, axes, side.batch)
        outputs, side.load_seconds = worker.run(given)
        got = select_streams(outputs, self._checked, side.batch, expected)
        side.error = relative_error(got, expected)
        bound = self._row.bound
        if not side.error <= bound:
            exact = self._interpret(inputs)
            side.error = relative_error(got, exact)
            bound = max(bound, 3 * relative_error(expected, exact))
        side.check = "ok" if side.error <= bound else "missed"

    def _interpret(self, inputs: Tensors) -> Tensors:
        with closing(Worker(self._row.interpreter)) as worker:
            return worker.run({name: values[self._checked] for name, values in inputs.items()})[0]

    def time(self) -> None:
        """The sides take turns. The first two turns only find out how many calls fill one."""
        calls = dict.fromkeys(self._workers, 1)
        for turn in range(-2, TURNS):
            for side in self._row.sides:
                if side.failure:
                    continue
                with side.noting_failure():
                    seconds = self._take_turn(self._workers[side.name], calls[side.name])
                    if turn < 0:
                        calls[side.name] = math.ceil(TURN_SECONDS / max(seconds, 1e-7))
                    else:
                        side.turns.append(seconds)

    @staticmethod
    def _take_turn(worker: Worker, calls: int) -> float:
        if calls > 1:
            worker.seconds_per_call(1)  # The last turn's side has had the device and its caches.
        return worker.seconds_per_call(calls)


def measure(rows: list[Row], steps: int) -> None:
    """Prepares the rows side by side, and only then times them, one at a time."""
    with ExitStack() as stack:
        contests = [Contest(row, steps) for row in rows]
        for contest in contests:
            stack.callback(contest.close)
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
            list(threads.map(Contest.prepare, contests))
        for row, contest in zip(rows, contests, strict=True):
            contest.time()
            print_row(row)


def figure(value: float, form: str, absent: str = "-") -> str:
    return absent if math.isnan(value) else format(value, form)


def print_row(row: Row) -> None:
    rondo, peer = row.rondo, row.peer
    times = [figure(side.microseconds, ".1f") for side in (rondo, peer)]
    errors = [figure(side.error, ".1e") + MARKS[side.check] for side in (rondo, peer)]
    figures = [*times, figure(row.ratio, ".2f"), *errors, figure(rondo.load_seconds, ".2f")]
    print(LINE.format(row.case.name, row.streams, *figures, peer.name or "-"), flush=True)


def print_problems(row: Row) -> None:
    for side in row.sides:
        subject = f"{row.case.name} at {row.streams}: {side.name}"
        miss = f"has an error of {side.error:.1e}, above {row.bound:.0e}"
        if side.failure:
            print(f"{subject} did not run: {side.failure}")
        elif side.check == "missed" and side is not row.rondo:
            print(f"{subject} {miss}, so its {side.microseconds:.1f} us do not count")
        elif side.check != "ok":
            print(f"{subject} {miss}")


def print_summary(rows: list[Row], streams: int) -> None:
    with_state = [row for row in rows if row.streams == streams and row.case.state]
    compared = [row for row in with_state if not math.isnan(row.ratio)]
    if not compared:
        return
    mean = statistics.geometric_mean(row.ratio for row in compared)
    worst = min(compared, key=lambda row: row.ratio)
    marked = ", ".join(row.case.name for row in compared if row.rondo.check == "missed")
    print(
        f"streams {streams}: geometric mean {mean:.2f}, worst {worst.ratio:.2f} "
        f"({worst.case.name}), over {len(compared)} of {len(with_state)} models with state"
        + (f"; Rondo misses the bound on {marked}" if marked else "")
    )


def cells_of(row: Row, steps: int) -> dict[str, object]:
    cells: dict[str, object] = {"model": row.case.name, "streams": row.streams, "steps": steps}
    cells |= {
        "pass": "forward",
        "peer": row.peer.name,
        "load_seconds": figure(row.rondo.load_seconds, ".3f", ""),
    }
    for who, side in (("rondo", row.rondo), ("peer", row.peer)):
        cells[f"{who}_us"] = figure(side.microseconds, ".2f", "")
        cells[f"{who}_error"] = figure(side.error, ".2e", "")
        cells[f"{who}_check"] = side.check
    return cells


def write_csv(rows: list[dict[str, object]], flags: argparse.Namespace) -> None:
    with flags.csv.open("w", newline="") as file:
        writer = csv.DictWriter(file, COLUMNS, lineterminator="\n")
        writer.writeheader()
        writer.writerows(
            row | {"device": flags.device, "precision": flags.precision} for row in rows
        )


def read_cases(folder: Path, names: list[str]) -> Iterator[Case]:
    manifest_path = folder.with_name(f"{folder.name}.json")
    manifest = read_json(manifest_path)
    for name in names:
        try:
            case = Case(folder / f"{name}.onnx", manifest.get(name, {}))
        except Exception as error:  # Whatever is wrong with one file, the others are timed.
            print(f"{name} cannot be read: {reason(error)}")
            continue
        if name not in manifest:
            print(f"{name} is not in {manifest_path.name}: using its own shapes, with open sizes 1")
        yield case


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "folder", type=Path, nargs="?", help="of ONNX files; FOLDER.json is its manifest"
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help="by default, every model")
    add_programs(parser)
    parser.add_argument("--device", choices=list(STREAMS), default="cpu")
    parser.add_argument(
        "--streams", type=positive, nargs="+", help="1, 256, on a GPU 4096; to train 32"
    )
    parser.add_argument(
        "--steps", type=positive, help="of each stream in a call: 1, or to train 256"
    )
    parser.add_argument("--pass", dest="which", choices=["forward", "train"], default="forward")
    parser.add_argument("--precision", choices=list(BOUNDS), default="f32", help="Rondo's")
    parser.add_argument("--peer", choices=list(PEERS.values()), help="xla on a GPU; it needs JAX")
    parser.add_argument("--csv", type=Path, metavar="FILE")
    flags = parser.parse_intermixed_args()
    flags.programs = flags.programs.resolve()
    if not (flags.programs / "bench-models").exists():
        parser.error(f"no bench-models in {flags.programs}; give its folder as --programs")
    if flags.which == "train":
        if flags.folder or flags.peer or flags.precision != "f32":
            parser.error("--pass train has its own modules and peer, and is in f32")
        return flags
    if not flags.folder:
        parser.error("the forward pass needs a folder of ONNX files")
    flags.folder, flags.steps = flags.folder.resolve(), flags.steps or 1
    flags.streams = sorted(set(flags.streams or STREAMS[flags.device]))
    flags.peer = flags.peer or PEERS[flags.device]
    present = sorted(path.stem for path in flags.folder.glob("*.onnx"))
    if not present:
        parser.error(f"{flags.folder} has no ONNX files")
    if unknown := [name for name in flags.names if name not in present]:
        parser.error(f"no model {unknown[0]} in {flags.folder}; it has {', '.join(present)}")
    flags.names = flags.names or present
    return flags


def time_forward(flags: argparse.Namespace) -> list[dict[str, object]]:
    rows = [
        plan_row(case, streams, flags)
        for case in read_cases(flags.folder, flags.names)
        for streams in (flags.streams if case.state else [1])
    ]
    print(LINE.format(*HEADINGS), flush=True)
    if flags.device == "cpu":
        for row in rows:
            measure([row], flags.steps)
    else:
        measure(rows, flags.steps)
    print()
    for row in rows:
        print_problems(row)
    for streams in flags.streams:
        print_summary(rows, streams)
    return [cells_of(row, flags.steps) for row in rows]


def main() -> None:
    flags = parse_flags()
    if flags.device == "cpu":
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # The workers inherit it.
    if flags.which == "forward":
        rows = time_forward(flags)
    else:
        from model_training import (
            time_training,
        )

        rows = [
            row
            for batch in flags.streams or [32]
            for row in time_training(batch, flags.steps or 256, flags.device, flags.programs)
        ]
    if flags.csv:
        write_csv(rows, flags)


if __name__ == "__main__":
    main()
