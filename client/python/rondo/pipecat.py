"""An audio filter for pipecat's input transports, which runs a pipeline on a Rondo server."""

import asyncio
import time

import numpy as np
from grpc import StatusCode

from rondo import AsyncClient, AsyncSequence, ModelInfo
from rondo._tensors import Array

try:
    from loguru import logger
    from pipecat.audio.filters.base_audio_filter import BaseAudioFilter
    from pipecat.frames.frames import FilterControlFrame, FilterEnableFrame
except ModuleNotFoundError as missing:
    raise ModuleNotFoundError(
        f"rondo.pipecat needs {missing.name}; install this package with its extra [pipecat]",
        name=missing.name,
    ) from missing

__all__ = ["RondoFilter"]

# How long a start waits for the server at least, and the pause before each new attempt to open.
_START_SECONDS, _RETRY_SECONDS = 2.0, 1.0
_NO_SERVER = StatusCode.UNAVAILABLE, StatusCode.DEADLINE_EXCEEDED, StatusCode.RESOURCE_EXHAUSTED
_SAMPLE = np.dtype("<i2")


def _audio_output(info: ModelInfo, wanted: str | None) -> str:
    if not info.HasField("pipeline"):
        raise ValueError(f'model "{info.name}" is no pipeline; put it into one that gives audio')
    names = [output.name for output in info.pipeline.outputs if output.audio]
    if not names:
        raise ValueError(f'pipeline "{info.name}" gives no audio; end it with an istft stage')
    if wanted is None and len(names) == 1:
        return names[0]
    if wanted is None or wanted not in names:
        raise ValueError(f'output needs to name audio of pipeline "{info.name}": one of {names}')
    return wanted


class RondoFilter(BaseAudioFilter):
    """Filters one transport's mono audio, as one sequence. Only its event loop may call it.

    Each sample comes out once and in order. It comes out unfiltered where the filter is disabled,
    or where the server has not answered in time. So a call goes on without its server.
    """

    def __init__(
        self,
        model: str,
        client: AsyncClient | str | None = None,
        *,
        output: str | None = None,
        max_wait: float = 0.5,
    ) -> None:
        """`model` is a pipeline, and `output` one of its audio outputs if it has several.

        `client` is an address, or a client that the filters of many calls share, so that their
        audio shares messages. Audio waits `max_wait` seconds for a reply.
        """
        if not isinstance(client, AsyncClient | str | None):
            raise TypeError("client needs to be a rondo.AsyncClient, or an address")
        if not max_wait > 0:
            raise ValueError("max_wait needs to be more than 0 seconds")
        self._model, self._client, self._output, self._max_wait = model, client, output, max_wait
        self._enabled = True
        self._own_client: AsyncClient | None = None
        self._session: _Session | None = None

    async def start(self, sample_rate: int) -> None:
        """Raises where the server refuses the model or the rate, but not where it is away."""
        await self.stop()
        if not isinstance(client := self._client, AsyncClient):
            client = self._own_client = AsyncClient(client)
        self._session = _Session(client, self._model, self._output, sample_rate)
        try:
            await self._session.wait_for_open(max(self._max_wait, _START_SECONDS))
        except BaseException:
            await self.stop()
            raise

    async def stop(self) -> None:
        session, self._session = self._session, None
        client, self._own_client = self._own_client, None
        try:
            if session is not None:
                await session.close()
        finally:
            if client is not None:
                await client.close()

    async def process_frame(self, frame: FilterControlFrame) -> None:
        if isinstance(frame, FilterEnableFrame):
            self._enabled = frame.enable

    async def filter(self, audio: bytes) -> bytes:
        """The audio that is ready, which may be none."""
        if self._session is None:
            return audio
        if not self._enabled:
            return self._session.bypass(audio)
        return await self._session.filter(audio, self._max_wait)


