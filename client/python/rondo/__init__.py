"""The client of Rondo, a gRPC server for recurrent networks.

`rondo.save` and `rondo.torch` need PyTorch, which is imported on their first use.
"""

import importlib
from typing import TYPE_CHECKING

from rondo._client import AsyncClient, Client
from rondo._connections import Tls
from rondo._errors import RondoError
from rondo._replies import BackwardReply, ForwardReply
from rondo._sequence import AsyncSequence, Sequence
from rondo._stream import AsyncStream, SequenceError, Stream, StreamReply
from rondo._trainer import AsyncTrainer, StepReply, Trainer
from rondo.v1.rondo_pb2 import Execution, ModelInfo, Snapshot
from rondo.v1.training_pb2 import Optimizer, TrainerInfo

__version__ = "0.1.0"
__all__ = [
    "AsyncClient",
    "AsyncSequence",
    "AsyncStream",
    "AsyncTrainer",
    "BackwardReply",
    "Client",
    "Execution",
    "ForwardReply",
    "ModelInfo",
    "Optimizer",
    "RondoError",
    "Sequence",
    "SequenceError",
    "Snapshot",
    "StepReply",
    "Stream",
    "StreamReply",
    "Tls",
    "Trainer",
    "TrainerInfo",
]

if TYPE_CHECKING:
    from rondo import torch as torch
    from rondo.torch import save as save
else:

    def __getattr__(name: str) -> object:
        if name not in ("save", "torch"):
            raise AttributeError(f"module 'rondo' has no attribute {name!r}")
        module = importlib.import_module("rondo.torch")
        return module.save if name == "save" else module
