"""Asks a server about every model in RONDO_TEST_DATA and in keras/, on small seeded inputs.

    released_data.py record DATA RECORDS          with the server in RONDO_PROGRAMS
    released_data.py replay ADDRESS RECORDS OUT   the same calls again, of a running server

It uses whichever `rondo` package is on the path. A record is one line of JSON for each model.
"""

import base64
import json
import shutil
import sys
import tempfile
from pathlib import Path

import grpc
import numpy as np
from google.protobuf import descriptor_pb2, message_factory

import rondo

TESTS = Path(__file__).parent
API = descriptor_pb2.FileDescriptorSet.FromString((TESTS / "released/api.binpb").read_bytes())
MESSAGES = message_factory.GetMessages(API.file)
TYPES = {"f32": ("FP32", "float32"), "i32": ("INT32", "int32"), "i64": ("INT64", "int64")}
LISTED = (
    *("engine", "format", "hash", "streamable", "input_size", "output_size", "vocabulary_size"),
    *("cell", "precision", "layers", "directions", "hidden_size", "projection_size", "last_step"),
)
# The files that were exported with the batch first.
BATCH_FIRST = (
    *("corpus.g2p_decoder", "keras."),
    *("exports.bilstm2", "exports.emb_lstm_lm", "exports.gru_head"),
)
STEPS, SNAPSHOT_STEP, KEPT_VALUES, LONGEST_AXIS = 5, 3, 40, 8000


def variants(data):
    """Each model's name, file and config."""
    for folder in ("models", "corpus", "onnx", "onnx/exports"):
        for path in sorted((data / folder).iterdir()):
            if path.suffix in (".onnx", ".safetensors"):
                yield from variants_of(f"{Path(folder).name}.{path.stem}", path)
    for path in sorted(data.glob("onnx/node_tests/*/model.onnx")):
        yield f"node.{path.parent.name}", path, None
    for path in sorted(TESTS.glob("keras/*.onnx")):
        yield from variants_of(f"keras.{path.stem}", path)


def variants_of(name, path):
    yield name, path, None
    config = {}
    if path.with_suffix(".json").exists():
        config = json.loads(path.with_suffix(".json").read_text())
        yield f"{name}.config", path, config
    if path.suffix == ".onnx":
        yield f"{name}.graph", path, config | {"graph": True}


def gather(data, folder, names=None):
    """Makes a folder of those models, or of all."""
    for name, path, config in variants(data):
        if names is not None and name not in names:
            continue
        shutil.copyfile(path, folder / f"{name}{path.suffix}")
        for external in path.parent.glob(f"{path.name}.data"):
            shutil.copyfile(external, folder / external.name)
        if config is not None:
            (folder / f"{name}.json").write_text(json.dumps(config))


def listing(info):
    if info.refusal:
        return {"refused": True}
    listed = {field: getattr(info, field) for field in LISTED if getattr(info, field)}
    for side in ("inputs", "outputs"):
        listed[side] = [[port.name, port.type, list(port.shape)] for port in getattr(info, side)]
    return listed | {"gradients": list(info.gradients)}


def summary(array):
    """Its type and shape, and some of its values from all over it."""
    places = np.random.RandomState(0).permutation(array.size)[:KEPT_VALUES]
    values = array.ravel()[np.sort(places)]
    return [str(array.dtype), list(array.shape), [float(str(value)) for value in values]]


class Caller:
    """Calls one model. `inputs` has the type, shape and range of each of its named inputs."""

    def __init__(self, client, channel, record):
        self._client, self._channel = client, channel
        self._name, self._listed, self._inputs = record["name"], record["listed"], record["inputs"]
        self._sequences = record["sequences"]
        self._random = np.random.RandomState(0)  # Whose numbers NumPy never changes.
        self.replies = {}

    def call(self, stored=None):
        """Returns the snapshot that it went on from: `stored`, or else the server's own."""
        self._infer("infer")
        if self._sequences:
            self._infer("start", sequence_id=1, sequence_start=True)
            self._infer("end", sequence_id=1, sequence_end=True)
        if self._listed["engine"] == "native" or self._listed.get("streamable"):
            self._forward()
        return self._stream(stored) if self._listed.get("streamable") else None

    def _draw(self, kind, shape, bounds):
        return self._random.uniform(*bounds, shape).astype(TYPES[kind][1])

    def _keep(self, call, arrays):
        for name, array in arrays.items():
            if array is not None:
                self.replies[f"{call} {name}"] = summary(array)

    def _infer(self, call, **parameters):
        request = MESSAGES["inference.ModelInferRequest"](model_name=self._name)
        for name, (kind, shape, bounds) in self._inputs.items():
            request.inputs.add(name=name, datatype=TYPES[kind][0], shape=shape)
            request.raw_input_contents.append(self._draw(kind, shape, bounds).tobytes())
        for key, value in parameters.items():
            field = "bool_param" if isinstance(value, bool) else "int64_param"
            setattr(request.parameters[key], field, value)
        method = self._channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        reply = MESSAGES["inference.ModelInferResponse"].FromString(
            method(request.SerializeToString(), timeout=120)
        )
        for port, raw in zip(reply.outputs, reply.raw_output_contents, strict=True):
            array = np.frombuffer(raw, dict(TYPES.values())[port.datatype]).reshape(port.shape)
            self._keep(call, {port.name: array})

    def _steps(self, *shape):
        if ids := self._listed.get("vocabulary_size"):
            return self._draw("i64", shape, (0, ids))
        _, row, bounds = next(iter(self._inputs.values()))
        return self._draw("f32", (*shape, self._listed.get("input_size") or row[-1]), bounds)

    def _forward(self):
        lengths = np.int64([STEPS - 2, STEPS])
        x = self._steps(STEPS, 2)
        if self._name.startswith(BATCH_FIRST) and self._listed["engine"] == "native":
            # The only layout that the released client can state.
            reply = self._client.forward(
                self._name, x.swapaxes(0, 1), lengths=lengths, batch_first=True
            )
            y = reply.y if self._listed.get("last_step") else reply.y.swapaxes(0, 1)
        else:
            reply = self._client.forward(self._name, x, lengths=lengths)
            y = reply.y
        self._keep("forward", {"y": y, "hn": reply.hn, "cn": reply.cn})

    def _stream(self, stored):
        x = self._steps(STEPS)
        with self._client.stream(self._name) as stream:
            stream.open(1)
            self._keep("stream", {"y": stream.feed(1, x[:SNAPSHOT_STEP])})
            own = stream.export(1)
            for index, state in enumerate(own.state):
                values = np.frombuffer(state.data, np.float32).reshape(state.shape)
                self._keep("snapshot", {index: values})
            snapshot = rondo.Snapshot.FromString(base64.b64decode(stored)) if stored else own
            for field in ("format", "model_hash", "position"):
                assert getattr(own, field) == getattr(snapshot, field), field
            stream.import_(2, snapshot)
            assert stream.export(2) == snapshot
            self._keep("resumed", {"y": stream.feed(2, x[SNAPSHOT_STEP:])})
        return base64.b64encode(snapshot.SerializeToString()).decode()


