"""The functions of PyTorch's Python layer that would fix a size, or that autograd must see."""
# ruff: noqa: ANN401

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pack_padded_sequence
from torch.overrides import TorchFunctionMode

from rondo.torch._capture import layout
from rondo.torch._capture.causes import Refusal, frames, is_ours
from rondo.torch._capture.graph import leaves
from rondo.torch._capture.recorder import Recorder, concretely
from rondo.torch._capture.recurrent import first_batch_size, pad_packed
from rondo.torch._capture.scalars import known
from rondo.torch._capture.sizes import READS_VALUES, SYMBOLIC
from rondo.torch._capture.steps import Run, Steps

_JOINS = {"stack", "cat", "concat", "concatenate"}


class Functions(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._r = recorder

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in ("__get__", "__set__"):
            name = f"{name}{getattr(func.__self__, '__name__', '')}"  # type: ignore[attr-defined]
        if name in _JOINS and args and isinstance(args[0], Steps):
            return self._join(name, *args, **kwargs)
        own = getattr(self, f"_on_{name.strip('_').replace('__', '_')}", None)
        result = NotImplemented if own is None else own(*args, **kwargs)
        return func(*args, **kwargs) if result is NotImplemented else result

    def _join(self, name: str, steps: Steps, dim: int = 0, axis: int | None = None) -> Tensor:
        whole, dim = steps.stacked(), dim if axis is None else axis
        if name == "stack":
            return whole.movedim(0, dim).clone()
        dim %= whole.dim() - 1
        return whole.movedim(0, dim).flatten(dim, dim + 1).clone()

    def _on_unbind(self, input: Tensor, dim: int = 0) -> Any:
        if isinstance(input.shape[dim], int):
            return NotImplemented
        return Steps([Run(input.shape[dim], lambda at: input.select(dim, at))])

    def _on_split(self, tensor: Tensor, split_size_or_sections: Any, dim: int = 0) -> Any:
        if isinstance(tensor.shape[dim], int) or not layout.same(
            self._r, split_size_or_sections, 1
        ):
            return NotImplemented
        return Steps([Run(tensor.shape[dim], lambda at: tensor.narrow(dim, at, 1))])

    def _on_chunk(self, input: Tensor, chunks: Any, dim: int = 0) -> Any:
        each = layout.same(self._r, chunks, input.shape[dim])
        return self._on_split(input, 1, dim) if each else NotImplemented

    def _on_tolist(self, x: Tensor) -> Any:
        if not x.dim():
            return x.item()
        if isinstance(x.shape[0], int):
            return [self._on_tolist(x.select(0, at)) for at in range(x.shape[0])]
        return Steps([Run(x.shape[0], lambda at: self._on_tolist(x.select(0, at)), x)])

    def _on_numpy(self, x: Tensor, *_: object, **__: object) -> Any:
        if (elements := known(self._r.value(x))) is None:
            raise Refusal.here(READS_VALUES)
        with concretely():
            return elements.numpy()

    _on_array = _on_numpy

    def _on_repr(self, x: Tensor, *_: object, **__: object) -> str:
        return f"tensor of shape {list(x.shape)}"

    _on_format = _on_repr

    def _on_tensor(self, data: Any, dtype: torch.dtype | None = None, **_: object) -> Any:
        if isinstance(data, Tensor):
            return data.detach().to(dtype or data.dtype, copy=True)
        if isinstance(data, Steps):
            return data.stacked().to(dtype=dtype)
        if not any(isinstance(one, (*SYMBOLIC, Tensor)) for one in leaves(data)):
            return NotImplemented
        if isinstance(data, SYMBOLIC):
            return layout.full(self._r, [], data, dtype)
        parts = [self._on_tensor(part, dtype) for part in data]
        pairs = zip(parts, data, strict=True)
        return torch.stack(
            [torch.tensor(d, dtype=dtype) if p is NotImplemented else p for p, d in pairs]
        )

    def _on_as_tensor(self, data: Any, dtype: torch.dtype | None = None, **_: object) -> Any:
        return data.to(dtype=dtype) if isinstance(data, Tensor) else self._on_tensor(data, dtype)

    def _on_new_tensor(self, x: Tensor, data: Any, dtype: Any = None, **_: object) -> Any:
        return self._on_tensor(data, dtype or x.dtype)

    def _on_contiguous(self, x: Tensor, *_: object, **__: object) -> Tensor:
        return layout.contiguous(self._r, x)

    def _on_cuda(self, x: Tensor, *_: object, **__: object) -> Tensor:
        return x

    def _on_get_data(self, x: Tensor) -> Tensor:
        return x.detach()

    def _on_set_data(self, x: Tensor, new: Tensor) -> None:
        self._r.write(self._r.slot(x), self._r.value(new), unseen=True)

    def _on_get_requires_grad(self, x: Tensor) -> Any:
        real = isinstance(x, torch.nn.Parameter)
        return NotImplemented if real else self._r.value(x).has_gradient

    def _on_requires_grad(self, x: Tensor, *_: object, **__: object) -> Tensor:
        return x

    _on_retain_grad = _on_requires_grad

    def _on_register_hook(self, *_: object) -> None:
        self._r.note("it has a hook on a tensor's gradient")

    def _on_sort(self, x: Tensor, *_: object, **__: object) -> Any:
        """Packing keeps the padding here, and so needs no order."""
        caller = next(one for one in frames() if not is_ours(one))
        if caller.f_code is not pack_padded_sequence.__code__:
            return NotImplemented
        batch = caller.f_locals["input"].shape[0 if caller.f_locals["batch_first"] else 1]
        layout.require(x.shape[0] == batch, "each sequence needs a length")
        return x, torch.arange(batch)

    def _on_pad_packed_sequence(self, *args: Any) -> Any:
        return pad_packed(self._r, *args)

    def _on_getitem(self, x: Tensor, index: Any) -> Any:
        if isinstance(index, int) and index == 0:
            count = first_batch_size(self._r, x)
            if count is not None:
                return count
        view, indices = self._basic(x, index)
        return torch.ops.aten.index(view, indices) if indices else view

    def _on_setitem(self, x: Tensor, index: Any, value: Any) -> None:
        view, indices = self._basic(x, index)
        value = value if isinstance(value, Tensor) else layout.full(self._r, [], value, x.dtype)
        if indices:
            torch.ops.aten.index_put_(view, indices, value)
        else:
            view.copy_(value)

    def _basic(self, x: Tensor, index: Any) -> tuple[Tensor, list[Tensor | None]]:
        """The view that numbers and slices give, and the tensors that then index it."""
        listed = isinstance(index, list) and any(
            isinstance(one, slice | list | Tensor) for one in index
        )
        parts = [
            self._index(one) for one in (index if isinstance(index, tuple) or listed else [index])
        ]
        used = sum(_axes_of(one) for one in parts)
        if used > x.dim():
            raise IndexError(f"too many indices for a tensor of dimension {x.dim()}")
        dim, skipped = 0, x.dim() - used
        indices: list[Tensor | None] = []
        for part in parts:
            if isinstance(part, Tensor) and (part.dim() or part.dtype == torch.bool):
                indices += [*[None] * (dim - sum(map(_axes_of_index, indices))), part]
                dim += _axes_of(part)
            elif isinstance(part, Tensor | int | torch.SymInt):
                x = torch.ops.aten.select(x, dim, _number(part))
            elif isinstance(part, slice):
                step = 1 if part.step is None else part.step
                x = torch.ops.aten.slice(x, dim, *map(_number, (part.start, part.stop, step)))
                dim += 1
            else:
                x, dim = (x.unsqueeze(dim), dim + 1) if part is None else (x, dim + skipped)
        return x, indices

    def _index(self, part: Any) -> Any:
        if isinstance(part, bool):
            raise Refusal.here("it indexes a tensor with True or False")
        if isinstance(part, Tensor | int | torch.SymInt | slice | None) or part is Ellipsis:
            return part
        tensor = self._on_tensor(part)
        tensor = torch.tensor(part) if tensor is NotImplemented else tensor
        return tensor if tensor.dtype == torch.bool else tensor.long()


def _number(one: Any) -> Any:
    return one.item() if isinstance(one, Tensor) else one


def _axes_of(part: Any) -> int:
    if isinstance(part, Tensor) and part.dtype in (torch.bool, torch.uint8):
        return part.dim()
    return part is not None and part is not Ellipsis


def _axes_of_index(part: Tensor | None) -> int:
    return 1 if part is None else _axes_of(part)
