from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class DataType(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    DATA_TYPE_UNSPECIFIED: _ClassVar[DataType]
    DATA_TYPE_F32: _ClassVar[DataType]
    DATA_TYPE_F16: _ClassVar[DataType]
    DATA_TYPE_BF16: _ClassVar[DataType]
    DATA_TYPE_F64: _ClassVar[DataType]
    DATA_TYPE_I32: _ClassVar[DataType]
    DATA_TYPE_I64: _ClassVar[DataType]
    DATA_TYPE_BOOL: _ClassVar[DataType]
    DATA_TYPE_U8: _ClassVar[DataType]
    DATA_TYPE_I8: _ClassVar[DataType]
    DATA_TYPE_I16: _ClassVar[DataType]
DATA_TYPE_UNSPECIFIED: DataType
DATA_TYPE_F32: DataType
DATA_TYPE_F16: DataType
DATA_TYPE_BF16: DataType
DATA_TYPE_F64: DataType
DATA_TYPE_I32: DataType
DATA_TYPE_I64: DataType
DATA_TYPE_BOOL: DataType
DATA_TYPE_U8: DataType
DATA_TYPE_I8: DataType
DATA_TYPE_I16: DataType

class Tensor(_message.Message):
    __slots__ = ("type", "shape", "data", "shared")
    TYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    SHARED_FIELD_NUMBER: _ClassVar[int]
    type: DataType
    shape: _containers.RepeatedScalarFieldContainer[int]
    data: bytes
    shared: SharedBytes
    def __init__(self, type: _Optional[_Union[DataType, str]] = ..., shape: _Optional[_Iterable[int]] = ..., data: _Optional[bytes] = ..., shared: _Optional[_Union[SharedBytes, _Mapping]] = ...) -> None: ...

class SharedBytes(_message.Message):
    __slots__ = ("block", "offset", "size")
    BLOCK_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    block: bytes
    offset: int
    size: int
    def __init__(self, block: _Optional[bytes] = ..., offset: _Optional[int] = ..., size: _Optional[int] = ...) -> None: ...

class ShareMemoryRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ShareMemoryResponse(_message.Message):
    __slots__ = ("socket", "ticket", "proof")
    SOCKET_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    PROOF_FIELD_NUMBER: _ClassVar[int]
    socket: str
    ticket: bytes
    proof: bytes
    def __init__(self, socket: _Optional[str] = ..., ticket: _Optional[bytes] = ..., proof: _Optional[bytes] = ...) -> None: ...

class ForwardRequest(_message.Message):
    __slots__ = ("model", "x", "lengths", "h0", "c0", "batch_first", "time_first", "keep_tape", "reply_room")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    X_FIELD_NUMBER: _ClassVar[int]
    LENGTHS_FIELD_NUMBER: _ClassVar[int]
    H0_FIELD_NUMBER: _ClassVar[int]
    C0_FIELD_NUMBER: _ClassVar[int]
    BATCH_FIRST_FIELD_NUMBER: _ClassVar[int]
    TIME_FIRST_FIELD_NUMBER: _ClassVar[int]
    KEEP_TAPE_FIELD_NUMBER: _ClassVar[int]
    REPLY_ROOM_FIELD_NUMBER: _ClassVar[int]
    model: str
    x: Tensor
    lengths: Tensor
    h0: Tensor
    c0: Tensor
    batch_first: bool
    time_first: bool
    keep_tape: bool
    reply_room: SharedBytes
    def __init__(self, model: _Optional[str] = ..., x: _Optional[_Union[Tensor, _Mapping]] = ..., lengths: _Optional[_Union[Tensor, _Mapping]] = ..., h0: _Optional[_Union[Tensor, _Mapping]] = ..., c0: _Optional[_Union[Tensor, _Mapping]] = ..., batch_first: _Optional[bool] = ..., time_first: _Optional[bool] = ..., keep_tape: _Optional[bool] = ..., reply_room: _Optional[_Union[SharedBytes, _Mapping]] = ...) -> None: ...

class ForwardResponse(_message.Message):
    __slots__ = ("y", "hn", "cn", "execution", "tape")
    Y_FIELD_NUMBER: _ClassVar[int]
    HN_FIELD_NUMBER: _ClassVar[int]
    CN_FIELD_NUMBER: _ClassVar[int]
    EXECUTION_FIELD_NUMBER: _ClassVar[int]
    TAPE_FIELD_NUMBER: _ClassVar[int]
    y: Tensor
    hn: Tensor
    cn: Tensor
    execution: Execution
    tape: str
    def __init__(self, y: _Optional[_Union[Tensor, _Mapping]] = ..., hn: _Optional[_Union[Tensor, _Mapping]] = ..., cn: _Optional[_Union[Tensor, _Mapping]] = ..., execution: _Optional[_Union[Execution, _Mapping]] = ..., tape: _Optional[str] = ...) -> None: ...

class BackwardRequest(_message.Message):
    __slots__ = ("model", "x", "lengths", "h0", "c0", "batch_first", "time_first", "dy", "dhn", "dcn", "gradients", "tape", "inputs", "output_gradients", "reply_room")
    class InputsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Tensor
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...
    class OutputGradientsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Tensor
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...
    MODEL_FIELD_NUMBER: _ClassVar[int]
    X_FIELD_NUMBER: _ClassVar[int]
    LENGTHS_FIELD_NUMBER: _ClassVar[int]
    H0_FIELD_NUMBER: _ClassVar[int]
    C0_FIELD_NUMBER: _ClassVar[int]
    BATCH_FIRST_FIELD_NUMBER: _ClassVar[int]
    TIME_FIRST_FIELD_NUMBER: _ClassVar[int]
    DY_FIELD_NUMBER: _ClassVar[int]
    DHN_FIELD_NUMBER: _ClassVar[int]
    DCN_FIELD_NUMBER: _ClassVar[int]
    GRADIENTS_FIELD_NUMBER: _ClassVar[int]
    TAPE_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_GRADIENTS_FIELD_NUMBER: _ClassVar[int]
    REPLY_ROOM_FIELD_NUMBER: _ClassVar[int]
    model: str
    x: Tensor
    lengths: Tensor
    h0: Tensor
    c0: Tensor
    batch_first: bool
    time_first: bool
    dy: Tensor
    dhn: Tensor
    dcn: Tensor
    gradients: _containers.RepeatedScalarFieldContainer[str]
    tape: str
    inputs: _containers.MessageMap[str, Tensor]
    output_gradients: _containers.MessageMap[str, Tensor]
    reply_room: SharedBytes
    def __init__(self, model: _Optional[str] = ..., x: _Optional[_Union[Tensor, _Mapping]] = ..., lengths: _Optional[_Union[Tensor, _Mapping]] = ..., h0: _Optional[_Union[Tensor, _Mapping]] = ..., c0: _Optional[_Union[Tensor, _Mapping]] = ..., batch_first: _Optional[bool] = ..., time_first: _Optional[bool] = ..., dy: _Optional[_Union[Tensor, _Mapping]] = ..., dhn: _Optional[_Union[Tensor, _Mapping]] = ..., dcn: _Optional[_Union[Tensor, _Mapping]] = ..., gradients: _Optional[_Iterable[str]] = ..., tape: _Optional[str] = ..., inputs: _Optional[_Mapping[str, Tensor]] = ..., output_gradients: _Optional[_Mapping[str, Tensor]] = ..., reply_room: _Optional[_Union[SharedBytes, _Mapping]] = ...) -> None: ...

class BackwardResponse(_message.Message):
    __slots__ = ("gradients", "execution")
    class GradientsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Tensor
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...
    GRADIENTS_FIELD_NUMBER: _ClassVar[int]
    EXECUTION_FIELD_NUMBER: _ClassVar[int]
    gradients: _containers.MessageMap[str, Tensor]
    execution: Execution
    def __init__(self, gradients: _Optional[_Mapping[str, Tensor]] = ..., execution: _Optional[_Union[Execution, _Mapping]] = ...) -> None: ...

class InferRequest(_message.Message):
    __slots__ = ("model", "inputs", "keep_tape", "next_states", "reply_room")
    class InputsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Tensor
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...
    MODEL_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    KEEP_TAPE_FIELD_NUMBER: _ClassVar[int]
    NEXT_STATES_FIELD_NUMBER: _ClassVar[int]
    REPLY_ROOM_FIELD_NUMBER: _ClassVar[int]
    model: str
    inputs: _containers.MessageMap[str, Tensor]
    keep_tape: bool
    next_states: bool
    reply_room: SharedBytes
    def __init__(self, model: _Optional[str] = ..., inputs: _Optional[_Mapping[str, Tensor]] = ..., keep_tape: _Optional[bool] = ..., next_states: _Optional[bool] = ..., reply_room: _Optional[_Union[SharedBytes, _Mapping]] = ...) -> None: ...

class InferResponse(_message.Message):
    __slots__ = ("outputs", "execution", "tape")
    class OutputsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Tensor
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    EXECUTION_FIELD_NUMBER: _ClassVar[int]
    TAPE_FIELD_NUMBER: _ClassVar[int]
    outputs: _containers.MessageMap[str, Tensor]
    execution: Execution
    tape: str
    def __init__(self, outputs: _Optional[_Mapping[str, Tensor]] = ..., execution: _Optional[_Union[Execution, _Mapping]] = ..., tape: _Optional[str] = ...) -> None: ...

class StreamRequest(_message.Message):
    __slots__ = ("model", "opens", "imports", "forks", "resets", "chunks", "exports", "closes", "traceparents")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    OPENS_FIELD_NUMBER: _ClassVar[int]
    IMPORTS_FIELD_NUMBER: _ClassVar[int]
    FORKS_FIELD_NUMBER: _ClassVar[int]
    RESETS_FIELD_NUMBER: _ClassVar[int]
    CHUNKS_FIELD_NUMBER: _ClassVar[int]
    EXPORTS_FIELD_NUMBER: _ClassVar[int]
    CLOSES_FIELD_NUMBER: _ClassVar[int]
    TRACEPARENTS_FIELD_NUMBER: _ClassVar[int]
    model: str
    opens: Opens
    imports: _containers.RepeatedCompositeFieldContainer[SequenceSnapshot]
    forks: Forks
    resets: _containers.RepeatedScalarFieldContainer[int]
    chunks: Chunks
    exports: _containers.RepeatedScalarFieldContainer[int]
    closes: _containers.RepeatedScalarFieldContainer[int]
    traceparents: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, model: _Optional[str] = ..., opens: _Optional[_Union[Opens, _Mapping]] = ..., imports: _Optional[_Iterable[_Union[SequenceSnapshot, _Mapping]]] = ..., forks: _Optional[_Union[Forks, _Mapping]] = ..., resets: _Optional[_Iterable[int]] = ..., chunks: _Optional[_Union[Chunks, _Mapping]] = ..., exports: _Optional[_Iterable[int]] = ..., closes: _Optional[_Iterable[int]] = ..., traceparents: _Optional[_Iterable[str]] = ...) -> None: ...

