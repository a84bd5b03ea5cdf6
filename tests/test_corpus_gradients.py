"""The gradients of whole real models, against autograd in double precision."""

import json

import pytest
import torch
from harness import BOUNDS, Server
from onnx_in_torch import File

import rondo

SEQUENTIAL = [
    *("silero_v6", "dtln_1", "dtln_2", "gtcrn", "fastenhancer_t", "dfn3_erb_dec", "b2w_policy"),
    *("nam_lstm", "g2p_decoder", "wind_generator"),
]


class Case:
    """A file with its config, and random tensors for it."""

    def __init__(self, data, name, weights):
        self.entry = json.loads((data / "corpus.json").read_text())[name]
        config = data / f"corpus/{name}.json"
        self.config = json.loads(config.read_text()) if config.exists() else {}
        self.states = {pair["input"]: pair["output"] for pair in self.config.get("state", [])}
        self.constants = {
            name: torch.tensor(value) for name, value in self.config.get("constants", {}).items()
        }
        self.overlap = self.config.get("overlap", 0)
        self.source = data / f"corpus/{name}.onnx", weights

    def random_inputs(self, leading):
        inputs = {}
        for name, shape in self.entry["shapes"].items():
            if name in self.states:
                inputs[name] = 0.1 * torch.randn(*leading[1:], *shape)
            elif name not in self.constants:
                low, high = self.entry["ranges"][name]
                values = torch.rand(*leading, *shape[:-1], shape[-1] - self.overlap)
                inputs[name] = low + (high - low) * values
        return inputs

    def run(self, file, inputs, row, steps, length):
        """One row's outputs, with zeros for its padding, and its last states."""
        state = {name: inputs[name][row] for name in self.states}
        past, results = torch.zeros(1, self.overlap), []
        for step in range(length):
            given = {name: x[step, row] for name, x in inputs.items() if name not in state}
            if self.overlap:
                given = {name: torch.cat([past, x], -1) for name, x in given.items()}
                past = next(iter(given.values()))[:, -self.overlap :]
            results.append(file(given | state | self.constants))
            state = {name: results[-1][output] for name, output in self.states.items()}
        results += [{name: 0 * y.detach() for name, y in results[0].items()}] * (steps - length)
        stacked = {name: torch.stack([own[name] for own in results]) for name in results[0]}
        return stacked | {output: state[name] for name, output in self.states.items()}

    def run_rows(self, file, inputs, steps, lengths):
        rows = [self.run(file, inputs, row, steps, length) for row, length in enumerate(lengths)]
        return {
            name: torch.stack([row[name] for row in rows], int(name not in self.states.values()))
            for name in rows[0]
        }


def autograds(case, run, inputs, dtype):
    """The gradients at the outputs, which are random, and those that follow from them."""
    torch.set_default_dtype(dtype)
    try:
        file = File(*case.source)
        leaves = {name: x.to(dtype).detach().requires_grad_() for name, x in inputs.items()}
        outputs, random = run(file, leaves), torch.Generator().manual_seed(0)
        seeds = {
            name: torch.randn(y.shape, generator=random, dtype=torch.float)
            for name, y in outputs.items()
        }
        loss = sum((outputs[name] * seed).sum() for name, seed in seeds.items())
        gradients = torch.autograd.grad(
            loss, list((leaves | file.weights).values()), materialize_grads=True
        )
    finally:
        torch.set_default_dtype(torch.float)
    return seeds, {
        f"grad.{name}": own for name, own in zip(leaves | file.weights, gradients, strict=True)
    }


def assert_gradients(backward, case, run, inputs):
    """As for outputs, a tensor may also have three times the peer's error in f32.

    That is for sums whose terms cancel, as the gradient of a scale before a norm does.
    """
    seeds, exact = autograds(case, run, inputs, torch.double)
    peers, got = autograds(case, run, inputs, torch.float)[1], backward(seeds)
    assert {name: own.shape for name, own in got.items()} == {
        name: own.shape for name, own in exact.items()
    }
    missed = {}
    for name, want in exact.items():
        error, peers_error = ((own[name] - want).norm() for own in (got, peers))
        if not error <= max(BOUNDS["f32"][1] * want.norm(), 3 * peers_error):
            missed[name] = float(error / want.norm()), float(peers_error / want.norm())
    assert missed == {}
    return exact


@pytest.fixture(scope="module")
def client(data, device):
    with (
        Server(data / "corpus", f"--devices={device}") as server,
        rondo.Client(server.address) as own,
    ):
        yield own


def case_of(client, data, name):
    info = client.model(name)
    names = [gradient.removeprefix("grad.") for gradient in info.gradients]
    if info.engine == "native":  # Its list has the names of its stack.
        constants = File(data / f"corpus/{name}.onnx", ()).constants
        names = [own for own, tensor in constants.items() if tensor.is_floating_point()]
    return Case(data, name, names)


@pytest.mark.parametrize("name", SEQUENTIAL)
def test_ragged_rows_have_autograds_gradients_through_all_their_steps(client, data, name):
    case, steps, lengths = case_of(client, data, name), 5, [2, 4, 3]
    inputs = case.random_inputs((steps, len(lengths)))
    for own in inputs.keys() - case.states.keys():
        inputs[own][2:, 0] = torch.nan  # Padding is never read.
    exact = assert_gradients(
        lambda seeds: client.backward(name, inputs, lengths=lengths, dy=seeds).gradients,
        case,
        lambda file, leaves: case.run_rows(file, leaves, steps, lengths),
        inputs,
    )
    assert len(exact) >= len(inputs) + 5


def test_a_whole_sequence_has_autograds_gradients(client, data):
    inputs = {"input_values": torch.rand(2, 1, 8000) - 0.5}
    exact = assert_gradients(
        lambda seeds: client.backward("pyannote_seg3", inputs, dy=seeds).gradients,
        case_of(client, data, "pyannote_seg3"),
        lambda file, leaves: file(leaves),
        inputs,
    )
    assert len(exact) == 32
