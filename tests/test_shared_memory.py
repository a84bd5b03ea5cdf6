"""Triton's system shared memory: what it computes, who can reach it, and clients that spoil it."""

import os
import queue
import socket
import subprocess
import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import grpc
import numpy as np
import pytest
import torch
import tritonclient.grpc as triton
from deployment import background, output
from harness import PROGRAMS, Server, run, save_model, wait_until
from inference import assert_same, infer, inputs_of
from regions import SharedFile, connect, names, shared_input, shared_output
from test_connections import with_file_limit
from test_fallback import children, save_counter, stopped
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException

X = np.random.default_rng(0).normal(size=(12, 1, 3)).astype(np.float32)
Y_SHAPE, Y_BYTES = (12, 1, 5), 240
MIB = 1 << 20
FLAGS = ["--devices=cpu", "--allow-shared-memory"]
OTHER_USER = 54321

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="it needs root")


def refused(cause):
    return pytest.raises(InferenceServerException, match=cause)


@pytest.fixture(scope="module")
def server(small_models):
    with Server(small_models, *FLAGS) as running:
        yield running


@pytest.fixture
def client(server):
    with connect(server.address) as connected:
        yield connected
        connected.unregister_system_shared_memory()


@pytest.fixture(scope="module")
def want(server):
    return infer(server, "lstm", {"x": X})


@pytest.fixture
def shared():
    with ExitStack() as stack:
        yield lambda size=4096: stack.enter_context(SharedFile(size))


def forward(client, memory, name=None, **options):
    """x lies at the region's beginning, and y follows at 1024."""
    memory.write(X)
    name = name or memory.key
    outputs = [shared_output("y", name, Y_BYTES, 1024)]
    client.infer("lstm", [shared_input("x", X, name)], outputs=outputs, **options)
    return memory.read(Y_SHAPE, 1024)


def held_files(server):
    links = []
    for own in Path(f"/proc/{server.process.pid}/fd").iterdir():
        with suppress(FileNotFoundError):  # A connection may close meanwhile.
            links.append(own.readlink())
    return [link for link in links if link.name.startswith("rondo-test-")]


def test_tritons_own_utilities_pass_tensors_both_ways(client, want):
    shm = pytest.importorskip(
        "tritonclient.utils.shared_memory", reason="./dev perf-analyzer-test installs it"
    )
    key = f"/rondo-test-{uuid.uuid4().hex}"
    client.unregister_cuda_shared_memory()
    memory = shm.create_shared_memory_region("own", key, 4096)
    try:
        shm.set_shared_memory_region(memory, [X])
        client.register_system_shared_memory("own", key, 4096)
        outputs = [shared_output("y", "own", Y_BYTES, 1024)]
        y = client.infer("lstm", [shared_input("x", X, "own")], outputs=outputs).get_output("y")
        assert_same(shm.get_contents_as_numpy(memory, np.float32, y.shape, 1024), want["y"])
    finally:
        shm.destroy_shared_memory_region(memory)


def test_tensors_in_regions_and_in_the_message_mix(server, client, shared):
    memory, h0, c0 = shared(), *np.random.default_rng(1).normal(size=(2, 2, 1, 5)).astype("f")
    want = infer(server, "lstm", {"x": X, "h0": h0, "c0": c0})
    memory.write(b"\xff" * 4096)
    memory.write(h0, 101 + 2)
    client.register_system_shared_memory("part", memory.key, 1000, offset=101)
    x, c = inputs_of({"x": X, "c0": c0})
    outputs = [shared_output("y", "part", 500, 300), triton.InferRequestedOutput("cn")]
    result = client.infer("lstm", [x, shared_input("h0", h0, "part", 2), c], outputs=outputs)
    assert tuple(result.get_output("y").shape) == Y_SHAPE
    assert result.get_response().raw_output_contents[0] == b""
    assert_same(memory.read(Y_SHAPE, 401), want["y"])
    assert_same(result.as_numpy("cn"), want["cn"])
    after = memory.path.read_bytes()
    assert set(after[:103] + after[143:401] + after[641:]) == {255}


