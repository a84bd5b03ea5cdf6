"""A model to time: the shapes of one call, random data for it, and what it should give."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray

# States are [streams, *shape]. All other tensors are [streams, steps, *shape].
Tensors = dict[str, NDArray[Any]]


def read_json(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_text())) if path.exists() else {}


@dataclass(frozen=True)
class Input:
    shape: tuple[int, ...]
    open_axes: tuple[int, ...]  # Those whose size the file leaves open.
    dtype: np.dtype[Any]
    low: float
    high: float

    def random(self, generator: np.random.Generator, *leading: int) -> NDArray[Any]:
        shape = (*leading, *self.shape)
        if self.dtype.kind != "f":
            whole = generator.integers(int(self.low), int(self.high), shape, endpoint=True)
            return whole.astype(self.dtype)
        values = generator.random(shape, np.float32) * (self.high - self.low) + self.low
        return values.astype(self.dtype, copy=False)


def describe_input(value: onnx.ValueInfoProto, entry: dict[str, Any]) -> Input:
    """What the manifest's entry leaves out comes from the file, with open sizes of 1."""
    name, declared = value.name, value.type.tensor_type
    sizes = [axis.dim_value for axis in declared.shape.dim]
    shape = tuple(entry.get("shapes", {}).get(name, [max(size, 1) for size in sizes]))
    open_axes = tuple(axis for axis, size in enumerate(sizes or [0] * len(shape)) if size < 1)
    file_type = onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type)
    dtype = np.dtype(entry.get("dtypes", {}).get(name, file_type))
    low, high = entry.get("ranges", {}).get(name, (-0.5, 0.5) if dtype.kind == "f" else (0, 1))
    return Input(shape, open_axes, dtype, low, high)


class Case:
    """An ONNX file, with the config beside it and its entry in the folder's manifest."""

    def __init__(self, path: Path, entry: dict[str, Any]) -> None:
        self.name, self.path, self.config_path = path.stem, path, path.with_suffix(".json")
        self.config = read_json(self.config_path)
        self.model = onnx.load(path)
        graph = self.model.graph
        weights = {tensor.name for tensor in graph.initializer}
        self.inputs = {
            v.name: describe_input(v, entry) for v in graph.input if v.name not in weights
        }
        self.constants: Tensors = {}
        for name, value in self.config.get("constants", {}).items():
            constant = self.inputs.pop(name)
            self.constants[name] = np.full(constant.shape, value, constant.dtype)
        self.outputs = [value.name for value in graph.output]
        # For each state's input, the output that feeds it.
        self.state = {own["input"]: own["output"] for own in self.config.get("state", [])}

    def random_inputs(self, streams: int, steps: int) -> Tensors:
        generator = np.random.default_rng(0)
        return {
            name: own.random(generator, *([streams] if name in self.state else [streams, steps]))
            for name, own in self.inputs.items()
        }

    def batch_axes(self) -> dict[str, int] | None:
        """For each input, an open axis along which streams might be joined, if all have one."""
        default = self.config.get("batchAxis", 0)
        of_state = {s["input"]: s.get("batchAxis", default) for s in self.config.get("state", [])}
        axes = {}
        for name, own in self.inputs.items():
            if not own.open_axes:
                return None
            configured = of_state.get(name, default)
            axes[name] = configured if configured in own.open_axes else own.open_axes[0]
        return axes

    def expected(self, inputs: Tensors, rows: Sequence[int], steps: int) -> Tensors:
        """ONNX Runtime's outputs for some of the streams, each of which runs alone."""
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        session = onnxruntime.InferenceSession(self.path, options, ["CPUExecutionProvider"])
        streams = [self._run_stream(session, inputs, row, steps) for row in rows]
        return {name: np.stack([stream[name] for stream in streams]) for name in self.outputs}

    def _run_stream(
        self, session: onnxruntime.InferenceSession, inputs: Tensors, row: int, steps: int
    ) -> Tensors:
        state = {name: inputs[name][row, ...] for name in self.state}
        results = []
        for step in range(steps):
            signals = {k: v[row, step, ...] for k, v in inputs.items() if k not in state}
            values: Sequence[Any] = session.run(self.outputs, signals | state | self.constants)
            results.append(dict(zip(self.outputs, values, strict=True)))
            state = {name: results[-1][output] for name, output in self.state.items()}
        outputs = {name: np.stack([result[name] for result in results]) for name in self.outputs}
        return outputs | {output: state[name] for name, output in self.state.items()}


def relative_error(got: Tensors, want: Tensors) -> float:
    """That of the worst tensor. It is NaN if either side has a NaN."""
    errors = []
    for name, wanted in want.items():
        if got[name].shape != wanted.shape:
            raise ValueError(f"{name} has shape {got[name].shape}, and not {wanted.shape}")
        exact = wanted.astype(np.float64)
        errors.append(np.linalg.norm(got[name] - exact) / max(float(np.linalg.norm(exact)), 1e-30))
    return float(np.max(errors))


def join_streams(case: Case, inputs: Tensors, axes: dict[str, int], batch: int) -> Tensors:
    """Makes each `batch` streams into one, which is that many times as large along `axes`."""
    joined = {}
    for name, values in inputs.items():
        axis = axes[name] + (1 if name in case.state else 2)
        members = [values[member::batch] for member in range(batch)]
        joined[name] = np.ascontiguousarray(np.concatenate(members, axis))
    return joined


def select_streams(outputs: Tensors, rows: Sequence[int], batch: int, like: Tensors) -> Tensors:
    """Picks streams out of batches. An output was joined along the axis that outgrew `like`'s."""
    selected = {}
    for name, model in like.items():
        if name not in outputs:
            raise ValueError(f"the output {name} is missing")
        sizes = zip(outputs[name].shape[1:], model.shape[1:], strict=False)
        grown = [axis for axis, (size, alone) in enumerate(sizes) if size != alone]
        streams = [outputs[name][row // batch] for row in rows]
        if grown:
            pairs = zip(rows, streams, strict=True)
            streams = [np.split(joined, batch, grown[0])[row % batch] for row, joined in pairs]
        selected[name] = np.stack(streams)
    return selected
