"""The command's files as NumPy writes and reads them."""

import numpy as np
import pytest
import torch
from harness import RefusedError

X = np.random.default_rng(0).normal(size=(4, 2, 3)).astype(np.float32)


@pytest.mark.parametrize("x", [X, np.asfortranarray(X), X.astype(">f4"), X.astype(np.float64)])
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_arrays_as_numpy_saves_them_work_like_safetensors(server, tmp_path, x, save):
    want = server.call("forward", "lstm", {"x": X, "lengths": [4, 2]})
    save(tmp_path / "in.npz", x=x, lengths=[4, 2])
    server.rondo("forward", "lstm", "-i", tmp_path / "in.npz", "-o", tmp_path / "out.npz")
    got = np.load(tmp_path / "out.npz")
    assert {name: got[name].tolist() for name in got} == {n: t.tolist() for n, t in want.items()}


@pytest.mark.parametrize(
    ("method", "main"), [("forward", "y"), ("stream", "y"), ("backward", "dx")]
)
def test_a_npy_file_is_x_or_the_main_output(server, tmp_path, method, main):
    np.save(tmp_path / "x.npy", X)
    server.rondo(method, "lstm", "-i", tmp_path / "x.npy", "-o", tmp_path / "out.npy")
    assert np.array_equal(
        np.load(tmp_path / "out.npy"), server.call(method, "lstm", {"x": X})[main]
    )


def test_bad_arrays_are_refused_with_their_cause(server, tmp_path):
    np.save(tmp_path / "objects.npy", np.array([None]))
    np.save(tmp_path / "bytes.npy", np.uint8([[1]]))
    torch.save({"x": torch.ones(1)}, tmp_path / "in.pt")
    for save, name in ((np.save, "cut.npy"), (np.savez, "cut.npz")):
        save(tmp_path / name, X)
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-30])
    causes = {"objects.npy": "has type", "bytes.npy": "type u8", "in.pt": "pickle"}
    for name, cause in (causes | {"cut.npy": "has 66 bytes", "cut.npz": "cut short"}).items():
        with pytest.raises(RefusedError, match=cause):
            server.rondo("forward", "lstm", "-i", tmp_path / name, "-o", tmp_path / "out.npy")
    assert not (tmp_path / "out.npy").exists()


@pytest.mark.parametrize("ending", ["csv", "json", "CSV", "txt", "pt", "wav", "npy.gz"])
@pytest.mark.parametrize("method", ["forward", "backward", "stream"])
def test_an_output_is_never_named_as_another_format(server, tmp_path, method, ending):
    np.save(tmp_path / "x.npy", X)
    with pytest.raises(RefusedError, match=r"cannot write.*\.safetensors, \.npz or \.npy"):
        server.rondo(method, "lstm", "-i", tmp_path / "x.npy", "-o", tmp_path / f"out.{ending}")
    assert [path.name for path in tmp_path.iterdir()] == ["x.npy"]


def test_an_outputs_ending_may_have_capitals(server, tmp_path):
    np.save(tmp_path / "x.npy", X)
    for name in ("out.NPY", "out.NPZ"):
        server.rondo("forward", "lstm", "-i", tmp_path / "x.npy", "-o", tmp_path / name)
    assert np.array_equal(np.load(tmp_path / "out.NPY"), np.load(tmp_path / "out.NPZ")["y"])
