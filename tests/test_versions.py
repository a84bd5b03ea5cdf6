"""Which version of a model answers: by Triton's policy, and for a sequence that resumes."""

import json
import shutil

import pytest
import torch
import tritonclient.grpc as triton
from grpc import StatusCode
from harness import RefusedError, Server, assert_close, save_model, wait_until
from inference import assert_same, infer
from torch import nn
from tritonclient.utils import InferenceServerException

import rondo

X = torch.linspace(-1, 1, 18).reshape(6, 1, 3)
TRITON_CONFIG = """
name: "m"  # All but the policy is passed over.
platform: "onnxruntime_onnx"
input [ { name: "x" data_type: TYPE_FP32 dims: [ -1, 3 ] reshape: { shape: [ ] } } ]
output  # Of the model.
[ { name: "y" dims: [ -1 ] }, { name: "version_policy" } ]
sequence_batching { control_input [ { control [ { fp32_false_true: [ 0, 1.0f ] } ] } ] }
instance_group [ ]
parameters { key: "a" value: { string_value: "version_policy: { all {} }" } }
# version_policy: { all {} }
"""


def save_versions(folder, *names, **options):
    """Returns what each makes of X."""
    wanted = {}
    for name in names:
        gru = nn.GRU(3, 5, **options).requires_grad_(False)
        (folder / f"m/{name}").mkdir(parents=True)
        save_model(folder / f"m/{name}", "model", gru)
        wanted[name] = gru(X)[0]
    return wanted


def with_last(activation):
    return json.dumps({"after": [{"activation": activation}]})


def set_policy(folder, policy):
    (folder / "m/config.pbtxt").write_text(f"{TRITON_CONFIG}version_policy: {{ {policy} }}\n")


def assert_equal(got, want):
    assert_close({"y": got}, {"y": want})


def serve(folder, *flags):
    return Server(folder, "--devices=cpu", "--poll-seconds=0", *flags)


@pytest.mark.parametrize(
    ("policy", "served"),
    [
        ("specific { versions: 1 }", [1]),
        ("specific: { versions: [2, 1, 7] }", [1, 2]),
        ("latest { num_versions: 2 }", [2, 3]),
        ("all {}", [1, 2, 3]),
    ],
)
def test_tritons_policy_chooses_the_versions_that_answer(tmp_path, policy, served):
    wanted = save_versions(tmp_path, 1, 2, 3)
    set_policy(tmp_path, policy)
    with serve(tmp_path) as server, triton.InferenceServerClient(server.address) as client:
        assert_equal(server.call("forward", "m", {"x": X})["y"], wanted[served[-1]])
        assert client.get_model_metadata("m").versions == [str(one) for one in served]
        for version, y in wanted.items():
            named = {"model_version": str(version)}
            assert client.is_model_ready("m", **named) == (version in served)
            if version not in served:
                with pytest.raises(InferenceServerException, match="is not served here"):
                    infer(server, "m", {"x": X.numpy()}, **named)
                continue
            assert_same(infer(server, "m", {"x": X.numpy()}, **named)["y"], y.numpy())
            infer(server, "m", {"x": X[:2].numpy()}, sequence_id=1, sequence_start=True, **named)
            assert_same(infer(server, "m", {"x": X[2:].numpy()}, sequence_id=1)["y"], y[2:].numpy())


def test_a_pin_rolls_a_running_server_back_and_a_bad_one_changes_nothing(tmp_path):
    wanted = save_versions(tmp_path, 1, 2)
    with serve(tmp_path) as server:
        set_policy(tmp_path, "specific { versions: [1] }")
        server.rondo("reload")
        assert_equal(server.call("forward", "m", {"x": X})["y"], wanted[1])
        set_policy(tmp_path, "specific { versions: [")
        with pytest.raises(RefusedError, match="does not parse"):
            server.rondo("reload")
        assert_equal(server.call("forward", "m", {"x": X})["y"], wanted[1])
        (tmp_path / "m/config.pbtxt").write_text(TRITON_CONFIG)
        server.rondo("reload")
        assert_equal(server.call("forward", "m", {"x": X})["y"], wanted[2])


