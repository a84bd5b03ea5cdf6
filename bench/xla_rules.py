"""ONNX's operators in JAX, by a rule for each."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from jax import lax

Value = Any  # A traced array, a constant as a NumPy array, or a sequence as a tuple.
Attribute = Any  # A number, bytes, or a list of them.
PRECISION = "highest"  # The default allows TF32, which misses the bound of f32.
UNROLLED_STEPS = 64  # A recurrence of up to this many steps is compiled with no loop.


def is_constant(value: Value) -> bool:
    return value is None or isinstance(value, np.ndarray | np.generic)


@dataclass
class Node:
    inputs: list[Value]
    attributes: dict[str, Attribute]
    outputs: int
    opset: int

    def __getitem__(self, index: int) -> Value:
        """An input, or None where it is left out."""
        return self.inputs[index] if index < len(self.inputs) else None

    def get(self, attribute: str, default: Attribute = None) -> Attribute:
        return self.attributes.get(attribute, default)

    def listed(self, attribute: str, index: int, default: Iterable[Any] = ()) -> list[Any]:
        """What older opsets give as an attribute, and newer ones as a constant input."""
        if attribute in self.attributes:
            return list(np.ravel(self.attributes[attribute]).tolist())
        return list(default if self[index] is None else np.ravel(self[index]).tolist())

    def require(self, attribute: str, *allowed: Attribute) -> None:
        """Refuses other values of an attribute. The first is its default."""
        if self.get(attribute, allowed[0]) not in allowed:
            raise NotImplementedError(f"the peer has no rule for {attribute}={self.get(attribute)}")


Rule = Callable[[Node], Value]  # It gives a list for several outputs.


# Maps


def elementwise(function: Callable[..., Value]) -> Rule:
    return lambda node: function(*node.inputs)


def divide(x: Value, y: Value) -> Value:
    if jnp.issubdtype(x.dtype, jnp.integer):
        return lax.div(*jnp.broadcast_arrays(x, y))
    return jnp.divide(x, y)


def power(x: Value, exponent: Value) -> Value:
    return x * x if is_constant(exponent) and np.all(exponent == 2) else jnp.power(x, exponent)


def prelu(x: Value, slope: Value) -> Value:
    return jnp.where(x < 0, x * slope, x)


def hard_sigmoid(x: Value, alpha: float, beta: float) -> Value:
    return jnp.clip(x * alpha + beta, 0, 1)


def clip(node: Node) -> Value:
    return jnp.clip(node[0], node.get("min", node[1]), node.get("max", node[2]))


def cast(node: Node) -> Value:
    dtype = onnx.helper.tensor_dtype_to_np_dtype(node.get("to"))
    return node[0].astype(jax.dtypes.canonicalize_dtype(dtype))


# Changes of layout


def shape_of(node: Node) -> Value:
    return np.array(node[0].shape[node.get("start", 0) : node.get("end")], np.int64)


def unsqueeze(node: Node) -> Value:
    expand_dims = np.expand_dims if is_constant(node[0]) else jnp.expand_dims
    return expand_dims(node[0], tuple(node.listed("axes", 1)))


def reshape(node: Node) -> Value:
    sizes = node.listed("shape", 1)
    return node[0].reshape([size or node[0].shape[axis] for axis, size in enumerate(sizes)])


def flatten(x: Value, axis: int) -> Value:
    return x.reshape(math.prod(x.shape[:axis]), -1)


def expand(node: Node) -> Value:
    return jnp.broadcast_to(node[0], np.broadcast_shapes(node[0].shape, node.listed("shape", 1)))


def gather(node: Node) -> Value:
    axis = node.get("axis", 0)
    return jnp.take(node[0], node[1] % node[0].shape[axis], axis)


def split(node: Node) -> list[Value]:
    axis = node.get("axis", 0)
    equal = [math.ceil(node[0].shape[axis] / node.outputs)] * node.outputs
    return list(jnp.split(node[0], np.cumsum(node.listed("split", 1, equal))[:-1], axis))


def split_to_sequence(node: Node) -> tuple[Value, ...]:
    x, axis = node[0], node.get("axis", 0)
    if node[1] is None and not node.get("keepdims", 1):
        return tuple(jnp.take(x, index, axis) for index in range(x.shape[axis]))
    sizes: Value = np.array(1) if node[1] is None else node[1]
    cuts = np.cumsum(sizes)[:-1] if sizes.ndim else np.arange(sizes, x.shape[axis], sizes)
    return tuple(jnp.split(x, cuts, axis))


def take_slice(node: Node) -> Value:
    starts, ends = (
        np.clip(bounds, -(2**30), 2**30).tolist()  # JAX's indices have 32 bits.
        for bounds in (node.listed("starts", 1), node.listed("ends", 2))
    )
    axes = node.listed("axes", 3, range(len(starts)))
    steps = node.listed("steps", 4, [1] * len(starts))
    index = [slice(None)] * node[0].ndim
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        index[axis] = slice(start, end, step)
    return node[0][tuple(index)]


def pad(node: Node) -> Value:
    x, mode = node[0], node.get("mode", b"constant").decode()
    pads = np.zeros((x.ndim, 2), int)
    pads[node.listed("axes", 3, range(x.ndim))] = np.reshape(node.listed("pads", 1), (2, -1)).T
    cuts = np.maximum(-pads, 0)
    kept = tuple(
        slice(front, size - back) for (front, back), size in zip(cuts, x.shape, strict=True)
    )
    fill = {"constant_values": node.listed("value", 2, [0])[0]} if mode == "constant" else {}
    return jnp.pad(x[kept], np.maximum(pads, 0), mode, **fill)


def scatter(node: Node) -> Value:
    """Constant indices that fill a box in order are a slice's update, which XLA does in place."""
    node.require("reduction", b"none")
    x, indices, updates = node.inputs
    index = tuple(indices[..., axis] for axis in range(indices.shape[-1]))
    if is_constant(indices) and indices.min() >= 0:
        indexed, whole = x.shape[: len(index)], x.shape[len(index) :]
        box = [int(own.max() - own.min() + 1) for own in index] + list(whole)
        in_order = np.all(np.diff(np.ravel(np.ravel_multi_index(index, indexed))) > 0)
        if in_order and math.prod(box) == updates.size:
            corner = [int(own.min()) for own in index] + [0] * len(whole)
            return lax.dynamic_update_slice(x, updates.reshape(box), corner)
    return jnp.asarray(x).at[index].set(updates)


