"""Public repositories' configs, in triton_configs/. Small graphs with the same tensors stand in
for their models, which are not here."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from harness import Server
from inference import assert_same
from onnx.helper import make_node as node
from onnx_files import save_graph
from triton_folders import run_file, run_sequence


def sherpa_encoder():
    """Each cache moves on by one row, which it takes from the last step of x."""
    nodes = [
        node("Pad", ["x", "pads"], ["wide"]),
        node("Slice", ["wide", "last", "end", "one"], ["newest"]),
        node("Expand", ["newest", "row"], ["added"]),
        node("Unsqueeze", ["x_lens", "one"], ["lens"]),
        node("Add", ["processed_lens", "lens"], ["next_processed_lens"]),
        node("Squeeze", ["next_processed_lens", "one"], ["encoder_out_lens"]),
    ]
    for cache in ("attn_cache", "cnn_cache"):
        nodes += [
            node("Slice", [cache, "one", "end", "one"], [f"{cache}.kept"]),
            node("Concat", [f"{cache}.kept", "added"], [f"next_{cache}"], axis=1),
            node("ReduceMax", [cache, "inner"], [f"{cache}.most"], keepdims=0),
        ]
    nodes += [
        node("Max", ["wide", "attn_cache.most", "cnn_cache.most"], ["encoder_out"]),
    ]
    states = {
        "attn_cache": (["B", 64, 12, 512], np.float16),
        "cnn_cache": (["B", 30, 12, 512], np.float16),
        "processed_lens": (["B", 1], np.int64),
    }
    inputs = {"x": (["B", "T", 80], np.float16), "x_lens": (["B"], np.int64)}
    outputs = {"encoder_out": (["B", "T", 512], np.float16), "encoder_out_lens": (["B"], np.int64)}
    numbers = {"pads": [0, 0, 0, 0, 0, 432], "last": [-1], "end": [1 << 30], "one": [1]}
    numbers |= {"row": [1, 1, 12, 512], "inner": [1, 2]}
    nexts = {f"next_{name}": port for name, port in states.items()}
    return nodes, inputs | states, outputs | nexts, {k: np.int64(v) for k, v in numbers.items()}


def funasr_front():
    nodes = [
        node("Slice", ["chunk_xs", "zero", "ten", "one"], ["head"]),
        node("Tile", ["head", "seven"], ["stacked"]),
        node("Add", ["stacked", "cache"], ["r_cache"]),
        node("Concat", ["cache", "stacked"], ["chunk_xs_out"], axis=1),
        node("Add", ["offset", "step"], ["r_offset"]),
        node("Identity", ["r_offset"], ["chunk_xs_out_len"]),
    ]
    cache, count = ["B", 10, 560], (["B", 1], np.int32)
    inputs = {"chunk_xs": ["B", 61, 80], "cache": cache, "offset": count}
    outputs = {"chunk_xs_out": ["B", 20, 560], "chunk_xs_out_len": count}
    numbers = {"zero": [0], "ten": [10], "one": [1], "seven": [1, 1, 7]}
    weights = {name: np.int64(values) for name, values in numbers.items()} | {"step": np.int32(10)}
    return nodes, inputs, outputs | {"r_cache": cache, "r_offset": count}, weights


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("public")
    for config in (Path(__file__).parent / "triton_configs").glob("*/*/config.pbtxt"):
        shutil.copytree(config.parent, folder / config.parent.name)
        (folder / config.parent.name / "1").mkdir()
    save_graph(folder / "encoder/1", "encoder", *sherpa_encoder())
    save_graph(folder / "lfr_cmvn_pe/1", "lfr_cmvn_pe", *funasr_front())
    save_graph(folder / "accumulate_fp32/1", "accumulate_fp32", *funasr_front())
    (folder / "feature_extractor/1/model.py").touch()
    return folder


@pytest.fixture(scope="module")
def served(folder):
    with Server(folder, "--devices=cpu") as server:
        yield server


def test_sherpas_streaming_encoder_works(folder, served):
    chunks = np.float16(np.random.default_rng(0).normal(size=(3, 1, 5, 80)))
    replies = run_sequence(served, "encoder", [{"x": x, "x_lens": np.int64([[5]])} for x in chunks])
    states = {
        "attn_cache": np.zeros((1, 64, 12, 512), np.float16),
        "cnn_cache": np.zeros((1, 30, 12, 512), np.float16),
        "processed_lens": np.int64([[0]]),
    }
    for x, got in zip(chunks, replies, strict=True):
        want = run_file(folder / "encoder/1/encoder.onnx", x=x, x_lens=np.int64([5]), **states)
        states = {name: want.pop(f"next_{name}") for name in states}
        assert got.keys() == want.keys()
        assert np.array_equal(got["encoder_out"], want["encoder_out"])
        assert np.array_equal(got["encoder_out_lens"], want["encoder_out_lens"][:, None])


def test_funasrs_front_end_works(folder, served):
    chunks = np.float32(np.random.default_rng(0).normal(size=(3, 1, 61, 80)))
    replies = run_sequence(served, "lfr_cmvn_pe", [{"chunk_xs": x} for x in chunks])
    states = {"cache": np.zeros((1, 10, 560), np.float32), "offset": np.int32([[0]])}
    for x, got in zip(chunks, replies, strict=True):
        want = run_file(folder / "lfr_cmvn_pe/1/lfr_cmvn_pe.onnx", chunk_xs=x, **states)
        states = {name: want.pop(f"r_{name}") for name in states}
        assert got.keys() == want.keys()
        for name, tensor in want.items():
            assert_same(got[name], tensor)


def test_the_others_are_refused_by_name(served):
    causes = {
        "feature_extractor": 'the backend "python"',
        "conformer_transducer": 'TYPE_STRING for "TRANSCRIPTS"',
        "no_state_update": 'the backend "implicit_state"',
        "accumulate_fp32": 'the backend "stateful"',
    }
    listed = served.models()
    for name, cause in causes.items():
        assert cause in listed[name]["refusal"]
