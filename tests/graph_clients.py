"""What the tests of small graphs share."""

from contextlib import contextmanager

import torch
from harness import Server

import rondo


@contextmanager
def client_of(folder, device="cpu"):
    with Server(folder, f"--devices={device}") as server, rondo.Client(server.address) as client:
        yield client


def kernel_of(client, model):
    return client.model(model).placements[0].forward_kernel


def normal(*shape):
    return torch.randn(shape).numpy()


def lstm_weights(inputs, units, dtype="f"):
    shapes = {"w": (1, 4 * units, inputs), "r": (1, 4 * units, units)}
    return {name: (normal(*shape) / 3).astype(dtype) for name, shape in shapes.items()}
