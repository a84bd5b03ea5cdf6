"""Each kind of operator that rondo.save translates, on ONNX Runtime and on the engine."""

import math

import pytest
import torch
from harness import Server, assert_close
from pytorch_modules import outputs_of
from saved_files import Net, assert_computes_as, assert_file_computes_as, save
from torch import nn
from torch.nn import functional as f

import rondo
from rondo.torch import Remote


def channels(x):
    return x.permute(1, 2, 0)


def layer(module, prepare=lambda x: x):
    return Net(lambda net, x: net.layer(prepare(x)), layer=module)


def each(*functions):
    return Net(lambda _, x: [function(x) for function in functions])


def layers(*modules, prepare=lambda x: x):
    return Net(lambda net, x: [one(prepare(x)) for one in net.all], all=nn.ModuleList(modules))


def long(x):
    return channels(torch.cat([x, x.sin(), x.cos(), -x, x * x]))


def writes(_, x):
    y = x.clone()
    part = y[..., 1:3]
    part.mul_(2)
    y[0] = 1
    y[1:-1] += 1
    y[-1, :, 0] += x[0, :, 1]
    y.transpose(0, 1)[:, :, 3].zero_()
    y.view(-1, 4)[:, ::2] -= 1
    y[y > 1.5] = 0.25
    y[:, :, [0, 2]] = x[..., :2]
    return y, part


def attends(net, x):
    padding = (torch.arange(len(x)) % 3 == 2).expand(x.size(1), -1)
    ahead = nn.Transformer.generate_square_subsequent_mask(len(x))
    return *net.attention(x, x, x, key_padding_mask=padding), net.encoder(x, ahead)


def spectrum(net, x):
    audio = long(x).flatten(1)
    both = torch.stft(audio, 8, 4, window=net.window, return_complex=True)
    parts = torch.view_as_real(both)
    return both.abs(), parts, torch.istft(both * both.abs().sigmoid(), 8, 4, window=net.window)


def scores(x):
    return x.transpose(0, 1)[:, None]


