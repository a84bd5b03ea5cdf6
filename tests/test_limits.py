"""Past a limit, the refusal names it, and comes before any large allocation."""

import asyncio
import json
import os
import resource
import shutil
from contextlib import contextmanager

import numpy as np
import onnx
import pytest
import torch
from grpc import StatusCode
from harness import Server, save_model
from onnx import helper
from onnx_files import save_graph

import rondo
from rondo._tensors import fill
from rondo.v1 import rondo_pb2

MIB = 1 << 20


@contextmanager
def capped(models, *flags):
    """A server with 256 MiB and 30 s of processor time to spare. It may use 64 MiB of those."""
    with Server(models, "--devices=cpu", "--poll-seconds=0", *flags) as server:
        before = server.memory("VmHWM")
        caps = {resource.RLIMIT_DATA: server.memory("VmData") + 256 * MIB, resource.RLIMIT_CPU: 30}
        for kind, cap in caps.items():
            resource.prlimit(server.process.pid, kind, (cap, resource.RLIM_INFINITY))
        with rondo.Client(server.address) as client:
            yield client
            assert client.forward("lstm", np.ones((1, 1, 3))).y.any()
        assert server.memory("VmHWM") < before + 64 * MIB


@pytest.fixture
def models(small_models, tmp_path):
    return shutil.copytree(small_models, tmp_path / "models")


def test_requests_past_each_limit_are_refused_by_its_flag(models):
    save_model(models, "wide", torch.nn.LSTM(1, 512))
    with capped(models, "--max-message-bytes=8MiB") as client, client.stream("wide") as stream:
        for flag, call in (
            ("--max-steps", lambda: client.forward("wide", np.zeros((2**40, 0, 1)))),
            ("--max-batch", lambda: client.forward("wide", np.zeros((0, 2**40, 1)))),
            (
                "--max-message-bytes",
                lambda: client.forward("wide", np.zeros((1000, 1000, 1), "f2")),
            ),
            ("--max-message-bytes", lambda: client.forward("wide", np.zeros((0, 65_536, 1)))),
            ("--max-message-bytes", lambda: client.forward("wide", np.zeros((2000, 1000, 1)))),
            ("--max-batch", lambda: stream.open(*range(65_537))),
            ("--max-steps", lambda: stream.feed(1, np.zeros((1_000_001, 1), "f2"))),
        ):
            with pytest.raises(rondo.RondoError, match=flag) as refusal:
                call()
            assert refusal.value.code == StatusCode.RESOURCE_EXHAUSTED


def test_a_request_at_the_limit_is_served_and_one_byte_more_is_not(tmp_path):
    for name in ("m", "mm"):
        save_model(tmp_path, name, torch.nn.GRU(64, 1))
    x, request = np.ones((5 << 12, 1, 64), "f4"), rondo_pb2.ForwardRequest(model="m")
    fill(request, x=x)
    with (
        Server(tmp_path, "--devices=cpu", f"--max-message-bytes={request.ByteSize()}") as server,
        rondo.Client(server.address) as client,
    ):
        assert client.forward("m", x).y.any()
        with pytest.raises(rondo.RondoError, match="--max-message-bytes"):
            client.forward("mm", x)


def test_files_past_each_limit_are_refused_unread(models):
    def config(name, text):
        shutil.copy(models / "lstm.safetensors", models / f"{name}.safetensors")
        (models / f"{name}.json").write_text(text)

    def sparse(name, size):
        (models / name).touch()
        os.truncate(models / name, size)

    with capped(models, "--max-model-bytes=1GiB") as client:
        sparse("huge.safetensors", 1024 * MIB + 1)
        graph = save_graph(
            models, "outer", [helper.make_node("Add", ["x", "w"], ["y"])], {"x": [1]}, {"y": [1]}
        )
        weight = graph.graph.initializer.add(name="w", data_location=onnx.TensorProto.EXTERNAL)
        weight.external_data.add(key="location", value="outer.data")
        (models / "outer.onnx").write_bytes(graph.SerializeToString())
        sparse("outer.data", 1024 * MIB)
        config("long", "")
        sparse("long.json", 2048 * MIB)
        config("deep", '{"ignore": ' + "[" * 500_000)
        config("many", json.dumps({"after": [{"activation": "relu"}] * 65}))
        header = b'{"a": ' + b"[" * 5_000_000
        (models / "nested.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
        config("most", json.dumps({"after": [{"activation": "relu"}] * 64}))
        client.reload()
        refusals = {name: info.refusal for name, info in client.models().items() if info.refusal}
    causes = {
        "huge": "the limit is 1073741824 (--max-model-bytes)",
        "outer": "past --max-model-bytes",
        "long": "the limit is 1048576",
        "deep": "the config nests deeper than 16 levels",
        "many": "65 layers on one side of its stack; the limit is 64",
        "nested": "the header nests deeper than 16 levels",
    }
    assert refusals.keys() == causes.keys()
    for name, cause in causes.items():
        assert cause in refusals[name]


@pytest.mark.parametrize(
    "flag", ["--max-queue=40", "--max-queue-seconds=0.01", "--max-queue-bytes=40KiB"]
)
def test_a_server_past_its_capacity_sheds_calls_but_no_live_sequences_chunk(tmp_path, flag):
    save_model(tmp_path, "slow", torch.nn.LSTM(1, 256))
    x, refusals = np.ones((50, 1, 1), "f4"), []

    async def call(client, want):
        while len(refusals) < 100:
            try:
                reply = await client.backward("slow", x, dhn=x[:1].repeat(256, 2), gradients="dx")
                assert np.allclose(reply.gradients["dx"], want, atol=1e-6)
            except rondo.RondoError as error:
                refusals.append(error)

    async def is_refused(client):
        try:
            await client.forward("slow", x)
        except rondo.RondoError as error:
            refusals.append(error)
            return True
        return False

    async def main(address):
        async with rondo.AsyncClient(address) as client, client.stream("slow") as stream:
            await stream.open(1)
            alone = await client.backward("slow", x, dhn=x[:1].repeat(256, 2), gradients="dx")
            load = asyncio.gather(*(call(client, alone.gradients["dx"]) for _ in range(200)))
            while not load.done() and "bytes" not in flag:
                await stream.feed(1, x[0])
            await load
            while await is_refused(client):  # The last replies may still count for a moment.
                pass

    with Server(tmp_path, "--devices=cpu", flag) as server:
        asyncio.run(asyncio.wait_for(main(server.address), 120))
    for refusal in refusals:
        assert refusal.code == StatusCode.RESOURCE_EXHAUSTED
        assert f"({flag.partition('=')[0]}); retry later" in refusal.message
