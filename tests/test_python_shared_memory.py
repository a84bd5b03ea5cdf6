"""The Python client's use of shared memory, and the server's side of shared tensors."""

import asyncio
import gc
import os
import select
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pytest
import torch
from front import Front
from grpc import StatusCode
from harness import ROOT, Server, assert_close, run, save_model, wait_until
from onnx.helper import make_node
from onnx_files import save_graph

import rondo
from rondo import _block_pool, _rings
from rondo._block import Block
from rondo._connections import UnaryCall
from rondo.v1 import rondo_pb2, training_pb2

FLAGS = ["--devices=cpu", "--allow-shared-memory"]
RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((8, 256, 64), np.float32)  # 512 KiB, and so is its y.
TOKENS = RANDOM.integers(10, size=(8, 256))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    save_model(folder, "lstm", torch.nn.LSTM(64, 64))
    words = torch.nn.ModuleDict({"emb": torch.nn.Embedding(10, 3), "gru": torch.nn.GRU(3, 64)})
    save_model(folder, "words", words, {"before": [{"embedding": "emb"}]})
    nodes = [make_node("Where", ["mask", "x", "zero"], ["y"]), make_node("Tanh", ["x"], ["z"])]
    inputs = {"x": list(X.shape), "mask": (list(X.shape), np.bool_)}
    outputs = {"y": list(X.shape), "z": list(X.shape)}
    save_graph(folder, "masked", nodes, inputs, outputs, {"zero": np.float32(0)})
    return folder


@pytest.fixture(scope="module")
def server(models):
    with Server(models, *FLAGS) as running:
        yield running


@pytest.fixture
def client(server):
    with rondo.Client(server.address) as own:
        yield own


@pytest.fixture(scope="module")
def plain(server):
    with rondo.Client(server.address, shared_memory=False) as own:
        yield own


@pytest.fixture(scope="module")
def want(plain):
    return plain.forward("lstm", X).y


@pytest.fixture(autouse=True)
def _patience(monkeypatch):
    """So that a busy machine does not send a call by gRPC, or leave a block idle for too long."""
    monkeypatch.setattr(_block_pool, "_IDLE_SECONDS", 600)
    for module in ("_tensor_call", "_reconnecting_call"):
        monkeypatch.setattr(f"rondo.{module}.WAIT_SECONDS", 60)


def blocks_of(process="self"):
    """Each block's inode, and its addresses."""
    lines = Path(f"/proc/{process}/maps").read_text().splitlines()
    fields = [line.split() for line in lines if "/memfd:rondo" in line]
    return {own[4]: range(*(int(end, 16) for end in own[0].split("-"))) for own in fields}


def mapped(server):
    return set(blocks_of(server.process.pid))


def is_shared(array, server):
    address, theirs = np.asarray(array).ctypes.data, mapped(server)
    return any(address in own for inode, own in blocks_of().items() if inode in theirs)


def assert_near(got, want):
    """For calls that may have shared a batch."""
    assert_close({"y": torch.as_tensor(got)}, {"y": torch.as_tensor(want)})


def failure(code, cause):
    return pytest.raises(rondo.RondoError, match=cause, check=lambda error: error.code == code)


class Raw:
    """A block of 1 MiB, for requests that the client would not make."""

    def __init__(self, address, token=None):
        self.client = rondo.Client(address, token=token)
        self._connection = self.client._connections.for_call()
        self.link, block = self.client._connections.links.open(self._connection), Block(1 << 20)
        self.handle, _ = self.link.offer(b"B", block.file)
        self.bytes = block.lease()

    def place(self, offset, size):
        return rondo_pb2.SharedBytes(block=self.handle, offset=offset, size=size)

    def tensor(self, array, offset=0):
        self.bytes[offset : offset + array.nbytes] = array.reshape(-1).view(np.uint8)
        type_ = {"float32": "F32", "int64": "I64", "bool": "BOOL"}[array.dtype.name]
        place = self.place(offset, array.nbytes)
        return rondo_pb2.Tensor(type=f"DATA_TYPE_{type_}", shape=array.shape, shared=place)

    def call(self, request):
        return UnaryCall(self._connection, request, None).block()

    def forward(self, model="lstm", **fields):
        return self.call(rondo_pb2.ForwardRequest(model=model, **fields))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_forward_and_backward_equal_those_by_grpc(server, client, plain, dtype):
    x, h0 = torch.tensor(X).to(dtype).transpose(0, 1), torch.randn(1, 256, 64)
    client.forward("lstm", x, batch_first=True)  # It leaves values where the padding will be.
    inputs = {"h0": h0, "lengths": RANDOM.integers(9, size=256), "batch_first": True}
    got, want = (own.forward("lstm", x, keep_tape=True, **inputs) for own in (client, plain))
    assert is_shared(got.y.view(torch.int16), server)
    assert not is_shared(want.y.view(torch.int16), server)
    assert all(torch.equal(getattr(got, name), getattr(want, name)) for name in ("y", "hn", "cn"))
    client.forward("lstm", -x, batch_first=True)  # The tape does not rest on the block of its x.
    gradients = plain.backward("lstm", tape=want.tape, dy=want.y).gradients
    for given in ({"tape": got.tape}, {"x": x, **inputs}):
        own = client.backward("lstm", dy=got.y, **given).gradients
        assert is_shared(own["dx"].view(torch.int16), server)
        torch.testing.assert_close(own, gradients)


