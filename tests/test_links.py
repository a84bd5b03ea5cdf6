"""Links of shared memory: the C++ client over them, and clients that break their rules."""

import ctypes
import mmap
import os
from contextlib import ExitStack, suppress
from pathlib import Path

import grpc
import links
import numpy as np
import pytest
import torch
from deployment import background, output
from harness import PROGRAMS, RefusedError, Server, assert_close, save_model, wait_until
from links import (
    CANCEL,
    END_INPUT,
    FINISH,
    HEADER,
    MESSAGE,
    OPEN,
    PING,
    RING,
    ClosedError,
    Link,
    Rings,
    chunk,
    frame,
    invite,
    mapped_blocks,
    new_file,
    populate,
    y_of,
)
from safetensors.torch import load_file, save_file
from test_cpp_client import PROGRAM as RUN_CLIENT
from wire import Wire

from rondo.v1 import rondo_pb2

FLAGS = ["--devices=cpu", "--allow-shared-memory"]
MIB = 1 << 20
X = torch.randn(96, 64, 64, generator=torch.Generator().manual_seed(0))  # 1.5 MiB, as is its y.
ROW = X[:, 0].numpy().copy()
LAB, SPEECH, ADMIN = ("a" * 16, "b" * 16, "c" * 16)


@pytest.fixture(scope="module")
def lstm():
    return torch.nn.LSTM(64, 64).requires_grad_(requires_grad=False)


@pytest.fixture(scope="module")
def want(lstm):
    return lstm(X)[0]


@pytest.fixture(scope="module")
def models(tmp_path_factory, lstm):
    folder = tmp_path_factory.mktemp("models")
    save_model(folder, "lstm", lstm)
    return folder


@pytest.fixture(scope="module")
def server(models):
    with Server(models, *FLAGS, "--max-message-bytes=16MiB", "--max-queue-bytes=32MiB") as running:
        yield running


@pytest.fixture(scope="module")
def guarded(models, tmp_path_factory):
    tokens = tmp_path_factory.mktemp("access") / "tokens"
    tokens.write_text(f"lab infer {LAB}\nspeech infer {SPEECH}\nops admin {ADMIN}\n")
    limits = ["--max-caller-regions=2", "--max-caller-shared-bytes=2MiB"]
    with Server(models, *FLAGS, f"--tokens={tokens}", *limits) as running:
        yield running


def assert_y(got, want):
    assert_close({"y": got["y"]}, {"y": want})


def assert_row(got, want):
    assert_close({"y": torch.from_numpy(got)}, {"y": want[: len(got), 0]})


@pytest.fixture
def _neighbour(server, want):
    """A sequence that lives through the test. Nothing else is left afterwards."""
    with Rings(invite(server.address)) as link:
        link.write(frame(1, OPEN))
        first = link.feed(1, "lstm", 0, ROW[:48])
        yield
        wait_until(lambda: mapped_blocks(server) == server.metric("rondo_slots_used") == 1)
        assert_row(np.concatenate([first, link.feed(1, "lstm", 48, ROW[48:])]), want)


beside_a_neighbour = pytest.mark.usefixtures("_neighbour")


@pytest.fixture
def link(server, _neighbour):
    """It has stream 1 open, with a sequence at position 1."""
    with Rings(invite(server.address)) as own:
        own.write(frame(1, OPEN))
        own.feed(1, "lstm", 0, ROW[:1])
        yield own


def call_by_wire(server, monkeypatch, *arguments):
    """The results, and how many bytes the server has sent by gRPC."""
    with Wire(server.address) as wire, monkeypatch.context() as patch:
        patch.setattr(server, "address", wire.address)
        return server.call(*arguments), wire.server_bytes


@pytest.mark.parametrize("flags", [["--chunk=1", "--streams=20"], ["--chunk=96"]])
def test_the_cpp_clients_streams_go_through_rings(server, want, monkeypatch, flags):
    got, by_grpc = call_by_wire(server, monkeypatch, "stream", "lstm", {"x": X}, *flags)
    assert_y(got, want)
    assert by_grpc < MIB // 16