class Opens(_message.Message):
    __slots__ = ("ids", "h0", "c0", "inputs")
    class InputsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Tensor
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...
    IDS_FIELD_NUMBER: _ClassVar[int]
    H0_FIELD_NUMBER: _ClassVar[int]
    C0_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    ids: _containers.RepeatedScalarFieldContainer[int]
    h0: Tensor
    c0: Tensor
    inputs: _containers.MessageMap[str, Tensor]
    def __init__(self, ids: _Optional[_Iterable[int]] = ..., h0: _Optional[_Union[Tensor, _Mapping]] = ..., c0: _Optional[_Union[Tensor, _Mapping]] = ..., inputs: _Optional[_Mapping[str, Tensor]] = ...) -> None: ...

class Forks(_message.Message):
    __slots__ = ("ids", "parents")
    IDS_FIELD_NUMBER: _ClassVar[int]
    PARENTS_FIELD_NUMBER: _ClassVar[int]
    ids: _containers.RepeatedScalarFieldContainer[int]
    parents: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, ids: _Optional[_Iterable[int]] = ..., parents: _Optional[_Iterable[int]] = ...) -> None: ...

class Chunks(_message.Message):
    __slots__ = ("ids", "positions", "lengths", "x", "named")
    IDS_FIELD_NUMBER: _ClassVar[int]
    POSITIONS_FIELD_NUMBER: _ClassVar[int]
    LENGTHS_FIELD_NUMBER: _ClassVar[int]
    X_FIELD_NUMBER: _ClassVar[int]
    NAMED_FIELD_NUMBER: _ClassVar[int]
    ids: _containers.RepeatedScalarFieldContainer[int]
    positions: _containers.RepeatedScalarFieldContainer[int]
    lengths: _containers.RepeatedScalarFieldContainer[int]
    x: Tensor
    named: NamedSteps
    def __init__(self, ids: _Optional[_Iterable[int]] = ..., positions: _Optional[_Iterable[int]] = ..., lengths: _Optional[_Iterable[int]] = ..., x: _Optional[_Union[Tensor, _Mapping]] = ..., named: _Optional[_Union[NamedSteps, _Mapping]] = ...) -> None: ...

