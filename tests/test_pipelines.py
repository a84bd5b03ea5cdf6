"""A pipeline in the folder of models, and its sequences on the wire."""

import json
import re
import shutil

import grpc
import numpy as np
import pytest
import torch
import tritonclient.grpc as triton
from harness import Server, save_model, wait_until
from onnx.helper import make_node
from onnx_files import save_graph
from pipelines import (
    STFT,
    assert_near,
    bare_stream,
    cut,
    joined,
    noise,
    save_pipeline,
    stream_whole,
    to_tensor,
)
from safetensors.torch import save_file
from spans import Collector, Parent

import rondo
from rondo.v1 import rondo_pb2

FILTER = [{"frame": {"size": 8, "hop": 4}}, {"model": "gru", "name": "rows"}]
FILTER.append({"overlapAdd": {}, "name": "sound"})
LONG = 140_000  # Samples, which the receiving thread does not resample.
BOTH = {"outputs": ["sound", "rows"]}
REFUSED = {
    "missing": ([{"model": "absent"}], 'member "absent" is not served'),
    "ring_a": ([{"model": "ring_b"}], 'cycle: "ring_a" -> "ring_b" -> "ring_a"'),
    "ring_b": ([{"model": "ring_a"}], "cycle"),
    "itself": ([{"model": "itself"}], 'cycle: "itself" -> "itself"'),
    "ahead": ([STFT | {"takes": ["b"]}, {"istft": {}, "name": "b"}], "does not come before it"),
    "unknown": ([STFT | {"takes": ["b"]}], 'stage 1 (stft): "takes" has "b"'),
    "twice": ([STFT | {"name": "audio"}], 'the name "audio" is taken'),
    "sizes": (
        [STFT, {"model": "gru"}],
        'stage 2 (model "gru"): its input "x" is [8], and gets 514',
    ),
    "no_stft": ([{"istft": {}}], "stage 1 (istft): it takes what comes of an stft stage"),
    "two_stfts": ([STFT, STFT], "stage 2 (stft): it takes audio"),
    "gaps": ([{"stft": {"size": 8, "hop": 8}}, {"istft": {}}], "lose some samples"),
    "window": ([{"stft": {"size": 8, "window": "hanning"}}], '"hanning"'),
    "hop": ([{"frame": {"size": 8, "hop": 9}}], '"hop" is 9'),
    "empty": ([{}], "it needs one of model"),
    "none": ([], "has no stage"),
    "typo": ([{"sftf": {}}], "sftf"),
    "two_ways": ([{"model": "both_ways"}], "bidirectional"),
    "centred_steps": ([FILTER[0], {"model": "centred"}], "looks ahead in time"),
    "overlaps": ([{"frame": {"size": 128, "hop": 1}}, {"overlapAdd": {}}], "a larger hop"),
    "prime": ([{"stft": {"size": 4093}}], "too large a factor"),
    "huge": ([{"frame": {"size": 2**20, "hop": 1}}], "values in a step"),
    "one_factor": ([{"multiply": {}}], "it takes two values"),
    "rates": ([{"resample": {"rate": 44101}}], "too small a common divisor"),
}


def save_gru(path, seed):
    torch.manual_seed(seed)
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(torch.nn.GRU(8, 8).state_dict(), path)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pipelines")
    save_gru(folder / "gru.safetensors", 0)
    save_model(folder, "both_ways", torch.nn.GRU(8, 4, bidirectional=True))
    save_pipeline(folder, "filter", FILTER, **BOTH)
    save_pipeline(folder, "gru.sound", FILTER)
    save_pipeline(folder, "same", [{"resample": {"rate": 16000}}])
    for name, (stages, _) in REFUSED.items():
        save_pipeline(folder, name, stages)
    save_pipeline(folder, "no_rate", FILTER, 0)
    save_pipeline(folder, "other_keys", FILTER, frame=8)
    save_model(folder, "weighty", torch.nn.GRU(8, 8), {"sampleRate": 16000, "pipeline": FILTER})
    text = (folder / "filter.json").read_text()
    (folder / "wide.json").write_text(text, "utf-16")
    (folder / "nested").mkdir()
    (folder / "nested/config.json").write_text(f"// Mine.\r\n{text}", "utf-8-sig")
    (folder / "slip.json").write_text(text.replace("pipeline", "pipline"))
    notes = {"notes": {"pipeline": ["tagger"]}, "words": {"the": 1, "pipeline": 2}}
    notes |= {"gru.meta": {"sample_rate": 16000}, "gru.labels": {"outputs": ["speech"]}}
    for name, note in notes.items():
        (folder / f"{name}.json").write_text(json.dumps(note))
    weights = {"w": np.ones((8, 8, 3), np.float32)}
    centred = make_node("Conv", ["x", "w"], ["y"], pads=[1, 1])
    save_graph(folder, "centred", [centred], {"x": [1, 8, "t"]}, {"y": [1, 8, "t"]}, weights)
    save_graph(folder, "negate", [make_node("Neg", ["x"], ["y"])], {"x": ["n", 8]}, {"y": ["n", 8]})
    save_pipeline(folder, "windows", [{"frame": {"size": 80}}, {"model": "centred"}])
    save_pipeline(folder, "frames", [FILTER[0], {"model": "negate"}])
    with Server(folder, "--devices=cpu", "--allow-training") as server:
        yield server


