"""Random modules give PyTorch's outputs, whole and in chunks, and its gradients.

RONDO_RANDOM_MODULES says how many seeds are tried.
"""

import os
from random import Random

import pytest
import torch
from harness import BOUNDS, Server
from random_modules import RandomModule

import rondo


@pytest.fixture(scope="module")
def setting(device, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    with (
        Server(folder, f"--devices={device}", "--poll-seconds=0") as server,
        rondo.Client(server.address) as client,
    ):
        yield client, folder / "random.onnx"


def autograds(module, inputs, dy, dtype):
    """The output, and the gradients."""
    floats = {name: x for name, x in inputs.items() if x.is_floating_point()}
    leaves = {name: x.to(dtype).detach().requires_grad_() for name, x in floats.items()}
    y = module.to(dtype)(**inputs | leaves)
    leaves |= dict(module.named_parameters())
    gradients = torch.autograd.grad(y, list(leaves.values()), dy.to(dtype), materialize_grads=True)
    names = [f"grad.{name}" for name in leaves]
    return {"y": y.detach()} | dict(zip(names, gradients, strict=True))


def in_chunks(client, inputs, random):
    """Its sequences take turns, each with chunks of its own sizes."""
    left = dict(enumerate(inputs["x"]))
    outputs = {row: [] for row in left}
    with client.stream("random") as stream:
        stream.open(*left, inputs={"static": inputs["static"]})
        while left:
            row, size = random.choice(list(left)), random.randint(1, 6)
            chunk, left[row] = left[row][:size], left[row][size:]
            outputs[row].append(stream.feed(row, chunk))
            left = {row: x for row, x in left.items() if len(x)}
    return torch.stack([torch.cat(own) for own in outputs.values()])


@pytest.mark.parametrize("seed", range(int(os.environ.get("RONDO_RANDOM_MODULES", "8"))))
def test_a_random_module_is_served_streamed_and_differentiated(setting, seed):
    (client, path), random = setting, Random(seed)
    torch.manual_seed(seed)
    module = RandomModule(random).eval()
    rondo.save(module, path, example=module.inputs(3, 7))
    client.reload()
    inputs = module.inputs(random.randint(1, 4), random.choice([1, 2, 9, 23]))
    got = client.infer("random", inputs)
    dy = torch.randn(got["y"].shape)
    got |= client.backward("random", inputs, dy={"y": dy}).gradients
    peers, exact = (autograds(module, inputs, dy, dtype) for dtype in (torch.float, torch.double))
    if module.causal:
        got["chunks"] = in_chunks(client, inputs, random)
        peers["chunks"], exact["chunks"] = peers["y"], exact["y"]
    else:
        with pytest.raises(rondo.RondoError, match="node"):
            in_chunks(client, inputs, random)
    for name, want in exact.items():
        # A gradient whose terms cancel, as a bias's before a softmax, has only PyTorch's to go by.
        bound = BOUNDS["f32"][name.startswith("grad.")] * want.norm()
        assert (got[name] - want).norm() <= max(bound, 3 * (peers[name] - want).norm()), name
