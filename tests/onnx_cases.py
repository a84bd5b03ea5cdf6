"""Runs ONNX files through the importer, without a server."""

import json
import struct
import subprocess
from dataclasses import dataclass, field

import numpy as np
import onnxruntime
from harness import PROGRAMS, ROOT
from onnx import TensorProto, helper

# A bundle has it beside the other programs, and dist/ does not.
PROGRAM = PROGRAMS / "run_cases"
if not PROGRAM.exists():
    PROGRAM = ROOT / "bazel-bin/server/loader/onnx/import/run_cases"

TYPES = {
    name: helper.tensor_dtype_to_np_dtype(number)
    for name, number in {
        "F32": TensorProto.FLOAT,
        "F16": TensorProto.FLOAT16,
        "BF16": TensorProto.BFLOAT16,
        "I64": TensorProto.INT64,
        "I32": TensorProto.INT32,
        "I16": TensorProto.INT16,
        "I8": TensorProto.INT8,
        "U8": TensorProto.UINT8,
        "BOOL": TensorProto.BOOL,
    }.items()
}


@dataclass
class Outcome:
    code: str  # "OK", or as in gRPC.
    message: str
    outputs: dict = field(default_factory=dict)
    graph: str = ""


def _serialize(arrays):
    """As safetensors, whose own package has no bf16 for NumPy. It leaves out exotic types."""
    names = {dtype: name for name, dtype in TYPES.items()}
    header, body = {}, b""
    for name, array in arrays.items():
        if array.dtype in names:
            offsets = [len(body), len(body) + array.nbytes]
            header[name] = {
                "dtype": names[array.dtype],
                "shape": array.shape,
                "data_offsets": offsets,
            }
            body += array.tobytes()
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + body


def _parse(file):
    start = 8 + struct.unpack_from("<Q", file)[0]
    return {
        name: np.frombuffer(file[start:][slice(*at["data_offsets"])], TYPES[at["dtype"]]).reshape(
            at["shape"]
        )
        for name, at in json.loads(file[8:start]).items()
    }


def run_cases(cases, on, folder):
    """Takes (model, inputs) for each case, and gives an Outcome for each."""
    folders = [folder / str(index) for index in range(len(cases))]
    for own, (model, inputs) in zip(folders, cases, strict=True):
        own.mkdir(parents=True, exist_ok=True)
        (own / "model.onnx").write_bytes(model.SerializeToString())
        (own / "input.safetensors").write_bytes(_serialize(inputs))
    done = subprocess.run(
        [PROGRAM, "--on", on, *(own.name for own in folders)],
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=500,
    )
    lines = done.stdout.split("\n")[:-1]
    assert done.returncode == 0, f"it ended near case {len(lines)} in {folder}: {done.stderr}"
    outcomes = [Outcome(*line.split("\t", 2)[1:]) for line in lines]
    for own, outcome in zip(folders, outcomes, strict=True):
        if outcome.code == "OK":
            outcome.outputs = _parse((own / "output.safetensors").read_bytes())
            outcome.graph = (own / "graph.txt").read_text()
    return outcomes


def on_onnxruntime(model, inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return dict(
        zip([y.name for y in session.get_outputs()], session.run(None, inputs), strict=True)
    )


def difference(outcome, wanted, rtol, atol):
    """What is wrong with an outcome, or None."""
    if outcome.code != "OK":
        return f"{outcome.code}: {outcome.message}"
    for name, want in wanted.items():
        got = outcome.outputs[name]
        if (got.dtype, got.shape) != (want.dtype, want.shape):
            return f"{name} is {got.dtype} {got.shape}, not {want.dtype} {want.shape}"
        if want.dtype.kind in "biu":
            right = got == want
        else:
            right = np.isclose(got.astype(float), want.astype(float), rtol, atol, equal_nan=True)
        if not right.all():
            return f"{name} has {got[~right][:4]}, not {want[~right][:4]}"
    return None
