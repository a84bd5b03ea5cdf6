"""The Python client's streams, through real servers that die, leave and refuse."""

import asyncio
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from grpc import StatusCode
from harness import Server, assert_close, save_model, wait_until

import rondo
from rondo._replay_log import ReplayLog
from rondo.v1 import rondo_pb2


def assert_equal(got, want):
    assert_close({"y": got}, {"y": want})


def successor(models, earlier, *flags):
    return Server(models, "--devices=cpu", f"--listen={earlier.address}", *flags)


def test_ragged_chunks_of_many_sequences_equal_one_forward_call(server):
    client = rondo.Client(server.address)
    x, h0, c0 = torch.randn(9, 3, 3), torch.randn(2, 3, 5), torch.randn(2, 3, 5)
    want = client.forward("lstm", x, h0=h0, c0=c0).y
    with client.stream("lstm") as stream:
        stream.open(7, 8, 9, h0=h0, c0=c0)
        assert_equal(stream.feed_many(torch.arange(7, 10), x[0]), want[0])
        y = stream.feed_many([9, 8, 7], torch.cat([x[1:4, 2], x[1:9, 0]]), [3, 0, 8])
        assert_equal(y, torch.cat([want[1:4, 2], want[1:9, 0]]))
        assert_equal(stream.feed(8, x[1:, 1]), want[1:, 1])
        stream.close(7, 8)
        assert server.metric("rondo_sequences") == 1
    wait_until(lambda: server.metric("rondo_sequences") == 0)
    with pytest.raises(ValueError, match="the stream has ended"):
        stream.open(1)


def test_forks_and_stored_snapshots_go_on_from_their_parent(server):
    client = rondo.Client(server.address)
    x = torch.randint(10, (8,))
    want = client.forward("words", x[:, None]).y[5:, 0]
    with client.stream("words") as stream, client.stream("words") as other:
        reply = stream.send(opens=[1], ids=[1], x=x[:5], lengths=[5])
        assert reply.snapshots == {}
        stream.fork(2, parent=1)
        other.import_(3, rondo.Snapshot.FromString(stream.export(1).SerializeToString()))
        for own, id_ in ((stream, 1), (stream, 2), (other, 3)):
            assert_equal(own.feed(id_, x[5:]), want)


def test_an_error_changes_nothing_and_spares_the_other_sequences(server):
    client = rondo.Client(server.address)
    want = client.forward("words", torch.tensor([[1], [2]])).y[:, 0]
    with client.stream("words") as stream:
        stream.open(1, 2)
        with pytest.raises(rondo.SequenceError, match=r"token id.*1 more") as raised:
            stream.feed_many([1, 2, 3], torch.tensor([1, 10, 1]))
        reply = raised.value.reply
        codes = {id_: error.code for id_, error in reply.errors.items()}
        assert codes == {2: StatusCode.INVALID_ARGUMENT, 3: StatusCode.NOT_FOUND}
        assert_equal(reply.y[0], want[0])
        with pytest.raises(rondo.RondoError, match="h0 has shape"):
            stream.send(opens=[4], h0=torch.ones(9), ids=[1], x=[1])
        for lengths, cause in ((None, "number of ids"), ([1], "sum of the"), ([-1], "negative")):
            with pytest.raises(ValueError, match=cause):
                stream.feed_many([1], [1, 2], lengths)
        assert_equal(stream.feed_many([2, 1], torch.tensor([1, 2])), want)
    with (
        pytest.raises(rondo.RondoError, match='no model "other"'),
        client.stream("other") as stream,
    ):
        stream.open(1)


@pytest.mark.parametrize("stop", ["kill", "terminate"])
def test_requests_in_flight_are_answered_once_when_the_server_stops(small_models, device, stop):
    x = torch.randn(60, 1100, 3)  # More sequences than one message of a restoration holds.
    ids = range(x.shape[1])

    async def main(first):
        client = rondo.AsyncClient(first.address)
        want = (await client.forward("lstm", x)).y
        async with client.stream("lstm", snapshot_steps=16) as stream:
            await stream.open(*ids)
            # A journal then has runs of two types.
            steps = [step.double() if index % 10 == 7 else step for index, step in enumerate(x)]
            early = [await stream.feed_many(ids, step) for step in steps[:20]]
            with first.stopped():
                late = [asyncio.create_task(stream.feed_many(ids, step)) for step in steps[20:-1]]
                await asyncio.sleep(0)
            await late[0]
            getattr(first, stop)()
            with successor(small_models, first) as second:
                last = await stream.feed_many(ids, steps[-1])
                assert second.metric("rondo_sequences_opened_total", origin="snapshot") == len(ids)
            assert_equal(torch.stack([*early, *await asyncio.gather(*late), last]), want)
            assert stream.resumptions == 1

    with Server(small_models, f"--devices={device}") as first:
        asyncio.run(main(first))


