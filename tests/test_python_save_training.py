"""What rondo.save writes computes, differentiates and trains on the server as the module does."""

import copy
import json
from functools import cache

import pytest
import torch
from harness import BOUNDS, Server, assert_close
from pytorch_modules import MODULES, LanguageModel, outputs_of
from safetensors import safe_open
from saved_files import Net, assert_computes_as, assert_file_computes_as, metadata, save
from torch import nn
from torch.nn.utils import prune
from torch.nn.utils.parametrizations import weight_norm

import rondo
from rondo.torch import Remote

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")
ADAMW = {"lr": 0.01, "eps": 1e-4, "weight_decay": 0.1}


@cache
def built(name):
    torch.manual_seed(3)
    return MODULES[name].build()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def client(folder, device):
    with (
        Server(folder, f"--devices={device}", "--allow-training", "--poll-seconds=0") as server,
        rondo.Client(server.address) as connected,
    ):
        yield connected


@pytest.fixture(scope="module", params=MODULES)
def saved(request, folder):
    """A module's name and its file."""
    name, kind = request.param, MODULES[request.param]
    return name, save(built(name), folder / f"{name}.onnx", kind.inputs, **kind.options)


def doubled(inputs):
    return {
        name: one.double().requires_grad_() if one.is_floating_point() else one
        for name, one in inputs.items()
    }


def test_a_file_runs_on_onnx_runtime_and_has_the_state_dict(saved):
    name, model = saved
    module = copy.deepcopy(built(name))
    assert_file_computes_as(model, module, MODULES[name].inputs)
    stored = {one.name: list(one.dims) for one in model.graph.initializer}
    stored |= {other: stored[kept] for other, kept in metadata(model, "rondo.ties").items()}
    assert stored == {key: list(one.shape) for key, one in module.state_dict().items()}


def test_outputs_and_gradients_meet_the_bounds(saved, client):
    name = saved[0]
    client.reload()
    assert not client.model(name).placements[0].forward_kernel.startswith("onnxruntime")
    module, inputs = copy.deepcopy(built(name)).double().eval(), MODULES[name].inputs(9, 2)
    leaves = doubled(inputs)
    want = outputs_of(module(**leaves))
    dy = {key: torch.randn(one.shape) for key, one in want.items()}
    torch.autograd.backward(list(want.values()), [one.double() for one in dy.values()])
    reply = client.forward(name, inputs, keep_tape=True)
    for key, one in want.items():
        assert (reply.y[key] - one).norm() <= BOUNDS["f32"][0] * one.norm(), key
    gradients = {
        f"grad.{key}": one.grad
        for key, one in (*leaves.items(), *module.named_parameters())
        if one.grad is not None
    }
    assert_close(
        client.backward(name, tape=reply.tape, dy=dy, gradients=gradients).gradients, gradients
    )


def assert_trains_as(client, name, module, inputs, steps=20, frozen=()):
    """`inputs` gives a batch: by name for an ONNX file, and otherwise x alone."""
    local, loaded = copy.deepcopy(module).double().train(), copy.deepcopy(module)
    for part in frozen:
        local.get_submodule(part).requires_grad_(False)
    optimizer = torch.optim.AdamW(local.parameters(), **ADAMW)
    own = rondo.Optimizer(
        kind="adamw",
        epsilon=ADAMW["eps"],
        learning_rate=ADAMW["lr"],
        weight_decay=ADAMW["weight_decay"],
    )
    client.reload()
    with client.create_trainer(name, own, frozen=frozen) as trainer:
        for _ in range(steps):
            given = inputs(6, 3)
            named = client.model(name).format == "onnx"
            y = outputs_of(local(**doubled(given)))["y"]
            targets = torch.randn(y.shape)
            optimizer.zero_grad()
            nn.functional.mse_loss(y, targets.double()).backward()
            optimizer.step()
            trainer.step(
                given if named else next(iter(given.values())),
                targets,
                loss="mse",
                output="y" if named else None,
            )
        loaded.load_state_dict(trainer.state_dict())
    assert_close(loaded.state_dict(), local.state_dict())


def test_twenty_steps_of_adamw_give_pytorchs_weights(saved, client):
    name = saved[0]
    assert_trains_as(client, name, built(name), MODULES[name].inputs)


def test_remote_stands_in_for_the_whole_module(saved, client):
    name = saved[0]
    client.reload()
    inputs, found = MODULES[name].inputs(9, 2), []
    for module in (Remote(client, name), copy.deepcopy(built(name)).double().eval()):
        leaves = doubled(inputs)
        first, *others = leaves.items()
        result = module(first[1], **dict(others))
        total = sum(one.sin().sum() for one in outputs_of(result).values())
        if total.requires_grad:
            total.backward()
        found.append((result, {key: one.grad for key, one in leaves.items() if one.requires_grad}))
    (got, gradients), (want, wanted) = found
    assert type(got) is type(want)
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5, check_dtype=False)
    assert_close(gradients, wanted)


