"""The importer against ONNX Runtime, on what ONNX's own tests leave out: constant weights, many
combinations of attributes, older opsets, loops, and files that are declined or malformed."""

import itertools
import json

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper, parser
from onnx.reference import ReferenceEvaluator
from onnx_cases import difference, on_onnxruntime, run_cases

RANDOM = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def _same_numbers():
    RANDOM.bit_generator.state = np.random.default_rng(0).bit_generator.state


class Constant:
    """An operand that is an initializer."""

    def __init__(self, value, dtype=None):
        self.array = np.asarray(value, dtype)


def floats(*shape):
    return RANDOM.uniform(-1, 1, shape).astype(np.float32)


def weights(*shape):
    return Constant(floats(*shape))


def single(kind, *operands, opset=21, outputs=1, **attributes):
    """A case of one node."""
    names = ["" if value is None else f"x{index}" for index, value in enumerate(operands)]
    given = dict(zip(names, operands, strict=True))
    inputs = {name: value for name, value in given.items() if isinstance(value, np.ndarray)}
    results = [f"y{index}" for index in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(kind, names, results, **attributes)],
        kind,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
            for name, a in inputs.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in results],
        [numpy_helper.from_array(c.array, n) for n, c in given.items() if isinstance(c, Constant)],
    )
    opsets = [helper.make_opsetid("", opset)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), inputs


