"""Files of weights and configs, named and written as they come."""

import json
import shutil

import pytest
import safetensors.torch
import torch
from harness import ROOT, Server, assert_close
from safetensors.torch import save_file
from torch import nn

import rondo

X = torch.linspace(-1, 1, 12).reshape(4, 1, 3)
CONFIG = json.dumps({"after": [{"activation": "relu"}]})
ONNX = ROOT / "tests/released/0.1.0/models/imported.onnx"


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)


def listing(folder):
    with Server(folder, "--devices=cpu") as server:
        return server.models()


def assert_answers(server, name, x, want):
    assert_close({"y": server.call("forward", name, {"x": x})["y"]}, {"y": want.detach()})


@pytest.fixture
def weights(small_models):
    return (small_models / "lstm.safetensors").read_bytes()


def test_a_misnamed_config_refuses_its_model_and_names_the_right_place(tmp_path, weights):
    flat = "{}.JSON {}.jsonc {}.json5 {}.yaml {}.yml {}.toml {}.config.json {}_config.json"
    flat += " {}-config.yaml {}.json.txt {}.json.json config.{}.json {}.final.json {}.jsn {}.pbtxt"
    versioned = "{}/Config.json {}/config.yaml {}/config {}/model_config.json {}/layers.json"
    versioned += " {}/1/config.yml {}/1/net.json {}/1/config.pbtxt {}/config.pbtxt.txt {}.yaml"
    strays = {}
    for index, pattern in enumerate([*flat.split(), *versioned.split()]):
        name, is_flat = f"m{index}", index < len(flat.split())
        right = "/config.pbtxt" if "pbtxt" in pattern else ".json" if is_flat else "/config.json"
        strays[name] = pattern.format(name), name + right
        own = f"{name}.safetensors" if is_flat else f"{name}/1/net.safetensors"
        write(tmp_path, {own: weights, pattern.format(name): CONFIG})
    write(tmp_path, {"upper.safetensors": weights, "UPPER.json": CONFIG})
    strays["upper"] = "UPPER.json", "upper.json"
    listed = listing(tmp_path)
    assert listed.keys() == strays.keys()
    for name, (stray, right) in strays.items():
        assert f'{stray}" is out of place' in listed[name]["refusal"]
        assert f'{right}": move' in listed[name]["refusal"]


def test_a_config_that_names_no_model_is_not_passed_over(tmp_path, weights):
    write(tmp_path, {"model.safetensors": weights, "modle.json": CONFIG})
    assert "modle.json" in listing(tmp_path)["model"]["notes"][0]
    (tmp_path / "modle.json").rename(tmp_path / "config.json")
    assert 'config.json" is out of place' in listing(tmp_path)["model"]["refusal"]


def test_files_that_are_no_config_of_a_model_leave_it_alone(tmp_path, weights):
    others = {
        "m.vocab.json": '{"before": 1, "after": 2}',
        "m.json.bak": CONFIG,
        "m.md": "# m",
        "m_large.json": CONFIG,
        "m.v2.json": CONFIG,
        "config.json": '{"model_type": "lstm"}',
        "v/labels.txt": "a\nb",
        "v/1/metrics.json": '{"precision": 0.9}',
        "v/1/hparams.yaml": "precision: 32",
    }
    models = ["m.safetensors", "m.v2.safetensors", "v/1/model.safetensors"]
    write(tmp_path, others | dict.fromkeys(models, weights))
    refusals = {name: model["refusal"] for name, model in listing(tmp_path).items()}
    assert refusals == {"m": "", "m.v2": "", "v": ""}


def test_a_config_may_have_comments(tmp_path):
    net = nn.ModuleDict({"gru": nn.GRU(3, 5), "a//b#": nn.Linear(5, 2)})
    save_file(net.state_dict(), tmp_path / "m.safetensors")
    config = '// It\'s "m".\r\n{"after": [ /* {"lastStep": true},\n */ {"linear": "a//b#"}]} # ]'
    write(tmp_path, {"m.json": config})
    with Server(tmp_path, "--devices=cpu") as server:
        assert_answers(server, "m", X, net["a//b#"](net["gru"](X)[0]))


