import os
import shutil
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from deployment import background
from harness import PROGRAMS, ROOT, Server, run, save_model
from playback import Playback


def skip_unless_required(variable, reason):
    if os.environ.get(variable):
        pytest.fail(reason)
    pytest.skip(reason)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        given = item.callspec.params if hasattr(item, "callspec") else {}
        if "gpu" in item.fixturenames or given.get("device") == "cuda":
            item.add_marker("gpu")
        if PROGRAMS.name == "sanitized" and item.get_closest_marker("little_memory"):
            item.add_marker(pytest.mark.skip("AddressSanitizer takes too much memory"))


@pytest.fixture(scope="module", autouse=True)
def _seed_module():
    """For its fixtures, which would otherwise depend on how much the test before has drawn."""
    torch.manual_seed(1000)
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def data():
    """Real models, with inputs and expected results."""
    folder = Path(os.environ.get("RONDO_TEST_DATA", "unset"))
    if not (folder / "cases").is_dir():
        skip_unless_required("RONDO_REQUIRE_DATA", f"no real models in RONDO_TEST_DATA ({folder})")
    return folder


@pytest.fixture(scope="session")
def has_gpu():
    report = run(PROGRAMS / "rondo", "doctor", "--timeout=0.001").stdout
    return "(cpu)" not in report and "variant: cuda" in report


@pytest.fixture(scope="session")
def gpu(has_gpu):
    if not has_gpu:
        skip_unless_required("RONDO_REQUIRE_GPU", "no GPU, or not a CUDA variant")


@pytest.fixture(scope="session", params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda":
        request.getfixturevalue("gpu")
    return request.param


@pytest.fixture(scope="session")
def small_models(tmp_path_factory):
    """`lstm` has 2 layers, 3 inputs and 5 units. `words` is a GRU behind 10 token ids."""
    folder = tmp_path_factory.mktemp("models")
    torch.manual_seed(100)  # No test makes the same weights by chance.
    save_model(folder, "lstm", torch.nn.LSTM(3, 5, 2))
    words = torch.nn.ModuleDict({"emb": torch.nn.Embedding(10, 3), "gru": torch.nn.GRU(3, 5)})
    save_model(folder, "words", words, {"before": [{"embedding": "emb"}]})
    return folder


@pytest.fixture(scope="module")
def server(small_models):
    with Server(small_models, "--devices=cpu") as running:
        yield running


@pytest.fixture(scope="session")
def mock(tmp_path_factory):
    """Builds a library from tests/mocks, in a folder of its own."""
    if "RONDO_CXX" not in os.environ:
        pytest.skip("./dev test names the compiler for the mocks")

    def build(name, file="mock.so"):
        source, library = ROOT / f"tests/mocks/{name}.cc", tmp_path_factory.mktemp(name) / file
        run(os.environ["RONDO_CXX"], "-shared", "-fPIC", source, "-o", library, check=True)
        return library

    return build


@pytest.fixture(scope="session")
def clock(request):
    bundled = PROGRAMS / "clock.so"
    return bundled if bundled.exists() else request.getfixturevalue("mock")("clock")


@pytest.fixture
def play(clock):
    """Starts a Playback."""
    with ExitStack() as stack:
        yield lambda *call, messages: stack.enter_context(Playback(clock, *call, messages=messages))


@pytest.fixture(scope="session")
def quiet_stream(small_models, tmp_path_factory):
    """The process of a stream that pauses for four of its client's keepalive pings."""
    folder = tmp_path_factory.mktemp("quiet")
    (folder / "in.csv").write_text("1,1,1\n" * 2)
    command = ["stream", "lstm", "-i", "in.csv", "-o", "out.csv", "--interval-ms=42000"]
    with Server(small_models, "--devices=cpu") as own:
        command += ["--server", own.address]
        with background(PROGRAMS / "rondo", *command, cwd=folder, stderr=subprocess.PIPE) as stream:
            yield stream


@pytest.fixture(scope="session", autouse=True)
def _pause_beside_other_tests(request):
    if any("quiet_stream" in item.fixturenames for item in request.session.items):
        request.getfixturevalue("quiet_stream")


@pytest.fixture
def socket_path():
    with tempfile.TemporaryDirectory() as folder:  # pytest's own can be too long for a socket.
        yield Path(folder) / "grpc.sock"


@pytest.fixture
def tool():
    """Finds a program that CI has, and that another machine may lack."""
    return lambda name: shutil.which(name) or pytest.skip(f"no {name} here")