def test_regions_are_listed_until_they_are_unregistered(server, client, shared):
    assert "system_shared_memory" in client.get_server_metadata().extensions
    memory = shared().register(client, "a")
    client.register_system_shared_memory("b", memory.key, 10, offset=20)
    (b,) = client.get_system_shared_memory_status("b").regions.values()
    assert (b.name, b.key, b.offset, b.byte_size) == ("b", memory.key, 20, 10)
    client.unregister_system_shared_memory("a")
    assert names(client) == {"b"}
    with refused("is not registered"):
        forward(client, memory, "a")
    with refused("is not registered"):
        client.get_system_shared_memory_status("a")
    client.unregister_system_shared_memory()
    assert not names(client)
    assert not held_files(server)


@pytest.mark.parametrize("streaming", [False, True])
def test_a_sequence_runs_in_a_region(client, shared, want, streaming):
    memory, replies = shared().register(client), queue.Queue()
    memory.write(X)
    client.start_stream(lambda result, error: replies.put(error))
    for at in range(12):
        (client.async_stream_infer if streaming else client.infer)(
            "lstm",
            [shared_input("x", X[:1], memory.key, 12 * at)],
            outputs=[shared_output("y", memory.key, 20, 1024 + 20 * at)],
            sequence_id=1,
            sequence_start=at == 0,
            sequence_end=at == 11,
        )
    assert not any(replies.get(timeout=120) for _ in range(12 * streaming))
    assert_same(memory.read(Y_SHAPE, 1024), want["y"])


def test_a_sequence_outlasts_a_bad_input_and_ends_with_a_lost_output(client, shared, want):
    memory = shared().register(client)
    memory.write(X)

    def step(at, region=memory.key, room=20):
        x, y = shared_input("x", X[:1], region, 12 * at), shared_output("y", memory.key, room, 1024)
        client.infer("lstm", [x], outputs=[y], sequence_id=2, sequence_start=at == 0)
        return memory.read((1, 5), 1024)

    step(0)
    with refused("is not registered"):
        step(1, region="other")
    assert_same(step(1), want["y"][1])
    with refused("has 20 bytes, and was given only 19 .* ends sequence 2"):
        step(2, room=19)
    with refused("is not open"):
        step(2)


def test_bytes_outside_an_object_or_a_region_are_refused(client, shared):
    memory = shared()
    for offset, size in ((0, 4097), (4096, 1), (2**64 - 1, 2), (2, 2**64 - 1)):
        with refused("has 4096 bytes, which is too few"):
            client.register_system_shared_memory("a", memory.key, size, offset)
    client.register_system_shared_memory("a", memory.key, 200, 100)
    for offset, cause in ((57, "too few"), (2**63 - 1, "too few"), (-1, "integers from 0")):
        with refused(cause):
            client.infer("lstm", [shared_input("x", X, "a", offset)])
    with refused("too few"):
        client.infer("lstm", inputs_of({"x": X}), outputs=[shared_output("y", "a", Y_BYTES)])
    with refused("140"):
        client.infer("lstm", [triton.InferInput("x", X.shape, "FP32").set_shared_memory("a", 140)])
    assert not any(memory.path.read_bytes())


def test_parameters_that_are_incomplete_or_beside_contents_are_refused(server, client, shared):
    region = {"shared_memory_region": {"string_param": shared().register(client).key}}
    size = {"shared_memory_byte_size": {"int64_param": 12}}
    x = {"name": "x", "datatype": "FP32", "shape": [1, 1, 3]}
    with grpc.insecure_channel(server.address) as channel:
        call = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer
        for tensor, raw, cause in (
            ({"parameters": region}, [], "needs a string"),
            ({"parameters": size}, [], "needs a string"),
            ({"parameters": region | size, "contents": {"fp32_contents": [0] * 3}}, [], "both"),
            ({"parameters": region | size}, [bytes(12)], "0 inputs outside shared memory"),
        ):
            request = {"model_name": "lstm", "inputs": [x | tensor], "raw_input_contents": raw}
            with pytest.raises(grpc.RpcError, match=cause):
                call(service_pb2.ModelInferRequest(**request))


