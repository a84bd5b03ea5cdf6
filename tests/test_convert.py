"""python -m rondo convert, on checkpoints as people save them."""

import argparse
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import ROOT, Server, assert_close, run
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn

from rondo.torch._converting import convert


def shell(line):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    return run(
        "sh", "-c", line, env=os.environ | {"PATH": path, "PYTHONPATH": str(ROOT / "client/python")}
    )


def assert_holds(path, module):
    torch.testing.assert_close(load_file(path), dict(module.state_dict()), rtol=0, atol=0)


@pytest.mark.parametrize("path", ["m.ckpt", "m.pth.tar", "m/1/pytorch $model.bin"])
def test_the_command_that_the_server_lists_runs_as_it_is(tmp_path, path):
    gru = nn.GRU(5, 5)
    gru.weight_hh_l0 = gru.weight_ih_l0
    (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
    torch.save({"epoch": 3, "state_dict": gru.state_dict()}, tmp_path / path)
    x = torch.randn(4, 2, 5)
    with Server(tmp_path, "--devices=cpu") as server:
        done = shell(server.models()["m"]["refusal"].partition("convert it with ")[2])
        assert done.returncode == 0, done.stderr
        server.rondo("reload")
        assert_close({"y": server.call("forward", "m", {"x": x})["y"]}, {"y": gru(x)[0].detach()})


class AttributeDict(dict):
    """As Lightning keeps its hyperparameters."""


@pytest.mark.parametrize("archive", [True, False])
def test_the_weights_are_found_among_whatever_else_training_saved(tmp_path, archive):
    net = nn.ModuleDict({"rnn": nn.LSTM(3, 5), "norm": nn.BatchNorm1d(5)})
    net.register_buffer("mask", torch.tensor([True, False]))
    adam = torch.optim.Adam(net.parameters())
    net["rnn"](torch.ones(2, 3))[0].sum().backward()
    adam.step()
    state = net.state_dict()
    checkpoints = [
        state,
        {"epoch": 3, **state},
        (state, adam.state_dict()),
        {"model_state_dict": state, "opt": adam.state_dict(), "loss": torch.tensor(0.5)},
        {"net": state, "args": argparse.Namespace(data=tmp_path), "best": np.float64(0.5)},
        {
            "state_dict": state,
            "optimizer_states": [adam.state_dict()],
            "hyper_parameters": AttributeDict(size=5, weights=np.ones(3), kind=Path),
        },
    ]
    for index, checkpoint in enumerate(checkpoints):
        torch.save(checkpoint, tmp_path / f"{index}.pt", _use_new_zipfile_serialization=archive)
        convert(tmp_path / f"{index}.pt")
        assert_holds(tmp_path / f"{index}.safetensors", net)


def test_one_of_several_state_dicts_needs_its_key(tmp_path):
    average = nn.GRU(3, 5)
    torch.save({"model": nn.GRU(3, 5).state_dict(), "ema": average.state_dict()}, tmp_path / "m.pt")
    with pytest.raises(ValueError, match='"model", "ema"; choose one of those with --key'):
        convert(tmp_path / "m.pt")
    convert(tmp_path / "m.pt", tmp_path / "m/2/model.safetensors", "ema")
    assert_holds(tmp_path / "m/2/model.safetensors", average)


def test_tied_weights_stay_tied(tmp_path):
    net = nn.ModuleDict({"emb": nn.Embedding(7, 3), "head": nn.Linear(3, 7)})
    net["head"].weight = net["emb"].weight
    torch.save(net.state_dict(), tmp_path / "m.pt")
    convert(tmp_path / "m.pt")
    with safe_open(tmp_path / "m.safetensors", "pt") as file:
        assert file.metadata() == {"head.weight": "emb.weight"}
        assert file.keys() == ["emb.weight", "head.bias"]


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("archive", [True, False])
def test_a_checkpoints_code_never_runs(tmp_path, archive):
    mark, gru = tmp_path / "mark", nn.GRU(3, 5)

    def save(call):
        checkpoint = {"state_dict": gru.state_dict(), "extra": call}
        torch.save(checkpoint, tmp_path / "m.pt", _use_new_zipfile_serialization=archive)

    save(Calls(os.mkdir, str(mark)))
    with pytest.raises(ValueError, match="without running its code"):
        convert(tmp_path / "m.pt")
    save(Calls(exec, f"open({str(mark)!r}, 'w')"))
    convert(tmp_path / "m.pt")
    assert_holds(tmp_path / "m.safetensors", gru)
    assert not mark.exists()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_what_is_no_checkpoint_is_refused_with_its_cause(tmp_path):
    torch.save(nn.GRU(3, 5), tmp_path / "module.pt")
    torch.jit.script(nn.Linear(3, 5)).save(tmp_path / "script.pt")
    (tmp_path / "cut.pt").write_bytes((tmp_path / "module.pt").read_bytes()[:500])
    causes = {"module": "a whole module", "script": "TorchScript", "cut": "cut short"}
    for name, cause in causes.items():
        with pytest.raises(ValueError, match=cause):
            convert(tmp_path / f"{name}.pt")
    done = shell(f"python -m rondo convert {tmp_path}/absent.pt")
    assert done.returncode == 1
    assert done.stderr.startswith("error: [Errno 2] No such file")
    assert not list(tmp_path.glob("*.safetensors"))