def written(text, opset=18, **inputs):
    """A case in ONNX's syntax."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "own": 1]>'
    return parser.parse_model(header + text), inputs


def on_numpy(model, inputs):
    outputs = ReferenceEvaluator(model).run(None, inputs)
    return dict(zip([y.name for y in model.graph.output], outputs, strict=True))


def assert_right(cases, on, folder, oracle=on_onnxruntime):
    outcomes = run_cases(cases, on, folder)
    faults = []
    for (model, inputs), outcome in zip(cases, outcomes, strict=True):
        wanted = oracle(model, inputs)
        largest = max(np.abs(y.astype(float)).max(initial=0) for y in wanted.values())
        if fault := difference(outcome, wanted, 0, 1e-5 * largest):
            shapes = [x.shape for x in inputs.values()]
            faults.append(f"{fault}\n{shapes} {onnx.printer.to_text(model.graph)[-400:]}")
    assert not faults, f"{len(faults)} are wrong:\n" + "\n".join(faults[:8])
    return outcomes


def pick(*choices):
    return choices[RANDOM.integers(len(choices))]


def window_attributes(rank):
    def each(least, most, count=rank):
        return RANDOM.integers(least, most + 1, count).tolist()

    return {
        "kernel_shape": each(1, 4),
        "strides": each(1, 3),
        "dilations": each(1, 2),
        "pads": each(0, 3, 2 * rank),
    }


def convolutions():
    for _ in range(40):
        rank, groups, channels, filters = pick(1, 2), pick(1, 3), pick(1, 4), pick(1, 5)
        own = window_attributes(rank)
        kernel, pads = np.array(own["kernel_shape"]), np.array(own["pads"]).reshape(2, -1).sum(0)
        sizes = np.maximum((kernel - 1) * own["dilations"] + 1 - pads, 1) + pick(0, 0, 1, 6)
        x = floats(pick(1, 2), groups * channels, *sizes)
        w, bias = weights(groups * filters, channels, *kernel), weights(groups * filters)
        yield single("Conv", x, w, bias, group=groups, **own)


def transposed_convolutions():
    for _ in range(60):
        rank, groups, channels, filters = pick(1, 2), pick(1, 3), pick(1, 4), pick(1, 5)
        own = window_attributes(rank)
        own["output_padding"] = [int(RANDOM.integers(stride)) for stride in own["strides"]]
        if pick(0, 0, 1):
            del own["pads"]
            own["auto_pad"] = pick("SAME_UPPER", "SAME_LOWER", "VALID")
        x = floats(pick(1, 2), groups * channels, *RANDOM.integers(7, 10, rank))
        w = weights(groups * channels, filters, *own["kernel_shape"])
        yield single("ConvTranspose", x, w, weights(groups * filters), group=groups, **own)
    yield single("ConvTranspose", floats(1, 9, 1), weights(9, 1, 64), strides=[32])


def pools():
    for _ in range(20):
        for kind, outputs, extra in (
            ("MaxPool", 2, {"storage_order": pick(0, 1)}),
            ("AveragePool", 1, {"count_include_pad": pick(0, 1)}),
        ):
            own = window_attributes(rank := pick(1, 2))
            own["pads"] = np.minimum(own["pads"], np.tile(own["kernel_shape"], 2) - 1).tolist()
            if extra.get("count_include_pad"):  # ONNX Runtime miscounts pads that differ.
                own["pads"] = [min(own["kernel_shape"]) - 1] * 2 * rank
            x = floats(2, 3, *RANDOM.integers(7, 11, rank))
            yield single(kind, x, outputs=outputs, ceil_mode=pick(0, 1), **own, **extra)


def resizes():
    x = floats(1, 2, 5, 7)
    transformations = ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")
    for mode, transformation in itertools.product(("nearest", "linear", "cubic"), transformations):
        own = {"opset": 13, "mode": mode, "coordinate_transformation_mode": transformation}
        if mode == "nearest":
            own["nearest_mode"] = pick("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
        yield single("Resize", x, None, Constant([1, 1, 2, 0.6], np.float32), **own)
        yield single("Resize", x, None, None, Constant([1, 2, 3, 21]), **own)
    for mode in ("nearest", "linear"):
        yield single("Resize", x, Constant([1, 1, 0.6, 2.5], np.float32), opset=10, mode=mode)
        yield single("Upsample", x, opset=7, mode=mode, scales=[1.0, 1.0, 2.0, 3.0])


def transforms():
    for length, parts, inverse in itertools.product((12, 131, 256, 400), (1, 2), (0, 1)):
        x = floats(2, length + pick(-5, 0, 3), 3, parts)
        onesided = int(parts == 1 and not inverse)
        yield single("DFT", x, Constant(length), opset=17, inverse=inverse, onesided=onesided)
    for length, onesided in itertools.product((16, 320), (0, 1)):
        yield single("STFT", floats(2, 900, 1), Constant(160), weights(length), onesided=onesided)


def recurrences():
    steps, batch, inputs, hidden = 6, 3, 4, 5
    directions = ("forward", "reverse", "bidirectional")
    for (kind, gates, count), direction in itertools.product(
        (("RNN", 1, 1), ("GRU", 3, 2), ("LSTM", 4, 3)), directions
    ):
        ways = 2 if direction == "bidirectional" else 1
        others = {
            "activations": ["HardSigmoid", "LeakyRelu", "Softsign"][:count] * ways,
            "activation_alpha": [0.3, 0.1][:count] * ways,
            "activation_beta": [0.4] * ways,
        }
        own = {"RNN": {"activations": ["Relu"] * ways}, "GRU": {"linear_before_reset": 1}}
        own = own.get(kind, {"input_forget": 1})
        lengths = np.array([6, int(kind == "RNN"), 2], np.int32)
        for attributes, given in (
            ({}, None),
            (own, None),
            ({"clip": 0.5}, None),
            (others, None),
            (own, lengths),
            ({}, Constant(lengths)),
        ):
            rows = gates * hidden
            operands = [floats(steps, batch, inputs), weights(ways, rows, inputs)]
            operands += [weights(ways, rows, hidden), weights(ways, 2 * rows), given]
            operands += [floats(ways, batch, hidden) for _ in range(1 + (kind == "LSTM"))]
            if kind == "LSTM" and "clip" in attributes:
                operands.append(weights(ways, 3 * hidden))
            attributes = attributes | {"hidden_size": hidden, "direction": direction}
            yield single(kind, *operands, outputs=2 + (kind == "LSTM"), **attributes)


def scatters():
    for reduction, wrap in itertools.product(("none", "add", "mul", "max"), (np.array, Constant)):
        x = floats(4, 5, 3)
        tuples = wrap([[[0, 1], [3, -1]], [[2, 2], [1, 0] if reduction == "none" else [0, 1]]])
        yield single("ScatterND", x, tuples, floats(2, 2, 3), reduction=reduction)
        for shape in ((4, 2, 3), (2, 3, 2)):
            indices = wrap(RANDOM.integers(-5, 5, shape))
            yield single("ScatterElements", x, indices, floats(*shape), axis=1, reduction=reduction)


def products():
    for equation, *shapes in (
        ("btgi,gih->btgh", (2, 3, 4, 5), (4, 5, 6)),
        ("...ij,...jk", (2, 3, 4), (1, 4, 5)),
        ("ij,jk,kl->li", (2, 3), (3, 4), (4, 5)),
        ("iji,k->kj", (3, 2, 3), (4,)),
        ("a...,aB->B...", (3, 2, 4), (3, 5)),
    ):
        operands = [floats(*shapes[0]), *(weights(*shape) for shape in shapes[1:])]
        yield single("Einsum", *operands, equation=equation)
    yield single("MatMul", weights(3, 4), floats(2, 4, 5))
    yield single("MatMul", floats(2, 1, 3, 4), weights(5, 4, 2))
    yield single("MatMul", floats(4), weights(2, 4, 5))
    yield single("Gemm", floats(4, 3), weights(5, 4), weights(5), transA=1, transB=1, alpha=0.5)


def older_opsets():
    x = floats(2, 3, 4)
    for kind in ("Softmax", "LogSoftmax", "Hardmax"):
        yield single(kind, x, opset=11)
    yield single("Clip", x, opset=7, min=-0.5)
    yield single("Pad", x, opset=7, pads=[0, 1, -1, 0, 2, 1], value=3.0)
    yield single("Pad", x, opset=7, pads=[0, 2, 1, 0, 1, 3], mode="reflect")
    yield single("Slice", x, opset=7, starts=[1, -3], ends=[99, -1], axes=[1, 2])
    yield single("Split", x, opset=7, outputs=2, axis=2, split=[1, 3])
    yield single("TopK", x, opset=7, outputs=2, k=2, axis=1)
    yield single("ReduceSum", x, opset=7, axes=[0, 2], keepdims=0)
    statistics = [Constant(floats(3, 4) + 2) for _ in range(4)]
    yield single("BatchNormalization", x, *statistics, opset=7, spatial=0)


def others():
    x = floats(3, 7, 2)
    for exclusive, reverse in itertools.product((0, 1), (0, 1)):
        yield single("CumSum", x, Constant(1), exclusive=exclusive, reverse=reverse)
    for exponent in (2, 3, 0.5, -0.5, 1, -1, 1.7):
        yield single("Pow", x + 2, Constant([[[[exponent]]]], np.float32))
    yield single("ReverseSequence", x, np.array([7, 1, 3]), batch_axis=0, time_axis=1)
    yield single("Slice", x, *map(Constant, ([2**63 - 1], [-(2**63)], [1], [-3])))
    large = np.array([2**31 - 1, -(2**31), 70000], np.int32)
    yield single("Mul", large, large)
    yield single("Cast", large, to=onnx.TensorProto.INT16)
    yield single("Mod", large, np.array([-7, 9, -3], np.int32))


@pytest.mark.parametrize(
    "family",
    [
        convolutions,
        transposed_convolutions,
        pools,
        resizes,
        recurrences,
        scatters,
        products,
        older_opsets,
        others,
    ],
)
def test_operators_give_onnx_runtimes_values(family, device, tmp_path):
    assert_right(list(family()), device, tmp_path)


def test_transforms_give_numpys_values(device, tmp_path):
    """ONNX Runtime's own are off by 1e-4 where the length is no power of two."""
    assert_right(list(transforms()), device, tmp_path, on_numpy)


