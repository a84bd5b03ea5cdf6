"""Calls and streams by a model's own names and shapes, against ONNX Runtime."""

import asyncio
import json
import shutil

import numpy as np
import onnxruntime
import pytest
import torch
from grpc import StatusCode
from harness import RefusedError, Server, wait_until
from onnx.helper import make_node
from onnx_files import save_graph

import rondo
from rondo.v1 import rondo_pb2

CORPUS = {
    "gtcrn": {"mix": (1, 257, 1, 2)},
    "dfn3_erb_dec": {
        "emb": (1, 2, 512),
        "e3": (1, 64, 2, 8),
        "e2": (1, 64, 2, 8),
        "e1": (1, 64, 2, 16),
        "e0": (1, 64, 2, 32),
    },
    "b2w_policy": {"obs": (1, 60)},
    "nam_lstm": {"x": (16,)},
}
random = np.random.default_rng(0)


def floats(*shape):
    return random.standard_normal(shape, "f")


def save_mixer(folder):
    """It has inputs and outputs of each kind, scalars, a held input and a state of integers."""
    nodes = [
        make_node("Gather", ["table", "token"], ["embedded"]),
        make_node("Flatten", ["frame"], ["flat"]),
        make_node("MatMul", ["flat", "weight"], ["heard"]),
        make_node("Where", ["keep", "h", "speaker"], ["kept"]),
        make_node("Sum", ["embedded", "heard", "kept", "speaker"], ["sum"]),
        make_node("Tanh", ["sum"], ["next_h"]),
        make_node("Mul", ["next_h", "gain"], ["scores"]),
        make_node("ArgMax", ["scores"], ["best"], axis=1, keepdims=0),
        make_node("Greater", ["scores", "zero"], ["positive"]),
        make_node("ReduceMax", ["scores"], ["top"], keepdims=0),
        make_node("Add", ["count", "token"], ["total"]),
    ]
    i64 = np.int64
    inputs = {"token": ([1], i64), "frame": [1, 3, 2], "keep": ([1, 1], bool), "gain": []}
    inputs |= {"speaker": [1, 4], "h": [1, 4], "count": ([1], i64)}
    outputs = {"scores": [1, 4], "best": ([1], i64), "positive": ([1, 4], bool), "top": []}
    outputs |= {"next_h": [1, 4], "total": ([1], i64)}
    weights = {"table": floats(10, 4), "weight": floats(6, 4) / 4, "zero": np.float32(0)}
    config = {
        "state": [
            {"input": "h", "output": "next_h", "first": [0.5, -0.5]},
            {"input": "count", "output": "total", "keepOutput": True},
        ],
        "held": [{"input": "speaker"}],
    }
    save_graph(folder, "mixer", nodes, inputs, outputs, weights, config)


def mixer_step():
    return {
        "token": random.integers(10, size=1),
        "frame": floats(1, 3, 2),
        "keep": random.random((1, 1)) < 0.8,
        "gain": np.asarray(floats()),
    }


class Reference:
    """One sequence, call by call."""

    def __init__(self, folder, model, inputs=()):
        self._session = onnxruntime.InferenceSession(folder / f"{model}.onnx")
        self._states = json.loads((folder / f"{model}.json").read_text())["state"]
        self._carried = {}
        self.reset()
        self._carried |= inputs

    def reset(self):
        ports = {port.name: port for port in self._session.get_inputs()}
        for state in self._states:
            port, first = ports[state["input"]], state.get("first", [])
            value = np.zeros(port.shape, np.int64 if "int" in port.type else "f")
            value.flat[: len(first)] = first
            self._carried[port.name] = value

    def feed(self, inputs):
        names = [port.name for port in self._session.get_outputs()]
        outputs = dict(zip(names, self._session.run(None, inputs | self._carried), strict=True))
        for state in self._states:
            take = outputs.get if state.get("keepOutput") else outputs.pop
            self._carried[state["input"]] = take(state["output"])
        return outputs


def joined(steps):
    return {name: np.concatenate([np.atleast_1d(s[name]) for s in steps]) for name in steps[0]}