def test_a_graph_by_names_equals_that_by_grpc(server, client, plain):
    inputs, dy = {"x": X, "mask": X > 0}, {"z": X}
    client.infer("masked", inputs)  # Its reply is larger than the first guess.
    got = client.forward("masked", inputs, keep_tape=True)
    assert all(is_shared(own, server) for own in got.y.values())
    np.testing.assert_equal(got.y, plain.infer("masked", inputs))
    client.infer("masked", inputs | {"x": 2 * X})
    gradients = client.backward("masked", tape=got.tape, dy=dy).gradients
    np.testing.assert_equal(gradients, plain.backward("masked", inputs, dy=dy).gradients)


def test_a_large_reply_to_a_small_request_is_foreseen(server, client, plain):
    client.forward("words", TOKENS)
    more = np.tile(TOKENS, (3, 1))
    y = client.forward("words", more).y
    assert is_shared(y, server)
    np.testing.assert_equal(y, plain.forward("words", more).y)


@pytest.mark.parametrize("dtype", [np.float32, torch.float32])
def test_an_input_from_empty_is_not_copied(server, client, want, dtype):
    before = mapped(server)
    x = client.empty((2, *X.shape), dtype)
    assert (tuple(x.shape), x.dtype) == ((2, *X.shape), dtype)
    np.asarray(x)[1] = X
    np.testing.assert_equal(np.asarray(client.forward("lstm", x[1]).y), want)
    assert is_shared(x, server)
    assert len(mapped(server) - before) == 2  # With the reply's room.
    assert_near(client.forward("lstm", x[1, :, ::2]).y, want[:, ::2])
    assert tuple(client.empty(0, dtype).shape) == (0,)


def test_results_outlast_later_calls_and_the_client(server, client, want, monkeypatch):
    monkeypatch.setattr(_block_pool, "_MOST_BLOCKS", 6)
    before = mapped(server)
    rows = [torch.from_numpy(client.forward("lstm", X).y)[-1] for _ in range(10)]
    for _ in range(3):
        client.forward("lstm", -X)
    assert [is_shared(row, server) for row in rows] == 3 * [True] + 7 * [False]
    assert len(mapped(server) - before) <= 6
    client.close()
    wait_until(lambda: mapped(server) <= before)
    for row in rows:
        np.testing.assert_equal(row.numpy(), want[-1])
        row.zero_()


def test_blocks_are_used_again_and_freed_when_idle(server, client, monkeypatch):
    gc.collect()
    theirs, own = mapped(server), set(blocks_of())
    state = client.forward("lstm", X).hn  # It holds on to no block.
    first = set(blocks_of()) - own
    for _ in range(20):
        state = client.forward("lstm", X, h0=state).hn
    assert first <= set(blocks_of())
    assert len(set(blocks_of()) - own) <= 3
    monkeypatch.setattr(_block_pool, "_IDLE_SECONDS", 0)
    wait_until(lambda: mapped(server) <= theirs and set(blocks_of()) <= own)
    assert is_shared(client.forward("lstm", X).y, server)


def test_threads_and_tasks_get_their_own_results(server, client, plain):
    inputs = [X * scale for scale in range(8)]
    wanted = [plain.forward("lstm", x).y for x in inputs]

    async def call_all():
        async with rondo.AsyncClient(server.address) as own:
            x, tasks = np.empty_like(X), []
            for x[...] in inputs:  # A call has read its input once it has begun.
                tasks.append(asyncio.create_task(own.forward("lstm", x)))
                await asyncio.sleep(0)
            replies = await asyncio.gather(*tasks)
            assert all(is_shared(reply.y, server) for reply in replies)
            return replies

    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda x: client.forward("lstm", x), 2 * inputs))
    for reply, y in zip(replies + asyncio.run(call_all()), 3 * wanted, strict=True):
        assert_near(reply.y, y)


