"""Cleans a recording with GTCRN, finds its speech with Silero VAD, and serves the page.

The two models are fetched from their makers once, unless --from has them. Without a recording of
your own, it adds noise to one that is in the public domain.
"""

import argparse
import re
import shutil
import signal
import subprocess
import time
import wave
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from public_files import GITHUB, GTCRN, SILERO, SPEECH

Values = NDArray[np.float64]
HERE = Path(__file__).parent
RATE = 16000
NOISE_DECIBELS = 5  # How much louder the speech is.
# Speech begins above the first probability, and ends below the second.
BEGINS, ENDS = 0.5, 0.35
ROW_SECONDS = 512 / RATE
SHORTEST_SECONDS = 0.25  # Anything shorter is taken for a click.


def read_wav(path: Path) -> Values:
    with wave.open(str(path)) as file:
        return np.frombuffer(file.readframes(-1), "<i2") / 32768


def add_noise(speech: Path, noisy: Path) -> None:
    clean = read_wav(speech)
    noise = np.random.default_rng(0).normal(
        0, clean.std() / 10 ** (NOISE_DECIBELS / 20), len(clean)
    )
    with wave.open(str(noisy), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes(((clean + noise).clip(-1, 1) * 32767).round().astype("<i2").tobytes())


def decibels(clean: Values, other: Values) -> float:
    """The ratio of the signal to its distortion."""
    return float(10 * np.log10(np.square(clean).sum() / np.square(other - clean).sum()))


def segments(table: Path) -> Iterator[tuple[float, float]]:
    """In seconds. Speech in any channel counts."""
    rows = [[float(cell) for cell in line.split(",")] for line in table.read_text().split()[1:]]
    began = None
    for seconds, *chances in rows:
        if began is None and max(chances) > BEGINS:
            began = max(seconds, 0)
        elif began is not None and max(chances) < ENDS:
            yield began, seconds
            began = None
    if began is not None:
        yield began, rows[-1][0] + ROW_SECONDS


@contextmanager
def serve(
    programs: Path, work: Path, port: int
) -> Iterator[tuple[subprocess.Popen[bytes], str, str]]:
    """Yields the server, its address for gRPC, and the page's URL."""
    log = work / "server.log"
    command = [str(programs / "rondo-server"), f"--models={work / 'models'}"]
    command += ["--listen=127.0.0.1:0", "--metrics-listen=127.0.0.1:0"]
    command += [f"--http-listen=127.0.0.1:{port}"]
    with log.open("w") as sink, subprocess.Popen(command, stderr=sink) as server:
        try:
            while True:
                text = log.read_text()
                grpc = re.search(r"listening on (\S+)\s", text)
                page = re.search(r"HTTP on (\S+)\s", text)
                if grpc and page:
                    break
                if server.poll() is not None:
                    hint = "where the port is taken, choose another with --port"
                    raise SystemExit(f"{log.read_text()}the server did not start; {hint}")
                time.sleep(0.05)
            yield server, grpc[1], page[1]
        finally:
            server.terminate()


def clean_up(programs: Path, address: str, recording: Path, work: Path) -> None:
    arguments = ["stream", "voice", "-i", str(recording)]
    arguments += ["-o", str(work / "clean.wav"), "-o", str(work / "speech.csv")]
    print("\n$ rondo", *arguments, flush=True)
    if subprocess.run([programs / "rondo", *arguments, f"--server={address}"]).returncode != 0:
        raise SystemExit(1)
    found = [own for own in segments(work / "speech.csv") if own[1] - own[0] >= SHORTEST_SECONDS]
    print("\nSpeech:" if found else "\nThere is no speech in it.")
    for began, ended in found:
        print(f"{began:8.2f} s to {ended:6.2f} s")


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser("./dev demo voice", description=__doc__)
    parser.add_argument("recording", type=Path, nargs="?", help="WAV, FLAC, Ogg or MP3")
    parser.add_argument("--from", dest="folder", type=Path, help="has the files, by any names")
    parser.add_argument("--mirror", default=GITHUB, metavar="URL", help=f"in place of {GITHUB}")
    parser.add_argument("--port", type=int, default=8000, help="the page's; 0 takes a free one")
    parser.add_argument(
        "--work", type=Path, default=HERE.parents[1] / "out/voice", help="for results"
    )
    parser.add_argument("--programs", type=Path, default=Path("dist/bin"), help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.recording and not flags.recording.is_file():
        parser.error(f"there is no file {flags.recording}")
    if flags.folder and not flags.folder.is_dir():
        parser.error(f"there is no folder {flags.folder}")
    with suppress(ValueError):
        flags.work = flags.work.relative_to(Path.cwd())
    return flags


def main() -> None:
    flags = parse_flags()
    work = flags.work
    shutil.copytree(HERE / "models", work / "models", dirs_exist_ok=True)
    GTCRN.place(work / "models/gtcrn.onnx", flags.folder, flags.mirror)
    SILERO.place(work / "models/silero.onnx", flags.folder, flags.mirror)
    if not flags.recording:
        SPEECH.place(work / "jfk.wav", flags.folder, flags.mirror)
        add_noise(work / "jfk.wav", work / "noisy.wav")
    with serve(flags.programs, work, flags.port) as (server, address, url):
        clean_up(flags.programs, address, flags.recording or work / "noisy.wav", work)
        if not flags.recording:
            speech, *others = (read_wav(work / f"{name}.wav") for name in ("jfk", "noisy", "clean"))
            before, after = (decibels(speech, own) for own in others)
            print(f"\nSignal to noise: {before:.1f} dB before, and {after:.1f} dB after.")
        print(f"\nDrop a file or speak at {url}\nCtrl-C stops the server.", flush=True)
        server.wait()
        raise SystemExit(f"the server has stopped; see {work / 'server.log'}")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        main()
