"""Pipelines' configs, what NumPy and ONNX Runtime make of the same audio, and a bare client."""

import json
import queue
import wave
from contextlib import contextmanager

import grpc
import numpy as np
import onnxruntime
from harness import replace_file

from rondo.v1 import rondo_pb2

STFT = {"stft": {"size": 512, "hop": 256, "window": "sqrt_hann"}}
DENOISE = [STFT, {"model": "gtcrn"}, {"istft": {}, "name": "clean"}]
DTLN = [
    {"stft": {"size": 512, "hop": 128, "window": "none"}, "name": "spectrum"},
    {"magnitude": {}},
    {"model": "dtln_1", "name": "mask"},
    {"multiply": {}, "takes": ["spectrum", "mask"]},
    {"inverseDft": {}},
    {"model": "dtln_2"},
    {"overlapAdd": {}, "name": "clean"},
]
VOICE = [*DENOISE, {"model": "silero_v6", "name": "speech"}]
TYPES = {np.int16: rondo_pb2.DATA_TYPE_I16, np.int64: rondo_pb2.DATA_TYPE_I64}
TYPES[np.int32] = rondo_pb2.DATA_TYPE_I32
TYPES |= {np.float32: rondo_pb2.DATA_TYPE_F32, np.float64: rondo_pb2.DATA_TYPE_F64}


def save_pipeline(folder, name, stages, rate=16000, **keys):
    config = {"sampleRate": rate, "pipeline": stages, **keys}
    replace_file(folder / f"{name}.json", json.dumps(config))


def noise(count, seed=0):
    return (0.1 * np.random.default_rng(seed).standard_normal(count)).astype(np.float32)


def noisy_speech(data):
    with wave.open(str(data / "jfk.wav")) as file:
        speech = np.frombuffer(file.readframes(file.getnframes()), np.int16)
    return (speech + noise(len(speech)) * 8000).astype(np.int16)


def assert_near(got, want, bound=1e-5):
    got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
    assert got.shape == want.shape
    assert np.linalg.norm(got - want) <= bound * np.linalg.norm(want)


def frames_of(x, size, hop):
    """With size - hop zeros in front."""
    padded = np.pad(x, (size - hop, 0))
    return np.lib.stride_tricks.sliding_window_view(padded, size)[::hop]


def overlap_add(frames, hop):
    """Without the samples that later frames would add to."""
    total = np.zeros(len(frames) * hop + frames.shape[1])
    for index, frame in enumerate(frames):
        total[index * hop :][: len(frame)] += frame
    return total[: len(frames) * hop]


