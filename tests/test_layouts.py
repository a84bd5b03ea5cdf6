"""A model that is known to be batch-first is never called with its axes swapped."""

import json

import grpc
import pytest
import torch
from harness import RefusedError, Server, assert_close, save_model
from inference import infer
from torch import nn
from torch.nn.functional import mse_loss
from torch.nn.utils.rnn import pack_sequence

import rondo
from rondo._tensors import fill
from rondo.torch import Remote
from rondo.v1 import rondo_pb2

X = torch.linspace(-2, 2, 2 * 6 * 3).reshape(2, 6, 3).sin()  # Two sequences of six steps.
KNOWN = ["saved", "configured", "exported", "exported_fixed", "transposing"]
SGD = rondo.Optimizer(kind="sgd")
REFUSAL = "is batch-first, so a call needs to state its layout"

pytestmark = pytest.mark.filterwarnings("ignore")


class Transposing(nn.Module):
    def __init__(self, lstm):
        super().__init__()
        self.lstm = nn.LSTM(3, 5)
        self.lstm.load_state_dict(lstm.state_dict())

    def forward(self, x):
        return self.lstm(x.transpose(0, 1))[0].transpose(0, 1)


def export(module, path, x, axes=None):
    names = {"input_names": ["x"], "output_names": ["y"], "dynamic_axes": {"x": axes or {}}}
    torch.onnx.export(module, (x,), path, dynamo=False, **names)


@pytest.fixture(scope="module")
def lstm():
    torch.manual_seed(2)
    return nn.LSTM(3, 5, batch_first=True)


@pytest.fixture(scope="module")
def served(lstm, tmp_path_factory):
    folder = tmp_path_factory.mktemp("layouts")
    for name in ("saved", "overridden", "published"):
        rondo.save(lstm, folder / f"{name}.safetensors")
    (folder / "overridden.json").write_text(json.dumps({"batchFirst": False}))
    rondo.save(Transposing(lstm), folder / "transposing.safetensors")
    rondo.save(Transposing(lstm).lstm, folder / "time_first.safetensors")
    save_model(folder, "configured", lstm, {"batchFirst": True})
    save_model(folder, "unknown", lstm)
    export(lstm, folder / "exported.onnx", X, {0: "a", 1: "b"})
    export(lstm, folder / "exported_fixed.onnx", X[:1])
    export(lstm, folder / "one_step.onnx", X[:, :1], {0: "a"})
    export(Transposing(lstm).lstm, folder / "exported_time_first.onnx", X, {0: "a", 1: "b"})
    with Server(folder, "--devices=cpu", "--allow-training", "--allow-publishing") as server:
        server.folder = folder
        yield server


@pytest.fixture
def client(served):
    with rondo.Client(served.address) as connected:
        yield connected


@pytest.mark.parametrize("name", KNOWN)
def test_a_call_that_states_no_layout_is_refused(served, client, name):
    y = torch.zeros(2, 6, 5)
    with client.create_trainer(name, SGD) as trainer:
        for call in (
            lambda: client.forward(name, X),
            lambda: client.backward(name, X, dy=y),
            lambda: trainer.step(X, y, loss="mse"),
            lambda: Remote(client, name)(X),
        ):
            with pytest.raises(rondo.RondoError, match=REFUSAL) as raised:
                call()
            assert raised.value.code == grpc.StatusCode.INVALID_ARGUMENT
    for method in ("forward", "backward"):
        with pytest.raises(RefusedError, match=f"{REFUSAL}.*--time-first"):
            served.call(method, name, {"x": X})
    assert client.model(name).batch_first


@pytest.mark.parametrize("name", KNOWN)
@pytest.mark.parametrize("batch_first", [True, False])
def test_either_layout_gives_the_modules_values_once_it_is_stated(
    served, client, lstm, name, batch_first
):
    own = X.clone().requires_grad_()
    want = lstm(own)[0]
    want.sum().backward()
    x, y, dx = (t if batch_first else t.transpose(0, 1) for t in (X, want.detach(), own.grad))
    stated, dy = {"batch_first": batch_first}, torch.ones_like(y)
    reply = client.forward(name, x, keep_tape=True, **stated)
    flag = "--batch-first" if batch_first else "--time-first"
    for got in (
        reply.y,
        Remote(client, name, **stated)(x)[0],
        served.call("forward", name, {"x": x}, flag)["y"],
    ):
        assert_close({"y": got}, {"y": y})
    for inputs in ({"x": x, **stated}, {"tape": reply.tape}):
        assert_close(client.backward(name, dy=dy, gradients="dx", **inputs).gradients, {"dx": dx})
    with client.create_trainer(name, SGD) as trainer:
        loss = trainer.step(x, dy, loss="mse", **stated).loss
    assert loss == pytest.approx(mse_loss(y, dy).item(), rel=1e-5)


@pytest.mark.parametrize(
    "name", ["time_first", "exported_time_first", "unknown", "overridden", "one_step"]
)
def test_other_models_take_time_first_by_default_and_have_the_same_hash(client, lstm, name):
    assert not client.model(name).batch_first
    assert {client.model(other).hash for other in KNOWN} == {client.model(name).hash}
    y = client.forward(name, X.transpose(0, 1)).y
    assert_close({"y": y.transpose(0, 1)}, {"y": lstm(X)[0]})


def test_streams_packed_sequences_and_calls_by_name_state_no_layout(served, client, lstm):
    want = lstm(X)[0]
    with client.stream("saved") as stream:
        stream.open(1)
        assert_close({"y": stream.feed(1, X[0])}, {"y": want[0]})
    remote = Remote(client, "saved")
    assert_close({"y": remote(X[0])[0]}, {"y": want[0]})
    assert_close({"y": remote(pack_sequence([X[0]]))[0].data}, {"y": want[0]})
    assert_close({"y": client.infer("exported", {"x": X})["y"]}, {"y": want})
    y = infer(served, "exported", {"x": X.numpy()})["y"]
    assert_close({"y": torch.tensor(y)}, {"y": want})


@pytest.mark.parametrize("method", ["forward", "backward"])
def test_bench_states_its_layout(served, method):
    assert "2 of 2 messages" in served.bench("saved", f"--method={method}", "--seconds=0.02")


def test_a_request_cannot_state_both_layouts(served):
    request = rondo_pb2.ForwardRequest(model="unknown", batch_first=True, time_first=True)
    fill(request, x=X)
    with (
        grpc.insecure_channel(served.address) as channel,
        pytest.raises(grpc.RpcError, match="both set"),
    ):
        channel.unary_unary("/rondo.v1.RondoService/Forward")(request.SerializeToString())


def test_a_published_version_keeps_the_layout(client):
    with client.create_trainer("published", SGD) as trainer:
        assert trainer.publish() == 2
    assert client.model("published").batch_first


def test_a_change_of_the_layout_alone_is_reloaded(served, client, lstm):
    for batch_first in (False, True, False):
        save_model(served.folder, "changing", lstm, {"batchFirst": batch_first})
        assert client.reload() == []
        assert client.model("changing").batch_first == batch_first


def test_a_version_with_a_layout_joins_one_without(served, client, lstm):
    save_model(served.folder, "joined", lstm)
    rondo.save(lstm, served.folder / "joined/2/model.safetensors")
    assert client.reload() == []
    assert client.model("joined").batch_first
