"""Streams whose outputs or states are large, through the Python client and the C++ one."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from harness import Server, assert_close, save_model, wait_until
from onnx.helper import make_node
from onnx_files import save_graph
from wire import StallingWire, Wire

import rondo
from rondo._snapshot_fetch import SnapshotFetch

WIDE = 1 << 16  # A step of so many floats is all the input that a stream keeps by default.


def successor(models, earlier, *flags):
    return Server(models, "--devices=cpu", f"--listen={earlier.address}", *flags)


def save_wide_head(folder, outputs):
    module = torch.nn.ModuleDict({"gru": torch.nn.GRU(2, 4), "fc": torch.nn.Linear(4, outputs)})
    save_model(folder, "m", module, {"after": [{"linear": "fc"}]})
    return module.requires_grad_(False)


def save_large_state(folder, values):
    """y is the sum of the first value of each step so far."""
    nodes = [
        make_node("Slice", ["x", "zero", "one", "one"], ["first"]),
        make_node("Add", ["s", "first"], ["t"]),
        make_node("Slice", ["t", "zero", "one", "one"], ["y"]),
    ]
    ports = {"x": [1, "width"], "s": [1, values]}, {"y": [1, 1], "t": [1, values]}
    bounds = {"zero": np.int64([0]), "one": np.int64([1])}
    save_graph(folder, "m", nodes, *ports, bounds, {"state": [{"input": "s", "output": "t"}]})


def test_a_replay_whose_outputs_are_past_the_limit_of_a_message_resumes(tmp_path):
    module, x, ids = save_wide_head(tmp_path, 10_000), torch.randn(501, 16, 2), range(16)
    with Server(tmp_path, "--devices=cpu") as first:
        stream = rondo.Client(first.address).stream("m")
        stream.open(*ids)
        for steps in x[:500].split(20):
            stream.feed_many(ids, steps.transpose(0, 1).flatten(0, 1), [20] * 16)
        first.kill()
    with successor(tmp_path, first), stream:
        assert_close({"y": stream.feed_many(ids, x[500])}, {"y": module.fc(module.gru(x)[0][500])})


@pytest.mark.parametrize("limit", ["--max-message-bytes=64KiB", "--max-steps=5", "--max-batch=4"])
def test_a_replay_fits_the_limits_that_its_chunks_did(tmp_path, limit):
    module, x = save_wide_head(tmp_path, 500), torch.randn(41, 12, 2)
    with Server(tmp_path, "--devices=cpu", limit) as first:
        stream = rondo.Client(first.address).stream("m")
        for id_ in range(12):
            stream.open(id_)
            for steps in x[:40, id_].split(5):
                stream.feed(id_, steps)
        first.kill()
    with successor(tmp_path, first, limit), stream:
        y = torch.cat([stream.feed(id_, x[40:, id_]) for id_ in range(12)])
        assert_close({"y": y}, {"y": module.fc(module.gru(x)[0][40])})


@pytest.mark.parametrize("limit", ["--max-message-bytes=256KiB", "--max-steps=5"])
def test_the_command_resumes_where_a_whole_replay_is_past_a_limit(tmp_path, limit):
    module, x = save_wide_head(tmp_path, 1000), torch.randn(300, 16, 2)
    with (
        Server(tmp_path, "--devices=cpu", limit) as first,
        ThreadPoolExecutor() as pool,
        StallingWire(first.address, 50 * 16 * 4000) as wire,  # After 50 steps.
    ):
        address, first.address = first.address, wire.address
        got = pool.submit(first.call, "stream", "m", {"x": x}, "--interval-ms=5")
        wait_until(wire.stalled.is_set)
        first.kill()
        with Server(tmp_path, "--devices=cpu", f"--listen={address}", limit):
            wire.resumed.set()
            assert_close({"y": got.result()["y"]}, {"y": module.fc(module.gru(x)[0])})
    assert "1 resumptions" in first.summary


def test_large_states_stream_and_their_snapshots_come_rarely(tmp_path):
    save_large_state(tmp_path, 2_500_000)
    ids, x = range(28), np.ones((28, WIDE), "f")
    with Server(tmp_path, "--devices=cpu") as server, Wire(server.address) as wire:
        with rondo.Client(wire.address) as client, client.stream("m") as stream:
            stream.open(*ids)
            for step in range(1, 6):
                assert stream.feed_many(ids, x).ravel().tolist() == [step] * 28
            assert stream.resumptions == 0
        assert wire.server_bytes < 29 * 10_000_000  # One snapshot of each.


def test_the_command_streams_large_states(tmp_path):
    save_large_state(tmp_path, 2_500_000)
    with Server(tmp_path, "--devices=cpu") as server:
        y = server.call("stream", "m", {"x": torch.ones(4, 28, WIDE)})["y"]
    assert y[..., 0].tolist() == [[step] * 28 for step in range(1, 5)]


@pytest.mark.parametrize("values", [10_000, 100_000])
@pytest.mark.parametrize("stop", ["kill", "terminate"])
def test_the_streams_own_snapshots_never_fail_a_request(tmp_path, values, stop):
    """A message holds two snapshots, and many are due after each of these requests."""
    save_large_state(tmp_path, values)
    limit = f"--max-message-bytes={10 * values}"
    ids, x = range(12), np.ones((12, 1), "f")
    with Server(tmp_path, "--devices=cpu", limit) as first:
        stream = rondo.Client(first.address).stream("m", snapshot_steps=2)
        stream.send(opens=range(6), ids=range(6), x=x[:6])
        stream.send(forks={id_ + 6: id_ for id_ in range(6)})
        for step in (2, 3, 4):
            assert stream.feed_many(ids, x).ravel().tolist() == [step] * 12
        assert stream.feed_many(ids, x, resets=range(6)).ravel().tolist() == [1] * 6 + [5] * 6
        assert stream.resumptions == 0
        getattr(first, stop)()
    with successor(tmp_path, first, limit), stream:
        assert stream.feed_many(ids, x).ravel().tolist() == [2] * 6 + [6] * 6


@pytest.mark.parametrize("stop", ["kill", "terminate"])
def test_a_request_takes_effect_once_where_its_server_stops_before_its_snapshots(
    tmp_path, monkeypatch, stop
):
    save_large_state(tmp_path, 100_000)
    x, ask = np.ones((1, 1), "f"), SnapshotFetch.ask
    with Server(tmp_path, "--devices=cpu") as first, ExitStack() as later:

        def stop_first(fetch, most):
            monkeypatch.undo()
            getattr(first, stop)()
            later.enter_context(successor(tmp_path, first))
            return ask(fetch, most)

        with rondo.Client(first.address).stream("m") as stream:
            stream.send(opens=[1], ids=[1], x=x)
            monkeypatch.setattr(SnapshotFetch, "ask", stop_first)
            stream.send(opens=[3], forks={2: 1}, resets=[1])
            assert stream.feed_many([1, 2, 3], x.repeat(3, 0)).ravel().tolist() == [1, 2, 1]
            assert stream.resumptions == 1


def test_a_state_that_no_message_holds_is_refused_when_it_opens(tmp_path):
    save_large_state(tmp_path, 100_000)
    with (
        Server(tmp_path, "--devices=cpu", "--max-message-bytes=64KiB") as server,
        rondo.Client(server.address).stream("m") as stream,
    ):
        with pytest.raises(rondo.RondoError, match="--max-message-bytes"):
            stream.open(1)
        wait_until(lambda: server.metric("rondo_sequences") == 0)
