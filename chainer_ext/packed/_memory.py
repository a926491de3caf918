"""Memory that is written once, as a file is, and then only read."""

from __future__ import annotations

import mmap
from contextlib import suppress
from typing import Any

import numpy

from chainer_ext.core import Array

_HUGE_PAGE = 2 << 20


class MemoryFile(mmap.mmap):
    """Asks for huge pages, which fill several times faster than those of a ``BytesIO``."""

    def __new__(cls) -> MemoryFile:
        memory = super().__new__(cls, -1, 1 << 16, mmap.MAP_PRIVATE)
        with suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        return memory

    def write(self, data: Any) -> int:
        if (end := self.tell() + memoryview(data).nbytes) > len(self):
            self.resize((end * 9 // 8 // _HUGE_PAGE + 1) * _HUGE_PAGE)
        return super().write(data)

    def freeze(self, dtype: numpy.dtype[Any], shape: tuple[int, ...], offset: int) -> Array:
        """What has been written, as a read-only array."""
        self.resize(self.tell())
        array: Array = numpy.ndarray(shape, dtype, self, offset)
        array.flags.writeable = False
        return array
