"""Python sequences whose length is an open size."""
# ruff: noqa: ANN401

import ctypes
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_map, tree_map_only

from rondo.torch._capture.causes import Refusal

# Gives the items of a run to the loop that asks for them.
iterate: ContextVar[Callable[["Run"], Iterator[Any]]] = ContextVar("iterate")


@dataclass(eq=False)
class Run:
    count: Any
    item: Callable[[Any], Any]  # By its place, from 0.
    whole: Any = None  # The items as one tensor, or as a tree of such, where that is at hand.

    @classmethod
    def __torch_function__(cls, *_: object, **__: object) -> NoReturn:
        """With this, PyTorch lets it pass for a tensor, as far as `Functions`."""
        raise Refusal.here("it gives a list with an item for each step to neither stack nor cat")

    @staticmethod
    def of(whole: Any) -> "Run":
        count = torch.utils._pytree.tree_leaves(whole)[0].shape[0]
        return Run(count, lambda at: tree_map_only(Tensor, lambda x: x.select(0, at), whole), whole)


def set_class(items: list[Any], kind: type[list[Any]]) -> None:
    """Of that very list, since a module may hold it where nothing can replace it.

    Python does not assign a list's `__class__`. A subclass with empty `__slots__` has a list's
    layout, so this sets the pointer, which ends an object's header.
    """
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(kind))
    place = id(items) + object.__basicsize__ - ctypes.sizeof(ctypes.c_void_p)
    ctypes.c_void_p.from_address(place).value = id(kind)


class Steps(list[Any]):
    """A list that holds one Run, and acts as the list of its items."""

    __slots__ = ()

    @property
    def run(self) -> Run:
        if list.__len__(self) != 1:
            self._unknown()
        return list.__getitem__(self, 0)  # type: ignore[no-any-return]

    def _become(self, run: Run) -> None:
        list.__setitem__(self, 0, run)

    def whole(self) -> Any:
        if self.run.whole is not None:
            return self.run.whole
        items = []
        for item in self:
            items.append(tree_map(_as_tensor, item))
        if isinstance(items, Steps):
            return items.run.whole
        return tree_map(lambda *parts: torch.stack(parts), *items)

    def stacked(self) -> Tensor:
        if not isinstance(whole := self.whole(), Tensor):
            raise TypeError("expected a sequence of tensors")
        return whole

    def __len__(self) -> int:
        return int(self.run.count)

    def __bool__(self) -> bool:
        return bool(self.run.count > 0)

    def __iter__(self) -> Iterator[Any]:
        return iterate.get()(self.run)

    def __reversed__(self) -> Any:
        return self[::-1]

    def __getitem__(self, at: Any) -> Any:
        run = self.run
        if not isinstance(at, slice):
            return run.item(at + run.count if at < 0 else at)
        if (at.start, at.stop, at.step) == (None, None, -1):
            return Steps([Run(run.count, lambda place: run.item(run.count - 1 - place))])
        step = at.step or 1
        count = torch.empty(run.count)[at].shape[0] if step > 0 else self._unknown()
        first = run.count - torch.empty(run.count)[at.start :].shape[0]
        return Steps([Run(count, lambda place: run.item(first + place * step))])

    def __add__(self, other: Any) -> "Steps":
        return joined(self, other)

    def __radd__(self, other: Any) -> "Steps":
        return joined(other, self)

    def __iadd__(self, other: Any) -> "Steps":  # type: ignore[misc]
        self.extend(other)
        return self

    def extend(self, other: Any) -> None:
        self._become(joined(self, other).run)

    def append(self, item: Any) -> None:
        self.extend([item])

    def insert(self, at: Any, item: Any) -> None:
        self._become(joined(self[:at], [item], self[at:]).run)

    def pop(self, at: Any = -1) -> Any:
        item = self[at]
        self._become((self[:-1] if at == -1 else self[1:] if at == 0 else self._unknown()).run)
        return item

    def reverse(self) -> None:
        self._become(self[::-1].run)

    def copy(self) -> "Steps":
        return Steps([self.run])

    def _unknown(self, *_: object, **__: object) -> NoReturn:
        raise Refusal.here("it does more with a list of the steps than the capture can follow")

    __setitem__ = __delitem__ = __contains__ = __mul__ = __rmul__ = __imul__ = _unknown
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __reduce_ex__ = _unknown
    sort = index = count = remove = clear = _unknown


def _as_tensor(item: Any) -> Tensor:
    return item if isinstance(item, Tensor) else torch.tensor(item)


def joined(*parts: Any) -> Steps:
    wholes = [
        part.whole() if isinstance(part, Steps) else tree_map(lambda *one: torch.stack(one), *part)
        for part in parts
        if isinstance(part, Steps) or part
    ]
    return Steps([Run.of(tree_map(lambda *one: torch.cat(one), *wholes))])
