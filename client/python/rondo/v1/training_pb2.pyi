from rondo.v1 import rondo_pb2 as _rondo_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Loss(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    LOSS_UNSPECIFIED: _ClassVar[Loss]
    LOSS_MEAN_SQUARED_ERROR: _ClassVar[Loss]
    LOSS_CROSS_ENTROPY: _ClassVar[Loss]
    LOSS_MEAN_ABSOLUTE_ERROR: _ClassVar[Loss]
    LOSS_HUBER: _ClassVar[Loss]
    LOSS_BINARY_CROSS_ENTROPY: _ClassVar[Loss]
    LOSS_BINARY_CROSS_ENTROPY_WITH_LOGITS: _ClassVar[Loss]
    LOSS_QUANTILE: _ClassVar[Loss]
    LOSS_OUTPUT: _ClassVar[Loss]
LOSS_UNSPECIFIED: Loss
LOSS_MEAN_SQUARED_ERROR: Loss
LOSS_CROSS_ENTROPY: Loss
LOSS_MEAN_ABSOLUTE_ERROR: Loss
LOSS_HUBER: Loss
LOSS_BINARY_CROSS_ENTROPY: Loss
LOSS_BINARY_CROSS_ENTROPY_WITH_LOGITS: Loss
LOSS_QUANTILE: Loss
LOSS_OUTPUT: Loss

class Optimizer(_message.Message):
    __slots__ = ("kind", "learning_rate", "momentum", "beta1", "beta2", "epsilon", "weight_decay", "clip_norm")
    KIND_FIELD_NUMBER: _ClassVar[int]
    LEARNING_RATE_FIELD_NUMBER: _ClassVar[int]
    MOMENTUM_FIELD_NUMBER: _ClassVar[int]
    BETA1_FIELD_NUMBER: _ClassVar[int]
    BETA2_FIELD_NUMBER: _ClassVar[int]
    EPSILON_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_DECAY_FIELD_NUMBER: _ClassVar[int]
    CLIP_NORM_FIELD_NUMBER: _ClassVar[int]
    kind: str
    learning_rate: float
    momentum: float
    beta1: float
    beta2: float
    epsilon: float
    weight_decay: float
    clip_norm: float
    def __init__(self, kind: _Optional[str] = ..., learning_rate: _Optional[float] = ..., momentum: _Optional[float] = ..., beta1: _Optional[float] = ..., beta2: _Optional[float] = ..., epsilon: _Optional[float] = ..., weight_decay: _Optional[float] = ..., clip_norm: _Optional[float] = ...) -> None: ...

class CreateTrainerRequest(_message.Message):
    __slots__ = ("model", "optimizer", "frozen", "precision", "checkpoint", "seed")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    FROZEN_FIELD_NUMBER: _ClassVar[int]
    PRECISION_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    model: str
    optimizer: Optimizer
    frozen: _containers.RepeatedScalarFieldContainer[str]
    precision: str
    checkpoint: str
    seed: int
    def __init__(self, model: _Optional[str] = ..., optimizer: _Optional[_Union[Optimizer, _Mapping]] = ..., frozen: _Optional[_Iterable[str]] = ..., precision: _Optional[str] = ..., checkpoint: _Optional[str] = ..., seed: _Optional[int] = ...) -> None: ...

class CreateTrainerResponse(_message.Message):
    __slots__ = ("trainer",)
    TRAINER_FIELD_NUMBER: _ClassVar[int]
    trainer: TrainerInfo
    def __init__(self, trainer: _Optional[_Union[TrainerInfo, _Mapping]] = ...) -> None: ...

class TrainerInfo(_message.Message):
    __slots__ = ("id", "model", "optimizer", "frozen", "precision", "steps", "device", "seed")
    ID_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    FROZEN_FIELD_NUMBER: _ClassVar[int]
    PRECISION_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    id: str
    model: str
    optimizer: Optimizer
    frozen: _containers.RepeatedScalarFieldContainer[str]
    precision: str
    steps: int
    device: str
    seed: int
    def __init__(self, id: _Optional[str] = ..., model: _Optional[str] = ..., optimizer: _Optional[_Union[Optimizer, _Mapping]] = ..., frozen: _Optional[_Iterable[str]] = ..., precision: _Optional[str] = ..., steps: _Optional[int] = ..., device: _Optional[str] = ..., seed: _Optional[int] = ...) -> None: ...

class StepRequest(_message.Message):
    __slots__ = ("trainer", "step", "x", "lengths", "h0", "c0", "batch_first", "time_first", "carry_state", "loss", "targets", "dy", "dhn", "dcn", "learning_rate", "inputs", "output_gradients", "output", "quantiles", "huber_delta")
    class InputsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: _rondo_pb2.Tensor
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_rondo_pb2.Tensor, _Mapping]] = ...) -> None: ...
    class OutputGradientsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: _rondo_pb2.Tensor
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_rondo_pb2.Tensor, _Mapping]] = ...) -> None: ...
    TRAINER_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    X_FIELD_NUMBER: _ClassVar[int]
    LENGTHS_FIELD_NUMBER: _ClassVar[int]
    H0_FIELD_NUMBER: _ClassVar[int]
    C0_FIELD_NUMBER: _ClassVar[int]
    BATCH_FIRST_FIELD_NUMBER: _ClassVar[int]
    TIME_FIRST_FIELD_NUMBER: _ClassVar[int]
    CARRY_STATE_FIELD_NUMBER: _ClassVar[int]
    LOSS_FIELD_NUMBER: _ClassVar[int]
    TARGETS_FIELD_NUMBER: _ClassVar[int]
    DY_FIELD_NUMBER: _ClassVar[int]
    DHN_FIELD_NUMBER: _ClassVar[int]
    DCN_FIELD_NUMBER: _ClassVar[int]
    LEARNING_RATE_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_GRADIENTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    QUANTILES_FIELD_NUMBER: _ClassVar[int]
    HUBER_DELTA_FIELD_NUMBER: _ClassVar[int]
    trainer: str
    step: int
    x: _rondo_pb2.Tensor
    lengths: _rondo_pb2.Tensor
    h0: _rondo_pb2.Tensor
    c0: _rondo_pb2.Tensor
    batch_first: bool
    time_first: bool
    carry_state: bool
    loss: Loss
    targets: _rondo_pb2.Tensor
    dy: _rondo_pb2.Tensor
    dhn: _rondo_pb2.Tensor
    dcn: _rondo_pb2.Tensor
    learning_rate: float
    inputs: _containers.MessageMap[str, _rondo_pb2.Tensor]
    output_gradients: _containers.MessageMap[str, _rondo_pb2.Tensor]
    output: str
    quantiles: _containers.RepeatedScalarFieldContainer[float]
    huber_delta: float
    def __init__(self, trainer: _Optional[str] = ..., step: _Optional[int] = ..., x: _Optional[_Union[_rondo_pb2.Tensor, _Mapping]] = ..., lengths: _Optional[_Union[_rondo_pb2.Tensor, _Mapping]] = ..., h0: _Optional[_Union[_rondo_pb2.Tensor, _Mapping]] = ..., c0: _Optional[_Union[_rondo_pb2.Tensor, _Mapping]] = ..., batch_first: _Optional[bool] = ..., time_first: _Optional[bool] = ..., carry_state: _Optional[bool] = ..., loss: _Optional[_Union[Loss, str]] = ..., targets: _Optional[_Union[_rondo_pb2.Tensor, _Mapping]] = ..., dy: _Optional[_Union[_rondo_pb2.Tensor, _Mapping]] = ..., dhn: _Optional[_Union[_rondo_pb2.Tensor, _Mapping]] = ..., dcn: _Optional[_Union[_rondo_pb2.Tensor, _Mapping]] = ..., learning_rate: _Optional[float] = ..., inputs: _Optional[_Mapping[str, _rondo_pb2.Tensor]] = ..., output_gradients: _Optional[_Mapping[str, _rondo_pb2.Tensor]] = ..., output: _Optional[str] = ..., quantiles: _Optional[_Iterable[float]] = ..., huber_delta: _Optional[float] = ...) -> None: ...