def stacked(steps):
    return {name: np.stack([step[name] for step in steps]) for name in steps[0]}


def assert_same(got, want):
    assert got.keys() == want.keys()
    for name, value in want.items():
        own = np.asarray(got[name])
        assert (own.dtype, own.shape) == (value.dtype, value.shape), name
        if value.dtype.kind == "f":
            assert np.linalg.norm(own - value) <= 1e-5 * np.linalg.norm(value), name
        else:
            assert (own == value).all(), name


@pytest.fixture(scope="module")
def folder(small_models, tmp_path_factory):
    folder = shutil.copytree(small_models, tmp_path_factory.mktemp("named"), dirs_exist_ok=True)
    save_mixer(folder)
    save_graph(folder, "open", [make_node("Relu", ["a"], ["b"])], {"a": ["n", 3]}, {"b": ["n", 3]})
    return folder


@pytest.fixture(scope="module")
def served(folder, device):
    with Server(folder, f"--devices={device}") as server:
        yield server


@pytest.fixture
def client(served):
    with rondo.Client(served.address) as client:
        yield client


def open_mixers(folder, stream, *ids):
    given = [{"speaker": floats(1, 4)} for _ in ids]
    stream.open(*ids, inputs=joined(given))
    return [Reference(folder, "mixer", own) for own in given]


def test_infer_takes_and_gives_every_kind_of_tensor(folder, served, client):
    once, step = {"speaker": floats(1, 4), "h": floats(1, 4)}, mixer_step()
    want = Reference(folder, "mixer", once).feed(step)
    assert_same(client.infer("mixer", step | once), want)
    assert_same(client.infer("mixer", {n: v.tolist() for n, v in (step | once).items()}), want)
    assert_same(served.call("forward", "mixer", step | once), want)

    async def with_torch():
        async with rondo.AsyncClient(served.address) as own:
            return await own.infer("mixer", {n: torch.tensor(v) for n, v in (step | once).items()})

    got = asyncio.run(with_torch())
    assert all(isinstance(value, torch.Tensor) for value in got.values())
    assert_same(got, want)


def test_infer_calls_a_bare_stack_by_the_names_of_forward(client):
    x, h0 = floats(4, 2, 3), floats(2, 2, 5)
    want = client.forward("lstm", x, h0=h0)
    assert_same(
        client.infer("lstm", {"x": x, "h0": h0}), {"y": want.y, "hn": want.hn, "cn": want.cn}
    )


def test_infer_names_what_is_wrong(client):
    step = mixer_step()
    whole = step | {"speaker": floats(1, 4)}
    for inputs, cause in (
        (step, '"speaker" is missing'),
        (whole | {"other": [1]}, 'no input "other"'),
        (whole | {"frame": floats(1, 6)}, r'"frame" is f32 \[1, 6\]'),
        (whole | {"token": [0.5]}, '"token" is f64'),
        (whole | {"keep": [[2]]}, '"keep" has a value that no bool holds'),
    ):
        with pytest.raises(rondo.RondoError, match=cause) as raised:
            client.infer("mixer", inputs)
        assert raised.value.code == StatusCode.INVALID_ARGUMENT
    with pytest.raises(TypeError, match="needs to be a dict"):
        client.infer("mixer", floats(1, 4))


def test_chunks_of_any_length_are_joined_along_the_first_axis(folder, client):
    info = client.model("mixer")
    assert [[port.name for port in own] for own in (info.states, info.held)] == [
        ["h", "count"],
        ["speaker"],
    ]
    with client.stream("mixer") as stream:
        references = open_mixers(folder, stream, 0, 1, 2)
        for ids, lengths in (([0, 1, 2], [1, 1, 1]), ([2, 0], [5, 2]), ([1], [3])):
            owners = np.repeat(ids, lengths)
            steps = [mixer_step() for _ in owners]
            want = [references[id_].feed(step) for id_, step in zip(owners, steps, strict=True)]
            assert_same(stream.feed_many(ids, joined(steps), lengths), joined(want))
        step = mixer_step()
        assert_same(stream.feed(1, step), joined([references[1].feed(step)]))


