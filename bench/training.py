"""Times the training of a 2 x 256 LSTM character model: on Rondo, and in PyTorch in process.

All take Adam's steps with clipping, from the same weights on the same batches, in turns. Rondo's
time has the client, loopback, and the wait for each loss. PyTorch has its batches on the device
already, takes the fused optimiser, and is waited for only at the end of a round. One whose loss
strays from that of PyTorch in f32 is listed, and does not count.

In a "tuned" loop each layer is a module of its own, without which PyTorch never picks cuDNN's
persistent algorithms, and the whole step is replayed from a CUDA graph.
"""

import statistics
import time
from collections.abc import Callable
from pydoc_data.topics import topics

import numpy as np
import torch
from character_model import HIDDEN, MODEL, VOCABULARY, Characters, make_parser, serve
from torch import Tensor, nn

import rondo

BATCH, STEPS, LEARNING_RATE, CLIP_NORM = 32, 256, 1e-3, 1.0
EPSILON = 1e-4  # The default is zero in f16, where PyTorch would then divide by it.
STRAY = 0.05  # Of the loss, after two rounds.

# Takes a step for each batch, and returns the last loss.
Loop = Callable[[], float]
# The types of the weights and of the products, and whether TF32 is allowed.
Arithmetic = tuple[torch.dtype, torch.dtype, bool]


def make_batches(count: int) -> Tensor:
    """[count, STEPS + 1, BATCH], from the English of Python's own help."""
    text = torch.tensor(list("".join(topics.values()).encode("ascii", "ignore")))
    starts = torch.randint(len(text) - STEPS, (count, 1, BATCH))
    return text[starts + torch.arange(STEPS + 1)[:, None]]


def rondo_loop(trainer: rondo.Trainer, batches: Tensor) -> Loop:
    windows = batches.numpy().astype(np.int32)

    def loop() -> float:
        for window in windows:
            reply = trainer.step(window[:-1], window[1:], loss="cross_entropy")
            if reply.skipped:
                raise SystemExit(f"Rondo skipped step {reply.step}")
        return reply.loss or 0.0

    return loop


class Apart(nn.Module):
    """The same LSTM as one module for each layer."""

    def __init__(self, lstm: nn.LSTM) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.LSTM(HIDDEN, HIDDEN) for _ in range(lstm.num_layers))
        for own, given in zip(self.parameters(), lstm.parameters(), strict=True):
            own.detach().copy_(given.detach())

    def forward(self, x: Tensor) -> tuple[Tensor]:
        for layer in self.layers:
            x = layer(x)[0]
        return (x,)


def pytorch_loop(batches: Tensor, arithmetic: Arithmetic, tuned: bool) -> Loop:
    device, (weights, products, tf32) = batches.device, arithmetic
    model = Characters()
    if tuned:
        model.add_module("lstm", Apart(model.lstm))
    model.to(device, weights)
    optimiser = torch.optim.Adam(
        model.parameters(), LEARNING_RATE, eps=EPSILON, fused=True, capturable=tuned
    )
    mixed = weights != products
    scaler = torch.GradScaler(device.type, enabled=mixed and products == torch.float16)

    def step(window: Tensor) -> Tensor:
        optimiser.zero_grad()
        with torch.autocast(device.type, products if mixed else None, enabled=mixed):
            logits = model(window[:-1]).view(-1, VOCABULARY)
            loss = nn.functional.cross_entropy(logits, window[1:].flatten())
        scaler.scale(loss).backward()
        scaler.unscale_(optimiser)
        nn.utils.clip_grad_norm_(model.parameters(), CLIP_NORM)
        scaler.step(optimiser)
        scaler.update()
        return loss.detach()

    take: Callable[[Tensor], Tensor] = step

    def loop() -> float:
        nonlocal take
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = tf32
        loss = [take(window) for window in batches][-1].item()
        if tuned and take is step:
            take = in_graph(step, batches[0].clone())
        return loss

    return loop


def in_graph(step: Callable[[Tensor], Tensor], given: Tensor) -> Callable[[Tensor], Tensor]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        loss = step(given)

    def replay(window: Tensor) -> Tensor:
        given.copy_(window)
        graph.replay()
        return loss

    return replay


def pytorch_loops(batches: Tensor) -> dict[str, Loop]:
    f32 = torch.float32
    arithmetics = {"f32": (f32, f32, False)}
    if batches.is_cuda:
        arithmetics["tf32"] = (f32, f32, True)
        for name, dtype in (("f16", torch.float16), ("bf16", torch.bfloat16)):
            arithmetics[f"autocast {name}"] = (f32, dtype, True)
            arithmetics[f"all in {name}"] = (dtype, dtype, True)
    return {
        f"PyTorch {name}{', tuned' if tuned else ''}": pytorch_loop(batches, arithmetic, tuned)
        for tuned in ((False, True) if batches.is_cuda else (False,))
        for name, arithmetic in arithmetics.items()
    }


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="timed, after two that are not")
    parser.add_argument("--steps", type=int, default=30, help="of the optimiser, in each round")
    flags = parser.parse_args()
    if flags.device == "cuda" and not torch.cuda.is_available():
        raise SystemExit("this PyTorch has no GPU; PYTHON names another for ./dev bench")

    settings = rondo.Optimizer(
        kind="adam", learning_rate=LEARNING_RATE, epsilon=EPSILON, clip_norm=CLIP_NORM
    )
    with serve(flags) as address, rondo.Client(address) as client:
        batches, ours = make_batches(flags.steps), f"Rondo {flags.precision}"
        loops = {ours: rondo_loop(client.create_trainer(MODEL, settings), batches)}
        loops |= pytorch_loops(batches.to(flags.device))
        # The second round is the first that a graph replays.
        losses = {name: [loop(), loop()][-1] for name, loop in loops.items()}
        rates: dict[str, list[float]] = {name: [] for name in loops}
        for _ in range(flags.rounds):
            for name, loop in loops.items():
                began = time.perf_counter()
                loop()
                rates[name].append(flags.steps / (time.perf_counter() - began))

    place = torch.cuda.get_device_name() if flags.device == "cuda" else "the CPU"
    print(f"PyTorch {torch.__version__} on {place}; steps a second, median (least to most)")
    valid = {}
    for name, own in rates.items():
        if abs(losses[name] / losses["PyTorch f32"] - 1) <= STRAY:
            valid[name] = statistics.median(own)
        spread = f"{statistics.median(own):8.1f} ({min(own):.1f} to {max(own):.1f})"
        print(f"{name:30}{spread}, loss {losses[name]:.4f}{'' if name in valid else ', astray'}")
    if ours not in valid:
        raise SystemExit("Rondo's loss does not follow PyTorch's")
    rate, best = valid.pop(ours), max(valid, key=valid.__getitem__)
    print(f"{ours} takes {rate / valid[best]:.2f} times the steps of {best}")


if __name__ == "__main__":
    main()
