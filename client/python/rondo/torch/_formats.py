"""From a module to the bytes of a file and its config. Both formats begin with one capture."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from rondo.torch._capture.axes import Axes
from rondo.torch._capture.captured import Captured
from rondo.torch._capture.causes import Refusal
from rondo.torch._capture.graph import leaves
from rondo.torch._capture.run import Runner
from rondo.torch._examples import Example, call_of
from rondo.torch._onnx.rules import RULES
from rondo.torch._stack.file import stack_file
from rondo.torch._stack.proof import prove
from rondo.torch._state import state_config

Saved = tuple[list[bytes], dict[str, Any]]


def as_onnx(
    module: nn.Module,
    example: Example,
    state: Mapping[str, str] | Sequence[str],
    held: Sequence[str],
) -> Saved:
    from rondo.torch._onnx.model import Model  # Only this format needs the package onnx.

    try:
        runner = Runner(call_of(module, example), RULES)
        given = tuple(name for name in runner.call.switches() if runner.call.gives(name))
        captured = Captured(runner, Axes(runner, given), given)
        model = Model(captured)
        return [model.serialized()], state_config(captured, model.outputs, state, held)
    except Refusal as refusal:
        raise ValueError(f"this module cannot be saved: {refusal}") from None


def as_safetensors(module: nn.Module, example: Example, shared: Mapping[str, Any]) -> Saved:
    """`shared` is the config of the model's other versions."""
    try:
        return stack_file(prove(module, example), set(leaves(shared)))
    except Refusal as refusal:
        raise ValueError(
            f"a native model cannot express this module: {refusal}. It has an embedding, "
            "linear layers and activations in a row around one recurrent stack. A path that ends "
            "in .onnx takes any module that does not branch on values"
        ) from None