def test_forked_imported_and_closed_sequences_resume_as_they_were(small_models):
    x = torch.randn(6, 3)
    with Server(small_models, "--devices=cpu") as first:
        client = rondo.Client(first.address)
        want = client.forward("lstm", x[:, None]).y[:, 0]
        stream = client.stream("lstm", snapshot_bytes=36)
        stream.send(opens=[1, 4], ids=[1], x=x[:1])
        stream.feed(1, x[1:2])
        stream.send(forks={2: 1}, imports={3: stream.export(1)}, closes=[4])
        stream.feed_many([2, 3], torch.cat([x[2:5], x[2:3]]), [3, 1])
        first.kill()
    with successor(small_models, first) as second, stream:
        reply = stream.send(ids=[1, 2, 3, 4], x=x[[2, 5, 3, 0]])
        assert_equal(reply.y[:3], want[[2, 5, 3]])
        assert list(reply.errors) == [4]
        assert second.metric("rondo_chunks_total") == 3 + 1  # Only sequence 3 had steps to replay.


def test_a_replica_without_the_version_refuses_by_name(small_models, tmp_path):
    save_model(tmp_path, "lstm", torch.nn.LSTM(3, 5, 2))
    with Server(small_models, "--devices=cpu") as first:
        stream = rondo.Client(first.address).stream("lstm")
        stream.open(1)
    with successor(tmp_path, first), stream:
        with pytest.raises(rondo.SequenceError, match="could not resume: the snapshot is of model"):
            stream.feed(1, torch.ones(1, 3))
        stream.open(1)
        assert stream.feed(1, torch.ones(1, 3)).shape == (1, 5)


def test_a_stream_that_gives_up_waiting_goes_on_later(small_models):
    x = torch.randn(2, 3)
    with Server(small_models, "--devices=cpu") as first:
        client = rondo.Client(first.address)
        want = client.forward("lstm", x[:, None]).y[1:, 0]
        stream = client.stream("lstm", resume_timeout=0.05)
        stream.send(opens=[1], ids=[1], x=x[:1])
        first.kill()
    with pytest.raises(rondo.RondoError, match="no answer from the server"):
        stream.feed(1, torch.ones(4, 3))
    with successor(small_models, first), stream:
        assert_equal(stream.feed(1, x[1:]), want)


def test_a_message_past_the_limit_fails_alone(small_models):
    x = torch.randn(2, 3)
    with Server(small_models, "--devices=cpu", "--max-message-bytes=1MiB") as server:
        client = rondo.Client(server.address)
        with client.stream("lstm") as stream:
            stream.send(opens=[1], ids=[1], x=x[:1])
            with pytest.raises(rondo.RondoError, match="--max-message-bytes"):
                stream.feed(1, torch.ones(100_000, 3))
            assert_equal(stream.feed(1, x[1:]), client.forward("lstm", x[:, None]).y[1:, 0])


def test_threads_share_a_stream(server):
    client = rondo.Client(server.address)
    x = torch.randn(30, 8, 3)

    def feed(row):
        stream.open(row)
        return torch.cat([stream.feed(row, step) for step in x[:, row, None]])

    with client.stream("lstm", snapshot_steps=7) as stream, ThreadPoolExecutor(8) as pool:
        assert_equal(torch.stack(list(pool.map(feed, range(8))), 1), client.forward("lstm", x).y)


@pytest.mark.parametrize("how", ["cancel", "close"])
def test_a_cancelled_task_has_still_fed_and_a_cancelled_stream_fails_its_requests(server, how):
    x = torch.randn(2, 3)

    async def main():
        client = rondo.AsyncClient(server.address)
        stream = client.stream("lstm")
        await stream.open(1)
        abandoned = asyncio.create_task(stream.feed(1, x[:1]))
        await asyncio.sleep(0)
        abandoned.cancel()
        want = (await client.forward("lstm", x[:, None])).y[1:, 0]
        assert_equal(await stream.feed(1, x[1:]), want)

        with server.stopped():
            stuck = asyncio.create_task(stream.feed(1, x))
            await asyncio.sleep(0)
            await (stream.end(cancel=True) if how == "cancel" else client.close())
            with pytest.raises(rondo.RondoError, match="the stream was cancelled"):
                await stuck

    asyncio.run(main())


def test_a_forgotten_stream_frees_its_sequences_and_its_thread(server):
    def working():
        return any(thread.name == "rondo stream" for thread in threading.enumerate())

    stream = rondo.Client(server.address).stream("lstm")
    stream.open(1)
    assert working()
    del stream
    gc.collect()
    wait_until(lambda: server.metric("rondo_sequences") == 0 and not working())


@pytest.mark.parametrize("limits", [(32, 1 << 20), (1 << 20, 2048)], ids=["steps", "bytes"])
def test_snapshots_are_spread_out_whichever_limit_comes_first(limits):
    log, ids = ReplayLog(*limits), range(1024)
    log.plan(rondo_pb2.StreamRequest(opens={"ids": ids}))
    x = {"shape": [1024, 16], "data": bytes(1024 * 64)}
    for _ in range(70):
        request = rondo_pb2.StreamRequest(chunks={"ids": ids, "lengths": [1] * 1024, "x": x})
        log.plan(request)
        assert len(request.exports) == 32
