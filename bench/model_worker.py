"""A child process that runs one model on one side: bench-models, or xla_worker.py."""

import select
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

from model_case import Tensors
from safetensors.numpy import load_file, save_file

REPLY_SECONDS = 600


class WorkerError(Exception):
    pass


class Worker:
    """Takes a command a line, and answers each with "ok SECONDS" or "error MESSAGE"."""

    def __init__(self, command: list[str]) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        self._folder = Path(self._scratch.name)
        with (self._folder / "log").open("w") as log:
            self._process = subprocess.Popen(
                command,
                cwd=self._folder,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=0,
            )

    def run(self, inputs: Tensors) -> tuple[Tensors, float]:
        """Gives the outputs, and the seconds that loading the model took."""
        given, written = self._folder / "in.safetensors", self._folder / "out.safetensors"
        save_file(inputs, given)
        seconds = self._ask(f"run {given.name} {written.name}")
        outputs = load_file(written)
        given.unlink()
        written.unlink()
        return outputs, seconds

    def seconds_per_call(self, calls: int) -> float:
        """Of the last run's streams, with inputs and state on the device."""
        return self._ask(f"time {calls}") / calls

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()
        self._scratch.cleanup()

    def _ask(self, command: str) -> float:
        commands, replies = self._process.stdin, self._process.stdout
        assert commands is not None
        assert replies is not None
        with suppress(BrokenPipeError):  # Its last words say more.
            commands.write(f"{command}\n".encode())
        if not select.select([replies], [], [], REPLY_SECONDS)[0]:
            self._process.kill()
            raise WorkerError(f"no answer in {REPLY_SECONDS} seconds")
        reply = replies.readline().decode(errors="replace")
        if not reply:
            status = self._process.wait()
            log = (self._folder / "log").read_text(errors="replace").strip()
            raise WorkerError(f"ended with status {status}: " + log.rpartition("\n")[2])
        word, _, rest = reply.strip().partition(" ")
        if word != "ok":
            raise WorkerError(rest)
        return float(rest)
