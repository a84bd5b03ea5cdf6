"""Files that the engine cannot take, on ONNX Runtime in a child process."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from grpc import StatusCode
from harness import PROGRAMS, Server, save_model, wait_until
from inference import assert_same
from onnx import TensorProto
from onnx.helper import make_graph, make_node, make_tensor_value_info
from onnx_files import save_graph

import rondo

I64 = np.int64
FOR_EVER = {"count": I64([1 << 60])}


def save_counter(folder):
    """It counts as far as its input says, so the engine cannot know its work."""
    kinds = {"i": TensorProto.INT64, "go": TensorProto.BOOL, "sum": TensorProto.INT64}
    ports = [make_tensor_value_info(name, kind, [1]) for name, kind in kinds.items()]
    body = make_graph(
        [make_node("Identity", ["go"], ["go_on"]), make_node("Add", ["sum", "one"], ["next"])],
        "body",
        ports,
        [
            make_tensor_value_info("go_on", TensorProto.BOOL, None),
            make_tensor_value_info("next", TensorProto.INT64, None),
        ],
    )
    nodes = [make_node("Loop", ["count", "", "zero"], ["total"], body=body, name="counting")]
    weights = {"zero": I64([0]), "one": I64([1])}
    save_graph(folder, "counter", nodes, {"count": ([1], I64)}, {"total": ([1], I64)}, weights)


def save_filler(folder):
    nodes = [
        make_node("Expand", ["one", "shape"], ["all"]),
        make_node("CumSum", ["all", "axis"], ["sums"]),
    ]
    nodes.append(make_node("ReduceMax", ["sums"], ["most"]))
    weights = {"one": np.float32([1]), "axis": I64(0)}
    save_graph(folder, "filler", nodes, {"shape": ([1], I64)}, {"most": [1]}, weights)


def save_carrier(folder):
    """A state, an overlap and a lookup that can fail, beside a shape that depends on data."""
    nodes = [
        make_node("NonZero", ["x"], ["places"]),
        make_node("Size", ["places"], ["size"]),
        make_node("Gather", ["table", "size"], ["found"]),
        make_node("Add", ["s", "found"], ["t"]),
        make_node("Mul", ["x", "t"], ["y"]),
    ]
    config = {"state": [{"input": "s", "output": "t", "first": [100]}], "overlap": 1}
    ports = {"x": ["n", 3], "s": ["n", 1]}, {"y": ["n", 3], "t": ["n", 1]}
    save_graph(folder, "carrier", nodes, *ports, {"table": np.arange(5, dtype="f")}, config)


@pytest.fixture
def served(tmp_path):
    save_counter(tmp_path)
    save_model(tmp_path, "gru", torch.nn.GRU(1, 1))
    with Server(tmp_path, "--devices=cpu") as server, rondo.Client(server.address) as client:
        yield server, client


def stat_of(pid):
    """The fields after the program's name. Empty where the process is gone."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return []


def children(server):
    pids = (int(path.name) for path in Path("/proc").glob("[0-9]*"))
    return [pid for pid in pids if stat_of(pid)[1:2] == [str(server.process.pid)]]


def has_ended(pid):
    return stat_of(pid)[:1] in ([], ["Z"])