def loop(body, carried="float[N] h", first="zero", results="last, all", after="y = Identity(all)"):
    """A Loop over the rows of x, whose body gives `next` and `row`."""
    return written(
        f"""loop (float[T, 3] x, float[3, 3] w) => (float[?, ?] y)
        <float[3] zero = {{0, 0, 0}}, int64 one = {{1}}, int64[1] axis = {{0}}> {{
          shape = Shape(x)
          at = Constant<value_int = 0>()
          steps = Gather(shape, at)
          empty = SequenceEmpty()
          {results} = Loop(steps, , {first}) <body = body (int64 i, bool go, {carried})
              => (bool more, {carried.rsplit(maxsplit=1)[0]} next, float[?] row) {{
            i1 = Add(i, one)
            {body}
          }}>
          {after}
        }}""",
        x=floats(9, 3),
        w=floats(3, 3),
    )


CELL = "u = MatMul(xi, w) s = Add(u, h) next = Tanh(s) row = Identity(next) "
SLICE = "from = Unsqueeze(i, axis) to = Unsqueeze(i1, axis) "
ROLLED = {
    "by its count": loop("xi = Gather(x, i) more = Identity(go) " + CELL),
    "by its condition": loop(
        "xi = Gather(x, i) twice = Add(i1, i1) more = Less(twice, steps) " + CELL
    ),
    "with slices": loop(
        SLICE + "cut = Slice(x, from, to) xi = Squeeze(cut, axis) more = Identity(go) " + CELL
    ),
    "with uneven places": loop(
        "sq = Mul(i, i) k = Mod(sq, steps) xi = Gather(x, k) more = Identity(go) " + CELL
    ),
    "that takes from a sequence, as PyTorch's unbind": loop(
        "xs = SplitToSequence<keepdims = 0>(x, one) xi = SequenceAt(xs, i) more = Identity(go) "
        + CELL
    ),
    "that appends to a sequence": loop(
        "xi = Gather(x, i) row = Tanh(xi) next = SequenceInsert(h, row) more = Identity(go)",
        carried="seq(float[3]) h",
        first="empty",
        after="y = ConcatFromSequence<axis = 1, new_axis = 1>(last)",
    ),
}
UNROLLED = {
    "that grows": loop(
        """xi = Gather(x, i) next = Concat<axis = 0>(h, xi) row = ReduceSum(next)
        more = Identity(go)"""
    ),
    "with longer slices": loop(
        SLICE + "cut = Slice(x, axis, to) xi = ReduceSum<keepdims = 0>(cut, axis)"
        " more = Identity(go) " + CELL
    ),
    "that branches on its counter": loop(
        """early = Less(i, one) more = Identity(go)
        xi = If(early) <then_branch = a () => (float[3] p) { p = Neg(h) },
                        else_branch = b () => (float[3] q) { q = Gather(x, i) }> """
        + CELL
    ),
}


