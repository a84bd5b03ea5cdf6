"""The server as an operator meets it: start-up, health, reflection, metrics, logs and SIGTERM."""

import base64
import json
import shutil
import struct
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import torch
from endless import FOR_EVER, save_endless_graph
from harness import (
    FREE_PORTS,
    NOT_SERVING,
    PROGRAMS,
    ROOT,
    SERVING,
    RefusedError,
    Server,
    run,
    save_model,
    wait_until,
)

import rondo


def test_grpcurl_lists_and_calls_the_services(server, tool):
    def grpcurl(*arguments, body=None):
        data = [] if body is None else ["-d", json.dumps(body)]
        done = run(tool("grpcurl"), "-plaintext", *data, server.address, *arguments)
        return done.stdout + done.stderr

    assert {"rondo.v1.RondoService", "grpc.health.v1.Health"} <= set(grpcurl("list").split())
    for service in ("", "rondo.v1.RondoService", "inference.GRPCInferenceService"):
        health = grpcurl("grpc.health.v1.Health/Check", body={"service": service})
        assert json.loads(health) == {"status": "SERVING"}
    assert '"name": "lstm"' in grpcurl("rondo.v1.RondoService/ListModels")

    def forward(**changes):
        data = base64.b64encode(struct.pack("<3f", 1, 2, 3)).decode()
        x = {"type": "DATA_TYPE_F32", "shape": [1, 1, 3], "data": data, **changes}
        return grpcurl("rondo.v1.RondoService/Forward", body={"model": "lstm", "x": x})

    y = server.call("forward", "lstm", {"x": [[[1.0, 2.0, 3.0]]]})["y"]
    assert base64.b64decode(json.loads(forward())["y"]["data"]) == y.numpy().tobytes()
    assert "x has 12 bytes; f32 of shape [2, 1, 3] needs 24" in forward(shape=[2, 1, 3])
    assert "overflows" in forward(shape=[2**62, 2**62, 3])
    assert "x has type 0" in forward(type=0)


def test_promtool_finds_the_metrics_clean(server, tool):
    with pytest.raises(RefusedError):
        server.call("forward", "lstm", {"x": torch.zeros(1)})
    checked = run(tool("promtool"), "check", "metrics", input=server.metrics_page())
    assert (checked.returncode, checked.stdout + checked.stderr) == (0, "")


def test_metrics_count_replies_batches_errors_and_memory(small_models):
    with Server(small_models, "--devices=cpu") as server:
        server.call("forward", "lstm", {"x": torch.zeros(4, 3, 3)})
        for model in ("lstm", 'invented"} 1'):
            with pytest.raises(RefusedError):
                server.call("backward", model, {"x": torch.zeros(1)})
        for part in ("request", "queue", "compute"):
            name = f"rondo_{part}_duration_seconds"
            assert server.metric(f"{name}_count", model="lstm", method="Forward") == 1
            assert server.metric(f"{name}_sum", model="lstm") > 0
        assert server.metric("rondo_batch_size_sum", model="lstm", device="cpu") == 3
        errors = "rondo_request_errors_total"
        assert server.metric(errors, model="lstm", method="Backward", code="INVALID_ARGUMENT") == 1
        assert server.metric(errors, model="", code="NOT_FOUND") == 1
        assert server.metric("rondo_device_memory_used_bytes", device="cpu") > 0
        assert "invented" not in server.metrics_page()


def test_a_models_metrics_go_once_nothing_uses_it(tmp_path):
    for name in ("gone", "streamed", "replaced"):
        save_model(tmp_path, name, torch.nn.GRU(3, 5))
    with Server(tmp_path, "--devices=cpu") as server, rondo.Client(server.address) as client:
        for name in client.models():
            client.forward(name, torch.zeros(1, 1, 3))
            with pytest.raises(rondo.RondoError):
                client.forward(name, torch.zeros(1))
        with client.stream("streamed") as stream:
            stream.open(1)
            for name in ("gone", "streamed"):
                (tmp_path / f"{name}.safetensors").unlink()
            save_model(tmp_path, "replaced", torch.nn.GRU(3, 5))
            client.reload()
            wait_until(lambda: "gone" not in server.metrics_page())
            stream.feed(1, torch.zeros(1, 3))
            assert server.metric("rondo_chunks_total", model="streamed") == 1
        wait_until(lambda: "streamed" not in server.metrics_page())
        assert server.metric("rondo_request_errors_total", model="replaced") == 1
        assert server.metric("rondo_batch_size_count", model="replaced") == 1


def test_json_logs_are_one_object_a_line_whatever_a_client_sends(small_models):
    with Server(small_models, "--log-format=json", "--log-level=debug") as server:
        with pytest.raises(RefusedError):
            server.call("backward", 'a"\n{"level":"critical"}', {"x": torch.zeros(1)})
        entries = [json.loads(line) for line in server.log.splitlines()]
    assert all(entry.keys() == {"time", "level", "message"} for entry in entries)
    assert entries[-1]["level"] == "debug"


