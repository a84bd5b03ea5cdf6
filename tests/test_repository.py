"""What the server makes of a folder of models."""

import json
import os
import shutil

import pytest
import torch
from harness import RefusedError, Server, assert_close, save_model
from safetensors.torch import save_file
from torch import nn


def test_bad_files_are_listed_with_reasons_and_the_rest_is_served(small_models, tmp_path):
    whole = (small_models / "lstm.safetensors").read_bytes()
    files = {
        "good.safetensors": whole,
        "cut.safetensors": whole[:-8],
        "empty.safetensors": b"",
        "typo.safetensors": whole,
        "typo.json": b'{"precison": "f16"}',
        "pickled.pt": b"PK",
        "graph.onnx": b"",
        "forged\nline.safetensors": whole,
        "README.md": b"stray",
        "._good.safetensors": b"stray",
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    (tmp_path / "dangling.safetensors").symlink_to("nowhere")
    reasons = {
        "cut": "cut.safetensors",
        "empty": "empty.safetensors",
        "dangling": "No such file",
        "typo": "precison",
        "pickled": "python -m rondo convert",
        "graph": "no ONNX model",
        '"forged\\nline"': "control characters",
    }
    with Server(tmp_path, "--devices=cpu") as server:
        listed = server.models()
        assert listed.keys() == {"good", *reasons}
        for name, reason in reasons.items():
            assert reason in listed[name]["refusal"]
        assert "typo  refused: " in server.rondo("models").stdout
        with pytest.raises(RefusedError, match=r'model "typo" is refused: .*precison'):
            server.call("forward", "typo", {"x": torch.zeros(1, 1, 3)})
        assert server.call("forward", "good", {"x": torch.zeros(1, 1, 3)})["y"].any()
        assert server.metric("rondo_models", state="refused") == len(reasons)
        assert all(line.startswith("20") for line in server.log.splitlines())


def test_the_suggested_config_can_be_pasted(tmp_path):
    model = nn.ModuleDict({"emb": nn.Embedding(7, 3), "rnn": nn.RNN(3, 5), "out": nn.Linear(5, 2)})
    save_model(tmp_path, "model", model)
    with Server(tmp_path, "--devices=cpu") as server:
        refusal = server.models()["model"]["refusal"]
    (tmp_path / "model.json").write_text(refusal[refusal.index("{") :])
    x = torch.randint(7, (4, 2))
    with Server(tmp_path, "--devices=cpu") as server:
        y = server.call("forward", "model", {"x": x})["y"]
    assert_close({"y": y}, {"y": model["out"](model["rnn"](model["emb"](x))[0]).detach()})


def test_the_newest_version_that_loads_is_served(small_models, tmp_path):
    for version in ("2", "10", "11"):
        (tmp_path / "lstm" / version).mkdir(parents=True)
        shutil.copy(
            small_models / "lstm.safetensors", tmp_path / f"lstm/{version}/model.safetensors"
        )
    (tmp_path / "lstm/11/model.safetensors").write_bytes(b"half writ")
    (tmp_path / "lstm/config.json").write_text(json.dumps({"precision": "bf16"}))
    with Server(tmp_path, "--devices=cpu") as server:
        assert "lstm  version 10, bf16 lstm" in server.rondo("models").stdout
        assert server.models()["lstm"]["notes"][0].startswith("version 11 is refused")


def test_files_that_are_out_of_place_are_not_passed_over_in_silence(small_models, tmp_path):
    for path in ("a/1/model", "b/1/model", "b/v2/model", "c/weights"):
        (tmp_path / path).parent.mkdir(parents=True)
        shutil.copy(small_models / "lstm.safetensors", tmp_path / f"{path}.safetensors")
    (tmp_path / "a.json").write_text("{}")
    os.mkfifo(tmp_path / "d.safetensors")
    with Server(tmp_path, "--devices=cpu") as server:
        listed = server.models()
    assert 'a.json" is out of place' in listed["a"]["refusal"]
    assert '"v2" is passed over' in listed["b"]["notes"][0]
    assert '"weights.safetensors" is passed over' in listed["c"]["refusal"]
    assert "a pipe" in listed["d"]["refusal"]


def test_a_config_in_any_wrong_place_refuses_its_model(small_models, tmp_path):
    flat, second, own = "{0}.safetensors", "{0}/2/model.safetensors", "{0}/config.json"
    layouts = {  # The last is the config.
        "a": [flat, own],
        "b": [flat, "{0}.safetensors.json"],
        "c": [flat, second, "{0}/2/model.json"],
        "d": [flat, second, own],
        "e": [second, own, "{0}/2/model.json"],
        "f": [second, own, "{0}.json"],
        "g": [second, "{0}/{0}.json"],
        "config": [second, own],
    }
    weights = (small_models / "lstm.safetensors").read_bytes()
    for name, layout in layouts.items():
        for path in (tmp_path / pattern.format(name) for pattern in layout):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(b"{}" if path.suffix == ".json" else weights)
    with Server(tmp_path, "--devices=cpu") as server:
        listed = server.models()
    assert listed.pop("config")["refusal"] == ""
    assert listed.keys() == set("abcdefg")
    for name, model in listed.items():
        assert f'{layouts[name][-1].format(name)}" is out of place' in model["refusal"]


def test_a_large_checkpoint_is_refused_briefly_and_served_with_the_rest_ignored(tmp_path):
    state = {f"rnn.{name}": weight for name, weight in nn.GRU(3, 5).state_dict().items()}
    state |= {f"block{i}.mask": torch.ones(2, dtype=torch.bool) for i in range(1000)}
    save_file(state, tmp_path / "large.safetensors")
    with Server(tmp_path, "--devices=cpu") as server:
        refusal = server.models()["large"]["refusal"]
        with pytest.raises(RefusedError, match="is refused: the weights do not settle"):
            server.call("forward", "large", {"x": torch.zeros(1, 1, 3)})
    (tmp_path / "large.json").write_text(refusal[refusal.index("{") :])
    with Server(tmp_path, "--devices=cpu") as server:
        assert server.call("forward", "large", {"x": torch.zeros(1, 1, 3)})["y"].any()


def test_a_kubernetes_volume_of_links_is_read(small_models, tmp_path):
    shutil.copytree(small_models, tmp_path / "..2026_01_01")
    (tmp_path / "..data").symlink_to("..2026_01_01")
    for file in small_models.iterdir():
        (tmp_path / file.name).symlink_to(f"..data/{file.name}")
    with Server(tmp_path, "--devices=cpu") as server:
        assert {name: m["refusal"] for name, m in server.models().items()} == {
            "lstm": "",
            "words": "",
        }


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_a_wrapped_state_dict_in_any_float_type_is_served(tmp_path, dtype):
    gru = nn.GRU(3, 5).to(dtype)
    state = {f"module._orig_mod.{name}": weight for name, weight in gru.state_dict().items()}
    save_file(state, tmp_path / "gru.safetensors")
    x = torch.randn(4, 2, 3)
    y, hn = gru.double().requires_grad_(False)(x.double())
    with Server(tmp_path, "--devices=cpu") as server:
        assert_close(server.call("forward", "gru", {"x": x}), {"y": y, "hn": hn})
        assert "grad.module._orig_mod.bias_hh_l0" in server.call("backward", "gru", {"x": x})