@pytest.mark.parametrize("method", ["forward", "backward"])
def test_the_cpp_clients_large_tensors_go_through_blocks(server, lstm, monkeypatch, method):
    inputs = {"x": X, "dy": X.flip(0)} if method == "backward" else {"x": X}
    got, by_grpc = call_by_wire(server, monkeypatch, method, "lstm", inputs)
    x = X.clone().requires_grad_()
    y = lstm(x)[0]
    y.backward(X.flip(0))
    name, right = ("dx", x.grad) if method == "backward" else ("y", y.detach())
    assert_close({name: got[name]}, {name: right})
    assert by_grpc < MIB // 16


@pytest.mark.skipif(not RUN_CLIENT.exists(), reason="./dev test builds run_client")
@pytest.mark.parametrize("calls", ["tapes", "named-tapes", "sequences"])
def test_the_cpp_clients_tapes_names_and_sequences_share_memory(server, lstm, tmp_path, calls):
    sent, received = tmp_path / "in", tmp_path / "out"
    save_file({"x": X, "dy": X.flip(0), "targets": X[0].clone()}, sent)
    with Wire(server.address) as wire:
        output(RUN_CLIENT, calls, wire.address, "lstm", sent, received)
    x = X.clone().requires_grad_()
    y = lstm(x)[0]
    y.backward(X.flip(0))
    got = load_file(received)
    if calls == "sequences":
        assert_y({"y": torch.cat([got[f"row{row}/y"] for row in range(64)], 1)}, y.detach())
    else:
        dx = got["tape/dx" if calls == "tapes" else "tape/grad.x"]
        assert_close({"y": got["forward/y"], "dx": dx}, {"y": y.detach(), "dx": x.grad})
    assert wire.server_bytes < MIB // 4


@pytest.mark.skipif(not RUN_CLIENT.exists(), reason="./dev test builds run_client")
def test_a_callback_that_blocks_holds_up_no_other_stream(server, want, tmp_path):
    sent, received = tmp_path / "in", tmp_path / "out"
    save_file({"x": X, "dy": X.flip(0), "targets": X[0].clone()}, sent)
    output(RUN_CLIENT, "blocked-callbacks", server.address, "lstm", sent, received)
    got = load_file(received)
    assert len(got) == 16
    for y in got.values():
        assert_close({"y": y}, {"y": want[0, :1]})


@pytest.mark.parametrize("flags", [FLAGS[:1], [*FLAGS, "--max-shared-bytes=1MiB"]])
def test_grpc_takes_over_without_the_flag_and_past_a_limit(models, want, monkeypatch, flags):
    with Server(models, *flags) as own:
        for method in ("stream", "forward"):
            got, by_grpc = call_by_wire(own, monkeypatch, method, "lstm", {"x": X})
            assert_y(got, want)
            assert by_grpc > MIB


@pytest.mark.parametrize("stop", [Server.kill, Server.terminate])
def test_the_cpp_clients_streams_resume_on_the_next_server(models, want, play, stop):
    flags = ["--chunk=1", "--streams=3", "--snapshot-steps=8"]
    with Server(models, *FLAGS) as first:
        played = play(first, "lstm", {"x": X}, *flags, messages=10)
        wait_until(lambda: first.metric("rondo_chunks_total") == 10 * 64)
        assert mapped_blocks(first) > 0
        stop(first)
        played.go_on()
        with Server(models, *FLAGS, f"--listen={first.address}"):
            assert_y(played.result(), want)
        assert ", 3 resumptions" in played.summary


def test_a_drain_waits_until_a_handover_has_been_read(models):
    request = rondo_pb2.StreamRequest(model="lstm", opens={"ids": range(1000)})
    with Server(models, *FLAGS) as own, Rings(invite(own.address)) as link:
        link.write(frame(1, OPEN) + frame(1, MESSAGE, request.SerializeToString()))
        link.read()
        own.process.terminate()
        ids = []
        while (got := link.read())[1] == MESSAGE:  # Many times the ring.
            response = rondo_pb2.StreamResponse.FromString(got[2])
            assert response.handover
            ids += [snapshot.id for snapshot in response.snapshots]
        assert sorted(ids) == list(range(1000))
        assert rondo_pb2.Error.FromString(got[2]).code == grpc.StatusCode.UNAVAILABLE.value[0]
        assert own.wait() == 0


def test_a_message_past_the_limit_is_refused_as_by_grpc(server):
    with pytest.raises(RefusedError, match="past the server's --max-message-bytes"):
        server.call("stream", "lstm", {"x": torch.zeros(1100, 64, 64)}, "--chunk=1100")


