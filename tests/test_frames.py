"""The config's `frame`: chunks of any length are cut and joined to the size of a call."""

import json
from itertools import pairwise

import numpy as np
import pytest
import torch
from grpc import StatusCode
from harness import RefusedError, Server, save_model, wait_until
from onnx.helper import make_node
from onnx_files import save_graph

import rondo

FRAME = 8
STATE = {"state": [{"input": "s", "output": "t"}]}
FRAMED = STATE | {"frame": FRAME}


def save_sums(folder, name, config, width="width"):
    """Each call gives its values, plus the sum of all that its sequence has had."""
    nodes = [
        make_node("ReduceSum", ["audio", "last"], ["sum"]),
        make_node("Add", ["sum", "s"], ["t"]),
        make_node("Add", ["audio", "t"], ["out"]),
    ]
    ports = {"audio": ["n", width], "s": ["n", 1]}, {"out": ["n", width], "t": ["n", 1]}
    save_graph(folder, name, nodes, *ports, {"last": np.int64([1])}, config)


def sums(values):
    frames = values[: len(values) // FRAME * FRAME].reshape(-1, FRAME)
    return frames + frames.sum(1).cumsum()[:, None]


def samples(*shape):
    """Small integers, whose sums are exact."""
    return torch.randint(-3, 4, shape).float().numpy()


def assert_equal(got, want):
    np.testing.assert_array_equal(np.asarray(got), want, strict=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("frames")
    save_sums(folder, "open", FRAMED)
    save_sums(folder, "fixed", FRAMED, FRAME)
    (folder / "unframed.onnx").symlink_to(folder / "open.onnx")
    (folder / "unframed.json").write_text(json.dumps(STATE))
    return folder


@pytest.fixture(scope="module")
def served(folder, device):
    with Server(folder, f"--devices={device}") as server:
        yield server


@pytest.fixture
def client(served):
    with rondo.Client(served.address) as client:
        yield client


@pytest.mark.parametrize("model", ["open", "fixed"])
@pytest.mark.parametrize("shape", [(-1,), (-1, 1), (1, -1), "by name"])
def test_however_values_are_cut_y_has_a_row_for_each_complete_frame(client, model, shape):
    x = samples(100)
    ends = [0, 3, 3, 8, 16, 17, 45, 53, 100]
    with client.stream(model) as stream:
        stream.open(1)
        for first, end in pairwise(ends):
            if shape == "by name":
                y = stream.feed(1, {"audio": x[None, first:end]})["out"]
            else:
                y = stream.feed(
                    1, x[first:end].reshape([end - first if n < 0 else n for n in shape])
                )
            assert_equal(y, sums(x)[first // FRAME : end // FRAME])


def test_the_reply_counts_each_chunks_frames_and_positions_count_rows(client):
    x = samples(3, 30)
    with client.stream("open") as stream:
        stream.open(0, 1, 2)
        rows = np.concatenate([x[0, :3], x[1, :18], x[2, :9]]).reshape(-1, 3)
        reply = stream.send(ids=[0, 1, 2], x=rows, lengths=[1, 6, 3], exports=[1])
        assert (reply.frames, reply.snapshots[1].position) == ([0, 2, 1], 6)
        assert_equal(reply.y, np.concatenate([sums(x[1])[:2], sums(x[2])[:1]]))

        reply = stream.send(ids=[2, 9, 0], x=np.stack([x[2, 9:24], x[1, :15], x[0, 3:18]]))
        assert (reply.frames, list(reply.errors)) == ([2, 1, 2], [9])
        zeros = np.zeros((1, FRAME), "f")
        assert_equal(reply.y, np.concatenate([sums(x[2])[1:3], zeros, sums(x[0])[:2]]))
        assert stream.send(opens=[3], ids=[3], x=x[:2, :FRAME], lengths=[2]).frames == [2]


def test_y_has_the_type_of_x_which_may_change_within_a_frame(client):
    x = samples(16)
    with client.stream("open") as stream:
        stream.open(1)
        assert_equal(stream.feed(1, x[:11].astype("d")), sums(x)[:1].astype("d"))
        assert_equal(stream.feed(1, x[11:].astype("e")), sums(x)[1:].astype("e"))


def test_a_remainder_goes_with_forks_and_snapshots_and_not_with_a_reset(client):
    x = samples(24)
    with client.stream("open") as stream:
        stream.open(1)
        stream.feed(1, x[:11])
        snapshot = stream.export(1)
        assert (snapshot.format, snapshot.remainder.data) == (2, x[8:11].tobytes())
        stream.send(forks={2: 1, 4: 1}, imports={3: snapshot})
        assert stream.export(3) == snapshot
        for id_ in (1, 2, 3):
            assert_equal(stream.feed(id_, x[11:]), sums(x)[1:])
        assert_equal(stream.feed(4, x, reset=True), sums(x))


def test_a_frame_is_not_hashed_and_a_snapshot_without_a_remainder_stays_format_1(client):
    assert client.model("open").hash == client.model("unframed").hash
    info = client.model("open")
    assert (info.frame, info.input_size, info.output_size) == (FRAME, FRAME, FRAME)
    x = samples(16)
    with client.stream("open") as framed, client.stream("unframed") as unframed:
        framed.open(1)
        framed.feed(1, x[:5])
        with pytest.raises(rondo.RondoError, match=r'5 values of an incomplete frame.*"frame"'):
            unframed.import_(1, framed.export(1))
        framed.feed(1, x[5:8])
        snapshot = framed.export(1)
        assert (snapshot.format, snapshot.HasField("remainder")) == (1, False)
        unframed.import_(1, snapshot)
        reply = unframed.send(ids=[1], x=x[None, 8:])
        assert_equal(reply.y, sums(x)[1:])
        assert reply.frames == []


def test_a_bad_chunk_or_snapshot_changes_nothing(client):
    x = samples(8)
    with client.stream("open") as stream:
        stream.open(1)
        stream.feed(1, x[:5])
        for bad, cause in (
            (np.int32([1, 2, 3]), "needs floats"),
            (samples(1, 1, 8), "needs floats"),
            ({"audio": samples(2, 8)}, r"needs floats \[1, -1\]"),  # It is a batch.
            ({"other": samples(1, 8)}, 'takes "audio" alone'),
        ):
            with pytest.raises(rondo.SequenceError, match=cause):
                stream.feed(1, bad)
        with pytest.raises(rondo.SequenceError, match="two chunks"):
            stream.feed_many([1, 1], x[:2])
        for change, cause in (
            ({"format": 1}, "format 1 and a remainder"),
            ({"remainder": {"shape": [1]}}, "remainder"),
        ):
            snapshot = stream.export(1)
            snapshot.MergeFrom(rondo.Snapshot(**change))
            with pytest.raises(rondo.SequenceError, match=cause):
                stream.import_(2, snapshot)
        assert_equal(stream.feed(1, x[5:]), sums(x))


def test_a_call_in_no_sequence_needs_whole_frames(client):
    x = samples(2, FRAME)
    assert_equal(client.forward("open", x[:, None]).y[:, 0], sums(x.ravel()))
    assert_equal(client.infer("open", {"audio": x})["out"], x + x.sum(1, keepdims=True))
    with pytest.raises(rondo.RondoError, match=r"5 values in a step.*a frame of 8"):
        client.forward("open", x[:, None, :5])
    with pytest.raises(rondo.RondoError, match=r"5 values in a step.*a frame of 8"):
        client.infer("open", {"audio": x[:, :5]})


def test_a_sequence_of_the_open_inference_protocol_is_cut_too(served):
    triton = pytest.importorskip("tritonclient.grpc")
    client, x = triton.InferenceServerClient(served.address), samples(40)

    def feed(values, **flags):
        chunk = triton.InferInput("audio", list(values.shape), "FP32")
        chunk.set_data_from_numpy(values)
        return client.infer("open", [chunk], sequence_id=7, **flags).as_numpy("out")

    feed(x[None, :3], sequence_start=True)
    assert feed(x[None, :5], sequence_start=True).shape == (0, FRAME)
    with pytest.raises(triton.InferenceServerException, match="needs floats"):
        feed(samples(2, 3))
    assert_equal(feed(x[None, 5:30]), sums(x)[:3])
    assert_equal(feed(x[None, 30:], sequence_end=True), sums(x)[3:])


@pytest.mark.parametrize("stop", ["kill", "terminate"])
def test_remainders_outlive_the_server(folder, stop):
    x = samples(2, 100)
    with Server(folder, "--devices=cpu") as first:
        stream = rondo.Client(first.address).stream("open", snapshot_steps=3)
        stream.open(0, 1)
        for begin, end in ((0, 5), (5, 6), (6, 19), (19, 30), (30, 37)):
            stream.feed_many([0, 1], x[:, begin:end])
        getattr(first, stop)()
    with Server(folder, "--devices=cpu", f"--listen={first.address}"), stream:
        y = stream.feed_many([0, 1], x[:, 37:])
        assert_equal(y, np.concatenate([sums(own)[4:] for own in x]))
        assert stream.resumptions == 1


@pytest.mark.parametrize(
    "config", [STATE, STATE | {"frame": 2 * FRAME}, FRAMED | {"overlap": 2}, {}], ids=str
)
def test_a_sequence_keeps_its_frame_through_a_restart_under_another_config(tmp_path, config):
    save_sums(tmp_path, "m", FRAMED)
    x = samples(40)
    with Server(tmp_path, "--devices=cpu") as first:
        stream = rondo.Client(first.address).stream("m")
        stream.open(1)
        stream.feed(1, x[:11])
    (tmp_path / "m.json").write_text(json.dumps(config))
    with Server(tmp_path, "--devices=cpu", f"--listen={first.address}"), stream:
        assert_equal(stream.feed(1, x[11:]), sums(x)[1:])


def test_one_callers_frame_is_never_anothers(tmp_path):
    save_sums(tmp_path, "m", FRAMED)
    x = samples(16)
    with Server(tmp_path, "--devices=cpu") as first, rondo.Client(first.address).stream("m") as old:
        old.open(1)
        own, made_up, released = (old.export(1) for _ in range(3))
    made_up.config += b"\x70\x02"  # "frame": 2
    made_up.frame = 2
    released.ClearField("config")
    (tmp_path / "m.json").write_text("{}")
    with (
        Server(tmp_path, "--devices=cpu") as second,
        rondo.Client(second.address).stream("m") as stream,
    ):
        stream.import_(1, made_up)
        assert stream.feed(1, x).shape == (8, 2)
        with pytest.raises(rondo.SequenceError, match="the config that it had"):
            stream.import_(2, released)
        stream.import_(2, own)
        assert_equal(stream.feed(2, x), sums(x))


def test_sequences_of_before_and_after_a_frame_was_added_share_a_message(tmp_path):
    save_sums(tmp_path, "m", STATE)
    x = samples(2, FRAME)
    with Server(tmp_path, "--devices=cpu") as server:
        client = rondo.Client(server.address)
        with client.stream("m") as stream:
            stream.open(0)
            (tmp_path / "m.json").write_text(json.dumps(FRAMED))
            client.reload()
            stream.open(1)
            reply = stream.send(ids=[0, 1], x=x[:, :3])
            assert reply.errors.keys() == {0}
            assert reply.errors[0].code == StatusCode.INVALID_ARGUMENT
            assert_equal(stream.feed(1, x[1, 3:]), sums(x[1]))
            assert_equal(stream.feed(0, x[:1]), sums(x[0]))


@pytest.mark.parametrize("chunk", [1, 5, 8, 30])
def test_the_command_streams_samples_in_chunks_of_any_length(served, chunk):
    x, lengths = samples(3, 45), [45, 20, 0]
    want = np.zeros((3, 5, FRAME), "f")
    for row, length in enumerate(lengths):
        want[row, : length // FRAME] = sums(x[row, :length])

    def stream(inputs, *flags):
        return served.call("stream", "open", inputs, f"--chunk={chunk}", *flags)

    assert_equal(
        stream({"x": x if chunk > 1 else x[..., None], "lengths": lengths}, "--batch-first")["y"],
        want,
    )
    assert_equal(
        stream({"x": x.T[..., None], "lengths": lengths}, "--streams=2")["y"], want.swapaxes(0, 1)
    )
    assert_equal(stream({"x": x[0]})["y"], want[0, :, None])
    assert "5 last values complete no frame" in served.summary
    assert_equal(stream({"audio": x[0].reshape(15, 1, 3)})["out"], want[0, :, None])
    assert "5 last values complete no frame" in served.summary
    stream({"x": x[0, :40]})
    assert "frame" not in served.summary


@pytest.mark.parametrize("stop", ["kill", "terminate"])
def test_the_command_keeps_remainders_across_a_stopped_server(folder, play, stop):
    x = samples(1500)
    flags = ["--chunk=5", "--snapshot-steps=53"]
    with Server(folder, "--devices=cpu") as first:
        got = play(first, "open", {"x": x}, *flags, messages=61)
        wait_until(lambda: first.metric("rondo_chunks_total") > 60)
        getattr(first, stop)()
        got.go_on()
        with Server(folder, "--devices=cpu", f"--listen={first.address}"):
            assert_equal(got.result()["y"][:, 0], sums(x))
    assert "1 resumptions" in got.summary


def test_a_frame_that_cannot_be_honoured_refuses_the_model(tmp_path):
    save_sums(tmp_path, "stateless", {"frame": FRAME})
    save_sums(tmp_path, "other", FRAMED, FRAME + 1)
    save_model(tmp_path, "native", torch.nn.GRU(FRAME, 3), {"frame": FRAME})
    causes = {"stateless": 'needs a "state"', "other": r"\[-1, 9\]", "native": "for ONNX files"}
    with Server(tmp_path, "--devices=cpu") as server:
        for model, cause in causes.items():
            with pytest.raises(RefusedError, match=cause):
                server.call("stream", model, {"x": samples(1, 1, FRAME)})
