"""What `bench models` counts and lists. A stand-in for bench-models gives results and times."""

import csv
import json
import sys

import onnx.parser
from harness import ROOT, run

# Its model is y = x + h, with y as the next h. It is faster on fewer, larger streams, and wrong
# where all are joined into one.
WORKER = """
import sys
from safetensors.numpy import load_file, save_file
for command, *words in map(str.split, sys.stdin):
    if command == "run":
        given = load_file(words[0])
        y = given["x"] + given["h"][:, None] + (len(given["x"]) == 1)
        save_file({"y": y, "hn": y[:, -1]}, words[1])
    print("ok", 0 if command == "run" else int(words[0]) * len(y), flush=True)
"""
MODEL = """
<ir_version: 8, opset_import: ["": 17]>
sum (float[N, 3] x, float[N, 3] h) => (float[N, 3] y, float[N, 3] hn) {
  y = Add(x, h)
  hn = Identity(y)
}
"""


def test_the_peer_is_the_fastest_setting_that_is_right_and_a_bad_file_stops_nothing(tmp_path):
    worker, folder, table = tmp_path / "bench-models", tmp_path / "corpus", tmp_path / "rows.csv"
    worker.write_text(f"#!{sys.executable}{WORKER}")
    worker.chmod(0o755)
    folder.mkdir()
    onnx.save(onnx.parser.parse_model(MODEL), folder / "sum.onnx")
    (folder / "sum.json").write_text(json.dumps({"state": [{"input": "h", "output": "hn"}]}))
    (folder / "broken.onnx").write_text("no model")
    flags = [f"--programs={tmp_path}", f"--csv={table}", "--streams=64"]
    done = run(sys.executable, ROOT / "bench/models.py", folder, *flags)
    assert done.returncode == 0, done.stderr
    assert "broken cannot be read" in done.stdout
    assert "sum is not in corpus.json" in done.stdout
    assert "onnxruntime_batch_64 has an error" in done.stdout
    (row,) = csv.DictReader(table.read_text().splitlines())
    assert (row["peer"], row["rondo_check"]) == ("onnxruntime_batch_32", "ok")