# Reductions and norms


def reduction(function: Callable[..., Value]) -> Rule:
    def rule(node: Node) -> Value:
        node.require("noop_with_empty_axes", 0)
        axes = tuple(node.listed("axes", 1) or range(node[0].ndim))
        return function(node[0], axes, keepdims=bool(node.get("keepdims", 1)))

    return rule


def mean(x: Value, axes: tuple[int, ...], keepdims: bool = True) -> Value:
    count = math.prod(x.shape[axis] for axis in axes)
    return x.sum(axes, keepdims=keepdims) * np.float32(1 / count)


def length(x: Value, axes: tuple[int, ...], keepdims: bool) -> Value:
    return jnp.sqrt((x * x).sum(axes, keepdims=keepdims))


def softmax(function: Callable[..., Value], node: Node) -> Value:
    if node.opset >= 13:
        return function(node[0], node.get("axis", -1))
    return function(flatten(node[0], node.get("axis", 1)), -1).reshape(node[0].shape)


def standardize(node: Node, first_axis: int) -> Value:
    axes = tuple(range(first_axis % node[0].ndim, node[0].ndim))
    centred = node[0] - mean(node[0], axes)
    return centred / jnp.sqrt(mean(centred * centred, axes) + node.get("epsilon", 1e-5))


def by_channel(values: Value, like: Value) -> Value:
    return values.reshape(-1, *[1] * (like.ndim - 2))


def layer_norm(node: Node) -> Value:
    y = standardize(node, node.get("axis", -1)) * node[1]
    return y if node[2] is None else y + node[2]


def instance_norm(node: Node) -> Value:
    x, scale, bias = node.inputs
    return standardize(node, 2) * by_channel(scale, x) + by_channel(bias, x)


def batch_norm(node: Node) -> Value:
    x, scale, bias, average, variance = node.inputs
    scale = scale / np.sqrt(variance + node.get("epsilon", 1e-5))
    return x * by_channel(scale, x) + by_channel(bias - average * scale, x)


# Products


def product(x: Value, weights: Value, bias: Value = None) -> Value:
    """[groups, rows, inputs] by [groups, outputs, inputs], plus [groups, outputs]."""
    y = jnp.einsum("gnk,gmk->gnm", x, weights, precision=PRECISION)
    return y if bias is None else y + bias[:, None]


def matmul(x: Value, y: Value) -> Value:
    if is_constant(y) and y.ndim == 2:
        return product(x.reshape(1, -1, x.shape[-1]), y.T[None]).reshape(*x.shape[:-1], -1)
    return jnp.matmul(x, y, precision=PRECISION)


