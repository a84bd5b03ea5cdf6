"""Saves modules as ONNX, and compares the files with them."""

import json

import onnx
import onnxruntime
import torch
from pytorch_modules import outputs_of
from torch import nn

import rondo

SIZES = ((1, 1), (2, 3), (3, 1), (11, 2))  # Steps and batch.


class Net(nn.Module):
    def __init__(self, compute, **parts):
        super().__init__()
        self.compute = compute
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.compute(self, x)


def sequences(steps, batch):
    return {"x": torch.randn(steps, batch, 4)}


def save(module, path, inputs=sequences, **options):
    rondo.save(module, path, example=inputs(7, 3), **options)
    model = onnx.load(path)
    onnx.checker.check_model(model, full_check=True)
    return model


def session_of(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def run(session, inputs):
    outputs = session.run(
        None, {name: torch.as_tensor(one).numpy() for name, one in inputs.items()}
    )
    names = [one.name for one in session.get_outputs()]
    return dict(zip(names, map(torch.tensor, outputs), strict=True))


def assert_computes_as(compute, module, inputs=sequences, sizes=SIZES):
    for size in sizes:
        given = inputs(*size)
        want = outputs_of(module.eval()(**{name: one.clone() for name, one in given.items()}))
        torch.testing.assert_close(compute(given), want, rtol=1e-4, atol=1e-5, equal_nan=True)


def assert_file_computes_as(model, module, inputs=sequences, sizes=SIZES):
    session = session_of(model)
    assert_computes_as(lambda given: run(session, given), module, inputs, sizes)


def operators(model):
    return [node.op_type for node in model.graph.node]


def metadata(model, key):
    text = {one.key: one.value for one in model.metadata_props}.get(key)
    return text if text is None or key == "rondo.untrainable" else json.loads(text)


def in_training(model):
    """The training graph as a model of its own."""
    own = onnx.ModelProto()
    own.CopyFrom(model)
    own.graph.CopyFrom(model.training_info[0].algorithm)
    own.graph.input.extend(model.graph.input)
    own.graph.initializer.extend(model.graph.initializer)
    del own.training_info[:]
    onnx.checker.check_model(own, full_check=True)
    return own