def test_remote_refuses_arguments_that_the_file_lacks(folder, client):
    class Scaled(nn.Module):
        def forward(self, x, scale=2.0, shift=None, *, negate=False):
            return {
                "y": (-x if negate else x) * scale + (0 if shift is None else shift),
                "none": None,
            }

    x = torch.randn(2, 3)
    rondo.save(Scaled(), folder / "scaled.onnx", example={"x": x, "negate": True})
    client.reload()
    remote = Remote(client, "scaled")
    for options in ({}, {"scale": 2.0, "negate": True}):
        torch.testing.assert_close(remote(x, **options), Scaled()(x, **options))
    for name, value in (("scale", 3.0), ("shift", x)):
        with pytest.raises(TypeError, match=f'saved with another "{name}"'):
            remote(x, **{name: value})


def test_remote_takes_another_graphs_inputs_in_order_or_by_name(folder, client):
    kind = MODULES["forecaster"]
    model = save(built("forecaster"), folder / "foreign.onnx", kind.inputs)
    del model.metadata_props[:]
    (folder / "foreign.onnx").write_bytes(model.SerializeToString())
    client.reload()
    remote, module = Remote(client, "foreign"), copy.deepcopy(built("forecaster"))
    for call in (lambda given: remote(*given.values()), lambda given: remote(**given), remote):
        assert_computes_as(
            lambda given, call=call: {"y": call(given)}, module, kind.inputs, [(5, 2)]
        )


def test_a_call_whose_padding_would_change_the_result_fails_on_the_engine(folder, client):
    class Pooled(nn.Module):
        def forward(self, x, lengths):
            packed = nn.utils.rnn.pack_padded_sequence(x, lengths)
            return nn.utils.rnn.pad_packed_sequence(packed)[0].mean(0)

    x, lengths = torch.randn(3, 2, 4), torch.tensor([3, 2])
    rondo.save(Pooled(), folder / "pooled.onnx", example=(x, lengths))
    client.reload()
    assert not client.model("pooled").no_gradients_reason
    remote = Remote(client, "pooled")
    torch.testing.assert_close(remote(x, lengths), Pooled()(x, lengths))
    with pytest.raises(rondo.RondoError, match="the longest sequence must fill the steps"):
        remote(x, lengths - 1)


def stack(compute=lambda net, x: net.b(net.rnn(net.a(x))[0]), change=lambda _: None):
    module = Net(compute, a=nn.Linear(4, 4), rnn=nn.GRU(4, 4, 2), b=nn.Linear(4, 4))
    change(module)
    return module


def tie_layers(net):
    net.rnn.weight_hh_l1 = net.rnn.weight_hh_l0


def pruned(net):
    with torch.no_grad():  # So that it can be copied.
        prune.l1_unstructured(net.a, "weight", 0.5)


TRAITS = {
    "frozen": lambda: stack(change=lambda net: net.rnn.bias_ih_l1.requires_grad_(False)),
    "detached": lambda: stack(lambda net, x: net.b(net.rnn(net.a(x).detach())[0])),
    "one_weight": lambda: stack(change=lambda net: setattr(net.b, "weight", net.a.weight)),
    "pruned": lambda: stack(change=pruned),
    "tied_stack": lambda: stack(change=tie_layers),
}


@pytest.mark.parametrize("ending", ["onnx", "safetensors"])
@pytest.mark.parametrize("trait", TRAITS)
def test_the_weights_that_autograd_trains_are_those_that_train(folder, client, trait, ending):
    module, name = TRAITS[trait](), f"{trait}_{ending}"
    cause = {"pruned": "a pruning mask", "tied_stack": "in two places"}.get(trait)
    if cause and ending == "safetensors":
        with pytest.raises(ValueError, match=rf"{cause}.*\.onnx"):
            rondo.save(module, folder / f"{name}.{ending}")
        return
    rondo.save(module, folder / f"{name}.{ending}")
    assert_trains_as(client, name, module, lambda *sizes: {"x": torch.randn(*sizes, 4)}, steps=3)


@pytest.mark.parametrize("ending", ["onnx", "safetensors"])
def test_a_tied_heads_bias_trains_where_the_embedding_is_frozen(folder, client, ending):
    module = LanguageModel()
    rondo.save(module, folder / f"tied_{ending}.{ending}")
    assert_trains_as(client, f"tied_{ending}", module, MODULES["language_model"].inputs, 3, ["emb"])


def test_safetensors_record_dropout_or_why_they_do_not_train(tmp_path):
    def recorded(module):
        rondo.save(module, tmp_path / "m.safetensors")
        with safe_open(tmp_path / "m.safetensors", "pt") as file:
            return file.metadata()

    found = recorded(LanguageModel(dropout=0.25))
    assert json.loads(found["rondo.dropout"]) == {
        "before": [0.25],
        "stack": 0.25,
        "after": [0.25, 0, 0],
    }
    assert found["head.weight"] == "emb.weight"
    normed = stack(change=lambda net: weight_norm(net.a))
    assert '"a.weight" is computed' in recorded(normed)["rondo.untrainable"]
    by_channel = stack(lambda net, x: net.rnn(nn.functional.dropout1d(x, 0.5, net.training))[0])
    assert "in training mode" in recorded(by_channel)["rondo.untrainable"]
