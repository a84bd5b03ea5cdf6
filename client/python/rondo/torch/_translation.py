"""From a PyTorch module to a native model that is checked to compute the same."""

import itertools
import math
import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from operator import length_hint
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from rondo.torch._tracing import ACTIVATIONS, Chain, Tracer, child, tensors_in

# Unequal, so that no axis passes for the other.
_STEPS, _BATCH = 7, 3
# Primes, so that no reshaping for one size succeeds by chance.
_LARGE = (2053, 1021, 509, 251, 127, 61, 31)
_MOST_VALUES = 1 << 24  # Of the widest layer's outputs, at such a size.


@dataclass
class NativeModel:
    before: Chain
    stack: nn.RNNBase  # PyTorch's own class, whatever the module's was.
    after: Chain
    weights: dict[str, Tensor]
    last_step: bool = False
    batch_first: bool = False  # Whether the module takes x so.

    def run(self, x: Tensor) -> Tensor:
        """What a server computes from x [steps, batch, ...]."""
        y = self.stack(self._apply(self.before, x))[0]
        return self._apply(self.after, y[-1] if self.last_step else y)

    def config(self) -> dict[str, Any]:
        after = [{"lastStep": True}] * self.last_step + _listed(self.after)
        activation = getattr(self.stack, "nonlinearity", None)
        recurrent = {"activation": activation} if activation else {}
        parts = {"before": _listed(self.before), "recurrent": recurrent, "after": after}
        return {key: part for key, part in parts.items() if part}

    def _apply(self, layers: Chain, x: Tensor) -> Tensor:
        for layer in layers:
            if layer.kind == "activation":
                x = getattr(x, layer.name)(*[-1] * layer.name.endswith("softmax"))
                continue
            weight = self.weights[child(layer.name, "weight")]
            if layer.kind == "embedding":
                x = weight[x.long()]
            else:
                bias = self.weights.get(child(layer.name, "bias"))
                x = nn.functional.linear(x.to(weight.dtype), weight, bias)
        return x


def _listed(layers: Chain) -> list[dict[str, Any]]:
    return [
        {one.kind: one.name} | ({} if one.padding_id is None else {"paddingId": one.padding_id})
        for one in layers
    ]


def _refuse(cause: str) -> NoReturn:
    raise ValueError(
        f"a native model cannot express this module: {cause}. It has an embedding, linear layers "
        f"and activations ({', '.join(ACTIVATIONS)}) in a row around one recurrent stack. Save "
        "that part alone and call it through rondo.torch.Remote, or export the module to ONNX"
    )


def translate(module: nn.Module, example: tuple[Any, ...] | None) -> NativeModel:
    if not any(isinstance(one, nn.RNNBase | nn.RNNCellBase) for one in module.modules()):
        _refuse("it has no nn.LSTM, nn.GRU or nn.RNN, nor one of their cells")
    with _evaluating(module):
        arguments, tracer, output = _trace(module, example)
        model = _assemble(module, _chain_of(tracer, output), tracer.weights)
        axis = _find_steps(model, arguments[0], output)
    model.batch_first = axis == 1
    _check_other_sizes(module, model, arguments, output.shape)
    return model


def _check_other_sizes(
    module: nn.Module, model: NativeModel, arguments: tuple[Any, ...], y_shape: torch.Size
) -> None:
    axis = int(model.batch_first)

    def run(steps: int, batch: int) -> tuple[Tensor, Tensor] | None:
        """Its x and its output, unless it does not take that size."""
        resized = _resize(_resize(arguments, axis, steps, True), 1 - axis, batch, False)
        with _evaluating(module):
            try:
                tracer, output = _watch(module, *resized)
            except Exception:
                return None
        _chain_of(tracer, output)
        return resized[0].transpose(0, axis), output

    def check(steps: int, batch: int) -> bool:
        found = run(steps, batch)
        if found is None:
            return False
        overflows = steps in _LARGE and not found[1].isfinite().all()  # As a ReLU RNN may.
        with torch.no_grad():
            if not overflows and not _agrees(model, *found):
                _refuse(
                    f"at {steps} steps, its output differs from that of its layers, for a batch "
                    f"of {batch}"
                )
        return True

    steps, batch = arguments[0].transpose(0, axis).shape[:2]
    # A stack forgets how a long input began, and at one length any step may pass for the last.
    for own in (2, steps + 1, 1):
        check(own, batch)
    wider = run(steps, batch + 1)
    fixed = wider is None or wider[1].shape == y_shape  # It is written for one size of batch.
    tokens = _MOST_VALUES // max(max(weight.shape) for weight in model.weights.values())
    series = [[(size, batch if fixed else 2) for size in _LARGE]]
    if not fixed:
        check(steps, 1)
        series += [[(2, size) for size in _LARGE], [(size, 31) for size in _LARGE[-3:]]]
    for sizes in series:  # Of each, the largest that it takes.
        any(check(*size) for size in sizes if math.prod(size) <= tokens)


