"""The audio filter in real pipecat, behind an input transport. `./dev pipecat-test` runs it."""

import asyncio
from contextlib import asynccontextmanager

import numpy as np
import pytest
from echo import assert_same_sound, save_echoes, tones
from harness import Server, reserve_address

import rondo

pytest.importorskip("pipecat", reason="./dev pipecat-test installs pipecat")

from loguru import logger
from pipecat.frames.frames import EndFrame, FilterEnableFrame, InputAudioRawFrame, TextFrame
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineParams, PipelineWorker
from pipecat.processors.frame_processor import FrameProcessor
from pipecat.transports.base_input import BaseInputTransport
from pipecat.transports.base_transport import TransportParams
from pipecat.workers.runner import WorkerRunner

from rondo.pipecat import RondoFilter

FLAGS = ["--devices=cpu"]
PATIENT = 100  # Seconds, so that a busy machine passes nothing unfiltered.


class Microphone(BaseInputTransport):
    ready = False

    async def start(self, frame):
        await super().start(frame)
        await self.set_transport_ready(frame)
        self.ready = True


class Listener(FrameProcessor):
    def __init__(self):
        super().__init__()
        self.audio, self.texts = bytearray(), 0

    async def process_frame(self, frame, direction):
        await super().process_frame(frame, direction)
        if isinstance(frame, InputAudioRawFrame):
            self.audio += frame.audio
        self.texts += isinstance(frame, TextFrame)
        await self.push_frame(frame, direction)


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


class Call:
    """It speaks a low tone and a high one. Where `low` filters them, the high one is gone."""

    def __init__(self, audio_filter, rate):
        self.rate, self.spoken, self.sound = rate, 0, tones(120 * rate, rate, (311, 6701))
        self.microphone = Microphone(
            TransportParams(audio_in_enabled=True, audio_in_filter=audio_filter)
        )
        self.listener = Listener()
        self.worker = PipelineWorker(
            Pipeline([self.microphone, self.listener]),
            params=PipelineParams(audio_in_sample_rate=rate),
            enable_rtvi=False,
        )

    @property
    def heard(self):
        return np.frombuffer(bytes(self.listener.audio), np.int16)

    async def speak(self, frames):
        """Of 20 ms each. Returns once the transport has filtered them."""
        for _ in range(frames):
            first, self.spoken = self.spoken, self.spoken + self.rate // 50
            audio = self.sound[first : self.spoken].tobytes()
            await self.microphone.push_audio_frame(InputAudioRawFrame(audio, self.rate, 1))
        await self.microphone._audio_in_queue.join()

    async def speak_until(self, condition):
        while not condition():
            await self.speak(1)
            await asyncio.sleep(0.02)

    async def hear(self, frames):
        """Speaks until so many more have come out."""
        end = self.spoken + frames * self.rate // 50
        await self.speak(frames)
        await self.speak_until(lambda: len(self.heard) >= end)

    async def enable(self, on):
        texts = self.listener.texts
        await self.worker.queue_frames([FilterEnableFrame(on), TextFrame("after it")])
        await until(lambda: self.listener.texts > texts)

    def is_filtered(self):
        """Whether the last 100 ms are the low tone alone, at the place where it was spoken."""
        heard, count = self.heard, self.rate // 10
        low = tones(len(heard), self.rate, [311])
        return len(heard) > count and np.abs(heard - low)[-count:].max() < 30

    async def assert_passes_unfiltered(self):
        first = self.spoken
        await self.hear(5)
        await until(lambda: len(self.heard) == self.spoken)
        np.testing.assert_equal(self.heard[first:], self.sound[first : self.spoken])


@asynccontextmanager
async def call_with(audio_filter, rate=16000):
    call, runner = Call(audio_filter, rate), WorkerRunner(handle_sigint=False)
    await runner.add_workers(call.worker)
    running = asyncio.create_task(runner.run())
    try:
        async with asyncio.timeout(PATIENT):
            await until(lambda: call.microphone.ready)
            yield call
    finally:
        await call.worker.queue_frame(EndFrame())
        await asyncio.wait_for(running, PATIENT)


async def assert_is_the_pipelines(call, address):
    async with rondo.AsyncClient(address) as client:
        whole = {"audio": call.sound[: call.spoken], "sample_rate": call.rate}
        heard = call.heard
        assert_same_sound(heard, (await client.infer("low", whole))["y"][: len(heard)])
    assert call.is_filtered()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_echoes(tmp_path_factory.mktemp("pipelines"))