class NamedSteps(_message.Message):
    __slots__ = ("inputs",)
    class InputsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Tensor
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    inputs: _containers.MessageMap[str, Tensor]
    def __init__(self, inputs: _Optional[_Mapping[str, Tensor]] = ...) -> None: ...

class StreamResponse(_message.Message):
    __slots__ = ("y", "snapshots", "errors", "refusal", "handover", "execution", "outputs", "frames", "rows")
    class OutputsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Tensor
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...
    class RowsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Rows
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Rows, _Mapping]] = ...) -> None: ...
    Y_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOTS_FIELD_NUMBER: _ClassVar[int]
    ERRORS_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    HANDOVER_FIELD_NUMBER: _ClassVar[int]
    EXECUTION_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    FRAMES_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    y: Tensor
    snapshots: _containers.RepeatedCompositeFieldContainer[SequenceSnapshot]
    errors: _containers.RepeatedCompositeFieldContainer[SequenceError]
    refusal: Error
    handover: bool
    execution: Execution
    outputs: _containers.MessageMap[str, Tensor]
    frames: _containers.RepeatedScalarFieldContainer[int]
    rows: _containers.MessageMap[str, Rows]
    def __init__(self, y: _Optional[_Union[Tensor, _Mapping]] = ..., snapshots: _Optional[_Iterable[_Union[SequenceSnapshot, _Mapping]]] = ..., errors: _Optional[_Iterable[_Union[SequenceError, _Mapping]]] = ..., refusal: _Optional[_Union[Error, _Mapping]] = ..., handover: _Optional[bool] = ..., execution: _Optional[_Union[Execution, _Mapping]] = ..., outputs: _Optional[_Mapping[str, Tensor]] = ..., frames: _Optional[_Iterable[int]] = ..., rows: _Optional[_Mapping[str, Rows]] = ...) -> None: ...

