"""./dev fetches micromamba where the machine has none. A local server stands in for the release."""

import hashlib
import os
import shutil
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
from harness import ROOT, run

pytestmark = pytest.mark.skipif(not (ROOT / "dev").exists(), reason="not in the source tree")

MICROMAMBA = b'#!/bin/sh\necho "mock micromamba: $*" >&2\nexit 1\n'


@pytest.fixture
def build_with_checksum(tmp_path):
    (tmp_path / "micromamba-linux-64").write_bytes(MICROMAMBA)
    (tmp_path / "path").mkdir()
    tools = "bash chmod curl cut dirname flock git grep mkdir mktemp mv rm sed sha256sum uname uniq"
    for tool in tools.split():
        (tmp_path / "path" / tool).symlink_to(shutil.which(tool, path=os.defpath))
    release = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path))
    threading.Thread(target=release.serve_forever).start()

    def build(checksum):
        (tmp_path / "micromamba-linux-64.sha256").write_text(checksum + "\n")
        url = f"http://127.0.0.1:{release.server_port}"
        env = {"PATH": tmp_path / "path", "HOME": tmp_path, "RONDO_MICROMAMBA_RELEASE": url}
        return run(ROOT / "dev", "build", env=env).stderr

    yield build
    release.shutdown()
    release.server_close()


def test_micromamba_is_fetched_and_used(build_with_checksum):
    output = build_with_checksum(hashlib.sha256(MICROMAMBA).hexdigest())
    assert "no NVIDIA driver here, so the variant is cpu" in output
    assert "mock micromamba: create" in output


def test_a_download_that_fails_its_checksum_is_not_run(build_with_checksum, tmp_path):
    assert "does not match its published checksum" in build_with_checksum("0" * 64)
    assert not list((tmp_path / ".cache/rondo/bin").iterdir())


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("image cuda13.4", "cuda13.4 is off: its nvcc and cuBLAS could not be installed"),
        ("test --variant cuda9", 'unknown variant "cuda9"; there are cpu cuda12.8'),
        ("build --variant cuda --archs sm_80", '--archs is "sm_80"'),
        ("push cpu localhost/rondo v0.0.0", '"v0.0.0" is neither main nor v'),
        ("build --platform arm", '--platform is "arm"; it takes linux-x86_64 or linux-aarch64'),
        ("build --platform linux-aarch64 --variant cuda", "only the cpu variant builds for"),
        ("build --platform linux-aarch64", "the server needs gRPC"),
        ("push cpu localhost/rondo main --platform linux-aarch64", "push does not work for"),
        ("push cpu rondo main", "push takes a variant, a repository"),
    ],
)
def test_what_cannot_be_done_is_refused_with_its_reason(arguments, cause):
    done = run(ROOT / "dev", *arguments.split())
    assert done.returncode == 1
    assert cause in done.stderr