def gemm(node: Node) -> Value:
    x = node[0].T if node.get("transA") else node[0]
    weights = (node[1] if node.get("transB") else node[1].T) * node.get("alpha", 1)
    y = product(x[None], weights[None])[0]
    return y if node[2] is None else y + node[2] * node.get("beta", 1)


def einsum(node: Node) -> Value:
    return jnp.einsum(node.get("equation").decode(), *node.inputs, precision=PRECISION)


def window(node: Node) -> tuple[Value, Value, Value]:
    """A convolution's strides, dilations, and pads as [axes, 2]."""
    node.require("auto_pad", b"NOTSET", b"VALID")
    axes = node[0].ndim - 2
    pads = np.reshape(node.get("pads", [0] * 2 * axes), (2, axes)).T
    return node.get("strides", [1] * axes), node.get("dilations", [1] * axes), pads


def convolve(node: Node, weights: Value, pads: Value, **spacing: Value) -> Value:
    y = lax.conv_general_dilated(
        node[0],
        weights,
        padding=[tuple(pair) for pair in pads.tolist()],
        feature_group_count=node.get("group", 1),
        precision=PRECISION,
        **spacing,
    )
    return y if node[2] is None else y + by_channel(node[2], y)


def conv(node: Node) -> Value:
    strides, dilations, pads = window(node)
    return convolve(node, node[1], pads, window_strides=strides, rhs_dilation=dilations)


def conv_transpose(node: Node) -> Value:
    """A convolution with the mirrored kernel, over an input that is spread out by the strides."""
    node.require("output_shape", None)
    strides, dilations, pads = window(node)
    kernel = node[1].shape[2:]
    grouped = node[1].reshape(node.get("group", 1), -1, *node[1].shape[1:]).swapaxes(1, 2)
    mirrored = np.flip(grouped, tuple(range(3, grouped.ndim))).reshape(-1, *grouped.shape[2:])
    pads = ((np.array(kernel) - 1) * dilations)[:, None] - pads
    pads[:, 1] += node.get("output_padding", 0)
    ones = [1] * len(kernel)
    return convolve(
        node, mirrored, pads, window_strides=ones, lhs_dilation=strides, rhs_dilation=dilations
    )


def dft(node: Node) -> Value:
    x = node[0]
    signal = x[..., 0] + 1j * x[..., 1] if x.shape[-1] == 2 else x[..., 0]
    axis = node.listed("axis", 2, [1 if node.opset < 20 else -2])[0] % x.ndim
    forward = jnp.fft.rfft if node.get("onesided") else jnp.fft.fft
    transform = jnp.fft.ifft if node.get("inverse") else forward
    y = transform(signal, None if node[1] is None else node[1].item(), axis)
    return jnp.stack([y.real, y.imag], -1)


# Recurrences. A cell takes its state, and the gates' products with the input and with that state.

State = tuple[Value, ...]
Cell = Callable[[State, Value, Value], State]


def lstm_cell(state: State, fed: Value, own: Value) -> State:
    enter, leave, forget, new = map(jnp.add, jnp.split(fed, 4, -1), jnp.split(own, 4, -1))
    c = jax.nn.sigmoid(forget) * state[1] + jax.nn.sigmoid(enter) * jnp.tanh(new)
    return jax.nn.sigmoid(leave) * jnp.tanh(c), c


def gru_cell(state: State, fed: Value, own: Value) -> State:
    fed_update, fed_reset, fed_new = jnp.split(fed, 3, -1)
    own_update, own_reset, own_new = jnp.split(own, 3, -1)
    new = jnp.tanh(fed_new + jax.nn.sigmoid(fed_reset + own_reset) * own_new)
    return (new + jax.nn.sigmoid(fed_update + own_update) * (state[0] - new),)


def recur(node: Node, cell: Cell, first: State) -> list[Value]:
    """Both directions run in one scan, and the input's product is made for all steps at once."""
    node.require("direction", b"forward", b"bidirectional")
    node.require("layout", 0)
    x, input_weights, state_weights = node.inputs[:3]
    (steps, rows, _), (directions, gates, hidden) = x.shape, state_weights.shape
    bias = np.zeros((directions, 2 * gates), np.float32) if node[3] is None else node[3]
    directed = jnp.stack([x, x[::-1]][:directions]).reshape(directions, steps * rows, -1)
    fed = product(directed, input_weights, bias[:, :gates])
    fed = fed.reshape(directions, steps, rows, gates).swapaxes(0, 1)

    def step(state: State, fed_now: Value) -> tuple[State, Value]:
        state = cell(state, fed_now, product(state[0], state_weights, bias[:, gates:]))
        return state, state[0]

    zeros = np.zeros((directions, rows, hidden), np.float32)
    first = tuple(zeros if value is None else value for value in first)
    last, y = lax.scan(step, first, fed, unroll=steps <= UNROLLED_STEPS)
    return [jnp.stack([y[:, 0], y[::-1, -1]][:directions], 1), *last]