def _find_steps(model: NativeModel, x: Tensor, output: Tensor) -> int:
    """Their axis in x. Also settles whether the model keeps the last alone."""
    for model.last_step, axis in itertools.product((False, True), (0, 1)):
        if _agrees(model, x.transpose(0, axis), output):
            return axis
    layers = [*(one.name for one in model.before), "the stack", *(one.name for one in model.after)]
    _refuse(
        f"its output differs from that of its layers ({', '.join(layers)}) at every step and at "
        "the last. Causes are a part of the steps, the final states of both directions or of "
        "several layers, a softmax over another axis, and a cell of its own"
    )


def _resize(arguments: tuple[Any, ...], axis: int, size: int, of_steps: bool) -> tuple[Any, ...]:
    """The arguments of forward, with another size along that axis of x."""
    shape = arguments[0].shape
    if size == shape[axis]:
        return arguments
    picks = [*range(shape[axis]), *random.Random(0).choices(range(shape[axis]), k=size)][:size]

    def resized(one: Any) -> Any:  # noqa: ANN401
        if isinstance(one, Tensor) and one.shape[:2] == shape[:2]:
            return one.index_select(axis, torch.tensor(picks).to(one.device))
        if isinstance(one, Tensor | list) and not of_steps and length_hint(one) == shape[axis]:
            return one[picks] if isinstance(one, Tensor) else [one[pick] for pick in picks]
        if isinstance(one, Tensor):
            return one.masked_fill(one == shape[axis], size) if of_steps else one
        if isinstance(one, list):
            return [resized(part) for part in one]
        return size if isinstance(one, int) and one == shape[axis] else one

    return tuple(map(resized, arguments))


@contextmanager
def _evaluating(module: nn.Module) -> Iterator[None]:
    """Turns dropout off. Leaves the random numbers, and a state that it carries, as they were."""
    kept = [(own, own.copy()) for one in module.modules() for own in (vars(one), one._buffers)]
    try:
        with torch.random.fork_rng(devices=[]), torch.no_grad(), parametrize.cached():
            torch.default_generator.manual_seed(0)
            module.eval()
            yield
    finally:
        for own, earlier in kept:
            own.clear()
            own.update(earlier)


def _guesses(module: nn.Module) -> Iterator[tuple[Tensor]]:
    """An input for each layer that may be the first."""
    for layer in module.modules():
        if isinstance(layer, nn.Embedding):
            yield (torch.randint(layer.num_embeddings, (_STEPS, _BATCH)).to(layer.weight.device),)
    for layer in module.modules():
        if isinstance(layer, nn.Linear | nn.RNNBase | nn.RNNCellBase):
            width = layer.in_features if isinstance(layer, nn.Linear) else layer.input_size
            # Wide enough to reach where an activation saturates or is clamped.
            yield (3 * torch.randn(_STEPS, _BATCH, width).to(next(layer.parameters())),)


def _call(module: nn.Module, x: Tensor, *others: object) -> Tensor:
    if isinstance(module, nn.RNNCellBase):
        state, outputs = None, []
        for step in x:
            state = module(step, state)
            outputs.append(next(tensors_in(state)))
        return torch.stack(outputs)
    result = module(x, *others)
    first = result[0] if type(result) in (tuple, list) and result else result
    if isinstance(first, PackedSequence):
        return pad_packed_sequence(first)[0]
    for tensor in tensors_in(result):
        return tensor
    raise TypeError(f"it returns {type(result).__name__}, with no tensor")


def _watch(module: nn.Module, x: Tensor, *others: object) -> tuple[Tracer, Tensor]:
    own = x.clone()  # The module may write to it.
    tracer = Tracer(module, own)
    with tracer:
        return tracer, _call(module, own, *others)


