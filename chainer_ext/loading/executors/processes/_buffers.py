"""Shared memory. A buffer is a nameless file that one worker writes and the trainer reads.

Having no name, it is gone when the last process lets go of it, however they end. The trainer
lends a buffer to its worker with each task. From the result's arrival until the last array in it
dies, the buffer belongs to the user.
"""

from __future__ import annotations

import math
import mmap
import weakref
from contextlib import suppress
from typing import Any

import numpy

from chainer_ext.protocols import Array
from chainer_ext.systems import system

_ALIGNMENT = 64
_ZEROS = 1 << 16

#: How many results the user may hold in shared memory. Further ones are copied out of it.
MAX_HELD = 8


class BufferWriter:
    """The worker's side of a buffer, which grows to hold the largest result so far."""

    #: The smallest size that this process failed to reserve.
    refused = math.inf

    def __init__(self) -> None:
        self._file: Any = None
        self._memory: Any = b""
        self._descriptor: int | None = None

    def begin(self) -> None:
        self.used = 0
        self.starved = False

    def take_descriptor(self) -> int | None:
        """The file, if the trainer has to map it anew."""
        descriptor, self._descriptor = self._descriptor, None
        return descriptor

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
                self._file = system.new_shared_file()
            # Writing reserves the pages. Touching one that a full tmpfs cannot give is SIGBUS.
            reserved, zeros = len(self._memory), memoryview(bytes(_ZEROS))
            self._file.seek(reserved)
            while reserved < size:
                reserved += self._file.write(zeros[: size - reserved])
            # Arrays allocated earlier keep the old mapping, of the same pages, alive.
            self._memory = mmap.mmap(self._file.fileno(), size)
        except OSError:
            BufferWriter.refused = size
            if self._file is not None:
                with suppress(OSError):  # Windows cannot shorten a file that is mapped.
                    self._file.truncate(len(self._memory))
            return False
        self._descriptor = self._file.fileno()
        return True


class BufferPool:
    """The trainer's side of the buffers of one worker, which both know by number."""

    def __init__(self) -> None:
        self.maps: dict[int, system.Mapping | None] = {}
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

    def release(self, buffer: int) -> None:
        mapping = self.maps[buffer]
        if mapping is not None and mapping.is_retired:
            del self.maps[buffer]
            self._dropped.append(buffer)
        else:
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
        mapping = pool.maps[buffer]
        memory = numpy.ndarray(size, numpy.uint8, mapping.memory if mapping else b"")
        if size and len(self._held) < MAX_HELD:
            self._held.append((weakref.ref(memory), pool, buffer))
            return memory
        memory = memory.copy()
        pool.release(buffer)
        return memory

    def collect(self) -> None:
        held = []
        for lease in self._held:
            if lease[0]() is None:
                lease[1].release(lease[2])
            else:
                held.append(lease)
        self._held = held

    def retire(self) -> None:
        """Before a fork, as we cannot know when the child is done with a batch; and at the end."""
        for reference, pool, buffer in self._held:
            if reference() is not None and (mapping := pool.maps.get(buffer)):
                mapping.retire()
