"""All that a loop's body can see of Python's state, in a form that compares."""
# ruff: noqa: ANN401

import types
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy
from torch import Tensor, nn

from rondo.torch._capture.causes import Refusal, is_ours, is_pytorchs
from rondo.torch._capture.recorder import Recorder
from rondo.torch._capture.sizes import SYMBOLIC
from rondo.torch._capture.steps import Run, Steps

_SCALARS = (bool, int, float, str, bytes, numpy.generic, type(None))
_DEEPEST = 8  # Of objects within objects, other than modules.
_FOREIGN = ("torch", "builtins", "rondo", "sympy", "logging", "typing", "abc", "numpy", "_pytest")


@dataclass
class Listed:
    original: list[Any]
    items: list[Any]


def _is_foreign(thing: Any) -> bool:
    return str(getattr(thing, "__module__", "")).partition(".")[0] in _FOREIGN


class Snapshot:
    """`state` is a tree of dicts and `Listed`, with values, sizes and scalars as its leaves."""

    def __init__(
        self,
        r: Recorder,
        loop: types.FrameType,
        frames: Iterator[types.FrameType],
        hidden: list[Any],
    ) -> None:
        self._r = r
        self._seen: dict[int, tuple[object, str]] = {}
        self.lists: list[Listed] = []
        own = [one for one in frames if one is loop or not (is_ours(one) or is_pytorchs(one))]
        self.state = {"hidden": self._parts(dict(enumerate(hidden)), "", 0)}
        for place, frame in enumerate(own):
            names = _globals_of(frame.f_code, frame.f_globals) | dict(frame.f_locals)
            self.state[f"frame {place}"] = self._parts(names, str(place), 0)

    def _parts(self, parts: Mapping[Any, Any], path: str, depth: int) -> dict[Any, Any]:
        keys = [key if isinstance(key, _SCALARS) else id(key) for key in parts]
        return {
            key: self._of(part, f"{path}.{key}", depth)
            for key, part in zip(keys, parts.values(), strict=True)
        }

    def _of(self, thing: Any, path: str, depth: int) -> Any:
        if isinstance(thing, Tensor):
            try:
                return self._r.value(thing)
            except Refusal:
                return "a tensor that cannot be read"
        if isinstance(thing, (*SYMBOLIC, *_SCALARS)):
            return self._r.sizes.plain(thing)
        if isinstance(thing, tuple | deque):
            return self._parts(dict(enumerate(thing)), path, depth)
        if id(thing) in self._seen:
            return f"as {self._seen[id(thing)][1]}"
        self._seen[id(thing)] = thing, path
        if isinstance(thing, Steps):
            return self._of(thing.run, path, depth)
        if isinstance(thing, list):
            items = self._parts(dict(enumerate(list.copy(thing))), path, depth)
            self.lists.append(Listed(thing, list(items.values())))
            return self.lists[-1]
        if isinstance(thing, Mapping):
            return self._parts(thing, path, depth)
        if isinstance(thing, nn.Module):
            return self._parts(vars(thing) | {"class": type(thing)}, path, 0)
        if isinstance(thing, numpy.ndarray | bytearray):
            return bytes(thing.tobytes() if isinstance(thing, numpy.ndarray) else thing)
        if isinstance(thing, set | frozenset | range | slice):
            return repr(thing)
        if isinstance(thing, Iterator):
            return object()  # Its place cannot be seen, so it never counts as unchanged.
        return self._parts(_insides(thing), path, depth + 1) if depth < _DEEPEST else {}


def _globals_of(code: types.CodeType, space: dict[str, Any]) -> dict[str, Any]:
    return {name: space[name] for name in code.co_names if name in space}


def _insides(thing: Any) -> dict[Any, Any]:
    if isinstance(thing, types.MethodType):
        return {"self": thing.__self__, "function": thing.__func__}
    if isinstance(thing, types.FunctionType):
        cells = dict(zip(thing.__code__.co_freevars, thing.__closure__ or (), strict=True))
        return (
            cells if _is_foreign(thing) else cells | _globals_of(thing.__code__, thing.__globals__)
        )
    if isinstance(thing, types.CellType):
        try:
            return {"contents": thing.cell_contents}
        except ValueError:
            return {}
    if isinstance(thing, types.ModuleType) or (_is_foreign(thing) and not isinstance(thing, Run)):
        return {}
    own = dict(getattr(thing, "__dict__", {}))
    return {key: part for key, part in own.items() if not str(key).startswith("__")}
