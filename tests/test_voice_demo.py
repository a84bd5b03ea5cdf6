"""`./dev demo voice`. A server on loopback stands in for the makers' files."""

import json
import re
import runpy
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from harness import PROGRAMS, ROOT, fetch, run, wait_until


@pytest.fixture
def mirror():
    """Has `files` by their last names, and lists the paths that were `asked` for."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.asked.append(self.path)
            content = server.files.get(self.path.rsplit("/")[-1])
            self.send_response(200 if content else 404)
            self.end_headers()
            self.wfile.write(content or b"")

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.asked = {}, []
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def command(mirror, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    flags = [f"--programs={PROGRAMS}", f"--work={tmp_path / 'work'}", "--port=0"]
    flags += [f"--mirror=http://127.0.0.1:{mirror.server_port}"]
    return [sys.executable, ROOT / "examples/voice/voice_demo.py", *flags]


@contextmanager
def running(command, log):
    """Yields its output so far. It then has to stop cleanly, and take its server with it."""
    with log.open("w") as sink, subprocess.Popen(command, stdout=sink, stderr=sink) as demo:
        try:
            wait_until(lambda: "Ctrl-C" in log.read_text() or demo.poll() is not None)
            assert demo.poll() is None, log.read_text()
            yield log.read_text()
        finally:
            demo.terminate()
    assert demo.returncode == 0, log.read_text()


def test_it_fetches_what_a_folder_lacks_cleans_speech_and_serves(command, mirror, data, tmp_path):
    mirror.files["jfk.wav"] = (data / "jfk.wav").read_bytes()
    with running([*command, "--from", data / "corpus"], tmp_path / "log") as output:
        url = re.search(r"speak at (\S+)", output)[1].rstrip("/")
        assert "<title>Rondo</title>" in fetch(f"{url}/")
        models = json.loads(fetch(f"{url}/v1/models"))["models"]
    assert {own["name"] for own in models if "pipeline" in own} == {"denoise", "voice"}
    assert mirror.asked == ["/ggml-org/whisper.cpp/v1.7.5/samples/jfk.wav"]
    before, after = map(float, re.findall(r"([\d.]+) dB", output))
    assert after > before + 5
    found = [tuple(map(float, own)) for own in re.findall(r"([\d.]+) s to +([\d.]+) s", output)]
    # "Americans", a pause, "ask", a pause, "country", a pause, "do".
    for seconds, speaks in zip(
        (1.5, 2.8, 3.5, 4.9, 6.2, 7.9, 9.3), [True, False] * 4, strict=False
    ):
        assert any(began < seconds < ended for began, ended in found) == speaks, seconds


def test_the_pins_are_those_of_the_corpus(data):
    pins = runpy.run_path(ROOT / "examples/voice/public_files.py")
    corpus = json.loads((data / "corpus.json").read_text())
    for name, pin in (("gtcrn", pins["GTCRN"]), ("silero_v6", pins["SILERO"])):
        assert pin.path == re.sub("[@:]", "/", corpus[name]["source"].removeprefix("github:"))


@pytest.mark.parametrize(
    ("content", "cause"), [(b"other", "is not the expected file"), (None, "with --from")]
)
def test_a_wrong_or_missing_download_is_not_kept(command, mirror, tmp_path, content, cause):
    mirror.files["gtcrn_simple.onnx"] = content
    done = run(*command)
    assert done.returncode == 1
    assert cause in done.stderr
    assert not list(tmp_path.rglob("*.onnx"))
