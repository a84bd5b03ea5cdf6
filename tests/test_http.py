"""The Open Inference Protocol's REST form, and what the page needs."""

import gzip
import json
import re
import shutil
import zlib

import numpy as np
import pytest
import torch
from harness import FREE_PORTS, HTTP, PROGRAMS, ROOT, Server, run
from inference import assert_same
from onnx import helper, save
from safetensors.torch import load_file
from web import Reply, call, connect, head_of, infer, request_of, send, tensor

X = np.random.default_rng(0).standard_normal((6, 1, 3), np.float32)
INFER = "/v2/models/lstm/infer"
ECHOED = ["float32", "float16", "float64", "int64", "int32", "int16", "int8", "uint8", "bool"]


def save_echo(folder, dtype):
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    x, y = (helper.make_tensor_value_info(name, kind, ["n"]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Identity", ["x"], ["y"])], "echo", [x], [y])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    save(model, folder / f"{dtype}.onnx")


@pytest.fixture(scope="module")
def server(small_models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("http")
    shutil.copy(small_models / "lstm.safetensors", folder)
    shutil.copy(small_models / "lstm.safetensors", folder / "a b.safetensors")
    (folder / "broken.safetensors").write_text("no weights")
    for dtype in ECHOED:
        save_echo(folder, dtype)
    with Server(folder, "--devices=cpu", HTTP) as running:
        yield running


@pytest.fixture(scope="module")
def want(small_models):
    lstm = torch.nn.LSTM(3, 5, 2)
    lstm.load_state_dict(load_file(small_models / "lstm.safetensors"))
    return lambda x: lstm(torch.from_numpy(x))[0].detach().numpy()


def test_curl_infers(server, want, tool, tmp_path):
    def curl(*arguments):
        done = run(tool("curl"), "-sS", "--noproxy", "*", server.http_url + INFER, *arguments)
        y = json.loads(done.stdout)["outputs"][0]
        return np.float32(y["data"]).reshape(y["shape"]), done.stderr

    assert_same(curl("-d", json.dumps(request_of({"x": X})))[0], want(X))
    long = np.tile(X, (500, 1, 1))
    (tmp_path / "body").write_text(json.dumps(request_of({"x": long})))
    headers = ["-H", "Expect: 100-continue", "-H", "Transfer-Encoding: chunked"]
    y, log = curl("-v", *headers, "--data-binary", f"@{tmp_path}/body")
    assert_same(y, want(long))
    assert "100 Continue" in log
    assert_same(curl("--http1.0", "--data-binary", f"@{tmp_path}/body")[0], want(long))


def test_the_server_and_its_models_are_described(server):
    assert call(server, "/v2/health/live").json == {"live": True}
    assert call(server, "/v2/health/ready").json == {"ready": True}
    assert "binary_tensor_data" in call(server, "/v2").json["extensions"]
    assert set(call(server, "/v2/models").json["models"]) == {"lstm", "a b", *ECHOED}
    metadata = call(server, "/v2/models/a%20b/versions/1?unused=1").json
    assert (metadata["name"], metadata["versions"]) == ("a b", ["1"])
    assert metadata["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1, -1, 3]}]
    config = call(server, "/v2/models/lstm/config").json
    assert config["input"] == [{"name": "x", "data_type": "TYPE_FP32", "dims": [-1, -1, 3]}]
    assert call(server, "/v2/models/lstm/ready").json == {"name": "lstm", "ready": True}
    assert call(server, "/v2/models/broken/ready").status == 503
    call(server, "/v2/models/lstm/versions/2/ready").assert_error(404, 'version "2"')
    index = {model["name"]: model for model in call(server, "/v2/repository/index", b"").json}
    assert (index["lstm"]["state"], index["broken"]["state"]) == ("READY", "UNAVAILABLE")
    assert len(call(server, "/v2/repository/index", {"ready": True}).json) == len(index) - 1
    listed = {model["name"]: model for model in call(server, "/v1/models").json["models"]}
    assert (listed["lstm"]["inputSize"], listed["lstm"]["refusal"]) == ("3", "")
    assert listed["broken"]["refusal"] == index["broken"]["reason"] != ""


def test_requests_are_counted_as_those_of_grpc_are(server):
    for _ in range(3):
        assert infer(server, "a%20b", {"x": X}).status == 200
    assert call(server, "/v2/models/a%20b/infer", b"{").status == 400
    assert server.metric("rondo_request_duration_seconds_count", model="a b", method="Infer") == 3
    assert server.metric("rondo_request_errors_total", model="a b", code="INVALID_ARGUMENT") == 1
    [stats] = call(server, "/v2/models/a%20b/stats").json["model_stats"]
    assert (stats["inference_count"], stats["inference_stats"]["fail"]["count"]) == (3, 1)
    latency = call(server, "/v1/latency").json
    [own] = (model for model in latency["models"] if model["name"] == "a b")
    assert (own["requests"]["count"], own["chunks"]["count"]) == (3, 0)
    edges = [0, *latency["bounds"], 1e9]
    counts = own["requests"]["counts"]
    assert np.dot(counts, edges[:-1]) < own["requests"]["seconds"] <= np.dot(counts, edges[1:])


@pytest.mark.parametrize("dtype", ECHOED)
def test_every_type_passes_through_json_unchanged(server, dtype):
    if dtype == "bool":
        x = np.array([True, False])
    elif "int" in dtype:
        x = np.array([np.iinfo(dtype).min, 0, np.iinfo(dtype).max], dtype)
    else:
        of = np.finfo("float32" if dtype == "float64" else dtype)
        x = np.array([of.min, of.smallest_subnormal, of.eps, np.nan, np.inf, -np.inf], dtype)
    reply = infer(server, dtype, {"x": x})
    np.testing.assert_array_equal(reply.outputs["y"], x, strict=True)
    again = {"inputs": [reply.json["outputs"][0] | {"name": "x"}]}
    assert call(server, f"/v2/models/{dtype}/infer", again).body == reply.body


def test_data_may_be_nested_and_keys_in_any_order(server, want):
    x = {"data": X.tolist(), "other": {"a": [None]}, "parameters": None} | tensor("x", X, b=0)
    body = {"id": 'é"😀', "inputs": [x], "outputs": [{"name": "y"}]}
    reply = call(server, "/v2/models/lstm/versions/1/infer", body)
    assert (reply.json["id"], reply.json["model_version"]) == (body["id"], "1")
    assert list(reply.outputs) == ["y"]
    assert_same(reply.outputs["y"], want(X))


@pytest.mark.parametrize("steps", [1, 5000])
@pytest.mark.parametrize("encoding", ["identity", "gzip", "deflate"])
def test_binary_tensors_mix_with_json_and_are_compressed(server, want, steps, encoding):
    pack, unpack = {
        "identity": (bytes, bytes),
        "gzip": (gzip.compress, gzip.decompress),
        "deflate": (zlib.compress, zlib.decompress),
    }[encoding]
    x = np.resize(X, (steps, 1, 3))
    inputs = [tensor("h0", np.zeros((2, 1, 5), np.float32))]
    inputs.append(tensor("x", x, parameters={"binary_data_size": x.nbytes}))
    for binary in ("y", "hn"):
        outputs = [{"name": n, "parameters": {"binary_data": n == binary}} for n in ("y", "hn")]
        text = json.dumps({"inputs": inputs, "outputs": outputs}).encode()
        headers = {"Content-Encoding": encoding, "Accept-Encoding": encoding}
        headers["Inference-Header-Content-Length"] = len(text)
        reply = call(server, INFER, pack(text + x.tobytes()), headers)
        assert reply.headers.get("Content-Encoding", "identity") == encoding
        reply.body = unpack(reply.body)
        assert [o["name"] for o in reply.json["outputs"] if "data" not in o] == [binary]
        assert_same(reply.outputs["y"], want(x))
        assert_same(reply.outputs["hn"][1], want(x)[-1])


def test_a_body_may_be_the_only_inputs_bytes(server):
    raw = {"Inference-Header-Content-Length": 0}
    reply = call(server, "/v2/models/float32/infer", X.tobytes(), raw)
    np.testing.assert_array_equal(reply.outputs["y"], X.ravel())
    call(server, INFER, X.tobytes(), raw).assert_error(400, "one open size")


@pytest.mark.parametrize("name", [7, 2**64 - 1, "seven"])
def test_a_sequence_goes_on_from_connection_to_connection(server, want, name):
    def step(at, **flags):
        return infer(server, "lstm", {"x": X[at : at + 2]}, sequence_id=name, **flags)

    replies = [step(0, sequence_start=True), step(2), step(4, sequence_end=True)]
    assert_same(np.concatenate([reply.outputs["y"] for reply in replies]), want(X))
    assert step(0).status == 404


def test_one_connection_takes_requests_and_errors_in_turn(server):
    with connect(server) as connection:
        for body, status in [(request_of({"x": X}), 200), (b"[", 400), (request_of({"x": X}), 200)]:
            send(connection, INFER, body)
            assert Reply(connection).status == status
        live = "/v2/health/live"
        connection.sendall(head_of("HEAD", live) + head_of("GET", live, {"Connection": "close"}))
        with connection.makefile("rb") as file:
            both = file.read()
    assert (both.count(b"200 OK"), both.count(b'{"live":true}')) == (2, 1)


def test_a_bad_body_is_refused_with_its_cause(server):
    def with_x(**changes):
        return {"inputs": [tensor("x", X) | changes]}

    for body, cause in [
        (b"", "ends at byte 0, where it needs an object"),
        (b'{"inputs": [], "inputs": []}', "twice"),
        (b'{"inputs": []} x', "needs nothing more"),
        (b"{'inputs': []}", "at byte 1, where it needs a string"),
        (b'{"id": "\\ud800"}', "surrogates"),
        (b'{"a": ' + b"[" * 100_000, "levels of nesting"),
        ({"instances": [1]}, 'needs "inputs"'),
        (with_x(data=[1, 2]), 'input "x": it has 2 values, which do not fit its shape [6, 1, 3]'),
        (with_x(data=None), 'one of "data"'),
        (with_x(data=["1"]), "index 0 is a string"),
        (with_x(data=[1, None]), "index 1 is not one"),
        (with_x(data=[1e39]), "not one that FP32 holds"),
        (with_x(data=[1e5], datatype="FP16"), "not one that FP16 holds"),
        (with_x(data=[128], datatype="INT8"), "not one that INT8 holds"),
        (with_x(data=[1.5], datatype="INT64"), "not one that INT64"),
        (with_x(datatype="BYTES"), 'datatype "BYTES"'),
        (with_x(shape=[-1, 1, 3]), "the size -1"),
        (with_x(shape=[2**62, 2**62]), "do not fit"),
        (with_x(shape=[1] * 9), "more than 8 sizes"),
        (with_x(shape=[9, 1, 2]), "needs"),
        (with_x(name="z"), 'no input "z"'),
        (with_x(data=None, parameters={"binary_data_size": 72}), "only 0 bytes are left"),
        (with_x() | {"parameters": {"sequence_start": 1}}, "needs to be a bool"),
    ]:
        call(server, INFER, body).assert_error(400, cause)


def test_a_bad_request_gets_a_status_that_fits(server):
    body = json.dumps(request_of({"x": X})).encode()
    length = "Inference-Header-Content-Length"
    call(server, INFER, body, {length: 10**6}).assert_error(400, length)
    call(server, INFER, body + b"ab", {length: len(body)}).assert_error(400, "ends in 2 bytes")
    call(server, INFER, body, {"Content-Encoding": "br"}).assert_error(415, "gzip or deflate")
    cut = gzip.compress(body)[:-1]
    call(server, INFER, cut, {"Content-Encoding": "gzip"}).assert_error(400, "whole stream")
    call(server, INFER).assert_error(405, "takes POST")
    call(server, "/v3/x").assert_error(404, "/v2/models/NAME/infer")
    call(server, "/v2/models/other/infer", body).assert_error(404, 'no model "other"')
    call(server, "/v2/models/%ff/infer", body).assert_error(404, "no model")
    call(server, "/v2/repository/models/lstm/load", b"").assert_error(501, "follows its folder")
    call(server, "/v2/systemsharedmemory/status").assert_error(501, "--allow-shared-memory")
    call(server, "/v1/models/lstm/stream").assert_error(426, "WebSocket")
    call(server, "/v2", headers={"Cookie": "a" * 40_000}).assert_error(431, "headers")
    for broken in [
        b"\x16\x03\x01\r\n\r\n",
        head_of("POST", INFER, {"Content-Length": "-1"}),
        head_of("POST", INFER, {"Content-Length": 1, "Transfer-Encoding": "chunked"}),
        head_of("POST", INFER, {"Transfer-Encoding": "chunked"}) + b"zz\r\n",
    ]:
        with connect(server) as connection:
            connection.sendall(broken)
            Reply(connection).assert_error(400, "not sound HTTP")
            assert connection.recv(1) == b""


def test_the_pages_files_are_served_under_a_strict_policy(server):
    types = {".html": "text/html", ".js": "text/javascript", ".css": "text/css"}
    folder = ROOT / "server/rpc/http/page"
    assert call(server, "/").body == (folder / "index.html").read_bytes()
    for file in folder.iterdir():
        reply = call(server, f"/{file.name}")
        assert reply.body == file.read_bytes()
        assert reply.headers.get_content_type() == types.get(file.suffix, "image/svg+xml")
        assert reply.headers["X-Content-Type-Options"] == "nosniff"
        policy = reply.headers["Content-Security-Policy"]
        assert policy.startswith("default-src 'none'")
        assert not re.search(r"unsafe|\*|http", policy)
    assert call(server, "/..%2FBUILD").status == 404


def test_bad_flags_are_refused(server, small_models):
    for flags, cause in [
        ([f"--http-listen={server.http_address}"], "the port is taken"),
        (["--http-listen=8000"], "HOST:PORT"),
        ([HTTP, "--http-allow-origin=https://app.example/"], "no path"),
    ]:
        command = [PROGRAMS / "rondo-server", f"--models={small_models}", "--devices=cpu"]
        done = run(*command, *FREE_PORTS, *flags)
        assert done.returncode > 0
        assert cause in done.stderr