def test_a_loop_stays_a_loop_unless_its_passes_differ(device, tmp_path):
    cases = ROLLED | UNROLLED
    outcomes = assert_right(list(cases.values()), device, tmp_path)
    rolled = {name for name, own in zip(cases, outcomes, strict=True) if ": loop " in own.graph}
    assert rolled == set(ROLLED)


def test_scans_nest_and_run_along_any_axis(device, tmp_path):
    text = """scan (float[2, T, 3] x, float[2, 3] first) => (float[?, ?] last, float[?, ?, ?] all) {
      last, all = Scan(first, x) <num_scan_inputs = 1, scan_input_axes = [1],
          scan_input_directions = [1], scan_output_axes = [-1], scan_output_directions = [1],
          body = outer (float[2, 3] h, float[2, 3] xi) => (float[2, 3] next, float[2, 3] out) {
        zero = Constant<value_floats = [0.0, 0.0, 0.0]>()
        sum, out = Scan(zero, xi, h) <num_scan_inputs = 2, body = inner
            (float[3] s, float[3] a, float[3] b) => (float[3] t, float[3] u) {
          p = Mul(a, b) t = Add(s, p) u = Sub(t, a)
        }>
        next = Tanh(out)
      }>
    }"""
    cases = [written(text, x=floats(2, steps, 3), first=floats(2, 3)) for steps in (1, 5)]
    assert_right(cases, device, tmp_path)


def test_functions_are_inlined_and_nodes_are_sorted(tmp_path):
    case = written(
        """main (float[3] x) => (float[3] y) { y = own.twice<slope = 0.5>(t) t = own.twice(x) }
        <domain: "own", opset_import: ["": 18, "own": 1]>
        twice <slope: float = 0.25> (a) => (c) {
          b = own.once<alpha: float = @slope>(a) c = own.once(b)
        }
        <domain: "own", opset_import: ["": 18]>
        once <alpha> (a) => (b) { b = LeakyRelu<alpha: float = @alpha>(a) }""",
        x=np.array([-4e4, 1, 2], np.float32),
    )
    [outcome] = run_cases([case], "interpreter", tmp_path)
    assert difference(outcome, {"y": np.array([-0.5, 1, 2], np.float32)}, 1e-6, 0) is None


def test_what_follows_from_a_size_is_computed_for_each_size(tmp_path):
    text = """sized (float[T, 2] x) => (float[2] y) <int64[1] most = {64}, int64[1] one = {1}> {
      steps = Shape<end = 1>(x) kept = Min(steps, most) at = Sub(kept, one)
      row = Gather(x, at) y = Squeeze(row)
    }"""
    assert_right([written(text, x=floats(steps, 2)) for steps in (5, 100)], "cpu", tmp_path)


def test_an_index_out_of_range_fails_the_call(device, tmp_path):
    x, square = floats(3, 3), np.array([[0, 3, 1]])
    lengths = np.array([-1], np.int32)
    cases = [
        single("Gather", x, np.array([-4])),
        single("GatherElements", x, square, axis=1),
        single("GatherND", x, np.array([[0, 3]])),
        single("ScatterElements", x, square, floats(1, 3), axis=1),
        single("ScatterND", x, np.array([[3]]), floats(1, 3)),
        single("ReverseSequence", x, square[0] + 1),
        single("RNN", floats(2, 1, 3), weights(1, 2, 3), weights(1, 2, 2), None, lengths),
    ]
    for (model, _), outcome in zip(cases, run_cases(cases, device, tmp_path), strict=True):
        assert outcome.code == "INVALID_ARGUMENT"
        assert f"{model.graph.name} node" in outcome.message