def test_save_keeps_the_settings_of_a_config_with_comments(tmp_path):
    write(tmp_path, {"m.json": '{"precision": /* "f16" */ "bf16"} // For speed.'})
    assert rondo.save(nn.GRU(3, 5), tmp_path / "m.safetensors")["precision"] == "bf16"


def test_a_config_that_is_no_json_text_is_refused_with_the_cause(tmp_path, weights):
    causes = {CONFIG.encode("utf-16"): "not UTF-8", b" \n": "is empty", b"{} /*": "without its */"}
    for index, config in enumerate(causes):
        write(tmp_path, {f"m{index}.safetensors": weights, f"m{index}.json": config})
    listed = listing(tmp_path)
    for index, cause in enumerate(causes.values()):
        assert cause in listed[f"m{index}"]["refusal"]


def test_a_file_of_our_formats_is_served_under_any_name(tmp_path, weights):
    onnx = ONNX.read_bytes()
    files = {
        "plain.onnx": onnx,
        "upper.ONNX": onnx,
        "named/1/net.onnx": onnx,
        "named/1/optimizer.pt": "",
        "nested/1/model.onnx/model.onnx": onnx,
        "chosen/1/best.onnx": onnx,
        "chosen/1/model.onnx": "not this one",
        "chosen/config.pbtxt": 'default_model_filename: "best.onnx"',
        "weights.bin": "an ONNX file's external data",
    }
    write(tmp_path, files | {"mixed.SafeTensors": weights})
    listed = listing(tmp_path)
    assert listed.pop("mixed")["refusal"] == ""
    hashes = {name: model["refusal"] or model["hash"] for name, model in listed.items()}
    names = ["plain", "upper", "named", "nested", "chosen"]
    assert hashes == dict.fromkeys(names, listed["plain"]["hash"])


