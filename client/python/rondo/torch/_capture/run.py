"""One run of a module on fake tensors with symbolic sizes."""
# ruff: noqa: ANN401

import dis
import logging
import random
import sys
import threading
import traceback
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import numpy
import sympy
import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd.function import _SingleLevelFunction
from torch.nn.utils import rnn
from torch.utils.checkpoint import CheckpointFunction

from rondo.torch._capture import steps
from rondo.torch._capture.call import Call, preserved
from rondo.torch._capture.causes import Refusal, Restart, line_of, located
from rondo.torch._capture.dispatch import Dispatch
from rondo.torch._capture.functions import Functions
from rondo.torch._capture.graph import Graph, Numbering, Value
from rondo.torch._capture.loops import Lesson, Loops
from rondo.torch._capture.padding import settle_padding
from rondo.torch._capture.recorder import Recorder, Slot
from rondo.torch._capture.rolling import drop_unused_stacks
from rondo.torch._capture.sizes import SYMBOLIC, Guard
from rondo.torch._capture.stand_ins import StandIns
from rondo.torch._structure import describe

# For each axis of each input: its size, or the name of an open one.
Shapes = Sequence[Sequence[int | str]]
Attributes = dict[tuple[torch.nn.Module, str], object]
_ONE_AT_A_TIME = threading.Lock()


@dataclass
class Outcome:
    symbols: dict[str, sympy.Symbol]
    guards: list[Guard] = field(default_factory=list)
    graph: Graph | None = None
    causes: list[str] = field(default_factory=list)
    error: Exception | None = None  # It may be the module's own.


