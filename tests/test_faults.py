"""Devices, clients, networks and files that fail while a server runs."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from http.client import HTTPException
from multiprocessing.pool import ThreadPool

import grpc
import pytest
import torch
from front import Front
from harness import (
    NOT_SERVING,
    PROGRAMS,
    SERVING,
    Server,
    assert_close,
    reserve_address,
    run,
    save_model,
    wait_until,
)
from leaving import leaving_server
from safetensors.torch import save, save_file
from torch import nn
from wire import SheddingWire, Wire

import rondo
from rondo._tensors import fill
from rondo.v1 import rondo_pb2

X = torch.linspace(-1, 1, 600).reshape(200, 1, 3)


@pytest.fixture
def pool():
    with ThreadPoolExecutor() as threads:
        yield threads


def play_with_both_clients(play, first, addresses, fault):
    """Begins a stream of X in each client, calls `fault`, and checks that both go on."""
    want = first.call("forward", "lstm", {"x": X})
    first.address, *first.peers = addresses
    command = play(first, "lstm", {"x": X}, messages=20)
    with rondo.Client(addresses) as client, client.stream("lstm") as stream:
        stream.open(1)
        before = stream.feed(1, X[:100, 0])
        wait_until(lambda: first.metric("rondo_chunks_total") > 10)
        with fault():
            command.go_on()
            y = torch.cat([before, stream.feed(1, X[100:, 0])])
            assert_close({"y": y}, {"y": want["y"][:, 0]})
            assert_close(command.result(), want)
            assert stream.resumptions == 1
            assert "1 resumptions" in command.summary
            stream.end()


def test_a_stuck_device_turns_health_off_and_its_streams_resume_elsewhere(
    tmp_path, pool, play, mock
):
    save_model(tmp_path, "lstm", nn.LSTM(3, 5, 2))
    save_model(tmp_path, "large", nn.LSTM(3, 5))
    hanging = "env", f"LD_PRELOAD={mock('hang')}", PROGRAMS / "rondo-server"
    spare = reserve_address()
    with (
        Server(tmp_path, "--devices=cpu", "--stuck-seconds=2", program=hanging) as first,
        grpc.insecure_channel(first.address) as channel,
    ):
        health = channel.unary_stream("/grpc.health.v1.Health/Watch")(b"")
        assert next(health) == SERVING
        change = pool.submit(next, health)

        def has_begun():
            with suppress(OSError, HTTPException):
                return first.metric("rondo_batch_size_count", model="large") == 1
            return "has been stuck" in first.log  # It has ended already.

        def stick():
            # Before the spare listens, or the call may go there.
            pool.submit(first.call, "forward", "large", {"x": torch.ones(1000, 200, 3)})
            wait_until(has_begun)
            return Server(tmp_path, "--devices=cpu", f"--listen={spare}")

        play_with_both_clients(play, first, [first.address, spare], stick)
        assert change.result() == NOT_SERVING
        assert first.wait() == 1
        assert "cpu has been stuck for 2 s (--stuck-seconds)" in first.log


def test_after_a_partition_clients_resume_and_the_server_frees_their_slots(small_models, play):
    spare = reserve_address()
    with (
        Server(small_models, "--devices=cpu", "--keepalive-seconds=10") as first,  # As its clients.
        Wire(first.address) as wire,
    ):

        def cut():
            assert first.metric("rondo_slots_used") == 2
            wire.cut()
            return Server(small_models, "--devices=cpu", f"--listen={spare}")

        play_with_both_clients(play, first, [wire.address, spare], cut)
        wait_until(lambda: first.metric("rondo_slots_used") == first.metric("rondo_streams") == 0)


def test_a_stream_that_the_servers_grpc_sheds_resumes(small_models, play):
    with Server(small_models, "--devices=cpu") as server, SheddingWire(server.address) as wire:
        play_with_both_clients(play, server, [wire.address], lambda: nullcontext(wire.shed()))


def test_a_killed_client_leaves_no_sequence_and_no_work(tmp_path):
    save_model(tmp_path, "slow", nn.LSTM(1, 512))
    save_file({"x": torch.zeros(1_000_000, 1, 1)}, tmp_path / "in")
    with Server(tmp_path, "--devices=cpu", "--max-message-bytes=2047MiB") as server:
        idle = server.metric("rondo_device_memory_used_bytes")
        for method, *flags in (["backward", "--gradients=dx"], ["stream"]):
            batches = server.metric("rondo_batch_size_count")
            command = [PROGRAMS / "rondo", method, "slow", "-i", "in", "-o", "out", *flags]
            with subprocess.Popen([*command, f"--server={server.address}"], cwd=tmp_path) as client:
                wait_until(lambda old=batches: server.metric("rondo_batch_size_count") > old)
                client.kill()
            errors = {"method": method.title(), "code": "CANCELLED"}
            wait_until(lambda own=errors: server.metric("rondo_request_errors_total", **own) == 1)
        assert server.metric("rondo_slots_used") == 0
        wait_until(lambda: server.metric("rondo_device_memory_used_bytes") < idle + 100_000)


@contextmanager
def half_a_message(models, *flags):
    """Yields a server, and the wire on which a client has begun a call that never gets whole."""
    with (
        Server(models, "--devices=cpu", *flags) as server,
        ThreadPoolExecutor() as pool,
        Wire(server.address, limit=1 << 20) as wire,
        rondo.Client(wire.address) as client,
    ):
        call = pool.submit(client.forward, "lstm", torch.zeros(1000, 200, 3))
        yield server, wire
    assert isinstance(call.exception(), rondo.RondoError)


def test_half_a_message_holds_up_nobody(small_models):
    with half_a_message(small_models, "--keepalive-seconds=3600") as (server, wire):
        wait_until(lambda: wire.is_cut)
        assert server.call("forward", "lstm", {"x": X})["y"].any()
        assert server.metric("rondo_batch_size_count") == 1


def test_half_a_message_is_dropped(small_models):
    with half_a_message(small_models, "--keepalive-seconds=1") as (server, wire):
        wait_until(wire.dropped.is_set)
        assert server.metric("rondo_batch_size_count") == 0


def test_a_client_that_never_reads_is_held_back_and_loses_nothing(tmp_path):
    save_model(tmp_path, "wide", nn.GRU(1, 16))
    messages, steps = 150, 4096  # A reply has 256 KiB, and a request next to nothing.

    def requests():
        yield rondo_pb2.StreamRequest(model="wide", opens={"ids": [1]}).SerializeToString()
        for index in range(messages):
            chunks = rondo_pb2.Chunks(ids=[1], positions=[index * steps], lengths=[steps])
            fill(chunks, x=torch.zeros(steps, 1))
            yield rondo_pb2.StreamRequest(chunks=chunks).SerializeToString()

    with (
        Server(tmp_path, "--devices=cpu") as server,
        grpc.insecure_channel(server.address, [("grpc.http2.bdp_probe", 0)]) as channel,
        rondo.Client(server.address) as other,
    ):
        replies = channel.stream_stream("/rondo.v1.RondoService/Stream")(requests())
        wait_until(lambda: server.metric("rondo_batch_size_count") > 10)
        # Each of these would share a batch with one of the stream's chunks, if that could go on.
        for _ in range(messages):
            other.forward("wide", torch.zeros(steps, 1, 1))
        assert server.metric("rondo_batch_size_sum") - messages < 50
        read = [rondo_pb2.StreamResponse.FromString(reply) for reply in replies]
    assert [(reply.y.shape[:], reply.errors[:]) for reply in read[1:]] == [
        ([steps, 16], [])
    ] * messages


def test_a_model_file_is_served_only_once_it_is_whole(tmp_path):
    old, new = (nn.GRU(3, 5).requires_grad_(False) for _ in range(2))
    save_model(tmp_path, "gru", old)
    whole = save(new.state_dict())
    with (
        Server(tmp_path, "--devices=cpu", "--poll-seconds=0.01") as server,
        rondo.Client(server.address) as client,
    ):
        for size in (0, 5, 100, len(whole) - 1):
            refused = server.metric("rondo_model_loads_total", result="refused")
            (tmp_path / "gru.safetensors").write_bytes(whole[:size])
            wait_until(
                lambda n=refused: server.metric("rondo_model_loads_total", result="refused") > n
            )
            assert_close({"y": client.forward("gru", X).y}, {"y": old(X)[0]})
        (tmp_path / "gru.safetensors").write_bytes(whole)
        wait_until(lambda: not client.model("gru").notes)
        assert_close({"y": client.forward("gru", X).y}, {"y": new(X)[0]})


def test_no_call_fails_where_its_connection_ages_out(small_models, pool):
    def call_on(client):
        while not command.done():
            client.forward("lstm", X[:1])

    load = ["--method=forward", "--sequences=4", "--interval-ms=10", "--seconds=4"]
    with (
        Server(small_models, "--devices=cpu", "--max-connection-seconds=1") as server,
        rondo.Client(server.address) as client,
    ):
        command = pool.submit(server.bench, "lstm", *load)
        list(pool.map(call_on, [client] * 3))
        assert "1600 of 1600 messages answered" in command.result()


@pytest.mark.parametrize("cause", ["SIGTERM", "age"])
def test_a_reply_arrives_whole_over_a_slow_connection_that_is_to_close(tmp_path, pool, cause):
    model, x = nn.GRU(1, 128).requires_grad_(False), torch.randn(128, 192, 1)
    save_model(tmp_path, "wide", model)
    request = rondo_pb2.ForwardRequest(model="wide")
    fill(request, x=x)
    flags = ["--max-connection-seconds=1" if cause == "age" else "--drain-seconds=3600"]
    with (
        Server(tmp_path, "--devices=cpu", *flags) as server,
        Wire(server.address, rate=6e6) as wire,
        grpc.insecure_channel(wire.address, [("grpc.max_receive_message_length", -1)]) as channel,
    ):
        # Our own clients would hide the loss, by calling again.
        forward = channel.unary_unary("/rondo.v1.RondoService/Forward")
        call = pool.submit(forward, request.SerializeToString())
        wait_until(lambda: server.metric("rondo_batch_size_count") == 1)
        if cause == "SIGTERM":
            server.terminate()
        y = rondo_pb2.ForwardResponse.FromString(call.result()).y
    got = torch.frombuffer(bytearray(y.data), dtype=torch.float32).reshape(*y.shape)
    assert_close({"y": got}, {"y": model(x)[0]})


@pytest.mark.parametrize("language", ["python", "cpp"])
def test_a_stream_that_begins_as_its_server_stops_goes_elsewhere(small_models, language):
    def in_python(addresses):
        with rondo.Client(addresses) as client, client.stream("lstm") as stream:
            stream.open(1)
            return stream.feed(1, X[:4, 0])

    def in_cpp(addresses):
        server.peers = addresses[1:]
        return server.call("stream", "lstm", {"x": X[:4]})["y"][:, 0]

    play = {"python": in_python, "cpp": in_cpp}[language]
    # Unlike an executor, this pool does not wait for a thread that hangs.
    with Server(small_models, "--devices=cpu") as server, ThreadPool(1) as threads:
        want = server.call("forward", "lstm", {"x": X[:4]})["y"][:, 0]
        for _ in range(40):  # A client's first address is a random one.
            with leaving_server() as leaving:
                y = threads.apply_async(play, [[server.address, leaving]]).get(120)
            assert_close({"y": y}, {"y": want})


def test_a_call_that_a_leaving_server_cancels_is_sent_again_once(server):
    with Front(server.address) as front, rondo.Client(front.address) as client:
        front.code = grpc.StatusCode.CANCELLED
        command = [PROGRAMS / "rondo", "models", f"--server={front.address}"]
        for lost, status in ((1, 0), (2, 1)):
            front.lose = lost
            assert run(*command).returncode == status
        front.lose = 1
        assert "lstm" in client.models()
        front.lose = 2
        with pytest.raises(rondo.RondoError, match="the reply was lost"):
            client.models()
