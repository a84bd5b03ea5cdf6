"""PyTorch modules of different kinds, with inputs of any size."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.parametrizations import weight_norm
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence


class Forecaster(nn.Module):
    def __init__(self, features=3, covariates=2, hidden=8, quantiles=3):
        super().__init__()
        self.project, self.static = nn.Linear(features, hidden), nn.Linear(covariates, hidden)
        self.norm = nn.LayerNorm(hidden)
        self.first, self.second = (nn.LSTM(hidden, hidden, batch_first=True) for _ in range(2))
        self.head = nn.Linear(hidden, quantiles)

    def forward(self, series, covariates):
        x = functional.gelu(self.norm(self.project(series) + self.static(covariates)[:, None]))
        x = self.first(x)[0]
        return self.head(x + self.second(x)[0])


class CausalConvolution(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide = weight_norm(nn.Conv1d(3, 6, 3))
        self.dilated = nn.Conv1d(6, 6, 2, dilation=2, groups=2)
        self.gru, self.head = nn.GRU(6, 5, 2, batch_first=True), nn.Linear(5, 2)

    def forward(self, x):
        x = functional.silu(self.wide(functional.pad(x.transpose(1, 2), (2, 0))))
        x = x + self.dilated(functional.pad(x, (2, 0))).tanh()
        return self.head(self.gru(x.transpose(1, 2))[0])


class Normalized(nn.Module):
    def __init__(self):
        super().__init__()
        self.front = nn.Sequential(
            nn.Conv1d(3, 6, 3, padding=1, bias=False), nn.BatchNorm1d(6), nn.ReLU(inplace=True)
        )
        self.lstm, self.head = nn.LSTM(6, 5, bidirectional=True), nn.Linear(10, 2)

    def forward(self, x):
        return self.head(self.lstm(self.front(x).permute(2, 0, 1))[0].mean(0))


class LanguageModel(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.emb, self.drop = nn.Embedding(11, 6, padding_idx=0), nn.Dropout(dropout)
        self.lstm, self.head = nn.LSTM(6, 6, 2, dropout=dropout), nn.Linear(6, 11)
        self.head.weight = self.emb.weight

    def forward(self, ids):
        return self.head(self.drop(self.lstm(self.drop(self.emb(ids)))[0])).log_softmax(-1)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(3, 8, batch_first=True)
        self.block = nn.TransformerEncoderLayer(8, 2, 12, dropout=0.0, batch_first=True)
        self.query, self.head = nn.Parameter(torch.randn(8)), nn.Linear(8, 2)

    def forward(self, x):
        ahead = torch.ones(x.size(1), x.size(1), dtype=torch.bool).triu(1)
        y = self.block(self.gru(x)[0], ahead)
        weights = (y @ self.query).softmax(1)
        return {"y": self.head(torch.einsum("bt,btf->bf", weights, y)), "weights": weights}


class PackedTagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True)
        self.tags, self.label = nn.Linear(8, 3), nn.Linear(8, 2)

    def forward(self, x, lengths):
        packed = pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)
        y, (h, _) = self.lstm(packed)
        y = pad_packed_sequence(y, batch_first=True, total_length=x.size(1))[0]
        return self.tags(y), self.label(torch.cat([h[-2], h[-1]], 1))


class OwnCell(nn.Module):
    def __init__(self):
        super().__init__()
        self.input, self.state = nn.Linear(3, 10), nn.Linear(5, 10, bias=False)
        self.norm, self.head = nn.LayerNorm(10), nn.Linear(5, 2)

    def forward(self, x):
        h, outputs = x.new_zeros(x.size(0), 5), []
        for t in range(x.size(1)):
            gate, new = self.norm(self.input(x[:, t]) + self.state(h)).chunk(2, 1)
            h = gate.sigmoid() * h + (1 - gate.sigmoid()) * new.tanh()
            outputs.append(h)
        return self.head(torch.stack(outputs, 1))


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.cell = nn.Linear(3, 6), nn.LSTMCell(6, 5)
        self.actor = nn.Sequential(nn.Linear(5, 4), nn.ELU(), nn.Linear(4, 2), nn.Tanh())

    def forward(self, obs, h, c):
        h, c = self.cell(self.encoder(obs).relu(), (h, c))
        return self.actor(h), h, c


class LearnedStart(nn.Module):
    def __init__(self):
        super().__init__()
        self.h0, self.gru = nn.Parameter(torch.randn(2, 1, 5)), nn.GRU(3, 5, 2)
        self.head = nn.Linear(5, 2)

    def forward(self, x):
        return self.head(self.gru(x, self.h0.expand(-1, x.size(1), -1).contiguous())[0][-1])


class PartlyFrozen(nn.Module):
    def __init__(self):
        super().__init__()
        self.fixed, self.teacher = nn.Linear(3, 6).requires_grad_(False), nn.Linear(6, 4)
        self.lstm, self.shared = nn.LSTM(6, 7, proj_size=4), nn.Linear(4, 4)

    def forward(self, x):
        x = self.fixed(x)
        with torch.no_grad():
            hint = self.teacher(x)
        y = self.shared(self.shared(self.lstm(x)[0] + hint).tanh())
        return y * y.detach().sigmoid()


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(1, 4, 3, (1, 2), 1), nn.GroupNorm(2, 4), nn.PReLU(4))
        self.cell = nn.GRUCell(12, 12)
        self.up = nn.ConvTranspose2d(4, 1, (1, 2), (1, 2))

    def forward(self, spectrum):
        x = self.down(spectrum.unsqueeze(1)).permute(2, 0, 1, 3)
        h, y = None, []
        for frame in x.flatten(2):
            h = self.cell(frame, h)
            y.append(h)
        mask = self.up(torch.stack(y).view(x.shape).permute(1, 2, 0, 3)).sigmoid()
        return spectrum * mask[:, 0]


@dataclass(frozen=True)
class Kind:
    build: Callable[[], nn.Module]
    inputs: Callable[
        [int, int], dict[str, torch.Tensor]
    ]  # By name, for those steps and that batch.
    options: dict = field(default_factory=dict)  # Of rondo.save.
    causal: bool = False  # Whether it gives a row for each step, from the steps so far.


def _batch_first(steps, batch):
    return {"x": torch.randn(batch, steps, 3)}


def _time_first(steps, batch):
    return {"x": torch.randn(steps, batch, 3)}


MODULES = {
    "forecaster": Kind(
        Forecaster,
        lambda steps, batch: {
            "series": torch.randn(batch, steps, 3),
            "covariates": torch.randn(batch, 2),
        },
        causal=True,
    ),
    "causal_convolution": Kind(CausalConvolution, _batch_first, causal=True),
    "normalized": Kind(Normalized, lambda steps, batch: {"x": torch.randn(batch, 3, steps)}),
    "language_model": Kind(
        LanguageModel, lambda steps, batch: {"ids": torch.randint(11, (steps, batch))}, causal=True
    ),
    "attention": Kind(Attention, _batch_first),
    "packed_tagger": Kind(
        PackedTagger,
        lambda steps, batch: (
            _batch_first(steps, batch) | {"lengths": torch.randint(steps, (batch,)) + 1}
        ),
    ),
    "own_cell": Kind(OwnCell, _batch_first, causal=True),
    "policy": Kind(
        Policy,
        lambda _, batch: {
            name: torch.randn(batch, size) for name, size in {"obs": 3, "h": 5, "c": 5}.items()
        },
        {"state": ["h", "c"]},
    ),
    "learned_start": Kind(LearnedStart, _time_first),
    "partly_frozen": Kind(PartlyFrozen, _time_first, causal=True),
    "denoiser": Kind(Denoiser, lambda steps, batch: {"spectrum": torch.randn(batch, steps, 6)}),
}


def outputs_of(result):
    """By the names that they have in a saved file."""
    if isinstance(result, dict):
        return result
    flat = torch.utils._pytree.tree_leaves(result)
    return {f"y{place or ''}": tensor for place, tensor in enumerate(flat)}
