"""The arguments with which a module is captured: the caller's, or a batch of sequences."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from rondo.torch._capture.call import Call
from rondo.torch._capture.graph import leaves

Example: TypeAlias = Tensor | tuple[Any, ...] | Mapping[str, Any] | None
_STEPS, _BATCH = 7, 3


def _guesses(module: nn.Module) -> Iterator[Tensor]:
    """An input for each layer that may be the first."""
    for layer in module.modules():
        if isinstance(layer, nn.Embedding):
            yield torch.zeros(_STEPS, _BATCH, dtype=torch.int64, device=layer.weight.device)
    for layer in module.modules():
        if isinstance(layer, nn.Linear | nn.RNNBase | nn.RNNCellBase):
            width = layer.in_features if isinstance(layer, nn.Linear) else layer.input_size
            yield torch.ones(_STEPS, _BATCH, width).to(next(layer.parameters()))


def _failure(call: Call) -> Exception | None:
    return call.failure_at([one.shape for one in call.inputs.values()])


def call_of(module: nn.Module, example: Example, forward: Callable[..., Any] | None = None) -> Call:
    if example is not None:
        args = (example,) if isinstance(example, Tensor | PackedSequence) else example
        if any(isinstance(one, PackedSequence) for one in args):
            raise ValueError(
                "the example has a PackedSequence; pass it padded, and pack it in forward"
            )
        call = (
            Call(module, (), args, forward)
            if isinstance(args, Mapping)
            else Call(module, args, {}, forward)
        )
        if not any(isinstance(one, Tensor) for one in leaves(call.inputs)):
            raise ValueError("the example has no tensor")
        if (failure := _failure(call)) is not None:
            raise ValueError(f"the module's forward fails on the example: {failure}") from failure
        return call
    failures: list[Exception] = []
    for x in _guesses(module):
        try:
            call = Call(module, (x,), {}, forward)
        except TypeError as error:
            failures.append(error)
            break
        if (failure := _failure(call)) is None:
            return call
        failures.append(failure)
    why = f" ({failures[0]})" if failures else ""
    raise ValueError(
        f"the module's forward does not run on a batch of sequences alone{why}; "
        "pass its arguments as example=(x, ...)"
    ) from next(iter(failures), None)
