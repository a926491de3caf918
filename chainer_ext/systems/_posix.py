"""Locks, mappings and signals, as Linux and macOS have them."""

from __future__ import annotations

import sys

assert sys.platform != "win32"  # Tells mypy to pass over this file there.

import ctypes
import errno
import fcntl
import mmap
import os
import signal
import weakref
from collections.abc import Callable
from multiprocessing import reduction
from pathlib import Path
from typing import IO, Any

import numpy

from chainer_ext.systems._memory import MappedFile

#: What a scheduler sends before it kills a job.
ENDING_SIGNALS = (signal.SIGTERM,)
#: Hands a descriptor to a process that is being started.
PassedFile = reduction.DupFd
on_fork = os.register_at_fork

UNSUPPORTED = (errno.EINVAL, errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP)
libc = ctypes.CDLL(None, use_errno=True)
_MAP_FIXED = 0x10
_SIGACTION_BYTES = 256  # Room for any platform's `struct sigaction`.
_mmap = libc.mmap
_mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_mmap.restype = ctypes.c_void_p


def flush_folder(folder: Path) -> None:
    """Puts a folder's entries on the disk if it can, so that a rename outlasts a power cut."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise
    finally:
        os.close(descriptor)


def lock_file(descriptor: int, waits: bool) -> bool:
    """False if the file system cannot lock."""
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | (0 if waits else fcntl.LOCK_NB))
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.EACCES):
            raise BlockingIOError(errno.EAGAIN, "the file is locked") from None
        if error.errno not in UNSUPPORTED:
            raise
        return False
    return True


def delete_lock_file(file: IO[bytes], path: Path) -> None:
    """While it is still locked, so that the next holder sees that it has gone."""
    with file:
        path.unlink(missing_ok=True)


def is_in_use(path: Path) -> bool:
    """Whether the file cannot be replaced because somebody has it open, which is never so here."""
    return False


def map_file(path: str) -> MappedFile:
    """Python's ``mmap`` would hold a descriptor for ever, and a process has few."""
    with open(path, "rb") as file:
        status = os.fstat(file.fileno())
        memory = MappedFile(-1, status.st_size, mmap.MAP_PRIVATE, mmap.PROT_READ)
        _map_over(memory, file.fileno(), mmap.PROT_READ, mmap.MAP_SHARED)
    memory.path, memory.status = path, status
    return memory


def release_pages(memory: MappedFile) -> None:
    """Takes what has been read out of this process's memory. It stays in the page cache."""
    memory.madvise(mmap.MADV_DONTNEED)


def _map_over(memory: mmap.mmap, descriptor: int, access: int, sharing: int) -> None:
    """Puts a file in the place of anonymous `memory`, which unmaps it when its last array dies."""
    address = numpy.frombuffer(memory, numpy.uint8).ctypes.data
    if _mmap(address, len(memory), access, sharing | _MAP_FIXED, descriptor, 0) != address:
        number = ctypes.get_errno()
        raise OSError(number, f"cannot map a file into memory: {os.strerror(number)}")


class Mapping:
    """The trainer's view of a worker's buffer. It takes over the descriptor."""

    _ACCESS = mmap.PROT_READ | mmap.PROT_WRITE

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._close = weakref.finalize(self, os.close, descriptor)
        self.memory = mmap.mmap(-1, os.fstat(descriptor).st_size, mmap.MAP_PRIVATE)
        _map_over(self.memory, descriptor, self._ACCESS, mmap.MAP_SHARED)

    @property
    def is_retired(self) -> bool:
        return not self._close.alive

    def retire(self) -> None:
        """Keeps the contents for good, as ordinary memory of this process and of its forks."""
        if not self.is_retired:
            _map_over(self.memory, self._descriptor, self._ACCESS, mmap.MAP_PRIVATE)
            self._close()


def swap_handler(number: int, handler: Callable[..., Any]) -> None:
    """Changes Python's handler alone. ``signal.signal`` would also evict one set from C."""
    action = ctypes.create_string_buffer(_SIGACTION_BYTES)
    libc.sigaction(number, None, action)
    try:
        signal.signal(number, handler)
    finally:
        libc.sigaction(number, action, None)