def test_the_room_of_a_call_without_a_reply_is_never_used_again(server, want):
    async def give_up_and_call_again():
        async with rondo.AsyncClient(server.address) as client:
            x = client.empty(X.shape)
            x[...] = X
            room = (await client.forward("lstm", x)).y.ctypes.data
            (inode,) = (inode for inode, own in blocks_of().items() if room in own)
            with server.stopped(), pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(client.forward("lstm", x), 0.05)
            gc.collect()
            y = (await client.forward("lstm", x)).y
            assert is_shared(y, server)
            assert y.ctypes.data not in blocks_of().get(inode, ())
            np.testing.assert_equal(y, want)

    asyncio.run(give_up_and_call_again())


def test_scribbling_on_inputs_spoils_no_other_call(server, plain):
    raw, stop = Raw(server.address), threading.Event()
    words = {"x": raw.tensor(TOKENS), "lengths": raw.tensor(np.full(256, 8), TOKENS.nbytes)}
    floats = {"x": raw.tensor(X, 1 << 19), "reply_room": raw.place(1 << 19, 1 << 19)}
    good, wanted = raw.bytes.copy(), plain.forward("words", TOKENS).y

    def scribble():
        while not stop.wait(0.0002):
            raw.bytes[:] = 0x7F  # No token id or length, and a huge float.
            raw.bytes[:] = good

    def call():
        ran = 0
        while ran < 10:
            raw.forward(**floats)
            try:
                raw.forward("words", **words)
                ran += 1
            except rondo.RondoError as error:
                if error.code != StatusCode.INVALID_ARGUMENT:
                    raise

    with ThreadPoolExecutor(2) as pool:
        pool.submit(scribble)
        calls = pool.submit(call)
        try:
            while not calls.done():
                assert_near(plain.forward("words", TOKENS).y, wanted)
        finally:
            stop.set()
    calls.result()


def test_a_reply_fills_its_room_as_far_as_it_fits(server, plain):
    raw, want = Raw(server.address), plain.forward("lstm", X[:2])
    x, begin = raw.tensor(X[:2], 3), (1 << 19) + 1
    raw.bytes[begin:] = 255
    reply = raw.forward(x=x, reply_room=raw.place(begin, 63 + want.y.nbytes + want.hn.nbytes))
    states = sorted([(reply.hn, want.hn), (reply.cn, want.cn)], key=lambda own: len(own[0].data))
    end = begin + 63
    for got, values in ((reply.y, want.y), states[0]):
        assert (got.shared.offset, got.shared.size, len(got.data)) == (end, values.nbytes, 0)
        assert raw.bytes[end : (end := end + values.nbytes)].tobytes() == values.tobytes()
    assert states[1][0].data == states[1][1].tobytes()
    assert {*raw.bytes[begin : begin + 63], *raw.bytes[end:]} == {255}


def test_wrong_places_are_refused_by_name(server):
    raw = Raw(server.address)
    x = raw.tensor(X)

    def at(*place, **fields):
        return rondo_pb2.Tensor(type=x.type, shape=x.shape, shared=raw.place(*place), **fields)

    for cause, fields in {
        "x: the block has 1048576 bytes": {"x": at(1 << 20, X.nbytes)},
        "x: .* at the offset 18446744073709551615": {"x": at(2**64 - 1, X.nbytes)},
        "x has 8 bytes": {"x": at(0, 8)},
        "x has both": {"x": at(0, X.nbytes, data=b"1")},
        "reply_room: the block has": {"x": x, "reply_room": raw.place(1, 1 << 20)},
    }.items():
        with failure(StatusCode.INVALID_ARGUMENT, cause):
            raw.forward(**fields)
    mask = raw.tensor(np.full(X.shape, 2, np.uint8).view(bool), X.nbytes)
    with failure(StatusCode.INVALID_ARGUMENT, '"mask" is bool'):
        raw.call(rondo_pb2.InferRequest(model="masked", inputs={"x": x, "mask": mask}))
    chunks = {"ids": [1], "lengths": [1], "x": raw.tensor(X[0, :1])}
    request = rondo_pb2.StreamRequest(model="lstm", opens={"ids": [1]}, chunks=chunks)
    (response,) = raw.client._connections.for_stream().stream([request.SerializeToString()])
    assert "x has `shared`, which only Forward" in response.refusal.message


