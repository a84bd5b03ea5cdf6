"""minGRU, a complex LRU and a Mamba block against PyTorch, as steps and as loops."""

import copy
import runpy

import pytest
import torch
from harness import ROOT, Server, assert_close

import rondo

MODELS = runpy.run_path(str(ROOT / "bench/linear_models.py"))
WIDTH = 24


@pytest.fixture(scope="module", params=MODELS["CELLS"])
def served(request, device, tmp_path_factory):
    """A client of the cell as "step" and as "loop", and the loop in double precision."""
    torch.manual_seed(0)
    folder, cell = tmp_path_factory.mktemp("linear"), MODELS["CELLS"][request.param](WIDTH)
    example = torch.randn(2, WIDTH), torch.randn(2, *cell.state)
    rondo.save(cell, folder / "step.onnx", example=example, state={"h": "y1"})
    loop = MODELS["Looped"](cell)
    rondo.save(loop, folder / "loop.onnx", example=torch.randn(5, 2, WIDTH))
    with Server(folder, f"--devices={device}") as server, rondo.Client(server.address) as client:
        yield client, copy.deepcopy(loop).double()


def gradients_of(loop, x, dy):
    leaves = {"x": x.double().requires_grad_(), **dict(loop.named_parameters())}
    gradients = torch.autograd.grad(loop(leaves["x"]), list(leaves.values()), dy.double())
    return {f"grad.{name}": own for name, own in zip(leaves, gradients, strict=True)}


def test_a_chunks_steps_run_together_and_go_on_from_any_chunk(served):
    client, loop = served
    assert "run together" in client.explain("step")
    x, lengths = torch.randn(90, 3, WIDTH), [41, 90, 9]
    want = loop(x.double()).detach()
    y = client.forward("step", x, lengths=lengths).y
    for row, length in enumerate(lengths):
        assert_close({"y": y[:length, row]}, {"y": want[:length, row]})
    with client.sequence("step") as sequence:
        streamed = torch.cat([sequence.feed(chunk) for chunk in x[:, 1].split([1, 30, 2, 57])])
    assert_close({"y": streamed}, {"y": want[:, 1]})


@pytest.mark.parametrize("steps", [3, 40, 701])
def test_a_loop_is_right_at_any_length(served, steps):
    client, loop = served
    x = torch.randn(steps, 2, WIDTH)
    assert_close(client.infer("loop", {"x": x}), {"y": loop(x.double()).detach()})


def test_a_loop_becomes_a_scan(served):
    listing = served[0].explain("loop", shapes={"x": (16, 1, WIDTH)})
    within = [line for line in listing.splitlines() if line.startswith("  %")]
    assert within
    assert not [line for line in within if "product" in line or "reduce" in line]


def test_the_gradients_are_pytorchs(served):
    client, loop = served
    x, dy = torch.randn(2, 50, 3, WIDTH)
    want = gradients_of(loop, x, dy)
    assert_close(client.backward("loop", {"x": x}, dy={"y": dy}).gradients, want)
    want = {name.replace("cell.", "").replace("grad.x", "dx"): own for name, own in want.items()}
    assert_close(client.backward("step", x, dy=dy, gradients=list(want)).gradients, want)
