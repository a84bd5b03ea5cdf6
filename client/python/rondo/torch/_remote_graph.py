"""Calls a served graph within autograd, with its module's arguments and results."""
# ruff: noqa: ANN401

import inspect
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from rondo._client import Client
from rondo.torch._structure import build, describe
from rondo.torch._tape import Tape
from rondo.v1.rondo_pb2 import ModelInfo

_TYPES = {"bool": torch.bool, "u8": torch.uint8, "f64": torch.float64, "f32": torch.float32}
_TYPES |= {f"i{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)}
_TYPES |= {"f16": torch.float16, "bf16": torch.bfloat16}


@dataclass
class _Pass:
    tape: Tape
    info: ModelInfo
    inputs: list[str]
    keep_tape: bool
    outputs: tuple[str, ...] = ()


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, call: _Pass, *tensors: Tensor) -> tuple[Tensor, ...]:
        context.call = call
        context.save_for_backward(*tensors)
        context.set_materialize_grads(False)  # Zeros need not travel.
        outputs = call.tape.forward(
            x=dict(zip(call.inputs, tensors, strict=True)), keep_tape=call.keep_tape
        ).y
        call.outputs = tuple(outputs)
        return tuple(outputs.values())

    @staticmethod
    @once_differentiable
    def backward(context: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        call: _Pass = context.call
        if call.info.no_gradients_reason:
            raise RuntimeError(
                f'model "{call.info.name}" has no gradients: {call.info.no_gradients_reason}'
            )
        dy = {name: one for name, one in zip(call.outputs, given, strict=True) if one is not None}
        names = [f"grad.{name}" for name in call.inputs]
        wanted = [name for name, on in zip(names, context.needs_input_grad[1:], strict=True) if on]
        inputs = {"x": dict(zip(call.inputs, context.saved_tensors, strict=True))}
        gradients = call.tape.backward(inputs, {"dy": dy, "gradients": wanted}) if dy else {}
        return None, *map(gradients.get, names)


class GraphCall:
    def __init__(self, client: Client, model: str, info: ModelInfo, keep_tape: bool) -> None:
        self._client, self._model, self._info, self._keep_tape = client, model, info, keep_tape
        self._types = {one.name: one.type for one in (*info.inputs, *info.held, *info.states)}
        self._module = json.loads(info.module) if info.module else None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = self._by_module(args, kwargs) if self._module else self._by_names(args, kwargs)
        floats = [one.dtype for one in given.values() if one.is_floating_point()]
        tensors = [
            one.to(_TYPES.get(self._types.get(name, ""), one.dtype)) for name, one in given.items()
        ]
        wanted = torch.is_grad_enabled() and any(one.requires_grad for one in tensors)
        keep_tape = self._keep_tape and wanted and not self._info.no_gradients_reason
        call = _Pass(Tape(self._client, self._model), self._info, list(given), keep_tape)
        results = _Function.apply(call, *tensors)  # type: ignore[no-untyped-call]
        outputs = {
            name: one.to(floats[0]) if floats and one.is_floating_point() else one
            for name, one in zip(call.outputs, results, strict=True)
        }
        if self._module:
            return build(self._module["results"], outputs.__getitem__)
        return next(iter(outputs.values())) if len(outputs) == 1 else outputs

    def _by_names(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Tensor]:
        if len(args) == 1 and isinstance(args[0], Mapping):
            return self._by_names((), {**args[0], **kwargs})
        given = dict(zip(self._types, args, strict=False))
        if len(args) > len(self._types) or given.keys() & kwargs.keys():
            raise TypeError(f'model "{self._model}" takes {", ".join(self._types)}, each once')
        return {name: torch.as_tensor(one) for name, one in (given | kwargs).items()}

    def _by_module(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Tensor]:
        assert self._module is not None
        saved, parameters = dict(self._module["arguments"]["dict"]), self._module["parameters"]
        kinds = [
            inspect.Parameter(one["name"], getattr(inspect.Parameter, one["kind"]))
            for one in parameters
        ]
        given = inspect.Signature(kinds).bind_partial(*args, **kwargs).arguments
        tensors: dict[str, Tensor] = {}
        for one in parameters:
            name, default = one["name"], {"value": one["default"]} if "default" in one else None
            own = describe(given[name], lambda tensor, _: tensor) if name in given else default
            if not _collect(saved.get(name, default), own, tensors):
                raise TypeError(
                    f'model "{self._model}" was saved with another "{name}"; give it as in the '
                    "example, or save the module with an example like this call"
                )
        return tensors


def _collect(saved: Any, given: Any, tensors: dict[str, Tensor]) -> bool:
    """Whether the two descriptions agree. Notes each given tensor under its saved name."""
    if isinstance(saved, dict) and isinstance(given, dict):
        if "tensor" in saved:
            value = given.get("tensor", given.get("value"))
            if isinstance(value, Tensor | bool):
                tensors[saved["tensor"]] = torch.as_tensor(value)
            return isinstance(value, Tensor | bool)
        if "value" in saved or "other" in saved:
            return "tensor" not in given and saved == given
        saved, given = _parts(saved), _parts(given)
        return saved.keys() == given.keys() and all(
            _collect(saved[key], given[key], tensors) for key in saved
        )
    return saved is None and given is None


def _parts(structure: dict[str, Any]) -> dict[Any, Any]:
    """A list may stand for a tuple."""
    if "dict" in structure:
        return dict(structure["dict"])
    items = structure.get("list") or structure.get("tuple") or structure.get("fields", {}).values()
    return dict(enumerate(items))
