"""Files of whole sequences that stream because they are causal, and those that are refused."""

import json
import random
import re
import warnings

import numpy as np
import onnx
import pytest
import torch
from causal_modules import (
    BLOCKS,
    CAUSAL,
    NOT_CAUSAL,
    WIDTH,
    Forecaster,
    Of,
    WithState,
    padded,
    residual,
    rnn,
)
from harness import Server, assert_close
from inference import infer
from onnx import helper
from onnx_files import save_graph
from pytorch_modules import MODULES
from torch import nn

import rondo

node = helper.make_node
STEPS = 45
SHIFTS = 60
MODES = ["constant", "constant", "edge"]
BATCH_FIRST = {0: "batch", 1: "steps"}
CHAINS = [f"chain{seed}" for seed in range(6)]


def export(folder, name, module, inputs, outputs=("y",), opset=17):
    """`inputs` has an example and the open axes of each. Gives the module in double precision."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            module.eval(),
            tuple(example for example, _ in inputs.values()),
            folder / f"{name}.onnx",
            dynamo=False,
            opset_version=opset,
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_axes={name: axes for name, (_, axes) in inputs.items()},
        )
    return module.double().requires_grad_(False)


def export_modules(folder):
    x = {"x": (torch.randn(2, 70, WIDTH), BATCH_FIRST)}
    modules = {name: make() for name, make in CAUSAL.items()}
    modules |= {name: make() for name, (make, *_) in NOT_CAUSAL.items()}
    for seed, name in enumerate(CHAINS):
        chosen = random.Random(seed).choices(list(BLOCKS.values()), k=4)
        modules[name] = nn.Sequential(*(make() for make in chosen))
    modules["classifier"] = nn.Sequential(padded(), residual(rnn()), Of(lambda y: y[:, -1].sin()))
    done = {name: export(folder, name, module, x) for name, module in modules.items()}
    done["old_opset"] = export(
        folder, "old_opset", nn.Sequential(padded(), residual(rnn())), x, opset=10
    )
    done["channels_first"] = export(
        folder,
        "channels_first",
        nn.Sequential(nn.ConstantPad1d((2, 0), 0), nn.Conv1d(WIDTH, 3, 3)),
        {"x": (torch.randn(2, WIDTH, 7), {0: "batch", 2: "steps"})},
    )
    done["words"] = export(
        folder,
        "words",
        nn.Sequential(nn.Embedding(10, WIDTH), padded(), residual(rnn(nn.GRU))),
        {"ids": (torch.zeros(2, 7, dtype=torch.long), BATCH_FIRST)},
    )
    once = {"static": torch.randn(2, 3), "kind": torch.tensor([1, 2])}
    once = {name: (example, {0: "batch"}) for name, example in once.items()}
    done["forecaster"] = export(folder, "forecaster", Forecaster(), x | once)
    state = (torch.zeros(2, 3, 5), {1: "batch"})
    inputs = {"x": (torch.randn(7, 3, WIDTH), {0: "steps", 1: "batch"}), "h": state, "c": state}
    done["with_state"] = export(folder, "with_state", WithState(), inputs, ["y", "hn", "cn"])
    return done


def subgraph(nodes, inputs, outputs):
    declare = helper.make_empty_tensor_value_info
    return helper.make_graph(nodes, "inner", [*map(declare, inputs)], [*map(declare, outputs)])


def branch(nodes):
    return subgraph(nodes, [], [nodes[-1].output[0]])


def by_size(axis, single, other):
    """An If on whether that axis of x has size 1."""
    return [
        node("Shape", ["x"], ["size"], start=axis, end=axis + 1),
        node("Equal", ["size", "one"], ["single"]),
        node("If", ["single"], ["y"], "odd", then_branch=branch(single), else_branch=branch(other)),
    ]


def scan(**options):
    cell = [
        node("MatMul", ["h", "matrix"], ["mixed"]),
        node("Add", ["mixed", "step"], ["sum"]),
        node("Sin", ["sum"], ["next"]),
        node("Mul", ["next", "step"], ["out"]),
    ]
    body = subgraph(cell, ["h", "step"], ["next", "out"])
    axes = {"scan_input_axes": [1], "scan_output_axes": [1], **options}
    return [node("Scan", ["first", "x"], ["", "y"], "odd", body=body, num_scan_inputs=1, **axes)]


def convolution(**options):
    return [
        node("Transpose", ["x"], ["channels"], perm=[0, 2, 1]),
        node("Conv", ["channels", "kernel"], ["convolved"], "odd", **options),
        node("Transpose", ["convolved"], ["y"], perm=[0, 2, 1]),
    ]


def running(name, **options):
    return node("CumSum", ["x", "time"], [name], **options)


HAND_BUILT = {
    "left_pads": convolution(pads=[1, 0]),
    "same_lower": convolution(auto_pad="SAME_LOWER"),
    "out_of_order": convolution(pads=[3, 0], dilations=[3])[::-1],
    "scan": scan(),
    "exclusive": [running("y", exclusive=1)],
    "if_on_batch": by_size(0, [running("a")], [node("Neg", ["x"], ["b"])]),
    "alike_branches": by_size(1, [running("a")], [running("b")]),
    "functions": [
        node("Detach", ["x"], ["detached"], domain="rondo"),
        node("Sums", ["detached", "time"], ["y"], domain="own", before=1),
    ],
}
HAND_BUILT_NOT_CAUSAL = {
    "same_upper": convolution(auto_pad="SAME_UPPER"),
    "reversed_scan": scan(scan_input_directions=[1]),
    "reversed_sum": [node("CumSum", ["x", "time"], ["y"], "odd", reverse=1)],
    "unlike_branches": by_size(1, [running("a", exclusive=1)], [running("b")]),
}


def save_hand_built(folder):
    draw = np.random.default_rng(0).standard_normal
    weights = {
        "kernel": draw((WIDTH, WIDTH, 2), "f"),
        "matrix": draw((WIDTH, WIDTH), "f") / 4,
        "first": draw((1, WIDTH), "f"),
        "one": np.array([1]),
        "time": np.array(1),
    }
    sums = node("CumSum", ["a", "axis"], ["b"])
    sums.attribute.add(name="exclusive", ref_attr_name="before", type=onnx.AttributeProto.INT)
    same, opsets = node("Identity", ["a"], ["b"]), [helper.make_opsetid("", 20)]
    functions = [
        helper.make_function("rondo", "Detach", ["a"], ["b"], [same], opsets),
        helper.make_function("own", "Sums", ["a", "axis"], ["b"], [sums], opsets, ["before"]),
    ]
    shape = ["batch", "steps", WIDTH]
    for name, nodes in (HAND_BUILT | HAND_BUILT_NOT_CAUSAL).items():
        model = save_graph(folder, name, nodes, {"x": shape}, {"y": shape}, weights)
        model.functions.extend(functions)
        model.opset_import.extend(helper.make_opsetid(domain, 1) for domain in ("rondo", "own"))
        onnx.save(model, folder / f"{name}.onnx")


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("causal")
    torch.manual_seed(0)
    save_hand_built(folder)
    return folder, export_modules(folder)


@pytest.fixture(scope="session")
def modules(exported):
    return exported[1]


@pytest.fixture(scope="module")
def served(exported, device):
    with Server(exported[0], f"--devices={device}") as server:
        yield server


@pytest.fixture(scope="module")
def client(served):
    with rondo.Client(served.address) as client:
        yield client


def assert_same(got, want):
    assert_close({"y": torch.tensor(np.asarray(got))}, {"y": want})


def stream_rows(client, name, x, inputs=None, seed=0):
    """Each row of x is a sequence, with chunks of its own."""
    rows, draw = range(len(x)), random.Random(seed)
    parts, done = [[] for _ in rows], [0 for _ in rows]
    with client.stream(name) as stream:
        stream.open(*rows, inputs=inputs)
        while ids := [row for row in rows if done[row] < x.shape[1]]:
            chunks = [x[row, done[row] :][: draw.choice([1, 1, 2, 3, 7, 20])] for row in ids]
            lengths = [len(chunk) for chunk in chunks]
            y = stream.feed_many(ids, torch.cat(chunks), lengths)
            for row, own in zip(ids, y.split(lengths), strict=True):
                parts[row].append(own)
                done[row] += len(own)
    return torch.stack([torch.cat(own) for own in parts])


@pytest.mark.parametrize("name", [*CAUSAL, *CHAINS, "old_opset"])
def test_any_chunking_gives_the_whole_sequences_outputs(client, modules, name):
    x = torch.randn(3, STEPS, WIDTH)
    want = modules[name](x.double())
    assert_same(stream_rows(client, name, x), want)
    assert_same(client.infer(name, {"x": x})["y"], want)


@pytest.mark.parametrize("name", HAND_BUILT)
def test_a_hand_built_file_streams_as_it_runs_whole(client, name):
    x = torch.randn(1, STEPS, WIDTH)
    assert_same(stream_rows(client, name, x), client.infer(name, {"x": x})["y"])


def test_time_may_be_the_last_axis(client, modules):
    x = torch.randn(2, STEPS, WIDTH)
    want = modules["channels_first"](x.double().transpose(1, 2)).transpose(1, 2)
    assert_same(stream_rows(client, "channels_first", x), want)


def test_token_ids_stream(client, modules):
    ids = torch.randint(10, (2, STEPS))
    assert_same(stream_rows(client, "words", ids), modules["words"](ids))


def test_an_output_of_the_last_step_is_given_for_the_sequence_so_far(client, modules):
    x = torch.randn(2, 12, WIDTH)
    want = [modules["classifier"](x[:, : step + 1].double()) for step in range(12)]
    assert_same(stream_rows(client, "classifier", x), torch.stack(want, 1))


@pytest.fixture
def forecast(modules):
    x, once = torch.randn(3, STEPS, WIDTH), {"static": torch.randn(3, 3), "kind": torch.arange(3)}
    return x, once, modules["forecaster"](x.double(), once["static"].double(), once["kind"])


def test_inputs_with_no_steps_are_set_once(client, forecast):
    x, once, want = forecast
    assert [port.name for port in client.model("forecaster").held] == list(once)
    assert_same(stream_rows(client, "forecaster", x, once), want)
    missing = pytest.raises(rondo.RondoError, match='"static" is missing')
    with client.stream("forecaster") as stream, missing:
        stream.open(1)


def test_chunks_go_by_name_and_a_reset_keeps_what_is_held(client, forecast):
    x, once, want = forecast
    with client.stream("forecaster") as stream:
        stream.open(1, inputs={name: rows[:1] for name, rows in once.items()})
        for resets in [], [1]:
            y = stream.feed_many([1], {"x": x[0, :, None]}, [STEPS], resets=resets)["y"]
            assert_same(y, want[0, :, None])


def test_the_files_own_first_states_are_optional_and_its_last_ones_stay(client, modules):
    x, h, c = torch.randn(STEPS, 1, WIDTH), torch.randn(2, 1, 5), torch.randn(2, 1, 5)
    for given, first in (None, (h * 0, c * 0)), ({"h": h, "c": c}, (h, c)):
        want = modules["with_state"](x.double(), *(state.double() for state in first))[0]
        got = stream_rows(client, "with_state", x.transpose(0, 1), given)
        assert_same(got, want.transpose(0, 1))
    assert client.infer("with_state", {"x": x, "h": h, "c": c}).keys() == {"y", "hn", "cn"}


def test_forward_takes_ragged_rows_and_needs_their_layout(client, modules):
    x, lengths = torch.randn(2, 9, WIDTH), torch.tensor([9, 4])
    want = modules["chomped"](x.double())
    want[1, 4:] = 0
    assert_same(client.forward("chomped", x, lengths=lengths, batch_first=True).y, want)
    with pytest.raises(rondo.RondoError, match="batch-first"):
        client.forward("chomped", x)


def test_the_file_is_listed_and_called_as_it_is(served, modules):
    listed = served.models()["lstm"]
    assert listed["streamable"]
    assert [port["shape"] for port in listed["inputs"]] == [[-1, -1, WIDTH]]
    x = torch.randn(2, 9, WIDTH)
    assert_same(served.call("forward", "lstm", {"x": x})["y"], modules["lstm"](x.double()))


def test_the_open_inference_protocol_takes_whole_sequences_and_steps(served, modules):
    x = torch.randn(1, 5, WIDTH)
    want = modules["padded"](x.double())
    assert_same(infer(served, "padded", {"x": x.numpy()})["y"], want)
    steps = [
        infer(served, "padded", {"x": step.numpy()}, sequence_id=7, sequence_start=index == 0)
        for index, step in enumerate(x.split(1, 1))
    ]
    assert_same(np.concatenate([step["y"] for step in steps], 1), want)


def test_the_command_streams_a_file_with_what_is_held(served, forecast):
    x, once, want = forecast
    flags = ["--batch-first", "--chunk=7", "--streams=2"]
    assert_same(served.call("stream", "forecaster", {"x": x, **once}, *flags)["y"], want)


@pytest.mark.parametrize("name", [*NOT_CAUSAL, *HAND_BUILT_NOT_CAUSAL])
def test_a_file_that_is_not_causal_is_served_whole_and_refused_for_streams(client, name):
    reason = 'node "odd"'
    if name in NOT_CAUSAL:
        _, operator, cause = NOT_CAUSAL[name]
        reason = f'{operator} node "[^"]*{operator}[^"]*" .*{cause}'
    assert not client.model(name).streamable
    assert re.search(f"no streams: .*{reason}", client.model(name).notes[-1])
    with pytest.raises(rondo.RondoError, match=reason), client.stream(name) as stream:
        stream.open(1)
    assert client.infer(name, {"x": torch.randn(1, 9, WIDTH)})["y"].isfinite().all()


def test_sequences_resume_after_a_restart(exported, device, tmp_path, forecast):
    x, once, want = forecast
    for name in "forecaster", "long":
        (tmp_path / f"{name}.onnx").symlink_to(exported[0] / f"{name}.onnx")
    wanted = {"forecaster": want[0], "long": exported[1]["long"](x.double())[0]}
    firsts = {"forecaster": {name: rows[:1] for name, rows in once.items()}, "long": None}
    snapshots = {}
    with Server(tmp_path, f"--devices={device}") as server, rondo.Client(server.address) as client:
        for name, inputs in firsts.items():
            with client.stream(name) as stream:
                stream.open(1, inputs=inputs)
                stream.feed(1, x[0, :20])
                snapshots[name] = stream.export(1)
    # Another version is served by then.
    (tmp_path / "long/2").mkdir(parents=True)
    (tmp_path / "long/2/model.onnx").symlink_to(exported[0] / "padded.onnx")
    with Server(tmp_path, f"--devices={device}") as server, rondo.Client(server.address) as client:
        for name, snapshot in snapshots.items():
            with client.stream(name) as stream:
                stream.import_(5, snapshot)
                assert_same(stream.feed(5, x[0, 20:]), wanted[name][20:])


def test_the_layout_of_a_snapshot_stays(client):
    """Stored snapshots rely on it."""

    def shapes(name):
        return [list(port.shape) for port in client.model(name).states]

    assert shapes("padded") == [[1, WIDTH, 1]] * 2
    assert shapes("long") == [[1, WIDTH, 19]]
    assert shapes("lstm") == [[1, 1, WIDTH]] * 4
    assert shapes("learned_state") == [[1, 1, WIDTH], [1], [1, 1, WIDTH]]


def test_the_causal_modules_that_rondo_saves_stream(device, tmp_path):
    kinds = {name: kind for name, kind in MODULES.items() if kind.causal}
    modules = {name: kind.build().eval() for name, kind in kinds.items()}
    for name, kind in kinds.items():
        rondo.save(modules[name], tmp_path / f"{name}.onnx", example=kind.inputs(7, 2))
    # Naming what is held anyway changes nothing.
    kinds["named"], modules["named"] = kinds["forecaster"], modules["forecaster"]
    example = kinds["named"].inputs(7, 2)
    rondo.save(modules["named"], tmp_path / "named.onnx", example=example, held=["covariates"])
    with Server(tmp_path, f"--devices={device}") as server, rondo.Client(server.address) as client:
        for name, kind in kinds.items():
            inputs = kind.inputs(STEPS, 2)
            (_, x), *once = inputs.items()
            wide = {key: v.double() if v.is_floating_point() else v for key, v in inputs.items()}
            want = modules[name].double()(**wide).detach()
            assert_same(client.infer(name, inputs)["y"], want)
            if not client.model(name).batch_first:
                x, want = x.transpose(0, 1), want.transpose(0, 1)
            assert_same(stream_rows(client, name, x, dict(once) or None), want)


def test_backward_through_steps_has_the_files_names_and_gradients(client):
    x, dy = torch.randn(2, 9, WIDTH), torch.randn(2, 9, WIDTH)
    for name in "learned_state", "learned_front", "lstm":
        whole = client.backward(name, {"x": x}, dy={"y": dy}).gradients
        steps = client.backward(name, x, dy=dy, batch_first=True).gradients
        steps["grad.x"] = steps.pop("dx")
        assert_close({key: own for key, own in steps.items() if "rondo/state/" not in key}, whole)


def test_a_config_fixes_inputs_of_the_step_too(tmp_path):
    nodes = [running("sums"), node("Mul", ["sums", "gain"], ["y"])]
    inputs, weights = {"x": [1, "steps", 2], "gain": []}, {"time": np.array(1)}
    save_graph(tmp_path, "m", nodes, inputs, {"y": [1, "steps", 2]}, weights)
    (tmp_path / "m.json").write_text(json.dumps({"constants": {"gain": 3}}))
    x = torch.randn(1, STEPS, 2)
    with Server(tmp_path, "--devices=cpu") as server, rondo.Client(server.address) as client:
        assert_same(stream_rows(client, "m", x), 3 * x.double().cumsum(1))


def random_shifts(draw):
    """Nodes that pad, cut, convolve and combine along time, and that end at the input's length."""
    nodes, weights, values = [], {"time": np.array(2)}, [("x", 0)]

    def constant(value):
        weights[f"c{len(weights)}"] = np.array(value)
        return f"c{len(weights) - 1}"

    def add(operator, inputs, extra, **attributes):
        values.append((f"v{len(values)}", extra))
        nodes.append(node(operator, inputs, [values[-1][0]], **attributes))
        return values[-1][0]

    def resize(name, extra, wanted):
        front = draw.choice([max(wanted - extra, 0)] * 3 + [wanted - extra, 1, -1])
        back = wanted - extra - front
        if front <= 0 and back <= 0:
            bounds = [constant([-front]), constant([back or 2**62]), constant([2])]
            return add("Slice", [name, *bounds], wanted)
        pads, fill = constant([0, 0, front, 0, 0, back]), np.float32(draw.choice([0, 0.5]))
        return add("Pad", [name, pads, constant(fill)], wanted, mode=draw.choice(MODES))

    for _ in range(draw.randint(2, 6)):
        (name, extra), taps = values[-1], draw.randint(1, 3)
        kernel = constant(np.float32([[[draw.uniform(-1, 1) for _ in range(taps)]]]))
        front, back = draw.choice([taps - 1, taps - 1, 0, 3]), draw.randint(0, 2)
        match draw.choice(["resize", "resize", "combine", "Conv", "ConvTranspose", "Cos", "sum"]):
            case "resize":
                resize(name, extra, extra + draw.randint(-2, 3))
            case "combine":
                add("Sub", [resize(*draw.choice(values), extra), name], extra)
            case "Conv":
                add("Conv", [name, kernel], extra + front + back - taps + 1, pads=[front, back])
            case "ConvTranspose":
                add("ConvTranspose", [name, kernel], extra + taps - 1 - back, pads=[0, back])
            case "Cos":
                add("Cos", [name], extra)
            case "sum":
                add("CumSum", [name, "time"], extra, exclusive=draw.randint(0, 1))
    sums = add("CumSum", [resize(*values[-1], 0), "time"], 0)
    return [*nodes, node("Add", [sums, "x"], ["y"])], weights


def test_random_shifts_stream_rightly_or_are_refused(device, tmp_path):
    names, shape = [f"m{seed}" for seed in range(SHIFTS)], [1, 1, "steps"]
    for seed, name in enumerate(names):
        nodes, weights = random_shifts(random.Random(seed))
        save_graph(tmp_path, name, nodes, {"x": shape}, {"y": shape}, weights)
    x = torch.randn(1, 1, STEPS)
    with Server(tmp_path, f"--devices={device}") as server, rondo.Client(server.address) as client:
        streamed = [name for name, info in client.models().items() if info.streamable]
        assert SHIFTS / 4 < len(streamed) < SHIFTS
        for name in streamed:
            assert_same(stream_rows(client, name, x.mT), client.infer(name, {"x": x})["y"].mT)
