"""The modules whose training steps are timed, each with a batch of data."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional


class Forecaster(nn.Module):
    """Quantiles of a series' next value, from its past and its static covariates."""

    def __init__(self, features: int = 16, covariates: int = 8, width: int = 128) -> None:
        super().__init__()
        self.embed, self.context = nn.Linear(features, width), nn.Linear(covariates, width)
        self.first = nn.LSTM(width, width, batch_first=True)
        self.second = nn.LSTM(width, width, batch_first=True)
        self.before, self.after = nn.LayerNorm(width), nn.LayerNorm(width)
        self.head = nn.Linear(width, 3)

    def forward(self, x: Tensor, static: Tensor) -> Tensor:
        x = functional.gelu(self.before(self.embed(x) + self.context(static).unsqueeze(1)))
        y = self.first(x)[0]
        quantiles: Tensor = self.head(self.after(y + self.second(y)[0]))
        return quantiles


class Recogniser(nn.Module):
    """Letters from a spectrogram: a convolution with a batch norm, and two GRUs both ways."""

    def __init__(self, bands: int = 80, width: int = 256, letters: int = 32) -> None:
        super().__init__()
        self.conv, self.norm = nn.Conv1d(bands, width, 5, padding=2), nn.BatchNorm1d(width)
        self.gru = nn.GRU(width, width, 2, batch_first=True, bidirectional=True)
        self.head = nn.Linear(2 * width, letters)

    def forward(self, x: Tensor) -> Tensor:
        x = functional.silu(self.norm(self.conv(x.transpose(1, 2))))
        logits: Tensor = self.head(self.gru(x.transpose(1, 2))[0])
        return logits


class Denoiser(nn.Module):
    """A mask for each frame: two causal convolutions, and two LSTMs between norms."""

    def __init__(self, bands: int = 64, width: int = 256) -> None:
        super().__init__()
        self.wide, self.far = nn.Conv1d(bands, 128, 3), nn.Conv1d(128, 128, 3, dilation=2)
        self.before, self.after = nn.LayerNorm(128), nn.LayerNorm(width)
        self.lstm = nn.LSTM(128, width, 2, batch_first=True)
        self.mask = nn.Linear(width, bands)

    def forward(self, x: Tensor) -> Tensor:
        y = functional.elu(self.wide(functional.pad(x.transpose(1, 2), (2, 0))))
        y = functional.elu(self.far(functional.pad(y, (4, 0))))
        y = self.lstm(self.before(y.transpose(1, 2)))[0]
        return x * torch.sigmoid(self.mask(self.after(y)))


@dataclass
class Task:
    """With `quantiles` its loss is theirs. Otherwise the targets are classes or values."""

    module: nn.Module
    inputs: dict[str, Tensor]
    targets: Tensor
    quantiles: Tensor | None = None

    def loss(self) -> Tensor:
        y: Tensor = self.module(**self.inputs)
        if self.quantiles is not None:
            miss = self.targets.unsqueeze(-1) - y
            return torch.maximum(self.quantiles * miss, (self.quantiles - 1) * miss).mean()
        if self.targets.is_floating_point():
            return functional.mse_loss(y, self.targets)
        return functional.cross_entropy(y.flatten(0, 1), self.targets.flatten())

    def to(self, device: str, dtype: torch.dtype) -> "Task":
        """Moves the module itself."""

        def move(tensor: Tensor) -> Tensor:
            return tensor.to(device, dtype if tensor.is_floating_point() else None)

        inputs = {name: move(tensor) for name, tensor in self.inputs.items()}
        quantiles = None if self.quantiles is None else move(self.quantiles)
        return Task(self.module.to(device, dtype), inputs, move(self.targets), quantiles)


NAMES = ("forecaster", "recogniser", "denoiser")


def make_task(name: str, batch: int, steps: int) -> Task:
    """The same each time."""
    torch.manual_seed(0)
    if name == "forecaster":
        inputs = {"x": torch.randn(batch, steps, 16), "static": torch.randn(batch, 8)}
        return Task(Forecaster(), inputs, torch.randn(batch, steps), torch.tensor([0.1, 0.5, 0.9]))
    if name == "recogniser":
        return Task(
            Recogniser(), {"x": torch.randn(batch, steps, 80)}, torch.randint(32, (batch, steps))
        )
    return Task(Denoiser(), {"x": torch.rand(batch, steps, 64)}, torch.rand(batch, steps, 64) / 2)
