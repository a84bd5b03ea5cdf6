"""Three servers under a mixed load, while two of them die and all change their model.

The load has streams of a stack and of a whole model, short and long calls, and replies that nobody
reads. Every output is checked against PyTorch, and no server may pass its memory.
`./dev soak` runs it for half an hour.
"""

import functools
import os
import random
import shutil
import threading
import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool
from pathlib import Path

import pytest
import torch
from grpc import StatusCode
from harness import Server, assert_close, save_model, wait_until
from torch import nn
from unread import unread_replies

import rondo

SECONDS = float(os.environ.get("RONDO_SOAK_SECONDS", 8))
INPUTS, HIDDEN, WIDE = 8, 32, 2000
MEMORY = 512 << 20
KEPT_VERSIONS = 16  # For far longer than a sequence lives.


@functools.lru_cache(8)
def reference(version):
    lstm = nn.LSTM(INPUTS, HIDDEN, 2).requires_grad_(False)
    generator = torch.Generator().manual_seed(version)
    for weight in lstm.parameters():
        weight.uniform_(-0.2, 0.2, generator=generator)
    return lstm.double()


class Whole(nn.Module):
    """One step of a model that is no bare stack."""

    def __init__(self):
        super().__init__()
        self.norm, self.cell = nn.LayerNorm(INPUTS), nn.GRUCell(INPUTS, HIDDEN)
        self.requires_grad_(False)

    def forward(self, x, h):
        h = self.cell(self.norm(x), h)
        return nn.functional.silu(h), h

    def save(self, folder):
        example = torch.zeros(1, INPUTS), torch.zeros(1, HIDDEN)
        names = {"input_names": ["x", "h"], "output_names": ["y", "next"]}
        torch.onnx.export(self, example, folder / "whole.onnx", dynamo=False, **names)
        (folder / "whole.json").write_text('{"state": [{"input": "h", "output": "next"}]}')

    def run(self, steps):
        h, outputs = torch.zeros(steps.shape[1], HIDDEN).double(), []
        for x in steps.double():
            y, h = self(x, h)
            outputs.append(y)
        return torch.stack(outputs)


@dataclass
class Live:
    version: int
    x: torch.Tensor  # What is left of its input, and of its expected output.
    y: torch.Tensor


