"""What programs and files of a release rely on. Nothing in released/ may change or go."""

import shutil
from pathlib import Path

import pytest
import torch
from deployment import in_source_tree
from harness import Server, assert_close
from pipelines import assert_near, save_pipeline
from released_names import all_names
from safetensors.torch import load_file

import rondo

RELEASED = Path(__file__).parent / "released"


@in_source_tree
def test_every_released_name_is_still_there_and_every_new_one_is_listed(tool):
    tool("yq")
    released, present = set((RELEASED / "names.txt").read_text().splitlines()), all_names()
    assert released - present == set(), "programs depend on these"
    assert present - released == set(), "add these to names.txt"


@pytest.fixture(
    scope="module",
    params=sorted(RELEASED.glob("*.*.*")),
    ids=lambda path: path.name,
)
def stored(request, device, tmp_path_factory):
    """A client of what that release stored, its folder, and what that release went on to give."""
    folder = shutil.copytree(request.param, tmp_path_factory.mktemp("stored"), dirs_exist_ok=True)
    flags = [f"--devices={device}", "--allow-training", f"--checkpoints={folder}/checkpoints"]
    with Server(folder / "models", *flags) as server, rondo.Client(server.address) as client:
        yield client, folder, load_file(folder / "expected.safetensors")


@pytest.mark.parametrize("model", ["words", "projected", "imported", "graph"])
def test_a_stored_model_is_served_and_its_snapshot_goes_on(stored, model):
    client, folder, expected = stored
    x, y = expected[f"{model}.x"], expected[f"{model}.y"]
    assert_close({"y": client.forward(model, x.unsqueeze(1)).y[:, 0]}, {"y": y})
    snapshot = rondo.Snapshot.FromString((folder / f"snapshots/{model}.binpb").read_bytes())
    with client.stream(model) as stream:
        stream.import_(1, snapshot)
        assert stream.export(1) == snapshot
        assert_close({"y": stream.feed(1, x[snapshot.position :])}, {"y": y[snapshot.position :]})


@pytest.mark.parametrize("kind", ["sgd", "adamw"])
def test_a_stored_checkpoint_goes_on(stored, kind):
    client, _, expected = stored
    with client.resume_trainer("words", kind) as trainer:
        assert (trainer.steps, trainer.info.frozen) == (2, ["out.bias"])
        x = expected["words.x"].unsqueeze(1)
        trainer.step(x[:-1], x[1:], loss="cross_entropy", carry_state=True)
        got = {f"{kind}.{name}": torch.from_numpy(own) for name, own in trainer.weights().items()}
    assert_close(got, {name: own for name, own in expected.items() if name.startswith(kind)})


def test_a_stored_snapshot_from_within_a_frame_goes_on(device):
    """It has format 2. Each frame of 8 gives its values, plus the sum of all so far."""
    snapshot = rondo.Snapshot.FromString((RELEASED / "frames/snapshot.binpb").read_bytes())
    assert (snapshot.format, snapshot.position) == (2, 11)
    x = torch.arange(24.0)
    frames = x.reshape(3, 8)
    with (
        Server(RELEASED / "frames/models", f"--devices={device}") as server,
        rondo.Client(server.address) as client,
        client.stream("sums") as stream,
    ):
        stream.import_(1, snapshot)
        assert stream.export(1) == snapshot
        assert torch.equal(stream.feed(1, x[11:]), (frames + frames.sum(1, True).cumsum(0))[1:])


@pytest.mark.parametrize("changed", [False, True])
def test_a_stored_snapshot_of_a_pipeline_goes_on(tmp_path, device, changed):
    """It has format 3: a rate of its own, samples that wait, and a native and a graph member."""
    folder = shutil.copytree(RELEASED / "pipeline", tmp_path, dirs_exist_ok=True)
    if changed:  # The snapshot alone then says what the pipeline was.
        save_pipeline(folder / "models", "voice", [{"model": "level"}])
    snapshot = rondo.Snapshot.FromString((folder / "snapshot.binpb").read_bytes())
    expected = load_file(folder / "expected.safetensors")
    assert snapshot.format == 3
    with (
        Server(folder / "models", f"--devices={device}") as server,
        rondo.Client(server.address) as client,
        client.sequence("voice", snapshot=snapshot) as sequence,
    ):
        assert sequence.export() == snapshot
        got = sequence.close(expected.pop("audio"))
    assert got.keys() == expected.keys()
    for name, tensor in expected.items():
        assert_near(got[name], tensor)
