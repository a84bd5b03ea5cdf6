"""Clients that freeze, and more of them than the server may have files."""

import resource
import signal
import socket
import sys
from contextlib import ExitStack

import grpc
import pytest
import torch
from deployment import background
from harness import PROGRAMS, SERVING, Server, save_model, wait_until
from safetensors.torch import save_file

import rondo

X = torch.ones(2, 1, 3)


@pytest.mark.parametrize("command", [["forward"], ["stream", "--chunk=500"]], ids=lambda c: c[0])
def test_a_frozen_client_does_not_hold_up_the_exit(tmp_path, command):
    save_model(tmp_path, "wide", torch.nn.GRU(1, 128))
    save_file({"x": torch.zeros(2000, 64, 1)}, tmp_path / "in")
    flags = ["--devices=cpu", "--drain-seconds=3", "--keepalive-seconds=3600"]
    with Server(tmp_path, *flags) as server:
        files = ["-i", "in", "-o", "out", f"--server={server.address}"]
        with background(PROGRAMS / "rondo", *command, "wide", *files, cwd=tmp_path) as client:
            wait_until(lambda: server.metric("rondo_batch_size_count") > 0)
            client.send_signal(signal.SIGSTOP)
            wait_until(lambda: server.metric("rondo_compute_duration_seconds_count") > 0)
            server.terminate(patience=25)  # gRPC by itself would wait for 30 seconds.


def with_file_limit(soft, hard):
    limit = f"resource.setrlimit(resource.RLIMIT_NOFILE, ({soft}, {hard}))"
    code = f"import os, resource, sys; {limit}; os.execv(sys.argv[1], sys.argv[1:])"
    return (sys.executable, "-c", code, PROGRAMS / "rondo-server")


def open_idle_connections(stack, address, count):
    host, port = address.split(":")
    for _ in range(count):
        stack.enter_context(socket.create_connection((host, int(port))))


def test_the_soft_limit_of_files_is_raised(small_models):
    program = with_file_limit(128, 1024)
    with Server(small_models, "--devices=cpu", program=program) as server, ExitStack() as idle:
        assert resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE) == (1024, 1024)
        open_idle_connections(idle, server.address, 200)
        assert server.call("forward", "lstm", {"x": X})["y"].any()


def test_at_the_hard_limit_of_files_only_new_clients_wait(tmp_path):
    save_model(tmp_path, "first", torch.nn.GRU(3, 5))
    flags = ["--devices=cpu", "--poll-seconds=0.01"]
    with (
        ExitStack() as idle,
        Server(tmp_path, *flags, program=with_file_limit(128, 128)) as server,
        rondo.Client(server.address) as client,
    ):
        want = client.forward("first", X).y
        open_idle_connections(idle, server.address, 200)
        wait_until(lambda: "new clients wait" in server.log)
        with grpc.insecure_channel(server.address) as channel:
            check = channel.unary_unary("/grpc.health.v1.Health/Check")
            waiting = check.future(b"", wait_for_ready=True)
            save_model(tmp_path, "second", torch.nn.GRU(3, 5))
            wait_until(lambda: server.metric("rondo_models", state="served") == 2)
            assert client.forward("first", X).y.equal(want)
            assert not waiting.done()
            idle.close()
            assert waiting.result(120) == SERVING
        open_idle_connections(idle, server.address, 200)  # They do not hold up the exit either.
