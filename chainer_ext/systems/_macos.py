"""macOS."""

from __future__ import annotations

import sys

assert sys.platform == "darwin"  # Tells mypy to pass over this file elsewhere.

import fcntl
import os
import resource
import tempfile
from contextlib import suppress
from typing import IO, Any

from chainer_ext.systems._memory import MemoryFile
from chainer_ext.systems._posix import (
    ENDING_SIGNALS,
    Mapping,
    PassedFile,
    delete_lock_file,
    flush_folder,
    is_in_use,
    lock_file,
    map_file,
    on_fork,
    release_pages,
    swap_handler,
)
from chainer_ext.systems._posix_channel import Channel, readable
from chainer_ext.systems._posix_forks import file_offsets, open_files, reopen_from
from chainer_ext.systems._posix_lifeline import Lifeline, hold_lifeline

#: The system's own libraries start threads, and may crash in a forked process.
IS_FORK_SAFE = False
FULL_MEMORY_ADVICE = "Free some space in the folder for temporary files (TMPDIR)"

# From the system's headers. Python 3.9's module `fcntl` does not have the first in every build.
_F_GETPATH, _F_FULLFSYNC = 50, 51
_PATH_MAX = 1024
_OPEN_MAX = 10240


def usable_cpus() -> int:
    return os.cpu_count() or 1


def flush_file(descriptor: int) -> None:
    """Here ``fsync`` leaves the data in the drive's cache, which a power cut empties."""
    try:
        fcntl.fcntl(descriptor, _F_FULLFSYNC)
    except OSError:  # A network file system lacks it.
        os.fsync(descriptor)


def path_of(descriptor: int, name: str) -> str:
    """Where an open file is now. It was opened by `name`."""
    return os.fsdecode(fcntl.fcntl(descriptor, _F_GETPATH, bytes(_PATH_MAX)).rstrip(b"\0"))


def reopen(descriptor: int, offset: int) -> None:
    """By its path, since opening /dev/fd would only copy the descriptor."""
    reopen_from(path_of(descriptor, ""), descriptor, offset)


class MappedPaths:
    """Where the files that are mapped into this process are now."""

    def __init__(self) -> None:
        # Each of Python's mappings keeps its file open.
        self._open = [status for _, status in open_files()]

    def find(self, memmap: Any) -> str | None:
        """None if the file has been moved, deleted or replaced."""
        with suppress(OSError, TypeError):  # It has gone, or it never had a name.
            named = os.stat(memmap.filename)
            is_open = any(os.path.samestat(named, status) for status in self._open)
            # A file that has lost its name may be the mapped one, and the named one its successor.
            size = memmap.base.size()
            has_lookalike = any(not each.st_nlink and each.st_size == size for each in self._open)
            if is_open and named.st_size == size and not has_lookalike:
                return str(memmap.filename)
        return None


def new_shared_file() -> IO[bytes]:
    """A file without a name. The system's shared memory cannot be mapped privately."""
    return tempfile.TemporaryFile(buffering=0)


def allow_many_files() -> None:
    """A process may have 256 open files at first, and each worker takes about nine."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_MAX if hard == resource.RLIM_INFINITY else min(hard, _OPEN_MAX)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def keep_freed_memory() -> None:
    """This system's allocator has no setting for that."""
