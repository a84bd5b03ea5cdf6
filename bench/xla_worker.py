"""The peer on a GPU: XLA compiles the graph of one stream, and vmap batches it.

usage: xla_worker.py MODEL.onnx cpu|cuda

It takes the commands of bench-models on standard input, and answers in the same way.
"""

import os
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from model_case import Case, Tensors
from safetensors.numpy import load_file, save_file
from xla_graph import Values, trace_model


class Peer:
    """State stays on the device, and each call may write over the last one's."""

    def __init__(self, case: Case) -> None:
        self._case = case
        self._call = jax.jit(self._trace_call, donate_argnums=1)
        self._signals: Values = {}  # [steps, streams, *shape]
        self._state: Values = {}

    def run(self, inputs: Tensors) -> Tensors:
        states = self._case.state
        self._signals = {
            k: jnp.array(v.swapaxes(0, 1)) for k, v in inputs.items() if k not in states
        }
        first = {name: jnp.array(inputs[name]) for name in states}
        self._state, results = self._call(self._signals, first)
        outputs = {name: np.array(value).swapaxes(0, 1) for name, value in results.items()}
        outputs |= {states[name]: np.array(value) for name, value in self._state.items()}
        return {name: np.ascontiguousarray(value) for name, value in outputs.items()}

    def time(self, calls: int) -> float:
        """Calls are dispatched without waiting, and there is one wait at the end."""
        call, signals, state, results = self._call, self._signals, self._state, None
        began = time.perf_counter()
        for _ in range(calls):
            state, results = call(signals, state)
        jax.block_until_ready((state, results))
        seconds = time.perf_counter() - began
        self._state = state
        return seconds

    def _trace_call(self, signals: Values, state: Values) -> tuple[Values, Values]:
        if all(len(value) == 1 for value in signals.values()):
            state, results = self._trace_step(state, {k: v[0] for k, v in signals.items()})
            return state, {name: value[None] for name, value in results.items()}
        state, results = jax.lax.scan(self._trace_step, state, signals)
        return state, results

    def _trace_step(self, state: Values, signals: Values) -> tuple[Values, Values]:
        case = self._case
        outputs = jax.vmap(lambda own: trace_model(case.model, own | case.constants))(
            signals | state
        )
        results = {k: v for k, v in outputs.items() if k not in case.state.values()}
        return {name: outputs[output] for name, output in case.state.items()}, results


def obey(peer: Peer, command: str) -> float:
    match command.split():
        case ["run", given, written]:
            began = time.perf_counter()
            save_file(peer.run(load_file(given)), written)
            return time.perf_counter() - began
        case ["time", calls]:
            return peer.time(int(calls))
    raise ValueError(f"unknown command: {command}")


def main() -> None:
    model, device = sys.argv[1:]
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Many workers share the GPU.
    if device == "cpu":
        jax.config.update("jax_platforms", "cpu")
    elif jax.default_backend() != "gpu":
        raise SystemExit("JAX finds no GPU; it needs its CUDA build and a driver")
    peer = Peer(Case(Path(model), {}))
    for command in sys.stdin:
        try:
            print("ok", obey(peer, command), flush=True)
        except Exception as error:
            print("error", *f"{type(error).__name__}: {error}".split(), flush=True)


if __name__ == "__main__":
    main()
