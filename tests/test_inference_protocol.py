"""The Open Inference Protocol, through Triton's unmodified client and perf_analyzer."""

import json
import os
import queue
import re
import shutil
import time

import grpc
import numpy as np
import pytest
import torch
import tritonclient.grpc as triton
from endless import save_endless_graph, sequence_in_use
from harness import HTTP, Server, run, save_model, wait_until
from inference import assert_same, infer, inputs_of, outputs_of
from onnx import helper
from onnx_files import save_graph
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException

X = np.random.default_rng(0).normal(size=(12, 1, 3)).astype(np.float32)


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.address) as connected:
        yield connected


@pytest.fixture(scope="module")
def want(server):
    return {name: t.numpy() for name, t in server.call("forward", "lstm", {"x": X}).items()}


def step(server, sequence, at, *, end=False, model="lstm"):
    place = {"sequence_id": sequence, "sequence_start": at == 0, "sequence_end": end}
    return infer(server, model, {"x": X[at : at + 1]}, **place)


def test_the_server_and_its_models_describe_themselves(client):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready("lstm", "1")
    assert not client.is_model_ready("lstm", "2")
    assert not client.is_model_ready("other")
    assert "sequence" in client.get_server_metadata().extensions
    assert "system_shared_memory" not in client.get_server_metadata().extensions
    metadata, config = client.get_model_metadata("words"), client.get_model_config("words").config
    assert [(i.name, i.datatype, i.shape) for i in metadata.inputs] == [("x", "INT64", [-1, -1])]
    assert [(o.name, o.dims) for o in config.output] == [("y", [-1, -1, 5]), ("hn", [1, -1, 5])]
    assert config.input[0].data_type == triton.model_config_pb2.TYPE_INT64
    index = client.get_model_repository_index().models
    assert [(m.name, m.state) for m in index] == [("lstm", "READY"), ("words", "READY")]


def test_a_call_gives_forwards_answer_and_is_counted(server, client, want):
    before = client.get_inference_statistics("lstm").model_stats[0].inference_stats
    for name, got in infer(server, "lstm", {"x": X}).items():
        assert_same(got, want[name])
    wanted = [triton.InferRequestedOutput("cn")]
    result = client.infer("lstm", inputs_of({"x": X}), "1", wanted, request_id="mine")
    assert (list(outputs_of(result)), result.get_response().id) == (["cn"], "mine")
    with pytest.raises(InferenceServerException):
        infer(server, "lstm", {"x": X[0]})
    after = client.get_inference_statistics("lstm").model_stats[0].inference_stats
    assert (after.success.count - before.success.count, after.fail.count - before.fail.count) == (
        2,
        1,
    )
    assert after.success.ns > after.compute_infer.ns > 0


def test_executions_are_the_batches_of_the_inferences_alone(small_models):
    with (
        Server(small_models, "--devices=cpu") as server,
        triton.InferenceServerClient(server.address) as client,
    ):
        for method in ("forward", "backward", "stream"):
            server.call(method, "lstm", {"x": X})
            infer(server, "lstm", {"x": X})
        (counts,) = client.get_inference_statistics("lstm").model_stats
        assert (counts.inference_count, counts.execution_count) == (3, 3)

        batches, replies = server.metric("rondo_batch_size_count"), queue.Queue()
        for _ in range(100):
            client.async_infer(
                "lstm", inputs_of({"x": X}), lambda result, error: replies.put(error)
            )
        assert [replies.get() for _ in range(100)] == [None] * 100
        (counts,) = client.get_inference_statistics("lstm").model_stats
        assert counts.inference_count == 103
        assert counts.execution_count - 3 == server.metric("rondo_batch_size_count") - batches


def test_an_input_of_one_axis_or_none_may_come_as_triton_shapes_it(server, tmp_path):
    x, lengths = X.repeat(2, 1), np.int32([5, 12])
    want = infer(server, "lstm", {"x": x, "lengths": lengths})["y"]
    assert_same(infer(server, "lstm", {"x": x, "lengths": lengths[:, None]})["y"], want)
    nodes = [helper.make_node("Mul", ["a", "scale"], ["y"])]
    save_graph(tmp_path, "scaled", nodes, {"a": ["batch"], "scale": []}, {"y": ["batch"]})
    a = np.float32([[1], [2], [3]])
    with Server(tmp_path, "--devices=cpu") as graphs:
        for scale in (np.float32([2]), np.float32([[2]])):
            assert infer(graphs, "scaled", {"a": a, "scale": scale})["y"].tolist() == [2, 4, 6]
        for wrong in ({"a": a.T, "scale": a[0]}, {"a": a, "scale": a}):
            with pytest.raises(InferenceServerException, match="needs f32"):
                infer(graphs, "scaled", wrong)


