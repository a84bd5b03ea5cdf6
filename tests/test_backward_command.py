"""`rondo backward` by a model's own names, and what `rondo models` says of backward passes."""

import numpy as np
import pytest
import torch
from harness import RefusedError, Server, assert_close, save_model
from onnx.helper import make_node
from onnx_files import save_graph
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore")  # Those of PyTorch's exporter.

RANDOM = torch.Generator().manual_seed(1)
X, H0, DY, DHN, W = (
    torch.randn(shape, generator=RANDOM)
    for shape in ((4, 2, 3), (1, 2, 5), (4, 2, 5), (1, 2, 5), (3, 3))
)


@pytest.fixture(scope="module")
def gru():
    torch.manual_seed(2)
    return nn.GRU(3, 5)


@pytest.fixture(scope="module")
def served(gru, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    save_model(folder, "gru", gru)
    save_model(folder, "batch_first", gru, {"batchFirst": True})
    nodes = [
        make_node("MatMul", ["a", "w"], ["product"]),
        make_node("Add", ["product", "b"], ["sum"]),
        make_node("Tanh", ["sum"], ["out"]),
    ]
    row, weights = [1, 3], {"w": W.numpy()}
    save_graph(folder, "dense", nodes, {"a": row, "b": row}, {"out": row}, weights)
    nodes += [make_node("Identity", ["out"], ["next"])]
    state = {"state": [{"input": "b", "output": "next"}]}
    outputs = {"out": row, "next": row}
    save_graph(folder, "cell", nodes, {"a": row, "b": row}, outputs, weights, state)
    nodes = [make_node("NonZero", ["a"], ["out"])]
    save_graph(folder, "fallback", nodes, {"a": row}, {"out": ([2, None], np.int64)})
    names = {"input_names": ["audio"], "output_names": ["out", "last"]}
    axes = {"audio": {0: "steps", 1: "batch"}}
    torch.onnx.export(gru, (X,), folder / "stack.onnx", dynamo=False, dynamic_axes=axes, **names)
    with Server(folder, "--devices=cpu") as server:
        yield server


def gradients_of(loss, tensors):
    found = torch.autograd.grad(loss, list(tensors.values()))
    return {f"grad.{name}": gradient for name, gradient in zip(tensors, found, strict=True)}


def leaves(**tensors):
    return {name: tensor.clone().requires_grad_() for name, tensor in tensors.items()}


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        ("gru", []),
        ("gru", ["--time-first"]),
        ("gru", ["--batch-first"]),
        ("batch_first", ["--time-first"]),
        ("batch_first", ["--batch-first"]),
    ],
)
def test_a_stack_has_the_names_of_forward_in_either_layout(served, gru, model, layout):
    def laid(tensor):
        return tensor.transpose(0, 1) if layout == ["--batch-first"] else tensor

    inputs = leaves(x=laid(X), h0=H0)
    y, hn = gru(laid(inputs["x"]), inputs["h0"])
    want = gradients_of((y * DY).sum() + (hn * DHN).sum(), inputs | dict(gru.named_parameters()))
    file = {"x": laid(X), "h0": H0, "grad.y": laid(DY), "grad.hn": DHN}
    assert_close(served.call("backward", model, file, *layout), want)
    some = {name: want[name] for name in ("grad.h0", "grad.bias_ih_l0")}
    assert_close(served.call("backward", model, file, *layout, "--gradients", ",".join(some)), some)
    for method in ("forward", "stream"):
        assert_close(served.call(method, model, file, *layout), {"y": laid(y), "hn": hn})


def test_a_native_onnx_file_has_its_own_names(served, gru):
    assert served.models()["stack"]["engine"] == "native"
    own = leaves(audio=X)
    want = gradients_of((gru(own["audio"])[0] * DY).sum(), own)
    for name in ("audio", "x"):
        file = {name: X, "grad.out": DY}
        assert_close(served.call("backward", "stack", file, "--gradients=grad.audio"), want)


def test_a_graph_has_its_own_names(served):
    own = leaves(a=X[0, :1], b=X[1, :1], w=W)
    out = torch.tanh(own["a"] @ own["w"] + own["b"])
    file = {"a": X[0, :1], "b": X[1, :1], "grad.out": X[2, :1]}
    assert_close(served.call("forward", "dense", file), {"out": out})
    assert_close(served.call("backward", "dense", file), gradients_of((out * X[2, :1]).sum(), own))


def test_a_graph_with_a_state_takes_steps_in_either_form(served):
    own, dy = leaves(a=X[:, :1, None], b=torch.zeros(1, 3), w=W), X[:, 1:, None]
    state, loss = own["b"], 0
    for a, gradient in zip(own["a"], dy, strict=True):
        state = torch.tanh(a @ own["w"] + state)
        loss += (state * gradient).sum()
    want = gradients_of(loss, own)
    file = {"a": X[:, 0, None], "b": torch.zeros(1, 3), "grad.out": dy[:, 0]}
    assert_close(served.call("backward", "cell", file), want | {"grad.a": want["grad.a"][:, 0]})
    native = served.call("backward", "cell", {"x": X[:, :1], "dy": X[:, 1:]}, "--gradients=dx")
    assert_close(native, {"dx": want["grad.a"][:, 0]})


def test_a_npy_file_gets_the_gradient_of_x(served, tmp_path):
    file = {"x": X, "grad.y": DY}
    np.savez(tmp_path / "in.npz", **file)
    served.rondo("backward", "gru", "-i", tmp_path / "in.npz", "-o", tmp_path / "out.npy")
    want = served.call("backward", "gru", file)["grad.x"]
    assert np.array_equal(np.load(tmp_path / "out.npy"), want)


@pytest.mark.parametrize(
    ("model", "file", "flags", "cause"),
    [
        ("gru", {"x": X, "dy": DY, "grad.hn": DHN}, [], 'has both dy and "grad.hn"'),
        ("gru", {"x": X, "h_0": H0, "grad.y": DY}, [], 'has a tensor "h_0"'),
        ("gru", {"x": X, "grad.x": DY}, [], '"x"'),
        ("gru", {"x": X, "grad.x": DY}, ["--batch-first"], '"grad.x", but .* no such output'),
        ("batch_first", {"x": X, "grad.y": DY}, [], "needs to state its layout"),
        ("dense", {"a": X[0, :1], "b": X[1, :1], "dy": DY}, [], 'gradients are "grad.out"'),
        ("dense", {"a": X[0, :1], "grad.out": X[1, :1]}, ["--time-first"], "own layouts"),
        ("absent", {"a": X, "grad.out": DY}, [], 'no model "absent"'),
    ],
)
def test_a_bad_file_is_refused_by_name(served, model, file, flags, cause):
    with pytest.raises(RefusedError, match=cause):
        served.call("backward", model, file, *flags)


def test_the_listing_says_whether_a_graph_has_a_backward_pass(served):
    listing, models = served.rondo("models").stdout, served.models()
    first, *others = models["dense"]["gradients"]
    assert f'a backward pass, which gives "{first}" and {len(others)} more' in listing
    reason = models["fallback"]["noGradientsReason"]
    assert reason
    assert f"no backward pass: {reason}" in listing