def test_a_key_is_only_the_name_of_a_regular_file(client, shared, tmp_path):
    outside, memory = tmp_path / "outside", shared()
    outside.write_bytes(bytes(4096))
    paths = [str(outside), f"/../..{outside}", f"/../shm{memory.key}", f"{memory.key}/"]
    for key in (*paths, "", "/", "/.", "..", f"{memory.key}\0x", "x" * 256):
        with refused("and no path"):
            client.register_system_shared_memory("a", key, 0)
    memory.path.unlink()
    with refused("create it first"):
        memory.register(client)
    for make in (lambda path: path.symlink_to(outside), os.mkfifo):
        make(memory.path)
        with refused("a regular file"):
            memory.register(client)
        memory.path.unlink()
    assert not names(client)


def test_a_region_stays_the_file_that_was_checked(client, shared, tmp_path):
    outside, memory = tmp_path / "outside", shared().register(client)
    outside.write_bytes(bytes(4096))
    memory.path.unlink()
    memory.path.symlink_to(outside)
    client.infer("lstm", inputs_of({"x": X}), outputs=[shared_output("y", memory.key, Y_BYTES)])
    assert not any(outside.read_bytes())


def test_callers_cannot_reach_each_others_regions(small_models, shared, want, tmp_path):
    rights = {"a": "infer", "b": "infer", "c": "admin"}
    (tmp_path / "tokens").write_text("".join(f"{n} {r} {n * 16}\n" for n, r in rights.items()))
    a, b, c = ({"headers": {"authorization": f"Bearer {name * 16}"}} for name in rights)
    with (
        Server(small_models, *FLAGS, f"--tokens={tmp_path}/tokens") as server,
        connect(server.address) as client,
    ):
        first, link = shared().register(client, "own", **a), shared()
        link.path.unlink()
        link.path.hardlink_to(first.path)
        for same in (first, link):
            with refused("another caller has registered"):
                same.register(client, "other", **b)
        with refused("is not registered"):
            forward(client, first, "own", **b)
        with refused("infer"):
            shared().register(client, **c)
        assert not names(client, **b)
        assert_same(forward(client, shared().register(client, "own", **b), "own", **b), want["y"])
        assert not first.read(Y_SHAPE, 1024).any()
        client.unregister_system_shared_memory(**b)
        assert_same(forward(client, first, "own", **a), want["y"])


# Registers an object as "own", prints the outcome and the regions that it sees, and waits.
CLIENT = """
import os, sys, grpc
from tritonclient.grpc import InferenceServerClient
address, key, user = sys.argv[1:]
client = InferenceServerClient(address)
os.setuid(int(user))
seen = None
try:
    seen = list(client.get_system_shared_memory_status().regions)
    client.register_system_shared_memory("own", key, 4096)
    print("registered", seen, flush=True)
except Exception as error:
    print(error, seen, flush=True)
sys.stdin.read()
"""


