"""Fills a folder with the models that the fuzzers serve, and with sound inputs to start from."""

import io
import json
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from safetensors.torch import save
from torch import Tensor, nn
from tritonclient.grpc import service_pb2

from rondo._tensors import fill, fill_named
from rondo.v1 import rondo_pb2, training_pb2

STEPS, BATCH, INPUTS, HIDDEN = 3, 2, 2, 3
MOST_SEED_BYTES = 4096
WORDS = {
    "before": [{"embedding": "emb"}, {"activation": "relu"}],
    "after": [{"lastStep": True}, {"linear": "out"}, {"activation": "log_softmax"}],
}
STATE = {"state": [{"input": "h0", "output": "hn", "batchAxis": 1}], "batchAxis": 1}
TRITON_CONFIGS = Path(__file__).parent.parent / "tests/triton_configs"


class Words(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.emb = nn.Embedding(4, INPUTS)
        self.rnn = nn.GRU(INPUTS, HIDDEN, batch_first=True)
        self.out = nn.Linear(HIDDEN, 2)

    def forward(self, ids: Tensor) -> Tensor:
        return torch.log_softmax(self.out(self.rnn(self.emb(ids).relu())[0][:, -1]), -1)


def native_models() -> dict[str, tuple[nn.Module, Any]]:
    return {
        "lstm": (nn.LSTM(INPUTS, HIDDEN, 2), {}),
        "both": (nn.LSTM(INPUTS, HIDDEN, bidirectional=True, proj_size=1), {"precision": "f16"}),
        "cell": (nn.RNNCell(INPUTS, HIDDEN, bias=False), {"recurrent": {"activation": "relu"}}),
        "words": (Words(), WORDS),
    }


def export(module: nn.Module, **inputs: Tensor) -> onnx.ModelProto:
    file = io.BytesIO()
    axes = {name: [1] if name == "h0" else [0, 1] for name in inputs}
    outputs = ["y", "hn"] if "h0" in inputs else ["y"]
    torch.onnx.export(
        module,
        tuple(inputs.values()),
        file,  # type: ignore[arg-type]
        dynamo=False,
        input_names=list(inputs),
        output_names=outputs,
        dynamic_axes=axes,
    )
    return onnx.load_from_string(file.getvalue())


def onnx_models() -> dict[str, tuple[onnx.ModelProto, Any]]:
    x, h0 = torch.ones(STEPS, BATCH, INPUTS), torch.ones(1, BATCH, HIDDEN)
    gru = export(nn.GRU(INPUTS, HIDDEN), x=x, h0=h0)
    convolution = export(nn.Conv1d(1, 2, 1), x=x[:, :1])
    return {
        "import": (gru, {}),
        "held": (gru, STATE),
        "graph": (gru, STATE | {"graph": True}),
        "fixed": (gru, {"constants": {"h0": 0}}),
        "stack": (export(nn.LSTM(INPUTS, HIDDEN, 2, bidirectional=True), x=x), {}),
        "plain": (export(nn.RNN(INPUTS, HIDDEN, nonlinearity="relu"), x=x), {}),
        "classifier": (export(Words(), x=torch.ones(STEPS, BATCH).long()), {}),
        "convolution": (convolution, {}),
        "overlap": (export(nn.Tanh(), x=x[0]), {"overlap": 1}),
        "framed": (export(nn.Tanh(), x=x[0]), {"overlap": 1, "frame": 3}),
    }


def operator_cases() -> Iterator[tuple[str, bytes]]:
    """ONNX's own small test of each operator, with its operands but the first as constants."""
    for folder in sorted((Path(onnx.__file__).parent / "backend/test/data/node").iterdir()):
        model = onnx.load(folder / "model.onnx")
        for index, port in reversed(list(enumerate(model.graph.input))[1:]):
            if port.type.HasField("tensor_type"):
                value = onnx.load_tensor(str(folder / f"test_data_set_0/input_{index}.pb"))
                value.name = port.name
                model.graph.initializer.append(value)
                del model.graph.input[index]
        if model.ByteSize() <= MOST_SEED_BYTES:
            yield folder.name, model.SerializeToString()


def x_of(model: str, *sizes: int) -> Tensor:
    ids = model in ("words", "classifier")
    return torch.ones(sizes).long() if ids else torch.ones(*sizes, INPUTS)


def requests(model: str) -> Iterator[bytes]:
    x, state = x_of(model, STEPS, BATCH), torch.ones(2, BATCH, HIDDEN)
    stateful = {"h0": state, "c0": state} if model == "lstm" else {}
    targets = torch.ones(BATCH).long() if model == "words" else torch.ones(STEPS, BATCH, HIDDEN)
    step = training_pb2.StepRequest(trainer=model, step=1, carry_state=not stateful)
    step.loss = training_pb2.LOSS_MEAN_SQUARED_ERROR
    if model == "words":
        step.loss = training_pb2.LOSS_CROSS_ENTROPY
    fill(step, targets=targets)
    backward = rondo_pb2.BackwardRequest(model=model)
    fill(backward, dy=torch.ones(STEPS, BATCH, HIDDEN) if stateful else None)
    forward = rondo_pb2.ForwardRequest(model=model)
    for method, request in ((b"F", forward), (b"B", backward), (b"S", step)):
        fill(request, x=x, lengths=torch.tensor([STEPS, 1]), **stateful)
        yield method + request.SerializeToString()

    named = rondo_pb2.InferRequest(model=model)
    fill_named(named.inputs, {"x": x} | ({"h0": state[:1]} if model == "import" else {}))
    yield b"N" + named.SerializeToString()

    for sequence in (0, 1):
        infer = service_pb2.ModelInferRequest(model_name=model)
        infer.parameters["sequence_id"].int64_param = sequence
        infer.parameters["sequence_start"].bool_param = bool(sequence)
        row = x[:, :1]
        given = infer.inputs.add(name="x", shape=row.shape)
        given.datatype = "FP32" if x.is_floating_point() else "INT64"
        if sequence and x.is_floating_point():
            given.contents.fp32_contents.extend(row.flatten().tolist())
        else:
            infer.raw_input_contents.append(row.numpy().tobytes())
        if model == "import":
            infer.inputs.add(name="h0", shape=[1, 1, HIDDEN], datatype="FP32")
            infer.raw_input_contents.append(bytes(4 * HIDDEN))
        yield b"I" + infer.SerializeToString()


def stream_request(model: str, *, named: bool) -> bytes:
    request = rondo_pb2.StreamRequest(model=model, exports=[1, 2, 3], closes=[3])
    request.opens.ids.append(1)
    snapshot = request.imports.add(id=2).snapshot
    snapshot.format, snapshot.model, snapshot.position = 1, model, 4
    shapes: dict[str, list[tuple[int, ...]]] = {
        "lstm": [(2, HIDDEN)] * 2,
        "graph": [(1, 1, HIDDEN)],
        "overlap": [(1,)],
        "framed": [(1,)],
    }
    for shape in shapes.get(model, [(1, HIDDEN)]):
        data = bytes(4 * int(np.prod(shape)))
        snapshot.state.add(type=rondo_pb2.DATA_TYPE_F32, shape=shape, data=data)
    request.forks.ids.append(3)
    request.forks.parents.append(2)
    request.chunks.MergeFrom(rondo_pb2.Chunks(ids=[1, 3], positions=[0, 4], lengths=[2, 1]))
    if named:
        request.resets.append(1)
        fill_named(request.chunks.named.inputs, {"x": x_of(model, 3, 1)})
    else:
        fill(request.chunks, x=x_of(model, 3))
    return request.SerializeToString()


def json_requests() -> list[bytes]:
    """Each is JSON, a zero byte, and any binary tensors."""
    tensors: list[dict[str, object]] = [
        {"name": "x", "datatype": datatype, "shape": [2, 2], "data": data}
        for datatype, data in {
            "FP32": [[1.5, -2e-40], ["NaN", float("inf")]],
            "FP16": [1, 65504, 1e-7, "-Infinity"],
            "BF16": [1, 2, 3, 4],
            "FP64": [1e308, 1e-320, -0.0, 1],
            "INT64": [2**63 - 1, -(2**63), 0, 1],
            "INT32": [1, 2, 3, -4],
            "INT16": [1, 2, 3, -32768],
            "INT8": [1, 2, 3, -128],
            "UINT8": [1, 2, 3, 255],
            "BOOL": [True, False, 0, 1],
        }.items()
    ]
    tensors.append({"data": 7, "shape": [], "datatype": "INT64", "name": "\u00e9\U0001f600\n"})
    plain = {"name": "x", "datatype": "FP32", "shape": [1]}
    tensors.append(plain | {"parameters": {"shared_memory_region": "r"}})
    tensors.append(plain | {"parameters": {"binary_data_size": 4}})
    rest = {
        "id": "a",
        "parameters": {"sequence_id": 2**63, "sequence_start": True, "a": 0.5, "b": {"c": None}},
        "outputs": [{"name": "y", "parameters": {"binary_data": False}}],
    }
    texts = [json.dumps({"inputs": [tensor]} | rest).encode() for tensor in tensors]
    return [text + bytes(5 if b"binary_data_size" in text else 1) for text in texts]


def main(folder: Path) -> None:
    def write(name: str, content: bytes) -> None:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)

    torch.manual_seed(0)
    natives, graphs = native_models(), onnx_models()
    for name, (module, config) in natives.items():
        weights = save(module.state_dict(), {"config": json.dumps(config)})
        write(f"models/{name}.safetensors", weights)
        write(f"safetensors/{name}", weights)
    for name, (graph, config) in graphs.items():
        graph.producer_name = json.dumps(config)
        write(f"models/{name}.onnx", graph.SerializeToString())
        write(f"onnx/{name}", graph.SerializeToString())
    for name, file in operator_cases():
        write(f"onnx/{name}", file)
    for name, (_, config) in (natives | graphs).items():
        write(f"models/{name}.json", json.dumps(config).encode())
        write(f"snapshot/{name}", stream_request(name, named=False))
        write(f"snapshot/{name}_named", stream_request(name, named=True))
        for index, request in enumerate(requests(name)):
            write(f"request/{name}{index}", request)
    for index, request in enumerate(json_requests()):
        write(f"json/{index}", request)
    for index, config in enumerate(sorted(TRITON_CONFIGS.rglob("*.pbtxt"))):
        write(f"safetensors/{index}.pbtxt", config.read_bytes())
    np.save(folder / "safetensors/array.npy", np.ones((2, 3), ">f4", order="F"))
    np.savez_compressed(folder / "safetensors/archive.npz", x=np.ones(2))
    (folder / "scratch").mkdir(exist_ok=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # Of the exporter's age.
    main(Path(sys.argv[1]))
