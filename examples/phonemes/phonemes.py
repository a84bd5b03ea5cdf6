"""Spells English words out as phonemes: one model encodes them, and another decodes by a stream.

The weights are g2p_en/checkpoint20.npz in github.com/Kyubyong/g2p (Apache-2.0), which the wheel of
g2p_en holds too.

    pip install torch
    mkdir -p models
    rondo-server --models models &
    python phonemes.py checkpoint20.npz recurrent network --models models
"""

import argparse
import string
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

import rondo

LETTERS = ["<pad>", "<unk>", "</s>", *string.ascii_lowercase]
VOWELS = "AA AE AH AO AW AY EH ER EY IH IY OW OY UH UW"  # Each has three stresses.
OTHERS = "B CH D DH F G HH JH K L M N NG P R S SH T TH UW V W Y Z ZH"
SOUNDS = [vowel + stress for vowel in VOWELS.split() for stress in "012"] + OTHERS.split()
PHONEMES = ["<pad>", "<unk>", "<s>", "</s>", *sorted(SOUNDS)]
LONGEST = 40


class Half(nn.Module):
    """The encoder, "enc", or the decoder, "dec"."""

    def __init__(self, weights: dict[str, Tensor], half: str) -> None:
        super().__init__()
        self.emb = nn.Embedding(len(PHONEMES if half == "dec" else LETTERS), 256)
        self.emb.weight.data = weights[f"{half}_emb"]
        self.gru = nn.GRU(256, 256)
        for name, weight in self.gru.named_parameters():  # weight_ih_l0 is enc_w_ih.
            weight.data = weights[f"{half}_{name[0]}_{name.split('_')[1]}"]
        self.fc = nn.Linear(256, len(PHONEMES)) if half == "dec" else nn.Identity()
        if half == "dec":
            self.fc.load_state_dict({"weight": weights["fc_w"], "bias": weights["fc_b"]})

    def forward(self, ids: Tensor) -> Tensor:
        y: Tensor = self.fc(self.gru(self.emb(ids))[0])
        return y


def pronounce(client: rondo.Client, words: list[str]) -> list[list[str]]:
    words = [word.lower() for word in words]
    lengths = [len(word) + 1 for word in words]
    letters = np.zeros((len(words), max(lengths)), int)
    for row, word in zip(letters, words, strict=True):
        known = [letter if letter in LETTERS else "<unk>" for letter in word]
        row[: len(word) + 1] = [LETTERS.index(letter) for letter in [*known, "</s>"]]
    encoded = client.forward("g2p-encoder", letters, lengths=lengths, batch_first=True)

    # Each word is a sequence, and one message takes all the unfinished ones a step further.
    said: list[list[str]] = [[] for _ in words]
    latest = dict.fromkeys(range(len(words)), PHONEMES.index("<s>"))
    with client.stream("g2p-decoder") as stream:
        stream.open(*latest, h0=encoded.hn)
        while latest:
            best = stream.feed_many(latest.keys(), list(latest.values())).argmax(1)
            latest = {
                index: phoneme
                for index, phoneme in zip(latest, best, strict=True)
                if PHONEMES[phoneme] != "</s>" and len(said[index]) < LONGEST
            }
            for index, phoneme in latest.items():
                said[index].append(PHONEMES[phoneme])
    return said


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("words", nargs="+")
    parser.add_argument("--models", type=Path, required=True, help="the folder that is served")
    parser.add_argument("--server", help="HOST:PORT")
    flags = parser.parse_args()

    weights = {name: torch.tensor(values) for name, values in np.load(flags.checkpoint).items()}
    rondo.save(Half(weights, "enc"), flags.models / "g2p-encoder.safetensors")
    rondo.save(Half(weights, "dec"), flags.models / "g2p-decoder.safetensors")
    with rondo.Client(flags.server) as client:
        client.reload()
        for word, phonemes in zip(flags.words, pronounce(client, flags.words), strict=True):
            print(f"{word}: {' '.join(phonemes)}")


if __name__ == "__main__":
    main()
