"""A client's blocks for unary calls, which are used again, and its link for them."""

import threading
import time
import weakref
from collections.abc import Iterable
from typing import NamedTuple

from rondo._block import LOCK, Block, Bytes, address_of
from rondo._connections import Connection
from rondo._link import Link, Links

# Smaller tensors go as fast in a message.
LARGE_BYTES = 256 << 10
# The caller's arrays may keep half of each, so that calls always find some.
_MOST_BLOCKS, _MOST_BYTES = 64, 1 << 30
_IDLE_SECONDS = 5.0
# After the server or the system has refused a block, none is made for so long.
_FULL_SECONDS = 5.0


class Lease(NamedTuple):
    block: Block
    whole: Bytes


def _rounded(size: int) -> int:
    """Up to one of four sizes in each octave."""
    step = 1 << (size.bit_length() - 3)
    return -(-size // step) * step


def _fit(sizes: list[int], share: float = 1) -> bool:
    return len(sizes) <= _MOST_BLOCKS * share and sum(sizes) <= _MOST_BYTES * share


def _sweep_while_needed(pool: "weakref.ref[BlockPool]") -> None:
    while (own := pool()) is not None and own.sweep():
        del own
        time.sleep(1)


class BlockPool:
    """Any thread may call it. While it has blocks, a thread of its own frees the idle ones."""

    def __init__(self, links: Links) -> None:
        self._links = links
        self._linking = threading.Lock()  # Held while waiting for the server.
        self._link: Link | None = None
        self._handles: set[bytes] = set()  # On that link.
        self._blocks: list[Block] = []
        self._full_until = 0.0
        self._sweeper: threading.Thread | None = None

    def link_to(self, address: str) -> Link | None:
        """Its link, if that is open and goes there. Any other is given up, with its blocks."""
        with LOCK:
            if self._link is not None and (self._link.address != address or self._link.ended()):
                self._unlink()
            return self._link

    def take(self, size: int) -> Lease | None:
        """A block with so many bytes at least, if there is room for it."""
        with LOCK:
            fitting = [
                block
                for block in self._blocks
                if size <= len(block) <= 3 * size
                and not (block.in_use or block.spent or block.unanswered)
                and self._is_welcome(block)
            ]
            block = min(fitting, key=len) if fitting else self._make(_rounded(size))
            return None if block is None else Lease(block, block.lease())

    def take_input(self, size: int) -> Bytes | None:
        """Memory for the caller to keep, which `find` knows."""
        with LOCK:
            lease = self.take(size) if self._may_keep(_rounded(size)) else None
            if lease is None:
                return None
            lease.block.kept = lease.block.is_input = True
            return lease.whole[:size]

    def keep(self, block: Block) -> bool:
        """Whether the caller's arrays may view it."""
        with LOCK:
            block.kept = self._may_keep(len(block))
            return block.kept

    def find(self, data: Bytes) -> tuple[Block, int] | None:
        """The block and the offset of bytes from `take_input`, if they can be sent from there."""
        with LOCK:
            address = None
            for block in self._blocks:
                if block.is_input and not block.spent:
                    address = address or address_of(data)
                    offset = address - block.address
                    if 0 <= offset <= len(block) - len(data):
                        return (block, offset) if self._is_welcome(block) else None
            return None

    def share(self, connection: Connection, blocks: Iterable[Block]) -> None:
        """Gives those that the server takes a handle. It blocks."""
        with self._linking:
            link = self.link_to(connection.address) or self._links.open(connection)
            with LOCK:
                self._link = link
            try:
                for block in blocks:
                    if link is not None and block.handle is None and not block.spent:
                        self._offer(link, block)
            except OSError:
                with LOCK:
                    self._full_until = time.monotonic() + _FULL_SECONDS
                    self._unlink()

    def sweep(self) -> bool:
        """Frees the blocks that are of no more use. Returns whether any are left."""
        with LOCK:
            now = time.monotonic()
            for block in list(self._blocks):
                if block.in_use:
                    block.used_at = now
                elif block.spent or block.unanswered or now - block.used_at > _IDLE_SECONDS:
                    self._drop(block)
            if not self._blocks:
                self._unlink()
                self._sweeper = None
            return bool(self._blocks)

    def close(self) -> None:
        """The caller's arrays stay valid."""
        with LOCK:
            self._unlink()
            self._blocks.clear()

    def _offer(self, link: Link, block: Block) -> None:
        try:
            answer = link.offer(b"B", block.file)
        except OSError:
            block.spent = True  # It may be sealed.
            raise
        with LOCK:
            if answer is None:
                self._full_until = time.monotonic() + _FULL_SECONDS
            elif link is self._link and block in self._blocks:
                block.handle = answer[0]
                self._handles.add(block.handle)
            else:
                block.spent = True
                link.drop(answer[0])

    def _is_full(self) -> bool:
        return time.monotonic() < self._full_until

    def _is_welcome(self, block: Block) -> bool:
        return block.handle is not None or not self._is_full()

    def _may_keep(self, size: int) -> bool:
        kept = [len(block) for block in self._blocks if block.kept and block.in_use]
        return _fit([*kept, size], 0.5)

    def _make(self, size: int) -> Block | None:
        idle = [block for block in self._blocks if not block.in_use]
        if self._is_full() or not _fit([len(own) for own in self._blocks if own.in_use] + [size]):
            return None
        for block in sorted(idle, key=lambda own: own.used_at):
            if block.spent or block.unanswered or not _fit([*map(len, self._blocks), size]):
                self._drop(block)
        try:
            block = Block(size)
            if self._sweeper is None or not self._sweeper.is_alive():  # As after a fork.
                self._sweeper = threading.Thread(
                    target=_sweep_while_needed,
                    args=[weakref.ref(self)],
                    name="rondo blocks",
                    daemon=True,
                )
                self._sweeper.start()
        except (OSError, RuntimeError):  # It is out of files, memory or threads.
            self._full_until = time.monotonic() + _FULL_SECONDS
            return None
        self._blocks.append(block)
        return block

    def _drop(self, block: Block) -> None:
        self._blocks.remove(block)
        if self._link is not None and block.handle in self._handles:
            self._handles.remove(block.handle)
            self._link.drop(block.handle)

    def _unlink(self) -> None:
        if self._link is not None:
            self._link.end()
        self._link = None
        self._handles.clear()
        for block in self._blocks:
            block.spent |= block.handle is not None
