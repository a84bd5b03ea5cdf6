"""Silero VAD for Triton's Python back end, with one call of ONNX Runtime for each batch.

That back end has no implicit state, so the sequences' states are kept here, by their ids.
"""

from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import triton_python_backend_utils as backend

OVERLAP, RATE = 64, np.array(16000)
FIRST = np.zeros((2, 128), np.float32), np.zeros(OVERLAP, np.float32)


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        model = Path(arguments["model_repository"], "silero_vad.onnx")
        self.session: Any = onnxruntime.InferenceSession(model, options)
        self.sequences: dict[int, tuple[Any, Any]] = {}  # The state, and the last samples.

    def execute(self, requests: list[Any]) -> list[Any]:
        # The direct strategy fills its idle slots with requests of no sequence.
        live = [request for request in requests if request.correlation_id()]
        states, overlaps = zip(
            *(self.sequences.get(request.correlation_id(), FIRST) for request in live), strict=True
        )
        chunks = [request.inputs()[0].as_numpy()[0] for request in live]
        x = np.concatenate([np.array(overlaps), np.array(chunks)], 1)
        y, state = self.session.run(None, {"input": x, "state": np.stack(states, 1), "sr": RATE})
        outputs = {}
        for row, request in enumerate(live):
            sequence = request.correlation_id()
            outputs[sequence] = [backend.Tensor("output", y[row : row + 1])]
            self.sequences[sequence] = state[:, row], x[row, -OVERLAP:]
            if request.flags() & backend.TRITONSERVER_REQUEST_FLAG_SEQUENCE_END:
                del self.sequences[sequence]
        return [backend.InferenceResponse(outputs.get(r.correlation_id(), [])) for r in requests]
