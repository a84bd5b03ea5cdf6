"""Modules that are put together at random. Each block takes and gives [batch, steps, WIDTH]."""

import torch
from torch import nn
from torch.nn import functional

WIDTH = 6
ACTIVATIONS = [
    *(nn.ReLU, nn.GELU, nn.SiLU, nn.ELU, nn.Tanh, nn.Sigmoid, nn.Softplus, nn.Mish, nn.Softsign),
    *(nn.LeakyReLU, nn.PReLU, nn.Hardswish, nn.SELU, nn.LogSigmoid, lambda: nn.GELU("tanh")),
    *(lambda: nn.Softmax(-1), lambda: nn.LogSoftmax(-1)),
]


class Block(nn.Module):
    def __init__(self, compute, *parts):
        super().__init__()
        self.compute, self.parts = compute, nn.ModuleList(parts)

    def forward(self, x):
        return self.compute(x, *self.parts)


def along_time(*layers):
    return Block(lambda x, own: own(x.transpose(1, 2)).transpose(1, 2), nn.Sequential(*layers))


def dense(random):
    inner = random.randint(3, 9)
    return nn.Sequential(
        nn.Linear(WIDTH, inner, bias=random.random() < 0.7),
        random.choice(ACTIVATIONS)(),
        nn.Dropout(0.0),
        nn.Linear(inner, WIDTH),
    )


def gated(_):
    return nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GLU())


def norm(random):
    batch_norm = nn.BatchNorm1d(WIDTH)
    batch_norm.running_mean.normal_()
    batch_norm.running_var.uniform_(0.5, 2)
    layer = random.choice([nn.LayerNorm(WIDTH), nn.RMSNorm(WIDTH, eps=1e-5), batch_norm])
    nn.init.uniform_(layer.weight, 0.5, 2)
    return along_time(layer) if layer is batch_norm else layer


def causal_convolution(random):
    size, dilation = random.randint(1, 4), random.randint(1, 3)
    return along_time(
        nn.ConstantPad1d(((size - 1) * dilation, 0), 0),
        nn.Conv1d(WIDTH, WIDTH, size, dilation=dilation, groups=random.choice([1, 2, WIDTH])),
    )


def causal_pool(random):
    size = random.randint(2, 3)
    pool = random.choice([nn.AvgPool1d, nn.MaxPool1d])
    return along_time(nn.ConstantPad1d((size - 1, 0), 0), pool(size, 1))


def recurrence(random, *, bidirectional=False):
    kind, hidden = random.choice([nn.LSTM, nn.GRU, nn.RNN]), random.randint(2, 9)
    options = {"bias": random.random() < 0.8, "batch_first": True, "bidirectional": bidirectional}
    return Block(
        lambda x, stack, head: head(stack(x)[0]),
        kind(WIDTH, hidden, random.randint(1, 2), **options),
        nn.Linear(hidden * (1 + bidirectional), WIDTH),
    )


def own_cell(_):
    def compute(x, cell, layer_norm):
        h, ys = x.new_zeros(len(x), WIDTH), []
        for step in x.unbind(1):
            h = layer_norm(cell(step, h))
            ys.append(h)
        return torch.stack(ys, 1)

    return Block(compute, nn.GRUCell(WIDTH, WIDTH), nn.LayerNorm(WIDTH))


def running_sum(_):
    return Block(lambda x: (x.cumsum(1) / 4).sin())


def difference(_):
    return Block(lambda x: x - functional.pad(x, (0, 0, 1, 0))[:, :-1] / 2)


def branches(random):
    compute = random.choice(
        [
            lambda x, one, other: x + one(x) + other(x),
            lambda x, one, other: one(x) * other(x).sigmoid(),
            lambda x, one, other: torch.cat([one(x)[..., :2], other(x)[..., 2:]], -1),
            lambda x, one, _: one(one(x)),
        ]
    )
    return Block(compute, *(make(random) for make in random.choices(SIMPLE, k=2)))


def both_ways(random):
    return recurrence(random, bidirectional=True)


def centred_convolution(_):
    return along_time(nn.Conv1d(WIDTH, WIDTH, 3, padding=1))


def attention(_):
    layer = nn.MultiheadAttention(WIDTH, 2, batch_first=True)
    return Block(lambda x, own: x + own(x, x, x)[0], layer)


def mean_over_time(_):
    return Block(lambda x: x - x.mean(1, keepdim=True) / 2)


SIMPLE = [dense, gated, norm, causal_convolution, causal_pool, recurrence, difference]
CAUSAL = [*SIMPLE, own_cell, running_sum, branches]
LOOKING_AHEAD = [both_ways, centred_convolution, attention, mean_over_time]


class RandomModule(nn.Module):
    """One in two takes token ids, and one in four looks ahead."""

    def __init__(self, random):
        super().__init__()
        self.takes_ids, self.causal = random.random() < 0.5, random.random() < 0.75
        self.first = nn.Embedding(11, WIDTH) if self.takes_ids else nn.Linear(3, WIDTH)
        self.context = nn.Linear(2, WIDTH)
        kinds = [*random.choices(CAUSAL, k=3), recurrence]
        kinds += [] if self.causal else [random.choice(LOOKING_AHEAD)]
        random.shuffle(kinds)
        self.blocks = nn.Sequential(*(make(random) for make in kinds))

    def forward(self, x, static):
        return self.blocks(self.first(x) + self.context(static)[:, None])

    def inputs(self, batch, steps):
        x = torch.randint(11, (batch, steps)) if self.takes_ids else torch.randn(batch, steps, 3)
        return {"x": x, "static": torch.randn(batch, 2)}
