"""The C++ client's tapes, sequences and trainers on a real server, against PyTorch."""

import copy
import json
import shutil

import pytest
import torch
from harness import PROGRAMS, ROOT, Server, assert_close, run, save_model
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.functional import huber_loss, mse_loss

PROGRAM = PROGRAMS / "run_client"
if not PROGRAM.exists():
    PROGRAM = ROOT / "bazel-bin/client/cpp/run_client"

pytestmark = pytest.mark.skipif(not PROGRAM.exists(), reason="./dev test builds run_client")

X, DY, TARGETS = (
    torch.randn(4, 3, width, generator=torch.Generator().manual_seed(seed))
    for seed, width in enumerate((5, 2, 2))
)


@pytest.fixture
def gru():
    return nn.GRU(5, 2)


@pytest.fixture
def call(gru, tmp_path):
    """Runs some of run_client's calls on two replicas. Returns each result's tensors."""
    models, sent, received = tmp_path / "models", tmp_path / "in", tmp_path / "out"
    models.mkdir()
    save_model(models, "gru", gru)
    save_file({"x": X, "dy": DY, "targets": TARGETS}, sent)
    flags = ["--devices=cpu", "--allow-training", "--allow-publishing"]
    flags += [f"--checkpoints={tmp_path / 'checkpoints'}"]

    def call(calls):
        with Server(models, *flags) as one, Server(models, *flags) as other:
            done = run(PROGRAM, calls, f"{one.address},{other.address}", "gru", sent, received)
        assert done.returncode == 0, done.stderr
        results = {}
        for path, tensor in load_file(received).items():
            result, name = path.split("/", 1)
            results.setdefault(result, {})[name] = tensor
        return results

    return call


def differentiate(gru, x_name, h0_name):
    x, h0 = X.clone().requires_grad_(), torch.zeros(1, 3, 2, requires_grad=True)
    y, hn = gru(x, h0)
    y.backward(DY)
    weights = {f"grad.{name}": weight.grad for name, weight in gru.named_parameters()}
    return y, hn, {x_name: x.grad, h0_name: h0.grad, **weights}


def test_a_tape_gives_the_gradients(call, gru):
    got = call("tapes")
    y, _, gradients = differentiate(gru, "dx", "dh0")
    assert_close(got["forward"], {"y": y})
    assert_close(got["tape"], gradients)


def test_a_tape_or_the_inputs_give_the_gradients_by_names(call, gru):
    got = call("named-tapes")
    y, hn, gradients = differentiate(gru, "grad.x", "grad.h0")
    assert_close(got["forward"], {"y": y, "hn": hn})
    assert_close(got["tape"], gradients)
    assert_close(got["inputs"], {"grad.x": gradients["grad.x"]})


def test_each_thread_feeds_a_sequence_of_its_own(call, gru):
    got = call("sequences")
    for row in range(3):
        assert_close({"y": got[f"row{row}"].pop("from_h0")}, {"y": gru(X, DY[:1])[0][:, row]})
        assert_close(got[f"row{row}"], {"y": gru(X)[0][:, [row]]})


def test_a_trainer_steps_resumes_and_publishes(call, gru, tmp_path):
    got = call("training")
    gru.bias_hh_l0.requires_grad_(False)
    optimizer = torch.optim.AdamW(gru.parameters(), 0.01, (0.8, 0.9), 1e-3, 0.5)
    mse = mse_loss(copy.deepcopy(gru)(X)[0], TARGETS)
    for rate, loss in ((0.01, lambda y: mse_loss(y, TARGETS)), (0.05, lambda y: (y * DY).sum())):
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        loss(gru(X)[0]).backward()
        nn.utils.clip_grad_norm_(gru.parameters(), 0.1)
        optimizer.step()
    assert_close(got["loss"], {"mse": mse})
    assert got["count"] == {"saved": 1, "steps": 2, "version": 2}
    assert_close(got["weights"], gru.state_dict())
    assert_close(load_file(tmp_path / "models/gru/2/model.safetensors"), gru.state_dict())


def test_a_trainer_steps_and_runs_forward_by_names(call, gru):
    got = call("named-training")
    optimizer = torch.optim.SGD(gru.parameters(), lr=0.1, momentum=0.9)

    def step(loss):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss

    huber = step(huber_loss(gru(X)[0], TARGETS, delta=0.5))
    error, quantiles = TARGETS.flatten()[:12].view(4, 3, 1) - gru(X)[0], torch.tensor([0.1, 0.8])
    quantile = step(torch.maximum(quantiles * error, (quantiles - 1) * error).mean())
    y, hn = gru(X)
    step((y * DY).sum())
    assert_close(got["loss"], {"huber": huber, "quantile": quantile})
    assert_close(got["forward"], {"y": y, "hn": hn})
    assert got["count"] == {"seed": 5, "steps": 3, "version": 2}
    assert_close(got["weights"], gru.state_dict())


def test_a_pipelines_chunks_and_tail_are_as_long_as_its_input(tmp_path):
    stages = [{"stft": {"size": 128}, "name": "spectra"}, {"istft": {}, "name": "same"}]
    config = {"sampleRate": 16000, "pipeline": stages, "outputs": ["same", "spectra"]}
    (tmp_path / "voice.json").write_text(json.dumps(config))
    audio = (20000 * torch.arange(3001).mul(0.3).sin() * torch.hann_window(3001)).short()
    sent, received = tmp_path / "in", tmp_path / "out"
    save_file({"x": audio, "dy": DY, "targets": TARGETS}, sent)
    with Server(tmp_path, "--devices=cpu") as server:
        done = run(PROGRAM, "pipeline", server.address, "voice", sent, received)
        whole = server.call("forward", "voice", {"audio": audio, "sample_rate": 8000})
    assert done.returncode == 0, done.stderr
    got = load_file(received)
    for way in ("sequence", "stream"):
        torch.testing.assert_close(got[f"{way}/same"], audio, rtol=0, atol=2)
        torch.testing.assert_close(got[f"{way}/spectra"], whole["spectra"], rtol=0, atol=1e-4)


def test_the_manuals_quick_start_calls_a_stack_and_a_graph(data, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    models, sent, received = tmp_path / "models", tmp_path / "in", tmp_path / "out"
    models.mkdir()
    lstm, x, mix = nn.LSTM(80, 6), torch.randn(4, 3, 80), torch.randn(1, 257, 1, 2)
    save_model(models, "speech", lstm)
    shutil.copy(data / "corpus/gtcrn.onnx", models)
    save_file({"x": x, "mix": mix}, sent)
    with Server(models, "--devices=cpu") as server:
        run(PROGRAM, "quick-start", server.address, "", sent, received, check=True)
    session = onnxruntime.InferenceSession(models / "gtcrn.onnx")
    zeros = {own.name: torch.zeros(own.shape).numpy() for own in session.get_inputs()}
    (enh,) = session.run(["enh"], zeros | {"mix": mix.numpy()})
    got = load_file(received)
    assert_close({"y": got["y"], "enh": got["enh"]}, {"y": lstm(x)[0], "enh": torch.tensor(enh)})
