"""Linux."""

from __future__ import annotations

import sys

assert sys.platform == "linux"  # Tells mypy to pass over this file elsewhere.

import bisect
import math
import mmap
import os
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import PurePath
from typing import IO, Any

from chainer_ext.systems._posix import (
    ENDING_SIGNALS,
    Mapping,
    PassedFile,
    delete_lock_file,
    flush_folder,
    is_in_use,
    libc,
    lock_file,
    map_file,
    on_fork,
    release_pages,
    swap_handler,
)
from chainer_ext.systems._posix_channel import Channel, readable
from chainer_ext.systems._posix_forks import file_offsets, reopen_from
from chainer_ext.systems._posix_lifeline import Lifeline, hold_lifeline

IS_FORK_SAFE = True
FULL_MEMORY_ADVICE = "Enlarge /dev/shm (in Docker: --shm-size)"
flush_file = os.fsync

_MADV_HUGEPAGE = 14  # From the kernel's headers. Some builds of Python lack the name.
_HUGE_PAGE = 2 << 20
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def usable_cpus() -> int:
    """The CPUs of the affinity mask, or fewer if a container has a quota."""
    return min([len(os.sched_getaffinity(0)), *_quotas()])


def _quotas() -> Iterator[int]:
    """Those of this process's control group and of its ancestors, in either version."""
    with suppress(OSError):
        for line in _read("/proc/self/cgroup").splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers:
                root, names = "/sys/fs/cgroup", ["cpu.max"]
            elif "cpu" in controllers.split(","):
                root, names = "/sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
            else:
                continue
            for folder in (PurePath(group), *PurePath(group).parents):
                with suppress(OSError, ValueError):  # No such file, or "max".
                    text = " ".join(_read(f"{root}{folder}/{name}") for name in names)
                    quota, period = map(int, text.split())
                    if quota > 0:
                        yield math.ceil(quota / period)


def _read(path: str) -> str:
    with open(path) as file:
        return file.read()


def path_of(descriptor: int, name: str) -> str:
    """Where an open file is now. It was opened by `name`."""
    return os.readlink(f"/proc/self/fd/{descriptor}")


def reopen(descriptor: int, offset: int) -> None:
    """This path leads to the very file, even if it has been deleted."""
    reopen_from(f"/proc/self/fd/{descriptor}", descriptor, offset, os.O_DIRECT)


class MappedPaths:
    """Where the files that are mapped into this process are now."""

    def __init__(self) -> None:
        with open("/proc/self/maps", errors="surrogateescape") as maps:
            lines = [line.rstrip("\n").split(maxsplit=5) for line in maps]
        self._starts = [int(fields[0].split("-")[0], 16) for fields in lines]
        self._paths = [fields[-1] for fields in lines]

    def find(self, memmap: Any) -> str | None:
        """None if the file has been deleted or replaced."""
        path = self._paths[bisect.bisect(self._starts, memmap.ctypes.data) - 1]
        return path if os.path.isfile(path) else None


def new_shared_file() -> IO[bytes]:
    """A file without a name, in memory if that can be had."""
    folder = "/dev/shm" if os.path.isdir("/dev/shm") else None
    return tempfile.TemporaryFile(buffering=0, dir=folder)


def allow_many_files() -> None:
    """The usual limit is high enough for workers and their buffers."""


def keep_freed_memory() -> None:
    """Or glibc hands an example's temporaries back to the kernel, and faults them in again.

    The values are the highest to which glibc would raise these limits by itself.
    """
    is_chosen = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if not is_chosen and hasattr(libc, "mallopt"):
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 64 << 20)


class MemoryFile(mmap.mmap):
    """Asks for huge pages, which fill several times faster: see benchmarks/storing.py."""

    def __new__(cls) -> MemoryFile:
        memory = super().__new__(cls, -1, 1 << 16, mmap.MAP_PRIVATE)
        with suppress(OSError):
            memory.madvise(_MADV_HUGEPAGE)
        return memory

    def write(self, data: Any) -> int:
        end = self.tell() + memoryview(data).nbytes
        if end > len(self):
            self.resize((end * 9 // 8 // _HUGE_PAGE + 1) * _HUGE_PAGE)
        return super().write(data)

    def freeze(self) -> mmap.mmap:
        self.resize(self.tell())
        return self
