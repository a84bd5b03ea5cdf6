"""Each file in fuzzed/ once made a fuzzer fail. A model's config is the name of its producer."""

import shutil
from pathlib import Path

import pytest
import torch
from harness import PROGRAMS, RefusedError, Server, assert_close, save_model

onnx = pytest.importorskip("onnx")

FUZZED = Path(__file__).parent / "fuzzed"
VAST = FUZZED / "vast_state.onnx"
CAUSES = {
    "uncounted_bytes": "bytes; i64 of shape",
    "huge_constant": "the limit is 1048576 values",
    "overflowing_probe": "ONNX Runtime refuses",
    "old_opset": "its opset is 6; export it with opset 7 or later",
    "shape_without_values": "too few values for its shape, [2147483649]",
}


def test_each_is_refused_with_its_cause(tmp_path):
    for path in set(FUZZED.iterdir()) - {VAST}:
        shutil.copy(path, tmp_path)
        if (config := onnx.load(path, load_external_data=False).producer_name).startswith("{"):
            (tmp_path / f"{path.stem}.json").write_text(config)
    with Server(tmp_path, "--devices=cpu") as server:
        refusals = {name: info["refusal"] for name, info in server.models().items()}
    assert refusals.keys() == CAUSES.keys()
    for name, cause in CAUSES.items():
        assert cause in refusals[name]


@pytest.mark.skipif(PROGRAMS.name == "sanitized", reason="AddressSanitizer's new does not throw")
def test_a_graph_that_asks_for_terabytes_fails_its_calls_alone(tmp_path):
    shutil.copy(VAST, tmp_path)
    (tmp_path / f"{VAST.stem}.json").write_text('{"graph": true}')
    save_model(tmp_path, "sound", lstm := torch.nn.LSTM(2, 3))
    x = torch.randn(4, 1, 2)
    with Server(tmp_path, "--devices=cpu") as server:
        with pytest.raises(RefusedError, match="--max-device-bytes"):
            server.call("forward", VAST.stem, {"x": x})
        y, (hn, cn) = lstm(x)
        assert_close(server.call("forward", "sound", {"x": x}), {"y": y, "hn": hn, "cn": cn})
