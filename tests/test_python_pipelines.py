"""The Python client's side of pipelines, with some that have no model and give their input back."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import pytest
import torch
from echo import assert_same_sound, save_echoes, tones
from grpc import StatusCode
from harness import Server, wait_until
from test_python_sequences import at_rest

import rondo
from rondo._reconnecting_call import ReconnectingCall
from rondo.v1 import rondo_pb2

FLAGS = ["--devices=cpu", "--allow-shared-memory"]
PCM = tones(4000, 16000)
CUTS = list(pairwise([0, 1, 1, 320, 333, 1400, 4000]))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_echoes(tmp_path_factory.mktemp("pipelines"))


@pytest.fixture(scope="module")
def echoes(folder):
    with Server(folder, *FLAGS) as running:
        yield running


@pytest.fixture(params=["grpc", "shared memory"])
def client(echoes, request):
    with rondo.Client(echoes.address, shared_memory=request.param != "grpc") as own:
        yield own


@pytest.fixture
def sent(monkeypatch):
    """Each request that has had its reply, as it went."""
    requests, pop = [], ReconnectingCall._pop

    def recording(call):
        pending = pop(call)
        requests.append(rondo_pb2.StreamRequest.FromString(pending.wire))
        return pending

    monkeypatch.setattr(ReconnectingCall, "_pop", recording)
    return requests


def run_async(server, main):
    async def with_client():
        async with rondo.AsyncClient(server.address) as client:
            return await asyncio.wait_for(main(client), 100)

    return asyncio.run(with_client())


def joined(parts):
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


@pytest.mark.parametrize(
    "x",
    [PCM, PCM / 32768, np.float32(PCM / 32768), torch.tensor(PCM), torch.tensor(PCM) / 32768],
    ids=["int16", "f64", "f32", "torch int16", "torch f32"],
)
def test_outputs_and_the_tail_are_of_the_chunks_kind(client, x):
    with client.sequence("echo") as sequence, client.stream("echo") as stream:
        own = [sequence.feed(x[a:b]) for a, b in CUTS] + [sequence.close()]
        assert sequence.close() is None
        stream.open(7)
        streamed = [stream.feed(7, x[a:b]) for a, b in CUTS] + [stream.close(7)]
    for parts in (own, streamed):
        assert {(type(part), part.dtype) for part in parts} == {(type(x), x.dtype)}
        assert len(parts[-1]) > 0
        assert_same_sound(np.concatenate(parts), np.asarray(x))


def test_several_outputs_come_as_a_dict_that_equals_infers(client):
    want = client.infer("both", {"audio": PCM})
    with client.sequence("both") as sequence, client.stream("both") as stream:
        own = [sequence.feed(PCM[a:b]) for a, b in CUTS[:-1]] + [sequence.close(PCM[1400:])]
        stream.open(1)
        streamed = [stream.feed(1, PCM[a:b]) for a, b in CUTS] + [stream.close(1)]
    assert_same_sound(want["sound"], PCM)
    for got in (joined(own), joined(streamed)):
        assert got.keys() == {"sound", "levels"}
        assert_same_sound(got["sound"], PCM)
        assert (got["levels"].dtype, got["levels"].shape[1]) == (np.float32, 257)
        np.testing.assert_allclose(got["levels"], want["levels"], atol=1e-4)


def test_chunks_by_name_get_their_tail_by_name(client):
    with client.sequence("echo") as sequence, client.stream("echo") as stream:
        own = [sequence.feed({"audio": PCM}), sequence.close()]
        stream.open(1)
        streamed = [stream.feed(1, {"audio": PCM}), stream.close(1)]
    for parts in (own, streamed):
        assert_same_sound(joined(parts)["y"], PCM)


def test_a_rate_reaches_the_server_from_each_kind_of_call(client):
    high, low = tones(12000, 48000), tones(2000, 8000)
    want = [
        client.infer("both", {"audio": pcm, "sample_rate": rate})
        for pcm, rate in ((high, 48000), (low, 8000))
    ]
    assert len(want[0]["levels"]) == len(want[1]["levels"])  # They last equally long.
    with client.sequence("both", sample_rate=48000) as sequence:
        assert_same_sound(sequence.close(high)["sound"], want[0]["sound"])
    with client.stream("both") as stream:
        stream.open(1, 2, sample_rate=[48000, 8000])
        x, lengths = np.concatenate([high, low]), [len(high), len(low)]
        reply = stream.send(ids=[1, 2], x=x, lengths=lengths, closes=[1, 2])
    assert reply.rows == {"sound": lengths, "levels": 2 * [len(want[0]["levels"])]}
    assert_same_sound(reply.outputs["sound"], joined(want)["sound"])


def test_a_bad_rate_or_chunk_is_refused_and_loses_no_tail(client):
    with pytest.raises(TypeError, match=r"sample_rate is 44\.1; it needs to be an integer"):
        client.sequence("echo", sample_rate=44.1)
    with pytest.raises(rondo.RondoError, match="96000"):
        client.sequence("echo", sample_rate=96000).feed(PCM)
    with client.sequence("echo") as sequence, client.stream("echo") as stream:
        with pytest.raises(ValueError, match="one for each sequence"):
            stream.open(1, 2, 3, sample_rate=[8000, 8000])
        stream.open(1)
        for feed, close in [
            (sequence.feed, sequence.close),
            (lambda x: stream.feed(1, x), lambda: stream.close(1)),
        ]:
            first = feed(PCM)
            for bad in (PCM.astype(np.int32), {"sound": PCM}):
                with pytest.raises(rondo.RondoError) as refusal:
                    feed(bad)
                assert refusal.value.code == StatusCode.INVALID_ARGUMENT
            assert_same_sound(np.concatenate([first, close()]), PCM)


def test_model_info_describes_the_pipeline(client):
    pipeline = client.model("both").pipeline
    assert (pipeline.sample_rate, pipeline.delay_seconds > 0) == (16000, True)
    assert {own.name: own.audio for own in pipeline.outputs} == {"sound": True, "levels": False}


def test_feeds_of_any_length_and_rate_share_a_message_for_each_type(echoes, sent):
    rates = [8000, 16000, 44100, 48000] * 3
    sounds = [tones(1000 + 100 * index, rate) for index, rate in enumerate(rates)]
    sounds[:4] = [np.float32(sound / 32768) for sound in sounds[:4]]

    async def main(client):
        sequences = [await client.sequence("both", sample_rate=r).__aenter__() for r in rates]
        chunks = [sound.reshape(1 + 3 * (index % 2), -1) for index, sound in enumerate(sounds)]
        await at_rest(sequences[0])
        first = await asyncio.gather(*map(rondo.AsyncSequence.feed, sequences, chunks))
        await at_rest(sequences[0])
        tails = await asyncio.gather(*(sequence.close() for sequence in sequences))
        for *parts, sound, rate in zip(first, tails, sounds, rates, strict=True):
            want = await client.infer("both", {"audio": sound, "sample_rate": rate})
            assert_same_sound(joined(parts)["sound"], want["sound"])
            np.testing.assert_allclose(joined(parts)["levels"], want["levels"], atol=1e-4)

    run_async(echoes, main)
    feeds = [(len(r.chunks.ids), len(r.closes), len(r.chunks.x.data)) for r in sent if r.chunks.ids]
    floats, integers = (sum(sound.nbytes for sound in own) for own in (sounds[:4], sounds[4:]))
    assert feeds == [(4, 0, floats), (8, 0, integers), (4, 4, 0), (8, 8, 0)]


def test_requests_need_not_wait_for_the_open(echoes):
    async def main(client):
        sequence = client.sequence("echo")
        own = await asyncio.gather(sequence.feed(PCM), sequence.close())
        async with client.stream("echo") as stream:
            streamed = await asyncio.gather(stream.open(1), stream.feed(1, PCM), stream.close(1))
        async with client.stream("echo") as stream:
            at_once = await stream.send(opens=[1], ids=[1], x=PCM, lengths=[4000], closes=[1])
        return own, streamed[1:], [at_once.y]

    for parts in run_async(echoes, main):
        assert_same_sound(np.concatenate(parts), PCM)
    wait_until(lambda: echoes.metric("rondo_sequences") == 0)


def test_other_models_take_int16_token_ids_and_have_no_tail(server):
    tokens = np.int16([3, 1, 4, 1, 5])

    async def main(client):
        want = (await client.forward("words", tokens[:, None])).y[:, 0]
        sequence = client.sequence("words")
        got = [await asyncio.gather(sequence.feed(tokens), sequence.close())]
        async with client.stream("words") as stream:
            requests = stream.open(1), stream.feed(1, tokens), stream.close(1)
            got.append((await asyncio.gather(*requests))[1:])
        async with client.stream("words") as stream:
            reply = await stream.send(opens=[1], ids=[1], x=tokens, lengths=[5])
            got.append((reply.y, await stream.close(1)))
        for y, tail in got:
            np.testing.assert_allclose(y, want, atol=1e-6)
            assert tail is None

    run_async(server, main)


def test_snapshots_fall_due_by_bytes_and_not_by_samples(client, sent):
    with client.sequence("echo", snapshot_bytes=16000) as sequence:
        for _ in range(5):
            sequence.feed(PCM)
    with client.stream("echo", snapshot_bytes=16000) as stream:
        stream.open(1)
        for _ in range(5):
            stream.feed(1, PCM)
    assert [len(own.exports) for own in sent if own.chunks.ids] == 2 * [0, 1, 0, 1, 0]


def test_a_snapshot_or_a_fork_carries_the_tail(client):
    with client.sequence("echo") as sequence:
        first, snapshot = sequence.feed(PCM), sequence.export()
    with client.sequence("echo", snapshot=snapshot) as sequence:
        assert_same_sound(np.concatenate([first, sequence.close(PCM[:0])]), PCM)
    with client.stream("echo") as stream:
        stream.send(imports={1: snapshot}, ids=[1], x=PCM[:0], lengths=[0])
        stream.fork(2, 1)
        assert_same_sound(stream.close(2, 1), np.tile(PCM[len(first) :], 2))


@pytest.mark.parametrize("shared_memory", [False, True])
def test_a_close_that_a_killed_server_has_not_answered_gives_its_tail_once(folder, shared_memory):
    pcm = tones(12000, 48000)
    with Server(folder, *FLAGS) as first:
        client = rondo.Client(first.address, shared_memory=shared_memory)
        want = client.infer("echo", {"audio": pcm, "sample_rate": 48000})
        sequence = client.sequence("echo", sample_rate=48000, snapshot_bytes=10000)
        stream = client.stream("echo", snapshot_bytes=10000)
        stream.open(1, sample_rate=48000)
        own = [sequence.feed(chunk) for chunk in np.split(pcm, 8)]
        streamed = [stream.feed(1, chunk) for chunk in np.split(pcm, 8)]
        calls = sequence._batcher._call, stream._call
        with ThreadPoolExecutor(2) as threads:
            with first.stopped():
                tails = threads.submit(sequence.close), threads.submit(stream.close, 1)
                wait_until(lambda: all(call._pending for call in calls))
                first.kill()
            with Server(folder, *FLAGS, f"--listen={first.address}") as second, client:
                for parts, tail in zip((own, streamed), tails, strict=True):
                    assert_same_sound(np.concatenate([*parts, tail.result()]), want["y"])
                assert [call.resumptions for call in calls] == [1, 1]
                wait_until(lambda: second.metric("rondo_sequences") == 0)