class Rows(_message.Message):
    __slots__ = ("counts",)
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    counts: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, counts: _Optional[_Iterable[int]] = ...) -> None: ...

class Error(_message.Message):
    __slots__ = ("code", "message")
    CODE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    code: int
    message: str
    def __init__(self, code: _Optional[int] = ..., message: _Optional[str] = ...) -> None: ...

class SequenceError(_message.Message):
    __slots__ = ("id", "error")
    ID_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    id: int
    error: Error
    def __init__(self, id: _Optional[int] = ..., error: _Optional[_Union[Error, _Mapping]] = ...) -> None: ...

class SequenceSnapshot(_message.Message):
    __slots__ = ("id", "snapshot")
    ID_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    id: int
    snapshot: Snapshot
    def __init__(self, id: _Optional[int] = ..., snapshot: _Optional[_Union[Snapshot, _Mapping]] = ...) -> None: ...

class Snapshot(_message.Message):
    __slots__ = ("format", "model", "model_version", "model_hash", "position", "state", "remainder", "config", "frame", "sample_rate", "samples")
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    MODEL_VERSION_FIELD_NUMBER: _ClassVar[int]
    MODEL_HASH_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    REMAINDER_FIELD_NUMBER: _ClassVar[int]
    CONFIG_FIELD_NUMBER: _ClassVar[int]
    FRAME_FIELD_NUMBER: _ClassVar[int]
    SAMPLE_RATE_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    format: int
    model: str
    model_version: int
    model_hash: str
    position: int
    state: _containers.RepeatedCompositeFieldContainer[Tensor]
    remainder: Tensor
    config: bytes
    frame: int
    sample_rate: int
    samples: int
    def __init__(self, format: _Optional[int] = ..., model: _Optional[str] = ..., model_version: _Optional[int] = ..., model_hash: _Optional[str] = ..., position: _Optional[int] = ..., state: _Optional[_Iterable[_Union[Tensor, _Mapping]]] = ..., remainder: _Optional[_Union[Tensor, _Mapping]] = ..., config: _Optional[bytes] = ..., frame: _Optional[int] = ..., sample_rate: _Optional[int] = ..., samples: _Optional[int] = ...) -> None: ...

