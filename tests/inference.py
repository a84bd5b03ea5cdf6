"""Calls a server through Triton's own client."""

import numpy as np
import tritonclient.grpc as triton
from tritonclient.utils import np_to_triton_dtype


def inputs_of(arrays):
    return [
        triton.InferInput(name, a.shape, np_to_triton_dtype(a.dtype)).set_data_from_numpy(a)
        for name, a in arrays.items()
    ]


def outputs_of(result):
    return {out.name: result.as_numpy(out.name) for out in result.get_response().outputs}


def infer(server, model, arrays, **options):
    with triton.InferenceServerClient(server.address) as client:
        return outputs_of(client.infer(model, inputs_of(arrays), **options))


def assert_same(got, want, bound=1e-5):
    assert got.shape == want.shape
    assert np.linalg.norm(got - want) <= bound * np.linalg.norm(want)
