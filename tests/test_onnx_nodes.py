"""ONNX's own tests of single operators: each passes, or is declined by name."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import pytest
from harness import ROOT
from onnx import helper, numpy_helper
from onnx.backend.test.loader import load_model_tests
from onnx_cases import difference, on_onnxruntime, run_cases

# The standard operators that have tests, and that the engine leaves to the fallback.
DECLINED = set(
    """
    AffineGrid Attention Bernoulli BitCast ConvInteger DeformConv DequantizeLinear DequantizePacked
    Det DynamicQuantizeLinear GridSample GroupedMatMul ImageDecoder LinearAttention MatMulInteger
    NegativeLogLikelihoodLoss NonMaxSuppression Pack QLinearConv QLinearMatMul QuantizeLinear
    RandomUniformLike RoiAlign RotaryEmbedding SoftmaxCrossEntropyLoss TfIdfVectorizer Unique Unpack
    """.split()  # noqa: SIM905
)
# Releases of ONNX contradict each other on what these expect, so ONNX Runtime decides.
DISPUTED = {
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
    "test_maxunpool_export_with_output_shape",
    "test_resize_downsample_scales_cubic_align_corners",
    "test_resize_downsample_scales_linear_align_corners",
}
DEPENDS_ON_DATA = "depends on the elements of the model's inputs"


@dataclass
class NodeTest:
    name: str
    model: onnx.ModelProto
    inputs: dict
    wanted: dict
    rtol: float
    atol: float


def read_value(path, declared):
    kind = declared.type.WhichOneof("value")
    message, convert = {
        "tensor_type": (onnx.TensorProto, numpy_helper.to_array),
        "sequence_type": (onnx.SequenceProto, numpy_helper.to_list),
        "optional_type": (onnx.OptionalProto, numpy_helper.to_optional),
    }[kind]
    return convert(message.FromString(path.read_bytes()))


def as_array(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return value if value is None or isinstance(value, list) else np.asarray(value)


def load(test):
    """Older packages keep their tests in folders, and newer ones make them."""
    if test.model is not None:
        model, values = test.model, test.data_sets[0]
    else:
        model = onnx.load(Path(test.model_dir, "model.onnx"))
        folder = Path(test.model_dir, "test_data_set_0")
        values = [
            [read_value(folder / f"{side}_{index}.pb", port) for index, port in enumerate(ports)]
            for side, ports in (("input", model.graph.input), ("output", model.graph.output))
        ]
    inputs, wanted = (
        {port.name: as_array(value) for port, value in zip(ports, own, strict=True)}
        for ports, own in zip((model.graph.input, model.graph.output), values, strict=True)
    )
    for opset in model.opset_import:  # A test names its operator's last change, as Not's opset 1.
        opset.version = max(opset.version, 7 if opset.domain == "" else 1)
    if test.name in DISPUTED:
        wanted = on_onnxruntime(model, inputs)
    rtol, atol = test.rtol, test.atol
    if any(
        port.type.tensor_type.elem_type == onnx.TensorProto.BFLOAT16 for port in model.graph.output
    ):
        rtol = 2**-6  # As in ONNX's own runner.
    if model.graph.node[0].op_type in ("DFT", "STFT"):
        # What these expect was itself computed in f32: it has 2e-7 where the true value is 0.
        atol = np.finfo(np.float32).eps * max(np.abs(y).max() for y in wanted.values())
    return with_tensor_ports(NodeTest(test.name, model, inputs, wanted, rtol, atol))


def with_tensor_ports(test):
    """A port is a tensor, so each sequence or optional is put together and taken apart inside."""
    graph = test.model.graph

    def add(kind, inputs, output):
        graph.node.append(helper.make_node(kind, inputs, [output]))

    def ports_of(arrays):
        return [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
            for name, a in arrays.items()
        ]

    for side, arrays in (("input", test.inputs), ("output", test.wanted)):
        ports = getattr(graph, side)
        for port in [port for port in ports if not port.type.HasField("tensor_type")]:
            ports.remove(port)
            name, value = port.name, arrays.pop(port.name)
            listed = value if isinstance(value, list) else [] if value is None else [value]
            parts = {f"{name}/{index}": np.asarray(part) for index, part in enumerate(listed)}
            if side == "input" and isinstance(value, list):
                add("SequenceConstruct" if parts else "SequenceEmpty", list(parts), name)
            elif side == "input":
                add("Optional", list(parts), name)
            elif isinstance(value, list):
                for index, part in enumerate(parts):
                    graph.initializer.append(numpy_helper.from_array(np.array(index), part + "/at"))
                    add("SequenceAt", [name, part + "/at"], part)
                add("SequenceLength", [name], name + "/length")
                parts[name + "/length"] = np.array(len(value))
            else:
                add("OptionalGetElement", [name], name + "/0")
            arrays.update(parts)
            ports.extend(ports_of(parts))
    return test


def fix_operands(test, first):
    """Makes initializers of the inputs from `first` on that can be axes, sizes or scales."""
    for port in list(test.model.graph.input)[first:]:
        array = test.inputs.get(port.name)
        if array is not None and (array.dtype.kind in "bi" or (array.ndim < 2 and array.size < 9)):
            array = test.inputs.pop(port.name)
            test.model.graph.initializer.append(numpy_helper.from_array(array, port.name))


def reason_of(outcome):
    """Why a test was declined, or None where that is no reason that the docs give."""
    if outcome.code != "UNIMPLEMENTED":
        return None
    if re.search(r"no (tensors|ports) of", outcome.message):
        return "an exotic type"
    if DEPENDS_ON_DATA in outcome.message:
        return "a shape that depends on data"
    if "no operators of domain" in outcome.message:
        return "another domain"
    if "no random numbers" in outcome.message:
        return "`Dropout` in training"
    named = re.findall(r'(\w+)"? node "', outcome.message)
    return "an operator that the engine lacks" if named and named[-1] in DECLINED else None


@pytest.fixture(scope="session")
def sorted_tests(tmp_path_factory):
    """The interpreter's outcome of each test, and whether its operands had to be constants."""
    folder = tmp_path_factory.mktemp("nodes")
    tests = [load(test) for test in load_model_tests(kind="node")]
    results = {}
    for first in (None, 1, 0):
        for test in tests if first is not None else ():
            fix_operands(test, first)
        outcomes = run_cases([(test.model, test.inputs) for test in tests], "interpreter", folder)
        for test, outcome in zip(tests, outcomes, strict=True):
            results[test.name] = (test, outcome, first is not None)
        tests = [test for test in tests if DEPENDS_ON_DATA in results[test.name][1].message]
    return list(results.values())


