"""The Python package as a user gets it: outside the checkout, with no Bazel, protoc or PyTorch."""

import os
import shutil
import subprocess
import sys

import pytest
from harness import ROOT, Server, run

PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
OFFLINE = ["--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir"]

USER = """
import sys

sys.modules["torch"] = None
import numpy as np
import rondo

client = rondo.Client(sys.argv[1])
x = np.random.default_rng(0).normal(size=(10, 1, 3))
y = client.forward("lstm", x).y
dx = client.backward("lstm", x, dy=np.ones_like(y)).gradients["dx"]
up, down = (client.forward("lstm", x + step).y.sum() for step in (0.01, -0.01))
np.testing.assert_allclose(dx.sum(), (up - down) / 0.02, rtol=1e-2)
with client.stream("lstm") as stream:
    stream.open(1)
    early = stream.feed(1, x[:5, 0])
    input(rondo.__file__ + "\\n")
    np.testing.assert_allclose([*early, *stream.feed(1, x[5:, 0])], y[:, 0], atol=1e-6)
    print(stream.resumptions, "resumption")
"""


def succeed(*command, **options):
    done = run(*command, **options)
    assert done.returncode == 0, done.stderr


def sources_in(package):
    files = package.rglob("*")
    return {file.relative_to(package) for file in files if file.suffix in (".py", ".pyi", ".typed")}


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_installed_client_runs_and_survives_a_killed_server(
    small_models, tmp_path, tool, source
):
    repository, site = tmp_path / "repository", tmp_path / "site"
    litter = shutil.ignore_patterns("build", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT / "client/python", repository / "client/python", ignore=litter)
    if source == "wheel":
        succeed(*PIP, "wheel", *OFFLINE, "--wheel-dir", tmp_path, repository / "client/python")
        (requirement,) = tmp_path.glob("rondo-*-py3-none-any.whl")
    else:
        git = [tool("git"), "-c", "user.name=test", "-c", "user.email=test@localhost"]
        for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Add"]):
            succeed(*git, *command, cwd=repository)
        requirement = f"git+{repository.as_uri()}#subdirectory=client/python"
    succeed(*PIP, "install", *OFFLINE, "--target", site, requirement)
    assert sources_in(site / "rondo") == sources_in(ROOT / "client/python/rondo")

    # The wheel runs on the oldest versions that it admits, where `./dev test` has installed them.
    oldest = source == "wheel" and os.environ.get("RONDO_OLDEST_PYTHON")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": tmp_path}
    with (
        Server(small_models, "--devices=cpu") as first,
        subprocess.Popen(
            [oldest or sys.executable, "-c", USER, first.address],
            env=os.environ | {"PYTHONPATH": str(site)},
            **pipes,
        ) as user,
    ):
        assert user.stdout.readline() == f"{site}/rondo/__init__.py\n"
        first.kill()
        with Server(small_models, "--devices=cpu", f"--listen={first.address}"):
            assert user.communicate("\n", timeout=120)[0] == "1 resumption\n"
    assert user.returncode == 0
