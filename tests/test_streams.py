"""Live sequences through real servers, which die, leave and change their models meanwhile."""

import base64
import json
import shutil
import struct
import time
from contextlib import ExitStack

import pytest
import torch
from harness import RefusedError, Server, assert_close, reserve_address, run, save_model, wait_until
from torch import nn

IN_PAIRS = ["--chunk=2", "--snapshot-steps=9"]


def ragged_inputs(steps=150):
    return {
        "x": torch.randn(steps, 6, 3),
        "lengths": [steps, 0, steps - 1, 1, steps // 2, steps],
        "h0": torch.randn(2, 6, 5),
        "c0": torch.randn(2, 6, 5),
    }


def chunks(server):
    return server.metric("rondo_chunks_total")


def play_twenty_messages(play, server, inputs, *flags):
    """Of ragged_inputs, of which four sequences are still open then."""
    playback = play(server, "lstm", inputs, *IN_PAIRS, *flags, messages=20)
    wait_until(lambda: chunks(server) >= 4 * 20)
    return playback


@pytest.mark.parametrize("flags", [["--chunk=1"], ["--chunk=7", "--streams=4"], ["--chunk=999"]])
def test_a_stream_equals_one_forward_call(small_models, device, flags):
    with Server(small_models, f"--devices={device}") as server:
        ids = {"x": torch.randint(10, (3, 20)), "lengths": [20, 0, 8]}
        for model, inputs, layout in (
            ("lstm", ragged_inputs(20), []),
            ("words", ids, ["--batch-first"]),
        ):
            want = server.call("forward", model, inputs, *layout)
            assert_close(server.call("stream", model, inputs, *flags, *layout), want)
        assert server.metric("rondo_sequences_opened_total", origin="new") == 9
        assert server.metric("rondo_chunk_duration_seconds_count") > 0
        assert server.metric("rondo_slots_used") == server.metric("rondo_sequences") == 0


def test_a_head_with_a_last_step_streams_in_the_callers_type(tmp_path):
    model = nn.ModuleDict({"rnn": nn.GRU(3, 5), "out": nn.Linear(5, 2)})
    save_model(tmp_path, "head", model, {"after": [{"lastStep": True}, {"linear": "out"}]})
    inputs = {"x": torch.randn(9, 3, 3).half(), "lengths": [9, 0, 4]}
    with Server(tmp_path, "--devices=cpu") as server:
        got = server.call("stream", "head", inputs, "--chunk=4")
        assert_close(got, server.call("forward", "head", inputs), "f16")
    assert got["y"].dtype == torch.float16


@pytest.mark.parametrize("stop", ["kill", "terminate"])
def test_a_stream_loses_and_repeats_nothing_when_its_server_stops(small_models, device, play, stop):
    inputs = ragged_inputs(500)
    with Server(small_models, f"--devices={device}") as first, ExitStack() as stack:
        want = first.call("forward", "lstm", inputs)
        # The second address answers only later, so the streams begin on the first server.
        first.peers = [reserve_address()]
        got = play_twenty_messages(play, first, inputs, "--streams=2")
        getattr(first, stop)()
        got.go_on()
        second = stack.enter_context(
            Server(small_models, "--devices=cpu", f"--listen={first.peers[0]}")
        )
        assert_close(got.result(), want)
        assert "2 resumptions" in got.summary
        assert second.metric("rondo_sequences_opened_total", origin="snapshot") == 4


def test_new_streams_reach_every_replica(small_models):
    with Server(small_models, "--devices=cpu") as first, Server(small_models) as second:
        first.peers = [second.address]
        began = time.monotonic()
        first.call("stream", "lstm", {"x": torch.ones(2, 64, 3)}, "--streams=64")
        # They take turns after 16 streams, but also after a second.
        least = 64 if time.monotonic() - began < 1 else 2
        assert least <= chunks(first) == 128 - chunks(second) <= 128 - least


def test_a_replica_without_the_version_refuses_by_name(small_models, tmp_path, play):
    save_model(tmp_path, "lstm", nn.LSTM(3, 5, 2))
    with Server(small_models, "--devices=cpu") as first:
        got = play_twenty_messages(play, first, ragged_inputs())
    got.go_on()
    with (
        Server(tmp_path, "--devices=cpu", f"--listen={first.address}"),
        pytest.raises(RefusedError, match='could not resume: the snapshot is of model "lstm" ver'),
    ):
        got.result()


def test_a_stream_outlasts_a_restart_onto_a_newer_version(small_models, tmp_path, play):
    shutil.copy(small_models / "lstm.safetensors", tmp_path)
    inputs = ragged_inputs()
    with Server(tmp_path, "--devices=cpu") as first:
        want = first.call("forward", "lstm", inputs)
        got = play_twenty_messages(play, first, inputs)
    got.go_on()
    (tmp_path / "lstm/2").mkdir(parents=True)
    save_model(tmp_path / "lstm/2", "model", nn.LSTM(3, 5, 2))
    with Server(tmp_path, "--devices=cpu", f"--listen={first.address}") as second:
        assert_close(got.result(), want)
        assert chunks(second) > 0


def test_a_reload_in_mid_stream_changes_only_new_sequences(small_models, tmp_path, play):
    shutil.copy(small_models / "lstm.safetensors", tmp_path)
    inputs = ragged_inputs()
    with Server(tmp_path, "--devices=cpu", "--poll-seconds=0") as server:
        want = server.call("forward", "lstm", inputs)
        got = play_twenty_messages(play, server, inputs)
        save_model(tmp_path, "lstm", nn.LSTM(3, 5, 2))
        server.rondo("reload")
        assert_close(got.result(), want)
        wait_until(lambda: server.models()["lstm"]["retired"] == [])
        assert not server.call("stream", "lstm", inputs)["y"].allclose(want["y"], atol=0.01)


def test_a_pause_past_the_idle_limit_is_an_error_that_says_so(small_models, play):
    with Server(small_models, "--devices=cpu", "--idle-seconds=0.01") as server:
        paused = play(server, "lstm", {"x": torch.ones(2, 1, 3)}, messages=1)
        wait_until(lambda: server.metric("rondo_sequences_expired_total"))
        with pytest.raises(RefusedError, match="sequence 0 expired"):
            paused.result()
        assert server.metric("rondo_sequences_expired_total", model="lstm") == 1


def test_full_slots_and_bad_inputs_are_refused_by_name(small_models, tmp_path):
    shutil.copytree(small_models, tmp_path, dirs_exist_ok=True)
    save_model(tmp_path, "both", nn.GRU(3, 5, bidirectional=True))
    x = torch.ones(2, 2, 3)
    with Server(tmp_path, "--devices=cpu", "--max-sequences=2") as server:
        for model, inputs, cause in (
            ("lstm", {"x": torch.ones(2, 3, 3)}, "--max-sequences"),
            ("both", {"x": x}, "is bidirectional"),
            ("other", {"x": x}, 'no model "other"'),
            ("lstm", {"x": x[0]}, r"x has shape \[2, 3\]"),
            ("lstm", {"x": x[..., :2]}, r"x has shape \[2, 2\]"),
            ("lstm", {"x": x, "lengths": [1, 3]}, "2 integers from 0 to 2"),
            ("lstm", {"x": x, "h0": torch.ones(1, 2, 5)}, r"h0 has shape \[1, 2, 5\]"),
            ("words", {"x": [[10]]}, "token id"),
        ):
            with pytest.raises(RefusedError, match=cause):
                server.call("stream", model, inputs)
            wait_until(lambda: server.metric("rondo_slots_used") == 0)


def test_large_messages_work_by_default_and_past_the_limit_are_refused_by_name(tmp_path):
    save_model(tmp_path, "wide", nn.RNN(64, 64), {"recurrent": {"activation": "tanh"}})
    inputs = {"x": torch.randn(5 << 8, 16, 64)}
    with Server(tmp_path, "--devices=cpu") as server:
        want = server.call("forward", "wide", inputs)
        assert_close(server.call("stream", "wide", inputs, "--chunk=9999"), want)
    with (
        Server(tmp_path, "--devices=cpu", "--max-message-bytes=5MiB") as server,
        pytest.raises(RefusedError, match="--max-message-bytes"),
    ):
        server.call("stream", "wide", inputs, "--chunk=9999")


def test_a_stored_snapshot_of_format_1_goes_on(tmp_path, tool):
    """The hash and the fields are a stored format: a change here strands users' snapshots."""
    cell = nn.RNN(1, 1)
    for value, weight in enumerate(cell.parameters(), 1):
        nn.init.constant_(weight, value)
    save_model(tmp_path, "sum", cell, {"recurrent": {"activation": "relu"}})

    def tensor(value):
        data = base64.b64encode(struct.pack("<f", value)).decode()
        return {"type": "DATA_TYPE_F32", "shape": ["1", "1"], "data": data}

    stored = {
        "format": 1,
        "model": "sum",
        "model_version": "1",
        "model_hash": "2e42f724a3551ad514d3bd7402a8c0cdf12137b232d7732f6ec70e10f4c5e579",
        "position": "41",
        "state": [tensor(10)],
    }
    request = {
        "model": "sum",
        "imports": [{"id": 7, "snapshot": stored}],
        "chunks": {"ids": [7], "positions": [41], "lengths": [1], "x": tensor(100)},
        "exports": [7],
    }
    with Server(tmp_path, "--devices=cpu") as server:
        call = [server.address, "rondo.v1.RondoService/Stream"]
        reply = json.loads(
            run(tool("grpcurl"), "-plaintext", "-d", json.dumps(request), *call).stdout
        )
    assert reply.get("y") == tensor(127), reply
    config = "GgYKBHJlbHU="  # The model's, in binary form.
    changes = {"position": "42", "state": [tensor(127)], "config": config}
    assert reply["snapshots"][0]["snapshot"] == stored | changes


def test_a_quiet_stream_with_keepalive_pings_stays_open(quiet_stream):
    assert "0 resumptions" in quiet_stream.communicate(timeout=300)[1]
