"""Traces from OpenTelemetry's own SDK, in a real collector. `./dev tracing-test` runs it.

otel-tui is the OpenTelemetry Collector with an exporter that draws in a terminal.
"""

import fcntl
import os
import pty
import re
import select
import socket
import subprocess
import sys
import termios

import pytest
from harness import ROOT, Server, reserve_address, run, wait_until

pyte = pytest.importorskip("pyte", reason="./dev tracing-test runs it")
pytest.importorskip("opentelemetry.sdk", reason="./dev tracing-test runs it")

ROWS, COLUMNS = 60, 240
PARTS = ["wait", "batch", "reply"]
EXAMPLE = re.search(r"```python\n(.*?)```", (ROOT / "docs/tracing.md").read_text(), re.DOTALL)[1]
LIVE = """
import asyncio

async def main():
    async with rondo.AsyncClient() as client, client.sequence("gestures") as sequence:
        with trace.get_tracer("app").start_as_current_span("recognize"):
            for _ in range(2):
                await sequence.feed(np.zeros((5, 3), np.float32))

asyncio.run(main())
"""


class Viewer:
    def __init__(self):
        self.address, http = reserve_address(), reserve_address()
        host, port = self.address.split(":")
        self._terminal, own = pty.openpty()
        termios.tcsetwinsize(own, (ROWS, COLUMNS))
        self._screen = pyte.Screen(COLUMNS, ROWS)
        self._stream = pyte.ByteStream(self._screen)
        flags = [f"--host={host}", f"--grpc={port}", f"--http={http.split(':')[1]}"]
        self.process = subprocess.Popen(
            ["otel-tui", *flags, "--disable-internal-metrics"],
            stdin=own,
            stdout=own,
            stderr=own,
            env=os.environ | {"TERM": "xterm"},
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )

    def listens(self):
        host, port = self.address.split(":")
        with socket.socket() as probe:
            return probe.connect_ex((host, int(port))) == 0

    def find(self, pattern):
        while select.select([self._terminal], [], [], 0)[0]:
            self._stream.feed(os.read(self._terminal, 1 << 16))
        return re.findall(pattern, "\n".join(self._screen.display), re.MULTILINE)

    def open_trace(self, services):
        """The only trace, as each span's depth and the beginning of its name."""
        wait_until(lambda: all(self.find(rf"^║ +{name} ") for name in services))
        os.write(self._terminal, b"\r")
        wait_until(lambda: self.find("Widen span name"))
        return [(len(lead), name) for lead, name in self.find(r"^││( *└?)[▼ ]([a-z][\w./]{,26})")]


@pytest.fixture
def viewer():
    running = Viewer()
    try:
        wait_until(lambda: running.find("Service Name") and running.listens())
        yield running
    finally:
        running.process.kill()
        running.process.wait()


@pytest.mark.parametrize(
    ("program", "methods"),
    [(EXAMPLE, ["Forward"]), (EXAMPLE.split("with rondo")[0] + LIVE, ["Stream"] * 2)],
    ids=["the example", "a sequence under asyncio"],
)
def test_a_trace_from_the_python_client_shows_the_servers_spans(viewer, program, methods):
    endpoint = f"http://{viewer.address}"
    flags = ["--devices=cpu", "--allow-shared-memory", f"--otlp-endpoint={endpoint}"]
    with Server(ROOT / "examples/gestures/models", *flags, "--trace-ratio=0") as server:
        settings = {
            "RONDO_SERVER": server.address,
            "PYTHONPATH": str(ROOT / "client/python"),
            "OTEL_EXPORTER_OTLP_ENDPOINT": endpoint,
            "OTEL_SERVICE_NAME": "app",
        }
        done = run(sys.executable, "-c", program, env=os.environ | settings)
        assert done.returncode == 0, done.stderr
        spans = len(methods) * (1 + len(PARTS))
        wait_until(lambda: server.metric("rondo_spans_total", result="exported") == spans)
    want = [(0, "recognize")]
    for method in methods:
        want += [(1, f"rondo.v1.RondoService/{method}"[:27]), *((2, part) for part in PARTS)]
    assert viewer.open_trace(["app", "rondo"]) == want
