"""Complex tensors as pairs of real ones, and Fourier transforms as products with their bases."""
# ruff: noqa: ANN401

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rondo.torch._capture.causes import Refusal
from rondo.torch._capture.graph import leaves, mapped
from rondo.torch._capture.recorder import Recorder, concretely

# These do to a complex tensor what they do to each of its parts.
_BY_PARTS = {
    *("view", "reshape", "flatten", "unflatten", "permute", "transpose", "squeeze", "unsqueeze"),
    *(
        "select",
        "slice",
        "narrow",
        "expand",
        "cat",
        "stack",
        "clone",
        "contiguous",
        "detach",
        "alias",
    ),
    *("neg", "sum", "mean", "flip", "movedim", "index_select"),
}


def is_complex(tree: object) -> bool:
    return any(
        isinstance(one, complex) or (isinstance(one, Tensor) and one.is_complex())
        for one in leaves(tree)
    )


def join(r: Recorder, x: Tensor, imag: Tensor) -> Tensor:
    x, imag = torch.broadcast_tensors(x, imag)
    return r.emit("complex", {"x": x, "imag": imag}, (x.shape, torch.complex64))[0]


def parts(r: Recorder, z: Any) -> tuple[Any, Any]:
    if not isinstance(z, Tensor):
        return (z.real, z.imag) if isinstance(z, complex) else (z, 0)
    if not z.is_complex():
        return z, 0
    value = r.value(z)
    if value.constant is not None:
        with concretely():
            return value.constant.real.clone(), value.constant.imag.clone()
    if value.node is None or value.node.op != "complex":
        raise Refusal.here("it has a complex input or weight, or writes to a complex tensor")
    return r.tensor(value.node.args["x"]), r.tensor(value.node.args["imag"])


def compute(r: Recorder, name: str, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Any operator that is given a complex tensor."""
    if name in _BY_PARTS:
        real = mapped(lambda one: parts(r, one)[0] if is_complex(one) else one, args)
        imaginary = mapped(lambda one: parts(r, one)[1] if is_complex(one) else one, args)
        return join(r, func(*real, **kwargs), func(*imaginary, **kwargs))
    a, b = parts(r, args[0])
    if name in ("add", "sub", "mul", "div") and not kwargs:
        c, d = parts(r, args[1])
        if name in ("add", "sub"):
            return join(
                r,
                *(
                    torch.as_tensor(one)
                    for one in ((a + c, b + d) if name == "add" else (a - c, b - d))
                ),
            )
        if name == "div":
            c, d = c / (c * c + d * d), -d / (c * c + d * d)
        return join(r, a * c - b * d, a * d + b * c)
    rules: dict[str, Callable[[], Tensor]] = {
        "real": lambda: a,
        "imag": lambda: b,
        "abs": lambda: torch.stack([a, b], -1).norm(dim=-1),
        "angle": lambda: torch.atan2(b, a),
        "conj": lambda: join(r, a, -b),
        "exp": lambda: join(r, a.exp() * b.cos(), a.exp() * b.sin()),
        "view_as_real": lambda: torch.stack([a, b], -1),
    }
    if name not in rules:
        raise Refusal.here(f"it uses {name} on complex numbers, which has no translation")
    return rules[name]()


def _basis(size: int, bins: int, scale: float, inverse: bool = False) -> Tensor:
    """[2 * bins, size]: the real parts, and then the imaginary ones."""
    with concretely():
        turns = torch.outer(torch.arange(bins), torch.arange(size)) % size
        angles = turns.double() * (2 * math.pi / size)
        weights = torch.full([bins, 1], scale, dtype=torch.float64)
        if inverse and bins < size:  # Each of these bins stands for its mirror image too.
            weights[1 : (size + 1) // 2] *= 2
        return torch.cat([angles.cos() * weights, -angles.sin() * weights]).float()


def _window(window: Tensor | None, length: int | None, size: int) -> Tensor:
    window = torch.ones(length or size) if window is None else window
    room = size - window.shape[0]
    return functional.pad(window, (room // 2, room - room // 2))


def stft(
    r: Recorder,
    x: Tensor,
    n_fft: int,
    hop_length: int | None,
    win_length: int | None,
    window: Tensor | None,
    normalized: bool,
    onesided: bool | None,
    return_complex: bool | None,
    align_to_window: bool | None = None,
) -> Tensor:
    if align_to_window:
        raise Refusal.here("it uses stft with align_to_window")
    bins = n_fft if onesided is False else n_fft // 2 + 1
    basis = _basis(n_fft, bins, n_fft**-0.5 if normalized else 1).to(x.dtype) * _window(
        window, win_length, n_fft
    )
    both = functional.conv1d(x.unsqueeze(-2), basis.unsqueeze(1), stride=hop_length or n_fft // 4)
    return join(r, *both.chunk(2, -2)) if return_complex else torch.stack(both.chunk(2, -2), -1)


def istft(
    r: Recorder,
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: Any = None,
    return_complex: bool = False,
) -> Tensor:
    if return_complex or input.shape[-2] != n_fft // 2 + 1:
        raise Refusal.here("it uses istft on both sides of a spectrum")
    both, hop = torch.cat(parts(r, input), -2), hop_length or n_fft // 4
    window = _window(window, win_length, n_fft).to(both.dtype)
    basis = _basis(n_fft, n_fft // 2 + 1, n_fft ** (-0.5 if normalized else -1), inverse=True)
    y = functional.conv_transpose1d(both, (basis.to(both.dtype) * window).unsqueeze(1), stride=hop)
    overlap = functional.conv_transpose1d(
        both.new_ones(1, both.shape[-1]), (window * window).view(1, 1, -1), stride=hop
    )
    first = n_fft // 2 * center
    end = y.shape[-1] - first if length is None else first + length
    y = y.squeeze(-2)[..., first:end] / overlap[0, first:end]
    return (
        y
        if length is None
        else torch.cat([y, y.new_zeros(*y.shape[:-1], length - y.shape[-1])], -1)
    )


def _scale(norm: str | None, size: int, inverse: bool) -> float:
    return size**-0.5 if norm == "ortho" else 1 / size if (norm == "forward") != inverse else 1


def _fitted(x: Tensor, dim: int, size: int) -> Tensor:
    x = x.movedim(dim, -1)
    return functional.pad(x, (0, size - x.shape[-1]))


def rfft(r: Recorder, x: Tensor, n: int | None, dim: int, norm: str | None) -> Tensor:
    size = int(x.shape[dim] if n is None else n)
    basis = _basis(size, size // 2 + 1, _scale(norm, size, False)).to(x.dtype)
    both = functional.linear(_fitted(x, dim, size), basis)
    return join(r, *(one.movedim(-1, dim) for one in both.chunk(2, -1)))


def irfft(r: Recorder, x: Tensor, n: int | None, dim: int, norm: str | None) -> Tensor:
    size = int(2 * (x.shape[dim] - 1) if n is None else n)
    both = torch.cat([_fitted(one, dim, size // 2 + 1) for one in parts(r, x + 0j)], -1)
    basis = _basis(size, size // 2 + 1, _scale(norm, size, True), inverse=True)
    return (both @ basis.to(both.dtype)).movedim(-1, dim)


OPERATORS: dict[str, Callable[..., Any]] = {
    "stft": stft,
    "fft_rfft": rfft,
    "fft_irfft": irfft,
    "complex": join,
    "polar": lambda r, x, angle: join(r, x * angle.cos(), x * angle.sin()),
    "view_as_complex": lambda r, x: join(r, *x.unbind(-1)),
}
