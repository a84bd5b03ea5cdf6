"""Why a module cannot be saved, and where in its source."""

import dis
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FrameType

import torch

_OURS = str(Path(__file__).parents[1])
_PYTORCH = str(Path(torch.__file__).parent)


class Refusal(BaseException):
    """Its arguments are the causes. It is no Exception, so that no module catches it."""

    def __str__(self) -> str:
        return "; ".join(self.args)

    @staticmethod
    def here(cause: str) -> "Refusal":
        return Refusal(located(cause, source()))


class Restart(BaseException):
    """The capture has learned something that it needed earlier."""


def is_ours(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_OURS)


def is_pytorchs(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_PYTORCH)


def frames() -> Iterator[FrameType]:
    """Those within the call of the module, the innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not (is_ours(frame) and frame.f_code.co_name == "_call_module"):
        yield frame
        frame = frame.f_back


def instructions(frame: FrameType) -> list[dis.Instruction]:
    """From the one that is running."""
    code = list(dis.get_instructions(frame.f_code))
    first = sum(one.offset <= frame.f_lasti for one in code) - 1
    return [one for one in code[first:] if one.opname != "EXTENDED_ARG"]


def line_of(stack: Iterable[tuple[FrameType, int]]) -> str:
    """The innermost that the module's author wrote."""
    for frame, line in stack:
        name = frame.f_code.co_filename
        if not name.startswith((_OURS, _PYTORCH, "<frozen")) and not name.endswith("contextlib.py"):
            return f"{name}:{line}"
    return ""


def source() -> str:
    return line_of((frame, frame.f_lineno) for frame in frames())


def located(cause: str, where: str) -> str:
    return f"{cause} ({where})" if where else cause
