"""A module with an example of its arguments, and the names of its inputs and weights."""
# ruff: noqa: ANN401

import inspect
import random
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from rondo.torch._capture.steps import Steps, set_class
from rondo.torch._structure import Path, describe, replace_tensors


def unused_name(name: str, taken: Container[str], ending: str) -> str:
    while name in taken:
        name += ending
    return name


class Call:
    def __init__(
        self,
        module: nn.Module,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        forward: Callable[..., Any] | None = None,
    ) -> None:
        self.module, self.args, self.kwargs = module, tuple(args), dict(kwargs)
        self.forward = forward or module
        self.signature = inspect.signature(forward or module.forward)
        self.weights: dict[str, Tensor] = {}  # Each tensor of the state_dict once.
        self.ties: dict[str, str] = {}
        first: dict[int, str] = {}
        for name, weight in module.state_dict(keep_vars=True).items():
            if not isinstance(weight, Tensor):
                continue
            if (kept := first.setdefault(id(weight), name)) == name:
                self.weights[name] = weight
            else:
                self.ties[name] = kept
        self.inputs: dict[str, Tensor] = {}
        self._argument_of: dict[str, str | int] = {}
        self._bound = self.signature.bind(*args, **kwargs).arguments
        self.arguments = describe(self._bound, self._name_input)

    def _name_input(self, tensor: Tensor, path: Path) -> str:
        if self.signature.parameters[str(path[0])].kind is inspect.Parameter.VAR_KEYWORD:
            path = path[1:]
        taken = {*self.inputs, *self.weights, *self.ties}
        name = unused_name("_".join(map(str, path)), taken, "_input")
        self.inputs[name] = tensor
        self._argument_of[name] = path[0]
        return name

    def inputs_of(self, name: str) -> list[str]:
        """By an input's own name, or by its argument's."""
        return [one for one, argument in self._argument_of.items() if name in (one, argument)]

    def omitted(self) -> list[inspect.Parameter]:
        """The optional arguments that the example leaves out, or gives as None."""
        return [
            one
            for one in self.signature.parameters.values()
            if one.default is not one.empty and self._bound.get(one.name) is None
        ]

    def switches(self) -> dict[str, bool]:
        """The arguments that are True or False, given or by default."""
        values = {
            name: self._bound.get(name, one.default)
            for name, one in self.signature.parameters.items()
        }
        return {name: value for name, value in values.items() if isinstance(value, bool)}

    def with_argument(self, name: str, value: Any) -> "Call":
        given = self._bound | {name: value}
        ordered = {one: given[one] for one in self.signature.parameters if one in given}
        bound = inspect.BoundArguments(self.signature, ordered)  # type: ignore[arg-type]
        return Call(
            self.module,
            bound.args,
            bound.kwargs,
            self.forward if self.forward is not self.module else None,
        )

    def run(self, tensors: Sequence[Tensor]) -> Any:
        """With those in place of the inputs."""
        remaining = iter(tensors)
        arguments = replace_tensors(self._bound, lambda _: next(remaining))
        bound = inspect.BoundArguments(self.signature, arguments)
        return _call_module(self.forward, bound.args, bound.kwargs)

    def failure_at(
        self, shapes: Sequence[Sequence[int]], training: bool = False
    ) -> Exception | None:
        """What the module itself raises, where its inputs have those shapes."""
        tensors = [
            _resized(one, shape) for one, shape in zip(self.inputs.values(), shapes, strict=True)
        ]
        with preserved(self.module, training), _values_kept(self.module), torch.no_grad():
            try:
                self.run(tensors)
            except Exception as error:
                return error
        return None


def _call_module(
    forward: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """`causes.frames` ends here."""
    return forward(*args, **kwargs)


def _resized(example: Tensor, shape: Sequence[int]) -> Tensor:
    if example.shape != tuple(shape) and not example.is_floating_point():
        return example.new_ones(shape)  # Good as an id, a length and a mask.
    for dim, size in enumerate(shape):
        example = example.index_select(
            dim, torch.arange(size).to(example.device) % example.shape[dim]
        )
    return example.detach().clone()


def _containers(module: nn.Module) -> Iterator[Any]:
    seen, pending = set(), [module]
    while pending:
        one: Any = pending.pop()
        if id(one) in seen:
            continue
        seen.add(id(one))
        if isinstance(one, nn.Module):
            pending.append(vars(one))  # type: ignore[arg-type]
        elif isinstance(one, dict | list | tuple):
            yield one
            pending += one.values() if isinstance(one, dict) else one


@contextmanager
def preserved(module: nn.Module, training: bool) -> Iterator[None]:
    """Sets the mode. Then leaves that, all other attributes and the random numbers as they were."""
    kept = [(one, one.copy()) for one in _containers(module) if not isinstance(one, tuple)]
    numbers = random.getstate()
    try:
        with torch.random.fork_rng(devices=[]):
            if not (training and module.training):
                module.train(training)
            yield
    finally:
        random.setstate(numbers)
        for one, earlier in kept:
            if isinstance(one, list):
                if isinstance(one, Steps):
                    set_class(one, list)
                list.__setitem__(one, slice(None), earlier)
            else:
                one.clear()
                one.update(earlier)


@contextmanager
def _values_kept(module: nn.Module) -> Iterator[None]:
    parts = (one.values() if isinstance(one, dict) else one for one in _containers(module))
    kept = [
        (one, one.detach().clone()) for part in parts for one in part if isinstance(one, Tensor)
    ]
    try:
        yield
    finally:
        for tensor, earlier in kept:
            if not tensor.equal(earlier):
                tensor.data = earlier
