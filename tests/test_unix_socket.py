"""A server on a Unix socket, alone or beside a port."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pytest
from harness import FREE_PORTS, PROGRAMS, RefusedError, Server, certify, run
from inference import infer
from test_memory import FORWARD, large_request, send_at_once, within

import rondo

X = np.random.default_rng(0).normal(size=(4, 1, 3)).astype(np.float32)


@pytest.fixture
def path(socket_path):
    return socket_path


def listening(models, path, *flags):
    return Server(models, "--devices=cpu", f"--listen=unix:{path}", *flags)


def refusal(models, address):
    flags = [f"--models={models}", "--devices=cpu", *FREE_PORTS, f"--listen={address}"]
    done = run(PROGRAMS / "rondo-server", *flags)
    assert done.returncode != 0
    return done.stderr


def test_every_client_gets_the_same_answer_on_the_socket_as_on_the_port(small_models, path):
    with Server(small_models, "--devices=cpu", f"--listen=127.0.0.1:0,unix:{path}") as server:
        want = server.call("forward", "lstm", {"x": X})["y"].numpy()
        for server.address in (f"unix:{path}", f"unix://{path}"):
            assert np.array_equal(server.call("forward", "lstm", {"x": X})["y"], want)
            assert np.allclose(server.call("stream", "lstm", {"x": X})["y"], want, atol=1e-6)
            assert np.array_equal(infer(server, "lstm", {"x": X})["y"], want)
            with rondo.Client(server.address) as client:
                assert np.array_equal(client.forward("lstm", X).y, want)
    assert not path.exists()


def test_tokens_tls_and_limits_hold_on_the_socket(small_models, path, tmp_path):
    certificate, key = certify(tmp_path, "localhost")
    token = "t" * 16
    (tmp_path / "tokens").write_text(f"own infer {token}\n")
    flags = [f"--tls-certificate={certificate}", f"--tls-key={key}", f"--tokens={tmp_path}/tokens"]
    with listening(small_models, path, *flags, "--max-message-bytes=4KiB") as server:
        with pytest.raises(RefusedError, match="token"):
            server.rondo("models", f"--tls-ca={certificate}")
        tls = rondo.Tls(root_certificates=certificate)
        with rondo.Client(server.address, token=token, tls=tls) as client:
            assert client.forward("lstm", X).y.any()
            with pytest.raises(rondo.RondoError, match="max-message-bytes"):
                client.forward("lstm", X.repeat(1000, 0))


@pytest.mark.parametrize("end", [Server.terminate, Server.kill])
def test_a_stream_resumes_on_the_next_server_of_that_path(small_models, path, end):
    with (
        listening(small_models, path) as first,
        rondo.Client(first.address) as client,
        client.stream("lstm") as stream,
    ):
        want = client.forward("lstm", X).y[:, 0]
        stream.open(1)
        stream.feed(1, X[:2, 0])
        end(first)
        assert path.is_socket() == (end is Server.kill)
        with listening(small_models, path):
            assert np.allclose(stream.feed(1, X[2:, 0]), want[2:], atol=1e-6)
            stream.end()


def test_a_live_socket_is_left_alone(small_models, path):
    with listening(small_models, path) as server:
        assert "another program listens there" in refusal(small_models, server.address)
        assert "lstm" in server.models()


def test_another_kind_of_file_is_left_alone(small_models, path):
    stale = path.with_name("stale")
    with socket.socket(socket.AF_UNIX) as bound:
        bound.bind(str(stale))
    for make in (Path.touch, os.mkfifo, lambda link: link.symlink_to(stale)):
        make(path)
        before = path.lstat()
        assert "another kind of file" in refusal(small_models, f"unix:{path}")
        assert path.lstat().st_mode == before.st_mode
        path.unlink()


def test_a_bad_address_is_refused_with_its_cause(small_models, path):
    for address, cause in (
        ("unix:", "needs a path"),
        (f"unix:{path}%20", "without %"),
        (f"unix:{path}{'x' * 100}", "107 bytes at most"),
        (f"unix:{path}/below", "folder needs to exist"),
        (f"unix:{path},unix:{path}2", "one unix:PATH at most"),
        (f"unix:{path},", "HOST:PORT or unix:PATH"),
    ):
        assert cause in refusal(small_models, address)


def test_a_flood_of_uploads_is_held_against_its_own_connections(small_models, path):
    flags = [f"--listen=unix:{path}", "--max-memory-bytes=512MiB"]
    with within(512, small_models, *flags) as (server, client), ThreadPoolExecutor() as pool:
        flood = pool.submit(send_at_once, server.address, FORWARD, large_request(30), 30, 10)
        for _ in iter(flood.done, True):
            client.forward("lstm", X)
        for call in flood.result():
            assert call.code() == grpc.StatusCode.NOT_FOUND or "retry later" in call.details()