class _Session:
    """The audio between a start and a stop.

    One request is in flight at a time. A feed takes all that has come since the last, so a distant
    server gets longer chunks, and the filter does not fall behind.
    """

    def __init__(self, client: AsyncClient, model: str, output: str | None, rate: int) -> None:
        self._client, self._model, self._output, self._rate = client, model, output, rate
        self._sequence: AsyncSequence | None = None
        self._chosen = ""  # The name of its audio output.
        self._held = bytearray()  # The input that has not come out yet.
        self._sent = 0  # Bytes of that.
        # Whether audio passes unfiltered. That ends with the next feed, which begins anew.
        self._passing = True
        self._request: asyncio.Task[bytes] | None = asyncio.create_task(self._open(pause=0))
        self._sent_at = 0.0
        self._has_filtered = False  # Since the last failure.
        self._logged: str | None = None  # The last problem, until audio is filtered again.

    async def wait_for_open(self, seconds: float) -> None:
        if (request := self._request) is None:
            return
        await asyncio.wait([request], timeout=seconds)
        if not request.done():
            self._log("the server has not answered yet")
        elif (error := request.exception()) and getattr(error, "code", None) not in _NO_SERVER:
            raise error

    async def close(self) -> None:
        if self._request is not None:
            self._request.cancel()
            await asyncio.gather(self._request, return_exceptions=True)
        if self._sequence is not None:
            await self._sequence.__aexit__(None)

    def bypass(self, audio: bytes) -> bytes:
        return self._collect() + self._release() + audio

    async def filter(self, audio: bytes, max_wait: float) -> bytes:
        ready = self._collect()
        self._held += audio
        if self._request is None and self._sequence is not None:
            self._send(self._sequence)
        if self._request is not None and not self._passing:
            seconds = len(audio) / _SAMPLE.itemsize / self._rate
            await asyncio.wait([self._request], timeout=min(seconds / 2, max_wait))
            ready += self._collect()
        if self._passing:
            return ready + self._release()
        if self._request is not None and time.monotonic() - self._sent_at >= max_wait:
            self._log(f"the server has not answered within {max_wait:g} s")
            return ready + self._release()
        return ready

    async def _open(self, pause: float) -> bytes:
        await asyncio.sleep(pause)
        self._chosen = _audio_output(await self._client.model(self._model), self._output)
        sequence = self._client.sequence(self._model, sample_rate=self._rate)
        self._sequence = await sequence.__aenter__()
        return b""

    async def _feed(self, sequence: AsyncSequence, audio: bytes, reset: bool) -> bytes:
        outputs: Array = await sequence.feed(np.frombuffer(audio, _SAMPLE), reset=reset)
        samples = outputs[self._chosen] if isinstance(outputs, dict) else outputs
        return np.asarray(samples, _SAMPLE).tobytes()

    def _send(self, sequence: AsyncSequence) -> None:
        audio = bytes(self._held[self._sent :])
        self._request = asyncio.create_task(self._feed(sequence, audio, reset=self._passing))
        self._sent, self._passing, self._sent_at = len(self._held), False, time.monotonic()

    def _collect(self) -> bytes:
        """The audio that the request has made ready, if it is done."""
        if (request := self._request) is None or not request.done():
            return b""
        self._request = None
        try:
            audio = request.result()
        except Exception as error:  # Some versions of pipecat would take no more audio.
            self._open_again(error)
            return self._release()
        if self._passing:
            return b""
        if self._logged is not None:
            logger.info(f'"{self._model}" filters the audio again')
            self._logged = None
        self._has_filtered = True
        del self._held[: len(audio)]
        self._sent -= len(audio)
        return audio

    def _release(self) -> bytes:
        """The held audio as it came. Its outputs will be dropped."""
        audio, self._held = bytes(self._held), bytearray()
        self._sent, self._passing = 0, True
        return audio

    def _open_again(self, error: Exception) -> None:
        """The sequence has expired or could not resume, or there was none."""
        self._log(str(error))
        sequence, self._sequence = self._sequence, None
        if sequence is not None:
            sequence.__exit__()
        pause, self._has_filtered = 0 if self._has_filtered else _RETRY_SECONDS, False
        self._request = asyncio.create_task(self._open(pause))

    def _log(self, problem: str) -> None:
        if problem != self._logged:
            logger.warning(f'audio passes unfiltered, without "{self._model}": {problem}')
            self._logged = problem
