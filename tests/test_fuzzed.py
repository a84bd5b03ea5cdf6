"""Each file in fuzzed/ once made a fuzzer fail. A model's config is the name of its producer."""

import shutil
from pathlib import Path

import pytest
from harness import Server

onnx = pytest.importorskip("onnx")

CAUSES = {
    "uncounted_bytes": "bytes; i64 of shape",
    "huge_constant": "the limit is 1048576 values",
    "overflowing_probe": "ONNX Runtime refuses",
    "old_opset": "its opset is 6; export it with opset 7 or later",
    "shape_without_values": "too few values for its shape, [2147483649]",
}


def test_each_is_refused_with_its_cause(tmp_path):
    for path in (Path(__file__).parent / "fuzzed").iterdir():
        shutil.copy(path, tmp_path)
        if (config := onnx.load(path, load_external_data=False).producer_name).startswith("{"):
            (tmp_path / f"{path.stem}.json").write_text(config)
    with Server(tmp_path, "--devices=cpu") as server:
        refusals = {name: info["refusal"] for name, info in server.models().items()}
    assert refusals.keys() == CAUSES.keys()
    for name, cause in CAUSES.items():
        assert cause in refusals[name]