class EvaluateRequest(_message.Message):
    __slots__ = ("trainer", "x", "lengths", "h0", "c0", "batch_first", "time_first", "carry_state", "inputs", "training")
    class InputsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: _rondo_pb2.Tensor
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_rondo_pb2.Tensor, _Mapping]] = ...) -> None: ...
    TRAINER_FIELD_NUMBER: _ClassVar[int]
    X_FIELD_NUMBER: _ClassVar[int]
    LENGTHS_FIELD_NUMBER: _ClassVar[int]
    H0_FIELD_NUMBER: _ClassVar[int]
    C0_FIELD_NUMBER: _ClassVar[int]
    BATCH_FIRST_FIELD_NUMBER: _ClassVar[int]
    TIME_FIRST_FIELD_NUMBER: _ClassVar[int]
    CARRY_STATE_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    TRAINING_FIELD_NUMBER: _ClassVar[int]
    trainer: str
    x: _rondo_pb2.Tensor
    lengths: _rondo_pb2.Tensor
    h0: _rondo_pb2.Tensor
    c0: _rondo_pb2.Tensor
    batch_first: bool
    time_first: bool
    carry_state: bool
    inputs: _containers.MessageMap[str, _rondo_pb2.Tensor]
    training: bool
    def __init__(self, trainer: _Optional[str] = ..., x: _Optional[_Union[_rondo_pb2.Tensor, _Mapping]] = ..., lengths: _Optional[_Union[_rondo_pb2.Tensor, _Mapping]] = ..., h0: _Optional[_Union[_rondo_pb2.Tensor, _Mapping]] = ..., c0: _Optional[_Union[_rondo_pb2.Tensor, _Mapping]] = ..., batch_first: _Optional[bool] = ..., time_first: _Optional[bool] = ..., carry_state: _Optional[bool] = ..., inputs: _Optional[_Mapping[str, _rondo_pb2.Tensor]] = ..., training: _Optional[bool] = ...) -> None: ...