def failures(tests, outcomes):
    found = {
        test.name: difference(outcome, test.wanted, test.rtol, test.atol)
        for test, outcome in zip(tests, outcomes, strict=True)
    }
    return "\n".join(f"{name}: {fault}" for name, fault in found.items() if fault)


def test_each_passes_on_the_interpreter_or_is_declined_for_a_known_reason(sorted_tests):
    taken = [(test, outcome) for test, outcome, _ in sorted_tests if not reason_of(outcome)]
    assert len(taken) > 1000
    found = failures(*zip(*taken, strict=True))
    assert not found, found


def test_each_that_is_imported_passes_on_the_engine(sorted_tests, device, tmp_path):
    tests = [test for test, outcome, _ in sorted_tests if outcome.code == "OK"]
    found = failures(tests, run_cases([(t.model, t.inputs) for t in tests], device, tmp_path))
    assert not found, found


def test_the_docs_give_the_counts(sorted_tests):
    page = (ROOT / "docs/operators.md").read_text()
    if f"`onnx` {onnx.__version__}" not in page:
        pytest.skip("the docs count the tests of another version")
    passes = ("passes", "passes once its axes, sizes or scales are constants")
    counts = Counter(
        f"declined: {reason_of(outcome)}" if reason_of(outcome) else passes[fixed]
        for _, outcome, fixed in sorted_tests
    )
    for row, count in {**counts, "all": len(sorted_tests)}.items():
        assert f"| {row} | {count:,} |" in page, counts
