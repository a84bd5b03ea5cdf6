"""Takes each ATen operator whole, or as the operators that it is made of."""

from collections.abc import Callable, Container
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from rondo.torch._capture import layers, layout, recurrent, scalars
from rondo.torch._capture.causes import Refusal
from rondo.torch._capture.graph import leaves, mapped
from rondo.torch._capture.recorder import Recorder, Slot

_OWN: dict[str, Callable[..., Any]] = (
    layout.OPERATORS | layers.OPERATORS | recurrent.OPERATORS | scalars.OPERATORS
)
# These arguments change no value.
_IGNORED = {
    *("layout", "device", "pin_memory", "memory_format", "non_blocking", "generator", "implicit"),
    *("cudnn_enable", "cudnn_enabled", "use_cudnn", "sparse", "sparse_grad", "half_to_float"),
}
_QUERIES = {"device", "sym_size", "sym_numel", "sym_stride", "sym_storage_offset", "dim"}
_NO_EFFECT = {"_cudnn_rnn_flatten_weight", "_assert_async", "_assert_tensor_metadata"}
_RESHAPES_ITSELF = {"squeeze_", "unsqueeze_", "transpose_", "t_"}


class Dispatch(TorchDispatchMode):
    """Autograd is off above it, so that it sees `linear` or `lstm` before they are taken apart."""

    def __init__(self, recorder: Recorder, whole: Container[str]) -> None:
        super().__init__()
        self._recorder, self._whole = recorder, whole
        self._opened: list[OpOverload] = []

    def __torch_dispatch__(
        self,
        func: OpOverload,
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if name in _QUERIES or func.namespace == "profiler":
            return func(*args, **kwargs)
        if name in _NO_EFFECT:
            return args[0][0] if name == "_cudnn_rnn_flatten_weight" else None
        if any(argument.is_out for argument in func._schema.arguments):
            raise Refusal.here(f"it gives {name} an argument out=")
        if func.namespace == "aten":
            name = name.strip("_") if name.startswith("__") else name
            written = func._schema.arguments and func._schema.arguments[0].is_write
            if written:
                return self._in_place(func, name, args, kwargs)
            if name in _OWN:
                with self:
                    result = _OWN[name](self._recorder, **_named(func, args, kwargs))
                if result is not NotImplemented:
                    return result
            if name in self._whole:
                return self._record(func, name, args, kwargs)
        return self._decompose(func, args, kwargs)

    def _in_place(
        self, func: OpOverload, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Tensor:
        recorder, target = self._recorder, args[0]
        pure = f"__{name[1:]}__" if func.__name__.startswith("__i") else name.removesuffix("_")
        with self:
            if name in _OWN:
                result = _OWN[name](recorder, **_named(func, args, kwargs))
            elif hasattr(torch.ops.aten, pure):
                result = getattr(torch.ops.aten, pure)(*args, **kwargs)
            else:
                raise Refusal.here(f"it uses {name}, which has no translation")
            result = result.to(target.dtype)
        if name in _RESHAPES_ITSELF:
            with recorder.sizes.unguarded():
                target.as_strided_(result.shape, result.stride())
            recorder.bind(target, recorder.slot(result))
        elif name == "detach_":
            recorder.bind(target, Slot(recorder.value(result)))
        else:
            unseen = not torch.is_grad_enabled()
            recorder.write(recorder.slot(target), recorder.value(result), unseen=unseen)
        return target  # type: ignore[no-any-return]

    def _shapes(self, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:  # noqa: ANN401
        """PyTorch's own results for fake tensors."""

        def fake(one: object) -> object:
            if isinstance(one, Tensor):
                shape = self._recorder.value(one).shape
                return self._recorder.empty([*map(self._recorder.sizes.number, shape)], one.dtype)
            return torch.device("cpu") if isinstance(one, torch.device) else one

        args, kwargs = mapped(fake, args), mapped(fake, kwargs)
        with self._recorder.fakes:
            return func(*args, **kwargs)

    def _record(
        self, func: OpOverload, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> object:
        result = self._shapes(func, args, kwargs)
        named = _named(func, args, kwargs)
        named.pop("dtype", None)  # The output has it.
        types = [(one.shape, one.dtype) for one in leaves(result)]
        outputs = self._recorder.emit(name, named, *types)
        return outputs[0] if isinstance(result, Tensor) else tuple(outputs)

    def _decompose(self, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        parts = getattr(func, "impl_aten", None) or decomposition_table.get(func)
        if self._opened.count(func) < 2:  # Some lead back to themselves.
            self._opened.append(func)
            try:
                with self:
                    result = func.decompose(*args, **kwargs)
                    if result is NotImplemented and parts is not None:
                        result = parts(*args, **kwargs)
            finally:
                self._opened.pop()
            if result is not NotImplemented:
                return result
        name = (self._opened[0] if self._opened else func).overloadpacket.__name__
        cause = f"it uses {name}, which has no translation"
        try:
            result = self._record(func, name, args, kwargs)
        except Exception:
            raise Refusal.here(cause) from None
        self._recorder.note(cause)
        return result


def _named(func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    named = {}
    for place, argument in enumerate(func._schema.arguments):
        given = (
            args[place] if place < len(args) else kwargs.get(argument.name, argument.default_value)
        )
        if argument.name not in _IGNORED:
            named["x" if place == 0 else argument.name] = given
    return named