class EvaluateResponse(_message.Message):
    __slots__ = ("outputs", "execution")
    class OutputsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: _rondo_pb2.Tensor
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_rondo_pb2.Tensor, _Mapping]] = ...) -> None: ...
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    EXECUTION_FIELD_NUMBER: _ClassVar[int]
    outputs: _containers.MessageMap[str, _rondo_pb2.Tensor]
    execution: _rondo_pb2.Execution
    def __init__(self, outputs: _Optional[_Mapping[str, _rondo_pb2.Tensor]] = ..., execution: _Optional[_Union[_rondo_pb2.Execution, _Mapping]] = ...) -> None: ...

class StepResponse(_message.Message):
    __slots__ = ("step", "loss", "gradient_norm", "skipped", "execution")
    STEP_FIELD_NUMBER: _ClassVar[int]
    LOSS_FIELD_NUMBER: _ClassVar[int]
    GRADIENT_NORM_FIELD_NUMBER: _ClassVar[int]
    SKIPPED_FIELD_NUMBER: _ClassVar[int]
    EXECUTION_FIELD_NUMBER: _ClassVar[int]
    step: int
    loss: float
    gradient_norm: float
    skipped: bool
    execution: _rondo_pb2.Execution
    def __init__(self, step: _Optional[int] = ..., loss: _Optional[float] = ..., gradient_norm: _Optional[float] = ..., skipped: _Optional[bool] = ..., execution: _Optional[_Union[_rondo_pb2.Execution, _Mapping]] = ...) -> None: ...

class GetWeightsRequest(_message.Message):
    __slots__ = ("trainer",)
    TRAINER_FIELD_NUMBER: _ClassVar[int]
    trainer: str
    def __init__(self, trainer: _Optional[str] = ...) -> None: ...

class GetWeightsResponse(_message.Message):
    __slots__ = ("weights", "steps")
    class WeightsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: _rondo_pb2.Tensor
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_rondo_pb2.Tensor, _Mapping]] = ...) -> None: ...
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    weights: _containers.MessageMap[str, _rondo_pb2.Tensor]
    steps: int
    def __init__(self, weights: _Optional[_Mapping[str, _rondo_pb2.Tensor]] = ..., steps: _Optional[int] = ...) -> None: ...

class SaveCheckpointRequest(_message.Message):
    __slots__ = ("trainer", "name")
    TRAINER_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    trainer: str
    name: str
    def __init__(self, trainer: _Optional[str] = ..., name: _Optional[str] = ...) -> None: ...

class SaveCheckpointResponse(_message.Message):
    __slots__ = ("steps",)
    STEPS_FIELD_NUMBER: _ClassVar[int]
    steps: int
    def __init__(self, steps: _Optional[int] = ...) -> None: ...

class PublishRequest(_message.Message):
    __slots__ = ("trainer", "force")
    TRAINER_FIELD_NUMBER: _ClassVar[int]
    FORCE_FIELD_NUMBER: _ClassVar[int]
    trainer: str
    force: bool
    def __init__(self, trainer: _Optional[str] = ..., force: _Optional[bool] = ...) -> None: ...

class PublishResponse(_message.Message):
    __slots__ = ("model_version", "steps")
    MODEL_VERSION_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    model_version: int
    steps: int
    def __init__(self, model_version: _Optional[int] = ..., steps: _Optional[int] = ...) -> None: ...

class ListTrainersRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListTrainersResponse(_message.Message):
    __slots__ = ("trainers",)
    TRAINERS_FIELD_NUMBER: _ClassVar[int]
    trainers: _containers.RepeatedCompositeFieldContainer[TrainerInfo]
    def __init__(self, trainers: _Optional[_Iterable[_Union[TrainerInfo, _Mapping]]] = ...) -> None: ...

class DeleteTrainerRequest(_message.Message):
    __slots__ = ("trainer",)
    TRAINER_FIELD_NUMBER: _ClassVar[int]
    trainer: str
    def __init__(self, trainer: _Optional[str] = ...) -> None: ...

class DeleteTrainerResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...
