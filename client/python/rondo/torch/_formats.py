"""From a module to the bytes of a file and its config. Both formats begin with one capture."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from rondo.torch._capture.captured import Captured
from rondo.torch._capture.causes import Refusal
from rondo.torch._capture.run import Runner
from rondo.torch._examples import Example, call_of
from rondo.torch._onnx.rules import RULES
from rondo.torch._stack.file import stack_file
from rondo.torch._stack.proof import prove
from rondo.torch._state import state_config

Saved = tuple[list[bytes], dict[str, Any]]


def _listed(refusal: Refusal) -> str:
    causes = refusal.args
    return f" {causes[0]}" if len(causes) == 1 else "".join(f"\n- {cause}" for cause in causes)


def as_onnx(
    module: nn.Module,
    example: Example,
    state: Mapping[str, str] | Sequence[str],
    held: Sequence[str],
) -> Saved:
    from rondo.torch._onnx.model import Model  # Only this format needs the package onnx.

    try:
        captured = Captured(Runner(call_of(module, example), RULES))
        model = Model(captured)
        return [model.serialized()], state_config(captured, model.outputs, state, held)
    except Refusal as refusal:
        raise ValueError(f"this module cannot be saved:{_listed(refusal)}") from None


def as_safetensors(module: nn.Module, example: Example) -> Saved:
    try:
        return stack_file(prove(module, example))
    except Refusal as refusal:
        raise ValueError(
            f"a native model cannot express this module:{_listed(refusal)}.\nIt has an embedding, "
            "linear layers and activations in a row around one recurrent stack. A path that ends in "
            ".onnx takes any module that does not branch on values"
        ) from None
