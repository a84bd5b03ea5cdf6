"""What release 0.1.0 listed and replied for real models, as released_data.py recorded it."""

import io
import json
import os
import shutil
import subprocess
import sys
import tarfile

import numpy as np
import pytest
from harness import BOUNDS, ROOT, Server
from released_data import TESTS, gather, read_records

RECORDS = TESTS / "released/0.1.0/real_models.jsonl"
RECORDED = read_records(RECORDS)
RELEASE_COMMIT = "17ce3edb12a0f8f8b276bea87fb95aa812ef2933"


@pytest.fixture(scope="module")
def served(data, device, tmp_path_factory):
    gather(data, folder := tmp_path_factory.mktemp("models"), RECORDED)
    with Server(folder, f"--devices={device}") as server:
        yield server


def released_client(folder):
    command = ["git", "-C", ROOT, "archive", f"{RELEASE_COMMIT}:client/python"]
    done = shutil.which("git") and subprocess.run(command, capture_output=True)
    if not done or done.returncode != 0:
        pytest.skip("the released client comes from git's history, which is not here")
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="module", params=["present_client", "released_client"])
def replayed(request, served, tmp_path_factory):
    """The two clients have the same names, so each gets a process."""
    folder = tmp_path_factory.mktemp("replay")
    present = request.param == "present_client"
    client = ROOT / "client/python" if present else released_client(folder)
    subprocess.run(
        [sys.executable, TESTS / "released_data.py", "replay", served.address, RECORDS, "found"],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(client)},
        check=True,
        timeout=400,
    )
    return json.loads((folder / "found").read_text())


def assert_listed_alike(got, want):
    """Where the release left an output's size open, a later one may know it."""
    for (_, _, shape), (_, _, known) in zip(want["outputs"], got["outputs"], strict=True):
        assert len(shape) == len(known)
        assert all(size in (-1, own) for size, own in zip(shape, known, strict=True))
    assert [port[:2] for port in got["outputs"]] == [port[:2] for port in want["outputs"]]
    # A well-known file that had no y has one now, without its states.
    new_y = {"output_size"} if got.get("streamable") and not want.get("streamable") else set()
    for field in want.keys() - {"outputs", "gradients"} - new_y:
        assert got.get(field) == want[field], field
    assert set(got["gradients"]) >= set(want["gradients"])


@pytest.mark.parametrize("name", RECORDED)
def test_a_real_model_keeps_its_hash_its_snapshot_and_its_replies(replayed, name):
    got, want = replayed[name], RECORDED[name]
    if "refused" in want["listed"]:
        assert "refused" in got["listed"]
        return
    assert not got["failure"]
    if not want["listed"]["outputs"]:  # Its one output is its state, which may also be a result.
        got["listed"]["outputs"], got["replies"] = [], {}
    assert_listed_alike(got["listed"], want["listed"])
    assert got["replies"].keys() == want["replies"].keys()
    for reply, (*layout, values) in want["replies"].items():
        *own_layout, own = got["replies"][reply]
        assert own_layout == layout, reply
        error = np.linalg.norm(np.subtract(own, values))
        assert error <= 2 * BOUNDS["f32"][0] * np.linalg.norm(values), reply  # Both sides round.