def test_a_policy_that_cannot_be_followed_refuses_its_model(tmp_path):
    causes = {
        "version_policy { specific { versions: 5 } }": "asks for version 5",
        "version_policy { specific { versions: 2 } }": "no safetensors file",
        "version_policy { latest {} }": "allows no version",
        "version_policy { specific { version: 1 } }": "line 1",
        "\nversion_polcy { specific { versions: 1 } }": "line 2",
        "versionPolicy { specific { versions: 1 } }": "versionPolicy",
        "input [ { version_policy { all {} }": "does not parse",
    }
    save_versions(tmp_path, 1, 2)
    (tmp_path / "m/2/model.safetensors").write_text("half writ")
    for index, text in enumerate(causes):
        shutil.copytree(tmp_path / "m", tmp_path / f"m{index}")
        (tmp_path / f"m{index}/config.pbtxt").write_text(text)
    with serve(tmp_path) as server:
        listed = server.models()
    for index, cause in enumerate(causes.values()):
        assert cause in listed[f"m{index}"]["refusal"]


def test_a_lone_version_is_served_as_it_was_released_whatever_the_policy(tmp_path):
    want = save_versions(tmp_path, 1)[1]
    set_policy(tmp_path, "specific { versions: [3, 7] }")
    for name in ("flat", "renamed", "padded"):
        shutil.copytree(tmp_path / "m", tmp_path / name)
    (tmp_path / "flat/1/model.safetensors").rename(tmp_path / "flat.safetensors")
    (tmp_path / "renamed/1/model.safetensors").rename(tmp_path / "renamed/1/best.safetensors")
    shutil.copytree(tmp_path / "m/1", tmp_path / "padded/003")
    with serve(tmp_path) as server:
        listed = server.models()
        for name in ("m", "flat"):
            assert_equal(server.call("forward", name, {"x": X})["y"], want)
            assert "asks for version 3, 7" in "".join(listed[name]["notes"])
        with pytest.raises(RefusedError, match="is not served here"):
            server.call("forward", "m/3", {"x": X})
        for name in ("renamed", "padded"):  # 0.1.0 did not serve their version 1.
            assert "asks for version 3, 7" in listed[name]["refusal"]
        want = save_versions(tmp_path, 3)[3]
        for name in ("renamed", "padded"):
            shutil.rmtree(tmp_path / name)
        server.rondo("reload")
        assert_equal(server.call("forward", "m", {"x": X})["y"], want)
        shutil.rmtree(tmp_path / "m/3")
        with pytest.raises(RefusedError, match="does not ask for version 1"):
            server.rondo("reload")
        assert_equal(server.call("forward", "m", {"x": X})["y"], want)


def test_a_folder_with_leading_zeros_is_passed_over_as_triton_does(tmp_path):
    wanted = save_versions(tmp_path, 1, "003")
    with serve(tmp_path) as server:
        assert_equal(server.call("forward", "m", {"x": X})["y"], wanted[1])
        assert "rename it to 3" in server.models()["m"]["notes"][0]
    shutil.rmtree(tmp_path / "m/1")
    (tmp_path / "m/config.pbtxt").write_text(TRITON_CONFIG)
    with serve(tmp_path) as server:  # Alone it is served, as 0.1.0 did.
        assert_equal(server.call("forward", "m", {"x": X})["y"], wanted["003"])


