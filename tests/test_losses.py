"""Each loss, dropout and a trainer's forward pass, alike for a bare stack and for a graph."""

import copy

import pytest
import torch
from harness import Server, assert_close
from torch import nn
from torch.nn import functional

import rondo

FORMATS = ["safetensors", "onnx"]
QUANTILES = torch.tensor([0.1, 0.5, 0.8])
SGD = rondo.Optimizer(kind="sgd", learning_rate=1)


class Net(nn.Module):
    def __init__(self, dropout=0.0, width=6):
        super().__init__()
        self.first, self.drop = nn.Linear(4, width), nn.Dropout(dropout)
        self.gru, self.head = nn.GRU(width, width, 2, dropout=dropout), nn.Linear(width, 3)

    def forward(self, x):
        return self.head(self.drop(self.gru(self.drop(self.first(x).tanh()))[0])).sigmoid()


class Dropped(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.drop = nn.GRU(4, 50), nn.Dropout(0.3)

    def forward(self, x):
        return self.drop(self.gru(x)[0])


def pinball(y, targets):
    miss = targets.unsqueeze(-1) - y
    return torch.maximum(QUANTILES * miss, (QUANTILES - 1) * miss).mean()


# PyTorch's loss, the shape of one step's targets, and further arguments of the step.
LOSSES = {
    "l1": (functional.l1_loss, (3,), {}),
    "huber": (
        lambda y, targets: functional.huber_loss(y, targets, delta=0.2),
        (3,),
        {"delta": 0.2},
    ),
    "quantile": (pinball, (), {"quantiles": QUANTILES}),
    "binary_cross_entropy": (functional.binary_cross_entropy, (3,), {}),
    "binary_cross_entropy_with_logits": (functional.binary_cross_entropy_with_logits, (3,), {}),
    "output": (lambda y, _: y.mean(), None, {}),
}


@pytest.fixture(scope="module")
def setting(device, tmp_path_factory):
    folder = tmp_path_factory.mktemp("losses")
    torch.manual_seed(1)
    modules = {"plain": Net(), "noisy": Net(0.4), "dropped": Dropped()}
    for name, module in modules.items():
        for ending in FORMATS:
            rondo.save(
                module, folder / f"models/{name}_{ending}.{ending}", example=torch.randn(5, 2, 4)
            )
    flags = [f"--devices={device}", "--allow-training", f"--checkpoints={folder}/checkpoints"]
    with Server(folder / "models", *flags) as server, rondo.Client(server.address) as client:
        yield client, modules


def changes(before, after):
    return {name: before[name].double() - after[name] for name in before}


@pytest.mark.parametrize("ending", FORMATS)
@pytest.mark.parametrize("loss", LOSSES)
def test_a_loss_and_its_gradients_are_pytorchs(setting, loss, ending):
    client, module = setting[0], copy.deepcopy(setting[1]["plain"]).double()
    function, shape, options = LOSSES[loss]
    x, targets = torch.randn(7, 3, 4), None if shape is None else torch.rand(7, 3, *shape)
    want = function(module(x.double()), None if targets is None else targets.double())
    want.backward()
    rate = 1e4  # So that the weights' rounding is small beside their changes.
    with client.create_trainer(f"plain_{ending}", SGD) as trainer:
        reply = trainer.step(x, targets, loss=loss, learning_rate=rate, **options)
        got = changes(module.state_dict(), trainer.state_dict())
    assert reply.loss == pytest.approx(want.item(), rel=1e-5)
    assert_close(got, {name: rate * weight.grad for name, weight in module.named_parameters()})


@pytest.mark.parametrize("ending", FORMATS)
def test_a_loss_that_does_not_fit_is_refused_by_name(setting, ending):
    x, targets = torch.randn(7, 3, 4), torch.rand(7, 3, 3)
    with setting[0].create_trainer(f"plain_{ending}", SGD) as trainer:
        for options, cause in (
            ({"loss": "quantile", "quantiles": [0.5]}, "1 quantiles; the loss needs 3"),
            ({"loss": "quantile", "quantiles": [0.1, 0.5, 1]}, "between 0 and 1"),
            ({"loss": "quantile", "quantiles": QUANTILES}, "one value for all its quantiles"),
            ({"loss": "mse", "quantiles": QUANTILES}, "for the quantile loss alone"),
            ({"loss": "huber", "delta": 0}, "delta is 0"),
            ({"loss": "mse", "output": "z"}, '"z"|it has "y"|has "y"'),
        ):
            with pytest.raises(rondo.RondoError, match=cause):
                trainer.step(x, targets, **options)
        assert trainer.steps == 0


@pytest.mark.parametrize("ending", FORMATS)
def test_a_forward_pass_has_the_trained_weights_and_no_dropout(setting, ending):
    client, module = setting[0], copy.deepcopy(setting[1]["noisy"]).eval()
    x = torch.randn(7, 3, 4)
    with client.create_trainer(f"noisy_{ending}", SGD) as trainer:
        trainer.step(x, torch.rand(7, 3, 3), loss="mse")
        module.load_state_dict(trainer.state_dict())
        assert_close({"y": trainer.forward(x).y}, {"y": module(x)})
        assert trainer.steps == 1


@pytest.mark.parametrize("ending", FORMATS)
def test_dropout_zeroes_its_share_at_random_and_scales_the_rest(setting, ending):
    x = torch.randn(40, 10, 4)
    with setting[0].create_trainer(f"dropped_{ending}", SGD) as trainer:
        whole, dropped = (trainer.forward(x, training=training).y for training in (False, True))
        trainer.step(x, dy=torch.zeros_like(whole))
        later = trainer.forward(x, training=True).y
    zero = dropped == 0
    assert_close({"y": dropped[~zero]}, {"y": whole[~zero] / 0.7})
    assert zero.double().mean() == pytest.approx(0.3, abs=0.02)
    for other in (later == 0, *(zero.roll(1, axis) for axis in range(3))):
        assert (zero & other).double().mean() == pytest.approx(0.09, abs=0.02)


@pytest.mark.parametrize("ending", FORMATS)
def test_a_step_has_the_gradients_of_the_forward_pass_with_its_dropout(setting, ending):
    """A trainer that has not stepped yet has the same dropout, at the weights that it is served."""
    client, module = setting[0], setting[1]["noisy"]
    x, dy = torch.randn(7, 3, 4), torch.randn(7, 3, 3)
    with (
        client.create_trainer(f"noisy_{ending}", SGD) as own,
        client.create_trainer(f"noisy_{ending}", SGD) as other,
    ):
        y = own.forward(x, training=True).y
        loss = other.step(x, y - dy, loss="mse", learning_rate=dy.numel() / 2).loss
        own.step(x, dy=dy)
        assert loss == pytest.approx(dy.square().mean().item(), rel=1e-5)
        assert_close(
            changes(module.state_dict(), own.state_dict()),
            changes(module.state_dict(), other.state_dict()),
        )


@pytest.mark.parametrize("ending", FORMATS)
def test_dropout_follows_from_the_seed_and_goes_on_from_a_checkpoint(setting, ending):
    client, model = setting[0], f"noisy_{ending}"
    x, targets = torch.randn(7, 3, 4), torch.rand(7, 3, 3)

    def losses(trainer, count):
        return [trainer.step(x, targets, loss="mse").loss for _ in range(count)]

    with client.create_trainer(model, SGD, seed=2**63 + 5) as trainer:
        first = losses(trainer, 2)
        trainer.save_checkpoint(model)
        later = losses(trainer, 2)
    with client.resume_trainer(model, model) as trainer:
        assert trainer.info.seed == 2**63 + 5
        assert losses(trainer, 2) == later
    for seed in (2**63 + 5, 5):
        with client.create_trainer(model, SGD, seed=seed) as trainer:
            assert (losses(trainer, 2) == first) == (seed != 5)
