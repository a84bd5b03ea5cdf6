"""`rondo stream`, held in mid-stream for as long as a test needs."""

import copy
import os
from concurrent.futures import ThreadPoolExecutor


class Playback:
    """It sends so many messages on each stream, and the rest only after `go_on`.

    Its messages are an hour apart, by the clock of mocks/clock.cc.
    """

    def __init__(self, clock, server, model, inputs, *flags, messages):
        self._server, self._pool = copy.copy(server), ThreadPoolExecutor(1)
        self._held, self._holder = map(os.fdopen, os.pipe(), "rw")
        env = os.environ | {"LD_PRELOAD": str(clock), "RONDO_MOCK_HOURS": str(messages - 1)}
        call = "stream", model, inputs, *flags, "--interval-ms=3600000"
        self._outputs = self._pool.submit(self._server.call, *call, env=env, stdin=self._held)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.go_on()
        self._pool.shutdown()
        self._held.close()

    def go_on(self):
        self._holder.close()

    def result(self):
        """Its outputs, once it has gone on to its end."""
        self.go_on()
        return self._outputs.result()

    @property
    def summary(self):
        return self._server.summary
