"""rondo.save: what it writes is served as the module computes, and the rest is refused."""

import json
from functools import cache

import pytest
import torch
from harness import Server, assert_close
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional
from torch.nn.utils.parametrizations import weight_norm
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import rondo


class Net(nn.Module):
    def __init__(self, forward, **modules):
        super().__init__()
        self.compute = forward
        for name, module in modules.items():
            setattr(self, name, module)

    def forward(self, *arguments):
        return self.compute(self, *arguments)


def headed(forward, rnn=None, width=5):
    return Net(forward, fc=nn.Linear(width, 5), rnn=rnn or nn.GRU(4, 5))


def language_model():
    def forward(net, ids):
        y, state = net.rnn(net.drop(net.emb(ids)))
        return functional.log_softmax(net.out(net.drop(y)).view(-1, 9), dim=1), state

    modules = {"emb": nn.Embedding(9, 4), "out": nn.Linear(4, 9), "drop": nn.Dropout()}
    modules["out"].weight = modules["emb"].weight
    return Net(forward, **modules, rnn=nn.LSTM(4, 4, 2, dropout=0.5))


def packing(net, x, lengths=None):
    lengths = torch.full([x.shape[1]], len(x)) if lengths is None else lengths
    packed = pack_padded_sequence(x, lengths, enforce_sorted=False)
    y, lengths = pad_packed_sequence(net.rnn(packed)[0])
    return net.fc(y[lengths - 1, torch.arange(len(lengths))])


def looping(net, x):
    h, y = x.new_zeros(x.shape[1], 5), torch.zeros(*x.shape[:2], 5)
    for index, step in enumerate(x):
        h = net.rnn(step, h)
        y[index] = net.fc(h)
    return y


@cache
def accepted():
    """By name, a module and its config."""
    torch.manual_seed(1)
    last, fc = {"lastStep": True}, {"linear": "fc"}
    head = nn.Sequential(nn.Linear(5, 5), nn.ReLU(inplace=True), nn.Linear(5, 1), nn.Sigmoid())
    return {
        "bare": (nn.LSTM(4, 5, 2, bidirectional=True, proj_size=3), {}),
        "relu": (nn.RNN(4, 5, nonlinearity="relu"), {"recurrent": {"activation": "relu"}}),
        "tied": (
            language_model(),
            {
                "before": [{"embedding": "emb"}],
                "after": [{"linear": "out"}, {"activation": "log_softmax"}],
            },
        ),
        "batch_first": (
            Net(
                lambda net, x: net.head(net.rnn(torch.tanh(net.a(x)))[0][:, -1]).squeeze(-1),
                head=head,
                unused=nn.Linear(2, 2),
                rnn=nn.GRU(7, 5, batch_first=True),
                a=nn.Linear(4, 7, bias=False),
            ),
            {
                "before": [{"linear": "a"}, {"activation": "tanh"}],
                "after": [
                    *[last, {"linear": "head.0"}, {"activation": "relu"}],
                    *[{"linear": "head.2"}, {"activation": "sigmoid"}],
                ],
            },
        ),
        "final_state": (
            headed(lambda net, x: net.fc(net.rnn(x)[1][0][-1]).softmax(1), nn.LSTM(4, 5, 2)),
            {"after": [last, fc, {"activation": "softmax"}]},
        ),
        "one_layers_state": (
            headed(lambda net, x: net.fc(net.rnn(x)[1][-1:])),
            {"after": [last, fc]},
        ),
        "own_length": (headed(lambda net, x: net.fc(net.rnn(x)[0][: len(x)])), {"after": [fc]}),
        "packing": (headed(packing), {"after": [last, fc]}),
        "looping": (headed(looping, nn.GRUCell(4, 5)), {"after": [fc]}),
        "normed": (
            Net(
                lambda net, x: {"logits": net.fc(net.rnn(x)[0])},
                rnn=weight_norm(nn.GRU(4, 5), "weight_ih_l0"),
                fc=weight_norm(nn.Linear(5, 2)),
            ),
            {"after": [fc]},
        ),
    }


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, (module, _) in accepted().items():
        rondo.save(module, folder / f"{name}.safetensors")
    with Server(folder, "--devices=cpu") as server, rondo.Client(server.address) as client:
        yield folder, client