def test_a_reset_keeps_the_held_inputs_of_opened_forked_and_imported_sequences(folder, client):
    given = {"speaker": floats(1, 4), "h": floats(1, 4), "count": np.array([1 << 20])}
    reference = Reference(folder, "mixer", given)
    first, second = mixer_step(), mixer_step()
    with client.stream("mixer") as stream:
        reply = stream.send(opens=[1], first_inputs=given, ids=[1], x=first)
        assert_same(reply.outputs, joined([reference.feed(first)]))
        stream.send(imports={2: stream.export(1)}, forks={3: 1, 4: 1, 5: 1}, resets=[4])
        going_on = reference.feed(second)
        reference.reset()
        afresh = reference.feed(second)
        got = stream.feed_many(range(1, 6), joined([second] * 5), resets=[1, 2, 3])
        assert_same(got, joined([afresh] * 4 + [going_on]))
        assert stream.export(1).position == 2


def test_a_bare_stack_takes_names_first_states_and_resets(client):
    x, h0 = floats(3, 1, 3), floats(2, 1, 5)
    with client.stream("lstm") as stream:
        stream.open(1, inputs={"h0": h0[:, 0]})
        assert_same(stream.feed_many([1], {"x": x}, [3]), {"y": client.forward("lstm", x, h0=h0).y})
        afresh = client.forward("lstm", x).y[:, 0]
        assert_same({"y": stream.feed(1, x[:, 0], reset=True)}, {"y": afresh})


def test_a_token_id_out_of_range_fails_its_sequence_alone_and_changes_nothing(folder, client):
    ids = range(100)
    with client.stream("mixer") as stream:
        given = {"speaker": floats(1, 4)}
        stream.open(*ids, inputs=joined([given] * 100))
        reference = Reference(folder, "mixer", given)
        first, second, third = (mixer_step() for _ in range(3))
        stream.feed_many(ids, joined([first] * 100))
        reference.feed(first)
        steps = joined([second] * 100)
        steps["token"][37] = 10
        reply = stream.send(resets=[37], ids=ids, x=steps, exports=[36, 37, 38])
        assert {id_: error.code for id_, error in reply.errors.items()} == {
            37: StatusCode.INVALID_ARGUMENT
        }
        assert {id_: own.position for id_, own in reply.snapshots.items()} == {36: 2, 38: 2}
        want = reference.feed(second)
        zeros = {name: np.zeros_like(value) for name, value in want.items()}
        assert_same(reply.outputs, joined([want] * 37 + [zeros] + [want] * 62))
        assert_same(stream.feed(37, second), joined([want]))
        stream.import_(100, reply.snapshots[38])
        assert_same(stream.feed(100, third), joined([reference.feed(third)]))


def test_one_message_feeds_sequences_of_two_versions(device, tmp_path):
    save_mixer(tmp_path)
    with (
        Server(tmp_path, f"--devices={device}") as server,
        rondo.Client(server.address) as client,
        client.stream("mixer") as stream,
    ):
        references = open_mixers(tmp_path, stream, 0, 1)
        save_mixer(tmp_path)
        assert client.reload() == []
        references += open_mixers(tmp_path, stream, 2)
        steps = [mixer_step() for _ in range(4)]
        want = [references[id_].feed(step) for id_, step in zip([0, 2, 2, 1], steps, strict=True)]
        assert_same(stream.feed_many([0, 2, 1], joined(steps), [1, 2, 1]), joined(want))