def test_each_stream_gets_one_finish(link):
    link.write(frame(2, OPEN) + frame(2, MESSAGE, b"\xff") + frame(1, END_INPUT))
    assert {own: error.code for own, error in (link.read_finish() for _ in "12")} == {1: 0, 2: 3}
    link.write(frame(1, MESSAGE) + frame(2, CANCEL) + frame(5, OPEN) + frame(5, CANCEL))
    stream, error = link.read_finish()
    assert (stream, error.code) == (5, grpc.StatusCode.CANCELLED.value[0])
    link.write(frame(0, PING))
    assert link.read() == (0, PING, b"")


@beside_a_neighbour
def test_a_client_that_dies_leaves_nothing(server, tmp_path):
    save_file({"x": X}, tmp_path / "in")
    play = ["stream", "lstm", "-i", "in", "-o", "out", "--chunk=1", "--interval-ms=1000"]
    with background(PROGRAMS / "rondo", *play, "--server", server.address, cwd=tmp_path) as client:
        wait_until(lambda: server.metric("rondo_slots_used") == 65)
        wait_until(lambda: mapped_blocks(server) == 2)  # Earlier tests' links may still be closing.
        client.kill()


def test_a_block_cannot_shrink_or_lose_pages(link, want):
    for spoil in (
        lambda: link.file.truncate(0),
        lambda: link.file.truncate(MIB),
        lambda: link.memory.madvise(mmap.MADV_REMOVE),
    ):
        with pytest.raises(PermissionError):
            spoil()
    assert_close({"y": torch.from_numpy(link.feed(1, "lstm", 1, ROW[1:]))}, {"y": want[1:, 0]})


@pytest.mark.parametrize(
    "frames",
    [
        frame(1, 0),
        frame(1, FINISH),
        frame(1, OPEN),
        frame(2, MESSAGE),
        frame(0, CANCEL),
        frame(1, CANCEL, b"x"),
        frame(1, PING),
        HEADER.pack(2, OPEN, 4097) + b"x",
        b"".join(frame(stream, OPEN) for stream in range(2, 4098)),
    ],
    ids=range(9),
)
def test_an_impossible_frame_closes_its_link(link, frames):
    link.write(frames)
    link.await_close()


@pytest.mark.parametrize(("counter", "value"), [("SENT", 0), ("SENT", 1 << 63), ("READ", 1 << 40)])
def test_an_impossible_counter_closes_its_link(link, counter, value):
    link.counters[getattr(links, counter)] = value
    link.ring()
    if counter == "READ":  # The server looks at it once it needs room.
        link.write(frame(1, MESSAGE, chunk("lstm", 1, np.zeros((300, 64), "f"))))
    link.await_close()


@beside_a_neighbour
def test_scribbling_during_calls_harms_nobody_else(server):
    random = np.random.default_rng(0)
    requests = b"".join(frame(1, MESSAGE, chunk("lstm", at, ROW[:1])) for at in range(150))
    for _ in range(30):
        with Rings(invite(server.address)) as link:
            link.write(frame(1, OPEN) + requests)
            everything = np.frombuffer(link.memory, "u1")
            for count in (10, 100, 100_000):
                everything[random.integers(len(everything), size=count)] = random.integers(256)
                link.ring()


@beside_a_neighbour
def test_only_a_whole_memfd_is_a_block(server, tmp_path):
    with ExitStack() as stack:
        link = stack.enter_context(Link(invite(server.address)))
        regular = stack.enter_context((tmp_path / "file").open("w+b"))
        regular.truncate(MIB)
        pipe = [stack.enter_context(os.fdopen(end)) for end in os.pipe()]
        unsealable, empty, holes, past_end, shared = (
            stack.enter_context(new_file(*how)) for how in [(MIB, 0), (0,), (MIB,), (MIB,), (MIB,)]
        )
        for file in (unsealable, shared):
            populate(file).close()
        holes.write(bytes(MIB - 4096))
        sizes = map(ctypes.c_long, (MIB, MIB))  # It has as many pages, but past its end.
        assert links.LIBC.fallocate(past_end.fileno(), 1, *sizes) == 0
        assert link.offer(b"R", shared)[0].startswith(b"Ethe rings need")
        for files, cause in [
            *(
                (own, b"needs to be a memfd")
                for own in ([], [regular], pipe, [unsealable], [empty])
            ),
            *(([own], b"pages do not exist") for own in (holes, past_end)),
            ([shared], b"cannot map"),
        ]:
            assert cause in link.offer(b"B", *files)[0]
        assert link.add_block(MIB).startswith(b"K")
        link.socket.send(b"?")
        link.await_close()


