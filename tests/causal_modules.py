"""Modules of whole sequences, causal or not. Each takes x as [batch, steps, 4]."""

import torch
from torch import nn
from torch.nn import functional

WIDTH = 4


class Of(nn.Module):
    """A function of x and of some layers and weights."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function = function
        self.layers = nn.ModuleList(part for part in parts if isinstance(part, nn.Module))
        self.weights = nn.ParameterList(part for part in parts if torch.is_tensor(part))

    def forward(self, x):
        return self.function(x, *self.layers, *self.weights)


def channels(function, *parts):
    """The function takes [batch, channels, steps]."""
    return Of(lambda x, *own: function(x.transpose(1, 2), *own).transpose(1, 2), *parts)


def conv(taps=3, **options):
    return nn.Conv1d(WIDTH, WIDTH, taps, **options)


def rnn(kind=nn.LSTM, **options):
    return kind(WIDTH, WIDTH, batch_first=True, **options)


def padded(taps=3, dilation=1, groups=1, **padding):
    reach = (taps - 1) * dilation
    layer = conv(taps, dilation=dilation, groups=groups)
    return channels(lambda x, conv: conv(functional.pad(x, (reach, 0), **padding)), layer)


def residual(layer):
    return Of(lambda x, layer, norm: norm(x + layer(x)[0]), layer, nn.LayerNorm(WIDTH))


def dual_path(x, conv, across, along):
    """A 2-D convolution, and recurrences along frequency and along time."""
    batch, steps, bands = x.shape
    y = conv(functional.pad(x.unsqueeze(1), (1, 1, 2, 0))).permute(0, 2, 3, 1)
    y = across(y.reshape(batch * steps, bands, -1))[0].reshape(batch, steps, bands, -1)
    y = along(y.transpose(1, 2).reshape(batch * bands, steps, -1))[0]
    return y.reshape(batch, bands, steps, -1).transpose(1, 2).flatten(2)


def upsampled_bands(x, conv):
    y = conv(functional.pad(x.unsqueeze(1), (0, 0, 2, 0)))
    return functional.interpolate(y, scale_factor=(1.0, 2.0), mode="bilinear")[:, 0]


def heads(x, linear):
    y = linear(x.reshape(-1, 2)).reshape(x.size(0), x.size(1), 2, 3).transpose(1, 2)
    return y.softmax(-1).transpose(1, 2).reshape(x.size(0), x.size(1), -1)


def moving_sum(x):
    sums = functional.pad(x, (0, 0, 3, 0)).cumsum(1)
    return sums[:, 3:] - sums[:, :-3]


def positions(x):
    return torch.arange(x.size(1), dtype=x.dtype).reshape(1, -1, 1)


def attention(x):
    return (x @ x.transpose(1, 2)).softmax(-1) @ x


# These keep the width, so that they can follow each other.
BLOCKS = {
    "padded": padded,
    "dilated": lambda: padded(3, 4, groups=2),
    "long": lambda: padded(2, 19),
    "filled": lambda: padded(value=0.5),
    "filled_long": lambda: padded(2, 18, value=-1.0),
    "replicated": lambda: padded(mode="replicate"),
    "chomped": lambda: channels(lambda x, conv: conv(x)[..., :-4], conv(dilation=2, padding=4)),
    "cut_to_length": lambda: channels(lambda x, conv: conv(x)[..., : x.size(2)], conv(padding=2)),
    "transposed": lambda: channels(
        lambda x, conv: conv(x)[..., :-4], nn.ConvTranspose1d(WIDTH, WIDTH, 3, dilation=2)
    ),
    "two_after_one_pad": lambda: channels(
        lambda x, a, b: b(a(functional.pad(x, (4, 0))).tanh()), conv(), conv()
    ),
    "zeros_in_front": lambda: channels(
        lambda x, conv: conv(torch.cat([x.new_zeros(x.size(0), WIDTH, 2), x], 2)), conv()
    ),
    "learned_front": lambda: channels(
        lambda x, conv, front: conv(torch.cat([front.expand(x.size(0), -1, -1), x], 2)),
        conv(),
        torch.randn(1, WIDTH, 2),
    ),
    "shifted": lambda: Of(lambda x: x - torch.cat([torch.zeros_like(x[:, :1]), x[:, :-1]], 1)),
    "shifted_by_pad": lambda: Of(lambda x: x + functional.pad(x, (0, 0, 1, -1))),
    "differences": lambda: Of(lambda x: functional.pad(x[:, 1:] - x[:, :-1], (0, 0, 1, 0))),
    "first_and_differences": lambda: Of(lambda x: torch.cat([x[:, :1], x[:, 1:] - x[:, :-1]], 1)),
    "since_first": lambda: Of(lambda x: x - x[:, 0].unsqueeze(1) / 2),
    "max_pool": lambda: channels(
        lambda x: functional.max_pool1d(functional.pad(x, (2, 0)), 3, 1),
    ),
    "chomped_max_pool": lambda: channels(lambda x: functional.max_pool1d(x, 2, 1, 1)[..., :-1]),
    "average_pool": lambda: channels(
        lambda x: functional.avg_pool1d(functional.pad(x, (3, 0)), 4, 1)
    ),
    "batch_norm": lambda: channels(lambda x, norm: norm(x), nn.BatchNorm1d(WIDTH)),
    "gated": lambda: Of(lambda x, wide: functional.glu(wide(x)), nn.Linear(WIDTH, 2 * WIDTH)),
    "einsum": lambda: Of(lambda x, w: torch.einsum("btf,fg->btg", x, w), torch.randn(WIDTH, WIDTH)),
    "lstm": lambda: residual(rnn(num_layers=2)),
    "gru": lambda: residual(rnn(nn.GRU)),
    "rnn": lambda: residual(rnn(nn.RNN, nonlinearity="relu")),
    "learned_state": lambda: Of(
        lambda x, gru, h: gru(x, h.expand(-1, x.size(0), -1).contiguous())[0],
        rnn(nn.GRU, num_layers=2),
        torch.randn(2, 1, WIDTH),
    ),
    "state_from_first_step": lambda: Of(
        lambda x, gru: gru(x, x[:, 0].tanh().unsqueeze(0))[0], rnn(nn.GRU)
    ),
    "moving_sum": lambda: Of(moving_sum),
    "running_mean": lambda: Of(lambda x: x.cumsum(1) / (positions(x) + 1)),
}

CAUSAL = BLOCKS | {
    "dual_path": lambda: Of(
        dual_path,
        nn.Conv2d(1, 2, 3),
        nn.GRU(2, 3, batch_first=True, bidirectional=True),
        nn.GRU(6, 2, batch_first=True),
    ),
    "upsampled_bands": lambda: Of(upsampled_bands, nn.ConvTranspose2d(1, 1, 3, (1, 2), (2, 1))),
    "sorted": lambda: Of(lambda x: x.cumsum(1).gather(2, x.topk(2).indices)),
    "heads": lambda: nn.Sequential(padded(), Of(heads, nn.Linear(2, 3))),
    "no_memory": lambda: nn.Sequential(nn.Linear(WIDTH, 3), nn.GELU(), nn.LayerNorm(3)),
}

# With the operator at fault, and the cause.
NOT_CAUSAL = {
    "centred": (lambda: channels(lambda x, conv: conv(x), conv(padding=1)), "Conv", "looks ahead"),
    "unpadded": (lambda: channels(lambda x, conv: conv(x), conv()), "Conv", "looks ahead"),
    "chomped_too_little": (
        lambda: channels(lambda x, conv: conv(x)[..., 1:-1], conv(padding=2)),
        "Slice",
        "looks ahead",
    ),
    "strided": (
        lambda: channels(lambda x, conv: conv(functional.pad(x, (2, 0))), conv(stride=2)),
        "Conv",
        "stride",
    ),
    "reflected": (lambda: padded(mode="reflect"), "Pad", "looks ahead"),
    "next_step": (lambda: Of(lambda x: functional.pad(x[:, 1:], (0, 0, 0, 1))), "Slice", "ahead"),
    "last_dropped": (
        lambda: Of(lambda x: functional.pad(x[:, :-1], (0, 0, 0, 1))),
        "Slice",
        "ahead",
    ),
    "bidirectional": (
        lambda: Of(lambda x, gru: gru(x)[0].sin(), rnn(nn.GRU, bidirectional=True)),
        "GRU",
        "bidirectional",
    ),
    "flipped": (lambda: Of(lambda x: x.flip(1)), "Slice", "reverses"),
    "centred_on_mean": (lambda: Of(lambda x: x - x.mean(1, True)), "ReduceMean", "looks ahead"),
    "softmax_over_time": (lambda: Of(lambda x: x.softmax(1)), "Softmax", "looks ahead"),
    "instance_norm": (
        lambda: channels(lambda x, norm: norm(x), nn.InstanceNorm1d(WIDTH)),
        "InstanceNormalization",
        "looks ahead",
    ),
    "attention": (lambda: Of(attention), "MatMul", "every other"),
    "over_length": (lambda: Of(lambda x: x.cumsum(1) / x.size(1)), "Div", "number of steps"),
    "until_64": (
        lambda: Of(lambda x: x.cumsum(1)[:, torch.clamp(x.size(1), max=64) - 1]),
        "Clip",
        "number of steps",
    ),
    "length_of_a_part": (lambda: Of(lambda x: x * x[:, :64].size(1)), "Slice", "looks ahead"),
    "hidden_minimum": (
        lambda: Of(lambda x: x * (x.size(1) - x[:, :-64].size(1))),
        "Sub",
        "number of steps",
    ),
    "since_last": (lambda: Of(lambda x: x - x[:, -1:]), "Slice", "end of the sequence"),
    "last_state_fed_back": (
        lambda: Of(lambda x, gru: gru(x, gru(x)[1])[0], rnn(nn.GRU)),
        "GRU",
        "end of the sequence",
    ),
    "reshaped_for_transposed": (
        lambda: Of(lambda x: x.reshape(x.size(0), WIDTH, -1).transpose(1, 2)),
        "Reshape",
        "several axes",
    ),
}


class Forecaster(nn.Module):
    """Its static covariates go into every step, and give a first state."""

    def __init__(self):
        super().__init__()
        self.kinds = nn.Embedding(5, 2)
        self.into = nn.Linear(WIDTH + 3 + 2, 8)
        self.first = nn.Linear(3, 8)
        self.lstm = nn.LSTM(8, 8, batch_first=True)
        self.gru = nn.GRU(8, 8, batch_first=True)
        self.norm = nn.LayerNorm(8)
        self.head = nn.Linear(8, 3)

    def forward(self, x, static, kind):
        steps = x.size(1)
        each = [
            static[:, None].expand(-1, steps, -1),
            self.kinds(kind)[:, None].repeat(1, steps, 1),
        ]
        y = functional.gelu(self.norm(self.into(torch.cat([x, *each], -1))))
        y = y + self.lstm(y)[0]
        return self.head(y + self.gru(y, self.first(static).tanh()[None])[0])


class WithState(nn.Module):
    """Time comes first, and the states are arguments and results."""

    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.lstm = nn.LSTM(WIDTH, 5, 2)

    def forward(self, x, h, c):
        y, (h, c) = self.lstm(self.norm(x), (h, c))
        return y, h, c
