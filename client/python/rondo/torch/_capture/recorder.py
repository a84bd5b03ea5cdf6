"""Notes each ATen operator that a module runs on fake tensors, as a node."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import _disable_current_modes

from rondo.torch._capture.causes import Refusal, located, source
from rondo.torch._capture.graph import Node, Size, Value, leaves, mapped, symbols
from rondo.torch._capture.sizes import Sizes


@contextmanager
def concretely() -> Iterator[None]:
    """Operators run, and are not recorded."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


@dataclass(eq=False)
class Slot:
    """What a tensor holds at present. Writes in place change that."""

    value: Value
    base: "Slot | None" = None  # Of a view.
    view: Node | None = None  # From the base's value, as it last was, to this one.
    dense: bool = True  # Known to be contiguous.
    may_be_copy: bool = False  # Whether it is a view depends on strides.
    doubtful: bool = False  # A write may or may not have reached it.


class Recorder:
    """Keeps the nodes free of side effects: a write makes new values of a tensor and its views."""

    def __init__(self, on_pin: Callable[[], None]) -> None:
        self.causes: dict[str, None] = {}
        self.sizes = Sizes(self.causes.setdefault, on_pin)
        self.fakes = FakeTensorMode(shape_env=self.sizes)
        self.fakes.cache_enabled = False
        self.nodes: deque[Node] = deque()
        # For the values within a finished loop: what they were in its last pass, if that is known.
        self.after_loop: dict[Value, Value | None] = {}
        self._slots: dict[int, tuple[Tensor, Slot]] = {}  # A kept tensor's id is never reused.

    def note(self, cause: str) -> None:
        """Of a refusal. The run goes on, to find the others."""
        self.causes[located(cause, source())] = None

    def empty(self, shape: Sequence[Any], dtype: torch.dtype) -> Tensor:
        with self.sizes.unguarded(), concretely():
            meta = torch.empty(list(shape), dtype=dtype, device="meta")
            return FakeTensor(self.fakes, meta, torch.device("cpu"))

    def tensor(self, value: Value, slot: Slot | None = None) -> Tensor:
        tensor = self.empty([self.sizes.number(size) for size in value.shape], value.dtype)
        self.bind(tensor, slot or Slot(value))
        return tensor

    def bind(self, tensor: Tensor, slot: Slot) -> None:
        self._slots[id(tensor)] = tensor, slot

    def knows(self, tensor: Tensor) -> bool:
        return id(tensor) in self._slots

    def slot(self, tensor: Tensor) -> Slot:
        if not self.knows(tensor):
            if isinstance(tensor, FakeTensor):
                raise Refusal.here("it uses a tensor that PyTorch made out of the capture's sight")
            self.bind(tensor, Slot(Value(tuple(tensor.shape), tensor.dtype, constant=tensor)))
        return self._slots[id(tensor)][1]

    def value(self, tensor: Tensor) -> Value:
        return self.read(self.slot(tensor))

    def plain(self, tree: object) -> Any:  # noqa: ANN401
        """With values in place of tensors, and expressions in place of symbolic numbers."""
        return mapped(
            lambda one: self.value(one) if isinstance(one, Tensor) else self.sizes.plain(one), tree
        )

    def add(
        self, op: str, args: dict[str, Any], *types: tuple[Sequence[Size], torch.dtype]
    ) -> Node:
        node = Node(op, args, source())
        read = symbols([args, [shape for shape, _ in types]]) & self.sizes.scalars.keys()
        node.scalars = {symbol: self.sizes.scalars[symbol] for symbol in sorted(read, key=str)}
        flows = op != "detach" and any(value.has_gradient for value in node.inputs())
        node.outputs = tuple(
            Value(tuple(shape), dtype, node, has_gradient=flows and dtype.is_floating_point)
            for shape, dtype in types
        )
        self.nodes.append(node)
        return node

    def like(self, model: Value, op: str, **args: object) -> Value:
        return self.add(op, args, (model.shape, model.dtype)).outputs[0]

    def detached(self, value: Value) -> Value:
        return self.like(value, "detach", x=value) if value.has_gradient else value

    def emit(
        self, op: str, args: dict[str, Any], *types: tuple[Sequence[Any], torch.dtype]
    ) -> list[Tensor]:
        """As `add`, from tensors to tensors."""
        plain = [(self.plain(list(shape)), dtype) for shape, dtype in types]
        outputs = self.add(op, self.plain(args), *plain).outputs
        if not torch.is_grad_enabled():
            outputs = tuple(map(self.detached, outputs))
        dense = op in ("linear", "matmul") or all(
            self.slot(one).dense for one in leaves(args) if isinstance(one, Tensor)
        )
        return [self.tensor(value, Slot(value, dense=dense)) for value in outputs]

    def view(self, op: str, x: Tensor, shape: Sequence[Any], **args: object) -> Tensor:
        base = self.slot(x)
        node = self.add(op, self.plain({"x": x, **args}), (self.plain(list(shape)), x.dtype))
        leading = op in ("select", "slice") and args["dim"] == 0 and args.get("step", 1) == 1
        dense = base.dense and (leading or op in ("reshape", "squeeze", "unsqueeze", "detach"))
        result = self.tensor(node.outputs[0], Slot(node.outputs[0], base, node, dense))
        if node.outputs[0].has_gradient and not torch.is_grad_enabled():
            return self.view("detach", result, shape)
        return result

    def read(self, slot: Slot) -> Value:
        if slot.base is not None and slot.view is not None:
            base, old = self.read(slot.base) if not slot.base.doubtful else None, slot.view
            if base is not None and base is not self._outside(old.args["x"]):
                slot.doubtful |= slot.may_be_copy
                args = mapped(lambda one: self.sizes.plain(self.sizes.number(one)), old.args)
                slot.value = self.like(old.outputs[0], old.op, **args | {"x": base})
                slot.view = slot.value.node
            slot.doubtful |= base is None and not slot.may_be_copy
        if slot.doubtful:
            raise Refusal.here(
                "it reads a tensor after a write that may or may not have reached it through "
                "reshape or contiguous; use view or clone there"
            )
        if (value := self._outside(slot.value)) is None:
            raise Refusal.here("it keeps a value from within a loop elsewhere than in a list")
        return value

    def _outside(self, value: Value) -> Value | None:
        found: Value | None = value
        while found is not None and found in self.after_loop:
            found = self.after_loop[found]
        return found

    def write(self, slot: Slot, value: Value, *, unseen: bool = False) -> None:
        """`unseen` is by autograd, which then takes the new values for the old ones."""
        old = self.read(slot)
        if slot.base is None or slot.view is None or slot.may_be_copy:
            if slot.base is not None:
                root = slot.base
                while root.base is not None and not root.may_be_copy:
                    root = root.base
                root.doubtful, slot.base = True, None
            if unseen and old.has_gradient:
                zero = self.like(old, "sub", x=old, other=self.detached(old))
                value = self.like(old, "add", x=self.detached(value), other=zero)
            slot.value = value
            return
        view = slot.view
        changed = self._undo(view, self.read(slot.base), value)
        self.write(slot.base, changed, unseen=unseen or view.op == "detach")

    def _undo(self, view: Node, base: Value, value: Value) -> Value:
        """The base, where its view has that value."""
        args = {key: one for key, one in view.args.items() if key != "x"}
        if view.op in ("select", "slice"):
            return self.like(base, f"{view.op}_scatter", x=base, src=value, **args)
        if view.op == "permute":
            order = [args["dims"].index(axis) for axis in range(base.rank)]
            return self.like(base, "permute", x=value, dims=order)
        if view.op == "expand":
            raise Refusal.here("it writes to an expanded tensor")
        return value if view.op == "detach" else self.like(base, "reshape", x=value)
