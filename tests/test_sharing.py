"""Long work leaves a device to others in between, and stops when its caller has gone."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
import torch
from grpc import StatusCode
from harness import Server, save_model, wait_until
from onnx import TensorProto, helper
from onnx_files import save_graph

import rondo
from rondo._tensors import fill
from rondo.v1 import rondo_pb2

# Far more than a server answers which only lets a stream in between batches or windows.
MANY = 150


def save_endless_graph(folder):
    """Its one step is two loops within each other, each with a pass for each value of x."""

    def loop(name, first, last, inner):
        def declare(port, kind, shape):
            return helper.make_tensor_value_info(f"{name}.{port}", kind, shape)

        on, still = (declare(port, TensorProto.BOOL, []) for port in ("on", "still"))
        before, after = (declare(port, TensorProto.FLOAT, ["n"]) for port in ("before", "after"))
        nodes = [helper.make_node("Identity", [on.name], [still.name]), inner]
        inputs = [declare("turn", TensorProto.INT64, []), on, before]
        body = helper.make_graph(nodes, name, inputs, [still, after])
        return helper.make_node("Loop", ["size", "", first], [last], body=body)

    step = helper.make_node("Tanh", ["inner.before"], ["inner.after"])
    outer = loop("outer", "x", "y", loop("inner", "outer.before", "outer.after", step))
    nodes = [helper.make_node("Size", ["x"], ["size"]), outer]
    save_graph(folder, "endless", nodes, {"x": ["n"]}, {"y": ["n"]})


@pytest.fixture
def models(small_models, tmp_path):
    return shutil.copytree(small_models, tmp_path / "models")


def chunks_beside(server, model, request, count=1, method="Forward"):
    """How many chunks a stream has had answered, up to MANY, while those calls all still ran."""
    with (
        grpc.insecure_channel(server.address, [("grpc.max_receive_message_length", -1)]) as channel,
        rondo.Client(server.address) as client,
        client.stream("lstm") as stream,
    ):
        stream.open(1)
        call = channel.unary_unary(f"/rondo.v1.RondoService/{method}")
        calls = [call.future(request.SerializeToString()) for _ in range(count)]
        wait_until(lambda: server.metric("rondo_batch_size_sum", model=model) > count // 6)
        chunks = 0
        while chunks < MANY and stream.feed(1, np.ones((1, 3), "f")).any() and not calls[-1].done():
            chunks += 1
        # A large reply takes a while to arrive after its work is done.
        running = server.metric("rondo_compute_duration_seconds_count", model=model) < count
        return chunks if running else 0


def forward_request(model, *shape):
    request = rondo_pb2.ForwardRequest(model=model)
    fill(request, x=np.zeros(shape, "f"))
    return request


@pytest.mark.parametrize(("steps", "batch", "count"), [(200, 1, 600), (1, 30_000, 1)])
def test_a_stream_goes_on_beside_a_stacks_large_batch(models, steps, batch, count):
    save_model(models, "slow", torch.nn.LSTM(1, 256 if count > 1 else 512, 2))
    flags = "--cpu-threads=1", "--max-queue-seconds=0", "--max-message-bytes=1GiB"
    with Server(models, "--devices=cpu", *flags) as server:
        request = forward_request("slow", steps, batch, 1)
        assert chunks_beside(server, "slow", request, count) == MANY


@pytest.mark.parametrize(("steps", "count"), [(20_000, 1), (1000, 24)])
def test_a_stream_goes_on_beside_a_graphs_many_steps(models, data, device, steps, count):
    if device == "cuda" and count > 1:  # It takes a batch as quickly as one call.
        steps, count = 20_000, 4
    for ending in ("onnx", "json"):
        shutil.copy(data / f"corpus/gtcrn.{ending}", models)
    flags = "--cpu-threads=1", "--max-queue-seconds=0"
    with Server(models, f"--devices={device}", *flags) as server:
        request = forward_request("gtcrn", steps, 1, 514)
        assert chunks_beside(server, "gtcrn", request, count) == MANY


def test_a_loop_lets_a_stream_go_on_and_stops_when_its_caller_leaves(models, device):
    save_endless_graph(models)
    request = rondo_pb2.InferRequest(model="endless")
    x = request.inputs["x"]
    x.type, x.data = rondo_pb2.DATA_TYPE_F32, bytes(4 * 8000)
    x.shape.append(8000)
    with Server(models, f"--devices={device}") as server:
        assert chunks_beside(server, "endless", request, method="Infer") == MANY
        wait_until(lambda: server.metric("rondo_request_errors_total", model="endless") == 1)


def test_a_stream_goes_on_while_a_long_step_is_explained(models):
    save_endless_graph(models)
    with (
        Server(models, "--devices=cpu") as server,
        rondo.Client(server.address) as client,
        client.stream("lstm") as stream,
        ThreadPoolExecutor() as pool,
    ):
        inputs = {"x": np.ones(300, "f")}
        client.infer("endless", inputs)  # So that nothing is left to compile.
        stream.open(1)
        explained, chunks = pool.submit(client.explain, "endless", shapes={"x": (300,)}), 0
        while not explained.done():
            chunks += stream.feed(1, np.ones((1, 3), "f")).any()
        assert "kernel" in explained.result()
        assert chunks > 10


def test_a_loop_stops_at_its_deadline_and_keeps_no_server_from_ending(models, device):
    save_endless_graph(models)
    inputs = {"x": np.ones(8000, "f")}
    with (
        Server(models, f"--devices={device}", "--drain-seconds=1") as server,
        rondo.Client(server.address, timeout=1) as hasty,
        rondo.Client(server.address) as patient,
        ThreadPoolExecutor() as pool,
    ):
        with pytest.raises(rondo.RondoError) as late:
            hasty.infer("endless", inputs)
        assert late.value.code == StatusCode.DEADLINE_EXCEEDED
        wait_until(lambda: server.metric("rondo_request_errors_total", model="endless") == 1)
        begun = server.metric("rondo_batch_size_count", model="endless")
        pool.submit(patient.infer, "endless", inputs)
        wait_until(lambda: server.metric("rondo_batch_size_count", model="endless") > begun)
        server.terminate()
        patient.close()