def test_a_block_is_its_callers_and_within_the_limits(models, tmp_path):
    (tmp_path / "tokens").write_text(f"a infer,gradients,train {'a' * 16}\nb infer {'b' * 16}\n")
    flags = f"--tokens={tmp_path}/tokens", "--max-message-bytes=400000", "--allow-training"
    with Server(models, *FLAGS, *flags) as server:
        a, b = (Raw(server.address, name * 16) for name in "ab")
        x = a.tensor(X[:2])
        assert tuple(a.forward(x=x).y.shape) == X[:2].shape
        for fields in ({"x": x}, {"x": b.tensor(X[:2]), "reply_room": a.place(1 << 19, 1 << 19)}):
            with failure(StatusCode.NOT_FOUND, "no such block"):
                b.forward(**fields)
        assert not a.bytes[1 << 19 :].any()
        half = a.tensor(X[:4])
        with failure(StatusCode.RESOURCE_EXHAUSTED, "with dy .*--max-message-bytes"):
            a.call(rondo_pb2.BackwardRequest(model="lstm", x=half, dy=half, gradients=["dh0"]))
        with failure(StatusCode.RESOURCE_EXHAUSTED, "--max-message-bytes"):
            a.client.forward("lstm", X)
        trainer = a.client.create_trainer("lstm", rondo.Optimizer(kind="sgd"))
        with failure(StatusCode.INVALID_ARGUMENT, "x has `shared`"):
            a.call(training_pb2.EvaluateRequest(trainer=trainer.info.id, x=x))
        with b.client.stream("lstm") as stream:  # It has to give its token.
            before = mapped(server)
            stream.open(1)
            assert mapped(server) - before


def test_calls_go_on_past_the_servers_limit(models, want):
    with (
        Server(models, *FLAGS, "--max-shared-bytes=1500000") as server,
        rondo.Client(server.address) as client,
    ):
        results = [client.forward("lstm", X).y for _ in range(4)]
        assert [is_shared(y, server) for y in results] == [True, False, False, False]
        np.testing.assert_equal(results, 4 * [want])
        with client.sequence("lstm") as sequence:
            assert_near(sequence.feed(X[:, 0]), want[:, 0])


def test_a_server_without_the_flag_is_asked_once(models, want):
    with Server(models, "--devices=cpu") as server, Front(server.address) as front:
        client = rondo.Client(front.address)
        client.forward("lstm", X[:1, :1])
        np.testing.assert_equal([client.forward("lstm", X).y for _ in range(2)], 2 * [want])
        assert front.calls == ["Forward", "ShareMemory", "Forward", "Forward"]
        assert client.empty(X.shape).flags.owndata
        with rondo.Client(server.address).sequence("lstm") as sequence:
            assert_near(sequence.feed(X[:, 0]), want[:, 0])


def test_a_call_that_reaches_another_replica_goes_by_grpc(models, server, want):
    with Server(models, *FLAGS) as other, Front(server.address) as front:
        client = rondo.Client(front.address)
        assert is_shared(client.forward("lstm", X).y, server)
        front._channel = grpc.insecure_channel(other.address)
        front.calls.clear()
        np.testing.assert_equal([client.forward("lstm", X).y for _ in range(2)], 2 * [want])
        assert front.calls == 3 * ["Forward"]


def test_a_callers_own_mistake_leaves_shared_memory_on(server, client):
    for name in ("x has 0 bytes; ", "block of shared memory"):  # As other replicas refuse blocks.
        with pytest.raises(rondo.RondoError, match=name):
            client.infer("masked", {"x": X, "mask": X > 0, name: X[:0]})
        assert is_shared(client.forward("lstm", X).y, server)


@pytest.mark.parametrize("stop", [Server.kill, Server.terminate])
def test_calls_and_streams_go_on_with_the_next_server(models, want, stop):
    with Server(models, *FLAGS) as first:
        client = rondo.Client(first.address)
        x, stream = client.empty(X.shape), client.stream("lstm")
        x[...] = X
        earlier = client.forward("lstm", x).y
        stream.open(1)
        stream.feed(1, X[:3, 0])
        assert len(mapped(first)) == 3
        stop(first)
        with Server(models, *FLAGS, f"--listen={first.address}") as second, client:
            assert_near(stream.feed(1, X[3:, 0]), want[3:, 0])
            assert (stream.resumptions, len(mapped(second))) == (1, 1)
            client.forward("lstm", x)  # It may find that its connection is stale, and use gRPC.
            later = client.forward("lstm", x).y
            assert is_shared(later, second)
    np.testing.assert_equal([earlier, later, x], [want, want, X])


