"""The container image. `./dev image-test` builds it, and names its archive in RONDO_IMAGE."""

import json
import os
import re
import shlex
from pathlib import Path

import pytest
import torch
from deployment import PODMAN, output
from harness import Server, assert_close, fetch, save_model
from safetensors.torch import load_file, save_file

pytestmark = pytest.mark.skipif("RONDO_IMAGE" not in os.environ, reason="./dev image-test runs it")

# The host's network is the empty namespace that the test runs in.
RUN = [PODMAN, "run", "--rm", "--pull=never", "--network=host", "--cap-drop=all"]
RUN += ["--read-only", "--read-only-tmpfs=false", "--ulimit=nofile=4096", "--ulimit=nproc=4096"]


@pytest.fixture(scope="module")
def image():
    loaded = output(PODMAN, "load", "--input", os.environ["RONDO_IMAGE"])
    return re.search(r"rondo:\S+", loaded)[0]


@pytest.fixture(scope="module")
def labels(image):
    return json.loads(output(PODMAN, "inspect", image))[0]["Labels"]


@pytest.fixture(scope="module")
def files(image):
    return Path(output(PODMAN, "image", "mount", image).strip())


def test_a_read_only_container_answers_forward_without_root(image, labels, tmp_path):
    gru, x = torch.nn.GRU(3, 5).requires_grad_(False), torch.randn(4, 2, 3)
    save_model(tmp_path, "gru", gru)
    save_file({"x": x}, tmp_path / "in")
    for path in (tmp_path, *tmp_path.iterdir()):
        path.chmod(0o777)  # For the image's own user.
    program = [*RUN, "--name=server", f"--volume={tmp_path}:/models:ro", image]
    with Server("/models", program=program) as server:
        output(
            *(*RUN, f"--volume={tmp_path}:/io", "--entrypoint=rondo", image, "forward", "gru"),
            *("-i", "/io/in", "-o", "/io/out", "--server", server.address),
        )
        assert server.metric("rondo_build_info", variant=labels["rondo.variant"]) == 1
        process = output(PODMAN, "inspect", "--format={{.State.Pid}}", "server").strip()
        assert "Uid:\t65532\t65532" in Path(f"/proc/{process}/status").read_text()
    assert_close(load_file(tmp_path / "out"), dict(zip(("y", "hn"), gru(x), strict=True)))


def test_the_images_own_addresses_take_ipv4_and_ipv6(image, tmp_path):
    save_model(tmp_path, "gru", torch.nn.GRU(3, 5))
    for path in (tmp_path, *tmp_path.iterdir()):
        path.chmod(0o777)
    flags = ["--http-listen=[::]:8000"]
    # The script drops the harness's own flags, which would hide the image's.
    script = (
        f"exec {shlex.join(map(str, [*RUN, f'--volume={tmp_path}:/models:ro', image, *flags]))}"
    )
    with Server("/models", program=["sh", "-c", script]):
        for host in ("127.0.0.1", "[::1]"):
            assert "gru" in output(
                *RUN, "--entrypoint=rondo", image, "models", f"--server={host}:50051"
            )
            assert "rondo_build_info" in fetch(f"http://{host}:9464/metrics")
            assert "gru" in fetch(f"http://{host}:8000/v2/models/gru")


def test_the_tag_the_labels_and_the_server_agree(image, labels):
    version, variant = labels["org.opencontainers.image.version"], labels["rondo.variant"]
    assert output(*RUN, image, "--version") == f"rondo-server {version} ({variant})\n"
    assert re.fullmatch(rf"rondo:{version}-{variant}(-cudnn\d+)?", image)


def test_every_library_loads(image, files):
    """CUDA's are loaded on first use, so that a machine without a GPU would never try them."""
    libraries = [f"/opt/rondo/lib/{path.name}" for path in (files / "opt/rondo/lib").iterdir()]
    settings = [f"--env=LD_PRELOAD={':'.join(libraries)}", "--env=LD_TRACE_LOADED_OBJECTS=1"]
    trace = output(*RUN, *settings, image)
    assert "not found" not in trace
    assert all(Path(library).name in trace for library in libraries)


def test_the_bill_of_materials_has_every_library_and_its_licence(files):
    share = files / "opt/rondo/share"
    own, *packages = json.loads((share / "sbom.spdx.json").read_text())["packages"]
    listed = {name for package in packages for name in package["comment"].split()}
    present = {path.name for path in files.rglob("lib*.so*")}
    assert {"libc.so.6", "libstdc++.so.6"} <= present <= listed
    assert "libgomp" in [package["name"] for package in packages]  # Another package links to it.
    for package in (own, *packages):
        assert any((share / "licenses" / package["name"]).iterdir()), package["name"]


def test_the_cpu_image_is_under_100_mb(labels):
    if labels["rondo.variant"] != "cpu":
        pytest.skip("not the cpu image")
    assert Path(os.environ["RONDO_IMAGE"]).stat().st_size < 100e6