CASES = {
    "activations": lambda: layers(
        *(nn.ReLU6(), nn.LeakyReLU(0.2), nn.ELU(0.5), nn.SELU(), nn.CELU(2.0), nn.GELU("tanh")),
        *(nn.SiLU(), nn.Mish(), nn.Softplus(2, 1), nn.Softsign(), nn.Hardtanh(), nn.Hardswish()),
        *(nn.Hardsigmoid(), nn.LogSigmoid(), nn.Tanhshrink(), nn.Softshrink(), nn.Hardshrink()),
        *(nn.Threshold(0.1, 2), nn.GLU(), nn.PReLU(), nn.RReLU(), nn.Softmin(0), nn.Softplus()),
    ),
    "arithmetic": lambda: each(
        *(lambda x: 1 - x / 3 + 2**x, lambda x: x.abs() ** 0.3, lambda x: x % 0.7, torch.erf),
        *(
            lambda x: x.detach() // 0.3,
            torch.expm1,
            lambda x: x.abs().log1p(),
            torch.square,
            torch.round,
        ),
        *(lambda x: torch.atan2(x, x.flip(2)), lambda x: x.lerp(x.exp(), 0.3), torch.trunc),
        *(lambda x: x.addcmul(x, x, value=2), lambda x: (x * 9).long() // 2 % 3, torch.nan_to_num),
        *(lambda x: x.clamp(x.mean(), None), lambda x: x.sigmoid().logit(), torch.isfinite),
        *(lambda x: torch.logaddexp(x, -x), lambda x: (x.abs() + 1).rsqrt().log10(), torch.exp2),
    ),
    "logic": lambda: each(
        lambda x: ((x > 0) & ~(x >= 1)) | (x == -x) ^ (x != 2),
        lambda x: torch.where(x < 0, x, 0.5) + (x > 0).float() * (x < 1),
        lambda x: ((x > 0).any(0), (x > -1).all(), (x > 0).sum(1), x.masked_fill(x > 1, -math.inf)),
    ),
    "sizes": lambda: each(
        *(lambda x: x / len(x), lambda x: x * math.sqrt(x.size(0)), lambda x: x / x.numel() ** 0.5),
        *(
            lambda x: x[len(x) // 2 :],
            lambda x: x[-3:],
            lambda x: x[:5:2],
            lambda x: x[1:] - x[:-1],
        ),
        lambda x: torch.linspace(0, 1, len(x) + 1) + torch.tensor([float(x.shape[1])]),
        lambda x: torch.arange(len(x))[:, None] * torch.arange(0, 4, 2) + torch.eye(len(x))[:, :1],
    ),
    "reductions": lambda: each(
        *(lambda x: x.sum((0, 2)), torch.mean, lambda x: x.max(0), lambda x: x.amin(1, True)),
        *(lambda x: x.std(2), lambda x: x.var(0, correction=0), lambda x: x.norm(dim=0), torch.max),
        *(lambda x: x.logsumexp(0), lambda x: x.cumsum(0), lambda x: x.argmax(2), torch.argmin),
        *(lambda x: x.topk(2), lambda x: x.sort(0), f.normalize, lambda x: x.prod(2)),
        *(lambda x: f.cosine_similarity(x, x.exp(), 2), lambda x: x.sigmoid().cumprod(0)),
    ),
    "layout": lambda: each(
        *(lambda x: x.flatten(1), lambda x: x.unflatten(2, (2, 2)).movedim(3, 0), lambda x: x.mT),
        *(lambda x: x.repeat(2, 1, 1), lambda x: x.repeat_interleave(2, 0), lambda x: x.roll(1, 0)),
        *(lambda x: x.split([1, 3], 2), lambda x: torch.stack(x.unbind(2)), lambda x: x.tril()),
        *(lambda x: long(x).unfold(2, 3, 2), lambda x: x[..., None].expand(-1, -1, -1, 2)),
        *(
            lambda x: x.tile(2),
            lambda x: torch.diff(x, dim=2),
            lambda x: x.view(-1, 2, 2).diagonal(0, 1, 2),
        ),
    ),
    "indexing": lambda: each(
        *(lambda x: x[:, :, [3, 0]], lambda x: x[x[..., 0].argmax(0), torch.arange(x.size(1))]),
        *(lambda x: x.gather(2, x.argsort(2)), lambda x: f.one_hot(x.argmax(2), 4)),
        lambda x: torch.zeros_like(x).scatter(2, x.argmax(2, True), 1.0),
        lambda x: x[torch.tensor([0, -1]), :, torch.tensor([1, 2])],
        lambda x: x.index_add(2, torch.tensor([1, 1]), x[..., :2]),
    ),
    "writes": lambda: Net(writes),
    "products": lambda: Net(
        lambda net, x: (
            net.bilinear(x, x),
            torch.bmm(x, x.mT),
            torch.einsum("tbf,...f->tb", x, x[0, 0]),
            torch.addmm(x[0, 0], x[0], net.bilinear.weight[0]),
            torch.outer(x[:, 0, 0], x[0, 0]),
        ),
        bilinear=nn.Bilinear(4, 4, 2),
    ),
    "convolutions": lambda: layers(
        *(
            nn.Conv1d(4, 2, 3, 2, 1, padding_mode=mode)
            for mode in ("reflect", "replicate", "circular")
        ),
        *(nn.Conv1d(4, 4, 3, padding="same", dilation=2, groups=4), nn.Conv1d(4, 2, 5, 3)),
        nn.ConvTranspose1d(4, 6, 3, 2, 1, 1, 2),
        prepare=long,
    ),
    "images": lambda: layers(
        *(nn.Conv2d(1, 2, (2, 3), 2), nn.ConvTranspose2d(1, 2, 2, 2), nn.MaxPool2d(2)),
        *(
            nn.AdaptiveAvgPool2d((2, 1)),
            nn.Upsample(scale_factor=2, mode="bilinear"),
            nn.ZeroPad2d(1),
        ),
        prepare=lambda x: long(x)[:, None],
    ),
    "pools": lambda: layers(
        *(nn.MaxPool1d(3, 2, 1, ceil_mode=True), nn.AvgPool1d(3, 2, 1, count_include_pad=False)),
        *(
            nn.AdaptiveAvgPool1d(3),
            nn.AdaptiveMaxPool1d(2),
            nn.AdaptiveAvgPool1d(1),
            nn.LPPool1d(2, 2),
        ),
        *(
            nn.Upsample(scale_factor=3),
            nn.Upsample(7),
            nn.Upsample(9, mode="linear", align_corners=True),
        ),
        prepare=long,
    ),
    "norms": lambda: layers(
        *(nn.GroupNorm(2, 4), nn.InstanceNorm1d(4, affine=True), nn.LocalResponseNorm(2)),
        *(nn.BatchNorm1d(4, affine=False), nn.BatchNorm1d(4, track_running_stats=False)),
        prepare=long,
    ),
    "feature_norms": lambda: layers(
        nn.RMSNorm(4),
        nn.LayerNorm(4, elementwise_affine=False),
        nn.utils.spectral_norm(nn.Linear(4, 3)),
    ),
    "attention": lambda: Net(
        attends,
        attention=nn.MultiheadAttention(4, 2),
        encoder=nn.TransformerEncoder(
            nn.TransformerEncoderLayer(4, 2, 6), 2, enable_nested_tensor=False
        ),
    ),
    "causal_attention": lambda: each(
        lambda x: f.scaled_dot_product_attention(*[scores(x)] * 3, is_causal=True)
    ),
    "stacks": lambda: layers(
        *(nn.RNN(4, 3, 2, "relu", bidirectional=True), nn.RNN(4, 3, bias=False), nn.GRU(4, 3, 2)),
        nn.LSTM(4, 5, 2, bidirectional=True, proj_size=3),
    ),
    "cells": lambda: layers(
        nn.RNNCell(4, 3), nn.GRUCell(4, 3), nn.LSTMCell(4, 3), prepare=lambda x: x[0]
    ),
    "losses": lambda: each(
        *(lambda x: f.mse_loss(x, x.sin()), lambda x: f.l1_loss(x, x.sin())),
        *(
            lambda x: f.huber_loss(x, -x),
            lambda x: f.binary_cross_entropy_with_logits(x, x.sigmoid()),
        ),
        lambda x: f.cross_entropy(x.view(-1, 4), x.argmin(2).flatten()),
    ),
    "spectrum": lambda: Net(spectrum, window=torch.hann_window(8)),
    "read_numbers": lambda: each(
        lambda x: x / x.abs().max().item(), lambda x: x[x[:, 0, 0].argmax()]
    ),
}


def gradient(result, x):
    floats = [one for one in outputs_of(result).values() if one.is_floating_point()]
    return torch.autograd.grad(sum(one.clamp(-9, 9).sin().sum() for one in floats), x)[0]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    with (
        Server(folder, "--devices=cpu", "--poll-seconds=0") as server,
        rondo.Client(server.address) as client,
    ):
        yield folder, client


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("name", CASES)
def test_operators_compute_as_in_pytorch(served, name):
    (folder, client), module = served, CASES[name]()
    assert_file_computes_as(save(module, folder / f"{name}.onnx"), module)
    client.reload()
    assert not client.model(name).placements[0].forward_kernel.startswith("onnxruntime")
    assert_computes_as(lambda given: client.infer(name, given), module, sizes=((1, 1), (6, 2)))
    x = torch.randn(6, 2, 4, requires_grad=True)
    got, want = (gradient(one(x), x) for one in (Remote(client, name), module))
    assert_close({"dx": got}, {"dx": want})


def test_a_shape_may_depend_on_values(tmp_path):
    module = each(lambda x: x[x > 0], lambda x: x[: (x[:, 0, 0] > 0).sum()])
    assert_file_computes_as(save(module, tmp_path / "m.onnx"), module)