def gru(node: Node) -> list[Value]:
    if not node.get("linear_before_reset"):
        raise NotImplementedError("the peer has no rule for a GRU with linear_before_reset=0")
    return recur(node, gru_cell, (node[5],))


MAPS: dict[str, Callable[..., Value]] = {
    "Abs": jnp.abs,
    "Add": jnp.add,
    "And": jnp.logical_and,
    "Cos": jnp.cos,
    "Div": divide,
    "Equal": jnp.equal,
    "Erf": lax.erf,
    "Exp": jnp.exp,
    "Floor": jnp.floor,
    "Greater": jnp.greater,
    "HardSwish": jax.nn.hard_swish,
    "Identity": lambda x: x,
    "Less": jnp.less,
    "Log": jnp.log,
    "Max": lambda *values: reduce(jnp.maximum, values),
    "Min": lambda *values: reduce(jnp.minimum, values),
    "Mul": jnp.multiply,
    "Neg": jnp.negative,
    "Not": jnp.logical_not,
    "Or": jnp.logical_or,
    "Pow": power,
    "PRelu": prelu,
    "Reciprocal": jnp.reciprocal,
    "Relu": jax.nn.relu,
    "Sigmoid": jax.nn.sigmoid,
    "Sign": jnp.sign,
    "Sin": jnp.sin,
    "Softplus": jax.nn.softplus,
    "Sqrt": jnp.sqrt,
    "Sub": jnp.subtract,
    "Sum": lambda *values: reduce(jnp.add, values),
    "Tanh": jnp.tanh,
    "Where": jnp.where,
}

RULES: dict[str, Rule] = {name: elementwise(function) for name, function in MAPS.items()} | {
    "BatchNormalization": batch_norm,
    "Cast": cast,
    "Clip": clip,
    "Concat": lambda node: jnp.concatenate(node.inputs, node.get("axis")),
    "Conv": conv,
    "ConvTranspose": conv_transpose,
    "DFT": dft,
    "Einsum": einsum,
    "Elu": lambda node: jax.nn.elu(node[0], node.get("alpha", 1.0)),
    "Expand": expand,
    "Flatten": lambda node: flatten(node[0], node.get("axis", 1)),
    "Gather": gather,
    "Gelu": lambda node: jax.nn.gelu(node[0], node.get("approximate") == b"tanh"),
    "Gemm": gemm,
    "GRU": gru,
    "HardSigmoid": lambda node: hard_sigmoid(
        node[0], node.get("alpha", 0.2), node.get("beta", 0.5)
    ),
    "InstanceNormalization": instance_norm,
    "LayerNormalization": layer_norm,
    "LeakyRelu": lambda node: prelu(node[0], node.get("alpha", 0.01)),
    "LogSoftmax": partial(softmax, jax.nn.log_softmax),
    "LSTM": lambda node: recur(node, lstm_cell, (node[5], node[6])),
    "MatMul": lambda node: matmul(node[0], node[1]),
    "Pad": pad,
    "ReduceL2": reduction(length),
    "ReduceMax": reduction(jnp.max),
    "ReduceMean": reduction(mean),
    "ReduceMin": reduction(jnp.min),
    "ReduceSum": reduction(jnp.sum),
    "Reshape": reshape,
    "ScatterND": scatter,
    "SequenceAt": lambda node: node[0][node[1].item()],
    "Shape": shape_of,
    "Size": lambda node: np.array(node[0].size, np.int64),
    "Slice": take_slice,
    "Softmax": partial(softmax, jax.nn.softmax),
    "Split": split,
    "SplitToSequence": split_to_sequence,
    "Squeeze": lambda node: jnp.squeeze(node[0], tuple(node.listed("axes", 1)) or None),
    "Tile": lambda node: jnp.tile(node[0], node.listed("repeats", 1)),
    "Transpose": lambda node: jnp.transpose(node[0], node.get("perm")),
    "Unsqueeze": unsqueeze,
}
