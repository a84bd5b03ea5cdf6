"""A canary and a rollback under live streams, on servers that are replaced meanwhile."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import torch
from harness import wait_until
from torch import nn

import rondo

SEQUENCES = 20  # In each stream.


def make_versions():
    """Their states differ in size, so that neither could take a sequence of the other."""
    sizes = {1: {"hidden_size": 8}, 2: {"hidden_size": 12, "proj_size": 8}}
    return {number: nn.LSTM(4, **own).requires_grad_(False) for number, own in sizes.items()}


class LiveStream:
    """A thread feeds its sequences until it is stopped, and keeps every input and output."""

    def __init__(self, client):
        self._stream = client.stream("m", snapshot_steps=16, resume_timeout=300)
        self._ids, self._x, self._y = list(range(SEQUENCES)), [], []
        self._stream.open(*self._ids)
        self.versions = self._versions()
        self._stopping, self._pool = threading.Event(), ThreadPoolExecutor(1)
        self._feeding = self._pool.submit(self._feed)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stopping.set()
        self._pool.shutdown()

    def _versions(self):
        snapshots = self._stream.send(exports=self._ids).snapshots
        return [snapshots[own].model_version for own in self._ids]

    def _feed(self):
        while not self._stopping.wait(0.02):
            self._x.append(torch.randn(SEQUENCES, 4))
            self._y.append(self._stream.feed_many(self._ids, self._x[-1], [1] * SEQUENCES))

    def wait_for_steps(self):
        wanted = len(self._y) + 2
        wait_until(lambda: len(self._y) >= wanted or self._feeding.done())

    def check(self, modules):
        """That each step of each sequence came from the version that it began on."""
        self._stopping.set()
        self._feeding.result()
        assert self._versions() == self.versions
        x, y = torch.stack(self._x), torch.stack(self._y)
        for row, version in enumerate(self.versions):
            assert (y[:, row] - modules[version](x[:, row])[0]).abs().max() < 1e-5


def run_canary(servers, modules):
    """`servers` have both versions of the model "m", and pin the first.

    They have an `address`, `set_shares(shares)`, `replace()`, and `metric(name, **labels)`, which
    gives a value for each server.
    """

    def is_served(shares):
        return all(
            set(servers.metric("rondo_version_share", version=number)) == {shares.get(number, 0)}
            for number in modules
        )

    def open_stream(shares):
        wait_until(lambda: is_served(shares))
        streams.append(stack.enter_context(LiveStream(client)))
        due = {number: SEQUENCES * own // sum(shares.values()) for number, own in shares.items()}
        assert Counter(streams[-1].versions) == due
        for stream in streams:
            stream.wait_for_steps()

    streams = []
    with ExitStack() as stack:
        client = stack.enter_context(rondo.Client(servers.address))
        open_stream({1: 1})
        servers.set_shares({1: 9, 2: 1})
        open_stream({1: 9, 2: 1})
        for shares in ({1: 1, 2: 1}, {1: 1}):
            with ThreadPoolExecutor(1) as pool:
                changing = pool.submit(servers.set_shares, shares)
                servers.replace()
                changing.result()
            open_stream(shares)
        on_canary = sum(stream.versions.count(2) for stream in streams)
        wait_until(lambda: sum(servers.metric("rondo_version_sequences", version=2)) == on_canary)
        assert (
            sum(servers.metric("rondo_sequences_opened_total", origin="snapshot")) >= 3 * SEQUENCES
        )
        for stream in streams:
            stream.check(modules)
