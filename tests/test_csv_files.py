"""The command's CSV files, as people save them."""

import codecs

import numpy as np
import pytest
import torch
from harness import RefusedError, Server, save_model
from onnx.helper import make_node
from onnx_files import save_graph

X = np.float32([[0.5, -1.25, 2], [1e-3, 0, 1.125], [3, 4.5, -0.75]])
PLAIN = "0.5,-1.25,2\n1e-3,0,1.125\n3,4.5,-0.75\n"
GERMAN = PLAIN.replace(",", ";").replace(".", ",")
TABS = "a\tb\tµ\n" + PLAIN.replace(",", "\t")
SAVED = {
    "plain": PLAIN.encode(),
    "no last newline": PLAIN[:-1].encode(),
    "excel": codecs.BOM_UTF8 + f"a,b,c\n{PLAIN},,\n\n".replace("\n", "\r\n").encode(),
    "mark and no header": codecs.BOM_UTF8 + PLAIN.encode(),
    "spaced out": PLAIN.replace("\n", "\n\n").encode(),
    "old mac": PLAIN.replace("\n", "\r").encode(),
    "utf-16": TABS.encode("utf-16"),
    "utf-16 big": codecs.BOM_UTF16_BE + TABS.encode("utf-16-be"),
    "german": f"Länge, in m;b;c\n{GERMAN}".encode("cp1252"),
    "sep": f"sep=;\n{GERMAN}".encode(),
    "quoted": b'"a ""1""","b,\nb",c\n"0,5","-1,25",2\n"0,001",0,"1,125"\n3,"4,5","-0,75"\n',
    "title": f"Run of today\n\na,b,c\nm,s,kg\n{PLAIN}".encode(),
    "savetxt": ("# a b c\n" + PLAIN.replace(",", "  ")).encode(),
    "pandas": b",0,1,2\n0,0.5,-1.25,2\n1,1e-3,0,1.125\n2, +3, 4.5, -0.75\n",
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    torch.manual_seed(0)
    save_model(folder, "lstm", torch.nn.LSTM(3, 5))
    save_model(folder, "one", torch.nn.GRU(1, 2))
    words = torch.nn.ModuleDict({"emb": torch.nn.Embedding(10, 3), "gru": torch.nn.GRU(3, 5)})
    save_model(folder, "words", words, {"before": [{"embedding": "emb"}]})
    nodes = [make_node("Softmax", ["rows"], ["shares"], axis=1)]
    save_graph(folder, "whole", nodes, {"rows": ["b", "t", 3]}, {"shares": ["b", "t", 3]})
    with Server(folder, "--devices=cpu") as running:
        yield running


@pytest.fixture
def call(server, tmp_path):
    def call(file, *flags, method="forward", model="lstm"):
        sent, received = tmp_path / "in.csv", tmp_path / "out.csv"
        sent.write_bytes(file.encode() if isinstance(file, str) else file)
        server.rondo(method, model, "-i", sent, "-o", received, *flags)
        return np.loadtxt(received, np.float32, delimiter=",", skiprows=1, ndmin=2)

    return call


def outputs(server, x, model="lstm"):
    return server.call("forward", model, {"x": x[:, None]})["y"][:, 0].numpy()


@pytest.mark.parametrize("file", SAVED.values(), ids=SAVED.keys())
def test_a_table_is_one_sequence_however_it_was_saved(server, call, file):
    assert np.array_equal(call(file), outputs(server, X))


def test_a_table_streams_and_its_output_has_a_header(server, call, tmp_path):
    for flags in ([], ["--batch-first", "--chunk=2"]):
        np.testing.assert_allclose(call(PLAIN, *flags, method="stream"), call(PLAIN), atol=1e-6)
    assert (tmp_path / "out.csv").read_text().startswith("y_0,y_1,y_2,y_3,y_4\n")


def test_columns_are_chosen_by_name_or_number(server, call):
    file = "when,c,b,a\n" + "".join(f"2030-01-0{i},{c},{b},{a}\n" for i, (a, b, c) in enumerate(X))
    assert np.array_equal(call(file, "--columns=a,3,c"), outputs(server, X))


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        ('"a" "b" "c"\n"1" 0.5 2.5 1\n', "no column is surely"),
        ("day,a,b,c\nx,1,2,3\ny,1,250.5,2,3\n", "line 3, column 5"),
        ("day,a,b,c\n,,,\nx,1,2,3\n", "line 2 is empty"),
        ("day,a,b,c\nJan,,,\nFeb,1,2,3\n", "line 2 is empty"),
        ("a,b,c\n?,?,?\n1,2,3\n", "line 2, column 1"),
    ],
)
def test_chosen_columns_hide_no_shifted_cell_or_missing_step(call, file, cause):
    with pytest.raises(RefusedError, match=cause):
        call(file, "--columns", "a,b,c")