def test_any_other_file_of_weights_is_listed_with_its_remedy(tmp_path, weights):
    torch.save(nn.GRU(3, 5).state_dict(), tmp_path / ".saved.pt")
    checkpoint = (tmp_path / ".saved.pt").read_bytes()
    files = {
        "a.ckpt": (checkpoint, "python -m rondo convert"),
        "b.bin": (checkpoint, "python -m rondo convert"),
        "c.pth.tar": (checkpoint, "python -m rondo convert"),
        "d.h5": (b"\x89HDF", 'd.onnx", format="onnx")'),
        "e.keras": (b"PK\3\4", 'e.onnx", format="onnx")'),
        "f/1/model.savedmodel/saved_model.pb": (b"", "tf2onnx"),
        "g/1/model.plan": (b"", "neither safetensors nor ONNX"),
        "h.safetensors": (checkpoint, 'rename it to "h.pt"'),
        "i.bin": (weights, 'rename it to "i.safetensors"'),
        "j.onnx": (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        "k/pytorch_model.bin": (checkpoint, "move it into a version's folder"),
        "n/1/model.bin": (ONNX.read_bytes(), 'rename it to "model.onnx" if it is ONNX'),
        "l/1/encoder.onnx": (b"", '"decoder.onnx", "encoder.onnx"; rename the one to serve'),
    }
    write(tmp_path, {name: content for name, (content, _) in files.items()})
    shutil.copy(ONNX, tmp_path / "l/1/decoder.onnx")
    listed = listing(tmp_path)
    assert listed.keys() == {name[0] for name in files}
    for name, (_, remedy) in files.items():
        assert remedy in listed[name[0]]["refusal"]


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(
    ("table", "head"), [("emb", "head"), ("encoder", "decoder"), ("encoder", "out")]
)
def test_a_head_that_save_model_tied_is_read_from_the_metadata(tmp_path, table, head, bias):
    net = nn.ModuleDict(
        {table: nn.Embedding(7, 5), "rnn": nn.LSTM(5, 5), head: nn.Linear(5, 7, bias=bias)}
    )
    net[head].weight = net[table].weight
    for name in ("written", "suggested"):
        safetensors.torch.save_model(net, tmp_path / f"{name}.safetensors")
    config = {"before": [{"embedding": table}], "after": [{"linear": head}]}
    write(tmp_path, {"written.json": json.dumps(config)})
    x = torch.randint(7, (4, 2))
    y = net[head](net["rnn"](net[table](x))[0])
    y.sum().backward()
    with Server(tmp_path, "--devices=cpu", "--poll-seconds=0") as server:
        refusal = server.models()["suggested"]["refusal"]
        write(tmp_path, {"suggested.json": refusal[refusal.index("{") :]})
        server.rondo("reload")
        for name in ("written", "suggested"):
            assert_answers(server, name, x, y)
        got = server.call("backward", "written", {"x": x, "dy": torch.ones_like(y)})
    tied = f"grad.{min(table, head)}.weight"
    assert_close({tied: got[tied]}, {tied: net[table].weight.grad})


def test_a_tie_holds_through_training_and_publishing(tmp_path):
    net = nn.ModuleDict({"emb": nn.Embedding(7, 5), "rnn": nn.GRU(5, 5), "head": nn.Linear(5, 7)})
    net["head"].weight = net["emb"].weight
    safetensors.torch.save_model(net, tmp_path / "m.safetensors")
    write(tmp_path, {"m.json": '{"before": [{"embedding": "emb"}], "after": [{"linear": "head"}]}'})
    x, targets = torch.randint(7, (2, 4, 2))

    def forward():
        return net["head"](net["rnn"](net["emb"](x))[0])

    nn.functional.cross_entropy(forward().flatten(0, 1), targets.flatten()).backward()
    torch.optim.SGD(net.parameters(), lr=0.1).step()
    with Server(tmp_path, "--devices=cpu", "--allow-training", "--allow-publishing") as server:
        optimizer = rondo.Optimizer(kind="sgd", learning_rate=0.1)
        with rondo.Client(server.address).create_trainer("m", optimizer) as trainer:
            trainer.step(x, targets, loss="cross_entropy")
            assert trainer.publish() == 2
        assert_answers(server, "m", x, forward())


def test_ties_within_a_stack_and_a_stack_under_two_names_need_no_config(tmp_path):
    gru = nn.GRU(3, 3, bidirectional=True)
    gru.weight_hh_l0 = gru.weight_ih_l0 = gru.weight_ih_l0_reverse
    safetensors.torch.save_model(gru, tmp_path / "within.safetensors")
    lstm = nn.LSTM(3, 5)
    twice = nn.ModuleDict({"a": lstm, "b": lstm})
    safetensors.torch.save_model(twice, tmp_path / "twice.safetensors", {"best": "a.bias_ih_l0"})
    with Server(tmp_path, "--devices=cpu") as server:
        assert_answers(server, "within", X, gru(X)[0])
        assert_answers(server, "twice", X, lstm(X)[0])


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2"])
def test_weights_in_f8_are_served_at_their_exact_values(tmp_path, name):
    codes = torch.arange(256, dtype=torch.uint8).view(getattr(torch, name))
    finite = codes.view(torch.uint8)[codes.float().isfinite()].view(codes.dtype)
    state = {key: value.to(codes.dtype) for key, value in nn.GRU(3, 5).state_dict().items()}
    gru = nn.GRU(3, 5)
    gru.load_state_dict(state)
    save_file(state, tmp_path / "small.safetensors")
    save_file(state | {"weight_ih_l0_scale": torch.tensor(0.5)}, tmp_path / "scaled.safetensors")
    every = {"weight_ih": finite.repeat(3).reshape(3, -1), "weight_hh": torch.ones(3, 1)}
    save_file(every, tmp_path / "narrow.safetensors")
    save_file({key: value.float() for key, value in every.items()}, tmp_path / "wide.safetensors")
    with Server(tmp_path, "--devices=cpu") as server:
        assert_answers(server, "small", X, gru(X)[0])
        listed = server.models()
    assert listed["narrow"]["hash"] == listed["wide"]["hash"] != ""
    assert "with its scale applied" in listed["scaled"]["refusal"]
