"""Streams whose replies nobody reads."""

import threading
from contextlib import contextmanager

import grpc
import numpy as np

from rondo._tensors import fill
from rondo.v1 import rondo_pb2

# Otherwise gRPC would widen its window, and take the replies by itself.
SMALL_WINDOW = [("grpc.http2.bdp_probe", 0), ("grpc.max_receive_message_length", -1)]


@contextmanager
def unread_replies(address, model, steps, streams):
    """Each stream has sent a chunk of zeros to a model with one input. Gives their calls."""
    request = rondo_pb2.StreamRequest(model=model)
    request.opens.ids.append(1)
    request.chunks.MergeFrom(rondo_pb2.Chunks(ids=[1], positions=[0], lengths=[steps]))
    fill(request.chunks, x=np.zeros((steps, 1), "f"))
    over = threading.Event()

    def requests():
        yield request.SerializeToString()
        over.wait()

    with grpc.insecure_channel(address, SMALL_WINDOW) as channel:
        method = channel.stream_stream(
            "/rondo.v1.RondoService/Stream",
            response_deserializer=rondo_pb2.StreamResponse.FromString,
        )
        try:
            yield [method(requests()) for _ in range(streams)]
        finally:
            over.set()