def test_a_column_of_row_numbers_is_no_comment(server, call):
    rows = "".join(f"#{number},{line}\n" for number, line in enumerate(PLAIN.splitlines()))
    np.testing.assert_array_equal(
        call(f"#,a,b,c\n{rows}", "--columns", "a,b,c"), outputs(server, X)
    )


def test_one_column_may_be_token_ids_or_have_decimal_commas(server, call):
    ids = np.int64([3, 0, 9])
    assert np.array_equal(call("id\n3\n0\n9\n", model="words"), outputs(server, ids, "words"))
    want = outputs(server, X[:, :1], "one")
    assert np.array_equal(call("Wert\n0,5\n0,001\n3\n", model="one"), want)
    assert np.array_equal(call("0,5\n0,001\n3\n", "--delimiter=;", model="one"), want)
    with pytest.raises(RefusedError, match=r'line 2, column 1: "1.5" is not a whole number'):
        call("1\n1.5\n", model="words")
    for file in ("level\nabout 1\n2\n", "level\n\n2\n", "1\n\n2\n"):
        with pytest.raises(RefusedError, match="line 2"):
            call(file, model="one")


def test_a_graph_of_whole_sequences_needs_its_layout(call):
    with pytest.raises(RefusedError, match="--batch-first or --time-first"):
        call(PLAIN, model="whole")
    with pytest.raises(RefusedError, match="use `rondo forward`"):
        call(PLAIN, "--batch-first", model="whole", method="stream")
    want = torch.tensor(X).softmax(0)
    np.testing.assert_allclose(call(PLAIN, "--batch-first", model="whole"), want, atol=1e-6)


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        ("a,b,c\n1,2,3\n,,\n4,5,6\n", "line 3 is empty"),
        ("a,b,c\r\n1,2,3\r\n4,x,6\r\n", 'line 3, column 2: "x" is not'),
        ("1,abc,3\n4,5,6\n", 'line 1, column 2: "abc"'),
        ("NA,NA,NA\n4,5,6\n", 'line 1, column 1: "NA"'),
        ("1,2,3\n#N/A,5,6\n", "line 2, column 1"),
        ("1,2,3\n4,,6\n", "line 2, column 2 is empty"),
        ("1,2,3\n4,5\n", "line 2, column 3 is empty"),
        ("1,2,3\n4,5,6,7\n", "line 2, column 4"),
        ("1,2,nan\n", "column 3.*not a finite"),
        ("1,2,1e39\n", "column 3.*not a finite"),
        ("0,5;1.234;1\n", "column 2.*decimal mark"),
        ('1,"1,234",3\n', "column 2.*--decimal ,"),
        ('1,2,3\n4,"5,6\n', "line 2: a quote"),
        ("0,1,2\n1,2,3\n", "--header or --no-header"),
        ("t,a,b,c\n1,2,3,4\n", '4 values.*"t", "a".*takes 3.*--columns'),
        ("a,b,c\n", "no row of numbers"),
        ("", "no row of numbers"),
        ("PK\3\4\0", "not text"),
    ],
)
def test_a_bad_table_is_refused_with_its_place(call, tmp_path, file, cause):
    with pytest.raises(RefusedError, match=cause):
        call(file)
    assert [path.name for path in tmp_path.iterdir()] == ["in.csv"]


def test_flags_settle_what_a_file_leaves_open(server, call):
    x = np.float32([[0, 1, 2], [1, 1.234, 3]])
    file = '0,1,2\n1,"1,234",3\n'
    assert np.array_equal(call(file, "--no-header", "--decimal=,"), outputs(server, x))
    assert np.array_equal(call(file, "--header", "--decimal=,"), outputs(server, x[1:]))


def test_one_run_saves_several_outputs_or_none(server, call, tmp_path):
    y = call(PLAIN, f"--save=hn={tmp_path / 'hn.tsv'}")
    assert np.array_equal(np.loadtxt(tmp_path / "hn.tsv", np.float32, skiprows=1), y[-1])
    earlier = (tmp_path / "out.csv").read_bytes()
    for flag, cause in (
        (f"--save=z={tmp_path / 'z.csv'}", 'no output "z"'),
        (f"-o{tmp_path / 'absent/y.csv'}", "cannot write"),
        (f"-o{tmp_path / 'in.csv'}", "would replace the input"),
        (f"-o{tmp_path / 'out.csv'}", "two outputs"),
    ):
        with pytest.raises(RefusedError, match=cause):
            call("1,2,3\n", flag)
    assert (tmp_path / "out.csv").read_bytes() == earlier
    assert sorted(path.name for path in tmp_path.iterdir()) == ["hn.tsv", "in.csv", "out.csv"]