def test_a_stream_names_what_is_wrong_and_goes_on(folder, client):
    step = mixer_step()
    with client.stream("mixer") as stream:
        for inputs, cause in (
            (None, '"speaker" is missing'),
            ({"speaker": floats(1, 5)}, r'"speaker" has shape \[1, 5\].*needs \[1, 4\]'),
            ({"speaker": floats(1, 4), "other": [1]}, 'no state or held input "other"'),
        ):
            with pytest.raises(rondo.RondoError, match=cause):
                stream.open(1, inputs=inputs)
        (reference,) = open_mixers(folder, stream, 1)
        for inputs, cause in (
            ({"token": step["token"]}, '"frame" is missing'),
            (step | {"speaker": floats(1, 4)}, 'no input of a step "speaker"'),
            (step | {"frame": floats(2, 3, 2)}, r'"frame" has shape \[2, 3, 2\] for 1 step'),
            (step | {"keep": [[2]]}, '"keep" has type i64; model "mixer" needs bool'),
            (floats(1, 6), "send them by name"),
        ):
            with pytest.raises(rondo.SequenceError, match=cause):
                stream.feed(1, inputs)
        with pytest.raises(rondo.SequenceError, match="sequence 9 is not open"):
            stream.feed_many([], {}, resets=[9])
        with pytest.raises(ValueError, match="a multiple of 2"):
            stream.feed_many([1], step, [2])
        with pytest.raises(ValueError, match="one step at least"):
            stream.feed_many([1], step, [0])
        assert_same(stream.feed(1, step), joined([reference.feed(step)]))


def test_a_message_whose_parts_disagree_is_refused_whole(client):
    def tensor(*shape):
        return {"type": rondo_pb2.DATA_TYPE_F32, "shape": shape, "data": floats(*shape).tobytes()}

    def chunks(length, **parts):
        return {"chunks": {"ids": [1], "positions": [0], "lengths": [length], **parts}}

    named = {"inputs": {"x": tensor(3, 1, 3)}}
    not_bool = {"type": rondo_pb2.DATA_TYPE_BOOL, "shape": [1], "data": b"\2"}
    cases = {
        "a multiple of 2": chunks(2, named=named),
        "one step at least": chunks(0, named=named),
        "both x and inputs by name": chunks(3, named=named, x=tensor(3, 3)),
        "needs to be 0 or 1": chunks(1, named={"inputs": {"x": not_bool}}),
        "but no ids": {"opens": {"inputs": {"h0": tensor(2, 5)}}},
        "both h0 or c0 and": {"opens": {"ids": [1], "h0": tensor(2, 1, 5), **named}},
    }
    requests = [rondo_pb2.StreamRequest(model="lstm", **parts) for parts in cases.values()]
    call = client._connections.for_stream().stream(own.SerializeToString() for own in requests)
    for cause, response in zip(cases, call, strict=True):
        assert cause in response.refusal.message