FORKING = """
import os, sys, numpy as np, rondo
rondo._tensor_call.WAIT_SECONDS = 60
client = rondo.Client(sys.argv[1])
x = client.empty((8, 256, 64))
x[...] = 1
freed, changed = client.forward("lstm", x).y, client.forward("lstm", x).y
assert not freed.flags.owndata
want, (wait, go) = freed.copy(), os.pipe()
if (child := os.fork()) == 0:
    os.read(wait, 1)
    same = (freed == want).all() and (changed == want).all() and (x == 1).all()
    x[...] = 3
    client.close()
    os._exit(0 if same else 1)
del freed
x[...] = changed[...] = 2
others = [client.forward("lstm", x).y for _ in range(3)]
os.write(go, b".")
assert os.waitpid(child, 0)[1] == 0
assert (x == 2).all() and (client.forward("lstm", x).y == others[0]).all()
assert (others[0] != want).any()
"""


def test_a_forked_child_and_its_parent_have_their_own_arrays(server):
    environment = os.environ | {"PYTHONPATH": str(ROOT / "client/python")}
    done = run(sys.executable, "-c", FORKING, server.address, env=environment)
    assert done.returncode == 0, done.stderr


def test_a_stream_takes_many_requests_and_ones_larger_than_its_rings(server, plain):
    x = RANDOM.standard_normal((400 + 3 * 9000, 64), np.float32)
    chunks = [*x[:400, None], *np.split(x[400:], 3)]

    async def feed_all():
        before = mapped(server)
        async with rondo.AsyncClient(server.address) as client, client.stream("lstm") as stream:
            await stream.open(1)
            assert len(mapped(server) - before) == 1
            with server.stopped():
                tasks = [asyncio.create_task(stream.feed(1, chunk)) for chunk in chunks]
                await asyncio.sleep(0)
            outputs = await asyncio.gather(*tasks)
            assert stream.resumptions == 0
        wait_until(lambda: mapped(server) <= before)
        return np.concatenate(outputs)

    assert_near(asyncio.run(feed_all()), plain.forward("lstm", x[:, None]).y[:, 0])


def test_streams_past_the_last_link_go_by_grpc(server, client, want, monkeypatch):
    monkeypatch.setattr(_rings, "_calls", weakref.WeakSet())  # Earlier ones may end at any time.
    monkeypatch.setattr(_rings, "_MOST_CALLS", 2)
    before, streams = mapped(server), [client.stream("lstm") for _ in range(4)]
    for stream in streams:
        stream.open(1)
        assert_near(stream.feed(1, X[:, 0]), want[:, 0])
    assert len(mapped(server) - before) == 2


@pytest.mark.parametrize("end", [lambda _, own: own.end(cancel=True), lambda own, _: own.close()])
def test_a_stream_is_cancelled_while_its_server_is_frozen(server, client, end):
    stream = client.stream("lstm")
    stream.open(1)
    with server.stopped(), ThreadPoolExecutor(1) as pool:
        fed = pool.submit(stream.feed, 1, X[0])
        wait_until(lambda: stream._call._pending)
        end(client, stream)
        with failure(StatusCode.CANCELLED, "cancelled"):
            fed.result()
    wait_until(lambda: server.metric("rondo_sequences") == 0)


def test_pings_keep_an_idle_stream_and_find_a_frozen_server(server, client, want):
    with client.stream("lstm") as stream:
        stream.open(1)
        call = stream._call._call.transport
        socket, wait, frozen = call._link.socket, call._wait, threading.Event()

        def wait_for_any_live_server():
            """It pings soon, but a busy machine may take long to answer."""
            call._flush()
            if call._pinged:
                wait_until(lambda: frozen.is_set() or select.select([socket], [], [], 0)[0])
            socket.settimeout(0.1)
            wait()

        call._wait = wait_for_any_live_server
        stream.feed(1, X[:1, 0])
        replied = call._counters[_rings._REPLIED]
        wait_until(lambda: call._counters[_rings._REPLIED] > replied)
        with server.stopped():
            frozen.set()
            wait_until(lambda: stream._call._call is None)
        assert_near(stream.feed(1, X[1:, 0]), want[1:, 0])
        assert stream.resumptions == 1