CHANGES = {
    "a newer version": lambda m: None,
    "a pin to the newer": lambda m: set_policy(m.parent, "specific { versions: 2 }"),
    "another number": lambda m: (m / "1").rename(m / "0"),
    "no number": lambda m: (m / "1").rename(m / "old"),
    "another precision": lambda m: (m / "config.json").write_text('{"precision": "bf16"}'),
    "another layer": lambda m: (m / "config.json").write_text(with_last("relu")),
    "a bad config": lambda m: (m / "config.json").write_text("half writ"),
    "one that cannot stream": lambda m: save_versions(m.parent, 3, bidirectional=True),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_sequence_resumes_after_a_restart_wherever_its_version_is_on_disk(tmp_path, change):
    want = save_versions(tmp_path, 1)[1]
    with serve(tmp_path) as first:
        stream = rondo.Client(first.address).stream("m")
        stream.open(1)
        assert_equal(stream.feed(1, X[:2, 0]), want[:2, 0])
        save_versions(tmp_path, 2)
        CHANGES[change](tmp_path / "m")
        first.kill()
    with serve(tmp_path, f"--listen={first.address}"), stream:
        assert_equal(stream.feed(1, X[2:, 0]), want[2:, 0])


def test_a_sequence_resumes_though_a_flat_file_now_clashes_with_its_folder(tmp_path):
    want = save_versions(tmp_path, 1)[1].relu()
    (tmp_path / "m/config.json").write_text(with_last("relu"))
    with serve(tmp_path) as first:
        stream = rondo.Client(first.address).stream("m")
        stream.open(1)
        stream.feed(1, X[:2, 0])
    save_model(tmp_path, "m", nn.GRU(3, 5))
    with serve(tmp_path, f"--listen={first.address}") as second, stream:
        assert "keep one" in second.models()["m"]["refusal"]
        assert_equal(stream.feed(1, X[2:, 0]), want[2:, 0])


@pytest.mark.parametrize("stop", ["kill", "terminate"])
@pytest.mark.parametrize("number", ["1", "5"])
def test_a_sequence_keeps_its_config_through_restarts_and_new_ones_take_the_new(
    tmp_path, stop, number
):
    want = save_versions(tmp_path, 1)[1][:, 0]
    (config := tmp_path / "m/config.json").write_text(with_last("relu"))
    with serve(tmp_path) as first:
        stream = rondo.Client(first.address).stream("m", snapshot_steps=2)
        stream.open(1)
        stream.feed(1, X[:2, 0])
        getattr(first, stop)()
    (tmp_path / "m/1").rename(tmp_path / "m" / number)
    config.write_text(with_last("sigmoid"))
    with serve(tmp_path, f"--listen={first.address}") as second:
        stream.open(2)
        y = stream.feed_many([1, 2], torch.cat([X[2:4, 0], X[:2, 0]]), [2, 2])
        assert_equal(y, torch.cat([want[2:4].relu(), want[:2].sigmoid()]))
        getattr(second, stop)()
    config.unlink()
    with serve(tmp_path, f"--listen={first.address}"), stream:
        assert_equal(stream.feed(1, X[4:, 0]), want[4:].relu())
        assert_equal(stream.feed(2, X[2:, 0]), want[2:].sigmoid())


def test_a_snapshots_config_needs_its_hash_and_crowds_out_no_other_version(tmp_path):
    def under(config):
        changed = rondo.Snapshot()
        changed.CopyFrom(snapshots[1])
        changed.config = config
        return changed

    with serve(tmp_path, "--max-resumed-versions=1") as server:
        snapshots, wanted = snapshots_of(tmp_path, server, [1])
        (tmp_path / "m/config.json").write_text(with_last("relu"))
        later, wanted_later = snapshots_of(tmp_path, server, [2, 3])
        wait_until(lambda: server.models()["m"]["retired"] == [])
        with rondo.Client(server.address).stream("m") as stream:
            for config, cause in (
                (later[2].config, "put that version back"),
                (b"\xff", "put that version back"),
                (b"\x22\x00" * 100_000, "put that version back"),  # So many layers.
                (bytes(5 << 20), "config has 5242880 bytes"),
            ):
                with pytest.raises(rondo.SequenceError, match=cause):
                    stream.import_(1, under(config))
            stream.import_(1, snapshots[1])
            with pytest.raises(rondo.SequenceError, match="--max-resumed-versions"):
                stream.import_(2, under(b"\x0a\x03f32"))  # The same in other words.
            stream.import_(2, later[2])
            assert_equal(stream.feed(1, X[2:, 0]), wanted[1])
            assert_equal(stream.feed(2, X[2:, 0]), wanted_later[2].relu())


@pytest.mark.parametrize(("folder", "number"), [("1", 1), ("old", 0)])
def test_a_snapshot_does_not_choose_its_versions_number(tmp_path, folder, number):
    with serve(tmp_path) as server:
        snapshots, wanted = snapshots_of(tmp_path, server, [1, 2])
    (tmp_path / "m/1").rename(tmp_path / "m" / folder)
    snapshots[1].model_version = 777
    with serve(tmp_path) as server, rondo.Client(server.address).stream("m") as stream:
        stream.import_(1, snapshots[1])
        assert_equal(stream.feed(1, X[2:, 0]), wanted[1])
        assert stream.export(1).model_version == number
        assert server.metric("rondo_version_sequences", version=number) == 1
        assert 'version="777"' not in server.metrics_page()


def test_a_snapshot_without_a_config_outlives_a_new_precision_and_then_gains_its_config(tmp_path):
    with serve(tmp_path) as server:
        snapshots, wanted = snapshots_of(tmp_path, server, [1])
    snapshots[1].ClearField("config")
    (tmp_path / "m/config.json").write_text('{"precision": "bf16"}')
    with serve(tmp_path) as server, rondo.Client(server.address).stream("m") as stream:
        stream.import_(1, snapshots[1])
        assert_equal(stream.feed(1, X[2:, 0]), wanted[1])
        assert stream.export(1).HasField("config")


def test_a_version_past_the_limit_on_files_is_not_reported_as_missing(tmp_path):
    with serve(tmp_path) as server:
        snapshots, _ = snapshots_of(tmp_path, server, [1])
    with (
        serve(tmp_path, "--max-model-bytes=100") as server,
        rondo.Client(server.address).stream("m") as stream,
        pytest.raises(rondo.SequenceError, match="--max-model-bytes"),
    ):
        stream.import_(1, snapshots[1])


def snapshots_of(folder, server, versions):
    """Of a sequence on each new version, after two steps. With what each makes of the rest."""
    snapshots, wanted = {}, {}
    for version in versions:
        wanted[version] = save_versions(folder, version)[version][2:, 0]
        server.rondo("reload")
        with rondo.Client(server.address).stream("m") as stream:
            stream.open(1)
            stream.feed(1, X[:2, 0])
            snapshots[version] = stream.export(1)
    return snapshots, wanted


def test_versions_that_are_loaded_for_sequences_are_bounded_and_go_with_them(tmp_path):
    def retired():
        return sorted(old["version"] for old in server.models()["m"]["retired"])

    with serve(tmp_path, "--max-resumed-versions=2") as server:
        snapshots, wanted = snapshots_of(tmp_path, server, [1, 2, 3, 4])
        wait_until(lambda: retired() == [])
        with rondo.Client(server.address).stream("m") as stream:
            stream.send(imports={1: snapshots[1], 2: snapshots[2], 4: snapshots[4]})
            assert retired() == [1, 2]
            with pytest.raises(rondo.SequenceError, match="--max-resumed-versions") as refused:
                stream.import_(3, snapshots[3])
            assert refused.value.code == StatusCode.RESOURCE_EXHAUSTED
            assert_equal(stream.feed(1, X[2:, 0]), wanted[1])
            stream.close(1)
            wait_until(lambda: retired() == [2])
            stream.import_(3, snapshots[3])
            for version in (2, 3, 4):
                assert_equal(stream.feed(version, X[2:, 0]), wanted[version])
        assert server.models()["m"]["version"] == 4


def test_a_sequence_resumes_on_a_version_that_this_replica_has_yet_to_see(tmp_path):
    save_versions(tmp_path, 1)
    with serve(tmp_path) as behind, serve(tmp_path) as ahead:
        snapshots, wanted = snapshots_of(tmp_path, ahead, [2])
        with rondo.Client(behind.address).stream("m") as stream:
            (tmp_path / "m/2").rename(tmp_path / ".away")
            with pytest.raises(rondo.SequenceError, match="put that version back"):
                stream.import_(1, snapshots[2])
            (tmp_path / ".away").rename(tmp_path / "m/2")
            stream.import_(1, snapshots[2])
            assert_equal(stream.feed(1, X[2:, 0]), wanted[2])


def test_a_graphs_sequence_resumes_on_its_own_file(tmp_path, data):
    shutil.copy(data / "corpus/dtln_1.onnx", tmp_path / "m.onnx")
    config = json.loads((data / "corpus/dtln_1.json").read_text())
    (tmp_path / "m.json").write_text(json.dumps(config))
    x = torch.rand(4, 257)
    with serve(tmp_path) as first:
        stream = rondo.Client(first.address).stream("m")
        stream.open(1, 2)
        want = stream.feed(1, x)
        stream.feed(2, x[:2])
        (tmp_path / "m/2").mkdir(parents=True)
        # The same nodes under a producer's name, which makes another hash.
        (tmp_path / "m/2/model.onnx").write_bytes((tmp_path / "m.onnx").read_bytes() + b"\x12\x01x")
    with serve(tmp_path, f"--listen={first.address}") as second, stream:
        assert_equal(stream.feed(2, x[2:]), want[2:])
        assert [old["version"] for old in second.models()["m"]["retired"]] == [1]