@pytest.fixture(scope="module")
def server(folder):
    with Server(folder, *FLAGS) as running:
        yield running


@pytest.fixture
def problems():
    """The filter's warnings."""
    messages = []
    sink = logger.add(messages.append, level="WARNING", filter="rondo", format="{message}")
    yield messages
    logger.remove(sink)


def test_one_filter_serves_calls_in_turn_at_each_transports_rate(server, problems):
    async def main():
        audio_filter = RondoFilter("low", server.address, max_wait=PATIENT)
        for rate in (16000, 48000, 22050):
            async with call_with(audio_filter, rate) as call:
                await call.hear(25)
                await assert_is_the_pipelines(call, server.address)
            await until(lambda: server.metric("rondo_sequences") == 0)

    asyncio.run(asyncio.wait_for(main(), PATIENT))
    assert not problems


def test_calls_share_a_client_and_take_the_audio_among_several_outputs(server, problems):
    async def listen(client):
        async with call_with(RondoFilter("both", client, max_wait=PATIENT)) as call:
            await call.hear(10)
            assert_same_sound(call.heard, call.sound[: len(call.heard)])

    async def main():
        async with rondo.AsyncClient(server.address) as client:
            await asyncio.gather(*(listen(client) for _ in range(3)))
            assert await client.models()  # It is still open.

    asyncio.run(main())
    assert not problems


def test_the_enable_frame_loses_and_repeats_no_sample(server):
    async def main():
        async with call_with(RondoFilter("low", server.address, max_wait=PATIENT)) as call:
            for _ in range(2):
                await call.speak_until(call.is_filtered)
                await call.enable(False)
                await call.assert_passes_unfiltered()
                await call.enable(True)
            await call.speak_until(call.is_filtered)

    asyncio.run(main())


def test_a_killed_server_changes_no_sample_and_holds_up_no_task(folder, problems):
    async def main(first):
        async with call_with(RondoFilter("low", first.address, max_wait=PATIENT)) as call:
            await call.hear(10)
            first.kill()
            await call.speak(10)
            await call.enable(True)  # Other frames pass meanwhile.
            second = await asyncio.to_thread(Server, folder, *FLAGS, f"--listen={first.address}")
            with second:
                await call.hear(10)
                await assert_is_the_pipelines(call, second.address)
                await asyncio.to_thread(second.kill)

    with Server(folder, *FLAGS) as first:
        asyncio.run(main(first))
    assert not problems


def test_a_call_goes_on_without_its_server_and_is_filtered_once_there_is_one(folder, problems):
    async def main(address):
        async with call_with(RondoFilter("low", address)) as call:
            await call.assert_passes_unfiltered()
            assert address in problems[0]
            for _ in range(2):
                with await asyncio.to_thread(Server, folder, *FLAGS, f"--listen={address}") as own:
                    await call.speak_until(call.is_filtered)
                    own.kill()
                await call.speak(2)
                await call.speak_until(lambda: len(call.heard) == call.spoken)
                await call.assert_passes_unfiltered()
                assert "has not answered within 0.5 s" in problems[-1]

    asyncio.run(main(reserve_address()))


def test_a_sequence_that_has_expired_is_replaced(folder, problems):
    async def main(server):
        async with call_with(RondoFilter("low", server.address, max_wait=PATIENT)) as call:
            await call.speak_until(call.is_filtered)
            await until(lambda: server.metric("rondo_sequences") == 0)
            await call.speak_until(lambda: problems)
            await call.hear(5)
            await call.speak_until(call.is_filtered)

    with Server(folder, *FLAGS, "--idle-seconds=1") as server:
        asyncio.run(main(server))


@pytest.mark.parametrize(
    ("model", "options", "rate", "cause"),
    [
        ("absent", {}, 16000, 'there is no model "absent"'),
        ("levels", {}, 16000, 'pipeline "levels" gives no audio'),
        ("both", {"output": "levels"}, 16000, r"one of \['sound'\]"),
        ("low", {}, 96000, "96000"),
    ],
)
def test_a_filter_that_cannot_work_fails_at_its_start(server, model, options, rate, cause):
    audio_filter = RondoFilter(model, server.address, max_wait=PATIENT, **options)
    with pytest.raises((ValueError, rondo.RondoError), match=cause):
        asyncio.run(audio_filter.start(rate))
