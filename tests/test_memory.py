"""Whatever it is sent, a server stays within its memory, refuses the rest, and goes on serving."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import grpc
import numpy as np
import pytest
import torch
from grpc import StatusCode
from harness import PROGRAMS, Server, certify, save_model, wait_until
from onnx import helper, numpy_helper
from onnx_files import save_graph
from unread import unread_replies
from wire import Wire

import rondo
from rondo._tensors import fill
from rondo.v1 import rondo_pb2

MIB = 1 << 20
FORWARD = "/rondo.v1.RondoService/Forward"


@pytest.fixture(autouse=True)
def _no_quarantine(monkeypatch):
    """AddressSanitizer would keep what a server has freed."""
    monkeypatch.setenv("ASAN_OPTIONS", os.getenv("ASAN_OPTIONS", "") + ":quarantine_size_mb=0")


@pytest.fixture
def models(small_models, tmp_path):
    return shutil.copytree(small_models, tmp_path / "models")


@contextmanager
def within(mebibytes, models, *flags, program=(PROGRAMS / "rondo-server",), **access):
    """A server that may grow by so much, and whose live stream loses nothing meanwhile."""
    with (
        Server(models, "--devices=cpu", "--poll-seconds=0", *flags, program=program) as server,
        rondo.Client(server.address, **access) as client,
        client.stream("lstm") as stream,
    ):
        before, x = server.memory("VmHWM"), np.ones((2, 3), "f")
        stream.open(1)
        stream.feed(1, x[:1])
        yield server, client
        assert np.allclose(
            stream.feed(1, x[1:]), client.forward("lstm", x[:, None]).y[1], atol=1e-6
        )
        assert stream.resumptions == 0
        assert server.memory("VmHWM") < before + mebibytes * MIB


def connect(address, authority=None):
    """A connection of its own, on which no call is tried twice."""
    own = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_retries", 0)]
    own.append(("grpc.max_receive_message_length", -1))
    if authority is None:
        return grpc.insecure_channel(address, own)
    return grpc.secure_channel(address, grpc.ssl_channel_credentials(authority.read_bytes()), own)


def send_at_once(address, method, message, count, connections=1, authority=None, **options):
    """The calls, once they have ended."""
    with ExitStack() as stack:
        channels = [stack.enter_context(connect(address, authority)) for _ in range(connections)]
        calls = [
            channels[index % connections].unary_unary(method).future(message, **options)
            for index in range(count)
        ]
        for call in calls:
            call.exception()
        return calls


def large_request(mebibytes):
    request = rondo_pb2.ForwardRequest(model="absent")
    fill(request, x=np.zeros(mebibytes * MIB // 4, "f"))
    return request.SerializeToString()


def await_room(server, request, authority=None):
    """Its code, once it is taken. A server frees what a client held some time after it has left."""

    def attempt():
        (call,) = send_at_once(server.address, FORWARD, request, 1, 1, authority)
        return None if "retry later" in (call.details() or "") else call.code()

    return wait_until(attempt)


def test_replies_count_until_they_are_written(models):
    wide = torch.nn.ModuleDict({"rnn": torch.nn.GRU(1, 1), "out": torch.nn.Linear(1, 1000)})
    save_model(models, "wide", wide, {"after": [{"linear": "out"}]})
    with within(400, models, "--max-queue-bytes=64MiB") as (server, client):
        with unread_replies(server.address, "wide", steps=4000, streams=33) as calls:
            wait_until(
                lambda: (
                    server.metric("rondo_chunk_duration_seconds_count", model="wide")
                    + server.metric("rondo_sequence_errors_total")
                    >= 33
                )
            )
            with pytest.raises(rondo.RondoError, match="--max-queue-bytes"):
                client.forward("wide", np.zeros((4000, 1, 1), "f"))
            assert client.forward("wide", np.zeros((1, 1, 1), "f")).y.any()
            replies = [next(call) for call in calls]
        assert sum(reply.HasField("y") for reply in replies) == 3
        assert sum("--max-queue-bytes" in str(reply.errors) for reply in replies) == 30
        request = rondo_pb2.ForwardRequest(model="wide")
        fill(request, x=np.zeros((4000, 1, 1), "f"))
        assert await_room(server, request.SerializeToString()) == StatusCode.OK


def test_a_caller_without_a_token_is_refused_before_its_message_is_read(models, tmp_path):
    (tmp_path / "tokens").write_text("me infer secret-0123456789-secret\n")
    flag = f"--tokens={tmp_path / 'tokens'}"
    with within(100, models, flag, token="secret-0123456789-secret") as (server, _):
        # gRPC takes a window of some MiB for each call before the server sees that. So these are
        # few, and any one of them is past the bound.
        calls = send_at_once(server.address, FORWARD, large_request(160), 6)
        assert {call.code() for call in calls} == {StatusCode.UNAUTHENTICATED}


@pytest.mark.parametrize("connections", [1, 24])
def test_messages_that_arrive_together_are_bounded_before_they_are_whole(models, connections):
    flags = "--max-message-bytes=41MiB", "--max-queue-bytes=64MiB"

    def takes_some():
        calls = send_at_once(server.address, FORWARD, large_request(40), 24, connections)
        refused = [call for call in calls if call.code() != StatusCode.NOT_FOUND]
        assert {call.code() for call in refused} <= {StatusCode.RESOURCE_EXHAUSTED}
        assert all("(--max-queue-bytes); retry later" in call.details() for call in refused)
        return len(refused) < len(calls)

    with within(500, models, *flags) as (server, _):
        # On one connection, what is on its way to refused calls can pass for the spared one's.
        if connections == 1:
            wait_until(takes_some)
        else:
            assert takes_some()


def test_one_message_far_past_the_limit_is_refused_before_it_is_whole(models):
    flags = "--max-message-bytes=8MiB", "--max-queue-bytes=32MiB"
    with within(150, models, *flags) as (server, _):
        (call,) = send_at_once(server.address, FORWARD, large_request(200), 1)
    assert call.code() == StatusCode.RESOURCE_EXHAUSTED


def test_messages_that_stall_before_their_end_are_bounded_too(models):
    flags, request = ("--max-message-bytes=21MiB", "--max-queue-bytes=32MiB"), large_request(20)
    with within(200, models, *flags) as (server, _), ExitStack() as stack:
        wires = [stack.enter_context(Wire(server.address, limit=19 * MIB)) for _ in range(24)]
        channels = [stack.enter_context(connect(wire.address)) for wire in wires]
        calls = [channel.unary_unary(FORWARD).future(request) for channel in channels]
        for wire, call in zip(wires, calls, strict=True):
            wait_until(lambda wire=wire, call=call: wire.is_cut or call.done())


@pytest.mark.parametrize(
    "method",
    ["health.v1.Health/Check", "reflection.v1alpha.ServerReflection/ServerReflectionInfo"],
)
def test_the_services_that_need_no_token_keep_within_the_memory(models, method):
    unknown_fields = b"\x10\x00" * (15 * MIB)
    with within(512, models, "--max-memory-bytes=512MiB") as (server, _):
        calls = send_at_once(server.address, f"/grpc.{method}", unknown_fields, 8)
    assert StatusCode.OK not in {call.code() for call in calls}


@pytest.mark.little_memory
def test_a_message_that_would_swell_as_it_is_parsed_is_refused(models):
    empty_inputs = b"\x2a\x00" * (2 * MIB)
    with within(200, models) as (server, _):
        method = "/inference.GRPCInferenceService/ModelInfer"
        (call,) = send_at_once(server.address, method, empty_inputs, 1)
    assert call.code() == StatusCode.RESOURCE_EXHAUSTED
    assert "the most for a message of its size" in call.details()


def test_a_compressed_message_is_held_to_the_limit_as_it_grows(models):
    with within(100, models, "--max-message-bytes=8MiB") as (server, _):
        (call,) = send_at_once(
            server.address, FORWARD, large_request(200), 1, compression=grpc.Compression.Gzip
        )
    assert call.code() != StatusCode.NOT_FOUND


def test_the_limits_follow_a_containers_memory(models, tmp_path, mock):
    (tmp_path / "cgroup").write_text("0::/\n")
    (tmp_path / "mountinfo").write_text(f"1 0 0:1 / {tmp_path} rw - cgroup2 cgroup2 rw\n")
    (tmp_path / "memory.max").write_text(f"{512 * MIB}\n")
    contained = "env", f"LD_PRELOAD={mock('container')}", f"RONDO_MOCK_CGROUP={tmp_path}"
    with within(512, models, program=(*contained, PROGRAMS / "rondo-server")) as (server, client):
        with pytest.raises(rondo.RondoError, match=f"{32 * MIB}"):
            client.forward("lstm", np.zeros((3000, 1000, 3), "f"))
        assert "keeps within 512 MiB" in server.log


@pytest.mark.parametrize(("connections", "tls"), [(1, False), (10, False), (10, True), (30, False)])
@pytest.mark.little_memory
def test_a_flood_of_uploads_harms_no_small_call_and_no_stream(models, tmp_path, connections, tls):
    flags, access, authority = ["--max-memory-bytes=512MiB"], {}, None
    if tls:
        authority, key = certify(tmp_path, "own")
        flags += [f"--tls-certificate={authority}", f"--tls-key={key}"]
        access = {"tls": rondo.Tls(root_certificates=authority)}
    small, x = rondo_pb2.ForwardRequest(model="lstm"), np.ones((500, 3), "f")
    fill(small, x=x[:, None])
    with (
        within(512, models, *flags, **access) as (server, client),
        client.stream("lstm") as stream,
        connect(server.address, authority) as channel,
        ThreadPoolExecutor() as pool,
    ):
        stream.open(1)
        uploads = FORWARD, large_request(30), 30, connections, authority
        flood = pool.submit(send_at_once, server.address, *uploads)
        for _ in iter(flood.done, True):
            stream.feed(1, x)
            channel.unary_unary(FORWARD)(small.SerializeToString())
            with connect(server.address, authority) as new:
                new.unary_unary(FORWARD)(small.SerializeToString())
        assert stream.resumptions == 0
        for call in flood.result():
            assert call.code() == StatusCode.NOT_FOUND or "retry later" in call.details()
        assert await_room(server, large_request(30), authority) == StatusCode.NOT_FOUND


@pytest.mark.little_memory
def test_models_that_do_not_fit_together_are_refused(models):
    save_model(models.parent, "large", torch.nn.LSTM(1500, 1500))
    with within(512, models, "--max-memory-bytes=512MiB") as (_, client):
        for index in range(8):
            (models / f"large{index}.safetensors").hardlink_to(models.parent / "large.safetensors")
        client.reload()
        refusals = [info.refusal for name, info in client.models().items() if "large" in name]
    assert "" in refusals
    assert sum("memory" in refusal for refusal in refusals) >= 4


def test_a_model_that_found_no_memory_is_served_once_there_is_some(models):
    for name in ("first", "second"):
        save_model(models, name, torch.nn.LSTM(1000, 1000))
    flags = "--devices=cpu", "--poll-seconds=0.01", "--max-device-bytes=100MiB"
    with Server(models, *flags) as server, rondo.Client(server.address) as client:
        assert "memory" in client.models()["second"].refusal
        (models / "first.safetensors").unlink()
        wait_until(lambda: not client.models()["second"].refusal)
        assert client.forward("second", np.ones((1, 1, 1000), "f")).y.any()


@pytest.mark.little_memory
def test_a_tiny_file_cannot_ask_for_gigabytes(models):
    one = numpy_helper.from_array(np.ones(1, "f"))
    nodes = [
        helper.make_node("ConstantOfShape", ["shape"], ["ones"], value=one),
        helper.make_node("CumSum", ["ones", "axis"], ["sums"]),
        helper.make_node("Mul", ["sums", "x"], ["all"]),
        helper.make_node("ReduceMax", ["all"], ["y"], keepdims=0),
    ]
    weights = {"shape": [30_000, 30_000], "axis": 0}
    with within(300, models, "--max-device-bytes=256MiB") as (_, client):
        save_graph(models, "huge", nodes, {"x": [1]}, {"y": []}, weights)
        client.reload()
        with pytest.raises(rondo.RondoError, match="--max-device-bytes"):
            client.infer("huge", {"x": np.ones(1, "f")})


def test_a_small_request_cannot_make_a_graph_take_gigabytes(models):
    nodes = [
        helper.make_node("Transpose", ["x"], ["keys"]),
        helper.make_node("MatMul", ["x", "keys"], ["scores"]),
        helper.make_node("Softmax", ["scores"], ["weights"]),
        helper.make_node("MatMul", ["weights", "x"], ["y"]),
    ]
    save_graph(models, "attention", nodes, {"x": ["n", 1]}, {"y": ["n", 1]})
    with within(300, models, "--max-device-bytes=256MiB") as (_, client):
        with pytest.raises(rondo.RondoError, match="--max-device-bytes"):
            client.infer("attention", {"x": np.ones((28_000, 1), "f")})
        assert np.allclose(client.infer("attention", {"x": np.ones((1000, 1), "f")})["y"], 1)


def test_a_request_with_no_steps_cannot_have_a_graph_compiled_for_any_width(models):
    nodes = [helper.make_node("Tanh", ["x"], ["y"])]
    save_graph(models, "tanh", nodes, {"x": [1, "n"]}, {"y": [1, "n"]}, config={"overlap": 1})
    with within(100, models) as (_, client):
        with pytest.raises(rondo.RondoError, match="only with steps"):
            client.forward("tanh", np.zeros((0, 7, 1 << 24), "f"))
        assert client.forward("tanh", np.zeros((0, 7, 5), "f")).y.shape[:2] == (0, 7)


def test_half_an_hour_of_audio_is_refused_before_it_takes_gigabytes(models, data):
    shutil.copy(data / "corpus/pyannote_seg3.onnx", models)
    with within(1024, models, "--max-device-bytes=256MiB") as (_, client):
        (port,) = client.model("pyannote_seg3").inputs
        with pytest.raises(rondo.RondoError, match="--max-device-bytes"):
            client.infer("pyannote_seg3", {port.name: np.zeros((1, 1, 1800 * 16_000), "f")})