class Soak:
    def __init__(self, folder, stack):
        self.folder, self.stack = folder, stack
        self.version, self.counts, self.samples = 0, Counter(), []
        self.over, self.lock = threading.Event(), threading.Lock()
        save_model(folder, "still", reference(0))
        self.whole = Whole()
        self.whole.save(folder)
        self.whole.double()
        wide = nn.ModuleDict({"rnn": nn.GRU(1, 1), "out": nn.Linear(1, WIDE)})
        save_model(folder, "wide", wide, {"after": [{"linear": "out"}]})
        self.publish()
        self.servers = [self.start(index) for index in range(3)]
        self.addresses = [server.address for server in self.servers]
        self.servers[0].peers = self.addresses[1:]

    def start(self, index, *flags):
        own = ["--devices=cpu", "--cpu-threads=1", "--poll-seconds=0.1", "--tape-seconds=1"]
        own.append(f"--max-memory-bytes={MEMORY}")
        if index == 1:  # Streams then move between gRPC and shared memory.
            own.append("--allow-shared-memory")
        return self.stack.enter_context(Server(self.folder, *own, *flags))

    def count(self, what, number=1):
        with self.lock:
            self.counts[what] += number

    def publish(self):
        self.version += 1
        draft = self.folder / ".draft"
        draft.mkdir()
        save_model(draft, "model", reference(self.version))
        (self.folder / "lstm").mkdir(exist_ok=True)
        draft.rename(self.folder / f"lstm/{self.version}")
        shutil.rmtree(self.folder / f"lstm/{self.version - KEPT_VERSIONS}", ignore_errors=True)

    def disturb(self, turn):
        time.sleep(min(SECONDS / 8, 4))
        if turn % 3 == 2:
            self.publish()
            self.count("reloads")
            return
        index, how = random.choice((1, 2)), ("kill", "terminate")[turn % 3]
        assert self.servers[index].process.poll() is None
        assert self.servers[index].memory("VmHWM") < MEMORY
        getattr(self.servers[index], how)()
        if turn % 6 < 2:  # Its successor serves a version that none of its sequences are on.
            self.publish()
            self.count("versions during restarts")
        self.servers[index] = self.start(index, f"--listen={self.addresses[index]}")
        self.count(how)

    def stream_in_python(self, _):
        with (
            rondo.Client(self.addresses) as client,
            client.stream("lstm", snapshot_steps=20) as stream,
        ):
            opened, live = stream.send(opens=range(16), exports=range(16)), {}
            assert not opened.errors
            for id_, snapshot in opened.snapshots.items():
                x = torch.randn(random.randint(1, 300), INPUTS)
                live[id_] = Live(
                    snapshot.model_version, x, reference(snapshot.model_version)(x.double())[0]
                )
            while live and not self.over.wait(0.03):
                self.feed(stream, live)
            self.count("resumptions", stream.resumptions)

    def feed(self, stream, live):
        lengths = {id_: min(random.randint(1, 8), len(own.x)) for id_, own in live.items()}
        x = torch.cat([live[id_].x[:length] for id_, length in lengths.items()])
        ending = [id_ for id_, length in lengths.items() if length == len(live[id_].x)]
        reply = stream.send(ids=lengths, x=x, lengths=lengths.values(), closes=ending)
        assert not reply.errors
        first = 0
        for id_, length in lengths.items():
            own, first = live.pop(id_), first + length
            assert_close({"y": reply.y[first - length : first]}, {"y": own.y[:length]})
            self.count("chunks")
            if id_ not in ending:
                live[id_] = Live(own.version, own.x[length:], own.y[length:])

    def stream_in_cpp(self, _):
        x = torch.randn(random.randint(50, 300), random.randint(1, 16), INPUTS)
        flags = ["--chunk=4", "--interval-ms=20", "--streams=3", "--snapshot-steps=30"]
        y, (hn, cn) = reference(0)(x.double())
        got = self.servers[0].call("stream", "still", {"x": x}, *flags)
        assert_close(got, {"y": y, "hn": hn, "cn": cn})
        self.count("chunks", -(-len(x) // 4) * x.shape[1])

    def stream_a_whole_model(self, _):
        x, ids = torch.randn(random.randint(20, 100), 8, INPUTS), range(8)
        with (
            rondo.Client(self.addresses) as client,
            client.stream("whole", snapshot_steps=20) as stream,
        ):
            stream.open(*ids)
            for rows, y in zip(x, self.whole.run(x), strict=True):
                assert_close({"y": stream.feed_many(ids, rows)}, {"y": y})
                self.count("chunks of a whole model", len(ids))
                time.sleep(0.02)
            stream.close(*ids)

    def call_long(self, turn):
        model, steps, batch = ("whole", 3000, 20) if turn % 2 else ("still", 3000, 40)
        x = torch.randn(steps, batch, INPUTS)
        try:
            with rondo.Client(self.addresses) as client:
                y = client.forward(model, x).y
        except rondo.RondoError as error:
            if error.code != StatusCode.RESOURCE_EXHAUSTED:
                raise
            self.count("long calls refused")
        else:
            want = self.whole.run(x) if turn % 2 else reference(0)(x.double())[0]
            assert_close({"y": y}, {"y": want})
            self.count("long calls")
        self.over.wait(3)

    def leave_unread(self, _):
        """Together the replies would be more than a server's memory."""
        with unread_replies(random.choice(self.addresses), "wide", steps=2000, streams=40):
            self.over.wait(3)
        self.count("streams left unread", 40)
        self.over.wait(5)

    def call(self, _):
        with rondo.Client(self.addresses) as client:
            for _ in range(10):
                x = torch.randn(random.randint(1, 40), random.randint(1, 40), INPUTS)
                forward = client.forward("lstm", x, keep_tape=True)
                try:
                    tape = forward.tape if random.random() < 0.5 else None  # The others expire.
                    inputs = {"tape": tape} if tape else {"x": x}
                    backward = client.backward("lstm", **inputs, dy=forward.y, gradients="dx")
                except rondo.RondoError as error:
                    if not tape or error.code != StatusCode.NOT_FOUND:
                        raise
                    continue
                x = x.double().requires_grad_()
                assert_close(
                    {"y": forward.y}, {"y": reference(forward.execution.model_version)(x)[0]}
                )
                reference(backward.execution.model_version)(x)[0].backward(forward.y.double())
                assert_close(backward.gradients, {"dx": x.grad})
                self.count("passes", 2)
                time.sleep(0.1)

    def sample(self, _):
        server = self.servers[0]
        files = len(list(Path(f"/proc/{server.process.pid}/fd").iterdir()))
        reserved = server.metric("rondo_device_memory_reserved_bytes")
        self.samples.append((server.memory("VmRSS") / 2**20, reserved / 2**20, files))
        time.sleep(1)

    def has_had_everything(self):
        kinds = "kill", "terminate", "reloads", "chunks", "passes"
        return all(self.counts[kind] for kind in kinds) and len(self.samples) >= 3

    def repeat(self, work):
        turn = 0
        try:
            while not self.over.is_set():
                work(turn)
                turn += 1
        finally:
            self.over.set()


@pytest.mark.little_memory
def test_every_output_is_right_through_kills_and_reloads(tmp_path):
    with ExitStack() as stack:
        soak = Soak(tmp_path, stack)
        works = [
            *[soak.stream_in_python] * 3,
            soak.stream_in_cpp,
            soak.stream_a_whole_model,
            soak.call,
            soak.call_long,
            soak.leave_unread,
            soak.disturb,
            soak.sample,
        ]
        with ThreadPool(len(works)) as pool:  # An executor would wait for a thread that hangs.
            running = [pool.apply_async(soak.repeat, [work]) for work in works]
            try:
                soak.over.wait(SECONDS)
                wait_until(lambda: soak.over.is_set() or soak.has_had_everything())
            finally:
                soak.over.set()
            for work in running:
                work.wait(120)
        for work, outcome in zip(works, running, strict=True):
            assert outcome.ready(), f"{work.__name__} hangs"
            outcome.get()
        wait_until(lambda: soak.servers[0].metric("rondo_slots_used") == 0)
        peak = soak.servers[0].memory("VmHWM")
        assert peak < MEMORY
    thirds = [part.amax(0).round() for part in torch.tensor(soak.samples).tensor_split(3)]
    print(dict(soak.counts), f"peak: {peak >> 20} MiB")
    print("the server that lived, at most, in each third (resident MiB, device MiB, open files):")
    print(*(third.tolist() for third in thirds))
    if SECONDS >= 600:
        assert soak.counts["long calls"] > soak.counts["long calls refused"]
        assert soak.counts["chunks of a whole model"] * soak.counts["resumptions"] > 0
        assert (thirds[2] <= 1.1 * thirds[1] + torch.tensor([0, 1, 5])).all()
