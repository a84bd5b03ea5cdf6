"""One caller's own sequence in Python, among many others, on real servers."""

import asyncio
import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import pytest
import torch
from grpc import StatusCode
from harness import Server, assert_close, save_model, wait_until
from test_frames import FRAME, FRAMED, samples, save_sums, sums
from test_named_tensors import Reference, floats, joined, mixer_step, save_mixer

import rondo
from rondo._reconnecting_call import ReconnectingCall


def assert_equal(got, want):
    assert_close({"y": torch.as_tensor(got)}, {"y": torch.as_tensor(want)})


def run_async(server, main):
    async def with_client():
        async with rondo.AsyncClient(server.address) as client:
            return await asyncio.wait_for(main(client), 100)

    return asyncio.run(with_client())


async def open_many(client, model, count):
    return await asyncio.gather(*(client.sequence(model).__aenter__() for _ in range(count)))


async def at_rest(sequence):
    """Until then, the thread that delivered a reply may take some requests before the others."""
    await asyncio.to_thread(wait_until, lambda: not sequence._batcher._turn.locked())


def feed_all(sequences, chunks):
    feeds = (one.feed(chunk) for one, chunk in zip(sequences, chunks, strict=True))
    return asyncio.gather(*feeds, return_exceptions=True)


@pytest.fixture
def messages(monkeypatch):
    """The number of chunks in each message that has any."""
    counts, send = [], ReconnectingCall.send

    def counting(call, request, *more):
        counts.extend([len(request.chunks.ids)] if request.chunks.ids else [])
        return send(call, request, *more)

    monkeypatch.setattr(ReconnectingCall, "send", counting)
    return counts


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sequences")
    save_sums(folder, "sums", FRAMED)
    save_mixer(folder)
    save_model(folder, "last", torch.nn.GRU(3, 5), {"after": [{"lastStep": True}]})
    return folder


@pytest.fixture(scope="module")
def graphs(folder):
    with Server(folder, "--devices=cpu") as server:
        yield server


def test_threads_with_any_chunks_each_get_their_own_outputs(server):
    client = rondo.Client(server.address)
    x, h0, c0 = torch.randn(12, 24, 3), torch.randn(2, 24, 5), torch.randn(2, 24, 5)
    want = client.forward("lstm", x, h0=h0, c0=c0).y

    def call(row):
        own = x[:, row] if row % 2 else x[:, row].double().numpy()
        with client.sequence("lstm", h0=h0[:, [row]], c0=c0[:, [row]]) as sequence:
            y = [sequence.feed(own[a:b]) for a, b in pairwise([0, row % 3, 3, 3, 4 + row % 5, 9])]
            y.append(sequence.close(own[9:]))
        assert {(type(one), one.dtype) for one in y} == {(type(own), own.dtype)}
        assert_equal(np.concatenate(y), want[:, row])
        with pytest.raises(ValueError, match="the sequence is closed"):
            sequence.feed(own)

    with ThreadPoolExecutor(24) as threads:
        list(threads.map(call, range(24)))
    wait_until(lambda: server.metric("rondo_sequences") == 0)


def test_feeds_that_are_pending_together_share_a_message(server, messages):
    x = torch.randn(3, 200, 3)

    async def main(client):
        want, sequences = (await client.forward("lstm", x)).y, await open_many(client, "lstm", 200)
        await at_rest(sequences[0])
        y = await feed_all(sequences, x[0, :, None].numpy())
        assert_equal(np.concatenate(y), want[0])
        assert all(one.base is None and one.flags.writeable for one in y)
        assert messages == [200]
        # The feeds of one sequence keep their order.
        assert_equal(torch.cat(await feed_all([sequences[7]] * 2, x[1:, 7, None])), want[1:, 7])

    run_async(server, main)


