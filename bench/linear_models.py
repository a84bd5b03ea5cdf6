"""Models whose recurrence is linear, each as one step and as a loop over the steps."""

import torch
from torch import Tensor, nn
from torch.nn import functional


class MinGru(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gate, self.candidate, self.out = (nn.Linear(width, width) for _ in range(3))
        self.state = (width,)

    def forward(self, x: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
        z = self.gate(x).sigmoid()
        h = (1 - z) * h + z * self.candidate(x)
        return self.out(h), h


class Lru(nn.Module):
    """As in S5, the state is complex, with its two parts side by side."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.into, self.out = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        self.decay, self.angle = (nn.Parameter(torch.randn(width)) for _ in range(2))
        self.state = (width, 2)

    def forward(self, x: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
        size = (-self.decay.exp()).exp()
        a, b = size * self.angle.cos(), size * self.angle.sin()
        (re, im), fed = h.unbind(-1), self.into(x).chunk(2, -1)
        h = torch.stack([a * re - b * im + fed[0], a * im + b * re + fed[1]], -1)
        return self.out(h.flatten(1)), h


class Mamba(nn.Module):
    """Its state packs the convolution's last three inputs with those of the selective scan."""

    def __init__(self, width: int, modes: int = 16) -> None:
        super().__init__()
        inner, self.sizes = 2 * width, (max(width // 16, 2), modes, modes)
        self.into, self.out = nn.Linear(width, 2 * inner), nn.Linear(inner, width)
        self.select, self.dt = nn.Linear(inner, sum(self.sizes)), nn.Linear(self.sizes[0], inner)
        self.taps = nn.Parameter(torch.randn(inner, 4) / 2)
        self.log_rates = nn.Parameter(torch.arange(1.0, modes + 1).log().repeat(inner, 1))
        self.skip = nn.Parameter(torch.ones(inner))
        self.state = (inner, 3 + modes)

    def forward(self, x: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
        u, gate = self.into(x).chunk(2, -1)
        window = torch.cat([h[..., :3], u[..., None]], -1)
        u = functional.silu((window * self.taps).sum(-1))
        dt, b, c = self.select(u).split(self.sizes, -1)
        dt = functional.softplus(self.dt(dt))
        kept = (dt[..., None] * -self.log_rates.exp()).exp()
        modes = kept * h[..., 3:] + (dt * u)[..., None] * b[:, None]
        y = (modes * c[:, None]).sum(-1) + self.skip * u
        return self.out(y * functional.silu(gate)), torch.cat([window[..., 1:], modes], -1)


class Looped(nn.Module):
    def __init__(self, cell: MinGru | Lru | Mamba) -> None:
        super().__init__()
        self.cell = cell

    def forward(self, x: Tensor) -> Tensor:
        h, ys = x.new_zeros(x.shape[1], *self.cell.state), []
        for step in x:
            y, h = self.cell(step, h)
            ys.append(y)
        return torch.stack(ys)


CELLS: dict[str, type[MinGru | Lru | Mamba]] = {"mingru": MinGru, "lru": Lru, "mamba": Mamba}
