"""Runs an ONNX file on PyTorch's operators in the default type, so that autograd is its oracle.

It has the operators of the corpus, by ONNX's specification, and shares no code with Rondo.
"""

import operator

import onnx
import torch
from onnx import helper, numpy_helper
from torch.nn import functional


def tensor_of(proto):
    tensor = torch.from_numpy(numpy_helper.to_array(proto).copy())
    return tensor.to(torch.get_default_dtype()) if tensor.is_floating_point() else tensor


def padded(x, pads, value=0.0, mode="constant"):
    """`pads` are ONNX's, for the last axes."""
    pairs = list(zip(pads[: len(pads) // 2], pads[len(pads) // 2 :], strict=True))
    if mode == "reflect":
        return functional.pad(x.unsqueeze(0), pairs[-1], mode).squeeze(0)
    return functional.pad(x, [size for pair in reversed(pairs) for size in pair], value=value)


def conv(x, w, b=None, *, strides=1, dilations=1, group=1, pads=(), **_):
    run = functional.conv1d if x.dim() == 3 else functional.conv2d
    return run(padded(x, pads), w, b, strides, 0, dilations, group)


def conv_transpose(x, w, b=None, *, strides=1, dilations=1, group=1, pads, output_padding=0, **_):
    run = functional.conv_transpose1d if x.dim() == 3 else functional.conv_transpose2d
    return run(x, w, b, strides, pads[: len(pads) // 2], output_padding, group, dilations)


def recurrence(cell, x, w, r, b, first):
    ys, lasts = [], []
    for way in range(len(w)):
        zeros = x.new_zeros(x.shape[1], r.shape[2])
        state = [zeros if one is None else one[way] for one in first]
        fed_bias, own_bias = (0, x.new_zeros(w.shape[1])) if b is None else b[way].chunk(2)
        fed, y = x @ w[way].T + fed_bias, []
        for step in fed.flip(0) if way else fed:
            state = cell(step, state[0] @ r[way].T + own_bias, *state)
            y.append(state[0])
        ys.append(torch.stack(y[::-1] if way else y))
        lasts.append(state)
    return torch.stack(ys, 1), *map(torch.stack, zip(*lasts, strict=True))


def lstm(x, w, r, b=None, lengths=None, h=None, c=None, peepholes=None, **_):
    def cell(fed, own, _, c):
        i, o, f, g = (fed + own).chunk(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        return o.sigmoid() * c.tanh(), c

    assert lengths is None or (lengths == len(x)).all()
    assert peepholes is None or not peepholes.any()
    return recurrence(cell, x, w, r, b, (h, c))


def gru(x, w, r, b=None, lengths=None, h=None, *, linear_before_reset, **_):
    def cell(fed, own, h):
        (z, reset, n), (own_z, own_reset, own_n) = fed.chunk(3, 1), own.chunk(3, 1)
        n = (n + (reset + own_reset).sigmoid() * own_n).tanh()
        return (n + (z + own_z).sigmoid() * (h - n),)

    assert lengths is None
    assert linear_before_reset
    return recurrence(cell, x, w, r, b, (h,))


def sliced(x, starts, ends, axes=None, steps=None):
    for at in range(len(starts)):
        axis = at if axes is None else int(axes[at])
        part = slice(int(starts[at]), int(ends[at]), 1 if steps is None else int(steps[at]))
        x = x.index_select(axis, torch.tensor(range(x.shape[axis])[part], dtype=torch.long))
    return x


def unsqueeze(x, axes):
    for axis in sorted(int(axis) % (x.dim() + len(axes)) for axis in axes):
        x = x.unsqueeze(axis)
    return x


def gather(x, indices, axis=0):
    axis %= x.dim()
    taken = x.index_select(axis, indices.flatten().long() % x.shape[axis])
    return taken.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def dft(x, length=None, *, axis=1, inverse=0, onesided=0):
    signal = x[..., 0] if x.shape[-1] == 1 else torch.view_as_complex(x.contiguous())
    run = torch.fft.ifft if inverse else torch.fft.rfft if onesided else torch.fft.fft
    return torch.view_as_real(run(signal, None if length is None else int(length), axis))


def divide(a, b):
    return a / b if a.is_floating_point() else a.div(b, rounding_mode="trunc")


def gemm(a, b, c=0, *, alpha=1, beta=1, transB=0):
    return alpha * a @ (b.T if transB else b) + beta * c


def split_to_sequence(x, sizes=None, *, axis=0, keepdims=1):
    if sizes is None and not keepdims:
        return list(x.unbind(axis))
    return list(x.split(1 if sizes is None else sizes.tolist(), axis))


def reduction(reduce):
    return lambda x, given=None, *, axes=None, keepdims=1, **_: reduce(
        x, dim=axes or given.tolist(), keepdim=bool(keepdims)
    )


RULES = {
    **{name: getattr(torch, name.lower()) for name in ("Abs", "Relu", "Sigmoid", "Sign", "Sqrt")},
    **{
        name: getattr(torch, name.lower())
        for name in ("Add", "MatMul", "Mul", "Pow", "Sub", "Tanh")
    },
    "BatchNormalization": lambda x, scale, bias, mean, variance, *, epsilon, **_: (
        functional.batch_norm(x, mean, variance, scale, bias, eps=epsilon)
    ),
    "Cast": lambda x, *, to: x.to(
        {1: torch.get_default_dtype(), 9: torch.bool}.get(to, torch.long)
    ),
    "Clip": lambda x, least=None, most=None: x.clamp(least, most),
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "ConstantOfShape": lambda shape, *, value: tensor_of(value).reshape(()).expand(shape.tolist()),
    "Conv": conv,
    "ConvTranspose": conv_transpose,
    "DFT": dft,
    "Div": divide,
    "Einsum": lambda *parts, equation: torch.einsum(equation.decode(), *parts),
    "Elu": functional.elu,
    "Equal": operator.eq,
    "GRU": gru,
    "Gather": gather,
    "Gemm": gemm,
    "Identity": lambda x: x,
    "InstanceNormalization": lambda x, scale, bias, *, epsilon: functional.instance_norm(
        x, weight=scale, bias=bias, eps=epsilon
    ),
    "LSTM": lstm,
    "LeakyRelu": lambda x, *, alpha: functional.leaky_relu(x, alpha),
    "LogSoftmax": lambda x, *, axis: x.log_softmax(axis),
    "MaxPool": lambda x, *, kernel_shape, strides, **_: functional.max_pool1d(
        x, kernel_shape, strides
    ),
    "Not": operator.invert,
    "PRelu": lambda x, slope: torch.where(x > 0, x, x * slope),
    "Pad": lambda x, pads, value=None, *, mode=b"constant": padded(
        x, pads.tolist(), 0.0 if value is None else float(value), mode.decode()
    ),
    "ReduceL2": reduction(torch.linalg.vector_norm),
    "ReduceMean": reduction(torch.mean),
    "Reshape": lambda x, shape, **_: x.reshape(
        [size or x.shape[at] for at, size in enumerate(shape.tolist())]
    ),
    "ScatterND": lambda x, places, updates, **_: x.index_put(places.unbind(-1), updates),
    "SequenceAt": lambda parts, at: parts[int(at)],
    "Shape": lambda x: torch.tensor(x.shape, dtype=torch.long),
    "Size": lambda x: torch.tensor(x.numel()),
    "Slice": sliced,
    "Softmax": lambda x, *, axis=-1: x.softmax(axis),
    "Split": lambda x, sizes=None, *, axis=0, num_outputs: (
        x.chunk(num_outputs, axis) if sizes is None else x.split(sizes.tolist(), axis)
    ),
    "SplitToSequence": split_to_sequence,
    "Squeeze": lambda x, axes=None: (
        x.squeeze() if axes is None else x.squeeze(tuple(map(int, axes)))
    ),
    "Transpose": lambda x, *, perm: x.permute(perm),
    "Unsqueeze": unsqueeze,
}


class File:
    """`weights` are those of its constants that `names` has."""

    def __init__(self, path, names):
        self.graph, self.constants = onnx.load(path).graph, {}
        self._read_constants(self.graph)
        self.weights = {
            name: self.constants[name].requires_grad_() for name in names if name in self.constants
        }

    def _read_constants(self, graph):
        self.constants |= {tensor.name: tensor_of(tensor) for tensor in graph.initializer}
        for node in graph.node:
            if node.op_type == "Constant":
                self.constants[node.output[0]] = tensor_of(node.attribute[0].t)
            for branch in node.attribute if node.op_type == "If" else ():
                self._read_constants(branch.g)

    def __call__(self, inputs):
        values = {"": None} | self.constants | inputs
        return dict(
            zip(
                [output.name for output in self.graph.output],
                self._run(self.graph, values),
                strict=True,
            )
        )

    def _run(self, graph, values):
        sources = {name: node for node in graph.node for name in node.output}
        # In the file's order, since a branch reads what lies before it without naming that.
        pending = list(sources)[::-1]
        while pending:
            if pending[-1] in values:
                pending.pop()
            elif missing := [name for name in sources[pending[-1]].input if name not in values]:
                pending += missing
            else:
                self._compute(sources[pending[-1]], values)
        return [values[output.name] for output in graph.output]

    def _compute(self, node, values):
        options = {own.name: helper.get_attribute_value(own) for own in node.attribute}
        inputs = [values[name] for name in node.input]
        if node.op_type == "If":
            results = tuple(
                self._run(options["then_branch" if inputs[0] else "else_branch"], values)
            )
        else:
            counted = {"num_outputs": len(node.output)} if node.op_type == "Split" else {}
            results = RULES[node.op_type](*inputs, **options | counted)
        named = zip(node.output, results if isinstance(results, tuple) else [results], strict=False)
        values |= {name: value for name, value in named if name}
