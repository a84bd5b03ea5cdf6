"""Memory that a server on this host can map too."""

import ctypes
import mmap
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np

Bytes: TypeAlias = np.ndarray[Any, np.dtype[np.uint8]]

# Guards all blocks and their pools. Nobody holds it while waiting for a server.
LOCK = threading.RLock()

# Some builds of Python, such as conda's, have no os.memfd_create.
_LIBC: Any = ctypes.CDLL(None, use_errno=True) if sys.platform == "linux" else None
SUPPORTED = sys.byteorder == "little" and hasattr(_LIBC, "memfd_create")
_MFD_CLOEXEC_ALLOW_SEALING = _MREMAP_MAYMOVE_FIXED = 3
_blocks: "weakref.WeakSet[Block]" = weakref.WeakSet()


def address_of(array: Bytes) -> int:
    address: int = array.__array_interface__["data"][0]
    return address


def close_with(owner: object, close: Callable[[], None]) -> None:
    """Once it is garbage, and not at exit, when other threads may still use it."""
    finalizer: Any = weakref.finalize(owner, close)
    finalizer.atexit = False


class Block(mmap.mmap):
    """A memfd, all of whose pages exist. It is in use while any view of its last lease lives."""

    file: int

    def __new__(cls, size: int) -> "Block":
        if (file := _LIBC.memfd_create(b"rondo", _MFD_CLOEXEC_ALLOW_SEALING)) < 0:
            raise OSError(ctypes.get_errno(), "cannot create a memfd")
        try:
            os.ftruncate(file, size)
            block = super().__new__(cls, file, size, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        except BaseException:
            os.close(file)
            raise
        block.file = file
        close_with(block, partial(os.close, file))
        return block

    def __init__(self, size: int) -> None:
        self.address = address_of(np.frombuffer(self, np.uint8))
        self.handle: bytes | None = None  # Once a server has it. No other can then.
        self.spent = False  # No later call may name it.
        self.unanswered = False  # The server may still write it.
        self.kept = False  # The caller's arrays view it.
        self.is_input = False  # One of those is from `empty`.
        self.used_at = 0.0
        self._lease: weakref.ref[Bytes] | None = None
        with LOCK:
            _blocks.add(self)

    @property
    def in_use(self) -> bool:
        return self._lease is not None and self._lease() is not None

    def lease(self) -> Bytes:
        whole = np.frombuffer(self, np.uint8)
        self._lease, self.used_at = weakref.ref(whole), time.monotonic()
        self.kept = self.is_input = False
        return whole

    def make_private(self) -> None:
        """From here on it is copied on write, like any other memory of a process that forks."""
        self.spent = True
        pointer, size = ctypes.c_void_p, ctypes.c_size_t(len(self))
        _LIBC.mmap.restype = _LIBC.mremap.restype = pointer
        access = mmap.PROT_READ | mmap.PROT_WRITE
        private = _LIBC.mmap(None, size, access, mmap.MAP_PRIVATE, self.file, ctypes.c_long(0))
        moved = private != pointer(-1).value and _LIBC.mremap(
            pointer(private), size, size, _MREMAP_MAYMOVE_FIXED, pointer(self.address)
        )
        if moved != self.address:
            raise OSError("cannot make an array in shared memory private before a fork")
        _blocks.discard(self)


def _before_fork() -> None:
    LOCK.acquire()
    for block in list(_blocks):
        if block.kept and block.in_use:
            block.make_private()


def _after_fork_in_child() -> None:
    for block in _blocks:
        block.spent = True
    LOCK.release()


if SUPPORTED:
    os.register_at_fork(
        before=_before_fork, after_in_parent=LOCK.release, after_in_child=_after_fork_in_child
    )