def test_typed_contents_work_like_raw_ones(server, want):
    request = service_pb2.ModelInferRequest(model_name="lstm")
    request.inputs.add(name="x", datatype="FP32", shape=X.shape).contents.fp32_contents.extend(
        X.flat
    )
    request.inputs.add(name="lengths", datatype="INT32", shape=[1]).contents.int_contents.append(5)
    with grpc.insecure_channel(server.address) as channel:
        call = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer
        y = triton.InferResult(call(request)).as_numpy("y")
        request.inputs[0].contents.fp32_contents.pop()
        with pytest.raises(grpc.RpcError, match="has 140 bytes"):
            call(request)
    assert_same(y[:5], want["y"][:5])
    assert not y[5:].any()


def test_sequences_outlive_their_calls_and_keep_apart(server, want):
    for at in range(len(X)):
        for sequence in (7, "7", 2**63 - 1):
            got = step(server, sequence, at, end=at == len(X) - 1)
            assert_same(got["y"], want["y"][at : at + 1])
        with pytest.raises(InferenceServerException, match="x has shape"):
            infer(server, "lstm", {"x": X[0]}, sequence_id=9, sequence_start=True)
    assert_same(got["cn"], want["cn"])
    assert server.metric("rondo_slots_used") == 0
    with pytest.raises(InferenceServerException, match="sequence 7 is not open"):
        step(server, 7, 1)


def test_a_server_that_stops_lets_its_sequences_end_and_starts_none(small_models, tmp_path, want):
    save_endless_graph(shutil.copytree(small_models, tmp_path, dirs_exist_ok=True), state=True)
    with (
        Server(tmp_path, "--devices=cpu", "--drain-seconds=3600") as server,
        triton.InferenceServerClient(server.address) as client,
    ):
        step(server, "abandoned", 0)
        step(server, 7, 0)
        with sequence_in_use(server):
            server.process.terminate()
            wait_until(lambda: not client.is_server_ready())
            for at in range(1, len(X)):
                with pytest.raises(InferenceServerException, match=r"UNAVAILABLE.*is stopping"):
                    step(server, 8, 0)
                last_used = time.monotonic()
                assert_same(step(server, 7, at, end=at == len(X) - 1)["y"], want["y"][at : at + 1])
        assert server.wait() == 0
        assert time.monotonic() - last_used >= 2  # The other might only have paused for so long.


def test_a_stream_keeps_each_sequences_order_and_survives_errors(server, client, want):
    replies = queue.Queue()
    client.start_stream(lambda result, error: replies.put(result or error))
    for at in range(len(X)):
        for sequence in range(1, 41):
            place = {
                "sequence_id": sequence,
                "sequence_start": at == 0,
                "request_id": str(sequence),
            }
            client.async_stream_infer("lstm", inputs_of({"x": X[at : at + 1]}), **place)
        client.async_stream_infer("other", inputs_of({"x": X}))
    client.stop_stream()
    got = [replies.get_nowait() for _ in range(41 * len(X))]
    assert sum('no model "other"' in str(reply) for reply in got) == len(X)
    for sequence in range(1, 41):
        results = (r for r in got if isinstance(r, triton.InferResult))
        own = [r.as_numpy("y") for r in results if r.get_response().id == str(sequence)]
        assert_same(np.concatenate(own), want["y"])
        step(server, sequence, 1, end=True)


def test_a_sequence_keeps_its_version_until_it_expires(small_models, tmp_path, want):
    shutil.copy(small_models / "lstm.safetensors", tmp_path)
    with Server(tmp_path, "--devices=cpu", "--max-sequences=1") as server:
        step(server, 1, 0)
        save_model(tmp_path, "lstm", torch.nn.LSTM(3, 5, 2))
        server.rondo("reload")
        assert_same(step(server, 1, 1)["y"], want["y"][1:2])
        with pytest.raises(InferenceServerException, match="--max-sequences"):
            step(server, 2, 0)
    with Server(tmp_path, "--devices=cpu", "--idle-seconds=0.01") as server:
        step(server, 1, 0)
        wait_until(lambda: server.metric("rondo_sequences_expired_total") == 1)
        with pytest.raises(InferenceServerException, match="expired"):
            step(server, 1, 1)
        assert server.metric("rondo_slots_used") == 0


