"""Takes a PyTorch forecaster to the server: streams it, explains it, fine-tunes and publishes it.

It gives quantiles of a shop's sales in the next hour. The data are made up: sales follow the time
of day and the shop's size, and fall with the price. The weather has no effect.

    pip install torch onnx captum
    mkdir -p models
    rondo-server --models models --allow-training --allow-publishing &
    python forecaster.py --models models
"""

import argparse
from pathlib import Path

import torch
from captum.attr import IntegratedGradients
from torch import Tensor, nn

import rondo

FEATURES = ("sales", "time of day", "price", "weather")
QUANTILES = (0.1, 0.5, 0.9)
HOURS = 48


class Forecaster(nn.Module):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.embed, self.context = nn.Linear(len(FEATURES), width), nn.Linear(2, width)
        self.first = nn.LSTM(width, width, batch_first=True)
        self.second = nn.LSTM(width, width, batch_first=True)
        self.before, self.after = nn.LayerNorm(width), nn.LayerNorm(width)
        self.head = nn.Linear(width, len(QUANTILES))

    def forward(self, series: Tensor, shop: Tensor) -> Tensor:
        x = nn.functional.gelu(self.before(self.embed(series) + self.context(shop)[:, None]))
        y = self.first(x)[0]
        quantiles: Tensor = self.head(self.after(y + self.second(y)[0]))
        return quantiles


def make_shops(count: int, price_effect: float) -> tuple[dict[str, Tensor], Tensor]:
    """The model's inputs, and the sales of each next hour."""
    shop = torch.randn(count, 2)  # Its size, and its hour of opening.
    day = torch.sin((torch.arange(HOURS + 1) + shop[:, 1:]) * torch.pi / 12)
    price, weather, chance = torch.randn(3, count, HOURS + 1)
    sales = 0.5 * shop[:, :1] + day + price_effect * price + 0.1 * chance
    series = torch.stack([sales[:, :-1], day[:, 1:], price[:, 1:], weather[:, 1:]], -1)
    return {"series": series, "shop": shop}, sales[:, 1:]


def quantile_loss(y: Tensor, sales: Tensor) -> Tensor:
    miss, levels = sales[..., None] - y, torch.tensor(QUANTILES)
    return torch.maximum(levels * miss, (levels - 1) * miss).mean()


def train_here() -> Forecaster:
    module = Forecaster()
    optimiser = torch.optim.AdamW(module.parameters(), 0.01)
    for _ in range(100):
        inputs, sales = make_shops(16, price_effect=-0.5)
        optimiser.zero_grad()
        torch.autograd.backward(quantile_loss(module(**inputs), sales))
        optimiser.step()
    return module


def follow_a_shop(client: rondo.Client, series: Tensor, shop: Tensor) -> Tensor:
    """An hour at a time. The server holds the shop's covariates and the model's state."""
    with client.stream("forecaster") as stream:
        stream.open(0, inputs={"shop": shop[None]})
        return torch.cat([stream.feed(0, hour[None]) for hour in series])


def explain(client: rondo.Client, series: Tensor, shop: Tensor) -> Tensor:
    """Each feature's share in the last hour's median, by integrated gradients."""
    remote = rondo.torch.Remote(client, "forecaster")
    explainer = IntegratedGradients(lambda *inputs: remote(*inputs)[:, -1, 1])
    effects: Tensor = explainer.attribute(series, additional_forward_args=shop, n_steps=16)
    return effects.abs().sum((0, 1)) / effects.abs().sum()


def fine_tune(client: rondo.Client, module: Forecaster) -> None:
    """Customers have come to mind the price three times as much."""
    unseen, sales = make_shops(16, price_effect=-1.5)
    print(f"loss as served: {quantile_loss(client.infer('forecaster', unseen)['y'], sales):.4f}")
    optimiser = rondo.Optimizer(kind="adamw", learning_rate=0.01)
    with client.create_trainer("forecaster", optimiser) as trainer:
        for _ in range(100):
            trainer.step(*make_shops(16, price_effect=-1.5), loss="quantile", quantiles=QUANTILES)
        version = trainer.publish()
        module.load_state_dict(trainer.state_dict())
    served = client.infer("forecaster", unseen)["y"]
    print(f"loss of version {version}: {quantile_loss(served, sales):.4f}")
    print(f"loss in PyTorch, with those weights: {quantile_loss(module(**unseen), sales):.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--models", type=Path, required=True, help="the folder that is served")
    parser.add_argument("--server", help="HOST:PORT")
    flags = parser.parse_args()

    torch.manual_seed(0)
    module, (inputs, _) = train_here(), make_shops(8, price_effect=-0.5)
    rondo.save(module, flags.models / "forecaster/1/model.onnx", example=inputs)
    with rondo.Client(flags.server) as client:
        client.reload()
        streamed = follow_a_shop(client, inputs["series"][0], inputs["shop"][0])
        print(f"the stream differs by {(streamed - module(**inputs)[0]).abs().max():.1e}")
        for feature, share in zip(FEATURES, explain(client, **inputs), strict=True):
            print(f"share of {feature}: {share:.2f}")
        fine_tune(client, module)


if __name__ == "__main__":
    main()