class Runner:
    """Keeps what one run learns for the next."""

    def __init__(self, call: Call, whole: Container[str], may_keep_state: bool = False) -> None:
        self.call, self._whole, self._may_keep_state = call, whole, may_keep_state
        self._stand_ins = StandIns(call.module)
        self._lessons: dict[object, Lesson] = {}

    def with_argument(self, name: str, value: object) -> "Runner":
        return Runner(self.call.with_argument(name, value), self._whole, self._may_keep_state)

    def run(self, shapes: Shapes, sizes: Mapping[str, int], training: bool) -> Outcome:
        while True:
            try:
                with _ONE_AT_A_TIME, preserved(self.call.module, training):
                    return self._run(shapes, sizes)
            except Restart:
                continue

    def _run(self, shapes: Shapes, sizes: Mapping[str, int]) -> Outcome:
        call, r = self.call, Recorder(self._stand_ins.on_pin)
        numbers = {name: r.sizes.symbol(name, size) for name, size in sizes.items()}
        outcome = Outcome({name: number.node.expr for name, number in numbers.items()})
        inputs = []
        for (name, example), shape in zip(call.inputs.items(), shapes, strict=True):
            own = tuple(outcome.symbols[one] if isinstance(one, str) else one for one in shape)
            inputs.append(
                Value(own, example.dtype, name=name, has_gradient=example.is_floating_point())
            )
        drawn, attributes = _python_random_state(), _attributes(call.module)
        try:
            graph = self._call_once(r, inputs)
            if not self._may_keep_state:
                self._check_next_call(r, inputs, graph, attributes)
            outcome.graph = graph
        except Refusal as refusal:
            r.causes |= dict.fromkeys(refusal.args)
        except Exception as error:
            outcome.error = error
        if r.sizes.guards or r.sizes.replacements:  # `Sizes` answers in ShapeEnv's place.
            r.note(f"PyTorch {torch.__version__} assumes something of a size without asking")
        if drawn != _python_random_state():
            r.note("it draws random numbers in Python; use torch.rand")
        outcome.guards, outcome.causes = [*r.sizes.path.values()], [*r.causes]
        return outcome

    def _call_once(self, r: Recorder, inputs: list[Value]) -> Graph:
        module, weights = self.call.module, {}
        now = module.state_dict(keep_vars=True)
        for name, one in self.call.weights.items():
            weights[name] = Value(
                tuple(one.shape), one.dtype, name=name, has_gradient=one.is_floating_point()
            )
            r.bind(now[name], Slot(weights[name]))
        tensors = [r.tensor(one) for one in inputs]
        with self._recording(r):
            graph = _results(r, self.call.run(tensors))
            now = module.state_dict(keep_vars=True)
            values = {name: r.value(now[name]) for name in weights}
        graph.updates = {name: one for name, one in values.items() if one is not weights[name]}
        drop_unused_stacks(graph)
        settle_padding(r, graph)
        return graph

    def _check_next_call(
        self, r: Recorder, inputs: list[Value], graph: Graph, earlier: Attributes
    ) -> None:
        """A file has no attributes in which one call could leave something for the next."""
        changed = []
        for (module, name), now in _attributes(self.call.module).items():
            written = (
                isinstance(now, Tensor) and r.knows(now) and r.slot(now).value.node is not None
            )
            if now is not earlier.get((module, name)) or written:
                changed.append(name)
                if type(now) in (int, float) and now != earlier.get(
                    (module, name), now
                ):  # As a count.
                    kind = torch.int64 if isinstance(now, int) else torch.float32
                    setattr(module, name, r.sizes.scalar(Value((), kind, name=name), least=0))
        if not changed or r.causes:
            return
        numbering = Numbering()
        if numbering.of(self._call_once(r, inputs)) != numbering.of(graph) or r.causes:
            r.causes.clear()
            names = ", ".join(f'"{name}"' for name in dict.fromkeys(changed))
            r.note(
                f"it keeps {names} for its next call, which needs to be an argument and a result"
            )

    @contextmanager
    def _recording(self, r: Recorder) -> Iterator[None]:
        thread = threading.get_ident()

        def apply(kind: Any, *args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() == thread and kind is CheckpointFunction:
                return args[0](*args[2:])
            if threading.get_ident() == thread and kind.__module__ != CheckpointFunction.__module__:
                r.note(f"it has a backward of its own, in {kind.__name__}")
            return super(_SingleLevelFunction, kind).apply(*args, **kwargs)  # type: ignore[misc]

        def for_us(owner: object, name: str, own: Any) -> Any:
            other = getattr(owner, name)
            return mock.patch.object(
                owner,
                name,
                lambda *a, **k: (own if threading.get_ident() == thread else other)(*a, **k),
            )

        with ExitStack() as stack:
            for context in (
                self._stand_ins.in_place(),
                mock.patch.object(_SingleLevelFunction, "apply", classmethod(apply), create=True),
                for_us(rnn, "invert_permutation", lambda order: order),
                for_us(FakeTensor, "tolist", Tensor.tolist),
                for_us(torch.SymInt, "__mul__", _repeating(torch.SymInt.__mul__)),
                for_us(torch.SymInt, "__rmul__", _repeating(torch.SymInt.__rmul__)),
                # A size at which the module raises is no news.
                mock.patch.object(logging.getLogger(FakeTensor.__module__), "disabled", True),
                # These two would read a mask, only to choose a faster kernel.
                for_us(torch.backends.mha, "get_fastpath_enabled", lambda: False),
                for_us(torch.nn.modules.transformer, "_detect_is_causal_mask", _stated_causality),
                # So that PyTorch's shapes assume nothing of a size of 1.
                torch.fx.experimental._config.patch(backed_size_oblivious=True),  # type: ignore[attr-defined]
                torch.inference_mode(False),
                torch.enable_grad(),
            ):
                stack.enter_context(context)
            loops = stack.enter_context(Loops(r, self._lessons))
            stack.callback(steps.iterate.reset, steps.iterate.set(loops.iterate))
            stack.enter_context(torch._C._AutoDispatchBelowADInplaceOrView())
            stack.enter_context(Dispatch(r, self._whole))
            stack.enter_context(Functions(r))
            yield


def _repeating(multiply: Any) -> Any:
    """For a list of one item times an open size."""
    return lambda size, other: (
        steps.repeated(other[0], size)
        if type(other) is list and len(other) == 1
        else multiply(size, other)
    )


def _stated_causality(mask: object, is_causal: bool | None = None, size: object = None) -> bool:
    return bool(is_causal)


def _attributes(root: torch.nn.Module) -> Attributes:
    """Those that are no entries of the state_dict, nor PyTorch's own."""
    found: Attributes = {}
    for module in root.modules():
        transient = {name: module._buffers.get(name) for name in module._non_persistent_buffers_set}
        for name, value in (vars(module) | transient).items():
            if not name.startswith("_flat_weight"):
                sized = isinstance(value, list | dict) and sys.intern(f"{len(value)} items")
                found[module, name] = sized or value
    return found


def _python_random_state() -> object:
    state: Any = numpy.random.get_state()
    return random.getstate(), state[1].tobytes(), state[2]


def _as_tensors(result: Any) -> Any:
    if isinstance(result, rnn.PackedSequence):
        return rnn.pad_packed_sequence(result)[0]
    if isinstance(result, steps.Steps):
        return result.whole()
    if isinstance(result, SYMBOLIC):
        return torch.tensor(result)
    if isinstance(result, Mapping):
        return {key: _as_tensors(part) for key, part in result.items()}
    return type(result)(map(_as_tensors, result)) if type(result) in (list, tuple) else result


def _results(r: Recorder, result: Any) -> Graph:
    outputs: list[Value] = []

    def place(tensor: Tensor, path: Sequence[str | int]) -> list[Any]:
        outputs.append(r.value(tensor))
        return [len(outputs) - 1, *path]

    structure = describe(_as_tensors(result), place)
    if not outputs:
        r.note(f"it returns {type(result).__name__}, with no tensor")
    return Graph(outputs, structure, {})


def is_deliberate(error: Exception) -> bool:
    """Whether a statement that raises or asserts is where it comes from."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return frame.f_code.co_code[frame.f_lasti] == dis.opmap["RAISE_VARARGS"]


def cause_of(error: Exception) -> str:
    where = line_of(list(traceback.walk_tb(error.__traceback__))[::-1])
    text = str(error).partition("\n")[0]
    return located(f"PyTorch cannot capture it: {type(error).__name__}: {text}", where)
