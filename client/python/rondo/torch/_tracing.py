"""Watches a module's forward pass, to learn which layers its input goes through, in which order."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

ACTIVATIONS = ("relu", "tanh", "sigmoid", "softmax", "log_softmax")
_RECURRENT = {
    cell + ending for cell in ("lstm", "gru", "rnn_tanh", "rnn_relu") for ending in ("", "_cell")
}
# These choose, move or convert the values of their first argument. Whether they do so as a model
# would is settled by comparing results.
_MOVES = {
    *("getitem", "select", "narrow", "index_select", "gather", "unbind", "split", "chunk", "iter"),
    *("transpose", "swapaxes", "permute", "movedim", "view", "view_as", "reshape", "reshape_as"),
    *("flatten", "unflatten", "squeeze", "unsqueeze", "contiguous", "clone", "detach", "t", "T"),
    *("to", "type", "type_as", "float", "double", "half", "bfloat16", "long", "int", "cpu", "cuda"),
    *("dropout", "dropout1d", "dropout2d", "alpha_dropout", "data", "cat", "concat", "stack"),
}
_READS = {
    *("bool", "int", "float", "index", "item", "tolist", "numpy", "array", "contains"),
    *("equal", "allclose", "is_nonzero"),
}
_PACKING = ("pack_padded_sequence", "pad_packed_sequence")  # Their second result is not data.


@dataclass(frozen=True)
class Layer:
    """`kind` is "embedding", "linear", "activation" or "stack". "foreign" is anything else."""

    kind: str
    name: str  # Of the module, the activation, or what is foreign.
    padding_id: int | None = None


Chain: TypeAlias = tuple[Layer, ...]


def tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping):
        yield from tensors_in(list(value.values()))
    elif isinstance(value, list | tuple):
        for part in value:
            yield from tensors_in(part)


def child(module: str, name: str) -> str:
    return f"{module}.{name}" if module else name


def _bounds(name: str, arguments: list[Any]) -> set[int]:
    """Those of a slice, or the size of a split's parts."""
    if name == "split" and isinstance(arguments[1], int):
        return {arguments[1]}
    if name != "getitem":
        return set()
    indices = arguments[1] if isinstance(arguments[1], tuple) else (arguments[1],)
    ends = [end for at in indices if isinstance(at, slice) for end in (at.start, at.stop)]
    return {abs(int(end)) for end in ends if end is not None}


class Tracer(TorchFunctionMode):
    """While it is active, gives each tensor that is computed from `x` its chain of layers."""

    def __init__(self, root: nn.Module, x: Tensor) -> None:
        super().__init__()
        self.weights: dict[str, Tensor] = {}  # Of the layers beside the stack, by name.
        self.objection: str | None = None  # What no model does, wherever its result goes.
        self._root = root
        # One cuts any input but a single layer's state. Passes of other lengths try the rest.
        self._plain_bounds = {0, 1, *x.shape[:2]}
        # A tensor is kept, so that no other gets its id.
        self._chains: dict[int, tuple[Tensor, Chain]] = {id(x): (x, ())}
        self._unnamed: list[Tensor] = []

    def chain_of(self, tensor: object) -> Chain | None:
        return self._chains[id(tensor)][1] if id(tensor) in self._chains else None

    def __torch_function__(
        self,
        function: Callable[..., Any],
        _: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        result = function(*args, **(kwargs or {}))
        name = getattr(function, "__name__", "")
        if name == "__get__":  # A property.
            name = getattr(function, "__self__", function).__name__
        name = name.strip("_")
        arguments = [*args, *(kwargs or {}).values()]
        if not self._chains_in(arguments) or name.startswith("new") or name.endswith("s_like"):
            return result
        if name in _READS and not isinstance(result, Tensor):
            self.objection = "branches on the values of its input, or reads them in Python"
        if name in _RECURRENT and self._has_initial_state(arguments):
            self.objection = "has an initial state that is not zero"
        changed = result[0] if name in _PACKING else args[0] if name == "setitem" else result
        if outputs := list(tensors_in(changed)):
            chain = self._follow(name, arguments, kwargs or {})
            if chain is not None:
                bounded = _bounds(name, arguments) - self._plain_bounds
                if bounded and outputs[0].numel() == arguments[0].numel():
                    chain = (*chain, Layer("foreign", "a slice that would cut a longer input"))
                self._chains |= {id(tensor): (tensor, chain) for tensor in outputs}
        return result

    def _chains_in(self, value: object) -> set[Chain]:
        return {chain for one in tensors_in(value) if (chain := self.chain_of(one)) is not None}

    def _has_initial_state(self, arguments: list[Any]) -> bool:
        """A stack forgets it, so the last step of a long input does not show it."""
        packed = isinstance(arguments[1], Tensor) and not arguments[1].is_floating_point()
        return any(
            state.any() and all(layer.kind != "stack" for layer in self.chain_of(state) or ())
            for state in tensors_in(arguments[1 + packed])
        )

    def _follow(self, name: str, arguments: list[Any], options: dict[str, Any]) -> Chain | None:
        sources = self._chains_in(arguments[2] if name == "setitem" else arguments[0])
        if name in _MOVES or name in _PACKING or name == "setitem":
            if len(sources) > 1:
                return (Layer("foreign", "a join of different branches"),)
            reads_no_values = name.endswith("_as") or name == "to"
            indices = arguments[1] if name == "setitem" else arguments[1:]
            if self._chains_in(indices) and not reads_no_values:
                return (Layer("foreign", "an index or lengths that it computes from its input"),)
            if sources or reads_no_values:
                return next(iter(sources), None)
        elif len(sources) == 1 and (layer := self._layer(name, arguments, options)):
            return (*sources.pop(), layer)
        earlier = max(self._chains_in(arguments), key=len)
        return (*earlier, Layer("foreign", name))

    def _layer(self, name: str, arguments: list[Any], options: dict[str, Any]) -> Layer | None:
        if name in ACTIVATIONS:
            return Layer("activation", name)
        if name in _RECURRENT:
            given = {id(tensor) for tensor in tensors_in(arguments)}
            for path, module in self._root.named_modules():
                first = getattr(module, "weight_ih_l0", getattr(module, "weight_ih", None))
                if isinstance(module, nn.RNNBase | nn.RNNCellBase) and id(first) in given:
                    return Layer("stack", path)
        if name not in ("embedding", "linear") or self._chains_in(arguments[1:]):
            return None
        for option in ("max_norm", "scale_grad_by_freq"):
            if options.get(option):
                return Layer("foreign", f"an embedding with {option}")
        path = self._path_of(arguments[1])
        self.weights[child(path, "weight")] = arguments[1]
        if name == "linear" and len(arguments) > 2 and arguments[2] is not None:
            self.weights[child(path, "bias")] = arguments[2]
        padding = options.get("padding_idx")
        return Layer(name, path, None if padding is None else padding % len(arguments[1]))

    def _path_of(self, weight: Tensor) -> str:
        """The first module with that weight, so that tied weights stay one tensor."""
        for path, module in self._root.named_modules():
            if getattr(module, "weight", None) is weight:
                return str(path)
        if not any(weight is known for known in self._unnamed):
            self._unnamed.append(weight)
        return f"unnamed{[weight is known for known in self._unnamed].index(True)}"