@pytest.mark.parametrize("name", accepted())
def test_a_saved_module_is_served_as_it_computes(saved, name):
    (folder, client), (module, config) = saved, accepted()[name]
    assert json.loads((folder / f"{name}.json").read_text()) == config
    assert all(part.training for part in module.modules())
    x = torch.randint(9, (11, 2)) if name == "tied" else torch.randn(11, 2, 4)
    want = module.eval()(x)
    want = want["logits"] if name == "normed" else want[0] if isinstance(want, tuple) else want
    y = client.forward(name, x, batch_first=name == "batch_first").y
    assert_close({"y": y.flatten()}, {"y": want.flatten()})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_a_version_is_saved_in_its_own_type_with_the_precision(tmp_path, dtype):
    cell = nn.LSTMCell(4, 5).to(dtype)
    state = torch.get_rng_state()
    rondo.save(cell, tmp_path / "cell/3/model.safetensors", precision="bf16")
    assert torch.get_rng_state().equal(state)
    files = {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*") if path.is_file()}
    assert files == {"cell/3/model.safetensors", "cell/config.json"}
    assert json.loads((tmp_path / "cell/config.json").read_text()) == {"precision": "bf16"}
    weights = load_file(tmp_path / "cell/3/model.safetensors")
    torch.testing.assert_close(weights, dict(cell.state_dict()), rtol=0, atol=0)


@pytest.mark.parametrize("first", ["m.safetensors", "m/1/model.safetensors"])
def test_a_later_version_shares_the_config_or_gets_its_own(tmp_path, first):
    rondo.save(nn.GRU(4, 5), tmp_path / first, precision="bf16")
    second = tmp_path / "m/2/model.safetensors"
    relu = nn.RNN(4, 5, nonlinearity="relu")
    assert rondo.save(nn.GRU(4, 5), second) == {"precision": "bf16"}
    assert not second.with_name("config.json").exists()
    rondo.save(nn.GRU(4, 5), tmp_path / "m/3/model.safetensors", precision="f32")
    rondo.save(relu, tmp_path / "m/4/model.safetensors")
    shared = tmp_path / ("m.json" if first == "m.safetensors" else "m/config.json")
    assert json.loads(shared.read_text()) == {"precision": "bf16"}
    shared.write_text('{"precision": "bf16", "versions": {"2": 1, "3": 0, "4": 0, "5": 0}}')
    for module in (relu, nn.LSTM(4, 5)):
        rondo.save(module, tmp_path / "m/5/model.safetensors")
    with Server(tmp_path, "--devices=cpu") as server:
        listed = server.rondo("models").stdout
    for line in ("2, bf16 gru", "3, f32 gru", "4, bf16 rnn_relu", "5, bf16 lstm"):
        assert f"m  version {line}" in listed


def test_a_flat_file_keeps_the_versions_in_its_config_and_cannot_have_one_of_its_own(tmp_path):
    (tmp_path / "m.json").write_text('{"versions": {"1": 1}}')
    assert rondo.save(nn.GRU(4, 5), tmp_path / "m.safetensors") == {"versions": {"1": 1}}
    rondo.save(nn.GRU(4, 5), tmp_path / "m/2/model.safetensors")
    with pytest.raises(ValueError, match=r'other versions share .*"precision"'):
        rondo.save(nn.GRU(4, 5), tmp_path / "m.safetensors", precision="bf16")


@pytest.mark.parametrize(
    ("first", "config"), [("m.onnx", "m.json"), ("m/1/model.onnx", "m/config.json")]
)
def test_a_later_version_keeps_an_onnx_files_config(tmp_path, first, config):
    (tmp_path / "m/1").mkdir(parents=True)
    (tmp_path / first).touch()
    (tmp_path / config).write_text('{"precision": "bf16"}')
    second = tmp_path / "m/2/model.safetensors"
    assert rondo.save(nn.GRU(4, 5), second) == {"precision": "bf16"}
    assert list(tmp_path.rglob("*.json")) == [tmp_path / config]
    (tmp_path / config).write_text('{"overlap": 64}')
    with pytest.raises(ValueError, match=r'other versions share .*"overlap"'):
        rondo.save(nn.GRU(4, 5), second)


def test_a_module_takes_the_place_of_its_onnx_export_but_not_of_that_ones_config(tmp_path):
    for name in ("a.onnx", "b.onnx"):
        (tmp_path / name).touch()
    for head in (packing, lambda net, x: net.fc(net.rnn(x)[0])):
        assert "after" in rondo.save(headed(head), tmp_path / "a.safetensors")
    (tmp_path / "b.json").write_text('{"graph": true}')
    with pytest.raises(ValueError, match='"graph" is True'):
        rondo.save(nn.GRU(4, 5), tmp_path / "b.safetensors")


def test_saving_again_keeps_the_settings_and_replaces_the_layers(tmp_path):
    path, config = tmp_path / "m.safetensors", tmp_path / "m.json"
    settings = {"precision": "bf16", "expectsSequences": True}
    config.write_text(json.dumps(settings | {"after": [{"linear": "fc"}]}))
    assert rondo.save(nn.GRU(4, 5), path) == json.loads(config.read_text()) == settings
    assert rondo.save(nn.GRU(4, 5), path, precision="f16") == settings | {"precision": "f16"}
    config.write_text("{")
    with pytest.raises(ValueError, match=r'm\.json" is no config'):
        rondo.save(nn.GRU(4, 5), path)


@pytest.mark.parametrize("order", [1, -1])
def test_a_model_gets_no_second_first_version(tmp_path, order):
    first, second = [tmp_path / "m.safetensors", tmp_path / "m/1/model.safetensors"][::order]
    for _ in range(2):
        rondo.save(nn.GRU(4, 5), first)
    with pytest.raises(ValueError, match="would clash"):
        rondo.save(nn.GRU(4, 5), second)
    assert not second.exists()


def test_a_forward_with_more_arguments_needs_an_example(tmp_path):
    module = headed(lambda net, x, lengths: packing(net, x, lengths))
    path, lengths = tmp_path / "net.safetensors", torch.tensor([6, 6])
    with pytest.raises(ValueError, match=r"missing 1 required.*'lengths'.*example="):
        rondo.save(module, path)
    with pytest.raises(ValueError, match="three axes"):
        rondo.save(module, path, example=(torch.randn(6, 4), lengths))
    config = rondo.save(module, path, example=(torch.randn(6, 2, 4), lengths))
    assert config == {"after": [{"lastStep": True}, {"linear": "fc"}]}


@pytest.mark.parametrize("packed", [False, True])
def test_an_initial_state_that_the_example_forgets_is_refused(tmp_path, packed):
    def forward(net, x):
        given = pack_padded_sequence(x, [200, 200]) if packed else x
        return net.fc(net.rnn(given, net.h0)[1][0])

    module = headed(forward)
    module.h0 = nn.Parameter(torch.randn(1, 2, 5))
    with pytest.raises(ValueError, match="initial state that is not zero"):
        rondo.save(module, tmp_path / "net.safetensors", example=torch.randn(200, 2, 4))


@pytest.mark.parametrize(
    "forward",
    [lambda net, x: net.rnn(x[1:])[0][-1], lambda net, x: net.rnn(x, net.encoder(x)[1])[0][-1]],
)
def test_a_beginning_that_the_example_forgets_is_refused(tmp_path, forward):
    module = Net(forward, rnn=nn.GRU(4, 5), encoder=nn.GRU(4, 5))
    with pytest.raises(ValueError, match="its output differs"):
        rondo.save(module, tmp_path / "net.safetensors", example=torch.randn(200, 2, 4))


@pytest.mark.parametrize(
    ("forward", "others"),
    [
        (lambda net, x: net.fc(net.rnn(x.view(6, -1, 4)[:, [0, 1]])[0][-1]), ()),
        (lambda net, x, mask: packing(net, x, mask.sum(0)), (torch.ones(6, 2, dtype=torch.bool),)),
        (lambda net, x, sizes: packing(net, x[: max(sizes)], torch.tensor(sizes)), ([6, 6],)),
    ],
)
def test_other_lengths_refuse_no_sound_module(tmp_path, forward, others):
    example = (torch.randn(6, 2, 4), *others)
    config = rondo.save(headed(forward), tmp_path / "net.safetensors", example=example)
    assert config == {"after": [{"lastStep": True}, {"linear": "fc"}]}


def sorting(net, x, lengths):
    lengths, order = lengths.sort(descending=True)
    h = net.rnn(pack_padded_sequence(x[:, order], lengths))[1][-1]
    return net.fc(h[order.sort()[1]])


@pytest.mark.parametrize(
    "forward",
    [
        sorting,
        lambda net, x, n: net.fc(net.rnn(x)[0].gather(0, (n - 1).view(1, -1, 1).expand(1, -1, 5))),
        lambda net, x, _: net.fc(net.rnn(pack_padded_sequence(x, [len(x)] * x.size(1)))[1]),
    ],
)
def test_the_usual_ways_to_the_last_step_are_seen_through(tmp_path, forward):
    example = (torch.randn(6, 2, 4), torch.tensor([4, 6]))
    config = rondo.save(headed(forward), tmp_path / "net.safetensors", example=example)
    assert config == {"after": [{"lastStep": True}, {"linear": "fc"}]}


def test_a_tied_head_keeps_the_name_that_earlier_versions_have(tmp_path):
    module, path = language_model(), tmp_path / "m/2/model.safetensors"
    config = rondo.save(module, tmp_path / "m/1/model.safetensors")
    config["after"][0] = {"linear": "emb"}
    (tmp_path / "m/config.json").write_text(json.dumps(config))
    assert rondo.save(module, path) == config
    ids = torch.randint(9, (5, 2))
    with Server(tmp_path, "--devices=cpu") as server, rondo.Client(server.address) as client:
        assert_close({"y": client.forward("m", ids).y.view(-1, 9)}, {"y": module.eval()(ids)[0]})


def test_a_check_of_sizes_refuses_no_sound_module(tmp_path):
    def forward(net, x):
        assert x.dim() == 3
        if len(x) > net.longest:
            raise ValueError("too long")
        y = net.rnn(x)[0]
        return net.fc(y[0] if len(x) == 1 else y[-1]).squeeze()

    module = Net(forward, rnn=nn.GRU(4, 5), fc=nn.Linear(5, 1), longest=512)
    config = rondo.save(module, tmp_path / "net.safetensors")
    assert config == {"after": [{"lastStep": True}, {"linear": "fc"}]}


def test_a_wide_head_saves(tmp_path):
    def forward(net, x):
        return net.fc(net.rnn(x)[0][-1, :, :]).view(-1, net.words)

    module = Net(forward, rnn=nn.GRU(4, 5), fc=nn.Linear(5, 60_000), words=60_000)
    assert "after" in rondo.save(module, tmp_path / "net.safetensors")


def test_a_state_that_a_module_carries_stays_as_it_was(tmp_path):
    def forward(net, x):
        y, net.state = net.rnn(x, net.state)
        return y

    module = Net(forward, rnn=nn.GRU(4, 5), state=None)
    assert rondo.save(module, tmp_path / "net.safetensors") == {}
    assert module.state is None


class OwnCell(nn.GRUCell):
    def forward(self, x, h):
        return super().forward(x, None if h is None else h / 2)


def windowed(net, x):
    y = net.rnn(x)[0]
    if int(x.shape[0]) > 2 * net.window:
        y = y * 0.5
    return y


def resetting(net, x):
    h, count, y = None, 0, []
    for step in x:
        count += 1  # noqa: SIM113
        h = net.rnn(step, None if count % 100 == 0 else h)
        y.append(h)
    return torch.stack(y)


def last_before_padding(net, x):
    return net.rnn(x)[0][(x[..., 0] != 0).sum(0) - 1, torch.arange(x.size(1))]


@pytest.mark.parametrize(
    ("module", "cause"),
    [
        (nn.Linear(2, 2), "it has no nn.LSTM"),
        (headed(lambda net, x: functional.gelu(net.rnn(x)[0])), "uses gelu"),
        (headed(lambda net, x: net.rnn(x)[0].mean(0)), "uses mean"),
        (headed(lambda net, x: net.rnn(x.clamp(-99, 99))[0]), "uses clamp"),
        (headed(lambda net, x: (y := net.rnn(x)[0]) + net.fc(y)), "uses add"),
        (headed(lambda net, x: torch.cat([x, net.rnn(x)[0]], -1)), "join of different branches"),
        (headed(lambda net, x: net.rnn(net.rnn(x)[0][..., :4])[0]), "2 recurrent stacks"),
        (headed(lambda net, x: net.rnn(x if x.max() < 99 else -x)[0]), "branches on the values"),
        (headed(lambda net, x: torch.ones(3)), "not computed from its first argument"),
        (headed(lambda net, x: net.rnn(x, torch.ones(1, 3, 5))[0]), "initial state"),
        (headed(lambda net, x: net.rnn(x[:64])[0][-1]), "cut a longer input"),
        (headed(lambda net, x: net.rnn(x[: torch.tensor(64)])[0]), "cut a longer input"),
        (headed(lambda net, x: net.rnn(x[:7])[0]), "cut a longer input"),
        (headed(lambda net, x: net.fc(net.rnn(x)[0][6])), "another step"),
        (headed(lambda net, x: net.rnn(x[-10:])[0][-1]), "cut a longer input"),
        (headed(lambda net, x: net.fc(net.rnn(x)[0][-24:, :])), "cut a longer input"),
        (headed(lambda net, x: torch.cat([net.rnn(p)[0] for p in x.split(20)])), "Python number"),
        (headed(lambda net, x: net.rnn(x)[0].softmax(0)), "output differs"),
        (headed(lambda net, x: net.fc(net.rnn(x)[0][0])), "output differs"),
        (headed(lambda net, x: net.fc(net.rnn(x)[1][0]), nn.GRU(4, 5, 2)), "output differs"),
        (
            headed(
                lambda net, x: net.fc(torch.cat([*net.rnn(x)[1]], 1)),
                nn.GRU(4, 5, bidirectional=True),
                width=10,
            ),
            "output differs",
        ),
        (OwnCell(4, 5), "output differs"),
        (headed(lambda net, x: net.rnn(x.flip(0) if len(x) > 64 else x)[0]), "uses flip"),
        (headed(lambda net, x: net.rnn(-x if len(x) == 1 else x)[0]), "uses neg"),
        (headed(lambda net, x: net.rnn(-x if x.size(1) == 1 else x)[0]), "uses neg"),
        (headed(lambda net, x: net.rnn(-x if x.size(1) > 32 else x)[0]), "uses neg"),
        (headed(lambda net, x: net.rnn(x)[0][min(len(x), 64) - 1]), "another step"),
        (Net(windowed, rnn=nn.GRU(4, 5), window=150), "uses mul"),
        (headed(resetting, nn.GRUCell(4, 5)), "branches on its counter"),
        (
            headed(lambda net, x: net.rnn(-x if len(x) > 64 and x.size(1) > 16 else x)[0]),
            "uses neg",
        ),
        (headed(lambda net, x: net.rnn(x[:, :3] if x.size(1) > 16 else x)[0]), "output differs"),
        (headed(lambda net, x: net.rnn(x if x.max().item() < 99 else -x)[0]), "reads them"),
        (
            headed(lambda net, x: packing(net, x, (x[..., 0] != 0).sum(0))),
            "computes from its input",
        ),
        (headed(last_before_padding), "computes from its input"),
    ],
)
def test_what_a_native_model_cannot_express_is_refused(tmp_path, module, cause):
    with pytest.raises(ValueError, match=f"cannot express this module: .*{cause}"):
        rondo.save(module, tmp_path / "net.safetensors")
    assert not list(tmp_path.iterdir())


def test_bad_arguments_are_refused_by_name(tmp_path):
    gru, path = nn.GRU(4, 5), tmp_path / "gru.safetensors"
    with pytest.raises(ValueError, match=r"end in \.safetensors"):
        rondo.save(gru, tmp_path / "gru.pt")
    with pytest.raises(ValueError, match="the precision is 'fp16'"):
        rondo.save(gru, path, precision="fp16")
    with pytest.raises(TypeError, match="not OrderedDict"):
        rondo.save(gru.state_dict(), path)
    nn.init.constant_(gru.bias_hh_l0, torch.nan)
    with pytest.raises(ValueError, match='"bias_hh_l0" is not finite'):
        rondo.save(gru, path)