def _trace(
    module: nn.Module, example: tuple[Any, ...] | None
) -> tuple[tuple[Any, ...], Tracer, Tensor]:
    if example is not None:
        _check_example(example)
    failures = []
    for arguments in _guesses(module) if example is None else [example]:
        try:
            return arguments, *_watch(module, *arguments)
        except Exception as failure:
            if example is not None:
                raise
            failures.append(failure)
    raise ValueError(
        f"the module's forward does not run on a batch of sequences alone ({failures[0]}); "
        "pass its arguments as example=(x, ...)"
    ) from failures[0]


def _check_example(example: tuple[Any, ...]) -> None:
    x = example[0] if example else None
    if not isinstance(x, Tensor) or x.dim() != 2 + x.is_floating_point() or min(x.shape[:2]) < 2:
        raise ValueError(
            "the example needs to begin with a tensor of two sequences of two steps at least, "
            "with no padding: floats with three axes, or token ids with two"
        )
    if any(x.diff(dim=axis).eq(0).all() for axis in (0, 1)):
        raise ValueError("the example needs steps and sequences that differ, such as random ones")


def _chain_of(tracer: Tracer, output: Tensor) -> Chain:
    if tracer.objection:
        _refuse(f"its forward {tracer.objection}")
    chain = tracer.chain_of(output)
    if chain is None:
        _refuse("its first output is not computed from its first argument by PyTorch's functions")
    for layer in chain:
        if layer.kind == "foreign":
            _refuse(f"its forward uses {layer.name}")
    return chain


def _assemble(module: nn.Module, chain: Chain, weights: dict[str, Tensor]) -> NativeModel:
    stacks = [index for index, layer in enumerate(chain) if layer.kind == "stack"]
    if len(stacks) != 1:
        names = "".join(f' "{chain[index].name}"' for index in stacks)
        _refuse(f"its input goes through {len(stacks)} recurrent stacks{names}")
    if any(layer.kind == "embedding" for layer in chain[1:]):
        _refuse("it has an embedding that does not come first")
    used = {
        name: weights[name]
        for layer in chain
        for part in {"embedding": ["weight"], "linear": ["weight", "bias"]}.get(layer.kind, [])
        if (name := child(layer.name, part)) in weights
    }
    path = chain[stacks[0]].name
    stack, own = _plain_stack(module.get_submodule(path))
    used |= {child(path, name): tensor for name, tensor in own.items()}
    return NativeModel(chain[: stacks[0]], stack, chain[stacks[0] + 1 :], used)


def _plain_stack(given: nn.Module) -> tuple[nn.RNNBase, dict[str, Tensor]]:
    """PyTorch's own stack with those weights, and the weights by their names in `given`."""
    kind: type[nn.RNNBase] = nn.RNN
    if isinstance(given, nn.LSTM | nn.LSTMCell):
        kind = nn.LSTM
    elif isinstance(given, nn.GRU | nn.GRUCell):
        kind = nn.GRU
    keys = ("input_size", "hidden_size", "bias", "num_layers", "bidirectional", "nonlinearity")
    options = {key: getattr(given, key) for key in keys if hasattr(given, key)}
    if getattr(given, "proj_size", 0):
        options["proj_size"] = given.proj_size
    stack = kind(**options).to(next(given.parameters()))
    weights = {}
    for name, parameter in stack.named_parameters():
        own = name.removesuffix("_l0") if isinstance(given, nn.RNNCellBase) else name
        weights[own] = getattr(given, own)
        parameter.copy_(weights[own])
    return stack, weights


def _agrees(model: NativeModel, x: Tensor, output: Tensor) -> bool:
    """Whether the output holds the model's values, whichever of steps and batch comes first."""
    try:
        y = model.run(x)
    except RuntimeError:  # The module reshapes between its layers, so their widths do not meet.
        return False
    if y.numel() != output.numel():
        return False
    want = output.double().flatten()
    # A log-softmax is mostly its mean, which would hide a difference.
    spread = want - want.mean() if len(want) > 1 else want
    bound = max(1e-4, 4 * torch.finfo(y.dtype).eps) * spread.norm()
    layouts = [y] if model.last_step else [y, y.transpose(0, 1)]
    return any((one.to(want).flatten() - want).norm() <= bound for one in layouts)