def run_steps(path, rows, **constants):
    """The first output for each row. The later inputs are states, and the later outputs theirs."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    first, *others = (port for port in session.get_inputs() if port.name not in constants)
    sizes = [[size if isinstance(size, int) else 1 for size in port.shape] for port in others]
    states, outputs = [np.zeros(shape, np.float32) for shape in sizes], []
    shape = [1, -1] if None in first.shape else first.shape
    for row in rows:
        inputs = {port.name: state for port, state in zip(others, states, strict=True)}
        inputs[first.name] = np.float32(row).reshape(shape)
        output, *states = session.run(None, inputs | constants)
        outputs.append(output.ravel())
    return np.float64(outputs)


def expected(corpus, name, x):
    """The outputs of the pipeline `denoise`, `dtln`, `voice` or `enhance`, for 16 kHz floats."""
    count, x = len(x), np.pad(np.float64(x), (0, 2048))
    if name == "enhance":
        blocks = run_steps(corpus / "fastenhancer_t.onnx", frames_of(x, 256, 256))
        return {"y": blocks.ravel()[256:][:count]}
    if name == "dtln":
        spectra = np.fft.rfft(frames_of(x, 512, 128))
        blocks = np.fft.irfft(spectra * run_steps(corpus / "dtln_1.onnx", abs(spectra)))
        return {"clean": overlap_add(run_steps(corpus / "dtln_2.onnx", blocks), 128)[384:][:count]}
    window = np.sin(np.pi * np.arange(512) / 512)
    spectra = np.fft.rfft(frames_of(x, 512, 256) * window)
    cleaned = run_steps(corpus / "gtcrn.onnx", spectra.view(np.float64)).view(np.complex128)
    late = overlap_add(np.fft.irfft(cleaned) * window, 256)
    if name == "denoise":
        return {"clean": late[256:][:count]}
    speech = run_steps(corpus / "silero_v6.onnx", frames_of(late, 576, 512), sr=np.array(16000))
    return {"clean": late[256:][:count], "speech": speech[: -(-(count + 256) // 512)]}


def to_tensor(values):
    values = np.asarray(values)
    return {"type": TYPES[values.dtype.type], "shape": values.shape, "data": values.tobytes()}


def to_array(tensor):
    (kind,) = (kind for kind, number in TYPES.items() if number == tensor.type)
    return np.frombuffer(tensor.data, kind).reshape(tensor.shape)


class BareStream:
    """The protocol as docs/pipelines.md has it. Samples go as x, with one in each row."""

    def __init__(self, channel, model):
        self._requests, self._model, self.positions = queue.SimpleQueue(), model, {}
        method = channel.stream_stream("/rondo.v1.RondoService/Stream")
        self._responses = method(iter(self._requests.get, None), timeout=120)

    def end(self):
        self._requests.put(None)

    def send(self, chunks=None, rates=None, **parts):
        request = rondo_pb2.StreamRequest(model=self._model, **parts)
        for imported in request.imports:
            self.positions[imported.id] = imported.snapshot.position
        for child, parent in zip(request.forks.ids, request.forks.parents, strict=True):
            self.positions[child] = self.positions[parent]
        if rates:
            rates_tensor = to_tensor(np.int64(list(rates.values())))
            request.opens.MergeFrom(
                rondo_pb2.Opens(ids=rates, inputs={"sample_rate": rates_tensor})
            )
        self.positions |= dict.fromkeys(request.opens.ids, 0)
        if chunks:
            own = rondo_pb2.Chunks(ids=chunks, x=to_tensor(np.concatenate(list(chunks.values()))))
            for key, chunk in chunks.items():
                own.positions.append(self.positions[key])
                own.lengths.append(len(chunk))
                self.positions[key] += len(chunk)
            request.chunks.MergeFrom(own)
        self._requests.put(request.SerializeToString())

    def receive(self):
        """A list of dicts of each chunk's outputs. `response` has the rest."""
        response = self.response = rondo_pb2.StreamResponse.FromString(next(self._responses))
        tensors = {"y": response.y} if response.HasField("y") else response.outputs
        parts = {}
        for name, tensor in tensors.items():
            counts = response.frames if response.HasField("y") else response.rows[name].counts
            assert sum(counts) == tensor.shape[0]
            parts[name] = np.split(to_array(tensor), np.cumsum(counts)[:-1])
        return [dict(zip(parts, own, strict=True)) for own in zip(*parts.values(), strict=True)]

    def call(self, chunks=None, rates=None, **parts):
        self.send(chunks, rates, **parts)
        outputs = self.receive()
        assert not self.response.errors
        assert not self.response.HasField("refusal")
        return outputs


@contextmanager
def bare_stream(server, model):
    with grpc.insecure_channel(server.address) as channel:
        stream = BareStream(channel, model)
        try:
            yield stream
        finally:
            stream.end()


def joined(parts):
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def cut(x, seed, longest):
    """Into chunks of random lengths, of which some are empty."""
    random = np.random.default_rng(seed)
    lengths = random.integers(-longest // 8, longest, 8 * len(x) // longest + 8).clip(0)
    return np.split(x, [end for end in lengths.cumsum() if end < len(x)])


def stream_whole(server, model, chunks, rate=None, wait=True):
    """All outputs of one sequence. Without `wait`, the server finds its messages queued."""
    with bare_stream(server, model) as stream:
        stream.call(rates={1: rate}) if rate else stream.call(opens={"ids": [1]})
        parts = []
        for index, chunk in enumerate(chunks):
            stream.send({1: chunk}, closes=[1] if index == len(chunks) - 1 else [])
            parts += stream.receive() if wait else []
        for _ in [] if wait else chunks:
            parts += stream.receive()
    assert len(parts) == len(chunks)
    return joined(parts)