class Execution(_message.Message):
    __slots__ = ("model_version", "device", "kernel", "batch_size", "queue_seconds", "compute_seconds", "model_hash")
    MODEL_VERSION_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    KERNEL_FIELD_NUMBER: _ClassVar[int]
    BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    QUEUE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    COMPUTE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    MODEL_HASH_FIELD_NUMBER: _ClassVar[int]
    model_version: int
    device: str
    kernel: str
    batch_size: int
    queue_seconds: float
    compute_seconds: float
    model_hash: str
    def __init__(self, model_version: _Optional[int] = ..., device: _Optional[str] = ..., kernel: _Optional[str] = ..., batch_size: _Optional[int] = ..., queue_seconds: _Optional[float] = ..., compute_seconds: _Optional[float] = ..., model_hash: _Optional[str] = ...) -> None: ...

class ListModelsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListModelsResponse(_message.Message):
    __slots__ = ("models",)
    MODELS_FIELD_NUMBER: _ClassVar[int]
    models: _containers.RepeatedCompositeFieldContainer[ModelInfo]
    def __init__(self, models: _Optional[_Iterable[_Union[ModelInfo, _Mapping]]] = ...) -> None: ...

class ReloadRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ReloadResponse(_message.Message):
    __slots__ = ("models", "problems")
    MODELS_FIELD_NUMBER: _ClassVar[int]
    PROBLEMS_FIELD_NUMBER: _ClassVar[int]
    models: _containers.RepeatedCompositeFieldContainer[ModelInfo]
    problems: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, models: _Optional[_Iterable[_Union[ModelInfo, _Mapping]]] = ..., problems: _Optional[_Iterable[str]] = ...) -> None: ...

class ExplainRequest(_message.Message):
    __slots__ = ("model", "streams", "inputs", "device")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    STREAMS_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    model: str
    streams: int
    inputs: _containers.RepeatedCompositeFieldContainer[TensorInfo]
    device: str
    def __init__(self, model: _Optional[str] = ..., streams: _Optional[int] = ..., inputs: _Optional[_Iterable[_Union[TensorInfo, _Mapping]]] = ..., device: _Optional[str] = ...) -> None: ...

class ExplainResponse(_message.Message):
    __slots__ = ("text", "device")
    TEXT_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    text: str
    device: str
    def __init__(self, text: _Optional[str] = ..., device: _Optional[str] = ...) -> None: ...

