"""Bad requests get an error that names the cause, and the server goes on."""

import re

import grpc
import numpy as np
import pytest
import torch
from harness import RefusedError, Server
from onnx import TensorProto, helper
from onnx_files import save_graph
from torch import tensor, zeros

import rondo
from rondo.v1 import rondo_pb2

X = zeros(4, 2, 3)


@pytest.mark.parametrize(
    ("model", "inputs", "message"),
    [
        ("../lstm", {"x": X}, 'no model "../lstm"; the server has lstm, words'),
        (
            "lstm",
            {"x": zeros(4, 2, 7)},
            'x has shape [4, 2, 7]; model "lstm" needs [steps, batch, 3]',
        ),
        ("lstm", {"x": zeros(4, 3)}, "x has shape [4, 3]"),
        ("lstm", {"x": zeros(4, 2).long()}, "has no embedding"),
        ("lstm", {"h0": zeros(2, 2, 5)}, "has no tensor x"),
        ("lstm", {"x": X, "h_0": zeros(2, 2, 5)}, 'has a tensor "h_0"'),
        (
            "lstm",
            {"x": X, "h0": zeros(1, 2, 5)},
            'h0 has shape [1, 2, 5]; model "lstm" needs [2, 2, 5]',
        ),
        ("lstm", {"x": X, "c0": zeros(2, 2, 5).int()}, "c0 has type i32"),
        (
            "lstm",
            {"x": X, "dy": zeros(4, 2, 3)},
            'dy has shape [4, 2, 3]; model "lstm" needs [4, 2, 5]',
        ),
        ("lstm", {"x": X, "lengths": tensor([4, 5])}, "lengths[1] is 5"),
        ("lstm", {"x": X, "lengths": tensor([-1, 2])}, "lengths[0] is -1"),
        ("lstm", {"x": X, "lengths": tensor([4])}, "lengths is i64 [1]"),
        ("lstm", {"x": X, "lengths": tensor([4.0, 4.0])}, "lengths is f32 [2]"),
        ("lstm", {"x": zeros(2**40, 0, 3)}, "--max-steps"),
        ("lstm", {"x": zeros(0, 2**40, 3)}, "--max-batch"),
        ("words", {"x": tensor([[1, 10]])}, "token id 10 at step 0 of row 1"),
        ("words", {"x": tensor([[2**32], [0]])}, "token id 4294967296"),
        ("words", {"x": tensor([[1]]), "c0": zeros(1, 1, 5)}, "c0 is for an LSTM"),
    ],
)
def test_a_bad_request_is_refused_by_name(server, model, inputs, message):
    with pytest.raises(RefusedError) as refusal:
        server.call("backward", model, inputs)
    assert message in str(refusal.value)
    assert server.call("forward", "lstm", {"x": X})["y"].shape == (4, 2, 5)


@pytest.fixture(scope="module")
def sums(tmp_path_factory):
    """Graphs that add up their steps of three values: `floats`, and `samples` of int16."""
    folder = tmp_path_factory.mktemp("sums")
    nodes = [
        helper.make_node("Cast", ["step"], ["wide"], to=TensorProto.FLOAT),
        helper.make_node("Add", ["wide", "sum"], ["next"]),
        helper.make_node("Neg", ["next"], ["negated"]),
    ]
    outputs = {"negated": [1, 3], "next": [1, 3]}
    config = {"state": [{"input": "sum", "output": "next"}]}
    for name, kind in (("floats", np.float32), ("samples", np.int16)):
        inputs = {"step": ([1, 3], kind), "sum": [1, 3]}
        save_graph(folder, name, nodes, inputs, outputs, config=config)
    with Server(folder, "--devices=cpu") as running:
        yield running


@pytest.mark.parametrize(("batch_first", "shape"), [(False, "[4, 1, 3]"), (True, "[1, 4, 3]")])
def test_one_sequence_with_no_batch_is_told_its_shape(server, sums, batch_first, shape):
    remedy = re.escape(f"give one sequence a batch of 1, as {shape}")
    for running, model in ((server, "lstm"), (sums, "floats")):
        with rondo.Client(running.address) as client, pytest.raises(rondo.RondoError, match=remedy):
            client.forward(model, zeros(4, 3), batch_first=batch_first)
    with pytest.raises(RefusedError, match=remedy):
        sums.call("stream", "floats", {"x": zeros(4, 3)}, *["--batch-first"] * batch_first)


def test_int16_is_taken_where_a_model_has_integers_and_otherwise_named(server, sums):
    x = np.arange(24, dtype=np.int16).reshape(4, 2, 3)
    with rondo.Client(sums.address) as client, client.stream("samples") as stream:
        assert client.forward("samples", x).y.tolist() == (-x.cumsum(0)).tolist()
        stream.open(1)
        assert stream.feed(1, x[:, 0]).tolist() == (-x[:, 0].cumsum(0)).tolist()
    for running, model in ((server, "lstm"), (sums, "floats")):
        with (
            rondo.Client(running.address) as client,
            pytest.raises(rondo.RondoError, match=r"x holds integers.*needs floats.*int16 audio"),
        ):
            client.forward(model, x)
        for method in ("forward", "stream"):
            with pytest.raises(RefusedError, match=r"x has type i16.*needs floats.*x / 32768"):
                running.call(method, model, {"x": x[:, 0, 0]})
    sent = {"type": rondo_pb2.DATA_TYPE_I16, "shape": x.shape, "data": x.tobytes()}
    request = rondo_pb2.ForwardRequest(model="lstm", x=sent)
    with (
        grpc.insecure_channel(server.address) as channel,
        pytest.raises(grpc.RpcError, match=r"x holds integers.*needs floats.*int16 audio"),
    ):
        channel.unary_unary("/rondo.v1.RondoService/Forward")(request.SerializeToString())


def test_an_unknown_gradient_is_refused_with_the_known_ones(server):
    with pytest.raises(RefusedError, match=r'no gradient "dw"; it has dx, dh0, dc0, grad\.bias_hh'):
        server.call("backward", "lstm", {"x": X}, "--gradients=dw")


def test_a_failed_call_leaves_the_output_file_alone(server, tmp_path):
    (tmp_path / "out").write_text("earlier")
    with pytest.raises(RefusedError, match="missing"):
        server.rondo("forward", "lstm", "-i", tmp_path / "missing", "-o", tmp_path / "out")
    assert (tmp_path / "out").read_text() == "earlier"


def test_the_defaults_admit_64_mib_each_way(server):
    x = zeros(2800, 1000, 3, dtype=torch.float64)
    assert x.nbytes > 64 << 20
    assert server.call("forward", "lstm", {"x": x})["y"].shape == (2800, 1000, 5)


def test_a_message_past_the_limit_is_refused_by_its_flag(small_models):
    with Server(small_models, "--devices=cpu", "--max-message-bytes=64KiB") as server:
        for steps, cause in ((6000, "the request is past"), (4000, "the reply would have")):
            with pytest.raises(RefusedError, match=f"{cause}.*--max-message-bytes"):
                server.call("forward", "lstm", {"x": zeros(steps, 1, 3)})
        assert server.call("forward", "lstm", {"x": zeros(3000, 1, 3)})["y"].shape[0] == 3000


def test_running_out_of_device_memory_fails_one_request(small_models, device):
    with Server(small_models, f"--devices={device}", "--max-device-bytes=96MiB") as server:
        with pytest.raises(RefusedError, match="out of device memory"):
            server.call("backward", "lstm", {"x": zeros(2000, 1000, 3)})
        assert server.call("forward", "lstm", {"x": X})["y"].any()