def whole(server, x, rate=16000, model="filter"):
    with rondo.Client(server.address) as client:
        return client.infer(model, {"audio": x, "sample_rate": np.array(rate)})


def assert_same(got, want):
    assert got.keys() == want.keys()
    for name, values in want.items():
        assert_near(got[name], values)


def test_a_config_that_cannot_work_is_refused_by_name(served):
    causes = {name: cause for name, (_, cause) in REFUSED.items()}
    causes |= {"no_rate": '"sampleRate"', "other_keys": "frame", "wide": "not UTF-8"}
    causes |= {"weighty": "no weights beside it", "slip": "pipline"}
    refusals = {name: model.get("refusal", "") for name, model in served.models().items()}
    for name, cause in causes.items():
        assert cause in refusals.pop(name), name
    members = ["both_ways", "centred", "gru", "negate"]
    pipelines = ["filter", "frames", "gru.sound", "nested", "same", "windows"]
    assert refusals == dict.fromkeys(members + pipelines, "")


def test_names_and_places_are_no_part_of_the_hash(served):
    models = served.models()
    assert models["nested"]["hash"] == models["filter"]["hash"] != models["gru.sound"]["hash"]


def test_sequences_of_any_rates_share_messages_and_end_apart(served):
    rates = {1: 8000, 2: 16000, 3: 44100, 4: 48000}
    sounds = {key: noise(700 * key, key) for key in rates}
    chunks = {key: cut(x, key, 300) for key, x in sounds.items()}
    parts = {key: [] for key in rates}
    with bare_stream(served, "filter") as stream:
        stream.call(rates=rates)
        while now := {key: own.pop(0) for key, own in chunks.items() if own}:
            outputs = stream.call(now, closes=[key for key in now if not chunks[key]])
            for key, own in zip(now, outputs, strict=True):
                parts[key].append(own)
    for key, rate in rates.items():
        assert_same(joined(parts[key]), whole(served, sounds[key], rate))


@pytest.mark.parametrize("rate", [8000, 44100])
def test_long_chunks_give_what_short_ones_do(served, rate):
    x = noise(3 * LONG)
    want = stream_whole(served, "filter", np.array_split(x, 30), rate)
    assert_same(whole(served, x, rate), want)
    chunks = np.split(x, np.cumsum([100, 100, LONG, 100, LONG, 100]))
    assert_same(stream_whole(served, "filter", chunks, rate, wait=False), want)


def test_a_long_recording_is_resampled_as_its_preparation(tmp_path):
    """That has a thread of the model's own, so the one that received it goes on to others."""
    save_pipeline(tmp_path, "same", [{"resample": {"rate": 16000}}])
    with (
        Collector() as collector,
        Server(tmp_path, "--devices=cpu", f"--otlp-endpoint={collector.url}") as server,
        grpc.insecure_channel(server.address) as channel,
    ):
        whole(server, noise(100), model="same")  # It is compiled by now.
        for samples, rate, prepared in [
            (LONG, 48000, True),
            (LONG, 16000, False),
            (99, 8000, False),
        ]:
            inputs = {"audio": to_tensor(noise(samples)), "sample_rate": to_tensor(np.int64(rate))}
            request, parent = rondo_pb2.InferRequest(model="same", inputs=inputs), Parent()
            infer = channel.unary_unary("/rondo.v1.RondoService/Infer")
            infer(request.SerializeToString(), metadata=[("traceparent", str(parent))])
            (span,) = collector.requests(parent)
            wait = collector.parts(span)[0]
            assert (wait.attributes["rondo.preparation_seconds"] > 0) == prepared


