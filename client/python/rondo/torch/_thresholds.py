"""Finds the sizes at which a module's own Python code may begin to do something else."""

import dis
import math
import os
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any

import torch

_OWN = tuple(f"{Path(file).parent}{os.sep}" for file in (torch.__file__, __file__))
_STANDARD = sysconfig.get_path("stdlib")
# Operations whose result can stay the same over a range of sizes, and then change.
_DECISIONS = {
    *("COMPARE_OP", "CONTAINS_OP", "BINARY_MODULO", "BINARY_FLOOR_DIVIDE", "%", "//", "%=", "//="),
    *("min", "max", "divmod", "islice", "slice", "deque", "clamp", "clamp_max", "clip"),
    *("ceil", "floor", "round", "int"),
}
_JOINS: dict[str, Callable[[set[int]], int]] = {
    "+": sum,
    "BINARY_ADD": sum,
    "*": math.prod,
    "BINARY_MULTIPLY": math.prod,
}
_SLICE_INSTRUCTIONS = 4  # That load a slice's bounds.


def _is_library(file: str) -> bool:
    standard = file.startswith(_STANDARD) and "site-packages" not in file
    return standard or file.startswith((*_OWN, "<frozen"))


def _line_of(frame: FrameType) -> list[dis.Instruction]:
    starts, line, own = dict(dis.findlinestarts(frame.f_code)), None, []
    for instruction in dis.get_instructions(frame.f_code):
        line = starts.get(instruction.offset, line)
        if line == frame.f_lineno:
            own.append(instruction)
    return own


def _words_of(code: list[dis.Instruction]) -> set[str]:
    return {word for one in code for word in (one.opname, one.argrepr, str(one.argval))}


def _operands(frame: FrameType, line: list[dis.Instruction]) -> Iterator[object]:
    """Its constants, its variables, and their attributes and items. No property is run."""
    variables = frame.f_globals | dict(frame.f_locals)
    last: Any = None
    for instruction in line:
        name, argument = instruction.opname, instruction.argval
        if name in ("LOAD_CONST", "LOAD_SMALL_INT"):
            last = (
                last.get(argument)
                if isinstance(last, dict) and isinstance(argument, str)
                else argument
            )
        elif name == "LOAD_ATTR":
            last = getattr(last, "__dict__", {}).get(argument, getattr(type(last), argument, None))
        elif name.startswith("LOAD"):
            for one in argument if isinstance(argument, tuple) else [argument]:
                yield (last := variables.get(one))
        yield from (last.start, last.stop) if isinstance(last, slice) else [last]


class Thresholds:
    """The numbers on those lines of a forward pass that compare, cut or round."""

    def __init__(self) -> None:
        self.found: dict[int, str] = {}  # Each with its file and line.
        self._seen: set[tuple[object, int]] = set()

    @contextmanager
    def watching(self) -> Iterator[None]:
        earlier = sys.gettrace()
        sys.settrace(self._note)
        try:
            yield
        finally:
            sys.settrace(earlier)

    def _note(self, frame: FrameType, event: str, _: object) -> Any:  # noqa: ANN401
        if _is_library(frame.f_code.co_filename):
            return None
        if event == "line" and (place := (frame.f_code, frame.f_lineno)) not in self._seen:
            self._seen.add(place)
            line = _line_of(frame)
            if _words_of(line) & _DECISIONS:
                self._add(frame, line)
            for index, one in enumerate(line):
                if one.opname.endswith("_SLICE") or isinstance(one.argval, slice):
                    self._add(frame, line[max(index - _SLICE_INSTRUCTIONS, 0) : index + 1])
        return self._note

    def _add(self, frame: FrameType, code: list[dis.Instruction]) -> None:
        numbers = {
            abs(round(one))
            for one in _operands(frame, code)
            if isinstance(one, int | float) and math.isfinite(one)
        } - {0}
        joined = [_JOINS[word](numbers) for word in _words_of(code) & _JOINS.keys()]
        for number in (*numbers, *joined):
            self.found.setdefault(number, f"{frame.f_code.co_filename}:{frame.f_lineno}")