@beside_a_neighbour
def test_a_blocks_pages_are_not_the_servers(server):
    def own_bytes():
        _, resident, of_files, *_ = Path(f"/proc/{server.process.pid}/statm").read_text().split()
        return (int(resident) - int(of_files)) * mmap.PAGESIZE

    before = own_bytes()
    with Link(invite(server.address)) as link:
        assert link.add_block(64 * MIB).startswith(b"K")
        assert own_bytes() < before + 16 * MIB


def test_a_client_that_reads_late_gets_every_reply(server, link, want):
    link.write(frame(2, OPEN))
    for at in range(256):
        link.write(frame(2, MESSAGE, chunk("lstm", at * len(ROW), ROW)))
    assert_y(server.call("stream", "lstm", {"x": X}), want)
    replies = [y_of(link.read()[2]) for _ in range(256)]
    assert_row(replies[0], want)


def test_a_client_that_never_reads_cannot_send_past_its_window(link):
    requests = (frame(1, MESSAGE, chunk("lstm", at, ROW[:1])) for at in range(1, 3000))
    with pytest.raises(ClosedError):
        link.write(b"".join(requests))


@beside_a_neighbour
def test_half_sent_messages_are_bounded(server):
    with ExitStack() as stack:
        senders = [stack.enter_context(Rings(invite(server.address))) for _ in range(4)]
        for link in senders:
            link.write(frame(1, OPEN) + HEADER.pack(1, MESSAGE, 16 * MIB) + bytes(15 * MIB))

        def refused():
            return [link for link in senders if link.counters[links.REPLIED]]

        wait_until(lambda: len(refused()) >= 2)
        for link in refused():
            assert "more than it has room for" in link.read_finish()[1].message


def test_a_ticket_needs_the_right_and_is_good_once(guarded):
    for token, code in [(None, "UNAUTHENTICATED"), (ADMIN, "PERMISSION_DENIED")]:
        with pytest.raises(grpc.RpcError, match=code):
            invite(guarded.address, token)
    invitation = invite(guarded.address, LAB)
    with Link(invitation), pytest.raises(ClosedError):
        Link(invitation)


def test_each_stream_is_admitted_by_its_token(guarded, want):
    with Rings(invite(guarded.address, SPEECH)) as link:
        link.write(frame(1, OPEN) + frame(2, OPEN, ADMIN.encode()))
        assert [link.read_finish()[1].code for _ in "12"] == [16, 7]
        link.write(frame(3, OPEN, SPEECH.encode()))
        assert_row(link.feed(3, "lstm", 0, ROW), want)


def test_a_caller_has_its_own_limits_and_blocks(guarded):
    def forward(token, handle):
        place = rondo_pb2.SharedBytes(block=handle, size=256)
        x = rondo_pb2.Tensor(type=rondo_pb2.DATA_TYPE_F32, shape=[1, 1, 64], shared=place)
        request = rondo_pb2.ForwardRequest(model="lstm", x=x).SerializeToString()
        with grpc.insecure_channel(guarded.address) as channel:
            method = channel.unary_unary("/rondo.v1.RondoService/Forward")
            return method(request, 120, [("authorization", f"Bearer {token}")])

    def connect(token):
        with suppress(ClosedError):
            return Link(invite(guarded.address, token))

    with wait_until(lambda: connect(LAB)) as own, wait_until(lambda: connect(LAB)):
        assert connect(LAB) is None
        handle = own.add_block(MIB)[1:]
        assert b"--max-caller-shared-bytes" in own.add_block(MIB + RING)
        assert own.add_block(RING).startswith(b"K")
        assert b"--max-caller-regions" in own.add_block(RING)
        with connect(SPEECH) as other:
            other.socket.send(b"D" + handle)
            assert other.add_block(MIB).startswith(b"K")
        with pytest.raises(grpc.RpcError, match="no such block"):
            forward(SPEECH, handle)
        assert forward(LAB, handle)
        own.socket.send(b"D" + handle)
        assert own.add_block(MIB).startswith(b"K")
        with pytest.raises(grpc.RpcError, match="no such block"):
            forward(LAB, handle)