@contextmanager
def process_with(address, memory, user=None, before=()):
    """Yields what the client has printed, and then kills it."""
    command = [*before, sys.executable, "-c", CLIENT, address, memory.key, user or os.geteuid()]
    with background(*command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield process.stdout.readline()


@as_root
@pytest.mark.parametrize("over", ["127.0.0.1", "[::1]", "unix"])
def test_users_cannot_reach_each_others_memory(small_models, shared, socket_path, want, over):
    if over == "[::1]" and not socket.has_dualstack_ipv6():
        pytest.skip("no IPv6 here")
    listen = f"--listen=127.0.0.1:0,{f'unix:{socket_path}' if over == 'unix' else f'{over}:0'}"
    with Server(small_models, *FLAGS, listen) as server:
        address = server.log.split("listening on ")[1].split()[2]
        socket_path.parent.chmod(0o755)
        if over == "unix":
            socket_path.chmod(0o777)
        mine, theirs = shared(), shared()
        mine.path.chmod(0o666)
        os.chown(theirs.path, OTHER_USER, -1)
        with connect(address) as client:
            with refused(r"client's user \(0\) owns"):
                theirs.register(client)
            mine.register(client, "own")
            with process_with(address, mine, OTHER_USER) as said:
                assert f"client's user ({OTHER_USER}) owns []" in said
            with process_with(address, theirs, OTHER_USER) as said:
                assert said == "registered []\n"
                assert_same(forward(client, mine, "own"), want["y"])


@as_root
def test_a_remote_client_is_refused(small_models, shared, tool):
    """Each end is in a network namespace of its own."""
    ip, near, far = tool("ip"), *(f"rondo-{uuid.uuid4().hex[:8]}" for _ in range(2))
    with ExitStack() as stack:
        for space in (near, far):
            if run(ip, "netns", "add", space).returncode != 0:
                pytest.skip("no network namespaces here")
            stack.callback(output, ip, "netns", "delete", space)
        output(ip, "-n", near, "link", "add", "own", "type", "veth", "peer", "own", "netns", far)
        for space, address in ((near, "192.0.2.1/30"), (far, "192.0.2.2/30")):
            output(ip, "-n", space, "address", "add", address, "dev", "own")
            for link in ("own", "lo"):
                output(ip, "-n", space, "link", "set", link, "up")
        program = ip, "netns", "exec", near, PROGRAMS / "rondo-server"
        with Server(small_models, *FLAGS, "--listen=192.0.2.1:0", program=program) as server:
            for space, outcome in ((far, "only for a known user"), (near, "registered")):
                direct = "env", "no_grpc_proxy=192.0.2.1", ip, "netns", "exec", space
                with process_with(server.address, shared(), before=direct) as said:
                    assert outcome in said


def register_once_closed(memory, client, name):
    """The server sees a connection close a moment after its client does."""

    def attempt():
        with suppress(InferenceServerException):
            return memory.register(client, name)

    wait_until(attempt)


def test_a_client_that_died_blocks_no_successor_and_leaves_nothing(server, client, shared, want):
    first, second = shared(), shared()
    with process_with(server.address, first) as said:
        assert said.startswith("registered")
        with refused("is in use with another key"):
            second.register(client, "own")
    register_once_closed(second, client, "own")
    assert_same(forward(client, second, "own"), want["y"])
    client.unregister_system_shared_memory()
    with process_with(server.address, first):
        assert held_files(server)
    first.path.unlink()
    wait_until(lambda: not names(client) and not held_files(server))


def test_a_region_outlasts_its_connection_and_may_be_registered_again(server, client, shared, want):
    with connect(server.address) as other:
        memory = shared().register(other).register(client).register(other)
    assert_same(forward(client, memory), want["y"])


@pytest.mark.parametrize("flag", ["--max-regions", "--max-caller-regions"])
def test_at_the_limit_only_abandoned_regions_make_room(small_models, shared, flag):
    memory = shared()
    with Server(small_models, *FLAGS, f"{flag}=3") as server, connect(server.address) as client:
        memory.register(client, "live")
        with connect(server.address) as other:
            memory.register(other, "older").register(other, "newer")
            with refused(flag):
                memory.register(client, "last")
        register_once_closed(memory, client, "last")
        assert names(client) == {"live", "newer", "last"}
        assert len(held_files(server)) == 3


def test_regions_cannot_take_all_open_files(small_models, shared):
    memory, program = shared(), with_file_limit(128, 128)
    with Server(small_models, *FLAGS, program=program) as server, connect(server.address) as client:
        assert "--max-regions is lowered to 16" in server.log
        for index in range(16):
            memory.register(client, str(index))
        with refused("--max-regions"):
            memory.register(client)


def test_an_object_that_has_shrunk_fails_the_call_and_does_not_grow(client, shared, want):
    memory = shared().register(client)
    os.truncate(memory.path, 100)
    with refused("has 100 bytes"):
        client.infer("lstm", [shared_input("x", X, memory.key)])
    with refused("has 100 bytes"):
        client.infer("lstm", inputs_of({"x": X}), outputs=[shared_output("y", memory.key, Y_BYTES)])
    assert memory.path.read_bytes() == bytes(100)
    os.truncate(memory.path, 4096)
    assert_same(forward(client, memory), want["y"])


@pytest.mark.parametrize("fault", ["shrink", "scribble"])
def test_a_client_that_spoils_its_object_during_calls_harms_no_other(
    server, client, shared, want, fault
):
    ids = np.ones((64, 512), np.int64)
    memory, sound, stop = shared(MIB).register(client), shared().register(client), threading.Event()
    words = infer(server, "words", {"x": ids})["y"]

    def spoil():
        while not stop.is_set():
            if fault == "shrink":
                os.truncate(memory.path, 0)
                os.truncate(memory.path, MIB)
            else:  # Far outside the embedding. Only one byte differs, so no read finds a third id.
                memory.write(np.int64([(1 << 40) + 1]), ids.nbytes - 8)
                memory.write(ids)

    memory.write(ids)
    x = shared_input("x", ids, memory.key)
    outputs = [shared_output("y", memory.key, words.nbytes, ids.nbytes)]
    with ThreadPoolExecutor() as pool:
        spoiling = pool.submit(spoil)
        try:
            for _ in range(50):
                try:
                    client.infer("words", [x], outputs=outputs)
                except InferenceServerException as error:
                    assert error.status() == "StatusCode.INVALID_ARGUMENT"  # noqa: PT017
                else:
                    if fault == "scribble":
                        assert_same(memory.read(words.shape, ids.nbytes), words)
                assert_same(forward(client, sound), want["y"])
        finally:
            stop.set()
        spoiling.result()
    assert memory.path.stat().st_size == MIB


def test_a_region_that_is_unregistered_during_a_call_is_not_written(tmp_path, shared):
    save_counter(tmp_path)
    count, replies = inputs_of({"count": np.int64([7])}), queue.Queue()
    with Server(tmp_path, *FLAGS) as server, connect(server.address) as client:
        memory = shared().register(client)
        client.start_stream(lambda result, error: replies.put(error))
        with stopped(*children(server)):  # The process that computes the call.
            total = shared_output("total", memory.key, 4096)
            client.async_stream_infer("counter", count, outputs=[total])
            client.async_stream_infer("absent", count)
            assert "absent" in str(replies.get(timeout=120))  # So the first has been read.
            client.unregister_system_shared_memory()
            assert not held_files(server)
        assert "is not registered" in str(replies.get(timeout=120))
        assert not any(memory.path.read_bytes())


def test_an_input_is_counted_before_it_is_read(small_models, shared):
    flags = ["--max-memory-bytes=256MiB", "--max-message-bytes=1GiB"]
    with Server(small_models, *FLAGS, *flags) as server, connect(server.address) as client:
        memory, before = shared(2048 * MIB).register(client), server.memory("VmHWM")  # All holes.
        for mebibytes, cause in ((1200, "--max-message-bytes"), (300, "--max-memory-bytes")):
            x = np.broadcast_to(np.float32(0), (mebibytes * MIB // 12, 1, 3))
            with refused(cause):
                client.infer("lstm", [shared_input("x", x, memory.key)])
        assert server.memory("VmHWM") < before + 50 * MIB
        assert memory.path.stat().st_blocks == 0


@pytest.mark.little_memory
def test_the_pages_that_the_server_adds_are_bounded_beyond_their_regions(tmp_path, shared):
    save_model(tmp_path, "wide", torch.nn.GRU(1, 64))
    x, size = inputs_of({"x": np.ones((128, 128, 1), "f")}), 4 * MIB
    flags = ["--max-memory-bytes=256MiB"]
    with Server(tmp_path, *FLAGS, *flags) as server, connect(server.address) as client:

        def fill(memory):
            memory.register(client)
            client.infer("wide", x, outputs=[shared_output("y", memory.key, size)])
            client.unregister_system_shared_memory()
            return memory

        filled = [fill(shared(size)) for _ in range(16)]
        with refused("a quarter of --max-memory-bytes"):
            fill(shared(size))
        fill(filled[0])
