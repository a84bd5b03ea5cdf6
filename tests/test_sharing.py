"""Long work leaves a device to others in between, and stops when its caller has gone."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
import torch
from endless import FOR_EVER, save_endless_graph
from grpc import StatusCode
from harness import Server, save_model, wait_until

import rondo
from rondo._tensors import fill
from rondo.v1 import rondo_pb2

# Far more than a server answers which only lets a stream in between batches or windows.
MANY = 150


@pytest.fixture
def models(small_models, tmp_path):
    return shutil.copytree(small_models, tmp_path / "models")


def feed(stream):
    return stream.feed(1, np.ones((1, 3), "f")).any()


def assert_stream_goes_on(server, method, request, count=1, rows=1):
    """It has MANY chunks answered once so many rows of those calls have begun, and before they end.

    The calls would take many times as long as that, and are then cancelled. Where a stall lets
    them end first, nothing has been shown, and others follow.
    """
    message = request.SerializeToString()

    def metric(name):
        return server.metric(name, model=request.model)

    def goes_on(stream):
        begun, ended = (
            metric("rondo_batch_size_sum"),
            metric("rondo_compute_duration_seconds_count"),
        )
        with grpc.insecure_channel(server.address) as channel:
            call = channel.unary_unary(f"/rondo.v1.RondoService/{method}")
            calls = [call.future(message) for _ in range(count)]
            wait_until(lambda: metric("rondo_batch_size_sum") >= begun + rows)
            for _ in range(MANY):
                assert feed(stream)
            # A large reply takes a while to arrive after its work is done.
            running = metric("rondo_compute_duration_seconds_count") < ended + count
            if running and not calls[-1].done():
                return True
            wait_until(lambda: metric("rondo_compute_duration_seconds_count") == ended + count)
            return False

    with rondo.Client(server.address) as client, client.stream("lstm") as stream:
        stream.open(1)
        wait_until(lambda: goes_on(stream))


def with_zeros(request, *shape):
    fill(request, x=np.zeros(shape, "f"))
    return request


def test_a_stream_goes_on_beside_a_batch_of_many_calls(models):
    save_model(models, "slow", torch.nn.LSTM(1, 1024, 2), {"after": [{"lastStep": True}]})
    with Server(models, "--devices=cpu", "--cpu-threads=1") as server:
        request = with_zeros(rondo_pb2.ForwardRequest(model="slow"), 200, 1, 1)
        assert_stream_goes_on(server, "Forward", request, 600, rows=100)


def test_a_stream_goes_on_beside_one_step_of_a_large_batch(models):
    save_model(models, "slow", torch.nn.LSTM(1, 1024, 2))
    with Server(models, "--devices=cpu", "--cpu-threads=1") as server:
        # These run one by one and have small replies, so many of them take little memory.
        request = rondo_pb2.BackwardRequest(model="slow", gradients=["grad.bias_ih_l0"])
        assert_stream_goes_on(server, "Backward", with_zeros(request, 1, 8000, 1), 12)


@pytest.mark.parametrize(("steps", "count", "rows"), [(100_000, 1, 1), (1000, 100, 5)])
def test_a_stream_goes_on_beside_a_graphs_many_steps(models, data, device, steps, count, rows):
    if device == "cuda" and count > 1:  # It takes a batch as quickly as one call.
        steps, count, rows = 50_000, 4, 1
    for ending in ("onnx", "json"):
        shutil.copy(data / f"corpus/gtcrn.{ending}", models)
    limits = "--max-message-bytes=1GiB", "--max-queue-bytes=2GiB"
    with Server(models, f"--devices={device}", "--cpu-threads=1", *limits) as server:
        request = with_zeros(rondo_pb2.ForwardRequest(model="gtcrn"), steps, 1, 514)
        assert_stream_goes_on(server, "Forward", request, count, rows)


def test_a_loop_lets_a_stream_go_on_and_stops_when_its_caller_leaves(models, device):
    save_endless_graph(models)
    x = {"type": "DATA_TYPE_F32", "shape": FOR_EVER["x"].shape, "data": FOR_EVER["x"].tobytes()}
    with Server(models, f"--devices={device}") as server:
        request = rondo_pb2.InferRequest(model="endless", inputs={"x": x})
        assert_stream_goes_on(server, "Infer", request)
        wait_until(lambda: server.metric("rondo_request_errors_total", model="endless") == 1)


def test_an_explanation_lets_a_stream_go_on_and_stops_when_its_caller_leaves(models):
    save_endless_graph(models)
    with (
        Server(models, "--devices=cpu") as server,
        rondo.Client(server.address) as client,
        client.stream("lstm") as stream,
        ThreadPoolExecutor() as pool,
    ):
        stream.open(1)
        idle = server.metric("rondo_device_memory_used_bytes")
        with rondo.Client(server.address) as leaving:
            explained = pool.submit(leaving.explain, "endless", shapes={"x": FOR_EVER["x"].shape})
            begun = idle + FOR_EVER["x"].nbytes
            wait_until(lambda: server.metric("rondo_device_memory_used_bytes") >= begun)
            assert all(feed(stream) for _ in range(MANY))
            assert not explained.done()
        with rondo.Client(server.address, timeout=120) as next_:  # Explanations take turns.
            assert "kernel" in next_.explain("endless", shapes={"x": (3,)})


def test_a_loop_stops_at_its_deadline_and_keeps_no_server_from_ending(models, device):
    save_endless_graph(models)
    with (
        Server(models, f"--devices={device}", "--drain-seconds=1") as server,
        rondo.Client(server.address, timeout=0.5) as hasty,
        ThreadPoolExecutor() as pool,
        rondo.Client(server.address) as patient,
    ):

        def batches():
            return server.metric("rondo_batch_size_count", model="endless")

        def begins_in_time():
            with pytest.raises(rondo.RondoError) as late:
                hasty.infer("endless", FOR_EVER)
            assert late.value.code == StatusCode.DEADLINE_EXCEEDED
            return batches()

        begun = wait_until(begins_in_time)
        wait_until(lambda: server.metric("rondo_request_errors_total", model="endless") >= begun)
        pool.submit(patient.infer, "endless", FOR_EVER)
        wait_until(lambda: batches() > begun)  # It waits for the batch before it.
        server.terminate()
