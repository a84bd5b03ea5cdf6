"""Runs the real programs: those in dist/bin, or in RONDO_PROGRAMS.

It imports PyTorch only where that is used, since pipecat's environment has none.
"""

import json
import os
import re
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

ROOT = Path(__file__).parent.parent
PROGRAMS = Path(os.environ.get("RONDO_PROGRAMS", ROOT / "dist/bin"))
BOUNDS = {"f32": (1e-5, 1e-4), "f16": (2e-3, 1e-2), "bf16": (1e-2, 3e-2), "int8": (2e-2, 0)}
SERVING, NOT_SERVING = b"\x08\x01", b"\x08\x02"  # As the health service sends them.
HTTP = "--http-listen=127.0.0.1:0"
FREE_PORTS = ["--listen=127.0.0.1:0", "--metrics-listen=127.0.0.1:0"]


def run(*command, **options):
    return subprocess.run(
        [str(part) for part in command], capture_output=True, text=True, timeout=300, **options
    )


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return found


def replace_file(path, text):
    """In one go, so that a server that looks meanwhile finds no part of it."""
    draft = path.with_name(f".{path.name}.draft")
    draft.write_text(text)
    draft.replace(path)


def save_model(folder, name, module, config=None):
    from safetensors.torch import save_file

    save_file(module.state_dict(), folder / f"{name}.safetensors")
    if config is not None:
        (folder / f"{name}.json").write_text(json.dumps(config))


def certify(folder, name):
    """A certificate that is its own authority, and its key."""
    files = folder / f"{name}.crt", folder / f"{name}.key"
    request = ["req", "-x509", "-nodes", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
    names = ["-subj", f"/CN={name}", "-addext", f"subjectAltName=DNS:{name},IP:127.0.0.1"]
    assert run("openssl", *request, *names, "-out", files[0], "-keyout", files[1]).returncode == 0
    return files


def assert_close(got, want, precision="f32"):
    assert got.keys() == want.keys()
    for name, tensor in want.items():
        assert got[name].shape == tensor.shape, name
        error = (got[name].double() - tensor.double()).norm()
        bound = BOUNDS[precision][name not in ("y", "hn", "cn")]
        assert error <= bound * tensor.double().norm(), f"{name}: {error / tensor.norm():.1e}"


_OPENER = build_opener(ProxyHandler({}))  # Making one reads all the system's certificates.


def fetch(url):
    with _OPENER.open(url, timeout=120) as page:
        return page.read().decode()


def sum_samples(page, name, **labels):
    """The sum of a metric's samples with those labels."""
    samples = re.findall(rf"^{name}(?:{{(.*)}})? (\S+)$", page, re.MULTILINE)
    wanted = [f'{key}="{value}"' for key, value in labels.items()]
    return sum(float(value) for own, value in samples if all(w in own for w in wanted))


_RESERVED = []


def reserve_address():
    """It refuses connections until a server listens there, and nothing gets it by chance."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    _RESERVED.append(holder)
    if len(_RESERVED) > 200:
        _RESERVED.pop(0).close()
    return f"127.0.0.1:{holder.getsockname()[1]}"


class RefusedError(Exception):
    """A `rondo` command failed. Holds its standard error."""


class Server:
    """A rondo-server on loopback. Leaving its `with` block checks that it stops cleanly."""

    def __init__(self, models, *flags, program=(PROGRAMS / "rondo-server",)):
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name) / "log"
        flags = [f"--listen={reserve_address()}", *flags]  # So that another can follow it there.
        # Or a busy machine would have it shed calls, and log slow ones.
        flags = ["--max-queue-seconds=0", "--slow-request-seconds=0", *flags]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*program, f"--models={models}", *FREE_PORTS, *flags], stderr=log
            )
        self.address = wait_until(self._address)
        self.peers = []  # Other addresses that `rondo` may call.
        self._status = 0
        self.metrics_url = re.search(r"metrics on (\S+/metrics)", self.log)[1]
        http = re.search(r"HTTP on (https?://([^/]+))/", self.log)  # With the flag HTTP.
        self.http_url, self.http_address = http.groups() if http else (None, None)

    def _address(self):
        assert self.process.poll() is None, self.log
        found = re.search(r"listening on ([\d.]+:\d+|\[\S+\]:\d+|unix:\S+)", self.log)
        return found and found[1]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.terminate()
        self._folder.cleanup()

    def terminate(self, patience=60):
        self.process.terminate()
        assert self.process.wait(patience) == self._status, self.log

    def kill(self):
        self.process.kill()
        self.wait()

    def wait(self):
        """For a server that ends by itself. Returns its status."""
        self._status = self.process.wait(120)
        return self._status

    def memory(self, field):
        """Bytes, of a field in the process's status."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.search(rf"{field}:\s+(\d+)", status)[1]) << 10

    @contextmanager
    def stopped(self):
        """Meanwhile it answers nothing, though its connections stay open."""
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def rondo(self, *arguments, **options):
        addresses = ",".join([self.address, *self.peers])
        done = run(PROGRAMS / "rondo", *arguments, "--server", addresses, **options)
        if done.returncode != 0:
            raise RefusedError(done.stderr)
        return done

    def bench(self, model, *load):
        """Every message is sent, however slow the machine is."""
        return self.rondo("bench", model, *load, "--grace-seconds=100").stdout

    def models(self):
        listed = json.loads(self.rondo("models", "--json").stdout)["models"]
        return {model["name"]: model for model in listed}

    def call(self, method, model, inputs, *flags, **options):
        import torch
        from safetensors.torch import load_file, save_file

        with tempfile.TemporaryDirectory() as folder:
            sent, received = f"{folder}/in", f"{folder}/out"
            save_file({name: torch.as_tensor(t).contiguous() for name, t in inputs.items()}, sent)
            files = "-i", sent, "-o", received
            self.summary = self.rondo(method, model, *files, *flags, **options).stderr
            return {name: tensor.clone() for name, tensor in load_file(received).items()}

    def metrics_page(self):
        return fetch(self.metrics_url)

    def metric(self, name, **labels):
        return sum_samples(self.metrics_page(), name, **labels)
