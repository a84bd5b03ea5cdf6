"""Messages that wait on a stream share a job, and get the replies that they would get alone."""

import queue
from collections.abc import Iterator

import grpc
import numpy as np
import pytest
from harness import Server
from onnx.helper import make_node
from onnx_files import save_graph
from test_frames import FRAMED, STATE, samples, save_sums

from rondo._tensors import fill
from rondo.v1 import rondo_pb2

COUNT = 200
LONG = 150_000  # Steps of the first message, which the others wait for.


@pytest.fixture(scope="module")
def served(tmp_path_factory: pytest.TempPathFactory, device: str) -> Iterator[Server]:
    folder = tmp_path_factory.mktemp("queued")
    save_sums(folder, "framed", FRAMED)
    save_sums(folder, "unframed", STATE)
    nodes = [
        make_node("Gather", ["table", "id"], ["row"]),
        make_node("Add", ["row", "s"], ["t"]),
        make_node("Neg", ["t"], ["out"]),
    ]
    ports = {"id": ([1], np.int64), "s": [1, 2]}, {"out": [1, 2], "t": [1, 2]}
    save_graph(folder, "lookup", nodes, *ports, {"table": samples(5, 2)}, STATE)
    with Server(folder, f"--devices={device}") as server:
        yield server


def requests_for(model: str, ids: list[int], *, named: bool) -> list[rondo_pb2.StreamRequest]:
    random, positions = np.random.default_rng(0), np.zeros(len(ids), int)
    requests = [rondo_pb2.StreamRequest(model=model, opens={"ids": ids})]
    for index in range(COUNT):
        lengths = random.integers(named, 3, len(ids))
        if index == 0:
            lengths += LONG // len(ids)
        chunks = {"ids": ids, "positions": positions.tolist(), "lengths": lengths.tolist()}
        request = rondo_pb2.StreamRequest(
            chunks=chunks, exports=ids[:1] if index % 20 == 19 else []
        )
        if model == "lookup":
            x = random.integers(0, 5, lengths.sum())
            x[:1] += 9 * (index > COUNT - 15)  # Out of range, so that later chunks are gaps.
        else:
            x = samples(lengths.sum(), (3, 8)[index // 30 % 2])
            x = x.astype("e" if index % 50 > 40 else "f")
        if named:
            tensor = rondo_pb2.Chunks()
            fill(tensor, x=x)
            request.chunks.named.inputs["id" if model == "lookup" else "audio"].CopyFrom(tensor.x)
        else:
            fill(request.chunks, x=x)
        positions += lengths
        requests.append(request)
    return requests


def replies_to(
    server: Server, requests: list[rondo_pb2.StreamRequest], *, at_once: bool
) -> list[rondo_pb2.StreamResponse]:
    waiting, replies = queue.SimpleQueue(), []
    with grpc.insecure_channel(server.address) as channel:
        call = channel.stream_stream(
            "/rondo.v1.RondoService/Stream",
            rondo_pb2.StreamRequest.SerializeToString,
            rondo_pb2.StreamResponse.FromString,
        )(iter(waiting.get, None))
        for group in [requests] if at_once else [[request] for request in requests]:
            for request in group:
                waiting.put(request)
            replies += [next(call) for _ in group]
        waiting.put(None)
    for reply in replies:
        reply.ClearField("execution")
    return replies


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("ids", [[7], [7, 3, 5]])
@pytest.mark.parametrize("model", ["framed", "unframed", "lookup"])
def test_messages_sent_at_once_get_the_replies_of_one_at_a_time(
    served: Server, model: str, ids: list[int], named: bool
) -> None:
    requests = requests_for(model, ids, named=named)
    before = served.metric("rondo_chunks_total", model=model)
    alone = replies_to(served, requests, at_once=False)
    chunks = served.metric("rondo_chunks_total", model=model) - before
    assert chunks > 0.9 * COUNT * len(ids)
    assert any(reply.errors for reply in alone) == (model == "lookup")
    assert replies_to(served, requests, at_once=True) == alone
    assert served.metric("rondo_chunks_total", model=model) == before + 2 * chunks