@pytest.mark.parametrize("rate", [16000, 44100])
def test_snapshots_forks_and_resets_carry_the_rate_and_the_tail(served, rate):
    x = noise(3000)
    with bare_stream(served, "filter") as stream:
        stream.call(rates={1: rate})
        head = stream.call({1: x[:1111]})
        stream.call(forks={"ids": [2, 3], "parents": [1, 1]})
        # It is exported, so its close flushes nothing.
        head += stream.call({1: x[1111:1500]}, exports=[1], closes=[1])
        (saved,) = stream.response.snapshots
        assert (saved.snapshot.format, saved.snapshot.samples) == (3, 1500)
        chunks = {1: x[1500:], 2: x[1111:], 3: x}
        ends = stream.call(chunks, imports=[saved], resets=[3], closes=[1, 2, 3])
    for parts in [[*head, ends[0]], [head[0], ends[1]], [ends[2]]]:
        assert_same(joined(parts), whole(served, x, rate))


def test_a_chunk_with_an_error_has_no_rows_and_changes_nothing(served):
    x = noise(900)
    with bare_stream(served, "filter") as stream:
        stream.call(opens={"ids": [1, 2]})
        stream.positions[1] = 5
        stream.send({1: x[:400], 2: x}, closes=[1, 2])
        failed, other = stream.receive()
        assert [error.id for error in stream.response.errors] == [1]
        assert [len(rows) for rows in failed.values()] == [0, 0]
        stream.positions[1] = 0
        (again,) = stream.call({1: x}, closes=[1])
    assert_same(other, whole(served, x))
    assert_same(again, other)


def test_int16_is_clipped_and_never_wraps(served):
    square = np.int16(np.tile(np.repeat([32767, -32768], 50), 20))
    got = whole(served, square, 48000, "same")["y"]
    exact = whole(served, np.float32(square / 32768), 48000, "same")["y"]
    assert abs(exact).max() > 1.1
    np.testing.assert_array_equal(got, np.int16(np.round(exact * 32768).clip(-32768, 32767)))


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ({"audio": np.zeros((9, 2), np.float32)}, "one channel"),
        ({"audio": np.zeros(9, np.int32)}, "as i16, or as floats"),
        ({"audio": noise(9), "sample_rate": np.array(96000)}, "from 8000 to 48000"),
        ({"audio": noise(9), "sample_rate": np.array(16000.0)}, "an integer"),
        ({"x": noise(9)}, 'has no input "x"'),
        ({"sample_rate": np.array(16000)}, '"audio" is missing'),
    ],
)
def test_a_bad_recording_is_refused(served, inputs, cause):
    request = rondo_pb2.InferRequest(
        model="filter", inputs={name: to_tensor(value) for name, value in inputs.items()}
    )
    with grpc.insecure_channel(served.address) as channel, pytest.raises(grpc.RpcError) as raised:
        channel.unary_unary("/rondo.v1.RondoService/Infer")(request.SerializeToString(), 120)
    assert raised.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert cause in raised.value.details()


def test_forward_and_trainers_say_what_to_do_instead(served):
    with rondo.Client(served.address) as client:
        with pytest.raises(rondo.RondoError, match='by the name "audio"'):
            client.forward("filter", noise(64).reshape(1, 1, 64))
        with pytest.raises(rondo.RondoError, match="as floats at its own rate"):
            client.backward("filter", {"audio": np.zeros(9, np.int16)}, dy={"sound": noise(9)})
        with pytest.raises(rondo.RondoError, match="train its members"):
            client.create_trainer("filter", rondo.Optimizer(kind="sgd", learning_rate=1))


@pytest.mark.parametrize(
    "change", [{"samples": 1}, {"samples": -1}, {"samples": 2**62}, {"sample_rate": 1}]
)
def test_a_snapshot_whose_counts_disagree_is_refused(served, change):
    with bare_stream(served, "filter") as stream:
        stream.call({1: noise(1000)}, {1: 44100}, exports=[1], closes=[1])
        (saved,) = stream.response.snapshots
        saved.snapshot.MergeFrom(rondo_pb2.Snapshot(**change))
        stream.send(imports=[saved])
        stream.receive()
        assert "wrote no such snapshot" in stream.response.errors[0].error.message


def test_a_snapshot_brings_no_pipeline_to_a_model_that_is_none(served):
    with bare_stream(served, "filter") as stream:
        stream.call(opens={"ids": [1]}, exports=[1])
        (saved,) = stream.response.snapshots
    saved.snapshot.model = "gru"
    with bare_stream(served, "gru") as stream:
        stream.send(imports=[saved])
        stream.receive()
        assert "this server has" in stream.response.errors[0].error.message


