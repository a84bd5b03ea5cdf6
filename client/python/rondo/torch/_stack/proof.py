"""Shows that a module is one bare stack, at every size and with each of its optional arguments."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor, nn

from rondo.torch._capture.axes import Axes
from rondo.torch._capture.call import Call
from rondo.torch._capture.captured import Captured
from rondo.torch._capture.causes import Refusal, located
from rondo.torch._capture.graph import Graph, Numbering, Size, leaves, symbols
from rondo.torch._capture.regions import Branch, Tree, Unknown
from rondo.torch._capture.run import Runner
from rondo.torch._examples import Example, call_of
from rondo.torch._onnx.rules import RULES
from rondo.torch._stack.flow import Flow, Follower, weights_of


@dataclass
class Stack:
    captured: Captured
    flow: Flow
    axis: int  # Of the steps in x.
    read: set[str]  # The inputs that are its first states or its lengths.

    def in_training(self) -> Flow:
        return _follow(self.captured, self.captured.in_training(), self.axis).flow


def prove(module: nn.Module, example: Example) -> Stack:
    if not any(isinstance(one, nn.RNNBase | nn.RNNCellBase) for one in module.modules()):
        raise Refusal("it has no nn.LSTM, nn.GRU or nn.RNN, nor one of their cells")
    if example is not None:
        _check_example(example)
    call = call_of(module, example, _looped(module) if isinstance(module, nn.RNNCellBase) else None)
    try:
        stack = _prove(call)
    except Refusal as refusal:
        stack = _at_its_own_size(call, refusal)
    if type(module).forward not in (nn.LSTM.forward, nn.GRU.forward, nn.RNN.forward):
        _check_optional_arguments(stack)
    return stack


def _check_example(example: Any) -> None:  # noqa: ANN401
    x = next(leaves(example), None)
    if not isinstance(x, Tensor) or x.dim() != 2 + x.is_floating_point():
        raise ValueError(
            "the example needs to begin with a batch of sequences: floats with three axes, or token "
            "ids with two. A path that ends in .onnx takes any other"
        )


def _looped(cell: nn.Module) -> Callable[[Tensor], Tensor]:
    def forward(x: Tensor) -> Tensor:
        state, outputs = None, []
        for step in x:
            state = cell(step, state)
            outputs.append(next(leaves(state)))
        return torch.stack(outputs)

    return forward


def _prove(call: Call, fixed: Callable[[Axes, str], bool] = lambda *_: False) -> Stack:
    runner = Runner(call, RULES)
    axes = Axes(runner)
    for name in [name for name in axes.sizes() if fixed(axes, name)]:
        axes.fix(name)
    captured, refusals = Captured(runner, axes), []
    for axis in (0, 1):
        try:
            return _follow(captured, captured.tree, axis)
        except Refusal as refusal:
            refusals.append(refusal)
    raise min(refusals, key=lambda one: "along the steps" in str(one))


def _at_its_own_size(call: Call, refusal: Refusal) -> Stack:
    """A module that is written for one length or one batch is proven at that, and served at any."""
    numbers = [one for one in leaves([call.args, call.kwargs]) if type(one) is int]
    x = next(iter(call.inputs.values()))

    def is_written_for(axes: Axes, name: str) -> bool:
        size = axes.sizes()[name]
        if size in numbers or not any(axes.runs_at({name: size + step}) for step in (1, -1)):
            return True
        outcome = Runner(call, RULES).run(axes.shapes(), axes.sizes(), training=False)
        if outcome.graph is None:
            return False
        stacks = [one.args["x"].shape for one in outcome.graph.nodes() if one.op == "recurrence"]
        picked = [one for one in outcome.graph.nodes() if one.op == "index"]
        lost = all(outcome.symbols[name] not in symbols(shape) for shape in stacks)
        return bool(stacks and picked) and lost and size in x.shape[:2]

    try:
        return _prove(call, is_written_for)
    except Refusal:
        raise refusal from None


def _regions(
    tree: Tree, sizes: dict[sympy.Symbol, Size], where: str
) -> Iterator[tuple[Graph, Any, str]]:
    """Each graph, with the sizes that its region fixes, and the branch that leads there."""
    if isinstance(tree, Branch):
        condition = tree.guard.condition
        yield from _regions(tree.otherwise, sizes | _fixed(sympy.Not(condition)), tree.guard.source)
        yield from _regions(tree.then, sizes | _fixed(condition), tree.guard.source)
    elif isinstance(tree, Unknown):
        raise Refusal(located("it has a branch on sizes that may or may not be taken", where))
    else:
        yield tree, sizes, where


def _fixed(condition: sympy.Basic) -> dict[sympy.Symbol, Size]:
    if len(condition.free_symbols) != 1:
        return {}
    [symbol] = condition.free_symbols
    if isinstance(condition, sympy.Eq) and condition.lhs == symbol:
        return {symbol: condition.rhs}
    return {symbol: 1} if condition.canonical in (symbol <= 1, symbol < 2) else {}


def _follow(captured: Captured, tree: Tree, axis: int) -> Stack:
    x, *others = captured.call.inputs
    found, causes = [], []
    for graph, sizes, where in _regions(tree, {}, ""):
        try:
            found.append((Follower(graph, x, axis, sizes, set(others)), where))
        except Refusal as refusal:
            causes += refusal.args
    if causes:
        raise Refusal(*dict.fromkeys(causes))
    main = max((one for one, _ in found), key=lambda one: one.steps != 1)
    for one, where in found:
        if not same_layers(one.flow, main.flow) or (
            one.steps != 1 and one.flow.last != main.flow.last
        ):
            raise Refusal(located("its layers depend on the sizes of its input", where))
    return Stack(captured, main.flow, axis, main.read)


def same_layers(one: Flow, other: Flow, ignored: tuple[str, ...] = ()) -> bool:
    numbering = Numbering()

    def described(flow: Flow) -> list[object]:
        return [
            (
                node.op,
                [node.args.get(key) for key in ("cell", "padding", "p")],
                numbering.of(Graph([one for one in weights_of(node) if one is not None], None, {})),
            )
            for node in flow.layers
            if node.op not in ignored
        ]

    return described(one) == described(other)


def _check_optional_arguments(stack: Stack) -> None:
    """A native model has a first state and lengths. Any other argument must change nothing."""
    omitted = stack.captured.call.omitted()
    for name in (one.name for one in omitted if one.default is None):
        stack = _with_argument(stack, name, _states_and_lengths(stack))
    for name, value in stack.captured.call.switches().items():
        other = _with_argument(stack, name, [not value])
        if other.read != stack.read:
            raise Refusal(f'its argument "{name}" changes what it computes')


def _states_and_lengths(stack: Stack) -> list[Any]:
    assert stack.flow.stack is not None
    x = next(iter(stack.captured.call.inputs.values()))
    steps, batch = x.shape[stack.axis], x.shape[1 - stack.axis]
    weight = next(stack.captured.call.module.parameters())
    states = [
        weight.new_zeros(one.shape[0], batch, one.shape[2])
        for one in stack.flow.stack.args["states"]
    ]
    forms = [states, [one[0] for one in states]]
    lengths = [torch.full([batch], steps), x.new_ones(x.shape[:2], dtype=torch.bool)]
    return [
        *(tuple(form) if len(form) > 1 else form[0] for form in forms),
        *lengths,
        states[0],
        states[-1],
    ]


def _with_argument(stack: Stack, name: str, candidates: list[Any]) -> Stack:
    for value in candidates:
        call = stack.captured.call.with_argument(name, value)
        if call.failure_at([one.shape for one in call.inputs.values()]) is not None:
            continue
        try:
            other = _prove(call)
        except Refusal:
            continue
        if same_layers(other.flow, stack.flow) and other.flow.last == stack.flow.last:
            return other
    raise Refusal(
        f'its argument "{name}" changes what it computes, and is no first state or lengths'
    )
