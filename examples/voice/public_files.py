"""The demo's models and recording, from a folder or from their makers."""

import hashlib
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

GITHUB = "https://raw.githubusercontent.com"


@dataclass(frozen=True)
class PublicFile:
    title: str
    path: str  # The repository, the commit or tag, and the file.
    size: int
    sha256: str

    def matches(self, content: bytes) -> bool:
        return hashlib.sha256(content).hexdigest() == self.sha256

    def is_at(self, file: Path) -> bool:
        return (
            file.is_file() and file.stat().st_size == self.size and self.matches(file.read_bytes())
        )

    def fetch(self, mirror: str) -> bytes:
        url = f"{mirror.rstrip('/')}/{self.path}"
        print(f"Fetching {self.title} from {url}")
        try:
            with urlopen(url, timeout=30) as reply:
                content: bytes = reply.read(self.size + 1)
        except (OSError, HTTPException, ValueError) as error:
            remedy = "put that file into a folder, and name the folder with --from"
            raise SystemExit(f"could not fetch {url}: {error}; {remedy}") from None
        if not self.matches(content):
            raise SystemExit(f"{url} is not the expected file, whose SHA-256 is {self.sha256}")
        return content

    def place(self, target: Path, folder: Path | None, mirror: str) -> None:
        """It may have any name in the folder, and is fetched only where that lacks it."""
        if not self.is_at(target):
            found = next(filter(self.is_at, folder.rglob("*") if folder else ()), None)
            target.write_bytes(found.read_bytes() if found else self.fetch(mirror))


GTCRN = PublicFile(
    "GTCRN (MIT licence)",
    "Xiaobin-Rong/gtcrn/3862c44808dca492ea5a8a145d2dc2a1028d08c8/stream/onnx_models/gtcrn_simple.onnx",
    535_190,
    "b4718df6228e7bdf1a8a435cf98f838636eb2fd331acabf86ba87c5192ebcb87",
)
SILERO = PublicFile(
    "Silero VAD (MIT licence)",
    "snakers4/silero-vad/806dcba3f0b5d95282d0889a074954a2f8c6397b/src/silero_vad/data/silero_vad.onnx",
    2_327_524,
    "1a153a22f4509e292a94e67d6f9b85e8deb25b4988682b7e174c65279d8788e3",
)
SPEECH = PublicFile(
    "11 s of the 1961 US inaugural address (public domain)",
    "ggml-org/whisper.cpp/v1.7.5/samples/jfk.wav",
    352_078,
    "59dfb9a4acb36fe2a2affc14bacbee2920ff435cb13cc314a08c13f66ba7860e",
)