@pytest.mark.parametrize("shape", [(100, 2), (2, 100)])
def test_python_refuses_two_channels(served, shape):
    with rondo.Client(served.address) as client, client.stream("same") as stream:
        stream.open(1)
        with pytest.raises(ValueError, match="two channels"):
            stream.feed(1, np.zeros(shape, np.float32))
        with client.sequence("same") as sequence, pytest.raises(ValueError, match="two channels"):
            sequence.feed(np.zeros(shape, np.float32))


def test_tritons_sequences_take_a_rate_and_end_with_the_tail(served):
    x, parts = noise(2000), []
    chunks = np.split(x, [300, 301, 1500])
    with triton.InferenceServerClient(served.address) as client:
        for index, chunk in enumerate(chunks):
            inputs = [triton.InferInput("audio", chunk.shape, "FP32").set_data_from_numpy(chunk)]
            if index == 0:
                rate = triton.InferInput("sample_rate", [1], "INT32")
                inputs.append(rate.set_data_from_numpy(np.int32([22050])))
            place = {"sequence_start": index == 0, "sequence_end": index == len(chunks) - 1}
            result = client.infer("filter", inputs, sequence_id=7, **place)
            parts.append({name: result.as_numpy(name) for name in BOTH["outputs"]})
    assert_same(joined(parts), whole(served, x, 22050))


def test_a_snapshot_chooses_neither_its_pipelines_version_nor_a_members(tmp_path):
    save_pipeline(tmp_path, "filter", FILTER)
    save_gru(tmp_path / "gru/12/model.safetensors", 1)
    with Server(tmp_path, "--devices=cpu") as server, bare_stream(server, "filter") as stream:
        stream.call({1: noise(100)}, {1: 16000}, exports=[1])
        (saved,) = stream.response.snapshots
    member = b"\n\x03gru\x10%c"  # Its name and version, in the config's binary form.
    assert member % 12 in saved.snapshot.config
    saved.snapshot.config = saved.snapshot.config.replace(member % 12, member % 99)
    saved.snapshot.model_version = 77
    save_gru(tmp_path / "gru/13/model.safetensors", 2)
    with Server(tmp_path, "--devices=cpu") as server, bare_stream(server, "filter") as stream:
        stream.call({1: noise(100)}, imports=[saved])
        assert stream.response.execution.model_version == 12
        assert set(re.findall(r'rondo_version_\w+{.*version="(\d+)"', server.metrics_page())) == {
            "12",
            "13",
        }


def test_a_members_version_makes_a_version_and_sequences_keep_theirs(tmp_path):
    save_pipeline(tmp_path, "inner", FILTER)
    save_pipeline(tmp_path, "filter", [{"model": "inner"}])
    x = noise(1000)
    with Server(tmp_path, "--devices=cpu", "--poll-seconds=0.05") as server:
        assert "not served" in server.models()["filter"]["refusal"]
        save_gru(tmp_path / "gru/1/model.safetensors", 1)
        wait_until(lambda: server.models()["filter"].get("version") == 1)
        old = whole(server, x)
        with bare_stream(server, "filter") as stream:
            head = stream.call({1: x[:500]}, {1: 16000}, exports=[1])
            (saved,) = stream.response.snapshots
            save_gru(tmp_path / "gru/2/model.safetensors", 2)
            wait_until(lambda: server.models()["filter"]["version"] == 2)
            kept, new = stream.call({1: x[500:], 2: x}, {2: 16000}, closes=[1, 2])
        assert_same(joined([*head, kept]), old)
        assert_same(new, whole(server, x))
        assert abs(new["y"] - old["y"]).max() > 0.01

        save_pipeline(tmp_path, "inner", [{"model": "typo"}])
        wait_until(lambda: "typo" in "".join(server.models()["inner"].get("notes", [])))
        assert_same(new, whole(server, x))
        (tmp_path / "inner.json").unlink()
        wait_until(lambda: '"inner" is not served' in server.models()["filter"].get("refusal", ""))

    # The configs have changed too, and only the first version's weights are left of it.
    save_pipeline(tmp_path, "filter", [STFT])
    with Server(tmp_path, "--devices=cpu") as server, bare_stream(server, "filter") as stream:
        rest = stream.call({1: x[500:]}, imports=[saved], closes=[1])
        assert_same(joined(head + rest), old)
    shutil.rmtree(tmp_path / "gru/1")
    with Server(tmp_path, "--devices=cpu") as server, bare_stream(server, "filter") as stream:
        stream.send(imports=[saved])
        stream.receive()
        assert "put that version back" in stream.response.errors[0].error.message
