"""Prints when someone speaks in a WAV file, by streaming it through stock Silero VAD.

The model is src/silero_vad/data/silero_vad.onnx in the repository snakers4/silero-vad (MIT), and is
also in its Python package, silero-vad. Put it in this folder. The config there is for releases of
the file that the server does not know. The WAV file has 16 bits at 16 kHz. Start the server, and
once it is listening, this program:

    rondo-server --models examples/voice_activity &
    python examples/voice_activity/segments.py speech.wav
"""

import argparse
import wave
from collections.abc import Iterable, Iterator

import numpy as np

import rondo

RATE = 16000
CHUNK = 320  # 20 ms, as calls carry it. Any size works.
FRAME = 512  # The samples that the model gives one probability for.
# Speech begins above the first probability, and ends below the second.
BEGINS, ENDS = 0.5, 0.35


def probabilities(client: rondo.Client, sound: wave.Wave_read) -> Iterator[float]:
    """One for each frame, as soon as it is complete. Many threads may call it with one client."""
    with client.sequence("silero_vad") as sequence:
        while frames := sound.readframes(CHUNK):
            samples = np.frombuffer(frames, "<i2").reshape(-1, sound.getnchannels()).mean(1) / 32768
            yield from sequence.feed(samples).ravel()


def segments(chances: Iterable[float]) -> Iterator[tuple[float, float]]:
    """In seconds."""
    began, now = None, 0.0
    for chance in chances:
        if began is None and chance > BEGINS:
            began = now
        elif began is not None and chance < ENDS:
            yield began, now
            began = None
        now += FRAME / RATE
    if began is not None:
        yield began, now


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("wav")
    parser.add_argument("--server", default="127.0.0.1:50051")
    arguments = parser.parse_args()
    remedy = f"convert it with: ffmpeg -i IN -ar {RATE} -c:a pcm_s16le OUT.wav"
    try:
        with wave.open(arguments.wav) as sound, rondo.Client(arguments.server) as client:
            if (sound.getframerate(), sound.getsampwidth()) != (RATE, 2):
                raise wave.Error(f"it needs 16-bit samples at {RATE} Hz")
            for began, ended in segments(probabilities(client, sound)):
                print(f"{began:8.2f} s to {ended:8.2f} s")
    except (wave.Error, EOFError) as error:
        raise SystemExit(f"{arguments.wav}: {error}; {remedy}") from None
    except (OSError, rondo.RondoError) as error:
        raise SystemExit(error) from None


if __name__ == "__main__":
    main()