@contextmanager
def stopped(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def begin_endless_call(pool, server, client):
    """Gives the call and its process, once that is computing."""
    (child,) = children(server)
    ticks = int(stat_of(child)[11])
    call = pool.submit(client.infer, "counter", FOR_EVER)
    wait_until(lambda: int(stat_of(child)[11]) > ticks + 10)
    return call, child


def assert_counts(client):
    assert client.infer("counter", {"count": I64([7])})["total"] == [7]


def test_the_listing_names_the_node_and_the_server_has_no_onnx_runtime(served):
    server, client = served
    assert_counts(client)
    assert client.model("counter").placements[0].forward_kernel == "onnxruntime"
    assert '"counting"' in server.rondo("models").stdout
    assert "libonnxruntime" not in Path(f"/proc/{server.process.pid}/maps").read_text()


def test_a_killed_process_fails_only_its_running_call(served):
    server, client = served
    with ThreadPoolExecutor() as pool:
        running, child = begin_endless_call(pool, server, client)
        waiting = pool.submit(assert_counts, client)
        client.forward("gru", np.zeros((1, 1, 1), "f"))
        os.kill(child, signal.SIGKILL)
        with pytest.raises(rondo.RondoError, match="process ended with signal 9"):
            running.result()
        waiting.result()
    os.kill(*children(server), signal.SIGKILL)
    assert_counts(client)


def test_a_call_past_its_deadline_is_stopped(served):
    server, client = served
    (child,) = children(server)
    with rondo.Client(server.address, timeout=0.5) as hasty:

        def ends_the_process():  # A call whose time is up before it begins never gets there.
            with pytest.raises(rondo.RondoError) as error:
                hasty.infer("counter", FOR_EVER)
            assert error.value.code == StatusCode.DEADLINE_EXCEEDED
            return has_ended(child)

        wait_until(ends_the_process)
    assert_counts(client)


@pytest.mark.parametrize("stop", ["kill", "terminate"])
def test_the_process_ends_with_the_server(tmp_path, stop):
    save_counter(tmp_path)
    with (
        Server(tmp_path, "--devices=cpu", "--drain-seconds=1") as server,
        ThreadPoolExecutor() as pool,
        rondo.Client(server.address) as client,
    ):
        _, child = begin_endless_call(pool, server, client)
        getattr(server, stop)()
        wait_until(lambda: has_ended(child))


@pytest.mark.skipif(PROGRAMS.name == "sanitized", reason="AddressSanitizer's new does not throw")
def test_a_call_past_the_memory_limit_fails_alone(tmp_path):
    save_filler(tmp_path)
    flags = ["--devices=cpu", "--max-device-bytes=64MiB", "--cpu-threads=1"]
    with Server(tmp_path, *flags) as server, rondo.Client(server.address) as client:
        with pytest.raises(rondo.RondoError, match="--max-device-bytes"):
            client.infer("filler", {"shape": I64([1 << 26])})
        assert client.infer("filler", {"shape": I64([1 << 20])})["most"] == [1 << 20]


def test_sequences_keep_their_states_and_fail_alone(tmp_path, device):
    save_carrier(tmp_path)
    with (
        Server(tmp_path, f"--devices={device}") as server,
        rondo.Client(server.address) as client,
        client.stream("carrier") as stream,
    ):
        stream.open(1, 2)
        y = stream.feed_many([1, 2], np.float32([[1, 0], [1, 2]]))
        assert_same(y, np.float32([[0, 102, 0], [0, 104, 208]]))
        os.kill(*children(server), signal.SIGKILL)
        stream.import_(3, stream.export(2))
        with pytest.raises(rondo.SequenceError, match="ONNX Runtime fails") as error:
            stream.feed_many([1, 2], np.ones((2, 2), "f"))
        assert error.value.reply.errors.keys() == {2}
        assert_same(error.value.reply.y, np.float32([[0, 106, 106], [0, 0, 0]]))
        y = stream.feed_many([2, 3], np.zeros((2, 2), "f"))
        assert_same(y, np.float32([[212, 0, 0]] * 2))
        y = client.infer("carrier", {"x": np.float32([[0, 0], [0, 3]])})["y"]
        assert_same(y, np.float32([[0, 0, 0], [0, 0, 306]]))


def test_a_call_past_the_engines_limits_goes_to_the_fallback(tmp_path):
    nodes = [make_node("DFT", ["x"], ["y"], onesided=1)]
    save_graph(tmp_path, "dft", nodes, {"x": [1, "n", 1]}, {"y": [1, "m", 2]})
    session = onnxruntime.InferenceSession(tmp_path / "dft.onnx")
    with Server(tmp_path, "--devices=cpu") as server, rondo.Client(server.address) as client:
        assert client.model("dft").placements[0].forward_kernel == "graph"
        for size in (64, 16001):  # A prime length needs a factor for each input and output.
            x = {"x": torch.randn(1, size, 1).numpy()}
            assert_same(client.infer("dft", x)["y"], session.run(None, x)[0])


def test_a_long_loop_whose_passes_differ_goes_to_the_fallback(tmp_path):
    kinds = {"i": TensorProto.INT64, "go": TensorProto.BOOL, "all": TensorProto.FLOAT}
    body = make_graph(
        [
            make_node("Identity", ["go"], ["go_on"]),
            make_node("Concat", ["all", "one"], ["more"], axis=0),
        ],
        "body",
        [make_tensor_value_info(n, kind, ["k"] if n == "all" else []) for n, kind in kinds.items()],
        [
            make_tensor_value_info("go_on", TensorProto.BOOL, None),
            make_tensor_value_info("more", TensorProto.FLOAT, None),
        ],
    )
    nodes = [make_node("Size", ["x"], ["n"]), make_node("Loop", ["n", "", "x"], ["y"], body=body)]
    save_graph(tmp_path, "grow", nodes, {"x": ["n"]}, {"y": ["m"]}, {"one": np.float32([1])})
    with Server(tmp_path, "--devices=cpu") as server:
        for size, processes in ((5, 0), (2000, 1)):
            y = server.call("forward", "grow", {"x": torch.zeros(size)})["y"]
            assert y.tolist() == [0] * size + [1] * size
            assert len(children(server)) == processes