@pytest.fixture
def begin_call():
    """Gives a call once the server has begun it."""

    def begin(server, model, inputs):
        call = pool.submit(server.call, "forward", model, inputs)
        wait_until(lambda: server.metric("rondo_batch_size_count") == 1)
        return call

    with ThreadPoolExecutor() as pool:
        yield begin


def test_sigterm_turns_health_off_and_finishes_running_calls(tmp_path, begin_call):
    save_model(tmp_path, "slow", torch.nn.LSTM(1, 256))
    with Server(tmp_path, "--devices=cpu", "--drain-seconds=3600") as server:
        with grpc.insecure_channel(server.address) as channel:
            health = channel.unary_stream("/grpc.health.v1.Health/Watch")(b"")
            assert next(health) == SERVING
            call = begin_call(server, "slow", {"x": torch.zeros(50_000, 1, 1)})
            server.process.terminate()
            assert next(health) == NOT_SERVING
        assert call.result()["y"].shape == (50_000, 1, 256)


def test_a_health_watch_does_not_hold_up_the_drain(small_models):
    with Server(small_models, "--devices=cpu", "--drain-seconds=3600") as server:
        channel = grpc.insecure_channel(server.address)
        health = channel.unary_stream("/grpc.health.v1.Health/Watch")(b"")
        assert next(health) == SERVING
    assert next(health) == NOT_SERVING
    channel.close()


def test_draining_gives_up_after_its_time(tmp_path, begin_call):
    save_endless_graph(tmp_path)
    with Server(tmp_path, "--devices=cpu", "--drain-seconds=0") as server:
        call = begin_call(server, "endless", FOR_EVER)
    assert isinstance(call.exception(), RefusedError)


def test_a_taken_port_is_an_error(server, small_models):
    metrics = server.metrics_url.split("/")[2]
    for flag, address in (("--listen", server.address), ("--metrics-listen", metrics)):
        done = run(PROGRAMS / "rondo-server", "--models", small_models, *FREE_PORTS, flag, address)
        assert done.returncode == 1
        assert f"the port is taken, or that is no address of this host ({flag})" in done.stderr


@pytest.mark.parametrize(
    ("flag", "cause"),
    [("--models=/no/such/folder", "/no/such/folder"), ("--listen=50051", "HOST:PORT")],
)
def test_a_bad_flag_is_an_error(small_models, flag, cause):
    done = run(PROGRAMS / "rondo-server", "--models", small_models, *FREE_PORTS, flag)
    assert done.returncode != 0
    assert cause in done.stderr


def test_without_a_gpu_auto_says_why_and_cuda_fails(small_models, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with Server(small_models) as server:
        assert "not using a GPU: " in server.log
        assert server.models()["lstm"]["placements"][0]["device"] == "cpu"
    done = run(PROGRAMS / "rondo-server", "--models", small_models, *FREE_PORTS, "--devices=cuda")
    assert done.returncode == 1
    assert "NVIDIA driver" in done.stderr or "cpu variant" in done.stderr


def test_the_programs_run_from_another_folder_with_no_environment(tmp_path):
    if not (PROGRAMS / "../lib").is_dir():
        pytest.skip("these programs are not packed")
    for part in ("bin", "lib"):
        shutil.copytree(
            PROGRAMS.parent / part, tmp_path / part, ignore=shutil.ignore_patterns("libcu[db]*")
        )
    for program in ("rondo", "rondo-server"):
        assert run(tmp_path / "bin" / program, "--version", env={}).stdout.startswith(program)
        for line in run("ldd", tmp_path / "bin" / program).stdout.splitlines():
            assert "=>" not in line or any(p in line for p in (str(tmp_path), " /lib", " /usr/lib"))


def test_doctor_reports_the_variant_and_the_server(server):
    report = server.rondo("doctor").stdout
    assert "fits this machine" in report
    assert "2 models served, 0 refused" in report


def test_a_command_without_a_server_names_the_address(small_models):
    with Server(small_models, "--devices=cpu") as server:
        pass
    for command in ("models", "doctor"):
        with pytest.raises(RefusedError, match=f'no answer from the server at "{server.address}"'):
            server.rondo(command)


@pytest.mark.parametrize("method", ["Forward", "Backward", "Stream"])
def test_bench_sends_every_message_that_falls_due(server, method):
    def count():
        if method == "Stream":
            return server.metric("rondo_chunks_total", model="words") * 4 / 7
        return server.metric("rondo_request_duration_seconds_count", model="words", method=method)

    before = count()
    load = ["--sequences=7", "--batch=2", "--interval-ms=20", "--seconds=0.2"]
    report = server.bench("words", f"--method={method.lower()}", *load)
    assert "40 of 40 messages answered" in report
    assert count() - before == pytest.approx(40)
    with pytest.raises(RefusedError, match='no model "other"'):
        server.bench("other")


def test_the_demo_predicts_its_gestures():
    done = run(sys.executable, ROOT / "examples/gestures/demo.py", "--programs", PROGRAMS)
    assert done.returncode == 0, done.stderr
    for expected in ("predicted circle", "predicted shake", "predicted lift", "(203 calls)"):
        assert expected in done.stdout
