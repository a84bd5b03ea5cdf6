"""Advice on drivers and GPUs that do not fit the build. A mock libcuda.so.1 plays the driver."""

import pytest
from harness import FREE_PORTS, PROGRAMS, Server, run


@pytest.fixture(scope="module")
def mock_driver(mock):
    return mock("libcuda", "libcuda.so.1").parent


@pytest.fixture
def machine(mock_driver, monkeypatch):
    def have(cuda, *capabilities):
        monkeypatch.setenv("LD_LIBRARY_PATH", str(mock_driver))
        monkeypatch.setenv("MOCK_CUDA_VERSION", str(cuda))
        monkeypatch.setenv("MOCK_GPUS", str(len(capabilities)))
        for ordinal, capability in enumerate(capabilities):
            monkeypatch.setenv(f"MOCK_GPU_{ordinal}", str(capability))

    return have


def build():
    _, version, variant = run(PROGRAMS / "rondo-server", "--version").stdout.split()
    return version, variant.strip("()")


@pytest.mark.parametrize(
    ("cuda", "capabilities", "suffix"),
    [
        (13000, [90], "cuda13.0-cudnn9"),
        (13020, [89], "cuda13.0-cudnn9"),
        (12020, [90], "cuda12.9-cudnn9"),
        (12080, [75], "cuda12.9-cudnn9"),
        (13000, [70], "cpu"),
        (13000, [61, 86], "cuda13.0-cudnn9"),
        (13000, [61], "cpu"),
        (11080, [80], "cpu"),
    ],
)
def test_doctor_names_the_image_for_the_machine(server, machine, cuda, capabilities, suffix):
    machine(cuda, *capabilities)
    report = server.rondo("doctor").stdout
    assert f"fits this machine, as the image rondo:{build()[0]}-{suffix}\n" in report


@pytest.mark.parametrize(
    ("variants", "cuda", "capability", "cause", "suffix"),
    [
        (
            "cuda13",
            12040,
            90,
            "runs CUDA up to 12.4, and the {} variant needs driver 580",
            "cuda12",
        ),
        ("cuda12", 11080, 90, "runs CUDA up to 11.8, and the {} variant needs driver 525", "cpu"),
        ("cuda", 13000, 61, "this {} build has no machine code for Mock GPU", "cpu"),
    ],
)
def test_a_server_that_does_not_fit_names_the_image_to_use(
    machine, small_models, variants, cuda, capability, cause, suffix
):
    version, variant = build()
    if not variant.startswith(variants):
        pytest.skip(f"not a {variants} variant")
    machine(cuda, capability)
    done = run(PROGRAMS / "rondo-server", "--models", small_models, *FREE_PORTS, "--devices=cuda")
    assert done.returncode == 1
    with Server(small_models) as server:
        assert server.models()["lstm"]["placements"][0]["device"] == "cpu"
        for log in (done.stderr, server.log):
            assert cause.format(variant) in log
            assert f"use the image rondo:{version}-{suffix}" in log