@pytest.mark.parametrize("stop", ["kill", "terminate"])
def test_held_inputs_resets_and_named_steps_survive_a_stopped_server(folder, device, stop):
    ids = range(5)

    def advance(stream, references, resets):
        for id_ in resets:
            references[id_].reset()
        steps = [mixer_step() for _ in range(2 * len(ids))]
        want = [references[index // 2].feed(step) for index, step in enumerate(steps)]
        assert_same(stream.feed_many(ids, joined(steps), [2] * 5, resets=resets), joined(want))

    with Server(folder, f"--devices={device}") as first:
        stream = rondo.Client(first.address).stream("mixer", snapshot_steps=9)
        references = open_mixers(folder, stream, *ids)
        for resets in ([], [], [], [0], [], [1], [2]):
            advance(stream, references, resets)
        stream.send(resets=[3])
        references[3].reset()
        getattr(first, stop)()
    with Server(folder, f"--devices={device}", f"--listen={first.address}"), stream:
        for resets in ([], [4]):
            advance(stream, references, resets)
        assert stream.resumptions == 1


def mixer_file(folder, lengths, resets):
    """A file of [steps, sequences], and what it gives."""
    rows, wanted, once = [], [], []
    for row, length in enumerate(lengths):
        once.append({"speaker": floats(1, 4), "h": floats(1, 4)})
        reference, steps, want = Reference(folder, "mixer", once[-1]), [], []
        for index in range(len(resets)):
            if resets[index, row]:
                reference.reset()
            steps.append(mixer_step())
            outputs = reference.feed(steps[-1])
            want.append({n: v if index < length else np.zeros_like(v) for n, v in outputs.items()})
        rows.append(stacked(steps))
        wanted.append(stacked(want))
    inputs, outputs = ({n: v.swapaxes(0, 1) for n, v in stacked(o).items()} for o in (rows, wanted))
    return inputs | stacked(once) | {"lengths": np.array(lengths), "resets": resets}, outputs


def test_the_command_plays_a_file_by_names(folder, served):
    resets = np.zeros((7, 3), bool)
    resets[3, 0] = True
    inputs, want = mixer_file(folder, [7, 0, 5], resets)
    assert_same(served.call("stream", "mixer", inputs, "--chunk=3", "--streams=2"), want)
    stepped = {name: inputs[name].swapaxes(0, 1) for name in [*mixer_step(), "resets"]}
    got = served.call("stream", "mixer", inputs | stepped, "--batch-first")
    assert_same(got, {name: value.swapaxes(0, 1) for name, value in want.items()})
    for changed, cause in (
        ({}, "reset at step 3, within a chunk of 2"),
        ({"resets": ~np.ones((7, 3), bool), "other": resets}, 'a tensor "other"'),
        ({"resets": ~np.ones((7, 3), bool), "h": floats(1, 4)}, r"needs to begin with \[3\]"),
        ({"token": np.zeros(7, np.int64)}, r"\[steps, sequences\] before the model's own \[1\]"),
    ):
        with pytest.raises(RefusedError, match=cause):
            served.call("stream", "mixer", inputs | changed, "--chunk=2")


def test_the_command_goes_on_by_names_across_a_killed_server(folder, device, play):
    inputs, want = mixer_file(folder, [200] * 4, random.random((200, 4)) < 0.03)
    with Server(folder, f"--devices={device}") as first:
        got = play(first, "mixer", inputs, "--snapshot-steps=50", messages=30)
        wait_until(lambda: first.metric("rondo_chunks_total") > 80)
        first.kill()
        got.go_on()
        with Server(folder, f"--devices={device}", f"--listen={first.address}"):
            assert_same(got.result(), want)
    assert "1 resumptions" in got.summary


@pytest.mark.parametrize("model", CORPUS)
def test_a_real_model_streams_in_its_own_shapes(data, device, tmp_path, model):
    for suffix in (".onnx", ".json"):
        shutil.copy(data / f"corpus/{model}{suffix}", tmp_path)
    steps = [{name: floats(*shape) for name, shape in CORPUS[model].items()} for _ in range(6)]
    reference = Reference(tmp_path, model)
    want = [reference.feed(step) for step in steps]
    with Server(tmp_path, f"--devices={device}") as server, rondo.Client(server.address) as client:
        assert_same(client.infer(model, steps[0]), want[0])
        with client.stream(model) as stream:
            stream.open(1, 2)
            assert_same(stream.feed(1, steps[0]), want[0])
            got = stream.feed_many([1, 2], joined(steps[1:] + steps[:2]), [5, 2])
            assert_same(got, joined(want[1:] + want[:2]))
        if "x" not in steps[0]:
            assert_same(server.call("stream", model, stacked(steps), "--chunk=4"), stacked(want))


def test_explain_shows_each_kind_of_model(served, client, device):
    assert "own kernels" in served.rondo("models").stdout
    for model in ("mixer", "lstm"):
        heading, *lines = served.rondo("explain", model, "--streams=8").stdout.splitlines()
        assert heading.startswith(f"{model} on {device}")
        assert lines
    assert "[77, 3]" in served.rondo("explain", "open", "--shape=a=77,3").stdout
    assert "[78, 3]" in client.explain("open", shapes={"a": (78, 3)})
    for arguments, cause in (
        (["other"], 'no model "other"'),
        (["mixer", "--streams=1000000"], "--max-batch"),
        (["mixer", "--device=none"], 'is not on "none"'),
        (["open", "--shape=a"], "as in input=1,512"),
        (["open", "--shape=c=1,3"], 'no input "c"'),
        (["open", "--shape=a=1,4"], r"needs \[-1, 3\]"),
        (["open", "--shape=a=-1,3"], "1 at least"),
        (["open", "--shape=a=99999999999,3"], "--max-message-bytes"),
    ):
        with pytest.raises(RefusedError, match=cause):
            served.rondo("explain", *arguments)