def test_threads_that_wait_for_a_message_share_the_next(server, messages):
    client = rondo.Client(server.address)
    sequences = [client.sequence("words").__enter__() for _ in range(9)]
    want = client.forward("words", np.arange(9)[None]).y[0]
    with ThreadPoolExecutor(9) as threads:
        with server.stopped():
            y = [threads.submit(sequences[0].feed, [0])]
            wait_until(lambda: messages == [1])
            y += [threads.submit(sequences[token].feed, [token]) for token in range(1, 9)]
            wait_until(lambda: len(sequences[0]._batcher._inbox) == 8)
        assert_equal(np.concatenate([one.result() for one in y]), want)
    assert messages == [1, 8]


@pytest.mark.parametrize("shape", [(-1,), (1, -1), "by name"])
def test_each_caller_gets_the_frames_that_its_chunk_completes(graphs, shape):
    async def call(client, x, size):
        async with client.sequence("sums") as sequence:
            for first in range(0, len(x), size):
                chunk = x[first : first + size]
                if shape == "by name":
                    y = (await sequence.feed({"audio": chunk[None]}))["out"]
                else:
                    y = await sequence.feed(chunk.reshape(shape))
                want = sums(x)[first // FRAME : (first + size) // FRAME]
                np.testing.assert_array_equal(y, want, strict=True)

    async def main(client):
        async def late(index):  # Callers with equal chunks then have other remainders.
            await asyncio.sleep(index / 1000)
            await call(client, samples(60), (3, 5, 20)[index % 3])

        await asyncio.gather(*map(late, range(30)))

    run_async(graphs, main)


def test_a_last_step_gives_each_chunk_one_row(graphs):
    x, lengths = torch.randn(3, 4, 3), [2, 0, 1, 1]

    async def main(client):
        want = (await client.forward("last", x, lengths=lengths)).y
        chunks = [x[:length, row] for row, length in enumerate(lengths)]
        assert_equal(torch.cat(await feed_all(await open_many(client, "last", 4), chunks)), want)

    run_async(graphs, main)


def test_tensors_by_name_held_inputs_resets_and_snapshots(graphs, folder):
    def check(got, want):
        assert got.keys() == want.keys()
        for name, tensor in want.items():
            np.testing.assert_allclose(got[name], tensor, atol=1e-5, strict=True)

    async def call(client, count):
        first = {"speaker": floats(1, 4), "h": floats(1, 4)}
        reference = Reference(folder, "mixer", first)
        async with client.sequence("mixer", inputs=first) as sequence:
            steps = [mixer_step() for _ in range(count)]
            got = await sequence.feed(joined(steps), steps=count)
            check(got, joined([reference.feed(step) for step in steps]))
            snapshot = await sequence.export()
        async with client.sequence("mixer", snapshot=snapshot) as sequence:
            check(await sequence.feed(step := mixer_step()), joined([reference.feed(step)]))
            reference.reset()
            check(await sequence.feed(step, reset=True), joined([reference.feed(step)]))

    async def bad_open(client):
        sequence = client.sequence("mixer", inputs={"speaker": floats(1, 5)})
        for _ in range(2):
            with pytest.raises(rondo.RondoError, match=r'"speaker" has shape \[1, 5\]'):
                await sequence.feed(mixer_step())

    async def main(client):
        await asyncio.gather(bad_open(client), *(call(client, 1 + n % 3) for n in range(9)))

    run_async(graphs, main)


def test_a_bad_value_by_name_fails_alone(graphs, folder):
    first, steps = {"speaker": floats(1, 4)}, [mixer_step() for _ in range(8)]
    steps[2]["token"], steps[5]["frame"] = np.array([99]), floats(2, 3, 2)

    async def main(client):
        sequences = [await client.sequence("mixer", inputs=first).__aenter__() for _ in steps]
        for row, got in enumerate(await feed_all(sequences, steps)):
            assert isinstance(got, rondo.RondoError) == (row in (2, 5))
            if row not in (2, 5):
                want = Reference(folder, "mixer", first).feed(steps[row])
                np.testing.assert_allclose(got["scores"], want["scores"], atol=1e-5)

    run_async(graphs, main)


def test_later_sequences_get_a_stream_of_their_own(server, monkeypatch):
    monkeypatch.setattr("rondo._batcher._SEQUENCES_PER_STREAM", 2)
    x = torch.arange(5)

    async def main(client):
        want, sequences = (
            (await client.forward("words", x[None])).y,
            await open_many(client, "words", 5),
        )
        assert_equal(torch.cat(await feed_all(sequences, x[:, None])), want[0])
        assert len({one._batcher for one in sequences}) == 3

    run_async(server, main)


def test_bad_chunks_fail_alone_and_change_nothing(small_models):
    bad = {
        3: ([10], "token id"),
        4: ([-1, 2], "token id"),
        8: (np.ones((1, 7), "f"), r"\[1, 7\]"),
        9: (np.ones((1, 7), "f"), r"\[1, 7\]"),
        11: (["one"], "floating-point numbers or integers"),
        12: (3, "number of steps"),
        13: ({"other": [1]}, "other"),
        15: ([1] * 101, "--max-steps"),
        17: (np.ones((90, 3000), "f"), "--max-message-bytes"),
    }
    x = torch.randint(10, (2, 20))

    async def main(client):
        want, sequences = (await client.forward("words", x)).y, await open_many(client, "words", 20)
        chunks = [bad[row][0] if row in bad else x[:1, row].numpy() for row in range(20)]
        for row, got in enumerate(await feed_all(sequences, chunks)):
            if row not in bad:
                assert_equal(got, want[:1, row])
                continue
            with pytest.raises((rondo.RondoError, TypeError, ValueError), match=bad[row][1]):
                raise got
            assert_equal(await sequences[row].feed(x[:1, row]), want[:1, row])
        assert_equal(torch.cat(await feed_all(sequences, x[1, :, None])), want[1])

    limits = "--max-steps=100", "--max-message-bytes=64KiB"
    with Server(small_models, "--devices=cpu", *limits) as server:
        run_async(server, main)


@pytest.mark.parametrize("limit", ["--max-batch=7", "--max-steps=50", "--max-message-bytes=8KiB"])
def test_messages_shrink_to_the_servers_limits(server, small_models, limit):
    x = torch.randn(30, 100, 3)
    want = rondo.Client(server.address).forward("lstm", x).y

    async def main(client):
        sequences = await open_many(client, "lstm", 100)
        for steps, y in zip(x.split(10), want.split(10), strict=True):
            assert_equal(torch.stack(await feed_all(sequences, steps.unbind(1)), 1), y)
        await asyncio.gather(*(one.close() for one in sequences[1:]))
        wait_until(lambda: limited.metric("rondo_sequences") == 1)

    with Server(small_models, "--devices=cpu", limit) as limited:
        run_async(limited, main)


def test_a_cancelled_feed_takes_effect_and_harms_no_other(server, monkeypatch):
    monkeypatch.setattr("rondo._sequence._MOST_CANCELLED", 2)
    x = torch.randn(3, 2, 1, 3)

    async def main(client):
        want = (await client.forward("lstm", x[:, :, 0])).y
        hasty, patient = await open_many(client, "lstm", 2)
        with server.stopped():
            waiting = asyncio.create_task(patient.feed(x[0, 1]))
            for step in range(2):
                with pytest.raises(asyncio.TimeoutError):
                    await asyncio.wait_for(hasty.feed(x[step, 0]), 0.01)
            with pytest.raises(rondo.RondoError, match="2 cancelled requests"):
                await hasty.feed(x[2, 0])
        assert_equal(await waiting, want[:1, 1])
        assert_equal(await patient.feed(x[1, 1]), want[1:2, 1])
        assert_equal(await hasty.feed(x[2, 0]), want[2:, 0])

    run_async(server, main)


def test_a_loop_that_has_closed_harms_no_other(server):
    client, x = rondo.AsyncClient(server.address), torch.randn(2, 3)
    want = rondo.Client(server.address).forward("lstm", x[:, None]).y[:, 0]

    async def give_up():
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(sequence.feed(x[:1]), 0.01)

    with client.sequence("lstm") as sequence:
        with server.stopped():
            asyncio.run(give_up())
        assert_equal(asyncio.run(sequence.feed(x[1:])), want[1:])


def test_abandoned_sequences_and_then_their_stream_end(small_models):
    def has_stream():
        gc.collect()
        return any(thread.name == "rondo stream" for thread in set(threading.enumerate()) - before)

    before = set(threading.enumerate())
    with Server(small_models, "--devices=cpu") as server, rondo.Client(server.address) as client:
        with client.sequence("words") as kept:
            for _ in range(20):
                client.sequence("words").feed([1])
            wait_until(lambda: server.metric("rondo_sequences") == 1)
            kept.feed([1])
            assert len(kept._batcher._log._tracks) == 1
            assert has_stream()
        wait_until(lambda: not has_stream())
        assert not client._batchers._newest


def test_a_sequence_that_cannot_open_says_why(small_models, monkeypatch):
    monkeypatch.setattr("rondo._sequence._CLOSE_SECONDS", 120)
    with Server(small_models, "--devices=cpu", "--max-sequences=1") as server:
        client = rondo.Client(server.address)
        with pytest.raises(rondo.RondoError, match='no model "other"'), client.sequence("other"):
            pass
        with client.sequence("words") as first:
            with pytest.raises(rondo.RondoError) as raised, client.sequence("words"):
                pass
            assert raised.value.code == StatusCode.RESOURCE_EXHAUSTED
            first.feed([1])
        with client.sequence("words") as last:
            client.close()
            with pytest.raises(ValueError, match="the client is closed"):
                last.feed([1])


@pytest.mark.parametrize("stop", ["kill", "terminate"])
def test_callers_lose_nothing_when_the_server_stops(small_models, stop):
    x = torch.randn(40, 60, 1, 3)

    async def call(client, row, halfway):
        async with client.sequence("lstm", snapshot_steps=16) as sequence:
            y = []
            for step in x[:, row]:
                y.append(await sequence.feed(step))
                if len(y) == 20:
                    halfway.set()
            return torch.cat(y)

    async def main(client):
        want, halfway = (await client.forward("lstm", x[:, :, 0])).y, asyncio.Event()
        calls = asyncio.gather(*(call(client, row, halfway) for row in range(60)))
        await halfway.wait()
        getattr(first, stop)()
        with Server(small_models, "--devices=cpu", f"--listen={first.address}") as second:
            assert_equal(torch.stack(await calls, 1), want)
            assert second.metric("rondo_sequences_opened_total", origin="snapshot") == 60

    with Server(small_models, "--devices=cpu") as first:
        run_async(first, main)


def test_a_sequence_outlasts_a_server_that_stays_away(small_models):
    x = torch.randn(2, 3)
    with Server(small_models, "--devices=cpu") as first:
        client = rondo.Client(first.address)
        want = client.forward("lstm", x[:, None]).y[:, 0]
        kept, closed = (client.sequence("lstm", resume_timeout=0.2).__enter__() for _ in range(2))
        kept.feed(x[:1])
        first.kill()
    closed.close()
    with pytest.raises(rondo.RondoError, match="no answer"):
        kept.feed(x[1:])
    with Server(small_models, "--devices=cpu", f"--listen={first.address}") as second:
        assert_equal(kept.feed(x[1:]), want[1:])
        assert second.metric("rondo_sequences") == 1


def test_a_new_version_goes_to_new_sequences(tmp_path):
    old, new, x = torch.nn.GRU(3, 5), torch.nn.GRU(3, 2), torch.randn(4, 3)
    save_model(tmp_path, "gru", old)

    async def main(client):
        sequences = await open_many(client, "gru", 2)
        (tmp_path / "gru/2").mkdir(parents=True)
        save_model(tmp_path / "gru/2", "model", new)
        await client.reload()
        sequences += await open_many(client, "gru", 2)
        for y, module in zip(await feed_all(sequences, [x] * 4), (old, old, new, new), strict=True):
            assert_equal(y, module(x)[0].detach())

    with Server(tmp_path, "--devices=cpu") as server:
        run_async(server, main)
