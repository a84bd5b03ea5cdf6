"""Clients of HTTP that send too much, are slow or leave, and a server that stops."""

import gzip
import json
import select
import shutil
import socket
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from endless import save_endless_graph, sequence_in_use
from harness import HTTP, Server, save_model, wait_until
from web import (
    BINARY,
    PING,
    Reply,
    WebSocket,
    call,
    connect,
    frame_of,
    head_of,
    infer,
    request_of,
    send,
    tensor,
    upgrade_headers,
)

X = {"x": np.ones((2, 1, 3), np.float32)}
INFER = "/v2/models/lstm/infer"
MIB = 1 << 20


def send_binary(connection, model, x):
    inputs = [tensor("x", x, parameters={"binary_data_size": x.nbytes})]
    text = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}}).encode()
    headers = {"Inference-Header-Content-Length": len(text)}
    send(connection, f"/v2/models/{model}/infer", text + x.tobytes(), headers)


@pytest.fixture(scope="module")
def server(small_models):
    flags = ["--max-message-bytes=4MiB", "--max-queue-bytes=32MiB", "--max-steps=1000"]
    with Server(small_models, "--devices=cpu", HTTP, *flags, "--keepalive-seconds=600") as running:
        yield running


def test_what_is_too_large_is_refused_however_it_comes(server):
    large, limit = bytes(4 * MIB + 1), "--max-message-bytes"
    call(server, INFER, large).assert_error(413, limit)
    call(server, INFER, gzip.compress(large), {"Content-Encoding": "gzip"}).assert_error(413, limit)
    call(server, "/v2/repository/index", bytes(MIB)).assert_error(413, "65536 bytes")
    infer(server, "lstm", {"x": np.ones((1001, 1, 3))}).assert_error(413, "--max-steps")
    for sent in [
        head_of("POST", INFER, {"Content-Length": 2**63, "Expect": "100-continue"}),
        head_of("POST", INFER, {"Transfer-Encoding": "chunked"}) + b"ffffffff\r\n" + large,
    ]:
        with connect(server) as connection:
            connection.sendall(sent)
            Reply(connection).assert_error(413, limit)
    with WebSocket(server, "lstm") as live:
        live.open()
        live.connection.sendall(frame_of(BINARY, large))
        live.assert_error("RESOURCE_EXHAUSTED", limit)


@pytest.mark.parametrize(
    ("sent", "status", "cause"),
    [
        (b"GET / HTTP/1.1\r\n" + b"a:\r\n" * 200, 431, "128 lines"),
        (head_of("POST", INFER, {"Transfer-Encoding": "gzip"}), 400, "there is chunked"),
        (head_of("POST", INFER, {"Transfer-Encoding": "chunked, identity"}), 400, "chunked"),
    ],
    ids=["lines", "gzip", "identity"],
)
def test_a_head_that_is_costly_or_unclear_ends_its_connection(server, sent, status, cause):
    with connect(server) as connection:
        connection.sendall(sent)
        Reply(connection).assert_error(status, cause)
        assert connection.recv(1) == b""


def test_what_is_repeated_or_parsed_at_once_is_short(server):
    call(server, INFER, request_of(X) | {"id": "a" * 4097}).assert_error(400, '"id"')
    with WebSocket(server, "lstm") as live:
        live.open()
        live.say("token", token="a" * 4096)
        live.assert_error("RESOURCE_EXHAUSTED", "4096 bytes")
    with WebSocket(server, "lstm") as live:
        for _ in range(2):
            live.say("token", token="a")
        live.assert_error("INVALID_ARGUMENT", "one token")


@pytest.mark.little_memory
def test_unfinished_uploads_share_one_bound_and_hold_up_nobody(server):
    before, count, size = server.memory("VmRSS"), 48, 4 * MIB
    with ExitStack() as stack:
        uploads = [stack.enter_context(connect(server)) for _ in range(count)]
        for connection in uploads:
            connection.sendall(head_of("POST", INFER, {"Content-Length": size}) + bytes(size - 1))
        wait_until(lambda: len(select.select(uploads, [], [], 0)[0]) >= count - 16)
        assert infer(server, "lstm", X).status == 200
        for connection in select.select(uploads, [], [], 0)[0]:
            Reply(connection).assert_error(429, "--max-queue-bytes")
        assert server.memory("VmRSS") - before < count * size / 2


