"""Trains a character model on the server, and samples each published version while it trains on.

Any text file will do, such as data/tinyshakespeare/input.txt in github.com/karpathy/char-rnn. A
second run goes on from the version that the first one published last.

    pip install torch tqdm
    mkdir -p models
    rondo-server --models models --allow-training --allow-publishing &
    python characters.py input.txt --models models
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from torch import Tensor, manual_seed, nn
from tqdm import tqdm

import rondo

MODEL, BATCH, WINDOW = "characters", 32, 64


class Characters(nn.Module):
    """From each byte of a text, the logits of the next."""

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, 64)
        self.lstm = nn.LSTM(64, hidden, num_layers=2)
        self.head = nn.Linear(hidden, 256)

    def forward(self, text: Tensor) -> Tensor:
        logits: Tensor = self.head(self.lstm(self.embedding(text))[0])
        return logits


def sample(client: rondo.Client, temperature: float = 0.7) -> None:
    """A sequence stays on the version that was served when it opened."""
    text, random = bytearray(b"\n"), np.random.default_rng()
    with client.stream(MODEL) as stream:
        stream.open(0)
        for _ in range(200):
            logits = stream.feed(0, [text[-1]])[0]
            text.append(np.argmax(logits / temperature + random.gumbel(size=256)))
        version = stream.export(0).model_version
    tqdm.write(f"\n--- version {version} writes:{text.decode(errors='replace')}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("text", type=Path)
    parser.add_argument("--models", type=Path, required=True, help="the folder that is served")
    parser.add_argument("--server", help="HOST:PORT")
    parser.add_argument("--hidden", type=int, default=256)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--publish-every", type=int, default=500)
    flags = parser.parse_args()

    # Each row reads its own part of the text from end to end, and carries its state along.
    text = np.fromfile(flags.text, np.uint8)
    rows = text[: len(text) // BATCH * BATCH].reshape(BATCH, -1).T
    if (windows := (len(rows) - 1) // WINDOW) < 1:
        raise SystemExit(f"{flags.text} needs {BATCH * (WINDOW + 1)} bytes at least")

    if not (flags.models / MODEL).exists():
        manual_seed(0)
        rondo.save(Characters(flags.hidden), flags.models / MODEL / "1/model.safetensors")
    client = rondo.Client(flags.server)
    client.reload()
    optimizer = rondo.Optimizer(kind="adamw", learning_rate=3e-3, clip_norm=1)
    with client.create_trainer(MODEL, optimizer) as trainer, ThreadPoolExecutor(1) as sampler:
        samples = []
        for step in (bar := tqdm(range(flags.steps), unit="step")):
            first = step % windows * WINDOW
            window = rows[first : first + WINDOW + 1]
            reply = trainer.step(
                window[:-1], window[1:], loss="cross_entropy", carry_state=first > 0
            )
            bar.set_postfix(loss=reply.loss, refresh=False)
            if reply.step % flags.publish_every == 0 or reply.step == flags.steps:
                tqdm.write(f"step {reply.step}: loss {reply.loss:.3f}, version {trainer.publish()}")
                samples.append(sampler.submit(sample, client))
        for done in samples:
            done.result()


if __name__ == "__main__":
    main()