class ModelInfo(_message.Message):
    __slots__ = ("name", "refusal", "version", "cell", "precision", "layers", "directions", "hidden_size", "projection_size", "input_size", "output_size", "vocabulary_size", "last_step", "gradients", "placements", "notes", "hash", "sequences", "retired", "engine", "engine_reason", "inputs", "outputs", "streamable", "format", "states", "held", "batch_first", "frame", "no_gradients_reason", "module", "pipeline", "share", "other_versions", "sample_rate")
    NAME_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    CELL_FIELD_NUMBER: _ClassVar[int]
    PRECISION_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    DIRECTIONS_FIELD_NUMBER: _ClassVar[int]
    HIDDEN_SIZE_FIELD_NUMBER: _ClassVar[int]
    PROJECTION_SIZE_FIELD_NUMBER: _ClassVar[int]
    INPUT_SIZE_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_SIZE_FIELD_NUMBER: _ClassVar[int]
    VOCABULARY_SIZE_FIELD_NUMBER: _ClassVar[int]
    LAST_STEP_FIELD_NUMBER: _ClassVar[int]
    GRADIENTS_FIELD_NUMBER: _ClassVar[int]
    PLACEMENTS_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    HASH_FIELD_NUMBER: _ClassVar[int]
    SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    RETIRED_FIELD_NUMBER: _ClassVar[int]
    ENGINE_FIELD_NUMBER: _ClassVar[int]
    ENGINE_REASON_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    STREAMABLE_FIELD_NUMBER: _ClassVar[int]
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    STATES_FIELD_NUMBER: _ClassVar[int]
    HELD_FIELD_NUMBER: _ClassVar[int]
    BATCH_FIRST_FIELD_NUMBER: _ClassVar[int]
    FRAME_FIELD_NUMBER: _ClassVar[int]
    NO_GRADIENTS_REASON_FIELD_NUMBER: _ClassVar[int]
    MODULE_FIELD_NUMBER: _ClassVar[int]
    PIPELINE_FIELD_NUMBER: _ClassVar[int]
    SHARE_FIELD_NUMBER: _ClassVar[int]
    OTHER_VERSIONS_FIELD_NUMBER: _ClassVar[int]
    SAMPLE_RATE_FIELD_NUMBER: _ClassVar[int]
    name: str
    refusal: str
    version: int
    cell: str
    precision: str
    layers: int
    directions: int
    hidden_size: int
    projection_size: int
    input_size: int
    output_size: int
    vocabulary_size: int
    last_step: bool
    gradients: _containers.RepeatedScalarFieldContainer[str]
    placements: _containers.RepeatedCompositeFieldContainer[Placement]
    notes: _containers.RepeatedScalarFieldContainer[str]
    hash: str
    sequences: int
    retired: _containers.RepeatedCompositeFieldContainer[RetiredVersion]
    engine: str
    engine_reason: str
    inputs: _containers.RepeatedCompositeFieldContainer[TensorInfo]
    outputs: _containers.RepeatedCompositeFieldContainer[TensorInfo]
    streamable: bool
    format: str
    states: _containers.RepeatedCompositeFieldContainer[TensorInfo]
    held: _containers.RepeatedCompositeFieldContainer[TensorInfo]
    batch_first: bool
    frame: int
    no_gradients_reason: str
    module: str
    pipeline: PipelineInfo
    share: int
    other_versions: _containers.RepeatedCompositeFieldContainer[ModelInfo]
    sample_rate: int
    def __init__(self, name: _Optional[str] = ..., refusal: _Optional[str] = ..., version: _Optional[int] = ..., cell: _Optional[str] = ..., precision: _Optional[str] = ..., layers: _Optional[int] = ..., directions: _Optional[int] = ..., hidden_size: _Optional[int] = ..., projection_size: _Optional[int] = ..., input_size: _Optional[int] = ..., output_size: _Optional[int] = ..., vocabulary_size: _Optional[int] = ..., last_step: _Optional[bool] = ..., gradients: _Optional[_Iterable[str]] = ..., placements: _Optional[_Iterable[_Union[Placement, _Mapping]]] = ..., notes: _Optional[_Iterable[str]] = ..., hash: _Optional[str] = ..., sequences: _Optional[int] = ..., retired: _Optional[_Iterable[_Union[RetiredVersion, _Mapping]]] = ..., engine: _Optional[str] = ..., engine_reason: _Optional[str] = ..., inputs: _Optional[_Iterable[_Union[TensorInfo, _Mapping]]] = ..., outputs: _Optional[_Iterable[_Union[TensorInfo, _Mapping]]] = ..., streamable: _Optional[bool] = ..., format: _Optional[str] = ..., states: _Optional[_Iterable[_Union[TensorInfo, _Mapping]]] = ..., held: _Optional[_Iterable[_Union[TensorInfo, _Mapping]]] = ..., batch_first: _Optional[bool] = ..., frame: _Optional[int] = ..., no_gradients_reason: _Optional[str] = ..., module: _Optional[str] = ..., pipeline: _Optional[_Union[PipelineInfo, _Mapping]] = ..., share: _Optional[int] = ..., other_versions: _Optional[_Iterable[_Union[ModelInfo, _Mapping]]] = ..., sample_rate: _Optional[int] = ...) -> None: ...