def test_a_client_that_never_reads_is_not_read_either(server):
    chunk = frame_of(BINARY, np.ones((1000, 3), np.float32).tobytes())
    with WebSocket(server, "lstm") as live:
        live.open()
        sent = 0
        while select.select([], [live.connection], [], 0.3)[1]:
            live.connection.sendall(chunk)
            sent += 1
            assert sent < 5000
        assert infer(server, "lstm", X).status == 200
        for count in range(1, sent + 1):
            assert live.receive()["position"] == 1000 * count


def test_slow_and_silent_clients_are_told_and_dropped(small_models):
    flags = ["--devices=cpu", HTTP, "--keepalive-seconds=1"]
    with Server(small_models, *flags) as server, ExitStack() as stack:
        with server.stopped():  # So that it finds each one's bytes as soon as the connection.
            silent, in_head, in_body, upgrading = (
                stack.enter_context(connect(server)) for _ in range(4)
            )
            in_head.sendall(b"POST /v2/models/lstm/infer HTTP/1.1\r\nCookie: ")
            in_body.sendall(head_of("POST", INFER, {"Content-Length": 10**6}))
            send(upgrading, "/v1/models/lstm/stream", headers=upgrade_headers())
        for connection in (in_head, in_body):
            while not select.select([connection], [], [], 0.05)[0]:
                connection.sendall(b"a")
            Reply(connection).assert_error(408, "--keepalive-seconds")
        assert silent.recv(1) == b""
        with upgrading.makefile("rb") as file:
            head, frames = file.read().split(b"\r\n\r\n")
        assert (head.split()[1], frames) == (b"101", bytes([0x80 | PING, 0]))
        wait_until(lambda: server.metric("rondo_streams") == 0)


def test_a_client_that_leaves_cancels_its_job(tmp_path):
    save_model(tmp_path, "slow", torch.nn.LSTM(1, 48, 64))
    x = np.zeros((500_000, 1, 1), np.float32)
    with Server(tmp_path, "--devices=cpu", "--cpu-threads=1", HTTP) as server:
        with connect(server) as connection:
            send_binary(connection, "slow", x)
        wait_until(lambda: server.metric("rondo_request_errors_total", code="CANCELLED") == 1)
        with WebSocket(server, "slow") as live:
            live.open()
            live.feed(x)
        wait_until(lambda: server.metric("rondo_request_errors_total", code="CANCELLED") == 2)
        assert server.metric("rondo_chunks_total") == 0
        wait_until(lambda: server.metric("rondo_slots_used") == 0)


def test_a_server_that_stops_finishes_its_requests_and_sequences(small_models, tmp_path):
    def is_refused():
        try:
            connect(server).close()
        except (ConnectionRefusedError, ConnectionResetError):
            return True
        return False

    body = json.dumps(request_of(X)).encode()
    flags = ["--devices=cpu", HTTP, "--drain-seconds=600", "--keepalive-seconds=600"]
    save_endless_graph(shutil.copytree(small_models, tmp_path, dirs_exist_ok=True), state=True)
    with Server(tmp_path, *flags) as server, connect(server) as idle, connect(server) as slow:
        send(idle, INFER, body)
        want = Reply(idle).body
        slow.sendall(
            head_of("POST", INFER, {"Content-Length": len(body), "Expect": "100-continue"})
        )
        assert slow.recv(12, socket.MSG_PEEK) == b"HTTP/1.1 100"
        assert infer(server, "lstm", X, sequence_id=1, sequence_start=True).status == 200
        with sequence_in_use(server):
            server.process.terminate()
            wait_until(lambda: call(server, "/v2/health/ready").status == 503)
            assert infer(server, "lstm", X, sequence_id=1).status == 200
            refused = infer(server, "lstm", X, sequence_id=2, sequence_start=True)
            refused.assert_error(503, "stopping")
            assert infer(server, "lstm", X, sequence_id=1, sequence_end=True).status == 200
        wait_until(is_refused)
        assert idle.recv(1) == b""
        slow.sendall(body)
        assert Reply(slow).body == want
        assert server.wait() == 0
