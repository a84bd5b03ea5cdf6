"""Triton's unmodified client of HTTP. `./dev perf-analyzer-test` installs what it needs."""

import os

import numpy as np
import pytest
from harness import HTTP, Server
from inference import assert_same, infer
from tritonclient.utils import InferenceServerException

if not os.environ.get("RONDO_REQUIRE_TRITON_HTTP"):
    pytest.skip("./dev perf-analyzer-test runs it", allow_module_level=True)

import tritonclient.http as triton
from tritonclient.utils import shared_memory

X = np.random.default_rng(0).standard_normal((5000, 1, 3), np.float32)


@pytest.fixture(scope="module")
def server(small_models):
    with Server(small_models, "--devices=cpu", "--allow-shared-memory", HTTP) as running:
        yield running


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.http_address, concurrency=4) as connected:
        yield connected


@pytest.fixture(scope="module")
def want(server):
    return infer(server, "lstm", {"x": X})["y"]


def input_of(x, binary=True):
    return [triton.InferInput("x", x.shape, "FP32").set_data_from_numpy(x, binary)]


def test_it_reads_the_descriptions(client):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready("lstm", "1")
    assert not client.is_model_ready("other")
    assert client.get_server_metadata()["name"] == "rondo"
    assert client.get_model_metadata("lstm")["inputs"][0]["shape"] == [-1, -1, 3]
    assert client.get_model_config("lstm")["max_batch_size"] == 0
    assert [model["name"] for model in client.get_model_repository_index()] == ["lstm", "words"]
    assert len(client.get_inference_statistics()["model_stats"]) == 2
    assert client.get_cuda_shared_memory_status() == []
    client.unregister_cuda_shared_memory()


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_it_infers(client, want, binary, compression):
    result = client.infer(
        "lstm",
        input_of(X, binary),
        outputs=[triton.InferRequestedOutput("y", binary)],
        request_compression_algorithm=compression,
        response_compression_algorithm=compression,
    )
    assert_same(result.as_numpy("y"), want)


def test_it_reads_values_that_are_not_finite(client):
    outputs = [triton.InferRequestedOutput("y", binary_data=False)]
    result = client.infer("lstm", input_of(X[:1] * np.nan, binary=False), outputs=outputs)
    assert np.isnan(result.as_numpy("y")).all()


def test_it_runs_sequences_side_by_side(client, want):
    for at in range(3):
        place = {"sequence_start": at == 0, "sequence_end": at == 2}
        calls = [
            client.async_infer("lstm", input_of(X[at : at + 1]), sequence_id=name, **place)
            for name in (1, 2, "three")
        ]
        for call in calls:
            assert_same(call.get_result().as_numpy("y"), want[at : at + 1])


def test_it_gets_errors_with_their_causes(client):
    for call, cause in (
        (lambda: client.infer("other", input_of(X)), 'no model "other"'),
        (lambda: client.infer("lstm", input_of(X), priority=1), "priority"),
        (lambda: client.load_model("lstm"), "follows its folder"),
    ):
        with pytest.raises(InferenceServerException, match=cause):
            call()


def test_it_passes_tensors_in_shared_memory(client, want):
    key, size = f"/rondo-http-{os.getpid()}", X.nbytes + want.nbytes
    memory = shared_memory.create_shared_memory_region("both", key, size)
    try:
        shared_memory.set_shared_memory_region(memory, [X])
        client.register_system_shared_memory("both", key, size)
        status = {"name": "both", "key": key, "offset": 0, "byte_size": size}
        assert client.get_system_shared_memory_status() == [status]
        x = triton.InferInput("x", X.shape, "FP32").set_shared_memory("both", X.nbytes)
        y = triton.InferRequestedOutput("y")
        y.set_shared_memory("both", want.nbytes, X.nbytes)
        shape = client.infer("lstm", [x], outputs=[y]).get_output("y")["shape"]
        got = shared_memory.get_contents_as_numpy(memory, np.float32, shape, X.nbytes).copy()
        assert_same(got, want)
        client.unregister_system_shared_memory("both")
        assert client.get_system_shared_memory_status() == []
    finally:
        shared_memory.destroy_shared_memory_region(memory)