class PipelineInfo(_message.Message):
    __slots__ = ("sample_rate", "delay_seconds", "outputs", "members")
    SAMPLE_RATE_FIELD_NUMBER: _ClassVar[int]
    DELAY_SECONDS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    sample_rate: int
    delay_seconds: float
    outputs: _containers.RepeatedCompositeFieldContainer[PipelineOutput]
    members: _containers.RepeatedCompositeFieldContainer[PipelineMember]
    def __init__(self, sample_rate: _Optional[int] = ..., delay_seconds: _Optional[float] = ..., outputs: _Optional[_Iterable[_Union[PipelineOutput, _Mapping]]] = ..., members: _Optional[_Iterable[_Union[PipelineMember, _Mapping]]] = ...) -> None: ...

class PipelineOutput(_message.Message):
    __slots__ = ("name", "audio", "start_seconds", "row_seconds")
    NAME_FIELD_NUMBER: _ClassVar[int]
    AUDIO_FIELD_NUMBER: _ClassVar[int]
    START_SECONDS_FIELD_NUMBER: _ClassVar[int]
    ROW_SECONDS_FIELD_NUMBER: _ClassVar[int]
    name: str
    audio: bool
    start_seconds: float
    row_seconds: float
    def __init__(self, name: _Optional[str] = ..., audio: _Optional[bool] = ..., start_seconds: _Optional[float] = ..., row_seconds: _Optional[float] = ...) -> None: ...

class PipelineMember(_message.Message):
    __slots__ = ("model", "version")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    model: str
    version: int
    def __init__(self, model: _Optional[str] = ..., version: _Optional[int] = ...) -> None: ...

class TensorInfo(_message.Message):
    __slots__ = ("name", "type", "shape")
    NAME_FIELD_NUMBER: _ClassVar[int]
    TYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    name: str
    type: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, name: _Optional[str] = ..., type: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ...) -> None: ...

class RetiredVersion(_message.Message):
    __slots__ = ("version", "hash", "sequences")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    HASH_FIELD_NUMBER: _ClassVar[int]
    SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    version: int
    hash: str
    sequences: int
    def __init__(self, version: _Optional[int] = ..., hash: _Optional[str] = ..., sequences: _Optional[int] = ...) -> None: ...

class Placement(_message.Message):
    __slots__ = ("device", "forward_kernel", "backward_kernel")
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    FORWARD_KERNEL_FIELD_NUMBER: _ClassVar[int]
    BACKWARD_KERNEL_FIELD_NUMBER: _ClassVar[int]
    device: str
    forward_kernel: str
    backward_kernel: str
    def __init__(self, device: _Optional[str] = ..., forward_kernel: _Optional[str] = ..., backward_kernel: _Optional[str] = ...) -> None: ...
