"""A served model as a PyTorch module."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from rondo._client import Client
from rondo.torch._remote_graph import GraphCall
from rondo.torch._tape import Tape

State: TypeAlias = Tensor | tuple[Tensor, Tensor]


@dataclass
class _Pass:
    """What the two directions of one call share, besides the tensors that have gradients."""

    tape: Tape
    lengths: Tensor | None
    batch_first: bool | None
    keep_tape: bool

    def forward(self, x: Tensor, h0: Tensor | None, c0: Tensor | None) -> tuple[Any, Any, Any]:
        reply = self.tape.forward(**self._inputs(x, h0, c0), keep_tape=self.keep_tape)
        return reply.y, reply.hn, reply.cn

    def backward(self, saved: tuple[Tensor, ...], request: dict[str, Any]) -> dict[str, Any]:
        return self.tape.backward(self._inputs(*saved), request)

    def _inputs(self, *tensors: Tensor | None) -> dict[str, Any]:
        named = dict(zip(("x", "h0", "c0"), tensors, strict=True))
        return {**named, "lengths": self.lengths, "batch_first": self.batch_first}


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,  # noqa: ANN401
        call: _Pass,
        x: Tensor,
        h0: Tensor | None,
        c0: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        context.call = call
        context.save_for_backward(x, h0, c0)
        context.set_materialize_grads(False)  # Zeros need not travel.
        return call.forward(x, h0, c0)

    @staticmethod
    @once_differentiable
    def backward(
        context: Any,  # noqa: ANN401
        dy: Tensor | None,
        dhn: Tensor | None,
        dcn: Tensor | None,
    ) -> tuple[Tensor | None, ...]:
        if dy is None and dhn is None and dcn is None:
            return None, None, None, None
        names = ("dx", "dh0", "dc0")
        needed = zip(names, context.needs_input_grad[1:], strict=True)
        request = {"dy": dy, "dhn": dhn, "dcn": dcn, "gradients": [n for n, on in needed if on]}
        gradients = context.call.backward(context.saved_tensors, request)
        return None, *map(gradients.get, names)


class Remote(nn.Module):
    """A served model, within autograd.

    A native one is called like `nn.LSTM`, `nn.GRU` or `nn.RNN`. One that `rondo.save` wrote as ONNX
    has its module's arguments and results. Any other graph takes its inputs in order or by name,
    and gives its one output, or a dict of several.

    Gradients flow through it to its inputs and initial state. It has no parameters: the weights
    stay on the server, unchanged. With `keep_tape`, the server keeps what the backward pass needs;
    where that is gone, the inputs are sent again. A model that is known to be batch-first needs
    `batch_first` to be given, as True or False.
    """

    def __init__(
        self, client: Client, model: str, *, batch_first: bool | None = None, keep_tape: bool = True
    ) -> None:
        super().__init__()
        if not isinstance(client, Client):
            raise TypeError(f"Remote needs a rondo.Client, not {type(client).__name__}")
        info = client.model(model)
        if info.engine == "graph":
            self.forward = GraphCall(client, model, info, keep_tape)  # type: ignore[method-assign]
        self.client, self.model, self.info = client, model, info
        self.batch_first, self.keep_tape = bool(batch_first), keep_tape
        self._states_layout = batch_first is not None
        # As PyTorch's stacks have them, for code that sizes its states and layers by these.
        self.input_size, self.hidden_size = info.input_size, info.hidden_size
        self.num_layers, self.proj_size = info.layers, info.projection_size
        self.bidirectional = info.directions == 2

    def flatten_parameters(self) -> None:
        """Does nothing. Code that was written for cuDNN calls it."""

    def extra_repr(self) -> str:
        return f"{self.model!r}, batch_first={self.batch_first}"

    def forward(
        self, input: Tensor | PackedSequence, hx: State | None = None
    ) -> tuple[Tensor | PackedSequence, State]:
        states = self._states(hx)
        output: Tensor | PackedSequence
        if isinstance(input, PackedSequence):
            x, lengths = pad_packed_sequence(input)
            y, *finals = self._call(x, states, lengths, batch_first=False)
            output = y if self.info.last_step else _pack_like(input, y, lengths)
        elif input.dim() == (2 if input.is_floating_point() else 1):  # One sequence, with no batch.
            states = [None if state is None else state.unsqueeze(1) for state in states]
            y, *finals = self._call(input.unsqueeze(1), states, None, batch_first=False)
            output, finals = y.squeeze(-2), [final.squeeze(1) for final in finals]
        else:
            stated = self.batch_first if self.batch_first or self._states_layout else None
            output, *finals = self._call(input, states, None, batch_first=stated)
        return output, (finals[0], finals[1]) if len(finals) == 2 else finals[0]

    def _states(self, hx: State | None) -> list[Tensor | None]:
        if hx is None:
            return [None, None]
        is_lstm = self.info.cell == "lstm"
        states = [hx] if isinstance(hx, Tensor) else list(hx)
        if len(states) != 1 + is_lstm:
            needed = "a pair (h0, c0)" if is_lstm else "one tensor"
            raise TypeError(f'model "{self.model}" ({self.info.cell}) takes {needed} as its state')
        return [*states, None][:2]

    def _call(
        self,
        x: Tensor,
        states: list[Tensor | None],
        lengths: Tensor | None,
        *,
        batch_first: bool | None,
    ) -> list[Tensor]:
        wanted = any(one is not None and one.requires_grad for one in (x, *states))
        keep_tape = self.keep_tape and wanted and torch.is_grad_enabled()
        call = _Pass(Tape(self.client, self.model), lengths, batch_first, keep_tape)
        outputs = _Function.apply(call, x, *states)  # type: ignore[no-untyped-call]
        return [one for one in outputs if one is not None]


def _pack_like(packed: PackedSequence, padded: Tensor, lengths: Tensor) -> PackedSequence:
    if (order := packed.sorted_indices) is not None:
        padded, lengths = padded.index_select(1, order), lengths[order.cpu()]
    return PackedSequence(pack_padded_sequence(padded, lengths).data, *packed[1:])
