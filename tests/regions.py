"""Shared-memory objects for the tests, and calls whose tensors lie in them."""

import os
import uuid
from pathlib import Path

import numpy as np
import tritonclient.grpc as triton
from tritonclient.utils import np_to_triton_dtype


class SharedFile:
    """As shm_open and ftruncate make it. Its key is its region's name by default."""

    def __init__(self, size):
        self.key, self.size = f"/rondo-test-{uuid.uuid4().hex}", size
        self.path = Path(f"/dev/shm{self.key}")
        self.path.touch(0o600, exist_ok=False)
        os.truncate(self.path, size)

    def register(self, client, name=None, **options):
        client.register_system_shared_memory(name or self.key, self.key, self.size, **options)
        return self

    def write(self, data, offset=0):
        with self.path.open("r+b") as file:
            file.seek(offset)
            file.write(bytes(data))

    def read(self, shape, offset=0):
        return np.fromfile(self.path, "f", int(np.prod(shape)), offset=offset).reshape(shape)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.path.unlink(missing_ok=True)


def shared_input(name, like, region, offset=0):
    tensor = triton.InferInput(name, like.shape, np_to_triton_dtype(like.dtype))
    return tensor.set_shared_memory(region, like.nbytes, offset)


def shared_output(name, region, size, offset=0):
    tensor = triton.InferRequestedOutput(name)
    tensor.set_shared_memory(region, size, offset)
    return tensor


def connect(address):
    """On a connection of its own."""
    own = [("grpc.use_local_subchannel_pool", 1)]
    return triton.InferenceServerClient(address, channel_args=own)


def names(client, **options):
    return set(client.get_system_shared_memory_status(**options).regions)
