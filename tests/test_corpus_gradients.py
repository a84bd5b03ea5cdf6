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
        self.constants = {name: torch.tensor(value) for name, value in self.config.get("constants", {}).items()}
        self.overlap = self.config.get("overlap", 0)
        self.file = File(data / f"corpus/{name}.onnx", weights)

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

    def run(self, inputs, row, steps, length):
        """One row's outputs, with zeros for its padding, and its last states."""
        state = {name: inputs[name][row] for name in self.states}
        past, results = torch.zeros(1, self.overlap), []
        for step in range(length):
            given = {name: x[step, row] for name, x in inputs.items() if name not in state}
            if self.overlap:
                given = {name: torch.cat([past, x], -1) for name, x in given.items()}
                past = next(iter(given.values()))[:, -self.overlap :]
            results.append(self.file(given | state | self.constants))
            state = {name: results[-1][output] for name, output in self.states.items()}
        results += [{name: 0 * y.detach() for name, y in results[0].items()}] * (steps - length)
        stacked = {name: torch.stack([own[name] for own in results]) for name in results[0]}
        return stacked | {output: state[name] for name, output in self.states.items()}

    def run_rows(self, inputs, steps, lengths):
        rows = [self.run(inputs, row, steps, length) for row, length in enumerate(lengths)]
        return {
            name: torch.stack([row[name] for row in rows], int(name not in self.states.values()))
            for name in rows[0]
        }


def assert_gradients(got, outputs, seeds, leaves):
    """Each is held to the bound, but for one that is zero by itself, as a bias before a norm's is."""
    loss = sum((outputs[name] * seed).sum() for name, seed in seeds.items())
    wanted = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)
    assert got.keys() == {f"grad.{name}" for name in leaves}
    whole = torch.cat([own.flatten() for own in wanted]).norm()
    errors = {}
    for name, want in zip(leaves, wanted, strict=True):
        assert got[f"grad.{name}"].shape == want.shape, name
        size = want.norm() if want.norm() > 1e-12 * whole else whole
        errors[name] = float((got[f"grad.{name}"] - want).norm() / size)
    assert {name: error for name, error in errors.items() if not error <= BOUNDS["f32"][1]} == {}


@pytest.fixture(scope="module")
def client(data, device):
    with Server(data / "corpus", f"--devices={device}") as server, rondo.Client(server.address) as own:
        yield own


def weight_names(client, name, data):
    if client.model(name).engine == "native":  # Its list has the names of its stack.
        return File(data / f"corpus/{name}.onnx", ()).constants
    return [gradient.removeprefix("grad.") for gradient in client.model(name).gradients]


def case_of(client, data, name):
    names = weight_names(client, name, data)
    return Case(data, name, [own for own in names if isinstance(names, list) or names[own].is_floating_point()])


def leaves_of(inputs):
    return {name: x.double().requires_grad_() for name, x in inputs.items()}


@pytest.mark.parametrize("name", SEQUENTIAL)
def test_ragged_rows_have_autograds_gradients_through_all_their_steps(client, data, name):
    case, steps, lengths = case_of(client, data, name), 5, [2, 4, 3]
    inputs = case.random_inputs((steps, len(lengths)))
    leaves = leaves_of(inputs)
    outputs = case.run_rows(leaves, steps, lengths)
    for own in inputs.keys() - case.states.keys():
        inputs[own][2:, 0] = torch.nan  # Padding is never read.
    seeds = {name: torch.randn(y.shape) for name, y in outputs.items()}
    got = client.backward(name, inputs, lengths=lengths, dy=seeds).gradients
    assert len(case.file.weights) >= 5
    assert_gradients(got, outputs, seeds, leaves | case.file.weights)


def test_a_whole_sequence_has_autograds_gradients(client, data):
    case = case_of(client, data, "pyannote_seg3")
    inputs = {"input_values": torch.rand(2, 1, 8000) - 0.5}
    leaves = leaves_of(inputs)
    outputs = case.file(leaves)
    seeds = {name: torch.randn(y.shape) for name, y in outputs.items()}
    got = client.backward("pyannote_seg3", inputs, dy=seeds).gradients
    assert len(case.file.weights) == 31
    assert_gradients(got, outputs, seeds, leaves | case.file.weights)