def test_an_imports_paired_state_is_held_natively(data, tmp_path):
    shutil.copy(data / "onnx/exports/emb_lstm_lm.legacy.onnx", tmp_path / "lm.onnx")
    pairs = [{"input": "h0", "output": "out1"}, {"input": "c0", "output": "out2"}]
    (tmp_path / "lm.json").write_text(json.dumps({"state": pairs}))
    ids = np.int64([[3, 60, 7, 7]])
    with Server(tmp_path, "--devices=cpu") as server:
        assert server.models()["lm"]["engine"] == "native"
        whole = infer(server, "lm", {"x": ids})
        infer(server, "lm", {"x": ids[:, :3]}, sequence_id=1, sequence_start=True)
        last = infer(server, "lm", {"x": ids[:, 3:]}, sequence_id=1)
    assert list(whole) == ["out0"]
    assert_same(last["out0"], whole["out0"][:, 3:])


def test_what_is_not_supported_is_refused_by_name(server, client):
    shared = triton.InferInput("x", X.shape, "FP32").set_shared_memory("region", X.nbytes)
    x = inputs_of({"x": X})
    for call, cause in (
        (lambda: client.infer("lstm", [shared]), "allow-shared-memory"),
        (lambda: client.register_system_shared_memory("a", "/a", 8), "allow-shared-memory"),
        (client.get_cuda_shared_memory_status, "CudaSharedMemoryStatus"),
        (lambda: client.load_model("lstm"), "follows its folder"),
        (lambda: client.infer("lstm", x, priority=1), "priority"),
        (
            lambda: client.infer("lstm", x, "", [triton.InferRequestedOutput("y", 2)]),
            "classification",
        ),
        (lambda: client.infer("lstm", x, "", [triton.InferRequestedOutput("z")]), 'no output "z"'),
        (lambda: client.infer("lstm", x, "2"), 'version "2"'),
        (lambda: client.infer("lstm", x + x), "comes twice"),
        (lambda: infer(server, "lstm", {"input": X}), 'no input "input"'),
        (lambda: infer(server, "words", {"x": np.uint8([[1]])}), "has type u8"),
        (lambda: infer(server, "lstm", {"x": np.array([b"a"], object)}), "BYTES"),
        (
            lambda: infer(
                server, "lstm", {"x": X.repeat(2, 1)}, sequence_id=1, sequence_start=True
            ),
            "batch of 1",
        ),
    ):
        with pytest.raises(InferenceServerException, match=cause):
            call()


@pytest.mark.skipif(
    "RONDO_PERF_ANALYZER" not in os.environ, reason="./dev perf-analyzer-test runs it"
)
@pytest.mark.parametrize(
    ("protocol", "mode"),
    [("grpc", mode) for mode in ("--sync", "--async", "--streaming")]
    + [("http", mode) for mode in ("--sync", "--async")],
)
@pytest.mark.parametrize("sequences", [False, True])
@pytest.mark.parametrize("memory", ["none", "system"])
def test_perf_analyzer_measures_a_model(tmp_path, sequences, protocol, mode, memory):
    save_model(tmp_path, "lstm", torch.nn.LSTM(3, 5), {"expectsSequences": sequences})
    flags = ["-i", protocol, "-m", "lstm", "--shape", "x:2,1,3", "--concurrency-range", "4"]
    # Each worker's 100 requests are whole sequences. Otherwise it would end its last one in a call
    # that may overtake the one before, which Triton's protocol keeps in order only in a stream.
    flags += ["--shared-memory", memory, "--sequence-length=20", "--sequence-length-variation=0"]
    with Server(tmp_path, "--devices=cpu", "--allow-shared-memory", HTTP) as server:
        address = server.http_address if protocol == "http" else server.address
        command = [*os.environ["RONDO_PERF_ANALYZER"].splitlines(), "-u", address]
        done = run(*command, *flags, mode, "--request-count", "400", cwd=tmp_path)
        assert done.returncode == 0, done.stdout + done.stderr
        assert "Unable to" not in done.stderr
        assert re.search(r"Successful request count: [1-9]", done.stdout)
        assert server.metric("rondo_request_errors_total") == 0
        assert server.metric("rondo_sequences_opened_total") == 20 * sequences