def examples(data, path):
    """The shapes of one call of that file, and the ranges of its inputs, where they are known."""
    if path.stem in (corpus := json.loads((data / "corpus.json").read_text())):
        return corpus[path.stem]["shapes"], corpus[path.stem]["ranges"]
    if path.stem == "silero_vad":
        return corpus["silero_v6"]["shapes"], corpus["silero_v6"]["ranges"]
    stored = path.with_name(f"{path.name.split('.')[0]}.npz")
    arrays = dict(np.load(stored)) if stored.exists() else {}
    whole = {name: a for name, a in arrays.items() if (a == a.round()).all()}
    ranges = {name: [int(a.min()), int(a.max()) + 1] for name, a in whole.items()}
    return {name: array.shape for name, array in arrays.items()}, ranges


def choose_inputs(listed, shapes, ranges, config):
    inputs = {}
    for name, kind, declared in listed["inputs"]:
        example = list(shapes.get(name) or shapes.get("x") or [STEPS, 1, 1])
        example[-1] -= config.get("overlap", 0)
        if "state" in config and declared == [-1]:
            example = [1]  # The only axis counts as the batch, and a sequence's is 1.
        example = [min(size, LONGEST_AXIS) for size in example]
        shape = [example[axis] if size < 0 else size for axis, size in enumerate(declared)]
        inputs[name] = kind, shape, ranges.get(name, [-1, 1] if kind == "f32" else [1, 2])
    return inputs


def record(data, records):
    from harness import Server  # It needs PyTorch, which a replay does without.

    with tempfile.TemporaryDirectory() as folder:
        gather(Path(data), Path(folder))
        with (
            Server(folder, "--devices=cpu") as server,
            rondo.Client(server.address) as client,
            grpc.insecure_channel(server.address) as channel,
            Path(records).open("w") as out,
        ):
            for own in record_each(Path(data), client, channel):
                print(json.dumps(own, separators=(",", ":")), file=out)


def record_each(data, client, channel):
    models, hashes = client.models(), set()
    for name, path, config in variants(data):
        own = {"name": name, "listed": listing(models[name])}
        if not models[name].refusal:
            if name.endswith(".graph") and (path, models[name].hash) in hashes:
                continue  # The file is a graph anyway.
            hashes.add((path, models[name].hash))
            own["sequences"] = "state" in (config or {})
            own["inputs"] = choose_inputs(own["listed"], *examples(data, path), config or {})
            caller = Caller(client, channel, own)
            own |= {"snapshot": caller.call(), "replies": caller.replies}
        yield own


def read_records(path):
    return {own["name"]: own for own in map(json.loads, Path(path).read_text().splitlines())}


def replay(address, records, out):
    found = {}
    with rondo.Client(address) as client, grpc.insecure_channel(address) as channel:
        models = client.models()
        for name, own in read_records(records).items():
            found[name] = {"listed": listing(models[name]), "failure": models[name].refusal}
            if models[name].refusal or "refused" in own["listed"]:
                continue
            caller = Caller(client, channel, own)
            try:
                caller.call(own["snapshot"])
            except (AssertionError, grpc.RpcError, rondo.RondoError) as error:
                found[name]["failure"] = repr(error)
            found[name]["replies"] = caller.replies
    Path(out).write_text(json.dumps(found))


if __name__ == "__main__":
    {"record": record, "replay": replay}[sys.argv[1]](*sys.argv[2:])