def body(nodes, functions=""):
    return written(f"main (float[2, 3] x) => (float[?] y) {{ {nodes} }}{functions}", x=floats(2, 3))


def chain(length, calls):
    """Functions that each call the next so many times."""
    return "".join(
        f'<domain: "own", opset_import: ["": 18, "own": 1]> f{index} (v0) => (v{calls}) {{'
        + " ".join(
            f"v{call + 1} = {f'own.f{index + 1}' if index < length else 'Neg'}(v{call})"
            for call in range(calls)
        )
        + "}"
        for index in range(length + 1)
    )


FOREVER = "body = b (int64 i, bool go, float[2, 3] h) => (bool more, float[2, 3] next)"
REFUSALS = [
    (body("y = Det(x)"), "UNIMPLEMENTED", '"Det" node "y": the engine does not have'),
    (body("y = own.Relu(x)"), "UNIMPLEMENTED", 'no operators of domain "own"'),
    (body("y = Relu<leak = 1>(x)"), "UNIMPLEMENTED", 'its attribute "leak"'),
    (body('y = Gelu<approximate = "fast">(x)'), "UNIMPLEMENTED", 'approximate is "fast"'),
    (body("d = Cast<to = 11>(x) y = Cast<to = 1>(d)"), "UNIMPLEMENTED", "type f64"),
    (body("y = NonZero(x)"), "UNIMPLEMENTED", 'NonZero node "y": its input 0 depends'),
    (
        body("s = ArgMax<keepdims = 0>(x) y = Reshape(x, s)"),
        "UNIMPLEMENTED",
        'Reshape node "y": its input 1 depends',
    ),
    (
        body(
            f"""y = Loop(, , x) <{FOREVER} {{
              next = Neg(h) sum = ReduceSum<keepdims = 0>(h) more = Cast<to = 9>(sum) }}>"""
        ),
        "UNIMPLEMENTED",
        'Loop node "y": its condition depends',
    ),
    (body("y = MatMul(x, x)"), "INVALID_ARGUMENT", 'MatMul node "y": tensors of shapes [2, 3]'),
    (body("y = Add(x, z)"), "INVALID_ARGUMENT", 'nothing defines the value "z"'),
    (body("y = Add(x, z) z = Neg(y)"), "INVALID_ARGUMENT", "cycle"),
    (body("y = Identity(z) z = Identity(y)"), "INVALID_ARGUMENT", "cycle"),
    (body("y = own.f0(x)", chain(40, 1)), "INVALID_ARGUMENT", "over 32 deep"),
    (body("y = own.f0(x)", chain(30, 2)), "UNIMPLEMENTED", "too many nodes"),
    (
        body(f"y = Loop(, , x) <{FOREVER} {{ next = Neg(h) more = Identity(go) }}>"),
        "RESOURCE_EXHAUSTED",
        'Loop node "y"',
    ),
    (
        body("n = Constant<value_int = 1000000000>() y = HannWindow(n)"),
        "RESOURCE_EXHAUSTED",
        'HannWindow node "y"',
    ),
]


def test_a_file_that_cannot_be_taken_names_its_fault(tmp_path):
    outcomes = run_cases([case for case, _, _ in REFUSALS], "interpreter", tmp_path)
    for (_, code, words), outcome in zip(REFUSALS, outcomes, strict=True):
        assert outcome.code == code, outcome.message
        assert words in outcome.message


def test_the_corpus_gives_onnx_runtimes_values(data, device, tmp_path):
    cases = []
    for name, own in json.loads((data / "corpus.json").read_text()).items():
        if not (path := data / f"corpus/{name}.onnx").exists():
            continue
        model, inputs = onnx.load(path), {}
        for port, shape in own["shapes"].items():
            values = RANDOM.uniform(
                *own["ranges"].get(port, (-0.5, 0.5)), [min(n, 8000) for n in shape]
            )
            inputs[port] = np.asarray(values, own.get("dtypes", {}).get(port, "float32"))
        for port in [port for port in inputs if inputs[port].ndim == 0]:
            model.graph.initializer.append(numpy_helper.from_array(inputs.pop(port), port))
        cases.append((model, inputs))
    assert len(cases) >= 11
    assert_right(cases, device, tmp_path)
