"""The config of a module that computes one step: its states, and the inputs that are held."""

from collections.abc import Mapping, Sequence
from typing import Any

from rondo.torch._capture.captured import Captured
from rondo.torch._capture.graph import Value, needed


def state_config(
    captured: Captured,
    outputs: Mapping[str, Value],
    state: Mapping[str, str] | Sequence[str],
    held: Sequence[str],
) -> dict[str, Any]:
    symbols, call = captured.symbols, captured.call
    shapes = {
        name: tuple(symbols[one] if isinstance(one, str) else one for one in shape)
        for name, shape in zip(call.inputs, captured.axes.shapes(), strict=True)
    }
    pairs = (
        dict(state)
        if isinstance(state, Mapping)
        else _pair(_inputs(captured, state), shapes, outputs)
    )
    for name, output in pairs.items():
        if name not in shapes or output not in outputs:
            raise ValueError(
                f'the state pairs "{name}" with "{output}"; the inputs are {_quoted(shapes)}, and '
                f"the outputs {_quoted(outputs)}"
            )
    config: dict[str, Any] = {
        "state": [{"input": name, "output": output} for name, output in pairs.items()],
        "held": [{"input": name} for name in _inputs(captured, held)],
    }
    if outputs.keys() <= set(pairs.values()):  # Otherwise a step would give nothing.
        first = next(iter(outputs))
        next(one for one in config["state"] if one["output"] == first)["keepOutput"] = True
    return {key: part for key, part in config.items() if part}


def _quoted(names: Mapping[str, Any] | Sequence[str]) -> str:
    return ", ".join(f'"{name}"' for name in names)


def _inputs(captured: Captured, names: Sequence[str]) -> list[str]:
    """An argument's name stands for all its tensors."""
    found = []
    for name in [names] if isinstance(names, str) else names:
        own = captured.call.inputs_of(name)
        if not own:
            raise ValueError(f'"{name}" is no input; there are {_quoted(captured.call.inputs)}')
        found += own
    return found


def _pair(
    names: list[str], shapes: Mapping[str, Any], outputs: Mapping[str, Value]
) -> dict[str, str]:
    """Each input with the one output of its shape, or with the one that its cell gives for it."""
    pairs = {}
    for name in names:
        fitting = [key for key, value in outputs.items() if value.shape == shapes[name]]
        if len(fitting) > 1:
            fitting = [key for key in fitting if _first_state(outputs[key]) == name] or fitting
        if len(fitting) > 1:
            fitting = [key for key in fitting if _depends(outputs[key], name)]
        same = len({outputs[key] for key in fitting}) == 1
        if not same or fitting[-1] in pairs.values():
            raise ValueError(
                f'which of the outputs {_quoted(fitting or list(outputs))} is the next "{name}" is '
                f'not plain; say so, as in state={{"{name}": "{list(outputs)[-1]}"}}'
            )
        pairs[name] = fitting[-1]
    return pairs


def _origin(value: Value) -> Value:
    while value.node is not None and value.node.op in ("reshape", "squeeze", "unsqueeze", "detach"):
        value = value.node.args["x"]
    return value


def _first_state(output: Value) -> str | None:
    value = _origin(output)
    if value.node is None or value.node.op not in ("cell", "recurrence"):
        return None
    states = value.node.args["states"]
    pairs = zip(value.node.outputs[-len(states) :], states, strict=True)
    return next((_origin(first).name for last, first in pairs if last is value), None)


def _depends(output: Value, name: str) -> bool:
    return any(one.name == name for node in needed([output]) for one in node.inputs())
