"""Python's own functions, in forms that leave an open size open.

`len(x)` and `range(x.size(1))` would make a number of it. During a capture, these take their place
among the globals of the code that does so. For any other argument they do what the originals do.
"""
# ruff: noqa: ANN401

import builtins
import math
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor

from rondo.torch._capture.causes import Restart, frames, is_ours
from rondo.torch._capture.sizes import SYMBOLIC
from rondo.torch._capture.steps import Run, Steps

Namespace = dict[str, Any]


def _run_of(value: Any) -> Run | None:
    if isinstance(value, FakeTensor) and value.dim() and not isinstance(value.shape[0], int):
        value = value.unbind(0)
    return value.run if isinstance(value, Steps) else None


def _len(value: Any) -> Any:
    run = _run_of(value)
    return len(value) if run is None else run.count


def _range(*bounds: Any) -> Any:
    if not any(isinstance(one, torch.SymInt) for one in bounds):
        return NotImplemented
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    span, stride = (stop - start, step) if step > 0 else (start - stop, -step)
    count = torch.arange(0, span, stride).shape[0]
    return Steps([Run(count, lambda at: start + at * step)])


def _enumerate(iterable: Any, start: Any = 0) -> Any:
    run = _run_of(iterable)
    return Steps([Run(run.count, lambda at: (start + at, run.item(at)))]) if run else NotImplemented


def _zip(*iterables: Any, strict: bool = False) -> Any:
    runs = [run for one in iterables if (run := _run_of(one))]
    if not runs or len(runs) < len(iterables):
        return NotImplemented
    if strict and any(run.count != runs[0].count for run in runs):
        raise ValueError("zip() has arguments of different lengths")
    count = min(run.count for run in runs)
    return Steps([Run(count, lambda at: tuple(run.item(at) for run in runs))])


def _listed(*given: Any) -> Any:
    run = _run_of(given[0]) if given else None
    return NotImplemented if run is None else Steps([run])


def _reversed(value: Any) -> Any:
    return NotImplemented if _run_of(value) is None else _listed(value)[::-1]


def _sum(iterable: Any, start: Any = 0) -> Any:
    steps = _listed(iterable)
    return sum(iterable, start) if steps is NotImplemented else start + steps.stacked().sum(0)


def _converting(convert: Callable[[Any], Any]) -> Callable[..., Any]:
    def converted(value: Any = 0, *more: Any, **others: Any) -> Any:
        value = value.item() if isinstance(value, FakeTensor) else value
        return convert(value) if isinstance(value, SYMBOLIC) else NotImplemented

    return converted


def _as_class(original: type, own: Callable[..., Any]) -> type:
    """It still serves in `isinstance`, and has the original's attributes."""

    class Kind(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            result = own(*args, **kwargs)
            return original(*args, **kwargs) if result is NotImplemented else result

        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, original)

        def __getattr__(cls, name: str) -> Any:
            return getattr(original, name)

        def __eq__(cls, other: object) -> bool:
            return other is cls or other is original

        def __hash__(cls) -> int:
            return hash(original)

    return Kind(original.__name__, (), {})


def _sqrt(value: Any) -> Any:
    value = value.item() if isinstance(value, Tensor) else value
    return (
        torch.sym_sqrt(torch.sym_float(value)) if isinstance(value, SYMBOLIC) else math.sqrt(value)
    )


_CLASSES = {
    range: _range,
    enumerate: _enumerate,
    zip: _zip,
    reversed: _reversed,
    list: _listed,
    tuple: _listed,
    int: _converting(torch.sym_int),
    float: _converting(torch.sym_float),
}
_STAND_INS: Namespace = {kind.__name__: _as_class(kind, own) for kind, own in _CLASSES.items()} | {
    "len": _len,
    "sum": _sum,
    "sqrt": _sqrt,
    "math": types.SimpleNamespace(**vars(math) | {"sqrt": _sqrt}),
}
_ORIGINALS = {
    name: getattr(builtins, name, math if name == "math" else math.sqrt) for name in _STAND_INS
}


class StandIns:
    """Learns which code needs them."""

    def __init__(self) -> None:
        self._places: dict[tuple[int, str], Namespace] = {}
        self._add(vars(torch.nn.modules.rnn), ["int"])

    def _add(self, namespace: Namespace, names: Any) -> bool:
        new = {
            (id(namespace), name): namespace
            for name in names
            if name in _STAND_INS
            and namespace.get(name, getattr(builtins, name, None)) is _ORIGINALS[name]
        }
        self._places |= new
        return bool(new)

    def on_pin(self) -> None:
        """A size is about to become a number. Starts anew, if a stand-in may prevent that."""
        for frame in frames():
            name = frame.f_globals.get("__name__", "")
            if not is_ours(frame) and (
                not name.startswith("torch") or name.startswith("torch.nn.")
            ):
                if self._add(frame.f_globals, frame.f_code.co_names):
                    raise Restart
                return

    @contextmanager
    def in_place(self) -> Iterator[None]:
        places = [(space, name, name in space) for (_, name), space in self._places.items()]
        try:
            for space, name, _ in places:
                space[name] = _STAND_INS[name]
            yield
        finally:
            for space, name, was_there in places:
                if was_there:
                    space[name] = _ORIGINALS[name]
                else:
                    del space[name]
