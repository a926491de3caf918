"""Shared memory. A buffer is a nameless file that one worker writes and the trainer reads.

Having no name, it is gone when the last process lets go of it, however they end. The trainer
lends a buffer to its worker with each task. From the result's arrival until the last array in it
dies, the buffer belongs to the user.
"""

from __future__ import annotations

import math
import mmap
import os
import tempfile
import weakref
from typing import Any

import numpy

from chainer_ext.core import Array

_FOLDER = "/dev/shm" if os.path.isdir("/dev/shm") else None
_ALIGNMENT = 64
_ZEROS = 1 << 20

#: How many results the user may hold in shared memory. Further ones are copied out of it.
MAX_HELD = 8


class BufferWriter:
    """The worker's side of a buffer, which grows to hold the largest result so far."""

    #: The smallest size that this process failed to reserve.
    refused = math.inf

    def __init__(self) -> None:
        self._file: Any = None
        self._memory: Any = b""
        self.begin()

    def begin(self) -> None:
        self.used = 0
        self.starved = False
        #: Set if the trainer has to map the file anew.
        self.descriptor: int | None = None

    def allocate(
        self, shape: tuple[int, ...], dtype: numpy.dtype[Any], order: Any = "C"
    ) -> tuple[Array, int] | None:
        """An array in the buffer and its offset, or None if shared memory has run out."""
        offset = -(-self.used // _ALIGNMENT) * _ALIGNMENT
        end = offset + math.prod(shape) * dtype.itemsize
        if end > len(self._memory) and not self._grow(max(end, len(self._memory) * 3 // 2)):
            self.starved = True
            return None
        self.used = end
        return numpy.ndarray(shape, dtype, self._memory, offset, None, order), offset

    def _grow(self, size: int) -> bool:
        if size >= BufferWriter.refused:
            return False
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile(buffering=0, dir=_FOLDER)  # noqa: SIM115
            # Writing reserves the pages. Touching one that a full tmpfs cannot give is SIGBUS.
            reserved, zeros = len(self._memory), memoryview(bytes(_ZEROS))
            while reserved < size:
                reserved += os.pwrite(self._file.fileno(), zeros[: size - reserved], reserved)
            # Arrays allocated earlier keep the old mapping, of the same pages, alive.
            self._memory = mmap.mmap(self._file.fileno(), size)
        except OSError:
            BufferWriter.refused = size
            if self._file is not None:
                self._file.truncate(len(self._memory))
            return False
        self.descriptor = self._file.fileno()
        return True


class BufferPool:
    """The trainer's side of the buffers of one worker, which both know by number."""

    def __init__(self) -> None:
        self.maps: dict[int, mmap.mmap | None] = {}
        self._free: list[int] = []
        self._dropped: list[int] = []
        self._count = 0

    def lend(self) -> tuple[int, list[int]]:
        """The buffer for the next task, and those that the worker should close."""
        if not self._free:
            self._count += 1
            self.maps[self._count] = None
            self._free.append(self._count)
        dropped, self._dropped = self._dropped, []
        return self._free.pop(), dropped

    def remap(self, buffer: int, descriptor: int) -> None:
        try:
            self.maps[buffer] = mmap.mmap(descriptor, 0)
        finally:
            os.close(descriptor)

    def release(self, buffer: int) -> None:
        self._free.append(buffer)

    def trim(self) -> None:
        for buffer in self._free:
            del self.maps[buffer]
        self._dropped += self._free
        self._free = []


class Leases:
    """The buffers that the user's arrays point into."""

    def __init__(self) -> None:
        self._held: list[tuple[weakref.ref[Array], BufferPool, int]] = []

    def open(self, pool: BufferPool, buffer: int, size: int) -> Array:
        """The first `size` bytes of a buffer. Every array built on them keeps this one alive."""
        memory = numpy.ndarray(size, numpy.uint8, pool.maps[buffer] or b"")
        if size and len(self._held) < MAX_HELD:
            self._held.append((weakref.ref(memory), pool, buffer))
            return memory
        pool.release(buffer)
        return memory.copy()

    def collect(self) -> None:
        leases, self._held = self._held, []
        for reference, pool, buffer in leases:
            if reference() is None:
                pool.release(buffer)
            else:
                self._held.append((reference, pool, buffer))
