"""The client's own way of writing and reading tensors gives what Protobuf's does."""

import numpy as np
import pytest

from rondo._tensors import Decoder, by_field, fill_pass
from rondo._wire import Serialized, parts_of, read_response
from rondo.v1 import rondo_pb2

RANDOM = np.random.default_rng(0)
ARRAYS = {
    "large": RANDOM.random((300, 70), np.float32),
    "strided": RANDOM.random((40, 9)).T[::2],
    "big-endian": np.arange(200).astype(">i4"),
    "widened": np.arange(5, dtype=np.uint16),
    "größe": np.float16(3),
    "empty": np.zeros((0, 4), np.float32),
    "": [[1.5, 2.5]],
}


@pytest.mark.parametrize("x", [*ARRAYS.values(), ARRAYS | {"flags": np.array([True, False])}])
def test_a_request_has_the_same_fields(x):
    want = rondo_pb2.BackwardRequest(model="m", gradients=["dx"])
    tensors = {"x": x, "dy": x, "lengths": [3], "h0": None}
    whole = Serialized.of(want, parts_of(want, by_field(**tensors)))
    fill_pass(want, **tensors)
    assert rondo_pb2.BackwardRequest.FromString(whole.payload) == want


def test_a_large_response_has_the_same_values():
    named = rondo_pb2.InferResponse(tape="t", execution={"batch_size": 3, "queue_seconds": 0.5})
    plain = rondo_pb2.ForwardResponse(tape="t", execution=named.execution)
    fill_pass(named, outputs=ARRAYS)
    fill_pass(plain, y=ARRAYS["large"], hn=ARRAYS["empty"])
    # A later server's fields, of each wire type.
    unknown = (
        b"\xf8\x07\x81\x01" + b"\xf9\x07" + bytes(8) + b"\xfa\x07\x01a" + b"\xfd\x07" + bytes(4)
    )
    got = [read_response(type(own), unknown + own.SerializeToString()) for own in (named, plain)]
    assert [(own.tape, own.execution) for own in got] == 2 * [("t", named.execution)]
    decoder = Decoder()
    np.testing.assert_equal(*(decoder.decode_named(own.outputs) for own in (got[0], named)))
    for name in ("y", "hn", "cn"):
        np.testing.assert_equal(*(decoder.decode(getattr(own, name)) for own in (got[1], plain)))
    assert decoder.decode(got[1].y).flags.writeable
